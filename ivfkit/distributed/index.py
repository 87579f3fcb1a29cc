"""The sharded index: `IVFIndex` over sharded storage, saved as a folder."""

import os
from typing import NoReturn

from numpy.typing import ArrayLike

from ivfkit._core.arrays import is_dask_array, to_host
from ivfkit._core.spans import batch_length, spans
from ivfkit.distributed import folder as folders
from ivfkit.distributed.blocks import Block, blocks_of, row_blocks
from ivfkit.distributed.storage import BlockRows, ShardedStorage
from ivfkit.index.ivf_index import IVFIndex
from ivfkit.index.root import Prepare
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows

_SMALLEST_PIECE = 1024


def _storage_of(state: IndexState) -> ShardedStorage:
    assert isinstance(state.storage, ShardedStorage)
    return state.storage


class ShardedIndex(IVFIndex):
    """An `IVFIndex` whose rows live on Dask workers. Make one with `ivfkit.distributed.build` or `load`.

    `add` and `upsert` also take Dask arrays. A lost worker's shard is opened again from the last save if it
    has not changed since. Otherwise calls raise `LostWorkerError`.
    """

    @property
    def _storage(self) -> ShardedStorage:
        return _storage_of(self._state)

    @property
    def device(self) -> str:
        """What each worker was asked to use."""
        return self._storage.shards.device

    @property
    def shard_sizes(self) -> list[int]:
        """The number of rows in each shard."""
        return list(self._storage.all_rows.shard_counts.tolist())

    def _change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        outcome = super()._change(prepare)
        self._storage.shards.release_old_editions()
        return outcome

    def _new_rows(self, x: ArrayLike) -> BlockRows:
        if is_dask_array(x):
            array = row_blocks(x)
            if array.shape[1] != self.dim:
                raise ValueError(f"x must have {self.dim} dimensions, not {array.shape[1]}")
            return BlockRows(array.shape[0], blocks_of(array))
        rows = Rows(x, "x", self.dim)
        share = max(-(-rows.count // len(self._storage.shards)), _SMALLEST_PIECE)
        parts = spans(rows.count, min(share, batch_length(self._backend, 4 * self.dim)))
        return BlockRows(rows.count, [Block(to_host(rows.array[part]), part) for part in parts])

    def save(self, path: str | os.PathLike[str], *, folder: bool = True) -> None:
        """Write the index as a folder, which `ivfkit.open`, `ivfkit.load` and `ivfkit.distributed.load` can read.

        Args:
            path: A folder that the client and every worker can reach. Any index there is replaced, and survives if
                the save fails.
            folder: Accepted without effect: a sharded index is always saved as a folder.

        Raises:
            OSError: The client cannot see what a worker wrote, or another program keeps the folder open for writing.
        """
        state = self._state
        folders.write(state, _storage_of(state), path)

    def to(self, device: str) -> NoReturn:
        """Always raises `TypeError`. To copy a sharded index, save it and load it again."""
        raise TypeError("a sharded index cannot be copied or pickled; save it, and use ivfkit.distributed.load")

    def __getstate__(self) -> NoReturn:
        self.to(self.device)
