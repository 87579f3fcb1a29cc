"""A table's other columns."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import ivfkit

FRAME = pd.DataFrame(
    {
        "id": ["a", "b", "c"],
        "doc": ["007", None, 'x, "y"\nz'],
        "year": [2020, -1, 3],
        "score": [0.5, np.nan, 1e-9],
        "seen": [True, False, True],
        "embedding": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.5]],
    }
)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_columns(tmp_path, form, is_sharded):
    for number, part in enumerate([FRAME[:1], FRAME[1:]] if is_sharded else [FRAME]):
        WRITERS[form](part, file := tmp_path / f"{number}.{form}")
    path = tmp_path if is_sharded else file
    columns = ivfkit.read_metadata(path)
    pd.testing.assert_frame_equal(pd.DataFrame(columns), FRAME[["doc", "year", "score", "seen"]])
    assert list(ivfkit.read_metadata(path, ["year", "id"])) == ["year", "id"]
    with pytest.raises(ValueError, match="no column 'day'"):
        ivfkit.read_metadata(path, "day")


@pytest.mark.parametrize(
    ("spelled", "expected"),
    [
        (["1", "NA", r"\N"], [1, None, None]),
        (["TRUE", "null"], [True, None]),
        (["NA", "EU"], ["NA", "EU"]),
        (["NA", "NA"], ["NA", "NA"]),
        (["+1", "-1", "2.5"], [1.0, -1.0, 2.5]),
        (["+14155550123", "+442079460000"], ["+14155550123", "+442079460000"]),
        (["9007199254740993", "1e5"], ["9007199254740993", "1e5"]),
        ([str(2**64 - 1), "1"], [str(2**64 - 1), "1"]),
        (["2024-01-02T03:00:00+02:00", "NaT"], np.array(["2024-01-02T01", "NaT"], "M8[us]").tolist()),
        (["1.5", "-Inf"], [1.5, -np.inf]),
    ],
)
def test_text_takes_a_type_only_where_that_loses_nothing(tmp_path, spelled, expected):
    (path := tmp_path / "t.csv").write_text("a,embedding\n" + "".join(f'{text},"[1, 2]"\n' for text in spelled))
    assert repr(ivfkit.read_metadata(path, "a")["a"].tolist()) == repr(expected)


@pytest.mark.parametrize("spelled", [["01/02/2024"], ["15 Jan 2024"], ["$5"], ["1,200.5", "3"], ["#DIV/0!", "1", "2"]])
def test_figures_that_stay_text_are_pointed_out(tmp_path, spelled):
    (path := tmp_path / "t.csv").write_text("a,embedding\n" + "".join(f'"{text}","[1, 2]"\n' for text in spelled))
    with pytest.warns(UserWarning, match=f"'a' is read as text, since '{re.escape(spelled[0])}'"):
        assert ivfkit.read_metadata(path, "a")["a"].tolist() == spelled


def test_lists_in_json_are_not_taken_for_missing_values(tmp_path):
    rows = [{"embedding": [1, 2], "tags": ["a"], "n": 1}, {"embedding": [3, 4], "tags": ["b", "c"], "n": 2}]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(ivfkit.read_metadata(path)) == ["n"]
    with pytest.raises(ValueError, match=r"'tags'.*list"):
        ivfkit.read_metadata(path, "tags")
