"""Nanoseconds for a row or a query, fitted on one CPU. A poor fit costs only time."""

import numpy as np

from ivfkit._core.spans import HasScratch, batch_length
from ivfkit.backend.cpu import threads
from ivfkit.backend.table import Table

_BATCH_QUERIES = 16384  # Beyond this, queries and their shortlists fall out of cache.


def dense_cost(centroids: np.ndarray) -> float:
    count, dim = centroids.shape
    return float(count * (dim + 6) / 32 + dim / 4)


def scan_cost(table: Table, width: int, k: int) -> float:
    return max(width, 1) * (table.typical_cell_size + 64) * (table.dim + 16) / 150 + k * (50 + table.dim / 4)


def most_queries(backend: HasScratch, query_bytes: int) -> int:
    """For one piece of a batch."""
    return min(batch_length(backend, threads.thread_count() * query_bytes), _BATCH_QUERIES)
