"""One query's scan: write the floor of every row in its cells, then measure rows in waves, lowest floors first."""

import numpy as np

from ivfkit._core.jit import inner
from ivfkit._core.metrics import IP
from ivfkit.backend import signs
from ivfkit.backend.cpu.coding import WORD_BYTES, residual_bytes
from ivfkit.backend.cpu.distance import precedes
from ivfkit.backend.cpu.mapped import request_cells, sound_size
from ivfkit.backend.cpu.ranking import NO_THRESHOLD, kth_or_above, pad
from ivfkit.backend.cpu.records import SHEET, Job, Sheet, TableRecord, sheet_at, table_at
from ivfkit.backend.cpu.signs.coding import CodedQuery, code_query
from ivfkit.backend.cpu.signs.screen import ENTRIES_AT_ONCE, ENTRY_BYTES, deal, list_between, list_blocks, write_floors
from ivfkit.backend.cpu.simd import floats, ints, longs, prefetch
from ivfkit.backend.cpu.verifying import keep_best, measure_positions
from ivfkit.backend.table import BLOCK_ROWS

_MOST_BLOCKS = 2048  # Whose floors are held at once.
_ROOM = (_MOST_BLOCKS + 4) * BLOCK_ROWS
_OWN_BYTES = -(-SHEET.itemsize // 64) * 64
_LEAST_WAVE, _BLOCKS_FOR_A_ROW_OF_A_WAVE = 11, 32
_RAISED_BYTES = 16  # An id, its floor and its key.


@inner
def sheet_bytes(dim: int, capacity: int) -> int:
    lists = 16 * _ROOM + ENTRY_BYTES * (_MOST_BLOCKS + ENTRIES_AT_ONCE) + 2 * _RAISED_BYTES * capacity
    return 64 + _OWN_BYTES + 2 * residual_bytes(dim) + lists


@inner
def open_sheet(table: TableRecord, sigmas: float, scratch: int) -> Sheet:
    start = (scratch + 63) & -64
    sheet = sheet_at(start)
    sheet.sigmas, sheet.tables = sigmas * (1 if table.key == IP else 2), start + _OWN_BYTES
    sheet.cell_tables = sheet.tables + residual_bytes(table.dim)
    sheet.floors = sheet.cell_tables + residual_bytes(table.dim)
    sheet.places = sheet.floors + 4 * _ROOM
    sheet.spare = sheet.places + 4 * _ROOM
    sheet.listed = sheet.spare + 8 * _ROOM
    sheet.raised = sheet.listed + ENTRY_BYTES * (_MOST_BLOCKS + ENTRIES_AT_ONCE)
    return sheet


@inner
def code_for_all(table: TableRecord, job: Job, sheet: Sheet, q: int) -> CodedQuery:
    origin = job.zeros if table.key == IP else table.frame
    return code_query(table, job.queries + 4 * q * table.dim, origin, job.residual, sheet.tables)


@inner
def _worst(job: Job, q: int) -> np.float32:
    return min(floats(job.keys)[(q + 1) * job.k - 1], NO_THRESHOLD)


@inner
def _forget_beaten(job: Job, sheet: Sheet, q: int) -> None:
    last, kept = (q + 1) * job.k - 1, 0
    for entry in range(sheet.raised, sheet.raised + _RAISED_BYTES * sheet.raised_count, _RAISED_BYTES):
        target = longs(sheet.raised + _RAISED_BYTES * kept)
        target[0], target[1] = longs(entry)[0], longs(entry)[1]
        kept += 1 - precedes(floats(job.keys)[last], longs(job.ids)[last], floats(entry)[2], longs(entry)[0])
    sheet.raised_count = kept


@inner
def _restore_keys(job: Job, sheet: Sheet, q: int) -> None:
    """Move each of the best that stands at its floor up to the place of its key."""
    keys, ids = floats(job.keys + 4 * q * job.k), longs(job.ids + 8 * q * job.k)
    _forget_beaten(job, sheet, q)
    for entry in range(sheet.raised, sheet.raised + _RAISED_BYTES * sheet.raised_count, _RAISED_BYTES):
        row_id, key, at = longs(entry)[0], floats(entry)[3], job.k - 1
        while at and ids[at] != row_id:
            at -= 1
        while at and precedes(key, row_id, keys[at - 1], ids[at - 1]):
            keys[at], ids[at], at = keys[at - 1], ids[at - 1], at - 1
        keys[at], ids[at] = key, row_id


@inner
def _measure(table: TableRecord, job: Job, sheet: Sheet, q: int, positions: int, floors: int, count: int) -> None:
    """Merge rows into the best, each at the greater of its key and its floor."""
    for first in range(0, count, job.capacity):
        some = min(job.capacity, count - first)
        keys, ids = measure_positions(table, job, q, positions + 4 * first, some)
        for i in range(some):
            floor = floats(floors)[first + i]
            if floor > floats(keys)[i]:
                entry = sheet.raised + _RAISED_BYTES * sheet.raised_count
                longs(entry)[0], floats(entry)[2], floats(entry)[3] = longs(ids)[i], floor, floats(keys)[i]
                floats(keys)[i], sheet.raised_count = floor, sheet.raised_count + 1
        keep_best(job, q, some)
        if sheet.raised_count > job.k:
            _forget_beaten(job, sheet, q)


@inner
def _candidates(table: TableRecord, sheet: Sheet, blocks: int, above: float, up_to: float) -> int:
    """Put the positions of the rows whose floors lie in a range in `places`, and those floors in `spare`."""
    places = ints(sheet.places)
    count = list_between(sheet.floors, blocks * BLOCK_ROWS, above, up_to, sheet.places, sheet.spare)
    for i in range(count):
        place = np.uint64(places[i])
        position = ints(sheet.listed)[place // np.uint64(BLOCK_ROWS) * np.uint64(4)] * BLOCK_ROWS + (places[i] & 15)
        prefetch(table.slots + 4 * position)
        places[i], floats(sheet.spare)[i] = position, floats(sheet.floors)[place]
    return count


@inner
def _split(sheet: Sheet, first: int, count: int, cut: float) -> int:
    """Bring the candidates from `first` on whose floors are at most `cut` to the front, and return where they end."""
    places, floors, end = ints(sheet.places), floats(sheet.spare), first
    for i in range(first, count):
        place, floor = places[i], floors[i]
        places[i], floors[i] = places[end], floors[end]
        places[end], floors[end], end = place, floor, end + (floor <= cut)
    return end


@inner
def _sift(table: TableRecord, job: Job, sheet: Sheet, q: int, blocks: int) -> None:
    """Measure every listed row whose floor is within the k-th key. Each wave lowers that key for the next."""
    for block in range(blocks, blocks + 4):
        pad(sheet.floors + block * WORD_BYTES)
    wave = max(job.k, _LEAST_WAVE, blocks // _BLOCKS_FOR_A_ROW_OF_A_WAVE)
    buckets = min(wave // BLOCK_ROWS * 2 + 2, (blocks + 1) & -2)
    deal(sheet.floors, blocks, sheet.spare, buckets)
    cut = min(kth_or_above(sheet.spare, buckets * BLOCK_ROWS, wave), _worst(job, q))
    above = np.float32(-np.inf)
    while above < _worst(job, q):
        done, count = 0, _candidates(table, sheet, blocks, above, cut)
        while done < count:
            end = count
            if count - done > 2 * wave:
                pad(sheet.spare + 4 * count)
                end = _split(sheet, done, count, kth_or_above(sheet.spare + 4 * done, count - done, wave))
            _measure(table, job, sheet, q, sheet.places + 4 * done, sheet.spare + 4 * done, end - done)
            done, count, wave = end, _split(sheet, end, count, _worst(job, q)), wave * 2
        above, cut = cut, _worst(job, q)


@inner
def scan_cells(
    table: TableRecord, job: Job, sheet: Sheet, q: int, coded: CodedQuery, cells: int, keys: int, count: int
) -> int:
    """Merge `count` cells, every other int32 of `cells`, into query q's best. Returns their eligible rows."""
    rows = 0
    for i in range(count):
        rows += ints(table.eligible)[ints(cells)[2 * i]]
    while True:
        _scan_layer(table, job, sheet, q, coded, cells, keys, count)
        if not table.more:
            return rows
        table = table_at(table.more)


@inner
def _scan_layer(
    table: TableRecord, job: Job, sheet: Sheet, q: int, coded: CodedQuery, cells: int, keys: int, count: int
) -> None:
    request_cells(table, cells, count)
    blocks, written, sheet.raised_count = 0, 0, 0
    least_key = np.float32(-np.inf) if table.key == IP else signs.least_key_served(coded.noise)
    sigmas = np.float32(sheet.sigmas)
    for i in range(count):
        cell, key, query = np.int64(ints(cells)[2 * i]), floats(keys)[i], coded
        left, start = sound_size(table, cell) if ints(table.eligible)[cell] else 0, ints(table.starts)[cell]
        is_own = key < least_key and left > 0
        if is_own:
            _write(table, sheet, coded, np.bool_(True), written, blocks)
            origin, written = table.origins + 4 * cell * table.dim, blocks
            query = code_query(table, job.queries + 4 * q * table.dim, origin, job.residual, sheet.cell_tables)
        allowance = signs.allowance(query.squared if table.key == IP else key, query.noise, sigmas)
        while left:
            taken = min(left, (_MOST_BLOCKS - blocks) * BLOCK_ROWS)
            list_blocks(sheet.listed + ENTRY_BYTES * blocks, start, taken, key, allowance)
            left, start, blocks = left - taken, start + taken // BLOCK_ROWS, blocks + (taken + 15) // BLOCK_ROWS
            if is_own or blocks == _MOST_BLOCKS:
                _write(table, sheet, query, not is_own, written, blocks)
                written = blocks
            if blocks == _MOST_BLOCKS:
                _sift(table, job, sheet, q, blocks)
                blocks = written = 0
    _write(table, sheet, coded, np.bool_(True), written, blocks)
    if blocks:
        _sift(table, job, sheet, q, blocks)
    _restore_keys(job, sheet, q)


@inner
def _write(table: TableRecord, sheet: Sheet, query: CodedQuery, is_folded: bool, first: int, stop: int) -> None:
    write_floors(
        table, query, is_folded, sheet.listed + ENTRY_BYTES * first, stop - first, sheet.floors + WORD_BYTES * first
    )
