"""Radius search: a search for the nearest rows under a limit, repeated with more room for the queries that fill up."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.progress import Progress
from ivfkit._core.spans import batches
from ivfkit.backend.packing import no_results
from ivfkit.inputs.rows import Rows
from ivfkit.search import searcher
from ivfkit.search.effort import Effort, Exact
from ivfkit.search.exact import PAIR_BYTES, search_exact
from ivfkit.search.probing import PILOT_QUERIES
from ivfkit.storage.base import RowSet

_EXACT_ROOM = 64  # Unused room costs an exact search little, but makes one for a recall probe farther.
_PROBING_ROOM = 10
_GROWTH = 8


class Reach(NamedTuple):
    limit: float  # The largest key.
    most: int | None = None  # Results for a query.


class _Search(NamedTuple):
    allowed: RowSet
    reach: Reach
    effort_at: Callable[[int], Effort]  # By k.

    def nearest(self, queries: Rows, room: int) -> tuple[Array, Array]:
        """Keys, and ids that are -1 beyond the limit."""
        allowed, effort, backend = self.allowed, self.effort_at(room), self.allowed.backend
        if effort is Exact.BY_BOUNDS:
            prepared = allowed.partition.prepare(queries.convert(backend, slice(None)))
            return search_exact(allowed, prepared, room, self.reach.limit)[:2]
        keys, ids = map(backend.asarray, searcher.search(allowed, queries, room, effort, False)[:2])
        return keys, backend.xp.where(keys <= self.reach.limit, ids, -1)

    def within(self, queries: Array, room: int) -> tuple[Array, Array, Array]:
        """Each query's number of results, then all the keys and ids, query by query."""
        backend, xp = self.allowed.backend, self.allowed.backend.xp
        counts, pending = xp.zeros(len(queries), np.int64), xp.arange(len(queries))
        finished, most = [], min(self.allowed.count + 1, self.reach.most or self.allowed.count + 1)
        while len(pending):
            room, unfinished = min(room, most), []
            for part in batches(backend, len(pending), 32 * room):
                which = pending[part]
                keys, ids = self.nearest(Rows(queries[which]), room)
                complete = (ids[:, -1] < 0) | (room == most)
                real = (ids >= 0) & complete[:, None]
                counts[which] = real.sum(axis=1)
                finished.append((which[complete], keys[real], ids[real]))
                unfinished.append(which[~complete])
            pending, room = xp.concatenate(unfinished), room * _GROWTH

        if len(finished) == 1:
            return counts, *finished[0][1:]
        starts, total = xp.cumsum(counts) - counts, int(counts.sum())
        all_keys, all_ids = xp.empty(total, np.float32), xp.empty(total, np.int64)
        for which, keys, ids in finished:
            ends, steps = xp.cumsum(counts[which]), xp.arange(len(keys))
            places = steps + (starts[which] - ends + counts[which])[xp.searchsorted(ends, steps, side="right")]
            all_keys[places], all_ids[places] = keys, ids
        return counts, all_keys, all_ids


def search_radius(
    allowed: RowSet, queries: Rows, reach: Reach, effort_at: Callable[[int], Effort], progress: bool | None
) -> tuple[Array, Array, Array]:
    """Offsets, keys and ids. Only an exact search learns its room from earlier queries, as no answer depends on it."""
    backend, partition, xp = allowed.backend, allowed.partition, allowed.backend.xp
    search, (keys, ids) = _Search(allowed, reach, effort_at), no_results(backend, 0, 1)
    pieces, is_exact = [(xp.zeros(1, ids.dtype), keys[:, 0], ids[:, 0])], effort_at(_PROBING_ROOM) is Exact.BY_BOUNDS
    room, pilot = _EXACT_ROOM if is_exact else _PROBING_ROOM, PILOT_QUERIES * (queries.count >= 8 * PILOT_QUERIES)
    search = search._replace(effort_at=lambda _: Exact.BY_BOUNDS) if is_exact else search
    query_bytes = PAIR_BYTES * partition.nlist * is_exact + 4 * partition.dim
    with Progress("Searching", queries.count, progress) as bar:
        for part in (*batches(backend, pilot, query_bytes), *batches(backend, queries.count, query_bytes, pilot)):
            pieces.append(search.within(queries.read(backend, part), room))
            if is_exact:
                counts = np.sort(to_host(pieces[-1][0]))
                room = max(_EXACT_ROOM, 2 * int(counts[len(counts) * 9 // 10]))
            bar.advance(part.stop - part.start)
    counts, keys, ids = (xp.concatenate(field) for field in zip(*pieces, strict=True))
    return xp.cumsum(counts), keys, ids
