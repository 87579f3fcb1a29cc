"""The table that searches scan when there is no filter."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.codecs import Codec, for_rows
from ivfkit.backend.packing import ORIGIN_SAMPLE, Groups, middle_row, packed_table
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import Table
from ivfkit.storage.base import RowSet
from ivfkit.storage.ledger import SLOT, Ledger
from ivfkit.storage.partition import Partition
from ivfkit.storage.proving import scan_proven
from ivfkit.storage.row_store import RowStore


class StoredRows(NamedTuple):
    store: RowStore
    ledger: Ledger
    starts: Ints  # Of the cells, in blocks.
    generation: object  # While it lives, no slot of these rows is reused.


class LocalRows(RowSet):
    """Rows that are all on this device."""

    _is_worth_one_cell_from: int  # Queries that scan every row.

    @property
    @abstractmethod
    def table(self) -> Table: ...

    @property
    @abstractmethod
    def _one_cell(self) -> Table: ...

    def scan(self, queries: Floats, probes: Longs | None, keys: Floats, ids: Longs, sigmas: float = PROVEN) -> Longs:
        backend, partition = self.backend, self.partition
        if probes is None:
            has_room = partition.codec.is_proven or self.count * partition.dim <= backend.scratch_bytes
            if has_room and len(queries) >= self._is_worth_one_cell_from:
                return backend.scan(self._one_cell, queries, None, keys, ids)
            probes = backend.xp.tile(backend.xp.arange(partition.nlist, dtype=np.int64), (len(queries), 1))
        if sigmas == PROVEN and not partition.codec.is_proven:
            return scan_proven(backend, self.table, queries, probes, keys, ids)
        return backend.scan(self.table, queries, probes, keys, ids, sigmas)


class AllRows(LocalRows):
    _is_worth_one_cell_from = 100

    def __init__(self, partition: Partition, eligible: Ints, radii: Floats, table: Table, stored: StoredRows) -> None:
        super().__init__(partition, eligible, radii)
        self._table, self.stored = table, stored

    @property
    def table(self) -> Table:
        return self._table

    @cached_when_finished
    def _one_cell(self) -> Table:
        ledger = self.stored.ledger
        return self.as_one_cell(ledger.entries[ledger.present(), SLOT])

    def coded_afresh(self, codec: Codec, groups: Groups) -> Table:
        return packed_table(self.backend, self._table.key, codec, self.stored.store.source, groups)

    def as_one_cell(self, slots: Ints) -> Table:
        """Proven codes under one origin, so that a query which scans every row is coded only once."""
        partition, sample = self.partition, np.ascontiguousarray(slots[:: len(slots) // ORIGIN_SAMPLE + 1])
        rows = partition.prepare(self.stored.store.read(sample)) if len(slots) else partition.centroids
        return self.coded_afresh(for_rows(partition.dim), Groups.single(middle_row(self.backend, rows), slots))
