"""The CPU backend: NumPy arrays, and primitives compiled by Numba."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from ivfkit._core.arrays import Array, Namespace, to_host
from ivfkit._core.metrics import COSINE, IP
from ivfkit.backend.base import Assignment, ChunkedRows, Found, SeedPool, Shortcut
from ivfkit.backend.codecs import FLOAT_CENTROIDS_UP_TO
from ivfkit.backend.cpu import dense, job, reassign, routing, seeding, threads
from ivfkit.backend.cpu import rows as row_passes
from ivfkit.backend.cpu import sums as summing
from ivfkit.backend.cpu.costs import dense_cost, most_queries, scan_cost
from ivfkit.backend.cpu.routines import ROUTINES, scanning
from ivfkit.backend.cpu.whole_search import WholeSearch
from ivfkit.backend.means import means
from ivfkit.backend.packing import Centroids, no_results
from ivfkit.backend.signs import PROVEN
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import RowSource, Table, aligned_zeros
from ivfkit.backend.tally import MOVED_AT, SUMS_AT, FixedPoint, Report

_FEW_VALUES = 1 << 20
_NO_CONTEXT = nullcontext()
_NO_PROBES = np.empty((0, 0), np.int64)
_NO_WEIGHTS, _NO_LABELS = np.empty(0, np.float64), np.empty(0, np.int32)


def _is_worth_screening(centroids: Centroids, rows: int) -> bool:
    count, dim = centroids.values.shape
    if dim <= FLOAT_CENTROIDS_UP_TO:  # That screen is float32 too, and gains only from bounds kept between rounds.
        return bool(dim > 8 and count >= 512)
    saving = dense_cost(centroids.values) - (75 + 0.6 * dim + count * (dim + 40) / 125)
    return bool(saving * (rows + centroids.rows_measured) > (0 if centroids.is_coded else 60_000 + count * dim))


def _or_empty(array: np.ndarray | None, empty: np.ndarray) -> np.ndarray:
    return empty if array is None else array


def _copy_rows(source: RowSource, slots: np.ndarray, rows: np.ndarray, into_store: bool) -> None:
    pages, row_type = source.pages, int(source.row_type)
    threads.split(lambda part: row_passes.copy_rows(pages, row_type, slots[part], rows[part], into_store), *rows.shape)


def _sum_rows(sums: Array, sums_in: FixedPoint, rows: Array, weights: Array, labels: Array, previous: Array) -> None:
    def task(groups: slice) -> None:
        given = (rows, weights, labels, previous, sums_in.scale, 2.0**sums_in.limb_bits)
        summing.sum_rows(sums[groups], groups.start, *given)

    threads.split(task, len(sums), max(1, rows.size / len(sums) / (8 if len(previous) else 1)))


class CpuBackend:
    """See `ivfkit.backend.base.Backend`."""

    name = "cpu"
    xp: Namespace = np
    scratch_bytes = 32 << 20
    work_between_waits = 0
    checks_pages = reads_any_host_memory = True

    def activate(self) -> AbstractContextManager[object]:
        return _NO_CONTEXT

    def finish(self) -> None:
        pass

    def drain(self) -> None:
        threads.finish()

    def spare_bytes(self) -> int:
        return 2 * self.scratch_bytes

    def has_room(self, size: int) -> bool:
        return True

    def host_zeros(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        return aligned_zeros(np, shape, dtype)

    def asarray(self, array: Array) -> np.ndarray:
        return to_host(array)

    def magnitudes(self, rows: np.ndarray) -> tuple[float, float]:
        if rows.size < _FEW_VALUES:
            return row_passes.magnitudes(rows)
        found: list[tuple[float, float]] = []
        threads.split(lambda part: found.append(row_passes.magnitudes(rows[part])), len(rows), rows.shape[1] / 4)
        largest, smallest = zip(*found, strict=True)
        return math.nan if any(map(math.isnan, largest)) else max(largest), min(smallest)

    def norms(self, rows: np.ndarray) -> np.ndarray:
        norms = np.empty(len(rows), np.float32)
        row_passes.norms(rows, norms)
        return norms

    def unit_rows(self, rows: np.ndarray) -> np.ndarray:
        units = np.empty(rows.shape, np.float32)
        threads.split(lambda part: row_passes.unit_rows(rows[part], units[part]), *rows.shape)
        return units

    def read_rows(self, source: RowSource, slots: np.ndarray, rows: np.ndarray) -> None:
        source.check(slots)
        _copy_rows(source, slots, rows, into_store=False)

    def write_rows(self, source: RowSource, slots: np.ndarray, rows: np.ndarray) -> None:
        _copy_rows(source, slots, rows, into_store=True)

    def encode(self, table: Table, listed: np.ndarray) -> np.ndarray:
        squares, dim = np.empty(listed.shape[1], np.float32), table.dim
        if table.source:
            table.source.check(listed[0])

        def task(part: slice) -> None:
            work = np.empty(row_passes.encode_bytes(dim), np.uint8)
            ROUTINES[table.blocks.codec].encode(table.descriptor_address, listed, part.start, squares[part], work)

        threads.split(task, len(squares), 30 + dim)
        return squares

    def distances(self, centroids: Centroids, queries: np.ndarray) -> np.ndarray:
        values, subtract = centroids.values, centroids.key != IP
        keys, padded = np.empty((len(queries), len(values)), np.float32), dense.padded(queries)

        def task(part: slice) -> None:
            dense.all_keys(values, padded[part], subtract, keys[part], dense.workspace(values.shape[1]))

        threads.split(task, len(queries), dense_cost(values))
        if centroids.key == COSINE:
            np.minimum(keys, 4, out=keys)
            keys[self.norms(queries) == 0] = 2
        return keys

    def routing_keys(self, centroids: Centroids, queries: np.ndarray) -> np.ndarray:
        (cells, dim), table = centroids.values.shape, centroids.table
        keys = np.empty((len(queries), cells), np.float32)

        def task(part: slice) -> None:
            work = np.empty(routing.all_bytes(dim, cells), np.uint8)
            routing.route_all(table.descriptor_address, queries[part], keys[part], work)

        threads.split(task, len(queries), scan_cost(table, 1, 1))
        return keys

    def nearest(self, centroids: Centroids, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, spherical = centroids.values, centroids.key == COSINE
        if _is_worth_screening(centroids, len(rows)):
            keys, ids = no_results(self, len(rows), 1)
            self.scan(centroids.table, rows, None, keys, ids)
            return keys[:, 0], ids[:, 0].astype(np.int32)
        keys, labels = np.empty(len(rows), np.float32), np.empty(len(rows), np.int32)
        centroids.rows_measured += max(len(rows), dense.LANES)
        padded, cap = dense.padded(values), np.float32(4 if spherical else np.inf)

        def task(part: slice) -> None:
            dense.nearest(rows[part], padded, cap, keys[part], labels[part], dense.workspace(values.shape[1]))

        threads.split(task, len(rows), dense_cost(values))
        if spherical:
            zero = self.norms(rows) == 0
            keys[zero], labels[zero] = 2, 0
        return keys, labels

    def _nearest_again(
        self, centroids: Centroids, rows: Array, carryover: object, row_bytes: int
    ) -> tuple[Array, Array, object]:
        """`nearest`, and a carryover of about `row_bytes` a row that may speed up the next call on these rows."""
        if not _is_worth_screening(centroids, len(rows)) or not reassign.pays(centroids.values, row_bytes):
            return *self.nearest(centroids, rows), None
        if not isinstance(carryover, reassign.Carryover):
            return reassign.start(centroids, *self.nearest(centroids, rows))
        return reassign.resume(centroids, rows, carryover, row_bytes)

    def assign(
        self, centroids: Centroids, rows: ChunkedRows, sums_in: FixedPoint, before: Assignment | None
    ) -> tuple[Assignment, np.ndarray]:
        labels, keys = np.empty(rows.count, np.int32), np.empty(rows.count, np.float32)
        tally = np.zeros(sums_in.tally_length(*centroids.values.shape), np.int64)
        sums, weights = sums_in.sums_of(tally, *centroids.values.shape), _or_empty(rows.weights, _NO_WEIGHTS)
        previous = before.labels if before else _NO_LABELS
        # By each chunk's first row.
        carried = dict(before.carryover) if before and isinstance(before.carryover, dict) else {}
        row_bytes = rows.carryover_bytes // max(rows.count, 1) if sums_in.limbs else 0
        for part, chunk in rows.chunks():
            carryover = carried.get(part.start)
            keys[part], labels[part], carried[part.start] = self._nearest_again(centroids, chunk, carryover, row_bytes)
            if sums_in.limbs:
                _sum_rows(sums, sums_in, chunk, weights[part], labels[part], previous[part])
        summing.add_objective(keys, weights, tally)
        tally[MOVED_AT] = np.count_nonzero(labels != previous) if before else rows.count
        return Assignment(labels, keys, carried), tally

    def sum_rows(self, sums: Array, sums_in: FixedPoint, rows: Array, labels: Array, previous: Array | None) -> None:
        _sum_rows(sums, sums_in, rows, _NO_WEIGHTS, labels, _or_empty(previous, _NO_LABELS))

    def move_centroids(
        self, centroids: Array, spherical: bool, sums_in: FixedPoint, tally: Array, sums: Array, report: Array
    ) -> np.ndarray:
        sums += sums_in.sums_of(tally, *centroids.shape)
        (totals, weights), written = sums_in.totals(sums), Report.over(report)
        moved = means(self, totals, weights, centroids, spherical)
        written.head[:], written.weights[:] = tally[:SUMS_AT], weights[:, 0]
        steps = (moved - centroids).astype(np.float64)
        np.vecdot(steps, steps, out=written.shifts)
        return moved

    def choose_seeds(self, pool: SeedPool, draws: np.ndarray) -> np.ndarray:
        return seeding.choose_seeds(pool, draws, lambda numbers: self.distances(pool.rows, pool.rows.values[numbers]))

    def scan(
        self, table: Table, queries: Array, probes: Array | None, keys: Array, ids: Array, sigmas: float = PROVEN
    ) -> np.ndarray:
        (count, dim), k, cells = queries.shape, keys.shape[1], table.cells
        probes, (scan, work_bytes) = _or_empty(probes, _NO_PROBES), scanning(table.blocks.codec, sigmas).scan
        width, scanned = probes.shape[1], np.empty(count, np.int64)

        def task(part: slice) -> None:
            work = np.empty(work_bytes(dim, cells, len(scanned[part]), width, k), np.uint8)
            scan(
                table.descriptor_address,
                sigmas,
                queries[part],
                probes[part],
                keys[part],
                ids[part],
                scanned[part],
                work,
            )

        threads.split(task, count, scan_cost(table, width, k), most_queries(self, job.query_bytes(k) + 16 * width))
        table.raise_if_damaged()
        return scanned

    def search(
        self, centroids: Centroids, table: Table, queries: Array, effort: int | Rule, k: int
    ) -> tuple[Found, int]:
        return WholeSearch(centroids, table, effort, k).in_pieces(self, to_host(queries))

    def shortcut(self, centroids: Centroids, table: Table, effort: int | Rule, k: int) -> Shortcut:
        return WholeSearch(centroids, table, effort, k).shortcut()

    def within(self, values: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        room = 16 * len(values)  # Room for every value would be fresh pages each time, which cost more than a retry.
        while True:
            flat, places = np.empty((2, room), np.int64)
            total, most = row_passes.within(values, limits, flat, places)
            if total <= room:
                return flat[:total], places[:total], most
            room = total
