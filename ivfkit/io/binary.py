"""Flat binary forms, all memory-mapped: npy, the TEXMEX *vecs family and DiskANN's *bin family."""

import math
import tokenize
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.typing import DTypeLike

from ivfkit.io.request import Request, Vectors

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
BIN_TYPES = {".fbin": "<f4", ".f16bin": "<f2", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}


def mapped(
    path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    available, row_bytes = path.stat().st_size - offset, math.prod(shape[1:]) * np.dtype(dtype).itemsize
    if available < math.prod(shape[:1]) * row_bytes:
        place = f" at row {max(available, 0) // row_bytes}" if order == "C" else ""
        raise ValueError(f"it is cut short{place}, where its header promises shape {shape}")
    return np.memmap(path, dtype, "r", offset, shape, order)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype, Literal["C", "F"]]:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    try:
        shape, by_column, dtype = read(file)
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError("its npy header is damaged") from error
    if min(shape, default=0) < 0:
        raise ValueError("its npy header is damaged")
    return shape, dtype, "F" if by_column else "C"


def refuse_pickle(dtype: np.dtype, what: str) -> None:
    if dtype.hasobject:
        raise ValueError(f"{what} holds pickled Python objects, which are never loaded; save numbers or plain strings")


def read_npy(request: Request) -> Vectors:
    with open(request.path, "rb") as file:
        shape, dtype, order = npy_header(file)
        refuse_pickle(dtype, "it")
        return Vectors(mapped(request.path, file.tell(), shape, dtype, order))


def read_list(path: Path) -> np.ndarray:
    """An npy file that holds no vectors."""
    try:
        return np.array(read_npy(Request(path)).rows)
    except ValueError as error:
        raise ValueError(f"{path} is empty, damaged or not npy: {error}") from error


def read_vecs(request: Request) -> Vectors:
    dtype, data = np.dtype(VECS_TYPES[request.path.suffix.lower()]), np.memmap(request.path, np.uint8, "r")
    dim = int.from_bytes(data[:4].tobytes(), "little", signed=True)
    if dim <= 0:
        raise ValueError(f"row 0 claims {dim} values")
    count, extra = divmod(len(data), 4 + dim * dtype.itemsize)
    rows = data[: len(data) - extra].reshape(count, 4 + dim * dtype.itemsize)
    widths = rows[:, :4].view("<i4")[:, 0]
    if len(odd := np.flatnonzero(widths != dim)):
        raise ValueError(f"row {odd[0]} claims {widths[odd[0]]} values, but row 0 has {dim}")
    if extra:
        raise ValueError(f"it is cut short at row {count}, which should have {dim} values")
    return Vectors(rows[:, 4:].view(dtype))


def read_bin(request: Request) -> Vectors:
    suffix, size = request.path.suffix.lower(), request.path.stat().st_size
    if size < 8:
        raise ValueError("it is cut short inside its header")
    shape = tuple(np.fromfile(request.path, "<u4", 2).tolist())
    rows = mapped(request.path, 8, shape, BIN_TYPES[suffix])
    distances = 4 * rows.size if suffix == ".ibin" else 0  # Ground-truth files append them.
    if size - 8 - rows.nbytes not in (0, distances):
        raise ValueError(f"it has {size:,} bytes, too many for shape {shape} of {rows.dtype}; is the suffix right?")
    return Vectors(rows)
