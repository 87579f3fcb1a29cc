"""Approximate search: the k best rows of the first max(nprobe, p) cells, where p cells hold k rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ivfkit.backend.base import Array, Backend
from ivfkit.backend.packing import no_results
from ivfkit.inputs import spans
from ivfkit.progress import Progress
from ivfkit.storage.base import Scope

PROBE_BYTES = 32  # Scratch for each (query, cell) pair while cells are chosen.


class Found(NamedTuple):
    keys: Array
    ids: Array
    rows_scanned: Array


def in_batches(
    backend: Backend,
    count: int,
    query_bytes: int,
    k: int,
    search: Callable[[slice], Found],
    progress: bool | None = False,
) -> Found:
    """Run `search` over as many queries at a time as scratch memory allows."""
    length = backend.scratch_bytes // (query_bytes + 12 * k)
    if 0 < count <= length and not progress:
        return search(slice(0, count))
    found = Found(*no_results(backend, count, k), backend.xp.zeros(count, np.int64))
    with Progress("Searching", count, progress) as bar:
        for part in spans(count, length):
            for whole, piece in zip(found, search(part), strict=True):
                whole[part] = piece
            bar.advance(part.stop - part.start)
    return found


def search_all(scope: Scope, queries: Array, k: int) -> Found:
    keys, ids = no_results(scope.backend, len(queries), k)
    return Found(keys, ids, scope.scan(queries, None, keys, ids))


def search_probes(scope: Scope, queries: Array, k: int, nprobe: int) -> Found:
    keys, ids = no_results(scope.backend, len(queries), k)
    found = Found(keys, ids, scope.scan(queries, _first_cells(scope, queries, nprobe), keys, ids))
    for short, probes in further_cells(scope, queries, found.rows_scanned, k, nprobe):
        scan_more(scope, queries, found, short, probes)
    return found


def _first_cells(scope: Scope, queries: Array, nprobe: int) -> Array:
    partition, xp = scope.partition, scope.backend.xp
    if nprobe < partition.nlist:
        return partition.probing.first(queries, nprobe)
    # Every cell will be scanned, so only the first one's place matters.
    homes = partition.probing.first(queries, 1)
    return (homes + xp.arange(partition.nlist, dtype=np.int64)) % partition.nlist


def further_cells(scope: Scope, queries: Array, scanned: Array, k: int, done: int) -> Iterator[tuple[Array, Array]]:
    """Queries whose first `done` cells hold under k rows, with the cells that complete their prefix.

    The caller adds each yield's rows to `scanned` before taking the next.
    """
    backend, nlist, k = scope.backend, scope.partition.nlist, min(k, scope.count)
    xp = backend.xp
    while scope.fewest_rows[done - 1] < k and len(short := xp.flatnonzero(scanned < k)):
        width = min(nlist, max(4 * done, 2 * k * nlist // scope.count, 8))
        eligible = backend.asarray(scope.eligible)
        for part in spans(len(short), backend.scratch_bytes // (PROBE_BYTES * width)):
            which = short[part]
            cells = scope.partition.probing.first(queries[which], width)[:, done:]
            sizes = eligible[cells]
            held_before = scanned[which][:, None] + xp.cumsum(sizes, axis=1) - sizes
            yield which, xp.ascontiguousarray(xp.where(held_before < k, cells, -1))
        done = width


def scan_more(scope: Scope, queries: Array, found: Found, which: Array, probes: Array) -> None:
    keys, ids = found.keys[which], found.ids[which]
    found.rows_scanned[which] += scope.scan(queries[which], probes, keys, ids)
    found.keys[which], found.ids[which] = keys, ids
