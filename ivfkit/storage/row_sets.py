"""The table that searches scan when there is no filter."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.packing import ORIGIN_SAMPLE, Groups, middle_row, packed_table
from ivfkit.backend.table import Table
from ivfkit.storage.base import RowSet
from ivfkit.storage.ledger import SLOT, Ledger
from ivfkit.storage.partition import Partition
from ivfkit.storage.row_store import RowStore

_QUERIES_WORTH_ONE_CELL = 100


class StoredRows(NamedTuple):
    store: RowStore
    ledger: Ledger
    starts: Ints  # Of the cells, in blocks.
    generation: object  # While it lives, no slot of these rows is reused.


class AllRows(RowSet):
    def __init__(self, partition: Partition, eligible: Ints, radii: Floats, table: Table, stored: StoredRows) -> None:
        super().__init__(partition, eligible, radii)
        self._table, self.stored = table, stored

    @property
    def table(self) -> Table:
        return self._table

    def scan(self, queries: Floats, probes: Longs | None, keys: Floats, ids: Longs) -> Longs:
        if probes is None and len(queries) >= _QUERIES_WORTH_ONE_CELL:
            return self.backend.scan(self._one_cell, queries, None, keys, ids)
        if probes is None:
            xp = self.backend.xp
            probes = xp.tile(xp.arange(self.partition.nlist, dtype=np.int64), (len(queries), 1))
        return self.backend.scan(self._table, queries, probes, keys, ids)

    @cached_when_finished
    def _one_cell(self) -> Table:
        ledger = self.stored.ledger
        return self.as_one_cell(ledger.entries[ledger.present(), SLOT])

    def coded_afresh(self, groups: Groups) -> Table:
        return packed_table(self.backend, self._table.key, self._table.blocks.codec, self.stored.store.source, groups)

    def as_one_cell(self, slots: Ints) -> Table:
        """Codes under one origin, so that a query which scans every row is coded only once."""
        partition, sample = self.partition, np.ascontiguousarray(slots[:: len(slots) // ORIGIN_SAMPLE + 1])
        rows = partition.prepare(self.stored.store.read(sample)) if len(slots) else partition.centroids
        return self.coded_afresh(Groups.single(middle_row(self.backend, rows), slots))
