"""Greedy k-means++ on a pool of rows. kernels/seeding.cu makes the same picks."""

from collections.abc import Callable

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Doubles, Floats, Longs
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.base import SeedPool


@entry(reads(types.float32, 2), reads(types.float64), writes(types.float32), writes(types.int64))
def _take_best(outcomes: Floats, weights: Doubles, keys: Floats, running: Longs) -> int:
    """Lower `keys` by the row of `outcomes` that leaves the least total, and write the running sum of their shares."""
    winner, least = 0, 0
    for trial in range(len(outcomes)):
        total = 0
        for j in range(len(keys)):
            total += int(weights[j] * min(keys[j], outcomes[trial, j]))
        if trial == 0 or total < least:
            winner, least = trial, total
    total = 0
    for j in range(len(keys)):
        keys[j] = min(keys[j], outcomes[winner, j])
        total += int(weights[j] * keys[j])
        running[j] = total
    return winner


def choose_seeds(pool: SeedPool, draws: np.ndarray, keys_from: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`keys_from` measures the pool's rows from those of them that it is given the numbers of."""
    keys, running, picks = pool.keys.copy(), np.empty(len(pool.keys), np.int64), []
    _take_best(pool.keys[None], pool.weights, keys, running)
    for fractions in draws:
        if running[-1] <= pool.enough:
            break
        targets = np.minimum((fractions * running[-1]).astype(np.int64), running[-1] - 1)
        candidates = np.searchsorted(running, targets, side="right")
        picks.append(candidates[_take_best(keys_from(candidates), pool.weights, keys, running)])
    return np.array(picks, np.int32)
