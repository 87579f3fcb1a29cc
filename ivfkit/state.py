"""All that an index is, apart from its locks: what is saved, copied and moved."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ivfkit.ids import IdBook
from ivfkit.search.calibration import Calibration, Panels
from ivfkit.search.history import ChangeLog
from ivfkit.storage.base import Fit, Storage
from ivfkit.undo import Undo

_BASELINE_ROWS = 200


@dataclass
class IndexState:
    storage: Storage
    book: IdBook
    calibration: Calibration
    baseline: Fit  # How the first rows lay in the cells, to measure drift against.
    training_rows: int | None = None  # None for centroids trained elsewhere.
    panels: Panels = field(default_factory=dict)

    @classmethod
    def empty(cls, storage: Storage, seed: int) -> IndexState:
        nothing = Fit(np.zeros(storage.partition.nlist, np.int64), 0.0, 0.0)
        return cls(storage, IdBook(), Calibration(ChangeLog(seed)), nothing)

    def extend_baseline(self, undo: Undo) -> None:
        """Centroids trained elsewhere take their baseline from the first rows added."""
        if self.training_rows is None and self.baseline.sizes.sum() < _BASELINE_ROWS:
            undo.keep_attributes(self)
            self.baseline = self.storage.fit()
