"""What the steps of one compiled call share: its arguments, and its scratch memory."""

from typing import Any

import numpy as np
from numba import from_dtype

from ivfkit.backend.cpu import shortlist, winner
from ivfkit.backend.cpu.coding import coded_bytes, residual_bytes
from ivfkit.backend.cpu.ranking import NO_THRESHOLD
from ivfkit.backend.cpu.screen import LOWER_STRIDE, TILE_QUERIES
from ivfkit.backend.cpu.simd import floats, record_at
from ivfkit.jit import inner
from ivfkit.metrics import IP

_FIELDS = (
    "k",
    "capacity",  # Of a shortlist.
    "queries",
    "keys",
    "ids",
    "thresholds",  # For each query, the key that a row must be able to reach.
    "lists",  # A shortlist for each query, unless k is 1.
    "queue",  # In their place if it is,
    "queued",  # and its length.
    "work",  # For one step at a time.
    "lower",  # A span's lower bounds, for each query of a tile.
    "residual",
    "zeros",
    "coded",  # Coded queries.
    "listed",  # The addresses of those that a span is screened for.
    "ahead",  # Codes to prefetch,
    "ahead_bytes",  # and how many for each block screened.
    "rest",  # The caller's own scratch.
)
_job_at = record_at(from_dtype(np.dtype([(name, np.int64) for name in _FIELDS])))
_OWN_BYTES = 192


@inner
def _work_bytes(k: int) -> int:
    return (max(shortlist.work_bytes(shortlist.capacity_for(k)), winner.WORK_BYTES) + 63) & -64


@inner
def query_bytes(k: int) -> int:
    return 8 if k == 1 else 8 + shortlist.list_bytes(shortlist.capacity_for(k))


@inner
def job_bytes(dim: int, k: int, coded_queries: int, held_queries: int) -> int:
    """Up to `rest`."""
    fixed = (
        64 + _OWN_BYTES + _work_bytes(k) + winner.QUEUE_BYTES + TILE_QUERIES * LOWER_STRIDE + 2 * residual_bytes(dim)
    )
    return fixed + (coded_queries + 1) * (coded_bytes(dim) + 8) + held_queries * query_bytes(k)


@inner
def open_job(table: Any, k: int, coded_queries: int, held_queries: int, scratch: int) -> Any:
    start = (scratch + 63) & -64
    job = _job_at(start)
    job.k, job.capacity, job.work = k, shortlist.capacity_for(k), start + _OWN_BYTES
    job.queue, job.queued = job.work + _work_bytes(k), 0
    job.lower = job.queue + winner.QUEUE_BYTES
    job.residual = job.lower + TILE_QUERIES * LOWER_STRIDE
    job.zeros = job.residual + residual_bytes(table.dim)
    job.coded = job.zeros + residual_bytes(table.dim)
    job.listed = job.coded + coded_queries * coded_bytes(table.dim)
    job.thresholds = job.listed + 8 * (coded_queries + 1)
    job.lists, job.rest = job.thresholds + 8 * held_queries, job.thresholds + held_queries * query_bytes(k)
    job.ahead = job.ahead_bytes = 0
    if table.key == IP:
        for i in range(table.dim):
            floats(job.zeros)[i] = 0
    return job


@inner
def open_query(job: Any, q: int) -> None:
    floats(job.thresholds)[q] = min(floats(job.keys)[(q + 1) * job.k - 1], NO_THRESHOLD)
    if job.k > 1:
        shortlist.list_of(job, q)[0][0] = 0


@inner
def settle(table: Any, job: Any, queries: int) -> None:
    """Bring the keys and ids up to date with every survivor."""
    winner.settle(table, job) if job.k == 1 else shortlist.settle(table, job, queries)
