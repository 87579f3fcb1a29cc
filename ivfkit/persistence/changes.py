"""One change as a record of the journal: a line of JSON, and then its arrays."""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Longs, to_host
from ivfkit._core.row_types import RowType
from ivfkit.metadata.columns import Column, Kind, scattered, taken_from
from ivfkit.metadata.texts import TextList, encoded
from ivfkit.persistence.snapshot import Counters
from ivfkit.storage.part import Contents


class Change(NamedTuple):
    counters: Counters  # As they were after it.
    removed: Longs
    added: Contents
    names: list[str] | None  # Of the added rows.

    def encoded(self) -> bytes:
        ids, cells, row_type, chunks, columns = self.added
        portable = {name: column.portable() for name, column in columns.items()}
        described = [
            (name, kind, codes.dtype.str, (texts and texts.at(np.arange(len(texts)))) or [])
            for name, (kind, codes, texts, _) in portable.items()
        ]
        head = (self.counters, len(self.removed), len(ids), row_type, self.names, described)
        arrays: list[np.ndarray] = [self.removed, ids, cells, *(column.codes for column in portable.values())]
        arrays += [row_type.narrow(to_host(chunk)) for chunk in chunks]
        return b"".join([encoded(json.dumps(head, ensure_ascii=False)), b"\n", *(each.tobytes() for each in arrays)])

    @classmethod
    def decoded(cls, body: bytes, dim: int) -> "Change":
        at = body.index(b"\n") + 1
        counters, removals, count, number, names, described = json.loads(body[:at].decode("utf-8", "surrogatepass"))

        def array(dtype: type | str | np.dtype, length: int) -> np.ndarray:
            nonlocal at
            found = np.frombuffer(body, dtype, length, at)
            at += found.nbytes
            return found

        removed, ids, cells = array(np.int64, removals), array(np.int64, count), array(np.int32, count)
        columns = {
            name: Column(Kind(kind), array(dtype, count), TextList(texts) if kind == Kind.STRING else None)
            for name, kind, dtype, texts in described
        }
        row_type = RowType(number)
        rows = row_type.widen(array(row_type.dtype, count * dim).reshape(count, dim))
        return cls(counters, removed, Contents(ids, cells, row_type, [rows], columns), names)


def combined(changes: Sequence[Change]) -> Change:
    """One change with the effect of several."""
    added = [change.added for change in changes]
    ids, removed = np.concatenate([each.ids for each in added]), np.concatenate([each.removed for each in changes])
    times = np.arange(len(changes))
    added_at, removed_at = (
        times.repeat([len(each.ids) for each in added]),
        times.repeat([len(each.removed) for each in changes]),
    )
    distinct, last = np.unique(removed[::-1], return_index=True)
    places = distinct.searchsorted(ids)
    is_gone = (np.append(distinct, -1)[places] == ids) & (np.append(removed_at[::-1][last], 0)[places] > added_at)
    kept, ends = np.flatnonzero(~is_gone), np.cumsum([len(each.ids) for each in added]).tolist()

    row_type = functools.reduce(RowType.joined, {each.row_type for each in added if len(each.ids)} or {RowType.FLOAT32})
    rows = np.concatenate([chunk for each in added for chunk in each.chunks])[kept]
    columns = scattered(
        len(ids), [(slice(end - len(each.ids), end), each.columns) for each, end in zip(added, ends, strict=True)]
    )
    cells = np.concatenate([each.cells for each in added])[kept]
    names = [name for change in changes for name in change.names or ()]
    contents = Contents(ids[kept], cells, row_type, [rows], taken_from(columns, kept))
    return Change(changes[-1].counters, distinct, contents, [names[at] for at in kept.tolist()] if names else None)
