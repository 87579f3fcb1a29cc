"""Rows arriving topic by topic, 200 at a time, and then all replaced by other topics' rows."""

from functools import partial

import numpy as np

import ivfkit
from bench.datasets import Data
from bench.measure import count, race, report, timed

DATA = ("sentences", "fashion", "glove100")
_TOPICS, _BATCH, _MOST_ROWS, _QUERIES = 20, 200, 100_000, 1000


def _compared(index: ivfkit.IVFIndex, queries: np.ndarray) -> float:
    """Rows and centroids, at recall 0.95."""
    curve = index.to("cpu").tune(queries)
    return float(np.interp(0.95, curve.recall, curve.rows_scanned)) + index.nlist


def run(data: Data) -> None:
    rows = data.base[np.random.default_rng(0).permutation(len(data.base))[:_MOST_ROWS]]
    topics = ivfkit.KMeans(_TOPICS, random_state=0, max_iter=20).fit(rows)
    rows, asked = rows[np.argsort(topics.labels_, kind="stable")], topics.predict(data.queries)
    half, border = len(rows) // 2, np.median(topics.labels_)
    phases = {"growing": (rows[:half], asked < border), "replacing": (rows[half : 2 * half], asked > border)}
    ivfkit.IVFIndex(dim=rows.shape[1]).add(rows[:20_000])  # Compiles.
    index = ivfkit.IVFIndex(dim=rows.shape[1])
    for phase, (held, is_asked) in phases.items():
        batches = np.array_split(np.arange(half), half // _BATCH)
        times = [timed(partial(index.upsert, held[ids], ids)) for ids in batches]
        (building,), fresh, queries = race(partial(ivfkit.build, held)), ivfkit.build(held), data.queries[is_asked]
        assert (index.search_exact(queries[:100]).ids == fresh.search_exact(queries[:100]).ids).all()
        case, compared = f"{data.name}, {phase}", [_compared(each, queries[:_QUERIES]) for each in (index, fresh)]
        report(f"{case}: vectors compared", compared[0], "fresh", compared[1], 1 / 1.2, f"{half:,} rows", count)
        report(f"{case}: all changes", sum(times), "a build", building, 1 / 10)
        report(f"{case}: the slowest", max(times), "a build", building, 4)
