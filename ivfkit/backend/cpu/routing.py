"""Each query's key against every centroid, as the stopping rule takes them. kernels/route.cu gives the same bits.

Measuring thousands of centroids would cost more than the scan. So keys are estimated from the centroids' 8-bit codes,
and a centroid is measured only if its proven error could bring it ahead of the best estimate.
"""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.metrics import IP
from ivfkit.backend.codecs import FLOATS
from ivfkit.backend.cpu import dense
from ivfkit.backend.cpu.coding import (
    ERROR,
    FLOOR,
    GAIN,
    LENGTH,
    LOWEST,
    ON_ERROR,
    ON_LENGTH,
    code_alike,
    coded_bytes,
    scalars_at,
)
from ivfkit.backend.cpu.distance import AT_ONCE, measure_rows
from ivfkit.backend.cpu.job import job_bytes, open_job
from ivfkit.backend.cpu.records import Job, TableRecord, table_at
from ivfkit.backend.cpu.screen import LOWER_STRIDE, SPAN_ROWS, TILE_QUERIES, bound_span
from ivfkit.backend.cpu.simd import F32, Code, Value, Vector, address_of, emitted, floats, ints, longs, lowest_bit
from ivfkit.backend.cpu.stored import rows_of
from ivfkit.backend.table import BLOCK_ROWS

TOGETHER = TILE_QUERIES
_LANES = Vector(F32, BLOCK_ROWS)
_address, _count, _float = types.int64, types.int64, types.float32


@inner
def work_bytes(dim: int, cells: int) -> int:
    return max(dense.work_bytes(dim), 12 * (cells + AT_ONCE) + 8 * TOGETHER * 2)


@inner
def measure_cells(
    table: TableRecord, origins: int, query: int, cells: int, count: int, keys: int, addresses: int
) -> None:
    """A query's keys against the origins that every other int32 of `cells` names. Writes whole groups of eight."""
    for first in range(0, count, AT_ONCE):
        for i in range(AT_ONCE):
            longs(addresses)[i] = origins + 4 * ints(cells)[2 * min(first + i, count - 1)] * np.int64(table.dim)
        measure_rows(table.key, query, addresses, table.dim, keys + 4 * first)
    dense.cap_keys(table, query, keys, count)


@emitted(types.int64, _address, _address, _float, _float, _float)
def _in_doubt(code: Code, keys: Value, scalars: Value, on_error: Value, on_length: Value, least: Value) -> Value:
    lower = (
        (scalars + ERROR).load(_LANES).fma(on_error, (scalars + LENGTH).load(_LANES).fma(on_length, keys.load(_LANES)))
    )
    return (lower <= least).mask()


@inner
def _settle_doubts(table: TableRecord, job: Job, q: int, terms: int, keys: int, work: int) -> None:
    on_error, on_length, least = floats(terms)[0], floats(terms)[1], floats(terms)[2]
    count, cells = 0, rows_of(table)
    for first in range(0, cells, BLOCK_ROWS):
        mask = _in_doubt(keys + 4 * first, scalars_at(table, first), on_error, on_length, least)
        mask &= (1 << min(cells - first, BLOCK_ROWS)) - 1
        while mask:
            longs(work)[count], mask, count = first + lowest_bit(mask), mask & mask - 1, count + 1
    query, measured = job.queries + 4 * q * table.dim, work + 8 * count
    measure_cells(table, longs(table.pages)[0], query, work, count, measured, job.work)
    for i in range(count):
        floats(keys)[longs(work)[i]] = floats(measured)[i]
    dense.cap_keys(table, query, keys, cells)


@inner
def _estimate(table: TableRecord, job: Job, first: int, count: int, keys: int, work: int) -> None:
    """For one query, or for `TOGETHER`."""
    cells = rows_of(table)
    for i in range(count):
        record = longs(job.listed)[i] = job.coded + i * coded_bytes(table.dim)
        query, fields, terms = job.queries + 4 * (first + i) * table.dim, floats(record), floats(work + 16 * i)
        factor = np.float32(-1 if table.key == IP else -2)
        scale, length, error, squared = code_alike(
            table, query, job.zeros if table.key == IP else table.origins, job.residual, record
        )
        if table.key == IP:
            ints(job.lower)[0] = 0
            measure_cells(table, table.origins, query, job.lower, np.int64(1), job.lower + 64, job.work)
            squared = floats(job.lower + 64)[0]
        fields[GAIN], fields[ON_ERROR], fields[ON_LENGTH], fields[FLOOR] = factor * scale, 0, 0, squared
        terms[0], terms[1], terms[2] = factor * length, factor * error, np.inf
    for start in range(0, cells, SPAN_ROWS):
        rows = min(SPAN_ROWS, cells - start)
        bound_span(table, job, start, rows, job.listed, count > 1)
        for i in range(count):
            floats(work + 16 * i)[2] = min(floats(work + 16 * i)[2], floats(longs(job.listed)[i])[LOWEST])
            source, target = floats(job.lower + i * LOWER_STRIDE), floats(keys + 4 * (i * cells + start))
            for cell in range(rows):
                target[cell] = source[cell]
    for i in range(count):
        _settle_doubts(table, job, first + i, work + 16 * i, keys + 4 * i * cells, work + 16 * TOGETHER)


@inner
def route(table: TableRecord, job: Job, first: int, count: int, keys: int, work: int) -> None:
    """For `count` of a job's queries, against the table of the centroids."""
    cells, done = rows_of(table), 0
    if table.codec == FLOATS.number:
        dense.centroid_keys(table, job.queries + 4 * first * table.dim, count, keys, work)
        return
    job.ahead_bytes = 0
    while done < count:
        some = TOGETHER if count - done >= TOGETHER else 1
        _estimate(table, job, first + done, some, keys + 4 * done * cells, work)
        done += some


def all_bytes(dim: int, cells: int) -> int:
    return work_bytes(dim, cells) + job_bytes(dim, 1, TOGETHER, 0)


@entry(types.int64, reads(types.float32, 2), writes(types.float32, 2), writes(types.uint8))
def route_all(centroids: int, queries: Floats, keys: Floats, work: Array) -> None:
    table, rest = table_at(centroids), address_of(work) + work_bytes(queries.shape[1], keys.shape[1])
    job = open_job(table, np.int64(1), np.int64(TOGETHER), np.int64(0), rest)
    job.queries = address_of(queries)
    route(table, job, np.int64(0), len(queries), address_of(keys), address_of(work))
