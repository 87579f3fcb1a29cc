"""Mini-batch k-means as a scikit-learn estimator."""

import copy
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn import cluster

from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import Array, Matrix, is_dask_array, to_host
from ivfkit.backend.tally import FixedPoint
from ivfkit.estimators import sparse
from ivfkit.estimators.base import CentroidEstimator
from ivfkit.estimators.updating import updated
from ivfkit.estimators.validation import Init, RandomState, seed_from
from ivfkit.training import minibatch, passes
from ivfkit.training.data import LocalDataset
from ivfkit.training.lloyd import mean_variance
from ivfkit.training.minibatch import Schedule, Stream

_SEED_ROWS_A_CLUSTER = 6


class MiniBatchKMeans(CentroidEstimator):
    """k-means from small random batches, as a drop-in for `sklearn.cluster.MiniBatchKMeans`.

    Args:
        n_clusters: The number of centres.
        max_iter: The most passes over the data.
        batch_size: The number of rows in each step of `fit`.
        compute_labels: Whether to end by labelling every row.
        max_no_improvement: `fit` ends after this many steps that do not lower the smoothed inertia.
        init_size: The number of rows that the first centres are chosen from.
        reassignment_ratio: A centre with less than this share of the heaviest one's weight may be moved elsewhere.
        init, n_init, tol, metric, random_state, verbose, device, progress: As for `KMeans`, but that "auto" tries 3
            random starts, and only the best is run.

    Attributes:
        cluster_centers_: (n_clusters, dim).
        labels_, inertia_: For the rows of the last call. `labels_` needs `compute_labels`.
        n_steps_, n_iter_: The number of batches, and of passes over the data.
        objectives_: For each step of `fit`, the batch's mean inertia. It is empty for sparse input.
    """

    def __init__(
        self, n_clusters: int = 8, *, init: Init = "k-means++", max_iter: int = 100, batch_size: int = 1024,
        verbose: int = 0, compute_labels: bool = True, random_state: RandomState = None, tol: float = 0.0,
        max_no_improvement: int | None = 10, init_size: int | None = None, n_init: int | str = "auto",
        reassignment_ratio: float = 0.01, metric: str = "l2", device: str = "auto", progress: bool | None = None,
    ) -> None:  # fmt: skip
        self.n_clusters, self.init, self.max_iter, self.batch_size = n_clusters, init, max_iter, batch_size
        self.verbose, self.compute_labels, self.random_state, self.tol = verbose, compute_labels, random_state, tol
        self.max_no_improvement, self.init_size, self.n_init = max_no_improvement, init_size, n_init
        self.reassignment_ratio, self.metric, self.device, self.progress = reassignment_ratio, metric, device, progress

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find the centres from random batches of X, and return the model.

        X is (rows, dim), dense or SciPy sparse. A Dask array raises `TypeError`. `y` is ignored.
        """
        return updated(self, lambda draft: draft._fit(X, sample_weight))

    def _fit(self, X: ArrayLike, sample_weight: ArrayLike | None) -> None:
        self._check_settings(X)
        if issparse(X):
            return self._learn_sparse(X, sample_weight, is_step=False)
        self.__dict__.pop("_twin", None)
        random = np.random.default_rng(seed_from(self.random_state))
        with self._dataset(X, sample_weight, first=True) as (data, matrix):
            assert isinstance(data, LocalDataset)
            size = min(self.batch_size, data.count)
            all_sums_in, sums_in = passes.survey(data, size)
            seeds = self._best_seeds(data, matrix, random)
            least_shift = self.tol * self._variance(data, seeds, all_sums_in) if self.tol else 0.0
            steps = self.max_iter * data.count // size
            schedule = Schedule(
                size, steps, self.max_no_improvement, least_shift, self.reassignment_ratio, self.progress
            )
            stream, objectives = minibatch.fit(data.shard, seeds, sums_in, schedule, random)
            self.objectives_ = np.array(objectives) * self._setup.metric.inertia_unit
            self.n_steps_, self.n_iter_ = len(objectives), -(-len(objectives) * size // data.count)
            if self.verbose:
                for number, objective in enumerate(self.objectives_, 1):
                    print(f"Minibatch step {number}/{steps}: mean batch inertia: {objective}")
            if self.compute_labels:
                stream = minibatch.settle(stream, data, all_sums_in)
            total_weight = data.count if data.shard.host_weights is None else data.shard.host_weights.sum()
            self._finish(stream, data, matrix, random, objectives[-1] * total_weight)

    def partial_fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Take one step with all of X, (rows, dim), as the batch, and return the model.

        The first batch needs at least n_clusters rows. A sparse batch after dense ones raises `TypeError`.
        """
        return updated(self, lambda draft: draft._step(X, sample_weight))

    def _step(self, X: ArrayLike, sample_weight: ArrayLike | None) -> None:
        self._check_settings(X)
        first = not hasattr(self, "_stream")
        if issparse(X) and not first:
            raise TypeError("this model has learned from dense rows, so give it dense batches")
        if issparse(X) or hasattr(self, "_twin"):
            return self._learn_sparse(X, sample_weight, is_step=True)
        with self._dataset(X, sample_weight, first) as (data, matrix):
            assert isinstance(data, LocalDataset)
            backend, sums_in = data.backend, passes.survey(data)[0]
            if first:
                random, self.n_steps_ = np.random.default_rng(seed_from(self.random_state)), 0
                stream = Stream.starting_at(backend, self._best_seeds(data, matrix, random))
            else:
                random, stream = np.random.default_rng(self._next_seed), self._stream.moved_by(backend.asarray)
                stream = stream.redirected(backend, backend.asarray(self._model().centroids))
            stream, objective = minibatch.step(stream, data, sums_in, self.reassignment_ratio, random)
            self.n_steps_ += 1
            self._finish(stream, data, matrix, random, objective)

    def _learn_sparse(self, X: ArrayLike, sample_weight: ArrayLike | None, is_step: bool) -> None:
        """The twin is copied, so that a failed step changes nothing."""
        self.__dict__.pop("_stream", None)
        twin = (
            copy.deepcopy(self._twin)
            if is_step and hasattr(self, "_twin")
            else sparse.twin_of(self, cluster.MiniBatchKMeans)
        )
        self._fit_sparse(twin, X, sample_weight, 0, is_step)
        self._twin: cluster.MiniBatchKMeans = twin

    def _check_settings(self, X: ArrayLike) -> None:
        self._check_parameters()
        whole_number("batch_size", self.batch_size)
        for name, least in (("max_no_improvement", 0), ("init_size", 1)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if real_number("reassignment_ratio", self.reassignment_ratio) < 0:
            raise ValueError(f"reassignment_ratio must not be negative, not {self.reassignment_ratio}")
        if is_dask_array(X):
            raise TypeError("MiniBatchKMeans takes no Dask array; use KMeans, or give its blocks to partial_fit")

    def _best_seeds(self, data: LocalDataset, matrix: Matrix, random: np.random.Generator) -> Array:
        size = max(self.init_size or max(3 * self.batch_size, _SEED_ROWS_A_CLUSTER * self.n_clusters), self.n_clusters)
        weights = data.shard.host_weights
        if size < data.count:
            pool = np.arange(data.count) if weights is None else np.flatnonzero(weights)
            data = data.shard.subset(np.sort(random.choice(pool, min(size, len(pool)), replace=False)), weighted=True)
        trials = [self._seeds(data, matrix, random) for _ in range(self._runs(when_random=3))]
        return trials[0] if len(trials) == 1 else min(trials, key=lambda seeds: passes.objective(data, seeds))

    def _variance(self, data: LocalDataset, seeds: Array, sums_in: FixedPoint) -> float:
        return mean_variance(seeds[:1], *passes.totals(data, seeds[:1], sums_in))

    def _finish(
        self, stream: Stream, data: LocalDataset, matrix: Matrix, random: np.random.Generator, estimate: float
    ) -> None:
        self._stream: Stream = stream.moved_by(to_host)
        self._next_seed: int = int(random.integers(2**62))
        self._publish(stream.centroids, matrix)
        self.__dict__.pop("labels_", None)
        if self.compute_labels:
            estimate = passes.objective(data, stream.centroids)
            self.labels_ = data.labels()
        self.inertia_ = estimate * self._setup.metric.inertia_unit
