"""The scan: group (query, cell) pairs by cell, and screen each cell once for all its queries."""

from functools import lru_cache

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit.backend.codecs import SIGNS
from ivfkit.backend.cpu import shortlist, winner
from ivfkit.backend.cpu.coding import LOWEST, OWNER, code_query, coded_bytes
from ivfkit.backend.cpu.distance import is_zero_direction
from ivfkit.backend.cpu.job import job_bytes, open_job, open_query, settle
from ivfkit.backend.cpu.mapped import request_cells, sound_size
from ivfkit.backend.cpu.records import Job, TableRecord, table_at
from ivfkit.backend.cpu.screen import LOWER_STRIDE, SPAN_ROWS, TILE_QUERIES, bound_span
from ivfkit.backend.cpu.simd import address_of, floats, ints, longs, lowest_bit, prefetch, prefetch_bytes
from ivfkit.backend.cpu.stored import count_visible, visible_from
from ivfkit.backend.table import BLOCK_ROWS

GROUP = 64  # Queries that are coded together and then share each span while it is in cache.
_INFINITY = np.float32(np.inf)
_SPAN_BYTES = 256 << 10
_PAIRS_A_CELL_WORTH_TWO_PHASES = 6


@lru_cache(64)
def work_bytes(dim: int, cells: int, count: int, width: int, k: int) -> int:
    """Scratch for `scan_queries`."""
    held = count if width else min(count, GROUP)
    return job_bytes(dim, k, min(count, GROUP), held) + 8 * (cells + 1) + 16 * held * max(width, 1)


@inner
def screen_span(table: TableRecord, job: Job, position: int, rows: int, count: int) -> None:
    """Put a span's survivors on the shortlists of `count` listed queries."""
    i = 0
    while i < count:
        many = count - i >= TILE_QUERIES
        bound_span(table, job, position, rows, job.listed + 8 * i, many)
        for j in range(TILE_QUERIES if many else 1):
            record = longs(job.listed)[i]
            q = np.int64(ints(record)[OWNER])
            if floats(record)[LOWEST] <= floats(job.thresholds)[q]:
                given = (table, job, q, record, position, rows, job.lower + j * LOWER_STRIDE)
                winner.collect(*given) if job.k == 1 else shortlist.collect(*given)
            i += 1


@inner
def _is_worth_screening(table: TableRecord, start: int, size: int, queries: int) -> bool:
    """Not where so few rows are visible that measuring them costs less. Signs prove nothing."""
    if table.codec == SIGNS.number or not size:
        return False
    return not table.hidden or count_visible(table.hidden, start, size) * (4 + 2 * queries) > size + 16 * queries


@inner
def _offer_all(table: TableRecord, job: Job, q: int, start: int, size: int) -> None:
    for first in range(0, size, 64):
        mask = visible_from(table.hidden, start + first, size - first)
        while mask:
            position, mask = start + first + lowest_bit(mask), mask & mask - 1
            prefetch(table.slots + 4 * position)
            if job.k == 1:
                winner.offer(table, job, q, position, -_INFINITY)
            else:
                shortlist.offer(table, job, q, position, -_INFINITY, _INFINITY)


@inner
def _scan_cell(table: TableRecord, job: Job, cell: int, pairs: int, count: int, more: int) -> None:
    """Screen a cell for `count` queries, the low halves of `pairs`; `more` pairs follow them."""
    size, start = sound_size(table, cell), ints(table.starts)[cell] * BLOCK_ROWS
    if not _is_worth_screening(table, start, size, count):
        for i in range(count):
            _offer_all(table, job, np.int64(ints(pairs)[2 * i]), start, size)
        return
    for i in range(count):
        if i + 2 < count + more:
            ahead = ints(pairs)[2 * i + 4]
            prefetch_bytes(job.queries + 4 * ahead * table.dim, min(4 * table.dim, 4096))
        q, record = np.int64(ints(pairs)[2 * i]), job.coded + i * coded_bytes(table.dim)
        code_query(table, job, q, is_zero_direction(table, job.queries + 4 * q * table.dim), cell, record)
        longs(job.listed)[i] = record

    span = min(SPAN_ROWS // 4, (_SPAN_BYTES // table.block_bytes // 2 + 1) * 2 * BLOCK_ROWS)
    if count <= TILE_QUERIES or table.cells == 1:
        span = SPAN_ROWS if job.k > 1 else SPAN_ROWS // 4  # A longer span seeds a better threshold.
    job.ahead_bytes, following = 0, longs(pairs)[count] >> 32 if more else cell
    if following != cell and count >= TILE_QUERIES:  # Spread the next cell's fetch over this one's tiles.
        wanted = min(ints(table.sizes)[following] // BLOCK_ROWS * table.block_bytes, _SPAN_BYTES)
        job.ahead = table.codes + ints(table.starts)[following] * np.int64(table.block_bytes)
        job.ahead_bytes = min(table.block_bytes, wanted * BLOCK_ROWS // (count // TILE_QUERIES * size) + 63) & -64
    for first in range(0, size, span):
        screen_span(table, job, start + first, min(span, size - first), count)


@inner
def _grouped_by_cell(table: TableRecord, listed: int, total: int, spare: int) -> int:
    """A counting sort. `spare` has room for the pairs, and a count for each cell."""
    next_free, pairs, placed = longs(spare), spare + 8 * table.cells, 0
    for cell in range(table.cells):
        next_free[cell] = 0
    for i in range(total):
        next_free[longs(listed)[i] >> 32] += 1
    for cell in range(table.cells):
        next_free[cell], placed = placed, placed + next_free[cell]
    for i in range(total):
        pair = longs(listed)[i]
        longs(pairs)[next_free[pair >> 32]] = pair
        next_free[pair >> 32] += 1
    return pairs


@inner
def _scan_listed(table: TableRecord, job: Job, listed: int, total: int, queries: int, scanned: int, spare: int) -> None:
    """Screen `total` pairs, each cell << 32 | query, and count their rows in `scanned` unless that is 0."""
    request_cells(table, listed + 4, total)
    is_worth_grouping = queries > 1 and 1 < table.cells < 8 * total
    pairs, done = _grouped_by_cell(table, listed, total, spare) if is_worth_grouping else listed, 0
    while done < total:
        cell, run = longs(pairs)[done] >> 32, 0
        eligible = ints(table.eligible)[cell]
        while run < GROUP and done + run < total and longs(pairs)[done + run] >> 32 == cell:
            if scanned:
                longs(scanned)[ints(pairs)[2 * (done + run)]] += eligible
            run += 1
        if eligible:
            _scan_cell(table, job, cell, pairs + 8 * done, run, total - done - run)
        done += run


@inner
def scan_layers(
    table: TableRecord, job: Job, listed: int, total: int, queries: int, scanned: int, spare: int, is_last: bool
) -> None:
    """A shortlist holds positions of one layer, so it is settled before another is scanned, and after the last list."""
    layer, is_settled = table, is_last or table.more != 0
    while True:
        _scan_listed(layer, job, listed, total, queries, scanned, spare)
        if is_settled:
            settle(layer, job, queries)
        if not layer.more:
            return
        layer, scanned = table_at(layer.more), 0 * scanned


@inner
def _list_pairs(probes: int, count: int, width: int, first: int, last: int, listed: int) -> int:
    """List some columns of `probes`, and return how many pairs they hold."""
    total = 0
    for q in range(count):
        for column in range(first, last):
            cell = longs(probes)[q * width + column]
            if cell < 0:
                break
            longs(listed)[total] = cell << 32 | q
            total += 1
    return total


@inner
def scan_queries(
    table: TableRecord, queries: int, total_queries: int, probes: int, width: int, keys: int, ids: int, k: int,
    scanned: int, work: int,
) -> None:  # fmt: skip
    """`Backend.scan` on addresses, where a width of 0 means cell 0."""
    step = total_queries if width else min(total_queries, GROUP)
    job = open_job(table, k, min(step, GROUP), step, work)
    listed, spare = job.rest, job.rest + 8 * step * max(width, 1)

    for first in range(0, total_queries, step):
        count, rows_seen = min(step, total_queries - first), scanned + 8 * first
        job.queries, job.keys, job.ids = queries + 4 * first * table.dim, keys + 4 * first * k, ids + 8 * first * k
        for q in range(count):
            open_query(job, q)
            longs(listed)[q], longs(rows_seen)[q] = q, 0
        # Nearest cells go first, so that the rest meet a tight threshold, unless a small batch
        # would lose more by reading those cells from memory twice.
        split = 1 if count * width > _PAIRS_A_CELL_WORTH_TWO_PHASES * table.cells else width
        phases = 2 if width > split else 1
        for phase in range(phases):
            low, high = (split, width) if phase else (0, split)
            total = _list_pairs(probes, count, width, low, high, listed) if width else count
            scan_layers(table, job, listed, total, count, rows_seen, spare, phase + 1 == phases)


RESULTS_AND_WORK = (writes(types.float32, 2), writes(types.int64, 2), writes(types.int64), writes(types.uint8))
ARGUMENTS = (types.int64, types.float64, reads(types.float32, 2), reads(types.int64, 2), *RESULTS_AND_WORK)


@entry(*ARGUMENTS)
def scan(
    descriptor: int,
    sigmas: float,
    queries: Floats,
    probes: Longs,
    keys: Floats,
    ids: Longs,
    scanned: Longs,
    work: Array,
) -> None:
    scan_queries(
        table_at(descriptor), address_of(queries), len(queries), address_of(probes), probes.shape[1],
        address_of(keys), address_of(ids), keys.shape[1], address_of(scanned), address_of(work),
    )  # fmt: skip
