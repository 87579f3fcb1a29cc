"""Arrow tables and data frames, as vectors and ids."""

import contextlib
import numbers
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard

import numpy as np

from ivfkit._core.arrays import from_arrow, is_arrow_list, library_of
from ivfkit.inputs.columns import Column, Kind, Wanted
from ivfkit.inputs.spelled import kind_of, vectors_from

if TYPE_CHECKING:
    import pyarrow as pa

SAMPLE_ROWS = 8
_UNNAMED_INDEXES = ("__index_level_", "__null_dask_index__")
_EXACT_FLOATS = 2**53


class Frame(Protocol):
    """Of pandas, polars or Arrow."""

    columns: Sequence[object]

    def __len__(self) -> int: ...

    def __getitem__(self, which: object) -> "Frame": ...


def is_text(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def kind_of_type(kind: "pa.DataType") -> Kind:
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    if is_arrow_list(kind):
        inner = kind_of_type(kind.value_type)
        return Kind.VECTOR if inner in (Kind.NUMBER, Kind.VECTOR) else Kind.OTHER if inner is Kind.TEXT else Kind.UNREAD
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return Kind.UNREAD
    if pa.types.is_dictionary(kind):
        return kind_of_type(kind.value_type)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return Kind.NUMBER if is_number or pa.types.is_decimal(kind) else Kind.TEXT if is_text(kind) else Kind.OTHER


def kind_of_values(values: Sequence[object]) -> Kind:
    """Of some of a column's Python objects."""
    present = [value for value in values if value is not None and value is not np.nan]
    if present and all(isinstance(value, str) for value in present):
        kind = kind_of(list(map(str, present)))
        return {Kind.NUMBER: Kind.UNREAD, Kind.OTHER: Kind.TEXT}.get(kind, kind)
    lists = [value for value in present if isinstance(value, list | tuple) or getattr(value, "shape", None)]
    if lists:  # One bad value must not make a column of vectors into one that is passed over.
        items = [item for value in lists for item in value[:SAMPLE_ROWS]]  # type: ignore[index]
        is_numeric = (
            kind_of_values(items) in (Kind.NUMBER, Kind.VECTOR) or kind_of(list(map(str, items))) is Kind.NUMBER
        )
        return (
            Kind.VECTOR if is_numeric else Kind.UNREAD if any(isinstance(item, dict) for item in items) else Kind.OTHER
        )
    if not present or isinstance(present[0], bytes):
        return Kind.UNREAD
    return Kind.NUMBER if any(isinstance(value, numbers.Number | np.bool_) for value in present) else Kind.OTHER


def columns_of(sample: "pa.Table") -> list[Column]:
    """Text may turn out to be vectors."""
    kinds = [kind_of_type(field.type) for field in sample.schema]
    return [
        Column(name, kind_of_values(sample[place][:SAMPLE_ROWS].to_pylist()) if kind is Kind.TEXT else kind)
        for place, (name, kind) in enumerate(zip(sample.column_names, kinds, strict=True))
    ]


def with_indexes(columns: list[Column], schema: "pa.Schema") -> list[Column]:
    """Marks those that were a pandas index. An unnamed one of integers is a leftover, and is not offered as ids."""
    indexes, marked = (schema.pandas_metadata or {}).get("index_columns", []), []
    for name, kind, _ in columns:
        if name.startswith(_UNNAMED_INDEXES):
            marked.append(Column("", Kind.OTHER, kind is Kind.TEXT))
        else:
            marked.append(Column(name, kind, name in indexes))
    return marked


def matrix_of(batch: "pa.RecordBatch | pa.Table", first_row: int = 0) -> np.ndarray:
    """All its columns, side by side."""
    import pyarrow as pa

    kinds = set(batch.schema.types)
    if isinstance(batch, pa.RecordBatch) and kinds in ({pa.float32()}, {pa.float64()}):
        with contextlib.suppress(pa.ArrowTypeError):  # A null, which is named below.
            return np.asarray(batch.to_tensor().to_numpy())
    pieces = []
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        kind = kind_of_type(column.type)
        if kind is Kind.TEXT and batch.num_columns == 1 and len(column) and not column.null_count:
            return vectors_from(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column, first_row)
        if kind not in (Kind.NUMBER, Kind.VECTOR) and not column.null_count:
            raise ValueError(f"column {name!r} holds {column.type}, not numbers")
        pieces.append(from_arrow(column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column, first_row))
    return pieces[0] if len(pieces) == 1 and pieces[0].ndim == 2 else np.column_stack(pieces)


def ids_of(column: "pa.ChunkedArray") -> np.ndarray:
    """Integers as they are, and anything else as `str`."""
    import pyarrow as pa

    kind = getattr(column.type, "storage_type", column.type)
    ids = from_arrow(pa.array(column.to_pylist()) if pa.types.is_dictionary(kind) else column)
    if kind == pa.binary(16):
        return np.array([str(uuid.UUID(bytes=raw)) for raw in ids], object)
    if ids.dtype.kind == "f":
        if not ((ids == np.round(ids)) & (abs(ids) < _EXACT_FLOATS)).all():
            raise ValueError("its ids are floats, which may have been rounded; store them as integers or strings")
        return ids.astype(np.int64)
    if ids.dtype.kind in "iu" or kind_of_type(kind) is Kind.TEXT:
        return ids
    return np.array([value.decode() if isinstance(value, bytes) else str(value) for value in ids], object)


def is_table(value: object) -> TypeGuard[Frame]:
    return (
        library_of(value) in ("pandas", "polars", "pyarrow")
        and hasattr(type(value), "__len__")
        and hasattr(value, "columns")
    )


def _columns_of_frame(frame: Frame) -> list[Column]:
    if library_of(frame) != "pandas":
        head = _as_arrow(frame[:SAMPLE_ROWS])
        return with_indexes(columns_of(head), head.schema)
    head = frame.iloc[:SAMPLE_ROWS]  # type: ignore[attr-defined]
    return [
        Column(str(name), Kind.NUMBER if dtype.kind in "fiubc" else kind_of_values(head.iloc[:, place].tolist()))
        for place, (name, dtype) in enumerate(head.dtypes.items())
    ]


def _as_arrow(frame: Frame) -> "pa.Table":
    return frame.to_arrow() if hasattr(frame, "to_arrow") else frame


def frame_vectors(frame: Frame, every_number: bool = False) -> np.ndarray:
    """With `every_number`, a frame that holds nothing but numbers is taken whole, as scikit-learn would take it."""
    columns = _columns_of_frame(frame)
    is_whole = not len(frame) or (every_number and all(column.kind is Kind.NUMBER for column in columns))
    chosen = list(range(len(columns))) if is_whole else Wanted().choose_vector(columns)
    chosen = sorted(chosen) if len(chosen) == len(columns) else chosen  # Then it is a matrix, as `to_numpy` gives it.
    if library_of(frame) != "pandas":
        return matrix_of(_as_arrow(frame).select(chosen))
    part = frame if chosen == list(range(len(columns))) else frame.iloc[:, chosen]  # type: ignore[attr-defined]
    values = np.asarray(part)
    if is_whole or columns[chosen[0]].kind is not Kind.VECTOR:
        return values
    if not isinstance(values[0, 0], str):
        return values[:, 0]
    import pyarrow as pa

    return matrix_of(pa.table([pa.array(values[:, 0], from_pandas=True)], [columns[chosen[0]].name]))


def frame_ids(frame: object) -> np.ndarray | None:
    """From a column that is named as holding them, if this is a table."""
    if not is_table(frame):
        return None
    index = getattr(frame, "index", None)
    index_names = [str(index.name)] if index is not None and library_of(frame) == "pandas" else []
    names = list(dict.fromkeys([*map(str, getattr(frame, "column_names", None) or frame.columns), *index_names]))
    try:
        name = Wanted().choose_ids(names)
    except ValueError as error:
        raise ValueError(f"{str(error).partition(';')[0]}; pass one of them as ids") from None
    if name is None:
        return None
    if library_of(frame) == "pandas":
        return np.asarray(frame[name] if name in frame.columns else index)
    return ids_of(_as_arrow(frame[name]))
