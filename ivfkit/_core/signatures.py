"""The types that compiled code takes and gives, described without loading the compiler."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from llvmlite import ir

boolean, int8, uint8, uint16, int32, int64, uint64 = map(np.dtype, ("?", "i1", "u1", "u2", "i4", "i8", "u8"))
float32, float64, void = np.dtype("f4"), np.dtype("f8"), None


class Array(NamedTuple):
    """C-contiguous."""

    dtype: np.dtype
    ndim: int
    is_written: bool


class Several(NamedTuple):
    dtype: np.dtype
    length: int


class Pointer(NamedTuple):
    dtype: np.dtype


type Type = np.dtype | Array | Several | Pointer | None  # A structured dtype is a record, held by its address.


class Emitter(NamedTuple):
    """A function whose code `emit` writes. With no `arguments`, it takes one array, and `emit` gets its address."""

    result: Type
    arguments: Sequence[Type] | None
    emit: "Callable[[ir.IRBuilder, list[ir.Value]], ir.Value | list[ir.Value] | None]"
