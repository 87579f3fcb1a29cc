"""`read_metadata`: the columns of a table that are neither its vector nor its ids."""

import io
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivfkit._core.printable import printable
from ivfkit.inputs.columns import Column, IdSource, Kind, Wanted, some_of, vouched
from ivfkit.io import columnar, json_lines, text, vectors
from ivfkit.io.request import NoRowsError, Request, form_of
from ivfkit.io.text_layout import records
from ivfkit.metadata.columns import scattered
from ivfkit.metadata.given import is_storable, parse_columns
from ivfkit.metadata.schema import Schema, admitting

type _Values = Sequence[object] | pa.ChunkedArray
_Reader = Callable[[list[str]], dict[str, _Values]]
_A_LIST: list[object] = []  # Stands for any, so that no vector is held.
_INTEGER = r"^-?(0|[1-9][0-9]*)$"
_NUMBER = r"^[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?$|^-?(?i:inf|infinity)$"
_FIGURES = r"^[-+(\p{Sc}]?[0-9][0-9.,/: -]*\)?$|^[0-9]{1,2}[ -][A-Z][a-z]+[ -][0-9]{4}$"
_DIGITS_OR_ISO = r"^\+?[0-9]+$|^[0-9]{4}-[0-9]{2}-[0-9]{2}"
_LONG_DIGITS = r"^(\+[0-9]{7,}|-?[0-9]{16,})$"
_NO_VALUE = r"^(?i:na|nan|nat|n/a|#n/a|null|none|\\N)$"  # As R, NumPy, spreadsheets and databases write it.
_SPELLED_TYPES = (pa.timestamp("us"), pa.timestamp("us", "UTC"))


def _open_columnar(request: Request) -> tuple[list[Column], _Reader]:
    table = columnar.open_table(request.path)

    def read(names: list[str]) -> dict[str, _Values]:
        whole = columnar.flat(pa.concat_tables(pa.Table.from_batches([each]) for each in table.batches(names, 1 << 16)))
        return {name: whole[name] for name in names}

    if not table.length:
        raise NoRowsError("it holds no rows")
    return columnar.columns_in(table), read


def _open_json(request: Request) -> tuple[list[Column], _Reader]:
    """Any line may bring a new field."""
    columns = {column.name: column for column in json_lines.sampled(request.path)[1]}
    rows = [
        {name: _A_LIST if isinstance(value, list) else value for name, value in row.items()}
        for row in json_lines.rows_in(request.path)
    ]
    columns |= {name: Column(name, Kind.OTHER) for row in rows for name in row if name not in columns}
    return list(columns.values()), lambda names: {name: [row.get(name) for row in rows] for name in names}


def _open_text(request: Request) -> tuple[list[Column], _Reader]:
    head, layout = text.layout_of(request)

    def read(names: list[str]) -> dict[str, _Values]:
        places = [[column.name for column in layout.columns].index(name) for name in names]
        rows = []
        for start, fields in records(io.StringIO(text.rows_text(request.path, head), newline=""), layout.separator):
            if start >= layout.start:
                if len(fields) != len(layout.columns):
                    raise ValueError(
                        f"line {start + 1} has {len(fields)} fields, where others have {len(layout.columns)}"
                    )
                rows.append([fields[place].strip() or None for place in places])
        columns = {name: pa.array([row[at] for row in rows], pa.string()) for at, name in enumerate(names)}
        return {name: _as_points(each) if layout.decimal_comma else each for name, each in columns.items()}

    return layout.columns, read


def _all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())


def _given(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, _NO_VALUE), None, texts)


def _as_points(texts: pa.Array) -> pa.Array:
    pointed = pc.replace_substring(texts, ",", ".")
    return pointed if _all_match(_given(pointed), _NUMBER) else texts


def _warn_if_figures(name: str, texts: pa.Array) -> None:
    """As text, they would be filtered in the order of their characters."""
    if 2 * len(texts.filter(pc.match_substring_regex(texts, _FIGURES))) > len(texts) - texts.null_count:
        odd = texts.filter(pc.invert(pc.match_substring_regex(texts, f"{_NUMBER}|{_DIGITS_OR_ISO}")))
        if len(odd):
            cause = f"{odd[0].as_py()[:40]!r} is neither a plain number nor a date such as 2024-01-31"
            warnings.warn(f"column {name!r} is read as text, since {cause}", stacklevel=2)


def _typed(name: str, texts: pa.Array) -> pa.Array:
    """Only if every value is plainly spelled as that type. So 007 stays text, and so do hashes and phone numbers."""
    given = _given(texts)
    if _all_match(given, "^(?i:true|false)$"):
        return given.cast(pa.bool_())
    if _all_match(given, _INTEGER):
        kinds: tuple[pa.DataType, ...] = (pa.int64(),)
    elif _all_match(given, _NUMBER):
        kinds = () if pc.any(pc.match_substring_regex(given, _LONG_DIGITS)).as_py() else (pa.float64(),)
    else:
        kinds = _SPELLED_TYPES if given.null_count < len(given) else ()
    for kind in kinds:
        try:
            return given.cast(kind)
        except pa.ArrowInvalid:
            continue
    _warn_if_figures(name, given)
    return texts


_OPENERS = {"read_table": _open_columnar, "read_json_lines": _open_json, "read_text": _open_text}


def _can_be_held(values: _Values) -> bool:
    return _A_LIST not in values if isinstance(values, Sequence) else is_storable(values.type)


def _read_file(request: Request, names: Sequence[str] | None) -> dict[str, _Values]:
    opener = _OPENERS.get(vectors.TABLES.get(form_of(request.path), "").partition(".")[2])
    if opener is None:
        raise ValueError("it is not a table, so it has no other columns")
    columns, read = opener(request)
    named = [column.name for column in columns if column.name]
    if len(set(named)) < len(named):
        raise ValueError("two of its columns have the same name")
    if names is not None:
        if unknown := [name for name in names if name not in named]:
            raise ValueError(f"it has no column {unknown[0]!r}, only {some_of(named)}")
        return read(list(names)) if names else {}
    roles = request.wanted.roles(columns)
    is_guess = roles.ids is not None and roles.id_source is IdSource.WORDS
    used = roles.vector if is_guess else roles.used
    others = [
        column.name
        for place, column in enumerate(columns)
        if column.name and place not in used and column.kind is not Kind.VECTOR
    ]
    found = read(others) if others else {}
    if (
        is_guess
        and (name := columns[roles.ids or 0].name) in found
        and vouched(np.array(found[name], object), IdSource.WORDS) is not None
    ):
        del found[name]
    return {name: values for name, values in found.items() if _can_be_held(values)}


def read_columns(request: Request, names: Sequence[str] | None, texts: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Columns among `texts` stay text, even where a text file spells only numbers."""
    pieces = []
    for file in vectors.files_at(request.path):
        try:
            with vectors.blaming(file):
                pieces.append(_read_file(request._replace(path=file), names))
        except NoRowsError:
            continue
    if not pieces:
        raise ValueError(f"{request.path} holds no rows")
    if odd := {name for piece in pieces for name in piece.keys() ^ pieces[0].keys()}:
        raise ValueError(printable(f"the shards of {request.path} differ in {some_of(sorted(odd))}; name the columns"))
    return {name: _joined(request.path, name, [piece[name] for piece in pieces], name in texts) for name in pieces[0]}


def _joined(path: Path, name: str, pieces: list[_Values], is_text: bool) -> np.ndarray:
    if not is_text and all(isinstance(piece, pa.StringArray) for piece in pieces):
        pieces = [_typed(name, pa.concat_arrays(pieces))]  # From text files, whose shards must be judged together.
    try:
        ends = np.cumsum(list(map(len, pieces))).tolist()
        parts = [
            (slice(end - len(piece), end), parse_columns({name: piece}, len(piece)))
            for piece, end in zip(pieces, ends, strict=True)
        ]
        schema: Schema = {}
        for _, part in parts:
            schema = admitting(schema, part)[0]
        return scattered(ends[-1], parts)[name].values()
    except (TypeError, ValueError) as error:
        raise ValueError(printable(f"{path}: {error}")) from error


def read_metadata(
    path: str | os.PathLike[str], columns: str | Sequence[str] | None = None, *, member: str | None = None,
    id_column: str | int | None = None, header: bool | None = None,
) -> dict[str, np.ndarray]:  # fmt: skip
    """Read columns of a table or its shards, as a dict for `metadata=`. Rows are in the order of `read_vectors`.

    Args:
        columns: Their names. By default, all but the vector and the ids, and any whose type an index cannot hold.
        member, id_column, header: As for `read_vectors`.
    """
    names = [columns] if isinstance(columns, str) else columns
    return read_columns(Request(Path(path), Wanted(None, member, id_column), header), names)
