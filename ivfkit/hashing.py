"""Stateless pseudo-random numbers, the same however the work is divided."""

from typing import Any

import numpy as np
from numba import types

from ivfkit.jit import entry, inner, reads, writes


@inner
def scramble(values: Any) -> Any:
    """A bijection on uint64 in which each input bit affects every output bit (SplitMix64's constants)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@entry(reads(types.int64), types.uint64, writes(types.float64))
def _draw(numbers: Any, salt: int, draws: Any) -> None:
    for i in range(len(numbers)):
        mixed = scramble(np.uint64(numbers[i]) * np.uint64(0x9E3779B97F4A7C15) + salt)
        draws[i] = np.int64(mixed >> np.uint64(11)) * 2.0**-53


def uniform(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A draw from [0, 1) that belongs to each non-negative int64 under this seed."""
    draws = np.empty(len(numbers))
    _draw(np.ascontiguousarray(numbers), np.uint64((seed + 1) * 0xD1342543DE82EF95 % 2**64), draws)
    return draws
