"""What the steps of one compiled call share: its arguments, and its scratch memory."""

from typing import Any

import numpy as np
from numba import from_dtype

from ivfkit.backend.cpu import shortlist
from ivfkit.backend.cpu.coding import coded_bytes, residual_bytes
from ivfkit.backend.cpu.jit import inner
from ivfkit.backend.cpu.screen import LOWER_STRIDE, TILE_QUERIES
from ivfkit.backend.cpu.simd import floats, record_at
from ivfkit.backend.table import IP

_FIELDS = (
    "k",
    "capacity",  # Of a shortlist.
    "queries",  # This and the rest are addresses.
    "keys",
    "ids",
    "lists",  # A shortlist for each query.
    "work",  # `shortlist.WORK_BYTES`, for one step at a time.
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
_OWN_BYTES = 128


@inner
def job_bytes(dim: int, coded_queries: int) -> int:
    """Up to `rest`."""
    fixed = 64 + _OWN_BYTES + shortlist.WORK_BYTES + TILE_QUERIES * LOWER_STRIDE
    return fixed + 2 * residual_bytes(dim) + (coded_queries + 1) * (coded_bytes(dim) + 8)


@inner
def open_job(table: Any, k: int, coded_queries: int, scratch: int) -> Any:
    start = (scratch + 63) & -64
    job = _job_at(start)
    job.k, job.capacity, job.work = k, shortlist.capacity_for(k), start + _OWN_BYTES
    job.lower = job.work + shortlist.WORK_BYTES
    job.residual = job.lower + TILE_QUERIES * LOWER_STRIDE
    job.zeros = job.residual + residual_bytes(table.dim)
    job.coded = job.zeros + residual_bytes(table.dim)
    job.listed = job.coded + coded_queries * coded_bytes(table.dim)
    job.rest = job.listed + 8 * (coded_queries + 1)
    job.ahead = job.ahead_bytes = 0
    if table.metric == IP:
        for i in range(table.dim):
            floats(job.zeros)[i] = 0
    return job
