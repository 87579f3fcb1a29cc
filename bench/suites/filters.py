"""A different filter for each query, at the default recall, against Faiss with a bitmap and LanceDB at 0.95."""

import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import ivfkit
from bench.datasets import Data
from bench.lance import Lance
from bench.measure import least_nprobe, race, report, seconds, timed
from ivfkit.index.evaluation import true_distances

DATA = ("sentences", "photosift")
_QUERIES, _LANCE_QUERIES = 100, 20
_SHARES = (0.9, 0.1, 0.01, 0.001)


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(values)).astype(np.int32)


def run(data: Data) -> None:
    """A filter is a range of one column. `along` ranks the rows on their main axis, so it is related to the query."""
    random, sample = np.random.default_rng(0), data.base[:: len(data.base) // 5000]
    axis = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][0]
    columns = {"unrelated": _ranks(random.random(len(data.base))), "along": _ranks(data.base @ axis)}
    indexes = [ivfkit.build(data.base, metadata=columns, bits=bits) for bits in (8, 1)]
    peer, places = indexes[0].to_faiss(), np.sort(data.base @ axis).searchsorted(data.queries[:_QUERIES] @ axis)
    with tempfile.TemporaryDirectory() as folder:
        table = Lance.built(Path(folder), data.base, indexes[0].nlist, **columns)
        for share in _SHARES:
            width = int(share * len(data.base))
            anywhere = random.integers(len(data.base) - width, size=_QUERIES)
            for kind, name, starts in (
                ("unrelated", "unrelated", anywhere),
                ("near the query", "along", (places - width // 2).clip(0, len(data.base) - width)),
                ("a region elsewhere", "along", anywhere),
            ):
                ranges = [(start, start + width) for start in starts.tolist()]
                _compare(f"{data.name}, {share:.1%}, {kind}", data, indexes, peer, table, name, columns[name], ranges)
    _after_a_write(data, indexes[0])


def _compare(
    case: str, data: Data, indexes: list[ivfkit.IVFIndex], peer: faiss.Index, table: Lance, name: str,
    column: np.ndarray, ranges: list[tuple[int, int]],
) -> None:  # fmt: skip
    queries, filters = data.queries[:_QUERIES], [{name: {"$gte": low, "$lt": high}} for low, high in ranges]
    rough = np.vecdot(data.base, data.base) - 2 * queries @ data.base.T
    masks = ((column >= low) & (column < high) for low, high in ranges)
    near = (np.argpartition(np.where(mask, keys, np.inf), 50)[:50] for mask, keys in zip(masks, rough, strict=True))
    truth = np.vstack(
        [true_distances(data.base[rows], query[None], 10) for rows, query in zip(near, queries, strict=True)]
    )

    def with_bitmap(nprobe: int) -> np.ndarray:
        found = []
        for query, (low, high) in zip(queries, ranges, strict=True):
            bitmap = np.packbits((column >= low) & (column < high), bitorder="little")
            settings = faiss.SearchParametersIVF(sel=faiss.IDSelectorBitmap(bitmap), nprobe=nprobe)
            found.append(peer.search(query[None], 10, params=settings)[1][0])
        return np.array(found)

    nprobe = least_nprobe(lambda p: data.recall(with_bitmap(p), truth), 0.95, peer.nlist)
    asked = zip(queries[:_LANCE_QUERIES], ranges, strict=False)
    lance = min(timed(partial(table.search, q, nprobe, f"{name} >= {a} AND {name} < {b}")) for q, (a, b) in asked)
    theirs = race(partial(with_bitmap, nprobe), repeats=2)[0] / _QUERIES
    for index in indexes:
        ids = index.search(queries, where=filters).ids
        assert all(
            ((column[row] >= low) & (column[row] < high)).all() for row, (low, high) in zip(ids, ranges, strict=True)
        )
        singly, batched = race(
            lambda: [index.search(query, where=where) for query, where in zip(queries, filters, strict=True)],  # noqa: B023
            partial(index.search, queries, where=filters),
        )
        notes = f"recall {data.recall(ids, truth):.3f}; batched {seconds(batched / _QUERIES)}; LanceDB {seconds(lance)}"
        faster = min((theirs, "Faiss"), (lance, "LanceDB"))
        report(f"{case}, bits={index.bits}", singly / _QUERIES, faster[1], faster[0], 3, notes)


def _after_a_write(data: Data, index: ivfkit.IVFIndex) -> None:
    search, times = partial(index.search, data.queries[0], where={"unrelated": {"$lt": len(index) // 10}}), []
    for row in data.queries[:200]:
        index.add(row, metadata={"unrelated": 0})
        times.append([timed(search), timed(search)])
    after, before = np.median(times, axis=0)
    report(f"{data.name}, 10%, just after a write", after, "otherwise", before, 0.5, "medians")
