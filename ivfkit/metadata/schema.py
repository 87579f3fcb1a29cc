"""What each column of an index holds."""

from typing import NamedTuple

import numpy as np

from ivfkit.metadata.columns import EXACT_AS_FLOAT, Column, Columns, Kind

MOST_COLUMNS = 1000


class Field(NamedTuple):
    kind: Kind
    has_huge_integers: bool = False  # So that it can never become floats.


type Schema = dict[str, Field]


def _field_of(column: Column) -> Field:
    is_wide = column.kind is Kind.INTEGER and column.codes.itemsize == 8
    return Field(column.kind, is_wide and bool((abs(column.codes[~column.is_missing]) > EXACT_AS_FLOAT).any()))


def _fitted(name: str, held: Field, column: Column) -> tuple[Field, Column]:
    if held.kind is Kind.INTEGER and column.kind is Kind.FLOAT:  # As pandas gives integers once one is missing.
        values = np.where(is_missing := column.is_missing, 0, column.values())
        if ((values == values.round()) & (abs(values) < EXACT_AS_FLOAT)).all():
            return held, Column.of(Kind.INTEGER, values.astype(np.int64), is_missing)
    given = _field_of(column)
    kinds, has_huge = {held.kind, given.kind} - {Kind.UNKNOWN}, held.has_huge_integers or given.has_huge_integers
    if len(kinds) < 2:
        return Field(next(iter(kinds), Kind.UNKNOWN), has_huge), column
    if kinds != {Kind.INTEGER, Kind.FLOAT}:
        raise TypeError(f"column {name!r} holds {held.kind}, but {given.kind} were given")
    if has_huge:
        raise ValueError(f"column {name!r} cannot hold both floats and integers above 2^53, which those would round")
    return Field(Kind.FLOAT), column


def admitting(schema: Schema, columns: Columns) -> tuple[Schema, Columns]:
    """The schema that holds these columns too, and the columns as it takes them."""
    if not columns:
        return schema, columns
    fitted = {name: _fitted(name, schema.get(name, Field(Kind.UNKNOWN)), column) for name, column in columns.items()}
    schema = schema | {name: field for name, (field, _) in fitted.items()}
    if len(schema) > MOST_COLUMNS:
        raise ValueError(f"an index holds at most {MOST_COLUMNS:,} columns")
    return schema, {name: column for name, (_, column) in fitted.items()}


def values_under(schema: Schema, columns: Columns, count: int) -> dict[str, np.ndarray]:
    """Every column, as users see it."""
    return {
        name: (columns.get(name) or Column.blank(count)).as_kind(field.kind).values() for name, field in schema.items()
    }
