"""Id to slot, on the host, in 6 to 12 bytes a row: a dict would outweigh the codes.

Open addressing with linear probing. A bucket holds a slot, and the id is read from `ids[slot]`.
"""

from typing import Any

import numpy as np
from numba import types

from ivfkit.hashing import scramble
from ivfkit.jit import entry, inner, reads, writes

_EMPTY = -1


@inner
def _home(row_id: int, buckets: int) -> Any:
    return np.int64(scramble(np.uint64(row_id)) >> np.uint64(32)) & (buckets - 1)


@inner
def _bucket_of(buckets: Any, ids: Any, row_id: int) -> int:
    """Where the id is, or the empty bucket where it would go."""
    at = _home(row_id, len(buckets))
    while buckets[at] != _EMPTY and ids[buckets[at]] != row_id:
        at = (at + 1) & (len(buckets) - 1)
    return at


@entry(reads(types.int32), reads(types.int64), reads(types.int64), writes(types.int32))
def _find(buckets: Any, ids: Any, wanted: Any, slots: Any) -> None:
    for i in range(len(wanted)):
        slots[i] = buckets[_bucket_of(buckets, ids, wanted[i])]


@entry(writes(types.int32), reads(types.int64), reads(types.int32))
def _insert(buckets: Any, ids: Any, slots: Any) -> None:
    for slot in slots:
        at = _home(ids[slot], len(buckets))
        while buckets[at] != _EMPTY:
            at = (at + 1) & (len(buckets) - 1)
        buckets[at] = slot


@entry(writes(types.int32), reads(types.int64), reads(types.int32))
def _delete(buckets: Any, ids: Any, slots: Any) -> None:
    wrap = len(buckets) - 1
    for slot in slots:
        hole = _home(ids[slot], len(buckets))
        while buckets[hole] != slot:  # Not by id, which an upsert's new slot shares.
            hole = (hole + 1) & wrap
        at = (hole + 1) & wrap
        while buckets[at] != _EMPTY:  # Pull back whatever had to pass the hole.
            if (at - _home(ids[buckets[at]], len(buckets))) & wrap >= (at - hole) & wrap:
                buckets[hole], hole = buckets[at], at
            at = (at + 1) & wrap
        buckets[hole] = _EMPTY


class SlotMap:
    def __init__(self, ids: np.ndarray, used: np.ndarray) -> None:
        """Room for all of `ids`, of which the slots `used` count."""
        self._buckets = np.full(1 << (len(ids) * 3 // 2 + 1).bit_length(), _EMPTY, np.int32)
        self.insert(ids, used)

    def has_room_for(self, count: int) -> bool:
        return count * 3 // 2 < len(self._buckets)

    def find(self, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Slots, or -1."""
        slots = np.empty(len(wanted), np.int32)
        _find(self._buckets, ids, wanted, slots)
        return slots

    def insert(self, ids: np.ndarray, slots: np.ndarray) -> None:
        _insert(self._buckets, ids, slots)

    def delete(self, ids: np.ndarray, slots: np.ndarray) -> None:
        _delete(self._buckets, ids, slots)
