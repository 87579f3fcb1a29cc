"""Parquet, Arrow and Feather."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

from ivfkit.inputs.columns import Column, Kind
from ivfkit.inputs.tables import SAMPLE_ROWS, columns_of, ids_of, kind_of_type, with_indexes
from ivfkit.io.request import Request, Vectors, form_of
from ivfkit.io.stacking import column_names, matrices, narrowed, stacked

_BATCH_ROWS, _FEW_COLUMNS = 2000, 8

Batches = Callable[[list[str], int], Iterable[pa.RecordBatch]]  # At least the named columns, that many rows at a time.


class OpenTable(NamedTuple):
    schema: pa.Schema
    length: int
    batches: Batches


def flat(table: pa.Table) -> pa.Table:
    """The fields of a struct as columns of their own, such as `features.values`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _leaves(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        yield from _leaves(field.flatten()) if pa.types.is_struct(field.type) else [field]


def columns_in(table: OpenTable) -> list[Column]:
    """Text is read, to see if it is vectors, only where no column is plainly that."""
    schema, count, batches = table
    if len(set(schema.names)) < len(schema.names):
        raise ValueError("two of its columns have the same name")
    kinds = {field.name: kind_of_type(field.type) for field in _leaves(schema)}
    texts = [name for name, kind in kinds.items() if kind is Kind.TEXT]
    if texts and count and Kind.VECTOR not in kinds.values():
        first = flat(pa.Table.from_batches([next(iter(batches(texts, SAMPLE_ROWS)))]))
        kinds |= {column.name: column.kind for column in columns_of(first)}
    return with_indexes([Column(*pair) for pair in kinds.items()], schema)


def read_table(request: Request) -> Vectors:
    schema, count, batches = opened = open_table(request.path)
    fields, columns = list(_leaves(schema)), columns_in(opened)
    names, indexes = [field.name for field in fields], (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index.get("name") not in (None, *names)]
    columns += [Column(str(index["name"]), Kind.OTHER, True) for index in ranges]  # pandas keeps only their ends.
    roles, id_pieces = request.wanted.roles(columns), list[pa.Array]()
    if max(roles.vector) >= len(names):
        raise ValueError("a data frame's index cannot be part of the vector")
    vector = [names[place] for place in roles.vector]
    id_names = [names[place] for place in roles.used[len(vector) :] if place < len(names)]

    def vector_batches() -> Iterator[pa.RecordBatch]:
        for batch in batches(list(dict.fromkeys(vector + id_names)), _BATCH_ROWS):
            table = flat(pa.Table.from_batches([batch]))
            id_pieces.extend(chain.from_iterable(table[name].chunks for name in id_names))
            yield from table.select(vector).to_batches()

    rows, ids = stacked(matrices(vector_batches()), count), None
    if id_names and count:
        ids = ids_of(pa.chunked_array(id_pieces))
    elif roles.ids is not None and count:
        numbers = range(*(ranges[roles.ids - len(names)][end] for end in ("start", "stop", "step")))
        if len(numbers) != count:
            raise ValueError(
                f"its index {columns[roles.ids].name!r} is a range of {len(numbers):,} ids, for {count:,} rows"
            )
        ids = np.arange(numbers.start, numbers.stop, numbers.step)
    was_text = kind_of_type(fields[roles.vector[0]].type) is Kind.TEXT
    return Vectors(narrowed(rows) if was_text else rows, ids, column_names(columns, roles), roles.id_source)


def _open_parquet(path: Path) -> OpenTable:
    file = parquet.ParquetFile(path)

    def batches(names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        if len(names) <= _FEW_COLUMNS:
            yield from file.iter_batches(rows, columns=names)
        else:  # Many columns decode several times faster a row group at a time.
            for group in range(file.num_row_groups):
                yield from filter(len, file.read_row_group(group, names).to_batches(rows))

    return OpenTable(file.schema_arrow, file.metadata.num_rows, batches)


def _open_arrow(path: Path) -> OpenTable:
    """The file form, or the stream that Hugging Face's data sets are kept in."""
    source = pa.memory_map(str(path))
    is_file = source.read_at(4, 0) in (b"ARRO", b"FEA1")
    table = feather.read_table(source) if is_file else pa.ipc.open_stream(source).read_all()
    table.validate(full=True)  # Offsets are used as they lie in the file.
    return OpenTable(table.schema, len(table), lambda names, rows: filter(len, table.to_batches(rows)))


def open_table(path: Path) -> OpenTable:
    return _open_parquet(path) if form_of(path) in (".parquet", ".pq") else _open_arrow(path)
