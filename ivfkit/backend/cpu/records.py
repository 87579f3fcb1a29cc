"""The records that compiled code passes around. A field that leads to memory is its address."""

from typing import Protocol

import numpy as np

from ivfkit.backend.cpu.simd import record_at
from ivfkit.backend.stopping import RULE
from ivfkit.backend.table import DESCRIPTOR


class TableRecord(Protocol):
    """`DESCRIPTOR` in table.py."""

    origins: int
    starts: int
    sizes: int
    eligible: int
    codes: int
    bases: int
    slots: int
    hidden: int
    pages: int
    norms: int
    ids: int
    frame: int
    more: int
    guard: int
    admitted: int
    cells: int
    dim: int
    words: int
    codec: int
    key: int
    block_bytes: int
    row_type: int
    slot_count: int
    margin: float
    length_floor: float


class RuleRecord(Protocol):
    """`RULE` in stopping.py."""

    spreads: int
    first_rows: int
    limit: int
    softness: float
    lean: float
    wariness: float
    core: float
    sigmas: float


class Job(Protocol):
    """What the steps of one compiled call share: its arguments, and its scratch memory."""

    k: int
    capacity: int  # Of a shortlist.
    queries: int
    keys: int
    ids: int
    thresholds: int  # For each query, the key that a row must be able to reach.
    lists: int  # A shortlist for each query, unless k is 1.
    queue: int  # In their place if it is,
    queued: int  # and its length.
    work: int  # For one step at a time.
    lower: int  # A span's lower bounds, for each query of a tile.
    residual: int
    zeros: int
    widened: int  # Stored rows as float32, while they are measured.
    coded: int  # Coded queries.
    listed: int  # The addresses of those that a span is screened for.
    ahead: int  # Codes to prefetch,
    ahead_bytes: int  # and how many for each block screened.
    rest: int  # The caller's own scratch.


class Sheet(Protocol):
    """The scratch memory in which a query scans signs."""

    sigmas: float  # In units of the key's dot product.
    tables: int  # The query, coded for all cells,
    cell_tables: int  # and for one.
    listed: int  # Blocks,
    floors: int  # and their rows' floors.
    places: int  # Candidates,
    spare: int  # and their floors.
    raised: int  # Measured rows that stand at a floor above their key,
    raised_count: int  # and how many.


SHEET = np.dtype([(name, np.float64 if kind is float else np.int64) for name, kind in Sheet.__annotations__.items()])
JOB = np.dtype([(name, np.int64) for name in Job.__annotations__])
table_at, job_at, rule_at, sheet_at = (record_at(record) for record in (DESCRIPTOR, JOB, RULE, SHEET))
