"""From the user's queries to keys and ids, a batch at a time."""

import numpy as np

from ivfkit._core.arrays import Array, full_like
from ivfkit._core.progress import Progress
from ivfkit._core.spans import batches
from ivfkit.backend.base import Found, Shortcut
from ivfkit.backend.packing import no_results
from ivfkit.backend.stopping import Rule
from ivfkit.inputs.rows import Rows
from ivfkit.search import exact, probing, radius
from ivfkit.search.batches import in_batches, queries_a_batch
from ivfkit.search.effort import Effort, Exact
from ivfkit.storage.base import RowSet


def search(allowed: RowSet, queries: Rows, k: int, effort: Effort, progress: bool | None) -> Found:
    backend, partition = allowed.backend, allowed.partition
    depth, effort = min(k, max(allowed.count, 1)), min(effort, partition.nlist) if isinstance(effort, int) else effort
    if isinstance(effort, Rule) and allowed.table is not None:
        pair_bytes = 0  # The backend splits the batch as it needs.
    else:
        pair_bytes = probing.PROBE_BYTES * effort if isinstance(effort, int) else exact.PAIR_BYTES * partition.nlist

    def answer(part: slice) -> Found:
        if isinstance(effort, Rule):
            return probing.search_by_rule(allowed, queries, part, depth, effort)
        if isinstance(effort, int):
            return probing.search_probes(allowed, queries, part, depth, effort)
        batch = partition.prepare(queries.read(backend, part))
        return (exact.search_exact if effort is Exact.BY_BOUNDS else probing.search_all)(allowed, batch, depth)

    if not queries.count:
        return Found(*no_results(backend, 0, k), backend.xp.zeros(0, np.int64))
    found = in_batches(answer, queries.count, queries_a_batch(backend, pair_bytes + 4 * partition.dim, depth), progress)
    if depth == k:
        return found
    keys, ids = full_like(found.keys, (queries.count, k), np.inf), full_like(found.ids, (queries.count, k), -1)
    keys[:, :depth], ids[:, :depth] = found.keys, found.ids
    return Found(keys, ids, found.rows_scanned)


def shortcut(allowed: RowSet, k: int, effort: Effort) -> Shortcut | None:
    """For later small searches of the same rows."""
    partition = allowed.partition
    if effort is Exact.BY_BOUNDS or allowed.table is None or k > allowed.count:
        return None
    effort = (
        partition.nlist
        if isinstance(effort, Exact)
        else min(effort, partition.nlist)
        if isinstance(effort, int)
        else effort
    )
    return allowed.backend.shortcut(partition.probing, allowed.table, effort, k)


def search_radius(allowed: RowSet, queries: Rows, limit: float, progress: bool | None) -> tuple[Array, Array, Array]:
    """Offsets, keys and ids."""
    backend, partition, xp = allowed.backend, allowed.partition, allowed.backend.xp
    keys, ids = no_results(backend, 0, 1)
    pieces = [(xp.zeros(1, ids.dtype), keys[:, 0], ids[:, 0])]
    room, pilot = radius.LEAST_ROOM, probing.PILOT_QUERIES if queries.count >= 8 * probing.PILOT_QUERIES else 0
    query_bytes = exact.PAIR_BYTES * partition.nlist + 4 * partition.dim
    with Progress("Searching", queries.count, progress) as bar:
        for part in (*batches(backend, pilot, query_bytes), *batches(backend, queries.count, query_bytes, pilot)):
            pieces.append(radius.search_within(allowed, partition.prepare(queries.read(backend, part)), limit, room))
            room = radius.room_for(pieces[-1][0])
            bar.advance(part.stop - part.start)
    counts, keys, ids = (xp.concatenate(field) for field in zip(*pieces, strict=True))
    return xp.cumsum(counts), keys, ids
