"""One rule says which columns are the vector and which the ids, whatever form the table takes."""

import json
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ivfkit
from ivfkit import read_vectors
from tests.reference import assert_same, normal

ROWS, IDS = np.round(normal(50, 30) * 64) / 64, list(range(900, 850, -1))
SPREAD, CELLS = pd.DataFrame(ROWS).add_prefix("e"), pd.DataFrame({"embedding": ROWS.tolist()})
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
TABLES = {
    "a family among other numbers": (SPREAD.assign(id=IDS, year=2020, score=0.5), IDS),
    "a family of two numbers a name": (
        SPREAD.rename(columns=lambda name: "{}x{}".format(*divmod(int(name[1:]), 6))),
        None,
    ),
    "equal names, as pandas marks them": (SPREAD.set_axis(["v", *(f"v.{n}" for n in range(1, 30))], axis=1), None),
    "a family in another order": (SPREAD[sorted(SPREAD)].assign(id=IDS), IDS),
    "a list that is not the vector": (CELLS.astype(str).assign(tokens=[[1, 2]] * 50), None),
    "cells beside a number": (CELLS.assign(n_tokens=7), None),
    "cells beside text and ids": (CELLS.assign(text="Some, words 1 2", doc_id=IDS, tags=[["a"]] * 50), IDS),
    "cells as strings": (CELLS.astype(str).assign(id=IDS), IDS),
    "a category": (SPREAD.assign(species=["a", "b"] * 25), None),
    "two columns of text": (SPREAD.assign(title=[f"t{i}" for i in IDS], heading="h"), None),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", WRITERS)
def test_every_file_follows_the_rule(tmp_path, name, table):
    frame, expected = TABLES[table]
    WRITERS[name](frame, tmp_path / name)
    rows, ids = read_vectors(tmp_path / name)
    np.testing.assert_array_equal(rows, ROWS)
    assert (ids if ids is None else ids.tolist()) == expected


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_every_frame_follows_the_rule(library, table):
    frame, ids = library(TABLES[table][0]), TABLES[table][1] or range(50)
    index = ivfkit.build(frame)
    np.testing.assert_array_equal(index.get(ids), ROWS)
    assert index.search(frame, 1).ids[:, 0].tolist() == list(ids)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_estimators_take_a_column_of_vectors_or_else_every_number(library):
    expected = ivfkit.KMeans(3, random_state=0).fit(ROWS)
    for frame in map(library, (CELLS.assign(text="a"), SPREAD)):
        model = ivfkit.KMeans(3, random_state=0).fit(frame)
        assert_same([model.predict(frame)], [expected.labels_])
    assert ivfkit.KMeans(3).fit(library(SPREAD.assign(year=1))).n_features_in_ == 31


@pytest.mark.parametrize("name", WRITERS)
def test_an_ambiguous_table_names_the_option_that_settles_it(tmp_path, name):
    WRITERS[name](SPREAD.join(SPREAD.add_prefix("other_") + 1), path := tmp_path / name)
    with pytest.raises(ValueError, match="columns= or --columns"):
        read_vectors(path)
    for columns in ("e0:e29", list(SPREAD), range(30), ["e0", "1:29"]):
        np.testing.assert_array_equal(read_vectors(path, columns=columns)[0], ROWS)
    with pytest.raises(ValueError, match="no column 'e30'"):
        read_vectors(path, columns=["e0", "e30"])


PRINTS = {
    "list": lambda row: str(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "NumPy, over several lines": str,
    "NumPy's repr": repr,
    "NumPy's scalars": lambda row: str(list(row)),
    "a batch of one": lambda row: str(row[None].tolist()),
    "PyTorch": lambda row: f"tensor({row.tolist()}, device='cuda:0')",
    "PostgreSQL": lambda row: "{" + ",".join(map(str, row)) + "}",
    "spaces": lambda row: " ".join(map(str, row)),
}


@pytest.mark.parametrize("style", PRINTS)
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_vector_in_one_cell_however_it_is_printed(tmp_path, style, header, separator):
    for others in ({}, {"id": [f"w{i}" for i in IDS]}):
        frame = pd.DataFrame({**others, "v": list(map(PRINTS[style], ROWS))})
        frame.to_csv(tmp_path / "a.csv", index=False, header=header, sep=separator)
        rows, ids = read_vectors(tmp_path / "a.csv")
        np.testing.assert_array_equal(rows, ROWS)
        assert (ids if ids is None else ids.tolist()) == others.get("id")


@pytest.mark.parametrize("index", [pd.Index(IDS, name="key"), pd.RangeIndex(1, 51, name="key"), [f"w{i}" for i in IDS]])
@pytest.mark.parametrize("frame", [SPREAD, CELLS], ids=["spread", "cells"])
def test_ids_in_a_pandas_index(tmp_path, frame, index):
    frame.set_axis(index).to_parquet(tmp_path / "a.parquet")
    rows, ids = read_vectors(tmp_path / "a.parquet")
    assert rows.shape == ROWS.shape and ids.tolist() == list(index)


def test_uuids_and_hashes_as_ids(tmp_path):
    keys = [uuid.UUID(int=i << 100) for i in IDS]
    pq.write_table(
        pa.table({"id": pa.array([key.bytes for key in keys], pa.uuid()), "v": list(ROWS)}), tmp_path / "a.pq"
    )
    for index in (ivfkit.build(*read_vectors(tmp_path / "a.pq")), ivfkit.build(ROWS, keys)):
        assert index.ids.tolist() == list(map(str, keys)) and keys[3] in index
    for hashes in (np.array([2**64 - 1, 5], np.uint64), [-(2**62), 5]):
        with pytest.raises(ValueError, match="as strings"):
            ivfkit.build(ROWS[:2], hashes)


def test_json_that_is_not_regular(tmp_path):
    records = [{"id": 2**64 - 1, "d": {"v": [1, 2.5]}, "x": 1}, {"x": "one", "d": {"v": [3, 4]}, "id": 7}]
    (path := tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)), "utf-8-sig")
    rows, ids = read_vectors(path)
    assert (rows.tolist(), ids.tolist()) == ([[1, 2.5], [3, 4]], [str(2**64 - 1), "7"])
    good = '{"id": 1, "v": [1, 2]}\n'
    faults = {'{"id": 2}': "row 2 has no 'v'", '{"id": 2, "v": [1': "line 3", '{"id": 2, "v": [1, "x"]}': "row 2 .*'x'"}
    for line, message in (
        faults | {'{"id": 2, "v": [1]}': "row 2 has 1 values", '{"id": 2, "v": [1, null]}': "row 2"}
    ).items():
        path.write_text(2 * good + line)
        with pytest.raises(ValueError, match=message):
            read_vectors(path)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_faulty_column_of_vectors_is_never_passed_over(tmp_path, name):
    for first in (None, "n/a"):
        WRITERS[name](pd.DataFrame({"embedding": [[first, 1.5], [2.5, 3.5]], "n_tokens": 7}), tmp_path / name)
        with pytest.raises(ValueError, match="row 0"):
            read_vectors(tmp_path / name)
    WRITERS[name](pd.DataFrame({"embedding": [["0.5", "1.5"]] * 2, "n_tokens": 7}), tmp_path / name)
    assert read_vectors(tmp_path / name)[0].tolist() == [[0.5, 1.5]] * 2


NOT_GUESSED = {
    "bytes": pd.DataFrame({"n": [1, 2], "emb": [b"abcd", b"efgh"]}),
    "cut cells": pd.DataFrame({"n": [1, 2], "emb": ["[0.5, 0.25", "[0.5, 1.5"]}),
    "records in a list": pd.DataFrame({"n": [1, 2], "data": [[{"v": [0.5, 1.5]}]] * 2}),
    "numbers as text": SPREAD.astype(str).assign(year=2020),
    "sparse": pd.DataFrame({"n": [1, 2], "emb": ["(12,[1,5],[0.5,0.7])"] * 2}),
    "a small family among features": SPREAD.iloc[:, 1:4].assign(lat=0.5, lon=0.25),
    "two families": SPREAD.join(SPREAD.iloc[:, :4].add_prefix("f")),
}


@pytest.mark.parametrize("table", NOT_GUESSED)
def test_a_likely_vector_is_never_passed_over(tmp_path, table):
    NOT_GUESSED[table].to_parquet(tmp_path / "a.parquet")
    for call, given in ((read_vectors, tmp_path / "a.parquet"), (ivfkit.build, NOT_GUESSED[table])):
        with pytest.raises(ValueError, match=r"columns=|lists within"):
            call(given)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ('0,"[1,2]"\n1,"[3,4]"', None),
        ('7,"[1,2]"\n9,"[3,4]"', [7, 9]),
        ('0\n"[1,2]"\n"[3,4]"', None),
        (',0\n0,"[1,2]"\n1,"[3,4]"', None),
        ('word,embedding\na,"[1,2]"\nb,"[3,4]"', ["a", "b"]),
        ('text,embedding\na,"[1,2]"\nb,"[3,4]"', None),
        ("V1 V2\n1 1 2\n2 3 4", [1, 2]),
    ],
)
def test_the_first_row_and_the_ids_beside_cells(tmp_path, text, ids):
    (tmp_path / "a.csv").write_text(text)
    rows, found = read_vectors(tmp_path / "a.csv")
    assert (rows.tolist(), found if found is None else found.tolist()) == ([[1, 2], [3, 4]], ids)


def test_types_of_other_libraries(tmp_path):
    pq.write_table(pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)}), tmp_path / "a.parquet")
    pl.DataFrame({"id": pl.Series(map(str, IDS), dtype=pl.Categorical), "v": ROWS}).write_ipc(tmp_path / "a.arrow")
    for name in ("a.parquet", "a.arrow"):
        np.testing.assert_array_equal(read_vectors(tmp_path / name)[0], ROWS)
    assert read_vectors(tmp_path / "a.arrow", id_column="")[1] is None
    assert ivfkit.build(SPREAD.assign(id=IDS).set_index("id")).ids.tolist() == sorted(IDS)
    assert ivfkit.build(pa.table(pd.DataFrame({"x": [1.0, 2], "y": [3.0, 4]}, index=[5, 2]))).dim == 2


def test_a_frame_of_nothing_but_the_vector_keeps_its_order():
    frame = SPREAD[sorted(SPREAD)]
    np.testing.assert_array_equal(ivfkit.build(frame).get(range(50)), frame.to_numpy())


def test_a_space_in_quotes_is_part_of_an_id(tmp_path):
    (tmp_path / "a.csv").write_text('id,x,y\n"a ",1,2\nb ,3,4\n')
    assert read_vectors(tmp_path / "a.csv")[1].tolist() == ["a ", "b"]


def test_ten_thousand_columns(tmp_path):
    pd.DataFrame(rows := normal(9, 10_000)).add_prefix("e").to_csv(tmp_path / "a.csv")
    np.testing.assert_array_equal(read_vectors(tmp_path / "a.csv")[0], rows)
