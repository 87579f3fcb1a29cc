"""The ways to get an index: train one, load one, or convert one."""

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ivfkit import backend as backends
from ivfkit._core.arguments import whole_number
from ivfkit._core.arrays import Array, like
from ivfkit._core.metrics import metric_named
from ivfkit.backend.codecs import checked_bits
from ivfkit.index import saving
from ivfkit.index.ivf_index import IVFIndex
from ivfkit.inputs.rows import Rows
from ivfkit.inputs.tables import frame_ids
from ivfkit.persistence import faiss_import, index_file
from ivfkit.storage.ids import Ids, check_new, parse_ids
from ivfkit.training import cells

if TYPE_CHECKING:
    import faiss


def train_centroids(
    x: ArrayLike,
    nlist: int | None = None,
    *,
    metric: str = "l2",
    bits: int = 8,
    seed: int = 0,
    device: str = "auto",
    progress: bool | None = None,
) -> Array:
    """Centroids for an `IVFIndex`, (nlist, dim), from a random sample of all the rows.

    The default nlist is about the square root of the number of rows, and up to three times that for `bits=1`.
    """
    rows, measure, seed = Rows(x), metric_named(metric), whole_number("seed", seed, 0)
    nlist, backend = (
        cells.choose_nlist(nlist, rows.count, rows.dim, checked_bits(bits)),
        backends.select(device, rows.dim),
    )
    with backend.activate():
        sample = cells.checked_sample(backend, rows, nlist, seed)
        return like(rows.array, cells.train_cells(backend, sample, nlist, measure, seed, progress))


def build(
    x: ArrayLike,
    ids: Ids | None = None,
    *,
    nlist: int | None = None,
    metric: str = "l2",
    bits: int = 8,
    seed: int = 0,
    device: str = "auto",
    progress: bool | None = None,
) -> IVFIndex:
    """Train centroids on `x`, and add it to an index. `ids` are integers or strings; by default, row numbers."""
    rows, ids = Rows(x), frame_ids(x) if ids is None else ids
    ids = np.arange(rows.count) if ids is None else parse_ids(ids)
    check_new(ids, rows.count)
    centroids = train_centroids(
        rows.array, nlist, metric=metric, bits=bits, seed=seed, device=device, progress=progress
    )
    index = IVFIndex(centroids, metric=metric, bits=bits, seed=seed, device=device)
    training_rows = cells.sample_size(rows.count, index.nlist)
    index._root.change(lambda state: (state.added(rows, ids, progress)[0].trained_on(training_rows), None))
    return index


def load(path: str | os.PathLike[str], *, device: str = "auto") -> IVFIndex:
    """Read an index that `IVFIndex.save` wrote, on any device. Raises `ValueError` if it is damaged."""
    backends.select(device)  # So that a bad name is not blamed on the file.
    with index_file.reading(path) as stored:
        return IVFIndex._from_state(saving.restore(stored, device))


def from_faiss(
    index: "faiss.Index | str | os.PathLike[str]", *, bits: int = 8, seed: int = 0, device: str = "auto"
) -> IVFIndex:
    """An index with the rows, ids and metric of a Faiss index or file that keeps whole rows.

    The centroids are Faiss's if it has any, and are trained otherwise. One that normalises its rows becomes cosine.
    """
    rows, ids, metric, centroids = faiss_import.contents(index)
    if centroids is None:
        return build(rows, ids, metric=metric, bits=bits, seed=seed, device=device)
    result = IVFIndex(centroids, metric=metric, bits=bits, seed=seed, device=device)
    result.add(rows, ids)
    return result
