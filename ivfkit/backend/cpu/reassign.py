"""Assignment that remembers the last round, and skips groups of centroids that are still too far.

For each row and each group of neighbouring centroids it keeps a lower bound on their distance.
When centroids move, the bound drops by the group's longest move (the triangle inequality).
"""

from typing import NamedTuple

import numpy as np

from ivfkit._core import rounding
from ivfkit._core import signatures as types
from ivfkit._core.arrays import Array, Floats, Ints, Longs
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.cpu import threads
from ivfkit.backend.cpu.coding import FORM, LOWEST, OWNER, code_query, coded_bytes, distance_at_most
from ivfkit.backend.cpu.distance import is_zero_direction
from ivfkit.backend.cpu.job import job_bytes, open_job, open_query, settle
from ivfkit.backend.cpu.records import table_at
from ivfkit.backend.cpu.rows import norms
from ivfkit.backend.cpu.scan import screen_span
from ivfkit.backend.cpu.screen import SPAN_ROWS
from ivfkit.backend.cpu.simd import F32, I64, Code, Load, Value, Vector, address_of, emitted, floats, ints, longs
from ivfkit.backend.cpu.stored import row_address
from ivfkit.backend.packing import Centroids

_FEWEST_GROUPS, _MOST_GROUPS = 6, 64
_BATCH_ROWS = 256
_OWN_BYTES = 12 * _BATCH_ROWS
_POWER_ITERATIONS = 4


class Carryover(NamedTuple):
    centroids: np.ndarray
    labels: np.ndarray
    order: np.ndarray | None = None  # The centroids' numbers, group by group.
    bounds: np.ndarray | None = None  # (rows, groups)


def _neighbourly_order(centroids: np.ndarray, numbers: np.ndarray, size: int) -> np.ndarray:
    """`numbers`, halved along the widest direction until each run of `size` is a compact group."""
    if len(numbers) <= size:
        return numbers
    points = centroids[numbers] - centroids[numbers].mean(axis=0, dtype=np.float64)
    along = points[:, np.abs(points).sum(axis=0).argmax()]
    for _ in range(_POWER_ITERATIONS):
        along = np.einsum("ij,j->i", points, np.einsum("ij,i->j", points, along / (np.abs(along).max() or 1)))
    halves = np.split(numbers[np.argsort(along)], [-(-len(numbers) // size) // 2 * size])
    return np.concatenate([_neighbourly_order(centroids, half, size) for half in halves])


@emitted(types.int64, types.int64, types.int64, types.int64, types.float32, types.float32, types.int64)
def _age(code: Code, old: Value, moves: Value, groups: Value, shrink: Value, reach: Value, new: Value) -> Value:
    """Lower a row's bounds by the moves; return a bit for each group that is now within reach."""
    due = code.variable(0, I64)

    def step(offset: Value, load: Load) -> None:
        bounds = (load(old) - load(moves)) * shrink
        (new + offset).store_first(bounds, groups - offset / 4)
        due.value |= (bounds <= reach).mask() << offset / 4

    code.sweep(groups, Vector(F32, 8), step)
    return due.value


@entry(
    types.int64, reads(types.float32, 2), types.int64, reads(types.float32), reads(types.int32),
    reads(types.float32, 2), writes(types.float32, 2), writes(types.float32), writes(types.int64), writes(types.uint8),
)  # fmt: skip
def _reassign(
    descriptor: int, rows: Floats, size: int, moves: Floats, old_labels: Ints, old_bounds: Floats,
    bounds: Floats, keys: Floats, labels: Longs, work: Array,
) -> None:  # fmt: skip
    """Groups hold `size` centroids, and none of group g moved farther than `moves[g]`."""
    table = table_at(descriptor)
    shrink, stride, count = np.float32(1) - table.margin, coded_bytes(table.dim), ints(table.sizes)[0]
    held = min(len(rows), _BATCH_ROWS)
    job = open_job(table, np.int64(1), held, held, address_of(work))
    coded, records, reach, due = job.coded, job.listed, floats(job.rest), longs(job.rest + 4 * _BATCH_ROWS)
    for first in range(0, len(rows), _BATCH_ROWS):
        batch = min(_BATCH_ROWS, len(rows) - first)
        job.queries = address_of(rows) + 4 * first * table.dim
        job.keys, job.ids = address_of(keys) + 4 * first, address_of(labels) + 8 * first
        for q in range(batch):
            row, record = job.queries + 4 * q * table.dim, coded + q * stride
            is_zero = is_zero_direction(table, row)
            old_centroid = row_address(table, np.int64(old_labels[first + q]))
            reach[q] = np.float32(2) if is_zero else distance_at_most(table, row, old_centroid, job.residual) / shrink
            keys[first + q], labels[first + q] = reach[q] * reach[q], -1
            open_query(job, q)
            code_query(table, job, q, is_zero, np.int64(0), record)
            at = 4 * (first + q) * len(moves)
            due[q] = _age(
                address_of(old_bounds) + at, address_of(moves), len(moves), shrink, reach[q], address_of(bounds) + at
            )

        for group in range(len(moves)):
            listed = 0
            for q in range(batch):
                longs(records)[listed] = coded + q * stride
                listed += due[q] >> group & 1
            end = min((group + 1) * size, count)
            for start in range(group * size, end, SPAN_ROWS):
                screen_span(table, job, start, min(SPAN_ROWS, end - start), listed)
                for i in range(listed):
                    record = longs(records)[i]
                    r = np.uint64(first + ints(record)[OWNER])
                    least = np.sqrt(max(floats(record)[LOWEST], np.float32(0))) * shrink - table.length_floor
                    bounds[r, group] = least if start == group * size else min(least, bounds[r, group])
        settle(table, job, batch)


def _group_size(centroids: np.ndarray, row_bytes: int) -> int:
    """Whole tiles. Narrow rows want larger groups, to spread the cost of visiting one."""
    (count, dim), tile = centroids.shape, 2 * FORM.lanes
    return int(tile * -(-max(-(-count // min(_MOST_GROUPS, row_bytes // 4)), 4096 // dim) // tile))


def pays(centroids: np.ndarray, row_bytes: int) -> bool:
    return row_bytes >= 4 and len(centroids) >= _FEWEST_GROUPS * _group_size(centroids, row_bytes)


def start(centroids: Centroids, keys: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, Carryover]:
    """The first round's moves are too long for any bound to outlast, so none is kept."""
    return keys, labels, Carryover(centroids.values, labels)


def resume(
    centroids: Centroids, rows: np.ndarray, carryover: Carryover, row_bytes: int
) -> tuple[np.ndarray, np.ndarray, Carryover]:
    values, (count, dim), size = centroids.values, centroids.values.shape, _group_size(centroids.values, row_bytes)
    order = _neighbourly_order(values, np.arange(count), size) if carryover.order is None else carryover.order
    table, starts = centroids.table_in_order(order), np.arange(0, count, size)
    old_bounds = np.zeros((len(rows), len(starts)), np.float32) if carryover.bounds is None else carryover.bounds

    grow, tiny = 1 + rounding.relative_margin(dim), rounding.length_floor(dim)
    moves = np.empty(count, np.float32)
    norms(values - carryover.centroids, moves)
    moves = moves * grow + tiny
    group_moves = np.maximum.reduceat(moves[order], starts)
    bounds, keys, labels = np.empty_like(old_bounds), np.empty(len(rows), np.float32), np.empty(len(rows), np.int64)

    def task(part: slice) -> None:
        batch = min(len(keys[part]), _BATCH_ROWS)
        work = np.empty(job_bytes(dim, 1, batch, batch) + _OWN_BYTES, np.uint8)
        known = (size, group_moves, carryover.labels[part], old_bounds[part])
        _reassign(table.descriptor_address, rows[part], *known, bounds[part], keys[part], labels[part], work)

    threads.split(task, len(rows), 200 + count * (dim + 16) / 150)
    carryover = Carryover(values, labels.astype(np.int32), order, bounds)
    return keys, carryover.labels, carryover
