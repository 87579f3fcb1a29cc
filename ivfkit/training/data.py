"""Training data as the trainer sees it: shards that answer passes with summaries that merge."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from ivfkit._core.arrays import Array, like, to_host
from ivfkit._core.cached import cached
from ivfkit._core.metrics import Metric
from ivfkit.backend.base import Assignment, Backend
from ivfkit.inputs.rows import Rows

# A pass takes a shard, what the last pass left beside it, and its own arguments. It returns what to
# leave for the next, and a summary. It changes none of its arguments, so it can be run again.
type Pass[Summary: tuple] = Callable[..., tuple[Assignment | None, Summary]]


class Shard:
    """Consecutive rows, with their weights, on the device that works on them."""

    def __init__(self, backend: Backend, rows: Rows, weights: np.ndarray | None, metric: Metric) -> None:
        self.backend, self.rows, self.metric = backend, rows, metric
        self.count, self.host_weights = rows.count, weights
        self.weights = None if weights is None else backend.asarray(weights)
        self.carryover_bytes = 3 * backend.scratch_bytes // 2
        self._kept: dict[int, Array] | None = {} if 4 * rows.count * rows.dim <= backend.spare_bytes() else None

    @cached
    def has_direction(self) -> np.ndarray:
        return np.concatenate([to_host(self.backend.norms(rows) > 0) for _, rows in self.chunks()])

    def take(self, which: slice | np.ndarray) -> Array:
        return self.metric.prepared(self.backend, self.rows.convert(self.backend, which))

    def subset(self, which: np.ndarray, weighted: bool = False) -> "LocalDataset":
        weights = self.host_weights[which] if weighted and self.host_weights is not None else None
        rows = Rows(self.rows.convert(self.backend, which))
        return LocalDataset(Shard(self.backend, rows, weights, self.metric))

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        for part in self.rows.chunks(self.backend, 32):
            if self._kept is None:
                yield part, self.take(part)
            else:
                if part.start not in self._kept:
                    self._kept[part.start] = self.take(part)
                yield part, self._kept[part.start]


class Dataset(Protocol):
    backend: Backend  # Where summaries are merged.
    count: int
    dim: int
    metric: Metric

    def run[Summary: tuple](self, step: Pass[Summary], merge: Callable[..., Summary], *arguments: object) -> Summary:
        """The shards' summaries as one. `merge` takes several in row order, as host arrays."""

    def labels(self) -> Array:
        """Each row's centroid in the latest assignment, living where the input does."""


class LocalDataset:
    def __init__(self, shard: Shard) -> None:
        self.shard, self.backend, self.metric = shard, shard.backend, shard.metric
        self.count, self.dim = shard.rows.count, shard.rows.dim
        self._left: Assignment | None = None

    def run[Summary: tuple](self, step: Pass[Summary], merge: Callable[..., Summary], *arguments: object) -> Summary:
        self._left, summary = step(self.shard, self._left, *arguments)
        return summary

    def labels(self) -> Array:
        assert self._left is not None, "no pass has assigned the rows"
        return like(self.shard.rows.array, self._left.labels)
