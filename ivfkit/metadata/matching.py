"""Which positions meet a condition, as a bit for each."""

import math
import operator
import struct
import sys

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import entry, reads, writes
from ivfkit.backend.cpu.simd import I64, Code, Emitted, Value, Vector, address_of, emitted
from ivfkit.metadata import conditions
from ivfkit.metadata.columns import LARGEST_CODE, Column, Columns, Kind, float_codes, missing_in
from ivfkit.metadata.conditions import Among, Condition, Joined, Ordered

_MOST_RANGES = 24  # Each costs a pass over the codes.
_COMPARISONS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def _marker(bits: int) -> Emitted:
    @emitted(types.void, types.int64, types.int64, types.int64, types.int64, types.int64)
    def mark(code: Code, codes: Value, low: Value, high: Value, marks: Value, size: Value) -> None:
        kind = ir.IntType(bits)
        low, high = low.convert("trunc", kind), high.convert("trunc", kind)
        with code.loop(0, size, 8) as offset:
            lanes = (codes + offset * bits).load(Vector(kind, 64))
            (marks + offset).store((marks + offset).load(I64) | ((lanes > low - 1) & (lanes <= high)).mask())

    return mark


_mark_8, _mark_16, _mark_32, _mark_64 = map(_marker, (8, 16, 32, 64))


@entry(reads(types.uint8), types.int64, types.int64, writes(types.uint16))
def _mark_range(codes: np.ndarray, low: int, high: int, marks: np.ndarray) -> None:
    given, width = (address_of(codes), low, high, address_of(marks), 2 * len(marks)), len(codes) // (16 * len(marks))
    if width <= 2:
        _mark_8(*given) if width == 1 else _mark_16(*given)
    else:
        _mark_32(*given) if width == 4 else _mark_64(*given)


def _codes_around(kind: Kind, value: float) -> tuple[int, int]:
    """The greatest code that is not above a value, and the least that is not below it."""
    if kind is not Kind.FLOAT:
        value = min(max(value, -(2.0**64)), 2.0**64)
        return math.floor(value), math.ceil(value)
    nearest = float(min(max(value, -sys.float_info.max), sys.float_info.max)) if isinstance(value, int) else value
    code = float_codes(struct.unpack("q", struct.pack("d", nearest + 0.0))[0])
    return int(code) - (nearest > value), int(code) + (nearest < value)


def _ranges(column: Column, test: Among | Ordered) -> list[tuple[int, int]]:
    """Of the codes that pass, ends included."""
    if column.texts is not None:
        if isinstance(test, Among):
            codes = [code for code in column.texts.numbers_of(list(map(str, test.values))).tolist() if code >= 0]
        else:
            texts = column.texts.at(np.arange(len(column.texts)))
            passes = [
                _COMPARISONS[name](np.asarray(texts, object), np.array(value, object)) for name, value in test.bounds
            ]
            codes = np.flatnonzero(np.all(passes, axis=0)).tolist()
    elif isinstance(test, Among):
        bounds = [_codes_around(column.kind, _number(value)) for value in test.values]
        codes = [below for below, above in bounds if below == above]
    else:
        low, high = -LARGEST_CODE, LARGEST_CODE
        for name, value in test.bounds:
            below, above = _codes_around(column.kind, _number(value))
            low = max(low, {"$gt": below + 1, "$gte": above}.get(name, low))
            high = min(high, {"$lt": above - 1, "$lte": below}.get(name, high))
        return [(low, high)]
    runs: list[tuple[int, int]] = []
    for code in sorted(codes):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == code - 1 else code, code))
    return runs


def _number(value: conditions.Value) -> float:
    assert not isinstance(value, str)
    return value


def _passing(column: Column | None, test: Among | Ordered, length: int) -> np.ndarray:
    marks = np.zeros(length, np.uint16)
    if column is None or column.kind is Kind.UNKNOWN or (column.kind is Kind.STRING and not column.texts):
        return marks
    codes = column.guard.checked(column.codes) if column.guard else column.codes
    largest = ~missing_in(codes)
    ranges = [(max(low, -largest), min(high, largest)) for low, high in _ranges(column, test)]
    ranges = [(low, high) for low, high in ranges if low <= high]
    if len(ranges) > _MOST_RANGES:
        wanted = np.array([code for low, high in ranges for code in range(low, high + 1)], codes.dtype)
        return np.packbits(np.isin(codes, wanted), bitorder="little").view(np.uint16)
    for low, high in ranges:
        _mark_range(codes.view(np.uint8), low, high, marks)
    return marks


def matching(condition: Condition, columns: Columns, length: int) -> np.ndarray:
    """`length` uint16 words, for columns that have 16 times as many positions."""
    if not isinstance(condition, Joined):
        marks = _passing(columns.get(condition.column), condition, length)
        return np.invert(marks, out=marks) if isinstance(condition, Among) and condition.is_negated else marks
    if not condition.parts:
        return np.full(length, 0xFFFF * condition.needs_all, np.uint16)
    marks, join = (
        matching(condition.parts[0], columns, length),
        np.bitwise_and if condition.needs_all else np.bitwise_or,
    )
    for part in condition.parts[1:]:
        join(marks, matching(part, columns, length), out=marks)
    return marks
