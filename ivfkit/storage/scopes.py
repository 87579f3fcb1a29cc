"""The tables that searches scan, with and without a filter."""

import dataclasses
from functools import cached_property

import numpy as np

from ivfkit.backend.base import Array
from ivfkit.backend.packing import ORIGIN_SAMPLE, middle_row, packed_table
from ivfkit.backend.table import Table
from ivfkit.partition import Partition
from ivfkit.storage.base import Scope
from ivfkit.storage.row_store import RowStore

_OWN_CODES_BELOW = 0.25


class WholeScope(Scope):
    table: Table

    def __init__(self, partition: Partition, table: Table, radii: np.ndarray) -> None:
        super().__init__(partition, table.host_sizes, radii)
        self.table = table

    def scan(self, queries: Array, probes: Array | None, keys: Array, ids: Array) -> Array:
        if probes is None:
            xp = self.backend.xp
            probes = xp.tile(xp.arange(self.partition.nlist, dtype=np.int64), (len(queries), 1))
        return self.backend.scan(self.table, queries, probes, keys, ids)


class FilteredScope(Scope):
    """A broad filter masks the index's own codes. A narrow one gets codes of its own, so that
    a scan costs only the rows allowed."""

    def __init__(
        self, whole: WholeScope, store: RowStore, slots: np.ndarray, cells: np.ndarray, positions: np.ndarray
    ) -> None:
        super().__init__(whole.partition, np.bincount(cells, minlength=whole.partition.nlist), whole.radii)
        self._whole, self._store = whole, store
        self._slots, self._cells, self._positions = slots, cells, positions

    def scan(self, queries: Array, probes: Array | None, keys: Array, ids: Array) -> Array:
        return self.backend.scan(self._as_one_cell if probes is None else self.table, queries, probes, keys, ids)

    def _pack(self, origins: Array, slots: np.ndarray, sizes: np.ndarray) -> Table:
        table = self._whole.table
        return packed_table(self.backend, table.metric, table.dense, self._store.source, origins, slots, sizes)

    @cached_property
    def table(self) -> Table:  # type: ignore[override]
        table, backend = self._whole.table, self.backend
        if self.count < _OWN_CODES_BELOW * self._whole.count:
            return self._pack(table.origins, self._slots[np.argsort(self._cells, kind="stable")], self.eligible)
        bases, positions = backend.xp.full_like(table.bases, np.inf), backend.asarray(self._positions)
        bases[positions] = table.bases[positions]
        return dataclasses.replace(table, bases=bases, eligible=backend.asarray(self.eligible.astype(np.int32)))

    @cached_property
    def _as_one_cell(self) -> Table:
        sample = np.ascontiguousarray(self._slots[:: self.count // ORIGIN_SAMPLE + 1])
        rows = self.partition.prepare(self._store.read(sample)) if self.count else self.partition.centroids
        return self._pack(middle_row(self.backend, rows), self._slots, np.array([self.count]))
