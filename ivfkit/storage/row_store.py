"""Rows and their ids, by slot, at the width that they came in. The store grows by whole slabs.

Rows stay where they were put, unless they outgrow a GPU. Then all of them go to the host, and their codes stay.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Array, Floats, Ints, Longs, Namespace, is_on_host, like
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import spans
from ivfkit.backend.base import Backend
from ivfkit.backend.table import PAGE_ROWS, PageGuard, RowSource, aligned_zeros, page_addresses
from ivfkit.storage.partition import Partition

_SPARE_SHARE = 40
_COPIED_BYTES = 2 << 20  # At a time: few enough to stay in cache from their checksum to their copy.


def extended(xp: Namespace, array: Array, length: int) -> Array:
    longer = xp.zeros(length, array.dtype)
    longer[: len(array)] = array
    return longer


def copy_into(target: Array, array: Array, guard: PageGuard | None = None) -> Array:
    """Fills the start of `target`, on whichever device."""
    for part in spans(len(array), _COPIED_BYTES * len(array) // max(array.nbytes, 1) + 1):
        target[part] = like(target, guard.checked(array[part]) if guard else array[part])
    return target


def read_rows(backend: Backend, source: RowSource, slots: Ints, dim: int) -> Floats:
    rows = backend.xp.empty((len(slots), dim), np.float32)
    backend.read_rows(source, backend.asarray(np.ascontiguousarray(slots)), rows)
    return rows


def fit_on_device(partition: Partition, row_type: RowType, added: int, total: int) -> bool:
    """Whether `added` rows leave room for the codes of `total`, twice over, since those are copied as they grow."""
    code_bytes = 4 * partition.codec.block_words(partition.dim) + 20
    return partition.backend.has_room(added * partition.dim * row_type.dtype.itemsize + 2 * total * code_bytes)


class RowStore(NamedTuple):
    """Slots that no reader knows of may be written. Everything else is replaced, never changed."""

    source: RowSource
    host_ids: Longs

    @classmethod
    def empty(cls, partition: Partition, row_type: RowType) -> RowStore:
        xp = partition.backend.xp
        none, norms = xp.zeros(0, np.int64), xp.zeros(0, np.float32) if partition.metric.spherical else None
        return cls(RowSource(row_type, none, norms, none, ()), np.zeros(0, np.int64))

    @classmethod
    def copy_of(cls, partition: Partition, source: RowSource) -> RowStore:
        """Of any device, or of a file."""
        store, done = cls.empty(partition, source.row_type)._with_capacity(partition, len(source.ids)), 0
        for slab in source.slabs if len(source.ids) else ():
            copy_into(store.source.slabs[0][done : (done := done + len(slab))], slab, source.guard)
        copy_into(store.host_ids, source.ids, source.guard)
        if store.source.ids is not store.host_ids:
            copy_into(store.source.ids, store.host_ids)
        if source.norms is not None and store.source.norms is not None:
            copy_into(store.source.norms, source.norms, source.guard)
        return store

    @property
    def capacity(self) -> int:
        return len(self.host_ids)

    def grown(self, partition: Partition, needed: int) -> RowStore:
        """A store that has these rows, and room for `needed`."""
        return self._with_capacity(partition, needed + needed // _SPARE_SHARE)

    def _with_capacity(self, partition: Partition, least: int) -> RowStore:
        backend, xp, old = partition.backend, partition.backend.xp, self.source
        capacity, dtype, slabs = -(-least // PAGE_ROWS) * PAGE_ROWS, old.row_type.dtype, old.slabs
        shape = (capacity - self.capacity, partition.dim)
        if not shape[0]:
            return self
        if (slabs and is_on_host(slabs[0])) or not fit_on_device(partition, old.row_type, shape[0], capacity):
            slabs = tuple(
                slab if is_on_host(slab) else copy_into(backend.host_zeros(slab.shape, dtype), slab) for slab in slabs
            )
            slabs = (*slabs, backend.host_zeros(shape, dtype))
        else:
            slabs = (*slabs, aligned_zeros(xp, shape, dtype))
        pages = backend.asarray(np.concatenate(list(map(page_addresses, slabs))))
        norms = None if old.norms is None else extended(xp, old.norms, capacity)
        host_ids = extended(np, self.host_ids, capacity)
        return RowStore(RowSource(old.row_type, pages, norms, backend.asarray(host_ids), slabs), host_ids)

    def write(self, backend: Backend, slots: Ints, rows: Floats, ids: Longs) -> None:
        source, on_device = self.source, backend.asarray(slots)
        backend.write_rows(source, on_device, rows)
        if source.norms is not None:
            source.norms[on_device] = backend.norms(rows)
        self.host_ids[slots] = ids
        if source.ids is not self.host_ids:
            source.ids[on_device] = backend.asarray(ids)
