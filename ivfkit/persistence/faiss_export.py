"""An index as Faiss's `IndexIVFFlat`."""

from typing import TYPE_CHECKING

import numpy as np

from ivfkit._core.arrays import to_host
from ivfkit._core.extras import require
from ivfkit._core.metrics import L2
from ivfkit._core.spans import batches
from ivfkit.storage.base import Storage

if TYPE_CHECKING:
    import faiss


def to_faiss(storage: Storage) -> "faiss.IndexIVFFlat":
    faiss, partition = require("faiss", "faiss", "to_faiss"), storage.partition
    metric = faiss.METRIC_L2 if partition.metric.key == L2 else faiss.METRIC_INNER_PRODUCT
    quantizer = faiss.IndexFlat(partition.dim, metric)
    quantizer.add(partition.host_centroids)
    result = faiss.IndexIVFFlat(quantizer, partition.dim, partition.nlist, metric)
    ids = storage.sample_ids(1.0, 0)
    for part in batches(partition.backend, len(ids), 4 * partition.dim):
        rows, cells = to_host(partition.prepare(storage.fetch(ids[part]))), storage.cells_of(ids[part]).astype(np.int64)
        result.add_core(len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(ids[part]), faiss.swig_ptr(cells))
    return result
