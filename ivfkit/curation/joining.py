"""Joining every row to those within a limit, in time and memory that follow the rows, however many the pairs.

Each row is a query with room for a few results. A row with more starts a flood through its whole group. A flood
removes each row as it is reached, so no pair in a crowd is measured twice over.
"""

import numpy as np

from ivfkit._core.arrays import Floats, Longs, to_host
from ivfkit._core.progress import Progress
from ivfkit._core.spans import batches
from ivfkit.backend.packing import no_results
from ivfkit.curation import groups
from ivfkit.curation.borders import gaps_for
from ivfkit.search.exact import PAIR_BYTES, search_exact
from ivfkit.storage.base import Storage
from ivfkit.storage.part import order_by_cell

_ROOMS = (4, 64)
_STRIDES = (4096, 64, 1)  # A few rows go first, to find the crowds while that is cheap.
_FLOOD_RESULTS, _FLOOD_ROOM, _GROWTH = 1 << 16, 16, 8


class Joining:
    def __init__(self, storage: Storage, limit: float, recall: float, seed: int) -> None:
        """The ids are the row numbers. The storage is a value, and is not changed."""
        self._storage, self._limit = storage, limit
        self._parents, self._is_flooded = np.arange(storage.count), np.zeros(storage.count, bool)
        self._by_cell = order_by_cell(storage.cells_of(self._parents), storage.partition.nlist)
        self._gaps = gaps_for(storage, self._by_cell, limit, recall, seed)

    def labels(self, progress: bool | None) -> Longs:
        partition = self._storage.partition
        query_bytes = 8 * partition.dim + (16 if self._gaps else PAIR_BYTES) * partition.nlist
        with Progress("Joining", len(self._parents), progress) as bar:
            for stride in _STRIDES:
                for part in batches(partition.backend, len(ordered := self._by_cell[::stride]), query_bytes):
                    self._join(ordered[part][~self._is_flooded[ordered[part]]])
                    bar.advance((part.stop - part.start) * (stride == 1))
        return groups.labels_of(self._parents)

    def _queries(self, rows: Longs) -> Floats:
        return self._storage.partition.prepare(self._storage.fetch(rows))

    def _neighbours(self, queries: Floats, room: int, gap: float | None) -> Longs:
        allowed, partition = self._storage.all_rows, self._storage.partition
        backend, xp = partition.backend, partition.backend.xp
        if not allowed.count:
            return np.full((len(queries), room), -1)
        if gap is None:
            return to_host(search_exact(allowed, queries, room, self._limit).ids)
        cell_keys = backend.routing_keys(partition.probing, queries)
        flat, places, width = backend.within(cell_keys, cell_keys.min(axis=1) + np.float32(gap))
        probes = xp.full((len(queries), width), -1, np.int64)
        probes[flat // partition.nlist, places] = flat % partition.nlist
        keys, ids = no_results(backend, len(queries), room, self._limit)
        allowed.scan(queries, probes, keys, ids)
        return to_host(ids)

    def _join(self, rows: Longs) -> None:
        for room in _ROOMS:
            if len(rows):
                found = self._neighbours(self._queries(rows), room, self._gaps and self._gaps.either)
                groups.join(self._parents, rows, found)
                rows = rows[found[:, -1] >= 0]
        for row in rows.tolist():
            if not self._is_flooded[row]:
                self._flood(np.array([row]))

    def _flood(self, seed: Longs) -> None:
        """Removed rows can no longer be fetched, so they are read from the value that the flood began with."""
        whole, waiting, room = self._storage, self._reach(seed, seed), _FLOOD_ROOM
        while len(waiting):
            asked, waiting = np.split(waiting, [max(_FLOOD_RESULTS // max(room, whole.partition.nlist // 16), 1)])
            queries = whole.partition.prepare(whole.fetch(asked))
            found = self._neighbours(queries, room, self._gaps and self._gaps.each)
            is_full = found[:, -1] >= 0
            waiting = np.concatenate([asked[is_full], waiting, self._reach(seed, np.unique(found[found >= 0]))])
            room = min(room * _GROWTH, _FLOOD_RESULTS) if is_full.any() else _FLOOD_ROOM

    def _reach(self, seed: Longs, rows: Longs) -> Longs:
        if len(rows):
            groups.join(self._parents, seed, rows[None])
            self._is_flooded[rows], self._storage = True, self._storage.changed(rows, None, False)
        return rows
