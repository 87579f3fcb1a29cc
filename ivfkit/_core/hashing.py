"""Stateless pseudo-random numbers, the same however the work is divided."""

from functools import lru_cache

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Doubles, Longs
from ivfkit._core.jit import entry, inner, reads, writes


@inner
def scramble[Bits: (np.uint64, np.ndarray)](values: Bits) -> Bits:
    """A bijection on uint64 in which each input bit affects every output bit (SplitMix64's constants)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@inner
def _fraction(number: int, salt: int) -> float:
    mixed = scramble(np.uint64(number) * np.uint64(0x9E3779B97F4A7C15) + salt)
    return np.int64(mixed >> np.uint64(11)) * 2.0**-53


@entry(reads(types.int64), types.uint64, writes(types.float64))
def _draw(numbers: Longs, salt: int, draws: Doubles) -> None:
    for i in range(len(numbers)):
        draws[i] = _fraction(numbers[i], salt)


@entry(reads(types.int64), types.uint64, types.float64, writes(types.int64))
def _keep_drawn(numbers: Longs, salt: int, rate: float, kept: Longs) -> int:
    count = 0
    for number in numbers:
        kept[count] = number
        count += _fraction(number, salt) < rate
    return count


@lru_cache(16)
def _salt(seed: int) -> np.uint64:
    return np.uint64((seed + 1) * 0xD1342543DE82EF95 % 2**64)


def uniform(numbers: Longs, seed: int) -> Doubles:
    """A draw from [0, 1) that belongs to each non-negative int64 under this seed."""
    draws = np.empty(len(numbers))
    _draw(np.ascontiguousarray(numbers), _salt(seed), draws)
    return draws


def drawn(numbers: Longs, seed: int, rate: float) -> Longs:
    """Those of contiguous `numbers` whose draw is below `rate`."""
    kept = np.empty(len(numbers), np.int64)
    return kept[: _keep_drawn(numbers, _salt(seed), rate, kept)]
