"""The rows that a search may return from one layer: those that no removal or filter hides."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit._core.cached import cached
from ivfkit._core.spans import batches
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.codecs import BYTES, for_rows
from ivfkit.backend.cpu.guard import taken
from ivfkit.backend.packing import ORIGIN_SAMPLE, Groups, middle_row, packed_table
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import Blocks, CellSpans, RowSource, Table, mask_length
from ivfkit.metadata.columns import Columns
from ivfkit.metadata.conditions import Condition
from ivfkit.metadata.matching import matching
from ivfkit.storage import masks
from ivfkit.storage.base import RowSet
from ivfkit.storage.partition import Partition
from ivfkit.storage.row_store import read_rows

# Rows are coded again only where the queries repay it. That changes no answer.
_NARROW_SHARE = 0.25
_ROWS_CODED_FOR_A_QUERY = 200
_QUERIES_WORTH_BYTES = 3  # For each row under signs. Fewer just measure it.
_QUERIES_WORTH_ONE_CELL, _QUERIES_WORTH_ONE_NARROW_CELL = 100, 4
_MOST_SCRATCHES_CODED = 4


class Layer(NamedTuple):
    """Rows in their cells, whether or not they have been removed."""

    partition: Partition
    blocks: Blocks
    source: RowSource
    starts: Ints  # On the host, like the rest.
    sizes: Ints
    radii: Floats
    columns: Columns  # By position.
    owner: object  # While it lives, no slot of these rows is reused.

    @property
    def mask_length(self) -> int:
        return mask_length(len(self.blocks.codes))


class LayerRows(RowSet):
    def __init__(self, layer: Layer, hidden: np.ndarray | None, eligible: Ints | None = None) -> None:
        if eligible is None:
            eligible = layer.sizes if hidden is None else masks.visible_counts(hidden, layer.starts, layer.sizes)
        super().__init__(layer.partition, eligible, layer.radii)
        self.layer, self.hidden, self._eligible = layer, hidden, eligible
        self._queries = 0  # So far.

    def hiding(self, more: np.ndarray) -> LayerRows:
        return LayerRows(self.layer, more if self.hidden is None else more | self.hidden)

    def matching(self, condition: Condition) -> LayerRows:
        marks = matching(condition, self.layer.columns, self.layer.mask_length)
        return self.hiding(np.invert(marks, out=marks))

    def sharing_codes_of(self, same: LayerRows) -> LayerRows:
        """For an earlier set of the same rows."""
        built = dict(vars(same))
        vars(self).update({name: built[name] for name in ("_own_codes", "_one_cell", "_queries") if name in built})
        return self

    def _slots(self, is_wanted: np.ndarray | bool = True) -> Ints:
        """Of the cells that are wanted, in their order."""
        layer, count = self.layer, int((self.eligible * is_wanted).sum())
        positions = masks.visible_positions(self.hidden, layer.starts, layer.sizes * is_wanted, count)
        assert layer.blocks.slots is not None
        return to_host(taken(layer.source.guard, layer.blocks.slots, self.backend.asarray(positions)))

    def ids(self) -> Longs:
        source = self.layer.source
        return to_host(taken(source.guard, source.ids, self.backend.asarray(self._slots())))

    @cached_when_finished
    def table(self) -> Table:
        layer, upload = self.layer, self.backend.asarray
        spans = CellSpans(upload(layer.starts), upload(layer.sizes), upload(self._eligible), layer.sizes)
        hidden = None if self.hidden is None else upload(self.hidden)
        return self.partition.table(spans, layer.blocks, layer.source, hidden)

    @cached
    def _is_narrow(self) -> bool:
        return self.hidden is not None and self.count < _NARROW_SHARE * int(self.layer.sizes.sum())

    @property
    def _has_room_for_codes(self) -> bool:
        return self.count * self.partition.dim <= _MOST_SCRATCHES_CODED * self.backend.scratch_bytes

    def table_for(self, queries: int) -> Table:
        self._queries += queries
        is_repaid = self._queries * _ROWS_CODED_FOR_A_QUERY > self.count + 4 * self.partition.nlist
        return self._own_codes if is_repaid and self._is_narrow and self._has_room_for_codes else self.table

    @cached_when_finished
    def _own_codes(self) -> Table:
        partition = self.partition
        groups = Groups(partition.centroids, self._slots(), self.eligible, partition.frame)
        return packed_table(self.backend, partition.metric.key, partition.codec, self.layer.source, groups)

    @cached_when_finished
    def _one_cell(self) -> Table:
        """Proven codes under one origin, so that a query which scans every row is coded only once."""
        partition, source, slots = self.partition, self.layer.source, self._slots()
        sample = read_rows(self.backend, source, slots[:: len(slots) // ORIGIN_SAMPLE + 1], partition.dim)
        origin = middle_row(self.backend, partition.prepare(sample) if len(slots) else partition.centroids)
        codec = for_rows(partition.dim)
        return packed_table(self.backend, partition.metric.key, codec, source, Groups.single(origin, slots))

    def scan(self, queries: Floats, probes: Longs | None, keys: Floats, ids: Longs, sigmas: float = PROVEN) -> Longs:
        backend, partition = self.backend, self.partition
        if probes is None:
            is_repaid = len(queries) >= _QUERIES_WORTH_ONE_CELL or (
                self._queries + len(queries) >= _QUERIES_WORTH_ONE_NARROW_CELL and self._is_narrow
            )
            if is_repaid and self._has_room_for_codes:
                self._queries += len(queries)
                return backend.scan(self._one_cell, queries, None, keys, ids)
            probes = backend.asarray(np.tile(np.flatnonzero(self.eligible) if self.count else [0], (len(queries), 1)))
        if sigmas == PROVEN and not partition.codec.is_proven and len(queries) > _QUERIES_WORTH_BYTES:
            visits = np.bincount(to_host(probes).ravel() + 1, minlength=partition.nlist + 1)[1:]
            if visits.dot(self.eligible) > _QUERIES_WORTH_BYTES * self.eligible[visits > 0].sum():
                return self._scan_as_bytes(visits > 0, queries, probes, keys, ids)
        return backend.scan(self.table_for(len(queries)), queries, probes, keys, ids, sigmas)

    def _scan_as_bytes(self, is_probed: np.ndarray, queries: Floats, probes: Longs, keys: Floats, ids: Longs) -> Longs:
        """Signs prove nothing, so the rows of the probed cells get 8-bit codes, a part at a time."""
        backend, partition = self.backend, self.partition
        slots, ends = self._slots(is_probed), (self.eligible * is_probed).cumsum()
        scanned = backend.xp.zeros(len(queries), np.int64)
        for part in batches(backend, len(slots), partition.dim + 64):
            groups = Groups(
                partition.centroids, slots[part], np.diff(ends.clip(part.start, part.stop), prepend=part.start)
            )
            coded = packed_table(backend, partition.metric.key, BYTES, self.layer.source, groups)
            scanned += backend.scan(coded, queries, probes, keys, ids)
        return scanned


class LayeredRows(RowSet):
    """Those of several layers over the same cells."""

    def __init__(self, parts: list[LayerRows]) -> None:
        self.parts, self._scanned = parts, [part for part in parts if part.count] or parts[:1]
        eligible, radii = self._scanned[0].eligible, self._scanned[0].radii
        for part in self._scanned[1:]:
            eligible, radii = eligible + part.eligible, np.maximum(radii, part.radii)
        super().__init__(parts[0].partition, eligible, radii)
        self._chains: dict[tuple[Table, ...], Table] = {}

    def matching(self, condition: Condition) -> LayeredRows:
        return LayeredRows([part.matching(condition) for part in self._scanned])

    def ids(self) -> Longs:
        return np.concatenate([part.ids() for part in self._scanned])

    def table_for(self, queries: int) -> Table:
        tables = tuple(part.table_for(queries) for part in self._scanned)
        if len(tables) == 1:
            return tables[0]
        if tables not in self._chains:
            chain, eligible = None, self.backend.asarray(self.eligible.astype(np.int32))
            for table in reversed(tables):
                chain = replace(table, spans=table.spans._replace(eligible=eligible), more=chain)
            self.backend.finish()
            assert chain is not None
            self._chains[tables] = chain
        return self._chains[tables]

    def scan(self, queries: Floats, probes: Longs | None, keys: Floats, ids: Longs, sigmas: float = PROVEN) -> Longs:
        first, *others = (part.scan(queries, probes, keys, ids, sigmas) for part in self._scanned)
        return sum(others, first)
