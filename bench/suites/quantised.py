"""Against quantised indexes with re-ranking and a graph, each side in its best setting for recall@10 0.95."""

from collections.abc import Callable
from functools import partial

import numpy as np

import ivfkit
from bench import curves, options
from bench.contenders import BY_RECALL, OURS, PEERS, Contender, build_symphony, contenders, recall_at_step
from bench.datasets import REAL, Data, cached
from bench.measure import BATCHES, in_batches, least_nprobe, race, report, seconds, timed

DATA = REAL
_GOALS = {10_000: 3, 100: 2, 1: 1}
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
    for maker in OURS | PEERS:
        sides = list(contenders(data, maker))
        if maker in OURS:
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


def _setting(side: Contender, effort: int) -> str:
    if side.setting == BY_RECALL:
        return f"nlist {side.nlist:,}, recall {recall_at_step(effort):.3f}"
    return (
        f"nlist {side.nlist:,}, nprobe {effort}{side.setting and ', '}{side.setting}" if side.nlist else f"ef {effort}"
    )


def _untuned(data: Data, graph: tuple[Contender, int]) -> None:
    """With every argument but `bits` at its default. The graph's slow build is timed once, and remembered."""
    built, queries = [], data.queries[: BATCHES[1]]
    building = timed(lambda: built.append(ivfkit.build(data.base, bits=1)))
    index, calibrating = built[0], timed(lambda: built[0].search(queries[0]))
    theirs = cached(
        f"{data.name}_symphony_seconds", (data.base,), lambda: np.array(timed(lambda: build_symphony(data)))
    )
    notes = f"nlist {index.nlist:,}; the first search takes {seconds(calibrating)} more"
    report(f"{data.name}, build, bits=1", building, graph[0].library, float(theirs), 10, notes)
    ours, theirs = race(in_batches(index.search, queries, 1), searching(*graph, queries, 1), repeats=5)
    notes = f"recall {data.recall(index.search(data.judged).ids):.3f}"
    report(
        f"{data.name}, batch 1, bits=1, defaults",
        ours / len(queries),
        graph[0].library,
        theirs / len(queries),
        None,
        notes,
    )


def run(data: Data) -> None:
    chosen = finalists(data)
    one_bit, eight_bits, graph, *quantised = range(len(OURS | PEERS))
    for size, sides in chosen.items():
        queries = data.queries[: BATCHES[size]]
        times = np.array(race(*(searching(*side, queries, size) for side in sides), repeats=5)) / len(queries)
        matches = [([one_bit], [graph]), ([eight_bits], quantised)]
        for match in [([one_bit, eight_bits], [graph, *quantised])] if size > 100 else matches:
            ours, peer = (min(group, key=times.__getitem__) for group in match)
            others = [
                f"{sides[n][0].library} {seconds(times[n])}" for group in match for n in group if n not in (ours, peer)
            ]
            notes = "; ".join([f"{_setting(*sides[ours])}, against {_setting(*sides[peer])}", *others])
            case = f"{data.name}, batch {size:,}, {sides[ours][0].library}"
            report(case, times[ours], sides[peer][0].library, times[peer], _GOALS[size], notes)
    _untuned(data, chosen[1][graph])
    if options.plots:
        panels = {
            size: {side.library: _curve(data, side, nprobe, size) for side, nprobe in sides}
            for size, sides in chosen.items()
        }
        curves.plot(data.name, panels, options.plots / f"throughput-{data.name}.svg")
