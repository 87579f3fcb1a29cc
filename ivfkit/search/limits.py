"""What calibration yields: the stopping rule's settings for every k and recall, in a few numbers."""

import bisect
import math
from dataclasses import dataclass, field

import numpy as np

from ivfkit._core.arrays import Doubles, Floats
from ivfkit.backend.signs import PROVEN, split_misses
from ivfkit.backend.stopping import Rule, Shape

DEPTHS = (1, 3, 10, 30, 100)
MISSES = 2.0 ** (np.arange(-44, 1) / 4)  # Shares of the true neighbours.
UNKNOWN = np.inf  # The limit for a recall too near 1 for the sample to tell.

# No sample foresees which rows a filter will keep, or how a search deeper than the last of `DEPTHS` will go. So they
# are allowed only a part of the misses: the share that is kept, or was measured, to this power and within these bounds.
_POWER, _LEAST_PART, _MOST_PART = 0.6, 0.2, 0.75
_MOST_UNFORESEEN_MISSES = 0.05  # A low recall may rest on a few cells, which need not serve another depth.
_RULES_KEPT = 64


def first_rows(k: int, cell_rows: float) -> int:
    """Enough that the first round says something of the k-th key, and is not taken in by a few stray rows."""
    return max(4 * k, int(cell_rows) // 2)


@dataclass(frozen=True, eq=False)
class Limits:
    spreads: Floats  # On the device. As in `Rule`.
    shape: Shape
    table: Doubles  # For tuned queries and then for any, by depth and by misses.
    is_screen_proven: bool
    _rules: dict[tuple[int, float, float, int], Rule | None] = field(default_factory=dict, init=False)

    def rule(self, k: int, recall: float, eligible_share: float, cell_rows: float) -> Rule | None:
        """None if only an exact search is sure to reach the recall."""
        rounded_share = 2 ** (math.floor(8 * math.log2(eligible_share)) / 8)  # So that small changes keep the rule.
        asked = (k, recall, rounded_share, first_rows(k, cell_rows))
        rule = self._rules.get(asked)
        if rule is None:
            if len(self._rules) >= _RULES_KEPT:
                self._rules.clear()
            rule = self._rules[asked] = self._new_rule(*asked)
        return rule

    def _new_rule(self, k: int, recall: float, eligible_share: float, rows: int) -> Rule | None:
        foreseen = eligible_share * min(DEPTHS[-1] / k, 1)
        table = self.table[int(foreseen < 1)]
        part = min(max(foreseen**_POWER, _LEAST_PART), _MOST_PART)
        sigmas, misses = (PROVEN, 1 - recall) if self.is_screen_proven else split_misses(1 - recall)
        misses = min(misses * part, _MOST_UNFORESEEN_MISSES) if foreseen < 1 else misses
        # The best k of a share of the rows lie about as far out as the best k / share of them all.
        depths = slice(bisect.bisect_right(DEPTHS, k) - 1, bisect.bisect_left(DEPTHS, k / eligible_share) + 1)
        limit = np.interp(math.log(misses), np.log(MISSES), table[depths].max(axis=0), UNKNOWN)
        return Rule(self.spreads, rows, math.ceil(limit), self.shape, sigmas) if math.isfinite(limit) else None
