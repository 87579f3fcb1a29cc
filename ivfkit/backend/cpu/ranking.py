"""Order among keys: finding a k-th value, and merging measured rows into a query's best k."""

from collections.abc import Callable

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Floats
from ivfkit._core.jit import inner
from ivfkit.backend.cpu.distance import precedes
from ivfkit.backend.cpu.simd import F32, I32, I64, Code, Value, Vector, emitted, floats, ints, longs

# Finite, so that the infinite bound of an absent or excluded row never passes.
NO_THRESHOLD = np.finfo(np.float32).max
_MOST_COUNTED = 192  # Counting ranks is quadratic, but has no set-up.
_DIGITS = 256

_address, _count, _float = types.int64, types.int64, types.float32
_LANES = Vector(F32, 16)


def _tally(code: Code, values: Value, count: Value, passes: Callable[[Value], Value]) -> Value:
    """How many of `count` floats, padded to whole vectors, pass a test."""
    total = code.variable(0, I64)
    with code.loop(0, count * 4, 64) as offset:
        total.value += passes((values + offset).load(_LANES)).mask().bit_count()
    return total.value


@emitted(types.int64, _address, _count, _float)
def _count_at_most(code: Code, values: Value, count: Value, limit: Value) -> Value:
    return _tally(code, values, count, lambda lanes: lanes <= limit)


@emitted(types.int64, _address, _count, _float)
def _count_below(code: Code, values: Value, count: Value, limit: Value) -> Value:
    return _tally(code, values, count, lambda lanes: lanes < limit)


@emitted(types.void, _address)
def pad(code: Code, end: Value) -> None:
    end.store(code.value(np.inf, _LANES))


@emitted(types.Several(_float, 2), _address, _count)
def _finite_range(code: Code, values: Value, count: Value) -> tuple[Value, Value]:
    least, most = code.variable(np.inf, _LANES), code.variable(-np.inf, _LANES)
    with code.loop(0, count * 4, 64) as offset:
        lanes = (values + offset).load(_LANES)
        least.value = lanes.min(least.value)
        most.value = (lanes < np.inf).choose(lanes, -np.inf).max(most.value)
    return least.value.reduce(Value.min), most.value.reduce(Value.max)


@emitted(_float, _float, _float)
def _between(code: Code, low: Value, high: Value) -> Value:
    """Halves the exponent too where it can, so that an outlier costs few steps."""
    by_bits = (low.view(I32) + (high.view(I32) - low.view(I32)) / 2).view(F32)
    return (low > 0).choose(by_bits, (low + high) * 0.5)


@inner
def kth_or_above(values: int, count: int, k: int) -> np.float32:
    """A value that at least k of the padded `values` do not exceed, and few more."""
    low, high = _finite_range(values, count)
    if _count_at_most(values, count, high) < k:
        return NO_THRESHOLD
    for _ in range(24):
        middle = _between(low, high)
        below = _count_at_most(values, count, middle)
        low, high = (low, middle) if below >= k else (middle, high)
        if np.uint64(below - k) <= np.uint64(k >> 3):
            break
    return high


@inner
def _order_by_counting(found_keys: int, found_ids: int, count: int, order: int) -> None:
    keys, ids, by_rank = floats(found_keys), longs(found_ids), ints(order)
    pad(found_keys + 4 * count)
    for i in range(count):
        by_rank[i] = -1
    for i in range(count):
        rank = _count_below(found_keys, count, keys[i])
        moving = i
        while by_rank[rank] >= 0:  # Equal keys claim one rank, and settle it by id.
            if ids[moving] < ids[by_rank[rank]]:
                moving, by_rank[rank] = by_rank[rank], moving
            rank += 1
        by_rank[rank] = moving


@inner
def _sort_by_digits(values: Floats, count: int, order: int, spare: int) -> tuple[int, int]:
    """Stably sort `order` by non-negative `values`, a byte at a time. It and `spare` may change places."""
    varying, starts = 0, ints(max(order, spare) + 4 * count)
    for i in range(count):
        varying |= values[i] ^ values[0]
    for shift in range(0, 64, 8):
        if varying >> shift & (_DIGITS - 1):
            for digit in range(_DIGITS + 1):
                starts[digit] = 0
            for i in range(count):
                starts[(values[i] >> shift & (_DIGITS - 1)) + 1] += 1
            for digit in range(_DIGITS):
                starts[digit + 1] += starts[digit]
            for i in range(count):
                digit = values[ints(order)[i]] >> shift & (_DIGITS - 1)
                ints(spare)[starts[digit]] = ints(order)[i]
                starts[digit] += 1
            order, spare = spare, order
    return order, spare


@inner
def merge_bytes(count: int) -> int:
    return 16 * count + 4 * (_DIGITS + 1)


@inner
def merge(found_keys: int, found_ids: int, count: int, best_keys: int, best_ids: int, k: int, work: int) -> None:
    """Sort the finds, whose keys have room to be padded, then merge them into the best k from the back."""
    keys, ids, order = floats(found_keys), longs(found_ids), work + 8 * count
    if count <= _MOST_COUNTED:
        _order_by_counting(found_keys, found_ids, count, order)
    else:
        for i in range(count):
            bits = np.int64(ints(found_keys)[i])
            ints(order)[i], longs(work)[i] = i, (1 << 31) + (bits if bits >= 0 else -(bits & 0x7FFFFFFF))
        order, spare = _sort_by_digits(ids, count, order, order + 4 * count)
        order, _ = _sort_by_digits(longs(work), count, order, spare)

    by_rank = ints(order)
    kept_keys, kept_ids = floats(best_keys), longs(best_ids)
    old = k - 1
    if kept_ids[0] < 0:
        old = -1
    while old >= 0 and kept_ids[old] < 0:
        old -= 1
    for new in range(count - 1, -1, -1):
        key, row_id = keys[by_rank[new]], ids[by_rank[new]]
        while old >= 0 and precedes(key, row_id, kept_keys[old], kept_ids[old]):
            if old + new + 1 < k:
                kept_keys[old + new + 1], kept_ids[old + new + 1] = kept_keys[old], kept_ids[old]
            old -= 1
        if old + new + 1 < k:
            kept_keys[old + new + 1], kept_ids[old + new + 1] = key, row_id
