"""What a scan does before it reads a cell or a row of a mapped table."""

import numpy as np

from ivfkit._core.jit import inner
from ivfkit.backend.cpu.guard import guard_at, is_sound, request
from ivfkit.backend.cpu.records import TableRecord, table_at
from ivfkit.backend.cpu.simd import ints, unsigned_bytes
from ivfkit.backend.cpu.stored import row_address, row_bytes
from ivfkit.backend.table import BLOCK_ROWS

_Spans = tuple[tuple[int | np.int64, int | np.int64], ...]  # Addresses and sizes.


@inner
def _spans_of_cell(table: TableRecord, cell: int) -> _Spans:
    first, blocks = np.int64(ints(table.starts)[cell]), (np.int64(ints(table.sizes)[cell]) + BLOCK_ROWS - 1) >> 4
    codes, at = (table.codes + first * table.block_bytes, blocks * table.block_bytes), 4 * BLOCK_ROWS * first
    return codes, (table.bases + at, 4 * BLOCK_ROWS * blocks), (table.slots + at, 4 * BLOCK_ROWS * blocks)


@inner
def _spans_of_row(table: TableRecord, slot: int) -> _Spans:
    row = row_address(table, slot), row_bytes(np.int64(table.row_type), np.int64(table.dim))
    return row, (table.ids + 8 * slot, np.int64(8)), (table.norms + 4 * slot, np.int64(4)) if table.norms else row


@inner
def _ask(table: TableRecord, spans: _Spans, is_needed_now: bool) -> bool:
    guard, are_sound = guard_at(table.guard), True
    for at, size in spans:
        if is_needed_now:
            are_sound &= is_sound(guard, at, size)
        else:
            request(guard, at, size)
    return are_sound


@inner
def request_cells(table: TableRecord, cells: int, count: int) -> None:
    """Every other int32 of `cells`."""
    for i in range(count if table.admitted else 0):
        if not unsigned_bytes(table.admitted)[ints(cells)[2 * i]]:
            _ask(table, _spans_of_cell(table, np.int64(ints(cells)[2 * i])), np.bool_(False))


@inner
def sound_size(table: TableRecord, cell: int) -> int:
    """A cell's positions in use, or none if it is damaged."""
    size = ints(table.sizes)[cell] + 0
    if table.admitted and size and not unsigned_bytes(table.admitted)[cell]:
        slots, is_whole = table.slots + 4 * BLOCK_ROWS * ints(table.starts)[cell], True
        for place in range(size):
            is_whole &= 0 <= ints(slots)[place] < table.slot_count
        if not (is_whole and _ask(table, _spans_of_cell(table, cell), np.bool_(True))):
            guard_at(table.guard).is_damaged = 1
            return 0
        unsigned_bytes(table.admitted)[cell] = 1
    return size


@inner
def are_rows_sound(table: TableRecord, slots: int, step: int, count: int) -> bool:
    """Of int32 slots that lie `step` bytes apart. All are asked for before any is waited for."""
    are_sound = True
    for turn in range(2 if table.guard else 0):
        for at in range(slots, slots + count * step, step):
            are_sound &= _ask(table, _spans_of_row(table, np.int64(ints(at)[0])), turn == 1)
    return are_sound


@inner
def is_any_damaged(layer: int) -> bool:
    while layer and not (table_at(layer).guard and guard_at(table_at(layer).guard).is_damaged):
        layer = table_at(layer).more
    return layer != 0
