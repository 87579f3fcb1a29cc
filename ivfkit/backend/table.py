"""The one structure that kernels read: cells of coded rows, beside the rows themselves.

A cell is a run of blocks of 16 positions. Word w of position p is `codes[p // 16, w, p % 16]`:

    words 0 .. W-1   the residual, row - origin, as its codec holds it: four bytes of code + 128 a word, or one float
    word  W          scale of the codes
    word  W + 1      upper bound on |residual - scale * codes|
    word  W + 2      upper bound on |scale * codes|

Signs have a layout of their own, in signs.py.

Every CPU and GPU writes the same bits. The scale is the least that keeps each code within 127, and that keeps
each half of a run, the first or the last two bytes of each of 16 words, within a length of 240.

`bases[p]` is the row's own share of a distance.
`slots[p]` leads to the row, which lives at row `slot % 64` of `pages[slot // 64]`.

Tables of several versions share these arrays, and a change writes to them while older ones are being searched. So a
position counts only if it is within its cell's size. It must also not be hidden, by a removal or a filter: that is
bit `p % 16` of `hidden[p // 16]`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ivfkit._core import rounding
from ivfkit._core.arrays import Array, Floats, Ints, Longs, Namespace, address
from ivfkit._core.cached import cached
from ivfkit._core.row_types import RowType
from ivfkit.backend.codecs import Codec

BLOCK_ROWS = 16
PAGE_ROWS = 64
RUN_WORDS = 16
LONGEST_HALF_RUN = 240
SPARE_BLOCKS = 1  # A wide tile may read, and ignore, this far past the last cell.
_CACHE_LINE = 64

# Mirrored by `struct Table` in kernels/table.cuh.
DESCRIPTOR = np.dtype(
    [(name, np.int64) for name in ("origins", "starts", "sizes", "eligible")]
    + [(name, np.int64) for name in ("codes", "bases", "slots", "hidden", "pages", "norms", "ids", "frame")]
    + [(name, np.int64) for name in ("more", "guard", "admitted")]
    + [(name, np.int32) for name in ("cells", "dim", "words", "codec", "key", "block_bytes", "row_type", "slot_count")]
    + [(name, np.float32) for name in ("margin", "length_floor")],
    align=True,
)


def blocks_for[Count: (int, np.ndarray)](rows: Count) -> Count:
    return (rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS


class PageGuard(Protocol):
    """Of a mapped file, whose bytes must be checked before they are used. Only the CPU reads through one."""

    address: int

    def check_items(self, array: np.ndarray, numbers: np.ndarray) -> None: ...

    def checked(self, array: np.ndarray) -> np.ndarray: ...

    def raise_if_damaged(self) -> None: ...


@dataclass(frozen=True, eq=False)
class RowSource:
    """Where survivors are read. A page is any memory that the device can address."""

    row_type: RowType
    pages: Longs
    norms: Floats | None  # By slot: divides each row before use.
    ids: Longs  # By slot.
    slabs: tuple[Array, ...]  # The memory behind `pages`.
    guard: PageGuard | None = None  # For one mapped slab, with its ids and norms.

    def check(self, slots: np.ndarray) -> None:
        if self.guard:
            for array in (*self.slabs, self.ids, self.norms):
                if array is not None:
                    self.guard.check_items(array, slots)

    @cached
    def addresses(self) -> tuple[int, ...]:
        return tuple(map(address, (self.pages, self.norms, self.ids)))


@dataclass(frozen=True, eq=False)
class Blocks:
    codec: Codec
    codes: Ints  # (blocks, words and scalars, 16)
    bases: Floats  # By position, like the next.
    slots: Ints | None
    admitted: np.ndarray | None = None  # If they are mapped: a byte for each cell, set once it has been checked.

    @classmethod
    def empty(cls, xp: Namespace, codec: Codec, count: int, dim: int) -> Blocks:
        count += SPARE_BLOCKS
        codes = aligned_zeros(xp, (count, codec.block_words(dim), BLOCK_ROWS), np.dtype(np.int32))
        bases, slots = xp.full(count * BLOCK_ROWS, np.inf, np.float32), xp.zeros(count * BLOCK_ROWS, np.int32)
        return cls(codec, codes, bases, slots)

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.codes, self.bases, self.slots

    @cached
    def addresses(self) -> tuple[int, ...]:
        return tuple(map(address, self.arrays))


class CellSpans(NamedTuple):
    """Where the cells lie. The first three are on the device, and may be left out for kernels that do not read them."""

    starts: Ints | None  # First block.
    sizes: Ints | None  # Positions in use.
    eligible: Ints | None  # Rows that a search may return, in this layer and all that are searched with it.
    host_sizes: np.ndarray


@dataclass(frozen=True, eq=False)
class Table:
    key: int  # From `_core/metrics.py`.
    origins: Floats  # (cells, dim)
    spans: CellSpans
    blocks: Blocks
    source: RowSource | None
    frame: Floats | None = None  # For signs.
    hidden: Array | None = None  # uint16, of `mask_length`
    more: Table | None = None  # Another layer of the same cells, which is scanned after this one.

    @property
    def layers(self) -> tuple[Table, ...]:
        return (self, *self.more.layers) if self.more else (self,)

    def raise_if_damaged(self) -> None:
        if self.source and self.source.guard:
            self.source.guard.raise_if_damaged()
        if self.more:
            self.more.raise_if_damaged()

    @property
    def dim(self) -> int:
        return int(self.origins.shape[1])

    @property
    def cells(self) -> int:
        return len(self.origins)

    @cached
    def typical_cell_size(self) -> float:
        """The size of the cell that a random row is in."""
        sizes = self.spans.host_sizes.astype(np.float64)
        return float(sizes.dot(sizes) / max(sizes.sum(), 1))

    @cached
    def largest_sizes(self) -> np.ndarray:
        """Entry p - 1 is the most rows that p cells hold."""
        return np.cumsum(np.sort(self.spans.host_sizes)[::-1])

    @cached
    def descriptor(self) -> np.ndarray:
        """The table as one host record of addresses and sizes."""
        dim, codec, source = self.dim, self.blocks.codec, self.source
        addresses = (*map(address, (self.origins, *self.spans[:3])), *self.blocks.addresses, address(self.hidden))
        addresses += (*(source.addresses if source else (0, 0, 0)), address(self.frame))
        addresses += (self.more.descriptor_address if self.more else 0,)
        addresses += (source.guard.address if source and source.guard else 0, address(self.blocks.admitted))
        block_bytes = codec.block_words(dim) * BLOCK_ROWS * 4
        shape = (self.cells, dim, codec.words(dim), codec.number, self.key, block_bytes)
        margins = (rounding.relative_margin(dim), rounding.length_floor(dim))
        rows = (source.row_type, len(source.ids)) if source else (0, 0)
        return np.array([(*addresses, *shape, *rows, *margins)], DESCRIPTOR)

    @cached
    def argument(self) -> np.ndarray:
        """As kernels take it."""
        return self.descriptor.view(f"V{DESCRIPTOR.itemsize}")

    @cached
    def descriptor_address(self) -> int:
        return address(self.descriptor)


def mask_length(blocks: int) -> int:
    """So that 64 bits can be read from any block on."""
    return (blocks + 7) & -4


def aligned_zeros(xp: Namespace, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = xp.zeros(size + _CACHE_LINE, np.uint8)
    start = -address(memory) % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def page_addresses(rows: Array) -> Longs:
    first = address(rows)
    return np.arange(first, first + rows.nbytes, PAGE_ROWS * rows.shape[1] * rows.dtype.itemsize, dtype=np.int64)


def run_offsets(counts: np.ndarray) -> np.ndarray:
    """0, 1, .. counts[0] - 1, then 0, 1, .. counts[1] - 1, and so on."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
