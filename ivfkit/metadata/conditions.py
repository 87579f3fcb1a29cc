"""The filter language: from a user's dict to a tree of tests, which can be hashed, and sent to other processes."""

from __future__ import annotations

import datetime
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ivfkit.metadata.columns import DATETIME, Kind
from ivfkit.metadata.schema import Schema

type Where = Mapping[str, object]
type Value = int | float | str  # A boolean is 0 or 1, and a datetime is in microseconds.

DEEPEST, MOST_TESTS, MOST_VALUES = 16, 1000, 100_000
_ORDERINGS = ("$lt", "$lte", "$gt", "$gte")
_OPERATORS = ("$eq", "$ne", *_ORDERINGS, "$in", "$nin")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Among(NamedTuple):
    column: str
    values: frozenset[Value]
    is_negated: bool


class Ordered(NamedTuple):
    column: str
    bounds: tuple[tuple[str, Value], ...]  # Operators and their values. They are tested together, in one pass.


class Joined(NamedTuple):
    needs_all: bool
    parts: tuple[Condition, ...]


type Condition = Among | Ordered | Joined
EVERY_ROW, NO_ROW = Joined(True, ()), Joined(False, ())


def microseconds(value: object) -> int | None:
    if isinstance(value, str):
        try:
            value = datetime.datetime.fromisoformat(value)
        except ValueError:
            return None
    if getattr(value, "nanosecond", 0):
        value = value.to_datetime64()  # type: ignore[attr-defined]
    if isinstance(value, np.datetime64):
        return int(rounded.astype(np.int64)) if (rounded := value.astype(DATETIME)) == value else None
    if not isinstance(value, datetime.date) or value != value:
        return None
    moment = value if isinstance(value, datetime.datetime) else datetime.datetime.combine(value, datetime.time())
    aware = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
    return (aware - _EPOCH) // datetime.timedelta(microseconds=1)


def _as_kind(kind: Kind, value: object) -> Value | None:
    if kind is Kind.UNKNOWN:
        return next((found for each in list(Kind)[1:] if (found := _as_kind(each, value)) is not None), None)
    if kind is Kind.STRING:
        return str.__str__(value) if isinstance(value, str) else None
    if kind is Kind.DATETIME:
        return microseconds(value)
    if isinstance(value, bool | np.bool_):
        return int(value) if kind is Kind.BOOLEAN else None
    if kind is Kind.BOOLEAN or not isinstance(value, int | float | np.integer | np.floating) or value != value:
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


class _Parser:
    def __init__(self, schema: Schema | None) -> None:
        self._schema, self._tests, self._values = schema, 0, 0

    def joined(self, where: object, depth: int) -> Condition:
        if not isinstance(where, Mapping):
            raise TypeError(f"a filter must be a dict, such as {{'year': 2020}}, not {type(where).__name__}")
        if depth > DEEPEST:
            raise ValueError(f"a filter may be nested at most {DEEPEST} deep")
        self._count(not where)
        return _simplified(True, [part for key, value in where.items() for part in self._entry(key, value, depth)])

    def _count(self, tests: int) -> None:
        self._tests += tests
        if self._tests > MOST_TESTS:
            raise ValueError(f"a filter may hold at most {MOST_TESTS:,} conditions; $in takes many values")

    def _entry(self, key: object, value: object, depth: int) -> list[Condition]:
        if key in ("$and", "$or"):
            if not isinstance(value, list | tuple):
                raise TypeError(f"{key} takes a list of filters, not {type(value).__name__}")
            self._count(not value)
            return [_simplified(key == "$and", [self.joined(part, depth + 1) for part in value])]
        if not isinstance(key, str) or key.startswith("$"):
            raise ValueError(f"a filter's keys must be columns, $and or $or, not {key!r}")
        if self._schema is not None and key not in self._schema:
            raise ValueError(
                f"there is no column {key!r}; the index has {', '.join(map(repr, self._schema)) or 'none'}"
            )
        if not isinstance(value, Mapping):
            return [self._test(key, "$eq", value)]
        if not value:
            raise ValueError(f"the condition on {key!r} is empty")
        bounds = tuple((name, self._value(key, operand)) for name, operand in value.items() if name in _ORDERINGS)
        self._count(len(bounds))
        tests = [self._test(key, name, operand) for name, operand in value.items() if name not in _ORDERINGS]
        return [*tests, Ordered(key, bounds)] if bounds else tests

    def _test(self, column: str, operator: str, operand: object) -> Condition:
        self._count(1)
        if operator in ("$eq", "$ne"):
            return Among(column, frozenset([self._value(column, operand)]), operator == "$ne")
        if operator not in _OPERATORS:
            raise ValueError(f"{operator!r} is not one of the operators, {', '.join(_OPERATORS)}")
        if isinstance(operand, str | bytes | Mapping) or not isinstance(operand, Collection):
            raise TypeError(f"{operator} takes a list of values, not {type(operand).__name__}")
        return Among(column, frozenset([self._value(column, each) for each in operand]), operator == "$nin")

    def _value(self, column: str, value: object) -> Value:
        self._values += 1
        if self._values > MOST_VALUES:
            raise ValueError(f"a filter may hold at most {MOST_VALUES:,} values")
        kind = Kind.UNKNOWN if self._schema is None else self._schema[column].kind
        found = _as_kind(kind, value)
        if found is None:
            remedy = "; to match any of several, use $in" if isinstance(value, list | tuple | set) else ""
            raise TypeError(
                f"column {column!r} holds {kind}, and cannot be compared with {reprlib.repr(value)}{remedy}"
            )
        return found


def _simplified(needs_all: bool, parts: list[Condition]) -> Condition:
    parts = [part for part in parts if part != Joined(needs_all, ())]
    if Joined(not needs_all, ()) in parts:
        return Joined(not needs_all, ())
    return parts[0] if len(parts) == 1 else Joined(needs_all, tuple(parts))


def parse_condition(where: object, schema: Schema | None) -> Condition:
    """With no schema, any column and any kind of value will do."""
    return _Parser(schema).joined(where, 0)


def settled(where: Where) -> Where:
    """A copy to keep, which later edits do not reach."""
    parse_condition(where, None)  # So that nothing past the limits is copied.
    return {key: _copied(key, value) for key, value in where.items()}


def _copied(key: str, value: object) -> object:
    if isinstance(value, Mapping):
        return {operator: _copied(operator, operand) for operator, operand in value.items()}
    if key in ("$and", "$or", "$in", "$nin") and isinstance(value, Collection):
        return [_copied("", each) for each in value]
    return value
