"""What the host knows of each row, by its number in the order of arrival, and the way from an id to that number.

Versions of an index share these arrays. Each knows how many numbers are in use, and a change writes only past
them, apart from marking a row with the version that removes it. So nothing that a failed change leaves is ever seen.

The id table is open addressing with linear probing, in 6 to 13 bytes a row: a dict would outweigh the codes.
A bucket holds a number, and none is ever emptied.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Floats, Ints, Longs
from ivfkit._core.hashing import scramble
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit.backend.table import BLOCK_ROWS

# The fields of an entry. Past the numbers in use, SLOT lists the free slots in the order that they will be taken.
SLOT, CELL, PLACE, REMOVED_AT, SQUARE = range(5)
ABSENT = -1
NEVER = 2**31 - 1  # The version at which a row that is present was removed.
_STEPS_LIKE_A_ROW = 64
_ENTRIES, _INTS, _LONGS = writes(types.int32, 2), writes(types.int32), reads(types.int64)


@inner
def _home(row_id: int, buckets: Ints) -> int | np.int64:
    """The last bucket is not one: it counts those that are taken, and the wear."""
    fraction = scramble(np.uint64(row_id)) >> np.uint64(32)
    return np.int64(fraction * np.uint64(len(buckets) - 1) >> np.uint64(32))


@entry(_ENTRIES, _INTS, types.int64, types.int64, _LONGS, _LONGS, _INTS)
def _find(entries: Ints, buckets: Ints, used: int, version: int, ids: Longs, wanted: Longs, numbers: Ints) -> int:
    found = 0
    for i in range(len(wanted)):
        at = _home(wanted[i], buckets)
        number = buckets[at]
        while number != ABSENT:
            if number < used and ids[entries[number, SLOT]] == wanted[i] and entries[number, REMOVED_AT] > version:
                break
            at = at + 1 if at + 2 < len(buckets) else 0
            number = buckets[at]
        numbers[i] = number
        found += number != ABSENT
    return found


@inner
def _insert(buckets: Ints, row_id: int, number: int) -> None:
    """A long walk wears the table like further rows, so that replacing one id many times brings on a rebuild."""
    at, steps = _home(row_id, buckets), 0
    while buckets[at] != ABSENT:
        at, steps = at + 1 if at + 2 < len(buckets) else 0, steps + 1
    buckets[at] = number
    buckets[-1] += 1 + steps // _STEPS_LIKE_A_ROW


@entry(_ENTRIES, _INTS, types.int64, _LONGS)
def _insert_present(entries: Ints, buckets: Ints, version: int, ids: Longs) -> None:
    for number in range(len(entries)):
        if entries[number, REMOVED_AT] > version:
            _insert(buckets, ids[entries[number, SLOT]], number)


@entry(_ENTRIES, _INTS, types.int64, _LONGS, reads(types.int32), _INTS, reads(types.int32))
def _enter(entries: Ints, buckets: Ints, first: int, ids: Longs, cells: Ints, sizes: Ints, room: Ints) -> bool:
    """Returns whether every cell still fits in its blocks of `room`."""
    fits = True
    for i in range(len(cells)):
        number, cell = first + i, cells[i]
        entries[number, CELL], entries[number, PLACE], entries[number, REMOVED_AT] = cell, sizes[cell], NEVER
        sizes[cell] += 1
        fits &= sizes[cell] <= room[cell] * BLOCK_ROWS
        _insert(buckets, ids[entries[number, SLOT]], number)
    return fits


@entry(_ENTRIES, reads(types.int32), _ENTRIES, _INTS)
def _list_by_cell(entries: Ints, starts: Ints, listed: Ints, next_free: Ints) -> None:
    """A counting sort, unless `next_free` is empty."""
    if len(next_free):
        total = 0
        for row in range(len(entries)):
            next_free[entries[row, CELL]] += 1
        for cell in range(len(starts)):
            next_free[cell], total = total, total + next_free[cell]
    for row in range(len(entries)):
        at, cell = row, entries[row, CELL]
        if len(next_free):
            at, next_free[cell] = next_free[cell], next_free[cell] + 1
        listed[0, at], listed[1, at], listed[3, at] = entries[row, SLOT], cell, row
        listed[2, at] = starts[cell] * BLOCK_ROWS + entries[row, PLACE]


@entry(writes(types.float32, 2), _ENTRIES, reads(types.float32), writes(types.float32))
def _note_squares(entries: Floats, listed: Ints, squares: Floats, radii: Floats) -> None:
    for i in range(len(squares)):
        entries[listed[3, i], SQUARE] = squares[i]
        radii[listed[1, i]] = max(radii[listed[1, i]], np.sqrt(squares[i]))


_NONE = np.zeros(0, np.int32)


def list_by_cell(entries: Ints, starts: Ints) -> Ints:
    """The slots, cells, positions and numbers within `entries` of some rows, in order of cell if there are many."""
    listed = np.empty((4, len(entries)), np.int32)
    _list_by_cell(entries, starts, listed, np.zeros(len(starts), np.int32) if len(entries) > len(starts) else _NONE)
    return listed


def note_squares(entries: Ints, listed: Ints, squares: Floats, radii: Floats) -> None:
    """Record the squared residuals of listed rows, and widen their cells' radii to match."""
    _note_squares(entries.view(np.float32), listed, squares, radii)


def _empty_buckets(rows: int) -> Ints:
    buckets = np.full(rows * 8 // 5 + 64, ABSENT, np.int32)
    buckets[-1] = 0
    return buckets


class Ledger(NamedTuple):
    entries: Ints  # A row of fields for each slot of the row store.
    buckets: Ints
    used: int
    version: int  # How many changes have removed rows.

    @classmethod
    def of_free_slots(cls, slots: np.ndarray) -> Ledger:
        entries = np.zeros((len(slots), 5), np.int32)
        entries[:, SLOT] = slots
        return cls(entries, _empty_buckets(len(slots)), 0, 0)

    def with_free_slots(self, slots: np.ndarray, at: int) -> Ledger:
        """With more slots, to be taken from number `at` on."""
        added = np.zeros((len(slots), 5), np.int32)
        added[:, SLOT] = slots
        return self._replace(entries=np.concatenate([self.entries[:at], added, self.entries[at:]]))

    def next_slots(self, count: int) -> Ints:
        return self.entries[self.used : self.used + count, SLOT].copy()

    def present(self) -> np.ndarray:
        """The numbers of the rows that have not been removed."""
        return np.flatnonzero(self.entries[: self.used, REMOVED_AT] > self.version)

    def find(self, ids: Longs, wanted: Longs) -> tuple[Ints, int]:
        """Each wanted id's number or ABSENT, and how many are present. `ids` is by slot."""
        numbers = np.empty(len(wanted), np.int32)
        return numbers, _find(self.entries, self.buckets, self.used, self.version, ids, wanted, numbers)

    def entered(self, ids: Longs, cells: Ints, sizes: Ints, room: Ints) -> tuple[Ledger, bool]:
        """With the rows of the next slots at the ends of `cells`, whose `sizes` grow. Also whether they fit."""
        entries, buckets, used, version = self
        if 5 * (buckets.item(-1) + len(cells)) > 4 * (len(buckets) - 1):
            buckets = _empty_buckets(len(entries))
            _insert_present(entries[:used], buckets, version, ids)
        fits = _enter(entries, buckets, used, ids, cells, sizes, room)
        return Ledger(entries, buckets, used + len(cells), version), fits
