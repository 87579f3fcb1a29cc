"""Timing and reporting."""

import bisect
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Side = Callable[[], object] | tuple[Callable[[], object], Callable[[], object]]  # A call, or a set-up and a call.

BATCHES = {10_000: 10_000, 100: 2000, 1: 1000}  # Batch size: queries timed.


def machine() -> str:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    extensions = [name for name in ("avx2", "avx512f", "avx512vnni", "neon") if features.get(name)]
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} ({binding.get_host_cpu_name()}; {', '.join(extensions)})"


def timed(side: Side) -> float:
    if isinstance(side, tuple):
        side[0]()
        side = side[1]
    start = time.perf_counter()
    side()
    return time.perf_counter() - start


def race(*sides: Side, repeats: int = 3, within: float | None = None) -> list[float]:
    """Each side's best time. The sides take turns, and the first turn doubles as the warm-up.

    With `within`, turns go on for that many seconds, and one that takes ten times as long is the only one.
    """
    turns, start = [], time.perf_counter()
    while True:
        turns.append([timed(side) for side in sides])
        spent = time.perf_counter() - start
        if (len(turns) >= repeats and spent >= (within or 0)) or (within and spent > 10 * within):
            return np.min(turns, axis=0).tolist()


def run_python(*arguments: str, **variables: str) -> None:
    subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=True, capture_output=True)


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
