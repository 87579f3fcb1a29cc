"""An index's rows on one device, as a value: a change makes a new one, and leaves this one as it reads.

Successive values share their arrays. New rows go where no earlier value looks, and removed rows are marked with a
later version. Once many are marked, the rest are filed afresh in new arrays: that starts a new generation.
Only the latest value may be changed, by one thread at a time.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ivfkit._core import hashing
from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit._core.cached import cached
from ivfkit._core.progress import Progress
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import spans
from ivfkit.backend.base import Backend
from ivfkit.backend.table import BLOCK_ROWS, NEVER, CellSpans, Table
from ivfkit.inputs.precision import check_rounding
from ivfkit.inputs.rows import Rows
from ivfkit.storage.base import MAX_ROWS, Fit, NewRows, RowSet, Storage
from ivfkit.storage.cells import CellLayout
from ivfkit.storage.filtered import FilteredRows
from ivfkit.storage.ledger import CELL, PLACE, REMOVED_AT, SLOT, SQUARE, Ledger, list_by_cell, note_squares
from ivfkit.storage.partition import Partition
from ivfkit.storage.row_sets import AllRows, StoredRows
from ivfkit.storage.row_store import RowStore

_MOST_UNUSED_SHARE, _ALWAYS_TOLERATED_ROWS = 16, 1024
_FEWEST_ROWS_A_STEP = 1 << 16


class Contents(NamedTuple):
    """Rows whose cells are known."""

    ids: Longs
    cells: Ints
    row_type: RowType
    chunks: Iterable[Floats]


class _Generation:
    """Shared by the values that share a ledger, and alive as long as any of them can be read."""

    def __init__(self, earlier: _Generation | None = None, reclaimed: int = 0) -> None:
        self.last_marked = 0  # The latest version that any change, even a failed one, has marked rows with.
        self._reclaimed = reclaimed  # The last slots of the ledger, whose removed rows earlier generations can read.
        self._earlier = [weakref.ref(earlier), *earlier._alive()] if earlier else []

    def _alive(self) -> list[weakref.ref[_Generation]]:
        return [generation for generation in self._earlier if generation() is not None]

    def slots_held_back(self) -> int:
        return self._reclaimed if self._earlier and self._alive() else 0


class Filing(NamedTuple):
    """The rows in their cells."""

    generation: _Generation
    ledger: Ledger
    layout: CellLayout
    sizes: Ints  # Positions in use, by cell.
    removed: Ints | None  # How many of those hold removed rows, if any do.
    radii: Floats  # At least the longest residual in each cell.
    writing: Table  # The layout and the row store, for `Backend.encode`.

    @classmethod
    def empty(cls, partition: Partition, store: RowStore, generation: _Generation, slots: np.ndarray) -> Filing:
        layout = CellLayout.empty(partition.backend, partition.codec, partition.nlist, partition.dim)
        sizes, radii = np.zeros(partition.nlist, np.int32), np.zeros(partition.nlist, np.float32)
        writing = partition.table(CellSpans(None, None, None, sizes), layout.blocks, store.source)
        return cls(generation, Ledger.of_free_slots(slots), layout, sizes, None, radii, writing)


class LocalStorage:
    """See `ivfkit.storage.base.Storage`."""

    def __init__(self, partition: Partition, store: RowStore, filing: Filing, count: int) -> None:
        self.partition, self.store, self._filing, self.count = partition, store, filing, count

    @classmethod
    def empty(cls, partition: Partition, row_type: RowType = RowType.FLOAT32) -> LocalStorage:
        store = RowStore.empty(partition.backend, partition.dim, row_type, partition.metric.spherical)
        return cls(partition, store, Filing.empty(partition, store, _Generation(), np.zeros(0)), 0)

    @property
    def backend(self) -> Backend:
        return self.partition.backend

    @cached
    def all_rows(self) -> AllRows:
        generation, ledger, layout, sizes, removed, radii, _ = self._filing
        eligible = sizes if removed is None else sizes - removed
        upload = self.backend.asarray
        spans = CellSpans(upload(layout.starts), upload(sizes), upload(eligible), sizes)
        table = self.partition.table(spans, layout.blocks, self.store.source, ledger.version)
        self.backend.finish()
        return AllRows(
            self.partition, eligible, radii, table, StoredRows(self.store, ledger, layout.starts, generation)
        )

    def allowing(self, ids: Longs) -> RowSet:
        numbers = self._numbers_of(ids)
        return FilteredRows.of(self.all_rows, numbers[numbers >= 0])

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> RowSet | None:
        assert isinstance(earlier, FilteredRows)
        return earlier.brought_to(self.all_rows, allows)

    def _numbers_of(self, ids: Longs) -> Ints:
        return self._filing.ledger.find(self.store.host_ids, ids)[0]

    def _present(self, field: int) -> Ints:
        ledger = self._filing.ledger
        return ledger.entries[ledger.present(), field]

    def holds_any(self, ids: Longs) -> bool:
        return self._filing.ledger.find(self.store.host_ids, ids)[1] > 0

    def cells_of(self, ids: Longs) -> Ints:
        cells = self._numbers_of(ids)
        present = cells >= 0
        cells[present] = self._filing.ledger.entries[cells[present], CELL]
        return cells

    def fetch(self, ids: Longs) -> Floats:
        return self.store.read(self._filing.ledger.entries[self._numbers_of(ids), SLOT])

    def sample_ids(self, rate: float, seed: int) -> Longs:
        ids = self.store.host_ids[self._present(SLOT)]
        return np.sort(hashing.drawn(ids, seed, rate))

    def on_sample(self, train: Callable[[Backend, Floats], Floats], rate: float, seed: int) -> Floats:
        return train(self.backend, self.fetch(self.sample_ids(rate, seed)))

    def fit(self) -> Fit:
        squares = self._present(SQUARE).view(np.float32).astype(np.float64)
        return Fit(self.all_rows.eligible, float(np.sqrt(squares).sum()), float(squares.sum()))

    def square_sum(self, ids: Longs) -> float:
        numbers = self._numbers_of(ids)
        return float(self._filing.ledger.entries[numbers[numbers >= 0], SQUARE].view(np.float32).sum(dtype=np.float64))

    def spread_sums(self) -> Longs:
        return np.bincount(self._present(CELL), self._present(SQUARE) >> 8, self.partition.nlist).astype(np.int64)

    def contents(self) -> Contents:
        slots = self._present(SLOT)
        return Contents(
            self.store.host_ids[slots], self._present(CELL), self.store.source.row_type, self._chunks(slots)
        )

    def _chunks(self, slots: Ints) -> Iterator[Floats]:
        """A method, so that the iterator keeps this value, and with it the slots, from being reused."""
        yield from self.store.read_chunks(slots)

    def changed(self, removed: Longs | None, rows: NewRows | None, ids: Longs, progress: bool | None) -> LocalStorage:
        assert rows is None or isinstance(rows, Rows)
        storage = self if removed is None else self.without(removed)
        return storage if rows is None else storage.with_rows(rows, ids, progress)

    def recalling(self, earlier: Storage) -> Storage:
        """Within a generation, rows keep their numbers and places, so an earlier value is a prefix of a later one."""
        assert isinstance(earlier, LocalStorage)
        now, then = self._filing, earlier._filing
        if now.generation is not then.generation or now.writing is then.writing:
            return earlier
        layout = then.layout if now.layout.blocks is then.layout.blocks else now.layout
        filing = then._replace(
            ledger=then.ledger._replace(entries=now.ledger.entries), layout=layout, writing=now.writing
        )
        return LocalStorage(self.partition, self.store, filing, earlier.count)

    def without(self, ids: Longs) -> LocalStorage:
        """Of distinct ids, some of which may be absent."""
        generation, ledger, layout, *_ = filing = self._filing
        numbers = self._numbers_of(ids)
        numbers, marks, version = numbers[numbers >= 0], layout.blocks.removed_at, ledger.version + 1
        assert marks is not None
        if not len(numbers):
            return self
        if generation.last_marked >= version:  # By a change that failed.
            for xp, stale in ((np, ledger.entries[:, REMOVED_AT]), (self.backend.xp, marks)):
                stale[:] = xp.where(stale >= version, np.int32(NEVER), stale)
        generation.last_marked = version
        cells, places = ledger.entries[numbers, CELL], ledger.entries[numbers, PLACE]
        ledger.entries[numbers, REMOVED_AT] = version
        marks[self.backend.asarray(layout.positions(cells, places))] = version
        removed = np.bincount(cells, minlength=len(filing.sizes)).astype(np.int32)
        removed += 0 if filing.removed is None else filing.removed
        filing = filing._replace(ledger=ledger.after_removing(numbers), removed=removed)
        return LocalStorage(self.partition, self.store, filing, self.count - len(numbers))

    def with_rows(self, rows: Rows, ids: Longs, progress: bool | None) -> LocalStorage:
        """Under distinct absent ids."""
        partition, storage = self.partition, self._with_room(rows.count, rows.row_type)
        slots, cells, largest = storage._filing.ledger.next_slots(rows.count), np.empty(rows.count, np.int32), 0.0
        with Progress("Adding", rows.count, progress) as bar:
            for part in rows.chunks(partition.backend, 32):
                chunk, magnitude, _ = rows.measure(partition.backend, part)
                storage.store.write(slots[part], chunk, ids[part])
                cells[part], largest = partition.cells_of(chunk), max(largest, magnitude)
                bar.advance(len(chunk))
        check_rounding(rows, largest, partition.host_centroids)
        return storage._filed(cells)

    def with_contents(self, contents: Contents) -> LocalStorage:
        storage, done = self._with_room(len(contents.ids), contents.row_type), 0
        slots = storage._filing.ledger.next_slots(len(contents.ids))
        for rows in contents.chunks:
            part = slice(done, done := done + len(rows))
            storage.store.write(slots[part], self.backend.asarray(rows), contents.ids[part])
        return storage._filed(np.ascontiguousarray(contents.cells))

    def _with_room(self, count: int, row_type: RowType) -> LocalStorage:
        """The same rows, with `count` free slots that can hold this type."""
        store, filing, held = self.store, self._filing, self.store.source.row_type
        if self.count + count > MAX_ROWS:
            raise ValueError(f"an index holds at most {MAX_ROWS:,} rows on one device; use ivfkit.distributed")
        if row_type is not held and (wanted := held.joined(row_type) if self.count else row_type) is not held:
            return self._copied(wanted)._with_room(count, wanted)
        usable = max(store.capacity - filing.generation.slots_held_back(), filing.ledger.used)
        if filing.ledger.used + count <= usable:
            return self
        grown = store.grown(store.capacity + filing.ledger.used + count - usable)
        ledger = filing.ledger.with_free_slots(np.arange(store.capacity, grown.capacity), usable)
        return LocalStorage(self.partition, grown, filing._replace(ledger=ledger), self.count)

    def _filed(self, cells: Ints) -> LocalStorage:
        """With the rows that have been written to the next slots, in these cells."""
        generation, before, layout, held, removed, radii, writing = self._filing
        backend, store, sizes, radii = self.partition.backend, self.store, held.copy(), radii.copy()
        ledger, fits = before.entered(store.host_ids, cells, sizes, layout.room)
        if not fits:
            layout = layout.with_room(backend, store.dim, held, sizes)
        if writing.blocks is not layout.blocks or writing.source is not store.source:
            writing = self.partition.table(writing.spans, layout.blocks, store.source)
        # Rows are read in order of cell, so a step should span little memory and still fill whole blocks.
        for part in spans(ledger.used, max(_FEWEST_ROWS_A_STEP, 4 * BLOCK_ROWS * len(sizes)), before.used):
            entries = ledger.entries[part]
            listed = list_by_cell(entries, layout.starts)
            note_squares(entries, listed, to_host(backend.encode(writing, backend.asarray(listed))), radii)
        filing = Filing(generation, ledger, layout, sizes, removed, radii, writing)
        return LocalStorage(self.partition, store, filing, self.count + len(cells))

    def reclaimed(self) -> LocalStorage:
        if self.store.capacity - self.count > max(self.count // _MOST_UNUSED_SHARE, _ALWAYS_TOLERATED_ROWS):
            with contextlib.suppress(MemoryError):
                return self._copied(self.store.source.row_type)
        if self._filing.ledger.used > self.count:
            with contextlib.suppress(MemoryError):
                return self._filed_afresh(self.partition, self._present(CELL))
        return self

    def _copied(self, row_type: RowType) -> LocalStorage:
        return LocalStorage.empty(self.partition, row_type).with_contents(self.contents()._replace(row_type=row_type))

    def _filed_afresh(self, partition: Partition, cells: Ints) -> LocalStorage:
        """A new generation over the same row store, in which the slots of removed rows are free again."""
        generation, ledger, *_ = self._filing
        slots = ledger.entries[:, SLOT]
        is_removed = ledger.entries[: ledger.used, REMOVED_AT] <= ledger.version
        held_back = min(generation.slots_held_back(), len(slots) - ledger.used) + ledger.used - self.count
        order = np.concatenate(
            [slots[: ledger.used][~is_removed], slots[ledger.used :], slots[: ledger.used][is_removed]]
        )
        filing = Filing.empty(partition, self.store, _Generation(generation, held_back), order)
        return LocalStorage(partition, self.store, filing, 0)._filed(cells)

    def refiled(self, partition: Partition, progress: bool | None) -> LocalStorage:
        cells, done = np.empty(self.count, np.int32), 0
        with Progress("Refiling", self.count, progress) as bar:
            for rows in self._chunks(self._present(SLOT)):
                cells[done : (done := done + len(rows))] = partition.cells_of(rows)
                bar.advance(len(rows))
        return self._filed_afresh(partition, cells)
