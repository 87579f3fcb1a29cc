"""Near copies, against the groups that brute force finds."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

import ivfkit
from ivfkit import backend as backends
from ivfkit.cli.demo import clustered_rows
from ivfkit.curation import joining
from tests.reference import METRICS, X, assert_same, blobs, normal

THRESHOLDS = {"l2": 0.9, "cosine": 0.004, "ip": 0.996}


def planted(count, dim=12):
    """Pairs, a crowd, a crowd that only touches it, and a chain."""
    rows = clustered_rows(count, dim) / 2
    rows[: count // 4] = rows[count // 4 : 2 * (count // 4)] + normal(count // 4, dim) / 4
    rows[-300:-100] = rows[-1] + normal(200, dim) / 50 + np.repeat([0, 0.25], 100)[:, None]
    rows[-100:-50] = rows[-2] + np.arange(50)[:, None] * np.eye(dim)[0] * 0.9
    return np.random.default_rng(0).permutation(rows)


def true_groups(rows, metric):
    """Also the pairs. Distances are those of a search of every row."""
    index = ivfkit.build(rows, nlist=1, metric=metric, device="cpu")
    offsets, _, ids = index.search_radius(rows, THRESHOLDS[metric])
    groups = connected_components(csr_matrix((np.ones(len(ids)), ids, offsets), (len(rows),) * 2), directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups], np.arange(len(rows)).repeat(np.diff(offsets)), ids


@pytest.mark.parametrize("metric", METRICS)
def test_groups_are_true_and_reach_the_recall(metric):
    rows = planted(8000)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True) if metric == "ip" else rows
    truth, left, right = true_groups(rows, metric)
    assert (truth != np.arange(8000)).sum() > 1000
    assert_same([ivfkit.find_duplicates(rows, THRESHOLDS[metric], metric=metric, recall=1)], [truth])
    is_lone_pair = (np.bincount(truth)[truth[left]] == 2) & (left != right)
    for recall in (0.99, 0.9):
        labels = ivfkit.find_duplicates(rows, THRESHOLDS[metric], metric=metric, recall=recall)
        assert (truth[labels] == truth).all() and (labels[labels] == labels).all() and (labels <= np.arange(8000)).all()
        assert (labels[left] == labels[right])[is_lone_pair].mean() >= recall - 0.01


@pytest.mark.parametrize(("count", "recall"), [(500, 1), (2000, 0.9)])
def test_a_gpu_gives_the_same_groups(cupy, count, recall):
    rows = planted(count, 4)
    labels = ivfkit.find_duplicates(cupy.asarray(rows), 0.01, metric="l2", recall=recall, device="cuda")
    assert_same([labels.get()], [ivfkit.find_duplicates(rows, 0.01, metric="l2", recall=recall)])


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_crowd_costs_its_rows_and_not_its_pairs(monkeypatch, noise):
    rows, results, neighbours = normal(40_000, 32), [], joining.Joining._neighbours
    rows[1::2] = rows[1] + noise * normal(20_000, 32, 1)
    monkeypatch.setattr(
        joining.Joining, "_neighbours", lambda *given: results.append(neighbours(*given)) or results[-1]
    )
    labels = ivfkit.find_duplicates(rows, 0.01)
    assert (labels[1::2] == 1).all() and (labels[::2] == np.arange(0, 40_000, 2)).all()
    assert sum(int((found >= 0).sum()) for found in results) < 200_000


def test_a_large_map_is_not_read_into_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("ivfkit.curation.duplicates._MOST_MAPPED_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(backends.select("cpu"), "scratch_bytes", 1 << 20)
    rows = blobs(60_000, 256, 300)
    rows[-300:] = rows[7]
    np.save(tmp_path / "rows.npy", rows)
    ivfkit.find_duplicates(np.load(tmp_path / "rows.npy", "r")[-2500:], 1, metric="l2")
    tracemalloc.start()
    labels = ivfkit.find_duplicates(np.load(tmp_path / "rows.npy", "r"), 1, metric="l2")
    assert tracemalloc.get_traced_memory()[1] < 0.6 * rows.nbytes
    tracemalloc.stop()
    assert labels.tolist() == [*range(59_700), *[7] * 300]


def test_small_and_bad_input():
    assert ivfkit.find_duplicates(X[:0], 0.1).tolist() == []
    assert ivfkit.find_duplicates([[1, 0], [0, 0], [2, 0], [0, 0]], 0).tolist() == [0, 1, 0, 3]
    assert not ivfkit.find_duplicates(np.ones((3000, 3)), 0, metric="l2").any()
    for threshold, message in ((0.95, "give 1 - 0.95 = 0.05"), (-1, "negative"), (np.nan, "NaN")):
        with pytest.raises(ValueError, match=message):
            ivfkit.find_duplicates(X, threshold)


@pytest.mark.parametrize("bits", [8, 1])
@pytest.mark.parametrize("depth", [2, 12, 150])
def test_a_radius_search_for_a_recall(bits, depth):
    queries, rows = np.split(clustered_rows(20_600, 24), [600])
    index = ivfkit.build(rows, bits=bits)
    radius = float(np.median(index.search_exact(queries, depth).distances[:, -1]))
    truth, found = index.search_radius(queries, radius), index.search_radius(queries, radius, recall=0.95)
    assert found.distances.max() <= radius and 0.94 <= len(found.ids) / len(truth.ids) < 1
    assert_same(
        index.search_radius(queries[0], radius, recall=0.95)[1:], [each[: found.offsets[1]] for each in found[1:]]
    )
    best, counts = index.search_radius(queries, radius, max_results=3), np.diff(truth.offsets)
    assert best.ids.tolist() == [
        each
        for start, count in zip(truth.offsets, counts, strict=False)
        for each in truth.ids[start : start + min(count, 3)]
    ]
