"""Opened files and folders: they answer as an index in memory does, and keep every change."""

import copy
import io
import os
import pickle
import resource
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ivfkit
from ivfkit import backend as backends
from ivfkit._core.arrays import is_on_host
from ivfkit.index import folder_state, opening
from ivfkit.search import calibration
from ivfkit.storage import layered
from tests.reference import METRICS, X, assert_exact_both_ways, assert_same, blobs, normal, run_python

ROWS, QUERIES = np.split(blobs(6012, 24, 12, spread=1.5), [6000])
SAVED = Path(__file__).parent / "data"


def answers(index, queries=QUERIES):
    searches = [index.search_exact(queries, k) for k in (1, 7)] + [
        index.search(queries, allow=index.ids[::9], recall=1)
    ]
    if index.bits == 8:
        searches += [index.search(queries, nprobe=2), index.search(queries), index.search(queries[0], 1)]
    radius = index.search_radius(queries, float(np.nan_to_num(searches[1].distances[0, -1])))
    found = [part for each in searches for part in (*each, each.rows_scanned)]
    return [*found, *radius, index.ids, index.get(index.ids[::17]), index.cell_sizes]


@pytest.mark.parametrize("bits", [8, 1])
@pytest.mark.parametrize("metric", METRICS)
def test_every_way_of_keeping_an_index_answers_alike(tmp_path, metric, bits):
    rows, settings = ROWS.astype(np.float16), {"ids": [f"é{n}" for n in range(6000)], "metric": metric, "bits": bits}
    index, built = ivfkit.build(rows, **settings), ivfkit.build(rows, path=tmp_path / "built", **settings)
    index.save(tmp_path / "file")
    index.save(tmp_path / "folder", folder=True)
    read = [reader(tmp_path / name) for reader in (ivfkit.load, ivfkit.open) for name in ("file", "folder", "built")]
    expected = [*answers(index), *index.search(QUERIES)]
    for other in (built, *read, copy.copy(built), pickle.loads(pickle.dumps(built))):
        assert_same([*answers(other), *other.search(QUERIES)], expected)
        assert str(other.health()) == str(index.health())


def change(index, step, named):
    random = np.random.default_rng(step)
    ids = list(map(named, random.choice(7000, (3, 40, 700)[step % 3], replace=False)))
    if step % 4 == 3:
        index.remove(ids)
    else:
        index.upsert(ROWS[: len(ids)] + normal(len(ids), 24, step), ids)
    if step == 13:
        index.retrain(20)
    if step == 17:
        index.tune(QUERIES)


@pytest.mark.parametrize(("named", "bits"), [(int, 8), (str, 8), (str, 1)])
def test_a_folder_and_its_readers_follow_an_index_in_memory(tmp_path, monkeypatch, named, bits):
    for module in (layered, folder_state):
        monkeypatch.setattr(module, "MOST_TAIL_BYTES", 50_000)
    monkeypatch.setattr(folder_state, "_MOST_CHANGES", 3)
    settings = {"ids": list(map(named, range(6000))), "bits": bits}
    model, writer = ivfkit.build(ROWS, **settings), ivfkit.build(ROWS, path=tmp_path, **settings)
    reader, idle = ivfkit.open(tmp_path), ivfkit.open(tmp_path)
    at_first, chosen = answers(model), list(map(named, range(0, 7000, 2)))
    selections = [each.select(chosen) for each in (model, writer, reader)]
    for step in range(24):
        change(model, step, named)
        change(writer, step, named)
        if step % 2 or step > 18:
            reader.refresh()
            expected = answers(model)
            for other in (writer, reader, ivfkit.open(tmp_path), ivfkit.load(tmp_path)):
                assert_same(answers(other), expected)
            assert_same(reader.search(QUERIES), writer.search(QUERIES))
            first, *others = (
                each.search_exact(QUERIES, allow=allow)
                for each, allow in zip((model, writer, reader), selections, strict=True)
            )
            for found in others:
                assert_same(found, first)
    assert_same(answers(idle), at_first)
    assert len(list(tmp_path.glob("rows-*"))) <= 6
    writer.compact()
    writer.close()
    assert sorted(file.name.partition("-")[0] for file in tmp_path.iterdir()) == [
        ".lock", "head", "journal.seal", "journal.sqlite", *["names"] * (named is str), "rows",
    ]  # fmt: skip
    shutil.copytree(tmp_path, copied := tmp_path.with_name(tmp_path.name + "-copy"))
    assert_same(answers(ivfkit.open(copied)), answers(model))


@pytest.mark.parametrize("bits", [8, 1])
def test_a_gpu_answers_from_layers_as_the_cpu_does(tmp_path, bits):
    with ivfkit.build(ROWS[:2500], path=tmp_path, nlist=9, bits=bits, metric="cosine") as index:
        index.upsert(QUERIES + 0.1, range(2494, 2506))
    with ivfkit.open(tmp_path, "a", device="cuda") as on_gpu:
        on_gpu.add(QUERIES - 0.1)
        on_cpu = ivfkit.open(tmp_path, device="cpu")
        for effort in ({}, {"nprobe": 3}, {"recall": 1}, {"allow": range(0, 2600, 2)}):
            found, expected = (each.search(QUERIES[:4], **effort) for each in (on_gpu, on_cpu))
            assert_same((*found, found.rows_scanned), (*expected, expected.rows_scanned))
        on_gpu.compact()
        assert on_gpu.device.startswith("cuda") and (on_gpu.get([2517]) == QUERIES[-1] - np.float32(0.1)).all()


@pytest.mark.parametrize("reads_the_map", [False, True])
def test_rows_that_outgrow_a_gpu_stay_on_the_host(tmp_path, monkeypatch, reads_the_map):
    backend, rows = backends.select("cuda"), normal(900, 64)
    if reads_the_map and not backend.reads_any_host_memory and backend.xp.__dict__.get("__file__"):
        pytest.skip("this GPU cannot read pageable memory")
    monkeypatch.setattr(backend, "has_room", lambda size: size < 150_000)
    monkeypatch.setattr(backend, "reads_any_host_memory", reads_the_map)
    index = ivfkit.build(rows[:200], bits=1, metric="cosine", device="cuda")
    assert not is_on_host(index._state.storage.store.source.slabs[0])
    index.add(rows[200:])
    index.save(tmp_path / "file")
    for each in (index, ivfkit.load(tmp_path / "file", device="cuda"), ivfkit.open(tmp_path / "file", device="cuda")):
        layer = each._state.parts[0].all_rows.layer
        assert all(map(is_on_host, layer.source.slabs)) and not is_on_host(layer.blocks.codes)
        assert_exact_both_ways(each, rows[:2], rows, 3)
    assert layer.source.slabs[0].flags.writeable != reads_the_map


def test_the_calibration_is_stored(tmp_path, monkeypatch):
    ivfkit.build(ROWS, path=tmp_path / "built").close()
    with ivfkit.open(tmp_path / "grown", "a", dim=24) as index:
        for batch in np.split(ROWS, 6):
            index.add(batch)
    monkeypatch.delattr(calibration, "fit_limits")
    for name in ("built", "grown"):
        assert ivfkit.open(tmp_path / name).search(ROWS[5], 1).ids.item() == 5


def test_opening_reads_no_string_id(tmp_path):
    ivfkit.build(normal(100_000, 2), [f"row {n}" for n in range(100_000)], path=tmp_path, nlist=20).close()
    ivfkit.open(tmp_path).search(X[0, :2]), "row 5" in ivfkit.open(tmp_path)
    tracemalloc.start()
    index = ivfkit.open(tmp_path)
    assert index.search(index.get("row 77"), 1).ids.item() == "row 77" and "row" not in index
    assert tracemalloc.get_traced_memory()[1] < 500_000
    tracemalloc.stop()


def test_a_build_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(backends.select("cpu"), "scratch_bytes", 1 << 20)
    monkeypatch.setattr("ivfkit.training.cells._SAMPLE_BYTES_ON_DISK", 1 << 20)
    rows = blobs(60_000, 256, 30).astype(np.float16)
    ivfkit.build(rows[:3000], path=tmp_path / "first", bits=1)
    tracemalloc.start()
    index = ivfkit.build(rows, path=tmp_path / "index", bits=1)
    assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 2
    tracemalloc.stop()
    assert sum(file.stat().st_size for file in (tmp_path / "index").iterdir()) < 1.2 * rows.nbytes
    np.testing.assert_array_equal(index.get(range(0, 60_000, 7)), rows[::7])


def test_one_writer_at_a_time(tmp_path):
    with ivfkit.open(tmp_path, "a", dim=16) as index:
        with pytest.raises(OSError, match="already open for writing"):
            ivfkit.open(tmp_path, "a")
        code = f"import ivfkit; ivfkit.open({str(tmp_path)!r}, 'a')"
        assert "already open for writing" in run_python(code, check=False).stderr
        index.add(X)
    for call in (lambda: index.search(X), lambda: index.add(X), index.refresh, index.compact, index.__len__):
        with pytest.raises(ValueError, match="closed"):
            call()
    index.close()
    ivfkit.open(tmp_path, "a", dim=16).add(X[0])  # Dropping it frees the folder too.
    assert len(ivfkit.open(tmp_path, "a")) == 1001


def test_a_fork_neither_writes_nor_frees_the_folder(tmp_path):
    run_python(f"""
        import os, sys, ivfkit, pytest
        index = ivfkit.open({str(tmp_path)!r}, "a", dim=2)
        index.add([1, 2])
        if not os.fork():
            with pytest.raises(OSError, match="fork"):
                index.add([3, 4])
            assert index.search([1, 2], 1).ids.item() == 0
            index.close()
            sys.exit()
        assert os.wait()[1] == 0
        with pytest.raises(BlockingIOError):
            ivfkit.open({str(tmp_path)!r}, "a")
        index.add([5, 6])
        os._exit(0)
    """)
    assert ivfkit.load(tmp_path).get([0, 1]).tolist() == [[1, 2], [5, 6]]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_writer_whose_folder_has_gone_takes_no_change_and_harms_no_other(tmp_path, is_replaced):
    index = ivfkit.build(X, path=(path := tmp_path / "index"))
    index.remove([0])
    shutil.rmtree(path)
    if is_replaced:
        ivfkit.build(X[:50], path=path).close()
    for call in (lambda: index.add(X[0]), index.compact, index.refresh):
        with pytest.raises(FileNotFoundError, match="deleted or replaced"):
            call()
    assert len(index) == 999
    index.close()
    assert opening.verify(path).storage.count == 50 if is_replaced else not path.exists()


def test_a_link_may_be_pointed_at_another_index(tmp_path):
    for name, rows in (("old", X), ("new", X[:50])):
        ivfkit.build(rows, path=tmp_path / name).close()
    (link := tmp_path / "current").symlink_to("old")
    with ivfkit.open(link, "a") as writer, ivfkit.open(link) as reader:
        writer.remove([0])
        link.unlink()
        link.symlink_to("new")
        writer.compact()
        reader.refresh()
        assert len(reader) == 50
    assert [len(ivfkit.load(tmp_path / name)) for name in ("old", "new")] == [999, 50]


@pytest.mark.parametrize("removals", [0, 2, 3])
def test_a_reader_follows_a_folder_that_is_restored_from_a_copy(tmp_path, removals):
    ivfkit.build(X, path=(path := tmp_path / "index")).close()
    shutil.copytree(path, tmp_path / "copy")
    with ivfkit.open(path, "a") as writer:
        writer.add(X[0])
        writer.add(X[1])
    reader = ivfkit.open(path)
    shutil.rmtree(path)
    (tmp_path / "copy").rename(path)
    with ivfkit.open(path, "a") as writer:
        for number in range(removals):
            writer.remove([number])
    reader.refresh()
    assert reader.ids.tolist() == list(range(removals, 1000))


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_folders_new_files_get_the_permissions_of_the_old(tmp_path, mode):
    ivfkit.build(X[:3], list("abc"), path=tmp_path).close()
    for file in tmp_path.iterdir():
        file.chmod(mode)
    with ivfkit.open(tmp_path, "a") as index:
        index.add(X[0], ["d"])
        index.compact()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("[!.]*")} == {mode}


def test_what_open_and_build_refuse(tmp_path):
    index, folder, file = ivfkit.build(X, metric="cosine"), tmp_path / "folder", tmp_path / "file"
    index.save(folder, folder=True)
    index.save(file)
    for name, value in {"dim": 3, "metric": "l2", "bits": 1, "adapt": True, "seed": 4}.items():
        with pytest.raises(ValueError, match=f"has {name}="):
            ivfkit.open(folder, "a", **{name: value})
    for path in (folder, file, SAVED / "format-1.ivf", SAVED / "sharded-1"):
        with pytest.raises(io.UnsupportedOperation, match="read-only"):
            ivfkit.open(path).remove([1])
    for path in (file, SAVED / "sharded-1"):
        with pytest.raises(ValueError, match="needs a folder"):
            ivfkit.open(path, "a", dim=16)
    for path in (folder, file, tmp_path):
        for write in (lambda path: ivfkit.build(X, path=path), lambda path: index.save(path, folder=True)):
            with pytest.raises(FileExistsError):
                write(path)
    with pytest.raises(FileNotFoundError, match="give dim"):
        ivfkit.open(tmp_path / "absent", "a")
    with pytest.raises(ValueError, match="row 1"):
        ivfkit.build([[1.0], [np.nan]], path=tmp_path / "failed")
    (folder / "journal.sqlite").unlink()
    with pytest.raises(FileExistsError):
        ivfkit.open(folder, "a", dim=16)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder"] and list(folder.glob("rows-*"))


def test_an_opened_file_follows_a_new_save_only_when_asked(tmp_path):
    ivfkit.build(X).save(tmp_path / "file")
    opened = ivfkit.open(tmp_path / "file")
    ivfkit.build(X[:50]).save(tmp_path / "file")
    assert opened.search(X[700], 1).ids.item() == 700
    opened.refresh()
    assert len(opened) == 50


@pytest.mark.parametrize("reader", [ivfkit.load, ivfkit.open])
def test_a_sharded_folder_of_format_1_opens_on_one_machine(reader):
    index, kept = reader(SAVED / "sharded-1"), np.delete(np.arange(120), 5)
    np.testing.assert_array_equal(index.get(2 * kept), np.column_stack([kept, kept % 7, kept % 3, kept * 0 + 1]))
    assert len(index) == 119


def test_a_full_disk_refuses_the_change_and_keeps_the_rest(tmp_path):
    index, limits = ivfkit.build(ROWS, path=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    index.remove([0])
    before, files = answers(index), sorted(os.listdir(tmp_path))
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        for call in (lambda: index.add(ROWS[:600]), lambda: index.add(ROWS), index.compact, index.retrain):
            with pytest.raises(OSError, match=r"too large|disk"):
                call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == files
    for each in (index, ivfkit.open(tmp_path)):
        assert_same(answers(each), before)
    assert index.add(ROWS[0]).item() == 6000
