"""Float32 rows and their ids, by slot. Rows never move: the store grows by whole slabs."""

import copy
from typing import Any

import numpy as np

from ivfkit.arrays import Array
from ivfkit.backend.base import Backend
from ivfkit.backend.packing import Source
from ivfkit.backend.table import PAGE_ROWS, page_addresses

_SPARE_SHARE = 32


def extended(xp: Any, array: Array, length: int, fill: int = 0) -> Array:
    longer = xp.full(length, fill, array.dtype)
    longer[: len(array)] = array
    return longer


class RowStore:
    def __init__(self, backend: Backend, dim: int, spherical: bool) -> None:
        self.backend, self.dim = backend, dim
        self.slabs: tuple[Array, ...] = ()
        self.pages = backend.xp.zeros(0, np.int64)
        self.norms = backend.xp.zeros(0, np.float32) if spherical else None
        self.host_ids = np.zeros(0, np.int64)
        self.ids = backend.asarray(self.host_ids)

    @property
    def capacity(self) -> int:
        return len(self.host_ids)

    @property
    def source(self) -> Source:
        return Source(self.pages, self.norms, self.ids, self.slabs)

    def grown(self, needed: int) -> "RowStore":
        """A store that shares these rows and has room for `needed`."""
        backend, other = self.backend, copy.copy(self)
        capacity = -(-(needed + needed // _SPARE_SHARE) // PAGE_ROWS) * PAGE_ROWS
        slab = backend.zeros((capacity - self.capacity, self.dim), np.float32)
        other.slabs += (slab,)
        other.pages = backend.xp.concatenate([self.pages, backend.asarray(page_addresses(backend, slab))])
        if self.norms is not None:
            other.norms = extended(backend.xp, self.norms, capacity)
        other.host_ids = extended(np, self.host_ids, capacity)
        other.ids = backend.asarray(other.host_ids)
        return other

    def write(self, slots: np.ndarray, rows: Array, ids: np.ndarray) -> None:
        on_device = self.backend.asarray(slots)
        self.backend.write_rows(self.pages, on_device, rows)
        if self.norms is not None:
            self.norms[on_device] = self.backend.norms(rows)
        self.host_ids[slots] = ids
        if self.ids is not self.host_ids:
            self.ids[on_device] = self.backend.asarray(ids)

    def read(self, slots: np.ndarray) -> Array:
        rows = self.backend.xp.empty((len(slots), self.dim), np.float32)
        self.backend.read_rows(self.pages, self.backend.asarray(slots), rows)
        return rows
