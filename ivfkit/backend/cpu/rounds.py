"""A whole search under the stopping rule, in one compiled call."""

from functools import lru_cache

import numpy as np

from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner
from ivfkit.backend.base import REFUSED
from ivfkit.backend.cpu import routing
from ivfkit.backend.cpu.choosing import Cells, list_first_round, list_second_round
from ivfkit.backend.cpu.job import job_bytes, open_job, open_query
from ivfkit.backend.cpu.records import Job, RuleRecord, TableRecord, rule_at, table_at
from ivfkit.backend.cpu.scan import GROUP, scan_layers
from ivfkit.backend.cpu.search import RULE_ARGUMENTS, clear, fewest, prepared
from ivfkit.backend.cpu.simd import address_of, floats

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
    shared = 28 * (cells + 1) + 256 + routing.work_bytes(dim, cells)
    return job_bytes(dim, k, min(count, GROUP), count) + count * _own_bytes(dim, cells) + shared


@inner
def _run_round(table: TableRecord, job: Job, rule: RuleRecord, count: int, scanned: int, is_first: bool) -> None:
    number, room = int(table.cells), _room(table.cells, count)
    listed, all_keys, total = job.rest, _keys_at(job, number, count), 0
    scores, lasts = all_keys - 4 * number, floats(all_keys + 4 * number * count)
    for q in range(count):
        cells = Cells(number, all_keys + 4 * q * number, table.eligible)
        if is_first:
            lasts[q], added = list_first_round(rule, cells, q, scores, listed + 8 * total)
        else:
            added = list_second_round(table, job, rule, cells, q, lasts[q], scores, listed + 8 * total)
        total += added
        if total + number > room or q + 1 == count:
            scan_layers(table, job, listed, total, count, scanned, listed + 8 * room, q + 1 == count)
            total = 0


@entry(*RULE_ARGUMENTS)
def search(
    centroids: int, cells: int, rule: int, queries: Floats, keys: Floats, ids: Longs, scanned: Longs, work: Array
) -> int:
    """`Backend.search`, given the addresses of two tables and a rule. Returns the fewest rows scanned."""
    table, (count, dim), k = table_at(cells), queries.shape, keys.shape[1]
    spare = address_of(work) + 4 * count * dim
    rows = prepared(table, address_of(queries), count, address_of(work))
    if not rows:
        return REFUSED
    job = open_job(table, k, min(count, GROUP), count, spare + routing.work_bytes(dim, table.cells))
    job.queries, job.keys, job.ids = rows, address_of(keys), address_of(ids)
    routing.route(table_at(centroids), job, np.int64(0), count, _keys_at(job, table.cells, count), spare)
    clear(job.keys, job.ids, count * k)
    for q in range(count):
        open_query(job, q)
        scanned[q] = 0
    for number in range(2):
        _run_round(table, job, rule_at(rule), count, address_of(scanned), number == 0)
    return fewest(cells, scanned)
