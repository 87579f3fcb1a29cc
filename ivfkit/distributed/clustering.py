"""The trainer's passes as Dask tasks. They change nothing, so Dask can repeat any that a lost worker took with it."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from ivfkit import backend as backends
from ivfkit._core.arrays import Array, like, to_host
from ivfkit.backend.base import Assignment, Backend
from ivfkit.distributed.blocks import Opaque, blocks_of, row_blocks, rows_at
from ivfkit.distributed.waiting import compute
from ivfkit.training.data import Pass, Shard
from ivfkit.training.model import Model, Setup, result_dtype

_MERGED_AT_ONCE = 8
_Outcome = tuple[Assignment | None, tuple]  # Of a pass.


class _Order(NamedTuple):
    step: Pass
    arguments: tuple[object, ...]
    setup: Setup
    share: float  # Of a worker's memory for bounds, that each row may have.


def _run_pass(
    block: Array, weights: np.ndarray | None, first_row: int, before: _Outcome | None, order: Opaque[_Order]
) -> _Outcome:
    step, arguments, (metric, offset, device), share = order.value
    rows = rows_at(block, first_row)
    backend, rows.offset = backends.select(device, rows.dim, metric.key), offset
    with backend.activate():
        shard = Shard(backend, rows, weights, metric)
        shard.carryover_bytes = int(shard.carryover_bytes * min(1, rows.count * share))
        left, summary = step(shard, before and before[0], *arguments)
        return left, tuple(to_host(part) if hasattr(part, "get") else part for part in summary)


def _labels(block: Array, outcome: tuple[Assignment, tuple]) -> Array:
    return like(block, outcome[0].labels)


class DaskDataset:
    """See `ivfkit.training.data.Dataset`."""

    def __init__(self, backend: Backend, array: da.Array, weights: np.ndarray | None, setup: Setup) -> None:
        self.backend, self.metric, (self.count, self.dim) = backend, setup.metric, array.shape
        self._array = array.persist()
        self._blocks = blocks_of(self._array)
        self._weights = dask.persist(
            *(None if weights is None else dask.delayed(weights[block.span]) for block in self._blocks)
        )
        self._setup = setup
        self._outcomes: Sequence[Delayed | None] = [None] * len(self._blocks)

    def run[Summary: tuple](self, step: Pass[Summary], merge: Callable[..., Summary], *arguments: object) -> Summary:
        order = dask.delayed(Opaque(_Order(step, arguments, self._setup, _MERGED_AT_ONCE / self.count)))
        parts = zip(self._blocks, self._weights, self._outcomes, strict=True)
        outcomes = dask.persist(
            *(
                dask.delayed(_run_pass)(block.rows, weights, block.span.start, old, order)
                for block, weights, old in parts
            )
        )
        summaries = [dask.delayed(getitem)(outcome, 1) for outcome in outcomes]
        while len(summaries) > 1:
            starts = range(0, len(summaries), _MERGED_AT_ONCE)
            summaries = [dask.delayed(merge)(*summaries[start : start + _MERGED_AT_ONCE]) for start in starts]
        summary = compute(summaries[0])
        self._outcomes = outcomes
        return summary

    def labels(self) -> da.Array:
        meta = self._array._meta.reshape(0).astype(np.int32)
        pieces = [
            da.from_delayed(dask.delayed(_labels)(rows, outcome), (span.stop - span.start,), meta=meta)
            for (rows, span), outcome in zip(self._blocks, self._outcomes, strict=True)
        ]
        return da.concatenate(pieces).persist()


def _apply(
    block: Array, model: Opaque[Model], distances: bool, block_info: dict[int, dict[str, list[tuple[int, int]]]]
) -> Array:
    return model.value.apply(block, distances, block_info[0]["array-location"][0][0])


def apply_lazily(model: Model, array: da.Array, distances: bool) -> da.Array:
    array, given = row_blocks(array), {"model": Opaque(model), "distances": distances}
    if distances:
        chunks = (array.chunks[0], (len(model.centroids),))
        return array.map_blocks(_apply, chunks=chunks, meta=array._meta.astype(result_dtype(array)), **given)
    return array.map_blocks(_apply, drop_axis=1, meta=array._meta.reshape(0).astype(np.int32), **given)
