"""The rows that a filter allows. After a change, they are brought up to date at the cost of that change alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.packing import Groups
from ivfkit.backend.table import BLOCK_ROWS, Blocks, Table
from ivfkit.storage.ledger import CELL, PLACE, REMOVED_AT, SLOT
from ivfkit.storage.row_sets import AllRows, LocalRows
from ivfkit.storage.row_store import extended

_OWN_CODES_BELOW = 0.25


class FilteredRows(LocalRows):
    """A broad filter masks the index's own codes. A narrow one gets codes of its own, so that
    a scan costs only the rows allowed."""

    _is_worth_one_cell_from = 0

    def __init__(self, whole: AllRows, is_allowed: np.ndarray, eligible: np.ndarray) -> None:
        """`is_allowed` is by the ledger's numbers. Later values share it, and write only past the numbers in use."""
        super().__init__(whole.partition, eligible, whole.radii)
        self._whole, self._is_allowed = whole, is_allowed

    @classmethod
    def of(cls, whole: AllRows, numbers: Ints) -> FilteredRows:
        entries = whole.stored.ledger.entries
        is_allowed = np.zeros(len(entries), bool)
        is_allowed[numbers] = True
        return cls(whole, is_allowed, np.bincount(entries[numbers, CELL], minlength=whole.partition.nlist))

    @cached_when_finished
    def table(self) -> Table:
        whole = self._whole.table
        if self._is_narrow:
            return self._own_codes
        spans = whole.spans._replace(eligible=self.backend.asarray(self.eligible.astype(np.int32)))
        return dataclasses.replace(whole, spans=spans, blocks=self._masked_blocks, is_masked=True)

    @property
    def _is_narrow(self) -> bool:
        return self.count < _OWN_CODES_BELOW * self._whole.count

    def _entries(self) -> Ints:
        ledger = self._whole.stored.ledger
        entries = ledger.entries.take(np.flatnonzero(self._is_allowed[: ledger.used]), axis=0)
        return entries[entries[:, REMOVED_AT] > ledger.version] if ledger.version else entries

    @cached_when_finished
    def _own_codes(self) -> Table:
        entries = self._entries()
        slots = entries[np.argsort(entries[:, CELL], kind="stable"), SLOT]
        groups = Groups(self.partition.centroids, slots, self.eligible, self.partition.frame)
        return self._whole.coded_afresh(self.partition.codec, groups)

    @cached_when_finished
    def _one_cell(self) -> Table:
        return self._whole.as_one_cell(self._entries()[:, SLOT].copy())

    @cached_when_finished
    def _masked_blocks(self) -> Blocks:
        blocks = self._whole.table.blocks
        bases = self.backend.xp.full_like(blocks.bases, np.inf)
        self._unmask(bases, self._entries())
        return dataclasses.replace(blocks, bases=bases)

    def _unmask(self, bases: Floats, entries: Ints) -> None:
        positions = self.backend.asarray(self._whole.stored.starts[entries[:, CELL]] * BLOCK_ROWS + entries[:, PLACE])
        bases[positions] = self._whole.table.blocks.bases[positions]

    def brought_to(self, whole: AllRows, allows: Callable[[Longs], np.ndarray]) -> FilteredRows | None:
        """The same filter over a later value of the index, or None if their rows are not numbered alike."""
        then, now = self._whole.stored, whole.stored
        if now.generation is not then.generation:
            return None
        ledger, is_allowed, eligible = now.ledger, self._is_allowed, self.eligible.copy()
        if len(is_allowed) < ledger.used:
            is_allowed = extended(np, is_allowed, len(ledger.entries))
        added = ledger.entries[then.ledger.used : ledger.used]
        passing = is_allowed[then.ledger.used : ledger.used] = allows(now.store.host_ids[added[:, SLOT]])
        added, removed = added[passing], ledger.removals[then.ledger.removed : ledger.removed]
        if len(added):
            eligible += np.bincount(added[:, CELL], minlength=len(eligible))
        if len(removed):
            removed = removed[is_allowed[removed]]
            np.subtract.at(eligible, ledger.entries[removed, CELL], 1)

        later, built = FilteredRows(whole, is_allowed, eligible), dict(vars(self))
        if not len(added) and not len(removed):
            vars(later).update({name: built[name] for name in ("_own_codes", "_one_cell") if name in built})
        if "_masked_blocks" in built and whole.table.blocks is self._whole.table.blocks:
            self._follow_moves(whole)
            if len(added):
                later._unmask(self._masked_blocks.bases, added)
            vars(later)["_masked_blocks"] = self._masked_blocks
        return later

    def _follow_moves(self, whole: AllRows) -> None:
        """Copy the mask of each cell that has moved. No earlier value looks where it goes."""
        before, after, bases = self._whole.stored.starts, whole.stored.starts, self._masked_blocks.bases
        for cell in np.flatnonzero(before != after) if after is not before else ():
            source, target = int(before[cell]) * BLOCK_ROWS, int(after[cell]) * BLOCK_ROWS
            size = int(self._whole.table.spans.host_sizes[cell])
            bases[target : target + size] = bases[source : source + size]
