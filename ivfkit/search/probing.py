"""Approximate search: the k best rows of the cells that a rule chooses, or of a given number of nearest cells."""

from collections.abc import Iterator

import numpy as np

from ivfkit._core.arrays import Array
from ivfkit._core.spans import batches
from ivfkit.backend.base import REFUSED, Found
from ivfkit.backend.packing import no_results
from ivfkit.backend.signs import sigmas_for_nprobe
from ivfkit.backend.stopping import Rule
from ivfkit.inputs.rows import Rows
from ivfkit.search.rounds import search_in_rounds
from ivfkit.storage.base import RowSet

PROBE_BYTES = 32  # Scratch for each (query, cell) pair while cells are chosen.
FEW_ROWS = 2048  # So few that scanning them all costs about as much as choosing among them.
PILOT_QUERIES = 32  # Answered first, in a batch many times their number, to see what suits the rest.


def search_all(allowed: RowSet, queries: Array, k: int, limit: float = np.inf) -> Found:
    keys, ids = no_results(allowed.backend, len(queries), k, limit)
    return Found(keys, ids, allowed.scan(queries, None, keys, ids))


def search_by_rule(allowed: RowSet, rows: Rows, part: slice, k: int, rule: Rule) -> Found:
    """Takes the caller's own queries, so that the usual search is one step of the backend."""
    backend, partition = allowed.backend, allowed.partition
    if table := allowed.table_for(part.stop - part.start):
        found, fewest = backend.search(partition.probing, table, rows.as_float32(backend, part), rule, k)
        if fewest != REFUSED:
            return found
    return search_in_rounds(allowed, partition.prepare(rows.read(backend, part)), k, rule)  # Names a refused query.


def search_probes(allowed: RowSet, rows: Rows, part: slice, k: int, nprobe: int) -> Found:
    """The same for the first max(nprobe, p) cells, where p cells hold k rows."""
    backend, partition, found = allowed.backend, allowed.partition, None
    sigmas = sigmas_for_nprobe(nprobe, partition.nlist)
    if nprobe < partition.nlist and (table := allowed.table_for(part.stop - part.start)):
        found, fewest = backend.search(partition.probing, table, rows.as_float32(backend, part), nprobe, k)
        if fewest >= k:
            return found
    queries = partition.prepare(rows.read(backend, part))  # Names any query that was refused.
    if found is None:
        keys, ids = no_results(backend, len(queries), k)
        found = Found(keys, ids, allowed.scan(queries, _first_cells(allowed, queries, nprobe), keys, ids, sigmas))
    found = Found(*map(backend.asarray, found))
    for short, probes in further_cells(allowed, queries, found.rows_scanned, k, nprobe):
        scan_more(allowed, queries, found, short, probes, sigmas)
    return found


def _first_cells(allowed: RowSet, queries: Array, nprobe: int) -> Array:
    partition, xp = allowed.partition, allowed.backend.xp
    if nprobe < partition.nlist:
        return partition.probing.first(queries, nprobe)
    # Every cell will be scanned, so only the first one's place matters.
    homes = partition.probing.first(queries, 1)
    return (homes + xp.arange(partition.nlist, dtype=np.int64)) % partition.nlist


def further_cells(allowed: RowSet, queries: Array, scanned: Array, k: int, done: int) -> Iterator[tuple[Array, Array]]:
    """Queries whose first `done` cells hold under k rows, with the cells that complete their prefix.

    The caller adds each yield's rows to `scanned` before taking the next.
    """
    backend, nlist, k = allowed.backend, allowed.partition.nlist, min(k, allowed.count)
    xp = backend.xp
    while allowed.fewest_rows[done - 1] < k and len(short := xp.flatnonzero(scanned < k)):
        width = min(nlist, max(4 * done, 2 * k * nlist // allowed.count, 8))
        eligible = backend.asarray(allowed.eligible)
        for part in batches(backend, len(short), PROBE_BYTES * width):
            which = short[part]
            cells = allowed.partition.probing.first(queries[which], width)[:, done:]
            sizes = eligible[cells]
            held_before = scanned[which][:, None] + xp.cumsum(sizes, axis=1) - sizes
            yield which, xp.ascontiguousarray(xp.where(held_before < k, cells, -1))
        done = width


def scan_more(allowed: RowSet, queries: Array, found: Found, which: Array, probes: Array, sigmas: float) -> None:
    keys, ids = found.keys[which], found.ids[which]
    found.rows_scanned[which] += allowed.scan(queries[which], probes, keys, ids, sigmas)
    found.keys[which], found.ids[which] = keys, ids
