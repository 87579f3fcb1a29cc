"""The codec of one bit a dimension: the signs of a rotated residual. docs/how-it-works.md gives the reasoning.

With R the rotation, r = row - origin, s = sign(R r) and factor = |r|^2 / sum |R r|, the value factor * (R u . s)
estimates u . r without bias. Its standard error is about 0.6 * factor * |u|. A row's *floor* is its estimated key
less some number of standard errors, `sigmas`. A scan keeps the k rows of least max(floor, key), which does not depend
on the order in which rows are met, and then ranks them by key.

A block's code words hold bytes, not words: byte b of row i lies at 16 b + i, and its bit j is the sign of component
8 b + j. Two words of floats follow:

    FACTOR   as above
    FOLDED   the row's base + 2 * factor * (R (origin - centre) . s)

So a query is coded once, against the centre of all the origins. Where that is too coarse for a cell, it is coded again
against the cell's origin, and the base takes the place of FOLDED. Under ip it is coded as it is.

Numba compiles the functions of `ARITHMETIC`, and `cuda/translate.py` turns them into CUDA, with the same bits.
"""

import math
from statistics import NormalDist

import numpy as np

from ivfkit._core.arrays import Floats
from ivfkit._core.hashing import scramble
from ivfkit._core.jit import inner
from ivfkit.backend.codecs import SIGNS

FACTOR, FOLDED = range(2)
ROUNDS = 3
PROVEN = math.inf  # As `sigmas`: no row can be missed.
NEARLY_SURE = 2.75  # For calibration, which a rare miss does not bias.

_QUERY_LIMIT = np.float32(15)  # So that sixteen codes sum within a byte.
_SMALLEST_SCALE, _SMALLEST_FACTOR, _SMALLEST_SUM = np.float32(2.0**-58), np.float32(2.0**-100), np.float32(2.0**-100)
_VARIANCE = np.float32(0.375)  # 1 - 2 / pi, rounded up.
_TWELVE, _MOST_NOISE = np.float32(12), np.float32(0.125)
_CENTRE_SAMPLE = 255
_SHARE_OF_MISSES = 1 / 8


def frame_around(origins: Floats) -> Floats:
    """The centre, and then what each round of the rotation multiplies by: random signs, and a scale that keeps lengths.

    A round takes the Hadamard transform of the longest power of two that fits: at the front, the back, then the front.
    Unless that is the whole vector, it then replaces the two halves with their sum and difference.
    """
    dim = origins.shape[1]
    width = SIGNS.words(dim) * SIGNS.components_a_word
    span, frame = 1 << width.bit_length() - 1, np.zeros((1 + ROUNDS, width))
    sample = np.sort(origins[:: -(-len(origins) // _CENTRE_SAMPLE)], axis=0)
    frame[0, :dim] = sample[len(sample) // 2]
    flips = scramble(np.arange(1, ROUNDS * width + 1, dtype=np.uint64)) >> np.uint64(63)
    frame[1:] = np.where(flips, -1, 1).reshape(ROUNDS, width) / math.sqrt(1 + (span < width))
    frame[1::2, :span] /= math.sqrt(span)
    frame[2::2, -span:] /= math.sqrt(span)
    return frame.astype(np.float32)


def sigmas_for_nprobe(nprobe: int, nlist: int) -> float:
    """The more cells are probed, the less the screen may miss."""
    return PROVEN if nprobe >= nlist else 1.75 + 2.25 * nprobe / nlist


def split_misses(misses: float) -> tuple[float, float]:
    """The `sigmas` at which the screen loses only its part of these misses, and the part that is left for probing.

    A neighbour is lost only if its error exceeds the margin and also its lead over the k-th. That lead halves the
    chance at the least, and quarters it on real rows.
    """
    return -NormalDist().inv_cdf(2 * misses * _SHARE_OF_MISSES), misses * (1 - _SHARE_OF_MISSES)


@inner
def row_factor(squared: np.float32, magnitudes: np.float32) -> np.float32:
    """Never zero, which an infinite allowance would turn to NaN."""
    return max(squared / max(magnitudes, _SMALLEST_SUM), _SMALLEST_FACTOR)


@inner
def query_scale(largest: np.float32) -> np.float32:
    return max(largest / _QUERY_LIMIT, _SMALLEST_SCALE)


@inner
def query_noise(scale: np.float32, width: np.float32) -> np.float32:
    """The squared length that rounding a query to its codes leaves out, on average."""
    return scale * scale * (width / _TWELVE)


@inner
def least_key_served(noise: np.float32) -> np.float32:
    """For a cell with a lower key, a query with this noise is too coarse."""
    return noise / _MOST_NOISE


@inner
def allowance(squared: np.float32, noise: np.float32, sigmas: np.float32) -> np.float32:
    """For the error of a product with a vector of this squared length, in units of a row's factor."""
    return sigmas * np.float32(math.sqrt(_VARIANCE * squared + noise))


ARITHMETIC = (row_factor, query_scale, query_noise, least_key_served, allowance)
