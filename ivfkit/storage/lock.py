"""Many searches at once, or one change."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_every_lock: "weakref.WeakSet[SharedLock]" = weakref.WeakSet()


class SharedLock:
    """`with lock:` shares. A waiting change keeps new searches out, so it cannot starve."""

    def __init__(self) -> None:
        self.renew()
        _every_lock.add(self)

    def renew(self) -> None:
        self.changing = threading.RLock()  # Held by a change while it prepares, with searches still running.
        self.gate = threading.RLock()
        self._readers: set[int] = set()
        self._reader_left: threading.Event | None = None

    def __enter__(self) -> None:
        with self.gate:
            self._readers.add(threading.get_ident())

    def __exit__(self, *raised: object) -> None:
        self._readers.discard(threading.get_ident())
        if waiting := self._reader_left:
            waiting.set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self.changing, self.gate:
            self._readers.discard(threading.get_ident())  # Left over if Ctrl-C struck inside __enter__.
            if self._readers:
                self._reader_left = event = threading.Event()
                while self._readers:
                    event.wait()
                    event.clear()
                self._reader_left = None
            yield


_held_across_fork: list[SharedLock] = []


def _hold_changes() -> None:
    """A child must not inherit half of another thread's change."""
    for lock in sorted(_every_lock, key=id):
        lock.gate.acquire()
        _held_across_fork.append(lock)


def _resume_parent() -> None:
    while _held_across_fork:
        _held_across_fork.pop().gate.release()


def _resume_child() -> None:
    while _held_across_fork:
        _held_across_fork.pop().renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_changes, after_in_parent=_resume_parent, after_in_child=_resume_child)
