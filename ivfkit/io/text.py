"""CSV, TSV, word2vec and GloVe text, in UTF-8.

PyArrow parses a regular file. One that it refuses goes through Python's csv module, which forgives padding and blank
rows, and knows the line that is at fault.
"""

import io
import re
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ivfkit.inputs.columns import IdSource, Kind, Roles
from ivfkit.inputs.spelled import NotANumberError, numbers_from, vectors_from
from ivfkit.io.request import Request, Vectors, open_bytes, open_text
from ivfkit.io.stacking import column_names, narrowed, stacked, table_matrix
from ivfkit.io.text_layout import Layout, detect, records, with_vectors_quoted

_SAMPLE_ROWS, _FEWEST_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 60, 8, 1 << 14
_MOST_SAMPLE_LINES = 1 << 14
_BATCH_VALUES = 1 << 18


def _head(file: TextIO) -> str:
    """Whole rows, though a quoted cell may take many lines."""
    lines, rows, size, quotes = [], 0, 0, 0
    for line in islice(file, _MOST_SAMPLE_LINES):
        lines.append(line)
        quotes = quotes + line.count('"') if quotes % 2 or re.search(r'(^|[,;|\t]) ?"[\w.]*[\[{(]', line) else 0
        rows, size = rows + (quotes % 2 == 0), size + len(line)
        if quotes % 2 == 0 and rows >= (_FEWEST_SAMPLE_ROWS if size > _SAMPLE_CHARACTERS else _SAMPLE_ROWS):
            break
    if any("\0" in line for line in lines):
        raise ValueError("it holds zero bytes, so its encoding is not UTF-8; save it as UTF-8 text")
    return "".join(lines)


def typed_ids(texts: pa.Array) -> np.ndarray:
    """Integers only if each is spelled as one, so that 007 stays text."""
    if pc.all(pc.match_substring_regex(texts, r"^(0|[1-9][0-9]{0,18})$")).as_py():
        numbers = texts.cast(pa.uint64()).to_numpy()
        if numbers.max() < 2**63:
            return np.asarray(numbers, np.int64)
    return np.asarray(texts.to_numpy(zero_copy_only=False))


def _unlabelled_blanks(layout: Layout) -> list[int]:
    return [place for place, (name, kind, _) in enumerate(layout.columns) if kind is Kind.OTHER and not name]


def _parse_regular(
    request: Request, layout: Layout, roles: Roles, head: str
) -> tuple[np.ndarray, pa.Array | None] | None:
    lines, is_words = io.StringIO(head, newline="").readlines(), layout.separator == " "
    has_trailing_space = is_words and lines[layout.start].rstrip("\r\n").endswith(" ")
    names = list(map(str, range(len(layout.columns) + has_trailing_space)))
    blanks = [names[place] for place in _unlabelled_blanks(layout)] + names[len(layout.columns) :]
    types = {
        names[place]: pa.float64() if layout.columns[place].kind is Kind.NUMBER else pa.string()
        for place in roles.vector
    }
    types |= dict.fromkeys(blanks, pa.null()) | ({} if roles.ids is None else {names[roles.ids]: pa.string()})
    block = max(1 << 20, min(1024 * len(head) // len(lines), 1 << 24), 4 * len(head))
    try:
        with open_bytes(request.path) as stream:
            table = csv.read_csv(
                stream,
                csv.ReadOptions(column_names=names, skip_rows=layout.start, block_size=block),
                csv.ParseOptions(
                    delimiter=layout.separator,
                    quote_char=not is_words and '"',
                    newlines_in_values=not is_words and '"' in head,
                ),
                csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[""],
                    decimal_point=".,"[layout.decimal_comma],
                ),
            )
        labels = None if roles.ids is None else table[names[roles.ids]].combine_chunks()
        if labels is not None and pc.any(pc.match_substring_regex(labels, r"^$|^ | $")).as_py():
            return None
        return table_matrix(table.select([names[place] for place in roles.vector])), labels
    except ValueError:
        return None


def _parse_forgivingly(text: str, layout: Layout, roles: Roles) -> tuple[np.ndarray, pa.Array | None]:
    width, blanks, pieces, labels = len(layout.columns), _unlabelled_blanks(layout), [], []
    is_spread, done = len(roles.vector) > 1 or layout.columns[roles.vector[0]].kind is Kind.NUMBER, 0
    rows = (row for row in records(io.StringIO(text, newline=""), layout.separator) if row.start >= layout.start)
    while batch := list(islice(rows, _BATCH_VALUES // width + 1)):
        for number, (start, fields) in enumerate(batch, done):
            if len(fields) != width:
                raise ValueError(
                    f"line {start + 1} (row {number}) has {len(fields)} fields, where other rows have {width}"
                )
            if any(fields[place].strip() for place in blanks):
                raise ValueError(
                    f"line {start + 1} (row {number}) has a value in a column that earlier rows leave empty"
                )
            if roles.ids is not None and not fields[roles.ids].strip():
                raise ValueError(
                    f"line {start + 1} (row {number}) has no id; if none has, say id_column='' or --id-column ''"
                )
        texts = pc.utf8_trim(pa.array([fields[place] for _, fields in batch for place in roles.vector]), " \t\u00a0")
        try:
            values = numbers_from(texts, layout.decimal_comma) if is_spread else vectors_from(texts, done)
        except NotANumberError as error:
            row, place = divmod(error.place, len(roles.vector))
            raise ValueError(
                f"line {batch[row].start + 1} (row {done + row}), column {roles.vector[place]} {error}"
            ) from None
        pieces.append(values.reshape(len(batch), -1))
        labels += [] if roles.ids is None else [fields[roles.ids] for _, fields in batch]
        done += len(batch)
    quoted = set(re.findall(r'"((?:[^"]|"")*)"', text)) if any(label.endswith(" ") for label in labels) else set()
    labels = [label if label.replace('"', '""') in quoted else label.rstrip(" ") for label in labels]
    return stacked(pieces, done), pa.array(labels) if labels else None


def layout_of(request: Request) -> tuple[str, Layout]:
    """Also gives the lines that it was told from."""
    with open_text(request.path) as file:
        head = _head(file)
    return head, detect(io.StringIO(with_vectors_quoted(head), newline="").readlines(), request.header)


def rows_text(path: Path, head: str) -> str:
    with open_text(path) as file:
        return file.read() if with_vectors_quoted(head) == head else with_vectors_quoted(file.read())


def read_text(request: Request) -> Vectors:
    head, layout = layout_of(request)
    roles = request.wanted.roles(layout.columns)
    rows, labels = _parse_regular(request, layout, roles, head) or _parse_forgivingly(
        rows_text(request.path, head), layout, roles
    )
    if layout.promised_rows not in (None, len(rows)):
        raise ValueError(f"it ends at row {len(rows)}, but its first line promises {layout.promised_rows} rows")
    if labels is None:
        return Vectors(narrowed(rows), None, column_names(layout.columns, roles))
    is_total = len(labels) > 2 and re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", labels[-1].as_py())
    if is_total and np.allclose(rows[-1], rows[:-1].sum(axis=0), atol=0.01):
        raise ValueError(f"row {len(labels) - 1} is the total of the rows above it, not a vector; delete it")
    source = roles.id_source if layout.promised_rows is None else IdSource.NAMED
    return Vectors(narrowed(rows), typed_ids(labels), column_names(layout.columns, roles), source)
