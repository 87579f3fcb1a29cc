"""An index's rows on one device.

The facts are the row store and `cell_of`. Cells, the id map and the free list are derived from
them, so a failed change is undone by restoring the facts and deriving the rest again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ivfkit import hashing
from ivfkit.arrays import Array
from ivfkit.backend.base import Backend
from ivfkit.inputs import Rows
from ivfkit.partition import Partition
from ivfkit.precision import check_rounding
from ivfkit.progress import Progress
from ivfkit.spans import spans
from ivfkit.storage.base import MAX_ROWS, Fit, Scope
from ivfkit.storage.cells import Cells
from ivfkit.storage.row_store import RowStore, extended
from ivfkit.storage.scopes import FilteredScope, WholeScope
from ivfkit.storage.slot_map import SlotMap
from ivfkit.undo import Undo

_FREE = -1
_COMPACT_PAST_SHARE = 6  # The store is copied once a sixth of it, and this many rows, are free.
_COMPACT_PAST_ROWS = 256


class LocalStorage:
    """See `ivfkit.storage.base.Storage`."""

    def __init__(self, partition: Partition) -> None:
        self.partition, self.backend = partition, partition.backend
        self.store = RowStore(self.backend, partition.dim, partition.metric.spherical)
        self.cell_of = np.zeros(0, np.int32)
        self._derive()

    def adopt(self, ids: np.ndarray, cells: np.ndarray, chunks: Iterable[Array]) -> None:
        """Add rows whose cells are known, to storage that no one else can see yet."""
        slots, done = self._reserve(len(ids)), 0
        for rows in chunks:
            part = slice(done, done := done + len(rows))
            self.store.write(slots[part], self.backend.asarray(rows), ids[part])
        self.cell_of[slots] = cells
        self._occupy(slots)
        self._publish()

    def _derive(self) -> None:
        used = self.used_slots()
        self._free = np.flatnonzero(self.cell_of == _FREE)[::-1].astype(np.int32)
        self._free_count = len(self._free)
        self._slot_map = SlotMap(self.store.host_ids, used)
        self._cells = Cells(self.partition)
        self._place_of = np.zeros(len(self.cell_of), np.int32)
        self._square_of = np.zeros(len(self.cell_of), np.float32)
        self._radii = np.zeros(self.partition.nlist, np.float32)
        self._file(used)
        self._publish()

    def _file(self, slots: np.ndarray) -> None:
        cells = self.cell_of[slots]
        self._place_of[slots], squares = self._cells.append(self.store.source, slots, cells)
        self._square_of[slots] = squares
        np.maximum.at(self._radii, cells, np.sqrt(squares))

    def _publish(self) -> None:
        self._whole = WholeScope(self.partition, self._cells.table(self.store.source), self.store, self._radii)
        self.count = self._whole.count

    def used_slots(self) -> np.ndarray:
        return np.flatnonzero(self.cell_of != _FREE).astype(np.int32)

    def contents(self) -> tuple[np.ndarray, np.ndarray, Iterator[Array]]:
        """What `adopt` takes."""
        slots = self.used_slots()
        return self.store.host_ids[slots], self.cell_of[slots], self._read_chunks(slots)

    def _read_chunks(self, slots: np.ndarray) -> Iterator[Array]:
        for part in spans(len(slots), self.backend.scratch_bytes // (32 * self.partition.dim)):
            yield self.store.read(slots[part])

    def _slots_of(self, ids: np.ndarray) -> np.ndarray:
        return self._slot_map.find(self.store.host_ids, ids)

    def scope(self, allowed: np.ndarray | None) -> Scope:
        if allowed is None:
            return self._whole
        slots = self._slots_of(allowed)
        slots = slots[slots >= 0]
        cells = self.cell_of[slots]
        return FilteredScope(self._whole, slots, cells, self._cells.positions(cells, self._place_of[slots]))

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        cells = self._slots_of(ids)
        present = cells >= 0
        cells[present] = self.cell_of[cells[present]]
        return cells

    def fetch(self, ids: np.ndarray) -> Array:
        return self.store.read(self._slots_of(ids))

    def sample_ids(self, rate: float, seed: int) -> np.ndarray:
        ids = self.store.host_ids
        return np.sort(ids[(hashing.uniform(ids, seed) < rate) & (self.cell_of != _FREE)])

    def on_sample(self, train: Callable[[Backend, Array], Array], rate: float, seed: int) -> Array:
        return train(self.backend, self.fetch(self.sample_ids(rate, seed)))

    def fit(self) -> Fit:
        squares = self._square_of[self.cell_of != _FREE].astype(np.float64)
        return Fit(self._whole.eligible, float(np.sqrt(squares).sum()), float(squares.sum()))

    def change(
        self, removed: np.ndarray, rows: Rows | None, ids: np.ndarray, undo: Undo, progress: bool | None
    ) -> None:
        if self.count + len(ids) > MAX_ROWS:
            raise ValueError(f"an index holds at most {MAX_ROWS:,} rows on one device; use ivfkit.distributed")
        with Undo() as staging:
            staging.keep_attributes(self)
            new_slots, new_cells = self._stage(rows, ids, progress)
        old_slots = self._slots_of(removed)
        old_cells, store, cell_of = self.cell_of[old_slots], self.store, self.cell_of

        def roll_back() -> None:
            cell_of[new_slots], cell_of[old_slots] = _FREE, old_cells
            self.store, self.cell_of = store, cell_of
            self._derive()

        undo.on_failure(roll_back)
        cell_of[new_slots], cell_of[old_slots] = new_cells, _FREE
        free = self._free_count - len(new_slots) + len(old_slots)
        if len(old_slots) and free > max(_COMPACT_PAST_ROWS, store.capacity // _COMPACT_PAST_SHARE):
            compact = LocalStorage(self.partition)
            compact.adopt(*self.contents())
            self.__dict__ = vars(compact)
            return
        self._occupy(new_slots)
        if len(old_slots):
            self._release(old_slots, old_cells)
        self._publish()

    def _reserve(self, count: int) -> np.ndarray:
        if count > self._free_count:
            self._grow(self.count + count)
        return self._free[self._free_count - count : self._free_count][::-1].copy()

    def _occupy(self, slots: np.ndarray) -> None:
        if len(slots):
            self._free_count -= len(slots)
            if len(self._free) > 4 * self._free_count:
                self._free = self._free[: self._free_count].copy()
            self._slot_map.insert(self.store.host_ids, slots)
            self._file(slots)

    def _stage(self, rows: Rows | None, ids: np.ndarray, progress: bool | None) -> tuple[np.ndarray, np.ndarray]:
        """Check the rows, copy them to free slots and find their cells, none of which a search can see."""
        slots, cells, largest = self._reserve(len(ids)), np.empty(len(ids), np.int32), 0.0
        if rows is not None:
            with Progress("Adding", rows.count, progress) as bar:
                for part in rows.chunks(self.backend, 32):
                    chunk, magnitude, _ = rows.measure(self.backend, part)
                    self.store.write(slots[part], chunk, ids[part])
                    cells[part], largest = self.partition.cells_of(chunk), max(largest, magnitude)
                    bar.advance(len(chunk))
            check_rounding(rows, largest, self.partition.host_centroids)
        return slots, cells

    def _grow(self, needed: int) -> None:
        before, self.store = self.store.capacity, self.store.grown(needed)
        capacity = self.store.capacity
        self._free = np.concatenate(
            [np.arange(capacity - 1, before - 1, -1, dtype=np.int32), self._free[: self._free_count]]
        )
        self._free_count = len(self._free)
        self.cell_of = extended(np, self.cell_of, capacity, _FREE)
        self._place_of, self._square_of = (extended(np, old, capacity) for old in (self._place_of, self._square_of))
        if not self._slot_map.has_room_for(capacity):
            self._slot_map = SlotMap(self.store.host_ids, self.used_slots())

    def _release(self, slots: np.ndarray, cells: np.ndarray) -> None:
        self._slot_map.delete(self.store.host_ids, slots)
        moved, places = self._cells.remove(self.store.source, cells, self._place_of[slots])
        self._place_of[moved] = places
        count = self._free_count + len(slots)
        if count > len(self._free):
            self._free = extended(np, self._free, 2 * count)
        self._free[self._free_count : count], self._free_count = slots, count

    def refiled(self, partition: Partition, progress: bool | None) -> LocalStorage:
        other, slots, done = copy.copy(self), self.used_slots(), 0
        other.partition, other.cell_of = partition, self.cell_of.copy()
        with Progress("Refiling", len(slots), progress) as bar:
            for rows in self._read_chunks(slots):
                other.cell_of[slots[done : done + len(rows)]] = partition.cells_of(rows)
                done += len(rows)
                bar.advance(len(rows))
        other._derive()
        return other
