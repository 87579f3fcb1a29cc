"""What searches return, in the units that users see."""

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array


class SearchResult(tuple[Array, Array]):
    """What `search` and `search_exact` return. It unpacks as `distances, ids`, each (queries, k) and best first."""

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
        """In float32 and the metric's unit, (queries, k). Padding is inf, or -inf for ip."""
        return self[0]

    @property
    def ids(self) -> Array:
        """The neighbours' ids, (queries, k). Padding is -1, or None for string ids."""
        return self[1]


class RadiusResult(NamedTuple):
    """What `search_radius` returns. `offsets` is (queries + 1,), and the other two are flat.

    Query i's results are `distances[offsets[i]:offsets[i + 1]]`, best first, and likewise `ids`.
    """

    offsets: Array
    distances: Array
    ids: Array


class RecallCurve(NamedTuple):
    """What `tune` returns: mean recall and mean rows scanned at each nprobe, up to the first that reaches recall 1."""

    nprobe: np.ndarray
    recall: np.ndarray
    rows_scanned: np.ndarray
