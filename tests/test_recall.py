"""Recall on request, and the health of a drifting index."""

import numpy as np
import pytest

import ivfkit
from tests.reference import METRICS, X, assert_same, blobs, filled, normal, recall


@pytest.fixture(scope="module")
def rows():
    return blobs(21_000, 20, 40, spread=1.2)


def measured(index, queries, k=10, allow=None, **effort):
    found = index.search(queries, k, allow=allow, **effort)
    return recall(found.ids, index.search_exact(queries, k, allow=allow).ids), found.rows_scanned.mean()


@pytest.mark.parametrize("metric", METRICS)
def test_unseen_queries_get_the_recall_asked_for_at_little_cost(rows, metric):
    index, queries = ivfkit.build(rows[:18_000], metric=metric), rows[18_000:]
    for k in (1, 10, 100):
        curve = index.to("cpu").tune(queries, k)
        for target in (0.8, 0.95, 0.99):
            got, scanned = measured(index, queries[: 30_000 // k], k, recall=target)
            assert got >= target - 0.01
            assert scanned <= 1.5 * curve.rows_scanned[np.argmax(curve.recall >= target)]


def test_calibration_is_the_same_on_each_device():
    rows = blobs(2200, 10, 9, spread=2)
    on_cpu, on_gpu = (filled(rows[:12], rows, device=device) for device in ("cpu", "cuda"))
    for index in (on_cpu, on_gpu):
        index.search(rows[:9])
        index.upsert(rows[:5] + 1, range(5))
    assert_same(on_gpu.tune(), on_cpu.tune())
    assert_same(on_gpu.search(rows[:9]), on_cpu.search(rows[:9]))


def test_tuned_for_another_k(device, scale):
    index, queries = ivfkit.build(X, device=device), normal(scale(1000, 60), 16, 1)
    index.tune(queries[:30], k=10)
    assert measured(index, queries, 100, recall=0.95)[0] >= 0.94


def test_the_curve_describes_real_searches(rows):
    index, queries = ivfkit.build(rows[:5000]), rows[-300:]
    for k in (10, 100):
        curve = index.tune(queries, k)
        assert curve.recall[-1] == 1 and (np.diff(curve.nprobe) > 0).all() and (np.diff(curve.recall) >= 0).all()
        for at in (0, 3, -1):
            expected = (curve.recall[at], curve.rows_scanned[at])
            assert measured(index, queries, k, nprobe=curve.nprobe[at]) == pytest.approx(expected)


def test_the_users_queries_calibrate_for_their_own_distribution(rows, tmp_path):
    index, queries = ivfkit.build(rows), 0.7 * normal(2000, 20, 5)
    assert measured(index, queries[1000:])[0] < 0.9
    index.tune(queries[:1000])
    index.save(tmp_path / "index")
    assert measured(ivfkit.load(tmp_path / "index"), queries[1000:])[0] >= 0.94


def test_copies_of_stored_rows_do_not_flatter_the_estimate(rows):
    assert measured(ivfkit.build(np.repeat(rows[:4000], 6, axis=0), nlist=40), rows[-2000:], 3)[0] >= 0.94


@pytest.mark.parametrize("share", [0.5, 0.2, 0.01])
def test_recall_holds_under_filters(rows, share):
    index = ivfkit.build(rows[:20_000])
    for order in (np.arange(20_000), np.argsort(rows[:20_000, 0])):
        assert measured(index, rows[20_000:], allow=index.select(order[: int(share * 20_000)]))[0] >= 0.94


def test_a_filter_in_one_region_is_exact_for_queries_from_anywhere(rows):
    index = ivfkit.build(rows)
    near = index.search(rows[0], len(rows) // 10, nprobe=1)  # Whole cells around one row.
    region = index.select(near.ids[0])
    assert measured(index, 3 * normal(300, 20), allow=region) == (1, len(region))


def test_earlier_searches_do_not_affect_later_ones(rows):
    searched, quiet = (filled(rows[:60], rows[:9600]) for _ in range(2))
    selections = [index.select(range(0, 20_000, 2)) for index in (searched, quiet)]
    random = np.random.default_rng(0)
    for step in range(12):
        doomed, replaced = random.integers(9600, size=20), np.unique(random.integers(9600, size=9))
        searched.search(rows[0], 1 + 9 * (step % 2))
        searched.search(rows[0], allow=selections[0])
        for index in (searched, quiet):
            index.remove(doomed)
            index.add(rows[10_000 + 40 * step :][:40])
            index.upsert(rows[15_000 + 9 * step :][: len(replaced)], replaced)
    for k in (1, 10):
        assert_same(searched.tune(k=k), quiet.tune(k=k))
    assert_same(searched.search(rows[-500:], allow=selections[0]), quiet.search(rows[-500:], allow=selections[1]))


def test_drift_is_reported_and_retraining_ends_it(device):
    index, far = ivfkit.build(X, device=device), normal(1000, 16, 1) + 5
    assert not index.health().needs_retrain and index.health().drift == 0
    index.add(far)
    report = index.health()
    assert report.needs_retrain and "drifted" in report.reason and "needs retrain" in str(report)
    assert report.imbalance == pytest.approx(index.nlist * (index.cell_sizes**2).sum() / 2000**2)
    index.retrain()
    assert not index.health().needs_retrain and index.nlist == len(ivfkit.train_centroids(normal(2000, 1)))
    np.testing.assert_array_equal(index.get(range(2000)), np.vstack([X, far]))


@pytest.mark.parametrize("share", [1, 0.2])
@pytest.mark.parametrize("easy_first", [True, False])
def test_drift_costs_time_and_not_recall_for_old_or_new_queries(rows, easy_first, share):
    easy, hard = rows[:12_000], 2 * normal(12_000, 20, 3) - 1
    first, later = (easy, hard) if easy_first else (hard, easy)
    index, ids = ivfkit.build(first[2000:], range(10**6, 10**6 + 10_000)), np.arange(int(share * 10_000))
    index.tune(first[:500])
    index.add(later[2000:][ids], ids)
    assert all(measured(index, queries[:2000])[0] >= 0.94 for queries in (first, later))
    if share == 1:
        assert index.health().needs_retrain
        before = measured(index, later[:2000])[1]
        index.retrain()
        assert measured(index, later[:2000])[1] < before


@pytest.mark.parametrize(("count", "dim"), [(100, 16), (1000, 2), (1000, 16), (1000, 300), (10_000, 8)])
def test_more_of_the_same_raises_no_alarm(count, dim):
    for seed in range(3):
        data = normal(2 * count, dim, seed)
        built, bare = ivfkit.build(data[:count]), ivfkit.IVFIndex(ivfkit.train_centroids(data[:count]))
        built.add(data[count:])
        for batch in np.split(data, 20):
            bare.add(batch)
        assert not built.health().needs_retrain and not bare.health().needs_retrain


def test_growth_and_drift_from_bare_centroids_are_noticed():
    index = ivfkit.build(X)
    index.add(normal(9000, 16, 1))
    assert "grown" in index.health().reason
    bare = filled(index.centroids, X)
    bare.add(X + 5)
    assert bare.health().needs_retrain and bare.health().training_rows_per_centroid is None
