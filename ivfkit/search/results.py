"""What searches return, in the units that users see."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array


class SearchResult(tuple[Array, Array]):
    """Unpacks as `distances, ids`, each of shape (queries, k) and best first."""

    rows_scanned: Array
    """For each query, the eligible rows in the cells visited."""

    def __new__(cls, distances: Array, ids: Array, rows_scanned: Array) -> "SearchResult":
        result = tuple.__new__(cls, (distances, ids))
        result.rows_scanned = rows_scanned
        return result

    def __getnewargs__(self) -> tuple[Array, ...]:
        return (*self, self.rows_scanned)

    @property
    def distances(self) -> Array:
        return self[0]

    @property
    def ids(self) -> Array:
        return self[1]


class RadiusResult(NamedTuple):
    """Query i's results are `distances[offsets[i]:offsets[i + 1]]`, best first, and likewise `ids`."""

    offsets: Array
    distances: Array
    ids: Array


class RecallCurve(NamedTuple):
    """Mean recall and mean rows scanned at each nprobe, up to the first that reaches recall 1."""

    nprobe: np.ndarray
    recall: np.ndarray
    rows_scanned: np.ndarray
