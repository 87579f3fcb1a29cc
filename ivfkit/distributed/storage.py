"""Rows spread over workers, behind the interface that the one index and searcher are written against."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arrays import Array, Longs, to_host
from ivfkit.backend.base import Backend
from ivfkit.backend.signs import PROVEN
from ivfkit.distributed.blocks import Block, Opaque
from ivfkit.distributed.shard import Filter
from ivfkit.distributed.shards import Shards, Upload
from ivfkit.metadata.columns import Columns, scattered
from ivfkit.metadata.conditions import Condition
from ivfkit.storage.base import Addition, Fit, RowSet, Storage
from ivfkit.storage.partition import Move


class BlockRows:
    """Rows to add: blocks of a Dask array, or pieces of a local one."""

    array = np.zeros(0)  # As `Rows.array` does, says where results go: to the host.

    def __init__(self, count: int, blocks: list[Block]) -> None:
        self.count, self.blocks = count, blocks


class ShardedRows(RowSet):
    def __init__(self, shards: Shards, allowed: Upload | None = None, conditions: tuple[Condition, ...] = ()) -> None:
        """With no filter, this is the step that finishes the edition."""
        narrowing = Filter(uuid.uuid4().hex, Opaque(conditions)) if allowed or conditions else None
        self._shards, self._conditions, self._filter = shards, conditions, (narrowing, allowed)
        censuses = shards.each("census", *self._filter) if narrowing else shards.each("finish")
        eligible, radii = map(np.array, zip(*censuses, strict=True))
        self.shard_counts = eligible.sum(axis=1)
        super().__init__(shards.partition, eligible.sum(axis=0), radii.max(axis=0))

    def matching(self, condition: Condition) -> ShardedRows:
        return ShardedRows(self._shards, self._filter[1], (*self._conditions, condition))

    def ids(self) -> Longs:
        return np.concatenate(self._shards.each("ids", *self._filter))

    def scan(self, queries: Array, probes: Array | None, keys: Array, ids: Array, sigmas: float = PROVEN) -> Array:
        k, shards = keys.shape[1], self._shards
        cells = None if probes is None else Upload(probes.astype(np.min_scalar_type(-self.partition.nlist)))
        found = shards.each("scan", *self._filter, Upload(queries), cells, keys[:, -1].copy(), k, sigmas)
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

    def __init__(self, shards: Shards) -> None:
        """Of an edition whose rows are all in place."""
        self.partition, self.shards, self.all_rows = shards.partition, shards, ShardedRows(shards)
        self.count = self.all_rows.count

    def allowing(self, ids: Longs) -> RowSet:
        return ShardedRows(self.shards, Upload(ids))

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> None:
        return None

    def holds_any(self, ids: Longs) -> bool:
        return bool((self.cells_of(ids) >= 0).any())

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        return np.max(self.shards.each("cells_of", Upload(ids)), axis=0)

    def fetch(self, ids: np.ndarray) -> Array:
        rows = np.empty((len(ids), self.partition.dim), np.float32)
        for here, found in self.shards.each("fetch", Upload(ids)):
            rows[here] = found
        return rows

    def columns_of(self, ids: Longs) -> Columns:
        return scattered(len(ids), self.shards.each("columns_of", Upload(ids)))

    def sample_ids(self, rate: float, seed: int) -> np.ndarray:
        return np.sort(np.concatenate(self.shards.each("sample_ids", rate, seed)))

    def on_sample(self, train: Callable[[Backend, Array], Array], rate: float, seed: int) -> Array:
        shards = self.shards
        shards.each("release")  # Finds any shard that must be opened again.
        samples = [shards.submit(number, "sample", rate, seed) for number in range(len(shards))]
        return shards.gather([shards.client.submit(train_on, shards.device, train, *samples, pure=False)])[0]

    def fit(self) -> Fit:
        return Fit.total(self.shards.each("fit"))

    def square_sum(self, ids: Longs) -> float:
        return float(sum(self.shards.each("square_sum", Upload(ids))))

    def spread_sums(self) -> Longs:
        return np.sum(self.shards.each("spread_sums"), axis=0)

    def recalling(self, earlier: Storage) -> Storage:
        return earlier

    def _followed_by(self, shards: Shards, added: np.ndarray | int = 0) -> ShardedStorage:
        """A shard that has neither gained nor lost a row is still as it was saved."""
        storage = ShardedStorage(shards)
        is_same = (storage.all_rows.shard_counts == self.all_rows.shard_counts) & (added == 0)
        shards.origins = [origin if same else None for origin, same in zip(self.shards.origins, is_same, strict=True)]
        return storage

    def reclaimed(self) -> ShardedStorage:
        shards = self.shards.next_edition()
        shards.each("reclaim")
        return self._followed_by(shards)

    def changed(self, removed: Longs | None, addition: Addition | None, progress: bool | None) -> ShardedStorage:
        shards = self.shards.next_edition()
        if removed is not None:
            shards.each("remove", Upload(removed))
        if addition is None:
            return self._followed_by(shards)
        rows, ids, columns = addition
        assert isinstance(rows, BlockRows)
        numbers = [ids[block.span] for block in rows.blocks]
        return self._followed_by(shards, add_blocks(shards, self.all_rows.shard_counts, rows.blocks, numbers, columns))

    def relabelled(self, ids: Longs, columns: Columns) -> ShardedStorage:
        shards = self.shards.next_edition()
        shards.each("relabel", Upload(ids), Opaque(columns))
        return ShardedStorage(shards)

    def refiled(self, move: Move, progress: bool | None) -> ShardedStorage:
        shards = self.shards.next_edition(move.partition)
        shards.each("refile", move.partition.host_centroids)
        return ShardedStorage(shards)


def add_blocks(
    shards: Shards, held: np.ndarray, blocks: list[Block], ids: Sequence[object], columns: Columns
) -> np.ndarray:
    """Add each block, under its own ids, to the shard with the fewest rows. Returns how many each shard got."""
    counts, tasks = held.copy(), []
    for (rows, span), block_ids in zip(blocks, ids, strict=True):
        number = int(counts.argmin())
        counts[number] += span.stop - span.start
        where = {"workers": [shards.workers[number]], "allow_other_workers": True}
        rows = shards.client.compute(rows, **where) if hasattr(rows, "dask") else shards.sent(Upload(rows), number)
        own = {name: column.take(np.arange(span.start, span.stop)).portable() for name, column in columns.items()}
        tasks.append(shards.submit(number, "add", rows, span.start, block_ids, Opaque(own)))
    shards.gather(tasks)
    return counts - held
