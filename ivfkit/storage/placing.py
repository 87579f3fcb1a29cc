"""Where new rows go within their cells: a counting sort, on the host."""

from typing import Any

import numpy as np
from numba import types

from ivfkit.backend.table import BLOCK_ROWS
from ivfkit.jit import entry, reads, writes


@entry(
    reads(types.int32), reads(types.int32), reads(types.int64), writes(types.int64), writes(types.int64),
    writes(types.int32, 2),
)  # fmt: skip
def _place(slots: Any, cells: Any, starts: Any, sizes: Any, next_free: Any, placed: Any) -> None:
    total = 0
    for cell in cells:
        next_free[cell] += 1
    for cell in range(len(sizes)):
        next_free[cell], total = total, total + next_free[cell]
    for row in range(len(cells)):
        cell = cells[row]
        at = next_free[cell]
        placed[0, at], placed[1, at], placed[2, at] = slots[row], cell, starts[cell] * BLOCK_ROWS + sizes[cell]
        placed[3, row], placed[4, row] = at, sizes[cell]
        next_free[cell], sizes[cell] = at + 1, sizes[cell] + 1


def place(slots: np.ndarray, cells: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Put rows after the `sizes` that their cells hold, which grow to match.

    Returns their slots, cells and positions in order of cell; then, in their own order, where each is
    in that order and its place in its cell.
    """
    placed = np.empty((5, len(slots)), np.int32)
    _place(slots, cells, starts, sizes, np.zeros(len(sizes), np.int64), placed)
    return placed[:3], placed[3], placed[4]
