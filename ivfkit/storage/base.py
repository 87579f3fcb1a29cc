"""What the index and the searcher ask of stored rows, on one device or sharded over many.

Ids here are always host int64 arrays; string ids are translated before they get this far.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ivfkit.arrays import Array
from ivfkit.backend.base import Backend
from ivfkit.backend.table import Table
from ivfkit.partition import Partition
from ivfkit.undo import Undo

MAX_ROWS = 1_500_000_000  # On one device: positions, spare room included, are int32.


class Scope(ABC):
    """The rows that a search may return, as they stood at one moment."""

    table: Table | None = None  # The rows by cell, if they are all on this device.

    def __init__(self, partition: Partition, eligible: np.ndarray, radii: np.ndarray) -> None:
        self.partition, self.backend = partition, partition.backend
        self.eligible, self.radii = eligible, radii
        self.count = int(eligible.sum())

    @cached_property
    def fewest_rows(self) -> list[int]:
        """Entry p - 1 is the least number of eligible rows that p cells can hold."""
        return list(np.cumsum(np.sort(self.eligible)).tolist())

    @cached_property
    def effective_cells(self) -> float:
        """How many even cells would spread the eligible rows as widely."""
        return float(1 / ((self.eligible / self.count) ** 2).sum())

    @abstractmethod
    def scan(self, queries: Array, probes: Array | None, keys: Array, ids: Array) -> Array:
        """As `Backend.scan`, except that no probes means every eligible row, whatever its cell."""


class Fit(NamedTuple):
    """How some rows lie in the partition: counts by cell, and sums of distances to their centroids."""

    sizes: np.ndarray
    distance_sum: float
    square_sum: float


class Storage(Protocol):
    partition: Partition
    count: int

    def scope(self, allowed: np.ndarray | None) -> Scope:
        """All rows, or those among the distinct ids `allowed`."""

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        """Each id's cell, or -1 if it is absent."""

    def fetch(self, ids: np.ndarray) -> Array:
        """The rows of present ids."""

    def sample_ids(self, rate: float, seed: int) -> np.ndarray:
        """In ascending order, the ids whose `hashing.uniform` draw is below `rate`."""

    def on_sample(self, train: Callable[[Backend, Array], Array], rate: float, seed: int) -> Array:
        """Call `train` on the rows of `sample_ids`, near where they are stored."""

    def fit(self) -> Fit: ...

    def change(self, removed: np.ndarray, rows: Any, ids: np.ndarray, undo: Undo, progress: bool | None) -> None:
        """Remove distinct present ids, then add `rows` (or None) under distinct absent `ids`."""

    def refiled(self, partition: Partition, progress: bool | None) -> Storage:
        """The same rows under other centroids. This storage must not change afterwards."""
