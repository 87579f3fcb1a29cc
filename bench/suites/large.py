"""10,000,000 x 384 float16 rows, built and searched by a process with 1.5 GB of private memory."""

import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ivfkit
from bench.measure import in_batches, race, report, seconds, timed

DATA = ()
_ROWS, _DIM, _QUERIES, _CAP = 10_000_000, 384, 200, 1_500_000_000
_CHUNK = 20_000


def _chunks() -> Iterator[np.ndarray]:
    """1,000 overlapping clusters in 24 hidden dimensions, plus noise."""
    random = np.random.default_rng(0)
    centres, axes = (random.standard_normal(shape, np.float32) for shape in ((1000, 24), (24, _DIM)))
    while True:
        points = centres[random.integers(len(centres), size=_CHUNK)] + random.standard_normal((_CHUNK, 24), np.float32)
        yield points @ axes + 2 * random.random((_CHUNK, _DIM), np.float32) - 1


def _generate(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Writes the rows. Returns queries and their true neighbours."""
    chunks, done = _chunks(), 0
    rows, queries = np.lib.format.open_memmap(path, "w+", np.float16, (_ROWS, _DIM)), next(chunks)[:_QUERIES]
    keys, ids = np.zeros((_QUERIES, 0)), np.zeros((_QUERIES, 0), int)
    while done < _ROWS:
        part = slice(done, done := min(done + len(chunk := next(chunks)), _ROWS))
        rows[part] = chunk[: done - part.start]
        stored = rows[part].astype(np.float32)
        scores = np.vecdot(stored, stored) - 2 * queries @ stored.T
        best = np.argpartition(scores, 10)[:, :10]
        keys, ids = np.hstack([keys, np.take_along_axis(scores, best, 1)]), np.hstack([ids, best + part.start])
    rows.flush()
    return queries, np.take_along_axis(ids, np.argsort(keys)[:, :10], 1)


def _capped(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
    (queries, truth), rows = _generate(folder / "rows.npy"), np.load(folder / "rows.npy", mmap_mode="r")
    ivfkit.build(rows[:20_000], bits=1, path=folder / "to compile").search(queries)
    building = timed(lambda: ivfkit.build(rows, bits=1, path=folder / "index").close())
    size = sum(path.stat().st_size for path in (folder / "index").iterdir())
    notes = f"GB; built in {seconds(building)}"
    report("on disk", size / 1e9, "input", rows.nbytes / 1e9, 1 / 1.2, notes, "{:.2f}".format)
    report("open and a first search", *race(lambda: ivfkit.open(folder / "index").search(queries[0])), "limit", 0.1, 1)
    index = ivfkit.open(folder / "index")
    recall = (index.search(queries).ids[:, :, None] == truth[:, None]).sum() / truth.size
    notes = (
        f"nlist {index.nlist:,}; a warm query takes {seconds(race(in_batches(index.search, queries, 1))[0] / _QUERIES)}"
    )
    report("share of neighbours missed", 1 - recall, "asked for", 0.05, 1, notes, "{:.3f}".format)


def run(data: None) -> None:
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_capped, [Path(folder)])
