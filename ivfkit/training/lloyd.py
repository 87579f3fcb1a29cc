"""Lloyd's algorithm."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.progress import Progress
from ivfkit.backend.tally import MOVED_AT, FixedPoint, Report, objective_of
from ivfkit.training import passes
from ivfkit.training.balanced_fit import Balancer
from ivfkit.training.data import Dataset

_MOST_ROUNDS_AHEAD = 4
_FEWEST_CENTROIDS_COSTED = 4096  # With fewer, a round's time goes to reading the rows.


@dataclass
class Clustering:
    centroids: Array
    objectives: list[float]  # At the start of each round.
    inertia: float
    found: int  # Clusters that hold any weight.


class _Round(NamedTuple):
    new: Array  # The means of the clusters that it found.
    report: Report


class _Rounds:
    """Runs rounds ahead of the decision to stop, so that a GPU is not left idle while each is judged."""

    def __init__(self, data: Dataset, sums_in: FixedPoint, count: int) -> None:
        self._data, self._sums_in, self._started = data, sums_in, False
        self.sums = data.backend.xp.zeros(sums_in.shape(count, data.dim), np.int64)
        work = data.count * data.dim * max(count, _FEWEST_CENTROIDS_COSTED)
        self.most_ahead = max(1, min(data.backend.work_between_waits // work, _MOST_ROUNDS_AHEAD))
        self._unread: deque[_Round] = deque()

    def next(self, centroids: Array, ahead: int) -> _Round:
        """The round that starts from `centroids`. If it has yet to be run, up to `ahead` rounds are."""
        if not self._unread:
            self._unread.extend(self._run(centroids, min(ahead, self.most_ahead)))
        return self._unread.popleft()

    def return_to(self, centroids: Array) -> None:
        """Drop the rounds run ahead. Labels and sums depend only on the centroids, so one more round restores them."""
        if self._unread:
            self._unread.clear()
            self._run(centroids, 1)

    def _run(self, centroids: Array, count: int) -> list[_Round]:
        data, backend = self._data, self._data.backend
        reports, steps = backend.xp.empty((count, Report.length(len(centroids))), np.int64), [centroids]
        for number in range(count):
            tally, self._started = passes.assign(data, steps[-1], self._sums_in, resume=self._started), True
            steps.append(
                backend.move_centroids(
                    steps[-1], data.metric.spherical, self._sums_in, tally, self.sums, reports[number]
                )
            )
        reports = to_host(reports)
        return [_Round(steps[number + 1], Report.over(reports[number])) for number in range(count)]


def mean_variance(centroids: Array, totals: Array, weights: Array, objective: float) -> float:
    """The columns' mean variance, from one round's sums rather than a pass of its own."""
    offsets = centroids - totals.sum(axis=0) / weights.sum()
    about_mean = objective + (offsets * (2 * (totals - weights * centroids) + weights * offsets)).sum()
    return max(float(about_mean / (weights.sum() * centroids.shape[1])), 0)


def _fill_empty(data: Dataset, centroids: Array, empty: np.ndarray) -> bool:
    """Put empty clusters on the rows that are served worst. False if every row has its own centroid."""
    drawn = passes.draw(data, 4 * len(empty), None, by_key=True)
    rows = to_host(drawn.rows)[np.argsort(-drawn.keys, kind="stable")]
    rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])[: len(empty)]]
    centroids[data.backend.asarray(empty[: len(rows)])] = data.backend.asarray(rows)
    return len(rows) > 0


class Goal(NamedTuple):
    rounds: int
    tolerance: float  # For the centroids' squared shift, against the variance.
    balancing: np.random.Generator | None = None


def lloyd(data: Dataset, centroids: Array, sums_in: FixedPoint, goal: Goal, progress: bool | None) -> Clustering:
    """Stops when no row moves, or the centroids hardly do.

    On return, `data.labels()` belongs to the centroids returned.
    """
    queue, settled, variance = _Rounds(data, sums_in, len(centroids)), False, 0.0
    (rounds, tolerance, balancing), objectives = goal, list[float]()
    balancer = Balancer(data, balancing) if balancing else None
    uneventful = 0  # Rounds since a cluster was empty. Running no farther ahead than that wastes few.
    with Progress("k-means", rounds, progress) as bar:
        while True:
            new, report = queue.next(centroids, 1 if settled else min(max(uneventful, 1), rounds + 1 - len(objectives)))
            inertia, empty = objective_of(report.head), (report.weights <= 0).nonzero()[0]
            if balancer and not len(empty):
                settled |= balancer.has_stalled_at(centroids, report.weights, inertia)
            if settled or len(objectives) == rounds:
                break
            if tolerance and len(objectives) < 2:  # Twice: far-off first centroids cost the formula its precision.
                variance = mean_variance(centroids, *sums_in.totals(queue.sums), inertia)
            objectives.append(inertia)
            bar.advance()
            uneventful, repaired = uneventful + 1, False
            if len(empty):
                queue.return_to(centroids)
                uneventful, repaired = 0, _fill_empty(data, new, empty)
            is_last = report.head[MOVED_AT] == 0 or report.shifts.sum() <= tolerance * variance
            if balancer and not repaired and (len(objectives) % 2 or is_last):  # A split needs a round to settle.
                queue.return_to(centroids)
                new, unmoved = balancer.moved(new, report.weights), new
                uneventful, repaired = 0, new is not unmoved
            if not repaired and (report.head[MOVED_AT] == 0 or inertia == 0):
                break
            centroids, settled = new, report.shifts.sum() <= tolerance * variance and not repaired
        queue.return_to(centroids)
        if balancer and balancer.best is not None:
            centroids, report = balancer.best, queue.next(balancer.best, 1).report
            inertia, empty = objective_of(report.head), (report.weights <= 0).nonzero()[0]
    return Clustering(centroids, objectives, inertia, len(centroids) - len(empty))
