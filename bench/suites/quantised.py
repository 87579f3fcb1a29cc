"""Against quantised indexes with re-ranking, each at its own least nprobe for recall@10 0.95. One thread."""

from collections.abc import Callable

import faiss
import numpy as np
import rabitqlib
import scann

from bench import peers
from bench.datasets import REAL, Data
from bench.measure import BATCHES, in_batches, least_nprobe, race, report

DATA = REAL
Search = Callable[[np.ndarray, int], np.ndarray]

_GOALS = {10_000: 3, 100: 1.5, 1: 1}
_RERANKED = {"fashion": 40, "photosift": 100, "glove100": 300}


def _fast_scan(data: Data) -> Search:
    index = peers.trained(data.base, f"IVF{data.nlist},PQ{data.base.shape[1] // 2}x4fs,RFlat")
    index.k_factor, cells = _RERANKED.get(data.name, 100) / 10, faiss.extract_index_ivf(index)

    def search(queries: np.ndarray, nprobe: int) -> np.ndarray:
        cells.nprobe = nprobe
        return index.search(queries, 10)[1]

    return search


def _rabitq(data: Data) -> Search:
    index = rabitqlib.IvfIndex(data.base.shape[1], data.nlist, nbits=32, seed=0)
    index.add(data.base)
    return lambda queries, nprobe: index.search(queries, 10, nprobe, num_threads=1)[0]


def _scann(data: Data) -> Search:
    builder = scann.scann_ops_pybind.builder(data.base, 10, "squared_l2")
    index = builder.tree(data.nlist, 16).score_ah(2).reorder(_RERANKED.get(data.name, 100)).build()

    def search(queries: np.ndarray, nprobe: int) -> np.ndarray:
        if len(queries) == 1:
            return index.search(queries[0], leaves_to_search=nprobe)[0]
        return index.search_batched(queries, leaves_to_search=nprobe)[0]

    return search


def run(data: Data) -> None:
    sides: dict[str, Search] = {"ivfkit": lambda queries, nprobe: data.index.search(queries, nprobe=nprobe).ids}
    sides |= {"Faiss fast-scan": _fast_scan(data), "RaBitQ": _rabitq(data), "ScaNN": _scann(data)}
    nprobes = {
        name: least_nprobe(lambda p, side=side: data.recall(side(data.judged, p)), 0.95, data.nlist)
        for name, side in sides.items()
    }
    for size, total in BATCHES.items():
        queries = data.queries[:total]
        calls = (in_batches(lambda batch, n=name: sides[n](batch, nprobes[n]), queries, size) for name in sides)
        ours, *others = np.array(race(*calls)) / len(queries)
        peer = list(sides)[1 + np.argmin(others)]
        notes = f"a query; nprobe {nprobes['ivfkit']} against {nprobes[peer]}"
        report(f"{data.name}, batch {size:,}", ours, peer, min(others), _GOALS[size], notes)
