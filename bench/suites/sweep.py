"""One factor at a time around 100,000 x 128 generated rows, against Faiss and scikit-learn."""

import faiss
import numpy as np
from sklearn import cluster

import ivfkit
from bench.datasets import generated
from bench.measure import race, report

DATA = ()
_CENTRE = {"rows": 100_000, "dim": 128, "batch": 1000, "k": 10, "metric": "l2", "dtype": "float32"}
_FACTORS = {
    "rows": (1000, 10_000, 100_000, 1_000_000),
    "dim": (2, 17, 100, 384, 768, 1536),
    "batch": (1, 10, 100, 10_000),
    "k": (1, 100, 1000),
    "metric": ("cosine", "ip"),
    "dtype": ("uint8", "float16", "float64"),
}
_NPROBE, _CLUSTERS = 8, 64


def run(data: None) -> None:
    for factor, values in _FACTORS.items():
        for value in values:
            _point(f"{factor} {value}", factor in ("rows", "dim", "dtype"), **_CENTRE | {factor: value})


def _point(case: str, trains: bool, rows: int, dim: int, batch: int, k: int, metric: str, dtype: str) -> None:
    data = generated(rows, dim, batch)
    base, queries = (
        ((5 * x + 128).clip(0, 255) if dtype == "uint8" else x).astype(dtype) for x in (data.base, data.queries)
    )
    index = ivfkit.build(base, metric=metric)
    peer, few = index.to_faiss(), queries[:200]
    peer.nprobe = _NPROBE
    flat = faiss.IndexFlat(dim, peer.metric_type)
    flat.add(base)
    calls = {
        "search": (lambda: index.search(queries, k, nprobe=_NPROBE), "Faiss", lambda: peer.search(queries, k)),
        "exact": (lambda: index.search_exact(few, k), "Faiss flat", lambda: flat.search(few, k)),
    }
    if trains:
        init = base[:_CLUSTERS].astype(np.float32)
        ours, theirs = (library.KMeans(_CLUSTERS, init=init, max_iter=5, tol=0) for library in (ivfkit, cluster))
        calls["k-means"] = (lambda: ours.fit(base), "scikit-learn", lambda: theirs.fit(base))
    for name, (our_call, peer_name, their_call) in calls.items():
        times = race(our_call, their_call, repeats=2 if rows * dim * batch > 10**9 else 10)
        report(f"{case}, {name}", times[0], peer_name, times[1], 1)
