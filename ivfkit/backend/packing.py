"""Tables built in one go and never changed: of centroids, or of some of an index's rows."""

from typing import NamedTuple

import numpy as np

from ivfkit.backend.base import Array, Backend
from ivfkit.backend.table import BLOCK_ROWS, Table, blocks_for, empty_blocks, page_addresses, run_offsets

# Centroids are far apart next to the gaps that matter, so 8-bit codes pay later than for rows.
_DENSE_UP_TO = 32
ORIGIN_SAMPLE = 31


class Source(NamedTuple):
    """Float32 rows, as the last four fields of a `Table` address them."""

    pages: Array
    norms: Array | None
    ids: Array
    owner: object


def middle_row(backend: Backend, rows: Array) -> Array:
    """A median, as a (1, dim) origin that no outlier drags away from the rest."""
    sample = backend.xp.sort(rows[:: -(-len(rows) // ORIGIN_SAMPLE)], axis=0)
    return backend.xp.ascontiguousarray(sample[len(sample) // 2][None])


def packed_table(
    backend: Backend, metric: str, dense: bool, source: Source, origins: Array, slots: np.ndarray, sizes: np.ndarray
) -> Table:
    """A cell for each origin, holding the next `sizes[cell]` rows that `slots` names."""
    blocks = blocks_for(sizes)
    starts = np.cumsum(blocks) - blocks
    cells = np.repeat(np.arange(len(sizes)), sizes)
    positions = starts[cells] * BLOCK_ROWS + run_offsets(sizes)
    device_starts, device_sizes = backend.asarray(np.array([starts, sizes], np.int32))
    arena = empty_blocks(backend, int(blocks.sum()), origins.shape[1], dense)
    table = Table(backend, metric, dense, origins, device_starts, device_sizes, device_sizes, sizes, *arena, *source)
    backend.encode(table, *backend.asarray(np.array([slots, cells, positions], np.int32)))
    return table


def centroid_groups(
    backend: Backend, centroids: Array, metric: str, origins: Array, members: np.ndarray, sizes: np.ndarray
) -> Table:
    numbers = backend.xp.arange(len(centroids), dtype=np.int64)
    source = Source(backend.asarray(page_addresses(backend, centroids)), None, numbers, centroids)
    return packed_table(backend, metric, centroids.shape[1] <= _DENSE_UP_TO, source, origins, members, sizes)


def centroid_table(backend: Backend, centroids: Array, metric: str) -> Table:
    """All the centroids as one cell."""
    count = len(centroids)
    origin = middle_row(backend, centroids)
    return centroid_groups(backend, centroids, metric, origin, np.arange(count), np.array([count]))


def no_results(backend: Backend, queries: int, k: int, limit: float = np.inf) -> tuple[Array, Array]:
    """Keys and ids for `Backend.scan` to fill."""
    keys, ids = backend.xp.empty((queries, k), np.float32), backend.xp.empty((queries, k), np.int64)
    keys.fill(limit)
    ids.fill(-1)
    return keys, ids


def nearest_numbers(table: Table, queries: Array, count: int) -> Array:
    """The numbers of each query's first `count` centroids."""
    keys, numbers = no_results(table.backend, len(queries), count)
    table.backend.scan(table, queries, None, keys, numbers)
    return numbers
