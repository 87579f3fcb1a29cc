"""A whole search under the stopping rule, in one compiled call."""

from functools import lru_cache

import numpy as np
from numba import types

from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.metrics import IP
from ivfkit.backend.base import REFUSED
from ivfkit.backend.cpu import dense
from ivfkit.backend.cpu.choosing import Cells, first_round_key, length_under, score_cells
from ivfkit.backend.cpu.job import job_bytes, open_job, open_query, settle
from ivfkit.backend.cpu.records import Job, RuleRecord, TableRecord, rule_at, table_at
from ivfkit.backend.cpu.scan import GROUP, scan_listed
from ivfkit.backend.cpu.search import clear, fewest, prepared
from ivfkit.backend.cpu.simd import I32, Code, Value, Vector, address_of, emitted, floats, ints, longs, lowest_bit

_SHARE_LISTED_AT_ONCE = 16  # Of all a batch's pairs.


@inner
def _room(cells: int, count: int) -> int:
    return cells + count * cells // _SHARE_LISTED_AT_ONCE


@inner
def _keys_at(job: Job, cells: int, count: int) -> int:
    """`job.rest` holds the listed pairs, room to group them, one query's scores, and then the centroid keys."""
    return job.rest + 16 * _room(cells, count) + 8 * (cells + 1) + 4 * cells


def _own_bytes(dim: int, cells: int) -> int:
    """For each query: its unit vector, its first round's last key, its centroid keys, and its pairs twice over."""
    return 4 * dim + 4 + 4 * cells + 16 * cells // _SHARE_LISTED_AT_ONCE + 1


@lru_cache(64)
def work_bytes(dim: int, cells: int, count: int, _: int, k: int) -> int:
    shared = 28 * (cells + 1) + 256 + dense.work_bytes(dim)
    return job_bytes(dim, k, min(count, GROUP), count) + count * _own_bytes(dim, cells) + shared


@inner
def _run_round(table: TableRecord, job: Job, rule: RuleRecord, count: int, scanned: int, is_first: bool) -> None:
    number, room = int(table.cells), _room(table.cells, count)
    listed, all_keys, total = job.rest, _keys_at(job, number, count), 0
    scores, lasts = all_keys - 4 * number, floats(all_keys + 4 * number * count)
    for q in range(count):
        cells = Cells(number, all_keys + 4 * q * number, table.eligible)
        keys, eligible = floats(cells.keys), ints(cells.eligible)
        if is_first:
            last = lasts[q] = first_round_key(cells, rule.first_rows)
            for cell in range(number):
                ints(scores)[cell] = (keys[cell] <= last) & (eligible[cell] > 0)
        else:
            length = length_under(table.key != IP, job.queries + 4 * q * table.dim, table.dim)
            last, limit = lasts[q], rule.limit
            score_cells(rule, cells, length, np.float64(floats(job.keys)[(q + 1) * job.k - 1]), last, scores)
            for cell in range(number):
                ints(scores)[cell] = (ints(scores)[cell] <= limit) & (keys[cell] > last) & (eligible[cell] > 0)
        for first in range(0, number, 64):
            mask = flags(scores + 4 * first, number - first)
            while mask:
                longs(listed)[total] = (first + lowest_bit(mask)) << 32 | q
                mask, total = mask & (mask - 1), total + 1
        if total + number > room or q + 1 == count:
            scan_listed(table, job, listed, total, count, scanned, listed + 8 * room)
            total = 0
    settle(table, job, count)


@emitted(types.int64, types.int64, types.int64)
def flags(code: Code, values: Value, count: Value) -> Value:
    """A bit for each of up to 64 integers that is above zero. It reads all 64."""
    kind = Vector(I32, 64)
    return ((values.load(kind) > 0) & (code.lanes(kind) < count.convert("trunc", I32))).mask()


@entry(
    types.int64, types.int64, reads(types.float32, 2),
    writes(types.float32, 2), writes(types.int64, 2), writes(types.int64), writes(types.uint8),
)  # fmt: skip
def search(cells: int, rule: int, queries: Floats, keys: Floats, ids: Longs, scanned: Longs, work: Array) -> int:
    """`Backend.search`, given the addresses of a table and a rule. Returns the fewest rows scanned."""
    table, (count, dim), k = table_at(cells), queries.shape, keys.shape[1]
    spare = address_of(work) + 4 * count * dim
    rows = prepared(table, address_of(queries), count, address_of(work))
    if not rows:
        return REFUSED
    job = open_job(table, k, min(count, GROUP), count, spare + dense.work_bytes(dim))
    job.queries, job.keys, job.ids = rows, address_of(keys), address_of(ids)
    dense.centroid_keys(table, rows, count, _keys_at(job, table.cells, count), spare)
    clear(job.keys, job.ids, count * k)
    for q in range(count):
        open_query(job, q)
        scanned[q] = 0
    for number in range(2):
        _run_round(table, job, rule_at(rule), count, address_of(scanned), number == 0)
    return fewest(scanned)
