"""An index's rows on one device, as a value: a change makes a new one, and leaves this one as it reads.

Successive values share their arrays. New rows go where no earlier value looks, and removed rows are marked with a
later version. Once many are marked, the rest are filed afresh in new arrays: that starts a new generation.
Only the latest value may be changed, by one thread at a time.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit._core.cached import cached
from ivfkit._core.progress import Progress
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import spans
from ivfkit.backend.base import Backend
from ivfkit.backend.table import BLOCK_ROWS, CellSpans, Table
from ivfkit.inputs.rows import Rows
from ivfkit.metadata.columns import Columns, missing_in, taken_from, written
from ivfkit.storage import masks
from ivfkit.storage.base import MAX_ROWS, Addition, RowSet, Storage
from ivfkit.storage.cells import CellLayout
from ivfkit.storage.ledger import CELL, NEVER, PLACE, REMOVED_AT, SLOT, Ledger, list_by_cell, note_squares
from ivfkit.storage.part import Contents, Part
from ivfkit.storage.partition import Move, Partition
from ivfkit.storage.row_sets import Layer, LayerRows
from ivfkit.storage.row_store import RowStore

_MOST_UNUSED_SHARE, _ALWAYS_TOLERATED_ROWS = 16, 1024
_FEWEST_ROWS_A_STEP = 1 << 16


class Generation:
    """Shared by the values that share a ledger, and alive as long as any of them can be read."""

    def __init__(self, earlier: Generation | None = None, reclaimed: int = 0) -> None:
        self.last_marked = 0  # The latest version that any change, even a failed one, has marked rows with.
        self._reclaimed = reclaimed  # The last slots of the ledger, whose removed rows earlier generations can read.
        self._earlier = [weakref.ref(earlier), *earlier._alive()] if earlier else []

    def _alive(self) -> list[weakref.ref[Generation]]:
        return [generation for generation in self._earlier if generation() is not None]

    def slots_held_back(self) -> int:
        return self._reclaimed if self._earlier and self._alive() else 0


class Filing(NamedTuple):
    """The rows in their cells."""

    generation: Generation
    ledger: Ledger
    layout: CellLayout
    sizes: Ints  # Positions in use, by cell.
    hidden: np.ndarray | None  # Those that hold removed rows, if any do.
    radii: Floats  # At least the longest residual in each cell.
    columns: Columns  # By position.
    writing: Table | None  # The layout and the row store, as `Backend.encode` last took them.

    @classmethod
    def empty(cls, partition: Partition, generation: Generation, slots: np.ndarray) -> Filing:
        layout = CellLayout.empty(partition.backend, partition.codec, partition.nlist, partition.dim)
        sizes, radii = np.zeros(partition.nlist, np.int32), np.zeros(partition.nlist, np.float32)
        return cls(generation, Ledger.of_free_slots(slots), layout, sizes, None, radii, {}, None)

    def carried_to(self, layout: CellLayout, mask: np.ndarray, fill: int) -> np.ndarray:
        """A mask of these rows, for where they lie in a later layout."""
        return mask if layout is self.layout else layout.carried(self.layout, self.sizes, mask.copy(), fill)

    def moved_to(self, layout: CellLayout) -> Filing:
        """The codes are there already."""
        hidden = None if self.hidden is None else self.carried_to(layout, self.hidden, 0)
        columns = {
            name: column._replace(codes=layout.carried(self.layout, self.sizes, column.codes, missing_in(column.codes)))
            for name, column in self.columns.items()
        }
        return self._replace(layout=layout, hidden=hidden, columns=columns)


class LocalStorage(Part):
    """See `ivfkit.storage.base.Storage`."""

    def __init__(self, partition: Partition, store: RowStore, filing: Filing, count: int) -> None:
        self.partition, self.store, self.filing, self.count = partition, store, filing, count

    @classmethod
    def empty(cls, partition: Partition, row_type: RowType = RowType.FLOAT32) -> LocalStorage:
        return cls(
            partition, RowStore.empty(partition, row_type), Filing.empty(partition, Generation(), np.zeros(0)), 0
        )

    @cached
    def all_rows(self) -> LayerRows:
        _, _, layout, sizes, hidden, radii, columns, _ = filing = self.filing
        layer = Layer(self.partition, layout.blocks, self.store.source, layout.starts, sizes, radii, columns, filing)
        return LayerRows(layer, hidden)

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self,)

    def facts(self, field: int, ids: Longs | None = None) -> Ints:
        ledger = self.filing.ledger
        if ids is None:
            return ledger.entries[ledger.present(), field]
        facts, found = ledger.find(self.store.host_ids, ids)
        if found == len(ids):
            return ledger.entries[facts, field]
        facts[facts >= 0] = ledger.entries[facts[facts >= 0], field]
        return facts

    def present_ids(self) -> Longs:
        return self.store.host_ids[self.facts(SLOT)]

    def holds_any(self, ids: Longs) -> bool:
        return self.filing.ledger.find(self.store.host_ids, ids)[1] > 0

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> LayerRows | None:
        assert isinstance(earlier, LayerRows) and earlier.hidden is not None
        now, then = self.filing, earlier.layer.owner
        if not isinstance(then, Filing) or now.generation is not then.generation:
            return None
        hidden = then.carried_to(now.layout, earlier.hidden, masks.ALL_HIDDEN)
        added = now.ledger.entries[then.ledger.used : now.ledger.used]
        added = added[allows(self.store.host_ids[added[:, SLOT]])]
        if len(added):
            hidden = masks.marked(hidden, now.layout.positions(added[:, CELL], added[:, PLACE]), False)
        later = LayerRows(self.all_rows.layer, hidden if now.hidden is None else hidden | now.hidden)
        return later if len(added) or later.count < earlier.count else later.sharing_codes_of(earlier)

    def on_sample(self, train: Callable[[Backend, Floats], Floats], rate: float, seed: int) -> Floats:
        return train(self.partition.backend, self.fetch(self.sample_ids(rate, seed)))

    def changed(self, removed: Longs | None, addition: Addition | None, progress: bool | None) -> LocalStorage:
        storage = self if removed is None else self.without(removed)
        return storage if addition is None else storage.with_rows(addition, progress)

    def relabelled(self, ids: Longs, columns: Columns) -> LocalStorage:
        (here,) = (self.cells_of(ids) >= 0).nonzero()
        contents = self.contents(ids[here])._replace(columns=taken_from(columns, here))
        return self.without(ids).with_contents(contents) if len(here) else self

    def recalling(self, earlier: Storage) -> Storage:
        """Within a generation, rows keep their numbers and places, so an earlier value is a prefix of a later one."""
        assert isinstance(earlier, LocalStorage)
        now, then = self.filing, earlier.filing
        if now.generation is not then.generation or now.writing is then.writing:
            return earlier
        then = then._replace(ledger=then.ledger._replace(entries=now.ledger.entries), columns={}, writing=now.writing)
        filing = then if now.layout.blocks is then.layout.blocks else then.moved_to(now.layout)
        return LocalStorage(self.partition, self.store, filing, earlier.count)

    def without(self, ids: Longs) -> LocalStorage:
        generation, ledger, layout, _, hidden, *_ = filing = self.filing
        numbers, found = ledger.find(self.store.host_ids, ids)
        if not found:
            return self
        numbers, version = numbers[numbers >= 0], ledger.version + 1
        if generation.last_marked >= version:  # By a change that failed.
            marks = ledger.entries[:, REMOVED_AT]
            marks[marks >= version] = NEVER
        generation.last_marked = version
        ledger.entries[numbers, REMOVED_AT] = version
        positions = layout.positions(ledger.entries[numbers, CELL], ledger.entries[numbers, PLACE])
        hidden = masks.marked(np.zeros(layout.mask_length, np.uint16) if hidden is None else hidden, positions, True)
        filing = filing._replace(ledger=ledger._replace(version=version), hidden=hidden)
        return LocalStorage(self.partition, self.store, filing, self.count - found)

    def with_rows(self, addition: Addition, progress: bool | None) -> LocalStorage:
        rows, ids, columns = addition
        assert isinstance(rows, Rows)
        backend, storage = self.partition.backend, self._with_room(rows.count, rows.row_type)
        slots = storage.filing.ledger.next_slots(rows.count)

        def keep(part: slice, chunk: Floats) -> None:
            storage.store.write(backend, slots[part], chunk, ids[part])

        return storage._filed(self.partition.filed(rows, progress, keep), columns)

    def with_contents(self, contents: Contents) -> LocalStorage:
        backend, storage, done = self.partition.backend, self._with_room(len(contents.ids), contents.row_type), 0
        slots = storage.filing.ledger.next_slots(len(contents.ids))
        for rows in contents.chunks:
            part = slice(done, done := done + len(rows))
            storage.store.write(backend, slots[part], backend.asarray(rows), contents.ids[part])
        return storage._filed(np.ascontiguousarray(contents.cells), contents.columns)

    def _with_room(self, count: int, row_type: RowType) -> LocalStorage:
        """The same rows, with `count` free slots that can hold this type."""
        store, filing, held = self.store, self.filing, self.store.source.row_type
        if self.count + count > MAX_ROWS:
            raise ValueError(f"an index holds at most {MAX_ROWS:,} rows on one device; use ivfkit.distributed")
        if row_type is not held and (wanted := held.joined(row_type) if self.count else row_type) is not held:
            return self._copied(wanted)._with_room(count, wanted)
        usable = max(store.capacity - filing.generation.slots_held_back(), filing.ledger.used)
        if filing.ledger.used + count <= usable:
            return self
        grown = store.grown(self.partition, store.capacity + filing.ledger.used + count - usable)
        ledger = filing.ledger.with_free_slots(np.arange(store.capacity, grown.capacity), usable)
        return LocalStorage(self.partition, grown, filing._replace(ledger=ledger), self.count)

    def _filed(self, cells: Ints, given: Columns) -> LocalStorage:
        """With the rows that have been written to the next slots, in these cells."""
        partition, store, filing, first = self.partition, self.store, self.filing, self.filing.ledger.used
        backend, sizes, radii = partition.backend, filing.sizes.copy(), filing.radii.copy()
        ledger, fits = filing.ledger.entered(store.host_ids, cells, sizes, filing.layout.room)
        if not fits:
            filing = filing.moved_to(filing.layout.with_room(backend, partition.dim, filing.sizes, sizes))
        generation, _, layout, _, hidden, _, columns, writing = filing
        if writing is None or writing.blocks is not layout.blocks or writing.source is not store.source:
            writing = partition.table(CellSpans(None, None, None, sizes), layout.blocks, store.source)
        # Rows are read in order of cell, so a step should span little memory and still fill whole blocks.
        for part in spans(ledger.used, max(_FEWEST_ROWS_A_STEP, 4 * BLOCK_ROWS * len(sizes)), first):
            entries = ledger.entries[part]
            listed = list_by_cell(entries, layout.starts)
            note_squares(entries, listed, to_host(backend.encode(writing, backend.asarray(listed))), radii)
        if columns or given:
            positions = layout.positions(cells, ledger.entries[first : ledger.used, PLACE])
            columns = written(columns, BLOCK_ROWS * layout.mask_length, positions, given)
        filing = Filing(generation, ledger, layout, sizes, hidden, radii, columns, writing)
        return LocalStorage(partition, store, filing, self.count + len(cells))

    def reclaimed(self) -> LocalStorage:
        if self.store.capacity - self.count > max(self.count // _MOST_UNUSED_SHARE, _ALWAYS_TOLERATED_ROWS):
            with contextlib.suppress(MemoryError):
                return self._copied(self.store.source.row_type)
        if self.filing.ledger.used > self.count:
            with contextlib.suppress(MemoryError):
                return self._filed_afresh(self.partition, self.facts(CELL))
        return self

    def _copied(self, row_type: RowType) -> LocalStorage:
        return LocalStorage.empty(self.partition, row_type).with_contents(self.contents()._replace(row_type=row_type))

    def _filed_afresh(self, partition: Partition, cells: Ints) -> LocalStorage:
        """A new generation over the same row store, in which the slots of removed rows are free again."""
        generation, ledger, *_, columns, _ = self.filing
        slots = ledger.entries[:, SLOT]
        is_removed = ledger.entries[: ledger.used, REMOVED_AT] <= ledger.version
        held_back = min(generation.slots_held_back(), len(slots) - ledger.used) + ledger.used - self.count
        order = np.concatenate(
            [slots[: ledger.used][~is_removed], slots[ledger.used :], slots[: ledger.used][is_removed]]
        )
        filing = Filing.empty(partition, Generation(generation, held_back), order)
        columns = columns and taken_from(columns, self.positions_of(None))
        return LocalStorage(partition, self.store, filing, 0)._filed(cells, columns)

    def refiled(self, move: Move, progress: bool | None) -> LocalStorage:
        with Progress("Refiling", self.count, progress) as bar:
            return self._filed_afresh(move.partition, self.cells_after(move, bar))
