"""Primitives that pass over rows once: checking, measuring, copying and coding them."""

from collections.abc import Callable

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats, Ints, Longs
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.cpu.coding import code_row, coded_bytes, residual_bytes
from ivfkit.backend.cpu.distance import divide_by_norm, norm
from ivfkit.backend.cpu.records import TableRecord, table_at
from ivfkit.backend.cpu.simd import (
    F32,
    I32,
    I64,
    Code,
    Load,
    Value,
    Vector,
    address_of,
    emitted,
    floats,
    ints,
    lowest_bit,
    prefetch_bytes,
)
from ivfkit.backend.cpu.stored import (
    FLOAT32,
    address_in,
    narrow,
    row_address,
    row_bytes,
    widen,
)
from ivfkit.backend.table import BLOCK_ROWS

_ROWS_AHEAD = 4


@emitted(types.Several(types.float32, 2), types.int64, types.int64)
def magnitudes_at(code: Code, values: Value, count: Value) -> tuple[Value, Value]:
    """Compares bits, in which NaN is above infinity."""
    kind, infinity = Vector(I32, 16), 0x7F800000
    largest, smallest = code.variable(0, kind), code.variable(infinity, kind)

    def step(offset: Value, load: Load) -> None:
        bits = load(values) & 0x7FFFFFFF
        largest.value = bits.max(largest.value)
        smallest.value = (bits > 0).choose(bits, infinity).min(smallest.value)

    code.sweep(count, kind, step)
    return largest.value.reduce(Value.max).view(F32), smallest.value.reduce(Value.min).view(F32)


@entry(reads(types.float32, 2))
def magnitudes(rows: Floats) -> tuple[float, float]:
    return magnitudes_at(address_of(rows), rows.size)


@entry(reads(types.float32, 2), writes(types.float32))
def norms(rows: Floats, lengths: Floats) -> None:
    for r in range(len(rows)):
        lengths[r] = norm(address_of(rows) + 4 * r * rows.shape[1], rows.shape[1])


@entry(reads(types.float32, 2), writes(types.float32, 2))
def unit_rows(rows: Floats, units: Floats) -> None:
    dim = rows.shape[1]
    for at in range(0, 4 * rows.size, 4 * dim):
        divide_by_norm(address_of(rows) + at, dim, norm(address_of(rows) + at, dim), address_of(units) + at)


@emitted(types.int64, types.int64, types.int64, types.float32)
def _within_64(code: Code, values: Value, count: Value, limit: Value) -> Value:
    """A bit for each of the first `count` values, up to 64, that is at most `limit`."""
    mask = code.variable(0, I64)

    def step(offset: Value, load: Load) -> None:
        mask.value |= (load(values) <= limit).mask() << offset / 4

    code.sweep(count, Vector(F32, 8), step)
    return mask.value & (count < 64).choose((code.value(1, I64) << count) - 1, -1)


@entry(reads(types.float32, 2), reads(types.float32), writes(types.int64), writes(types.int64))
def within(values: Floats, limits: Floats, flat: Longs, places: Longs) -> tuple[int, int]:
    """`Backend.within`, as far as there is room. Returns how many there are, and the most in a row."""
    columns, total, most = values.shape[1], 0, 0
    for r in range(len(values)):
        before = total
        for first in range(r * columns, (r + 1) * columns, 64):
            mask = _within_64(address_of(values) + 4 * first, min(64, (r + 1) * columns - first), limits[r])
            while mask:
                if total < len(flat):
                    flat[total], places[total] = first + lowest_bit(mask), total - before
                mask, total = mask & mask - 1, total + 1
        most = max(most, total - before)
    return total, most


@entry(reads(types.int64), types.int64, reads(types.int32), reads(types.float32, 2), types.boolean)
def copy_rows(pages: Longs, row_type: int, slots: Ints, rows: Floats, into_store: bool) -> None:
    dim = rows.shape[1]
    for r in range(len(rows)):
        stored, loose = address_in(address_of(pages), row_type, np.int64(slots[r]), dim), address_of(rows) + 4 * r * dim
        narrow(row_type, loose, dim, stored) if into_store else widen(row_type, stored, dim, loose)


def encode_bytes(dim: int) -> int:
    return 64 + coded_bytes(dim) + 3 * residual_bytes(dim)


def encoder(name: str, code: Callable[[TableRecord, int, bool, int, bool, int, int], float]) -> Callable[..., None]:
    """`code` writes a row's codes, scalars and base at a position, and returns its squared residual."""

    def encode(descriptor: int, listed: Ints, first: int, squares: Floats, work: Array) -> None:
        """As many of the `listed` rows as there are `squares`, from `first` on. `work` holds `encode_bytes`."""
        table, unit, end = table_at(descriptor), (address_of(work) + 63) & -64, first + len(squares)
        slots, cells, positions = listed[0, first:end], listed[1, first:end], listed[2, first:end]
        dim = int(table.dim)
        for r in range(len(slots)):
            ahead = row_address(table, np.int64(slots[min(r + _ROWS_AHEAD, len(slots) - 1)]))
            prefetch_bytes(ahead, min(row_bytes(np.int64(table.row_type), dim), 1024))
            next_block = positions[min(r + 1, len(slots) - 1)] // BLOCK_ROWS
            if next_block != positions[r] // BLOCK_ROWS:  # A row's codes touch every line of its block.
                prefetch_bytes(table.codes + next_block * table.block_bytes, min(table.block_bytes, 4096))
            row, is_zero = row_address(table, np.int64(slots[r])), False
            if table.row_type != FLOAT32:
                widen(np.int64(table.row_type), row, dim, unit)
                row = unit
            if table.norms:
                length = floats(table.norms)[slots[r]]
                divide_by_norm(row, dim, length, unit)
                row, is_zero = unit, length == 0
            cell, is_new_cell = cells[r] + 0, r == 0 or cells[r] != cells[r - 1]
            squares[r] = code(table, row, is_zero, cell, is_new_cell, positions[r] + 0, unit + residual_bytes(dim))
            ints(table.slots)[positions[r]] = slots[r]

    encode.__name__ = encode.__qualname__ = name
    return entry(types.int64, reads(types.int32, 2), types.int64, writes(types.float32), writes(types.uint8))(encode)


encode = encoder("encode", code_row)
