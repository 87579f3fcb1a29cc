"""The floors of a list of blocks for one query, and the passes that pick the lowest."""

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit._core.metrics import IP
from ivfkit.backend import signs
from ivfkit.backend.cpu.coding import FORM, WORD_BYTES
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.signs.coding import TABLE_BYTES, CodedQuery
from ivfkit.backend.cpu.signs.rotation import LANES
from ivfkit.backend.cpu.simd import F32, I8, I16, I32, I64, Code, Value, Vector, emitted, ints, longs, lowest_bit
from ivfkit.backend.table import BLOCK_ROWS

ENTRY_BYTES = 16  # A listed block: its number, the rows from it to its cell's end, the cell's key and its allowance.
ENTRIES_AT_ONCE = 8
LOWEST_FLOOR = float(np.finfo(np.float32).min)
_RUN_WORDS = 128  # Their sum fits 16 bits.
_BYTES_AHEAD = 4096
_BYTES, _SHORTS, _WHOLE = Vector(I8, 64), Vector(I16, 32), Vector(I32, BLOCK_ROWS)
_address, _count, _float = types.int64, types.int64, types.float32


@emitted(types.void, _address, types.int32, types.int32, _float, _float)
def list_blocks(code: Code, listed: Value, first: Value, rows: Value, key: Value, allowance: Value) -> None:
    """Writes whole groups of `ENTRIES_AT_ONCE`."""
    kind = Vector(I32, 4 * ENTRIES_AT_ONCE)
    steps = Value(code, ir.Constant(kind, [at // 4 * (1, -BLOCK_ROWS, 0, 0)[at % 4] for at in range(kind.count)]))
    fields = [code.value(field, Vector(I32, 1)) for field in (first, rows, key.view(I32), allowance.view(I32))]
    entry = fields[0].pick([0, 1], fields[1]).pick([0, 1, 2, 3] * ENTRIES_AT_ONCE, fields[2].pick([0, 1], fields[3]))
    entries = code.variable(entry + steps, kind)
    with code.loop(0, rows.convert("sext", I64), BLOCK_ROWS * ENTRIES_AT_ONCE) as row:
        (listed + row * (ENTRY_BYTES // BLOCK_ROWS)).store(entries.value)
        entries.value += code.value(ENTRIES_AT_ONCE, kind) * steps.pick([4, 5, 6, 7] * ENTRIES_AT_ONCE)


def _matched(code: Code, block: Value, ahead: Value, tables: Value, words: Value) -> Value:
    """For each row, the summed magnitudes of the query's codes whose signs it has."""

    def looked_up(offset: Value) -> Value:
        (ahead + offset).prefetch()
        bits, low = (block + offset).load(_BYTES), tables + offset * (TABLE_BYTES // WORD_BYTES)
        high_bits = (bits.view(_SHORTS) >> 4).view(_BYTES)
        return FORM.look_up(low.load(_BYTES), bits & 15) + FORM.look_up((low + 64).load(_BYTES), high_bits & 15)

    total = code.variable(0, _WHOLE)
    with code.loop(0, words * WORD_BYTES, _RUN_WORDS * WORD_BYTES) as start:
        # Each 16-bit lane holds two rows. The odd one is summed apart too, and so can be taken out of the mixture.
        mixed, odd = code.variable(0, _SHORTS), code.variable(0, _SHORTS)

        def add(sums: Value) -> None:
            mixed.value, odd.value = mixed.value + sums.view(_SHORTS), odd.value + (sums.view(_SHORTS) >> 8)

        stop = (start + _RUN_WORDS * WORD_BYTES).min(words * WORD_BYTES)
        paired = stop & -2 * WORD_BYTES
        with code.loop(start, paired, 2 * WORD_BYTES) as offset:
            add(looked_up(offset) + looked_up(offset + WORD_BYTES))
        with code.when(paired < stop):
            add(looked_up(paired))
        even, front = mixed.value - (odd.value << 8), [*range(16), *range(32, 48)]
        halves = even.pick(front, odd.value) + even.pick([at + 16 for at in front], odd.value)
        by_row = [row // 2 + row % 2 * 16 for row in range(BLOCK_ROWS)]
        total.value += (halves.pick(by_row) + halves.pick([at + 8 for at in by_row])).convert("zext", I32)
    return total.value.convert("sitofp", F32)


@emitted(types.void, types.Several(_address, 6), types.Several(_count, 2), types.boolean, _float, _float)
def _floors(code: Code, addresses: Value, sizes: Value, is_folded: Value, gain: Value, magnitudes: Value) -> None:
    (codes, bases, hidden, tables, listed, floors), (words, count) = addresses.fields(), sizes.fields()
    block_bytes = (words + 2) * WORD_BYTES
    last, lead = listed + (count - 1) * ENTRY_BYTES, (code.value(_BYTES_AHEAD, I64) / block_bytes + 1) * ENTRY_BYTES
    with code.loop(0, count) as i:
        entry = listed + i * ENTRY_BYTES
        number, later = (at.load(I32).convert("sext", I64) for at in (entry, (entry + lead).min(last)))
        block, ahead, base = codes + number * block_bytes, codes + later * block_bytes, bases + number * WORD_BYTES
        for line in (1, 2):
            (ahead + block_bytes - line * WORD_BYTES).prefetch()
        product = _matched(code, block, ahead, tables, words).fma(2, -magnitudes)
        scalars = block + words * WORD_BYTES
        constant = is_folded.choose(scalars + signs.FOLDED * WORD_BYTES, base).load(LANES) + (entry + 8).load(F32)
        floor = (
            (scalars + signs.FACTOR * WORD_BYTES).load(LANES).fma(product.fma(gain, -(entry + 12).load(F32)), constant)
        )
        kept = code.variable(
            (code.lanes(_WHOLE) < (entry + 4).load(I32)).choose(floor.max(LOWEST_FLOOR), np.inf), LANES
        )
        with code.when(hidden > 0):
            kept.value = code.flags((hidden + number * 2).load(I16)).choose(code.value(np.inf, LANES), kept.value)
        (floors + i * WORD_BYTES).store(kept.value)


@inner
def write_floors(table: TableRecord, query: CodedQuery, is_folded: bool, listed: int, count: int, floors: int) -> None:
    """Infinity for a position that is past its cell's end, or hidden."""
    addresses, gain = (
        (table.codes, table.bases, table.hidden, query.tables, listed, floors),
        np.float32(-1 if table.key == IP else -2),
    )
    _floors(addresses, (np.int64(table.words), count), is_folded, gain * query.scale, query.magnitudes)


@emitted(types.void, _address, _count, _address, _count)
def deal(code: Code, floors: Value, blocks: Value, buckets: Value, count: Value) -> None:
    """Deal the blocks into `count` of `buckets`, an even number, in which each position keeps its least floor.

    Reads one block too many.
    """
    pair = Vector(F32, 2 * BLOCK_ROWS)
    with code.loop(0, count * WORD_BYTES, 2 * WORD_BYTES) as bucket:
        least, at = code.variable(np.inf, pair), code.variable(bucket, I64)
        with code.loop(0, (blocks * WORD_BYTES - bucket + count * WORD_BYTES - 1) / (count * WORD_BYTES)):
            least.value, at.value = (floors + at.value).load(pair).min(least.value), at.value + count * WORD_BYTES
        (buckets + bucket).store(least.value)


@emitted(types.int64, _address, _float, _float)
def _between(code: Code, floors: Value, above: Value, up_to: Value) -> Value:
    values = floors.load(Vector(F32, 64))
    return ((values > above) & (values <= up_to)).mask()


@inner
def list_between(floors: int, count: int, above: float, up_to: float, places: int, masks: int) -> int:
    """List the places of the floors in a range, in no order, and count them. Reads whole groups of 64.

    A group's mask gives up one place and rejoins the queue, since a branch for each would be mispredicted.
    """
    place, mask, listed, done = ints(places), longs(masks), 0, 0
    for first in range(0, count, 64):
        place[listed] = first
        found = mask[listed] = _between(floors + 4 * first, above, up_to)
        listed += found != 0
    while done < listed:
        first, found = place[done], mask[done]
        place[done], place[listed], mask[listed] = first + lowest_bit(found), first, found & found - 1
        listed, done = listed + (found & found - 1 != 0), done + 1
    return listed
