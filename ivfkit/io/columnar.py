"""Parquet, Arrow and Feather."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

from ivfkit.inputs.columns import Column, Kind
from ivfkit.inputs.tables import SAMPLE_ROWS, columns_of, ids_of, kind_of_type, vouched
from ivfkit.io.request import Request, Vectors
from ivfkit.io.stacking import column_names, matrices, narrowed, stacked

_BATCH_ROWS, _FEW_COLUMNS = 2000, 8
_UNNAMED_INDEXES = ("__index_level_", "__null_dask_index__")


def _flat(table: pa.Table) -> pa.Table:
    """The fields of a struct as columns of their own, such as `features.values`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _with_indexes(columns: list[Column], pandas_indexes: list[object]) -> list[Column]:
    """An unnamed index of integers is a leftover of pandas, and is not offered as ids."""
    marked = []
    for name, kind, _ in columns:
        is_unnamed = name.startswith(_UNNAMED_INDEXES)
        is_index = kind is Kind.TEXT if is_unnamed else name in pandas_indexes
        marked.append(
            Column("", kind if is_index else Kind.OTHER, is_index) if is_unnamed else Column(name, kind, is_index)
        )
    return marked


def _read(
    request: Request, schema: pa.Schema, count: int, batches: Callable[[list[str], int], Iterable[pa.RecordBatch]]
) -> Vectors:
    """`batches` gives at least the named columns, that many rows at a time."""
    if len(set(schema.names)) < len(schema.names):
        raise ValueError("two of its columns have the same name")
    empty = _flat(schema.empty_table())
    names, texts = empty.column_names, [field.name for field in empty.schema if kind_of_type(field.type) is Kind.TEXT]
    kinds = {field.name: kind_of_type(field.type) for field in empty.schema}
    if (
        texts and Kind.VECTOR not in kinds.values() and count
    ):  # Only then is it worth reading text, to see if it is vectors.
        first = _flat(pa.Table.from_batches([next(iter(batches(texts, SAMPLE_ROWS)))]))
        kinds |= {column.name: column.kind for column in columns_of(first)}
    indexes = (schema.pandas_metadata or {}).get("index_columns", [])
    ranges = [index for index in indexes if isinstance(index, dict) and index.get("name") not in (None, *names)]
    columns = _with_indexes([Column(name, kinds[name]) for name in names], indexes)
    columns += [Column(str(index["name"]), Kind.OTHER, True) for index in ranges]  # pandas keeps only their ends.
    roles, id_pieces = request.wanted.roles(columns), list[pa.Array]()
    if max(roles.vector) >= len(names):
        raise ValueError("a data frame's index cannot be part of the vector")
    vector = [names[place] for place in roles.vector]
    id_names = [names[place] for place in roles.used[len(vector) :] if place < len(names)]

    def vector_batches() -> Iterator[pa.RecordBatch]:
        for batch in batches(list(dict.fromkeys(vector + id_names)), _BATCH_ROWS):
            table = _flat(pa.Table.from_batches([batch]))
            id_pieces.extend(chain.from_iterable(table[name].chunks for name in id_names))
            yield from table.select(vector).to_batches()

    rows, ids = stacked(matrices(vector_batches()), count), None
    if id_names and count:
        ids = vouched(ids_of(pa.chunked_array(id_pieces)), roles.id_source)
    elif roles.ids is not None and count:
        numbers = range(*(ranges[roles.ids - len(names)][end] for end in ("start", "stop", "step")))
        if len(numbers) != count:
            raise ValueError(
                f"its index {columns[roles.ids].name!r} is a range of {len(numbers):,} ids, for {count:,} rows"
            )
        ids = np.arange(numbers.start, numbers.stop, numbers.step)
    return Vectors(narrowed(rows) if vector[0] in texts else rows, ids, column_names(columns, roles))


def read_parquet(request: Request) -> Vectors:
    def batches(names: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        if len(names) <= _FEW_COLUMNS:
            yield from file.iter_batches(rows, columns=names)
        else:  # Many columns decode several times faster a row group at a time.
            for group in range(file.num_row_groups):
                yield from filter(len, file.read_row_group(group, names).to_batches(rows))

    with parquet.ParquetFile(request.path) as file:
        return _read(request, file.schema_arrow, file.metadata.num_rows, batches)


def read_arrow(request: Request) -> Vectors:
    """The file form, or the stream that Hugging Face's data sets are kept in."""
    source = pa.memory_map(str(request.path))
    is_file = source.read_at(4, 0) in (b"ARRO", b"FEA1")
    table = feather.read_table(source) if is_file else pa.ipc.open_stream(source).read_all()
    table.validate(full=True)  # Offsets are used as they lie in the file.
    return _read(request, table.schema, len(table), lambda names, rows: filter(len, table.to_batches(rows)))
