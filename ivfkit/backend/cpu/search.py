"""A whole search in one compiled call, because between calls Python costs as much as a small scan."""

from functools import lru_cache

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner, reads
from ivfkit._core.metrics import COSINE
from ivfkit._core.rounding import LARGEST_MAGNITUDE
from ivfkit.backend.base import REFUSED
from ivfkit.backend.cpu import scan
from ivfkit.backend.cpu.distance import divide_by_norm, norm
from ivfkit.backend.cpu.mapped import is_any_damaged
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
    choosing, scanning = scan.work_bytes(dim, 1, count, 0, nprobe), scan.work_bytes(dim, cells, count, nprobe, k)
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
def fewest(table: int, scanned: Longs) -> int:
    least = REFUSED if is_any_damaged(table) else scanned[0]
    for rows in scanned:
        least = min(least, rows)
    return least


@inner
def nearest_cells(centroids: TableRecord, nprobe: int, queries: Floats, scanned: Longs, work: Array) -> tuple[int, ...]:
    """The addresses of the `prepared` queries, their probes, the probes' keys, and the rest of `work`."""
    (count, dim), probes, none = queries.shape, address_of(work), np.int64(0)
    keys, rest = probes + 8 * count * nprobe, probes + count * own_bytes(dim, nprobe)
    rows = prepared(centroids, address_of(queries), count, keys + 4 * count * nprobe)
    if rows:
        clear(keys, probes, count * nprobe)
        scan_queries(centroids, rows, count, none, none, keys, probes, nprobe, address_of(scanned), rest)
    return rows, probes, keys, rest


_ARRAYS = (reads(types.float32, 2), *scan.RESULTS_AND_WORK)
NEAREST_ARGUMENTS = (types.int64, types.int64, types.int64, types.float64, *_ARRAYS)
RULE_ARGUMENTS = (types.int64, types.int64, types.int64, *_ARRAYS)


@entry(*NEAREST_ARGUMENTS)
def search(
    centroids: int, cells: int, nprobe: int, sigmas: float, queries: Floats,
    keys: Floats, ids: Longs, scanned: Longs, work: Array,
) -> int:  # fmt: skip
    """`Backend.search`, given the addresses of the two tables. Returns the fewest rows scanned."""
    rows, probes, _, rest = nearest_cells(table_at(centroids), nprobe, queries, scanned, work)
    if not rows:
        return REFUSED
    best, found, k = address_of(keys), address_of(ids), keys.shape[1]
    clear(best, found, keys.size)
    scan_queries(table_at(cells), rows, len(queries), probes, nprobe, best, found, k, address_of(scanned), rest)
    return fewest(cells, scanned)
