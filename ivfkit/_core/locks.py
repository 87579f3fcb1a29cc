"""A lock that a fork cannot leave held."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

_Outcome = TypeVar("_Outcome")


class Turns:
    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}  # By process.

    def take(self, work: Callable[..., _Outcome], *arguments: object) -> _Outcome:
        lock = self._locks.get(process := os.getpid()) or self._locks.setdefault(process, threading.Lock())
        # On one line, which leaves no point at which an exception raised by a tracer could keep the lock.
        with lock: return work(*arguments)  # noqa: E701  # fmt: skip
