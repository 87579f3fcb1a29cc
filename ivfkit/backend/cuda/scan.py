"""The launches of a scan. Sizes come from the host's copy of the cell sizes, so nothing waits."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array
from ivfkit._core.metrics import COSINE
from ivfkit._core.rounding import LARGEST_MAGNITUDE
from ivfkit._core.spans import batches
from ivfkit.backend import codecs
from ivfkit.backend.base import Found
from ivfkit.backend.cuda.launch import WARP, Kernels, blocks_of
from ivfkit.backend.cuda.pairs import Pairs, Shape
from ivfkit.backend.cuda.source import constant
from ivfkit.backend.packing import Centroids
from ivfkit.backend.signs import sigmas_for_nprobe
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import BLOCK_ROWS, Table, blocks_for

TOO_WIDE = -2
_FULL_BATCH, _LEAST_WIDTH = 4096, 8
_Results = tuple[Array, Array, Array | None]


class Queries(NamedTuple):
    prepared: Array
    given: Array | None = None  # The caller's own, if they are to be checked and their results start empty.


class CentroidKeys(NamedTuple):
    """What a kernel that ranks the centroids writes."""

    keys: Array
    units: Array | None = None  # Of the queries, which it then takes in their place.
    counts: Array | None = None  # Cleared.


class _Pairing(NamedTuple):
    """A launch that lists each query's pairs."""

    kernel: str
    arguments: tuple[object, ...]  # After the table and the pairs.
    added_bytes: int = 0


def _probing(kernels: Kernels, table: Table, width: int, pooled: int, extra_floats: int = 0) -> Shape:
    stride = max(int(layer.largest_sizes[width - 1]) for layer in table.layers) // BLOCK_ROWS + width
    return Shape(kernels.variant.tile, table.dim, stride, width, table.cells, pooled, extra_floats)


def _pieces(found: Found, part: slice) -> Found:
    return found if part.stop - part.start == len(found.keys) else Found(*(field[part] for field in found))


def _finish(kernels: Kernels, table: Table, pairs: Pairs, queries: Queries, found: _Results) -> None:
    k = found[0].shape[1]
    pools, added = pairs.pool(k)
    pairs.bound_blocks(table)
    given = (pairs.queries, table, pairs, *queries, LARGEST_MAGNITUDE, k, pools, *found)
    cuts = None if table.blocks.codec.is_proven else pairs.part("cuts", np.int64)
    for is_cutting in (False,) if cuts is None else (True, False):
        kernels.launch("merge_blocks", *given, cuts, is_cutting, added_bytes=added)


def _each_layer(
    kernels: Kernels, table: Table, pairs: Pairs, queries: Queries, found: _Results, pairing: _Pairing
) -> None:
    """The counts must start cleared. Only the first layer starts the results and counts the rows."""
    for layer in table.layers:
        if layer is not table:
            pairs.part("counts", np.int32).fill(0)
            queries, found = Queries(queries.prepared), (found[0], found[1], None)
        kernels.launch(pairing.kernel, pairs.queries, layer, pairs, *pairing.arguments, added_bytes=pairing.added_bytes)
        _finish(kernels, layer, pairs, queries, found)


def scan(kernels: Kernels, table: Table, queries: Queries, probes: Array | None, found: Found, sigmas: float) -> None:
    """`Backend.scan`, into `found`."""
    k = found.keys.shape[1]
    if probes is None:
        shape = Shape(kernels.variant.tile, table.dim, int(blocks_for(table.spans.host_sizes[0])), pooled=k)
    else:
        shape = _probing(kernels, table, probes.shape[1], k)._replace(sigmas=sigmas)
    for part in batches(kernels.backend, len(found.keys), shape.query_bytes):
        batch = Queries._make(None if array is None else array[part] for array in queries)
        count = len(batch.prepared)
        if probes is None:
            pairs = Pairs(kernels, shape, count)
            kernels.launch("code_queries", blocks_of(count, constant("TEAM")), table, pairs, batch.prepared)
            _finish(kernels, table, pairs, batch, _pieces(found, part))
        else:
            pairs = Pairs(kernels, shape, count, probes=kernels.xp.ascontiguousarray(probes[part], np.int64))
            pairs.part("counts", np.int32).fill(0)
            _each_layer(kernels, table, pairs, batch, _pieces(found, part), _Pairing("pair_probes", (batch.prepared,)))


def measure_centroids(kernels: Kernels, centroids: Centroids, queries: Array, results: CentroidKeys) -> None:
    values, (keys, units, counts) = centroids.values, results
    given = (queries, len(queries), values, *values.shape, keys, units, counts, 0 if counts is None else len(counts))
    kernels.launch("all_keys", -(-len(queries) // constant("KEYS_QUERIES")) * blocks_of(len(values)), *given)


def route(kernels: Kernels, centroids: Centroids, queries: Array, results: CentroidKeys) -> None:
    """`Backend.routing_keys`."""
    count, dim = queries.shape
    if codecs.for_centroids(dim) == codecs.FLOATS:
        return measure_centroids(kernels, centroids, queries, results)
    table, (keys, units, counts) = centroids.table, results
    coded = kernels.xp.empty((count, constant("ROUTE_WORDS") + codecs.BYTES.words(dim)), np.int32)
    given = (table, queries, count, coded, units, counts, 0 if counts is None else len(counts))
    kernels.launch("code_routes", blocks_of(count, WARP), *given)
    kernels.launch("route_queries", count, table, queries if units is None else units, coded, keys)


def _room_in(pairs: Pairs, table: Table, given: Array) -> tuple[Queries, CentroidKeys]:
    """The queries as the key will take them, and room for their keys. Both lie in the pairs' extra floats."""
    keys = pairs.part("extra", np.float32)
    units = keys[len(given) * table.cells :] if table.key == COSINE else None
    return Queries(given if units is None else units, given), CentroidKeys(keys, units, pairs.part("counts", np.int32))


def _choosing(kernels: Kernels, table: Table, width: int, pooled: int) -> Shape:
    return _probing(kernels, table, width, pooled, table.cells + (table.key == COSINE) * table.dim + 1)


def search_nearest(
    kernels: Kernels, centroids: Centroids, table: Table, given: Array, nprobe: int, found: Found
) -> None:
    """A whole search in four launches, which measures every centroid to choose the cells."""
    shape = _choosing(kernels, table, nprobe, max(nprobe, found.keys.shape[1]))
    shape = shape._replace(sigmas=sigmas_for_nprobe(nprobe, table.cells))
    for part in batches(kernels.backend, len(given), shape.query_bytes):
        pairs = Pairs(kernels, shape, part.stop - part.start)
        (queries, room), (pools, added) = _room_in(pairs, table, given[part]), pairs.pool(nprobe)
        measure_centroids(kernels, centroids, given[part], room)
        nearest = _Pairing("pair_nearest", (queries.prepared, room.keys, pools), added)
        _each_layer(kernels, table, pairs, queries, _pieces(found, part), nearest)


def affordable_width(kernels: Kernels, table: Table, queries: int, k: int) -> int:
    """The most cells that each query can have room for, in a batch large enough to fill the tiles."""
    width, budget = table.cells, kernels.backend.scratch_bytes // min(queries, _FULL_BATCH)
    while width > _LEAST_WIDTH and _choosing(kernels, table, width, k).query_bytes > budget:
        width //= 2
    return width


def search_by_rule(
    kernels: Kernels, centroids: Centroids, table: Table, given: Array, rule: Rule, width: int, found: Found
) -> None:
    """Both rounds, with no wait between them. A query that wants more than `width` cells is marked `TOO_WIDE`."""
    k = found.keys.shape[1]
    shape = _choosing(kernels, table, width, k)._replace(sigmas=rule.sigmas)
    for part in batches(kernels.backend, len(given), shape.query_bytes):
        pairs, (best, ids, scanned) = Pairs(kernels, shape, part.stop - part.start), _pieces(found, part)
        queries, room = _room_in(pairs, table, given[part])
        route(kernels, centroids, given[part], room)
        choosing = (rule, queries.prepared, room.keys, room.keys[-pairs.queries :])
        _each_layer(kernels, table, pairs, queries, (best, ids, scanned), _Pairing("pair_first_round", choosing))
        pairs.part("counts", np.int32).fill(0)
        second = _Pairing("pair_second_round", (*choosing, k, best.copy() if table.more else best, scanned))
        _each_layer(kernels, table, pairs, Queries(queries.prepared), (best, ids, None), second)
