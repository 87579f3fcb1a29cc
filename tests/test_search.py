"""Searches on awkward data, each with its right value."""

import multiprocessing
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ivfkit
from ivfkit import backend as backends
from ivfkit.search import searcher
from tests.reference import (
    METRICS,
    X,
    assert_exact_both_ways,
    assert_same,
    assert_true_neighbours,
    blobs,
    filled,
    normal,
)

pytestmark = pytest.mark.filterwarnings("ignore:nlist .* leaves")


def both_ways(index, queries, k, **options):
    found = index.search(queries, k, nprobe=index.nlist, **options)
    assert_same(index.search_exact(queries, k, **options), found)
    return found


def test_far_from_the_origin_alone_and_in_a_batch(device, scale):
    rows = np.float32([[1e4, 1e4], [1e4 + 1, 1e4], [1e4 + 3, 1e4]])
    index = ivfkit.build(rows, device=device)
    for repeats in (1, scale(70_000, 300)):
        distances, ids = both_ways(index, np.tile(rows[1], (repeats, 1)), 3)
        assert (ids == [1, 0, 2]).all() and (distances == [0, 1, 4]).all()


@pytest.mark.parametrize("dim", [16, 40])
def test_two_groups_that_centring_cannot_help(device, dim):
    rows = np.vstack([normal(1000, dim) + 1e4, normal(1000, dim) - 1e4])
    assert_exact_both_ways(ivfkit.build(rows, device=device), rows[::50] + np.float32(0.25), rows, 10)


def test_places_on_the_earth_in_metres(device):
    rows = blobs(3000, 3, 20, spread=1e5)
    rows *= 6_371_000 / np.linalg.norm(rows, axis=1, keepdims=True)
    index = ivfkit.build(rows[50:], device=device)
    assert_exact_both_ways(index, rows[:50], rows[50:], 10)
    assert index.search_exact(rows[:50]).rows_scanned.mean() < 0.15 * len(index)


@pytest.mark.parametrize(("dtype", "value", "expected"), [(np.float16, 100, 1_280_000), (np.uint8, 255, 8_323_200)])
def test_narrow_types_do_not_overflow(device, dtype, value, expected):
    rows = np.array([[0] * 128, [value] * 128], dtype)
    assert both_ways(ivfkit.build(rows, device=device), rows[0], 2).distances.tolist() == [[0, expected]]


@pytest.mark.parametrize("factor", [1e5, 1e-6, 1e15, 1e-14])
def test_scale_does_not_change_the_ids(device, factor):
    rows = X * np.float32(factor)
    expected = ivfkit.build(X, device="cpu").search_exact(X[:20]).ids
    np.testing.assert_array_equal(both_ways(ivfkit.build(rows, device=device), rows[:20], 10).ids, expected)


@pytest.mark.parametrize("dim", [2, 40])
def test_zero_vectors_under_cosine(device, dim):
    rows = np.pad(np.float32([[0, 0], [1, 0], [-1, 0]]), ((0, 0), (0, dim - 2)))
    index = filled(rows[[2, 1]], rows, metric="cosine", device=device)
    distances, ids = both_ways(index, rows[[1, 0]], 3)
    assert ids.tolist() == [[1, 0, 2], [0, 1, 2]] and distances.tolist() == [[0, 1, 2], [1, 1, 1]]
    assert index.cell_sizes.tolist() == [2, 1]
    assert index.search_exact(rows[1], 2).ids.tolist() == [[1, 0]]


def test_small_cells_still_give_k_results(device):
    ids = ivfkit.build(X, nlist=50, device=device).search(X[:20], 100, nprobe=1).ids
    assert (ids >= 0).all() and all(len(set(row)) == 100 for row in ids.tolist())


@pytest.mark.parametrize("metric", METRICS)
def test_too_few_rows_no_queries_and_an_empty_index(device, metric):
    index = ivfkit.build(X[:5], metric=metric, device=device)
    assert_exact_both_ways(index, X[:3], X[:5], 8)
    assert_true_neighbours(index.search(X[:3], 8), X[:3], X[:5], metric)
    assert index.search(X[:0], 8).ids.shape == index.search([], 8).distances.shape == (0, 8)
    assert index.search_radius(X[:0], 1).offsets.tolist() == [0]
    empty = ivfkit.IVFIndex(X[:4], metric=metric, device=device)
    assert_exact_both_ways(empty, X[:3], X[:0], 8)
    assert (empty.search(X[:3]).ids == -1).all() and empty.search_radius(X[:3], 1).offsets.tolist() == [0] * 4
    assert empty.tune().recall.tolist() == [1]


def test_large_k_and_nprobe(device, scale):
    rows = normal(scale(6000, 1500), 8)
    index = filled(rows[: len(rows) // 2], rows, device=device)
    assert_exact_both_ways(index, rows[:3], rows, len(rows) * 5 // 6)
    assert_true_neighbours(index.search(rows[:3], 5, nprobe=index.nlist - 1), rows[:3], rows)


@pytest.mark.parametrize("dim", [16, 48])
def test_ties_go_to_the_lowest_ids(device, dim):
    rows = np.vstack([normal(500, dim), np.tile(normal(1, dim, 1), (3000, 1))])
    ids = np.random.default_rng(0).permutation(len(rows))
    index = ivfkit.build(rows, ids, nlist=8, device=device)
    for k in (1, 3, 100):
        assert both_ways(index, rows[-1], k).ids[0].tolist() == sorted(ids[500:])[:k]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [1, 3, 15, 17, 100, 1536, 4097])
def test_odd_widths(device, dim, metric):
    rows = normal(257, dim)
    assert_exact_both_ways(filled(rows[:6], rows, metric=metric, device=device), normal(5, dim, 1), rows, 10)


def test_the_widest_rows_at_the_largest_magnitude(device):
    rows = np.sign(normal(6, 65_536)) * np.float32(1e16)
    rows[1] = -rows[0]
    assert_exact_both_ways(filled(rows[:1], rows, device=device), rows[:2], rows, 6)


@pytest.mark.parametrize("k", [96, 97, 2304, 2305, 4000])
def test_each_way_that_cuda_selects(device, k):
    """The first cut stops rising at 96, and the pool leaves shared memory after 2,304."""
    rows = normal(9000, 12)
    index = filled(rows[:5], rows, device=device)
    assert_same(assert_exact_both_ways(index, rows[:2] + 1, rows, k), index.to("cpu").search_exact(rows[:2] + 1, k))
    assert_same(index.search(rows[:2], k, nprobe=4), index.to("cpu").search(rows[:2], k, nprobe=4))


def test_one_long_cell(device, scale):
    rows = normal(scale(50_000, 5000), 40)
    assert_exact_both_ways(filled(rows[:1], rows, device=device), normal(37, 40, 1), rows, 20)


@pytest.mark.optin
def test_past_two_to_the_31_elements(device, scale):
    if scale(False, True):
        pytest.skip("too large for the emulator")
    rows = np.zeros((2**24 + 1, 128), np.uint8)
    rows[:, :4] = np.arange(len(rows), dtype="<u4").view(np.uint8).reshape(-1, 4)
    distances, ids = both_ways(filled(rows[:: 2**20], rows, device=device), rows[-1], 1)
    assert (ids.item(), distances.item()) == (2**24, 0)


def test_little_scratch_changes_no_answer(device, request):
    def answers():
        index, queries = ivfkit.build(X, device=device), normal(150, 16, 1)
        searches = (
            index.search(queries, nprobe=index.nlist),
            index.search(queries, 90, nprobe=1),
            index.search_exact(queries),
        )
        return [
            index.centroids,
            *(part for found in searches for part in found),
            *index.search_radius(queries[:30], 30),
        ]

    expected = answers()
    request.getfixturevalue("little_scratch")
    assert_same(answers(), expected)


@pytest.mark.parametrize("effort", [{"nprobe": 25}, {"recall": 1}])
def test_a_huge_batch_stays_within_the_scratch_budget(monkeypatch, effort):
    index, queries = ivfkit.build(X, nlist=25, device="cpu"), np.tile(normal(100, 16, 1), (2000, 1))
    expected = index.search(queries[:100], 1, **effort).ids
    monkeypatch.setattr(backends.select("cpu"), "scratch_bytes", 1 << 20)
    tracemalloc.start()
    found = index.search(queries, 1, **effort)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.ids.reshape(2000, 100, 1) == expected).all()
    assert peak < 20 * len(queries) + (3 << 20)


def test_filters_of_every_size(device):
    index = ivfkit.build(X, nlist=50, device=device)
    for allowed in (np.arange(0, 1000, 50), np.array([3, 4]), np.arange(0)):
        assert_exact_both_ways(index, X[:9], X[allowed], 10, allowed, allowed)
        assert_true_neighbours(index.search(X[:9], allow=set(allowed.tolist())), X[:9], X[allowed], ids=allowed)
        offsets, _, ids = index.search_radius(X[:9], np.inf, allow=allowed)
        assert (np.diff(offsets) == len(allowed)).all() and set(ids) == set(allowed)
    assert (index.search(X[:9], nprobe=1, allow=range(0, 1000, 50)).ids % 50 == 0).all()
    with pytest.raises(ValueError, match="pass ids"):
        index.search(X[:9], allow=np.ones(1000, bool))


def test_a_selection_names_ids_across_changes(device):
    index = ivfkit.build(X, device=device)
    selection = index.select([1, 2, 3, 5000])

    def matches():
        return set(index.search(X[0], 5, allow=selection).ids[0]) - {-1}

    assert matches() == {1, 2, 3}
    index.remove([2])
    index.add(X[:2], [5000, 6000])
    assert matches() == {1, 3, 5000}
    index.retrain(4)
    assert matches() == {1, 3, 5000}
    with pytest.raises(ValueError, match="another index"):
        index.to(device).search(X[0], allow=selection)


def test_a_result_is_a_pair_with_names():
    found = pickle.loads(pickle.dumps(ivfkit.build(X).search(X[0], np.int64(3), nprobe=np.int64(99))))
    distances, ids = found
    assert found.distances is distances and found.ids is ids and ids.shape == (1, 3)
    assert found.rows_scanned.tolist() == [1000]


def _search_in_child(index, queries, results):
    index.add(queries)
    results.put(index.search(queries, 1, nprobe=4).distances.max())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_cpu_backend_works_after_fork():
    index, queries = ivfkit.build(normal(20_000, 32)), normal(5000, 32, 1)
    index.search(queries, nprobe=4)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_search_in_child, args=(index, queries, results), daemon=True)
    child.start()
    assert results.get(timeout=60) == 0


@pytest.mark.optin
def test_the_published_neighbours_of_texmex(device):
    if "IVFKIT_SIFTSMALL" not in os.environ:
        pytest.skip("set IVFKIT_SIFTSMALL to a folder that holds TEXMEX's siftsmall files")
    names = ("base.fvecs", "query.fvecs", "groundtruth.ivecs")
    base, queries, truth = (
        ivfkit.read_vectors(Path(os.environ["IVFKIT_SIFTSMALL"], f"siftsmall_{n}"))[0] for n in names
    )
    index, on_cpu = (ivfkit.build(base, device=where) for where in (device, "cpu"))
    found = assert_exact_both_ways(index, queries, base, 100)
    np.testing.assert_array_equal(found.distances, ((base[truth] - queries[:, None]) ** 2).sum(axis=2))
    ties = np.diff(found.distances, prepend=-1) == 0
    tied = ties | np.column_stack([ties[:, 1:], np.ones(len(ties), bool)])  # The last may tie with the 101st.
    np.testing.assert_array_equal(found.ids[~tied], truth[~tied])
    assert_same([index.centroids, *index.search(queries)], [on_cpu.centroids, *on_cpu.search(queries)])
    models = [ivfkit.KMeans(100, random_state=0, device=where).fit(base) for where in (device, "cpu")]
    assert_same(*([model.cluster_centers_, model.labels_, model.objectives_] for model in models))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [300, 4000])
def test_repeating_a_small_search_takes_a_shortcut_to_the_same_answer(monkeypatch, metric, count):
    index, queries = ivfkit.build(normal(count, 9), map(str, range(count)), metric=metric), normal(3, 9, 1)
    for arguments in ({}, {"nprobe": 2}, {"recall": 0.8}, {"nprobe": 1000}):
        expected = [index.search(batch.tolist(), **arguments) for batch in (queries, queries[0])]
        for _ in range(2):
            index.search(queries, **arguments)
        with monkeypatch.context() as patch:
            patch.delattr(searcher, "search")
            for batch, slow in zip((queries, queries[0]), expected, strict=True):
                found = index.search(batch, **arguments)
                assert_same((*found, found.rows_scanned), (*slow, slow.rows_scanned))
    for odd in (queries.astype(float), np.asfortranarray(queries), queries.astype(">f4")):
        assert_same(index.search(odd), index.search(queries))
    assert index.search(queries[:0]).ids.shape == (0, 10)
    for bad, message in ((queries * np.nan, "NaN"), (queries[:, :8].copy(), "9 dimensions"), (queries[None], "shape")):
        with pytest.raises(ValueError, match=message):
            index.search(bad)
    with pytest.raises((TypeError, ValueError), match="k"):
        index.search(queries, 10.0)
    index.remove(first := index.search(queries).ids[0, 0])
    assert first not in index.search(queries).ids
