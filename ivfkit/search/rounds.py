"""The stopping rule as separate steps on the host: for rows that lie on other machines, and for calibration."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs, to_host
from ivfkit.backend.base import Found
from ivfkit.backend.cpu import choosing
from ivfkit.backend.packing import no_results
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import run_offsets
from ivfkit.storage.base import RowSet


class Routed(NamedTuple):
    """Queries as the metric compares them, and their routing keys against every centroid. Both are on the host."""

    queries: Floats
    cell_keys: Floats

    @classmethod
    def of(cls, allowed: RowSet, queries: Floats) -> "Routed":
        return cls(to_host(queries), to_host(allowed.backend.routing_keys(allowed.partition.probing, queries)))

    def take(self, which: slice | np.ndarray) -> "Routed":
        return Routed(self.queries[which], self.cell_keys[which])


def scan_cells(allowed: RowSet, queries: Floats, chosen: np.ndarray, found: Found, sigmas: float) -> None:
    """Merge into `found` the cells that are true in each query's row of `chosen`."""
    backend, (which, cells) = allowed.backend, np.nonzero(chosen & (allowed.eligible > 0))
    counts = np.bincount(which, minlength=len(queries))
    if len(cells):
        probes = np.full((len(queries), counts.max()), -1, np.int64)
        probes[which, run_offsets(counts)] = cells
        found.rows_scanned[:] += allowed.scan(
            backend.asarray(queries), backend.asarray(probes), found.keys, found.ids, sigmas
        )


def first_round(allowed: RowSet, routed: Routed, wanted_rows: Longs, k: int, sigmas: float) -> tuple[Floats, Found]:
    """The key of the last cell that each query scanned, and the best k rows of those cells."""
    backend, last = allowed.backend, np.empty(len(wanted_rows), np.float32)
    choosing.first_round_keys(routed.cell_keys, allowed.eligible.astype(np.int32), wanted_rows, last)
    found = Found(*no_results(backend, len(last), k), backend.xp.zeros(len(last), np.int64))
    scan_cells(allowed, routed.queries, routed.cell_keys <= last[:, None], found, sigmas)
    return last, found


def cell_scores(allowed: RowSet, rule: Rule, routed: Routed, last: Floats, worst: Floats) -> Ints:
    """For a rule whose spreads are on the host."""
    scores, eligible = np.empty(routed.cell_keys.shape, np.int32), allowed.eligible.astype(np.int32)
    is_distance = allowed.partition.metric.is_distance
    choosing.score_all(rule.record_address, is_distance, *routed, eligible, np.column_stack([last, worst]), scores)
    return scores


def search_in_rounds(allowed: RowSet, queries: Floats, k: int, rule: Rule) -> Found:
    routed = Routed.of(allowed, queries)
    last, found = first_round(allowed, routed, np.full(len(queries), rule.first_rows), k, rule.sigmas)
    is_wanted = cell_scores(allowed, rule, routed, last, found.keys[:, -1]) <= rule.limit
    scan_cells(allowed, routed.queries, is_wanted & (routed.cell_keys > last[:, None]), found, rule.sigmas)
    return found
