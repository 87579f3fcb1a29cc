"""What the transformers share: an index of the fitted rows, and the graph that is made of its answers."""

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
from ivfkit._core.arguments import one_of
from ivfkit._core.arrays import Array, as_array
from ivfkit.backend.cpu import thread_limits
from ivfkit.estimators.updating import updated
from ivfkit.estimators.validation import checked_matrix, choose_offset, seed_from
from ivfkit.index.building import build
from ivfkit.inputs.rows import Rows
from ivfkit.search import effort
from ivfkit.training.model import result_dtype

_METRICS = ("euclidean", "minkowski", "l2", "sqeuclidean", "cosine")
_MODES = ("distance", "connectivity")


class GraphTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    def _reach(self) -> float:
        """The number of neighbours or the radius, checked."""
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Build an index of X, (rows, dim), as `index_`, and return the transformer. `y` is ignored."""
        self._reach()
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

    def _queries(self, X: ArrayLike | None) -> tuple[Array, type]:
        """By default, the fitted rows. Also the type of their distances."""
        check_is_fitted(self)
        with self._threads():
            if X is None:
                return self.index_.get(np.arange(self.n_samples_fit_)), self._dtype
            rows = self._rows(X, reset=False)
            return self._shifted(rows), result_dtype(rows.array)

    def _in_own_unit(self, distances: np.ndarray, dtype: type) -> np.ndarray:
        return np.sqrt(distances.astype(dtype)) if self.effective_metric_ == "euclidean" else distances.astype(dtype)

    def _graph(self, offsets: np.ndarray, distances: np.ndarray, ids: np.ndarray, mode: str) -> csr_matrix:
        values = distances if one_of("mode", mode, _MODES) == "distance" else np.ones_like(distances)
        return csr_matrix((values, ids, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))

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
