"""How far past its own cell a row must look for its near copies.

A cell's *gap* is how much its centroid's key exceeds that of the row's own. Trial pairs, made at just the threshold's
distance, show which gap takes in enough of the copies. Real copies mostly lie nearer, and so are found more often.
"""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Longs, to_host
from ivfkit._core.spans import batches
from ivfkit.storage.base import Storage
from ivfkit.storage.partition import Partition

_FEWEST_TRIALS, _MOST_TRIALS, _TRIAL_MISSES = 2000, 20_000, 20


class Gaps(NamedTuple):
    either: float  # Enough for one of a pair to find the other,
    each: float  # and for each to.


def _moved_towards(partition: Partition, rows: Floats, targets: Floats, key: float) -> Floats:
    steps = (targets - rows).astype(np.float64)
    if partition.metric.spherical:
        steps -= np.vecdot(steps, rows)[:, None] * rows
    steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-300)
    along, across = (1 - key / 2, np.sqrt(key - key * key / 4)) if partition.metric.spherical else (1, np.sqrt(key))
    return np.asarray(along * rows + across * steps, np.float32)


def _needed_gaps(partition: Partition, rows: Floats, copies: Floats) -> np.ndarray:
    """For each pair, the gap at which the row finds its copy, and that at which the copy finds the row."""
    backend, gaps = partition.backend, np.empty((2, len(rows)), np.float32)
    for part in batches(backend, len(rows), 16 * partition.nlist):
        keys = [
            to_host(backend.routing_keys(partition.probing, backend.asarray(each[part]))) for each in (rows, copies)
        ]
        pairs = np.arange(len(keys[0]))
        for side in range(2):
            gaps[side, part] = keys[side][pairs, keys[1 - side].argmin(axis=1)] - keys[side].min(axis=1)
    return gaps


def gaps_for(storage: Storage, by_cell: Longs, key: float, recall: float, seed: int) -> Gaps | None:
    """None if only an exact search will do. `by_cell` has every id, in order of cell."""
    partition, trials = storage.partition, max(round(_TRIAL_MISSES / max(1 - recall, 1e-9)), _FEWEST_TRIALS)
    if trials > _MOST_TRIALS or len(by_cell) < _FEWEST_TRIALS or not partition.metric.is_distance:
        return None
    random, found = np.random.default_rng([seed, 4]), []
    places = random.integers(len(by_cell) - 1, size=trials)

    def rows_at(places: np.ndarray) -> Floats:
        return to_host(partition.prepare(storage.fetch(by_cell[places])))

    rows = rows_at(places)
    for towards in (places + 1, random.integers(len(by_cell), size=trials)):  # A row of its own cell, and any row.
        targets = rows_at(towards)
        is_apart = (targets != rows).any(axis=1)
        if is_apart.sum() < trials // 8:
            continue
        gaps = _needed_gaps(
            partition, rows[is_apart], _moved_towards(partition, rows[is_apart], targets[is_apart], key)
        )
        found.append([np.quantile(each, recall, method="higher") for each in (gaps.min(axis=0), gaps)])
    return Gaps(*np.max(found, axis=0).tolist()) if found else None
