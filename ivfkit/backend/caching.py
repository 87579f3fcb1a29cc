"""Keeping device arrays for other threads to use."""

from collections.abc import Callable
from functools import wraps
from typing import Protocol

from ivfkit._core.cached import cached


class _Finishes(Protocol):
    def finish(self) -> None: ...


class _OnBackend(Protocol):
    @property
    def backend(self) -> _Finishes: ...


def cached_when_finished[Owner: _OnBackend, Value](compute: Callable[[Owner], Value]) -> cached[Owner, Value]:
    """A cached attribute stored only once the device has written it, since other threads may use other streams."""

    @wraps(compute)
    def finished(owner: Owner) -> Value:
        value = compute(owner)
        owner.backend.finish()
        return value

    return cached(finished)
