"""A folder or a glob is one array, which is read a piece at a time."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import ivfkit
from ivfkit import backend as backends
from ivfkit import read_vectors
from tests.reference import X, assert_same, normal


def save_shards(folder, rows, count):
    for number, part in enumerate(np.array_split(rows, count)):
        np.save(folder / f"part{number}.npy", part)


@pytest.mark.parametrize("pattern", ["", "part*.npy"])
def test_shards_index_as_the_whole_would(tmp_path, pattern):
    save_shards(tmp_path, X, 100)
    np.save(tmp_path / "part100.npy", X[:0])
    rows = pickle.loads(pickle.dumps(read_vectors(tmp_path / pattern)[0]))
    assert (rows.shape, rows.dtype, len(rows)) == (X.shape, X.dtype, 1000)
    for key in (
        7,
        -1,
        np.s_[:],
        np.s_[5:777],
        np.s_[::-7],
        np.s_[9:9],
        [999, 0, 0, -3],
        X[:, 0] > 0,
        np.s_[3:90, 2:4],
        np.s_[:2, None],
    ):
        np.testing.assert_array_equal(rows[key], X[key], strict=True)
    with pytest.raises(IndexError):
        rows[1000]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_every_call_takes_them(tmp_path, device, dtype):
    save_shards(tmp_path, whole := X[:300].astype(dtype), 7)

    def answers(rows):
        index = ivfkit.build(rows, device=device)
        index.upsert(rows, index.add(rows))
        models = [
            kind(4, random_state=0, max_iter=2, device=device).fit(rows)
            for kind in (ivfkit.KMeans, ivfkit.MiniBatchKMeans)
        ]
        graph = ivfkit.KNeighborsTransformer(device=device).fit(rows).transform(rows)
        searched = (*index.search(rows, 2), *index.search_radius(rows, 1), *index.tune(rows))
        return *searched, *(model.transform(rows) for model in models), models[0].score(rows), graph.data

    assert_same(answers(read_vectors(tmp_path)[0]), answers(whole))


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_they_are_never_whole_in_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(backends.select("cpu"), "scratch_bytes", 1 << 18)
    for number in range(20):
        rows, path = normal(2000, 128, number), tmp_path / f"{number}.{form}"
        np.save(path, rows) if form == "npy" else pd.DataFrame({"v": list(rows)}).to_parquet(path)
    ivfkit.train_centroids(read_vectors(path)[0], 2)
    tracemalloc.start()
    ivfkit.train_centroids(read_vectors(tmp_path)[0], 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * rows.nbytes / 4


def test_shards_that_differ(tmp_path):
    first, second = tmp_path / "0.parquet", tmp_path / "1.parquet"
    pd.DataFrame({"id": np.int64([2**62 + 1]), "a": np.float32([1]), "b": np.float32([2])}).to_parquet(first)
    pd.DataFrame({"b": [4.1], "a": [3.1], "id": np.uint64([2**62 + 3])}).to_parquet(second)
    rows, ids = read_vectors(tmp_path)
    assert (np.asarray(rows).tolist(), ids.tolist()) == ([[1, 2], [3.1, 4.1]], [2**62 + 1, 2**62 + 3])
    for columns, message in ((["id", "a", "b", "c"], r"1\.parquet.*differ.*'c'"), (["a", "b"], "no ids")):
        pd.DataFrame(dict.fromkeys(columns, (1,))).to_parquet(second)
        with pytest.raises(ValueError, match=message):
            read_vectors(tmp_path)


def test_text_shards_with_a_running_index_and_empty_parts(tmp_path):
    frame = pd.DataFrame(X).add_prefix("e")
    for number, part in enumerate((frame[:400], frame[:0], frame[400:])):
        part.to_csv(tmp_path / f"{number}.csv")
    (tmp_path / "9.csv").touch()
    rows, ids = read_vectors(tmp_path)
    assert ids is None and (rows == X).all()


def test_a_folder_of_several_forms_or_of_none(tmp_path):
    with pytest.raises(ValueError, match="no file of vectors"):
        read_vectors(tmp_path)
    with pytest.raises(FileNotFoundError, match="matches"):
        read_vectors(tmp_path / "*.npy")
    save_shards(tmp_path, X, 2)
    (tmp_path / "labels.csv").write_text("1,2\n")
    assert len(read_vectors(tmp_path)[0]) == len(X)
    pd.DataFrame(X).to_parquet(tmp_path / "results.parquet")
    with pytest.raises(ValueError, match="glob"):
        read_vectors(tmp_path)
