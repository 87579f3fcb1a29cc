"""Tables built in one go and never changed: of centroids, or of some of an index's rows."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from ivfkit._core.arrays import Array, Floats, Longs, Namespace
from ivfkit._core.row_types import RowType
from ivfkit.backend import codecs
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.codecs import Codec
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import (
    BLOCK_ROWS,
    Blocks,
    CellSpans,
    RowSource,
    Table,
    blocks_for,
    page_addresses,
    run_offsets,
)

ORIGIN_SAMPLE = 31


class TableBackend(Protocol):
    """The primitives that making and scanning a table need. `Backend` has the rest."""

    xp: Namespace

    def finish(self) -> None:
        """Wait for the work that this thread has queued."""

    def asarray(self, array: Array) -> Array:
        """`array` on this device, copied only if it lives elsewhere."""

    def encode(self, table: Table, listed: Array) -> Array:
        """Code the rows whose slots, cells and positions `listed` starts with. Gives their squared residuals."""

    def scan(
        self, table: Table, queries: Array, probes: Array | None, keys: Array, ids: Array, sigmas: float = PROVEN
    ) -> Array:
        """Merge the rows of the probed cells into each query's best `keys` and `ids`, in place.

        `probes` is int64 (queries, width), padded on the right with -1; None means the only cell.
        `keys` and `ids` are (queries, k), ascending by key and then id, with id -1 last among
        equals: so a finite key beside id -1 acts as an inclusive limit.
        Only a table of signs heeds `sigmas` (see signs.py), and it needs `probes`.
        Returns the number of eligible rows in each query's cells.
        """


class Groups(NamedTuple):
    """A cell for each origin, holding the next `sizes[cell]` rows that `slots` names."""

    origins: Floats
    slots: np.ndarray
    sizes: np.ndarray
    frame: Floats | None = None  # For signs.

    @classmethod
    def single(cls, origin: Floats, slots: np.ndarray) -> Groups:
        return cls(origin, slots, np.array([len(slots)]))


def middle_row(backend: TableBackend, rows: Floats) -> Floats:
    """A median, as a (1, dim) origin that no outlier drags away from the rest."""
    sample = backend.xp.sort(rows[:: -(-len(rows) // ORIGIN_SAMPLE)], axis=0)
    return backend.xp.ascontiguousarray(sample[len(sample) // 2][None])


def packed_table(backend: TableBackend, key: int, codec: Codec, source: RowSource, groups: Groups) -> Table:
    origins, slots, sizes, frame = groups
    lengths = blocks_for(sizes)
    starts = np.cumsum(lengths) - lengths
    cells = np.repeat(np.arange(len(sizes)), sizes)
    positions = starts[cells] * BLOCK_ROWS + run_offsets(sizes)
    device_starts, device_sizes = backend.asarray(np.array([starts, sizes], np.int32))
    blocks = Blocks.empty(backend.xp, codec, int(lengths.sum()), origins.shape[1])
    table = Table(
        key, origins, CellSpans(device_starts, device_sizes, device_sizes, sizes), blocks, source, frame=frame
    )
    backend.encode(table, backend.asarray(np.array([slots, cells, positions], np.int32)))
    return table


class Centroids:
    """Vectors to measure against, coded only if a primitive asks for their table."""

    def __init__(self, backend: TableBackend, values: Floats, key: int) -> None:
        self.backend, self.values, self.key = backend, values, key
        self.rows_measured = 0  # Without codes. A backend may count them, to know when coding would have paid.

    @cached_when_finished
    def table(self) -> Table:
        """All of them as one cell, each at the position of its number."""
        return self.table_in_order(np.arange(len(self.values)))

    @property
    def is_coded(self) -> bool:
        return "table" in vars(self)

    def table_in_order(self, numbers: np.ndarray) -> Table:
        return self.table_of(Groups.single(middle_row(self.backend, self.values), numbers))

    def table_of(self, groups: Groups) -> Table:
        return packed_table(self.backend, self.key, codecs.for_centroids(self.values.shape[1]), self.source, groups)

    @property
    def source(self) -> RowSource:
        """The vectors as stored rows, whose ids are their numbers."""
        backend, values = self.backend, self.values
        numbers = backend.xp.arange(len(values), dtype=np.int64)
        return RowSource(RowType.FLOAT32, backend.asarray(page_addresses(values)), None, numbers, (values,))

    def first(self, queries: Floats, count: int) -> Longs:
        """The numbers of each query's best `count` centroids, in order."""
        keys, numbers = no_results(self.backend, len(queries), count)
        self.backend.scan(self.table, queries, None, keys, numbers)
        return numbers


def no_results(backend: TableBackend, queries: int, k: int, limit: float = np.inf) -> tuple[Floats, Longs]:
    """Keys and ids for `Backend.scan` to fill."""
    keys, ids = backend.xp.empty((queries, k), np.float32), backend.xp.empty((queries, k), np.int64)
    keys.fill(limit)
    ids.fill(-1)
    return keys, ids
