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
    """Train the centroids for an `IVFIndex`, on a random sample of the rows.

    Args:
        x: (rows, dim). It may be a memory map, since at most 256 rows for each centroid are read into memory.
        nlist: The number of centroids. The default is the square root of the number of rows, or twice that
            for `bits=1`, and at most one for each 39 rows.
        metric: "l2", "cosine" or "ip".
        bits: That of the index to come. It only affects the default nlist.
        seed: Chooses the sample and the first centroids.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The centroids in float32, (nlist, dim).

    Raises:
        ValueError: There are fewer rows than nlist, or a row is not finite.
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
    """Train centroids on some rows, and return an index that holds those rows.

    Args:
        x: (rows, dim): an array, a memory map, a tensor or a table.
        ids: A non-negative integer or a string for each row. By default, a table's id column or the row numbers.
        metadata: Columns to filter by, as a dict or a table with a value for each row.
        nlist: The number of cells. The default is the square root of the number of rows, or twice that for
            `bits=1`, and at most one for each 39 rows.
        metric: "l2" (squared distance), "cosine" (1 - cos) or "ip" (inner product, largest first).
        bits: 8 suits large batches of queries. 1 suits a few queries at a time, and rows larger than memory.
        path: A new folder to build in, so that the rows need not fit in memory. The index is left open for writing,
            so close it when you are done.
        adapt: Whether later changes split and merge cells as needed.
        seed: Chooses the samples for training and calibration.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to show progress bars. By default, long calls show them at a terminal.

    Raises:
        ValueError: There are no rows, a row is not finite, or the ids repeat or do not match the rows in number.
        FileExistsError: `path` is neither absent nor an empty folder.
        DeviceError: A GPU was asked for and cannot be used.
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
    """Read a saved index into memory, and check all of it. Changes to the result do not reach the disk.

    Args:
        path: A file or a folder, saved by this version or an earlier one.
        device: "auto", "cpu", "cuda" or "cuda:N". It need not be the one that saved the index.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        ValueError: It is damaged, is not an index, or has a newer format.
    """
    return IVFIndex._from_state(opening.load(path, device))


def open(
    path: str | os.PathLike[str], mode: str = "r", *, dim: int | None = None, metric: str | None = None,
    bits: int | None = None, adapt: bool | None = None, seed: int | None = None, device: str = "auto",
) -> IVFIndex:  # fmt: skip
    """Use an index where it lies on disk. It is memory-mapped, so only what a call needs is read.

    Args:
        path: A saved file or a folder.
        mode: "r" only reads, and sees a writer's changes after `refresh`. "a" also changes a folder, and each change
            is on disk when its call returns. One process at a time may write, until it calls `close`.
        dim: With "a", makes an empty index of this width if the folder is absent or empty.
        metric, bits, adapt, seed: For that new index, as for `IVFIndex`. If there is one already, they must match it.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        An `IVFIndex`, which a `with` block closes.

    Raises:
        FileNotFoundError: Nothing is at `path`, and no index is to be made.
        BlockingIOError: The mode is "a", and the folder is already open for writing.
        ValueError: An argument differs from the stored one, mode "a" is asked of a single file, or the index is
            damaged. Damage may also be found later, by the first call that needs those bytes.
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
    """Convert a Faiss index to an `IVFIndex` with the same rows, ids and metric.

    The centroids are Faiss's if it has any, and are trained otherwise. One that normalises its rows becomes cosine.

    Args:
        index: A Faiss index that keeps whole rows, such as a flat, HNSW or IVF-flat one, or the path of its file.
        bits, seed, device: As for `build`.

    Raises:
        TypeError: The index keeps only lossy codes, such as PQ's. For a file, this is a `ValueError`.
        ValueError: Its ids repeat, or its metric is neither L2 nor inner product.
    """
    rows, ids, metric, centroids = faiss_import.contents(index)
    if centroids is None:
        return build(rows, ids, metric=metric, bits=bits, seed=seed, device=device)
    result = IVFIndex(centroids, metric=metric, bits=bits, seed=seed, device=device)
    result.add(rows, ids)
    return result
