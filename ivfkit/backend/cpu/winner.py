"""Survivors where k is 1. Most queries have only one, so all queries' wait in one queue and are measured together."""

import numpy as np

from ivfkit._core.jit import inner
from ivfkit.backend.cpu.coding import LOWEST
from ivfkit.backend.cpu.distance import AT_ONCE, is_zero_direction, measure_pairs, precedes
from ivfkit.backend.cpu.mapped import are_rows_sound
from ivfkit.backend.cpu.records import Job, TableRecord
from ivfkit.backend.cpu.screen import MASK_ROWS, passing, upper_of
from ivfkit.backend.cpu.simd import floats, ints, longs, lowest_bit
from ivfkit.backend.cpu.stored import (
    row_address,
    widen_listed,
)

_ROOM = 512
QUEUE_BYTES = 12 * _ROOM  # Query, position and lower bound.
WORK_BYTES = 28 * (_ROOM + AT_ONCE)


@inner
def settle(table: TableRecord, job: Job) -> None:
    """Measure those in the queue that are still in the running, and keep each query's best."""
    room, count = _ROOM + AT_ONCE, 0
    queries, rows, keys = job.work, job.work + 8 * room, job.work + 16 * room
    owners, slots = ints(job.work + 20 * room), ints(job.work + 24 * room)
    for entry in range(job.queue, job.queue + 12 * job.queued, 12):
        owners[count], slots[count] = ints(entry)[0], ints(table.slots)[ints(entry)[1]]
        count += floats(entry)[2] <= floats(job.thresholds)[ints(entry)[0]]
    job.queued, count = 0, count * are_rows_sound(table, job.work + 24 * room, np.int64(4), count)
    for i in range((count + AT_ONCE - 1) & -AT_ONCE):
        q, slot = np.int64(owners[min(i, count - 1)]), np.int64(slots[min(i, count - 1)])
        longs(queries)[i], longs(rows)[i] = job.queries + 4 * q * table.dim, row_address(table, slot)
        if table.norms:
            floats(keys)[i] = floats(table.norms)[slot]
    for i in range(0, count, AT_ONCE):
        widen_listed(table, rows + 8 * i, np.int64(AT_ONCE), job.widened)
        measure_pairs(table, queries + 8 * i, rows + 8 * i, keys + 4 * i)
    for i in range(count):
        q, row_id = owners[i], longs(table.ids)[slots[i]]
        key = np.float32(2) if is_zero_direction(table, longs(queries)[i]) else floats(keys)[i]
        if precedes(key, row_id, floats(job.keys)[q], longs(job.ids)[q]):
            floats(job.keys)[q], longs(job.ids)[q] = key, row_id
            floats(job.thresholds)[q] = min(floats(job.thresholds)[q], key)


@inner
def offer(table: TableRecord, job: Job, q: int, position: int, lower: np.float32) -> None:
    entry = job.queue + 12 * job.queued
    ints(entry)[0], ints(entry)[1], floats(entry)[2], job.queued = q, position, lower, job.queued + 1
    if job.queued == _ROOM:
        settle(table, job)


@inner
def collect(table: TableRecord, job: Job, q: int, record: int, position: int, rows: int, lower: int) -> None:
    """Queue the rows of a span that could be nearer to query q than the one with the lowest bound."""
    threshold = floats(job.thresholds)[q]
    for first in range(0, rows, MASK_ROWS):
        mask = passing(table, lower, position, first, rows, floats(record)[LOWEST])
        if mask:  # There is none if the lowest bound was that of a hidden row, or of one past the span.
            threshold = min(threshold, upper_of(table, record, position, lower, first + lowest_bit(mask)))
            break
    floats(job.thresholds)[q] = threshold
    for first in range(0, rows, MASK_ROWS):
        mask = passing(table, lower, position, first, rows, threshold)
        while mask:
            row, mask = first + lowest_bit(mask), mask & mask - 1
            if table.hidden:
                upper = upper_of(table, record, position, lower, row)
                floats(job.thresholds)[q] = min(floats(job.thresholds)[q], upper)
            offer(table, job, q, position + row, floats(lower)[row])
