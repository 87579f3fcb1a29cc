"""The stopping rule: which cells a query probes to reach a recall. docs/how-it-works.md gives the reasoning.

The first round takes the nearest cells that hold `first_rows` eligible rows. The k-th key found there sets how fast
a row's chance of being a neighbour falls with its cell's distance. The second round takes every cell where that chance
is high enough. Chances are counted in steps, of which `OCTAVE` make a halving, so that every sum is of integers.

Numba compiles the functions of `ARITHMETIC`, and `cuda/translate.py` turns them into CUDA, with the same bits.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, address
from ivfkit._core.cached import cached
from ivfkit._core.jit import inner
from ivfkit.backend.signs import PROVEN

OCTAVE = 256
ALWAYS = -(1 << 30)  # The score of a cell that is probed under any limit.
_NO_STEPS, _MOST_STEPS = np.float32(0), np.float32(1 << 24)
_LAST_OCTAVE = np.int32(16)
_SHARPEST = 1e35  # Keeps a subnormal gap, which a GPU flushes, under one step.
_TINY = 1e-300


class Shape(NamedTuple):
    softness: float  # The gap, as a share of the query's scale, that halves a row's chance.
    lean: float  # How much a cell's spread counts against it. Under ip, for it.
    wariness: float  # How much `strangeness` counts.
    core: float = 0.0  # The key below which `inwardness` counts.


# Mirrored by `struct Rule` in kernels/choose.cu.
RULE = np.dtype(
    [(name, "i8") for name in ("spreads", "first_rows", "limit")]
    + [(name, "f8") for name in (*Shape._fields, "sigmas")]
)


@dataclass(frozen=True, eq=False)
class Rule:
    spreads: Floats  # A typical row's key from its centroid, by cell. Under ip, its distance.
    first_rows: int
    limit: int  # The highest score that is probed.
    shape: Shape
    sigmas: float = PROVEN  # For a scan of signs.

    @cached
    def record(self) -> np.ndarray:
        return np.array([(address(self.spreads), self.first_rows, self.limit, *self.shape, self.sigmas)], RULE)

    @cached
    def argument(self) -> np.ndarray:
        """As kernels take it."""
        return self.record.view(f"V{RULE.itemsize}")

    @cached
    def record_address(self) -> int:
        return address(self.record)


@inner
def strangeness(nearest: float, spread: float, wariness: float) -> float:
    """A factor on the scale of a query that lies much farther from a centroid than the cell's rows do."""
    return 1.0 + wariness * min(max(nearest / (1.2 * spread + _TINY) - 1.0, 0.0), 0.75)


@inner
def inwardness(nearest: float, core: float) -> float:
    """The same for a query among cells far tighter than most, where a blend of rows may fall between many."""
    return math.sqrt(min(max(core / (nearest + _TINY), 1.0), 4.0))


@inner
def distance_scale(worst: float, nearest: float, spread: float) -> float:
    """From the k-th key so far, and the key and spread of the first round's last cell."""
    return (spread + max(worst, nearest)) * math.sqrt(worst / (nearest + spread / 8.0 + _TINY))


@inner
def product_scale(worst: float, nearest: float, spread: float) -> float:
    """The same for inner products, where `spread` has been multiplied by the query's length."""
    return spread + 2.0 * max(nearest - worst, worst - nearest)


@inner
def mark(best: np.float32, worst: float, typical: float) -> np.float32:
    """The standing that steps count from. It falls back if the first round found rows worse than a `typical` one."""
    return np.float32(best + max(worst - typical, 0.0))


@inner
def sharpness(scale: float, softness: float) -> np.float32:
    """Steps for each unit of key."""
    return np.float32(min(OCTAVE / (softness * scale + _TINY), _SHARPEST))


@inner
def standing(key: np.float32, spread: np.float32, lean: np.float32) -> np.float32:
    return key + lean * spread


@inner
def steps_behind(own: np.float32, best: np.float32, sharp: np.float32) -> np.int32:
    """NaN, from a query that a GPU will refuse or search again, gives the most."""
    return np.int32(max(_NO_STEPS, min(_MOST_STEPS, (own - best) * sharp)))


@inner
def chance(steps: np.int32) -> np.int32:
    """Of a row, against 2^15 for one of the best cell."""
    return np.int32(np.int32((2 * OCTAVE - (steps & (OCTAVE - 1))) << 6) >> min(np.int32(steps >> 8), _LAST_OCTAVE))


@inner
def flatness(chances: float, rows: float) -> np.int32:
    """Rises with the logarithm of the mean chance. Where many rows have one, each is worth less."""
    return 3 * (np.float32(chances / rows).view(np.int32) >> 15) >> 2


@inner
def score(steps: np.int32, flat: np.int32) -> np.int32:
    return np.int32(steps + flat if steps > OCTAVE else ALWAYS)


ARITHMETIC = (
    strangeness,
    inwardness,
    distance_scale,
    product_scale,
    mark,
    sharpness,
    standing,
    steps_behind,
    chance,
    flatness,
    score,
)
