"""A neighbours graph for scikit-learn's t-SNE, DBSCAN, Isomap and spectral clustering."""

from contextlib import AbstractContextManager
from numbers import Integral
from typing import Self

import numpy as np
from joblib.parallel import get_active_backend
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ivfkit import backend as backends
from ivfkit._core.arguments import one_of, whole_number
from ivfkit._core.arrays import Array, as_array, to_host
from ivfkit.backend.cpu import thread_limits
from ivfkit.estimators.updating import updated
from ivfkit.estimators.validation import RandomState, checked_matrix, choose_offset, seed_from
from ivfkit.index.building import build
from ivfkit.inputs.rows import Rows
from ivfkit.search import effort
from ivfkit.training.model import result_dtype

_METRICS = ("euclidean", "minkowski", "l2", "sqeuclidean", "cosine")
_MODES = ("distance", "connectivity")


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Like `sklearn.neighbors.KNeighborsTransformer`, on an `IVFIndex`.

    Args:
        metric: "euclidean" (also "minkowski" or "l2"), "sqeuclidean" or "cosine".
        recall: The mean recall to reach; 1 is exact.
        nlist, random_state, device: As for `build`.
        n_jobs: The most CPU threads; -1 is all, and -2 all but one. None is that of `joblib.parallel_config`, or all.
        algorithm, leaf_size, p, metric_params: Accepted without effect, except that p must be 2.
    """

    def __init__(
        self, n_neighbors: int = 5, *, mode: str = "distance", metric: str = "euclidean", recall: float = 0.95,
        nlist: int | None = None, random_state: RandomState = 0, device: str = "auto", algorithm: str = "auto",
        leaf_size: int = 30, p: float = 2, metric_params: dict[str, object] | None = None, n_jobs: int | None = None,
    ) -> None:  # fmt: skip
        self.n_neighbors, self.mode, self.metric, self.recall = n_neighbors, mode, metric, recall
        self.nlist, self.random_state, self.device, self.algorithm = nlist, random_state, device, algorithm
        self.leaf_size, self.p, self.metric_params, self.n_jobs = leaf_size, p, metric_params, n_jobs

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        whole_number("n_neighbors", self.n_neighbors)
        one_of("mode", self.mode, _MODES)
        effort.checked(None, self.recall)
        if (self.metric == "minkowski" and self.p != 2) or self.metric_params:
            raise ValueError("only p=2 is supported, with no metric_params")
        metric = "cosine" if one_of("metric", self.metric, _METRICS) == "cosine" else "l2"
        with self._threads():
            return updated(self, lambda draft: draft._fit(X, metric))

    def _threads(self) -> AbstractContextManager[None]:
        jobs = get_active_backend()[1] if self.n_jobs is None else self.n_jobs
        if jobs is None:
            return thread_limits.at_most(None)
        if not isinstance(jobs, Integral) or jobs == 0:
            raise ValueError(f"n_jobs must be None or an integer other than 0, not {jobs!r}")
        count = int(jobs)
        return thread_limits.at_most(count if count > 0 else max(1, thread_limits.cores() + 1 + count))

    def _fit(self, X: ArrayLike, metric: str) -> None:
        rows = self._rows(X, reset=True)
        self._offset = choose_offset(rows.array) if metric == "l2" else None
        seed = seed_from(self.random_state)
        self.index_ = build(self._shifted(rows), nlist=self.nlist, metric=metric, seed=seed, device=self.device)
        self.n_samples_fit_ = self._n_features_out = rows.count
        self.effective_metric_ = self.metric if self.metric in ("sqeuclidean", "cosine") else "euclidean"
        self.effective_metric_params_: dict[str, object] = {}
        self._dtype = result_dtype(rows.array)

    def transform(self, X: ArrayLike) -> csr_matrix:
        """A sparse (rows, fitted rows) graph. A row counts as its own neighbour, so "distance" has one more."""
        check_is_fitted(self)
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Distances and row numbers. With no X, of each fitted row's neighbours other than itself."""
        check_is_fitted(self)
        k = whole_number("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        if k + (X is None) > self.n_samples_fit_:
            raise ValueError(f"{k} neighbours are needed, but n_samples_fit = {self.n_samples_fit_}")
        own = np.arange(self.n_samples_fit_)
        with self._threads():
            rows = Rows(self.index_.get(own)) if X is None else self._rows(X, reset=False)
            queries = rows.array if X is None else self._shifted(rows)
            found = self.index_.search(queries, k + (X is None), recall=self.recall)
        distances, ids = map(to_host, found)
        if X is None:
            others = ids != own[:, None]
            others[others.all(axis=1), -1] = False  # Copies of the row crowded it out.
            distances, ids = distances[others].reshape(-1, k), ids[others].reshape(-1, k)
        distances = distances.astype(self._dtype if X is None else result_dtype(rows.array))
        distances = np.sqrt(distances) if self.effective_metric_ == "euclidean" else distances
        return (distances, ids) if return_distance else ids

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_matrix:
        distances, ids = self.kneighbors(X, n_neighbors)
        values = distances if one_of("mode", mode, _MODES) == "distance" else np.ones_like(distances)
        starts = np.arange(0, ids.size + 1, ids.shape[1])
        return csr_matrix((values.ravel(), ids.ravel(), starts), shape=(len(ids), self.n_samples_fit_))

    def _rows(self, X: ArrayLike, reset: bool) -> Rows:
        return checked_matrix(self, X if hasattr(X, "columns") else as_array(X), reset)

    def _shifted(self, rows: Rows) -> Array:
        if not rows.is_wide and self._offset is None:
            return rows.array
        rows.offset = self._offset
        return rows.read(backends.select("cpu"), slice(0, rows.count))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
