"""Greedy k-means++ without a pass over the data for each centroid.

A pool of rows, drawn by weight times squared distance and reweighted to stand for all of them,
supplies candidates and judges them. The pool is drawn again, after one pass over the data, each
time the objective has halved or the pool has given up a tenth of its rows.
"""

import math

import numpy as np

from ivfkit.arrays import Array, to_host
from ivfkit.backend.packing import Centroids
from ivfkit.metrics import COSINE, L2
from ivfkit.progress import Progress
from ivfkit.training import passes
from ivfkit.training.data import Dataset

_POOL_A_CENTROID = 12
_SMALLEST_POOL, _LARGEST_POOL = 1024, 16_384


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
            chosen.append(_choose_from(data, pool, size, count - have, trials, random, bar))
            have += len(chosen[-1])
    return _filled(data, chosen, count)


def _choose_from(
    data: Dataset, pool: passes.Drawn, size: int, most: int, trials: int, random: np.random.Generator, bar: Progress
) -> Array:
    backend, keys = data.backend, pool.keys
    weights, enough = pool.weights.astype(np.float64), 0.0
    if len(keys) > size:  # A sample: the lowest priority sets how much each other row stands for.
        weights = np.maximum(weights, pool.priorities.min() / keys)
        weights[pool.priorities.argmin()] = 0
        enough, most = float((weights * keys).sum()) / 2, min(most, size // 10)

    table = Centroids(backend, pool.rows, COSINE if data.spherical else L2)
    picks: list[int] = []
    while len(picks) < most and (shares := np.cumsum(weights * keys))[-1] > enough:
        candidates = np.searchsorted(shares[:-1], random.random(trials) * shares[-1], side="right")
        outcomes = np.minimum(to_host(backend.distances(table, pool.rows[backend.asarray(candidates)])), keys)
        best = int(np.einsum("ij,j->i", outcomes, weights).argmin())
        keys = outcomes[best]
        picks.append(candidates[best])
        bar.advance()
    return pool.rows[backend.asarray(np.array(picks))]
