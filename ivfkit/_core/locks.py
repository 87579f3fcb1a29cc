"""A lock that a fork cannot leave held."""

import os
import threading
from collections.abc import Callable


class Turns:
    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}  # By process.

    def take[Outcome](self, work: Callable[..., Outcome], *arguments: object) -> Outcome:
        lock = self._locks.get(process := os.getpid()) or self._locks.setdefault(process, threading.Lock())
        # On one line, which leaves no point at which an exception raised by a tracer could keep the lock.
        with lock: return work(*arguments)  # noqa: E701  # fmt: skip
