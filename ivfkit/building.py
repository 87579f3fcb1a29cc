"""The ways to get an index: train one, or load one."""

import os
from typing import Any

import numpy as np

from ivfkit import backend as backends
from ivfkit.arguments import METRICS, one_of, whole_number
from ivfkit.arrays import like
from ivfkit.backend.base import Array
from ivfkit.ids import check_new, parse_ids
from ivfkit.index import IVFIndex
from ivfkit.inputs import Rows
from ivfkit.training import cells


def train_centroids(
    x: Any, nlist: int | None = None, *, metric: str = "l2", seed: int = 0, device: str = "auto",
    progress: bool | None = None,
) -> Array:  # fmt: skip
    """Centroids for an `IVFIndex`, (nlist, dim), from a random sample of all the rows.

    The default nlist is about the square root of the number of rows.
    """
    rows, metric, seed = Rows(x), one_of("metric", metric, METRICS), whole_number("seed", seed, 0)
    nlist, backend = cells.choose_nlist(nlist, rows.count), backends.select(device)
    with backend.activate():
        sample = cells.checked_sample(backend, rows, nlist, seed)
        return like(rows.array, cells.train_cells(backend, sample, nlist, metric, seed, progress))


def build(
    x: Any, ids: Any = None, *, nlist: int | None = None, metric: str = "l2", seed: int = 0, device: str = "auto",
    progress: bool | None = None,
) -> IVFIndex:  # fmt: skip
    """Train centroids on `x`, and add it to an index. `ids` are integers or strings; by default, row numbers."""
    rows = Rows(x)
    ids = np.arange(rows.count) if ids is None else parse_ids(ids)
    check_new(ids, rows.count)
    centroids = train_centroids(rows.array, nlist, metric=metric, seed=seed, device=device, progress=progress)
    index = IVFIndex(centroids, metric=metric, seed=seed, device=device)
    index.add(rows.array, ids, progress=progress)
    index._state.training_rows = cells.sample_size(rows.count, index.nlist)
    return index


def load(path: str | os.PathLike[str], *, device: str = "auto") -> IVFIndex:
    """Read an index that `IVFIndex.save` wrote, on any device. Raises `ValueError` if it is damaged."""
    from ivfkit.files import index_file

    backend = backends.select(device)
    with backend.activate():
        return IVFIndex._from_state(index_file.read(path, backend))
