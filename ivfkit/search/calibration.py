"""When the stopping rule is set, and on which rows.

An index's life is cut into periods by its changes. The rule for a period is measured on the rows that it began with,
by the first search that needs it. So it costs nothing until then, and does not depend on when that search comes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Longs, to_host
from ivfkit._core.locks import Turns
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


class Tuning(NamedTuple):
    seed: int
    user_queries: Floats | None = None  # As the metric compares them.
    tuned_at: int = 0


class Period:
    """Shared by its states. Whichever thread first needs the limits measures them, for all."""

    def __init__(self, rows: int, changes: int, mean_square: float, basis: Storage | Limits) -> None:
        """The first three are of its start. The mean squared residual is 0 unless the metric is ip."""
        self.rows, self.changes, self.mean_square = rows, changes, mean_square
        self.last_change = changes + max(rows // _PERIOD_SHARE, _SHORTEST_PERIOD)
        self.limits = basis if isinstance(basis, Limits) else None
        self.needs_limits = rows > _SHORTEST_PERIOD  # Or it could not outgrow exact search.
        self._first_rows = None if isinstance(basis, Limits) or not self.needs_limits else basis
        self._turns = Turns()

    @classmethod
    def starting(cls, storage: Storage, changes: int) -> Period:
        squares = 0.0 if storage.partition.metric.is_distance else storage.fit().square_sum
        mean_square = float(np.float32(squares / max(storage.count, 1)))
        return cls(storage.count, changes, mean_square, storage)

    def follow(self, storage: Storage) -> None:
        """Read the first rows from a later value's memory, so that older arrays can be freed."""
        if (rows := self._first_rows) is not None:
            self._first_rows = None if self.limits else storage.recalling(rows)

    def measured(self, tuning: Tuning) -> Limits | None:
        """None only for an index so small that every search is exact."""
        return self.limits or self._turns.take(self._measure, tuning)

    def _measure(self, tuning: Tuning) -> Limits | None:
        (seed, queries, tuned_at), rows = tuning, self._first_rows
        if self.limits is None and rows is not None:
            is_recent = self.changes - tuned_at <= _USER_QUERIES_OUTDATED_BY * self.rows
            limits = fit_limits(
                rows, seed, queries, queries is not None and len(queries) >= _ENOUGH_USER_QUERIES and is_recent
            )
            rows.partition.backend.finish()
            self.limits = limits
            self._first_rows = None
        return self.limits

    def surcharge(self, storage: Storage, stored: Longs) -> int:
        """Under ip, a few rows far from their centroids can be everyone's neighbours, so each counts as many."""
        if storage.partition.metric.is_distance or not len(stored):
            return 0
        as_typical_rows = storage.square_sum(stored) / max(self.mean_square, 1e-300)
        return int(min(_SURCHARGE * max(as_typical_rows - 1.5 * len(stored), 0), self.last_change - self.changes + 1))


class Calibration(NamedTuple):
    tuning: Tuning
    changes: int  # Counts every id ever changed.
    period: Period

    @classmethod
    def starting(cls, storage: Storage, tuning: Tuning, changes: int = 0) -> Calibration:
        return cls(tuning, changes, Period.starting(storage, changes))

    def restarted(self, storage: Storage) -> Calibration:
        return Calibration.starting(storage, self.tuning, self.changes)

    def after(self, storage: Storage, changed: int, stored: Longs) -> Calibration:
        tuning, changes, period = self
        changed += period.surcharge(storage, stored)
        if changes + changed > period.last_change:
            return Calibration.starting(storage, tuning, changes + changed)
        period.follow(storage)
        return Calibration(tuning, changes + changed, period)

    def tuned(self, storage: Storage, queries: Rows) -> Calibration:
        if not queries.count:
            raise ValueError("tune needs at least one query")
        partition, seed = storage.partition, self.tuning.seed
        queries.largest_magnitude(partition.backend)
        chosen = np.random.default_rng(seed).permutation(queries.count)[:_MOST_USER_QUERIES]
        kept = to_host(partition.prepare(queries.convert(partition.backend, chosen)))
        return Calibration.starting(storage, Tuning(seed, kept, self.changes), self.changes)

    def limits(self) -> Limits | None:
        return self.period.measured(self.tuning)

    def curve(self, storage: Storage, k: int) -> RecallCurve:
        seed, queries, _ = self.tuning
        asked = panel.of_stored_rows(storage, seed) if queries is None else panel.of_given_queries(storage, queries)
        curve = recall_curve(storage, asked, k)
        if storage.count and not curve.rows_scanned[0]:  # Every row is lost among its copies.
            return recall_curve(storage, next(panel.of_hard_queries(storage, asked, seed)), k)
        return curve
