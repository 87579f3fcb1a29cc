"""Balanced clusters, sparse input and radius graphs."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import cluster, neighbors
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline

from ivfkit import KMeans, MiniBatchKMeans, RadiusNeighborsTransformer
from tests.reference import X, assert_nearest, assert_same, normal

both = pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
UNEVEN = normal(6000, 8) * np.repeat([0.5, 1], [2000, 4000])[:, None].astype(np.float32) + np.repeat(
    [4, 0], [2000, 4000]
)[:, None].astype(np.float32)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("weights", [None, np.repeat([3e-9, 1e-9], 3000)])
def test_balanced_clusters(metric, weights):
    plain, even = (
        KMeans(60, metric=metric, balanced=balanced, random_state=0).fit(UNEVEN, sample_weight=weights)
        for balanced in (False, True)
    )
    plain_sizes, sizes = (np.bincount(model.labels_, weights) for model in (plain, even))
    assert sizes.max() <= 2 * sizes.mean() < plain_sizes.max()
    assert_nearest(even.labels_, UNEVEN, even.cluster_centers_, metric)


def test_balancing_keeps_to_the_other_arguments(device):
    model = KMeans(12, init=UNEVEN[-12:], max_iter=6, balanced=True, random_state=0, device=device).fit(UNEVEN[::9])
    on_cpu = KMeans(**model.get_params() | {"device": "cpu"}).fit(UNEVEN[::9])
    assert model.n_iter_ == 6
    assert_same([model.cluster_centers_, model.labels_], [on_cpu.cluster_centers_, on_cpu.labels_])
    copies = np.vstack([np.zeros((500, 16)), X[:50]])
    assert KMeans(9, balanced=True, device=device).fit(copies).n_iter_ < 50


def topics():
    """Far wider than dense rows may be."""
    random = np.random.default_rng(0)
    columns = np.arange(600)[:, None] % 3 * 50_000 + random.integers(12, size=(600, 9))
    return sparse.csr_array((random.random(5400) + 1, columns.ravel(), np.arange(0, 5401, 9)), shape=(600, 200_000))


@both
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_sparse_rows(kind, metric):
    rows, given = topics(), topics()
    model = kind(3, metric=metric, n_init=5, random_state=0).fit(given)
    assert (given.indices == rows.indices).all() and len(set(zip(model.labels_, np.arange(600) % 3, strict=True))) == 3
    assert (model.predict(rows.tocoo()) == model.labels_).all() and model.predict(
        rows[:2].toarray()
    ).tolist() == model.labels_[:2].tolist()
    dense = rows[:5].toarray()
    if metric == "cosine":
        expected = 1 - dense @ model.cluster_centers_.T / np.linalg.norm(dense, axis=1, keepdims=True)
    else:
        expected = np.linalg.norm(dense[:, None] - model.cluster_centers_, axis=2)
    assert model.transform(rows[:5]) == pytest.approx(expected) and model.score(rows) == pytest.approx(-model.inertia_)


def test_sparse_batches_and_dense_models():
    stream = MiniBatchKMeans(3, init=topics()[:3].toarray(), random_state=0, n_init=1)
    for start in range(0, 600, 100):
        stream.partial_fit(topics()[start : start + 100])
    assert stream.n_steps_ == 6 and len(set(stream.predict(topics()[:3]))) == 3
    model = KMeans(5, random_state=0).fit(X)
    assert (model.predict(sparse.csr_matrix(X.astype(float))) == model.labels_).all()
    with pytest.raises(ValueError, match="dense"):
        KMeans(balanced=True).fit(topics())


def test_dbscan_on_a_radius_graph():
    rows = make_blobs(5000, 8, centers=5, random_state=0)[0]
    labels = make_pipeline(RadiusNeighborsTransformer(3), cluster.DBSCAN(3, metric="precomputed")).fit_predict(rows)
    assert labels.max() == 4 and (labels == cluster.DBSCAN(3).fit_predict(rows)).all()


@pytest.mark.parametrize(("metric", "radius"), [("euclidean", 3.5), ("sqeuclidean", 12), ("cosine", 0.4)])
@pytest.mark.parametrize("queries", [None, X[:50] + 0.1])
def test_a_radius_graph_is_scikit_learns(metric, radius, queries):
    ours, theirs = (
        kind(radius=radius, metric=metric).fit(X)
        for kind in (RadiusNeighborsTransformer, neighbors.RadiusNeighborsTransformer)
    )
    graph = ours.radius_neighbors_graph(queries, mode="distance")
    assert graph.nnz > 100 and abs(graph - theirs.radius_neighbors_graph(queries, mode="distance")).max() < 1e-4
    assert list(map(sorted, ours.radius_neighbors(queries)[1])) == list(
        map(sorted, theirs.radius_neighbors(queries)[1])
    )


def test_a_random_start_keeps_huge_outliers_apart(device):
    rows = normal(1000, 30)
    rows[:3] *= 1e8
    model = KMeans(8, init="random", n_init=1, random_state=0, device=device).fit(rows)
    assert len(set(model.labels_[:4])) == 4 and model.inertia_ < 31 * len(rows)
