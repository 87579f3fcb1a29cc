"""Threads for compiled code that releases the GIL.

They are daemons of our own, since `concurrent.futures` refuses work once the main thread has ended.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from queue import SimpleQueue

from ivfkit.backend.cpu import thread_limits

# Costs are in rough nanoseconds.
_WORTH_A_THREAD = 150_000
_LONGEST_PIECE = 250_000_000  # Compiled code cannot be interrupted, so it must return this often.

_Inbox = SimpleQueue[Callable[[], object]]
_inboxes: list[_Inbox] = []  # One for each helper that is running.
_at_work: dict[int, "_Job"] = {}  # By helper.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_at_work.clear)
    os.register_at_fork(after_in_child=_inboxes.clear)


@cache
def thread_count() -> int:
    """The process's limit as of the last job that was large enough to share, since small calls cannot afford to ask."""
    return thread_limits.of_process()


def _threads_now() -> int:
    thread_count.cache_clear()
    return thread_limits.for_caller(thread_count())


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()


def _helpers(count: int) -> list[_Inbox]:
    with contextlib.suppress(RuntimeError):  # No thread can start during exit or without memory. Fewer will do.
        while len(_inboxes) < count:
            inbox = _Inbox()
            threading.Thread(target=_serve, args=(inbox,), name="ivfkit", daemon=True).start()
            _inboxes.append(inbox)
    return _inboxes[:count]


class _Job:
    """Pieces that the caller and any free helpers take in turn. A busy helper is never waited for."""

    def __init__(self, task: Callable[[slice], object], pieces: Iterator[slice]) -> None:
        self._task: Callable[[slice], object] | None = task
        self._pieces, self._errors = pieces, list[BaseException]()
        self._left: SimpleQueue[None] = SimpleQueue()

    @property
    def is_closed(self) -> bool:
        return self._task is None

    def _drain(self) -> None:
        for piece in self._pieces:
            if task := self._task:
                task(piece)

    def help(self) -> None:
        try:
            _at_work[threading.get_ident()] = self
            self._drain()
        except BaseException as error:
            self._errors.append(error)
        finally:
            _at_work.pop(threading.get_ident(), None)
            self._left.put(None)

    def run(self, helpers: list[_Inbox]) -> None:
        try:
            for inbox in helpers:
                inbox.put(self.help)
            self._drain()
            self._await_helpers()
        finally:
            self._task = None  # After an error, this leaves the helpers nothing to start.
            self._await_helpers()
        if self._errors:
            raise self._errors[0]

    def _await_helpers(self) -> None:
        while self in list(_at_work.values()):
            self._left.get()


def is_worth_splitting(cost: float) -> bool:
    return cost >= 2 * _WORTH_A_THREAD


def split(task: Callable[[slice], object], count: int, item_cost: float, most: int | None = None) -> None:
    """Call `task` on slices of at most `most` items that cover `count`, in parallel if that pays."""
    if not is_worth_splitting(count * item_cost) and count <= (most or count):
        if count:
            task(slice(0, count))
        return
    threads = max(1, min(_threads_now(), count, int(count * item_cost / _WORTH_A_THREAD)))
    longest = max(1, min(most or count, int(_LONGEST_PIECE / item_cost)))
    length = -(-count // (-(-count // (longest * threads)) * threads))
    _Job(task, iter([slice(start, start + length) for start in range(0, count, length)])).run(_helpers(threads - 1))


def finish() -> None:
    """Wait for helpers whose caller has gone, as it may after a second Ctrl-C. Other threads' jobs go on."""
    while any(job.is_closed for job in list(_at_work.values())):
        time.sleep(0.001)
