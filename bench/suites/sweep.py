"""Runs the sweep, and sums it up by call."""

import re
import tempfile
from pathlib import Path

import numpy as np

import ivfkit
from bench import options
from bench.datasets import generated
from bench.measure import race, report, seconds
from bench.sweep import commands, features  # noqa: F401 (they add to CALLS)
from bench.sweep.calls import CALLS, Match
from bench.sweep.points import points

DATA = ()
_ALLOWANCE = 40e-6  # A call, on top of the peer's time.
_SECONDS = 0.25  # A case.


def _time(case: str, match: Match | None) -> tuple[float, float] | None:
    if match is None:
        return None
    if match.theirs is None:
        print(f"| {case} | {seconds(*race(match.ours, within=_SECONDS))} | | | | no equivalent |", flush=True)
        return None
    ours, theirs = race(match.ours, match.theirs, within=_SECONDS)
    report(case, ours, match.peer, theirs, theirs / (theirs + _ALLOWANCE))
    return ours, theirs


def run(data: None) -> None:
    ivfkit.build(rows := generated(30_000).base).search(rows[:1])  # A long call is timed only once, so compile first.
    outcomes: dict[str, list[tuple[float, bool, str]]] = {name: [] for name in CALLS}
    with tempfile.TemporaryDirectory() as folder:
        for point in points(Path(folder)):
            for name, call in CALLS.items():
                case = f"{name}, {point.name}"
                wanted = point.factor in ("centre", *call.factors) and re.search(options.match, case)
                if wanted and (times := _time(case, call.prepare(point))):
                    ours, theirs = times
                    where = f"{point.name}: {seconds(ours)} against {seconds(theirs)}"
                    outcomes[name].append((theirs / ours, ours > theirs + _ALLOWANCE, where))

    print("\n| Call | Points | Missed | Median ratio | Worst ratio | Where |\n|---|---|---|---|---|---|")
    for name, found in outcomes.items():
        if found:
            ratios, missed, _ = zip(*found, strict=True)
            worst, _, where = min(found)
            print(f"| `{name}` | {len(found)} | {sum(missed)} | {np.median(ratios):.2f}x | {worst:.2f}x | {where} |")
