"""What rows in memory and rows in a file have in common: all reading, given a way to look up each row's facts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from ivfkit._core import hashing
from ivfkit._core.arrays import Array, Floats, Ints, Longs
from ivfkit._core.progress import Progress
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import batches
from ivfkit.backend.table import BLOCK_ROWS
from ivfkit.metadata.columns import Columns, scattered, taken_from
from ivfkit.storage import masks
from ivfkit.storage.base import Fit, RowSet
from ivfkit.storage.ledger import CELL, PLACE, SLOT, SQUARE
from ivfkit.storage.partition import Move, Partition
from ivfkit.storage.row_sets import Layer, LayerRows
from ivfkit.storage.row_store import read_rows


class Contents(NamedTuple):
    """Rows whose cells are known."""

    ids: Longs
    cells: Ints
    row_type: RowType
    chunks: Iterable[Array]  # float32, unless they are only to be written to a file.
    columns: Columns


def order_by_cell(cells: Ints, nlist: int) -> np.ndarray:
    return np.argsort(cells.astype(np.uint16) if nlist <= 1 << 16 else cells, kind="stable")  # By radix, if narrow.


class Part(ABC):
    """A value. Its methods are those of `ivfkit.storage.base.Storage`."""

    partition: Partition
    count: int

    @property
    @abstractmethod
    def all_rows(self) -> LayerRows: ...

    @abstractmethod
    def facts(self, field: int, ids: Longs | None = None) -> Ints:
        """A field of the ledger for each id, or -1 if it is absent. With no ids, for every row, in one order."""

    @abstractmethod
    def present_ids(self) -> Longs:
        """In that order."""

    @abstractmethod
    def without(self, ids: Longs) -> Self:
        """Of distinct ids, some of which may be absent."""

    @abstractmethod
    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> LayerRows | None: ...

    def positions_of(self, ids: Longs | None) -> Ints:
        """Of those that are present."""
        cells = self.facts(CELL, ids)
        is_present = cells >= 0
        return self.all_rows.layer.starts[cells[is_present]] * BLOCK_ROWS + self.facts(PLACE, ids)[is_present]

    def allowing(self, ids: Longs) -> LayerRows:
        layer = self.all_rows.layer
        nothing = np.full(layer.mask_length, masks.ALL_HIDDEN, np.uint16)
        return LayerRows(layer, masks.marked(nothing, self.positions_of(ids), False))

    def holds_any(self, ids: Longs) -> bool:
        return bool((self.cells_of(ids) >= 0).any())

    def cells_of(self, ids: Longs) -> Ints:
        return self.facts(CELL, ids)

    def fetch(self, ids: Longs) -> Floats:
        return read_rows(self.partition.backend, self.all_rows.layer.source, self.facts(SLOT, ids), self.partition.dim)

    def columns_of(self, ids: Longs) -> Columns:
        columns = self.all_rows.layer.columns
        if not columns:
            return {}
        return scattered(len(ids), [(self.cells_of(ids) >= 0, taken_from(columns, self.positions_of(ids)))])

    def sample_ids(self, rate: float, seed: int) -> Longs:
        return np.sort(hashing.drawn(self.present_ids(), seed, rate))

    def fit(self) -> Fit:
        squares = self.facts(SQUARE).view(np.float32).astype(np.float64)
        return Fit(self.all_rows.eligible, float(np.sqrt(squares).sum()), float(squares.sum()))

    def square_sum(self, ids: Longs) -> float:
        squares = self.facts(SQUARE, ids)
        return float(squares[squares >= 0].view(np.float32).sum(dtype=np.float64))

    def spread_sums(self) -> Longs:
        return np.bincount(self.facts(CELL), self.facts(SQUARE) >> 8, self.partition.nlist).astype(np.int64)

    def contents(self, ids: Longs | None = None, which: slice | np.ndarray = slice(None)) -> Contents:
        """Of present ids or of every row, or of some of those. The rows are read lazily."""
        layer = self.all_rows.layer
        columns = taken_from(layer.columns, self.positions_of(ids)[which]) if layer.columns else {}
        chosen, chunks = (
            (self.present_ids() if ids is None else ids)[which],
            _chunks(layer, self.facts(SLOT, ids)[which]),
        )
        return Contents(chosen, self.facts(CELL, ids)[which], layer.source.row_type, chunks, columns)

    def contents_by_cell(self) -> Contents:
        return self.contents(which=order_by_cell(self.facts(CELL), self.partition.nlist))

    def cells_after(self, move: Move, bar: Progress) -> Ints:
        """In the order of `facts`."""
        cells, squares, done = move.kept[self.facts(CELL)], self.facts(SQUARE).view(np.float32), 0
        for rows in _chunks(self.all_rows.layer, self.facts(SLOT)):
            part = slice(done, done := done + len(rows))
            cells[part] = move.cells_of(rows, cells[part], squares[part])
            bar.advance(len(rows))
        return cells


def _chunks(layer: Layer, slots: Ints) -> Iterator[Floats]:
    """It holds the layer, which keeps the slots from being reused."""
    backend, dim = layer.partition.backend, layer.partition.dim
    for part in batches(backend, len(slots), 32 * dim):  # Small enough to stay in cache.
        yield read_rows(backend, layer.source, slots[part], dim)
