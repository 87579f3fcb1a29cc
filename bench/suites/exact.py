"""Exact and radius search against Faiss's flat index, and SciPy's tree in few dimensions."""

import os

import numpy as np
from scipy.spatial import cKDTree

from bench import peers
from bench.datasets import Data
from bench.measure import race, report

DATA = ("geo3", "fashion", "glove100")
_EXACT_GOALS = {"geo3": 50, "fashion": 5, "glove100": 2}
_RADIUS_GOALS = {"geo3": 20, "fashion": 3}


def run(data: Data) -> None:
    index, queries, flat = data.index, data.queries, peers.flat(data.base)
    found = index.search_exact(data.judged)
    assert data.recall(found.ids) == 1
    ours, theirs = race(lambda: index.search_exact(queries), lambda: flat.search(queries, 10), repeats=2)
    notes = f"scans {found.rows_scanned.mean() / len(index):.1%} of the rows"
    report(f"{data.name}, exact", ours, "Faiss flat", theirs, _EXACT_GOALS.get(data.name), notes)
    if index.dim <= 8:
        tree, threads = cKDTree(data.base), int(os.environ["OMP_NUM_THREADS"])
        ours, theirs = race(lambda: index.search_exact(queries), lambda: tree.query(queries, 10, workers=threads))
        report(f"{data.name}, exact", ours, "cKDTree", theirs)
    if data.name == "glove100":
        return

    radius = float(np.median(data.truth[:, 9]))
    counts = np.diff(index.search_radius(data.judged, radius).offsets)
    fewest, most = ((data.truth <= radius * slack).sum(axis=1) for slack in (1 - 1e-5, 1 + 1e-5))
    assert ((fewest <= counts) & (np.minimum(counts, 100) <= most)).all()
    ours, theirs = race(
        lambda: index.search_radius(queries, radius), lambda: flat.range_search(queries, radius), repeats=2
    )
    report(
        f"{data.name}, radius",
        ours,
        "Faiss flat",
        theirs,
        _RADIUS_GOALS.get(data.name),
        f"{counts.mean():.0f} results a query",
    )
