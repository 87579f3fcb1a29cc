"""Choosing a device, and what the CUDA backend's Python does."""

import gc
import sys
import warnings
import weakref

import numpy as np
import pytest

import ivfkit
from ivfkit import backend as backends
from ivfkit.backend.cuda import probe, source
from tests.emulator import arrays, fake_cupy
from tests.emulator.arrays import counted
from tests.reference import X, assert_same, normal, run_python


def fail(*arguments, **options):
    raise RuntimeError("libnvrtc.so.12 was not found")


def test_auto_takes_a_gpu_that_works(unprobed, monkeypatch):
    assert ivfkit.IVFIndex(X).device == "cuda:0"
    monkeypatch.setenv("IVFKIT_DEVICE", "cpu")
    assert ivfkit.IVFIndex(X).device == "cpu" and ivfkit.IVFIndex(X, device="cuda:0").device == "cuda:0"
    monkeypatch.setenv("IVFKIT_DEVICE", "tpu")
    with pytest.raises(ValueError, match="IVFKIT_DEVICE"):
        ivfkit.IVFIndex(X)


@pytest.mark.parametrize("count", [lambda: 0, fail])
def test_no_driver_or_no_visible_gpu_falls_back_quietly(unprobed, monkeypatch, count):
    monkeypatch.setattr(probe, "_driver_sees_gpu", lambda: False)
    monkeypatch.setattr(unprobed.cuda.runtime, "getDeviceCount", count)
    with warnings.catch_warnings(action="error"):
        assert ivfkit.build(X).device == "cpu"
    with pytest.raises(ivfkit.DeviceError, match="no visible GPU"):
        ivfkit.build(X, device="cuda")


FAULTS = {
    "CuPy cannot be imported.*cuda12": lambda patch, cupy: patch.setitem(sys.modules, "cupy", None),
    "Update the driver": lambda patch, cupy: patch.setattr(cupy.cuda.runtime, "getDeviceCount", fail),
    "libnvrtc.*cuda12": lambda patch, cupy: patch.setattr(cupy, "RawModule", fail),
    "capability 6.1": lambda patch, cupy: patch.setattr(cupy.cuda.Device, "compute_capability", "61"),
    "wrong answer": lambda patch, cupy: patch.setattr("ivfkit.backend.cuda.scan.scan", lambda *arguments: None),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_gpu_that_cannot_be_used_gets_one_warning(unprobed, monkeypatch, message):
    FAULTS[message](monkeypatch, unprobed)
    with pytest.warns(UserWarning, match=message) as caught:
        assert [ivfkit.build(X).device for _ in range(2)] == ["cpu", "cpu"]
    assert len(caught) == 1
    with pytest.raises(ivfkit.DeviceError, match=message):
        ivfkit.build(X, device="cuda")


def test_falling_back_keeps_nothing_alive(unprobed, monkeypatch):
    monkeypatch.setattr(unprobed.cuda.runtime, "getDeviceCount", lambda: 0)
    rows = normal(100, 8)
    assert ivfkit.build(rows).device == "cpu"
    rows = weakref.ref(rows)
    gc.collect()
    assert rows() is None


def test_missing_sources_are_explained(monkeypatch, tmp_path):
    (tmp_path / "kernels").write_text("../kernels")  # What git leaves where it cannot make links.
    monkeypatch.setattr(source.resources, "files", lambda package: tmp_path)
    with pytest.raises(ivfkit.DeviceError, match="symlinks"):
        source.kernel_source.__wrapped__(None, 90)


def test_running_out_of_memory_gives_the_figures_and_changes_nothing(emulator, monkeypatch):
    def refuse(shape, dtype):
        raise fake_cupy.OutOfMemoryError(123_456)

    index = ivfkit.build(X[:100], device="cuda")
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r'bytes free.*123,456.*device="cpu"'):
        patch.setattr(emulator, "zeros", refuse)
        index.add(X)
    assert index.add(X[500]).tolist() == [100] and index.search(X[500], 1).ids.item() == 100


def test_a_forked_child_is_told_to_spawn(monkeypatch):
    index = ivfkit.IVFIndex(X[:2], device="cuda")
    monkeypatch.setattr(backends.select("cuda"), "process", -1)
    for call in (lambda: index.search(X), lambda: ivfkit.IVFIndex(X, device="cuda")):
        with pytest.raises(ivfkit.DeviceError, match="spawn"):
            call()


def test_a_launch_refuses_the_wrong_array(cupy):
    with pytest.raises(TypeError, match="contiguous device float"):
        backends.select("cuda").norms(cupy.asarray(X.astype(float)))


@pytest.fixture
def two_gpus(unprobed, monkeypatch):
    monkeypatch.setattr(unprobed.cuda.runtime, "getDeviceCount", lambda: 2)
    monkeypatch.setattr(arrays.selected, "gpu", None)
    arrays.contexts.clear()
    return unprobed


def test_the_second_gpu_opens_no_context_on_the_first(two_gpus):
    assert ivfkit.build(X[:200], device="cuda:1").search(X[7], 1).ids.item() == 7
    assert arrays.contexts == {1} and two_gpus.cuda.runtime.getDevice() == 0


def test_copies_between_gpus_wait_for_their_source(two_gpus):
    """The stand-in refuses a copy from a busy GPU."""
    rows = two_gpus.asarray(X[:200].astype(float)) + 0
    found = ivfkit.build(rows, device="cuda:1").search(rows[:5] * 1, 1)
    assert not arrays.busy and found.ids.device.id == 0 and found.ids.get()[:, 0].tolist() == list(range(5))


def test_what_other_threads_will_use_is_finished_before_it_is_kept(emulator):
    storage = ivfkit.build(X[:200], device="cuda").to("cuda")._state.storage
    partition, whole, filtered = storage.partition, storage.all_rows, storage.allowing(np.arange(90))
    kept = [(partition.probing, "table"), (partition, "centroid_norms"), (partition, "_all_gaps")]
    for owner, name in [*kept, (whole, "_one_cell"), (filtered, "_one_cell"), (filtered, "table")]:
        assert name not in vars(owner) and getattr(owner, name) is not None and not arrays.busy


def test_streaming_holds_little_pinned_memory(emulator, monkeypatch):
    backend, rows = backends.select("cuda"), normal(8000, 16)
    monkeypatch.setattr(backend, "scratch_bytes", 40_000)
    monkeypatch.setattr(backend, "spare_bytes", lambda: 0)
    arrays.pinned.most = arrays.pinned.now = 0
    ivfkit.KMeans(3, init=rows[:3], max_iter=2, device="cuda").fit(rows)
    assert 0 < arrays.pinned.most <= 60_000


@pytest.fixture
def on_gpu(emulator):
    rows = emulator.asarray(normal(3000, 40))
    return rows, ivfkit.build(rows, nlist=20, device="cuda")


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("count", [1, 300])
def test_a_search_is_four_launches_and_moves_only_its_queries_and_results(on_gpu, count, metric):
    rows = on_gpu[0]
    index, converting = ivfkit.build(rows, nlist=20, metric=metric, device="cuda"), metric == "cosine"
    fixed = {"launches": 4, "waits": 1}
    on_device = counted(index.search, rows[:count], nprobe=8)
    assert on_device.pop("array operations", 0) == converting
    assert on_device == fixed | {"allocations": 2, "bytes to host": 8 * count, "waits": 1 + converting}
    moved = {"bytes to device": 160 * count, "bytes to host": 128 * count}
    assert counted(index.search, rows[:count].get(), nprobe=8) == fixed | moved | {"allocations": 3}


def test_a_search_for_a_recall_waits_once(on_gpu):
    (on_cpu := on_gpu[1].to("cpu")).search(queries := normal(50, 40, 1))
    index = on_cpu.to("cuda")
    index.search(queries)
    assert [counted(index.search, queries)[name] for name in ("launches", "waits")] == [8, 1]


def test_host_queries_go_up_in_pieces_under_the_one_wait(on_gpu, monkeypatch):
    rows, index = on_gpu
    whole = index.search(queries := rows[:90].get(), nprobe=3)
    monkeypatch.setattr("ivfkit.backend.cuda.search._UPLOAD_QUERIES", 30)
    counts = counted(index.search, queries, nprobe=3)
    assert (counts["launches"], counts["waits"]) == (3 * 4, 1)
    assert_same(index.search(queries, nprobe=3), whole)


def test_rounds_of_exact_search_wait_once(on_gpu):
    rows, index = on_gpu
    counts = counted(index.search_exact, rows[:300])
    assert (counts["launches"], counts["waits"]) == (13, 3)  # Three rounds.


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_lloyd_round_is_four_launches_and_one_in_four_waits(on_gpu, metric):
    rows = on_gpu[0]
    short, long = (
        counted(ivfkit.KMeans(8, init=rows[:8], max_iter=rounds, tol=0, metric=metric, device="cuda").fit, rows)
        for rounds in (3, 11)
    )
    assert [(long - short)[name] for name in ("launches", "array operations", "waits")] == [32, 0, 2]


def test_seeding_does_not_wait_for_each_centroid(on_gpu):
    rows = on_gpu[0][:1000]
    few, many = (counted(ivfkit.KMeans(k, max_iter=1, random_state=0, device="cuda").fit, rows) for k in (2, 150))
    assert many["waits"] - few["waits"] <= 3


def test_the_stand_in_offers_only_what_cupy_has():
    code = """
        import cupy
        from tests.emulator import arrays, fake_cupy
        assert all(hasattr(cupy.ndarray, name) for name in arrays.METHODS.split())
        fake = fake_cupy.install()
        parts = [(getattr(cupy.cuda, name), getattr(fake.cuda, name)) for name in ("runtime", "driver")]
        for real, ours in ((cupy, fake), (cupy.cuda, fake.cuda), *parts):
            assert all(hasattr(real, name) for name in vars(ours))
    """
    done = run_python(code, check=False)
    if "No module named 'cupy'" in done.stderr:
        pytest.skip("CuPy is not installed")
    assert done.returncode == 0, done.stderr


def test_the_real_cupy_with_no_gpu_visible():
    code = """
        import cupy, ivfkit, pytest
        assert ivfkit.build([[1.0]]).device == "cpu"
        with pytest.raises(ivfkit.DeviceError, match="no visible GPU"):
            ivfkit.build([[1.0]], device="cuda")
    """
    done = run_python(code, check=False, IVFKIT_DEVICE=None, CUDA_VISIBLE_DEVICES="")
    if "No module named 'cupy'" in done.stderr:
        pytest.skip("CuPy is not installed")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
