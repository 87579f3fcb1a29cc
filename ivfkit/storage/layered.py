"""The rows of an opened index: segments on disk, and a tail in memory for those that have been added since."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ivfkit._core.arrays import Floats, Ints, Longs, is_on_host, to_host
from ivfkit._core.cached import cached
from ivfkit._core.progress import Progress
from ivfkit.backend.base import Backend
from ivfkit.inputs.rows import Rows
from ivfkit.metadata.columns import Columns, scattered, taken_from
from ivfkit.storage.base import Addition, Fit, RowSet, Storage
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.part import Contents, Part
from ivfkit.storage.partition import Move, Partition
from ivfkit.storage.row_sets import LayeredRows
from ivfkit.storage.segment import Segment

WriteSegment = Callable[[Partition, Sequence[Contents], bool | None], Segment]  # The last is `progress`.

MOST_TAIL_BYTES = 8 << 20
MERGED_UP_TO = 8  # Times the rows of all that are smaller. So there are few segments, and a row is rewritten seldom.
_MOST_HIDDEN_SHARE = 0.25


class LayeredStorage:
    """See `ivfkit.storage.base.Storage`."""

    def __init__(self, segments: Sequence[Segment], tail: LocalStorage, write: WriteSegment) -> None:
        self.segments, self.tail, self.partition, self._write = tuple(segments), tail, tail.partition, write
        self.parts: tuple[Part, ...] = (*segments, tail)
        self.count = sum(part.count for part in self.parts)

    @classmethod
    def of(cls, partition: Partition, segments: Sequence[Segment], write: WriteSegment) -> LayeredStorage:
        return cls(segments, LocalStorage.empty(partition), write)

    @cached
    def all_rows(self) -> LayeredRows:
        return LayeredRows([part.all_rows for part in self.parts])

    def allowing(self, ids: Longs) -> RowSet:
        return LayeredRows([part.allowing(ids) for part in self.parts])

    def allowing_again(self, earlier: RowSet, allows: Callable[[Longs], np.ndarray]) -> RowSet | None:
        assert isinstance(earlier, LayeredRows)
        pairs = zip(self.parts, earlier.parts, strict=False)
        parts = [later for part, rows in pairs if (later := part.allowing_again(rows, allows))]
        return LayeredRows(parts) if len(parts) == len(self.parts) else None

    def holds_any(self, ids: Longs) -> bool:
        return any(part.holds_any(ids) for part in self.parts)

    def cells_of(self, ids: Longs) -> Ints:
        return np.maximum.reduce([part.cells_of(ids) for part in self.parts])

    def _by_part(self, ids: Longs) -> list[tuple[Part, np.ndarray]]:
        places = ((part, (part.cells_of(ids) >= 0).nonzero()[0]) for part in self.parts)
        return [(part, here) for part, here in places if len(here)]

    def fetch(self, ids: Longs) -> Floats:
        backend = self.partition.backend
        rows = backend.xp.empty((len(ids), self.partition.dim), np.float32)
        for part, here in self._by_part(ids):
            if len(here) == len(ids):
                return part.fetch(ids)
            rows[backend.asarray(here)] = part.fetch(ids[here])
        return rows

    def columns_of(self, ids: Longs) -> Columns:
        return scattered(len(ids), [(here, part.columns_of(ids[here])) for part, here in self._by_part(ids)])

    def sample_ids(self, rate: float, seed: int) -> Longs:
        return np.sort(np.concatenate([part.sample_ids(rate, seed) for part in self.parts]))

    def on_sample(self, train: Callable[[Backend, Floats], Floats], rate: float, seed: int) -> Floats:
        return train(self.partition.backend, self.fetch(self.sample_ids(rate, seed)))

    def fit(self) -> Fit:
        return Fit.total([part.fit() for part in self.parts])

    def square_sum(self, ids: Longs) -> float:
        return sum(part.square_sum(ids) for part in self.parts)

    def spread_sums(self) -> Longs:
        return np.sum([part.spread_sums() for part in self.parts], axis=0)

    def recalling(self, earlier: Storage) -> Storage:
        return earlier

    def reclaimed(self) -> LayeredStorage:
        """Room is reclaimed by `folded`, which the folder calls."""
        return self

    def without(self, ids: Longs) -> LayeredStorage:
        return LayeredStorage([segment.without(ids) for segment in self.segments], self.tail.without(ids), self._write)

    def with_contents(self, contents: Contents) -> LayeredStorage:
        return LayeredStorage(self.segments, self.tail.with_contents(contents), self._write)

    def _suits_the_tail(self, count: int) -> bool:
        return 4 * self.partition.dim * count <= MOST_TAIL_BYTES

    def _with_segment(self, contents: Sequence[Contents], progress: bool | None) -> LayeredStorage:
        return LayeredStorage([*self.segments, self._write(self.partition, contents, progress)], self.tail, self._write)

    def changed(self, removed: Longs | None, addition: Addition | None, progress: bool | None) -> LayeredStorage:
        storage = self if removed is None else self.without(removed)
        if addition is None:
            return storage
        rows, ids, columns = addition
        assert isinstance(rows, Rows)
        if self._suits_the_tail(rows.count):
            return LayeredStorage(storage.segments, storage.tail.changed(None, addition, progress), self._write)
        cells, backend = self.partition.filed(rows, progress), self.partition.backend
        is_as_stored = is_on_host(rows.array) and rows.array.dtype == rows.row_type.dtype
        chunks = (rows.array[part] if is_as_stored else rows.as_float32(backend, part) for part in rows.chunks(backend))
        return storage._with_segment([Contents(ids, cells, rows.row_type, map(to_host, chunks), columns)], progress)

    def relabelled(self, ids: Longs, columns: Columns) -> LayeredStorage:
        pieces = [
            part.contents(ids[here])._replace(columns=taken_from(columns, here)) for part, here in self._by_part(ids)
        ]
        storage = self.without(ids)
        if not self._suits_the_tail(len(ids)):
            return storage._with_segment(pieces, None)
        for piece in pieces:
            storage = storage.with_contents(piece)
        return storage

    def refiled(self, move: Move, progress: bool | None) -> LayeredStorage:
        with Progress("Refiling", self.count, progress) as bar:
            pieces = [part.contents()._replace(cells=part.cells_after(move, bar)) for part in self.parts]
        return LayeredStorage.of(move.partition, [], self._write)._with_segment(pieces, progress)

    def folded(self, into_one: bool = False) -> LayeredStorage:
        """With no tail. It is merged with the small segments, and with any that hides many rows."""
        merged: list[Part] = [self.tail] if self.tail.count else []
        kept, is_due = [], bool(merged)
        for segment in sorted((each for each in self.segments if each.count), key=lambda each: each.count):
            hidden_share, rows = 1 - segment.count / len(segment.file.ids), sum(part.count for part in merged)
            is_wasteful = hidden_share > (0 if into_one else _MOST_HIDDEN_SHARE)
            if into_one or is_wasteful or not merged or segment.count <= MERGED_UP_TO * rows:
                is_due = is_wasteful or bool(merged)
                merged.append(segment)
            else:
                kept.append(segment)
        if not is_due:
            return LayeredStorage.of(self.partition, [each for each in self.segments if each.count], self._write)
        pieces = [part.contents_by_cell() for part in merged]
        return LayeredStorage.of(self.partition, kept[::-1], self._write)._with_segment(pieces, None)
