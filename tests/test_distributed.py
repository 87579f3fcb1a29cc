"""On a real cluster of worker processes, on loopback."""

import gc
import os
import shutil
import signal
import threading
import time
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import ivfkit
from ivfkit.distributed import LostWorkerError, PausedWorkerError
from tests.reference import METRICS, X, assert_same, blobs, normal
from tests.test_metadata import Model

ROWS, QUERIES = np.round(blobs(6000, 12, 20, spread=2)), np.round(blobs(40, 12, 20, spread=2))  # With ties.
CHUNKS = ((1000, 0, 37, 3963, 1000), (5, 7))


def start(workers):
    cluster = LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=50
    )
    return Client(cluster)


@pytest.fixture(scope="module")
def running():
    with start(2) as client, client.cluster:
        yield client


@pytest.fixture
def client(running):
    running.wait_for_workers(2, timeout=60)
    return running


def answers(index, allowed):
    searches = (
        index.search(QUERIES, nprobe=3),
        index.search(QUERIES, 300, nprobe=1),
        index.search(QUERIES),
        index.search_exact(QUERIES),
        index.search(QUERIES, nprobe=2, allow=allowed),
        index.search(QUERIES, allow=allowed),
    )
    radius = index.search_radius(QUERIES, float(searches[3].distances[0, -1]))
    return [
        *(part for found in searches for part in found),
        searches[0].rows_scanned,
        *radius,
        index.cell_sizes,
        index.ids,
    ]


@pytest.mark.parametrize("metric", METRICS)
def test_a_sharded_index_answers_as_a_single_one(client, metric):
    sharded, single = (
        ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), metric=metric),
        ivfkit.build(ROWS, metric=metric),
    )
    assert min(sharded.shard_sizes) > 0
    np.testing.assert_array_equal(sharded.centroids, single.centroids)
    assert_same(answers(sharded, range(0, 6000, 9)), answers(single, range(0, 6000, 9)))


def test_changes_retraining_and_string_ids(client):
    names = [f"n{6000 - number}" for number in range(6000)]
    sharded, single = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), names), ivfkit.build(ROWS, names)
    for index, wrap in ((sharded, da.from_array), (single, np.asarray)):
        index.add(wrap(ROWS[:3000] + 9), [f"m{number}" for number in range(3000)])
        index.upsert(QUERIES, [*names[990:1020], *"abcdefghij"])
        assert index.remove([*names[::3], "unknown"]) == 2000 and index.health().needs_retrain
        index.retrain()
    assert_same(answers(sharded, names[::2]), answers(single, names[::2]))
    np.testing.assert_array_equal(sharded.get(["j", names[1]]), [QUERIES[-1], ROWS[1]])
    assert "a" in sharded and names[0] not in sharded and str(sharded.health()) == str(single.health())


def test_a_change_that_fails_on_one_shard_is_undone_on_all(client):
    index, rows = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS)), ROWS + 1
    before, rows[5900, 0] = answers(index, [1, 2]), np.nan
    with pytest.raises(ValueError, match="row 5900"):
        index.upsert(rows, range(3000, 9000))
    assert_same(answers(index, [1, 2]), before)
    with pytest.raises(ValueError, match="row 5900"):
        ivfkit.distributed.build(da.from_array(rows, CHUNKS))
    assert index.add(ROWS[0]).tolist() == [6000]


def test_an_upsert_with_a_bad_row_destroys_none(client, tmp_path):
    index, rows = ivfkit.distributed.build(da.from_array(ROWS.astype(np.int8), CHUNKS)), ROWS[:20] + 1
    rows[11, 3] = np.nan
    with pytest.raises(ValueError, match="row 11"):
        index.upsert(rows, range(990, 1010))
    index.remove([0])
    index.save(tmp_path)
    np.testing.assert_array_equal(ivfkit.distributed.load(tmp_path).get(range(1, 6000)), ROWS[1:])


def test_idle_shards_drop_the_edition_before_a_slow_change(client, monkeypatch, request):
    def rows_held(dask_worker):
        shards = [shard for key, shard in dask_worker.state.actors.items() if key not in earlier]
        return sum(each.count for shard in shards for each in list(shard.editions.values()))

    earlier = set().union(*client.run(lambda dask_worker: set(dask_worker.state.actors)).values())
    index = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS))
    monkeypatch.setattr("ivfkit.distributed.waiting._POLL_SECONDS", 0.001)
    request.addfinalizer(gc.enable)
    gc.disable()
    index.remove(range(5000))
    deadline = time.monotonic() + 20
    while sum(client.run(rows_held).values()) != 1000:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_duplicates_in_a_dask_array(client):
    rows = normal(1500, 12)
    rows[1200:] = rows[:300] + 1e-3
    labels = ivfkit.find_duplicates(da.from_array(rows, (400, 5)), 1e-4)
    assert labels.tolist() == [*range(1200), *range(300)]


def test_a_search_sees_the_old_state_while_a_change_is_under_way(client, tmp_path):
    index = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS))
    before, (entered, resume) = index.search_exact(QUERIES), (tmp_path / "entered", tmp_path / "resume")

    def pause():
        from ivfkit.storage.local import LocalStorage

        with_rows = LocalStorage.with_rows

        def paused(*arguments):
            LocalStorage.with_rows = with_rows
            entered.touch()
            for _ in range(600):
                if not resume.exists():
                    time.sleep(0.05)
            return with_rows(*arguments)

        LocalStorage.with_rows = paused

    client.run(pause)
    writer = threading.Thread(target=index.upsert, args=(ROWS + 50, range(6000)))
    writer.start()
    while not entered.exists() and writer.is_alive():
        time.sleep(0.01)
    during = index.search_exact(QUERIES)
    was_under_way = writer.is_alive()
    resume.touch()
    writer.join()
    assert_same(during, before)
    assert was_under_way and (index.get([5]) == ROWS[5] + 50).all()


def test_a_paused_worker_is_named_and_changes_nothing(client, monkeypatch):
    index, worker = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS)), min(client.nthreads())
    monkeypatch.setattr("ivfkit.distributed.waiting._SECONDS_PAUSED", 1)

    def pause_above(fraction, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    client.run(pause_above, 1e-6, workers=[worker])
    try:
        while client.scheduler_info()["workers"][worker]["status"] != "paused":
            time.sleep(0.05)
        with pytest.raises(PausedWorkerError, match=f"{worker} is paused.*memory"):
            index.add(ROWS)
    finally:
        client.run(pause_above, 0.8, workers=[worker])
    assert index.add(ROWS[:3] + 99).tolist() == [6000, 6001, 6002] and len(index) == index.cell_sizes.sum() == 6003


def test_a_folder_of_format_1_still_opens(client):
    """It holds row i = (i, i mod 7, i mod 3, 1) under id 2 i, for i below 120 but for 5."""
    index, kept = ivfkit.distributed.load(Path(__file__).parent / "data/sharded-1"), np.delete(np.arange(120), 5)
    np.testing.assert_array_equal(index.get(2 * kept), np.column_stack([kept, kept % 7, kept % 3, kept * 0 + 1]))
    assert len(index) == 119 and index.search([5, 5, 2, 1], 2, nprobe=1).ids.tolist() == [[8, 12]]


def test_saving_over_a_folder_of_format_1(client, tmp_path):
    shutil.copytree(Path(__file__).parent / "data/sharded-1", tmp_path, dirs_exist_ok=True)
    ivfkit.distributed.load(tmp_path).save(tmp_path)
    assert len(ivfkit.open(tmp_path, "a")) == 119 and not list(tmp_path.glob("*shard*"))


def test_filters_follow_the_model_from_one_machine_to_a_cluster_and_back(client, tmp_path):
    model = Model(5)
    ivfkit.IVFIndex(X[:7], bits=1).save(tmp_path, folder=True)
    with ivfkit.open(tmp_path, "a") as index:
        for _ in range(6):
            model.change(index)
    index = ivfkit.distributed.load(tmp_path)
    for step in range(10):
        if step % 5 == 0:
            model.check(index, 2)
        model.change(index)
    index.save(tmp_path)
    model.check(ivfkit.open(tmp_path))
    built = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), metadata={"n": [str(n % 9) for n in range(6000)]})
    assert (built.search(QUERIES, where={"n": "4"}).ids % 9 == 4).all()
    with pytest.raises(ValueError, match="cannot adapt"):
        ivfkit.distributed.build(ROWS, adapt=True)


def test_ids_in_a_dask_array(client):
    ids = da.arange(6000, chunks=700) * 2
    index = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), ids)
    assert index.add(ROWS[0]).tolist() == [11_999] and (index.get([10]) == ROWS[5]).all()
    with pytest.raises(ValueError, match="more than once"):
        ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), ids % 11_998)


def test_a_folder_loads_on_any_number_of_workers(client, tmp_path):
    index = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), [f"n{number}" for number in range(6000)])
    index.save(tmp_path)
    index.remove(["n1"])
    index.tune(ROWS[:200] + 1)
    index.save(tmp_path)
    files = sorted(tmp_path.glob("rows-*.ivf"))
    assert len(files) == 2
    assert_same(answers(ivfkit.open(tmp_path), ["n0", "n1"]), answers(index, ["n0", "n1"]))
    for workers in (1, 3):
        with start(workers) as other, other.cluster:
            loaded = ivfkit.distributed.load(tmp_path, client=other)
            assert len(loaded.shard_sizes) == workers and min(loaded.shard_sizes) > 0
            assert_same(answers(loaded, ["n0", "n1"]), answers(index, ["n0", "n1"]))
    files[1].write_bytes(files[1].read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{files[1].name} is damaged"):
        ivfkit.distributed.load(tmp_path, client=client)


@pytest.mark.parametrize(
    "settings", [{"init": ROWS[:20]}, {"random_state": 0}, {"random_state": 0, "metric": "cosine"}]
)
def test_kmeans_gives_the_local_model(client, settings):
    rows, weights = da.from_array(ROWS, CHUNKS), np.random.default_rng(0).random(6000)
    remote, local = (ivfkit.KMeans(20, max_iter=5, **settings).fit(x, sample_weight=weights) for x in (rows, ROWS))
    results = (remote.labels_, remote.predict(rows), remote.transform(rows))
    assert all(isinstance(result, da.Array) for result in results)
    assert_same(da.compute(*results), (local.labels_, local.labels_, local.transform(ROWS)))
    assert_same([remote.cluster_centers_, remote.inertia_], [local.cluster_centers_, local.inertia_])


def test_the_clients_memory_does_not_grow_with_the_rows(client):
    def peak(count):
        rows = da.random.default_rng(0).standard_normal((count, 16), chunks=(count // 4, 16), dtype=np.float32)
        tracemalloc.start()
        ivfkit.KMeans(8, max_iter=2, random_state=0).fit(rows)
        ivfkit.distributed.build(rows, nlist=16).search(normal(5, 16))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small = max(peak(100_000), peak(100_000))
    # The scheduler shares this process, and its own records can grow during one slow try.
    assert any(peak(2_000_000) - small < 2 * 2_000_000 for _ in range(2))


def kill_a_worker(client, after=0.0):
    process = min(client.run(os.getpid).values())
    timer = threading.Timer(after, os.kill, (process, signal.SIGKILL))
    timer.start()
    return timer


def slowly(block):
    time.sleep(0.3)
    return block


def test_a_worker_killed_during_a_fit_costs_only_time(client):
    model = ivfkit.KMeans(50, init=ROWS[:50], max_iter=40, tol=0)
    expected = model.fit(ROWS).cluster_centers_
    timer = kill_a_worker(client, 0.3)
    model.fit(da.from_array(ROWS, CHUNKS))
    assert not timer.is_alive()
    np.testing.assert_array_equal(model.cluster_centers_, expected)


def test_a_worker_killed_during_a_build_is_named(client):
    rows = da.from_array(ROWS, (1000, 12)).map_blocks(slowly, meta=ROWS)
    kill_a_worker(client, 0.5)
    with pytest.raises(LostWorkerError, match=r"shard \d"):
        ivfkit.distributed.build(rows)


def test_a_worker_killed_during_searches_never_gives_a_partial_answer(client):
    index, queries = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS)), normal(30_000, 12)
    expected = index.search(queries, nprobe=2)
    kill_a_worker(client, 0.2)
    with pytest.raises(LostWorkerError, match=r"shard \d"):
        for _ in range(200):
            assert_same(index.search(queries, nprobe=2), expected)
    for call in (lambda: index.search(QUERIES), lambda: index.add(QUERIES), lambda: index.get([1]), index.health):
        with pytest.raises(LostWorkerError, match=r"shard \d"):
            call()


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_lost_shard_is_opened_again_only_if_that_loses_nothing(client, tmp_path, is_changed):
    index = ivfkit.distributed.build(da.from_array(ROWS, CHUNKS), bits=1)
    index.save(tmp_path)
    if is_changed:
        index.remove([0, 5999, 3000])
    selection = index.select(range(200_000))
    expected = index.search_exact(QUERIES, allow=selection)
    kill_a_worker(client).join()
    if is_changed:
        with pytest.raises(LostWorkerError, match="not saved as it was"):
            index.search_exact(QUERIES)
    else:
        assert_same(index.search_exact(QUERIES, allow=selection), expected)
        assert index.add(QUERIES)[-1] == len(index) - 1 == 6039
