"""The centroids, and how rows are filed under them and queries routed to them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ivfkit._core.arrays import Array, Floats, Ints, to_host
from ivfkit._core.cached import cached
from ivfkit._core.metrics import Metric
from ivfkit._core.progress import Progress
from ivfkit._core.rounding import length_floor, relative_margin
from ivfkit.backend import codecs, signs
from ivfkit.backend.base import Backend
from ivfkit.backend.caching import cached_when_finished
from ivfkit.backend.packing import Centroids
from ivfkit.backend.table import Blocks, CellSpans, RowSource, Table
from ivfkit.inputs.precision import check_rounding
from ivfkit.inputs.rows import Rows, check_scale

_KEEP_GAPS_UP_TO = 1024
_UNIT_ALREADY = 2.0**-23


class Partition:
    """For cosine, `centroids` are unit vectors already."""

    def __init__(self, backend: Backend, centroids: Array, metric: Metric, bits: int) -> None:
        self.backend, self.centroids, self.metric, self.bits = backend, centroids, metric, bits
        self.nlist, self.dim = centroids.shape
        self.codec = codecs.for_rows(self.dim, bits)
        self.frame = None if self.codec.is_proven else backend.asarray(signs.frame_around(self.host_centroids))
        self.probing = Centroids(backend, centroids, metric.key)
        self.filing = (
            self.probing if metric.filing_key == metric.key else Centroids(backend, centroids, metric.filing_key)
        )

    @classmethod
    def from_user(cls, backend: Backend, centroids: ArrayLike, metric: Metric, bits: int) -> "Partition":
        rows = Rows(centroids, "centroids")
        if not rows.count:
            raise ValueError("there must be at least one centroid")
        values, largest, _ = rows.measure(backend, slice(0, rows.count))
        check_scale(largest, "centroids")
        check_rounding(rows, largest)
        if not metric.spherical:
            return cls(backend, values.copy(), metric, bits)
        norms = backend.norms(values)
        if not norms.all():
            raise ValueError(f"centroid {int(norms.argmin())} is zero, which has no direction for the cosine metric")
        # Normalising twice would move the last bits, and one index's centroids should make its twin.
        return cls(
            backend,
            values / backend.xp.where(abs(norms - 1) > _UNIT_ALREADY, norms, np.float32(1))[:, None],
            metric,
            bits,
        )

    def on(self, backend: Backend) -> "Partition":
        if backend is self.backend:
            return self
        return Partition(backend, backend.asarray(self.host_centroids), self.metric, self.bits)

    def table(self, spans: CellSpans, blocks: Blocks, source: RowSource, hidden: Array | None = None) -> Table:
        return Table(self.metric.key, self.centroids, spans, blocks, source, self.frame, hidden)

    @cached
    def host_centroids(self) -> np.ndarray:
        return to_host(self.centroids)

    @cached_when_finished
    def centroid_norms(self) -> Array:
        return self.backend.norms(self.centroids)

    def prepare(self, rows: Array) -> Array:
        """Rows as the metric compares them."""
        return self.metric.prepared(self.backend, rows)

    def cells_of(self, rows: Array) -> np.ndarray:
        return to_host(self.backend.nearest(self.filing, self.prepare(rows))[1])

    def filed(self, rows: Rows, progress: bool | None, keep: Callable[[slice, Array], None] | None = None) -> Ints:
        """The cells of a caller's rows, which are checked on the way. `keep` is given each converted chunk."""
        cells, largest = np.empty(rows.count, np.int32), 0.0
        with Progress("Adding", rows.count, progress) as bar:
            for part in rows.chunks(self.backend, 32):
                chunk, magnitude, _ = rows.measure(self.backend, part)
                if keep:
                    keep(part, chunk)
                cells[part], largest = self.cells_of(chunk), max(largest, magnitude)
                bar.advance(len(chunk))
        check_rounding(rows, largest, self.host_centroids)
        return cells

    def squared_gaps(self, anchors: Array, queries: Array, cells: Array) -> Array:
        """For each pair, the squared distance between centroids `anchors[queries]` and `cells`."""
        if self.nlist <= _KEEP_GAPS_UP_TO:
            return self._all_gaps[anchors[queries], cells]
        return self.backend.distances(self.filing, self.centroids[anchors])[queries, cells]

    @cached_when_finished
    def _all_gaps(self) -> Array:
        return self.backend.distances(self.filing, self.centroids)


class Move:
    """From one partition to the next: some of its centroids, in their order, and then new ones."""

    def __init__(self, old: Partition, fresh: Array, is_kept: np.ndarray | None = None) -> None:
        backend, is_kept = old.backend, np.zeros(old.nlist, bool) if is_kept is None else is_kept
        centroids = backend.xp.concatenate([old.centroids[backend.asarray(np.flatnonzero(is_kept))], fresh])
        self.partition = Partition(backend, centroids, old.metric, old.bits)
        self.kept = np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)  # Each old cell's new number.
        self._fresh = Centroids(backend, fresh, old.metric.filing_key)

    def cells_of(self, rows: Array, cells: Ints, squares: Floats) -> Ints:
        """A row whose cell is kept can leave it only for a new centroid that is as near as its own."""
        partition, backend, is_in_doubt = self.partition, self.partition.backend, cells < 0
        if is_in_doubt.all():
            return partition.cells_of(rows)
        if len(self._fresh.values):
            keys = to_host(backend.nearest(self._fresh, partition.prepare(rows))[0])
            is_in_doubt |= keys <= squares * (1 + 4 * relative_margin(partition.dim)) + length_floor(partition.dim) ** 2
        if is_in_doubt.any():
            cells[is_in_doubt] = partition.cells_of(rows[backend.asarray(np.flatnonzero(is_in_doubt))])
        return cells
