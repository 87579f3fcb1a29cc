"""What fitted centres say of new rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arrays import Array, is_on_host, like
from ivfkit._core.metrics import Metric
from ivfkit.backend.packing import Centroids
from ivfkit.inputs.rows import Rows


def result_dtype(matrix: Array) -> type:
    return np.float32 if matrix.dtype == np.float32 else np.float64


class Setup(NamedTuple):
    """How an estimator reads rows, wherever they are."""

    metric: Metric
    offset: np.ndarray | None
    device: str


@dataclass(frozen=True)
class Model:
    """Fitted centres, in a form that can travel to where the rows are."""

    centroids: np.ndarray  # float32, with the offset taken off
    setup: Setup

    def apply(self, matrix: Array, distances: bool, first_row: int = 0) -> Array:
        """Each row's label, or its distances to every centre."""
        rows, (metric, offset, device) = Rows(matrix, "X"), self.setup
        backend = backends.select(device, rows.dim, metric.key)
        rows.offset, rows.first_row = offset, first_row
        xp = np if is_on_host(rows.array) else backend.xp
        with backend.activate():
            shape = (rows.count, len(self.centroids))
            result = xp.empty(shape, result_dtype(rows.array)) if distances else xp.empty(rows.count, np.int32)
            table = Centroids(backend, backend.asarray(self.centroids), metric.key)
            # A chunk for labels is small enough to stay in cache from its check to its use.
            for part in rows.chunks(backend, 8 * shape[1] if distances else 12 * rows.dim):
                chunk = metric.prepared(backend, rows.read(backend, part))
                if distances:
                    keys = backend.distances(table, chunk)
                    found = metric.distances(keys) if metric.spherical else backend.xp.sqrt(keys)
                else:
                    found = backend.nearest(table, chunk)[1]
                result[part] = like(result, found)
            return like(rows.array, result)
