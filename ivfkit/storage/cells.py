"""Where the cells' codes lie: each cell a run of blocks, with spare room behind it.

    | cell 0 ... spare | (abandoned) | cell 2 ..... spare | cell 1 ....... spare | free tail |

A full cell is copied to the tail, and older versions go on reading it where it was. When the tail runs out,
every cell is copied into new blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Ints
from ivfkit._core.spans import batches
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import Codec
from ivfkit.backend.table import BLOCK_ROWS, SPARE_BLOCKS, Blocks, blocks_for, mask_length, run_offsets

_SPARE_SHARE = 12
_MOVED_SPARE_SHARE = 4
_TAIL_SHARE = 32


class CellLayout(NamedTuple):
    blocks: Blocks
    starts: Ints  # In blocks, like the next two.
    room: Ints
    tail: int

    @classmethod
    def empty(cls, backend: Backend, codec: Codec, cells: int, dim: int) -> CellLayout:
        none = np.zeros(cells, np.int32)
        return cls(Blocks.empty(backend.xp, codec, 0, dim), none, none, 0)

    @property
    def mask_length(self) -> int:
        return mask_length(len(self.blocks.codes))

    def _moves_from(self, earlier: CellLayout, held: Ints) -> np.ndarray:
        """The blocks that have moved: where each was, and where it is."""
        (moved,) = ((self.starts != earlier.starts) | (self.blocks is not earlier.blocks)).nonzero()
        used = blocks_for(held[moved])
        return np.array([np.repeat(each.starts[moved], used) for each in (earlier, self)]) + run_offsets(used)

    def carried(self, earlier: CellLayout, held: Ints, array: np.ndarray, fill: int) -> np.ndarray:
        """A host array that follows the blocks. Unless those are new, it is written where no earlier value looks."""
        old, (source, target) = array.reshape(earlier.mask_length, -1), self._moves_from(earlier, held)
        new = old if self.blocks is earlier.blocks else np.full((self.mask_length, old.shape[1]), fill, array.dtype)
        new[target] = old[source]
        return new.ravel()

    def positions(self, cells: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.starts[cells] * BLOCK_ROWS + places

    def with_room(self, backend: Backend, dim: int, held: Ints, sizes: Ints) -> CellLayout:
        """With room for `sizes` rows in the cells, which hold `held`."""
        blocks, tail, sizes = self.blocks, self.tail, sizes.astype(np.int64)
        (moving,) = (sizes > self.room * BLOCK_ROWS).nonzero()
        room = blocks_for(sizes[moving] + sizes[moving] // _MOVED_SPARE_SHARE)
        if tail + room.sum() > len(blocks.codes) - SPARE_BLOCKS:
            moving, room, tail = np.arange(len(sizes)), blocks_for(sizes + sizes // _SPARE_SHARE), 0
            spare = room.sum() // _TAIL_SHARE + min(np.count_nonzero(room == 0), room.sum())  # Also for empty cells.
            blocks = Blocks.empty(backend.xp, blocks.codec, int(room.sum() + spare), dim)
        layout = CellLayout(blocks, self.starts.copy(), self.room.copy(), tail + int(room.sum()))
        layout.starts[moving], layout.room[moving] = tail + np.cumsum(room) - room, room

        moves = layout._moves_from(self, held)
        for part in batches(backend, moves.shape[1], 32 * blocks.codes[0].nbytes):  # Small enough to stay in cache.
            source, target = backend.asarray(moves[:, part])
            for old, new in zip(self.blocks.arrays, blocks.arrays, strict=True):
                assert old is not None and new is not None
                new.reshape(len(blocks.codes), -1)[target] = old.reshape(len(self.blocks.codes), -1)[source]
        return layout
