"""`Backend.search` on the CPU: worked out once for a table, an effort and a k, and then run for any queries."""

import threading

import numpy as np

from ivfkit._core.arrays import Floats, Longs
from ivfkit._core.spans import HasScratch
from ivfkit.backend.base import Found, Shortcut
from ivfkit.backend.cpu import threads
from ivfkit.backend.cpu.costs import most_queries, scan_cost
from ivfkit.backend.cpu.routines import ROUTINES, scanning
from ivfkit.backend.packing import Centroids
from ivfkit.backend.signs import sigmas_for_nprobe
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import Table

_USUAL_SHARE_PROBED = 16
_BYTE, _FLOAT, _LONG = map(np.dtype, (np.uint8, np.float32, np.int64))
_MOST_SHORT_QUERIES = 64
_MOST_KEPT_BYTES = 4 << 20


class _Scratch(threading.local):
    memory = np.empty(0, _BYTE)


_scratch = _Scratch()


class WholeSearch:
    def __init__(self, centroids: Centroids, table: Table, effort: int | Rule, k: int) -> None:
        self._held, self._table, self._k = (centroids, effort), table, k  # Compiled code has only their addresses.
        tables = centroids.table.descriptor_address, table.descriptor_address
        self._given: tuple[float, ...]
        if isinstance(effort, Rule):
            self._routine, self._width = ROUTINES[table.blocks.codec].search_by_rule, 0
            self._given = (*tables, effort.record_address)
        else:
            sigmas = sigmas_for_nprobe(effort, table.cells)
            self._routine, self._width = scanning(table.blocks.codec, sigmas).search_nearest, effort
            self._given = (*tables, effort, sigmas)
        self._shape = table.dim, table.cells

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
        self._table.raise_if_damaged()
        return Found(keys, ids, scanned), min(fewest)

    def shortcut(self) -> Shortcut:
        """Every step of it is a good part of a microsecond, since the scan has pushed Python out of the cache."""
        search, given, k, row = self._routine.call.native, self._given, self._k, (self._table.dim,)
        empty, sizes = np.empty, dict[tuple[int, ...], tuple[int, int]]()

        def few(queries: np.ndarray) -> tuple[Floats, Longs, Longs] | None:
            if queries.shape == row:
                queries = queries[None]
            count, size = sizes.get(queries.shape) or self._size_if_short(queries.shape, sizes)
            if not size or queries.dtype is not _FLOAT or not ((flags := queries.flags).c_contiguous and flags.aligned):
                return None
            if len(work := _scratch.memory) < size:
                work = _scratch.memory = empty(size, _BYTE)
            found = empty((count, k), _FLOAT), empty((count, k), _LONG), empty(count, _LONG)
            return found if search(*given, queries, *found, work) >= k else None

        return few

    def _size_if_short(self, shape: tuple[int, ...], sizes: dict[tuple[int, ...], tuple[int, int]]) -> tuple[int, int]:
        """The number of queries and the bytes of scratch memory, or zeros."""
        count = shape[0] if shape[1:] == self._shape[:1] else 0
        is_shared = count > 1 and threads.is_worth_splitting(count * self._query_cost())
        if not 0 < count <= _MOST_SHORT_QUERIES or is_shared or self._work_bytes(count) > _MOST_KEPT_BYTES:
            return 0, 0
        return sizes.setdefault(shape, (count, self._work_bytes(count)))
