"""The CUDA backend: CuPy arrays, and the kernels in kernels/."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import numpy as np

from ivfkit._core.arrays import Array, like, to_host
from ivfkit._core.gpus import UsingGpu, finish_queued_work, on_current_gpu
from ivfkit._core.metrics import COSINE
from ivfkit._core.spans import batches
from ivfkit.backend import codecs
from ivfkit.backend.base import Assignment, ChunkedRows, Found, SeedPool
from ivfkit.backend.cuda import scan, search, seeding, self_test
from ivfkit.backend.cuda.assign import Assigner, Origins, PerRow, choose_origins
from ivfkit.backend.cuda.launch import WARP, Kernels, blocks_of
from ivfkit.backend.cuda.scan import CentroidKeys, Queries
from ivfkit.backend.cuda.source import Variant, constant, variants_for
from ivfkit.backend.errors import DeviceError, blaming_the_device
from ivfkit.backend.packing import Centroids
from ivfkit.backend.signs import PROVEN, sigmas_for_nprobe
from ivfkit.backend.stopping import Rule
from ivfkit.backend.table import RowSource, Table
from ivfkit.backend.tally import FixedPoint

_MOST_LOOPING_THREADS = 1 << 18
_PAGEABLE_MEMORY_ACCESS = 88  # cudaDevAttrPageableMemoryAccess
_PORTABLE_AND_MAPPED = 3  # cudaHostAllocPortable | cudaHostAllocMapped
FORKED = 'CUDA cannot be used in a process forked after its first use. Start workers with "spawn", or use device="cpu".'


class _Uploads(threading.local):
    pending_bytes = 0


class CudaBackend:
    """See `ivfkit.backend.base.Backend`. No kernel is used before it has given known answers on this GPU."""

    work_between_waits = 1 << 41
    checks_pages = False

    def __init__(self, cupy: ModuleType, number: int, arch: int) -> None:
        self.xp, self.name, self._number, self._arch = cupy, f"cuda:{number}", number, arch
        self.process, self._uploads = os.getpid(), _Uploads()
        self._variants: dict[Variant, Kernels] = {}
        with self.activate():
            self._common, self._upload_stream = Kernels(self, None, arch), cupy.cuda.Stream(non_blocking=True)
            self.scratch_bytes = min(512 << 20, cupy.cuda.runtime.memGetInfo()[1] // 32)
            self.reads_any_host_memory = bool(cupy.cuda.runtime.deviceGetAttribute(_PAGEABLE_MEMORY_ACCESS, number))
            self_test.check_common(self)

    def prepare(self, dim: int, key: int, bits: int) -> None:
        for variant in variants_for(dim, key, bits):
            if variant not in self._variants:
                with self.activate():
                    self.kernels(variant)

    def kernels(self, variant: Variant) -> Kernels:
        if variant not in self._variants:
            with blaming_the_device():
                trial = copy.copy(self)  # Other threads must not find the kernels before they have passed.
                kernels = Kernels(trial, variant, self._arch)
                trial._variants = {variant: kernels}
                self_test.check_variant(trial, variant)
            kernels.backend = self
            self._variants[variant] = kernels
        return self._variants[variant]

    def _for_table(self, table: Table) -> Kernels:
        return self.kernels(Variant.of(table.dim, table.blocks.codec, table.key))

    def _for_centroids(self, centroids: Centroids) -> Kernels:
        dim = centroids.values.shape[1]
        return self.kernels(Variant.of(dim, codecs.for_rows(dim), centroids.key))

    @contextmanager
    def activate(self) -> Iterator[None]:
        if os.getpid() != self.process:
            raise DeviceError(FORKED)
        with UsingGpu(self._number):
            try:
                yield
            except self.xp.cuda.memory.OutOfMemoryError as error:
                raise MemoryError(
                    f'{self.name} has {self._free_bytes():,} bytes free. {error} Free some, or use device="cpu".'
                ) from error
            finally:  # The next call may come on another stream.
                self.finish()

    def finish(self) -> None:
        finish_queued_work()
        self._uploads.pending_bytes = 0

    def drain(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    def _free_bytes(self) -> int:
        return int(self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes())

    def spare_bytes(self) -> int:
        return self._free_bytes() // 2 - 2 * self.scratch_bytes

    def has_room(self, size: int) -> bool:
        return size + 3 * self.scratch_bytes <= self._free_bytes()

    def host_zeros(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        """Pinned, so kernels reach it at its own address. CuPy's pool would round the size up to a power of two."""
        cuda, size = self.xp.cuda, shape[0] * shape[1] * dtype.itemsize
        try:
            memory = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size, _PORTABLE_AND_MAPPED), 0)
        except cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f'{size:,} bytes of rows fit neither {self.name} nor the host; use device="cpu"'
            ) from error
        rows = np.frombuffer(memory, dtype, shape[0] * shape[1]).reshape(shape)
        rows.fill(0)
        return rows

    def asarray(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):  # CuPy holds a pinned copy of each upload until the device has taken it.
            if self._uploads.pending_bytes > self.scratch_bytes // 2:
                self.finish()
            self._uploads.pending_bytes += array.nbytes
        return on_current_gpu(array)

    def magnitudes(self, rows: Array) -> tuple[float, float]:
        extremes, blocks = self.xp.zeros(2, np.uint32), blocks_of(min(rows.size // 64 + 1, _MOST_LOOPING_THREADS))
        self._common.launch("magnitudes", blocks, rows, rows.size, extremes)
        largest, smallest = (extremes.get() ^ np.array([0, 0xFFFFFFFF], np.uint32)).view(np.float32).tolist()
        return largest, smallest

    def _by_teams(self, kernel: str, rows: Array, *arguments: object) -> None:
        self._common.launch(kernel, blocks_of(len(rows), constant("TEAM")), rows, *rows.shape, *arguments)

    def norms(self, rows: Array) -> Array:
        norms = self.xp.empty(len(rows), np.float32)
        self._by_teams("normalise_rows", rows, norms, None)
        return norms

    def unit_rows(self, rows: Array) -> Array:
        units = self.xp.empty(rows.shape, np.float32)
        self._by_teams("normalise_rows", rows, None, units)
        return units

    def read_rows(self, source: RowSource, slots: Array, rows: Array) -> None:
        given = (source.pages, source.row_type, slots, *rows.shape)
        self._common.launch("copy_rows", blocks_of(len(rows), WARP), *given, False, rows)

    def write_rows(self, source: RowSource, slots: Array, rows: Array) -> None:
        given = (source.pages, source.row_type, slots, *rows.shape)
        self._common.launch("copy_rows", blocks_of(len(rows), WARP), *given, True, rows)

    def encode(self, table: Table, listed: Array) -> Array:
        count = listed.shape[1]
        squares = self.xp.empty(count, np.float32)
        kernels, codec = self._for_table(table), table.blocks.codec
        if codec != codecs.SIGNS:
            kernels.launch("encode_rows", blocks_of(count, WARP), table, *listed[:3], count, squares)
            return squares
        floats = 2 * codec.words(table.dim) * codec.components_a_word
        for part in batches(self, count, 4 * floats):
            some = part.stop - part.start
            given = (
                *(field[part] for field in listed[:3]),
                some,
                squares[part],
                self.xp.empty(some * floats, np.float32),
            )
            kernels.launch("encode_signs", blocks_of(some, constant("TEAM")), table, *given)
        return squares

    def distances(self, centroids: Centroids, queries: Array) -> Array:
        keys = self.xp.empty((len(queries), len(centroids.values)), np.float32)
        scan.measure_centroids(self._for_centroids(centroids), centroids, queries, CentroidKeys(keys))
        return keys

    def routing_keys(self, centroids: Centroids, queries: Array) -> Array:
        keys = self.xp.empty((len(queries), len(centroids.values)), np.float32)
        scan.route(self._for_centroids(centroids), centroids, queries, CentroidKeys(keys))
        return keys

    def nearest(self, centroids: Centroids, rows: Array) -> tuple[Array, Array]:
        results = PerRow(self.xp.empty(len(rows), np.float32), self.xp.empty(len(rows), np.int32))
        if len(rows):
            kernels = self._for_centroids(centroids)
            Assigner(kernels, centroids, choose_origins(kernels, centroids, rows, len(rows))).assign(rows, results)
        return results.keys, results.labels

    def assign(
        self, centroids: Centroids, rows: ChunkedRows, sums_in: FixedPoint, before: Assignment | None
    ) -> tuple[Assignment, Array]:
        xp, length = self.xp, sums_in.tally_length(*centroids.values.shape)
        keys, labels = xp.empty(rows.count, np.float32), xp.empty(rows.count, np.int32)
        results = PerRow(keys, labels, rows.weights, before.labels if before else None)
        tally = (xp.empty if rows.count else xp.zeros)(length, np.int64)  # The assigner clears it.
        kernels, assigner, origins = self._for_centroids(centroids), None, before.carryover if before else None
        for part, chunk in rows.chunks():
            if not isinstance(origins, Origins):
                origins = choose_origins(kernels, centroids, chunk, rows.count)
                code_bytes = rows.count * (chunk.shape[1] + 4 * len(origins.points) + 100)
                origins = origins._replace(kept={} if sums_in.limbs and code_bytes <= self.spare_bytes() else None)
            assigner = assigner or Assigner(kernels, centroids, origins, sums_in, tally)
            assigner.assign(chunk, results.take(part), part.start)
        return Assignment(labels, keys, origins), tally

    def sum_rows(self, sums: Array, sums_in: FixedPoint, rows: Array, labels: Array, previous: Array | None) -> None:
        self._by_teams("sum_rows", rows, labels, previous, sums_in, sums)

    def move_centroids(
        self, centroids: Array, spherical: bool, sums_in: FixedPoint, tally: Array, sums: Array, report: Array
    ) -> Array:
        moved = self.xp.empty(centroids.shape, np.float32)
        self._by_teams("move_centroids", centroids, spherical, sums_in, tally, sums, moved, report)
        return moved

    def choose_seeds(self, pool: SeedPool, draws: np.ndarray) -> np.ndarray:
        return seeding.choose_seeds(self._for_centroids(pool.rows), pool, draws)

    def scan(
        self, table: Table, queries: Array, probes: Array | None, keys: Array, ids: Array, sigmas: float = PROVEN
    ) -> Array:
        found = Found(keys, ids, self.xp.empty(len(queries), np.int64))
        scan.scan(self._for_table(table), table, Queries(queries), probes, found, sigmas)
        return found.rows_scanned

    def search(
        self, centroids: Centroids, table: Table, queries: Array, effort: int | Rule, k: int
    ) -> tuple[Found, int]:
        kernels = self._for_table(table)
        if isinstance(effort, Rule):
            return self._search_by_rule(
                centroids, table, queries, effort, k, scan.affordable_width(kernels, table, len(queries), k)
            )

        def queue(given: Array, found: Found) -> None:
            if search.is_worth_screening_cells(len(given), table.cells, table.dim, effort):
                prepared = self.unit_rows(given) if table.key == COSINE else given
                probes, sigmas = centroids.first(prepared, effort), sigmas_for_nprobe(effort, table.cells)
                scan.scan(kernels, table, Queries(prepared, given), probes, found, sigmas)
            else:
                scan.search_nearest(kernels, centroids, table, given, effort, found)

        return search.search(self.xp, self._upload_stream, queries, k, queue)

    def shortcut(self, centroids: Centroids, table: Table, effort: int | Rule, k: int) -> None:
        return None

    def _search_by_rule(
        self, centroids: Centroids, table: Table, queries: Array, rule: Rule, k: int, width: int
    ) -> tuple[Found, int]:
        """The few queries that want more than `width` cells are searched again, with more room."""

        def queue(given: Array, found: Found) -> None:
            scan.search_by_rule(self._for_table(table), centroids, table, given, rule, width, found)

        found, fewest = search.search(self.xp, self._upload_stream, queries, k, queue)
        if fewest != scan.TOO_WIDE:
            return found, fewest
        again = like(queries, np.flatnonzero(to_host(found.rows_scanned) == scan.TOO_WIDE))
        pieces = self._search_by_rule(centroids, table, queries[again], rule, k, min(4 * width, table.cells))[0]
        for whole, piece in zip(found, pieces, strict=True):
            whole[again] = piece
        return found, int(found.rows_scanned.min())

    def within(self, values: Array, limits: Array) -> tuple[Array, Array, int]:
        xp, blocks = self.xp, blocks_of(len(values), WARP)
        launch = partial(self._common.launch, "list_within", blocks, values, *values.shape, limits)
        counts = xp.empty(len(values), np.int64)
        launch(counts, None, None, None)
        ends, on_host = xp.cumsum(counts), counts.get()
        flat, places = xp.empty((2, int(on_host.sum())), np.int64)
        launch(counts, ends, flat, places)
        return flat, places, int(on_host.max())
