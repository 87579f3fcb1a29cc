"""Between a state and its rows with no codes: for pickles, and for format 1."""

import json
from collections.abc import Iterable, Iterator
from typing import NotRequired, TypedDict

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.row_types import RowType
from ivfkit.index import describing
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.metadata.columns import Column, Kind
from ivfkit.metadata.texts import TextList, encoded
from ivfkit.persistence.snapshot import Header, Snapshot, Tensors
from ivfkit.storage.copying import in_memory
from ivfkit.storage.ids import Names, check_new
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.part import Contents
from ivfkit.storage.partition import Partition


class Pickled(TypedDict):
    header: Header
    tensors: Tensors
    rows: list[np.ndarray]
    row_type: NotRequired[int]  # Version 0.1.0 had neither this nor the next.
    columns: NotRequired[dict[str, tuple[str, np.ndarray, list[str]]]]
    on_cpu: bool


def pickled(state: IndexState, on_cpu: bool) -> Pickled:
    (part, *others), (header, tensors) = state.parts, describing.describe(state, describing.limits_to_save(state))
    ids, cells, row_type, chunks, columns = (in_memory(part.partition, state.parts) if others else part).contents()
    tensors |= {"ids": ids, "cells": cells}
    if state.id_map.names is not None:
        tensors["names"] = np.frombuffer(encoded(json.dumps(state.id_map.names.at(ids), ensure_ascii=False)), np.uint8)
    plain = {
        name: (str(kind), codes, texts.at(np.arange(len(texts))) if texts else [])
        for name, (kind, codes, texts, _) in zip(columns, map(Column.portable, columns.values()), strict=True)
    }
    rows = [row_type.narrow(to_host(chunk)) for chunk in chunks]
    return Pickled(header=header, tensors=tensors, rows=rows, row_type=int(row_type), columns=plain, on_cpu=on_cpu)


def unpickled(given: Pickled) -> IndexState:
    header, tensors, row_type = given["header"], given["tensors"], RowType(given.get("row_type", RowType.FLOAT32))
    snapshot = Snapshot(header, tensors, map(row_type.widen, given["rows"]), row_type)
    columns = {
        name: Column(Kind(kind), codes, TextList(texts) if kind == Kind.STRING else None)
        for name, (kind, codes, texts) in given.get("columns", {}).items()
    }
    backend = describing.backend_for(header, tensors, "cpu" if given["on_cpu"] else "auto")
    with backend.activate():
        partition, names = describing.partition_of(header, tensors, backend), names_in(snapshot)
        storage = LocalStorage.empty(partition).with_contents(
            contents_of(snapshot, partition)._replace(columns=columns)
        )
        return describing.state_around(storage, None if names is None else Names.of(names), header, tensors)


def _checked_rows(chunks: Iterable[np.ndarray], partition: Partition, count: int, wanted: slice) -> Iterator[Array]:
    done = 0
    for chunk in chunks:
        rows = Rows(chunk, "the stored rows", partition.dim)
        rows.first_row, done = done, done + rows.count
        part = slice(max(wanted.start - rows.first_row, 0), min(wanted.stop, done) - rows.first_row)
        if part.start < part.stop:
            yield rows.read(partition.backend, part)
    if done != count:
        raise ValueError(f"there are {done:,} rows for {count:,} ids")


def contents_of(snapshot: Snapshot, partition: Partition, run: slice = slice(None)) -> Contents:
    """A run of the rows, on the partition's device. Checks every number that a kernel will index by."""
    header, tensors, chunks, row_type = snapshot
    ids = describing.tensor(tensors, "ids", np.int64, None)
    cells, run = describing.tensor(tensors, "cells", np.int32, len(ids)), slice(*run.indices(len(ids)))
    check_new(ids, len(ids))
    if len(ids) and not (cells.min() >= 0 and cells.max() < partition.nlist and int(ids.max()) < header["next_id"]):
        raise ValueError("a cell number or an id is out of range")
    if not np.array_equal(tensors["centroids"], partition.host_centroids):
        raise ValueError("its centroids are not those of the manifest")
    return Contents(ids[run], cells[run], row_type, _checked_rows(chunks, partition, len(ids), run), {})


def names_in(snapshot: Snapshot) -> dict[int, str] | None:
    if "names" not in snapshot.tensors:
        return None
    text, ids = describing.tensor(snapshot.tensors, "names", np.uint8, None).tobytes(), snapshot.tensors["ids"]
    names = json.loads(text.decode("utf-8", "surrogatepass"))
    if set(map(type, names)) - {str} or len(set(names)) != len(ids):
        raise ValueError("the string ids do not match the rows")
    return dict(zip(ids.tolist(), names, strict=True))
