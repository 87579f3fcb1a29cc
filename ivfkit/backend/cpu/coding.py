"""Coding residuals for the screen (see docs/exactness.md).

A coded query is a record of `coded_bytes(dim)`: the fields below, the start word of each run,
and the code words. With a row's scale s, error e, length n and base, the key is at least

    floor + base + gain * s * dot + on_error * e + on_length * n
"""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit._core.metrics import IP
from ivfkit.backend.codecs import BYTES, FLOATS
from ivfkit.backend.cpu.dot import Avx2, runnable_forms
from ivfkit.backend.cpu.records import Job, TableRecord
from ivfkit.backend.cpu.simd import F32, I8, I32, Code, Emitted, Load, Value, Vector, emitted, floats, ints
from ivfkit.backend.table import BLOCK_ROWS, LONGEST_HALF_RUN, RUN_WORDS

FORM = runnable_forms()[0]
GAIN, ON_ERROR, ON_LENGTH, FLOOR, WIDTH, LOWEST, OWNER = range(7)
STARTS_AT = 32
WORD_BYTES = 4 * BLOCK_ROWS
SCALE, ERROR, LENGTH = (WORD_BYTES * word for word in range(BYTES.scalar_words))  # Past `scalars_at`.

_WIDE = Vector(F32, 32)
ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, held in the sum's low bits.
_SMALLEST_SCALE = 2.0**-58  # Keeps what underflow hides from a run's length below one code.

_address, _count, _float = types.int64, types.int64, types.float32


@inner
def words_at(dim: int) -> int:
    return STARTS_AT + 32 * (dim // (32 * RUN_WORDS) + 1)


@inner
def coded_bytes(dim: int) -> int:
    """Room for the record, with 8-bit codes or with the 32 floats of the widest rows that keep them."""
    return words_at(dim) + max(32 * (dim // 32 + 1), 128)


@inner
def residual_bytes(dim: int) -> int:
    return 128 * (dim // 32 + 1)


@inner
def codes_at(table: TableRecord, position: int) -> int:
    return table.codes + position // BLOCK_ROWS * table.block_bytes + position % BLOCK_ROWS * 4


@inner
def scalars_at(table: TableRecord, position: int) -> int:
    return codes_at(table, position) + table.words * WORD_BYTES


def _subtracter(run_words: int) -> Emitted:
    @emitted(types.Several(_float, 3), _address, _address, _count, _address)
    def subtract(code: Code, row: Value, origin: Value, dim: Value, residual: Value) -> tuple[Value, ...]:
        """Write row - origin, padded with zeros to a multiple of 32.

        Returns its squared length, its largest magnitude, and the most squared length of any half of a run.
        """
        largest, longest = code.variable(0, Vector(F32, 8)), code.variable(0, Vector(F32, 2))
        total, run_length = code.variable(0, Vector(F32, 2)), 4 * run_words
        with code.loop(0, dim, run_length) as first:
            squares = code.variable(0, _WIDE)

            def step(offset: Value, load: Load) -> None:
                part = load(row + first * 4) - load(origin + first * 4)
                (residual + first * 4 + offset).store(part)
                largest.value = abs(part).fold(Value.max, 8).max(largest.value)
                squares.value = part.fma(part, squares.value)

            code.sweep((dim - first).min(run_length), _WIDE, step)
            by_byte = squares.value.fold(Value.__add__, 4)
            by_lane = by_byte.pick([0, 2]) + by_byte.pick([1, 3])
            total.value, longest.value = total.value + by_lane, by_lane.max(longest.value)
        return total.value.reduce(Value.__add__), largest.value.reduce(Value.max), longest.value.reduce(Value.max)

    return subtract


_subtract, _subtract_row = _subtracter(FORM.run_words), _subtracter(RUN_WORDS)


@emitted(types.Several(_float, 2), _address, _address, _count)
def _inner_product(code: Code, left: Value, right: Value, dim: Value) -> tuple[Value, Value]:
    """The inner product, and the sum of its terms' magnitudes."""
    signed, unsigned = code.variable(0, _WIDE), code.variable(0, _WIDE)

    def step(offset: Value, load: Load) -> None:
        terms = load(left) * load(right)
        signed.value += terms
        unsigned.value += abs(terms)

    code.sweep(dim, _WIDE, step)
    return signed.value.reduce(Value.__add__), unsigned.value.reduce(Value.__add__)


def _quantiser(limit: int, run_norm: float) -> Emitted:
    """Make the routine that codes what `_subtract` wrote, and returns the scale and the squared error."""
    run_bytes = 16 * FORM.run_words

    @emitted(types.Several(_float, 2), _address, _count, _float, _float, _address, _address)
    def quantise(
        code: Code, residual: Value, dim: Value, largest: Value, longest: Value, record: Value, words: Value
    ) -> tuple[Value, Value]:
        scale = (largest * (1 / limit)).max(_SMALLEST_SCALE)
        if np.isfinite(run_norm):
            # Rounding 32 components lengthens them by at most sqrt(32) / 2 < 3.
            scale = scale.max(longest.sqrt() * (1 / (run_norm - 4)))
        inverse, errors = code.value(1, F32) / scale, code.variable(0, _WIDE)
        with code.loop(0, dim * 4, run_bytes) as run:
            sums = code.variable(0, Vector(I32, 8))
            with code.loop(run, (run + run_bytes).min(dim * 4), 128) as offset:
                part = (residual + offset).load(_WIDE)
                rounded = part.fma(inverse, ROUNDER)
                missed = (rounded - ROUNDER).fma(-scale, part)
                errors.value = missed.fma(missed, errors.value)
                codes = rounded.view(Vector(I32, 32)) - int(np.float32(ROUNDER).view(np.int32))
                sums.value += codes.fold(Value.__add__, 8)
                (words + offset / 4).store(codes.max(-128).min(127).convert("trunc", I8))
            (record + STARTS_AT + run / run_bytes * 4).store(FORM.start(sums.value.fold(Value.__add__, 4)))
        return scale, errors.value.reduce(Value.__add__)

    return quantise


_quantise_query, _quantise_row = _quantiser(FORM.query_limit, FORM.query_run_norm), _quantiser(127, LONGEST_HALF_RUN)
_quantise_alike = _quantiser(Avx2.query_limit, Avx2.query_run_norm)  # The narrowest form's limits suit every form.


@inner
def _at_least(table: TableRecord, squared: float) -> float:
    """A length no shorter than the one whose square was computed as `squared`."""
    return np.sqrt(squared) * (np.float32(1) + table.margin) + table.length_floor


@inner
def distance_at_most(table: TableRecord, left: int, right: int, residual: int) -> float:
    return _at_least(table, _subtract(left, right, table.dim, residual)[0])


@inner
def code_row(
    table: TableRecord, row: int, is_zero: bool, cell: int, is_new_cell: bool, position: int, work: int
) -> float:
    residual, record = work, work + residual_bytes(table.dim)
    squared, largest, longest = _subtract_row(row, table.origins + 4 * cell * table.dim, table.dim, residual)
    scale, missed, words, bias = np.float32(1), np.float32(0), residual, 0
    if table.codec == BYTES.number:
        words, bias = record + words_at(table.dim), 0x80808080
        scale, missed = _quantise_row(residual, table.dim, largest, longest, record, words)
    target = ints(codes_at(table, position))
    for word in range(table.words):
        target[word * BLOCK_ROWS] = ints(words)[word] ^ bias
    error, length, scalars = _at_least(table, missed), _at_least(table, squared), scalars_at(table, position)
    floats(scalars + SCALE)[0] = scale
    floats(scalars + ERROR)[0] = error + table.margin * length
    floats(scalars + LENGTH)[0] = length + error
    base = (squared + np.float32(is_zero)) * (np.float32(1) - table.margin)
    floats(table.bases)[position] = np.float32(0) if table.key == IP else base
    return squared


@inner
def code_alike(table: TableRecord, query: int, origin: int, residual: int, record: int) -> tuple[float, ...]:
    """Write only a query's codes, as every CPU and GPU would.

    Returns their scale, bounds on the length and on the error, and the squared length.
    """
    squared, largest, longest = _subtract_row(query, origin, table.dim, residual)
    scale, missed = _quantise_alike(residual, table.dim, largest, longest, record, record + words_at(table.dim))
    return scale, _at_least(table, squared), _at_least(table, missed), squared


@inner
def code_query(table: TableRecord, job: Job, q: int, is_zero: bool, cell: int, record: int) -> None:
    ints(record)[OWNER] = q
    query, origin = job.queries + 4 * q * table.dim, table.origins + 4 * cell * table.dim
    words = record + words_at(table.dim)
    residual = words if table.codec == FLOATS.number else job.residual
    squared, largest, longest = _subtract(query, job.zeros if table.key == IP else origin, table.dim, residual)
    if table.key == IP:
        product, magnitude = _inner_product(query, origin, table.dim)
        factor, own, slack = np.float32(-1), -product, table.margin * magnitude
    else:
        own = squared + np.float32(is_zero)
        factor, slack = np.float32(-2), table.margin * own
    if table.codec == FLOATS.number:
        scale, missed = np.float32(1), np.float32(0)
        ints(record + STARTS_AT)[0] = 0
    else:
        scale, missed = _quantise_query(residual, table.dim, largest, longest, record, words)
    fields = floats(record)
    fields[GAIN] = factor * scale
    fields[ON_ERROR] = factor * _at_least(table, squared)
    fields[ON_LENGTH] = factor * _at_least(table, missed)
    fields[FLOOR] = own - slack
    fields[WIDTH] = slack + slack
