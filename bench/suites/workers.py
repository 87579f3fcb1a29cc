"""One and two Dask workers against the plain call. Run it with one thread."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import ivfkit
from bench.datasets import Data
from bench.measure import race, report

DATA = ("photosift",)
_ROUNDS, _NPROBE = 10, 18


def _times(data: Data, rows: object, index: ivfkit.IVFIndex) -> list[float]:
    model = ivfkit.KMeans(data.nlist, init=data.base[: data.nlist], max_iter=_ROUNDS, tol=0)
    np.testing.assert_array_equal(
        index.search(data.queries, nprobe=_NPROBE).ids, data.index.search(data.queries, nprobe=_NPROBE).ids
    )
    return race(lambda: model.fit(rows), repeats=2) + race(
        lambda: index.search(data.queries, nprobe=_NPROBE), repeats=7
    )


def run(data: Data) -> None:
    times = [_times(data, data.base, data.index)]
    for count in (1, 2):
        cluster = LocalCluster(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with cluster, Client(cluster) as client:
            addresses, parts = sorted(client.nthreads()), np.array_split(data.base, 8)
            futures = [client.scatter(part, workers=[addresses[n % count]]) for n, part in enumerate(parts)]
            rows = da.concatenate(
                [da.from_delayed(f, p.shape, p.dtype) for f, p in zip(futures, parts, strict=True)]
            ).persist()
            wait(rows)
            times.append(_times(data, rows, ivfkit.distributed.build(rows, nlist=data.nlist)))
    cases = {f"{_ROUNDS} Lloyd rounds": 1.6, "search, batch 10,000": 1.3}
    for (case, goal), (plain, one, two) in zip(cases.items(), zip(*times, strict=True), strict=True):
        report(f"{data.name}, {case}, one worker", one, "plain call", plain, 0.8)
        report(f"{data.name}, {case}, two workers", two, "one worker", one, goal)
