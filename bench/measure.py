"""Timing and reporting."""

import bisect
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

BATCHES = {10_000: 10_000, 100: 2000, 1: 1000}  # Batch size: queries timed.


def machine() -> str:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    extensions = [name for name in ("avx2", "avx512f", "avx512vnni", "neon") if features.get(name)]
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} ({binding.get_host_cpu_name()}; {', '.join(extensions)})"


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(*sides: Callable[[], object], repeats: int = 3) -> list[float]:
    """Each side's best time. The sides take turns, and the first turn doubles as the warm-up."""
    return np.min([[timed(side) for side in sides] for _ in range(repeats)], axis=0).tolist()


def in_batches(search: Callable[[np.ndarray], object], queries: np.ndarray, size: int) -> Callable[[], object]:
    return lambda: [search(queries[start : start + size]) for start in range(0, len(queries), size)]


def least_nprobe(recall_at: Callable[[int], float], target: float, nlist: int) -> int:
    high = 1
    while high < nlist and recall_at(high) < target:
        high = min(2 * high, nlist)
    low = high // 2 + 1
    return low + bisect.bisect_left(range(low, high), True, key=lambda nprobe: recall_at(nprobe) >= target)


def heading(title: str) -> None:
    print(f"\n### {title}\n\n| Case | ivfkit | Peer | Ratio | Goal | Notes |\n|---|---|---|---|---|---|")


def seconds(value: float) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e3)) if value * s >= 0.9995), ("us", 1e6))
    return f"{value * scale:.3g} {unit}"


def report(
    case: str, ours: float, peer: str, theirs: float, goal: float | None = None, notes: str = "",
    show: Callable[[float], str] = seconds,
) -> None:  # fmt: skip
    """The ratio is the peer's figure over ours, so above 1 is better, and the goal is its least value."""
    ratio = theirs / ours
    verdict = "" if goal is None else f"{goal:.3g}x" + ("" if ratio >= goal else " **missed**")
    print(f"| {case} | {show(ours)} | {peer} {show(theirs)} | {ratio:.2f}x | {verdict} | {notes} |", flush=True)


def count(value: float) -> str:
    return f"{value:,.0f}"
