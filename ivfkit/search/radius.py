"""Radius search: exact search under a limit, repeated with more room for the queries that fill up."""

import numpy as np

from ivfkit.backend.base import Array
from ivfkit.inputs import spans
from ivfkit.search.exact import search_exact
from ivfkit.storage.base import Scope

FIRST_ROOM = 128
_GROWTH = 16


def search_within(scope: Scope, queries: Array, limit: float) -> tuple[Array, Array, Array]:
    """Each query's number of results, then all the keys and ids, query by query."""
    backend, xp = scope.backend, scope.backend.xp
    counts, pending, room = xp.zeros(len(queries), np.int64), xp.arange(len(queries)), FIRST_ROOM
    finished = []
    while len(pending):
        room, unfinished = min(room, scope.count + 1), []
        for part in spans(len(pending), backend.scratch_bytes // (32 * room)):
            which = pending[part]
            keys, ids, _ = search_exact(scope, queries[which], room, limit)
            complete = ids[:, -1] < 0
            real = (ids >= 0) & complete[:, None]
            counts[which] = real.sum(axis=1)
            finished.append((which[complete], keys[real], ids[real]))
            unfinished.append(which[~complete])
        pending, room = xp.concatenate(unfinished), room * _GROWTH

    starts, total = xp.cumsum(counts) - counts, int(counts.sum())
    all_keys, all_ids = xp.empty(total, np.float32), xp.empty(total, np.int64)
    for which, keys, ids in finished:
        ends, steps = xp.cumsum(counts[which]), xp.arange(len(keys))
        places = steps + (starts[which] - ends + counts[which])[xp.searchsorted(ends, steps, side="right")]
        all_keys[places], all_ids[places] = keys, ids
    return counts, all_keys, all_ids
