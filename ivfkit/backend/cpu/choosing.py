"""The stopping rule's passes over a query's cells. kernels/choose.cu is its counterpart."""

from typing import NamedTuple

import numpy as np

from ivfkit._core import signatures as types
from ivfkit._core.arrays import Floats, Ints, Longs
from ivfkit._core.jit import entry, inner, reads, writes
from ivfkit._core.metrics import IP
from ivfkit.backend import stopping
from ivfkit.backend.cpu.distance import norm
from ivfkit.backend.cpu.records import Job, RuleRecord, TableRecord, rule_at
from ivfkit.backend.cpu.simd import I32, Code, Value, Vector, address_of, emitted, floats, ints, longs, lowest_bit
from ivfkit.backend.stopping import ALWAYS, chance, standing, steps_behind

_INFINITY = np.float32(np.inf)
_HIGHEST = np.int32(2**31 - 1)


class Cells(NamedTuple):
    """As one query sees them."""

    number: int
    keys: int  # An address, like the next.
    eligible: int


@inner
def _ordered(bits: np.int32) -> np.int32:
    """To and from integers that order as the floats do, whose minimum the compiler will vectorise."""
    return np.int32(bits ^ (bits >> 31 & _HIGHEST))


@inner
def _bits(value: np.float32) -> np.int32:
    return _ordered(np.float32(value).view(np.int32))


@inner
def _value(bits: np.int32) -> np.float32:
    return np.int32(_ordered(bits)).view(np.float32)


@inner
def _unless(is_excluded: bool, bits: np.int32) -> np.int32:
    return _HIGHEST if is_excluded else bits


@inner
def _least_key_above(cells: Cells, floor: np.float32) -> np.float32:
    keys, eligible, least = floats(cells.keys), ints(cells.eligible), _bits(_INFINITY)
    for cell in range(cells.number):
        least = min(least, _unless((keys[cell] <= floor) | (eligible[cell] == 0), _bits(keys[cell])))
    return _value(least)


@inner
def first_round_key(cells: Cells, wanted_rows: int) -> np.float32:
    """The first round takes the cells up to this key."""
    keys, eligible, last, rows = floats(cells.keys), ints(cells.eligible), -_INFINITY, np.int64(0)
    while rows < wanted_rows and last < _INFINITY:
        last, at_last = _least_key_above(cells, last), np.int32(0)
        for cell in range(cells.number):
            at_last = np.int32(at_last + eligible[cell] * (keys[cell] == last))
        rows += at_last
    return last


@inner
def _best_and_spread(cells: Cells, spreads: int, lean: np.float32, last: np.float32) -> tuple[np.float32, float]:
    """The best standing from the first round's last cell on, and that cell's spread."""
    keys, eligible, best, narrowest = floats(cells.keys), ints(cells.eligible), _HIGHEST, _HIGHEST
    for cell in range(cells.number):
        key, spread, is_empty = keys[cell], floats(spreads)[cell], eligible[cell] == 0
        best = min(best, _unless((key < last) | is_empty, _bits(standing(key, spread, lean))))
        narrowest = min(narrowest, _unless((key != last) | is_empty, _bits(spread)))
    return _value(best), np.float64(_value(narrowest))


@inner
def score_cells(rule: RuleRecord, cells: Cells, length: float, worst: float, last: np.float32, scores: int) -> None:
    """Those of the first round get `ALWAYS`. `length` is the query's under ip, and otherwise negative."""
    keys, eligible, spreads, written = floats(cells.keys), ints(cells.eligible), floats(rule.spreads), ints(scores)
    lean, key = np.float32(rule.lean if length < 0 else -length * rule.lean), np.float64(last)
    best, spread = _best_and_spread(cells, rule.spreads, lean, last)
    if length < 0:
        factor = stopping.strangeness(key, spread, rule.wariness) * stopping.inwardness(key, rule.core)
        scale = stopping.distance_scale(worst, key, spread) * factor
        leader = stopping.mark(best, worst, key + spread)
    else:
        scale, leader = stopping.product_scale(worst, key, length * spread), stopping.mark(best, worst, key)
    sharp, chances, rows = stopping.sharpness(scale, rule.softness), np.int64(0), 0
    for cell in range(cells.number):
        steps = written[cell] = steps_behind(standing(keys[cell], spreads[cell], lean), leader, sharp)
        chances, rows = chances + np.int64(eligible[cell]) * chance(steps), rows + eligible[cell]
    flat = stopping.flatness(np.float64(chances), np.float64(rows))
    for cell in range(cells.number):
        score = stopping.score(written[cell], flat)
        written[cell] = score if keys[cell] > last else ALWAYS


@inner
def length_under(is_distance: bool, query: int, dim: int) -> float:
    return -1.0 if is_distance else np.float64(norm(query, dim))


@emitted(types.int64, types.int64, types.int64)
def _flags(code: Code, values: Value, count: Value) -> Value:
    """A bit for each of up to 64 integers that is above zero. It reads all 64."""
    kind = Vector(I32, 64)
    return ((values.load(kind) > 0) & (code.lanes(kind) < count.convert("trunc", I32))).mask()


@inner
def _list_flagged(flags: int, cells: int, q: int, listed: int) -> int:
    total = 0
    for first in range(0, cells, 64):
        mask = _flags(flags + 4 * first, cells - first)
        while mask:
            longs(listed)[total] = (first + lowest_bit(mask)) << 32 | q
            mask, total = mask & (mask - 1), total + 1
    return total


@inner
def list_first_round(rule: RuleRecord, cells: Cells, q: int, scores: int, listed: int) -> tuple[np.float32, int]:
    """List query q's pairs, each cell << 32 | q. Returns the last cell's key, and how many there are."""
    keys, eligible, last = floats(cells.keys), ints(cells.eligible), first_round_key(cells, rule.first_rows)
    for cell in range(cells.number):
        ints(scores)[cell] = (keys[cell] <= last) & (eligible[cell] > 0)
    return last, _list_flagged(scores, cells.number, q, listed)


@inner
def list_second_round(
    table: TableRecord, job: Job, rule: RuleRecord, cells: Cells, q: int, last: np.float32, scores: int, listed: int
) -> int:
    keys, eligible, limit = floats(cells.keys), ints(cells.eligible), rule.limit
    length = length_under(table.key != IP, job.queries + 4 * q * table.dim, table.dim)
    score_cells(rule, cells, length, np.float64(floats(job.keys)[(q + 1) * job.k - 1]), last, scores)
    for cell in range(cells.number):
        ints(scores)[cell] = (ints(scores)[cell] <= limit) & (keys[cell] > last) & (eligible[cell] > 0)
    return _list_flagged(scores, cells.number, q, listed)


_MATRIX, _ELIGIBLE = reads(types.float32, 2), reads(types.int32)


@entry(_MATRIX, _ELIGIBLE, reads(types.int64), writes(types.float32))
def first_round_keys(keys: Floats, eligible: Ints, wanted_rows: Longs, last: Floats) -> None:
    for q in range(len(keys)):
        cells = Cells(len(eligible), address_of(keys) + 4 * q * len(eligible), address_of(eligible))
        last[q] = first_round_key(cells, wanted_rows[q])


@entry(types.int64, types.boolean, _MATRIX, _MATRIX, _ELIGIBLE, _MATRIX, writes(types.int32, 2))
def score_all(
    rule: int, is_distance: bool, queries: Floats, keys: Floats, eligible: Ints, rounds: Floats, scores: Ints
) -> None:
    """`rounds` holds, for each query, its first round's last centroid key and k-th row key."""
    for q in range(len(keys)):
        at, dim = 4 * q * len(eligible), queries.shape[1]
        cells = Cells(len(eligible), address_of(keys) + at, address_of(eligible))
        length = length_under(is_distance, address_of(queries) + 4 * q * dim, dim)
        score_cells(rule_at(rule), cells, length, np.float64(rounds[q, 1]), rounds[q, 0], address_of(scores) + at)
