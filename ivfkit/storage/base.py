"""What the index and the searcher ask of stored rows, on one device or sharded over many.

Ids here are always host int64 arrays; string ids are translated before they get this far.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ivfkit._core.arrays import Array, Floats, Ints, Longs
from ivfkit._core.cached import cached
from ivfkit.backend.base import Backend
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.table import Table
from ivfkit.storage.partition import Partition

MAX_ROWS = 1_500_000_000  # On one device: positions, spare room included, are int32.


class RowSet(ABC):
    """The rows that a search may return."""

    def __init__(self, partition: Partition, eligible: np.ndarray, radii: Floats) -> None:
        """`eligible` counts them by cell, and none lies farther than `radii` from its cell's centroid."""
        self.partition, self.backend = partition, partition.backend
        self.eligible, self.radii = eligible.astype(np.int64), radii
        self.count = int(self.eligible.sum())

    @property
    def table(self) -> Table | None:
        """The rows by cell, if they are all on this device."""
        return None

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


class NewRows(Protocol):
    """Rows to add, in the form that their storage takes."""

    count: int
    array: Array  # Results go to where this lives.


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

    def changed(self, removed: Longs | None, rows: NewRows | None, ids: Longs, progress: bool | None) -> Storage:
        """Without any rows of the distinct ids `removed`, and then with `rows` under distinct absent `ids`.

        Like `reclaimed` and `refiled`, this is only for an index's latest storage, and one thread at a time.
        """

    def refiled(self, partition: Partition, progress: bool | None) -> Storage:
        """The same rows under other centroids."""
