"""Runs the sweep. IVFKIT_SWEEP, a regular expression, picks cases by name, such as "^add, batch"."""

import os
import re
import tempfile
from pathlib import Path

import numpy as np

from bench.measure import race, report, seconds
from bench.sweep.calls import CALLS
from bench.sweep.points import points

DATA = ()
_ALLOWANCE = 40e-6  # A call, on top of the peer's time.


def run(data: None) -> None:
    outcomes: dict[str, list[tuple[float, bool, str]]] = {name: [] for name in CALLS}
    with tempfile.TemporaryDirectory() as folder:
        for point in points(Path(folder)):
            for name, call in CALLS.items():
                case = f"{name}, {point.name}"
                wanted = point.factor in ("centre", *call.factors) and re.search(os.getenv("IVFKIT_SWEEP", ""), case)
                if not wanted or (match := call.prepare(point)) is None:
                    continue
                if match.theirs is None:
                    print(f"| {case} | {seconds(*race(match.ours, within=0.2))} | | | | no equivalent |", flush=True)
                    continue
                ours, theirs = race(match.ours, match.theirs, within=0.5)
                report(case, ours, match.peer, theirs, theirs / (theirs + _ALLOWANCE))
                where = f"{point.name}: {seconds(ours)} against {seconds(theirs)}"
                outcomes[name].append((theirs / ours, ours > theirs + _ALLOWANCE, where))
                del match

    print("\n| Call | Points | Missed | Median ratio | Worst ratio | Where |\n|---|---|---|---|---|---|")
    for name, found in outcomes.items():
        if found:
            ratios, missed, _ = zip(*found, strict=True)
            worst, _, where = min(found)
            print(f"| `{name}` | {len(found)} | {sum(missed)} | {np.median(ratios):.2f}x | {worst:.2f}x | {where} |")
