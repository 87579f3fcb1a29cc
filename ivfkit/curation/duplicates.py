"""`find_duplicates`."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import Array, is_dask_array, like
from ivfkit._core.metrics import Metric, metric_named
from ivfkit._core.stacked import StackedRows
from ivfkit.curation.joining import Joining
from ivfkit.index.building import empty_state, state_over
from ivfkit.index.state import Batch
from ivfkit.inputs.rows import Rows
from ivfkit.persistence.folder import Folder
from ivfkit.search.effort import checked_recall
from ivfkit.storage.base import Storage
from ivfkit.training import cells

LARGEST_COSINE_THRESHOLD = 0.5
_MOST_MAPPED_BYTES_IN_MEMORY = 128 << 20


def _limit(metric: Metric, threshold: object) -> float:
    threshold = real_number("threshold", threshold)
    if metric.spherical and threshold > LARGEST_COSINE_THRESHOLD:
        meant = f"; for a similarity of {threshold:g}, give 1 - {threshold:g} = {1 - threshold:g}" * (threshold <= 1)
        raise ValueError(f"a cosine threshold is a distance, 1 - cos, of at most {LARGEST_COSINE_THRESHOLD}{meant}")
    if metric.is_distance and threshold < 0:
        raise ValueError(f"threshold must not be negative, not {threshold}")
    return metric.key_limit(threshold)


def _is_mapped(array: object) -> bool:
    return isinstance(array, StackedRows | mmap.mmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


@contextlib.contextmanager
def _stored(rows: Rows, metric: str, seed: int, device: str, progress: bool | None) -> Iterator[Storage]:
    """In memory, unless the rows are many and are themselves on disk. Rough cells will do."""
    is_on_disk = _is_mapped(rows.array) and 4 * rows.count * rows.dim > _MOST_MAPPED_BYTES_IN_MEMORY
    nlist, most_rows = cells.plan(None, rows.count, rows.dim, 8, is_on_disk)
    plan = cells.Plan(nlist, min(most_rows, cells.FEWEST_ROWS_A_CENTROID * nlist))
    state = empty_state(rows, plan, metric, 8, seed, device, progress)
    with contextlib.ExitStack() as stack:
        stack.enter_context(state.storage.partition.backend.activate())
        if is_on_disk:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ivfkit-", ignore_cleanup_errors=True))
            state = state_over(Folder(folder), state)
        yield state.added(Batch(rows, None, {}, progress))[0].storage


def labels_by_threshold(
    x: ArrayLike, thresholds: Sequence[float], metric: str, recall: float, seed: int, device: str, progress: bool | None
) -> Iterator[Array]:
    limits = [_limit(metric_named(metric), threshold) for threshold in thresholds]
    recall, seed = checked_recall(recall).mean, whole_number("seed", seed, 0)
    if is_dask_array(x):
        from ivfkit import distributed

        storage = distributed.build(x, metric=metric, seed=seed, device=device)._state.storage
        yield from (Joining(storage, limit, recall, seed).labels(progress) for limit in limits)
    elif not (rows := Rows(x)).count:
        yield from (like(rows.array, np.zeros(0, np.int64)) for _ in limits)
    else:
        with _stored(rows, metric, seed, device, progress) as storage:
            yield from (like(rows.array, Joining(storage, limit, recall, seed).labels(progress)) for limit in limits)


def find_duplicates(
    x: ArrayLike, threshold: float, *, metric: str = "cosine", recall: float = 0.99, seed: int = 0,
    device: str = "auto", progress: bool | None = None,
) -> Array:  # fmt: skip
    """Group the rows that are near copies of each other.

    Two rows are in one group if a chain of pairs joins them, with each pair within the threshold.

    Args:
        x: (rows, dim): an array, a memory map that may be larger than memory, or a Dask array.
        threshold: The most that a pair may be apart: 1 - cos, or for l2 the squared distance. For ip, its least score.
        metric: "cosine", "l2" or "ip".
        recall: The share of true pairs that must end up joined; 1 is exact. No false pair is ever used.
        seed: Chooses the samples that set how far the search looks.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        `labels`, (rows,): the lowest row number in each row's group. Keep the rows where `labels[i] == i`.

    Raises:
        ValueError: A distance threshold is negative, or a cosine one is above 0.5 and so is surely a similarity.
    """
    (labels,) = labels_by_threshold(x, [threshold], metric, recall, seed, device, progress)
    return labels
