"""The way to a stored row, in whatever type it is kept. kernels/stored.cuh is its counterpart."""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit._core.row_types import RowType
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.simd import (
    I64,
    Code,
    Value,
    bit_count,
    emitted,
    floats,
    ints,
    longs,
    signed_bytes,
    unsigned_bytes,
    unsigned_shorts,
)
from ivfkit.backend.table import PAGE_ROWS

FLOAT32, FLOAT16, BFLOAT16, INT8, UINT8 = map(int, RowType)
_EXPONENT_GAP = 127 - 15  # Between the biases of float32 and float16.


@inner
def row_bytes(row_type: int, dim: int) -> int:
    return dim * (4 if row_type == FLOAT32 else 2 if row_type < INT8 else 1)


@inner
def address_in(pages: int, row_type: int, slot: int, dim: int) -> int:
    return longs(pages)[slot // PAGE_ROWS] + slot % PAGE_ROWS * row_bytes(row_type, dim)


@inner
def rows_of(table: TableRecord) -> int:
    """In a table of one cell."""
    return ints(table.sizes)[0] + 0


@inner
def row_address(table: TableRecord, slot: int) -> int:
    return address_in(table.pages, np.int64(table.row_type), slot, np.int64(table.dim))


@inner
def widen(row_type: int, stored: int, dim: int, target: int) -> None:
    if row_type == FLOAT32:
        for i in range(dim):
            ints(target)[i] = ints(stored)[i]
    elif row_type == FLOAT16:
        for i in range(dim):
            ints(target)[i] = (unsigned_shorts(stored)[i] & 0x8000) << 16 | (unsigned_shorts(stored)[i] & 0x7FFF) << 13
        for i in range(dim):
            floats(target)[i] *= np.float32(2.0**_EXPONENT_GAP)
    elif row_type == BFLOAT16:
        for i in range(dim):
            ints(target)[i] = unsigned_shorts(stored)[i] << 16
    elif row_type == INT8:
        for i in range(dim):
            floats(target)[i] = signed_bytes(stored)[i]
    else:
        for i in range(dim):
            floats(target)[i] = unsigned_bytes(stored)[i]


@inner
def narrow(row_type: int, row: int, dim: int, stored: int) -> None:
    if row_type == FLOAT32:
        widen(row_type, row, dim, stored)
    elif row_type == FLOAT16:
        for i in range(dim):
            normal = (ints(row)[i] >> 13 & 0x3FFFF) - (_EXPONENT_GAP << 10)
            subnormal = np.int32(min(abs(floats(row)[i]), np.float32(1)) * np.float32(2**24))
            unsigned_shorts(stored)[i] = ints(row)[i] >> 16 & 0x8000 | (normal if normal >= 1 << 10 else subnormal)
    elif row_type == BFLOAT16:
        for i in range(dim):
            unsigned_shorts(stored)[i] = ints(row)[i] >> 16
    else:
        for i in range(dim):
            unsigned_bytes(stored)[i] = np.int32(floats(row)[i])


@inner
def widen_listed(table: TableRecord, addresses: int, count: int, room: int) -> None:
    """Make `count` addresses of stored rows lead to float32 rows, in `room` if they must be converted."""
    if table.row_type != FLOAT32:
        for i in range(count):
            widen(np.int64(table.row_type), longs(addresses)[i], np.int64(table.dim), room + 4 * i * table.dim)
            longs(addresses)[i] = room + 4 * i * table.dim


@emitted(types.int64, types.int64)
def _unaligned_long(code: Code, address: Value) -> Value:
    return address.load(I64)


@inner
def visible_from(hidden: int, position: int, rows: int) -> int:
    """A bit for each of up to 64 of `rows` that is not hidden, from the start of a block."""
    mask = ~_unaligned_long(hidden + (position >> 3)) if hidden else -1
    return mask if rows >= 64 else mask & (1 << rows) - 1


@inner
def count_visible(hidden: int, position: int, rows: int) -> int:
    total = 0
    for first in range(0, rows, 64):
        total += bit_count(visible_from(hidden, position + first, rows - first))
    return total
