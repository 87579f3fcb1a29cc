"""What a backend supplies: an array namespace, memory, and the primitives.

Primitives trust their input: C-contiguous arrays of the stated type, on the backend's device.
They rank by one of the keys in `_core/metrics.py`, smallest first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from ivfkit._core.arrays import Array
from ivfkit.backend.packing import Centroids, TableBackend
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import RowSource, Table
from ivfkit.backend.tally import FixedPoint

REFUSED = -1  # In place of the fewest rows scanned.


class Found(NamedTuple):
    keys: Array
    ids: Array
    rows_scanned: Array


# From any NumPy array to keys, ids and rows scanned. It gives None if the queries need converting, are refused,
# are many, or find under k rows.
Shortcut = Callable[[np.ndarray], tuple[Array, Array, Array] | None]


class ChunkedRows(Protocol):
    count: int
    weights: Array | None  # float64
    carryover_bytes: int  # Host memory that may go to speeding up the next assignment.

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        """The same pieces every time."""


class Assignment(NamedTuple):
    labels: Array
    keys: Array
    carryover: object  # Whatever the backend keeps for the next assignment of these rows.


class SeedPool(NamedTuple):
    """Rows to pick seeds from. A row's share is its weight times its key, cut to an integer."""

    rows: Centroids
    keys: np.ndarray  # float32: from each row to its nearest seed so far
    weights: np.ndarray  # float64: such that the shares total under 2^62
    enough: int  # Picking stops once they total no more than this.


class Backend(TableBackend, Protocol):
    name: str
    scratch_bytes: int  # Batches are split so that their working arrays stay near this size.
    work_between_waits: int  # How many multiplications are worth queuing before waiting for their outcome.
    checks_pages: bool  # Whether it can scan a mapped table, checking each page as it comes to it.
    reads_any_host_memory: bool  # Whether a page of rows may lie in a mapped file.

    def activate(self) -> AbstractContextManager[object]:
        """The context in which every other call is made."""

    def drain(self) -> None:
        """Wait for any work that an interrupted call has left running, on whichever thread."""

    def spare_bytes(self) -> int:
        """How much memory may go to keeping converted input between passes."""

    def has_room(self, size: int) -> bool:
        """Whether the device can take this many more bytes, and still work."""

    def host_zeros(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """Memory on the host in which a page of rows may lie."""

    def magnitudes(self, rows: Array) -> tuple[float, float]:
        """The largest magnitude (NaN if there is one) and the smallest above zero (else inf)."""

    def norms(self, rows: Array) -> Array:
        """Each row's float32 length, or 0 where that would be subnormal."""

    def unit_rows(self, rows: Array) -> Array:
        """Rows divided by their norms; zero rows stay zero."""

    def read_rows(self, source: RowSource, slots: Array, rows: Array) -> None:
        """Fill `rows` from the int32 `slots` of a paged store."""

    def write_rows(self, source: RowSource, slots: Array, rows: Array) -> None:
        """Copy `rows` to the int32 `slots` of a paged store."""

    def distances(self, centroids: Centroids, queries: Array) -> Array:
        """The key of every query against every centroid."""

    def routing_keys(self, centroids: Centroids, queries: Array) -> Array:
        """The same for the stopping rule: estimates, but for the centroids that could be the nearest."""

    def nearest(self, centroids: Centroids, rows: Array) -> tuple[Array, Array]:
        """Each row's least key, and the int32 number of that centroid. Not for ip."""

    def assign(
        self, centroids: Centroids, rows: ChunkedRows, sums_in: FixedPoint, before: Assignment | None
    ) -> tuple[Assignment, Array]:
        """`nearest` for every chunk, with a tally (see `tally.py`) of how that differs from `before`."""

    def sum_rows(self, sums: Array, sums_in: FixedPoint, rows: Array, labels: Array, previous: Array | None) -> None:
        """Add each (row, 1) to `sums[label]`.

        With `previous`, only rows whose label changed count, and they leave their old sum.
        """

    def move_centroids(
        self, centroids: Array, spherical: bool, sums_in: FixedPoint, tally: Array, sums: Array, report: Array
    ) -> Array:
        """Add a tally's sums to `sums`, and return their `means`. Fills `report`, which `tally.Report` reads."""

    def choose_seeds(self, pool: SeedPool, draws: np.ndarray) -> np.ndarray:
        """Greedy k-means++: the numbers of the rows picked, on the host, one at most for each row of `draws`.

        Each of that row's fractions of the running total of shares names a candidate. The first of those
        that leave the least total is picked.
        """

    def search(
        self, centroids: Centroids, table: Table, queries: Array, effort: int | Rule, k: int
    ) -> tuple[Found, int]:
        """A whole search in one step: `scan` for k rows that many nearest cells, or those that a rule chooses.

        `queries` are neither normalised nor checked. They may be on the host, and then so are the results.
        Also returns the fewest rows scanned for any query; or `REFUSED`, with void results, if a query
        holds NaN or a magnitude above `rounding.LARGEST_MAGNITUDE`.
        """

    def shortcut(self, centroids: Centroids, table: Table, effort: int | Rule, k: int) -> Shortcut | None:
        """`search` for a few queries on the host, with all else settled now; or None if that would save nothing."""

    def within(self, values: Array, limits: Array) -> tuple[Array, Array, int]:
        """The float32 `values`, (rows, columns), that are at most their row's limit.

        Returns their ascending int64 flat indices, each one's place among its row's, and the most in a row.
        """
