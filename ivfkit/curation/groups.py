"""Rows that chains of pairs have joined, each group under its lowest row."""

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Longs
from ivfkit._core.jit import entry, inner, reads, writes


@inner
def _lowest(parents: Longs, row: int) -> int:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


@entry(writes(types.int64), reads(types.int64), reads(types.int64, 2))
def join(parents: Longs, rows: Longs, neighbours: Longs) -> None:
    """Each row with its neighbours, which are padded with -1."""
    for i in range(len(rows)):
        for j in range(neighbours.shape[1]):
            if neighbours[i, j] >= 0:
                left, right = _lowest(parents, rows[i]), _lowest(parents, neighbours[i, j])
                parents[max(left, right)] = min(left, right)


def labels_of(parents: Longs) -> Longs:
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents
