"""The ways to hold a residual for the screen. Each backend has a coder and a tile for each."""

from numbers import Integral
from typing import NamedTuple


class Codec(NamedTuple):
    number: int  # As compiled code knows it.
    components_a_word: int
    scalar_words: int
    is_proven: bool  # Whether its screen can never miss a row.

    def words(self, dim: int) -> int:
        return -(-dim // self.components_a_word)

    def block_words(self, dim: int) -> int:
        return self.words(dim) + self.scalar_words


BYTES = Codec(0, 4, 3, True)  # Scaled to 8-bit codes.
FLOATS = Codec(1, 1, 3, True)  # As they are, where vectors are too short to gain from codes.
SIGNS = Codec(2, 32, 2, False)  # See signs.py.
BY_BITS = {8: BYTES, 1: SIGNS}

FLOAT_ROWS_UP_TO = 8
FLOAT_CENTROIDS_UP_TO = 32  # Centroids are far apart next to the gaps that matter, so codes pay later than for rows.


def checked_bits(bits: object) -> int:
    if isinstance(bits, bool) or not isinstance(bits, Integral) or int(bits) not in BY_BITS:
        raise ValueError(f"bits must be 8 or 1, not {bits!r}")
    return int(bits)


def for_rows(dim: int, bits: int = 8) -> Codec:
    return FLOATS if dim <= FLOAT_ROWS_UP_TO else BY_BITS[bits]


def for_centroids(dim: int) -> Codec:
    return FLOATS if dim <= FLOAT_CENTROIDS_UP_TO else BYTES
