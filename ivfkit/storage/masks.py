"""Masks of hidden positions, as `backend/table.py` describes them. They are made on the host, and never changed."""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Ints
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.cpu.simd import address_of, lowest_bit
from ivfkit.backend.cpu.stored import count_visible, visible_from
from ivfkit.backend.table import BLOCK_ROWS

ALL_HIDDEN = 0xFFFF
_NO_MASK = np.zeros(0, np.uint16)
_MASK, _INTS = reads(types.uint16), reads(types.int32)


@entry(writes(types.uint16), _INTS, types.boolean)
def _set_bits(mask: np.ndarray, positions: Ints, value: bool) -> None:
    for position in positions:
        mask[position >> 4] = mask[position >> 4] & ~(1 << (position & 15)) | value << (position & 15)


def marked(mask: np.ndarray, positions: np.ndarray, is_hidden: bool) -> np.ndarray:
    mask = mask.copy()
    _set_bits(mask, np.ascontiguousarray(positions, np.int32), is_hidden)
    return mask


def are_hidden(mask: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.asarray(mask[positions >> 4] >> (positions & 15) & 1 == 1)


@entry(_MASK, _INTS, _INTS, writes(types.int32))
def _count(mask: np.ndarray, starts: Ints, sizes: Ints, counts: Ints) -> None:
    for cell in range(len(sizes)):
        counts[cell] = count_visible(address_of(mask), starts[cell] * BLOCK_ROWS, np.int64(sizes[cell]))


def visible_counts(mask: np.ndarray, starts: Ints, sizes: Ints) -> Ints:
    counts = np.empty(len(sizes), np.int32)
    _count(mask, starts, sizes, counts)
    return counts


@entry(_MASK, _INTS, _INTS, writes(types.int32))
def _list(mask: np.ndarray, starts: Ints, sizes: Ints, positions: Ints) -> None:
    listed = 0
    for cell in range(len(sizes)):
        start = starts[cell] * BLOCK_ROWS
        for first in range(start, start + sizes[cell], 64):
            bits = visible_from(address_of(mask) if len(mask) else 0, first, start + sizes[cell] - first)
            while bits:
                positions[listed], listed, bits = first + lowest_bit(bits), listed + 1, bits & bits - 1


def visible_positions(mask: np.ndarray | None, starts: Ints, sizes: Ints, count: int) -> Ints:
    """All `count` of them, in order of cell."""
    positions = np.empty(count, np.int32)
    _list(_NO_MASK if mask is None else mask, starts, sizes, positions)
    return positions
