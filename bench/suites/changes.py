"""What changes cost as an index grows and churns."""

import gc
import tracemalloc

import faiss
import numpy as np

import ivfkit
from bench.datasets import Data
from bench.measure import race, report, timed

DATA = ("photosift",)
_ROWS, _TRIES = 100, 15


def _filled(data: Data, batches: int = 1, share: float = 1) -> ivfkit.IVFIndex:
    index = ivfkit.IVFIndex(data.index.centroids)
    for batch in np.array_split(data.base[: int(share * len(data.base))], batches):
        index.add(batch)
    return index


def run(data: Data) -> None:
    _small_changes(data)
    batched, bulk = race(lambda: _filled(data, len(data.base) // 1000), lambda: _filled(data), repeats=2)
    report(f"{data.name}, fill in batches of 1,000", batched, "one add", bulk, 0.5)
    _churn(data)


def _small_changes(data: Data) -> None:
    large, small, rows = _filled(data), _filled(data, share=0.1), data.queries[:_ROWS]
    groups = np.random.default_rng(0).permutation(len(small))[: _ROWS * _TRIES].reshape(_TRIES, _ROWS)
    calls = {
        "add": lambda i, ids: i.add(rows),
        "upsert": lambda i, ids: i.upsert(rows, ids),
        "remove": lambda i, ids: i.remove(ids),
    }
    peers = {"Faiss": large.to_faiss(), "Faiss, hash map": large.to_faiss()}
    peers["Faiss, hash map"].set_direct_map_type(faiss.DirectMap.Hashtable)
    for name, call in calls.items():
        times = np.median([[timed(lambda: call(index, ids)) for index in (large, small)] for ids in groups], axis=0)  # noqa: B023
        report(f"{data.name}, {name} {_ROWS} rows", times[0], "a tenth the size", times[1], 0.5, "medians")
    for name, peer in peers.items():
        theirs = np.median([timed(lambda: peer.remove_ids(ids)) for ids in groups])  # noqa: B023
        report(f"{data.name}, remove {_ROWS} rows", times[0], name, theirs, 10 if name == "Faiss" else None, "medians")


def _churn(data: Data) -> None:
    def megabytes() -> float:
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / 1e6

    fresh, random = _filled(data), np.random.default_rng(0)
    tracemalloc.start()
    index = _filled(data)
    before = megabytes()
    for _ in range(10):
        ids = random.permutation(len(index))[: len(index) // 2]
        index.remove(ids)
        index.add(data.base[ids], ids)
    del ids
    after = megabytes()
    tracemalloc.stop()
    report(f"{data.name}, memory", before, "float32 rows", data.base.nbytes / 1e6, 1 / 1.5, "MB", "{:.0f}".format)
    report(f"{data.name}, memory after churn", after, "fresh", before, 0.8, "MB", "{:.0f}".format)
    churned, unchurned = race(*(lambda i=i: i.search(data.queries, nprobe=16) for i in (index, fresh)))
    report(f"{data.name}, search after churn", churned, "fresh", unchurned, 0.8)
