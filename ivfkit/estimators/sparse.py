"""SciPy sparse input, which scikit-learn clusters on the CPU, in its own arithmetic."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn import cluster
from sklearn.base import BaseEstimator
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import validate_data

from ivfkit._core.arrays import as_array, to_host
from ivfkit._core.spans import spans
from ivfkit.estimators.validation import seed_from

_KEYS_AT_ONCE = 1 << 20


def checked_sparse(estimator: BaseEstimator, X: ArrayLike, reset: bool) -> csr_matrix:
    """As the estimator's metric compares them."""
    rows = csr_matrix(validate_data(estimator, X, accept_sparse="csr", dtype=[np.float64, np.float32], reset=reset))
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    if max(rows.nnz, *rows.shape) < 2**31:
        rows.indices, rows.indptr = (each.astype(np.int32, copy=False) for each in (rows.indices, rows.indptr))
    return normalize(rows) if estimator.metric == "cosine" else rows


def twin_of(estimator: BaseEstimator, kind: type[cluster.KMeans | cluster.MiniBatchKMeans]) -> BaseEstimator:
    """scikit-learn's estimator with the same settings."""
    settings = {name: getattr(estimator, name) for name in kind().get_params()}
    if isinstance(settings["random_state"], np.random.Generator):
        settings["random_state"] = seed_from(settings["random_state"])
    if not isinstance(settings["init"], str) and not callable(settings["init"]):
        given = (
            settings["init"].toarray() if hasattr(settings["init"], "toarray") else to_host(as_array(settings["init"]))
        )
        settings["init"] = normalize(given) if estimator.metric == "cosine" else given
    return kind(**settings)


def distances(
    rows: csr_matrix, centres: np.ndarray, is_cosine: bool, nearest_only: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's label, and its squared distance or 1 - cos: from that centre, or from all."""
    columns, count = np.ascontiguousarray(centres.T, rows.dtype), rows.shape[0]
    lengths = row_norms(centres, squared=True).astype(rows.dtype)
    labels, found = np.empty(count, np.int32), np.empty((count, 1 if nearest_only else len(centres)), rows.dtype)
    for part in spans(count, _KEYS_AT_ONCE // len(centres)):
        some = rows if part.stop - part.start == count else rows[part]
        keys = some @ columns
        keys *= -1 if is_cosine else -2
        keys += 0 if is_cosine else lengths
        labels[part] = keys.argmin(axis=1)
        kept = np.take_along_axis(keys, labels[part, None], 1) if nearest_only else keys
        found[part] = np.maximum(kept + (1 if is_cosine else row_norms(some, squared=True)[:, None]), 0)
    return labels, found


def on_the_sphere(
    rows: csr_matrix, centres: np.ndarray, weights: np.ndarray | None, rounds: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Unit centres, labels and inertia, after up to that many rounds under the cosine metric."""
    weights, centres = np.ones(rows.shape[0]) if weights is None else weights, normalize(centres)
    labels, found = distances(rows, centres, True, True)
    for _ in range(rounds):
        members = csr_matrix((weights, (labels, np.arange(len(labels)))), (len(centres), len(labels)), rows.dtype)
        sums, earlier = (members @ rows).toarray(), labels
        centres = normalize(np.where(sums.any(axis=1, keepdims=True), sums, centres))
        labels, found = distances(rows, centres, True, True)
        if (labels == earlier).all():
            break
    return centres, labels, float(weights @ found[:, 0])
