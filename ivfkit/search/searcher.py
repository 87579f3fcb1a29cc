"""From the user's queries to keys and ids, a batch at a time."""

import numpy as np

from ivfkit._core.arrays import full_like
from ivfkit.backend.base import Found, Shortcut
from ivfkit.backend.packing import no_results
from ivfkit.backend.stopping import Rule
from ivfkit.inputs.rows import Rows
from ivfkit.search import exact, probing
from ivfkit.search.batches import in_batches, queries_a_batch
from ivfkit.search.effort import Effort, Exact
from ivfkit.storage.base import RowSet


def search(allowed: RowSet, queries: Rows, k: int, effort: Effort, progress: bool | None) -> Found:
    backend, partition = allowed.backend, allowed.partition
    depth, effort = min(k, max(allowed.count, 1)), min(effort, partition.nlist) if isinstance(effort, int) else effort
    if isinstance(effort, Rule) and allowed.table_for(0):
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
    table, nlist = allowed.table_for(0), allowed.partition.nlist
    if effort is Exact.BY_BOUNDS or table is None or k > allowed.count:
        return None
    effort = effort if isinstance(effort, Rule) else nlist if isinstance(effort, Exact) else min(effort, nlist)
    return allowed.backend.shortcut(allowed.partition.probing, table, effort, k)
