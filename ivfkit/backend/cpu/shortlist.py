"""One query's survivors: held with their bounds, thinned as the threshold falls, then verified.

A shortlist is its length, and three arrays of `capacity` words: lower bounds, positions and upper bounds.
"""

import numpy as np

from ivfkit._core.jit import inner
from ivfkit.backend.cpu import verifying
from ivfkit.backend.cpu.distance import AT_ONCE
from ivfkit.backend.cpu.ranking import NO_THRESHOLD, kth_or_above, pad
from ivfkit.backend.cpu.records import Job, TableRecord
from ivfkit.backend.cpu.screen import MASK_ROWS, SPAN_ROWS, at_most, least_upper_bounds, passing, upper_of
from ivfkit.backend.cpu.simd import floats, ints, longs, lowest_bit, prefetch, prefetch_bytes
from ivfkit.backend.cpu.verifying import PREFETCHED_ROWS, keep_best, measure_positions, prefetch_row
from ivfkit.backend.table import BLOCK_ROWS


@inner
def capacity_for(k: int) -> int:
    return (2 * k + 47) // 16 * 16


@inner
def list_bytes(capacity: int) -> int:
    return 8 + 12 * capacity + 64  # Padded for the infinities that round a count up to a vector.


@inner
def work_bytes(capacity: int) -> int:
    return max(4 * (SPAN_ROWS + BLOCK_ROWS), verifying.work_bytes(capacity))


@inner
def list_of(job: Job, q: int) -> tuple[list[int], int, int, int]:
    """A pointer to the length, and the addresses of the three arrays."""
    start = job.lists + q * list_bytes(job.capacity)
    return longs(start), start + 8, start + 8 + 4 * job.capacity, start + 8 + 8 * job.capacity


@inner
def _narrow(job: Job, q: int) -> None:
    """Lower the threshold and drop what it rules out."""
    length, lowers, positions, uppers = list_of(job, q)
    if length[0] > max(job.k, AT_ONCE):
        pad(uppers + 4 * length[0])
        threshold, kept = min(floats(job.thresholds)[q], kth_or_above(uppers, length[0], job.k)), 0
        for i in range(length[0]):
            lower = floats(lowers)[i]
            floats(lowers)[kept], floats(uppers)[kept] = lower, floats(uppers)[i]
            ints(positions)[kept] = ints(positions)[i]
            kept += lower <= threshold
        floats(job.thresholds)[q], length[0] = threshold, kept


@inner
def _settle(table: TableRecord, job: Job, q: int) -> None:
    """Verify all of a shortlist, which leaves it empty."""
    length, _, positions, _ = list_of(job, q)
    measure_positions(table, job, q, positions, length[0])
    keep_best(job, q, length[0])
    floats(job.thresholds)[q], length[0] = min(floats(job.thresholds)[q], floats(job.keys)[(q + 1) * job.k - 1]), 0


@inner
def settle(table: TableRecord, job: Job, count: int) -> None:
    """Verify what is left for `count` queries.

    A row is three cache misses away: list, slot, row. Each is started one query before it is needed.
    """
    for q in range(-2, count):
        if q + 2 < count:
            prefetch_bytes(job.lists + (q + 3) * list_bytes(job.capacity), min(list_bytes(job.capacity), 1024))
            _narrow(job, q + 2)
            length, _, positions, _ = list_of(job, q + 2)
            for i in range(min(length[0], PREFETCHED_ROWS) if table.cells > 1 else 0):
                prefetch(table.slots + 4 * ints(positions)[i])
        if 0 <= q + 1 < count and table.cells > 1:
            prefetch_bytes(job.queries + 4 * (q + 1) * table.dim, min(4 * table.dim, 1024))
            length, _, positions, _ = list_of(job, q + 1)
            for i in range(min(length[0], PREFETCHED_ROWS)):
                prefetch_row(table, np.int64(ints(table.slots)[ints(positions)[i]]))
        if q >= 0:
            _settle(table, job, q)


@inner
def _make_room(table: TableRecord, job: Job, q: int) -> None:
    _narrow(job, q)
    if list_of(job, q)[0][0] > job.capacity - job.k // 4 - 8:
        _settle(table, job, q)


@inner
def offer(table: TableRecord, job: Job, q: int, position: int, lower: np.float32, upper: np.float32) -> bool:
    """Returns whether the threshold may have fallen."""
    length, lowers, positions, uppers = list_of(job, q)
    count = length[0]
    floats(lowers)[count], floats(uppers)[count], ints(positions)[count], length[0] = lower, upper, position, count + 1
    if count + 1 == job.capacity:
        _make_room(table, job, q)
    return count + 1 == job.capacity


@inner
def collect(table: TableRecord, job: Job, q: int, record: int, position: int, rows: int, lower: int) -> None:
    """Add to query q's shortlist the rows of a span whose lower bounds pass its threshold."""
    threshold = floats(job.thresholds + 4 * q)
    if threshold[0] == NO_THRESHOLD and rows >= job.k:
        buckets = (min(4 * job.k, rows) + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS
        least_upper_bounds(table, record, position, rows, lower, job.work, buckets)
        threshold[0] = min(kth_or_above(job.work, buckets, job.k), NO_THRESHOLD)

    for first in range(0, rows, MASK_ROWS):
        mask = passing(table, lower, position, first, rows, threshold[0])
        while mask:
            row, mask = first + lowest_bit(mask), mask & mask - 1
            if offer(table, job, q, position + row, floats(lower)[row], upper_of(table, record, position, lower, row)):
                mask &= at_most(lower + 4 * first, threshold[0])
