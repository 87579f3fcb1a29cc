"""Training plus adding, and the rows that each trainer's cells make a search scan."""

import os

import faiss
import numpy as np

import ivfkit
from bench import peers
from bench.datasets import REAL, Data
from bench.measure import count, race, report

DATA = REAL


def rows_at_recall(data: Data, centroids: np.ndarray) -> float:
    """At recall@10 0.95 on all the queries, between whole values of nprobe."""
    index = ivfkit.IVFIndex(centroids)
    index.add(data.base)
    rows = []
    for start in range(0, len(data.queries), 2000):
        curve = index.tune(data.queries[start : start + 2000])
        rows.append(np.interp(0.95, curve.recall, curve.rows_scanned))
    return float(np.mean(rows))


def _against_superkmeans(data: Data, rows: float) -> None:
    from superkmeans import SuperKMeans

    x, threads, made = data.base, int(os.environ["OMP_NUM_THREADS"]), []
    ours, theirs = race(
        lambda: ivfkit.train_centroids(x, data.nlist),
        lambda: made.append(SuperKMeans(data.nlist, x.shape[1], hierarchical=True, n_threads=threads).train(x)),
        repeats=2,
    )
    report(f"{data.name}, train", ours, "SuperKMeans", theirs)
    report(f"{data.name}, rows scanned", rows, "SuperKMeans", rows_at_recall(data, made[-1]), show=count)


def run(data: Data) -> None:
    x, nlist, made = data.base, data.nlist, []
    data.index.search(data.queries[:1])
    ours, searched, theirs = race(
        lambda: ivfkit.build(x, nlist=nlist),
        lambda: ivfkit.build(x, nlist=nlist).search(data.queries[:1]),
        lambda: made.append(peers.trained(x, f"IVF{nlist},Flat")),
        repeats=2,
    )
    report(f"{data.name}, train and add", ours, "Faiss", theirs, 4)
    report(f"{data.name}, the same and a first search", searched, "Faiss", theirs, 2)

    rows = rows_at_recall(data, data.index.centroids)
    their_rows = rows_at_recall(data, faiss.extract_index_ivf(made[-1]).quantizer.reconstruct_n(0, nlist))
    goal = 1 / 0.85 if data.name == "glove100" else 1
    report(f"{data.name}, rows scanned", rows, "Faiss", their_rows, goal, "at recall 0.95", count)
    if peers.is_installed("superkmeans"):
        _against_superkmeans(data, rows)
