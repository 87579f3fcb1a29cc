"""Rows that were written to a file in order of cell, and are read through its map. A removal only hides them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ivfkit._core.arrays import Ints, Longs
from ivfkit._core.cached import cached
from ivfkit.backend.cpu.guard import Guard
from ivfkit.backend.table import BLOCK_ROWS, blocks_for
from ivfkit.storage import masks
from ivfkit.storage.base import RowSet
from ivfkit.storage.ledger import ABSENT, CELL, PLACE, SLOT, SQUARE
from ivfkit.storage.part import Part
from ivfkit.storage.row_sets import Layer, LayerRows


def starts_for(sizes: Ints) -> Ints:
    lengths = blocks_for(sizes)
    return (lengths.cumsum() - lengths).astype(np.int32)


@dataclass(frozen=True, eq=False)
class SegmentFile:
    name: str
    guard: Guard
    layer: Layer
    slots: Ints  # By position.
    ids: Longs  # By slot, like the next.
    squares: Ints  # Their bits.
    sorted_ids: Longs
    sorted_slots: Ints

    @cached
    def first_slots(self) -> Ints:
        return (self.layer.sizes.cumsum() - self.layer.sizes).astype(np.int32)

    def field(self, field: int, slots: Ints) -> Ints:
        if field in (SLOT, SQUARE):
            return slots if field == SLOT else self.guard.take(self.squares, slots)
        cells = (self.first_slots.searchsorted(slots, "right") - 1).astype(np.int32)
        return cells if field == CELL else slots - self.first_slots[cells]

    def positions(self, slots: Ints) -> Ints:
        return self.layer.starts[self.field(CELL, slots)] * BLOCK_ROWS + self.field(PLACE, slots)

    def check_numbers(self) -> None:
        """Before a device that checks nothing is given them to index by."""
        guard, slots, ids = self.guard, self.slots, self.guard.checked(self.sorted_ids)
        if len(ids) and not (
            0 <= guard.checked(slots).min() <= slots.max() < len(ids)
            and ids[0] >= 0
            and (ids[1:] > ids[:-1]).all()
            and 0 <= guard.checked(self.sorted_slots).min() <= self.sorted_slots.max() < len(ids)
            and (guard.checked(self.ids)[self.sorted_slots] == ids).all()
        ):
            raise guard.damage("its ids do not match its rows")

    def slots_of(self, ids: Longs) -> Ints:
        slots, places = np.full(len(ids), ABSENT, np.int32), self.guard.places_in(self.sorted_ids, ids)
        (near,) = (places < len(self.ids)).nonzero()
        if len(found := near[self.sorted_ids[places[near]] == ids[near]]):
            slots[found] = self.guard.take(self.sorted_slots, places[found])
            if (self.guard.take(self.ids, slots[found]) != ids[found]).any():
                raise self.guard.damage("its ids do not match its rows")
        return slots


class Segment(Part):
    def __init__(self, file: SegmentFile, hidden: np.ndarray | None = None) -> None:
        self.file, self.hidden, self.partition = file, hidden, file.layer.partition
        self._all_rows = LayerRows(file.layer, hidden)
        self.count = self._all_rows.count

    @property
    def all_rows(self) -> LayerRows:
        return self._all_rows

    def _present_slots(self) -> Ints:
        file = self.file
        if self.hidden is None:
            return np.arange(self.count, dtype=np.int32)
        positions = masks.visible_positions(self.hidden, file.layer.starts, file.layer.sizes, self.count)
        return positions + (file.first_slots - file.layer.starts * BLOCK_ROWS).repeat(self.all_rows.eligible)

    def facts(self, field: int, ids: Longs | None = None) -> Ints:
        if ids is None and field == CELL:
            return np.arange(self.partition.nlist, dtype=np.int32).repeat(self.all_rows.eligible)
        if ids is None:
            return self.file.field(field, self._present_slots())
        facts = self.file.slots_of(ids)
        if len(found := (facts >= 0).nonzero()[0]):
            slots = facts[found]
            facts[found] = self.file.field(field, slots)
            if self.hidden is not None:
                facts[found[masks.are_hidden(self.hidden, self.file.positions(slots))]] = ABSENT
        return facts

    def present_ids(self) -> Longs:
        ids = self.file.guard.checked(self.file.ids)
        return ids if self.hidden is None else ids[self._present_slots()]

    def positions_of(self, ids: Longs | None) -> Ints:
        slots = self.facts(SLOT, ids)
        return self.file.positions(slots[slots >= 0])

    def without(self, ids: Longs) -> Segment:
        positions = self.positions_of(ids)
        if not len(positions):
            return self
        hidden = np.zeros(self.file.layer.mask_length, np.uint16) if self.hidden is None else self.hidden
        return Segment(self.file, masks.marked(hidden, positions, True))

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> LayerRows | None:
        assert isinstance(earlier, LayerRows)
        if earlier.layer is not self.file.layer:
            return None
        later = earlier if self.hidden is None else earlier.hiding(self.hidden)
        return earlier if later.count == earlier.count else later
