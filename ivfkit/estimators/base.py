"""What KMeans and MiniBatchKMeans share: their input, their seeds, and all that a fitted model does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from ivfkit import backend as backends
from ivfkit._core.arguments import one_of, real_number, whole_number
from ivfkit._core.arrays import Array, Matrix, as_array, is_dask_array, like, to_host
from ivfkit._core.metrics import METRICS
from ivfkit.backend.base import Backend
from ivfkit.estimators import sparse
from ivfkit.estimators.validation import checked_matrix, checked_weights, choose_offset
from ivfkit.inputs.rows import MAX_DIM, Rows
from ivfkit.training import passes, seeding
from ivfkit.training.data import Dataset, LocalDataset, Shard
from ivfkit.training.model import Model, Setup, result_dtype

if TYPE_CHECKING:
    import dask.array as da


class CentroidEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    cluster_centers_: Array
    _offset: np.ndarray | None

    @property
    def centroids(self) -> Array:
        """`cluster_centers_`, under the name that `IVFIndex` uses."""
        check_is_fitted(self)
        return self.cluster_centers_

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    @property
    def _setup(self) -> Setup:
        return Setup(METRICS[self.metric], getattr(self, "_offset", None), self.device)

    def predict(self, X: ArrayLike) -> Array:
        """The number of each row's nearest centre, (rows,). X is (rows, dim), and the model must be fitted."""
        return self._apply(X, distances=False)

    def transform(self, X: ArrayLike) -> Array:
        """Each row's distance to every centre, (rows, n_clusters): Euclidean, or 1 - cos."""
        return self._apply(X, distances=True)

    def fit_predict(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Array:
        """Fit on X, (rows, dim), and return each row's label, (rows,). `y` is ignored."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Array:
        """Fit on X, (rows, dim), and return each row's distance to every centre, (rows, n_clusters)."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """The negated inertia of X: its rows' summed squared distances, or 1 - cos, to their nearest centres."""
        check_is_fitted(self)
        if self._takes_as_sparse(X):
            found = self._apply_sparse(X, nearest_only=True)[1][:, 0]
            weights = checked_weights(sample_weight, len(found))
            return -float(found.sum(dtype=np.float64) if weights is None else weights @ found)
        with self._dataset(X, sample_weight, first=False) as (data, _):
            passes.check_rows(data)
            return -data.metric.inertia_unit * passes.objective(data, data.backend.asarray(self._model().centroids))

    def _apply(self, X: ArrayLike, distances: bool) -> Array:
        check_is_fitted(self)
        if self._takes_as_sparse(X):
            labels, found = self._apply_sparse(X, nearest_only=not distances)
            return labels if not distances else found if self.metric == "cosine" else np.sqrt(found, out=found)
        matrix = checked_matrix(self, X, reset=False)
        if is_dask_array(matrix):
            from ivfkit.distributed.clustering import apply_lazily

            return apply_lazily(self._model(), matrix, distances)
        return self._model().apply(matrix.array, distances)

    def _takes_as_sparse(self, X: ArrayLike) -> bool:
        return bool(issparse(X) or self.cluster_centers_.shape[1] > MAX_DIM)

    def _apply_sparse(self, X: ArrayLike, nearest_only: bool) -> tuple[np.ndarray, np.ndarray]:
        rows, centres = sparse.checked_sparse(self, X, reset=False), to_host(as_array(self.cluster_centers_))
        return sparse.distances(rows, centres, self.metric == "cosine", nearest_only)

    def _fit_sparse(
        self,
        twin: BaseEstimator,
        X: ArrayLike,
        sample_weight: ArrayLike | None,
        cosine_rounds: int,
        is_step: bool = False,
    ) -> None:
        rows = sparse.checked_sparse(self, X, reset=not hasattr(twin, "cluster_centers_"))
        weights = checked_weights(sample_weight, rows.shape[0])
        (twin.partial_fit if is_step else twin.fit)(rows, sample_weight=weights)
        for name in ("cluster_centers_", "labels_", "inertia_", "n_iter_", "n_steps_"):
            self.__dict__.pop(name, None)
            self.__dict__.update({name: getattr(twin, name)} if hasattr(twin, name) else {})
        self._offset, self.objectives_ = None, np.zeros(0)
        if self.metric == "cosine":
            rounds = min(cosine_rounds, self.max_iter - getattr(twin, "n_iter_", 0))
            self.cluster_centers_, self.labels_, self.inertia_ = sparse.on_the_sphere(
                rows, twin.cluster_centers_, weights, rounds
            )

    def _model(self) -> Model:
        # From the public attribute each time, because users do assign to it.
        centres = Rows(self.cluster_centers_, "cluster_centers_", getattr(self, "n_features_in_", None))
        centres.offset = self._setup.offset
        return Model(centres.read(backends.select("cpu"), slice(0, centres.count)), self._setup)

    def _check_parameters(self) -> None:
        whole_number("n_clusters", self.n_clusters)
        whole_number("max_iter", self.max_iter)
        one_of("metric", self.metric, ("l2", "cosine"))
        if real_number("tol", self.tol) < 0:
            raise ValueError(f"tol must not be negative, not {self.tol}")
        if isinstance(self.init, str):
            one_of("init", self.init, ("k-means++", "random"))
        if self.n_init != "auto":
            whole_number("n_init", self.n_init)

    @contextmanager
    def _dataset(self, X: ArrayLike, sample_weight: ArrayLike | None, first: bool) -> Iterator[tuple[Dataset, Matrix]]:
        """The data on its device, and the array behind it. A first fit also fixes the width and the offset."""
        rows, key = checked_matrix(self, X, reset=first), self._setup.metric.key
        backend = backends.select("cpu") if is_dask_array(rows) else backends.select(self.device, rows.dim, key)
        with backend.activate():
            yield self._dataset_on(backend, rows, sample_weight, first)

    def _dataset_on(
        self, backend: Backend, rows: "Rows | da.Array", sample_weight: ArrayLike | None, first: bool
    ) -> tuple[Dataset, Matrix]:
        if is_dask_array(rows):
            from ivfkit.distributed.blocks import row_blocks

            matrix = row_blocks(rows)
        else:
            matrix = rows.array
        if first:
            if matrix.shape[0] < self.n_clusters:
                raise ValueError(f"n_samples={matrix.shape[0]} should be >= n_clusters={self.n_clusters}")
            self._offset = None if self._setup.metric.spherical else choose_offset(matrix)
        weights, setup = checked_weights(sample_weight, matrix.shape[0]), self._setup
        if is_dask_array(matrix):
            from ivfkit.distributed.clustering import DaskDataset

            return DaskDataset(backend, matrix, weights, setup), matrix
        rows.offset = setup.offset
        return LocalDataset(Shard(backend, rows, weights, setup.metric)), matrix

    def _runs(self, when_random: int) -> int:
        if not isinstance(self.init, str) and not callable(self.init):
            return 1
        if self.n_init == "auto":
            return 1 if self.init == "k-means++" else when_random
        return int(self.n_init)

    def _seeds(self, data: Dataset, matrix: Matrix, random: np.random.Generator) -> Array:
        backend, init = data.backend, self.init
        if isinstance(init, str):
            if init == "random":
                return seeding.random_start(data, self.n_clusters, random)
            return seeding.kmeans_plus_plus(data, self.n_clusters, random, self.progress)
        if callable(init):
            init = init(matrix, self.n_clusters, random_state=check_random_state(int(random.integers(2**32))))
        given = Rows(init, "init")
        if given.array.shape != (self.n_clusters, data.dim):
            raise ValueError(f"init must have shape {(self.n_clusters, data.dim)}, not {given.array.shape}")
        given.offset = self._offset
        centroids = given.read(backend, slice(0, given.count)).copy()
        if data.metric.spherical and not backend.norms(centroids).all():
            raise ValueError("init holds a zero centre, which has no direction for the cosine metric")
        return data.metric.prepared(backend, centroids)

    def _publish(self, centroids: Array, matrix: Matrix) -> None:
        centres = to_host(centroids)
        centres = centres.astype(result_dtype(matrix)) if self._offset is None else centres + self._offset
        self.cluster_centers_ = centres if is_dask_array(matrix) else like(matrix, centres)

    def __getstate__(self) -> dict[str, object]:
        """On the host, so that a model fitted on a GPU loads without one."""
        state = dict(super().__getstate__())
        for name in state.keys() & {"cluster_centers_", "labels_"}:
            state[name] = to_host(as_array(state[name]))
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags
