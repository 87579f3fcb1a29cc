"""A GPU's kernels prove themselves before use, and a failure costs nothing but speed."""

import pickle
import sys

import numpy as np
import pytest

import ivfkit
from ivfkit import KMeans, MiniBatchKMeans
from ivfkit import backend as backends
from ivfkit._core.metrics import COSINE, IP, L2
from ivfkit.backend.codecs import BYTES, SIGNS
from ivfkit.backend.cuda import launch, source
from ivfkit.backend.cuda.backend import CudaBackend
from tests.reference import X, assert_same, normal

VARIANTS = [None, *(source.Variant.of(40, codec, L2) for codec in (BYTES, SIGNS))]
KERNELS = [name for variant in VARIANTS for name in source.signatures(source.kernel_source(variant, 90))]
ROWS = normal(300, 40)


def skip_launches(monkeypatch, is_skipped):
    bound = launch.Kernels.bound

    def spoiled(kernels, name, *arguments, **options):
        return (lambda: None) if is_skipped(kernels, name) else bound(kernels, name, *arguments, **options)

    monkeypatch.setattr(launch.Kernels, "bound", spoiled)


@pytest.mark.parametrize("key", [L2, COSINE, IP])
@pytest.mark.parametrize("tile", source.TILES, ids=lambda tile: f"{tile.kind}-{tile.steps}")
def test_every_variant_passes_on_cuda(tile, key):
    with (backend := backends.select("cuda")).activate():
        assert backend.kernels(source.Variant(tile, key)).variant == (tile, key)


def test_it_reaches_every_kernel(emulator, monkeypatch):
    launched = set()
    skip_launches(monkeypatch, lambda kernels, name: launched.add(name))
    CudaBackend(sys.modules["cupy"], 0, 90).prepare(40, L2, 1)
    assert launched == set(KERNELS)


MISTAKES = {
    "rows.cu": ("largest = max(largest, bits);", "largest = min(largest, bits);"),
    "sums.cu": ("(weight > 0.0 ? weight : 1.0)", "(weight + 1.0)"),
    "encode.cu": ("code + 128", "code"),
    "encode_signs.cu": ("(value > 0.0f) << team_lane()", "(value < 0.0f) << team_lane()"),
    "all_keys.cu": ("* columns + column] = key", "* columns + column] = -key"),
    "choose.cu": ("keys[cell] > last && score", "keys[cell] < last && score"),
    "tile.cuh": ("2 * (lane_g() ^ warp / 2)", "2 * lane_g()"),
    "tile_narrow.cu": ("terms.gain * UNITS", "terms.gain"),
    "best.cuh": ("gap == half ? 2 * half - 1 : gap", "gap"),
    "merge.cu": ("2 * team_lane() + e", "2 * team_lane() + 1 - e"),
    "assign.cu": ("ranked(keys[q], min(start", "ranked(-keys[q] + 1e4f, min(start"),
    "seeding.cu": ("memory.totals[trial] < memory.totals[winner]", "memory.totals[trial] > memory.totals[winner]"),
}


@pytest.mark.parametrize("file", MISTAKES)
def test_it_catches_a_mistake_in(emulator, monkeypatch, file):
    monkeypatch.setattr(launch, "kernel_source", lambda *which: source.kernel_source(*which).replace(*MISTAKES[file]))
    with pytest.raises(ivfkit.DeviceError, match="wrong answer"):
        CudaBackend(emulator, 0, 90).prepare(40, L2, 1 if "sign" in file else 8)


def _answers(index):
    assert index.device == "cpu"
    return index.search(ROWS[:9], nprobe=2)


def _model(kind, device):
    return kind(5, metric="cosine", random_state=0, device=device)


CALLS = {
    "build": lambda saved, device: _answers(ivfkit.build(ROWS, metric="cosine", device=device)),
    "load": lambda saved, device: _answers(ivfkit.load(saved, device=device)),
    "to": lambda saved, device: _answers(ivfkit.load(saved, device="cpu").to(device)),
    "fit": lambda saved, device: [_model(KMeans, device).fit_predict(ROWS)],
    "predict": lambda saved, device: [_model(KMeans, "cpu").fit(ROWS).set_params(device=device).predict(ROWS)],
    "partial_fit": lambda saved, device: [_model(MiniBatchKMeans, device).partial_fit(ROWS).cluster_centers_],
}


@pytest.fixture
def cosine_fails(unprobed, monkeypatch):
    skip_launches(monkeypatch, lambda kernels, name: name == "all_keys" and kernels.variant.key == COSINE)


@pytest.mark.parametrize("call", CALLS)
def test_a_variant_that_fails_later_sends_its_work_to_the_cpu(cosine_fails, tmp_path, call):
    ivfkit.build(ROWS, metric="cosine", device="cpu").save(saved := tmp_path / "index")
    earlier = ivfkit.build(X)
    with pytest.warns(UserWarning, match="using the CPU.*wrong answer") as caught:
        found = [CALLS[call](saved, "auto") for _ in range(2)]
    assert len(caught) == 1
    assert_same(found[0], CALLS[call](saved, "cpu"))
    with pytest.raises(ivfkit.DeviceError, match="wrong answer"):
        CALLS[call](saved, "cuda")
    assert earlier.device == "cuda:0" and earlier.search(X[3], 1).ids.item() == 3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(earlier)).get(range(1000)), X)


@pytest.mark.parametrize(
    ("dim", "metric"),
    [
        pytest.param(dim, metric, marks=[pytest.mark.optin] * (metric != usual))  # Each takes seconds.
        for dim, usual in ((3, "cosine"), (20, "ip"), (40, "l2"))
        for metric in ("l2", "cosine", "ip")
    ],
)
def test_an_index_needs_no_variant_beyond_those_tested_when_it_was_made(unprobed, metric, dim):
    rows = normal(3000, dim)
    index = ivfkit.IVFIndex(rows[:70], metric=metric)
    tested = set(backends.select("cuda")._variants)
    index.add(rows)
    index.search(rows[:3], recall=0.5), index.search_radius(rows[:3], 0.1), index.remove([1]), index.retrain(70)
    assert set(backends.select("cuda")._variants) == tested
