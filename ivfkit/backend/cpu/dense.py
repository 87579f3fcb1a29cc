"""The distance function for every pair at once, with no screen.

Sixteen vectors of one side are transposed into lanes, and the other side is broadcast a few
vectors at a time. Sums run in the order of distance.py, so the bits are the same.
"""

from collections.abc import Callable

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats, Ints
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.metrics import COSINE, IP
from ivfkit.backend.cpu.coding import FORM
from ivfkit.backend.cpu.distance import AT_ONCE, is_zero_direction, measure_rows
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.simd import (
    F32,
    I32,
    Code,
    Emitted,
    Load,
    Value,
    Vector,
    address_of,
    emitted,
    floats,
    longs,
)
from ivfkit.backend.cpu.stored import rows_of

LANES = 16
_KEYS, _EIGHT = Vector(F32, LANES), Vector(F32, 8)
_TOGETHER = 4 if FORM.lanes == LANES else 2  # As many as the registers hold sums for.
_PADDED_QUERIES, _WORTH_TRANSPOSING = 64, 4
_PASS_BYTES = 128 << 10  # Of broadcast vectors, which should stay in cache.
_address, _count = types.int64, types.int64


def padded(vectors: np.ndarray) -> np.ndarray:
    """The broadcast side, with zeros up to a width of 2, 4 or a multiple of 8."""
    dim = vectors.shape[1]
    width = 2 if dim <= 2 else 4 if dim <= 4 else -(-dim // 8) * 8
    if width == dim:
        return vectors
    wider = np.zeros((len(vectors), width), np.float32)
    wider[:, :dim] = vectors
    return wider


def workspace(dim: int) -> np.ndarray:
    return np.empty((dim + 9) * LANES, np.float32)


@emitted(types.void, _address, _count, _count, _address)
def _transpose(code: Code, rows: Value, count: Value, dim: Value, lanes: Value) -> None:
    """Lanes past `count` repeat the last row."""
    with code.loop(0, LANES, 8) as first:
        starts = [rows + (first + i).min(count - 1) * dim * 4 for i in range(8)]

        def step(offset: Value, load: Load) -> None:
            parts = [load(start) for start in starts]
            for low, high, apart in (
                ([0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15], 1),
                ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15], 2),
                ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], 4),
            ):
                parts = [parts[i & ~apart].pick(high if i & apart else low, parts[i | apart]) for i in range(8)]
            for i, part in enumerate(parts):
                (lanes + offset * LANES + i * LANES * 4 + first * 4).store(part)

        code.sweep(dim, _EIGHT, step)


def _each_key(
    code: Code, lanes: Value, others: Value, count: Value, width: Value | int, subtract: bool,
    visit: Callable[[Value, Value], None],
) -> None:  # fmt: skip
    """Call `visit(number, keys)` for each broadcast vector; the last may be visited more than once."""

    def term(vector: Value, component: Value | int, total: Value | None) -> Value:
        left = (lanes + component * (4 * LANES)).load(_KEYS)
        right = code.value((vector + component * 4).load(F32), _KEYS)
        left, right = (left - right,) * 2 if subtract else (left, right)
        return left * right if total is None else left.fma(right, total)

    with code.loop(0, count, _TOGETHER) as first:
        numbers = [(first + i).min(count - 1) for i in range(_TOGETHER)]
        vectors = [others + number * width * 4 for number in numbers]

        def tree(partial: int, stride: int) -> list[Value]:
            """For each vector, the total of the partial sums `partial`, `partial + stride`, and so on."""
            if isinstance(width, int) and stride == width:
                return [term(vector, partial, None) for vector in vectors]
            if isinstance(width, int) or stride < 4:
                return [
                    a + b for a, b in zip(tree(partial, 2 * stride), tree(partial + stride, 2 * stride), strict=True)
                ]
            sums = {
                (v, p): code.variable(term(vectors[v], p, None), _KEYS)
                for p in (partial, partial + 4)
                for v in range(_TOGETHER)
            }
            with code.loop(8, width, 8) as base:
                for (v, p), total in sums.items():
                    total.value = term(vectors[v], base + p, total.value)
            return [sums[v, partial].value + sums[v, partial + 4].value for v in range(_TOGETHER)]

        for number, keys in zip(numbers, tree(0, 1), strict=True):
            visit(number, keys if subtract else code.value(0, _KEYS) - keys)


def _least_of(fixed_width: int | None) -> Emitted:
    @emitted(
        types.void, _address, _address, _count, _count, types.float32, _count, _address, _address, _address, _count
    )
    def least(
        code: Code, lanes: Value, others: Value, count: Value, width: Value,
        cap: Value, used: Value, keys: Value, labels: Value, ahead: Value, ahead_bytes: Value,
    ) -> None:  # fmt: skip
        best, label = code.variable(cap, _KEYS), code.variable(0, Vector(I32, LANES))

        def visit(number: Value, found: Value) -> None:
            if fixed_width is None:  # The next rows arrive while these are measured.
                (ahead + number * ahead_bytes).prefetch(ahead_bytes)
            label.value = (found < best.value).choose(
                code.value(number.convert("trunc", I32), label.value.kind), label.value
            )
            best.value = found.min(best.value)

        _each_key(code, lanes, others, count, fixed_width or width, True, visit)
        keys.store_first(best.value, used)
        labels.store_first(label.value, used)

    return least


def _all_of(fixed_width: int | None, subtract: bool) -> Emitted:
    @emitted(types.void, _address, _address, _count, _count, _count, _address, _count)
    def write(
        code: Code, lanes: Value, others: Value, count: Value, width: Value, used: Value, keys: Value, stride: Value
    ) -> None:
        def visit(number: Value, found: Value) -> None:
            (keys + number * stride).store_first(found, used)

        _each_key(code, lanes, others, count, fixed_width or width, subtract, visit)

    return write


_least_of_2, _least_of_4, _least_of_any = (_least_of(width) for width in (2, 4, None))
_squares_of_2, _squares_of_4, _squares_of_any = (_all_of(width, True) for width in (2, 4, None))
_products_of_2, _products_of_4, _products_of_any = (_all_of(width, False) for width in (2, 4, None))


@inner
def _load_lanes(vectors: Floats, first: int, work: Array) -> tuple[int, int]:
    lanes, used = (address_of(work) + 63) & -64, min(LANES, len(vectors) - first)
    _transpose(address_of(vectors) + 4 * first * vectors.shape[1], used, vectors.shape[1], lanes)
    return lanes, used


@entry(
    reads(types.float32, 2),
    reads(types.float32, 2),
    types.float32,
    writes(types.float32),
    writes(types.int32),
    writes(types.float32),
)
def nearest(rows: Floats, centroids: Floats, cap: float, keys: Floats, labels: Ints, work: Floats) -> None:
    """`centroids` are padded, and keys count as `cap` at most."""
    count, width = centroids.shape
    for first in range(0, len(rows), LANES):
        lanes, used = _load_lanes(rows, first, work)
        given = (
            lanes,
            address_of(centroids),
            count,
            width,
            cap,
            used,
            address_of(keys) + 4 * first,
            address_of(labels) + 4 * first,
            address_of(rows) + 4 * (first + LANES) * rows.shape[1],
            4 * LANES * rows.shape[1] // count + 1,
        )
        if width == 2:
            _least_of_2(*given)
        elif width == 4:
            _least_of_4(*given)
        else:
            _least_of_any(*given)


@entry(reads(types.float32, 2), reads(types.float32, 2), types.boolean, writes(types.float32, 2), writes(types.float32))
def all_keys(centroids: Floats, queries: Floats, subtract: bool, keys: Floats, work: Floats) -> None:
    """`queries` are padded."""
    width, stride = queries.shape[1], 4 * len(centroids)
    step = min(64, max(16, _PASS_BYTES // (4 * width)))
    for start in range(0, len(queries), step):
        others, count = address_of(queries) + 4 * start * width, min(step, len(queries) - start)
        for first in range(0, len(centroids), LANES):
            lanes, used = _load_lanes(centroids, first, work)
            given = (lanes, others, count, width, used, address_of(keys) + start * stride + 4 * first, stride)
            if width > 4:
                _squares_of_any(*given) if subtract else _products_of_any(*given)
            elif width == 4:
                _squares_of_4(*given) if subtract else _products_of_4(*given)
            else:
                _squares_of_2(*given) if subtract else _products_of_2(*given)


@inner
def work_bytes(dim: int) -> int:
    return 4 * (dim + 9) * (LANES + _PADDED_QUERIES)


@inner
def _keys_by_tile(table: TableRecord, queries: int, count: int, keys: int, work: int) -> None:
    dim, cells, lanes = np.int64(table.dim), rows_of(table), (work + 63) & -64
    width, others = (dim + 7) & -8, lanes + 4 * (dim + 8) * LANES
    for q in range(count):
        source, target = floats(queries + 4 * q * dim), floats(others + 4 * q * width)
        for i in range(width - 8, width):
            target[i] = 0
        for i in range(dim):
            target[i] = source[i]
    for first in range(0, cells, LANES):
        used = min(LANES, cells - first)
        _transpose(longs(table.pages)[0] + 4 * first * dim, used, dim, lanes)
        given = (lanes, others, count, width, used, keys + 4 * first, 4 * cells)
        _products_of_any(*given) if table.key == IP else _squares_of_any(*given)


@inner
def _keys_by_rows(table: TableRecord, queries: int, count: int, keys: int, work: int) -> None:
    found, cells = work + 8 * AT_ONCE, rows_of(table)
    for first in range(0, cells, AT_ONCE):
        for i in range(AT_ONCE):
            longs(work)[i] = longs(table.pages)[0] + 4 * min(first + i, cells - 1) * table.dim
        for q in range(count):
            measure_rows(table.key, queries + 4 * q * table.dim, work, table.dim, found)
            for i in range(min(AT_ONCE, cells - first)):
                floats(keys)[q * cells + first + i] = floats(found)[i]


@inner
def cap_keys(table: TableRecord, query: int, keys: int, count: int) -> None:
    """Turn a query's sums into keys."""
    if table.key == COSINE:
        row, is_zero = floats(keys), is_zero_direction(table, query)
        for cell in range(count):
            row[cell] = np.float32(2) if is_zero else min(row[cell], np.float32(4))


@inner
def centroid_keys(table: TableRecord, queries: int, count: int, keys: int, work: int) -> None:
    """Every query's key against every row of a table of centroids."""
    cells = rows_of(table)
    for first in range(0, count, _PADDED_QUERIES):
        some = min(_PADDED_QUERIES, count - first)
        given = (table, queries + 4 * first * table.dim, some, keys + 4 * first * cells, work)
        _keys_by_rows(*given) if some < _WORTH_TRANSPOSING else _keys_by_tile(*given)
    for q in range(count):
        cap_keys(table, queries + 4 * q * table.dim, keys + 4 * q * cells, cells)
