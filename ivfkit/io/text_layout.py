"""A text file's separator, header and kinds of column, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ivfkit.inputs.columns import Column, Kind, is_id_name
from ivfkit.inputs.spelled import is_number, kind_of, values_in
from ivfkit.io.request import NoRowsError

_SEPARATORS = ("\t", ";", "|", ",", " ")
_INDEX_NAME = re.compile(r"|index|Unnamed: \d+(\.\d+)?")
_BARE_VECTOR = re.compile(r'"[^"]*"|(?:^|(?<=[,;|\t])) ?([\[{(][-+.,\deE\s]+[\]})])(?=[,;|\t\r]|$)', re.MULTILINE)
_SURE_OF_NAMES_ABOVE_FLOATS, _SURE_OF_NAMES = 4, 8  # Columns of 0, 1, 2 and so on.


class Record(NamedTuple):
    start: int  # The lines before it.
    fields: list[str]


class Layout(NamedTuple):
    separator: str
    start: int  # The lines before the first row.
    columns: list[Column]
    decimal_comma: bool
    promised_rows: int | None  # By word2vec's first line.


def with_vectors_quoted(text: str) -> str:
    return _BARE_VECTOR.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)


def records(lines: Iterable[str], separator: str, strict: bool = True) -> Iterator[Record]:
    """The rows that are not blank. In word-vector files, a quote is a word like any other."""
    quoting: Literal[0, 3] = csv.QUOTE_NONE if separator == " " else csv.QUOTE_MINIMAL
    csv.field_size_limit(2**31 - 1)
    reader, start = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict), 0
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield Record(start, fields[:-1] if separator == " " and not fields[-1] else fields)
            start = reader.line_num
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {start + 1} has broken quoting or is cut short ({error})") from error


def _numbers_in(fields: list[str]) -> float:
    """Pieces of a wrongly cut row can look like vectors with no brackets, so those do not add up."""
    counts = [values_in(field.strip()) for field in fields]
    return max(sum(count for count in counts if count % 1 != 0.5), *counts)


def _typical(sample: list[Record]) -> tuple[float, list[list[str]]]:
    """The rows of the width that holds the most numbers, and how many that is."""
    numbers: Counter[int] = Counter()
    counts = [_numbers_in(fields) for _, fields in sample]
    for (_, fields), count in zip(sample, counts, strict=True):
        numbers[len(fields)] += round(4 * count)
    width, total = next(iter(numbers.most_common(1)), (0, 0))
    return total, [fields for (_, fields), count in zip(sample, counts, strict=True) if len(fields) == width and count]


def _numbers_the_columns(record: Record, values: list[int], below: list[list[str]]) -> bool:
    """Whether a row with numbers in it is a header of 0, 1, 2, as pandas writes, or of 1, 2, 3."""
    fields = [field.strip() for field in record.fields]
    numbers = [fields[place] for place in values if is_number(fields[place])]
    if not below or not numbers or numbers not in ([str(first + n) for n in range(len(numbers))] for first in (0, 1)):
        return False
    if len(numbers) < len(values) or not fields[0] or any(map(is_id_name, fields)):
        return numbers[0] == "0" or len(numbers) >= _SURE_OF_NAMES_ABOVE_FLOATS
    has_integers = any(row[place].strip().isdecimal() for row in below for place in values)
    if len(numbers) >= (_SURE_OF_NAMES if has_integers else _SURE_OF_NAMES_ABOVE_FLOATS - (len(fields) > len(values))):
        return not has_integers or (numbers[0] == "0" and below[0][values[0]].strip() != str(len(numbers)))
    if numbers[0] == "1" or (len(numbers) > 1 and below[0] == [str(len(numbers) + n) for n in range(len(numbers))]):
        return False
    raise ValueError(
        f"line {record.start + 1} could be column names or a vector; say which with header= or --header/--no-header"
    )


def _first_row_of_cells(sample: list[Record], place: int, width: int, header: bool | None) -> int:
    """A header has a name where the rows have a vector. Anything else just above the first vector is a broken row."""
    cells = [fields[place].strip() if len(fields) == width else "title" for _, fields in sample]
    first = next(number for number, cell in enumerate(cells) if values_in(cell) > 1)
    while first and (kind_of(cells[first - 1 : first]) is Kind.UNREAD or not cells[first - 1]):
        first -= 1
    return first + bool(header and not first)


def _first_row(sample: list[Record], kinds: list[Kind], header: bool | None) -> int:
    """Skips titles and a header. Anything that holds numbers where vectors do is a row, even a broken one."""
    values = [place for place, kind in enumerate(kinds) if kind is Kind.NUMBER]
    if Kind.VECTOR in kinds:
        return _first_row_of_cells(sample, kinds.index(Kind.VECTOR), len(kinds), header)
    for number, (_, fields) in enumerate(sample):
        words = sum(not values_in(field.strip()) for field in fields if field.strip())
        if any(values_in(fields[place].strip()) for place in values if place < len(fields)):
            if len(fields) == len(kinds):
                has_names = (
                    number > 0 and len(sample[number - 1].fields) == len(kinds) and all(sample[number - 1].fields[1:])
                )
                below = [row for _, row in sample[number + 1 :] if len(row) == len(kinds)]
                is_header = _numbers_the_columns(sample[number], values, below) if header is None else header
                return number + (is_header and not (header and has_names))
            if words <= 1 and not fields[0].startswith("#"):
                return number
    raise ValueError("its first lines hold no row of numbers")


def _named(kinds: list[Kind], header: list[str]) -> list[Column]:
    names = [name.strip().removeprefix("#").strip() for name in header]
    names = ["", *names] if len(names) == len(kinds) - 1 > 1 else names  # R names no column of row names.
    if len(names) != len(kinds) or (len(names) > 2 and not any(names[1:])):
        return [Column("", kind) for kind in kinds]
    columns: list[Column] = []
    for name, kind in zip(names, kinds, strict=True):
        is_index = all(column.is_index for column in columns[-1:]) and bool(_INDEX_NAME.fullmatch(name))
        is_index &= kind in (Kind.NUMBER, Kind.TEXT) and len(columns) + 1 < len(names)
        columns.append(Column("" if is_index else name, Kind.NUMBER if name and kind is Kind.OTHER else kind, is_index))
    return columns


def _has_decimal_commas(numbers: list[str]) -> bool:
    """Not if every comma could mark thousands."""
    with_commas = [number for number in numbers if "," in number]
    return not all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", number) for number in with_commas)


def detect(lines: list[str], header: bool | None) -> Layout:
    samples = {separator: list(records(lines, separator, strict=False)) for separator in _SEPARATORS}
    typical = {separator: _typical(sample) for separator, sample in samples.items()}
    separator = max(typical, key=lambda separator: typical[separator][0])
    sample, rows, promised = samples[separator], typical[separator][1], None
    if not rows:
        raise (ValueError if len(sample) > 1 else NoRowsError)("its first lines hold no row of numbers")
    kinds = [kind_of(list(column)) for column in zip(*rows[len(rows) // 3 :], strict=True)]
    if (
        separator == " "
        and re.fullmatch(rf"\d+ {len(kinds) - 1}", " ".join(sample[0].fields))
        and (len(kinds) > 2 or kinds[0] is Kind.TEXT)
    ):
        promised, sample, kinds[0] = int(sample[0].fields[0]), sample[1:], Kind.TEXT
    if (
        any(re.fullmatch(r"[\w.]*[\[{(]+[-+.\deE]*", field.strip()) for field in rows[-1])
        and rows[-1][-1].rstrip()[-1:] in "]})"
    ):
        raise ValueError("its vectors are in brackets that the separator cuts through; put each vector in quotes")
    first = _first_row(sample, kinds, header)
    if first == len(sample):
        raise NoRowsError("it holds no rows below its header")
    # Under the names there may be a row of units, which repeat.
    above = [fields for _, fields in sample[:first][::-1][:2] if header is not False]
    columns = _named(
        kinds, max(above, key=lambda fields: (len(fields) == len(above[0])) * len({*fields} - {""}), default=[])
    )
    numbers = [field.strip() for row in rows for field, kind in zip(row, kinds, strict=True) if kind is Kind.NUMBER]
    return Layout(separator, sample[first].start, columns, _has_decimal_commas(numbers), promised)
