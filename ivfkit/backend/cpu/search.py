"""A whole search in one compiled call, because between calls Python costs as much as a small scan."""

from functools import lru_cache

import numpy as np
from numba import types

from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.metrics import COSINE
from ivfkit._core.rounding import LARGEST_MAGNITUDE
from ivfkit.backend.base import REFUSED
from ivfkit.backend.cpu import scan
from ivfkit.backend.cpu.distance import divide_by_norm, norm
from ivfkit.backend.cpu.records import TableRecord, table_at
from ivfkit.backend.cpu.rows import magnitudes_at
from ivfkit.backend.cpu.scan import scan_queries
from ivfkit.backend.cpu.simd import address_of, floats, longs


@inner
def own_bytes(dim: int, nprobe: int) -> int:
    """For each query: its probes, their keys and its unit vector."""
    return 12 * nprobe + 4 * dim


@lru_cache(64)
def work_bytes(dim: int, cells: int, count: int, nprobe: int, k: int) -> int:
    choosing, scanning = scan.work_bytes(dim, 1, count, nprobe, 0), scan.work_bytes(dim, cells, count, k, nprobe)
    return count * own_bytes(dim, nprobe) + max(choosing, scanning)


@inner
def clear(keys: int, ids: int, count: int) -> None:
    for i in range(count):
        floats(keys)[i], longs(ids)[i] = np.inf, -1


@inner
def prepared(table: TableRecord, queries: int, count: int, units: int) -> int:
    """The queries as the key takes them, in `units` if they must be normalised; or 0 if they are refused."""
    if not magnitudes_at(queries, count * table.dim)[0] <= LARGEST_MAGNITUDE:
        return 0
    if table.key != COSINE:
        return queries
    for at in range(0, 4 * count * table.dim, 4 * table.dim):
        divide_by_norm(queries + at, table.dim, norm(queries + at, table.dim), units + at)
    return units


@inner
def fewest(scanned: Longs) -> int:
    least = scanned[0]
    for rows in scanned:
        least = min(least, rows)
    return least


@entry(
    types.int64, types.int64, types.int64, reads(types.float32, 2),
    writes(types.float32, 2), writes(types.int64, 2), writes(types.int64), writes(types.uint8),
)  # fmt: skip
def search(
    centroids: int, cells: int, nprobe: int, queries: Floats, keys: Floats, ids: Longs, scanned: Longs, work: Array
) -> int:
    """`Backend.search`, given the addresses of the two tables. Returns the fewest rows scanned."""
    table, (count, dim), k, probes = table_at(cells), queries.shape, keys.shape[1], address_of(work)
    probe_keys, rest = probes + 8 * count * nprobe, probes + count * own_bytes(dim, nprobe)
    rows = prepared(table, address_of(queries), count, probe_keys + 4 * count * nprobe)
    if not rows:
        return REFUSED
    clear(probe_keys, probes, count * nprobe)
    clear(address_of(keys), address_of(ids), count * k)
    seen, none = address_of(scanned), np.int64(0)
    scan_queries(table_at(centroids), rows, count, none, none, probe_keys, probes, nprobe, seen, rest)
    scan_queries(table, rows, count, probes, nprobe, address_of(keys), address_of(ids), k, seen, rest)
    return fewest(scanned)
