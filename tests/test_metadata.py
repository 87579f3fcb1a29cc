"""Columns and filters, against plain Python."""

import datetime
import operator
import pickle
import random
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ivfkit
from bench import kinds
from ivfkit.cli.demo import clustered_rows
from ivfkit.index import folder_state
from tests.reference import X, assert_same, filled, normal

DAY = datetime.datetime(2020, 1, 1)
VALUES = {
    "small": [-3, 0, 1, 2, 127, -128, 40_000],
    "mixed": [1, 2, 2**40, 0.5, -0.0, float("inf"), 2.0],
    "huge": [2**53, 2**53 + 1, -(2**63) + 1, 2**63 - 1, 7],
    "flag": [True, False],
    "text": ["", "a", "A", "b'; DROP TABLE records; --", "é\0", *map(str, range(60))],
    "day": [DAY + datetime.timedelta(days=n, microseconds=n) for n in (-200_000, -1, 0, 1, 10**6)],
}
_NUMBERS = [*VALUES["small"], *VALUES["mixed"], *VALUES["huge"], float(2**53), 10**400, -1e30, 1.5]
ASKED = VALUES | dict.fromkeys(["small", "mixed", "huge"], _NUMBERS)
ORDERINGS = {"$eq": operator.eq, "$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def holds(where, row):
    def passes(value, name, operand):
        if name in ("$ne", "$nin"):
            return not passes(value, {"$ne": "$eq", "$nin": "$in"}[name], operand)
        return value is not None and (value in operand if name == "$in" else ORDERINGS[name](value, operand))

    def entry(key, asked):
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(holds(part, row) for part in asked)
        return all(
            passes(row.get(key), *pair) for pair in (asked if isinstance(asked, dict) else {"$eq": asked}).items()
        )

    return all(entry(*pair) for pair in where.items())


class Model:
    def __init__(self, seed):
        self.random, self.rows, self.columns = random.Random(seed), {}, []

    def where(self, depth=0):
        pick = self.random.choice
        if depth < 2 and self.random.random() < 0.3:
            return {pick(["$and", "$or"]): [self.where(depth + 1) for _ in range(pick([1, 2, 3]))]}
        where = {}
        for column in self.random.sample(self.columns, min(pick([1, 1, 2]), len(self.columns))):
            name, asked = pick([*ORDERINGS, "$ne", "$in", "$nin", None]), ASKED[column]
            operand = self.random.choices(asked, k=pick([0, 2, 50])) if name in ("$in", "$nin") else pick(asked)
            where[column] = {name: operand} if name else operand
        return where

    def metadata(self, count):
        names = self.random.sample(list(VALUES), self.random.randint(1, 3))
        self.columns += [name for name in names if name not in self.columns]
        pools = {name: [None, *self.random.choices(VALUES[name], k=self.random.choice([1, 40]))] for name in names}
        return {name: self.random.choices(pool, k=count) for name, pool in pools.items()}

    def matching(self, where):
        return sorted(each for each, row in self.rows.items() if holds(where, row))

    def change(self, index):
        kind = self.random.choice(["upsert", "upsert", "replace", "update", "remove"]) if self.rows else "upsert"
        ids = self.random.sample(
            list(self.rows) if kind == "update" else range(900),
            self.random.choice([1, 5, 200]) % (len(self.rows) + 201 * (kind != "update")),
        )
        where = self.where() if kind in ("replace", "remove") else None
        gone = self.matching(where) if where else []
        if kind == "remove":
            assert index.remove(where=where) == len(gone)
            ids, metadata = [], {}
        elif kind == "update":
            index.update_metadata(ids, metadata := self.metadata(len(ids))) if ids else (metadata := {})
        else:
            index.upsert(X[ids], ids, metadata=(metadata := self.metadata(len(ids))), replace=where)
        written = {
            each: self.rows.get(each, {}) | {name: values[n] for name, values in metadata.items()}
            for n, each in enumerate(ids)
        }
        self.rows = {each: row for each, row in self.rows.items() if each not in gone} | written

    def check(self, index, filters=4):
        ids = sorted(self.rows)
        assert index.ids.tolist() == ids
        for name, values in index.metadata(ids).items():
            assert [None if each != each else each for each in values.tolist()] == [
                self.rows[each].get(name) for each in ids
            ]
        wheres = [self.where() for _ in range(filters)]
        found = index.search(X[:filters], 7, where=wheres)
        for query, where, *own in zip(X, wheres, *found, strict=False):
            assert_same([each[None] for each in own], index.search_exact(query, 7, allow=self.matching(where)))
            assert sorted(index.search_radius(query, 1e9, where=where).ids.tolist()) == self.matching(where)


@pytest.mark.parametrize("seed", range(3))
def test_filters_and_changes_follow_a_model(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(folder_state, "_MOST_CHANGES", 5)
    ivfkit.IVFIndex(X[:7], bits=(8, 1)[seed % 2]).save(tmp_path / "folder", folder=True)
    model, index = Model(seed), ivfkit.open(tmp_path / "folder", "a")
    twin, in_memory, reader = Model(seed), ivfkit.load(tmp_path / "folder"), ivfkit.open(tmp_path / "folder")
    for step in range(50):
        for each, changed in ((model, index), (twin, in_memory)):
            each.change(changed)
            each.check(changed)
        if step % 7 == 3:
            reader.refresh()
            in_memory.save(tmp_path / "file")
            for other in (reader, ivfkit.load(tmp_path / "folder")):
                model.check(other)
            twin.check(ivfkit.open(tmp_path / "file"))
            in_memory = pickle.loads(pickle.dumps(in_memory)) if step % 2 else ivfkit.load(tmp_path / "file")


def test_the_model_on_cuda():
    model, index = Model(9), ivfkit.IVFIndex(X[:3], device="cuda")
    for step in range(8):
        model.change(index)
        if step % 4 == 3:
            model.check(index, 2)


@pytest.mark.parametrize("bits", [8, 1])
@pytest.mark.parametrize("is_related", [False, True])
def test_each_query_gets_its_recall_under_its_own_filter(bits, is_related):
    queries, rows = np.split(clustered_rows(40_240, 32), [240])
    value = np.argsort(np.argsort(rows[:, 0])) if is_related else np.random.default_rng(0).permutation(40_000)
    index = ivfkit.build(rows, metadata={"value": value}, bits=bits)
    for share in (0.001, 0.12, 0.5, 0.9):
        lows = np.random.default_rng(1).integers(40_000 * (1 - share), size=240)
        wheres = [{"value": {"$gte": low, "$lt": low + 40_000 * share}} for low in lows]
        found, truth = index.search(queries, where=wheres), index.search_exact(queries, where=wheres)
        assert ((value[found.ids] >= lows[:, None]) & (value[found.ids] < lows[:, None] + 40_000 * share)).all()
        assert kinds.recall_of(index, found, truth) >= 0.94
        assert_same(index.search(queries[7], where=wheres[7]), [each[7:8] for each in found])


def test_a_selection_by_filter_follows_changes_and_joins_other_filters():
    index, where = ivfkit.IVFIndex(dim=16), {"tag": {"$in": ["a"]}}
    assert index.search(X[0], 1, where=where).ids.item() == -1 and index.remove(where=where) == 0
    selection, both = index.select(where=where), index.select([0, 1, 3], where=where)
    where["tag"]["$in"].append("b")
    index.add(X[:4], metadata={"tag": list("abab"), "n": range(4)})
    index.update_metadata([1], {"tag": "a"})

    def found(**filters):
        return sorted(index.search_radius(X[0], 1e9, **filters).ids.tolist())

    assert (found(allow=selection), found(allow=both), found(allow=selection, where={"n": {"$gt": 0}})) == (
        [0, 1, 2],
        [0, 1],
        [1, 2],
    )
    assert found(allow=[2, 3], where={"tag": "b"}) == [3] and found(where={}) == [0, 1, 2, 3]
    radius = index.search_radius(X[:3], 1e9, where=[{"n": 2}, None, {"tag": "b"}], max_results=3)
    assert radius.offsets.tolist() == [0, 1, 4, 5] and radius.ids[[0, 1, 4]].tolist() == [2, 1, 3]


@pytest.mark.parametrize(
    "library",
    [
        lambda frame: frame,
        lambda frame: pytest.importorskip("polars").from_pandas(frame),
        pa.Table.from_pandas,
        lambda frame: dict(frame.items()),
    ],
)
def test_columns_from_any_table(library):
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int8"),
            "x": np.float32([0.1, np.nan, 2]),
            "tag": pd.Categorical(["a", None, "b"]),
            "ok": pd.array([True, False, None], "boolean"),
            "at": pd.to_datetime(["2020-01-01 02:00", None, "2021-01-01 00:00"]).tz_localize("Etc/GMT-2"),
        }
    )
    index = ivfkit.build(X[:3], metadata=library(frame))
    found = {name: values.tolist() for name, values in index.metadata([0, 1]).items()}
    assert found.pop("x")[0] == float(np.float32(0.1))
    assert found == {"n": [1, None], "tag": ["a", None], "ok": [True, False], "at": [DAY, None]}
    for moment in (
        "2020-01-01",
        "2020-01-01T01:00+01:00",
        "2020-01-01T00:00:00Z",
        DAY.date(),
        np.datetime64("2020"),
        frame["at"][0],
    ):
        assert index.search(X[2], 2, where={"at": moment}).ids.tolist() == [[0, -1]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"n": ["a", "b"]}, "holds integers, but strings"),
        ({"n": [1]}, "1 values for 2 rows"),
        ({"n": [True, False]}, "booleans were given"),
        ({"new": [1, "a"]}, "must be all"),
        ({"new": [[1], [2]]}, "list"),
        ({"new": [2**63, 1]}, "64 bits|2\\^63"),
        ({"new": np.array([1, 2], "M8[ns]")}, "microseconds"),
        ({"new": [pd.Timestamp(1), None]}, "microseconds"),
        ({"new": [datetime.date(2020, 1, 1), 5]}, "all datetimes"),
        ({"new": [1.5, True]}, "mixes booleans"),
        ({"new": {1, 2}}, "not a set"),
        ({"id": [0.5, 1]}, "would round"),
        ({"$or": [1, 2]}, "start with"),
        ([{"n": 1}, {"n": 2}], "dict of columns"),
    ],
)
def test_bad_columns_change_nothing(columns, message):
    index = ivfkit.build(X[:1], metadata={"n": [1], "id": [2**60 + 1]})
    with pytest.raises((ValueError, TypeError), match=message):
        index.add(X[:2], metadata=columns)
    assert len(index) == 1 and {name: values.tolist() for name, values in index.metadata([0]).items()} == {
        "n": [1],
        "id": [2**60 + 1],
    }


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"m": 1}, "no column 'm'"),
        ({"n": {"$like": 1}}, "not one of the operators"),
        ({"$not": {"n": 1}}, "keys must be"),
        ({"n": "1"}, "cannot be compared"),
        ({"n": True}, "cannot be compared"),
        ({"n": None}, "cannot be compared"),
        ({"n": float("nan")}, "cannot be compared"),
        ({"n": [1, 2]}, "use \\$in"),
        ({"n": {"$in": 1}}, "takes a list"),
        ({"n": {}}, "is empty"),
        ({"at": "yesterday"}, "cannot be compared"),
        ("n = 1", "must be a dict"),
        ([{"n": 1}] * 3, "3 filters for 2 queries|must be a dict"),
    ],
)
def test_bad_filters_are_named(where, message):
    index = ivfkit.build(X[:9], metadata={"n": range(9), "at": DAY})
    for call in (
        lambda: index.search(X[:2], where=where),
        lambda: index.remove(where=where),
        lambda: index.select(where=where),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("container", [list, lambda values: pd.Series(values, dtype=object)])
def test_dates_and_times_of_any_type_can_be_mixed(container):
    given = [datetime.date(2020, 1, 1), pd.Timestamp("2020-01-01 05:00+02:00"), np.datetime64("2021-01-01"), pd.NA]
    found = ivfkit.build(X[:4], metadata={"at": container(given)}).metadata(range(4))["at"]
    np.testing.assert_array_equal(found, np.array(["2020-01-01", "2020-01-01T03", "2021-01-01", "NaT"], "M8[us]"))


def test_an_empty_filter_removes_nothing():
    index = ivfkit.build(X[:9], metadata={"n": range(9)})
    for where in ({}, {"$and": []}, {"$or": [{"n": 1}, {}]}):
        for call in (
            lambda where=where: index.remove(where=where),
            lambda where=where: index.upsert(X[0], [0], replace=where),
        ):
            with pytest.raises(ValueError, match="empty filter"):
                call()
    assert len(index) == 9


def test_filters_past_the_limits_are_refused_at_once():
    index, endless, doubling = ivfkit.build(X[:9], metadata={"n": range(9)}), {}, {"n": 1}
    endless["$or"] = [endless]
    for _ in range(15):
        doubling = {"$and": [doubling] * 9}
    start = time.process_time()
    for where in (endless, doubling, {"n": {"$in": range(10**12)}}):
        with pytest.raises(ValueError, match="at most"):
            index.select(where=where)
    assert time.process_time() - start < 20


def test_updating_metadata_keeps_narrow_rows_narrow():
    index = filled(normal(3, 16), X.astype(np.float16))
    index.update_metadata([4], {"n": [1]})
    assert (
        index._state.storage.store.source.row_type.name == "FLOAT16"
        and (index.get([4]) == X[4].astype(np.float16)).all()
    )
    with pytest.raises(KeyError):
        index.update_metadata([4, 1000], {"n": [2, 2]})
    assert index.metadata([4, 5])["n"].tolist() == [1, None]


@pytest.mark.parametrize("ids", [[7, 8], ["a", "b"]])
def test_a_searchs_ids_can_be_passed_as_they_are(device, ids):
    index = ivfkit.build(X[:2], ids, metadata={"year": [2020, 2021], "score": [0.5, 1.5]}, device=device)
    found = index.search(X[:2], 3).ids
    assert index.metadata(found)["year"].tolist() == [[2020, 2021, None], [2021, 2020, None]]
    np.testing.assert_array_equal(index.metadata(found[1])["score"], [1.5, 0.5, np.nan])
