"""Approximate search against Faiss's IndexIVFFlat, with the same centroids and nprobe."""

from bench.datasets import REAL, Data
from bench.measure import BATCHES, in_batches, least_nprobe, race, report

DATA = REAL
_GOALS = {10_000: 10, 100: 5, 1: 2.5}


def run(data: Data) -> None:
    index = data.index
    nprobe = least_nprobe(lambda p: data.recall(index.search(data.judged, nprobe=p).ids), 0.95, index.nlist)
    peer = index.to_faiss()
    peer.nprobe = nprobe
    ours, theirs = (
        data.recall(index.search(data.judged, nprobe=nprobe).ids),
        data.recall(peer.search(data.judged, 10)[1]),
    )
    assert ours >= theirs - 0.001
    for size, total in BATCHES.items():
        queries = data.queries[:total]
        sides = (lambda batch: index.search(batch, nprobe=nprobe), lambda batch: peer.search(batch, 10))
        times = [time / len(queries) for time in race(*(in_batches(side, queries, size) for side in sides))]
        notes = f"a query; nprobe {nprobe}, recall {ours:.3f}"
        report(f"{data.name}, batch {size:,}", times[0], "Faiss", times[1], _GOALS[size], notes)
