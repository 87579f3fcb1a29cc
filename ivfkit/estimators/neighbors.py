"""Graphs of neighbours, for scikit-learn's t-SNE, DBSCAN, Isomap and spectral clustering."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn.utils.validation import check_is_fitted

from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import to_host
from ivfkit.estimators.graphs import GraphTransformer
from ivfkit.estimators.validation import RandomState


class KNeighborsTransformer(GraphTransformer):
    """Turns rows into a sparse graph of their k nearest fitted rows, like scikit-learn's class of this name.

    Args:
        n_neighbors: The number of neighbours for each row.
        mode: "distance" for a graph of distances, or "connectivity" for one of ones.
        metric: "euclidean" (also "minkowski" or "l2"), "sqeuclidean" or "cosine".
        recall: The share of the true neighbours to find, on average; 1 is exact.
        nlist, random_state, device: The index's number of cells, seed and device, as for `ivfkit.build`.
        n_jobs: The most CPU threads; -1 is all, and -2 all but one. None is that of `joblib.parallel_config`, or all.
        algorithm, leaf_size, p, metric_params: Accepted without effect, except that p must be 2.

    Attributes:
        index_: The `IVFIndex` of the fitted rows.
        n_samples_fit_: Their number.
    """

    def __init__(
        self, n_neighbors: int = 5, *, mode: str = "distance", metric: str = "euclidean", recall: float = 0.95,
        nlist: int | None = None, random_state: RandomState = 0, device: str = "auto", algorithm: str = "auto",
        leaf_size: int = 30, p: float = 2, metric_params: dict[str, object] | None = None, n_jobs: int | None = None,
    ) -> None:  # fmt: skip
        self.n_neighbors, self.mode, self.metric, self.recall = n_neighbors, mode, metric, recall
        self.nlist, self.random_state, self.device, self.algorithm = nlist, random_state, device, algorithm
        self.leaf_size, self.p, self.metric_params, self.n_jobs = leaf_size, p, metric_params, n_jobs

    def _reach(self, given: int | None = None) -> int:
        return whole_number("n_neighbors", self.n_neighbors if given is None else given)

    def transform(self, X: ArrayLike) -> csr_matrix:
        """A sparse (rows, fitted rows) graph. A row counts as its own neighbour, so "distance" has one more."""
        check_is_fitted(self)
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Find each row's nearest fitted rows.

        Args:
            X: (rows, dim). By default, the fitted rows, and then no row is its own neighbour.
            n_neighbors: By default, the transformer's.

        Returns:
            Distances and row numbers, each (rows, n_neighbors) and nearest first. Without `return_distance`, only
            the row numbers.

        Raises:
            ValueError: Too few rows were fitted.
        """
        (queries, dtype), k = self._queries(X), self._reach(n_neighbors)
        if k + (X is None) > self.n_samples_fit_:
            raise ValueError(f"{k} neighbours are needed, but n_samples_fit = {self.n_samples_fit_}")
        with self._threads():
            distances, ids = map(to_host, self.index_.search(queries, k + (X is None), recall=self.recall))
        if X is None:
            others = ids != np.arange(len(ids))[:, None]
            others[others.all(axis=1), -1] = False  # Copies of the row crowded it out.
            distances, ids = distances[others].reshape(-1, k), ids[others].reshape(-1, k)
        return (self._in_own_unit(distances, dtype), ids) if return_distance else ids

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_matrix:
        """What `kneighbors` finds, as a sparse (rows, fitted rows) graph of ones, or for mode "distance" distances."""
        distances, ids = self.kneighbors(X, n_neighbors)
        return self._graph(np.arange(0, ids.size + 1, ids.shape[1]), distances.ravel(), ids.ravel(), mode)


class RadiusNeighborsTransformer(GraphTransformer):
    """Turns rows into a sparse graph of the fitted rows within a radius, like scikit-learn's class of this name.

    Args:
        radius: Inclusive, in the unit of the metric.
        mode: "distance" for a graph of distances, or "connectivity" for one of ones.
        metric: "euclidean" (also "minkowski" or "l2"), "sqeuclidean" or "cosine".
        recall: The share of those rows to find, on average. By default, all.
        nlist, random_state, device: The index's number of cells, seed and device, as for `ivfkit.build`.
        n_jobs: The most CPU threads; -1 is all, and -2 all but one. None is that of `joblib.parallel_config`, or all.
        algorithm, leaf_size, p, metric_params: Accepted without effect, except that p must be 2.

    Attributes:
        index_: The `IVFIndex` of the fitted rows.
        n_samples_fit_: Their number.
    """

    def __init__(
        self, radius: float = 1.0, *, mode: str = "distance", metric: str = "euclidean", recall: float = 1.0,
        nlist: int | None = None, random_state: RandomState = 0, device: str = "auto", algorithm: str = "auto",
        leaf_size: int = 30, p: float = 2, metric_params: dict[str, object] | None = None, n_jobs: int | None = None,
    ) -> None:  # fmt: skip
        self.radius, self.mode, self.metric, self.recall = radius, mode, metric, recall
        self.nlist, self.random_state, self.device, self.algorithm = nlist, random_state, device, algorithm
        self.leaf_size, self.p, self.metric_params, self.n_jobs = leaf_size, p, metric_params, n_jobs

    def _reach(self, given: float | None = None) -> float:
        if (radius := real_number("radius", self.radius if given is None else given)) < 0:
            raise ValueError(f"radius must not be negative, not {radius}")
        return radius

    def transform(self, X: ArrayLike) -> csr_matrix:
        """A sparse (rows, fitted rows) graph, with each row's neighbours in order of distance."""
        return self.radius_neighbors_graph(X, mode=self.mode)

    def _within(self, X: ArrayLike | None, radius: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (queries, dtype), radius = self._queries(X), self._reach(radius)
        with self._threads():
            limit = radius * radius if self.effective_metric_ == "euclidean" else radius
            offsets, distances, ids = map(to_host, self.index_.search_radius(queries, limit, recall=self.recall))
        if X is None:
            others = ids != np.arange(len(queries)).repeat(np.diff(offsets))
            offsets, distances, ids = np.append(0, others.cumsum())[offsets], distances[others], ids[others]
        return offsets, np.minimum(self._in_own_unit(distances, dtype), radius), ids

    def radius_neighbors(
        self, X: ArrayLike | None = None, radius: float | None = None, return_distance: bool = True,
        sort_results: bool = False,
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:  # fmt: skip
        """Find the fitted rows within a radius of each row.

        Args:
            X: (rows, dim). By default, the fitted rows, and then no row is its own neighbour.
            radius: By default, the transformer's.
            sort_results: Accepted without effect: results are always nearest first.

        Returns:
            Distances and row numbers, each an object array of shape (rows,) that holds an array for each row. Without
            `return_distance`, only the row numbers.
        """
        offsets, *fields = self._within(X, radius)
        distances, ids = (np.fromiter(np.split(field, offsets[1:-1]), object) for field in fields)
        return (distances, ids) if return_distance else ids

    def radius_neighbors_graph(
        self, X: ArrayLike | None = None, radius: float | None = None, mode: str = "connectivity",
        sort_results: bool = False,
    ) -> csr_matrix:  # fmt: skip
        """What `radius_neighbors` finds, as a sparse (rows, fitted rows) graph of ones, or of distances."""
        return self._graph(*self._within(X, radius), mode)
