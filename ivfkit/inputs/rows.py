"""Callers' vectors, converted to float32 and checked a chunk at a time."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from ivfkit._core.arrays import Array, as_array, check_widths, gpu_of, is_bfloat16_tensor, is_on_host, like, to_host
from ivfkit._core.gpus import UsingGpu
from ivfkit._core.rounding import LARGEST_MAGNITUDE
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import batches
from ivfkit.backend.base import Backend
from ivfkit.inputs.tables import frame_vectors, is_table

MAX_DIM = 65_536
SMALLEST_SCALE = float(np.float32(1e-15))
_FLOAT32 = np.dtype(np.float32)


def numeric_array(value: ArrayLike, name: str) -> Array:
    try:
        array = frame_vectors(value) if is_table(value) else as_array(value)
    except ValueError:
        if isinstance(value, list | tuple):
            check_widths(np.array([np.size(row) for row in value]))
        raise
    if array.dtype == object:
        if array.ndim == 1 and len(array) and np.ndim(array[0]) == 1:  # A column of vectors.
            return numeric_array(list(array), name)
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} must hold only numbers: {error}") from error
    if array.dtype.kind not in "fiub" and not np.can_cast(array.dtype, np.float32):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


class Rows:
    """A matrix of the caller's, which is never changed and never copied whole."""

    def __init__(self, value: ArrayLike, name: str = "x", dim: int | None = None) -> None:
        """Where `dim` is known, a vector counts as one row."""
        if type(value) is np.ndarray and value.dtype is _FLOAT32:
            array, self.row_type = value, RowType.FLOAT32
        else:
            array = numeric_array(value, name)
            self.row_type = RowType.BFLOAT16 if is_bfloat16_tensor(value) else RowType.of(array.dtype)
        if array.ndim == 1 and dim is not None:
            array = array.reshape(1, -1) if len(array) else array.reshape(0, dim)
        if array.ndim != 2:
            raise ValueError(f"{name} must have shape (rows, dimensions), not {array.shape}")
        self.array, self.name = array, name
        self.count, self.dim = array.shape
        self.first_row = 0  # For messages, where these rows are part of a larger matrix.
        self.offset: np.ndarray | None = None  # Subtracted in float64 before rounding.
        if dim is not None and self.dim != dim:
            raise ValueError(f"{name} must have {dim} dimensions, not {self.dim}")
        if not 1 <= self.dim <= MAX_DIM:
            raise ValueError(f"{name} must have 1 to {MAX_DIM:,} dimensions, not {self.dim:,}")

    @property
    def is_wide(self) -> bool:
        """Whether float32 may have to round the values."""
        return self.array.dtype is not _FLOAT32 and not np.can_cast(self.array.dtype, np.float32)

    def chunks(self, backend: Backend, extra_row_bytes: int = 0) -> Iterable[slice]:
        return batches(backend, self.count, 4 * self.dim + extra_row_bytes)

    def as_float32(self, backend: Backend, part: slice | np.ndarray) -> Array:
        """Some rows, contiguous and unchecked. Those on the host stay there, and others go to the backend."""
        if not is_on_host(self.array):
            with UsingGpu(gpu_of(self.array)):
                rows = self.array[part] if self.offset is None else self.array[part] - like(self.array, self.offset)
            return backend.xp.ascontiguousarray(backend.asarray(rows), np.float32)
        rows = self.array[part] if self.offset is None else self.array[part] - self.offset
        if rows.dtype == _FLOAT32 and (flags := rows.flags).c_contiguous and flags.aligned:
            return rows
        with np.errstate(over="ignore"):
            return np.array(rows, np.float32, order="C")

    def convert(self, backend: Backend, part: slice | np.ndarray) -> Array:
        """`as_float32`, on the backend's device."""
        return backend.asarray(self.as_float32(backend, part))

    def measure(self, backend: Backend, part: slice) -> tuple[Array, float, float]:
        """`convert`, checked, with the largest and smallest non-zero magnitude."""
        rows = self.convert(backend, part)
        largest, smallest = backend.magnitudes(rows)
        if not largest <= LARGEST_MAGNITUDE:
            row = part.start + int(np.argmin(np.abs(to_host(rows)).max(axis=1) <= LARGEST_MAGNITUDE))
            values = to_host(self.array[row]).astype(np.float64)
            cause = "NaN" if np.isnan(values).any() else "infinity" if np.isinf(values).any() else ""
            cause = cause or f"a magnitude above 1e16 ({np.abs(values).max():.3g}); scale the data down"
            raise ValueError(f"row {self.first_row + row} of {self.name} contains {cause}")
        if largest == 0 and self.is_wide and self.offset is None:  # Perhaps too small for float32.
            largest = float(np.abs(to_host(self.array[part]).astype(np.float64)).max(initial=0))
        return rows, largest, smallest

    def read(self, backend: Backend, part: slice) -> Array:
        return self.measure(backend, part)[0]

    def largest_magnitude(self, backend: Backend) -> float:
        """Checks every row."""
        return max((self.measure(backend, part)[1] for part in self.chunks(backend)), default=0.0)


def check_scale(largest: float, name: str) -> None:
    if 0 < largest < SMALLEST_SCALE:
        raise ValueError(
            f"the largest magnitude in {name} is {largest:.3g}, below 1e-15, where float32 distances vanish; "
            "scale the data up"
        )
