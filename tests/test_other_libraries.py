"""Faiss, and scikit-learn's users of a neighbours graph."""

import contextlib

import faiss
import numpy as np
import pytest
from sklearn import cluster, manifold, neighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import ivfkit
from ivfkit import KNeighborsTransformer
from tests.reference import X, assert_exact_both_ways, assert_nearest, assert_same, blobs, cells_of

IDS = np.arange(1000) * 7 + 2**40


@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_a_round_trip_through_faiss(device, metric):
    index = ivfkit.build(X, IDS, metric=metric, device=device)
    theirs = faiss.deserialize_index(faiss.serialize_index(index.to_faiss()))
    theirs.nprobe = 4
    np.testing.assert_array_equal(theirs.search(X[:30], 5)[1], index.search(X[:30], 5, nprobe=4).ids)
    assert_same(ivfkit.from_faiss(theirs, device=device).search(X[:30], nprobe=4), index.search(X[:30], nprobe=4))


@pytest.mark.parametrize("description", ["IVF20,Flat", "IDMap,IVF20,Flat"])
def test_rows_that_faiss_filed_by_inner_product_are_refiled(description):
    theirs = faiss.index_factory(16, description, faiss.METRIC_INNER_PRODUCT)
    theirs.train(X)
    theirs.add_with_ids(X, IDS)
    index = ivfkit.from_faiss(theirs)
    assert index.metric == "ip"
    assert_nearest(cells_of(index, IDS), X, index.centroids)
    assert_exact_both_ways(index, X[:9], X, 10, IDS)


@pytest.mark.parametrize(
    "description",
    [
        "Flat",
        "IDMap,Flat",
        "IDMap2,HNSW16",
        "HNSW16",
        "IVF16,PQ8x4,RFlat",
        "L2norm,IVF16,Flat",
        "IVF16,SQfp16",
        "SQfp16",
    ],
)
def test_every_faiss_index_that_keeps_whole_rows(tmp_path, description):
    theirs, ids = faiss.index_factory(16, description), IDS if "IDMap" in description else np.arange(1000)
    theirs.train(X)
    theirs.add_with_ids(X, ids) if "IDMap" in description else theirs.add(X)
    faiss.write_index(theirs, str(tmp_path / "old"))
    expected = X / np.linalg.norm(X, axis=1, keepdims=True) if "L2norm" in description else X
    for index in map(ivfkit.from_faiss, (theirs, tmp_path / "old")):
        np.testing.assert_allclose(index.get(ids), expected, atol=4e-3 if "fp16" in description else 1e-6)
        assert (index.metric == "cosine", index.nlist == 16) == ("L2norm" in description, "IVF" in description)
    with pytest.raises(ValueError, match="ivfkit import"):
        ivfkit.load(tmp_path / "old")


def test_an_id_map_that_faiss_has_put_out_of_step_is_refused():
    theirs = faiss.index_factory(16, "IDMap,IVF16,Flat")
    theirs.train(X)
    theirs.add_with_ids(X, IDS)
    with contextlib.suppress(RuntimeError):  # Some versions notice, once the rows are gone.
        theirs.remove_ids(IDS[:1])
    with pytest.raises(ValueError, match="remove_ids"):
        ivfkit.from_faiss(theirs)


def test_cosine_goes_to_faiss_as_unit_rows_and_the_rest_is_refused():
    index = ivfkit.build(X, metric="cosine")
    np.testing.assert_array_equal(index.to_faiss().search(X[:30], 3)[1], index.search(X[:30], 3, nprobe=1).ids)
    for description, message in (
        ("PCA8,Flat", "transformed"),
        ("IVF4,PQ4", "whole rows"),
        ("IVF4,Flat", "not trained"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ivfkit.from_faiss(faiss.index_factory(16, description))
    with pytest.raises(ValueError, match="integer ids"):
        ivfkit.build(X[:2], ["a", "b"]).to_faiss()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [KNeighborsTransformer, ivfkit.RadiusNeighborsTransformer])
def test_a_transformer_passes_scikit_learns_checks(kind):
    assert {check["status"] for check in check_estimator(kind())} <= {"passed", "skipped"}


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_is_scikit_learns(device, mode, metric):
    rows = X[:200].astype(float) + (metric == "euclidean") * 1e9
    ours = KNeighborsTransformer(4, mode=mode, metric=metric, device=device).fit(rows)
    theirs = neighbors.KNeighborsTransformer(n_neighbors=4, mode=mode, metric=metric).fit(X[:200])
    graph, expected = ours.transform(rows), theirs.transform(X[:200])
    np.testing.assert_array_equal(graph.indices, expected.indices)
    np.testing.assert_allclose(graph.data, expected.data, atol=1e-5)
    np.testing.assert_array_equal(ours.kneighbors()[1], theirs.kneighbors()[1])


def test_the_graph_feeds_scikit_learn():
    rows = blobs(300, 10, 3, spread=1.7)
    for model in (
        cluster.DBSCAN(eps=2.6, metric="precomputed"),
        cluster.SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0),
    ):
        graphs = (KNeighborsTransformer(20), neighbors.KNeighborsTransformer(n_neighbors=20))
        ours, theirs = (make_pipeline(graph, model).fit_predict(rows) for graph in graphs)
        assert (ours == theirs).all() and len(set(ours)) >= 3
    for model in (
        manifold.TSNE(metric="precomputed", init="random", perplexity=5, max_iter=300, random_state=0),
        manifold.Isomap(metric="precomputed", n_neighbors=20),
    ):
        embedding = make_pipeline(KNeighborsTransformer(20), model).fit_transform(X[:300, :2])
        assert manifold.trustworthiness(X[:300, :2], embedding) > 0.9
