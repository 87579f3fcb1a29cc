"""K-means at the sizes of most scikit-learn calls: 100,000 generated rows, from the same start."""

from functools import partial

import faiss
import numpy as np
from scipy import sparse
from sklearn import cluster

import ivfkit
from bench.datasets import generated
from bench.measure import race, report

DATA = ()
_ROWS, _ROUNDS = 100_000, 20


def _compare(rows: np.ndarray, k: int) -> None:
    case, start = f"d {rows.shape[1]}, k {k}", rows[:k]
    ours, theirs = (library.KMeans(k, init=start, max_iter=_ROUNDS, tol=0) for library in (ivfkit, cluster))
    other = faiss.Kmeans(rows.shape[1], k, niter=_ROUNDS, max_points_per_centroid=len(rows))
    fits = partial(ours.fit, rows), partial(theirs.fit, rows), partial(other.train, rows, init_centroids=start)
    time, *rivals = race(*fits, repeats=2, within=0.5)
    report(f"{case}, Lloyd", time, ("scikit-learn", "Faiss")[np.argmin(rivals)], min(rivals), 3 if k < 256 else 6)
    times = race(partial(ours.predict, rows), partial(theirs.predict, rows), within=0.2)
    report(f"{case}, predict", times[0], "scikit-learn", times[1], 3)
    settings = {"init": start, "n_init": 1, "max_iter": 2, "max_no_improvement": None, "random_state": 0}
    times = race(
        *(partial(library.MiniBatchKMeans(k, **settings).fit, rows) for library in (ivfkit, cluster)), repeats=2
    )
    report(f"{case}, mini-batch", times[0], "scikit-learn", times[1], 3)


def run(data: None) -> None:
    for dim in (2, 16, 128, 768):
        rows = generated(_ROWS, dim, 0).base
        ivfkit.MiniBatchKMeans(256).fit(rows[:5000]), ivfkit.KMeans(256, max_iter=3).fit(rows[:5000])  # Compiles.
        for k in (8, 64, 256):
            _compare(rows, k)
    texts = sparse.random_array((20_000, 30_000), density=0.002, format="csr", rng=0)
    times = race(
        *(partial(library.KMeans(20, random_state=0, max_iter=20).fit, texts) for library in (ivfkit, cluster))
    )
    report("sparse, 20,000 x 30,000, k 20", times[0], "scikit-learn", times[1], 1)
