"""Estimators' input, by scikit-learn's conventions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from ivfkit._core.arrays import Matrix, as_array, is_dask_array, library_of, to_host
from ivfkit.inputs.rows import Rows, numeric_array
from ivfkit.inputs.tables import frame_vectors, is_table

if TYPE_CHECKING:
    import dask.array as da

type RandomState = int | np.random.RandomState | np.random.Generator | None
type Init = str | ArrayLike | Callable[..., ArrayLike]

_OFFSET_SAMPLE = 255
_FAR_FROM_ORIGIN = 128  # Times a column's typical spread.


def checked_matrix(estimator: BaseEstimator, X: ArrayLike, reset: bool) -> "Rows | da.Array":
    """X as a Dask array or as `Rows`, with its width and column names recorded or compared."""
    matrix = X if is_dask_array(X) else frame_vectors(X, every_number=True) if is_table(X) else as_array(X)
    matrix = numeric_array(matrix, "X") if matrix.dtype == object else matrix
    if isinstance(matrix, np.ndarray) and (matrix.ndim != 2 or not matrix.size or matrix.dtype.kind in "cUS"):
        check_array(matrix, ensure_all_finite=False, estimator=estimator)  # Raises, in the words its users know.
    rows = matrix if is_dask_array(X) else Rows(matrix, "X")
    has_named_features = is_table(X) and library_of(X) != "pyarrow" and len(X.columns) == matrix.shape[1]
    validate_data(estimator, X if has_named_features else matrix, reset=reset, skip_check_array=True)
    return rows


def checked_weights(sample_weight: ArrayLike | None, count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(to_host(as_array(sample_weight)), np.float64)
    weights = np.full(count, weights) if weights.ndim == 0 else np.ascontiguousarray(weights)
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), not {weights.shape}")
    bad = ~((weights == 0) | ((weights >= 1e-100) & (weights <= 1e100)))
    if bad.any():
        raise ValueError(
            f"sample_weight must be 0 or from 1e-100 to 1e100, but is {weights[bad][0]} in row {bad.argmax()}"
        )
    if not weights.any():
        raise ValueError("sample_weight must hold at least one non-zero weight, but all are zero")
    return weights


def choose_offset(matrix: Matrix) -> np.ndarray | None:
    """For wide input, a float64 origin in each column that lies too far out for float32."""
    if np.can_cast(matrix.dtype, np.float32):
        return None
    sample = matrix[:: -(-matrix.shape[0] // _OFFSET_SAMPLE)]
    sample = np.sort(to_host(sample.compute() if is_dask_array(sample) else sample).astype(np.float64), axis=0)
    low, middle, high = (sample[len(sample) * quarter // 4] for quarter in (1, 2, 3))
    with np.errstate(invalid="ignore", over="ignore"):
        far = (np.abs(middle) > _FAR_FROM_ORIGIN * (high - low)) & (np.abs(middle) <= 1e16)
    return np.where(far, middle, 0.0) if far.any() else None


def seed_from(random_state: RandomState) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31 - 1))
    if type(random_state) is int and random_state >= 0:
        return random_state
    return int(check_random_state(random_state).randint(2**31 - 1))
