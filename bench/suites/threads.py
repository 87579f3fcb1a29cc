"""Two threads against one, on large work."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

import ivfkit
from bench.datasets import Data
from bench.measure import race, report
from ivfkit.backend.cpu.threads import thread_count

DATA = ("photosift",)


def _use_threads(count: int) -> None:
    os.environ["NUMBA_NUM_THREADS"] = str(count)
    thread_count.cache_clear()


def run(data: Data) -> None:
    index, queries, rows, given = data.index, data.queries, data.base[:250_000], thread_count()
    radius = float(np.median(index.search(queries[:200]).distances[:, -1]))
    small = ivfkit.build(data.base, bits=1)
    model = ivfkit.KMeans(data.nlist, init=rows[: data.nlist], max_iter=10, tol=0)
    calls: dict[str, Callable[[], object]] = {
        "search, batch 10,000": lambda: index.search(queries, nprobe=18),
        "search, batches of 100": lambda: [index.search(batch, nprobe=18) for batch in np.array_split(queries, 100)],
        "search, batches of 100, bits=1": lambda: [small.search(batch) for batch in np.array_split(queries, 100)],
        "exact search": lambda: index.search_exact(queries[:2000]),
        "radius search": lambda: index.search_radius(queries[:2000], radius),
        "train": lambda: ivfkit.train_centroids(data.base, data.nlist),
        "add": lambda: ivfkit.IVFIndex(index.centroids).add(data.base),
        "10 Lloyd rounds": lambda: model.fit(rows),
        "predict": lambda: model.predict(rows),
    }
    for name, call in calls.items():
        two, one = race(*((partial(_use_threads, count), call) for count in (2, 1)))
        report(f"{data.name}, {name}", two, "one thread", one, 1.7)
    _use_threads(given)
