"""Holding Lloyd's clusters to twice the mean size.

Each round undoes some of the evening out, so a fit may never come to rest. The best round so far is kept instead.
"""

import math

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit.backend.packing import Centroids
from ivfkit.training import passes
from ivfkit.training.balancing import Bounds, Members, evened
from ivfkit.training.data import Dataset

_FAIR, _BOUNDS = 2.0, Bounds(0.9, 1.8)
_PATIENCE, _WORTHWHILE = 20, 0.9995  # Rounds to wait for a cost that is at most this share of the last worthwhile one.


class Balancer:
    def __init__(self, data: Dataset, random: np.random.Generator) -> None:
        self._data, self._random, self._idle_rounds = data, random, 0
        self._least = self._to_beat = (math.inf, math.inf)
        self.best: Array | None = None

    def has_stalled_at(self, centroids: Array, weights: np.ndarray, inertia: float) -> bool:
        """Takes note of a round. Any fair one is better than any that is not."""
        excess = max(float(weights.max() / weights.mean()) - _FAIR, 0)
        if (excess, inertia) < self._least:
            self._least, self.best = (excess, inertia), centroids
        self._idle_rounds += 1
        if (excess, inertia) < self._to_beat:
            self._to_beat, self._idle_rounds = (excess, inertia * _WORTHWHILE), 0
        return self._idle_rounds >= _PATIENCE

    def moved(self, centroids: Array, weights: np.ndarray) -> Array:
        """The same array if no cluster is too heavy, or none that is can be split."""
        if weights.max() <= _BOUNDS.large * weights.mean():
            return centroids
        data, backend = self._data, self._data.backend
        rows = backend.asarray(passes.draw(data, 4 * len(centroids), self._random, by_key=False).rows)
        keys, labels = map(to_host, backend.nearest(Centroids(backend, centroids, data.metric.key), rows))
        sizes = weights / weights[weights > 0].min()
        moved = evened(backend, centroids, sizes, Members(rows, labels, keys), _BOUNDS, self._random)
        return centroids if moved is centroids else data.metric.prepared(backend, moved)
