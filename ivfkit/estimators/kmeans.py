"""Lloyd's k-means as a scikit-learn estimator."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from ivfkit._core.arguments import flag, one_of
from ivfkit.estimators import sparse
from ivfkit.estimators.base import CentroidEstimator
from ivfkit.estimators.updating import updated
from ivfkit.estimators.validation import Init, RandomState, seed_from
from ivfkit.training import passes
from ivfkit.training.lloyd import Goal, lloyd

_SPARSE_COSINE_ROUNDS = 10  # After Euclidean ones on unit rows, which come close.


class KMeans(CentroidEstimator):
    """Lloyd's k-means, as a drop-in for `sklearn.cluster.KMeans`. It also takes memory maps, CuPy and Dask arrays.

    Args:
        n_clusters: The number of centres.
        init: "k-means++", "random", an array of first centres, or a function that returns one.
        n_init: The number of runs, of which the best is kept. "auto" is 1, or 10 for "random" or a function.
        max_iter: The most rounds in a run.
        tol: A run ends when the centres' squared shift falls to this share of the data's variance.
        metric: "l2", or "cosine" for spherical k-means.
        random_state: An integer gives the same result each time.
        verbose: Whether to print each round's inertia.
        device: "auto", "cpu", "cuda" or "cuda:N". Sparse input always runs on the CPU.
        copy_x, algorithm: Accepted without effect: X is never changed, and "elkan" gives Lloyd's result.
        balanced: Whether to split heavy clusters as it goes, aiming at none above twice the mean weight.
        progress: Whether to show progress bars. By default, on long fits at a terminal.

    Attributes:
        cluster_centers_: (n_clusters, dim).
        labels_: The number of each fitted row's nearest centre, (rows,).
        inertia_: The rows' summed squared distances, or 1 - cos, to their centres.
        n_iter_: The number of rounds that were run.
        objectives_: The inertia at the start of each round. It is empty for sparse input.
    """

    def __init__(
        self, n_clusters: int = 8, *, init: Init = "k-means++", n_init: int | str = "auto", max_iter: int = 300,
        tol: float = 1e-4, metric: str = "l2", random_state: RandomState = None, verbose: int = 0, device: str = "auto",
        copy_x: bool = True, algorithm: str = "lloyd", balanced: bool = False, progress: bool | None = None,
    ) -> None:  # fmt: skip
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.metric, self.random_state, self.verbose, self.device = metric, random_state, verbose, device
        self.copy_x, self.algorithm, self.balanced, self.progress = copy_x, algorithm, balanced, progress

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"balanced": False, **state})  # Version 0.1.0 lacked it.

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Find the centres and each row's label, and return the model. A fit that fails leaves it as it was.

        Args:
            X: (rows, dim), dense or SciPy sparse.
            y: Ignored.
            sample_weight: A non-negative weight for each row.

        Raises:
            ValueError: X has fewer rows than n_clusters or is not finite, or it is sparse and `balanced` is set.
        """
        return updated(self, lambda draft: draft._fit(X, sample_weight))

    def _fit(self, X: ArrayLike, sample_weight: ArrayLike | None) -> None:
        self._check_parameters()
        one_of("algorithm", self.algorithm, ("lloyd", "elkan"))
        is_balanced = flag("balanced", self.balanced)
        if issparse(X):
            if is_balanced:
                raise ValueError("balanced=True needs dense input")
            return self._fit_sparse(sparse.twin_of(self, cluster.KMeans), X, sample_weight, _SPARSE_COSINE_ROUNDS)
        random = np.random.default_rng(seed_from(self.random_state))
        goal = Goal(self.max_iter, self.tol, random if is_balanced else None)
        with self._dataset(X, sample_weight, first=True) as (data, matrix):
            sums_in, best = passes.survey(data)[0], None
            for _ in range(self._runs(when_random=10)):
                run = lloyd(data, self._seeds(data, matrix, random), sums_in, goal, self.progress)
                if self.verbose:
                    for number, objective in enumerate(run.objectives):
                        print(f"Iteration {number}, inertia {objective * self._setup.metric.inertia_unit}.")
                if best is None or run.inertia < best.inertia:
                    best, self.labels_ = run, data.labels()
            assert best is not None
            self._publish(best.centroids, matrix)
            self.inertia_, self.n_iter_ = best.inertia * self._setup.metric.inertia_unit, len(best.objectives)
            self.objectives_ = np.array(best.objectives) * self._setup.metric.inertia_unit
        if best.found < self.n_clusters:
            message = f"only {best.found} distinct clusters were found, of n_clusters={self.n_clusters}"
            warnings.warn(f"{message}; X may have too few distinct rows", ConvergenceWarning, stacklevel=5)
