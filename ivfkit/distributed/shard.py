"""One worker's share of an index. It is a Dask actor only so that Dask neither spills nor moves it.

A shard keeps its storage in numbered editions, and every call names the one it means. A change prepares a new
edition on every shard, and takes effect only when the client starts to name that one.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import distributed
import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.packing import no_results
from ivfkit.distributed.blocks import Opaque, rows_at
from ivfkit.distributed.origins import Origin, contents_at
from ivfkit.distributed.waiting import lost_shard
from ivfkit.metadata.columns import Columns
from ivfkit.metadata.conditions import Condition
from ivfkit.persistence.folder import Folder
from ivfkit.storage.base import Addition, Fit, RowSet
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.partition import Move, Partition

ACTOR_PREFIX = "ivfkit-shard-"
_FILTERS_KEPT = 16


@dataclass(frozen=True)
class Edition:
    number: int
    parent: int  # The edition that it starts as.
    in_use: frozenset[int]  # All that the client could still name, among those below `issued`.
    issued: int


@dataclass(frozen=True)
class ShardAddress:
    name: str
    number: int
    worker: str


@dataclass(frozen=True)
class Filter:
    name: str  # Under which a shard may keep its rows.
    conditions: Opaque[tuple[Condition, ...]]


def call(address: ShardAddress, edition: Edition, method: str, *arguments: object) -> object:
    """The task that runs on a shard's worker."""
    shard = distributed.get_worker().state.actors.get(ACTOR_PREFIX + address.name)
    # Dask makes a lost actor again, empty, if a worker returns at the same address.
    if shard is None or not (method == "open" or edition.number in shard.editions or edition.parent in shard.editions):
        raise lost_shard(address.number, address.worker)
    shard.forget_all_but(edition)
    with shard.backend.activate():
        return getattr(shard, method)(
            edition, *(each.value if isinstance(each, Opaque) else each for each in arguments)
        )


class IndexShard:
    def __init__(self, device: str) -> None:
        self._device, self.backend = device, backends.select(device)
        self.editions: dict[int, LocalStorage] = {}
        self._filtered: dict[tuple[int, str], RowSet] = {}
        self._writing, self._latest_written = threading.Lock(), 0

    def forget_all_but(self, edition: Edition) -> None:
        for number in list(self.editions):
            if number < edition.issued and number not in edition.in_use:
                self.editions.pop(number, None)
        self._filtered = {key: rows for key, rows in list(self._filtered.items()) if key[0] in self.editions}

    def release(self, edition: Edition) -> None:
        """A call made only because each one starts by forgetting."""

    def _change(self, edition: Edition, step: Callable[[LocalStorage], LocalStorage]) -> None:
        distributed.secede()  # Leaves the worker's thread to searches.
        with self._writing:
            if edition.number < self._latest_written:  # A task that was still queued when its change failed.
                raise RuntimeError("the change was abandoned")
            self._latest_written = edition.number
            storage = step(self.editions.get(edition.number) or self.editions[edition.parent])
            self.backend.finish()
            self.editions[edition.number] = storage

    def open(
        self, edition: Edition, centroids: Floats, metric: str, bits: int, origin: Origin | None, twins: list[int]
    ) -> None:
        """Start with any saved rows. Other editions that hold the same ones are its `twins`."""
        distributed.secede()
        measure = metric_named(metric)
        self.backend = backends.select(self._device, centroids.shape[1], measure.key, bits)
        partition = Partition(self.backend, self.backend.asarray(centroids), measure, bits)
        storage = LocalStorage.empty(partition)
        for contents in contents_at(origin, partition) if origin else ():
            storage = storage.with_contents(contents)
        self.backend.finish()
        self.editions |= dict.fromkeys([edition.number, *twins], storage)

    def refile(self, edition: Edition, centroids: Floats) -> None:
        values = self.backend.asarray(centroids)
        self._change(edition, lambda old: old.refiled(Move(old.partition, values), False))

    def remove(self, edition: Edition, ids: Longs) -> None:
        self._change(edition, lambda storage: storage.without(ids))

    def reclaim(self, edition: Edition) -> None:
        self._change(edition, LocalStorage.reclaimed)

    def add(
        self, edition: Edition, block: np.ndarray, first_row: int, ids: np.ndarray | range, columns: Columns
    ) -> None:
        numbers = np.arange(ids.start, ids.stop) if isinstance(ids, range) else np.array(to_host(ids), np.int64)
        self._change(
            edition,
            lambda old: old.with_rows(Addition(rows_at(block, first_row, old.partition.dim), numbers, columns), False),
        )

    def relabel(self, edition: Edition, ids: Longs, columns: Columns) -> None:
        self._change(edition, lambda storage: storage.relabelled(ids, columns))

    def finish(self, edition: Edition) -> tuple[np.ndarray, Floats]:
        """The last step of every change, which gives the edition's census."""
        self._change(edition, lambda storage: storage)
        return self.census(edition, None, None)

    def _rows(self, edition: Edition, narrowing: Filter | None, allowed: Longs | None) -> RowSet:
        storage = self.editions[edition.number]
        if narrowing is None:
            return storage.all_rows
        kept, key = dict(self._filtered), (edition.number, narrowing.name)
        if (rows := kept.pop(key, None)) is None:
            rows = storage.all_rows if allowed is None else storage.allowing(allowed)
            for condition in narrowing.conditions.value:
                rows = rows.matching(condition)
        self._filtered = dict([*kept.items(), (key, rows)][-_FILTERS_KEPT:])
        return rows

    def census(self, edition: Edition, narrowing: Filter | None, allowed: Longs | None) -> tuple[np.ndarray, Floats]:
        """Eligible rows and radius, by cell."""
        rows = self._rows(edition, narrowing, allowed)
        return rows.eligible, rows.radii

    def ids(self, edition: Edition, narrowing: Filter | None, allowed: Longs | None) -> Longs:
        return self._rows(edition, narrowing, allowed).ids()

    def scan(
        self, edition: Edition, narrowing: Filter | None, allowed: Longs | None, queries: Floats,
        probes: np.ndarray | None, limits: Floats, k: int, sigmas: float,
    ) -> tuple[np.ndarray, ...]:  # fmt: skip
        backend = self.backend
        keys, ids = no_results(backend, len(queries), k)
        keys[:] = backend.asarray(limits)[:, None]
        cells = None if probes is None else backend.asarray(probes.astype(np.int64))
        queries = backend.asarray(np.require(queries, requirements=["C", "A"]))
        scanned = self._rows(edition, narrowing, allowed).scan(queries, cells, keys, ids, sigmas)
        return to_host(keys), to_host(ids), to_host(scanned)

    def cells_of(self, edition: Edition, ids: Longs) -> Ints:
        return self.editions[edition.number].cells_of(ids)

    def fetch(self, edition: Edition, ids: Longs) -> tuple[np.ndarray, Floats]:
        """Which of the ids are here, and their rows."""
        here = np.flatnonzero(self.cells_of(edition, ids) >= 0)
        return here, to_host(self.editions[edition.number].fetch(ids[here]))

    def columns_of(self, edition: Edition, ids: Longs) -> tuple[np.ndarray, Columns]:
        here = np.flatnonzero(self.cells_of(edition, ids) >= 0)
        return here, self.editions[edition.number].columns_of(ids[here])

    def sample_ids(self, edition: Edition, rate: float, seed: int) -> Longs:
        return self.editions[edition.number].sample_ids(rate, seed)

    def sample(self, edition: Edition, rate: float, seed: int) -> tuple[Longs, Floats]:
        ids = self.sample_ids(edition, rate, seed)
        return ids, self.fetch(edition, ids)[1]

    def fit(self, edition: Edition) -> Fit:
        return self.editions[edition.number].fit()

    def square_sum(self, edition: Edition, ids: Longs) -> float:
        return self.editions[edition.number].square_sum(ids)

    def spread_sums(self, edition: Edition) -> Longs:
        return self.editions[edition.number].spread_sums()

    def save(self, edition: Edition, folder: str) -> str:
        """Write a segment, and return its name."""
        distributed.secede()
        storage = self.editions[edition.number]
        return Folder(folder).write_rows(storage.partition, [storage.contents_by_cell()], False)
