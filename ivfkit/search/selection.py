"""Reusable filters."""

import numpy as np

from ivfkit._core.cached import cached


class Selection:
    """A set of ids to pass as `allow=`, made by `IVFIndex.select`.

    It names ids, not positions, so it stays right as its index changes.
    """

    def __init__(self, owner: object, ids: np.ndarray) -> None:
        self.owner, self.ids = owner, ids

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
