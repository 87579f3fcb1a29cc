"""Recall on request, and the health of a drifting index."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ivfkit
from bench import kinds
from ivfkit.cli.demo import clustered_rows
from ivfkit.search import calibration, panel
from ivfkit.storage.local import LocalStorage
from tests.reference import METRICS, X, assert_same, blobs, filled, normal, recall


@pytest.fixture(scope="module")
def rows():
    return blobs(21_000, 20, 40, spread=1.2)


def measured(index, queries, k=10, allow=None, **effort):
    found = index.search(queries, k, allow=allow, **effort)
    return recall(found.ids, index.search_exact(queries, k, allow=allow).ids), found.rows_scanned.mean()


def assert_recalls(index, trial, tolerance):
    allow = None if trial.allowed is None else index.select(trial.allowed)
    truth = index.search(trial.queries, 100, nprobe=index.nlist, allow=allow)
    for k, target in itertools.product((1, 3, 10, 30, 100), (0.8, 0.95, 0.99)):
        found = index.search(trial.queries, k, recall=target, allow=allow)
        assert kinds.recall_of(index, found, truth) >= target - tolerance, (k, target)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", kinds.TOLERANCES, ids=lambda kind: kind.__name__)
def test_every_kind_of_query_gets_the_recall_asked_for(kind, metric):
    rows = clustered_rows(21_000, 24)
    trial = kind(rows[1000:], rows[:1000])
    assert_recalls(trial.index(metric=metric), trial, kinds.TOLERANCES[kind])


@pytest.mark.parametrize("kind", [kinds.excluded_topic, kinds.absent_topic, kinds.new_topic])
def test_topics_that_lie_far_apart(kind):
    rows = blobs(30_000, 48, 50, spread=3)
    trial = kind(rows, rows[:1000])
    assert_recalls(trial.index(), trial, 0.02)


@pytest.mark.parametrize("metric", METRICS)
def test_ordinary_queries_scan_about_what_the_best_nprobe_would_and_less_once_tuned(metric):
    rows = clustered_rows(32_000, 24)
    index, queries = ivfkit.build(rows[2000:], metric=metric), rows[:1000]
    curve, untuned = index.to("cpu").tune(queries), measured(index, queries)[1]
    assert untuned <= 1.3 * curve.rows_scanned[np.argmax(curve.recall >= 0.95)]
    index.tune(rows[1000:2000])
    got, tuned = measured(index, queries)
    assert got >= 0.94 and tuned < untuned


def test_a_hard_query_probes_further_and_its_batch_does_not_matter(rows):
    index = ivfkit.build(rows[:20_000])
    queries = np.vstack([rows[-100:], normal(100, 20)])
    together = index.search(queries)
    assert together.rows_scanned[100:].mean() > 2 * together.rows_scanned[:100].mean()
    for size in (1, 3, 70):
        apart = [index.search(queries[start : start + size]) for start in range(0, 200, size)]
        assert_same(
            map(np.concatenate, zip(*((*each, each.rows_scanned) for each in apart), strict=True)),
            (*together, together.rows_scanned),
        )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [3, 37])
def test_each_device_stops_at_the_same_cell(metric, dim):
    rows = blobs(9000, dim, 30, spread=2)
    on_cpu, queries = ivfkit.build(rows, metric=metric), np.vstack([rows[:20] + 1, 3 * normal(20, dim), 0 * rows[0]])
    on_cpu.search(queries)
    on_gpu = on_cpu.to("cuda")
    for k, allow in ((1, None), (10, None), (7, range(0, 9000, 2))):
        expected, found = (index.search(queries, k, allow=allow) for index in (on_cpu, on_gpu))
        assert_same((*found, found.rows_scanned), (*expected, expected.rows_scanned))
        assert expected.rows_scanned.min() < 3000
    queries[3, 0] = np.nan
    for index in (on_cpu, on_gpu):
        with pytest.raises(ValueError, match="row 3 of queries contains NaN"):
            index.search(queries)


def test_calibration_is_the_same_on_each_device(monkeypatch):
    monkeypatch.setattr(panel, "STORED_QUERIES", 80)
    monkeypatch.setattr(panel, "HARD_QUERIES", 16)
    rows = blobs(2200, 10, 9, spread=2)
    on_cpu, on_gpu = (filled(rows[:12], rows, device=device)._state.calibration.limits() for device in ("cpu", "cuda"))
    assert np.isfinite(on_cpu.table).any()
    assert_same((on_gpu.table, on_gpu.spreads.get(), on_gpu.shape), (on_cpu.table, on_cpu.spreads, on_cpu.shape))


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
    index.tune(queries[:1000])
    index.save(tmp_path / "index")
    assert measured(ivfkit.load(tmp_path / "index"), queries[1000:])[0] >= 0.94


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("times", "noise"), [(2, 1e-6), (2, 1e-2), (12, 1e-3), (60, 0)])
def test_near_copies_do_not_flatter_the_curve(rows, metric, times, noise):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    copies = np.tile(units[: 24_000 // times], (times, 1)) + noise / 4 * normal(24_000, 20)
    index = ivfkit.build(copies, nlist=40, metric=metric)
    assert index.tune(k=1).recall[0] <= measured(index, units[-2000:], 1, nprobe=1)[0] + 0.05


def test_rows_lost_among_their_copies_do_not_report_full_recall():
    index = filled(normal(30, 16, 1), np.repeat(normal(30, 16), 500, axis=0) + 1e-5 * normal(15_000, 16))
    assert index.tune().recall[0] < 0.8


def test_tuning_does_not_cost_a_large_k_its_recall():
    rows = clustered_rows(41_000, 24) * np.exp(normal(41_000, 1) / 3)
    index = ivfkit.build(rows[1000:], metric="ip")
    index.tune(rows[:500])
    found, truth = (index.search(rows[500:800], 1000, recall=target) for target in (0.95, 1))
    assert kinds.recall_of(index, found, truth) >= 0.94


def test_threads_share_one_calibration(rows, monkeypatch):
    fits, fit_limits, index = [], calibration.fit_limits, ivfkit.build(rows)
    monkeypatch.setattr(calibration, "fit_limits", lambda *given: fits.append(1) or fit_limits(*given))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(index.search, rows[:4]))
    assert fits == [1]


def test_a_search_is_exact_or_not_whatever_the_batch_and_the_filters_form(rows):
    index = ivfkit.build(rows)
    for allowed in (range(0, 21_000, 2), range(0, 21_000, 7)):
        whole = index.search(rows[:2000] + 1, allow=index.select(allowed))
        single = index.search(rows[0] + 1, allow=list(allowed))
        assert single.rows_scanned == whole.rows_scanned[0]
    assert single.rows_scanned == 3000


def test_calibration_is_rare_and_small(rows, monkeypatch, tmp_path):
    fits, fit_limits = [], calibration.fit_limits
    monkeypatch.setattr(calibration, "fit_limits", lambda *given: fits.append(given[0].count) or fit_limits(*given))
    index = ivfkit.build(rows[:16_000])
    index.save(tmp_path / "before")
    for k in (1, 10, 300, 4000):
        index.search(rows[0], k)
        index.search(rows[0], k, allow=range(k % 7, 16_000, 2))
    index.save(tmp_path / "after")
    assert (tmp_path / "after").stat().st_size < (tmp_path / "before").stat().st_size + 5000
    for start in range(16_000, 19_000, 10):
        index.add(rows[start : start + 10])
        index.search(rows[0])
    assert fits == [16_000, 18_010]


@pytest.mark.parametrize("named", [int, str])
@pytest.mark.parametrize("step", [2, 9])
def test_a_selection_follows_changes_without_starting_again(device, scale, named, step, monkeypatch):
    rows, random = normal(6000, 12), np.random.default_rng(0)
    index, chosen = filled(rows[:9], rows[:3000], map(named, range(3000)), device=device), range(0, 6000, step)
    selection, starts, allowing = index.select(map(named, chosen)), [], LocalStorage.allowing
    monkeypatch.setattr(LocalStorage, "allowing", lambda *given: starts.append(1) or allowing(*given))
    for turn in range(turns := scale(60, 15)):
        index.add(rows[3000 + 13 * turn :][:13], map(named, range(3000 + 13 * turn, 3013 + 13 * turn)))
        if turn % 3 == 0:
            index.remove(map(named, random.integers(3000, size=4)))
            index.upsert(rows[-1 - turn], named(turn))
        for effort in ({"nprobe": 2}, {}):
            found, expected = (
                index.search(rows[3000:3800:99], allow=allow, **effort) for allow in (selection, selection.ids)
            )
            assert_same((*found, found.rows_scanned), (*expected, expected.rows_scanned))
    assert len(starts) == 2 * turns + 1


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


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("steps", [12, 20, 40])
def test_neither_earlier_searches_nor_saving_affect_later_ones(rows, metric, steps):
    searched, quiet, copied = (filled(rows[:60], rows[:9600], metric=metric) for _ in range(3))
    random = np.random.default_rng(0)
    for step in range(steps):
        doomed, replaced = random.integers(9600, size=20), np.unique(random.integers(9600, size=9))
        searched.search(rows[0], 1 + 9 * (step % 2))
        copied = copied.to("cpu")
        for index in (searched, quiet, copied):
            index.remove(doomed)
            index.add(rows[10_000 + 60 * step :][:60])
            index.upsert(rows[15_000 + 9 * step :][: len(replaced)], replaced)
    for allow in (None, range(0, 20_000, 2)):
        expected, *others = (index.search(normal(500, 20), allow=allow) for index in (searched, quiet, copied))
        for found in others:
            assert_same((*found, found.rows_scanned), (*expected, expected.rows_scanned))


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
