"""The rotation that `signs.frame_around` describes. kernels/rotation.cuh gives the same bits."""

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import inner
from ivfkit.backend.cpu.records import TableRecord
from ivfkit.backend.cpu.simd import F32, Code, Load, Value, Vector, emitted
from ivfkit.backend.signs import ROUNDS

LANES = Vector(F32, 16)
_address, _count = types.int64, types.int64


@emitted(types.void, _address, _address, _count, _address)
def subtract(code: Code, vector: Value, origin: Value, dim: Value, difference: Value) -> None:
    """With zeros up to a multiple of 32."""

    def step(offset: Value, load: Load) -> None:
        (difference + offset).store(load(vector) - load(origin))

    code.sweep(dim, Vector(F32, 32), step)


def _within_lanes(code: Code, values: Value) -> Value:
    for gap in (1, 2, 4, 8):
        sign = Value(code, ir.Constant(LANES, [-1 if lane & gap else 1 for lane in range(LANES.count)]))
        values = values.fma(sign, values.pick([lane ^ gap for lane in range(LANES.count)]))
    return values


def _butterfly(low: Value, high: Value) -> None:
    left, right = low.load(LANES), high.load(LANES)
    low.store(left + right)
    high.store(left - right)


@emitted(types.void, _address, _address, _count, _count, _count, _count)
def _round(code: Code, vector: Value, flips: Value, size: Value, first: Value, span: Value, gaps: Value) -> None:
    """Sizes are in bytes. `gaps` counts those between whole registers."""
    with code.loop(0, size, 64) as offset:
        values = code.variable((vector + offset).load(LANES) * (flips + offset).load(LANES), LANES)
        with code.when((first <= offset) & (offset < first + span)):
            values.value = _within_lanes(code, values.value)
        (vector + offset).store(values.value)
    with code.loop(0, gaps) as number, code.loop(0, span >> 1, 64) as offset:
        gap = code.value(64, number.kind) << number
        low = vector + first + offset + (offset & gap * -1)
        _butterfly(low, low + gap)
    with code.when(span < size), code.loop(vector, vector + (size >> 1), 64) as low:
        _butterfly(low, low + (size >> 1))


@inner
def rotate(table: TableRecord, vector: int) -> None:
    """In place."""
    size, gaps = 128 * np.int64(table.words), 1
    while 128 << gaps <= size:
        gaps += 1
    span = 64 << gaps
    for number in range(ROUNDS):
        _round(vector, table.frame + (1 + number) * size, size, number % 2 * (size - span), span, gaps)
