"""A folder of 500,000 x 384 float16 rows, against Faiss's mapped IVF and LanceDB."""

import gc
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import faiss
import numpy as np

import ivfkit
from bench import lance, peers
from bench.datasets import Data, generated
from bench.measure import count, in_batches, least_nprobe, race, report, timed

DATA = ()
_ROWS, _DIM, _NLIST = 500_000, 384, 700
_JUDGED, _COLD_QUERIES = 200, 20
Search = Callable[[np.ndarray], np.ndarray]


def _evict(path: Path) -> None:
    gc.collect()  # Pages that are still mapped would stay.
    os.sync()
    for each in (path, *path.rglob("*")):
        if each.is_file():
            with each.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_read() -> int:
    return int(re.findall(r"\nread_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def _cold(path: Path, opened: Callable[[], Search], queries: np.ndarray) -> np.ndarray:
    """The median seconds and bytes of a first query, and then of opening, each after the cache is emptied."""
    figures = []
    for query in queries:
        _evict(path)
        searches = []
        opening, before = timed(lambda: searches.append(opened())), _bytes_read()  # noqa: B023
        figures.append((timed(partial(searches.pop(), query)), _bytes_read() - before, opening))
    return np.median(figures, axis=0)


def _ours(path: Path) -> Search:
    index = ivfkit.open(path)
    return lambda query: index.search(query).ids[0]


def _faiss(path: Path, nprobe: int) -> Search:
    index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP)
    index.nprobe = nprobe
    return lambda query: index.search(query[None], 10)[1][0]


def _lance(path: Path, nprobe: int) -> Search:
    return partial(lance.Lance(path).search, nprobe=nprobe)


def _warm(data: Data, path: Path) -> None:
    mapped, loaded = ivfkit.open(path), ivfkit.load(path)
    for size in (1, 100):
        times = race(*(in_batches(index.search, data.queries, size) for index in (mapped, loaded)))
        report(f"warm, batch {size}", times[0] / len(data.queries), "in memory", times[1] / len(data.queries), 1 / 1.2)
    report("open and a first search, warm", *race(lambda: _ours(path)(data.queries[0])), "limit", 0.1, 1)


def run(data: None) -> None:
    made = generated(_ROWS, _DIM, 2000)
    rows = made.base.astype(np.float16)
    data = Data("disk", rows.astype(np.float32), made.queries)
    del made
    truth, judged = data.truth[:_JUDGED], data.queries[:_JUDGED]

    def recall(search: Search) -> float:
        return data.recall(np.array([search(query) for query in judged]), truth)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ivfkit.build(rows[:20_000], bits=1, path=folder / "to compile").search(judged)
        building = timed(lambda: ivfkit.build(rows, bits=1, path=folder / "ours").close())
        makers = {"Faiss": lambda path: faiss.write_index(peers.trained(data.base, f"IVF{_NLIST},Flat"), str(path))}
        makers["LanceDB"] = partial(lance.Lance.built, rows=rows, nlist=_NLIST)
        openers = {"Faiss": partial(_faiss, folder / "Faiss"), "LanceDB": partial(_lance, folder / "LanceDB")}
        notes = f"recall {recall(_ours(folder / 'ours')):.3f}"
        ours = _cold(folder / "ours", partial(_ours, folder / "ours"), judged[:_COLD_QUERIES])
        for peer, make in makers.items():
            report("build", building, peer, timed(partial(make, folder / peer)), None, notes)
            nprobe = least_nprobe(lambda p: recall(openers[peer](p)), 0.95, 64)  # noqa: B023
            theirs = _cold(folder / peer, partial(openers[peer], nprobe), judged[:_COLD_QUERIES])
            setting = f"nprobe {nprobe}, recall {recall(openers[peer](nprobe)):.3f}"
            report("cold query", ours[0], peer, theirs[0], 2, setting)
            report("its bytes read", ours[1], peer, theirs[1], 10 if peer == "Faiss" else None, show=count)
            report("cold open", ours[2], peer, theirs[2])
        _warm(data, folder / "ours")

        with ivfkit.open(folder / "ours", "a") as index:
            table, groups = lance.Lance(folder / "LanceDB"), np.arange(250).reshape(-1, 5) * 997
            times = [[timed(partial(side.upsert, rows[ids + 1], ids)) for side in (index, table)] for ids in groups]
        ours, theirs = np.median(times, axis=0)
        report("durable upsert of 5 rows", ours, "LanceDB", theirs, 10, f"medians of {len(groups)}")
