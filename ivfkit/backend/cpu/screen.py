"""The screen: bounding keys from codes, a span of rows at a time (see docs/exactness.md)."""

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit.backend.codecs import BYTES, FLOATS
from ivfkit.backend.cpu.coding import (
    ERROR,
    FORM,
    LENGTH,
    LOWEST,
    ON_ERROR,
    ON_LENGTH,
    SCALE,
    STARTS_AT,
    WIDTH,
    WORD_BYTES,
    codes_at,
    scalars_at,
    words_at,
)
from ivfkit.backend.cpu.dot import Dense, Portable
from ivfkit.backend.cpu.records import Job, TableRecord
from ivfkit.backend.cpu.simd import (
    F32,
    I16,
    I32,
    I64,
    Code,
    Emitted,
    Value,
    Vector,
    emitted,
)
from ivfkit.backend.cpu.stored import visible_from
from ivfkit.backend.table import BLOCK_ROWS

SPAN_ROWS = 4096  # The most rows whose bounds are held at once.
TILE_QUERIES = 4
MASK_ROWS = 64
LOWER_STRIDE = 4 * (SPAN_ROWS + 4 * BLOCK_ROWS)

_address, _count, _float = types.int64, types.int64, types.float32


def _tile(form: Portable, queries: int) -> Emitted:
    """Make the routine that writes lower bounds for `queries` coded queries over a span of rows.

    One query is bound by memory, so it reads the span's four quarters at once: the hardware then fetches
    half as much again as from one stream. Several are not, and meanwhile fetch `ahead_bytes` a block from `ahead`.
    """
    whole, real, step = Vector(I32, form.lanes), Vector(F32, form.lanes), 2 * form.lanes
    streams = 4 if queries == 1 else 1
    grid = [(query, vector) for query in range(queries) for vector in range(2 * streams)]

    def multiply(
        code: Code, vectors: list[Value], words: Value, records: list[Value], starts: list[Value]
    ) -> dict[tuple[int, int], Value]:
        totals = {place: code.variable(0, whole) for place in grid}
        with code.loop(0, words, form.run_words) as run:
            firsts = [(record + STARTS_AT + run / form.run_words * 4).load(I32) for record in records]
            sums = {place: code.variable(firsts[place[0]], whole) for place in grid}
            with code.loop(run * 4, (run + form.run_words).min(words) * 4, 4) as offset:
                of_rows = [(vector + offset * BLOCK_ROWS).load(whole) for vector in vectors]
                of_queries = [code.value((start + offset).load(I32), whole) for start in starts]
                for (query, vector), total in sums.items():
                    total.value = form.step(total.value, of_rows[vector], of_queries[query])
            for place in grid:
                totals[place].value += form.widen(sums[place].value)
        return {place: form.to_float(total.value) for place, total in totals.items()}

    @emitted(types.void, _address, _address, _count, _count, _address, _count, _address, _address, _count)
    def bound(
        code: Code, codes: Value, bases: Value, rows: Value, words: Value, listed: Value, first_word: Value,
        lower: Value, ahead: Value, ahead_bytes: Value,
    ) -> None:  # fmt: skip
        block_bytes, last = (words + BYTES.scalar_words) * WORD_BYTES, (rows - 1) & -step
        stream_rows = (last / streams + step) & -step
        records = [(listed + 8 * query).load(I64) for query in range(queries)]
        query_words = [(record + first_word).opaque() for record in records]
        lowest = [code.variable(np.inf, real) for _ in records]
        with code.loop(0, stream_rows, step) as row:
            if queries > 1:
                (ahead + row / BLOCK_ROWS * ahead_bytes).prefetch(ahead_bytes * (step // BLOCK_ROWS))
            firsts, vectors = [], []
            for first in [(row + stream_rows * stream).min(last) if stream else row for stream in range(streams)]:
                block = codes + first / BLOCK_ROWS * block_bytes
                firsts += [first, first + form.lanes]
                vectors += [block, block + (block_bytes if form.lanes == BLOCK_ROWS else 4 * form.lanes)]

            dots = multiply(code, vectors, words, records, query_words)
            for vector, first in enumerate(firsts):
                scalars = vectors[vector] + words * WORD_BYTES
                scale, error, length = ((scalars + at).load(real) for at in (SCALE, ERROR, LENGTH))
                base = (bases + first * 4).load(real)
                for query, record in enumerate(records):
                    gain, on_error, on_length, floor = ((record + 4 * i).load(F32) for i in range(4))
                    key = (dots[query, vector] * scale).fma(
                        gain, error.fma(on_error, length.fma(on_length, base + floor))
                    )
                    (lower + query * LOWER_STRIDE + first * 4).store(key)
                    lowest[query].value = key.min(lowest[query].value)
        for record, least in zip(records, lowest, strict=True):
            (record + 4 * LOWEST).store(least.value.reduce(Value.min))

    return bound


_coded_tile, _coded_line = _tile(FORM, TILE_QUERIES), _tile(FORM, 1)
_dense_tile, _dense_line = _tile(Dense(FORM.lanes), TILE_QUERIES), _tile(Dense(FORM.lanes), 1)


@inner
def bound_span(table: TableRecord, job: Job, position: int, rows: int, listed: int, many: bool) -> None:
    """Write lower bounds from `position` on, for the first `listed` record, or `TILE_QUERIES` if `many`."""
    span = (codes_at(table, position), table.bases + 4 * position, rows, table.words)
    given = (*span, listed, words_at(table.dim), job.lower, job.ahead, job.ahead_bytes)
    if many:
        job.ahead += job.ahead_bytes * (rows // BLOCK_ROWS)
    if table.codec == FLOATS.number:
        _dense_tile(*given) if many else _dense_line(*given)
    else:
        _coded_tile(*given) if many else _coded_line(*given)


def _upper(kind: ir.Type, lower: Value, scalars: Value, base: Value, record: Value, margin: Value) -> Value:
    on_error, on_length, width = ((record + 4 * field).load(F32) for field in (ON_ERROR, ON_LENGTH, WIDTH))
    gap = (scalars + ERROR).load(kind).fma(on_error * -2, (scalars + LENGTH).load(kind).fma(on_length * -2, width))
    return lower.load(kind) + base.load(kind).fma(margin * 3, gap)


@emitted(_float, _address, _address, _address, _address, _float)
def _upper_bound(code: Code, lower: Value, scalars: Value, base: Value, record: Value, margin: Value) -> Value:
    """One row's upper bound, from the addresses of its lower bound, scalars and base."""
    return _upper(F32, lower, scalars, base, record, margin)


@emitted(types.void, types.Several(_address, 5), _float, types.Several(_count, 2), _address, _count)
def _deal(code: Code, addresses: Value, margin: Value, sizes: Value, buckets: Value, count: Value) -> None:
    (lower, scalars, bases, hidden, record), (block_bytes, rows) = addresses.fields(), sizes.fields()
    kind, whole = Vector(F32, BLOCK_ROWS), Vector(I32, BLOCK_ROWS)
    with code.loop(0, count, BLOCK_ROWS) as bucket:
        least, row = code.variable(np.inf, kind), code.variable(bucket, I64)
        with code.loop(0, (rows - bucket + count - 1) / count):
            at = row.value
            upper = _upper(
                kind, lower + at * 4, scalars + at / BLOCK_ROWS * block_bytes, bases + at * 4, record, margin
            )
            counted = code.variable((code.lanes(whole) < (rows - at).convert("trunc", I32)).choose(upper, np.inf), kind)
            with code.when(hidden > 0):
                counted.value = code.flags((hidden + (at >> 3)).load(I16)).choose(
                    code.value(np.inf, kind), counted.value
                )
            least.value, row.value = counted.value.min(least.value), at + count
        (buckets + bucket * 4).store(least.value)


@inner
def least_upper_bounds(
    table: TableRecord, record: int, position: int, rows: int, lower: int, buckets: int, count: int
) -> None:
    """Deal the upper bounds of a span's visible rows into `count` buckets, a multiple of 16. Each keeps its least."""
    addresses = (
        lower,
        scalars_at(table, position),
        table.bases + 4 * position,
        table.hidden + (position >> 3) if table.hidden else 0,
        record,
    )
    _deal(addresses, table.margin, (table.block_bytes, rows), buckets, count)


@inner
def upper_of(table: TableRecord, record: int, position: int, lower: int, row: int) -> float:
    at = position + row
    return _upper_bound(lower + 4 * row, scalars_at(table, at), table.bases + 4 * at, record, table.margin)


@emitted(types.int64, _address, _float)
def at_most(code: Code, values: Value, limit: Value) -> Value:
    return (values.load(Vector(F32, MASK_ROWS)) <= limit).mask()


@inner
def passing(table: TableRecord, lower: int, position: int, first: int, rows: int, threshold: float) -> int:
    """A bit for each of a span's visible rows from `first` on whose lower bound passes."""
    mask = at_most(lower + 4 * first, threshold)
    return mask & visible_from(table.hidden, position + first, rows - first) if mask else 0
