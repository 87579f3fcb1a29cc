"""The one rule for every table: which columns are the vector, and which holds the ids. The rest are left alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

_VECTOR_NAMES = ("vectors", "embeddings", "embedding", "vector")
BASE_NAMES = ("train", "base", *_VECTOR_NAMES)
QUERY_NAMES = ("test", "queries", "query", *_VECTOR_NAMES)
TRUTH_NAMES = ("neighbors", "neighbours", "ids")

_ID_PATTERNS = (re.compile(r"(?i)ids?"), re.compile(r"(?i:(.*[_ .-])?(id|ids|uuid|\$oid))|.*[a-z]I[dD]"))
_DIGITS = re.compile(r"\d{1,9}")
_PROSE_NAME = re.compile(r"(?i)text|content|body|passage|sentence|chunk|document|title|caption|summary|descr|prompt")
_LARGE_FAMILY = 8
_NAME_THEM = "name the vector's columns with columns= or --columns"


class Kind(Enum):
    NUMBER = auto()
    VECTOR = auto()  # One in each cell.
    TEXT = auto()
    UNREAD = auto()  # Could be vectors or numbers, in a form that is not read.
    OTHER = auto()


class Column(NamedTuple):
    name: str  # Empty if the table has no header.
    kind: Kind
    is_index: bool = False  # Of a data frame.


class IdSource(Enum):
    NAMED = auto()
    INDEX = auto()  # Counts only if it is distinct, and does more than number the rows.
    WORDS = auto()  # Counts unless it mostly repeats, as a category does.


class Roles(NamedTuple):
    vector: list[int]
    ids: int | None
    id_source: IdSource

    @property
    def used(self) -> list[int]:
        return self.vector if self.ids is None else [*self.vector, self.ids]


def vouched(ids: np.ndarray, source: IdSource) -> np.ndarray | None:
    """The ids, unless the column that was guessed to hold them proves to name nothing."""
    if source is IdSource.NAMED:
        return ids
    distinct = len(set(ids.tolist()))
    if source is IdSource.WORDS:
        return ids if 2 * distinct > len(ids) else None
    return ids if distinct == len(ids) and not np.array_equal(ids, np.arange(len(ids))) else None


def is_id_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _ID_PATTERNS)


def some_of(names: Collection[str]) -> str:
    """For a message."""
    listed = list(names)
    return str(listed) if len(listed) <= 8 else f"{str(listed[:6])[:-1]} ... {listed[-1]!r}]"


@dataclass(frozen=True)
class Wanted:
    """What the user has said, if anything."""

    columns: Sequence[str | int] | None = None
    member: str | None = None
    id_column: str | int | None = None
    usual_members: tuple[str, ...] = BASE_NAMES
    kept: Collection[str] = ()  # As metadata, so never guessed to be anything else.

    def choose_member(self, matrices: Collection[str]) -> str:
        if self.member is not None:
            if self.member not in matrices:
                raise ValueError(f"it has no matrix named {self.member!r}, only {some_of(matrices)}")
            return self.member
        usual = [name for name in self.usual_members if name in matrices]
        if usual or len(matrices) == 1:
            return next(iter(usual or matrices))
        if not matrices:
            raise ValueError("it holds no matrix")
        raise ValueError(f"it holds several matrices, {some_of(matrices)}; name one with member= or --member")

    def choose_ids(self, names: Collection[str]) -> str | None:
        if self.id_column == "":
            return None
        if self.id_column is not None:
            if self.id_column not in names:
                raise ValueError(f"it has no id column {self.id_column!r}, only {some_of(names)}")
            return str(self.id_column)
        for pattern in _ID_PATTERNS:
            found = [name for name in names if pattern.fullmatch(name)]
            if len(found) > 1:
                raise ValueError(f"any of {some_of(found)} could hold the ids; name one with id_column= or --id-column")
            if found:
                return found[0]
        return None

    def choose_vector(self, columns: Sequence[Column]) -> list[int]:
        places = _places(columns)
        if self.columns is not None:
            chosen = [place for item in self.columns for place in _named_places(item, places, len(columns))]
            if not chosen or len(set(chosen)) < len(chosen):
                raise ValueError("columns must name at least one column, and none twice")
            return chosen
        given_ids = None if self.id_column in (None, "") else _place(self.id_column or 0, places, len(columns))
        free = {n: column for n, column in enumerate(columns) if n != given_ids and not column.is_index}
        free = {n: column for n, column in free.items() if column.name not in self.kept}
        cells = {column.name or str(n): n for n, column in free.items() if column.kind is Kind.VECTOR}
        # One that has the name must be read or refused, whatever it seems to hold.
        names = (self.member, *_VECTOR_NAMES)
        cells |= {name: n for n, (name, kind, _) in free.items() if name in names and kind is not Kind.NUMBER}
        if self.member is not None or cells.keys() & self.usual_members:
            return [cells[self.choose_member(cells)]]
        free = {n: column for n, column in free.items() if not is_id_name(column.name)}
        numbers, families = [n for n, column in free.items() if column.kind is Kind.NUMBER], _families(free)
        if cells:
            if families and len(families[0]) >= _LARGE_FAMILY:
                raise ValueError(f"the vector could be {some_of(cells)} or the numbered columns; {_NAME_THEM}")
            return [cells[self.choose_member(cells)]]
        unread = [column.name or str(n) for n, column in free.items() if column.kind is Kind.UNREAD]
        if unread and len(numbers) < _LARGE_FAMILY:
            raise ValueError(
                f"{some_of(unread)} could be the vector, but is not numbers or lists of them; {_NAME_THEM}"
            )
        if not numbers:
            raise ValueError(f"it has no column of numbers or of vectors, among {some_of(list(places)[::-1])}")
        return _one_family(families, numbers, columns) or numbers

    def roles(self, columns: Sequence[Column]) -> Roles:
        vector, places = self.choose_vector(columns), _places(columns)
        if self.id_column is not None:
            return Roles(
                vector, None if self.id_column == "" else _place(self.id_column, places, len(columns)), IdSource.NAMED
            )
        taken = {*vector, *(places.get(name) for name in self.kept if not _ID_PATTERNS[0].fullmatch(name))}
        rest = {n: column for n, column in enumerate(columns) if n not in taken and column.kind is not Kind.VECTOR}
        if (name := self.choose_ids([column.name for column in rest.values()])) is not None:
            return Roles(vector, places[name], IdSource.NAMED)
        words = [n for n, column in rest.items() if column.kind is Kind.TEXT and not column.is_index]
        indexes = [n for n, column in rest.items() if column.is_index]
        if len(indexes) == 1 and columns[indexes[0]].name:
            return Roles(vector, indexes[0], IdSource.NAMED)
        is_spread, first = columns[vector[0]].kind is Kind.NUMBER, min(rest, default=0)
        is_key = first < vector[0] and not _PROSE_NAME.search(columns[first].name)  # Beside a column of vectors.
        if len(words) == 1 and (is_spread or not places or (is_key and words == [first])):
            return Roles(vector, words[0], IdSource.WORDS)
        if not places and not is_spread and list(rest) == [0] and rest[0].kind is Kind.NUMBER:
            return Roles(vector, 0, IdSource.INDEX)
        return Roles(vector, next(iter(indexes), None), IdSource.INDEX)


def _places(columns: Sequence[Column]) -> dict[str, int]:
    return {column.name: place for place, column in reversed(list(enumerate(columns))) if column.name}


def _place(item: str | int, places: dict[str, int], width: int) -> int:
    """Of a name, or else of a number that counts from 0."""
    if isinstance(item, str) and item in places:
        return places[item]
    if not str(item).isdecimal():
        raise ValueError(f"it has no column {item!r}, only {some_of(list(places)[::-1])}")
    if int(item) >= width:
        raise ValueError(f"it has no column {item}; its {width} columns count from 0")
    return int(item)


def _named_places(item: str | int, places: dict[str, int], width: int) -> range:
    """`first:last` takes in both."""
    ends = str(item).split(":", 1) if item not in places and ":" in str(item) else [item]
    return range(_place(ends[0], places, width), _place(ends[-1], places, width) + 1)


def _families(columns: dict[int, Column]) -> list[list[int]]:
    """Columns whose names differ only in their numbers, largest family first, and each in the order of its numbers.

    A member that holds text stays in, so that it is refused and not passed over.
    """
    by_stem = defaultdict(list)
    for place, (name, *_) in columns.items():
        if numbers := _DIGITS.findall(name):
            by_stem[_DIGITS.sub("#", name)].append((tuple(map(int, numbers)), place))
    for place, (name, *_) in columns.items():
        if f"{name}.#" in by_stem:  # pandas tells equal names apart as v, v.1, v.2.
            by_stem[f"{name}.#"].append(((0,), place))
    families = []
    for members in by_stem.values():
        members.sort()
        places, counted = [place for _, place in members], [numbers[-1] for numbers, _ in members]
        is_run = 2 <= len(places) == max(counted) + (min(counted) == 0)
        if (is_run or len(places) >= _LARGE_FAMILY) and 2 * sum(columns[n].kind is Kind.NUMBER for n in places) >= len(
            places
        ):
            families.append(places)
    return sorted(families, key=len, reverse=True)


def _one_family(families: list[list[int]], numbers: list[int], columns: Sequence[Column]) -> list[int] | None:
    """The largest, if it has no rival, and is plainly more than the other columns of numbers."""
    if not families:
        return None
    largest, rival = families[0], len(families[1]) if len(families) > 1 else 0
    others, (first, last) = len(set(numbers) - set(largest)), (columns[largest[end]].name for end in (0, -1))
    is_plain = len(largest) >= _LARGE_FAMILY or others <= 1 or int((_DIGITS.findall(first) or "1")[-1]) == 0
    if is_plain and others < len(largest) and rival <= 2:
        return largest
    if len(largest) == 2:  # As in x1, y1, x2, y2.
        return None
    raise ValueError(f"the vector could be {first!r} to {last!r}, or other columns of numbers too; {_NAME_THEM}")
