"""Users' metadata, as columns."""

import datetime
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ivfkit._core.arrays import as_array, library_of, to_host
from ivfkit.inputs.tables import Frame, is_table, is_text
from ivfkit.metadata.columns import MISSING, Column, Columns, Kind
from ivfkit.metadata.conditions import microseconds
from ivfkit.metadata.schema import MOST_COLUMNS
from ivfkit.metadata.texts import TextList

if TYPE_CHECKING:
    import pyarrow as pa

type Metadata = Mapping[str, object] | Frame
LONGEST_NAME = 256
_BOOLEANS = {bool, np.bool_}
_KINDS = "integers, floats, booleans, strings or datetimes"


def parse_columns(metadata: Metadata | None, count: int) -> Columns:
    """A single value stands for every row's."""
    if metadata is None:
        return {}
    if is_table(metadata):
        names = list(getattr(metadata, "column_names", metadata.columns))
    elif isinstance(metadata, Mapping):
        names = list(metadata)
    else:
        raise TypeError(f"metadata must be a dict of columns or a table, not {type(metadata).__name__}")
    if len(names) > MOST_COLUMNS or len(set(names)) < len(names):
        raise ValueError(f"metadata must have at most {MOST_COLUMNS:,} columns, with different names")
    columns = {}
    for name in names:
        if not isinstance(name, str) or name.startswith("$") or len(name) > LONGEST_NAME:
            raise ValueError(f"a column's name must be text of up to {LONGEST_NAME} characters, and not start with $")
        column = columns[str(name)] = _named_column(name, metadata[name], count)
        if len(column.codes) != count:
            raise ValueError(f"column {name!r} has {len(column.codes):,} values for {count:,} rows")
    return columns


def _named_column(name: str, values: object, count: int) -> Column:
    import pyarrow as pa

    try:
        if isinstance(values, Mapping | set | frozenset):
            raise TypeError(f"it must be a sequence with a value for each row, not a {type(values).__name__}")
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            return column_of(_from_objects([values])).take(np.zeros(count, np.intp))
        return column_of(_as_arrow(values))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        kind = ValueError if type(error) in (ValueError, OverflowError, UnicodeEncodeError) else TypeError
        is_ours = type(error) in (ValueError, TypeError)
        cause = error if is_ours else f"its values must be all {_KINDS}, and fit in 64 bits ({error})"
        raise kind(f"column {name!r}: {cause}") from error


def _as_arrow(values: Iterable[object]) -> "pa.Array | pa.ChunkedArray":
    import pyarrow as pa

    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if library_of(values) == "pyarrow":
        return values
    if hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray):
        values = to_host(as_array(values))
    if isinstance(values, np.ndarray):
        if values.dtype.kind == "M":
            return pa.array(values.astype(np.promote_types(values.dtype, "M8[s]")), from_pandas=True)
        if values.dtype.kind not in "OUT":
            return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), from_pandas=True)
        values = values.tolist()
    if library_of(values) == "pandas" and getattr(values, "dtype", object) != np.dtype(object):
        return pa.array(values, from_pandas=True)
    return _from_objects(list(values))


def _is_missing(value: object) -> bool:
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None) or value != value


def _moment(value: object) -> int | None:
    if _is_missing(value):
        return None
    if isinstance(value, str) or (found := microseconds(value)) is None:
        raise ValueError(f"its values must be all datetimes, in whole microseconds, and {value!r} is not one")
    return found


def _from_objects(values: list[object]) -> "pa.Array":
    """PyArrow would force a mixture into the type of its first value, and drop nanoseconds."""
    import pyarrow as pa

    kinds = set(map(type, values)) - {type(None)}
    is_plain = kinds in ({datetime.date}, {datetime.datetime})
    if not is_plain and any(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
        return pa.array(list(map(_moment, values)), pa.timestamp("us"))
    if kinds & _BOOLEANS and kinds - _BOOLEANS and not all(type(v) in _BOOLEANS or _is_missing(v) for v in values):
        raise TypeError("it mixes booleans with other values")
    return pa.array(values, from_pandas=True)


def is_storable(kind: "pa.DataType") -> bool:
    from pyarrow import types

    tests = (
        types.is_null,
        types.is_boolean,
        types.is_integer,
        types.is_floating,
        types.is_timestamp,
        types.is_date,
        is_text,
    )
    return any(test(kind.value_type if types.is_dictionary(kind) else kind) for test in tests)


def column_of(array: "pa.Array | pa.ChunkedArray") -> Column:
    import pyarrow as pa

    if not is_storable(array.type):
        raise TypeError(f"it holds {array.type}, not {_KINDS}")
    if pa.types.is_dictionary(array.type):
        decoded = pa.large_string() if is_text(array.type.value_type) else array.type.value_type
        array = array.cast(pa.dictionary(pa.int64(), decoded)).cast(decoded)
    array = array.cast(pa.large_string()) if is_text(array.type) else array
    array, kind = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, array.type
    is_missing = array.is_null().to_numpy(zero_copy_only=False)
    if is_missing.all():
        return Column.blank(len(array))
    if pa.types.is_floating(kind):
        return Column.of_floats(array.to_numpy(zero_copy_only=False))
    if is_text(kind):
        coded = array.dictionary_encode()
        codes = coded.indices.fill_null(0).to_numpy()
        return Column.of(Kind.STRING, codes, is_missing, TextList(coded.dictionary.to_pylist()))
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        ours, array = Kind.DATETIME, _in_microseconds(array)
    else:
        ours = Kind.INTEGER if pa.types.is_integer(kind) else Kind.BOOLEAN
    codes = array.cast(pa.int64(), safe=False).fill_null(0).to_numpy()
    if codes.min() == MISSING or (kind == pa.uint64() and codes.min() < 0):
        raise ValueError("its integers must be smaller than 2^63; give hashes as strings")
    return Column.of(ours, codes, is_missing)


def _in_microseconds(array: "pa.Array") -> "pa.Array":
    import pyarrow as pa

    try:
        return array.cast(pa.timestamp("us", getattr(array.type, "tz", None)))
    except pa.ArrowInvalid as error:
        raise ValueError(f"datetimes are kept in whole microseconds, so round them first ({error})") from error
