"""The screen: coding a residual, and bounding keys from the codes (see docs/exactness.md).

A coded query is a record of `coded_bytes(dim)`: the fields below, the start word of each run,
and the code words. With a row's scale s, error e, length n and base, the key is at least

    floor + base + gain * s * dot + on_error * e + on_length * n
"""

from typing import Any

import numpy as np
from numba import types

from ivfkit.backend.cpu.dot import Dense, Portable, runnable_forms
from ivfkit.backend.cpu.jit import inner
from ivfkit.backend.cpu.simd import F32, I8, I32, I64, Code, Value, Vector, emitted, floats, ints
from ivfkit.backend.table import BLOCK_ROWS, IP, SCALAR_WORDS

SPAN_ROWS = 1024  # The most rows whose bounds are held at once.
TILE_QUERIES = 4
LOWER_STRIDE = 4 * (SPAN_ROWS + 4 * BLOCK_ROWS)

GAIN, ON_ERROR, ON_LENGTH, FLOOR, WIDTH, LOWEST, OWNER = range(7)
_STARTS_AT = 32
_SHORTEST_RUN = 16
_WORD_BYTES = 4 * BLOCK_ROWS

_WIDE = Vector(F32, 32)
_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, held in the sum's low bits.
_SMALLEST_SCALE = 2.0**-58  # Keeps what underflow hides from a run's length below one code.

_address, _count, _float = types.int64, types.int64, types.float32


@inner
def words_at(dim: int) -> int:
    return _STARTS_AT + 32 * (dim // (32 * _SHORTEST_RUN) + 1)


@inner
def coded_bytes(dim: int) -> int:
    """Room for the record, whose words first hold the float32 residual."""
    return words_at(dim) + 128 * (dim // 32 + 1)


@emitted(_float, _address, _address, _count, _address)
def _subtract(code: Code, row: Value, origin: Value, dim: Value, residual: Value) -> Value:
    """Write row - origin, padded with zeros to a multiple of 32; return its squared length."""
    kind = Vector(F32, 8)
    (residual + (dim & -32) * 4).store(code.value(0, _WIDE))
    code.sweep(dim, kind, lambda offset, load: (residual + offset).store(load(row) - load(origin)))
    squares = code.variable(0, _WIDE)
    with code.loop(0, dim * 4, 128) as offset:
        part = (residual + offset).load(_WIDE)
        squares.value = part.fma(part, squares.value)
    return squares.value.reduce(Value.__add__)


@emitted(types.UniTuple(_float, 2), _address, _address, _count)
def _inner_product(code: Code, left: Value, right: Value, dim: Value) -> tuple[Value, Value]:
    """The inner product, and the sum of its terms' magnitudes."""
    kind = Vector(F32, 8)
    signed, unsigned = code.variable(0, kind), code.variable(0, kind)

    def step(offset: Value, load: Any) -> None:
        terms = load(left) * load(right)
        signed.value += terms
        unsigned.value += abs(terms)

    code.sweep(dim, kind, step)
    return signed.value.reduce(Value.__add__), unsigned.value.reduce(Value.__add__)


def quantiser(form: Portable, limit: int, run_norm: float) -> Any:
    """Make `quantise(residual, dim, starts)`, which codes in place and returns scale and squared error."""
    run_bytes = 16 * form.run_words

    @emitted(types.UniTuple(_float, 2), _address, _count, _address)
    def quantise(code: Code, residual: Value, dim: Value, starts: Value) -> tuple[Value, Value]:
        largest, longest = code.variable(0, Vector(F32, 8)), code.variable(0, Vector(F32, 2))
        with code.loop(0, dim * 4, run_bytes) as run:
            squares = code.variable(0, _WIDE)
            with code.loop(run, (run + run_bytes).min(dim * 4), 128) as offset:
                part = (residual + offset).load(_WIDE)
                largest.value = abs(part).fold(Value.max, 8).max(largest.value)
                squares.value = part.fma(part, squares.value)
            by_byte = squares.value.fold(Value.__add__, 4)
            longest.value = (by_byte.pick([0, 2]) + by_byte.pick([1, 3])).max(longest.value)
        scale = (largest.value.reduce(Value.max) * (1 / limit)).max(_SMALLEST_SCALE)
        if np.isfinite(run_norm):
            # Rounding 32 components lengthens them by at most sqrt(32) / 2 < 3.
            scale = scale.max(longest.value.reduce(Value.max).sqrt() * (1 / (run_norm - 4)))
        inverse = code.value(1, F32) / scale

        errors = code.variable(0, _WIDE)
        with code.loop(0, dim * 4, run_bytes) as run:
            sums = code.variable(0, Vector(I32, 8))
            with code.loop(run, (run + run_bytes).min(dim * 4), 128) as offset:
                part = (residual + offset).load(_WIDE)
                rounded = part.fma(inverse, _ROUNDER)
                missed = (rounded - _ROUNDER).fma(-scale, part)
                errors.value = missed.fma(missed, errors.value)
                codes = rounded.view(Vector(I32, 32)) - int(np.float32(_ROUNDER).view(np.int32))
                sums.value += codes.fold(Value.__add__, 8)
                (residual + offset / 4).store(codes.max(-128).min(127).convert("trunc", I8))
            (starts + run / run_bytes * 4).store(form.start(sums.value.fold(Value.__add__, 4)))
        return scale, errors.value.reduce(Value.__add__)

    return quantise


def tile(form: Portable, queries: int) -> Any:
    """Make the routine that writes lower bounds for `queries` coded queries over a span of rows.

    One query is bound by memory, so it reads the span's two halves at once: the hardware then
    fetches half as much again as from one stream, which explicit prefetches do not achieve.
    """
    whole, real, step = Vector(I32, form.lanes), Vector(F32, form.lanes), 2 * form.lanes
    streams = 2 if queries == 1 else 1
    grid = [(query, vector) for query in range(queries) for vector in range(2 * streams)]

    @emitted(types.void, _address, _address, _count, _count, _address, _count, _address)
    def bound(
        code: Code,
        codes: Value,
        bases: Value,
        rows: Value,
        words: Value,
        listed: Value,
        first_word: Value,
        lower: Value,
    ) -> None:
        block_bytes, last = (words + SCALAR_WORDS) * _WORD_BYTES, (rows - 1) & -step
        stream_rows = (last / streams + step) & -step
        records = [(listed + 8 * query).load(I64) for query in range(queries)]
        query_words = [(record + first_word).opaque() for record in records]
        lowest = [code.variable(np.inf, real) for _ in records]
        with code.loop(0, stream_rows, step) as row:
            firsts, vectors = [], []
            for first in (row, (row + stream_rows).min(last))[:streams]:
                block = codes + first / BLOCK_ROWS * block_bytes
                firsts += [first, first + form.lanes]
                vectors += [block, block + (block_bytes if form.lanes == BLOCK_ROWS else 4 * form.lanes)]

            totals = {place: code.variable(0, whole) for place in grid}
            with code.loop(0, words, form.run_words) as run:
                starts = [(record + _STARTS_AT + run / form.run_words * 4).load(I32) for record in records]
                sums = {place: code.variable(starts[place[0]], whole) for place in grid}
                with code.loop(run * 4, (run + form.run_words).min(words) * 4, 4) as offset:
                    of_rows = [(vector + offset * BLOCK_ROWS).load(whole) for vector in vectors]
                    of_queries = [code.value((start + offset).load(I32), whole) for start in query_words]
                    for (query, vector), total in sums.items():
                        total.value = form.step(total.value, of_rows[vector], of_queries[query])
                for place in grid:
                    totals[place].value += form.widen(sums[place].value)

            for query, vector in grid:
                scale, error, length = ((vectors[vector] + (words + i) * _WORD_BYTES).load(real) for i in range(3))
                gain, on_error, on_length, floor = ((records[query] + 4 * i).load(F32) for i in range(4))
                rest = error.fma(on_error, length.fma(on_length, (bases + firsts[vector] * 4).load(real) + floor))
                key = (form.to_float(totals[query, vector].value) * scale).fma(gain, rest)
                (lower + query * LOWER_STRIDE + firsts[vector] * 4).store(key)
                lowest[query].value = key.min(lowest[query].value)
        for record, least in zip(records, lowest, strict=True):
            (record + 4 * LOWEST).store(least.value.reduce(Value.min))

    return bound


FORM = runnable_forms()[0]
_quantise_query = quantiser(FORM, FORM.query_limit, FORM.query_run_norm)
_quantise_row = quantiser(FORM, 127, FORM.row_run_norm)
_coded_tile, _coded_line = tile(FORM, TILE_QUERIES), tile(FORM, 1)
_dense_tile, _dense_line = tile(Dense(FORM.lanes), TILE_QUERIES), tile(Dense(FORM.lanes), 1)


@inner
def _at_least(table: Any, squared: float) -> float:
    """A length no shorter than the one whose square was computed as `squared`."""
    return np.sqrt(squared) * (np.float32(1) + table.margin) + table.length_floor


@inner
def distance_at_most(table: Any, left: int, right: int, record: int) -> float:
    """Overwrites the record."""
    return _at_least(table, _subtract(left, right, table.dim, record))


@inner
def code_row(table: Any, row: int, is_zero: bool, cell: int, position: int, record: int) -> float:
    """Write a row's codes, scalars and base at `position`; return its squared residual."""
    residual = record + words_at(table.dim)
    squared = _subtract(row, table.origins + 4 * cell * table.dim, table.dim, residual)
    scale, missed, bias = np.float32(1), np.float32(0), 0
    if not table.dense:
        scale, missed = _quantise_row(residual, table.dim, record + _STARTS_AT)
        bias = 0x80808080
    target = table.codes + position // BLOCK_ROWS * table.block_bytes + position % BLOCK_ROWS * 4
    for word in range(table.words):
        ints(target)[word * BLOCK_ROWS] = ints(residual)[word] ^ bias
    error, length = _at_least(table, missed), _at_least(table, squared)
    scalars = floats(target + table.words * _WORD_BYTES)
    scalars[0] = scale
    scalars[BLOCK_ROWS] = error + table.margin * length
    scalars[2 * BLOCK_ROWS] = length + error
    base = (squared + np.float32(is_zero)) * (np.float32(1) - table.margin)
    floats(table.bases)[position] = np.float32(0) if table.metric == IP else base
    return squared


@inner
def code_query(table: Any, query: int, is_zero: bool, cell: int, zeros: int, owner: int, record: int) -> None:
    ints(record)[OWNER] = owner
    origin = table.origins + 4 * cell * table.dim
    residual = record + words_at(table.dim)
    squared = _subtract(query, zeros if table.metric == IP else origin, table.dim, residual)
    if table.metric == IP:
        product, magnitude = _inner_product(query, origin, table.dim)
        factor, own, slack = np.float32(-1), -product, table.margin * magnitude
    else:
        own = squared + np.float32(is_zero)
        factor, slack = np.float32(-2), table.margin * own
    if table.dense:
        scale, missed = np.float32(1), np.float32(0)
        ints(record + _STARTS_AT)[0] = 0
    else:
        scale, missed = _quantise_query(residual, table.dim, record + _STARTS_AT)
    fields = floats(record)
    fields[GAIN] = factor * scale
    fields[ON_ERROR] = factor * _at_least(table, squared)
    fields[ON_LENGTH] = factor * _at_least(table, missed)
    fields[FLOOR] = own - slack
    fields[WIDTH] = slack + slack


@inner
def bound_span(table: Any, position: int, rows: int, listed: int, many: bool, lower: int) -> None:
    """Write lower bounds from `position` on, for the first `listed` record, or `TILE_QUERIES` if `many`."""
    codes = table.codes + position // BLOCK_ROWS * table.block_bytes
    given = (codes, table.bases + 4 * position, rows, table.words, listed, words_at(table.dim), lower)
    if table.dense:
        _dense_tile(*given) if many else _dense_line(*given)
    else:
        _coded_tile(*given) if many else _coded_line(*given)


def _upper(kind: Any, lower: Value, errors: Value, base: Value, record: Value, margin: Value) -> Value:
    on_error, on_length, width = ((record + 4 * field).load(F32) for field in (ON_ERROR, ON_LENGTH, WIDTH))
    gap = errors.load(kind).fma(on_error * -2, (errors + _WORD_BYTES).load(kind).fma(on_length * -2, width))
    return lower.load(kind) + base.load(kind).fma(margin * 3, gap)


@emitted(_float, _address, _address, _address, _address, _float)
def upper_bound(code: Code, lower: Value, errors: Value, base: Value, record: Value, margin: Value) -> Value:
    """One row's upper bound, from the addresses of its lower bound, error and base."""
    return _upper(F32, lower, errors, base, record, margin)


@emitted(types.void, _address, _address, _address, _address, _float, _count, _count, _address, _count)
def least_upper_bounds(
    code: Code, lower: Value, errors: Value, bases: Value, record: Value, margin: Value,
    block_bytes: Value, rows: Value, buckets: Value, count: Value,
) -> None:  # fmt: skip
    """Deal a span's upper bounds into `count` buckets, a multiple of 16, and keep each one's least."""
    kind = Vector(F32, BLOCK_ROWS)
    with code.loop(0, count, BLOCK_ROWS) as bucket:
        least, row = code.variable(np.inf, kind), code.variable(bucket, I64)
        with code.loop(0, (rows - bucket + count - 1) / count):
            at = row.value
            block = errors + at / BLOCK_ROWS * block_bytes
            least.value = _upper(kind, lower + at * 4, block, bases + at * 4, record, margin).min(least.value)
            row.value = at + count
        (buckets + bucket * 4).store(least.value)


@inner
def errors_at(table: Any, position: int) -> int:
    block = table.codes + position // BLOCK_ROWS * table.block_bytes
    return block + (table.words + 1) * _WORD_BYTES + position % BLOCK_ROWS * 4
