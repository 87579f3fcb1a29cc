"""A plain thread pool for compiled code that releases the GIL. It is renewed after a fork."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

# Costs are in rough nanoseconds.
_WORTH_A_THREAD = 150_000
_LONGEST_PIECE = 250_000_000  # Compiled code cannot be interrupted, so it must return this often.


@cache
def thread_count() -> int:
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        outermost = os.environ.get(name, "").split(",")[0].strip()
        if outermost.isdigit() and int(outermost) > 0:
            return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count() - 1, thread_name_prefix="ivfkit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def split(task: Callable[[slice], object], count: int, item_cost: float, most: int | None = None) -> None:
    """Call `task` on slices of at most `most` items that cover `count`, in parallel if that pays."""
    if count == 0:
        return
    threads = max(1, min(thread_count(), count, int(count * item_cost / _WORTH_A_THREAD)))
    longest = max(1, min(most or count, int(_LONGEST_PIECE / item_cost)))
    pieces = -(-count // (longest * threads)) * threads
    length = -(-count // pieces)
    starts = iter(range(0, count, length))

    def drain() -> None:
        for start in starts:
            task(slice(start, start + length))

    if threads == 1:
        drain()
        return
    helpers = [_pool().submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        for _ in starts:  # After an error, leave the helpers nothing more to start.
            pass
        running = [helper for helper in helpers if not helper.cancel()]
        wait(running)
    for helper in running:
        helper.result()
