"""The scan: group (query, cell) pairs by cell, and screen each cell once for all its queries."""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import from_dtype, types

from ivfkit.backend.cpu import shortlist
from ivfkit.backend.cpu.distance import TABLE, is_zero_direction
from ivfkit.backend.cpu.jit import entry, inner, reads, writes
from ivfkit.backend.cpu.screen import (
    LOWER_STRIDE,
    LOWEST,
    OWNER,
    SPAN_ROWS,
    TILE_QUERIES,
    bound_span,
    code_query,
    coded_bytes,
)
from ivfkit.backend.cpu.simd import address_of, floats, ints, longs, prefetch, record_at
from ivfkit.backend.table import BLOCK_ROWS, IP

GROUP = 32  # Queries that are coded together and then share each span while it is in cache.
_PAIRS_A_CELL_WORTH_TWO_PHASES = 6
_SPAN_BYTES = 256 << 10
_FIXED_BYTES = 128 + shortlist.WORK_BYTES + TILE_QUERIES * LOWER_STRIDE
job_at = record_at(from_dtype(shortlist.JOB))


def query_bytes(k: int, width: int) -> int:
    return shortlist.list_bytes(shortlist.capacity_for(k)) + 8 * width


@lru_cache(64)
def work_bytes(dim: int, cells: int, coded: int, held: int, k: int, width: int) -> int:
    """Scratch for `coded` coded queries, and for the shortlists and pairs of `held`."""
    return _FIXED_BYTES + (coded + 1) * (coded_bytes(dim) + 8) + held * query_bytes(k, max(width, 1)) + 8 * (cells + 1)


@inner
def open_job(table: Any, k: int, coded_queries: int, work: Any) -> tuple[int, int, int, int, int]:
    """Carve up scratch: the job, lower bounds, coded queries (after one of zeros), a list of them, the rest."""
    start, stride = (address_of(work) + 63) & -64, coded_bytes(table.dim)
    job = job_at(start)
    job.k, job.capacity, job.work = k, shortlist.capacity_for(k), start + 64
    lower = job.work + shortlist.WORK_BYTES
    coded = lower + TILE_QUERIES * LOWER_STRIDE + stride
    if table.metric == IP:
        for i in range(table.dim):
            floats(coded - stride)[i] = 0
    records = coded + coded_queries * stride
    return start, lower, coded, records, records + 8 * (coded_queries + 1)


@inner
def screen_span(table: Any, job: Any, position: int, rows: int, records: int, count: int, lower: int) -> None:
    """Put a span's survivors on the shortlists of `count` listed coded queries."""
    i = 0
    while i < count:
        many = count - i >= TILE_QUERIES
        bound_span(table, position, rows, records + 8 * i, many, lower)
        for j in range(TILE_QUERIES if many else 1):
            record = longs(records)[i]
            q = np.int64(ints(record)[OWNER])
            if floats(record)[LOWEST] <= floats(job.lists + q * shortlist.list_bytes(job.capacity))[0]:
                shortlist.collect(table, job, q, record, position, rows, lower + j * LOWER_STRIDE)
            i += 1


@inner
def _scan_cell(
    table: Any, job: Any, cell: int, pairs: int, count: int, more: int, scratch: tuple[int, int, int]
) -> None:
    """Screen a cell for `count` queries, the low halves of `pairs`; `more` pairs follow them."""
    lower, coded, records = scratch
    stride = coded_bytes(table.dim)
    for i in range(count):
        if i + 2 < count + more:
            ahead = ints(pairs)[2 * i + 4]
            prefetch(job.lists + ahead * shortlist.list_bytes(job.capacity))
            for line in range(0, min(4 * table.dim, 1024), 64):
                prefetch(job.queries + 4 * ahead * table.dim + line)
        q = np.int64(ints(pairs)[2 * i])
        query, longs(records)[i] = job.queries + 4 * q * table.dim, coded + i * stride
        code_query(table, query, is_zero_direction(table, query), cell, coded - stride, q, coded + i * stride)

    size, start = ints(table.sizes)[cell], ints(table.starts)[cell] * BLOCK_ROWS
    span = min(SPAN_ROWS, (_SPAN_BYTES // table.block_bytes // 2 + 1) * 2 * BLOCK_ROWS)
    if count <= TILE_QUERIES or table.cells == 1:
        span = SPAN_ROWS  # A longer span seeds a better threshold.
    for first in range(0, size, span):
        screen_span(table, job, start + first, min(span, size - first), records, count, lower)


@inner
def _list_pairs(table: Any, probes: Any, first: int, last: int, pairs: int, counts: int) -> int:
    """Write cell << 32 | query for some columns of `probes`, by cell if there are many."""
    grouped = len(probes) > 1 and 8 * len(probes) * (last - first) > table.cells
    next_free, total = longs(counts), 0
    if grouped:
        for cell in range(table.cells):
            next_free[cell] = 0
        for q in range(len(probes)):
            for column in range(first, last):
                if probes[q, column] < 0:
                    break
                next_free[probes[q, column]] += 1
        for cell in range(table.cells):
            next_free[cell], total = total, total + next_free[cell]
    for q in range(len(probes)):
        for column in range(first, last):
            cell = probes[q, column]
            if cell < 0:
                break
            if grouped:
                longs(pairs)[next_free[cell]] = cell << 32 | q
                next_free[cell] += 1
            else:
                longs(pairs)[total] = cell << 32 | q
                total += 1
    return total


@entry(
    TABLE, reads(types.float32, 2), reads(types.int64, 2),
    writes(types.float32, 2), writes(types.int64, 2), writes(types.int64), writes(types.uint8),
)  # fmt: skip
def scan(tables: Any, queries: Any, probes: Any, keys: Any, ids: Any, scanned: Any, work: Any) -> None:
    """`Backend.scan`, where probes of width 0 mean cell 0."""
    table, k, width = tables[0], keys.shape[1], probes.shape[1]
    step = len(queries) if width else min(len(queries), GROUP)
    start, lower, coded, records, counts = open_job(table, k, min(step, GROUP), work)
    job, pairs = job_at(start), counts + 8 * (table.cells + 1)
    job.lists = pairs + 8 * step * max(width, 1)

    for first in range(0, len(queries), step):
        count = min(step, len(queries) - first)
        job.queries = address_of(queries) + 4 * first * table.dim
        job.keys, job.ids = address_of(keys) + 4 * first * k, address_of(ids) + 8 * first * k
        for q in range(count):
            shortlist.open_list(job, q)
            longs(pairs)[q] = q
            scanned[first + q] = 0
        # Nearest cells go first, so that the rest meet a tight threshold, unless a small batch
        # would lose more by reading those cells from memory twice.
        split = 1 if count * width > _PAIRS_A_CELL_WORTH_TWO_PHASES * table.cells else width
        for phase in range(2 if width > split else 1):
            columns = (split, width) if phase else (0, split)
            total = _list_pairs(table, probes, columns[0], columns[1], pairs, counts) if width else count
            done = 0
            while done < total:
                cell, run = longs(pairs)[done] >> 32, 0
                eligible = ints(table.eligible)[cell]
                while run < GROUP and done + run < total and longs(pairs)[done + run] >> 32 == cell:
                    scanned[first + ints(pairs)[2 * (done + run)]] += eligible
                    run += 1
                if eligible:
                    _scan_cell(table, job, cell, pairs + 8 * done, run, total - done - run, (lower, coded, records))
                done += run
        for q in range(count):
            shortlist.thin(table, job, q, np.int64(0))
