"""Against quantised indexes with re-ranking and a graph, each side in its best setting for recall@10 0.95."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bench import curves, options
from bench.contenders import MAKERS, Contender, contenders
from bench.datasets import REAL, Data, cached
from bench.measure import BATCHES, in_batches, least_nprobe, race, report, seconds

DATA = REAL
_GOALS = {10_000: 3, 100: 1.5, 1: 1}
_RECALL = 0.95
_MOST_BREADTH = 4096
_CURVE = (0.4, 0.65, 1, 1.6, 2.5)  # Times the nprobe for that recall.
_TRIAL_QUERIES = {10_000: 3000, 100: 500, 1: 500}


def nprobe_for(data: Data, side: Contender, recall: float) -> int:
    """0 if half of the cells is not enough, as happens when too few rows are re-ranked."""

    def recall_at(nprobe: int) -> float:
        return data.recall(side.search(data.judged, nprobe))

    nprobe = least_nprobe(recall_at, recall, side.nlist // 2 or _MOST_BREADTH)
    return nprobe if recall_at(nprobe) >= recall else 0


def searching(side: Contender, nprobe: int, queries: np.ndarray, size: int) -> Callable[[], object]:
    return in_batches(lambda batch: side.search(batch, nprobe), queries, size)


def _trials(data: Data, sides: list[Contender], queries: dict[int, int]) -> np.ndarray:
    """For each batch size, the number of the fastest side and its nprobe."""
    able = [(number, nprobe) for number, side in enumerate(sides) if (nprobe := nprobe_for(data, side, _RECALL))]
    times = [
        race(*(searching(sides[number], nprobe, data.queries[:count], size) for number, nprobe in able), repeats=2)
        for size, count in queries.items()
    ]
    return np.array(able)[np.argmin(times, axis=1)]


def finalists(data: Data) -> dict[int, list[tuple[Contender, int]]]:
    """By batch size, each library's best setting and its nprobe. The peers' slow trials are cached."""
    chosen: dict[int, list[tuple[Contender, int]]] = {size: [] for size in BATCHES}
    for maker in MAKERS:
        sides = list(contenders(data, maker))
        if maker == "ivfkit":
            best = _trials(data, sides, BATCHES)
        else:
            best = cached(f"{data.name}_{maker}_best", (data.base,), partial(_trials, data, sides, _TRIAL_QUERIES))
        for size, (number, nprobe) in zip(BATCHES, best.tolist(), strict=True):
            chosen[size].append((sides[number], nprobe))
    return chosen


def _curve(data: Data, side: Contender, nprobe: int, size: int) -> curves.Curve:
    queries, nprobes = data.queries[: BATCHES[size]], sorted({round(nprobe * factor) for factor in _CURVE})
    times = race(*(searching(side, each, queries, size) for each in nprobes), repeats=1 if size > 100 else 2)
    return [
        (data.recall(side.search(data.judged, each)), len(queries) / time)
        for each, time in zip(nprobes, times, strict=True)
    ]


def run(data: Data) -> None:
    chosen = finalists(data)
    for size, sides in chosen.items():
        queries = data.queries[: BATCHES[size]]
        times = np.array(race(*(searching(*side, queries, size) for side in sides), repeats=5)) / len(queries)
        peer = 1 + int(times[1:].argmin())
        notes = [
            f"nlist {side.nlist:,}, nprobe {nprobe}{side.setting and ', '}{side.setting}"
            if side.nlist
            else f"ef {nprobe}"
            for side, nprobe in sides
        ]
        others = [f"{sides[n][0].library} {seconds(times[n])}" for n in range(1, len(sides)) if n != peer]
        notes = f"{notes[0]}, against {notes[peer]}; {', '.join(others)}"
        report(f"{data.name}, batch {size:,}", times[0], sides[peer][0].library, times[peer], _GOALS[size], notes)
    if options.plots:
        panels = {
            size: {side.library: _curve(data, side, nprobe, size) for side, nprobe in sides}
            for size, sides in chosen.items()
        }
        curves.plot(data.name, panels, options.plots / f"throughput-{data.name}.svg")
