"""When the stopping rule is set, and on which rows.

An index's life is cut into periods by its changes. The rule for a period is measured on the rows that it began with,
by the first search that needs it. So it costs nothing until then, and does not depend on when that search comes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Longs, to_host
from ivfkit.inputs.rows import Rows
from ivfkit.search import panel
from ivfkit.search.curve import recall_curve
from ivfkit.search.fitting import fit_limits
from ivfkit.search.limits import Limits
from ivfkit.search.probing import FEW_ROWS
from ivfkit.search.results import RecallCurve
from ivfkit.storage.base import Storage

_MOST_USER_QUERIES, _ENOUGH_USER_QUERIES = 2048, 100
_USER_QUERIES_OUTDATED_BY = 0.1
_SURCHARGE = 16
_PERIOD_SHARE, _SHORTEST_PERIOD = 8, FEW_ROWS // 2  # In ids changed.


class Period:
    def __init__(self, rows: int, changes: int, mean_square: float, limits: Limits | None = None) -> None:
        """The first three are of its start. The mean squared residual is 0 unless the metric is ip."""
        self.rows, self.changes, self.mean_square, self.limits = rows, changes, mean_square, limits
        self.last_change = changes + max(rows // _PERIOD_SHARE, _SHORTEST_PERIOD)

    @classmethod
    def starting(cls, storage: Storage, changes: int) -> Period:
        squares = 0.0 if storage.partition.metric.is_distance else storage.fit().square_sum
        return cls(storage.count, changes, float(np.float32(squares / max(storage.count, 1))))

    def surcharge(self, storage: Storage, stored: Longs) -> int:
        """Under ip, a few rows far from their centroids can be everyone's neighbours, so each counts as many."""
        if storage.partition.metric.is_distance or not len(stored):
            return 0
        as_typical_rows = storage.square_sum(stored) / max(self.mean_square, 1e-300)
        return int(min(_SURCHARGE * max(as_typical_rows - 1.5 * len(stored), 0), self.last_change - self.changes + 1))


class Tuning(NamedTuple):
    seed: int
    user_queries: Floats | None = None  # As the metric compares them.
    tuned_at: int = 0


class Calibration(NamedTuple):
    tuning: Tuning
    changes: int  # Counts every id ever changed.
    period: Period
    first_rows: Storage | None  # As the period began, until they have been measured.

    @classmethod
    def starting(cls, storage: Storage, tuning: Tuning, changes: int = 0) -> Calibration:
        """A period that cannot outgrow exact search needs no rows."""
        return cls(
            tuning, changes, Period.starting(storage, changes), storage if storage.count > _SHORTEST_PERIOD else None
        )

    def restarted(self, storage: Storage) -> Calibration:
        return Calibration.starting(storage, self.tuning, self.changes)

    def after(self, storage: Storage, changed: int, stored: Longs) -> Calibration:
        tuning, changes, period, first_rows = self
        changed += period.surcharge(storage, stored)
        if changes + changed > period.last_change:
            return Calibration.starting(storage, tuning, changes + changed)
        kept = None if first_rows is None or period.limits else storage.recalling(first_rows)
        return Calibration(tuning, changes + changed, period, kept)

    def tuned(self, storage: Storage, queries: Rows) -> Calibration:
        if not queries.count:
            raise ValueError("tune needs at least one query")
        partition, seed = storage.partition, self.tuning.seed
        queries.largest_magnitude(partition.backend)
        chosen = np.random.default_rng(seed).permutation(queries.count)[:_MOST_USER_QUERIES]
        kept = to_host(partition.prepare(queries.convert(partition.backend, chosen)))
        return Calibration.starting(storage, Tuning(seed, kept, self.changes), self.changes)

    def limits(self) -> Limits | None:
        """None only for an index so small that every search is exact."""
        (seed, queries, tuned_at), period = self.tuning, self.period
        if period.limits is None and self.first_rows is not None:
            is_recent = period.changes - tuned_at <= _USER_QUERIES_OUTDATED_BY * period.rows
            suffice = queries is not None and len(queries) >= _ENOUGH_USER_QUERIES and is_recent
            limits = fit_limits(self.first_rows, seed, queries, suffice)
            self.first_rows.partition.backend.finish()
            period.limits = limits
        return period.limits

    def curve(self, storage: Storage, k: int) -> RecallCurve:
        seed, queries, _ = self.tuning
        asked = panel.of_stored_rows(storage, seed) if queries is None else panel.of_given_queries(storage, queries)
        return recall_curve(storage, asked, k)
