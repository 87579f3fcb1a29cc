"""The command line, from files to files."""

import csv
import gc
import json
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import faiss
import h5py
import numpy as np
import pandas as pd
import pytest

import ivfkit
from ivfkit._core.jit import Entry
from ivfkit.cli.main import run
from tests.reference import X, assert_same, blobs, keys_and_slack, normal, run_python


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder that holds x.npy, q.npy and the index i. Gives the report, or the error's line."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("q.npy", normal(20, 16, 1))

    def call(line, fails=False, as_json=True):
        monkeypatch.setattr(sys, "argv", ["ivfkit", *line.split(), *["--json"] * as_json])
        with pytest.raises(SystemExit) as exit_, warnings.catch_warnings():
            run()
        out, err = capsys.readouterr()
        assert bool(exit_.value.code) == fails, err
        if fails:
            assert err.count("\n") == 1 and not out
            return err
        return json.loads(out) if as_json else out

    call("build x.npy -o i")
    return call


def test_search_writes_the_librarys_answer_in_each_form(command):
    expected = ivfkit.build(X).search(np.load("q.npy"), 3, nprobe=2)
    for name in ("o.npz", "o.csv", "o.ivecs"):
        assert command(f"search i q.npy -k 3 --nprobe 2 -o {name}")["queries"] == 20
    with np.load("o.npz") as saved:
        assert_same((saved["distances"], saved["ids"]), expected)
    table = np.loadtxt("o.csv", delimiter=",", skiprows=1).reshape(20, 3, 4)
    assert_same((table[..., 3].astype(np.float32), table[..., 2].astype(int)), expected)
    np.testing.assert_array_equal(ivfkit.read_vectors("o.ivecs")[0], expected.ids)


def test_string_ids_stay_text(command):
    names = ["=1+1", "+x", "-x", "@x", " =x", "\tx", "'q", 'a,"b"\nc', "007"]
    np.savez("s.npz", vectors=np.ones((9, 16)), ids=names)
    command("build s.npz -o s")
    command("search s q.npy --exact -o o.npz")
    assert np.load("o.npz")["ids"][0].tolist() == [*names, ""]
    command("search s q.npy -o o.csv")
    with open("o.csv", newline="", encoding="utf-8") as file:
        assert [row["id"] for row in csv.DictReader(file)][:9] == [f"'{name}" for name in names[:7]] + names[7:]
    assert "integer ids" in command("search s q.npy -o o.ivecs", fails=True) and not Path("o.ivecs").exists()
    assert command("remove s 007 7")["removed"] == 1


def test_queries_are_named_by_their_ids(command):
    pd.DataFrame({"id": ["=a", "b"], "other": [[0, 0]] * 2, "v": list(X[5:7])}).to_parquet("q.parquet")
    for name in ("o.parquet", "o.csv", "o.npz"):
        command(f"search i q.parquet --columns v -k 1 -o {name}")
    assert pd.read_parquet("o.parquet").to_dict("list") == {
        "query": ["=a", "b"],
        "rank": [0, 0],
        "id": [5, 6],
        "distance": [0, 0],
    }
    assert pd.read_csv("o.csv")["query"].tolist() == ["'=a", "b"] and np.load("o.npz")["query_ids"].tolist() == [
        "=a",
        "b",
    ]


@pytest.mark.parametrize(("odd", "message"), [("a\0", "NUL"), ("a" * 100_000, "pad every id")])
def test_ids_that_npz_cannot_hold(command, odd, message):
    ivfkit.build(X[:20], [odd, *map(str, range(19))]).save("s")
    assert message in command("search s q.npy -k 20 -o o.npz", fails=True) and not Path("o.npz").exists()


def test_shards_with_hashes_for_ids(command):
    Path("d").mkdir()
    for number in range(2):
        pd.DataFrame({"id": np.uint64([2**64 - 1 - number]), "v": [X[number]]}).to_parquet(f"d/{number}.parquet")
    for source in ("d", "d/*.parquet"):
        assert "also an input" in command(f"build {source} -o d/1.parquet", fails=True)
        command(f"build {source} -o j")
        assert ivfkit.load("j").ids.tolist() == [str(2**64 - 1), str(2**64 - 2)]


def test_importing_from_faiss(command):
    faiss.write_index(ivfkit.load("i").to_faiss(), "old")
    assert "ivfkit import" in command("info old", fails=True) and "not a Faiss" in command("import i -o j", fails=True)
    assert command("import old -o new")["rows"] == 1000
    np.testing.assert_array_equal(ivfkit.load("new").get(range(1000)), X)


def test_a_files_faults_reach_the_terminal_as_one_plain_line(command):
    Path("empty.npy").touch()
    assert "empty" in command("remove i --ids-file empty.npy", fails=True)
    with h5py.File("a.h5", "w") as file:
        file["train"], file.attrs["distance"] = X, "\x1b[2J"
    assert "\x1b" not in command("build a.h5 -o j", fails=True) + command("build \x1b[2J.npy -o j", fails=True)


def test_changing_a_saved_index(command):
    np.save("far.npy", X + 5)
    np.savez("new.npz", vectors=X[:2], ids=[7, 9000])
    Path("ids.txt").write_bytes(b"\xef\xbb\xbf3\r\n\r\n4\r\n")
    assert command("add i far.npy")["first_id"] == 1000 and command("info i --plot h.png")["needs_retrain"]
    assert "already" in command("add i new.npz", fails=True)
    assert command("add i new.npz --upsert")["replaced"] == 1
    assert command("remove i 1 2 77777 --ids-file ids.txt")["removed"] == 4
    assert command("retrain i --nlist 9")["nlist"] == 9 and "needs retrain" in command("info i", as_json=False)
    np.testing.assert_array_equal(ivfkit.load("i").get([7, 1000]), [X[0], X[0] + 5])
    assert Path("h.png").read_bytes()[1:4] == b"PNG"


def test_commands_at_once_lose_nothing(command):
    processes = [subprocess.Popen([sys.executable, "-m", "ivfkit", "add", "i", "q.npy"]) for _ in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4 and len(ivfkit.load("i")) == 1080


def test_eval_with_given_and_computed_truth(command):
    truth = keys_and_slack(np.load("q.npy"), X, "cosine")[0].argsort(axis=1)[:, :20]
    with h5py.File("a.hdf5", "w") as file:
        file["train"], file["test"], file["neighbors"], file.attrs["distance"] = X, np.load("q.npy"), truth, "angular"
    assert command("build a.hdf5 -o a")["metric"] == "cosine"
    given, computed = (
        [p["recall"] for p in command(f"eval a a.hdf5 {more}")["points"]] for more in ("--truth a.hdf5", "--plot e.svg")
    )
    assert given == computed == sorted(given) and given[0] < 0.7 and given[-1] == 1 and Path("e.svg").exists()
    assert "shape" in command("eval a a.hdf5 --truth a.hdf5 -k 21", fails=True)
    assert "queries per second" in command("eval i q.npy", as_json=False)


def test_cluster_writes_labels_and_centres(command):
    np.save("b.npy", blobs(90, 4, 3))
    command("cluster b.npy -k 3 -o c.csv")
    with np.load(command("cluster b.npy -k 3")["saved"]) as saved:
        assert (saved["labels"].reshape(30, 3) == saved["labels"][:3]).all() and len(set(saved["labels"])) == 3
        np.testing.assert_array_equal(ivfkit.read_vectors("c.centres.csv")[0], saved["centres"])
        np.testing.assert_array_equal(ivfkit.read_vectors("c.csv")[0][:, 0], saved["labels"])


@pytest.fixture
def table(command):
    """t.csv has 60 rows with metadata, and the folder f holds them."""
    columns = {"id": [f"r{n}" for n in range(60)], "doc": ["=a", "b", "7"] * 20, "year": range(2000, 2060)}
    frame = pd.DataFrame(columns).join(pd.DataFrame(X[:60]).add_prefix("e"))
    frame.to_csv("t.csv", index=False)
    command("build t.csv -o f --folder --keep doc,year")
    return frame


def test_a_folder_is_built_changed_compacted_and_verified(command):
    assert command("build x.npy -o f --folder --bits 1 --adapt")["bits"] == 1
    assert "not empty" in command("build x.npy -o f --folder", fails=True)
    assert command("add f q.npy")["first_id"] == 1000 and command("remove f 0 1")["removed"] == 2
    assert command("compact f")["rows"] == 1018 and command("info f")["adapts"] and command("verify f")["sound"]
    np.testing.assert_array_equal(ivfkit.open("f").get([2, 1000]), [X[2], np.load("q.npy")[0]])
    (rows,) = Path("f").glob("rows-*")
    data = bytearray(rows.read_bytes())
    data[len(data) // 2] ^= 1
    rows.write_bytes(data)
    assert f"{rows.name} is damaged" in command("verify f", fails=True)


def test_columns_are_kept_filtered_and_written(command, table):
    command('search f q.npy -o o.csv --where {"doc":"=a","year":{"$lt":2006}} --keep year,doc')
    found = pd.read_csv("o.csv")
    assert len(found) == 40
    assert set(zip(found["id"], found["year"], found["doc"], strict=True)) == {("r0", 2000, "'=a"), ("r3", 2003, "'=a")}
    assert "no column 'day'" in command("search f q.npy -o o.csv --keep day", fails=True)
    assert command('remove f --where {"year":{"$gte":2050}}')["removed"] == 10


def test_a_column_of_text_takes_a_file_that_spells_only_numbers(command, table):
    table[2:3].assign(id="new").to_csv("more.csv", index=False)
    command("add f more.csv --keep doc,year")
    assert ivfkit.open("f").metadata(["new"]) == {"doc": ["7"], "year": [2002]}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ('{"year":{"$gte":2050},"year":{"$lt":2055}}', "repeated"),
        ("{}", "every row"),
        ("null", "object"),
        ("a=1", "JSON"),
    ],
)
def test_a_doubtful_filter_removes_nothing(command, table, where, message):
    assert message in command(f"remove f --where {where}", fails=True) and len(ivfkit.open("f")) == 60


def test_a_command_waits_for_a_folders_writer(command):
    writer = ivfkit.build(X, path="f")
    threading.Timer(0.3, lambda: (writer.add(X[:5]), writer.close())).start()
    assert command("add f q.npy")["first_id"] == 1005


def test_info_compiles_nothing_and_reports_what_the_library_does(command, tmp_path):
    with ivfkit.build(X, path="changed", bits=1) as index:
        index.add(X[:300] + 5)
        index.remove(range(50))
        index.save("file")
        index.save("folder", folder=True)
        assert command("info changed")["rows"] == 1250
    paths = [str(tmp_path / name) for name in ("changed", "file", "folder")]
    code = f"""
        import sys, ivfkit.cli.main
        for path in {paths}:
            ivfkit.cli.main.app(["info", path, "--json"], standalone_mode=False)
        assert not {{"numba", "llvmlite.binding"}} & set(sys.modules)
    """
    lines = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)).stdout.splitlines()
    for path, line in zip(paths, lines, strict=True):
        expected = {"dim": 16, "metric": "l2", "bits": 1, **ivfkit.open(path).health().to_dict()}
        for name, value in expected.items():
            assert json.loads(line)[name] == pytest.approx(value), name


def test_info_trusts_no_stale_or_damaged_summary(command):
    ivfkit.build(X, path="f").close()
    seal = Path("f/journal.seal").read_bytes()
    command("remove f 0")
    Path("f/journal.seal").write_bytes(seal)
    assert command("info f")["rows"] == 999
    Path("i").write_bytes(Path("i").read_bytes().replace(b'[16, "l2"', b'[17, "l2"'))
    assert "damaged" in command("info i", fails=True)
    ivfkit.build(X, path="g").close()
    next(Path("g").glob("rows-*")).unlink()
    assert "is missing" in command("info g", fails=True)


def test_warmup_leaves_nothing_to_compile(command, monkeypatch):
    command("warmup")
    entries = [each for each in gc.get_objects() if type(each) is Entry]
    ours = [each for each in entries if each._function.__module__.startswith("ivfkit.")]
    assert len(ours) > 20 and all("native" in vars(each) for each in ours)
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(Path("x.npy").absolute()))
    assert "NUMBA_CACHE_DIR" in command("warmup", fails=True)


def test_dedup_names_each_rows_group(command):
    np.savez("d.npz", vectors=np.vstack([X[:200], 2 * X[:2]]), ids=[f"={n}" for n in range(202)])
    report = command("dedup d.npz --threshold 0.001 -o d.csv --plot d.svg")
    assert (report["groups"], report["dropped"]) == (2, 2) and "2 rows are dropped" in Path("d.svg").read_text()
    dropped = pd.read_csv("d.csv").query("not keep")
    assert dropped[["id", "group"]].to_numpy().tolist() == [["'=200", "'=0"], ["'=201", "'=1"]]
    assert "1 - 0.95" in command("dedup d.npz --threshold 0.95 -o d.csv", fails=True)


def test_balanced_clusters_are_the_librarys(command):
    np.save("b.npy", rows := np.vstack([X[:700], X[700:] * 2]))
    plain, balanced = (command(f"cluster b.npy -k 30 {more}")["largest_cluster"] for more in ("", "--balanced"))
    labels = ivfkit.KMeans(30, balanced=True, random_state=0).fit(rows).labels_
    assert np.bincount(labels).max() == balanced < plain


def test_demo_and_doctor(command):
    assert command("demo --rows 6000 --dim 32")["recall_at_10"] > 0.9
    assert command("doctor")["device"] == "cpu" and "IVFKIT_DEVICE" in command("doctor")["reason"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build missing.npy -o j", "does not exist"),
        ("build x.npy -o x.npy", "also an input"),
        ("build x.npy -o nowhere/j", "folder"),
        ("build x.npy", "--output"),
        ("search x.npy q.npy -o o.npz", "not an ivfkit index"),
        ("search i q.npy -o o.xlsx", ".npz, .csv, .ivecs"),
        ("search i q.npy -o o.npz --exact --nprobe 2", "only one"),
        ("search i q.npy -o o.npz -k many", "-k"),
        ("remove i abc", "integer ids"),
        ("info i --plot a.bmp", ".png"),
        ("cluster q.npy -k 99", "n_clusters=99"),
        ("build x.npy -o j --device cuda:7", "cuda:7"),
    ],
)
def test_errors_take_one_line(command, line, message):
    assert message in command(line, fails=True)


def test_help_and_import_load_nothing_heavy():
    code = """
        import sys, ivfkit.cli.main
        ivfkit.cli.main.app(["--help"], standalone_mode=False)
        assert not {"numpy", "numba", "rich"} & set(sys.modules)
        ivfkit.build([[1, 2]]).search([1, 2])
        assert not {"sklearn", "cupy", "dask"} & set(sys.modules)
    """
    assert "doctor" in run_python(code).stdout
