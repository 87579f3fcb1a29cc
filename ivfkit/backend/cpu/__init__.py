"""The CPU backend: NumPy arrays, and primitives compiled by Numba."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from ivfkit.arrays import to_host
from ivfkit.backend.base import Array
from ivfkit.backend.cpu import distance, rows as row_passes, scan, screen, threads
from ivfkit.backend.table import Table

_CACHE_LINE = 64
_FEW_CENTROIDS = 24
_BATCH_QUERIES = 8192  # Beyond this, queries and their shortlists fall out of cache.
_NO_CONTEXT = nullcontext()
_NO_PROBES = np.empty((0, 0), np.int64)
_NO_WEIGHTS, _NO_LABELS = np.empty(0, np.float64), np.empty(0, np.int32)


class CpuBackend:
    """See `ivfkit.backend.base.Backend`."""

    name = "cpu"
    xp = np
    scratch_bytes = 32 << 20

    def activate(self) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def spare_bytes(self) -> int:
        return 2 * self.scratch_bytes

    def asarray(self, array: Array) -> np.ndarray:
        return to_host(array)

    def zeros(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -self.address(memory) % _CACHE_LINE
        return memory[start : start + size].view(dtype).reshape(shape)

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def magnitudes(self, rows: np.ndarray) -> tuple[float, float]:
        return row_passes.magnitudes(rows)

    def norms(self, rows: np.ndarray) -> np.ndarray:
        norms = np.empty(len(rows), np.float32)
        distance.row_norms(rows, norms)
        return norms

    def read_rows(self, pages: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
        threads.split(lambda part: row_passes.copy_rows(pages, slots[part], rows[part], False), *rows.shape)

    def write_rows(self, pages: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> None:
        threads.split(lambda part: row_passes.copy_rows(pages, slots[part], rows[part], True), *rows.shape)

    def encode(self, table: Table, slots: np.ndarray, cells: np.ndarray, positions: np.ndarray) -> np.ndarray:
        squares = np.empty(len(slots), np.float32)

        def task(part: slice) -> None:
            work = np.empty(2 * screen.coded_bytes(table.dim), np.uint8)
            row_passes.encode(table.descriptor, slots[part], cells[part], positions[part], squares[part], work)

        threads.split(task, len(slots), 30 + table.dim)
        return squares

    def distances(self, table: Table, queries: np.ndarray) -> np.ndarray:
        keys = np.empty((len(queries), len(table.ids)), np.float32)
        threads.split(
            lambda part: distance.all_keys(table.descriptor, queries[part], keys[part], np.empty(16, np.int64)),
            len(queries),
            (len(table.ids) + 4) * (table.dim + 24) / 40,
        )
        return keys

    def nearest(self, table: Table, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys, count = np.full(len(rows), np.inf, np.float32), len(table.ids)
        if count > _FEW_CENTROIDS:
            ids = np.full((len(rows), 1), -1, np.int64)
            self.scan(table, rows, None, keys[:, None], ids)
            return keys, ids[:, 0].astype(np.int32)
        labels = np.empty(len(rows), np.int32)

        def task(part: slice) -> None:
            work = np.empty(16, np.int64)
            distance.nearest_of_few(table.descriptor, count, rows[part], keys[part], labels[part], work)

        threads.split(task, len(rows), (count + 4) * (table.dim + 24) / 40)
        return keys, labels

    def scan(self, table: Table, queries: Array, probes: Array | None, keys: Array, ids: Array) -> np.ndarray:
        (count, dim), k, cells = queries.shape, keys.shape[1], len(table.host_sizes)
        probes = _NO_PROBES if probes is None else probes
        width = probes.shape[1]
        scanned = np.empty(count, np.int64)
        if count == 1:
            work = np.empty(scan.work_bytes(dim, cells, 1, k, width), np.uint8)
            scan.scan(table.descriptor, queries, probes, keys, ids, scanned, work)
            return scanned

        def task(part: slice) -> None:
            work = np.empty(scan.work_bytes(dim, cells, len(scanned[part]), k, width), np.uint8)
            scan.scan(table.descriptor, queries[part], probes[part], keys[part], ids[part], scanned[part], work)

        cost = max(width, 1) * (table.typical_cell_size + 64) * (dim + 16) / 150 + k * (50 + dim / 4)
        affordable = self.scratch_bytes // (threads.thread_count() * scan.query_bytes(k, width))
        threads.split(task, count, cost, max(1, min(affordable, _BATCH_QUERIES)))
        return scanned

    def sum_rows(
        self, sums: Array, rows: Array, weights: Array | None, labels: Array, previous: Array | None,
        scale: float, limb_bits: int,
    ) -> None:  # fmt: skip
        weights = _NO_WEIGHTS if weights is None else weights
        previous = _NO_LABELS if previous is None else previous
        row_passes.sum_rows(sums, rows, weights, labels, previous, scale, 2.0**limb_bits)
