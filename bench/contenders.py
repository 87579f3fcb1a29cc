"""ivfkit and the quantised indexes, each in every setting that might be its best."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import rabitqlib

import ivfkit
from bench import peers
from bench.datasets import Data, cache_path

BY_RECALL = "recall"  # A setting in which steps of `recall=` take the place of nprobe.
_NLIST_FACTORS = (1, 2, 4)
_SLOW_FOR_PEERS = ("photosift", "glove100", "tokens")
_RERANKED = (20, 30, 40, 60, 100, 150, 200, 300)


class Contender(NamedTuple):
    library: str
    nlist: int  # 0 for a graph.
    setting: str
    search: Callable[[np.ndarray, int], np.ndarray]  # Queries and nprobe, to the ids of ten neighbours.


def recall_at_step(step: int) -> float:
    return round(1 - 0.5 * 0.96 ** min(step, 150), 4)


def _ivfkit(bits: int, data: Data, nlist: int, saved: Path) -> Iterator[Contender]:
    index, recalls = ivfkit.build(data.base, nlist=nlist, bits=bits), [*map(recall_at_step, range(nlist))]
    yield Contender(f"bits={bits}", nlist, "", lambda queries, nprobe: index.search(queries, nprobe=nprobe)[1])
    yield Contender(
        f"bits={bits}", nlist, BY_RECALL, lambda queries, step: index.search(queries, recall=recalls[step])[1]
    )


def _fast_scan(data: Data, nlist: int, saved: Path) -> Iterator[Contender]:
    if not saved.exists():
        faiss.write_index(peers.trained(data.base, f"IVF{nlist},PQ{data.base.shape[1] // 2}x4fs,RFlat"), str(saved))
    index = faiss.read_index(str(saved))
    cells, current = faiss.extract_index_ivf(index), []
    for reranked in _RERANKED:

        def search(queries: np.ndarray, nprobe: int, reranked: int = reranked) -> np.ndarray:
            if current != [nprobe, reranked]:  # Setting them costs microseconds that a user would not pay.
                current[:], cells.nprobe, index.k_factor = (nprobe, reranked), nprobe, reranked / 10
            return index.search(queries, 10)[1]

        yield Contender("Faiss fast-scan", nlist, f"re-ranks {reranked}", search)


def _rabitq(data: Data, nlist: int, saved: Path) -> Iterator[Contender]:
    if not saved.exists():
        fresh = rabitqlib.IvfIndex(data.base.shape[1], nlist, nbits=32, seed=0)
        fresh.add(data.base)
        fresh.save(saved)
    index = rabitqlib.IvfIndex.load(saved)
    yield Contender("RaBitQ", nlist, "", lambda queries, nprobe: index.search(queries, 10, nprobe)[0])


def _scann(data: Data, nlist: int, saved: Path) -> Iterator[Contender]:
    import scann

    if not saved.exists():
        builder = scann.scann_ops_pybind.builder(data.base, 10, "squared_l2")
        fresh = builder.tree(nlist, 16, training_sample_size=250_000).score_ah(2).reorder(100).build()
        saved.mkdir()
        fresh.serialize(str(saved))
    index = scann.scann_ops_pybind.load_searcher(str(saved))
    for reranked in _RERANKED:

        def search(queries: np.ndarray, nprobe: int, reranked: int = reranked) -> np.ndarray:
            if len(queries) == 1:
                return index.search(queries[0], 10, reranked, nprobe)[0]
            return index.search_batched(queries, 10, reranked, nprobe)[0]

        yield Contender("ScaNN", nlist, f"re-ranks {reranked}", search)


def build_symphony(data: Data) -> rabitqlib.SymqgIndex:
    index = rabitqlib.SymqgIndex(data.base.shape[1], seed=0)
    index.add(data.base, num_threads=1)
    return index


def _symphony(data: Data, nlist: int, saved: Path) -> Iterator[Contender]:
    """A graph, whose breadth of search takes the place of nprobe."""
    if not saved.exists():
        build_symphony(data).save(str(saved))
    index = rabitqlib.SymqgIndex.load(str(saved))
    yield Contender("SymphonyQG", 0, "", lambda queries, breadth: index.search(queries, 10, breadth, num_threads=1)[0])


OURS = {"one_bit": partial(_ivfkit, 1), "eight_bits": partial(_ivfkit, 8)}
PEERS = {"symphony": _symphony, "fast_scan": _fast_scan, "rabitq": _rabitq}
if peers.is_installed("scann"):
    PEERS["scann"] = _scann


def contenders(data: Data, maker: str) -> Iterator[Contender]:
    is_slow_to_try = maker in PEERS and data.name in _SLOW_FOR_PEERS
    for nlist in (
        factor * data.nlist for factor in ((0,) if maker == "symphony" else (1,) if is_slow_to_try else _NLIST_FACTORS)
    ):
        yield from (OURS | PEERS)[maker](data, nlist, cache_path(f"{data.name}_{maker}_{nlist}", data.base))
