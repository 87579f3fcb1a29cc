"""Sample queries of several kinds, and the cells of their true neighbours: all that recall estimates need."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit._core.spans import batches
from ivfkit.backend.base import Found
from ivfkit.backend.signs import NEARLY_SURE
from ivfkit.search.exact import PAIR_BYTES, search_exact
from ivfkit.search.rounds import Routed, first_round, scan_cells
from ivfkit.storage.base import Storage

STORED_QUERIES, HARD_QUERIES = 768, 256
_COPY_ALLOWANCES = (4, 40, 400)
TOPIC_SHARES = (0.025, 0.12)  # Of the cells, at most: for a small topic and a large one.
_HIDDEN = np.float32(np.inf)


class Panel(NamedTuple):
    routed: Routed
    is_stored: bool  # Whether the queries are rows of the index, and so must not find themselves or their copies.

    def first(self, count: int) -> "Panel":
        return Panel(self.routed.take(slice(count)), self.is_stored)


class Truth(NamedTuple):
    """Of those queries of a panel whose neighbours could be told from their copies."""

    routed: Routed
    cells: Ints  # (queries, depth): of the true neighbours, best first.
    ids: Longs
    keys: Floats
    copies: Floats  # (queries, 2): the least and greatest key of the rows left out.
    left_out: np.ndarray  # How many those are.

    def kth_key(self, found: Found, k: int) -> Floats:
        keys = to_host(found.keys)
        return np.sort(np.where(_is_within(keys, self.copies), _HIDDEN, keys), axis=1)[:, k - 1]


def _is_within(keys: Floats, limits: Floats) -> np.ndarray:
    return (keys >= limits[:, :1]) & (keys <= limits[:, 1:])


def _panel(storage: Storage, rows: np.ndarray, is_stored: bool = False) -> Panel:
    partition = storage.partition
    queries = partition.prepare(partition.backend.asarray(np.ascontiguousarray(rows, np.float32)))
    return Panel(Routed.of(storage.all_rows, queries), is_stored)


def of_given_queries(storage: Storage, queries: Floats) -> Panel:
    return Panel(Routed.of(storage.all_rows, storage.partition.backend.asarray(queries)), False)


def of_stored_rows(storage: Storage, seed: int) -> Panel:
    """Distinct rows, in a random order."""
    rows = to_host(storage.fetch(storage.sample_ids(STORED_QUERIES / max(storage.count, 1), seed)))
    rows = rows[list({row.tobytes(): number for number, row in enumerate(rows)}.values())]
    return _panel(storage, np.random.default_rng(seed).permutation(rows), is_stored=True)


def _in_topic(cell_keys: Floats, share: float, random: np.random.Generator) -> np.ndarray:
    """Marks each query's nearest cells: up to a share of them, and never all."""
    most = max(share * cell_keys.shape[1], 1)
    counts = np.ceil(random.uniform(0.1, 1, (len(cell_keys), 1)) * most).astype(int)
    return cell_keys < np.take_along_axis(
        np.sort(cell_keys, axis=1), np.minimum(counts, cell_keys.shape[1] - 1), axis=1
    )


def as_new_topic(storage: Storage, truth: Truth, share: float, seed: int) -> Truth:
    """As if the centroids around each query had never been trained, so that its neighbours were filed under others."""
    partition, (queries, cell_keys) = storage.partition, truth.routed
    backend, depth, cells = partition.backend, truth.ids.shape[1], np.empty_like(truth.cells)
    filing_keys = to_host(backend.distances(partition.filing, backend.asarray(queries)))
    is_missing = _in_topic(filing_keys, share, np.random.default_rng([seed, 2]))
    for part in batches(backend, len(queries), 8 * depth * (partition.nlist + partition.dim)):
        keys = to_host(backend.distances(partition.filing, partition.prepare(storage.fetch(truth.ids[part].ravel()))))
        cells[part] = np.where(is_missing[part, None], _HIDDEN, keys.reshape(-1, depth, partition.nlist)).argmin(axis=2)
    return truth._replace(routed=Routed(queries, np.where(is_missing, _HIDDEN, cell_keys)), cells=cells)


def of_missing_topics(stored: Panel, seed: int) -> Panel:
    """Stored rows from which the cells around them are hidden."""
    rows, cell_keys = stored.routed.take(slice(-HARD_QUERIES, None))
    is_missing = _in_topic(cell_keys, TOPIC_SHARES[-1], np.random.default_rng([seed, 3]))
    return Panel(Routed(rows, np.where(is_missing, _HIDDEN, cell_keys)), is_stored=True)


def of_hard_queries(storage: Storage, stored: Panel, seed: int) -> Iterator[Panel]:
    """Queries unlike any stored row, made from a sample of those."""
    random, rows = np.random.default_rng([seed, 1]), stored.routed.queries
    picks = random.integers(len(rows), size=(6, HARD_QUERIES))
    yield _panel(storage, rows[picks[:3]].mean(axis=0))  # Between topics.
    yield _panel(storage, 0.7 * rows[picks[3]] + 0.3 * rows[picks[4]])  # A row, disguised.
    dim, mean = rows.shape[1], rows.mean(axis=0)
    is_kept = (np.arange(dim) + random.integers(dim, size=(HARD_QUERIES, 1))) % dim < dim / 2
    yield _panel(storage, rows[picks[5]] * is_kept)  # Half blank.
    # Each component from another row. Under ip, what all rows have in common only makes a query easier.
    shuffled = np.take_along_axis(rows, random.integers(len(rows), size=(HARD_QUERIES, dim)), axis=0)
    yield _panel(storage, shuffled - mean * (not storage.partition.metric.is_distance))


def _best_rows(storage: Storage, routed: Routed, k: int) -> tuple[Floats, np.ndarray]:
    allowed, pieces = storage.all_rows, []
    for part in batches(allowed.backend, len(routed.queries), PAIR_BYTES * allowed.partition.nlist + 40 * k):
        queries, cell_keys = some = routed.take(part)
        if (cell_keys < _HIDDEN).all():
            found = search_exact(allowed, allowed.backend.asarray(queries), k, sigmas=NEARLY_SURE)
        else:
            last, found = first_round(allowed, some, np.full(len(queries), k), k, NEARLY_SURE)
            scan_cells(allowed, queries, (cell_keys > last[:, None]) & (cell_keys < _HIDDEN), found, NEARLY_SURE)
        pieces.append((to_host(found.keys), to_host(found.ids)))
    keys, ids = map(np.concatenate, zip(*pieces, strict=True))
    return keys, ids


def _copy_keys(storage: Storage, queries: Floats, keys: Floats) -> Floats:
    """The range of keys in which each stored row finds itself and its near copies.

    Those lie within half of its distance to its centroid, and well before the next row.
    """
    partition = storage.partition
    radii = to_host(partition.backend.nearest(partition.filing, partition.backend.asarray(queries))[0])[:, None] / 4
    if not partition.metric.is_distance:
        own = -np.vecdot(queries, queries)[:, None]
        slack = radii / 2 - own * np.float32(1e-5)
        return np.hstack([own - slack, own + slack])
    following = np.column_stack([keys[:, 1:], np.where(keys[:, -1:] < radii / 100, _HIDDEN, 0)])
    last = np.where((keys <= radii) & (following / 2 >= keys), keys, 0).max(axis=1)
    return np.column_stack([np.zeros_like(last), last])


def true_neighbours(storage: Storage, panel: Panel, depth: int) -> Truth:
    routed, count = panel.routed, len(panel.routed.queries)
    ids, left_out = np.full((count, depth), -1, np.int64), np.zeros(count, np.int64)
    best = np.empty((count, depth), np.float32)
    copies, pending = np.full((count, 2), np.nan, np.float32), np.arange(count)
    for allowance in _COPY_ALLOWANCES if panel.is_stored else (0,):
        if not len(pending):
            break
        keys, found = _best_rows(storage, routed.take(pending), depth + allowance)
        if panel.is_stored:
            copies[pending] = _copy_keys(storage, routed.queries[pending], keys)
        is_copy = _is_within(keys, copies[pending])
        first = np.argsort(is_copy, axis=1, kind="stable")[:, :depth]
        ids[pending], left_out[pending] = np.take_along_axis(np.where(is_copy, -1, found), first, 1), is_copy.sum(1)
        best[pending] = np.take_along_axis(keys, first, 1)
        pending = pending[(ids[pending, -1] < 0) & (found[:, -1] >= 0)]
    known = ids[:, -1] >= 0
    cells = storage.cells_of(ids[known].ravel()).reshape(-1, depth)
    return Truth(
        routed if known.all() else routed.take(known), cells, ids[known], best[known], copies[known], left_out[known]
    )
