"""Sums that do not depend on the order of their terms."""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Doubles, Floats, Ints, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit.backend.cpu.simd import (
    F32,
    F64,
    I32,
    I64,
    Code,
    Value,
    Vector,
    address_of,
    emitted,
    lowest_bit,
    prefetch_bytes,
)
from ivfkit.backend.tally import DIGIT_BITS, OBJECTIVE_AT

_ROUNDER = 1.5 * 2**52  # Adding it rounds to an integer, held in the sum's low bits.
_PREFETCHED_BYTES = 512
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


@emitted(types.void, types.int64, types.int64, types.float64, types.Several(types.int64, 2), types.int64, types.float64)
def _move_row(code: Code, row: Value, dim: Value, factor: Value, groups: Value, limbs: Value, base: Value) -> None:
    """Add a scaled row to the first group's sums, and take it from the second's. Either address may be 0."""
    (gaining, losing), stride = groups.fields(), (dim + 1) * 8

    def add_limbs(column: Value, scaled: Value) -> None:
        remainder = code.variable(scaled, scaled.kind)
        kind = Vector(I64, scaled.kind.count) if isinstance(scaled.kind, Vector) else I64
        with code.loop(0, limbs) as limb:
            rounded = remainder.value + _ROUNDER
            part = rounded.view(kind) - int(np.float64(_ROUNDER).view(np.int64))
            for sums, combine in ((gaining, Value.__add__), (losing, Value.__sub__)):
                with code.when(sums > 0):
                    target = sums + limb * stride + column * 8
                    target.store(combine(target.load(kind), part))
            remainder.value = (remainder.value - (rounded - _ROUNDER)) * base

    done = code.value(0, I64)
    for lanes in (32, 8, 1):
        with code.loop(done, done := dim & -lanes, lanes) as i:
            add_limbs(i, (row + i * 4).load(Vector(F32, lanes) if lanes > 1 else F32).convert("fpext", F64) * factor)
    add_limbs(dim, factor)


@inner
def _sums_of(sums: Longs, label: int) -> int:
    return address_of(sums) + 8 * label * sums.shape[1] * sums.shape[2] if 0 <= label < len(sums) else 0


@emitted(types.int64, types.int64, types.int64, types.int64)
def _differing(code: Code, labels: Value, previous: Value, count: Value) -> Value:
    """A bit for each of up to 64."""
    new, old = (each.load_first(Vector(I32, 64), count) for each in (labels, previous))
    return ((new < old) | (new > old)).mask()


@entry(
    writes(types.int64, 3), types.int64, reads(types.float32, 2), reads(types.float64),
    reads(types.int32), reads(types.int32), types.float64, types.float64,
)  # fmt: skip
def sum_rows(
    sums: Longs, first: int, rows: Floats, weights: Doubles, labels: Ints, previous: Ints, scale: float, base: float
) -> None:
    """`Backend.sum_rows` for the groups from `first` on, with empty arrays for None."""
    dim, due = rows.shape[1], 0
    for start in range(-64, len(rows), 64):  # Each group of rows is fetched while the one before it is added.
        mask, at, count = due, start + 64, min(len(rows) - start - 64, 64)
        due = 0 if count <= 0 else -1 if count == 64 else (1 << count) - 1
        if len(previous):
            due &= _differing(address_of(labels) + 4 * at, address_of(previous) + 4 * at, count)
        ahead = due if len(previous) else 0
        while ahead:
            prefetch_bytes(address_of(rows) + 4 * dim * (at + lowest_bit(ahead)), min(4 * dim, _PREFETCHED_BYTES))
            ahead &= ahead - 1
        while mask:
            r, mask = start + lowest_bit(mask), mask & mask - 1
            groups = _sums_of(sums, labels[r] - first), _sums_of(sums, previous[r] - first if len(previous) else -1)
            if groups[0] | groups[1]:
                factor = scale * weights[r] if len(weights) else scale
                _move_row(address_of(rows) + 4 * r * dim, dim, factor, groups, sums.shape[1], base)
