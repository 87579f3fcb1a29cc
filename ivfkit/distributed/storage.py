"""Rows spread over workers, behind the interface that the one index and searcher are written against."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arrays import Array, Longs, to_host
from ivfkit.backend.base import Backend
from ivfkit.backend.signs import PROVEN
from ivfkit.distributed.blocks import Block
from ivfkit.distributed.shards import Shards
from ivfkit.storage.base import Fit, NewRows, RowSet, Storage
from ivfkit.storage.partition import Partition


class Batch:
    """Rows to add: blocks of a Dask array, or pieces of a local one."""

    array = np.zeros(0)  # As `Rows.array` does, says where results go: to the host.

    def __init__(self, count: int, blocks: list[Block]) -> None:
        self.count, self.blocks = count, blocks


class ShardedRows(RowSet):
    def __init__(self, partition: Partition, shards: Shards, allowed: Longs | None) -> None:
        """With no filter, this is the step that finishes the edition."""
        self._shards = shards
        self._filter = (None, None) if allowed is None else (uuid.uuid4().hex, shards.upload(allowed))
        censuses = shards.each("finish") if allowed is None else shards.each("census", *self._filter)
        eligible, radii = map(np.array, zip(*censuses, strict=True))
        self.shard_counts = eligible.sum(axis=1)
        super().__init__(partition, eligible.sum(axis=0), radii.max(axis=0))

    def scan(self, queries: Array, probes: Array | None, keys: Array, ids: Array, sigmas: float = PROVEN) -> Array:
        k, shards = keys.shape[1], self._shards
        cells = None if probes is None else shards.upload(probes.astype(np.min_scalar_type(-self.partition.nlist)))
        found = shards.each("scan", *self._filter, shards.upload(queries), cells, keys[:, -1].copy(), k, sigmas)
        held = [(keys, ids)] if (ids[:, 0] >= 0).any() else []
        all_keys, all_ids = (np.hstack([part[field] for part in held + found]) for field in (0, 1))
        if all_keys.shape[1] > k:
            order = np.lexsort((all_ids.view(np.uint64), all_keys), axis=1)[:, :k]
            all_keys, all_ids = np.take_along_axis(all_keys, order, 1), np.take_along_axis(all_ids, order, 1)
        keys[:], ids[:] = all_keys, all_ids
        return np.sum([part[2] for part in found], axis=0)


def train_on(
    device: str, train: Callable[[Backend, Array], Array], *samples: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """A task: train on numbered rows, in the order of their numbers."""
    numbers, rows = map(np.concatenate, zip(*samples, strict=True))
    backend = backends.select(device, rows.shape[1])
    with backend.activate():
        return to_host(train(backend, backend.asarray(rows[np.argsort(numbers)])))


class ShardedStorage:
    """See `ivfkit.storage.base.Storage`."""

    def __init__(self, partition: Partition, shards: Shards) -> None:
        """Of an edition whose rows are all in place."""
        self.partition, self.shards, self.all_rows = partition, shards, ShardedRows(partition, shards, None)
        self.count = self.all_rows.count

    def allowing(self, ids: Longs) -> RowSet:
        return ShardedRows(self.partition, self.shards, ids)

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> None:
        return None

    def holds_any(self, ids: Longs) -> bool:
        return bool((self.cells_of(ids) >= 0).any())

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        return np.max(self.shards.each("cells_of", self.shards.upload(ids)), axis=0)

    def fetch(self, ids: np.ndarray) -> Array:
        rows = np.empty((len(ids), self.partition.dim), np.float32)
        for here, found in self.shards.each("fetch", self.shards.upload(ids)):
            rows[here] = found
        return rows

    def sample_ids(self, rate: float, seed: int) -> np.ndarray:
        return np.sort(np.concatenate(self.shards.each("sample_ids", rate, seed)))

    def on_sample(self, train: Callable[[Backend, Array], Array], rate: float, seed: int) -> Array:
        shards = self.shards
        samples = [shards.submit(number, "sample", rate, seed) for number in range(len(shards))]
        return shards.gather([shards.client.submit(train_on, shards.device, train, *samples, pure=False)])[0]

    def fit(self) -> Fit:
        sizes, distances, squares = zip(*self.shards.each("fit"), strict=True)
        return Fit(np.sum(sizes, axis=0), sum(distances), sum(squares))

    def square_sum(self, ids: Longs) -> float:
        return float(sum(self.shards.each("square_sum", self.shards.upload(ids))))

    def spread_sums(self) -> Longs:
        return np.sum(self.shards.each("spread_sums"), axis=0)

    def recalling(self, earlier: Storage) -> Storage:
        return earlier

    def reclaimed(self) -> ShardedStorage:
        shards = self.shards.next_edition()
        shards.each("reclaim")
        return ShardedStorage(self.partition, shards)

    def changed(self, removed: Longs | None, rows: NewRows | None, ids: Longs, progress: bool | None) -> ShardedStorage:
        shards = self.shards.next_edition()
        if removed is not None:
            shards.each("remove", shards.upload(removed))
        if rows is not None:
            assert isinstance(rows, Batch)
            add_blocks(shards, self.all_rows.shard_counts, rows.blocks, [ids[block.span] for block in rows.blocks])
        return ShardedStorage(self.partition, shards)

    def refiled(self, partition: Partition, progress: bool | None) -> ShardedStorage:
        shards = self.shards.next_edition()
        shards.each("refile", partition.host_centroids)
        return ShardedStorage(partition, shards)


def add_blocks(shards: Shards, held: np.ndarray, blocks: list[Block], ids: Sequence[object]) -> None:
    """Add each block, under its own ids, to the shard with the fewest rows."""
    counts, tasks = held.copy(), []
    for (rows, span), block_ids in zip(blocks, ids, strict=True):
        number = int(counts.argmin())
        counts[number] += span.stop - span.start
        where = {"workers": [shards.workers[number]], "allow_other_workers": True}
        rows = shards.client.compute(rows, **where) if hasattr(rows, "dask") else shards.upload(rows, number)
        tasks.append(shards.submit(number, "add", rows, span.start, block_ids))
    shards.gather(tasks)
