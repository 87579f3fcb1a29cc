"""`search(recall=...)` for each kind of query, its cost against a fixed nprobe, and the cases that once had cliffs."""

import itertools
import re

import numpy as np

import ivfkit
from bench import kinds, options
from bench.datasets import REAL, Data
from bench.measure import count, least_nprobe, race, report

DATA = (*REAL, "generated")
DEPTHS, RECALLS = (1, 10, 100), (0.8, 0.95, 0.99)
_QUERIES = 1000


def run(data: Data) -> None:
    if data.name == "generated":
        return _cliffs()
    for kind, tolerance in kinds.TOLERANCES.items():
        if re.search(options.match, kind.__name__):
            trial = kind(data.base, data.judged if kind is kinds.ordinary else data.queries[:_QUERIES])
            metric = "ip" if kind is kinds.twenty_equal_units else "l2"
            index = data.index if trial.rows is data.base else trial.index(metric=metric, bits=options.bits)
            _compare(f"{data.name}, {kind.__name__.replace('_', ' ')}", index, trial, tolerance, kind is kinds.ordinary)


def _compare(case: str, index: ivfkit.IVFIndex, trial: kinds.Trial, tolerance: float, is_ordinary: bool) -> None:
    allow = None if trial.allowed is None else index.select(trial.allowed)
    truth = index.search_exact(trial.queries, max(DEPTHS), allow=allow)

    def measured(k: int, **effort: float) -> tuple[float, float]:
        found = index.search(trial.queries, k, allow=allow, **effort)
        return kinds.recall_of(index, found, truth), found.rows_scanned.mean()

    results = {(k, recall): measured(k, recall=recall) for k, recall in itertools.product(DEPTHS, RECALLS)}
    margin, k, recall = min((got - recall, k, recall) for (k, recall), (got, _) in results.items())
    worst = f"least margin {margin:+.3f}, at k {k} and {recall}" + (" **missed**" if margin < -tolerance else "")
    for recall in RECALLS if is_ordinary else (0.95,):
        nprobe = least_nprobe(lambda p: measured(10, nprobe=p)[0], recall, index.nlist)
        (got, rows), fewest = results[10, recall], measured(10, nprobe=nprobe)[1]
        notes = f"rows scanned; recall {got:.3f}; {worst}"
        report(f"{case}, {recall}", rows, f"nprobe {nprobe}:", fewest, 1 / 1.3 if is_ordinary else None, notes, count)


def _cliffs() -> None:
    random = np.random.default_rng(0)

    def against_exact(case: str, rows: np.ndarray, k: int, allow: list[int] | None) -> None:
        index, query = ivfkit.build(rows[1:]), rows[0]
        times = race(lambda: index.search(query, k, allow=allow), lambda: index.search_exact(query, k, allow=allow))
        report(case, times[0], "exact", times[1], 1 / 1.5)

    against_exact(
        "a list of 3,000 ids", random.standard_normal((100_000, 768), np.float32), 10, [*range(0, 90_000, 30)]
    )
    against_exact("k 40,000", random.standard_normal((300_000, 16), np.float32), 40_000, None)
    for zeros, is_filtered in ((0, False), (50_000, False), (0, True)):
        rows = random.standard_normal((120_000, 32), np.float32)
        rows[:zeros] = 0
        case = "add, then search" + ", half the rows zero" * bool(zeros) + ", with a selection" * is_filtered
        _after_each_add(case, ivfkit.build(rows[:100_000]), rows[100_000:], is_filtered)


def _after_each_add(case: str, index: ivfkit.IVFIndex, rows: np.ndarray, is_filtered: bool) -> None:
    """Over enough adds to take in a calibration."""
    allow = index.select(range(0, 200_000, 2)) if is_filtered else None
    index.search(rows[0], allow=allow)
    searching = race(lambda: [index.search(-row, allow=allow) for row in rows], repeats=1)[0]
    twin = index.to("cpu")
    adding = race(lambda: [twin.add(row) for row in rows], repeats=1)[0]
    both = race(lambda: [(index.add(row), index.search(-row, allow=allow)) for row in rows], repeats=1)[0]
    report(case, both / len(rows), "apart", (searching + adding) / len(rows), 1 / 2)
