"""What the index and the searcher ask of stored rows, on one device or sharded over many.

Ids here are always host int64 arrays; string ids are translated before they get this far.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ivfkit._core.arrays import Array, Floats, Ints, Longs
from ivfkit._core.cached import cached
from ivfkit.backend.base import Backend
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import Table
from ivfkit.metadata.columns import Columns
from ivfkit.metadata.conditions import Condition
from ivfkit.storage.partition import Move, Partition

MAX_ROWS = 1_500_000_000  # On one device: positions, spare room included, are int32.


class RowSet(ABC):
    """The rows that a search may return."""

    def __init__(self, partition: Partition, eligible: np.ndarray, radii: Floats) -> None:
        """`eligible` counts them by cell, and none lies farther than `radii` from its cell's centroid."""
        self.partition, self.backend = partition, partition.backend
        self.eligible, self.radii = eligible.astype(np.int64), radii
        self.count = int(self.eligible.sum())

    def table_for(self, queries: int) -> Table | None:
        """The rows by cell, if they are all on this device, for a search of this many queries."""
        return None

    @abstractmethod
    def matching(self, condition: Condition) -> RowSet: ...

    @abstractmethod
    def ids(self) -> Longs:
        """In no order."""

    @cached
    def fewest_rows(self) -> list[int]:
        """Entry p - 1 is the least number of eligible rows that p cells can hold."""
        return list(np.cumsum(np.sort(self.eligible)).tolist())

    @cached
    def effective_cells(self) -> float:
        """How many even cells would spread the eligible rows as widely."""
        return self.count**2 / float(self.eligible.dot(self.eligible))

    @abstractmethod
    def scan(self, queries: Floats, probes: Longs | None, keys: Floats, ids: Longs, sigmas: float = PROVEN) -> Longs:
        """As `Backend.scan`, except that no probes means every eligible row, whatever its cell, and none missed."""


class Fit(NamedTuple):
    """How some rows lie in the partition: counts by cell, and sums of distances to their centroids."""

    sizes: np.ndarray
    distance_sum: float
    square_sum: float

    @classmethod
    def total(cls, fits: Sequence[Fit]) -> Fit:
        sizes, distances, squares = zip(*fits, strict=True)
        return cls(np.sum(sizes, axis=0), sum(distances), sum(squares))


class NewRows(Protocol):
    """Rows to add, in the form that their storage takes."""

    count: int
    array: Array  # Results go to where this lives.


class Addition(NamedTuple):
    rows: NewRows
    ids: Longs  # Distinct and absent.
    columns: Columns


class Storage(Protocol):
    """A value: nothing changes what it reads."""

    partition: Partition
    count: int

    @property
    def all_rows(self) -> RowSet: ...

    def allowing(self, ids: Longs) -> RowSet:
        """The rows among these distinct ids."""

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> RowSet | None:
        """The same, from an earlier value's answer and a test of ids, or None if that would save nothing."""

    def holds_any(self, ids: Longs) -> bool: ...

    def cells_of(self, ids: Longs) -> Ints:
        """Each id's cell, or -1 if it is absent."""

    def fetch(self, ids: Longs) -> Floats:
        """The rows of present ids."""

    def columns_of(self, ids: Longs) -> Columns:
        """An absent id has no values. A column may be left out if none has any."""

    def sample_ids(self, rate: float, seed: int) -> Longs:
        """In ascending order, the ids whose `hashing.uniform` draw is below `rate`."""

    def on_sample(self, train: Callable[[Backend, Floats], Floats], rate: float, seed: int) -> Floats:
        """Call `train` on the rows of `sample_ids`, near where they are stored."""

    def fit(self) -> Fit: ...

    def square_sum(self, ids: Longs) -> float:
        """Of the residuals of those that are present."""

    def spread_sums(self) -> Longs:
        """By cell, the sum of the float32 bit patterns of the squared residuals, each without its last byte."""

    def recalling(self, earlier: Storage) -> Storage:
        """The rows of an earlier value, over this one's memory where that holds them."""

    def reclaimed(self) -> Storage:
        """The same rows, with the room of removed ones freed, if there is the memory to do it."""

    def changed(self, removed: Longs | None, addition: Addition | None, progress: bool | None) -> Storage:
        """Without any rows of the distinct ids `removed`, and then with more.

        Like every change, this is only for an index's latest storage, and one thread at a time.
        """

    def relabelled(self, ids: Longs, columns: Columns) -> Storage:
        """The same rows, with these in place of all the metadata of some distinct ids."""

    def refiled(self, move: Move, progress: bool | None) -> Storage:
        """The same rows under other centroids."""
