"""Saved indexes: whole, or clearly refused."""

import json
import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ivfkit
from ivfkit.io.atomic import replacing
from ivfkit.persistence.tensor_file import TensorFile, write_tensors
from ivfkit.search import calibration
from tests.reference import X, assert_same, normal, run_python

SAVED = Path(__file__).parent / "data"


@pytest.fixture
def path(tmp_path):
    index = ivfkit.build(X[:300], [f"row {n}" for n in range(300)], metric="cosine")
    index.tune(X[300:320])
    index.save(tmp_path / "index")
    return tmp_path / "index"


def answers(index):
    return (*index.search(X[:9], nprobe=2), index.get(index.ids), *index.tune(), str(index.health()))


def test_an_index_moves_between_devices_with_its_calibration(device, path, monkeypatch):
    expected = answers(ivfkit.load(path))
    ivfkit.load(path, device=device).save(path)
    monkeypatch.delattr(calibration, "fit_limits")
    for other in ("cpu", "cuda"):
        assert_same(answers(ivfkit.load(str(path), device=other)), expected)


def test_format_1_still_opens(device):
    """The file holds row i = (i, i mod 7, i mod 3, 1) under id "row i", for i below 120 but for 5."""
    index, kept = ivfkit.load(SAVED / "format-1.ivf", device=device), np.delete(np.arange(120), 5)
    assert (index.metric, index.nlist, index.ids.tolist()) == ("l2", 3, [f"row {i}" for i in kept])
    np.testing.assert_array_equal(index.get(index.ids), np.column_stack([kept, kept % 7, kept % 3, kept * 0 + 1]))
    distances, ids = index.search([5, 5, 2, 1], 2, nprobe=1)
    assert (distances.tolist(), ids.tolist()) == ([[3, 6]], [["row 4", "row 6"]])
    assert index.tune().recall[-1] == 1 and index.health().training_rows_per_centroid == 40


def test_the_file_is_plain_safetensors_with_ordinary_permissions(path):
    tensors = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(tensors["rows"], X[tensors["ids"]])
    assert len(tensors["checksums"]) == path.stat().st_size // (4096 + 8)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode
    path.chmod(0o640)
    path.with_name("link").symlink_to(path)
    ivfkit.build(X).save(path.with_name("link"))
    assert path.stat().st_mode & 0o777 == 0o640 and len(ivfkit.load(path)) == 1000


def test_a_thousand_flips_and_cuts_are_all_refused(path):
    good, random = path.read_bytes(), np.random.default_rng(0)
    damaged = [good[:-100], good[:9000] + bytes(64) + good[9064:], good + b"\0", b""]
    for number in range(1000):
        at = random.integers(1500 if number % 2 else len(good))
        damaged.append(
            good[:at] + bytes([good[at] ^ random.integers(1, 256)]) + good[at + 1 :] if number % 5 else good[:at]
        )
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"damaged|upgrade"):
            ivfkit.load(path)


def _with_header(path, edit):
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + length])
    edit(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[8 + length :])


def test_huge_claims_and_newer_formats_are_refused_at_once(path):
    _with_header(path, lambda header: header["rows"].update(shape=[2**50, 16]))
    with pytest.raises(ValueError, match="header describes"):
        ivfkit.load(path)
    _with_header(path, lambda header: header["__metadata__"].update(version="3"))
    with pytest.raises(ValueError, match="upgrade ivfkit"):
        ivfkit.load(path)
    path.write_bytes((2**62).to_bytes(8, "little") + bytes(99))
    with pytest.raises(ValueError, match="claims a header"):
        ivfkit.load(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sizes", 10**6),
        ("sizes", -1),
        ("ids", 10**6),
        ("ids", -5),
        ("centroids", np.nan),
        ("slots", 10**6),
        ("sorted_slots", -1),
    ],
)
def test_a_valid_checksum_does_not_excuse_bad_structure(device, path, name, value):
    file = TensorFile(path)
    tensors = {each: file.read(each).copy() for each in file.shapes if not each.startswith(("gap.", "checksums"))}
    tensors[name][0] = value
    with replacing(path) as draft:
        write_tensors(draft, file.header, tensors)
    for read in (ivfkit.load, ivfkit.open):
        with pytest.raises(ValueError, match="damaged"):
            index = read(path, device=device)
            index.search_exact(X[:2], 300), index.get([f"row {n}" for n in range(300)])


def test_a_full_disk_leaves_the_earlier_file(path):
    before, larger, limits = path.read_bytes(), ivfkit.build(X), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            larger.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and os.listdir(path.parent) == ["index"]


def test_a_kill_midway_leaves_the_earlier_file(path):
    code = f"""
        import os, signal, ivfkit
        index = ivfkit.load({str(path)!r})
        index.remove(["row 0"])
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        index.save({str(path)!r})
    """
    assert run_python(code, check=False).returncode == -9
    assert len(ivfkit.load(path)) == 300


def test_saving_and_loading_hold_no_second_copy(tmp_path):
    rows = normal(100_000, 128)
    index = ivfkit.build(rows, nlist=20)
    tracemalloc.start()
    index.save(tmp_path / "index")
    saving = tracemalloc.get_traced_memory()[1]
    ivfkit.load(tmp_path / "index")
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.25 * rows.nbytes and loading < 1.7 * rows.nbytes
