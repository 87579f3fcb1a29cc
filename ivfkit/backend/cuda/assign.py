"""The launches of an assignment: code the centroids, bound their blocks for each row, and pick the nearest.

Codes are only as fine as a vector is near its origin. One origin suits most data. Where it does not, as with groups
that lie far apart, each row takes the nearest of many, and all the centroids are coded against each of those.
"""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array
from ivfkit._core.spans import batch_length, batches
from ivfkit.backend.cuda.launch import WARP, Kernels, blocks_of
from ivfkit.backend.cuda.pairs import Pairs, Shape
from ivfkit.backend.cuda.source import constant
from ivfkit.backend.packing import Centroids, middle_row
from ivfkit.backend.table import BLOCK_ROWS, SPARE_BLOCKS, Blocks, CellSpans, Table, blocks_for
from ivfkit.backend.tally import NO_SUMS, FixedPoint

_MOST_ORIGINS, _FEWEST_SERVED = 128, 8  # The second is in centroids for each origin.
_PAIRS_WORTH_A_PILOT = 1 << 26  # Rows times centroids. With fewer, even the float32 tile is quick.
_PILOT_ROWS = 512
_MOST_LEFT_TO_FLOAT32 = 0.02


class Origins(NamedTuple):
    """What rows are coded against. It stays for a whole fit, so their codes can be kept."""

    points: Array
    layout: Array | None = None  # If there are several: the starts and sizes of a cell of centroids for each.
    kept: dict[tuple[int, int], dict[str, Array]] | None = None  # By range of rows, if codes are being kept.


class PerRow(NamedTuple):
    """What `pick_nearest` writes and reads for each row."""

    keys: Array
    labels: Array
    weights: Array | None = None
    previous: Array | None = None
    measured: Array | None = None  # Gets the number of centroids that the row was measured against.

    def take(self, part: slice) -> "PerRow":
        return PerRow._make(None if array is None else array[part] for array in self)


def choose_origins(kernels: Kernels, centroids: Centroids, rows: Array, all_rows: int) -> Origins:
    """For `all_rows` rows like these. Large work waits once, to try one origin on a few rows."""
    backend, (count, dim) = kernels.backend, centroids.values.shape
    one = Origins(middle_row(backend, rows))
    several = min(count // _FEWEST_SERVED, _MOST_ORIGINS, all_rows // count, batch_length(backend, count * (dim + 16)))
    if several < 2 or all_rows * count < _PAIRS_WORTH_A_PILOT:
        return one
    pilot = backend.xp.ascontiguousarray(rows[:: -(-len(rows) // _PILOT_ROWS)])
    if (Assigner(kernels, centroids, one).count_measured(pilot) > count).mean() <= _MOST_LEFT_TO_FLOAT32:
        return one
    return several_origins(centroids, several)


def several_origins(centroids: Centroids, several: int) -> Origins:
    """Centroids lie where the rows do. They are drawn at random, since their order may follow the groups."""
    backend, count = centroids.backend, len(centroids.values)
    chosen = np.random.default_rng(0).choice(count, several, replace=False)
    layout = np.array([np.arange(several) * blocks_for(count), np.full(several, count)], np.int32)
    return Origins(centroids.values[backend.asarray(chosen)], backend.asarray(layout))


class Assigner:
    """One set of centroids, coded against each origin. Making it also clears `tally`."""

    def __init__(
        self, kernels: Kernels, centroids: Centroids, origins: Origins, sums_in: FixedPoint = NO_SUMS,
        tally: Array | None = None,
    ) -> None:  # fmt: skip
        self._kernels, self._centroids, self._origins = kernels, centroids, origins
        self._sums_in, self._tally = sums_in, tally
        (count, dim), tile, xp = centroids.values.shape, kernels.variant.tile, kernels.xp
        cells = len(origins.points)
        self._shape = Shape(tile, dim, blocks_for(count), cells=0 if origins.layout is None else cells)
        blocks = cells * self._shape.stride
        codes = xp.empty((blocks + SPARE_BLOCKS, tile.codec.block_words(dim), BLOCK_ROWS), np.int32)
        bases = xp.empty(blocks * BLOCK_ROWS, np.float32)
        starts, sizes = (None, None) if origins.layout is None else origins.layout
        cell_spans = CellSpans(starts, sizes, sizes, np.full(cells, count))
        self._table = Table(centroids.key, origins.points, cell_spans, Blocks(tile.codec, codes, bases, None), None)
        given = (self._table, centroids.values, count, tally, 0 if tally is None else len(tally))
        kernels.launch("encode_centroids", blocks_of(len(bases), WARP), *given)

    def assign(self, rows: Array, results: PerRow, first_row: int = 0) -> None:
        values = self._centroids.values
        # A row's codes are under a third of its size, so they are left out: chunks are then seldom split.
        for part in batches(self._kernels.backend, len(rows), max(4 * self._shape.stride, rows.shape[1])):
            batch = rows[part]
            pairs = self._coded(batch, first_row + part.start)
            pairs.bound_blocks(self._table)
            given = (self._table, pairs, batch, values, len(values), *results.take(part), self._sums_in, self._tally)
            self._kernels.launch("pick_nearest", -(-len(batch) // constant("ASSIGN_ROWS")), *given)

    def count_measured(self, rows: Array) -> np.ndarray:
        """For each row. It is over the number of centroids where the float32 tile took over."""
        xp = self._kernels.xp
        labels, measured = xp.empty((2, len(rows)), np.int32)
        self.assign(rows, PerRow(xp.empty(len(rows), np.float32), labels, measured=measured))
        return measured.get()

    def _coded(self, rows: Array, first_row: int) -> Pairs:
        kernels, kept, count = self._kernels, self._origins.kept, len(rows)
        if kept and (first_row, count) in kept:
            return Pairs(kernels, self._shape, count, **kept[first_row, count])
        sizes = self._shape.parts(count)
        parts = {name: kernels.xp.empty(size, np.uint8) for name, size in sizes.items() if size and name != "bounds"}
        pairs = Pairs(kernels, self._shape, count, **parts)
        if self._shape.cells:
            backend = kernels.backend
            nearest = backend.nearest(Centroids(backend, self._origins.points, self._centroids.key), rows)[1]
            parts["probes"].view(np.int64)[:] = nearest
            parts["counts"].fill(0)
            kernels.launch("pair_probes", count, self._table, pairs, rows)
        else:
            kernels.launch("code_queries", blocks_of(count, constant("TEAM")), self._table, pairs, rows)
        if kept is not None:
            kept[first_row, count] = parts
        return pairs
