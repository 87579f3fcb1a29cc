"""Strings by number: the dictionary of a column, or an index's string ids."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Longs
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.cpu.guard import Guard, guard_at, is_sound, place_in
from ivfkit.backend.cpu.simd import address_of
from ivfkit.backend.table import run_offsets

ABSENT = -1
_PLACE_BITS = 32


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


class TextList:
    """In memory. Versions of an index share one, and only append to it."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._texts = list(texts)
        self._numbers = dict(zip(self._texts, range(len(self._texts)), strict=True))

    def __len__(self) -> int:
        return len(self._texts)

    def at(self, numbers: Longs) -> list[str]:
        return list(map(self._texts.__getitem__, numbers.tolist()))

    def numbers_of(self, texts: Sequence[str]) -> Longs:
        return np.array([self._numbers.get(text, ABSENT) for text in texts], np.int64)

    def learn(self, texts: Sequence[str]) -> Longs:
        for text in texts:
            if text not in self._numbers:
                self._texts.append(text)
                self._numbers[text] = len(self._texts) - 1
        return self.numbers_of(texts)


def _hashes(texts: Iterable[bytes]) -> Longs:
    return np.fromiter(map(zlib.crc32, texts), np.int64) >> 1 << _PLACE_BITS


def table_tensors(chunks: Iterable[Sequence[str]], numbers: Longs) -> dict[str, np.ndarray]:
    """The arrays of a `TextTable`, for texts in the order of ascending `numbers`."""
    data, lengths, hashes = bytearray(), [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
    for chunk in chunks:
        pieces = list(map(encoded, chunk))
        data += b"".join(pieces)
        lengths.append(np.fromiter(map(len, pieces), np.int64))
        hashes.append(_hashes(pieces))
    lookup = np.sort(np.concatenate(hashes) | np.arange(len(numbers)))
    offsets = np.concatenate(lengths).cumsum()
    return {"numbers": numbers, "offsets": offsets, "utf8": np.frombuffer(data, np.uint8), "lookup": lookup}


_LONGS = reads(types.int64)


@entry(types.int64, _LONGS, _LONGS, reads(types.uint8), _LONGS, writes(types.int64, 2))
def _find_spans(record: int, numbers: Longs, offsets: Longs, utf8: np.ndarray, wanted: Longs, spans: Longs) -> None:
    guard = guard_at(record)
    for i in range(len(wanted)):
        place, spans[i, 0], spans[i, 1] = place_in(guard, numbers, wanted[i]), ABSENT, ABSENT
        if place < len(numbers) and numbers[place] == wanted[i]:
            start, stop = offsets[place], offsets[place + 1]
            guard.is_damaged |= not 0 <= start <= stop <= len(utf8)
            if is_sound(guard, address_of(offsets) + 8 * place, np.int64(16)) and not guard.is_damaged:
                is_sound(guard, address_of(utf8) + start, stop - start)
                spans[i, 0], spans[i, 1] = start, stop


@dataclass(frozen=True, eq=False)
class TextTable:
    """In a mapped file. Only the texts that are asked for are read."""

    numbers: Longs  # Ascending.
    offsets: Longs  # Where each text starts, and where the last ends.
    utf8: np.ndarray
    lookup: Longs  # Ascending: each text's hash, above its place.
    guard: Guard
    name: str  # Of the file.

    def __len__(self) -> int:
        return len(self.numbers)

    def at(self, numbers: Longs) -> list[str]:
        """None stands for a number that is not here."""
        spans, data = np.empty((len(numbers), 2), np.int64), self.utf8.data
        _find_spans(self.guard.address, self.numbers, self.offsets, self.utf8, numbers, spans)
        self.guard.raise_if_damaged()
        return [
            str(data[start:stop], "utf-8", "surrogatepass") if start >= 0 else None  # type: ignore[misc]
            for start, stop in spans.tolist()
        ]

    def numbers_of(self, texts: Sequence[str]) -> Longs:
        guard, hashes, found = self.guard, _hashes(map(encoded, texts)), np.full(len(texts), ABSENT)
        firsts = guard.places_in(self.lookup, hashes)
        counts = guard.places_in(self.lookup, hashes | (1 << _PLACE_BITS) - 1) - firsts
        asking, places = np.arange(len(texts)).repeat(counts), firsts.repeat(counts) + run_offsets(counts)
        numbers = guard.take(self.numbers, guard.take(self.lookup, places) & (1 << _PLACE_BITS) - 1)
        is_same = [texts[number] == text for number, text in zip(asking.tolist(), self.at(numbers), strict=True)]
        found[asking[is_same]] = numbers[is_same]
        return found
