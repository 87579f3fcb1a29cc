"""KMeans and MiniBatchKMeans."""

import copy
import inspect
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import cluster
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ivfkit
from ivfkit import KMeans, MiniBatchKMeans
from ivfkit.training import lloyd
from tests.reference import X, assert_nearest, assert_same, blobs, keys_and_slack, normal, run_python

both = pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])


def fitted(model):
    return model.cluster_centers_, model.labels_, model.inertia_


@both
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(kind):
    def failures(estimator):
        return {
            check["check_name"] for check in check_estimator(estimator, on_fail=None) if check["status"] == "failed"
        }

    assert failures(kind(n_init=2)) <= failures(getattr(cluster, kind.__name__)(n_init=2))


@both
def test_every_name_of_scikit_learns_is_there(kind):
    theirs = getattr(cluster, kind.__name__)
    assert inspect.signature(theirs).parameters.keys() <= inspect.signature(kind).parameters.keys()
    assert {name for name in dir(theirs().fit(X)) if name[0] != "_"} <= set(dir(kind().fit(X)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_same_start_gives_scikit_learns_model(device, weighted, dtype):
    rows = blobs(900, 40, 9).astype(dtype)
    weights = np.random.default_rng(0).random(900) if weighted else None
    ours = KMeans(9, init=rows[:9] + 2, device=device).fit(rows, sample_weight=weights)
    theirs = cluster.KMeans(9, init=rows[:9] + 2).fit(rows, sample_weight=weights)
    assert_same([ours.labels_, ours.n_iter_], [theirs.labels_, theirs.n_iter_])
    np.testing.assert_allclose(ours.centroids, theirs.cluster_centers_, atol=1e-4, strict=True)
    np.testing.assert_allclose(ours.transform(rows), theirs.transform(rows), atol=1e-3, strict=True)
    assert -ours.score(rows, sample_weight=weights) == ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-5)


def test_the_tolerance_stops_where_scikit_learns_does():
    rows = normal(3000, 2).astype(float)
    for tol in (1e-2, 1e-3):
        assert (
            KMeans(5, init=rows[:5], tol=tol).fit(rows).n_iter_
            == cluster.KMeans(5, init=rows[:5], tol=tol).fit(rows).n_iter_
        )


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize(("dim", "offset"), [(24, 0), (100, 0), (64, 1e4)])
def test_bounds_kept_between_rounds_change_nothing(monkeypatch, metric, dim, offset):
    rows = blobs(5000, dim, 150, spread=1.5) + np.float32(offset) * np.sign(normal(5000, 1))
    rows[::97] = 0
    model = KMeans(1100, metric=metric, max_iter=8, random_state=0)
    pruned = fitted(model.fit(rows))
    monkeypatch.setattr("ivfkit.backend.cpu.reassign._FEWEST_GROUPS", np.inf)
    assert_same(fitted(model.fit(rows)), pruned)


@pytest.mark.parametrize("dim", [16, 80])
def test_predict_is_exact_where_centring_cannot_help(device, dim):
    rows = np.vstack([normal(400, dim) + 1e4, normal(400, dim) - 1e4])
    model = KMeans(300, init=rows[250:550], max_iter=1, device=device).fit(rows)
    assert_nearest(model.predict(rows), rows, model.cluster_centers_)


@both
def test_float64_that_float32_would_merge(device, kind):
    rows = 1e9 + np.array([[0.0], [1], [10], [11]])
    model = kind(2, random_state=0, device=device)
    model = model.fit(rows) if kind is KMeans else model.partial_fit(rows).partial_fit(rows)
    assert sorted(model.cluster_centers_[:, 0]) == [1e9 + 0.5, 1e9 + 10.5]
    assert len(set(model.predict(1e9 + np.array([[5.4], [5.6]])))) == 2


def test_an_outlier_does_not_cost_the_other_centres_their_precision(device):
    rows = np.vstack([X * np.float32(1e-6), np.full((1, 16), 1e15, np.float32)])
    model = KMeans(2, init=rows[-2:], device=device).fit(rows)
    np.testing.assert_array_equal(model.cluster_centers_[0], rows[:-1].mean(axis=0, dtype=float).astype(np.float32))


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_fewer_distinct_rows_than_clusters(device, init):
    with pytest.warns(ConvergenceWarning, match="only 3") as caught:
        model = KMeans(5, init=init, random_state=0, device=device).fit(np.tile(X[:3], (100, 1)))
    assert len(caught) == 1 and model.n_iter_ <= 3 and model.inertia_ == 0 and np.isfinite(model.cluster_centers_).all()


def test_empty_clusters_are_repaired(device):
    model = KMeans(6, init=np.vstack([X[:2], X[:4] + 100]), max_iter=5, device=device).fit(X)
    assert len(set(model.labels_)) == 6


@both
def test_inertia_covers_every_row(device, kind):
    rows = normal(10_000, 2)
    model = kind(2, max_iter=2, random_state=0, device=device).fit(rows)
    assert model.inertia_ == pytest.approx(keys_and_slack(model.cluster_centers_, rows, "l2")[0].min(axis=0).sum())


@both
def test_spherical_clusters_ignore_length_and_zero_rows(device, kind):
    rows = blobs(600, 8, 3, spread=30) * np.logspace(-3, 3, 600, dtype=np.float32)[:, None]
    rows[:3] = 0
    model = kind(3, metric="cosine", max_iter=5, random_state=0, device=device).fit(rows)
    assert (model.labels_[3:].reshape(-1, 3) == model.labels_[3:6]).all() and len(set(model.labels_[3:6])) == 3
    np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(
        model.transform(rows), keys_and_slack(rows, model.cluster_centers_, "cosine")[0], atol=1e-6
    )


def test_seeding_finds_separate_clusters_as_the_greedy_variant_does():
    rows = blobs(30_000, 16, 100, spread=5)
    ours, theirs = (
        np.mean([kind(100, random_state=seed).fit(rows).inertia_ for seed in range(6)])
        for kind in (KMeans, cluster.KMeans)
    )
    assert ours <= 1.03 * theirs


@both
def test_rows_of_no_weight_have_no_say(device, kind):
    rows, weights = np.vstack([X[:200], X[:200] + 100]), np.repeat([1.0, 0], 200)
    assert (
        kind(4, max_iter=3, random_state=0, device=device).fit(rows, sample_weight=weights).cluster_centers_.max() < 5
    )
    with pytest.raises(ValueError, match="row 200"):
        kind(device=device).fit(rows, sample_weight=weights - 0.5)


@both
def test_chunks_order_and_device_change_nothing(device, kind, request, tmp_path):
    rows, weights = normal(1500, 40), np.random.default_rng(0).random(1500)
    model = kind(7, max_iter=4, random_state=0)
    expected = fitted(clone(model).fit(rows, sample_weight=weights))
    request.getfixturevalue("little_scratch")
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert_same(fitted(model.set_params(device=device).fit(mapped, sample_weight=weights)), expected)
    if kind is KMeans:
        forward = fitted(model.set_params(init=rows[:7]).fit(rows, sample_weight=weights))
        assert_same(fitted(model.fit(rows[::-1], sample_weight=weights[::-1]))[::2], forward[::2])


@pytest.mark.parametrize("tol", [0, 1e-2, 1e-3, 3e-4])
def test_rounds_run_ahead_on_cuda_change_nothing(tol):
    rows = normal(700, 3)
    models = [KMeans(6, tol=tol, random_state=1, device=device).fit(rows) for device in ("cpu", "cuda")]
    assert_same(*([*fitted(model), model.objectives_] for model in models))


def test_a_cluster_that_empties_among_rounds_run_ahead_on_cuda_is_repaired_alike(monkeypatch):
    dropped, return_to = [], lloyd._Rounds.return_to

    def watched(queue, centroids):
        dropped.append(len(queue._unread))
        return_to(queue, centroids)

    monkeypatch.setattr(lloyd._Rounds, "return_to", watched)
    rows = np.random.default_rng(559).exponential(size=(40, 1)).astype(np.float32) ** 2
    models = [KMeans(10, init=rows[:10], tol=0, device=device).fit(rows) for device in ("cpu", "cuda")]
    assert_same(*([*fitted(model), model.objectives_] for model in models))
    assert any(dropped[:-1])


def test_the_thread_count_changes_nothing():
    code = """
        import hashlib, ivfkit
        from tests.reference import normal
        x = normal(20_000, 48)
        models = [kind(300, max_iter=3, random_state=0).fit(x) for kind in (ivfkit.KMeans, ivfkit.MiniBatchKMeans)]
        parts = [m.cluster_centers_ for m in models] + list(ivfkit.build(x).search(x[:999]))
        print([m.inertia_ for m in models], hashlib.sha256(b"".join(map(bytes, parts))).hexdigest())
    """
    assert run_python(code, NUMBA_NUM_THREADS="1").stdout == run_python(code, NUMBA_NUM_THREADS="3").stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps anonymous memory by RLIMIT_DATA")
@pytest.mark.optin
def test_a_memory_map_four_times_the_memory_cap(tmp_path):
    cap, path = 512 << 20, tmp_path / "rows.npy"
    rows = np.lib.format.open_memmap(path, "w+", np.float32, (4 * cap // 512, 128))
    for seed, part in enumerate(np.array_split(rows, 64)):
        part[:] = blobs(len(part), 128, 16, seed % 2)
    fit = f"ivfkit.KMeans(200, max_iter=3, random_state=0).fit(np.load({str(path)!r}, mmap_mode=mode))"
    code = f"import numpy as np, ivfkit, zlib; print(zlib.crc32({fit}.labels_))"
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({cap}, {cap})); "
    assert run_python(f"{capped}mode = 'r'; {code}").stdout == run_python(f"mode = None; {code}").stdout
    assert "MemoryError" in run_python(f"{capped}mode = None; {code}", check=False).stderr


def test_a_centre_is_the_mean_of_all_it_has_been_given(device):
    rows, weights = blobs(600, 4, 3), np.random.default_rng(0).random(600)
    model = MiniBatchKMeans(3, init=rows[:3], device=device)
    for part in np.split(np.arange(600), [30, 32, 400]):
        model = pickle.loads(pickle.dumps(model.partial_fit(rows[part], sample_weight=weights[part])))
    means = [np.average(rows[blob::3], axis=0, weights=weights[blob::3]) for blob in range(3)]
    np.testing.assert_allclose(model.cluster_centers_, means, rtol=1e-6)
    assert model.n_steps_ == 4


def test_mini_batches_stop_early_and_revive_starved_centres(device):
    init = np.vstack([X[:3], X[:1] + 1000])
    model = MiniBatchKMeans(4, init=init, batch_size=100, random_state=0, device=device).fit(X)
    assert model.n_steps_ < 500 and len(set(model.labels_)) == 4
    assert clone(model).set_params(tol=0.1).fit(X).n_steps_ < model.n_steps_
    assert model.set_params(reassignment_ratio=0).fit(X).cluster_centers_.max() > 900


@both
def test_copies_pipelines_and_data_frames(device, kind, cupy):
    model = kind(3, max_iter=3, random_state=0, device=device).fit(cupy.asarray(X))
    for other in (pickle.loads(pickle.dumps(model)).set_params(device="cpu"), copy.deepcopy(model)):
        np.testing.assert_array_equal(other.predict(X), model.labels_.get())
    frame = pd.DataFrame(X).add_prefix("c")
    pipeline = make_pipeline(StandardScaler(), clone(model)).set_output(transform="pandas").fit(frame)
    assert list(pipeline.transform(frame)) == [f"{kind.__name__.lower()}{number}" for number in range(3)]
    with pytest.raises(ValueError, match="feature names"):
        model.fit(frame).predict(frame.iloc[:, ::-1])


def test_more_starts_keep_the_best():
    one, many = (KMeans(20, init="random", n_init=n, random_state=1).fit(X) for n in (1, 8))
    assert many.inertia_ < one.inertia_ and (many.labels_ == many.predict(X)).all()


def test_progress_bars_show_on_request_only(capsys):
    ivfkit.KMeans(progress=None).fit(X)
    assert "k-means" not in capsys.readouterr().err
    ivfkit.KMeans(progress=True).fit(X)
    ivfkit.build(X, progress=True).search(X, progress=True)
    shown = capsys.readouterr().err
    assert all(label in shown for label in ("k-means", "Training", "Adding", "Searching"))


@pytest.mark.optin
@pytest.mark.parametrize(
    "call", ["model.fit(x)", "index.add(x)", "index.search(x, nprobe=4096)", "index.retrain(4096)"]
)
def test_ctrl_c_stops_a_long_call_soon(call):
    code = f"""
        import os, signal, threading, time, ivfkit
        from tests.reference import normal
        x = normal(600_000, 256)
        model, index = ivfkit.KMeans(4096), ivfkit.IVFIndex(x[:4096])
        index.add(x[:200_000])
        ivfkit.KMeans(300, max_iter=3).fit(x[:1000])
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        try:
            {call}
        except KeyboardInterrupt:
            print(time.monotonic() - start - 1)
        assert len(index) == 200_000 and not hasattr(model, "n_features_in_")
    """
    assert float(run_python(code).stdout) < 1.5
