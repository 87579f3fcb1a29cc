"""The distance function, which decides every result. kernels/distance.cuh gives the same bits.

Component i goes into partial sum i mod 8 by a fused multiply-add. The sums are then added
as (0 + 4) + (2 + 6), plus (1 + 5) + (3 + 7).
"""

from collections.abc import Callable

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit._core.metrics import COSINE, IP
from ivfkit._core.rounding import SMALLEST_NORMAL
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.simd import F32, F64, I64, Code, Emitted, Load, Value, Vector, emitted, floats

AT_ONCE = 8
_SUMS = Vector(F32, 8)


def _add_partial_sums(sums: list[Value]) -> Value:
    """Lane i is the total of `sums[i]`, with the shuffles shared between all eight."""
    low, high = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    fours = [sums[i].pick(low, sums[i + 4]) + sums[i].pick(high, sums[i + 4]) for i in range(4)]
    low, high = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    twos = [fours[i].pick(low, fours[i + 1]) + fours[i].pick(high, fours[i + 1]) for i in (0, 2)]
    low, high = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    return twos[0].pick(low, twos[1]) + twos[0].pick(high, twos[1])


def _eight_keys(subtract: bool, divide: bool, paired: bool) -> Emitted:
    @emitted(types.void, types.int64, types.int64, types.int64, types.int64)
    def measure(code: Code, query: Value, addresses: Value, dim: Value, keys: Value) -> None:
        """With `divide`, `keys` holds the rows' norms on entry. With `paired`, `query` lists one for each row."""
        rows = [(addresses + 8 * i).load(I64) for i in range(AT_ONCE)]
        queries = [(query + 8 * i).load(I64) if paired else query for i in range(AT_ONCE)]
        norms = keys.load(_SUMS)
        sums = [code.variable(0, _SUMS) for _ in rows]

        def step(offset: Value, load: Load) -> None:
            for i, total in enumerate(sums):
                components, row = load(queries[i]), load(rows[i]) / norms[i] if divide else load(rows[i])
                left, right = (components - row,) * 2 if subtract else (components, row)
                total.value = left.fma(right, total.value)

        code.sweep(dim, _SUMS, step)
        totals = _add_partial_sums([total.value for total in sums])
        if divide:
            totals = (norms > 0).choose(totals, 2)
        keys.store(totals if subtract else code.value(0, _SUMS) - totals)

    return measure


def _measurer(paired: bool) -> Callable[[TableRecord, int, int, int], None]:
    squared, unit_squared = _eight_keys(True, False, paired), _eight_keys(True, True, paired)
    negated_product = _eight_keys(False, False, paired)

    def measure(table: TableRecord, query: int, addresses: int, keys: int) -> None:
        """Write the keys of eight rows, for queries that are not zero. `keys` holds any norms on entry."""
        if table.key == IP:
            negated_product(query, addresses, table.dim, keys)
        elif table.norms:
            unit_squared(query, addresses, table.dim, keys)
        else:
            squared(query, addresses, table.dim, keys)
        if table.key == COSINE:
            for i in range(AT_ONCE):
                floats(keys)[i] = min(floats(keys)[i], np.float32(4))

    measure.__qualname__ = "measure_pairs" if paired else "measure_eight"
    return inner(measure)


measure_eight, measure_pairs = _measurer(paired=False), _measurer(paired=True)
_squared, _negated_product = _eight_keys(True, False, False), _eight_keys(False, False, False)


@inner
def measure_rows(key: int, query: int, addresses: int, dim: int, keys: int) -> None:
    """The sums alone, for eight rows that need no dividing."""
    _negated_product(query, addresses, dim, keys) if key == IP else _squared(query, addresses, dim, keys)


@inner
def precedes(key: float, row_id: int, other_key: float, other_id: int) -> int:
    # Unsigned, so that id -1 follows every real one.
    return int((key < other_key) | ((key == other_key) & (np.uint64(row_id) < np.uint64(other_id))))


@inner
def is_zero_direction(table: TableRecord, query: int) -> bool:
    if table.key != COSINE:
        return False
    for i in range(table.dim):  # noqa: SIM110 (Numba compiles no generators)
        if floats(query)[i] != 0:
            return False
    return True


@emitted(types.float64, types.int64, types.int64)
def _length(code: Code, row: Value, dim: Value) -> Value:
    """In float64, where no float32 square overflows or underflows."""
    sums = code.variable(0, Vector(F64, 8))

    def step(offset: Value, load: Load) -> None:
        wide = load(row).convert("fpext", F64)
        sums.value = wide.fma(wide, sums.value)

    code.sweep(dim, _SUMS, step)
    return sums.value.reduce(Value.__add__).sqrt()


@inner
def norm(row: int, dim: int) -> np.float32:
    length = _length(row, dim)
    return np.float32(length if length >= SMALLEST_NORMAL else 0.0)


@inner
def divide_by_norm(row: int, dim: int, length: float, unit: int) -> None:
    divisor = np.float32(np.inf) if length == 0 else length
    for i in range(dim):
        floats(unit)[i] = floats(row)[i] / divisor
