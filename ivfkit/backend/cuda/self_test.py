"""Small problems that every kernel must get right, by NumPy's reckoning, before it is trusted with a user's data.

Their rows are small integers, so sums are exact and distances nearly so. Sizes cross the kernels' boundaries.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.metrics import COSINE, IP
from ivfkit._core.row_types import RowType
from ivfkit.backend.base import Assignment, Backend, SeedPool
from ivfkit.backend.codecs import FLOAT_ROWS_UP_TO
from ivfkit.backend.cuda.assign import several_origins
from ivfkit.backend.cuda.source import STEP_COMPONENTS, Variant
from ivfkit.backend.errors import DeviceError
from ivfkit.backend.packing import Centroids, Groups, no_results, packed_table
from ivfkit.backend.signs import frame_around
from ivfkit.backend.stopping import Rule, Shape
from ivfkit.backend.table import RowSource, mask_length, page_addresses
from ivfkit.backend.tally import SUMS_AT, FixedPoint, Report, objective_of

_SIZES = np.array([150, 0, 37, 113])  # Of the cells.
_SUMS_IN = FixedPoint(2.0**-2, 8, 3)  # Coarse, so that integers reach past the first limb.


@dataclass
class _Chunks:
    rows: Array
    weights: Array | None
    count: int
    carryover_bytes: int = 0

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        yield slice(0, self.count), self.rows


def _expect(backend: Backend, what: str, found: Array | float, expected: np.ndarray | float) -> None:
    found = found if isinstance(found, float) else to_host(found)
    if np.shape(found) != np.shape(expected) or not np.allclose(found, expected, rtol=1e-5, atol=1e-5):
        remedy = 'Use device="cpu", and report this.'
        raise DeviceError(f"The kernels gave a wrong answer for {what} on {backend.name}. {remedy}")


def _integers(count: int, dim: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(-9, 10, (count, dim)).astype(np.float32)


def _group_sums(rows: np.ndarray, labels: np.ndarray, groups: int) -> np.ndarray:
    sums = np.zeros((groups, rows.shape[1] + 1))
    np.add.at(sums, labels, np.column_stack([rows, np.ones(len(rows))]))
    return sums


def _source_over(backend: Backend, rows: Array, row_type: RowType) -> RowSource:
    return RowSource(
        row_type, backend.asarray(page_addresses(rows)), None, backend.asarray(np.arange(len(rows))), (rows,)
    )


def check_common(backend: Backend) -> None:
    xp, rows = backend.xp, _integers(70, 45, 0)
    on_device, norms = backend.asarray(rows), np.linalg.norm(rows, axis=1)
    _expect(backend, "magnitudes", np.array(backend.magnitudes(on_device)), np.array([9, 1]))
    _expect(backend, "norms", backend.norms(on_device), norms)
    _expect(backend, "unit rows", backend.unit_rows(on_device), rows / norms[:, None])
    flat = backend.within(on_device, backend.asarray(rows[:, 0].copy()))[0]
    _expect(backend, "listing", flat, np.flatnonzero(rows <= rows[:, :1]))

    slots = np.arange(70, dtype=np.int32)
    for row_type in RowType:
        store, copied = xp.zeros(rows.shape, row_type.dtype), xp.zeros(rows.shape, np.float32)
        given = np.abs(rows) if row_type is RowType.UINT8 else rows
        source = _source_over(backend, store, row_type)
        backend.write_rows(source, backend.asarray(slots[::-1].copy()), backend.asarray(given))
        backend.read_rows(source, backend.asarray(slots), copied)
        _expect(backend, "storing rows", row_type.widen(to_host(store)), given[::-1])
        _expect(backend, "reading rows", copied, given[::-1])

    on_host = backend.host_zeros(rows.shape, rows.dtype)
    on_host[:] = rows[::-1]
    backend.read_rows(_source_over(backend, on_host, RowType.FLOAT32), backend.asarray(slots), copied)
    _expect(backend, "reading the host's rows", copied, rows[::-1])

    tally, labels = xp.zeros(_SUMS_IN.tally_length(20, 45), np.int64), slots % 19  # The last group is empty.
    backend.sum_rows(_SUMS_IN.sums_of(tally, 20, 45), _SUMS_IN, on_device, backend.asarray(labels), None)
    sums, report = xp.zeros(_SUMS_IN.shape(20, 45), np.int64), xp.zeros(Report.length(20), np.int64)
    moved = backend.move_centroids(on_device[:20], False, _SUMS_IN, tally, sums, report)
    totals = _group_sums(rows, labels, 19)
    means = np.vstack([totals[:, :-1] / totals[:, -1:], rows[19]])
    _expect(backend, "means", moved, means)
    _expect(backend, "shifts", Report.over(to_host(report)).shifts, ((means - rows[:20]) ** 2).sum(axis=1))


class _Problem:
    def __init__(self, backend: Backend, variant: Variant) -> None:
        tile, self.backend, self.key = variant.tile, backend, variant.key
        self.codec = tile.codec
        dim = {"float": FLOAT_ROWS_UP_TO - 1, "narrow": STEP_COMPONENTS * tile.steps - 3, "wide": 147, "signs": 83}[
            tile.kind
        ]
        self.rows, self.queries = _integers(_SIZES.sum(), dim, 1), _integers(tile.queries + 7, dim, 2)
        self.rows[40:70] = self.queries[::7] = self.queries[0]  # More ties than a team will measure.
        if self.key == COSINE:
            self.rows, self.queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (self.rows, self.queries))
        self.keys = self.keys_between(self.queries, self.rows)
        self.centroids = Centroids(backend, backend.asarray(self.rows), self.key)

    def keys_between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = left.astype(np.float64), right.astype(np.float64)
        products = np.einsum("id,jd->ij", left, right)
        return -products if self.key == IP else (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * products

    def expect_best(self, what: str, keys: Array, ids: Array, allowed: np.ndarray) -> None:
        """By keys alone, since rounding may order near ties either way."""
        truth, found = np.where(allowed, self.keys[: len(keys)], np.inf), to_host(ids).clip(0, len(self.rows) - 1)
        _expect(self.backend, what, keys, np.sort(truth, axis=1)[:, : keys.shape[1]])
        _expect(self.backend, what, keys, np.take_along_axis(truth, found, axis=1))

    def check_search(self) -> None:
        backend, count, source = self.backend, len(self.rows), self.centroids.source
        values, cells = self.centroids.values, np.repeat(np.arange(len(_SIZES)), _SIZES)
        origins, queries = Centroids(backend, values[:4], self.key), backend.asarray(self.queries)
        frame = None if self.codec.is_proven else backend.asarray(frame_around(self.rows[:4]))
        groups = Groups(origins.values, np.arange(count), _SIZES, frame)
        table = packed_table(backend, self.key, self.codec, source, groups)
        _expect(backend, "distances", backend.distances(self.centroids, queries[:11]), self.keys[:11])
        routed, leeway = to_host(backend.routing_keys(self.centroids, queries[:3])), 0.02 * abs(self.keys).max()
        _expect(backend, "the nearest cell", routed.min(axis=1), self.keys[:3].min(axis=1))
        _expect(backend, "routing", routed, routed.clip(self.keys[:3] - leeway, self.keys[:3] + leeway))

        probes = np.argsort(self.keys[:9, :4], axis=1, kind="stable")[:, :3]
        found = backend.search(origins, table, queries[:9], 3, 5)[0]
        self.expect_best("a search", found.keys, found.ids, (cells == probes[:, :, None]).any(axis=1))

        # With so little softness, a limit this high reaches every cell, and one this low only the first round's.
        spreads, nearest = (
            backend.asarray(np.ones(4, np.float32)),
            np.where(_SIZES, self.keys[:9, :4], np.inf).argmin(1),
        )
        for limit, expected in ((2**29, np.ones(count, bool)), (-(2**29), cells == nearest[:, None])):
            found = backend.search(origins, table, queries[:9], Rule(spreads, 9, limit, Shape(1e-9, 0, 1)), 5)[0]
            self.expect_best("a search for a recall", found.keys, found.ids, expected)

        hidden = np.full(mask_length(len(table.blocks.codes)), 0x5555, np.uint16)
        table = replace(table, hidden=backend.asarray(hidden))
        allowed, (keys, ids) = (np.arange(count) % 2 == 1) | (cells > 0), no_results(backend, len(queries), 2)
        backend.scan(
            table, queries, backend.asarray(np.tile(np.array([0, -1], np.int64), (len(queries), 1))), keys, ids
        )
        self.expect_best("a filtered scan of more than one tile", keys, ids, allowed & (cells == 0))

        if self.key != COSINE:  # The rows are integers, so a narrow type holds them.
            source = _source_over(backend, backend.asarray(self.rows.astype(np.float16)), RowType.FLOAT16)
        one_cell = packed_table(
            backend, self.key, self.codec, source, Groups(values[:1], np.arange(count), np.array([count]), frame)
        )
        keys, ids = no_results(backend, 2, 140)
        backend.scan(one_cell, queries[:2], None, keys, ids)
        self.expect_best("a large k", keys, ids, np.ones(count, bool))

    def check_assignment(self) -> None:
        backend, (groups, dim), count = self.backend, self.rows.shape, 70
        weights = np.arange(count) % 3 + 1.0
        rows = _Chunks(backend.asarray(self.queries[:count]), backend.asarray(weights), count)
        sums_in = FixedPoint.covering(9, 2**-20, count, 3)
        (labels, keys, _), tally = backend.assign(self.centroids, rows, sums_in, None)
        before = Assignment(labels, keys, several_origins(self.centroids, 3))
        again = backend.assign(self.centroids, rows, sums_in, before)[0]
        _expect(backend, "several origins", again.labels, to_host(labels))
        self.expect_best("an assignment", keys[:, None], labels[:, None], np.ones(groups, bool))
        _expect(backend, "an objective", objective_of(tally[:SUMS_AT]), float(self.keys[:count].min(axis=1) @ weights))
        repeats = weights.astype(int)
        expected = _group_sums(self.queries[:count].repeat(repeats, axis=0), to_host(labels).repeat(repeats), groups)
        _expect(backend, "sums", np.hstack(sums_in.totals(to_host(sums_in.sums_of(tally, groups, dim)))), expected)

    def check_seeding(self) -> None:
        between, keys = self.keys_between(self.rows, self.rows).clip(0), self.keys[1].astype(np.float32)
        draws = np.random.default_rng(3).random((3, 5))
        picks = self.backend.choose_seeds(SeedPool(self.centroids, keys, np.full(len(keys), 2.0**30), 0), draws)
        expected, left = [], self.keys[1]
        for fractions in draws:
            candidates = np.searchsorted(left.cumsum(), fractions * left.sum())
            expected.append(candidates[np.minimum(between[candidates], left).sum(axis=1).argmin()])
            left = np.minimum(between[expected[-1]], left)
        _expect(self.backend, "seeding", picks, np.array(expected))


def check_variant(backend: Backend, variant: Variant) -> None:
    problem = _Problem(backend, variant)
    problem.check_search()
    if variant.key != IP and problem.codec.is_proven:  # Nothing else assigns or seeds.
        problem.check_assignment()
        problem.check_seeding()
