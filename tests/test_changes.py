"""Adding, removing and retraining, against a dictionary."""

import copy
import gc
import pickle
import tempfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ivfkit
from tests.reference import METRICS, X, assert_exact_both_ways, assert_same, assert_true_neighbours, filled, normal

SEEDS = st.integers(0, 2**16)
NUMBERS = st.one_of(
    st.lists(st.integers(0, 60), max_size=20, unique=True),
    st.builds(lambda start, count: list(range(start, start + count)), st.integers(0, 400), st.integers(0, 500)),
)


class IndexAndDictionary(RuleBasedStateMachine):
    device = "cpu"

    @initialize(metric=st.sampled_from(METRICS), dim=st.sampled_from([3, 12]), strings=st.booleans())
    def start(self, metric, dim, strings):
        self.index, self.rows = ivfkit.IVFIndex(normal(5, dim), metric=metric, device=self.device), {}
        self.strings, self.largest = strings, -1
        self.selection = self.index.select(self.ids(range(0, 900, 3)))

    def ids(self, numbers):
        return [f"id {number}" for number in numbers] if self.strings else list(numbers)

    def remember(self, numbers, rows):
        self.rows.update(zip(numbers, rows, strict=True))
        self.largest = max([self.largest, *numbers])

    @rule(numbers=NUMBERS, seed=SEEDS)
    def add(self, numbers, seed):
        rows = normal(len(numbers), self.index.dim, seed)
        if self.rows.keys() & set(numbers):
            with pytest.raises(ValueError, match="already"):
                self.index.add(rows, self.ids(numbers))
        else:
            assert self.index.add(rows, self.ids(numbers)).tolist() == self.ids(numbers)
            self.remember(numbers, rows)

    @precondition(lambda self: not self.strings)
    @rule(count=st.integers(0, 50), seed=SEEDS)
    def add_with_automatic_ids(self, count, seed):
        rows, numbers = normal(count, self.index.dim, seed), range(self.largest + 1, self.largest + 1 + count)
        assert self.index.add(rows).tolist() == list(numbers)
        self.remember(numbers, rows)

    @rule(numbers=NUMBERS, seed=SEEDS)
    def upsert(self, numbers, seed):
        rows = normal(len(numbers), self.index.dim, seed) + seed % 3
        self.index.upsert(rows, self.ids(numbers))
        self.remember(numbers, rows)

    @rule(numbers=NUMBERS)
    def remove(self, numbers):
        assert self.index.remove(self.ids(numbers * 2)) == sum(self.rows.pop(n, None) is not None for n in numbers)
        assert not any(name in self.index for name in self.ids(numbers[:3]))

    @precondition(lambda self: self.rows)
    @rule(seed=SEEDS)
    def retrain(self, seed):
        self.index.retrain(seed=seed)

    @rule(how=st.sampled_from(["file", "pickle", "deepcopy", "cpu and back"]))
    def copy(self, how):
        if how == "file":
            with tempfile.TemporaryDirectory() as folder:
                self.index.save(Path(folder, "index"))
                self.index = ivfkit.load(Path(folder, "index"), device=self.device)
        elif how == "pickle":
            self.index = pickle.loads(pickle.dumps(self.index)).to(self.device)
        else:
            self.index = copy.deepcopy(self.index) if how == "deepcopy" else self.index.to("cpu").to(self.device)
        self.selection = self.index.select(self.ids(range(0, 900, 3)))

    @invariant()
    def agrees(self):
        index, queries, numbers = self.index, normal(3, self.index.dim, 99), np.array(list(self.rows), int)
        rows = np.array(list(self.rows.values()), np.float32).reshape(-1, index.dim)
        assert len(index) == len(rows) == index.cell_sizes.sum() == index.health().rows
        assert sorted(index.ids) == sorted(self.ids(numbers))
        assert index.get(self.ids(numbers)).tobytes() == rows.tobytes()
        for allow, kept in ((None, numbers >= 0), (self.selection, (numbers % 3 == 0) & (numbers < 900))):
            for distances, ids in (
                index.search_exact(queries, allow=allow),
                index.search(queries, nprobe=99, allow=allow),
            ):
                if ids.dtype == object:
                    ids = np.array([[-1 if name is None else int(name[3:]) for name in row] for row in ids])
                    ids = np.take_along_axis(ids, np.lexsort((ids, distances * (-1 if index.metric == "ip" else 1))), 1)
                assert_true_neighbours((distances, ids), queries, rows[kept], index.metric, numbers[kept])


def test_any_sequence_of_calls_matches_a_dictionary(device, scale):
    machine = type("Machine", (IndexAndDictionary,), {"device": device})
    run_state_machine_as_test(machine, settings=settings(max_examples=scale(60, 12), stateful_step_count=20))


@pytest.mark.parametrize(
    "ids", [[7, 7], [4, 2000], [1.7, 2000], [-1, 2000], [2**64 - 1, 2000], ["a", "b"], [2000, "a"], [2000]]
)
def test_bad_ids_add_nothing(device, ids):
    index = filled(X[:4], X[:5], device=device)
    for given in (ids, np.array(ids)):
        with pytest.raises(ValueError, match=r"ids?\b"):
            index.add(X[:2], given)
    assert index.add(X[0]).tolist() == [5] and len(index) == 6


def test_removing_one_row_leaves_the_other_ids(device):
    index = ivfkit.build(X, 5000 + np.arange(1000), device=device)
    assert index.remove(np.int64(5000)) == 1
    np.testing.assert_array_equal(index.search(X[1:], 1, nprobe=1).ids[:, 0], 5001 + np.arange(999))
    assert np.int64(5001) in index and not any(other in index for other in (5000, "5001", -1, None, 2**70, 1.5))
    with pytest.raises(KeyError, match="5000"):
        index.get([5000])


def test_string_ids_tie_in_the_order_they_were_added(device):
    names = ["z", "", "=1+1", "a\0", "\ud83d", "é"]
    index = pickle.loads(pickle.dumps(filled(X[:2], np.ones((6, 16)), names, device=device)))
    index.upsert(np.ones(16), "z")
    assert index.search(X[0], 7).ids.tolist() == [[*names, None]]
    with pytest.raises(ValueError, match="ids must be given"):
        index.add(X[0])


def test_the_largest_id(device):
    index = filled(X[:2], X[:1], [2**63 - 1], device=device)
    assert index.search(X[0], 2).ids.tolist() == [[2**63 - 1, -1]]
    with pytest.raises(ValueError, match="largest"):
        index.add(X[1])


def test_searches_see_a_change_wholly_or_not_at_all(device, scale):
    index, extra = ivfkit.build(X, device=device), np.repeat(X[:4], 5, axis=0)
    states = [index.search_exact(X[:4]).ids.tolist()]
    index.add(extra, range(1000, 1020))
    states.append(index.search_exact(X[:4]).ids.tolist())
    seen, done = [], threading.Event()

    def search():
        while not done.is_set():
            seen.append(index.search_exact(X[:4]).ids.tolist())

    threads = [threading.Thread(target=search) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for number in range(scale(150, 20)):
            index.remove(range(1000, 1020))
            index.add(extra, range(1000, 1020))
            if number == 10:
                index.retrain(5)
        assert all(thread.is_alive() for thread in threads)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen and all(result in states for result in seen)


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 1.5), (np.uint8, 0.7)])
def test_memory_stays_near_the_data_through_growth_and_churn(dtype, limit):
    rows, random = (20 * normal(80_000, 128) + 128).clip(0, 255).astype(dtype), np.random.default_rng(0)
    centroids = ivfkit.train_centroids(rows)
    assert_exact_both_ways(filled(centroids, rows[:500]), rows[:2], rows[:500], 1)
    seen = []

    def note():
        seen.append(tracemalloc.get_traced_memory()[0] / (4 * len(index) * index.dim))

    gc.collect()
    tracemalloc.start()
    try:
        index = ivfkit.IVFIndex(centroids)
        for batch in np.split(rows, 40):
            index.add(batch)
        note()
        for size in [300] * 60 + [20_000, 1, 5000]:
            chosen = random.choice(len(rows), size, replace=False)
            index.upsert(rows[chosen], chosen)
            del chosen
            note()
        index.remove(range(40_000))
        index.add(rows[:40_000])
        note()
        for start in range(0, 12_000, 400):
            index.remove(range(start, start + 400))
            note()
    finally:
        tracemalloc.stop()
    assert 0.85 * limit < min(seen) and max(seen) <= limit


def test_idle_selections_hold_no_old_state():
    rows = normal(20_000, 64)
    index, selections = ivfkit.build(rows), []
    index.search(rows[0], allow=[1]), index.upsert(rows[:1], [0])
    tracemalloc.start()
    for number in range(20):
        selections.append(index.select(range(number, number + 10)))
        assert index.search(rows[number], 1, allow=selections[-1]).ids.item() == number
        index.upsert(rows[:5000], range(5000))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.8 * rows.nbytes


@pytest.mark.parametrize("strings", [False, True])
def test_an_old_state_reads_as_it_did_whatever_follows(device, scale, strings):
    """Long enough for cells to move, for slots to be reclaimed and for a removed id to return."""
    name, random = str if strings else int, np.random.default_rng(0)
    rows = normal(scale(6000, 1500), 12)
    index, frozen = filled(rows[:9], rows, list(map(name, range(len(rows)))), metric="cosine", device=device), []

    def answers(view):
        found = (view.search_exact(rows[:4], k) for k in (1, 30))
        return [*(part for result in found for part in result), view.ids, view.get(view.ids), view.cell_sizes]

    for step in range(40):
        if step % 7 == 0:
            frozen.append((view := ivfkit.IVFIndex._from_state(index._state), answers(view)))
        ids = list(map(name, [0, 1, *random.choice(np.arange(2, len(rows)), 60, replace=False)]))
        index.remove(ids[::2])
        index.upsert(rows[:1] + normal(len(ids), 12, step) / 4, ids)
        if step == 20:
            index.retrain(5)
            del frozen[:2]  # Frees slots for reuse, while later states still need theirs.
    for view, expected in frozen:
        assert_same(answers(view), expected)
    assert_same(answers(index), answers(index.to(device)))


def test_replacing_one_id_many_times_keeps_lookups_short():
    rows = normal(200_000, 2)
    index, longest = filled(rows[:4], rows, device="cpu"), 0
    for step in range(6000):
        index.upsert(rows[step], [7])
        if step % 200 == 199:
            empty = np.flatnonzero(index._state.storage.filing.ledger.buckets == -1)
            longest = max(longest, np.diff(empty).max())
    assert longest < 6000  # Keeping every version would give about 15,000.
    np.testing.assert_array_equal(index.get(range(9)), rows[[*range(7), 5999, 8]])


def test_a_refused_batch_leaves_no_names():
    index, rows = ivfkit.build(X[:2], ["a", "b"]), X.copy()
    rows[-1] = np.nan
    for change in (index.add, index.upsert):
        with pytest.raises(ValueError, match="NaN"):
            change(rows, [f"row {number}" for number in range(len(rows))])
    assert list(map(len, index._state.id_map.names)) == [2, 2, 0]
