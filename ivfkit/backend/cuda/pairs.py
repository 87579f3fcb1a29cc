"""A batch's working memory, which kernels/pairs.cuh describes, and the launch of the tile over it."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array, address
from ivfkit.backend.cuda.launch import MOST_SHARED_BYTES, Kernels
from ivfkit.backend.cuda.source import Tile, constant
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import Table, blocks_for

_ADDRESSED = ("words", "terms", "bounds", "probes", "firsts", "ends", "counts", "members", "tiles")
# `struct Pairs`
_DESCRIPTOR = np.dtype(
    [("addresses", np.int64, len(_ADDRESSED)), ("sizes", np.int32, 4), ("sigmas", np.float32)], align=True
)
_TERMS_BYTES = 16
_ALIGNMENT = 256
_BLOCKS_TO_FILL_A_GPU = 1024
_LONGEST_SPAN = 256  # Blocks of rows for one block of threads. Offsets within it must fit 32 bits.


def pool_bytes(k: int) -> int:
    """Room in which one query's best k are selected."""
    return 12 * (2 * k + constant("MOST_OFFERS"))


def _fits_in_shared_memory(k: int) -> bool:
    return constant("SHARED_BYTES") + pool_bytes(k) <= MOST_SHARED_BYTES


class Shape(NamedTuple):
    """What the memory for a query depends on, and how it is screened."""

    tile: Tile
    dim: int
    stride: int  # The most blocks in its cells.
    width: int = 1
    cells: int = 0  # None are listed if every query scans the table's only cell.
    pooled: int = 0  # The largest number to be selected for it.
    extra_floats: int = 0
    sigmas: float = PROVEN

    def parts(self, queries: int) -> dict[str, int]:
        """The bytes of each."""
        pairs = queries * self.width
        sizes = {"words": 4 * pairs * self.tile.coded_words(self.dim), "terms": _TERMS_BYTES * pairs}
        sizes |= {"bounds": 4 * queries * self.stride, "extra": 4 * queries * self.extra_floats}
        sizes |= {"cuts": 0 if self.tile.codec.is_proven else 16 * queries}
        if self.cells:
            sizes |= {"probes": 8 * pairs, "firsts": 4 * pairs, "ends": 4 * queries, "counts": 4 * (self.cells + 1)}
            sizes |= {"members": 4 * self.cells * queries, "tiles": 8 * self.most_tiles(queries)}
        return sizes | {"pools": 0 if _fits_in_shared_memory(self.pooled) else queries * pool_bytes(self.pooled)}

    def most_tiles(self, queries: int) -> int:
        pairs = queries * self.width
        return min(pairs, pairs // self.tile.queries + self.cells) if self.cells else -(-pairs // self.tile.queries)

    @property
    def query_bytes(self) -> int:
        return _layout(self, 2, 1)[1] - _layout(self, 1, 1)[1]


@lru_cache(256)
def _layout(shape: Shape, queries: int, alignment: int, *omitted: str) -> tuple[dict[str, slice], int]:
    sizes = {name: size for name, size in shape.parts(queries).items() if name not in omitted}
    starts = [0, *accumulate(-(-size // alignment) * alignment for size in sizes.values())]
    return {name: slice(start, start + sizes[name]) for name, start in zip(sizes, starts, strict=False)}, starts[-1]


class Pairs:
    """All of it is one allocation, apart from any part given in `elsewhere`."""

    def __init__(self, kernels: Kernels, shape: Shape, queries: int, **elsewhere: Array) -> None:
        self._kernels, self.shape, self.queries, self._elsewhere = kernels, shape, queries, elsewhere
        self._places, total = _layout(shape, queries, _ALIGNMENT, *elsewhere)
        self._memory = kernels.xp.empty(total, np.uint8)
        first = self._memory.data.ptr
        addresses = {name: first + place.start for name, place in self._places.items()}
        addresses |= {name: address(array) for name, array in elsewhere.items()}
        sizes = (queries, shape.width, shape.tile.coded_words(shape.dim), shape.stride)
        fields = ([addresses.get(name, 0) for name in _ADDRESSED], sizes, shape.sigmas)
        self.argument = np.array([fields], _DESCRIPTOR).view(f"V{_DESCRIPTOR.itemsize}")

    def part(self, name: str, dtype: type) -> Array:
        return self._memory[self._places[name]].view(dtype)

    def pool(self, k: int) -> tuple[Array | None, int]:
        """Where a kernel selects k: the `pools` to pass it, and the shared memory to add."""
        return (None, pool_bytes(k)) if _fits_in_shared_memory(k) else (self.part("pools", np.int64), 0)

    def bound_blocks(self, table: Table) -> None:
        """Long cells are cut into spans, and so are all cells if there are too few tiles to fill the GPU."""
        tiles, stage = self.shape.most_tiles(self.queries), constant("STAGE_BLOCKS")
        longest = int(blocks_for(table.largest_sizes[0]))
        span = min(-(-longest * tiles // (_BLOCKS_TO_FILL_A_GPU * stage)) * stage, _LONGEST_SPAN)
        if span:
            splits, added = -(-longest // span), self.shape.tile.shared_bytes
            self._kernels.launch("bound_blocks", tiles * splits, table, self, splits, span, added_bytes=added)
