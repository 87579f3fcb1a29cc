"""The calls for one-bit codes, metadata, folders and curation, beside what a Faiss or scikit-learn user would do."""

import itertools
import shutil
from functools import partial

import faiss
import numpy as np
import pandas as pd
from sklearn import neighbors

import ivfkit
from bench import peers
from bench.sweep.calls import BATCHED, SEARCHED, STORED, Match, affordable_queries, call, flat, method, untrained
from bench.sweep.points import NPROBE, Point

_TENANTS = 10


def _tenants(at: Point) -> np.ndarray:
    return np.arange(at.rows) % _TENANTS


def _labelled(at: Point) -> ivfkit.IVFIndex:
    index = ivfkit.IVFIndex(at.index.centroids, metric=at.metric)
    index.add(at.base, metadata={"tenant": _tenants(at)})
    return index


def _folder(at: Point) -> ivfkit.IVFIndex:
    shutil.rmtree(path := at.folder / "folder", ignore_errors=True)
    at.index.save(path, folder=True)
    return ivfkit.open(path, "a")


@call("search, bits=1", SEARCHED)
def _(at: Point) -> Match:
    index, peer = ivfkit.IVFIndex(at.index.centroids, metric=at.metric, bits=1), at.peer
    index.add(at.base)
    ours = partial(index.search, at.queries, at.k, nprobe=NPROBE)
    return Match(ours, "Faiss", lambda: peer.search(at.for_faiss(at.queries), at.k))


@call("search, where", SEARCHED)
def _(at: Point) -> Match:
    tenants, peer = _tenants(at), at.peer

    def theirs() -> None:
        bitmap = np.packbits(tenants < 3, bitorder="little")
        settings = faiss.SearchParametersIVF(nprobe=NPROBE, sel=faiss.IDSelectorBitmap(bitmap))
        peer.search(at.for_faiss(at.queries), at.k, params=settings)

    ours = partial(_labelled(at).search, at.queries, at.k, nprobe=NPROBE, where={"tenant": {"$lt": 3}})
    return Match(ours, "Faiss", theirs)


@call("search_radius, recall", BATCHED)
def _(at: Point) -> Match:
    peer, queries = flat(at), affordable_queries(at)
    radius = float(np.median(at.index.search_exact(queries[:100]).distances[:, -1]))
    theirs = partial(peer.range_search, thresh=1 - radius if at.metric == "cosine" else radius)
    ours = partial(at.index.search_radius, queries, radius, recall=0.95)
    return Match(ours, "Faiss flat", lambda: theirs(at.for_faiss(queries)))


@call("metadata", ("rows", "batch"))
def _(at: Point) -> Match:
    frame = pd.DataFrame({"tenant": _tenants(at)}, np.arange(at.rows))
    return Match(partial(_labelled(at).metadata, at.ids), "pandas", lambda: frame.loc[at.ids])


@call("update_metadata", ("batch",))
def _(at: Point) -> Match:
    return Match(partial(_labelled(at).update_metadata, at.ids, {"tenant": 1}))


@call("add, adapting", ("dim",))
def _(at: Point) -> Match:
    def filled() -> None:
        index = ivfkit.IVFIndex(dim=at.dim)
        for rows in np.array_split(at.base, 10):
            index.add(rows)

    return Match(filled, "a Faiss build", lambda: peers.filled(untrained(at), at.base))


@call("build, path", STORED)
def _(at: Point) -> Match:
    paths = (at.folder / f"{at.name} {number}" for number in itertools.count())

    def theirs() -> None:
        faiss.write_index(peers.filled(untrained(at), at.for_faiss(at.base)), str(at.folder / "faiss"))

    return Match(lambda: ivfkit.build(at.base, metric=at.metric, path=next(paths)).close(), "Faiss", theirs)


@call("open and search", STORED)
def _(at: Point) -> Match:
    at.index.save(ours := at.folder / "ours")
    faiss.write_index(at.peer, theirs := str(at.folder / "faiss"))
    return Match(
        lambda: ivfkit.open(ours).search(at.queries, nprobe=NPROBE),
        "Faiss, mapped",
        lambda: faiss.read_index(theirs, faiss.IO_FLAG_MMAP).search(at.for_faiss(at.queries), at.k),
    )


@call("upsert, folder", ("batch",))
def _(at: Point) -> Match:
    return Match(partial(_folder(at).upsert, at.queries[: len(at.ids)], at.ids))


@call("compact", ())
def _(at: Point) -> Match:
    index = _folder(at)
    return Match((partial(index.upsert, at.queries, at.ids), index.compact))


@call("find_duplicates", ("rows", "dim"))
def _(at: Point) -> Match | None:
    if at.rows > 10**5:
        return None
    radius = float(np.median(at.index.search_exact(at.base[:100], 2).distances[:, 1])) / 4
    ours = partial(ivfkit.find_duplicates, at.base, radius, metric="l2")
    return Match(ours, "Faiss, nprobe 1", lambda: peers.filled(untrained(at), at.base).range_search(at.base, radius))


@call("RadiusNeighborsTransformer.transform", ("dim", "batch"))
def _(at: Point) -> Match:
    radius = float(np.median(at.index.search_exact(at.queries[:100]).distances[:, -1])) ** 0.5
    models = (library.RadiusNeighborsTransformer(radius=radius).fit(at.base) for library in (ivfkit, neighbors))
    return method(tuple(models), "transform", affordable_queries(at))


@call("read_metadata", ("rows",))
def _(at: Point) -> Match:
    pd.DataFrame({"tenant": _tenants(at), "vector": list(at.base[:, :2])}).to_parquet(path := at.folder / "t.parquet")
    return Match(partial(ivfkit.read_metadata, path), "pandas", partial(pd.read_parquet, path, columns=["tenant"]))
