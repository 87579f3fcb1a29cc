"""`bits=1`: what it promises as `bits=8` does, and what its statistical screen may and may not do."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings

import ivfkit
from ivfkit._core.arrays import to_host
from ivfkit.backend.packing import no_results
from ivfkit.backend.signs import frame_around
from tests import workout
from tests.reference import (
    METRICS,
    X,
    assert_exact_both_ways,
    assert_same,
    blobs,
    cells_of,
    filled,
    normal,
    recall,
)
from tests.strategies import problems
from tests.test_properties import every_key

FLUSHED = ("tiny", "mixed scales")  # A GPU flushes subnormal intermediates.


def scanned(index, queries, k, sigmas):
    """Every cell, under any margin."""
    storage = index._state.storage
    with storage.partition.backend.activate():
        probes = storage.partition.backend.asarray(np.tile(np.arange(index.nlist), (len(queries), 1)))
        keys, ids = no_results(storage.partition.backend, len(queries), k)
        storage.all_rows.scan(
            storage.partition.prepare(storage.partition.backend.asarray(queries)), probes, keys, ids, sigmas
        )
        return to_host(keys), to_host(ids)


@settings(max_examples=50)
@given(problems())
def test_exact_and_radius_searches_miss_nothing(device, problem):
    index, few = problem.index(device, bits=1), problem.queries[:2]
    exact = assert_exact_both_ways(index, problem.queries, problem.rows, problem.k)
    assert_same(index.search_exact(few, problem.k), [part[:2] for part in exact])
    radius = exact.distances[0, min(problem.k, len(index)) - 1]
    assert_same(
        index.search_radius(problem.queries, radius), problem.index("cpu").search_radius(problem.queries, radius)
    )


@settings(max_examples=60)
@given(problems())
def test_nprobe_keeps_its_meaning_and_distances_their_bits(problem):
    index, twin, k = problem.index("cpu", bits=1), problem.index("cpu"), min(problem.k, len(problem.rows))
    keys, centroid_keys = every_key(problem)
    ranks = np.argsort(np.argsort(centroid_keys, axis=1, kind="stable"), axis=1)[:, cells_of(index, range(len(index)))]
    for nprobe in (1, 3):
        found = index.search(problem.queries, k, nprobe=nprobe)
        probed = ranks <= np.maximum(nprobe - 1, np.sort(ranks, axis=1)[:, k - 1 : k])
        own = np.take_along_axis(keys, found.ids, axis=1)
        assert found.ids.min() >= 0 and np.take_along_axis(probed, found.ids, axis=1).all()
        assert ((np.diff(own) > 0) | ((np.diff(own) == 0) & (np.diff(found.ids) > 0))).all()
        assert_same([found.distances], [index._metric.distances(own)])
        assert_same([found.rows_scanned], [twin.search(problem.queries, k, nprobe=nprobe).rows_scanned])


@settings(max_examples=50)
@given(problems())
def test_devices_batches_and_the_order_of_rows_change_no_answer(problem):
    """With no margin, so that half of all floors lie above their keys."""
    on_cpu, order = problem.index("cpu", bits=1), np.random.default_rng(0).permutation(len(problem.rows))
    expected = scanned(on_cpu, problem.queries, problem.k, 0.0)
    shuffled = filled(problem.centroids, problem.rows[order], order, metric=problem.metric, bits=1, device="cpu")
    assert_same(scanned(shuffled, problem.queries, problem.k, 0.0), expected)
    assert_same(scanned(on_cpu, problem.queries[4:5], problem.k, 0.0), [part[4:5] for part in expected])
    if problem.shape not in FLUSHED:
        on_gpu = problem.index("cuda", bits=1)
        blocks, twins = (index._state.storage.all_rows.table.blocks for index in (on_cpu, on_gpu))
        assert_same(map(to_host, twins.arrays), blocks.arrays)
        assert_same(scanned(on_gpu, problem.queries, problem.k, 0.0), expected)
        assert_same(
            on_gpu.search(problem.queries, problem.k, nprobe=2), on_cpu.search(problem.queries, problem.k, nprobe=2)
        )


def test_rows_at_origins_that_nearly_meet_get_the_same_codes_on_both_devices():
    rows = 1e-9 * normal(20, 9)
    on_cpu, on_gpu = (filled(rows, rows, bits=1, device=device) for device in ("cpu", "cuda"))
    assert_same(*(map(to_host, index._state.storage.all_rows.table.blocks.arrays) for index in (on_cpu, on_gpu)))


def test_the_workout_gives_the_same_on_both_devices():
    assert_same(workout.signs("cuda"), workout.signs("cpu"))


@settings(max_examples=60)
@given(problems())
def test_routing_keys_are_the_same_on_both_devices_and_exact_for_the_nearest(problem):
    found = []
    for device in ("cpu", "cuda"):
        partition = problem.index(device)._state.storage.partition
        with partition.backend.activate():
            queries = partition.prepare(partition.backend.asarray(problem.queries))
            found.append(to_host(partition.backend.routing_keys(partition.probing, queries)))
    if problem.shape not in FLUSHED:
        assert_same(found[:1], found[1:])
    truth = every_key(problem)[1]
    assert problem.metric == "ip" or found[0].min() >= 0
    assert_same([found[0].min(axis=1)], [truth.min(axis=1)])


@pytest.mark.parametrize("dim", [9, 32, 100, 256, 992, 4200])
def test_the_rotation_keeps_lengths_and_spreads_any_one_component(dim):
    rows = np.eye(dim, dtype=np.float32)[:: dim // 32 + 1] * 3
    storage = filled(np.zeros((1, dim)), rows, bits=1, device="cpu")._state.storage
    factors = storage.all_rows.table.blocks.codes[:, -2].view(np.float32).ravel()[: len(rows)]
    width = frame_around(rows).shape[1]
    assert storage.fit().square_sum == pytest.approx(9 * len(rows), rel=1e-5)
    assert factors.mean() == pytest.approx(3 * np.sqrt(np.pi / 2 / width), rel=0.05)  # As for normal components.


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("dim", "offset"), [(12, 0), (100, 0), (100, 1e3), (4200, 0)])
def test_misses_fall_with_the_margin_as_normal_errors_do(metric, dim, offset):
    rows = normal(2200 if dim < 1000 else 500, dim)
    rows[::2] += offset
    index = filled(rows[:8], rows[200:], metric=metric, bits=1, device="cpu")
    truth = index.search_exact(rows[:200]).ids
    misses = [1 - recall(scanned(index, rows[:200], 10, sigmas)[1], truth) for sigmas in (0.0, 1.0, 2.0, 3.0)]
    assert misses[0] > 0.05 and (np.array(misses) <= [0.5, 0.159, 0.023, 0.0014]).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "rows",
    [
        normal(13_000, 3) + 1e4,
        normal(13_000, 10),
        blobs(13_000, 48, 30, spread=1) + 1e4,
        blobs(13_000, 48, 6, spread=1e3),
    ],
    ids=["far and 3 dimensions", "10 dimensions", "far", "far groups"],
)
def test_the_recall_holds(rows, metric):
    index = ivfkit.build(rows[1000:], metric=metric, bits=1)
    for k, wanted in ((1, 0.95), (10, 0.8), (10, 0.95), (40, 0.99)):
        found, truth = (
            index.search(rows[:1000], k, recall=wanted).distances,
            index.search_exact(rows[:1000], k).distances,
        )
        sign = -1 if metric == "ip" else 1
        assert (sign * found <= sign * truth[:, -1:]).mean() >= wanted - 0.01


def test_a_cell_and_a_k_larger_than_the_floors_held_at_once():
    rows, queries = normal(80_000, 16), normal(4, 16, 1)
    rows[:40_000:2] = queries[0]
    index = filled([rows[1], rows[1] + 100], rows, bits=1, device="cpu")
    backwards = filled(index.centroids, rows[::-1], np.arange(80_000)[::-1], bits=1, device="cpu")
    for k in (1, 10, 3000):
        assert_same(scanned(index, queries, k, 0.5), scanned(backwards, queries, k, 0.5))
        assert_same(scanned(index, queries, k, 9.0), index.search_exact(queries, k))


@pytest.mark.parametrize("metric", METRICS)
def test_filters_and_changes_answer_as_a_fresh_index_of_those_rows(device, scale, metric, little_scratch):
    rows, queries = normal(scale(3000, 600), 40), normal(9, 40, 1)
    index, present = (
        filled(rows[:11], rows[::2], np.arange(0, len(rows), 2), metric=metric, bits=1, device=device),
        np.arange(len(rows)),
    )
    index.upsert(rows[: len(rows) // 3], present[: len(rows) // 3])
    index.upsert(rows[len(rows) // 3 :], present[len(rows) // 3 :])
    index.remove(present[::9])
    for step in (1, 2, 7):
        kept = np.setdiff1d(present[::step], present[::9])
        fresh, allow = (
            filled(rows[:11], rows[kept], kept, metric=metric, bits=1, device="cpu"),
            index.select(present[::step]),
        )
        assert_same(index.search(queries, nprobe=4, allow=allow if step > 1 else None), fresh.search(queries, nprobe=4))
        assert_exact_both_ways(index, queries, rows[kept], 10, kept, allow)
        assert_exact_both_ways(index, queries[:1], rows[kept], 10, kept, allow)


def test_bits_survive_saving_copying_and_retraining(device, tmp_path):
    index = ivfkit.build(X, bits=1, device=device)
    index.save(tmp_path / "index")
    for twin in (ivfkit.load(tmp_path / "index", device=device), index.to("cpu"), pickle.loads(pickle.dumps(index))):
        assert twin.bits == 1
        assert_same(twin.search(X[:20] + 0.3, nprobe=3), index.search(X[:20] + 0.3, nprobe=3))
    index.retrain()
    assert index.bits == 1 and ivfkit.build(X).bits == 8


@pytest.mark.parametrize("dim", [9, 100, 384])
def test_codes_and_scalars_take_a_bit_a_dimension_and_16_bytes(dim):
    blocks = filled(normal(1, dim), normal(16, dim), bits=1, device="cpu")._state.storage.all_rows.table.blocks
    assert (blocks.codes.nbytes + blocks.bases.nbytes) / len(blocks.bases) <= dim / 8 + 16


@pytest.mark.parametrize("bits", [0, 4, True, 1.0, "1", None])
def test_other_bits_are_refused(bits):
    for make in (ivfkit.build, ivfkit.IVFIndex, ivfkit.train_centroids):
        with pytest.raises(ValueError, match="bits must be 8 or 1"):
            make(X, bits=bits)


def test_a_bad_query_is_named(device):
    index, queries = ivfkit.build(normal(2500, 16), bits=1, device="cpu"), X[:3].copy()
    index.search(queries)
    queries[2, 5] = np.nan
    for effort in ({"nprobe": 2}, {}):
        with pytest.raises(ValueError, match="row 2 of queries contains NaN"):
            index.to(device).search(queries, **effort)
