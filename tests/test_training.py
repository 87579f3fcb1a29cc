"""Centroids for an index."""

import numpy as np
import pytest

import ivfkit
from tests.reference import METRICS, X, blobs, filled, normal


def imbalance(centroids, rows):
    return filled(centroids, rows).health().imbalance


def test_tiny_collections(device):
    for count in (1, 5):
        assert ivfkit.build(X[:count], device=device).search(X[0], 1).ids.item() == 0
    with pytest.raises(ValueError, match=r"8 .* 5"):
        ivfkit.build(X[:5], nlist=8, device=device)
    with pytest.warns(UserWarning, match=r"nlist 100 .* 1000"):
        ivfkit.train_centroids(X[:, :2], 100, device=device)


@pytest.mark.parametrize("metric", METRICS)
def test_rows_that_are_all_alike(device, metric):
    for value in (0, 3):
        index = ivfkit.build(np.full((200, 4), value), metric=metric, device=device)
        assert index.search(np.ones(4), 3).ids.tolist() == [[0, 1, 2]] and np.isfinite(index.centroids).all()


def test_the_default_nlist_follows_the_row_count():
    assert [len(ivfkit.train_centroids(normal(count, 2))) for count in (100, 10_000, 90_000)] == [2, 100, 300]


def test_a_collection_sorted_by_topic(device, scale):
    rows = blobs(scale(100_000, 12_000), 8, 10)
    by_topic = rows[np.argsort(np.arange(len(rows)) % 10, kind="stable")]
    sorted_, shuffled = (
        imbalance(ivfkit.train_centroids(given, 10, device=device), rows) for given in (by_topic, rows)
    )
    assert sorted_ <= 1.5 * shuffled


def test_outliers_and_copies_leave_the_cells_even():
    rows = normal(20_000, 16)
    outliers, copies = 1e5 * normal(200, 16, 1), np.zeros((10_000, 16), np.float32)
    assert imbalance(ivfkit.train_centroids(rows), rows) < 1.1
    assert imbalance(ivfkit.train_centroids(np.vstack([rows, outliers])), rows) < 1.15
    assert (filled(ivfkit.train_centroids(np.vstack([rows, copies])), rows).cell_sizes == 0).sum() <= 2


def test_one_seed_gives_one_result_on_each_device():
    rows = normal(5200, 36)
    centroids = ivfkit.train_centroids(rows, 130, seed=1)
    np.testing.assert_array_equal(ivfkit.train_centroids(rows, 130, seed=1, device="cuda"), centroids)
    assert not np.array_equal(ivfkit.train_centroids(rows, 130, seed=2), centroids)
