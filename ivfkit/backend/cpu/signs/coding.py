"""Coding rows as signs, and queries as tables of sums. kernels/encode_signs.cu and signs.cuh give the same bits."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit._core.metrics import IP
from ivfkit.backend import signs
from ivfkit.backend.cpu.coding import ROUNDER, WORD_BYTES, residual_bytes, scalars_at
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.rows import encoder, magnitudes_at
from ivfkit.backend.cpu.signs.rotation import LANES, rotate, subtract
from ivfkit.backend.cpu.simd import F32, I8, I32, Code, Value, Vector, emitted, floats
from ivfkit.backend.table import BLOCK_ROWS

TABLE_BYTES = 128  # For each word of a query.
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal
_address, _count, _float = types.int64, types.int64, types.float32


@emitted(types.Several(_float, 3), _address, _address, _count, _address)
def _write_signs(code: Code, rotated: Value, offset: Value, words: Value, target: Value) -> tuple[Value, ...]:
    """Returns the squared length, the sum of the magnitudes, and the product of `offset` with the signs."""
    squares, magnitudes, products = sums = [code.variable(0, LANES) for _ in range(3)]
    with code.loop(0, words * 128, 64) as at:
        values, shifts = (rotated + at).load(LANES), (offset + at).load(LANES)
        squares.value, magnitudes.value = values.fma(values, squares.value), magnitudes.value + abs(values)
        products.value += (values > 0).choose(shifts, -shifts)
        for byte in range(2):
            (target + (at >> 1) + byte * BLOCK_ROWS).store(((values > 0).mask() >> 8 * byte).convert("trunc", I8))
    return tuple(total.value.reduce(Value.__add__) for total in sums)


@inner
def _code_row(
    table: TableRecord, row: int, is_zero: bool, cell: int, is_new_cell: bool, position: int, work: int
) -> float:
    origin, offset = table.origins + 4 * cell * table.dim, work + residual_bytes(table.dim)
    if is_new_cell:
        subtract(origin, table.frame, table.dim, offset)
        rotate(table, offset)
    subtract(row, origin, table.dim, work)
    rotate(table, work)
    target = table.codes + position // BLOCK_ROWS * table.block_bytes + position % BLOCK_ROWS
    squared, magnitudes, product = _write_signs(work, offset, table.words, target)
    factor, base, scalars = signs.row_factor(squared, magnitudes), np.float32(0), scalars_at(table, position)
    folded = base
    if table.key != IP:
        base = squared + np.float32(is_zero)
        shift = (factor + factor) * product  # It can be subnormal for a row at its origin, and a GPU flushes those.
        folded = base if abs(shift) < _LEAST_NORMAL else base + shift
    floats(scalars + signs.FACTOR * WORD_BYTES)[0], floats(scalars + signs.FOLDED * WORD_BYTES)[0] = factor, folded
    floats(table.bases)[position] = base
    return squared


encode = encoder("encode_signs", _code_row)


class CodedQuery(NamedTuple):
    tables: int  # An address.
    scale: np.float32
    noise: np.float32
    magnitudes: np.float32  # Of the codes, summed.
    squared: np.float32  # The squared length that the codes stand for.


@emitted(types.Several(_float, 2), _address, _count, _float, _address)
def _write_tables(code: Code, rotated: Value, words: Value, inverse: Value, tables: Value) -> tuple[Value, Value]:
    """For each four components, the sixteen sums of the magnitudes of those codes whose sign a half byte matches.

    A word has the tables of its four low halves, and then of its high ones. Returns the codes' magnitudes and squares.
    """
    whole, entries = Vector(I32, 32), Vector(I8, 64)
    magnitudes, squares = code.variable(0, whole), code.variable(0, whole)
    with code.loop(0, words * TABLE_BYTES, TABLE_BYTES) as at:
        rounded = (rotated + at).load(Vector(F32, 32)).fma(inverse, ROUNDER)
        codes = rounded.view(whole) - int(np.float32(ROUNDER).view(np.int32))
        magnitudes.value, squares.value = magnitudes.value + codes.max(codes * -1), squares.value + codes * codes
        if_set, if_clear = (side.max(0).convert("trunc", I8) for side in (codes, codes * -1))
        sides = if_clear.pick([(at // 16 * 8 + at % 8) + 32 * (at // 8 % 2) for at in range(64)], if_set)
        for half in range(2):
            total = Value(code, ir.Constant(entries, None))
            for bit in range(4):
                total += sides.pick([(entry & 48) + 4 * half + bit + 8 * (entry >> bit & 1) for entry in range(64)])
            (tables + at + 64 * half).store(total)
    first, second = (total.value.reduce(Value.__add__).convert("sitofp", F32) for total in (magnitudes, squares))
    return first, second


@inner
def code_query(table: TableRecord, query: int, origin: int, rotated: int, tables: int) -> CodedQuery:
    width = 32 * np.int64(table.words)
    subtract(query, origin, table.dim, rotated)
    rotate(table, rotated)
    scale = signs.query_scale(magnitudes_at(rotated, width)[0])
    magnitudes, squares = _write_tables(rotated, table.words, np.float32(1) / scale, tables)
    return CodedQuery(tables, scale, signs.query_noise(scale, np.float32(width)), magnitudes, scale * scale * squares)
