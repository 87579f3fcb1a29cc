"""Each library call beside its nearest equivalent in Faiss or scikit-learn."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import faiss
import numpy as np
from sklearn import cluster, neighbors

import ivfkit
from bench import peers
from bench.measure import Side
from bench.sweep.points import NPROBE, Point
from ivfkit.training.cells import default_nlist

_CLUSTERS, _ROUNDS = 64, 10
_MOST_BRUTE_FORCE_PRODUCTS = 5 * 10**10
_LARGEST_GRAPH = 10_000


class Match(NamedTuple):
    ours: Side
    peer: str = ""
    theirs: Side | None = None  # None where neither peer has such a call.


class Call(NamedTuple):
    factors: tuple[str, ...]
    prepare: Callable[[Point], Match | None]  # None where the call does not apply.


CALLS: dict[str, Call] = {}
STORED = ("rows", "dim", "metric")
BUILT = (*STORED, "dtype")
BATCHED = (*BUILT, "batch")
SEARCHED = (*BATCHED, "k")


def call(name: str, factors: tuple[str, ...]) -> Callable[[Callable[[Point], Match | None]], None]:
    def register(prepare: Callable[[Point], Match | None]) -> None:
        CALLS[name] = Call(factors, prepare)

    return register


def untrained(at: Point) -> faiss.IndexIVFFlat:
    return faiss.index_factory(at.dim, f"IVF{default_nlist(at.rows)},Flat", at.faiss_metric)


def flat(at: Point) -> faiss.IndexFlat:
    return peers.filled(faiss.IndexFlat(at.dim, at.faiss_metric), at.for_faiss(at.base))


def affordable_queries(at: Point) -> np.ndarray:
    return at.queries[: _MOST_BRUTE_FORCE_PRODUCTS // (at.rows * max(at.dim, 128))]


@call("train_centroids", BUILT)
def _(at: Point) -> Match | None:
    if at.rows > 10**6:  # `build` covers it.
        return None
    ours = partial(ivfkit.train_centroids, at.base, metric=at.metric)
    return Match(ours, "Faiss", lambda: untrained(at).train(at.for_faiss(at.base)))


@call("build", BUILT)
def _(at: Point) -> Match:
    ours = partial(ivfkit.build, at.base, metric=at.metric)
    return Match(ours, "Faiss", lambda: peers.filled(untrained(at), at.for_faiss(at.base)))


@call("search, nprobe", SEARCHED)
def _(at: Point) -> Match:
    ours, queries, peer = partial(at.index.search, at.queries, at.k, nprobe=NPROBE), at.queries, at.peer
    return Match(ours, "Faiss", lambda: peer.search(at.for_faiss(queries), at.k))


@call("search, recall", SEARCHED)
def _(at: Point) -> Match:
    """Faiss is told, free of charge, the least nprobe that reaches the recall."""
    curve, queries, peer = at.index.tune(k=at.k), at.queries, at.peer
    settings = faiss.SearchParametersIVF(nprobe=int(curve.nprobe[np.argmax(curve.recall >= 0.95)]))
    ours = partial(at.index.search, queries, at.k)
    return Match(ours, "Faiss", lambda: peer.search(at.for_faiss(queries), at.k, params=settings))


@call("search, allow", SEARCHED)
def _(at: Point) -> Match:
    allowed, queries, peer = np.arange(0, at.rows, 3), at.queries, at.peer
    settings = faiss.SearchParametersIVF(nprobe=NPROBE, sel=faiss.IDSelectorBatch(allowed))
    ours = partial(at.index.search, queries, at.k, nprobe=NPROBE, allow=at.index.select(allowed))
    return Match(ours, "Faiss", lambda: peer.search(at.for_faiss(queries), at.k, params=settings))


@call("search_exact", SEARCHED)
def _(at: Point) -> Match:
    peer, queries = flat(at), affordable_queries(at)
    return Match(
        partial(at.index.search_exact, queries, at.k), "Faiss flat", lambda: peer.search(at.for_faiss(queries), at.k)
    )


@call("search_radius", SEARCHED)
def _(at: Point) -> Match:
    """The radius is the median k-th distance."""
    peer, queries = flat(at), affordable_queries(at)
    radius = float(np.median(at.index.search_exact(queries[:100], at.k).distances[:, -1]))
    theirs = partial(peer.range_search, thresh=1 - radius if at.metric == "cosine" else radius)
    return Match(partial(at.index.search_radius, queries, radius), "Faiss flat", lambda: theirs(at.for_faiss(queries)))


@call("select", ("batch",))
def _(at: Point) -> Match:
    return Match(partial(at.index.select, at.ids), "Faiss", partial(faiss.IDSelectorBatch, at.ids))


@call("get", ("rows", "dim", "batch"))
def _(at: Point) -> Match:
    peer = faiss.clone_index(at.peer)
    peer.set_direct_map_type(faiss.DirectMap.Hashtable)
    return Match(partial(at.index.get, at.ids), "Faiss", partial(peer.reconstruct_batch, at.ids))


@call("add", BATCHED)
def _(at: Point) -> Match:
    index, peer, rows, ids = at.index.to("cpu"), faiss.clone_index(at.peer), at.queries, at.rows + np.arange(at.batch)
    ours = (partial(index.remove, ids), partial(index.add, rows, ids))
    return Match(ours, "Faiss", (partial(peer.remove_ids, ids), lambda: peer.add_with_ids(at.for_faiss(rows), ids)))


@call("upsert", BATCHED)
def _(at: Point) -> Match:
    index, peer, rows, ids = at.index.to("cpu"), faiss.clone_index(at.peer), at.queries[: len(at.ids)], at.ids
    return Match(
        partial(index.upsert, rows, ids),
        "Faiss",
        lambda: (peer.remove_ids(ids), peer.add_with_ids(at.for_faiss(rows), ids)),
    )


@call("remove", ("rows", "dim", "batch"))
def _(at: Point) -> Match:
    index, peer, ids, rows = at.index.to("cpu"), faiss.clone_index(at.peer), at.ids, at.base[at.ids]
    ours = (partial(index.upsert, rows, ids), partial(index.remove, ids))
    restore = lambda: (peer.remove_ids(ids), peer.add_with_ids(rows, ids))  # noqa: E731
    return Match(ours, "Faiss", (restore, partial(peer.remove_ids, ids)))


@call("retrain", ("rows", "metric"))
def _(at: Point) -> Match | None:
    if at.rows > 10**6:  # It is `build` again.
        return None
    return Match(at.index.to("cpu").retrain, "Faiss", lambda: peers.filled(untrained(at), at.for_faiss(at.base)))


@call("tune", (*STORED, "k"))
def _(at: Point) -> Match:
    """The Faiss user needs the queries' true neighbours, at the least."""
    peer, queries = flat(at), affordable_queries(at)
    ours = partial(at.index.to("cpu").tune, queries, at.k)
    return Match(ours, "Faiss flat", lambda: peer.search(at.for_faiss(queries), at.k))


@call("health", ("rows",))
def _(at: Point) -> Match:
    return Match(at.index.health)


@call("save", STORED)
def _(at: Point) -> Match:
    peer, path = at.peer, at.folder / "faiss"

    def theirs() -> None:
        faiss.write_index(peer, str(path))
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return Match(partial(at.index.save, at.folder / "ours"), "Faiss and fsync", theirs)


@call("load", STORED)
def _(at: Point) -> Match:
    at.index.save(at.folder / "ours")
    faiss.write_index(at.peer, str(at.folder / "faiss"))
    os.sync()
    return Match(partial(ivfkit.load, at.folder / "ours"), "Faiss", partial(faiss.read_index, str(at.folder / "faiss")))


@call("to", STORED)
def _(at: Point) -> Match:
    return Match(partial(at.index.to, "cpu"), "Faiss", partial(faiss.clone_index, at.peer))


@call("to_faiss", STORED)
def _(at: Point) -> Match:
    return Match(at.index.to_faiss)


@call("from_faiss", ("dim", "metric"))
def _(at: Point) -> Match:
    return Match(partial(ivfkit.from_faiss, at.peer))


@call("read_vectors", ("rows", "dim", "dtype"))
def _(at: Point) -> Match:
    np.save(path := at.folder / "rows.npy", at.base)
    return Match(lambda: ivfkit.read_vectors(path)[0].max(), "NumPy", lambda: np.load(path).max())


def _models(at: Point, name: str, **settings: object) -> tuple[object, object]:
    """From the same centres. scikit-learn has only the Euclidean metric."""
    settings |= {"init": at.base[:_CLUSTERS].astype(np.float32), "n_init": 1, "random_state": 0}
    ours = getattr(ivfkit, name)(_CLUSTERS, metric="l2" if at.metric == "ip" else at.metric, **settings)
    return ours, getattr(cluster, name)(_CLUSTERS, **settings)


def method(models: tuple[object, object], name: str, rows: np.ndarray) -> Match:
    ours, theirs = (partial(getattr(model, name), rows) for model in models)
    return Match(ours, "scikit-learn", theirs)


def _fitted_method(name: str, at: Point) -> Match:
    models = tuple(model.fit(at.base[:1000]) for model in _models(at, "KMeans", max_iter=2))
    return method(models, name, at.queries)


@call("KMeans.fit", BUILT)
def _(at: Point) -> Match:
    return method(_models(at, "KMeans", max_iter=_ROUNDS, tol=0), "fit", at.base)


@call("KMeans.fit, defaults", ("rows", "dim"))
def _(at: Point) -> Match | None:
    models = tuple(library.KMeans(random_state=0, max_iter=_ROUNDS) for library in (ivfkit, cluster))
    return method(models, "fit", at.base) if at.rows <= 10**6 else None


for _name in ("predict", "transform", "score"):
    call(f"KMeans.{_name}", ("dim", "batch", "dtype"))(partial(_fitted_method, _name))


@call("MiniBatchKMeans.fit", BUILT)
def _(at: Point) -> Match | None:
    """One pass' worth of steps, so that luck in stopping plays no part."""
    if at.rows > 10**6:  # Each of scikit-learn's steps reads every weight, so it runs for over ten minutes.
        return None
    return method(_models(at, "MiniBatchKMeans", max_iter=1, max_no_improvement=None), "fit", at.base)


@call("MiniBatchKMeans.partial_fit", ("dim", "batch", "dtype"))
def _(at: Point) -> Match:
    models = tuple(model.partial_fit(at.base[:1000]) for model in _models(at, "MiniBatchKMeans"))
    return method(models, "partial_fit", at.queries)


def _transformers(at: Point) -> tuple[object, object]:
    metric = "cosine" if at.metric == "cosine" else "euclidean"
    return tuple(library.KNeighborsTransformer(n_neighbors=at.k, metric=metric) for library in (ivfkit, neighbors))


@call("KNeighborsTransformer.transform", SEARCHED)
def _(at: Point) -> Match | None:
    if at.rows > 10**6:
        return None
    return method(tuple(model.fit(at.base) for model in _transformers(at)), "transform", affordable_queries(at))


@call("KNeighborsTransformer.fit_transform", (*BUILT, "k"))
def _(at: Point) -> Match | None:
    return method(_transformers(at), "fit_transform", at.base[:_LARGEST_GRAPH]) if at.rows <= 10**5 else None
