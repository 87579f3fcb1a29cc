"""Reusable filters."""

import reprlib

import numpy as np

from ivfkit._core.cached import cached
from ivfkit.metadata.conditions import Where


class Selection:
    """Rows to pass as `allow=`, made by `IVFIndex.select`. It stays right as its index changes."""

    def __init__(self, owner: object) -> None:
        self.owner = owner


class Matches(Selection):
    def __init__(self, owner: object, where: Where, within: "ChosenIds | None") -> None:
        super().__init__(owner)
        self.where, self.within = where, within

    def __repr__(self) -> str:
        return f"<Selection where {reprlib.repr(self.where)}>"


class ChosenIds(Selection):
    def __init__(self, owner: object, ids: np.ndarray) -> None:
        super().__init__(owner)
        self.ids = ids

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """Integer ids are kept in ascending order."""
        if ids.dtype == object or self.ids.dtype == object or not len(self.ids):
            return np.fromiter((row_id in self._members for row_id in ids), bool, len(ids))
        return np.asarray(self.ids[self.ids[:-1].searchsorted(ids)] == ids)

    @cached
    def _members(self) -> frozenset[int | str]:
        return frozenset(self.ids.tolist())

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Selection of {len(self):,} ids>"
