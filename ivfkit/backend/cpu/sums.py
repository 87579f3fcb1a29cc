"""Sums that do not depend on the order of their terms."""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Doubles, Floats, Ints, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit.backend.cpu.simd import F32, F64, I64, Code, Value, Vector, address_of, emitted
from ivfkit.backend.tally import DIGIT_BITS, OBJECTIVE_AT

_ROUNDER = 1.5 * 2**52  # Adding it rounds to an integer, held in the sum's low bits.
_DIGIT = (1 << DIGIT_BITS) - 1


@emitted(types.int64, types.float64)
def _bits(code: Code, value: Value) -> Value:
    return value.view(I64)


@inner
def _add_term(tally: Longs, mantissa: int, exponent: int) -> None:
    """In units of 2^(exponent - 1075)."""
    at, shift = OBJECTIVE_AT + exponent // DIGIT_BITS, exponent % DIGIT_BITS
    rest = mantissa >> DIGIT_BITS - shift
    tally[at] += mantissa << shift & _DIGIT
    tally[at + 1] += rest & _DIGIT
    tally[at + 2] += rest >> DIGIT_BITS & _DIGIT
    tally[at + 3] += rest >> 2 * DIGIT_BITS


@entry(reads(types.int32), reads(types.float64), writes(types.int64), writes(types.int64))
def _add_objective(keys: Ints, weights: Doubles, tally: Longs, by_exponent: Longs) -> None:
    """Each term is zero, or a positive normal number."""
    for i in range(len(weights)):
        bits = _bits(np.int32(keys[i]).view(np.float32) * weights[i])
        if bits > 0:
            _add_term(tally, bits & (1 << 52) - 1 | 1 << 52, bits >> 52)
    for i in range(0 if len(weights) else len(keys)):
        exponent = keys[i] >> 23 & 255
        by_exponent[np.uint64(4 * exponent + (i & 3))] += keys[i] & (1 << 23) - 1 | (exponent > 0) << 23
    for at in range(len(by_exponent)):
        _add_term(tally, by_exponent[at], max(at >> 2, 1) + 1075 - 150)


def add_objective(keys: Floats, weights: Doubles, tally: Longs) -> None:
    """With an empty array for no weights. Those keys are first summed by exponent, four apart so as not to wait."""
    _add_objective(keys.view(np.int32), weights, tally, np.zeros(4 * 256, np.int64))


def _add_limbs(code: Code, rest: Value, sums: Value, limbs: Value, stride: Value, base: Value) -> None:
    remainder = code.variable(rest, rest.kind)
    kind = Vector(I64, rest.kind.count) if isinstance(rest.kind, Vector) else I64
    with code.loop(0, limbs) as limb:
        rounded = remainder.value + _ROUNDER
        target = sums + limb * stride
        target.store(target.load(kind) + (rounded.view(kind) - int(np.float64(_ROUNDER).view(np.int64))))
        remainder.value = (remainder.value - (rounded - _ROUNDER)) * base


@emitted(types.void, types.int64, types.int64, types.float64, types.int64, types.int64, types.float64)
def _add_scaled(code: Code, row: Value, dim: Value, factor: Value, sums: Value, limbs: Value, base: Value) -> None:
    stride, whole = (dim + 1) * 8, dim & -8
    with code.loop(0, whole, 8) as i:
        lanes = (row + i * 4).load(Vector(F32, 8)).convert("fpext", F64)
        _add_limbs(code, lanes * factor, sums + i * 8, limbs, stride, base)
    with code.loop(whole, dim) as i:
        _add_limbs(code, (row + i * 4).load(F32).convert("fpext", F64) * factor, sums + i * 8, limbs, stride, base)
    _add_limbs(code, factor, sums + dim * 8, limbs, stride, base)


@inner
def _add_row(sums: Longs, label: int, row: int, factor: float, base: float) -> None:
    limbs, columns = sums.shape[1], sums.shape[2]
    if 0 <= label < len(sums):
        _add_scaled(row, columns - 1, factor, address_of(sums) + 8 * label * limbs * columns, limbs, base)


@entry(
    writes(types.int64, 3), types.int64, reads(types.float32, 2), reads(types.float64),
    reads(types.int32), reads(types.int32), types.float64, types.float64,
)  # fmt: skip
def sum_rows(
    sums: Longs, first: int, rows: Floats, weights: Doubles, labels: Ints, previous: Ints, scale: float, base: float
) -> None:
    """`Backend.sum_rows` for the groups from `first` on, with empty arrays for None.

    Rounding is symmetric, so a row leaves as it came.
    """
    for r in range(len(rows)):
        if len(previous) and previous[r] == labels[r]:
            continue
        row, factor = address_of(rows) + 4 * r * rows.shape[1], scale * weights[r] if len(weights) else scale
        _add_row(sums, labels[r] - first, row, factor, base)
        if len(previous):
            _add_row(sums, previous[r] - first, row, -factor, base)
