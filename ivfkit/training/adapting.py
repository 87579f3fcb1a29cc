"""Keeping the cells in shape as rows come and go: the smallest are dropped, and the largest are trained again."""

from typing import NamedTuple

import numpy as np

from ivfkit.storage.base import Storage
from ivfkit.storage.partition import Move
from ivfkit.training.cells import FEWEST_ROWS_A_CENTROID, default_nlist, train_cells

_FEWEST_ROWS = 2048  # Up to this many are searched exactly, whatever their cells.
_STEP_SHARE, _SHORTEST_STEP = 32, 256  # In ids changed.
_OVERSIZED, _SMALL, _TINY = 1.6, 0.6, 0.25  # Against the size that is aimed at.
_LEAST_GAIN = 0.03  # In the size of the cell that a random row is in.
_SAMPLE_ROWS_A_CENTROID = 128


class Adaptation(NamedTuple):
    least_nlist: int  # As the user chose it, if they did.
    looked_at: int = 0  # The count of changes when the cells were last looked at.
    steps: int = 0

    def is_due(self, changes: int, rows: int) -> bool:
        return changes - self.looked_at >= max(rows // _STEP_SHARE, _SHORTEST_STEP)


class _Plan(NamedTuple):
    is_split: np.ndarray
    is_dropped: np.ndarray
    fresh: int  # Centroids in place of those that are split.


def _plan(sizes: np.ndarray, target: int) -> _Plan | None:
    aim = sizes.sum() / target
    pieces = np.where(sizes > _OVERSIZED * aim, np.rint(sizes / aim), 1).astype(np.int64)
    surplus = int(pieces.sum()) - target
    by_size = np.argsort(sizes, kind="stable")
    is_dropped = (sizes < _TINY * aim) & (surplus > -target // 8)
    is_dropped[by_size[: max(surplus, 0)]] |= sizes[by_size[: max(surplus, 0)]] < _SMALL * aim
    shortfall = int(is_dropped.sum()) - surplus
    if shortfall > target // 16:
        pieces[by_size[::-1][:shortfall]] += 1
    squares, after = np.square(sizes, dtype=np.float64).sum(), (np.square(sizes, dtype=np.float64) / pieces).sum()
    if after > (1 - _LEAST_GAIN) * squares and is_dropped.sum() <= len(sizes) // 8:
        return None
    return _Plan(pieces > 1, is_dropped & (pieces == 1), int(pieces[pieces > 1].sum()))


def next_move(storage: Storage, adaptation: Adaptation, seed: int) -> Move | None:
    """None if the cells are in shape."""
    partition, count = storage.partition, storage.count
    if count <= _FEWEST_ROWS or count < FEWEST_ROWS_A_CENTROID * adaptation.least_nlist:
        return None
    sizes, seed = storage.all_rows.eligible, seed + 2**62 + adaptation.steps
    plan = _plan(sizes, max(default_nlist(count, partition.dim, partition.bits), adaptation.least_nlist))
    if plan is None:
        return None
    fresh = partition.centroids[:0]
    if plan.fresh:
        ids = storage.sample_ids(_SAMPLE_ROWS_A_CENTROID * plan.fresh / sizes[plan.is_split].sum(), seed)
        sample = storage.fetch(ids[plan.is_split[storage.cells_of(ids)]])
        fresh = train_cells(partition.backend, sample, min(plan.fresh, len(sample)), partition.metric, seed, False)
    return Move(partition, fresh, ~(plan.is_split | plan.is_dropped))
