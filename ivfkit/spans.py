"""Cutting work into pieces."""

from collections.abc import Iterator


def spans(stop: int, length: int, start: int = 0) -> Iterator[slice]:
    """Nearly equal slices of at most `length` that cover `start` to `stop`."""
    if count := stop - start:
        length = -(-count // -(-count // max(length, 1)))
        for first in range(start, stop, length):
            yield slice(first, min(first + length, stop))
