"""The contents of any Faiss index that keeps whole rows."""

import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ivfkit._core.arrays import Floats, Longs
from ivfkit._core.extras import require

if TYPE_CHECKING:
    import faiss

_BUILD_INSTEAD = "build an index from the original vectors instead"
_WHOLE_SCALARS = ("QT_fp16", "QT_bf16", "QT_8bit_direct", "QT_8bit_direct_signed")


class Contents(NamedTuple):
    rows: Floats
    ids: Longs
    metric: str
    centroids: Floats | None = None


def contents(source: "faiss.Index | str | os.PathLike[str]") -> Contents:
    faiss = require("faiss", "faiss", "from_faiss")
    if isinstance(source, faiss.Index):
        return _contents(faiss, source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"from_faiss takes a Faiss index of float vectors, or its path, not {type(source).__name__}")
    if not Path(source).is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    try:
        index = faiss.read_index(os.fspath(source))
    except (RuntimeError, MemoryError, UnicodeError) as error:
        raise ValueError(f"{source} is damaged, or not a Faiss index of float vectors") from error
    try:
        return _contents(faiss, index)
    except TypeError as error:
        raise ValueError(f"{source}: {error}") from None


def _contents(faiss: ModuleType, wrapped: "faiss.Index") -> Contents:
    index = faiss.downcast_index(wrapped)
    metric = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "ip"}.get(index.metric_type)
    if metric is None:
        raise ValueError(f"only METRIC_L2 and METRIC_INNER_PRODUCT can be converted, not metric {index.metric_type}")
    if isinstance(index, faiss.IndexIDMap):
        return _renumbered(_contents(faiss, index.index), faiss.vector_to_array(index.id_map))
    if isinstance(index, faiss.IndexPreTransform):
        steps = [faiss.downcast_VectorTransform(index.chain.at(n)) for n in range(index.chain.size())]
        if not all(isinstance(step, faiss.NormalizationTransform) and step.norm == 2 for step in steps):
            raise TypeError(
                f"this index keeps only transformed rows, which your queries would not match; {_BUILD_INSTEAD}"
            )
        inner = _contents(faiss, index.index)
        has_directions = inner.centroids is not None and inner.centroids.any(axis=1).all()
        return Contents(inner.rows, inner.ids, "cosine", inner.centroids if has_directions else None)
    if isinstance(index, faiss.IndexRefine):
        base = faiss.downcast_index(index.base_index)
        centroids = _centroids(base) if isinstance(base, faiss.IndexIVF) else None
        return _contents(faiss, index.refine_index)._replace(centroids=centroids)
    if isinstance(index, faiss.IndexHNSW | faiss.IndexNSG | faiss.IndexNNDescent) and index.storage is not None:
        return _contents(faiss, index.storage)

    kinds = [getattr(faiss.ScalarQuantizer, name) for name in _WHOLE_SCALARS if hasattr(faiss.ScalarQuantizer, name)]
    is_scalar = type(index) in (faiss.IndexScalarQuantizer, faiss.IndexIVFScalarQuantizer) and index.sq.qtype in kinds
    if not (is_scalar or isinstance(index, faiss.IndexFlat) or type(index) is faiss.IndexIVFFlat):
        remedy = "call faiss.index_gpu_to_cpu first" if type(index).__name__.startswith("Gpu") else _BUILD_INSTEAD
        raise TypeError(
            f"this {type(index).__name__} does not offer whole rows, and lossy codes cannot give them back; {remedy}"
        )
    if isinstance(index, faiss.IndexIVF):
        return _listed(faiss, index, metric)
    return Contents(index.reconstruct_n(0, index.ntotal), np.arange(index.ntotal), metric)


def _renumbered(inner: Contents, id_map: Longs) -> Contents:
    if not np.array_equal(np.sort(inner.ids), np.arange(len(id_map))):
        raise ValueError(
            f"remove_ids on an IDMap over an IVF index has left Faiss's ids out of step with its rows; {_BUILD_INSTEAD}"
        )
    return inner._replace(ids=id_map[inner.ids])


def _centroids(ivf: "faiss.IndexIVF") -> Floats:
    if not ivf.is_trained:
        raise ValueError("the Faiss index is not trained, so it has no centroids")
    return np.asarray(ivf.quantizer.reconstruct_n(0, ivf.nlist))


def _listed(faiss: ModuleType, ivf: "faiss.IndexIVF", metric: str) -> Contents:
    centroids, lists, start = _centroids(ivf), ivf.invlists, 0
    assert lists is not None
    sizes = [lists.list_size(cell) for cell in range(ivf.nlist)]
    ids, rows = np.empty(sum(sizes), np.int64), np.empty((sum(sizes), ivf.d), np.float32)
    for cell in np.flatnonzero(sizes).tolist():
        part, cell_ids, codes = slice(start, start := start + sizes[cell]), lists.get_ids(cell), lists.get_codes(cell)
        ids[part] = faiss.rev_swig_ptr(cell_ids, sizes[cell])
        coded = faiss.rev_swig_ptr(codes, sizes[cell] * ivf.code_size).reshape(sizes[cell], -1)
        rows[part] = ivf.sq.decode(coded) if hasattr(ivf, "sq") else coded.view(np.float32)
        if hasattr(ivf, "sq") and ivf.by_residual:
            rows[part] += centroids[cell]
        lists.release_ids(cell, cell_ids)
        lists.release_codes(cell, codes)
    return Contents(rows, ids, metric, centroids)
