"""Greedy k-means++ without a pass over the data for each centroid.

A pool of rows, drawn by weight times squared distance and reweighted to stand for all of them,
supplies candidates and judges them. The pool is drawn again, after one pass over the data, each
time the objective has halved or the pool has given up a tenth of its rows.
"""

import copy
import math

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.progress import Progress
from ivfkit.backend.base import SeedPool
from ivfkit.backend.packing import Centroids
from ivfkit.training import passes
from ivfkit.training.data import Dataset

_POOL_A_CENTROID = 12
_SMALLEST_POOL, _LARGEST_POOL = 1024, 16_384
_UNRESOLVED_KEY = 2.0**36  # Times the squared spread of the centroids.
_TOTAL_SHARES = 2.0**61  # Shares are integers, so that every device adds them up alike.
_LEAST_SHARE_RESOLVED = 2.0**-20  # With less than this left, they are scaled afresh.


def _filled(data: Dataset, chosen: list[Array], count: int) -> Array:
    """Where distinct rows have run out, the rest repeat those chosen."""
    xp = data.backend.xp
    rows = xp.concatenate(chosen)
    return rows if len(rows) == count else rows[xp.arange(count) % len(rows)]


def random_rows(data: Dataset, count: int, random: np.random.Generator) -> Array:
    rows = passes.draw(data, count, random, by_key=False).rows
    if not len(rows):
        raise ValueError("every row is zero, which has no direction for the cosine metric")
    return _filled(data, [rows], count)


def random_start(data: Dataset, count: int, random: np.random.Generator) -> Array:
    """Random rows, and any that lie so far out that float32 finds them equally far from all of those.

    Such ties go to the first centroid, and the outliers would then share one cluster for good.
    """
    seeds = random_rows(data, count, random)
    on_host = to_host(seeds).astype(np.float64)
    if spread := np.median(np.square(on_host - np.median(on_host, axis=0)).sum(axis=1)):
        passes.approach(data, seeds, resume=False)
        worst = passes.draw(data, count - 1, None, by_key=True)
        far = np.unique(to_host(worst.rows)[worst.keys > _UNRESOLVED_KEY * spread], axis=0)
        seeds = data.backend.xp.concatenate([seeds[: count - len(far)], data.backend.asarray(far)])
    return seeds


def kmeans_plus_plus(data: Dataset, count: int, random: np.random.Generator, progress: bool | None) -> Array:
    size = min(max(_POOL_A_CENTROID * count, _SMALLEST_POOL), _LARGEST_POOL)
    chosen = [random_rows(data, 1, random)]
    trials, have = 2 + int(math.log(count)), 1
    with Progress("Seeding", count, progress) as bar:
        while have < count:
            passes.approach(data, chosen[-1], resume=len(chosen) > 1)
            pool = passes.draw(data, size + 1, random, by_key=True)
            if not len(pool.keys):
                break
            chosen.append(_choose_from(data, pool, size, count - have, trials, random))
            have += len(chosen[-1])
            bar.advance(len(chosen[-1]))
    return _filled(data, chosen, count)


def _choose_from(
    data: Dataset, pool: passes.Drawn, size: int, most: int, trials: int, random: np.random.Generator
) -> Array:
    keys, weights, least_left = pool.keys, pool.weights.astype(np.float64), _LEAST_SHARE_RESOLVED
    if len(keys) > size:  # A sample: the lowest priority sets how much each other row stands for.
        weights = np.maximum(weights, pool.priorities.min() / keys)
        weights[pool.priorities.argmin()] = 0
        least_left, most = 0.5, min(most, size // 10)
    weights *= _TOTAL_SHARES / (weights * keys).sum()
    rows = Centroids(data.backend, pool.rows, data.metric.key)
    draws = copy.deepcopy(random).random((min(most, len(keys)), trials))
    picks = data.backend.choose_seeds(SeedPool(rows, keys, weights, int(least_left * _TOTAL_SHARES)), draws)
    random.random((len(picks), trials))  # Only the draws that were used are spent.
    return pool.rows[data.backend.asarray(picks)]
