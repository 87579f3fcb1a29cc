"""Reusable filters."""

from typing import NamedTuple

import numpy as np

from ivfkit.ids import IdBook
from ivfkit.search.calibration import Calibration, Panels
from ivfkit.storage.base import Scope, Storage


class _Resolved(NamedTuple):
    calibration: Calibration
    whole: Scope  # Storage replaces this after every change, and after every one that it undid.
    scope: Scope
    panels: Panels


class Selection:
    """A set of ids to pass as `allow=`, made by `IVFIndex.select`.

    It names ids, not positions, so it stays right as its index changes.
    """

    def __init__(self, owner: object, ids: np.ndarray) -> None:
        self.owner, self.ids = owner, ids
        self._resolved: _Resolved | None = None

    def resolve(self, storage: Storage, book: IdBook, calibration: Calibration) -> tuple[Scope, Panels]:
        """The allowed rows as the index now stands, and the panels that calibrate searches among them."""
        known, whole = self._resolved, storage.scope(None)
        if known is None or known.calibration is not calibration or known.whole is not whole:
            panels = known.panels if known is not None and known.calibration is calibration else {}
            self._resolved = known = _Resolved(calibration, whole, storage.scope(book.numbers_of(self.ids)), panels)
        return known.scope, known.panels

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Selection of {len(self):,} ids>"
