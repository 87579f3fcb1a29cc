"""Sums over rows that do not depend on their order, or on how they are divided up."""

import math
from dataclasses import dataclass

import numpy as np

from ivfkit.arrays import Array
from ivfkit.backend.base import Backend

_MOST_LIMBS = 4
_FLOAT32_BITS = 24


@dataclass(frozen=True)
class FixedPoint:
    """A number format of several int64 limbs, each with headroom for every row."""

    scale: float
    limb_bits: int
    limbs: int

    @classmethod
    def covering(
        cls, largest: float, smallest: float, rows: int, heaviest: float = 1, lightest: float = 1
    ) -> "FixedPoint":
        """Wide enough to sum float32 magnitudes in this range exactly, up to four limbs."""
        # The weight is summed as one more column, of ones.
        top = math.frexp(max(largest, 1))[1] + math.frexp(heaviest)[1]
        bottom = math.frexp(min(smallest, 1))[1] + math.frexp(lightest)[1] - _FLOAT32_BITS - 1
        limb_bits = min(50, 62 - rows.bit_length())
        return cls(2.0 ** (limb_bits - top), limb_bits, min(_MOST_LIMBS, -(-(top - bottom) // limb_bits)))

    def zeros(self, backend: Backend, groups: int, dim: int) -> Array:
        return backend.xp.zeros((groups, self.limbs, dim + 1), np.int64)

    def add(
        self, backend: Backend, sums: Array, rows: Array, labels: Array,
        weights: Array | None = None, previous: Array | None = None,
    ) -> None:  # fmt: skip
        backend.sum_rows(sums, rows, weights, labels, previous, self.scale, self.limb_bits)

    def totals(self, sums: Array) -> tuple[Array, Array]:
        """In float64, each group's weighted sum of rows, and its weight as a column."""
        total = sums[:, -1] * (1 / self.scale)
        for limb in range(self.limbs - 2, -1, -1):
            total = total * 2.0**-self.limb_bits + sums[:, limb] * (1 / self.scale)
        return total[:, :-1], total[:, -1:]
