"""Exact search: visit every cell that a bound cannot rule out. docs/exactness.md has the proofs."""

from typing import NamedTuple

import numpy as np

from ivfkit._core import rounding
from ivfkit._core.arrays import Array
from ivfkit._core.spans import spans
from ivfkit.backend.base import Found
from ivfkit.backend.packing import no_results
from ivfkit.backend.signs import PROVEN
from ivfkit.search.probing import FEW_ROWS, PILOT_QUERIES, further_cells, scan_more, search_all
from ivfkit.storage.base import RowSet

PAIR_BYTES = 40
_LARGEST = float(np.finfo(np.float32).max)
_ZERO_ROW_KEY = 2.0
_WEAK_PRUNING = 0.3  # The share of rows scanned.

# With many cells in reach, those in the nearest tenth of the way go first and shrink the reach.
_MANY_CELLS = 8
_EARLY_SHARE = 0.1

_STRIP_BYTES, _MOST_STRIPS = 512 << 10, 256

_MORE_ANCHORS = 4
_CELL_VALUES_AN_ANCHOR = 40_000


class Pairs(NamedTuple):
    """The (query, cell) pairs in reach."""

    flat: Array  # Places in a (queries, nlist) matrix.
    queries: Array
    cells: Array
    places: Array  # Among its query's pairs.
    width: int  # The most pairs that a query has.


def search_exact(allowed: RowSet, queries: Array, k: int, limit: float = np.inf, sigmas: float = PROVEN) -> Found:
    """The k best rows whose keys do not exceed `limit`. Calibration, which can bear a rare miss, lowers `sigmas`."""
    if allowed.count <= FEW_ROWS and len(queries) >= 8 * PILOT_QUERIES:
        scanned = int(_search_by_bounds(allowed, queries[:PILOT_QUERIES], k, limit, sigmas).rows_scanned.sum())
        if scanned > _WEAK_PRUNING * PILOT_QUERIES * allowed.count:
            return search_all(allowed, queries, k, limit)
    return _search_by_bounds(allowed, queries, k, limit, sigmas)


def _search_by_bounds(allowed: RowSet, queries: Array, k: int, limit: float, sigmas: float) -> Found:
    backend, partition, xp = allowed.backend, allowed.partition, allowed.backend.xp
    everyone = xp.arange(len(queries))
    centroid_keys = backend.distances(partition.probing, queries)
    homes = centroid_keys.argmin(axis=1).astype(np.int64, copy=False)
    home_keys = centroid_keys[everyone, homes].astype(np.float64)

    keys, ids = no_results(backend, len(queries), k, limit)
    found = Found(keys, ids, allowed.scan(queries, homes[:, None], keys, ids, sigmas))
    centroid_keys[everyone, homes] = np.inf  # Marks a cell as visited.
    if limit == np.inf:
        for short, probes in further_cells(allowed, queries, found.rows_scanned, k, 1):
            scan_more(allowed, queries, found, short, probes, sigmas)
            centroid_keys[short[:, None], xp.where(probes < 0, homes[short][:, None], probes)] = np.inf

    worst = xp.minimum(keys[:, -1], _LARGEST).astype(np.float64)
    nearest: Array | float = 0.0
    if not partition.metric.is_distance:
        pairs, floors, nearest = _cells_by_radius(allowed, queries, centroid_keys, worst)
    else:
        pairs, floors = _cells_by_bisector(allowed, centroid_keys, homes, home_keys, worst)
    del centroid_keys

    if len(floors) > _MANY_CELLS * len(queries):
        early = floors <= (nearest + _EARLY_SHARE * (worst - nearest))[pairs.queries]
        _visit(allowed, queries, found, pairs, early, sigmas)
        floors = xp.where(early, np.inf, floors)
    _visit(allowed, queries, found, pairs, floors <= xp.minimum(keys[:, -1], _LARGEST)[pairs.queries], sigmas)
    return found


def _pairs_within(allowed: RowSet, values: Array, limits: Array) -> Pairs:
    flat, places, width = allowed.backend.within(
        values, allowed.backend.xp.minimum(limits, _LARGEST).astype(np.float32)
    )
    queries = flat // allowed.partition.nlist
    return Pairs(flat, queries, flat - queries * allowed.partition.nlist, places, width)


def _cells_by_bisector(
    allowed: RowSet, centroid_keys: Array, homes: Array, home_keys: Array, worst: Array
) -> tuple[Pairs, Array]:
    """The pairs in reach, each with a floor under the keys of the rows that could matter.

    Spoils `centroid_keys`.
    """
    partition, xp = allowed.partition, allowed.backend.xp
    margin, tiny = rounding.relative_margin(partition.dim), rounding.length_floor(partition.dim)
    reach = xp.sqrt(xp.maximum(worst, 0)) * (1 + margin) + tiny
    farthest_key = (xp.sqrt(home_keys) * (1 + margin) + 2 * (reach + tiny)) ** 2 * (1 + 2 * margin)
    # Under cosine, zero rows lie in cell 0 at key 2 from everything. A reach that long takes in every cell.
    flat, which, cells, *_ = pairs = _pairs_within(allowed, centroid_keys, farthest_key)
    cell_keys = centroid_keys.ravel()[flat] * np.float64(1 - margin)

    def bisector_floors(anchors: Array, anchor_keys: Array) -> Array:
        misfiling = margin * (xp.sqrt(anchor_keys) * (1 + margin) + tiny + reach) ** 2 + tiny**2
        excess = xp.maximum(cell_keys - (anchor_keys * (1 + margin) + misfiling)[which], 0)
        squared_gaps = partition.squared_gaps(anchors, which, cells) * np.float64(1 + margin) + tiny**2
        return excess**2 / squared_gaps * ((1 - margin) / 4) - tiny**2

    floors, everyone = bisector_floors(homes, home_keys), xp.arange(len(homes))
    # The bisector with any centroid gives a floor. Costly cells repay trying the next nearest too.
    for _ in range(min(_MORE_ANCHORS, allowed.count * partition.dim // (partition.nlist * _CELL_VALUES_AN_ANCHOR))):
        anchors = centroid_keys.argmin(axis=1)
        floors = xp.maximum(floors, bisector_floors(anchors, centroid_keys[everyone, anchors].astype(np.float64)))
        centroid_keys[everyone, anchors] = np.inf
    if partition.metric.spherical:
        floors = xp.where(cells == 0, xp.minimum(floors, _ZERO_ROW_KEY), floors)
    return pairs, floors


def _cells_by_radius(allowed: RowSet, queries: Array, centroid_keys: Array, worst: Array) -> tuple[Pairs, Array, Array]:
    """The same for inner products, with each query's lowest floor."""
    backend, partition = allowed.backend, allowed.partition
    margin, tiny = rounding.relative_margin(partition.dim), rounding.length_floor(partition.dim)
    radii = backend.asarray(allowed.radii) * (1 + 2 * margin) + (2 * margin * partition.centroid_norms + 2 * tiny)
    floors = centroid_keys - (backend.norms(queries) + tiny)[:, None] * radii
    pairs = _pairs_within(allowed, floors, worst)
    return pairs, floors.ravel()[pairs.flat], backend.xp.minimum(floors.min(axis=1), worst)


def _visit(allowed: RowSet, queries: Array, found: Found, pairs: Pairs, chosen: Array, sigmas: float) -> None:
    """Scan the chosen pairs. They are packed to the left without being counted, which a GPU would wait for."""
    if not pairs.width:
        return
    xp, size = allowed.backend.xp, len(queries) * pairs.width
    before = xp.cumsum(chosen) - chosen
    columns = before - before[xp.arange(len(before)) - pairs.places]
    probes = xp.full(size + 1, -1, np.int64)  # The last takes those not chosen.
    probes[xp.where(chosen, pairs.queries * pairs.width + columns, size)] = pairs.cells
    probes = probes[:size].reshape(len(queries), -1)
    for strip in spans(pairs.width, pairs.width if sigmas == PROVEN else _cells_a_strip(allowed)):
        some = xp.ascontiguousarray(probes[:, strip])
        found.rows_scanned[:] += allowed.scan(queries, some, found.keys, found.ids, sigmas)


def _cells_a_strip(allowed: RowSet) -> int:
    """Signs are scanned one query at a time. If all take the same few cells in turn, those stay in cache."""
    partition = allowed.partition
    cell_bytes = 4 * partition.codec.block_words(partition.dim) * (allowed.count // partition.nlist + 1)
    if partition.codec.is_proven or not allowed.table_for(0):  # For shards, each strip would be a round trip.
        return partition.nlist
    return max(_STRIP_BYTES // cell_bytes, partition.nlist // _MOST_STRIPS + 1)
