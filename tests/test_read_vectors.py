"""The same vectors in every form, and damage named by row."""

import sys

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from ivfkit import read_vectors

ROWS = np.random.default_rng(0).integers(0, 100, (12, 5)).astype(np.float32)
NAMES = [f"w{number}" for number in range(12)]


def vecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


def with_shape(rows):
    return np.array(rows.shape, "<u4").tobytes() + rows.tobytes()


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("train", data=ROWS, **options)
        file["test"], file["neighbors"], file.attrs["distance"] = ROWS[:2], np.zeros((2, 3), int), "angular"


def shards(path):
    path.mkdir()
    for number in range(12):
        pq.write_table(pa.table({"emb": [ROWS[number]]}), path / f"part.{number}.parquet")


MAPPED = {
    "a.npy": lambda path: np.save(path, ROWS),
    "by-column.npy": lambda path: np.save(path, np.asfortranarray(ROWS.astype(">f8"))),
    "a.npz": lambda path: np.savez(path, anything=ROWS),
    "a.fvecs": lambda path: path.write_bytes(vecs(ROWS)),
    "a.ivecs": lambda path: path.write_bytes(vecs(ROWS.astype("<i4"))),
    "a.bvecs": lambda path: path.write_bytes(vecs(ROWS.astype("u1"))),
    "a.fbin": lambda path: path.write_bytes(with_shape(ROWS)),
    "a.f16bin": lambda path: path.write_bytes(with_shape(ROWS.astype("<f2"))),
    "a.u8bin": lambda path: path.write_bytes(with_shape(ROWS.astype("u1"))),
    "a.i8bin": lambda path: path.write_bytes(with_shape(ROWS.astype("i1"))),
    "truth.ibin": lambda path: path.write_bytes(with_shape(ROWS.astype("<i4")) + ROWS.tobytes()),
    "a.hdf5": hdf5,
    "a.safetensors": lambda path: safetensors.numpy.save_file({"bias": ROWS[0], "w": ROWS}, path),
    "b.safetensors": lambda path: safetensors.numpy.save_file({"w": ROWS.astype(ml_dtypes.bfloat16)}, path),
}
COPIED = {
    "packed.npz": lambda path: np.savez_compressed(path, ROWS),
    "packed.h5": lambda path: hdf5(path, compression="gzip"),
    "list.parquet": lambda path: pq.write_table(pa.table({"emb": list(ROWS), "text": NAMES}), path),
    "large.parquet": lambda path: pq.write_table(
        pa.table({"e": pa.array(list(ROWS), pa.large_list(pa.float32()))}), path
    ),
    "fixed.parquet": lambda path: pq.write_table(
        pa.table({"e": pa.array(list(ROWS), pa.list_(pa.float32(), 5))}), path
    ),
    "wide.parquet": lambda path: pd.DataFrame(ROWS, index=range(12, 0, -1)).add_prefix("x").to_parquet(path),
    "shards": shards,
    "view.parquet": lambda path: pq.write_table(
        pa.table({"e": pa.array(ROWS.tolist(), pa.list_view(pa.float32()))}), path
    ),
    "nested.parquet": lambda path: pq.write_table(pa.table({"a": [{"b": row, "n": 1} for row in ROWS]}), path),
    "a.feather": lambda path: pd.DataFrame({"e": list(ROWS), "n": 7}).to_feather(path),
    "a.arrow": lambda path: pl.DataFrame({"e": ROWS, "text": NAMES}).write_ipc_stream(path),
    "a.jsonl": lambda path: pd.DataFrame({"e": list(ROWS), "text": NAMES}).to_json(path, orient="records", lines=True),
    "wide.jsonl.gz": lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "lists.jsonl": lambda path: path.write_text("".join(f"{row.tolist()}\n" for row in ROWS)),
    "a.csv.gz": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "titled.csv": lambda path: pd.DataFrame(ROWS).assign(title="A, b", heading=NAMES).to_csv(path, index=False),
    "numpy.csv": lambda path: np.savetxt(path, ROWS, delimiter=",", header="made by me"),
    "numpy.txt": lambda path: np.savetxt(path, ROWS, header="a b c d e"),
    "pandas.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "no-index.csv": lambda path: pd.DataFrame(ROWS).to_csv(path, index=False),
    "integers.tsv": lambda path: pd.DataFrame(ROWS.astype(int)).to_csv(path, sep="\t"),
}


def write(name, folder):
    try:
        (MAPPED | COPIED)[name](folder / name)
    except pa.ArrowNotImplementedError:
        pytest.skip("this PyArrow cannot write the form")


@pytest.mark.parametrize("name", [*MAPPED, *COPIED])
def test_every_form_gives_the_same_vectors(tmp_path, name):
    write(name, tmp_path)
    vectors, ids = read_vectors(tmp_path / name)
    np.testing.assert_array_equal(vectors.astype(np.float32), ROWS)
    assert ids is None and (isinstance(vectors, np.memmap) or name not in MAPPED)


def lines(separator, ids=NAMES):
    return "".join(separator.join([name, *map(str, row)]) + "\n" for name, row in zip(ids, ROWS, strict=True))


CLEAN = "id,a,b,c,d,e\n" + lines(",")
TEXTS = {
    "clean": CLEAN,
    "no header": lines(","),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", ", "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "titles": "Embeddings, March 2024\nDraft,,,,,\n" + CLEAN,
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas index": pd.DataFrame(ROWS).assign(doc_id=NAMES).to_csv(),
    "index as ids": pd.DataFrame(ROWS, index=NAMES).to_csv(),
    "GloVe": lines(" "),
    "word2vec": "12 5\n" + lines(" ").replace("\n", " \n"),
    "units": "year,id,e0,e1,e2,e3,e4\nAD,,m,m,m,m,m\n" + lines(",", [f"2020,{name}" for name in NAMES]),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces after ids": "id,a,b,c,d,e\n" + lines(",", [f"{name} " for name in NAMES]),
    "spaces before quotes": CLEAN.replace(",", ', "').replace(', "', '", "').replace("\n", '"\n"').join('""')[:-2],
    "other numbers": pd.DataFrame(ROWS).add_prefix("e").assign(id=NAMES, year=2020, note="a, b").to_csv(index=False),
    "bare brackets": "id,vector\n" + "".join(f"{name},{row.tolist()}\n" for name, row in zip(NAMES, ROWS, strict=True)),
}


def from_text(tmp_path, text, **options):
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_vectors(tmp_path / "a.csv", **options)


@pytest.mark.parametrize("form", TEXTS)
def test_text_as_people_save_it(tmp_path, form):
    vectors, ids = from_text(tmp_path, TEXTS[form])
    np.testing.assert_array_equal(vectors, ROWS, strict=True)
    assert ids.tolist() == NAMES


def test_ids_keep_their_spelling(tmp_path):
    words = ['"', ",", "007", "1.5", "nan", "#", "a\u00a0b", "NA", "=x", "é", "it's", "x;y"]
    assert from_text(tmp_path, lines(" ", words))[1].tolist() == words
    numbers = [str(number) for number in range(20, 32)]
    assert from_text(tmp_path, "id,a,b,c,d,e\n" + lines(",", numbers))[1].tolist() == list(range(20, 32))
    assert from_text(tmp_path, lines(",", ["007", *numbers[1:]]), id_column=0)[1].tolist() == ["007", *numbers[1:]]


def test_ids_in_binary_forms(tmp_path):
    np.savez(tmp_path / "a.npz", vectors=ROWS, other=ROWS + 1, ids=NAMES)
    pq.write_table(pa.table({"id": NAMES, "emb": list(ROWS)}), tmp_path / "a.parquet")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["ids"] = ROWS, NAMES
    assert all(read_vectors(tmp_path / name)[1].tolist() == NAMES for name in ("a.npz", "a.parquet", "a.h5"))
    np.testing.assert_array_equal(read_vectors(tmp_path / "a.npz", member="other")[0], ROWS + 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN[:-12], "line 13 .*fields"),
        (CLEAN + 'w,"1', "line 14 .*quoting"),
        ("1,2,x\n" + "1,2,3\n" * 5, "line 1 .*'x'"),
        ("1,2\n" + "1,2,3\n" * 5, "line 1 .*2 fields"),
        ("1,2,3\n1,,3\n1,2,3\n", "line 2 .*empty"),
        ("1,2,3\n" * 5 + "1,2_0,3\n", "line 6 .*'2_0'"),
        ("a;1,234;2,500\nb;3,000;4,125\n", "line 1 .*grouping"),
        ("a;1,5;2,5\nb;1.234,5;4,1\n", "line 2 .*grouping"),
        ("0,1\n0.5,0.25\n0.75,1.5\n", "header="),
        ("1,2\n3\x1f,4\n", "line 2 .*not a number"),
        ("1,2\n1,2\n" + "1" * 100_000 + "x,3\n", "line 3 .*not a number"),
        ('id,v\na,"[1, 2]"\nb,"[1, 2, 3]"\n', "row 1 has 3 values"),
        ('id,v\na,"[1, 2]"\nb,"[1, 2]"\nc,\n', "row 2"),
        ('id,v\na,"[1, 2, 3]"\nb,"[1, , 2, 3]"\n', "row 1 has an empty place"),
        (f'id,v\na,"{np.arange(2000.0)}"\n', "in place of most values"),
        ("a [1.5 2.5 3.5]\nb [1.5 2.5 3.5]\n", "brackets"),
        ("id,e0,e1,e2\na,1,x,3\nb,1,y,3\n", "line 2 .*'x'"),
        ("\x1b[31m,a\n1,2\n\x1b[2J,3\n1,2\n1,2\n", r"\\x1b\[2J"),
        ("13 5\n" + lines(" "), "promises 13"),
        ("0,1,2\n7,7,7\n", "header="),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("w1", "é").encode("latin-1"), "UTF-8"),
        ("a,1,2\nb,3,4\nTotal,4,6\n", "row 2 is the total"),
        ("a,b\n", "no row"),
    ],
)
def test_bad_text_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        from_text(tmp_path, text)


def test_the_header_option_settles_an_ambiguous_first_row(tmp_path):
    assert [len(from_text(tmp_path, "0,1,2\n7,7,7\n", header=header)[0]) for header in (True, False)] == [1, 2]


def test_text_too_precise_for_float32_stays_float64(tmp_path):
    assert from_text(tmp_path, "1000000000.0\n1000000001.0\n")[0].tolist() == [[1e9], [1e9 + 1]]


@pytest.mark.parametrize(
    "name", [name for name in MAPPED | COPIED if name.split(".")[-1] not in ("csv", "tsv", "txt", "shards", "jsonl")]
)
def test_cut_files_are_refused(tmp_path, name):
    write(name, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    flat = name.startswith("a.") and name.endswith(("npy", "vecs", "bin"))
    with pytest.raises(ValueError, match="row 11" if flat else r"cut short|bytes"):
        read_vectors(tmp_path / name)


def test_ragged_null_pickled_and_ambiguous_files_are_refused(tmp_path):
    (tmp_path / "a.fvecs").write_bytes(vecs([*ROWS[:3], ROWS[3, :4], *ROWS[4:]]))
    for name, odd in (("ragged", [1.0]), ("null", None), ("hole", [1.0, None])):
        pq.write_table(pa.table({"e": [[1.0, 2]] * 3 + [odd]}), tmp_path / f"{name}.parquet")
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "a.npz", one=ROWS, two=ROWS)
    messages = {"a.npy": "pickled", "a.npz": "member="}
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=messages.get(path.name, "row 3")):
            read_vectors(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    hdf5(tmp_path / "a.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match='"io" extra'):
        read_vectors(tmp_path / "a.h5")
