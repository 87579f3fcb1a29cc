"""`Backend.search` on the CPU: worked out once for a table, an effort and a k, and then run for any queries."""

import numpy as np

from ivfkit._core.arrays import Floats, Longs
from ivfkit._core.spans import HasScratch
from ivfkit.backend.base import Found
from ivfkit.backend.cpu import threads
from ivfkit.backend.cpu.costs import most_queries, scan_cost
from ivfkit.backend.cpu.routines import ROUTINES
from ivfkit.backend.packing import Centroids
from ivfkit.backend.signs import sigmas_for_nprobe
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import Table

_USUAL_SHARE_PROBED = 16
_BYTE, _FLOAT, _LONG = map(np.dtype, (np.uint8, np.float32, np.int64))
_MOST_SHORT_QUERIES = 64


class WholeSearch:
    def __init__(self, centroids: Centroids, table: Table, effort: int | Rule, k: int) -> None:
        self._held, self._table, self._k = (centroids, effort), table, k  # Compiled code has only their addresses.
        routines, tables = ROUTINES[table.blocks.codec], (centroids.table.descriptor_address, table.descriptor_address)
        self._given: tuple[float, ...]
        if isinstance(effort, Rule):
            self._routine, self._width, self._given = routines.search_by_rule, 0, (*tables, effort.record_address)
        else:
            self._routine, self._width = routines.search_nearest, effort
            self._given = (*tables, effort, sigmas_for_nprobe(effort, table.cells))
        self._shape, self._short_bytes = (table.dim, table.cells), dict[int, int]()

    def _work_bytes(self, count: int) -> int:
        return self._routine.work_bytes(*self._shape, count, self._width, self._k)

    def _query_cost(self) -> float:
        dim, cells = self._shape
        return cells * (dim + 16) / 150 + scan_cost(self._table, self._width or cells // _USUAL_SHARE_PROBED, self._k)

    def in_pieces(self, backend: HasScratch, queries: Floats) -> tuple[Found, int]:
        count, k, fewest = len(queries), self._k, []
        keys, ids, scanned = np.empty((count, k), _FLOAT), np.empty((count, k), _LONG), np.empty(count, _LONG)

        def task(part: slice) -> None:
            work = np.empty(self._work_bytes(len(scanned[part])), _BYTE)
            fewest.append(self._routine.call(*self._given, queries[part], keys[part], ids[part], scanned[part], work))

        if count == 1:
            task(slice(1))
        else:
            threads.split(
                task, count, self._query_cost(), most_queries(backend, self._work_bytes(101) - self._work_bytes(100))
            )
        return Found(keys, ids, scanned), min(fewest)

    def __call__(self, queries: np.ndarray) -> tuple[Floats, Longs, Longs] | None:
        """See `Backend.shortcut`. Every step here is a good part of a microsecond."""
        if queries.ndim == 1:
            queries = queries[None]
        if (
            queries.dtype is not _FLOAT
            or queries.shape[1:] != self._shape[:1]
            or not (flags := queries.flags).c_contiguous
        ):
            return None
        size = self._short_bytes.get(count := len(queries)) or self._bytes_if_short(count)
        if not size or not flags.aligned:
            return None
        shape, empty = (count, self._k), np.empty
        found = empty(shape, _FLOAT), empty(shape, _LONG), empty(count, _LONG)
        return found if self._routine.call(*self._given, queries, *found, empty(size, _BYTE)) >= self._k else None

    def _bytes_if_short(self, count: int) -> int:
        if not 0 < count <= _MOST_SHORT_QUERIES or (
            count > 1 and threads.is_worth_splitting(count * self._query_cost())
        ):
            return 0
        return self._short_bytes.setdefault(count, self._work_bytes(count))
