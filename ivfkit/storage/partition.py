"""The centroids, and how rows are filed under them and queries routed to them."""

import numpy as np
from numpy.typing import ArrayLike

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.cached import cached
from ivfkit._core.metrics import Metric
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

    def moved_to(self, centroids: Array) -> "Partition":
        return Partition(self.backend, centroids, self.metric, self.bits)

    def table(self, spans: CellSpans, blocks: Blocks, source: RowSource, version: int = 0) -> Table:
        return Table(self.metric.key, self.centroids, spans, blocks, source, version, self.frame)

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

    def squared_gaps(self, anchors: Array, queries: Array, cells: Array) -> Array:
        """For each pair, the squared distance between centroids `anchors[queries]` and `cells`."""
        if self.nlist <= _KEEP_GAPS_UP_TO:
            return self._all_gaps[anchors[queries], cells]
        return self.backend.distances(self.filing, self.centroids[anchors])[queries, cells]

    @cached_when_finished
    def _all_gaps(self) -> Array:
        return self.backend.distances(self.filing, self.centroids)
