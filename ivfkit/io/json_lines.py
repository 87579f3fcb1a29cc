"""JSON Lines. PyArrow parses a regular file, and Python's json module one that it refuses."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from ivfkit._core.arrays import check_widths
from ivfkit.inputs.columns import Column, Kind
from ivfkit.inputs.spelled import NotANumberError, numbers_from
from ivfkit.inputs.tables import ids_of, kind_of_type, kind_of_values, matrix_of
from ivfkit.io.request import Request, Vectors, open_bytes, open_text
from ivfkit.io.stacking import column_names, narrowed, stacked, table_matrix

_SAMPLE_ROWS, _BATCH_ROWS = 20, 1024
_BARE = "vector"  # The name of a line that is only a list.

Row = dict[str, object]


def _flat(value: object, prefix: str = "") -> Row:
    if not isinstance(value, dict):
        return {prefix[:-1] or _BARE: value}
    return {name: inner for key, each in value.items() for name, inner in _flat(each, f"{prefix}{key}.").items()}


def rows_in(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                yield from [_flat(json.loads(line))] if line.strip() else ()
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply")
                raise ValueError(
                    f"line {number} is not a whole JSON value ({cause}); write one record a line"
                ) from None


def _parse_regular(
    path: Path, first: Row, vector: list[str], id_names: list[str]
) -> tuple[np.ndarray, pa.Table] | None:
    types = {float: pa.float64(), int: pa.float64(), list: pa.list_(pa.float64())}
    fields = [(name, types.get(type(first.get(name)), pa.string())) for name in vector]
    fields += [(name, pa.int64() if isinstance(first.get(name), int) else pa.string()) for name in id_names]
    try:
        with open_bytes(path) as stream:
            options = arrow_json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore")
            table = arrow_json.read_json(stream, arrow_json.ReadOptions(block_size=1 << 22), options)
        return (
            None if any(column.null_count for column in table.columns) else (table_matrix(table.select(vector)), table)
        )
    except ValueError:
        return None


def _batch_matrix(batch: list[Row], vector: list[str], done: int) -> np.ndarray:
    """Numbers in quotes are taken a row at a time, and so is a batch with a value that is no number."""
    try:
        table = pa.table({name: [row[name] for row in batch] for name in vector})
        kinds = set(map(kind_of_type, table.schema.types))
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        kinds = {Kind.OTHER}
    if kinds <= {Kind.NUMBER, Kind.VECTOR} or (kinds == {Kind.TEXT} and len(vector) == 1):
        return matrix_of(table, done)
    if len(batch) > 1:
        rows = [_batch_matrix([row], vector, done + n)[0] for n, row in enumerate(batch)]
        check_widths(np.array(list(map(len, rows))), done)
        return np.array(rows)
    try:
        return numbers_from(pa.array(list(map(str, np.ravel(np.array([batch[0][name] for name in vector], object))))))[
            None
        ]
    except NotANumberError as error:
        raise ValueError(f"row {done} {error}") from None


def _parse_forgivingly(path: Path, vector: list[str], id_names: list[str]) -> tuple[np.ndarray, pa.Table]:
    rows, pieces, ids, done = rows_in(path), [], [], 0
    while batch := list(islice(rows, _BATCH_ROWS)):
        for number, row in enumerate(batch, done):
            if missing := [name for name in vector + id_names if row.get(name) is None]:
                raise ValueError(f"row {number} has no {missing[0]!r}")
        pieces.append(_batch_matrix(batch, vector, done).astype(np.float64))
        ids += [row[name] for row in batch for name in id_names]
        done += len(batch)
    are_numbers = all(isinstance(each, int | float) and abs(each) < 2**63 for each in ids)
    return stacked(pieces, done), pa.table(dict.fromkeys(id_names, ids if are_numbers else list(map(str, ids))))


def sampled(path: Path) -> tuple[list[Row], list[Column]]:
    sample = list(islice(rows_in(path), _SAMPLE_ROWS))
    names = {name: None for row in sample for name in row}
    return sample, [Column(name, kind_of_values([row.get(name) for row in sample])) for name in names]


def read_json_lines(request: Request) -> Vectors:
    sample, columns = sampled(request.path)
    names = [column.name for column in columns]
    if names == [_BARE] and columns[0].kind is not Kind.VECTOR:
        raise ValueError("it is not JSON Lines of vectors; write one record, or one list of numbers, a line")
    roles = request.wanted.roles(columns)
    vector, id_names = [names[place] for place in roles.vector], [] if roles.ids is None else [names[roles.ids]]
    parsed = _parse_regular(request.path, sample[0], vector, id_names)
    rows, table = parsed or _parse_forgivingly(request.path, vector, id_names)
    ids = ids_of(table[id_names[0]]) if id_names else None
    return Vectors(narrowed(rows), ids, column_names(columns, roles), roles.id_source)
