"""Measuring the rows that pass a screen, and merging them into a query's best."""

import numpy as np

from ivfkit._core.jit import inner
from ivfkit.backend.cpu.distance import AT_ONCE, is_zero_direction, measure_eight, precedes
from ivfkit.backend.cpu.mapped import are_rows_sound
from ivfkit.backend.cpu.ranking import merge, merge_bytes
from ivfkit.backend.cpu.records import Job, TableRecord
from ivfkit.backend.cpu.simd import floats, ints, longs, prefetch, prefetch_bytes
from ivfkit.backend.cpu.stored import row_address, row_bytes, widen_listed

PREFETCHED_ROWS = 24
_PREFETCHED_BYTES = 512  # Of a row. The hardware follows on from there.


@inner
def work_bytes(count: int) -> int:
    return 20 * (count + 16) + merge_bytes(count)


@inner
def prefetch_row(table: TableRecord, slot: int) -> None:
    prefetch(table.ids + 8 * slot)
    prefetch_bytes(
        row_address(table, slot), min(row_bytes(np.int64(table.row_type), np.int64(table.dim)), _PREFETCHED_BYTES)
    )


@inner
def _found(job: Job, count: int) -> tuple[int, int]:
    """Where the keys and ids of `count` measured rows lie in `job.work`."""
    return job.work + 16 * (count + 16), job.work + 8 * (count + 16)


@inner
def measure_positions(table: TableRecord, job: Job, q: int, positions: int, count: int) -> tuple[int, int]:
    """The addresses of the rows' keys for query q, and of their ids."""
    addresses, (found_keys, found_ids) = job.work, _found(job, count)
    keys, ids = floats(found_keys), longs(found_ids)
    for i in range(count):
        ids[i] = ints(table.slots)[ints(positions)[i]]
    if not are_rows_sound(table, found_ids, np.int64(8), count):
        for i in range(count):
            keys[i], ids[i] = np.inf, -1
        return found_keys, found_ids
    for i in range(count):
        longs(addresses)[i] = row_address(table, ids[i])
        if table.norms:
            keys[i] = floats(table.norms)[ids[i]]
    for i in range(AT_ONCE):
        longs(addresses)[count + i], keys[count + i] = job.queries, 1  # Any float32 row will do.

    query, fetched = job.queries + 4 * q * table.dim, 0
    for i in range(0, count, AT_ONCE):
        while table.cells > 1 and fetched < min(i + PREFETCHED_ROWS, count):
            prefetch_row(table, ids[fetched])
            fetched += 1
        widen_listed(table, addresses + 8 * i, min(AT_ONCE, count - i), job.widened)
        measure_eight(table, query, addresses + 8 * i, found_keys + 4 * i)
    is_zero = is_zero_direction(table, query)
    for i in range(count):
        keys[i], ids[i] = np.float32(2) if is_zero else keys[i], longs(table.ids)[ids[i]]
    return found_keys, found_ids


@inner
def keep_best(job: Job, q: int, count: int) -> None:
    """Of query q's best so far, and the `count` rows just measured."""
    (found_keys, found_ids), best_keys, best_ids = _found(job, count), job.keys + 4 * q * job.k, job.ids + 8 * q * job.k
    keys, ids, worst_key, worst_id = (
        floats(found_keys),
        longs(found_ids),
        floats(best_keys)[job.k - 1],
        longs(best_ids)[job.k - 1],
    )
    kept = 0
    for i in range(count):
        key, row_id = keys[i], ids[i]
        keys[kept], ids[kept] = key, row_id
        kept += precedes(key, row_id, worst_key, worst_id)
    merge(found_keys, found_ids, kept, best_keys, best_ids, job.k, job.work + 20 * (count + 16))
