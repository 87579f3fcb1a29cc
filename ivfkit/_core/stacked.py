"""Several matrices, one below the other, as one that is read a piece at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_MOST_OPEN = 64  # Each map holds a file descriptor.

_Rows = int | slice | ArrayLike


class StackedRows:
    """Every ivfkit call takes it as it takes a matrix. Indexing gives NumPy arrays, and `np.asarray` reads it all."""

    ndim = 2

    def __init__(
        self, openers: Sequence[Callable[[], np.ndarray]], counts: Sequence[int], dim: int, dtype: np.dtype
    ) -> None:
        self._openers, self._starts = openers, np.cumsum([0, *counts])
        self.shape, self.dtype = (int(self._starts[-1]), dim), dtype
        self.size = self.shape[0] * dim
        self._open: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<StackedRows: {self.shape[0]:,} x {self.shape[1]:,} {self.dtype} in {len(self._openers):,} shards>"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_open": {}}

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("shards cannot be made one array without a copy")
        return np.asarray(self[:], dtype)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (
            row for number in range(len(self._openers)) for row in self._shard(number).astype(self.dtype, copy=False)
        )

    def _shard(self, number: int) -> np.ndarray:
        shard = self._open.get(number)
        if shard is None:
            shard = self._openers[number]()
            if shard.shape != (self._starts[number + 1] - self._starts[number], self.shape[1]):
                raise ValueError(f"shard {number} has changed since it was first read")
            self._open = dict([*self._open.items(), (number, shard)][-_MOST_OPEN:])
        return shard

    def _numbers(self, rows: _Rows | None) -> np.ndarray:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(len(self)))
        numbers = np.asarray(rows)
        if numbers.dtype == bool and numbers.shape == self.shape[:1]:
            return np.flatnonzero(numbers)
        if numbers.size and (
            numbers.dtype.kind not in "iu" or not -len(self) <= numbers.min() <= numbers.max() < len(self)
        ):
            raise IndexError(f"rows must be a slice, a mask, or integers within {len(self):,}")
        return numbers.astype(np.int64) % max(len(self), 1)

    def __getitem__(self, key: _Rows | tuple[_Rows | None, ...]) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if np.ndim(rows) and any(map(np.ndim, rest)):  # type: ignore[arg-type]
            raise IndexError("index the rows first, and then the columns")
        numbers = self._numbers(rows)
        flat = numbers.ravel()
        result, order = np.empty((len(flat), self.shape[1]), self.dtype), np.argsort(flat, kind="stable")
        cuts = np.searchsorted(flat[order], self._starts)
        is_run = isinstance(rows, slice) and rows.step in (None, 1)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            places = order[cuts[number] : cuts[number + 1]]
            within = flat[places] - self._starts[number]
            if is_run:
                result[places[0] : places[-1] + 1] = self._shard(number)[within[0] : within[-1] + 1]
            else:
                result[places] = self._shard(number)[within]
        return np.asarray(result.reshape(*numbers.shape, self.shape[1])[(*[slice(None)] * numbers.ndim, *rest)])
