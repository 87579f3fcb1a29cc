"""From 1,000,000 to 10,000,000 generated rows: each figure's growth beside that of the work behind it."""

import tempfile
import tracemalloc

import numpy as np

import ivfkit
from bench.datasets import generated
from bench.measure import race, report, seconds, timed
from ivfkit.training.cells import plan

DATA = ()
_DIM, _NPROBE = 64, 16


def _figures(base: np.ndarray, queries: np.ndarray) -> dict[str, tuple[float, float]]:
    """By name, a figure and its work."""
    rows, made = len(base), []
    training = timed(lambda: made.append(ivfkit.train_centroids(base)))
    index = ivfkit.IVFIndex(made[0])
    tracemalloc.start()
    adding = timed(lambda: index.add(base))
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    compared = index.search(queries, nprobe=_NPROBE).rows_scanned.mean() + index.nlist
    exactly = index.search_exact(queries[:200]).rows_scanned.mean()
    figures = {
        "train": (training, plan(index.nlist, rows, index.dim, 8).training_rows * index.nlist),
        "add": (adding, rows * index.nlist),
        "search, batch 10,000": (*race(lambda: index.search(queries, nprobe=_NPROBE)), compared),
        "search, singly": (*race(lambda: [index.search(query, nprobe=_NPROBE) for query in queries[:2000]]), compared),
        "exact search": (*race(lambda: index.search_exact(queries[:200])), exactly),
        "memory": (held / 1e6, rows),
        "peak memory": (peak / 1e6, rows),
    }
    with tempfile.TemporaryDirectory() as folder:
        figures["save"] = (timed(lambda: index.save(f"{folder}/index")), rows)
        figures["load"] = (*race(lambda: ivfkit.load(f"{folder}/index"), repeats=2), rows)
    return figures


def run(data: None) -> None:
    large = generated(10_000_000, _DIM)
    ivfkit.build(large.base[:100_000]).search(large.queries)  # Loads the compiled code.
    before, after = (_figures(large.base[:rows], large.queries) for rows in (1_000_000, 10_000_000))
    for name, (figure, work) in after.items():
        show, growth = "{:,.0f} MB".format if "memory" in name else seconds, work / before[name][1]
        notes = f"{show(before[name][0])} at 1,000,000 rows; the work grows {growth:.1f}x"
        report(name, figure, "in proportion", before[name][0] * growth, 1, notes, show)
