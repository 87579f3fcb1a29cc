"""Lloyd's algorithm."""

from dataclasses import dataclass

import numpy as np

from ivfkit.arrays import Array, to_host
from ivfkit.backend.base import Backend
from ivfkit.progress import Progress
from ivfkit.training import passes
from ivfkit.training.data import Dataset
from ivfkit.training.sums import FixedPoint


@dataclass
class Clustering:
    centroids: Array
    objectives: list[float]  # At the start of each round.
    inertia: float
    found: int  # Clusters that hold any weight.


def means(backend: Backend, totals: Array, weights: Array, old: Array, spherical: bool) -> Array:
    """The best centroid for each group. One with no weight, or no direction, stays where it was."""
    xp = backend.xp
    new = xp.ascontiguousarray(totals / xp.where(weights > 0, weights, 1), np.float32)
    if spherical:
        new = backend.unit_rows(new)
        return xp.where((new != 0).any(axis=1)[:, None], new, old)
    return xp.where(weights > 0, new, old)


def mean_variance(centroids: Array, totals: Array, weights: Array, objective: Array) -> Array:
    """The columns' mean variance, from one round's sums rather than a pass of its own."""
    offsets = centroids - totals.sum(axis=0) / weights.sum()
    about_mean = objective + (offsets * (2 * (totals - weights * centroids) + weights * offsets)).sum()
    return about_mean / (weights.sum() * centroids.shape[1])


def _fill_empty(data: Dataset, centroids: Array, empty: Array) -> bool:
    """Put empty clusters on the rows that are served worst. False if every row has its own centroid."""
    drawn = passes.draw(data, 4 * len(empty), None, by_key=True)
    rows = to_host(drawn.rows)[np.argsort(-drawn.keys, kind="stable")]
    rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])[: len(empty)]]
    centroids[empty[: len(rows)]] = data.backend.asarray(rows)
    return len(rows) > 0


def lloyd(
    data: Dataset, centroids: Array, sums_in: FixedPoint, rounds: int, tolerance: float, progress: bool | None
) -> Clustering:
    """Stops when no row moves, or the centroids' squared shift is within `tolerance` times the variance.

    On return, `data.labels()` belongs to the centroids returned.
    """
    backend, xp = data.backend, data.backend.xp
    sums, settled = sums_in.zeros(backend, *centroids.shape), False
    objectives: list[float] = []
    with Progress("k-means", rounds, progress) as bar:
        while True:
            change, objective, moved = passes.assign(data, centroids, sums_in, resume=bool(objectives))
            sums += change
            totals, weights = sums_in.totals(sums)
            new = means(backend, totals, weights, centroids, data.spherical)
            if len(objectives) < 2:  # Twice, since far-off first centroids cost the formula its precision.
                variance = mean_variance(centroids, totals, weights, objective)
            shift = ((new - centroids).astype(np.float64) ** 2).sum()
            figures = [
                xp.asarray(figure).ravel() for figure in (objective, moved, (weights > 0).sum(), shift, variance)
            ]
            inertia, rows_moved, found, shift, spread = to_host(xp.concatenate(figures)).tolist()  # The one wait.
            if settled or len(objectives) == rounds:
                break
            objectives.append(inertia)
            bar.advance()
            repaired = found < len(new) and _fill_empty(data, new, xp.flatnonzero(weights <= 0))
            if not repaired and (rows_moved == 0 or inertia == 0):
                break
            centroids, settled = new, shift <= tolerance * max(spread, 0) and not repaired
    return Clustering(centroids, objectives, inertia, int(found))
