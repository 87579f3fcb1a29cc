"""One query's survivors: held with their bounds, thinned as the threshold falls, then verified.

A shortlist is its length, and three arrays of `capacity` words: lower bounds, positions and upper bounds.
"""

from typing import Any

import numpy as np
from numba import types

from ivfkit.backend.cpu.coding import scalars_at
from ivfkit.backend.cpu.distance import AT_ONCE, is_zero_direction, measure_eight, precedes, row_address
from ivfkit.backend.cpu.jit import inner
from ivfkit.backend.cpu.screen import MASK_ROWS, SPAN_ROWS, at_most, least_upper_bounds, passing, upper_of
from ivfkit.backend.cpu.simd import (
    F32,
    I32,
    I64,
    Code,
    Value,
    Vector,
    emitted,
    floats,
    ints,
    longs,
    lowest_bit,
    prefetch,
    prefetch_bytes,
)
from ivfkit.backend.table import BLOCK_ROWS

# Finite, so that the infinite bound of an absent or excluded row never passes.
NO_THRESHOLD: Any = np.finfo(np.float32).max
_BATCH = 128  # Survivors verified and sorted together.
WORK_BYTES = max(4 * SPAN_ROWS, 32 * (_BATCH + 16))

_address, _count, _float = types.int64, types.int64, types.float32
_LANES = Vector(F32, 16)


@inner
def capacity_for(k: int) -> int:
    return (2 * k + 47) // 16 * 16


@inner
def list_bytes(capacity: int) -> int:
    return 8 + 12 * capacity + 64  # Padded for the infinities that round a count up to a vector.


def _tally(code: Code, values: Value, count: Value, passes: Any) -> Value:
    """How many of `count` floats, padded to whole vectors, pass a test."""
    total = code.variable(0, I64)
    with code.loop(0, count * 4, 64) as offset:
        total.value += code.call("llvm.ctpop.i64", I64, passes((values + offset).load(_LANES)).mask())
    return total.value


@emitted(types.int64, _address, _count, _float)
def _count_at_most(code: Code, values: Value, count: Value, limit: Value) -> Value:
    return _tally(code, values, count, lambda lanes: lanes <= limit)


@emitted(types.int64, _address, _count, _float)
def _count_below(code: Code, values: Value, count: Value, limit: Value) -> Value:
    return _tally(code, values, count, lambda lanes: lanes < limit)


@emitted(types.void, _address)
def _pad(code: Code, end: Value) -> None:
    end.store(code.value(np.inf, _LANES))


@emitted(types.UniTuple(_float, 2), _address, _count)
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
def _kth_or_above(values: int, count: int, k: int) -> float:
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
def _merge(found_keys: int, found_ids: int, count: int, order: int, best_keys: int, best_ids: int, k: int) -> None:
    """Sort the finds by counting, then merge them into the best k from the back."""
    keys, ids, by_rank = floats(found_keys), longs(found_ids), ints(order)
    _pad(found_keys + 4 * count)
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


@inner
def _verify(table: Any, job: Any, q: int, positions: int, count: int) -> None:
    """Merge the true keys of up to `_BATCH` positions into query q's best."""
    room = _BATCH + 16
    addresses, found_ids, found_keys, order = job.work, job.work + 8 * room, job.work + 16 * room, job.work + 20 * room
    keys, ids = floats(found_keys), longs(found_ids)
    for i in range(count):
        ids[i] = ints(table.slots)[ints(positions)[i]]
    for i in range(count):
        address = row_address(table.pages, ids[i], table.dim)
        longs(addresses)[i] = address
        prefetch(address)
        prefetch(address + 64)
        prefetch(table.ids + 8 * ids[i])
        if table.norms:
            keys[i] = floats(table.norms)[ids[i]]
    for i in range(AT_ONCE):
        longs(addresses)[count + i], keys[count + i] = longs(addresses)[0], 1

    query = job.queries + 4 * q * table.dim
    for i in range(0, count, AT_ONCE):
        measure_eight(table, query, addresses + 8 * i, found_keys + 4 * i)
    for i in range(count if is_zero_direction(table, query) else 0):
        keys[i] = 2

    best_keys, best_ids = job.keys + 4 * q * job.k, job.ids + 8 * q * job.k
    worst_key, worst_id = floats(best_keys)[job.k - 1], longs(best_ids)[job.k - 1]
    kept = 0
    for i in range(count):
        key, row_id = keys[i], longs(table.ids)[ids[i]]
        keys[kept], ids[kept] = key, row_id
        kept += precedes(key, row_id, worst_key, worst_id)
    _merge(found_keys, found_ids, kept, order, best_keys, best_ids, job.k)


@inner
def list_of(job: Any, q: int) -> tuple[Any, int, int, int]:
    """A pointer to the length, and the addresses of the three arrays."""
    start = job.lists + q * list_bytes(job.capacity)
    return longs(start), start + 8, start + 8 + 4 * job.capacity, start + 8 + 8 * job.capacity


@inner
def _narrow(job: Any, q: int) -> None:
    """Lower the threshold and drop what it rules out."""
    length, lowers, positions, uppers = list_of(job, q)
    if length[0] > max(job.k, AT_ONCE):
        _pad(uppers + 4 * length[0])
        threshold, kept = min(floats(job.thresholds)[q], _kth_or_above(uppers, length[0], job.k)), 0
        for i in range(length[0]):
            lower = floats(lowers)[i]
            floats(lowers)[kept], floats(uppers)[kept] = lower, floats(uppers)[i]
            ints(positions)[kept] = ints(positions)[i]
            kept += lower <= threshold
        floats(job.thresholds)[q], length[0] = threshold, kept


@inner
def _settle(table: Any, job: Any, q: int) -> None:
    """Verify all of a shortlist, which leaves it empty."""
    length, _, positions, _ = list_of(job, q)
    for first in range(0, length[0], _BATCH):
        _verify(table, job, q, positions + 4 * first, min(_BATCH, length[0] - first))
    floats(job.thresholds)[q], length[0] = min(floats(job.thresholds)[q], floats(job.keys)[(q + 1) * job.k - 1]), 0


@inner
def settle(table: Any, job: Any, count: int) -> None:
    """Verify what is left for `count` queries. Each one's slots are fetched while the one before is measured."""
    _narrow(job, np.int64(0))
    for q in range(count):
        if q + 1 < count:
            _narrow(job, q + 1)
            length, _, positions, _ = list_of(job, q + 1)
            for i in range(min(length[0], _BATCH)):
                prefetch(table.slots + 4 * ints(positions)[i])
            prefetch_bytes(job.lists + (q + 2) * list_bytes(job.capacity), min(list_bytes(job.capacity), 1024))
        _settle(table, job, q)


@inner
def collect(table: Any, job: Any, q: int, record: int, position: int, rows: int, lower: int) -> None:
    """Add to query q's shortlist the rows of a span whose lower bounds pass its threshold."""
    (length, lowers, positions, uppers), threshold = list_of(job, q), floats(job.thresholds + 4 * q)
    if threshold[0] == NO_THRESHOLD and rows >= job.k:
        buckets = (min(4 * job.k, rows) + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS
        scalars, bases = scalars_at(table, position), table.bases + 4 * position
        least_upper_bounds(lower, scalars, bases, record, table.margin, table.block_bytes, rows, job.work, buckets)
        threshold[0] = min(_kth_or_above(job.work, buckets, job.k), NO_THRESHOLD)

    for first in range(0, rows, MASK_ROWS):
        mask = passing(lower, first, rows, threshold[0])
        while mask:
            row, count = first + lowest_bit(mask), length[0]
            mask &= mask - 1
            floats(lowers)[count], floats(uppers)[count] = (
                floats(lower)[row],
                upper_of(table, record, position, lower, row),
            )
            ints(positions)[count], length[0] = position + row, count + 1
            if count + 1 == job.capacity:
                _narrow(job, q)
                if length[0] > job.capacity - job.k // 4 - 8:
                    _settle(table, job, q)
                mask &= at_most(lower + 4 * first, threshold[0])
