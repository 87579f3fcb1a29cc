"""How many threads may run: by the cores, the environment, threadpoolctl and `n_jobs`."""

import contextlib
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import threadpoolctl

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MOST_OPENBLAS_THREADS = 64  # In NumPy's wheels.

_of_caller: ContextVar[int | None] = ContextVar("ivfkit_threads", default=None)


def of_process() -> int:
    usual = _from_environment() or cores()
    return min(usual, _Controller.limit or usual, _earlier_limit() or usual)


def for_caller(count: int) -> int:
    return min(count, _of_caller.get() or count)


@contextlib.contextmanager
def at_most(count: int | None) -> Iterator[None]:
    """Limit the calling thread's work alone."""
    token = _of_caller.set(count)
    try:
        yield
    finally:
        _of_caller.reset(token)


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _quota() or count)


@cache
def _quota() -> int | None:
    """The cores' worth of time that this process's control group, and each above it, allows.

    joblib reads only the topmost group, which misses a service's quota, and is slow to import.
    """
    groups = {Path()}
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                groups |= {group, *group.parents}
    quotas = []
    for group in groups:
        version_1 = [_CGROUPS / "cpu" / group / f"cpu.cfs_{part}_us" for part in ("quota", "period")]
        for files in ([_CGROUPS / group / "cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):  # No quota reads as "max", or as -1.
                time, period = (int(word) for file in files for word in file.read_text().split())
                if time > 0 and period > 0:
                    quotas.append(math.ceil(time / period))
    return min(quotas, default=None)


def _variable(name: str) -> int:
    outermost = os.environ.get(name, "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def _from_environment() -> int:
    if count := _variable("NUMBA_NUM_THREADS"):
        return count
    count = _variable("OMP_NUM_THREADS")
    return 0 if count and _is_meant_for_dask_workers() else count


def _is_meant_for_dask_workers() -> bool:
    """To start workers, Dask adds OMP_NUM_THREADS to the client's own environment, and leaves it there.

    It adds a hash seed of its own too. A value that the user set stays ahead of the first variable that Dask adds.
    """
    if os.environ.get("PYTHONHASHSEED") != "6640":
        return False
    from multiprocessing import parent_process  # Slow to import.

    in_order = [name for name in os.environ if name in ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS")]
    return in_order == ["MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS"] and parent_process() is None


class _Unlimited(int):
    """Leaving a `threadpool_limits` block sets the count that it found. This kind lifts the limit instead."""


class _Controller(threadpoolctl.LibController):
    """threadpoolctl knows a pool by a shared library. We have none, so LLVM's stands in."""

    user_api = internal_api = "ivfkit"
    filename_prefixes = ("libllvmlite", "llvmlite")
    limit: int | None = None

    def get_num_threads(self) -> int:
        return _Controller.limit or _Unlimited(of_process())

    def set_num_threads(self, num_threads: int) -> None:
        _Controller.limit = None if isinstance(num_threads, _Unlimited) else max(1, int(num_threads))

    def get_version(self) -> None:
        return None


def _limited_blas() -> list[tuple[threadpoolctl.LibController, int]]:
    """The libraries that run fewer threads than they would by themselves, for no reason in the environment."""
    settings = {_variable(name) for name in os.environ if name.endswith("_NUM_THREADS")}
    limited = []
    for pool in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        usual = cores() // 2 if pool.internal_api == "mkl" else cores()  # MKL leaves out hyperthreads.
        count = pool.num_threads
        if count and count < min(usual, _MOST_OPENBLAS_THREADS) and count not in settings:
            limited.append((pool, count))
    return limited


def _earlier_limit() -> int | None:
    """This module loads at first use, which may be inside `threadpool_limits`. That limit shows only in the BLAS."""
    _limited_at_load[:] = still = [(pool, count) for pool, count in _limited_at_load if pool.num_threads == count]
    return min((count for _, count in still), default=None)


_limited_at_load = _limited_blas()
threadpoolctl.register(_Controller)
