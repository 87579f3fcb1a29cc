"""The ways to get an index: train one, load or open one, or convert one."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from ivfkit import backend as backends
from ivfkit._core.arguments import flag, one_of, whole_number
from ivfkit._core.arrays import Array, like
from ivfkit._core.metrics import metric_named
from ivfkit.backend.codecs import checked_bits
from ivfkit.index import folder_state, opening
from ivfkit.index.ivf_index import IVFIndex
from ivfkit.index.opened_roots import FolderWriter
from ivfkit.index.state import Batch, IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.inputs.tables import frame_ids
from ivfkit.metadata.given import Metadata, parse_columns
from ivfkit.persistence import faiss_import
from ivfkit.persistence.folder import Folder, Writer, starting
from ivfkit.storage.ids import Ids, check_new, parse_ids
from ivfkit.storage.layered import LayeredStorage
from ivfkit.training import cells
from ivfkit.training.adapting import Adaptation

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
    rows = Rows(x)
    return _train(rows, cells.plan(nlist, rows.count, rows.dim, checked_bits(bits)), metric, seed, device, progress)


def _train(rows: Rows, plan: cells.Plan, metric: str, seed: int, device: str, progress: bool | None) -> Array:
    measure, seed, backend = metric_named(metric), whole_number("seed", seed, 0), backends.select(device, rows.dim)
    with backend.activate():
        sample = cells.checked_sample(backend, rows, plan.training_rows, seed)
        return like(rows.array, cells.train_cells(backend, sample, plan.nlist, measure, seed, progress))


def empty_state(
    rows: Rows, plan: cells.Plan, metric: str, bits: int, seed: int, device: str, progress: bool | None
) -> IndexState:
    """With centroids trained on the rows."""
    centroids = _train(rows, plan, metric, seed, device, progress)
    return IVFIndex(centroids, metric=metric, bits=bits, seed=seed, device=device)._state


def build(
    x: ArrayLike, ids: Ids | None = None, *, metadata: Metadata | None = None, nlist: int | None = None,
    metric: str = "l2", bits: int = 8, path: str | os.PathLike[str] | None = None, adapt: bool = False, seed: int = 0,
    device: str = "auto", progress: bool | None = None,
) -> IVFIndex:  # fmt: skip
    """Train centroids on the rows of `x`, and return an index that holds those rows.

    Args:
        ids: An integer or a string for each row. By default, the row numbers.
        metadata: Columns to filter by, as a dict or a table with a value for each row.
        nlist: The number of cells. By default, it follows the square root of the number of rows.
        path: A new folder to build in, so that the rows need not fit in memory. The index is left open for writing.
        metric, bits, adapt, seed, device: As for `IVFIndex`.
    """
    rows, ids, adapt = Rows(x), frame_ids(x) if ids is None else ids, flag("adapt", adapt)
    batch = Batch(rows, None if ids is None else parse_ids(ids), parse_columns(metadata, rows.count), progress)
    if batch.ids is not None:
        check_new(batch.ids, rows.count)
    plan = cells.plan(nlist, rows.count, rows.dim, checked_bits(bits), is_on_disk=path is not None)

    empty = partial(empty_state, rows, plan, metric, bits, seed, device, progress)

    def filled(state: IndexState) -> IndexState:
        adaptation = Adaptation(1 if nlist is None else plan.nlist) if adapt else None
        with state.storage.partition.backend.activate():
            return state.added(batch)[0].trained_on(plan.training_rows, adaptation)

    if path is None:
        return IVFIndex._from_state(filled(empty()))
    with starting(Folder(path)) as writer:
        return _begin(writer, filled(state_over(writer.folder, empty())))


def state_over(folder: Folder, empty: IndexState) -> IndexState:
    return replace(empty, storage=LayeredStorage.of(empty.storage.partition, [], folder.write_segment))


def _begin(writer: Writer, state: IndexState) -> IVFIndex:
    with state.storage.partition.backend.activate():
        return IVFIndex._from_root(FolderWriter(writer, folder_state.fold(writer, None, state, calibrates=True)))


def load(path: str | os.PathLike[str], *, device: str = "auto") -> IVFIndex:
    """Read a saved file or folder into memory, as an index of your own. Raises `ValueError` if any of it is damaged."""
    return IVFIndex._from_state(opening.load(path, device))


def open(
    path: str | os.PathLike[str], mode: str = "r", *, dim: int | None = None, metric: str | None = None,
    bits: int | None = None, adapt: bool | None = None, seed: int | None = None, device: str = "auto",
) -> IVFIndex:  # fmt: skip
    """Use an index where it lies on disk. It opens at once, and only what a call needs is read.

    Args:
        mode: "r" reads a file or a folder. "a" also changes a folder, and each change is on disk when its call
            returns. One process at a time may do that, until it calls `close`.
        dim: With "a", makes an empty index if the folder is absent or empty.
        metric, bits, adapt, seed: For that new index, as for `IVFIndex`. If there is one already, they must match it.
    """
    settings = {"dim": dim, "metric": metric, "bits": bits, "adapt": adapt, "seed": seed}
    given, folder = {name: value for name, value in settings.items() if value is not None}, Folder(path)
    if (
        one_of("mode", mode, ("r", "a")) == "a"
        and not folder.holds_index
        and not folder.is_format_1
        and dim is not None
    ):
        if folder.path.is_file():
            raise opening.not_a_folder(folder.path)
        empty = IVFIndex(device=device, **given)._state  # type: ignore[arg-type]
        with starting(folder) as writer:
            return _begin(writer, state_over(folder, empty))
    index = IVFIndex._from_root(opening.root_of(folder.path, mode == "a", device))
    for name, value in given.items():
        stored = index._state.calibration.tuning.seed if name == "seed" else getattr(index, name)
        if stored != value:
            index.close()
            raise ValueError(f"the index at {path} has {name}={stored!r}, not {value!r}")
    return index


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
