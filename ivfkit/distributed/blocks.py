"""Dask arrays as runs of whole rows."""

from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from ivfkit._core.arrays import Array
from ivfkit.inputs.rows import Rows


class Opaque[Hidden]:
    """Hides a value from Dask, which would search it for tasks and rebuild its tuples."""

    def __init__(self, value: Hidden) -> None:
        self.value = value


class Block(NamedTuple):
    rows: Delayed | Array
    span: slice


def row_blocks(array: da.Array) -> da.Array:
    """The array with known chunk sizes, and with each chunk as wide as it is."""
    if array.ndim != 2:
        raise ValueError(f"x must have shape (rows, dimensions), not {array.shape}")
    if np.isnan(array.shape).any():
        array = array.copy().compute_chunk_sizes()
    return array.rechunk({1: -1}) if array.numblocks[1] > 1 else array


def blocks_of(array: da.Array) -> list[Block]:
    """Those of `row_blocks(array)` that hold a row."""
    ends = np.cumsum(array.chunks[0]).tolist()
    pieces = zip(array.to_delayed().ravel(), array.chunks[0], ends, strict=True)
    return [Block(rows, slice(end - size, end)) for rows, size, end in pieces if size]


def rows_at(block: Array, first_row: int, dim: int | None = None) -> Rows:
    rows = Rows(block, "x", dim)
    rows.first_row = first_row
    return rows
