"""Other libraries' containers as NumPy or CuPy arrays, without a copy where possible."""

import ctypes
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from ivfkit._core.gpus import UsingGpu, on_current_gpu
from ivfkit._core.stacked import StackedRows

if TYPE_CHECKING:
    import dask.array as da
    import pyarrow as pa

# On the host or a GPU. CuPy's arrays have the same interface as NumPy's, and are checked as those.
type Array = np.ndarray
type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Ints = NDArray[np.int32]
type Longs = NDArray[np.int64]
type Namespace = ModuleType  # numpy or cupy
type Matrix = Array | da.Array

_ON_HOST = (np.ndarray, StackedRows)
_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


def library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: an object's own library is already loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def is_dask_array(value: object) -> "TypeGuard[da.Array]":
    return _is_instance(value, "dask.array", "Array")


def is_bfloat16_tensor(value: object) -> bool:
    """`as_array` widens these. No other container's dtype is trusted: a packed one may give finer values."""
    return _is_instance(value, "torch", "Tensor") and str(getattr(value, "dtype", None)) == "torch.bfloat16"


def as_array(value: Any) -> Array:
    """A CuPy array for what lives on a GPU, and a NumPy array for anything else."""
    if type(value) is np.ndarray or type(value) is StackedRows or _is_instance(value, "cupy", "ndarray"):
        return cast(Array, value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("the array has masked entries; fill or drop them first")
    if hasattr(value, "tocsr"):
        raise TypeError("sparse input is only for KMeans and MiniBatchKMeans; pass a dense array, such as X.toarray()")
    if library_of(value) == "pyarrow":
        return from_arrow(value)
    if _is_instance(value, "torch", "Tensor"):
        value = value.detach()
        if value.is_floating_point() and value.element_size() < 4 and str(value.dtype) != "torch.float16":
            value = value.float()  # NumPy and CuPy lack bfloat16 and the 8-bit floats.
        if not value.is_cuda:
            return value.numpy(force=True)
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        if value.__dlpack_device__()[0] in _DLPACK_CUDA:
            import cupy

            return cupy.from_dlpack(value)
        if not hasattr(value, "__array__"):
            return np.from_dlpack(value)
    return np.asarray(value)


def is_arrow_list(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) and not pa.types.is_map(kind)


def from_arrow(value: "pa.Array | pa.ChunkedArray | pa.Tensor", first_row: int = 0) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(value, pa.Tensor):
        return np.asarray(value.to_numpy())
    if isinstance(value, pa.ChunkedArray):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if isinstance(value, pa.ExtensionArray):
        value = value.storage
    if value.null_count:
        raise ValueError(f"row {first_row + pc.index(value.is_null(), True).as_py()} is null")
    if not is_arrow_list(value.type):
        return np.asarray(value.to_numpy(zero_copy_only=False))
    widths = pc.list_value_length(value).to_numpy()
    check_widths(widths, first_row)
    if value.flatten().null_count:
        raise ValueError(
            f"row {first_row + pc.index(value.flatten().is_null(), True).as_py() // widths[0]} holds a null"
        )
    values = from_arrow(value.flatten())
    if values.ndim > 1 and widths[0] > 1:
        raise ValueError(f"each cell holds {widths[0]} vectors, not one")
    return values.reshape(len(value), values.size // len(value) if len(value) else getattr(value.type, "list_size", 0))


def check_widths(widths: np.ndarray, first_row: int = 0) -> None:
    if len(uneven := np.flatnonzero(widths != widths[:1])):
        odd = uneven[0]
        raise ValueError(f"row {first_row + odd} has {widths[odd]} values, but row {first_row} has {widths[0]}")


def is_on_host(array: Array) -> bool:
    return isinstance(array, _ON_HOST)


def gpu_of(array: Array) -> int:
    return int(array.device.id)  # type: ignore[attr-defined]


def like(template: Array, result: Array) -> Array:
    """`result`, moved to where `template` lives."""
    if is_on_host(template):
        return result if type(result) is np.ndarray else to_host(result)
    with UsingGpu(gpu_of(template)):
        return on_current_gpu(result)


def full_like(template: Array, shape: tuple[int, ...], value: float) -> Array:
    """An array of `template`'s type that lives where it does."""
    xp = np if isinstance(template, np.ndarray) else sys.modules["cupy"]
    return xp.full(shape, value, template.dtype)


_DATA_OFFSET = object.__basicsize__  # Of the pointer in a NumPy array, by its C interface.


def address(array: Array | None) -> int:
    if array is None:
        return 0
    if isinstance(array, np.ndarray):  # `array.ctypes.data` takes ten times as long.
        return ctypes.c_size_t.from_address(id(array) + _DATA_OFFSET).value
    return int(array.data.ptr)


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else np.asarray(array) if is_on_host(array) else array.get()


def is_found(ids: np.ndarray) -> np.ndarray:
    """False for the padding of a search's ids."""
    return np.not_equal(ids, None if ids.dtype == object else -1)  # type: ignore[arg-type]
