"""A whole search, queued without a wait until its results are wanted."""

from typing import Any

import numpy as np

from ivfkit.arrays import Array
from ivfkit.backend.base import REFUSED, Found
from ivfkit.backend.cuda.launch import Launcher
from ivfkit.backend.cuda.scan import scan
from ivfkit.backend.cuda.source import constant
from ivfkit.backend.table import Table
from ivfkit.metrics import COSINE
from ivfkit.rounding import LARGEST_MAGNITUDE
from ivfkit.spans import spans

_UPLOAD_QUERIES = 16_384  # Fewer would leave the tiles of a thousand cells part empty.


def _results_in(memory: Array, count: int, k: int) -> Found:
    """One block of memory, so that one copy brings it to the host."""
    ids, scanned, keys = memory[: 8 * count * k], memory[8 * count * k : -4 * count * k], memory[-4 * count * k :]
    return Found(keys.view(np.float32).reshape(count, k), ids.view(np.int64).reshape(count, k), scanned.view(np.int64))


def search(
    launch: Launcher, upload_stream: Any, centroids: Table, table: Table, queries: Array, nprobe: int, k: int
) -> tuple[Found, int]:
    """`Backend.search`. Host queries go up in pieces, each while the one before is searched."""
    xp, count = table.backend.xp, len(queries)
    memory = xp.empty(count * (12 * k + 8), np.uint8)
    found = _results_in(memory, count, k)
    if isinstance(queries, np.ndarray):
        uploads = []  # Held until the wait: the pool would hand a freed one straight to the next upload.
        for part in spans(count, _UPLOAD_QUERIES):
            with upload_stream:
                uploads.append(xp.asarray(queries[part]))
            xp.cuda.get_current_stream().wait_event(upload_stream.record())
            _queue(launch, centroids, table, uploads[-1], nprobe, *(field[part] for field in found))
        found = _results_in(memory.get(), count, k)
        scanned = found.rows_scanned
    else:
        _queue(launch, centroids, table, queries, nprobe, *found)
        scanned = found.rows_scanned.get()
    return found, max(int(scanned.min()), REFUSED)


def _queue(
    launch: Launcher, centroids: Table, table: Table, given: Array, nprobe: int, keys: Array, ids: Array, scanned: Array
) -> None:
    xp, count = table.backend.xp, len(given)
    queries = xp.empty(given.shape, np.float32)
    probe_keys, probes = xp.empty((count, nprobe), np.float32), xp.empty((count, nprobe), np.int64)
    admitted = (*given.shape, table.key == COSINE, LARGEST_MAGNITUDE, queries)
    emptied = (nprobe, probe_keys, probes, keys.shape[1], keys, ids, scanned)
    launch("admit_queries", count * constant("TEAM"), given, *admitted, *emptied)
    scan(launch, centroids, queries, None, probe_keys, probes, None)
    scan(launch, table, queries, probes, keys, ids, scanned)
