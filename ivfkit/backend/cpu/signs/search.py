"""The compiled calls on a table of signs. Queries take their turns, since all of one's floors must be at hand."""

from functools import lru_cache

import numpy as np

from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner
from ivfkit.backend.base import REFUSED
from ivfkit.backend.cpu import routing, scan
from ivfkit.backend.cpu.choosing import Cells, list_first_round, list_second_round
from ivfkit.backend.cpu.job import job_bytes, open_job
from ivfkit.backend.cpu.records import Job, Sheet, TableRecord, rule_at, table_at
from ivfkit.backend.cpu.search import (
    NEAREST_ARGUMENTS,
    RULE_ARGUMENTS,
    clear,
    fewest,
    nearest_cells,
    own_bytes,
    prepared,
)
from ivfkit.backend.cpu.shortlist import capacity_for
from ivfkit.backend.cpu.signs.coding import CodedQuery
from ivfkit.backend.cpu.signs.scan import code_for_all, open_sheet, scan_cells, sheet_bytes
from ivfkit.backend.cpu.simd import address_of, floats, longs
from ivfkit.backend.cpu.stored import rows_of

_ROUTED_AT_ONCE = 16


@inner
def _shared_bytes(dim: int, k: int) -> int:
    return job_bytes(dim, k, routing.TOGETHER, 0) + sheet_bytes(dim, capacity_for(k))


@inner
def _open(table: TableRecord, queries: int, keys: Floats, ids: Longs, scratch: int) -> Job:
    job = open_job(table, keys.shape[1], np.int64(routing.TOGETHER), np.int64(0), scratch)
    job.queries, job.keys, job.ids = queries, address_of(keys), address_of(ids)
    return job


def scan_bytes(dim: int, cells: int, count: int, width: int, k: int) -> int:
    return 4 * width + 32 + _shared_bytes(dim, k)


@entry(*scan.ARGUMENTS)
def scan_probes(
    descriptor: int,
    sigmas: float,
    queries: Floats,
    probes: Longs,
    keys: Floats,
    ids: Longs,
    scanned: Longs,
    work: Array,
) -> None:
    table, width, cell_keys = table_at(descriptor), probes.shape[1], address_of(work)
    job = _open(table, address_of(queries), keys, ids, cell_keys + 4 * width + 32)
    sheet = open_sheet(table, sigmas, job.rest)
    for q in range(len(queries)):
        cells, count = address_of(probes) + 8 * q * width, 0
        while count < width and longs(cells)[count] >= 0:
            count += 1
        coded = code_for_all(table, job, sheet, q)
        routing.measure_cells(table, table.origins, job.queries + 4 * q * table.dim, cells, count, cell_keys, job.work)
        scanned[q] = scan_cells(table, job, sheet, q, coded, cells, cell_keys, count)


@lru_cache(64)
def nearest_bytes(dim: int, cells: int, count: int, nprobe: int, k: int) -> int:
    return count * own_bytes(dim, nprobe) + max(scan.work_bytes(dim, 1, count, 0, nprobe), _shared_bytes(dim, k))


@entry(*NEAREST_ARGUMENTS)
def search_nearest(
    centroids: int, cells: int, nprobe: int, sigmas: float, queries: Floats,
    keys: Floats, ids: Longs, scanned: Longs, work: Array,
) -> int:  # fmt: skip
    table = table_at(cells)
    rows, probes, cell_keys, rest = nearest_cells(table_at(centroids), nprobe, queries, scanned, work)
    if not rows:
        return REFUSED
    clear(address_of(keys), address_of(ids), keys.size)
    job = _open(table, rows, keys, ids, rest)
    sheet = open_sheet(table, sigmas, job.rest)
    for q in range(len(queries)):
        coded, at = code_for_all(table, job, sheet, q), q * nprobe
        scanned[q] = scan_cells(table, job, sheet, q, coded, probes + 8 * at, cell_keys + 4 * at, nprobe)
    return fewest(cells, scanned)


@inner
def _scan_routed(
    table: TableRecord, job: Job, sheet: Sheet, q: int, coded: CodedQuery, seen: Cells, listed: int, count: int
) -> int:
    """The routing keys err far less than the signs do, so they stand for the cells' own."""
    keys = listed + 8 * count
    for i in range(count):
        floats(keys)[i] = floats(seen.keys)[longs(listed)[i] >> 32]
    return scan_cells(table, job, sheet, q, coded, listed + 4, keys, count)


@inner
def _rule_own_bytes(dim: int, cells: int, count: int) -> int:
    """Unit vectors, listed cells, their scores, and the routing keys."""
    return 4 * count * dim + 12 * cells + 256 + 4 * cells * min(count, _ROUTED_AT_ONCE)


@lru_cache(64)
def rule_bytes(dim: int, cells: int, count: int, _: int, k: int) -> int:
    return _rule_own_bytes(dim, cells, count) + routing.work_bytes(dim, cells) + _shared_bytes(dim, k)


@entry(*RULE_ARGUMENTS)
def search_by_rule(
    centroids: int,
    cells: int,
    rule_address: int,
    queries: Floats,
    keys: Floats,
    ids: Longs,
    scanned: Longs,
    work: Array,
) -> int:
    table, rule, (count, dim) = table_at(cells), rule_at(rule_address), queries.shape
    rows, number = prepared(table, address_of(queries), count, address_of(work)), rows_of(table_at(centroids))
    if not rows:
        return REFUSED
    listed, spare = address_of(work) + 4 * count * dim, address_of(work) + _rule_own_bytes(dim, number, count)
    scores, routed = listed + 8 * number, listed + 12 * number + 256
    clear(address_of(keys), address_of(ids), keys.size)
    job = _open(table, rows, keys, ids, spare + routing.work_bytes(dim, number))
    sheet = open_sheet(table, rule.sigmas, job.rest)
    for q in range(count):
        if q % _ROUTED_AT_ONCE == 0:
            routing.route(table_at(centroids), job, q, min(_ROUTED_AT_ONCE, count - q), routed, spare)
        seen = Cells(number, routed + 4 * (q % _ROUTED_AT_ONCE) * number, table.eligible)
        coded, (last, total) = code_for_all(table, job, sheet, q), list_first_round(rule, seen, q, scores, listed)
        scanned[q] = _scan_routed(table, job, sheet, q, coded, seen, listed, total)
        total = list_second_round(table, job, rule, seen, q, last, scores, listed)
        scanned[q] += _scan_routed(table, job, sheet, q, coded, seen, listed, total)
    return fewest(cells, scanned)
