"""What calibration yields: the stopping rule's settings for every k and recall, in a few numbers."""

import math
from dataclasses import dataclass, field

import numpy as np

from ivfkit._core.arrays import Doubles, Floats
from ivfkit.backend.stopping import Rule

DEPTHS = (1, 10, 100)
MISSES = 2.0 ** (np.arange(-44, 1) / 4)  # Shares of the true neighbours.
UNKNOWN = np.inf  # The limit for a recall too near 1 for the sample to tell.

# A filter can leave a query far from every row, in ways that no sample foresees.
_FILTERED_MISSES = 0.75
_RULES_KEPT = 64


def first_rows(k: int, cell_rows: float) -> int:
    """Enough that the first round says something of the k-th key, and is not taken in by a few stray rows."""
    return max(4 * k, int(cell_rows) // 2)


@dataclass(frozen=True, eq=False)
class Limits:
    spreads: Floats  # On the device. This and the next two are as in `Rule`.
    softness: float
    lean: float
    table: Doubles  # By whether the search is filtered, by depth and by misses.
    _rules: dict[tuple[int, float, float, int], Rule | None] = field(default_factory=dict, init=False)

    def rule(self, k: int, recall: float, eligible_share: float, cell_rows: float) -> Rule | None:
        """None if only an exact search is sure to reach the recall."""
        asked = (k, recall, eligible_share, first_rows(k, cell_rows))
        rule = self._rules.get(asked)
        if rule is None:
            if len(self._rules) >= _RULES_KEPT:
                self._rules.clear()
            rule = self._rules[asked] = self._new_rule(*asked)
        return rule

    def _new_rule(self, k: int, recall: float, eligible_share: float, rows: int) -> Rule | None:
        is_filtered = eligible_share < 1
        misses = (1 - recall) * (_FILTERED_MISSES if is_filtered else 1)
        # The best k of a share of the rows lie about as far out as the best k / share of them all.
        places = [(_place(depth, DEPTHS), _place(misses, MISSES)) for depth in (k, k / eligible_share)]
        limit = max(_between(self.table[int(is_filtered)], *place) for place in places)
        if misses < MISSES[0] or limit == UNKNOWN:
            return None
        return Rule(self.spreads, rows, math.ceil(limit), self.softness, self.lean)


def _place(value: float, grid: tuple[int, ...] | Doubles) -> float:
    """The fractional index of a value in a geometric grid."""
    return min(max(math.log(value / grid[0], grid[1] / grid[0]), 0), len(grid) - 1)


def _between(table: Doubles, row: float, column: float) -> float:
    corners = ((int(row) + down, int(column) + across) for down in (0, 1) for across in (0, 1))
    weighted = (((1 - abs(row - i)) * (1 - abs(column - j)), i, j) for i, j in corners)
    return sum(weight * table.item(i, j) for weight, i, j in weighted if weight > 1e-9)
