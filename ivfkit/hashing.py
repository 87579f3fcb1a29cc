"""Stateless pseudo-random numbers, the same however the work is divided."""

import numpy as np


def scramble(values: np.ndarray) -> np.ndarray:
    """A bijection on uint64 in which each input bit affects every output bit (SplitMix64's constants)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def uniform(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A draw from [0, 1) that belongs to each non-negative int64 under this seed."""
    salt = np.uint64((seed + 1) * 0xD1342543DE82EF95 % 2**64)
    mixed = scramble(numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + salt)
    return (mixed >> np.uint64(11)).view(np.int64) * 2.0**-53
