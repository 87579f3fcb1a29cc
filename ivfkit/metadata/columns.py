"""A column of any kind is an array of signed integer codes, as narrow as they allow. The least code means missing.

Codes order as their values do, but for strings, whose codes are numbers in a dictionary.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import Longs
from ivfkit.backend.cpu.guard import Guard, taken
from ivfkit.metadata.texts import TextList, TextTable

MISSING = -(2**63)
LARGEST_CODE = 2**63 - 1
EXACT_AS_FLOAT = 2**53
DATETIME = np.dtype("datetime64[us]")
_WIDTHS = tuple(map(np.dtype, (np.int8, np.int16, np.int32, np.int64)))


class Kind(StrEnum):
    UNKNOWN = "no values"
    BOOLEAN = "booleans"
    INTEGER = "integers"
    FLOAT = "floats"
    DATETIME = "datetimes"
    STRING = "strings"


def missing_in(codes: np.ndarray) -> int:
    return -(1 << 8 * codes.itemsize - 1)


def float_codes(bits: Longs) -> Longs:
    """To and from the bits of float64 values."""
    return bits ^ bits >> 63 & LARGEST_CODE


def _recast(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if codes.dtype == dtype:
        return codes
    result = codes.astype(dtype)
    result[codes == missing_in(codes)] = missing_in(result)
    return result


class Column(NamedTuple):
    kind: Kind
    codes: np.ndarray
    texts: TextList | TextTable | None = None
    guard: Guard | None = None  # If the codes are mapped.

    @classmethod
    def of(cls, kind: Kind, codes: Longs, is_missing: np.ndarray, texts: TextList | None = None) -> Column:
        reach = max(int(codes.max(where=~is_missing, initial=0)), -int(codes.min(where=~is_missing, initial=0)))
        narrow = codes.astype(next(dtype for dtype in _WIDTHS if reach < 1 << 8 * dtype.itemsize - 1))
        narrow[is_missing] = missing_in(narrow)
        return cls(Kind.UNKNOWN, narrow) if is_missing.all() else cls(kind, narrow, texts)

    @classmethod
    def of_floats(cls, values: np.ndarray) -> Column:
        return cls.of(Kind.FLOAT, float_codes(np.add(values, 0, dtype=np.float64).view(np.int64)), np.isnan(values))

    @classmethod
    def blank(cls, length: int) -> Column:
        return cls(Kind.UNKNOWN, np.full(length, -128, np.int8))

    @property
    def is_missing(self) -> np.ndarray:
        return np.asarray(self.codes == missing_in(self.codes))

    def take(self, which: np.ndarray) -> Column:
        return Column(self.kind, taken(self.guard, self.codes, which), self.texts)

    def as_kind(self, kind: Kind) -> Column:
        """Integers may become floats, and a column with no values anything."""
        if self.kind is Kind.INTEGER and kind is Kind.FLOAT:
            return Column.of_floats(np.where(self.is_missing, np.nan, self.codes))._replace(kind=kind)
        return self._replace(kind=kind) if self.kind is Kind.UNKNOWN else self

    def under(self, texts: TextList) -> Column:
        """With its strings in another dictionary, which learns those that it lacks."""
        if self.texts is None or self.texts is texts:
            return self._replace(texts=texts)
        is_missing, codes = self.is_missing, np.zeros(len(self.codes), np.int64)
        used, places = np.unique(self.codes[~is_missing], return_inverse=True)
        codes[~is_missing] = texts.learn(self.texts.at(used.astype(np.int64)))[places]
        return Column.of(Kind.STRING, codes, is_missing)._replace(kind=Kind.STRING, texts=texts)

    def portable(self) -> Column:
        """With a dictionary of its own, which holds only its own strings."""
        return self if self.texts is None else self.under(TextList())

    def values(self) -> np.ndarray:
        """Missing ones are NaN, NaT, or None in an array of objects."""
        codes, is_missing = _recast(self.codes, _WIDTHS[-1]), self.is_missing
        if self.kind is Kind.FLOAT:
            return np.where(is_missing, np.nan, float_codes(codes).view(np.float64))
        if self.kind is Kind.DATETIME:
            return codes.astype(DATETIME)
        plain = codes.astype(bool) if self.kind is Kind.BOOLEAN else codes
        if self.kind in (Kind.BOOLEAN, Kind.INTEGER) and not is_missing.any():
            return plain
        objects = np.full(len(codes), None, object)
        objects[~is_missing] = plain[~is_missing] if self.texts is None else self.texts.at(codes[~is_missing])
        return objects


type Columns = dict[str, Column]


def _alike(parts: Sequence[Column], texts: TextList) -> list[Column]:
    """Of one kind, width and dictionary."""
    kind = max((part.kind for part in parts), key=list(Kind).index)
    parts = [part.as_kind(kind).under(texts) if kind is Kind.STRING else part.as_kind(kind) for part in parts]
    dtype = max((part.codes.dtype for part in parts), key=_WIDTHS.index)
    return [part._replace(codes=_recast(part.codes, dtype)) for part in parts]


def taken_from(columns: Columns, which: np.ndarray) -> Columns:
    return {name: column.take(which) for name, column in columns.items()}


def scattered(count: int, pieces: Sequence[tuple[np.ndarray | slice, Columns]]) -> Columns:
    """Columns of `count` rows, made of pieces and where each goes. Any other row has no value."""
    result = {}
    for name in dict.fromkeys(name for _, columns in pieces for name in columns):
        places, parts = zip(*((place, columns[name]) for place, columns in pieces if name in columns), strict=True)
        alike = _alike(parts, TextList())
        codes = np.full(count, missing_in(alike[0].codes), alike[0].codes.dtype)
        for place, part in zip(places, alike, strict=True):
            codes[place] = part.codes
        result[name] = alike[0]._replace(codes=codes)
    return result


def written(stored: Columns, length: int, positions: np.ndarray, given: Columns) -> Columns:
    """Writes into the stored arrays, unless one must be made or widened."""
    result = {}
    for name in {**stored, **given}:
        old, new = stored.get(name) or Column.blank(length), given.get(name) or Column.blank(len(positions))
        # A first batch brings its dictionary, unless that has grown stale.
        texts = old.texts or (new.texts if new.texts and len(new.texts) <= 2 * len(positions) else None)
        old, new = _alike((old, new), texts if isinstance(texts, TextList) else TextList())
        old.codes[positions] = new.codes
        result[name] = old
    return result
