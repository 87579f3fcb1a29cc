"""Evening out clusters: the centroids of the smallest move into the largest, and split them."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array
from ivfkit.backend.base import Backend


class Members(NamedTuple):
    """Some rows, with their clusters and their keys from those."""

    rows: Array
    labels: np.ndarray
    keys: np.ndarray


class Bounds(NamedTuple):
    """Against the mean size."""

    small: float
    large: float


def evened(
    backend: Backend, centroids: Array, sizes: np.ndarray, members: Members, bounds: Bounds, random: np.random.Generator
) -> Array:
    """The same array if no centroid is worth moving. A label past the last is of no cluster."""
    count = len(centroids)
    # A random row of each cluster that is not on its centroid. A cluster of copies has none, and cannot be split.
    member, off_centre = np.full(count + 1, -1), np.flatnonzero(members.keys > 0)
    some = random.choice(off_centre, min(len(off_centre), 8 * count), replace=False)
    member[members.labels[some]] = some
    splittable = np.where(member[:count] >= 0, sizes, 0)

    small, large, mean = np.argsort(sizes, kind="stable"), np.argsort(-splittable, kind="stable"), sizes.mean()
    worth_it = (splittable[large] > bounds.large * np.where(sizes[small] == 0, 1, mean)) & (
        sizes[small] < bounds.small * mean
    )
    if not (moves := int(np.cumprod(worth_it)[: count // 2].sum())):
        return centroids
    small, large, toward = backend.asarray(np.array([small[:moves], large[:moves], member[large[:moves]]]))
    nudge = (members.rows[toward] - centroids[large]) * np.float32(0.05)
    moved = centroids.copy()
    moved[small], moved[large] = centroids[large] + nudge, centroids[large] - nudge
    return moved
