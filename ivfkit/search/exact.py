"""Exact search: visit every cell that a bound cannot rule out. docs/exactness.md has the proofs."""

import numpy as np

from ivfkit import rounding
from ivfkit.backend.base import Array
from ivfkit.backend.packing import no_results
from ivfkit.search.probing import Found, further_cells, scan_more
from ivfkit.storage.base import Scope

PAIR_BYTES = 40
_LARGEST = float(np.finfo(np.float32).max)
_ZERO_ROW_KEY = 2.0

# With many cells in reach, those in the nearest tenth of the way go first and shrink the reach.
_MANY_CELLS = 8
_EARLY_SHARE = 0.1

_MORE_ANCHORS = 4
_CELL_VALUES_AN_ANCHOR = 40_000


def search_exact(scope: Scope, queries: Array, k: int, limit: float = np.inf) -> Found:
    """The k best rows whose keys do not exceed `limit`."""
    backend, partition, xp = scope.backend, scope.partition, scope.backend.xp
    everyone = xp.arange(len(queries))
    centroid_keys = backend.distances(partition.probing, queries)
    homes = centroid_keys.argmin(axis=1).astype(np.int64, copy=False)
    home_keys = centroid_keys[everyone, homes].astype(np.float64)

    keys, ids = no_results(backend, len(queries), k, limit)
    found = Found(keys, ids, scope.scan(queries, homes[:, None], keys, ids))
    centroid_keys[everyone, homes] = np.inf  # Marks a cell as visited.
    if limit == np.inf:
        for short, probes in further_cells(scope, queries, found.rows_scanned, k, 1):
            scan_more(scope, queries, found, short, probes)
            centroid_keys[short[:, None], xp.where(probes < 0, homes[short][:, None], probes)] = np.inf

    worst = xp.minimum(keys[:, -1], _LARGEST).astype(np.float64)
    if partition.metric == "ip":
        which, cells, floors, nearest = _cells_by_radius(scope, queries, centroid_keys, worst)
    else:
        which, cells, floors = _cells_by_bisector(scope, centroid_keys, homes, home_keys, worst)
        nearest = 0.0
    del centroid_keys

    if len(cells) > _MANY_CELLS * len(queries):
        early = floors <= (nearest + _EARLY_SHARE * (worst - nearest))[which]
        _visit(scope, queries, found, which[early], cells[early])
        floors[early] = np.inf
    needed = floors <= xp.minimum(keys[:, -1], _LARGEST)[which]
    _visit(scope, queries, found, which[needed], cells[needed])
    return found


def _pairs(scope: Scope, mask: Array) -> tuple[Array, Array, Array]:
    """The flat index, query and cell of each true entry."""
    flat = scope.backend.xp.flatnonzero(mask)
    which = flat // scope.partition.nlist
    return flat, which, flat - which * scope.partition.nlist


def _cells_by_bisector(
    scope: Scope, centroid_keys: Array, homes: Array, home_keys: Array, worst: Array
) -> tuple[Array, Array, Array]:
    """(Query, cell) pairs in reach, with a floor under the keys of the rows that could matter.

    Spoils `centroid_keys`.
    """
    partition, xp = scope.partition, scope.backend.xp
    margin, tiny = rounding.relative_margin(partition.dim), rounding.length_floor(partition.dim)
    reach = xp.sqrt(xp.maximum(worst, 0)) * (1 + margin) + tiny
    farthest_key = (xp.sqrt(home_keys) * (1 + margin) + 2 * (reach + tiny)) ** 2 * (1 + 2 * margin)
    mask = centroid_keys <= xp.minimum(farthest_key, _LARGEST).astype(np.float32)[:, None]
    zero_rows_matter = partition.metric == "cosine"
    if zero_rows_matter:  # They lie in cell 0, at one key from everything.
        mask[:, 0] |= (worst >= _ZERO_ROW_KEY) & (centroid_keys[:, 0] < np.inf)
    flat, which, cells = _pairs(scope, mask)
    cell_keys = centroid_keys.ravel()[flat] * np.float64(1 - margin)

    def bisector_floors(anchors: Array, anchor_keys: Array) -> Array:
        misfiling = margin * (xp.sqrt(anchor_keys) * (1 + margin) + tiny + reach) ** 2 + tiny**2
        excess = xp.maximum(cell_keys - (anchor_keys * (1 + margin) + misfiling)[which], 0)
        squared_gaps = partition.squared_gaps(anchors, which, cells) * np.float64(1 + margin) + tiny**2
        return excess**2 / squared_gaps * ((1 - margin) / 4) - tiny**2

    floors, everyone = bisector_floors(homes, home_keys), xp.arange(len(homes))
    # The bisector with any centroid gives a floor. Costly cells repay trying the next nearest too.
    for _ in range(min(_MORE_ANCHORS, scope.count * partition.dim // (partition.nlist * _CELL_VALUES_AN_ANCHOR))):
        anchors = centroid_keys.argmin(axis=1)
        floors = xp.maximum(floors, bisector_floors(anchors, centroid_keys[everyone, anchors].astype(np.float64)))
        centroid_keys[everyone, anchors] = np.inf
    return which, cells, xp.where(cells == 0, xp.minimum(floors, _ZERO_ROW_KEY), floors) if zero_rows_matter else floors


def _cells_by_radius(scope: Scope, queries: Array, centroid_keys: Array, worst: Array) -> tuple[Array, ...]:
    """The same for inner products, with each query's lowest floor."""
    backend, partition = scope.backend, scope.partition
    margin, tiny = rounding.relative_margin(partition.dim), rounding.length_floor(partition.dim)
    radii = backend.asarray(scope.radii) * (1 + 2 * margin) + (2 * margin * partition.centroid_norms + 2 * tiny)
    floors = centroid_keys - (backend.norms(queries) + tiny)[:, None] * radii
    flat, which, cells = _pairs(scope, floors <= worst[:, None])
    return which, cells, floors.ravel()[flat], backend.xp.minimum(floors.min(axis=1), worst)


def _visit(scope: Scope, queries: Array, found: Found, which: Array, cells: Array) -> None:
    """Scan (query, cell) pairs that are sorted by query."""
    if not len(cells):
        return
    xp = scope.backend.xp
    counts = xp.bincount(which, minlength=len(queries))
    busy = xp.flatnonzero(counts)
    filled = xp.arange(int(counts.max())) < counts[busy][:, None]
    probes = xp.full(filled.shape, -1, np.int64)
    probes[filled] = cells
    scan_more(scope, queries, found, busy, probes)
