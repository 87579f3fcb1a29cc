"""What calibration needs to know of an index's past."""

import array

import numpy as np

from ivfkit import hashing
from ivfkit.ids import distinct
from ivfkit.undo import Undo

_DATED_ROWS = 4096  # Above any panel's size.


class ChangeLog:
    """The ids changed most recently, and when the rows that can serve as queries were stored.

    `version` counts every id ever changed. `arrivals` has an (id, version) row for each dated row.
    """

    def __init__(self, seed: int, version: int = 0, arrivals: np.ndarray | None = None) -> None:
        self.seed, self.version = seed, version
        self.arrivals = np.zeros((0, 2), np.int64) if arrivals is None else arrivals
        self._recent = array.array("q")

    def record(self, ids: np.ndarray, rows_before: int, stored: bool, undo: Undo) -> None:
        undo.keep_attributes(self)
        self.version += len(ids)
        if rows_before and stored:  # The first rows count as version 0.
            self._date(ids, _DATED_ROWS / (rows_before + len(ids) // 2))
        if len(self._recent) + len(ids) > max(rows_before // 32, 256):  # By now most of a panel is stale anyway.
            self._recent = array.array("q")
        else:
            recent, length = self._recent, len(self._recent)
            undo.on_failure(lambda: recent.__delitem__(slice(length, None)))
            recent.frombytes(ids.tobytes())

    def _date(self, ids: np.ndarray, rate: float) -> None:
        drawn = ids[hashing.uniform(ids, self.seed) < rate]
        if len(drawn):
            self.arrivals = np.vstack([self.arrivals, np.column_stack([drawn, np.full(len(drawn), self.version)])])
        if len(self.arrivals) > 4 * _DATED_ROWS:  # Forgotten rows count as the oldest.
            still_drawn = hashing.uniform(self.arrivals[:, 0], self.seed) < rate
            self.arrivals = self.arrivals[still_drawn][-3 * _DATED_ROWS :]

    def since(self, version: int) -> np.ndarray | None:
        missed = self.version - version
        return distinct(np.array(self._recent[-missed:], np.int64)) if missed <= len(self._recent) else None

    def versions_of(self, ids: np.ndarray) -> np.ndarray:
        """When each of a panel's ascending ids was stored."""
        versions = np.zeros(len(ids), np.int64)
        known = self.arrivals[np.isin(self.arrivals[:, 0], ids)]
        np.maximum.at(versions, np.searchsorted(ids, known[:, 0]), known[:, 1])
        return versions
