"""A small language for LLVM vector code, which Numba's own vectoriser cannot be led to write.

A function under `@emitted` runs once, at compile time, on `Value`s that stand for its
arguments. Python loops in it unroll; `code.loop` and `code.when` happen at run time.
Addresses are plain 64-bit integers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures as types
from ivfkit._core.jit import emitting

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Vector = ir.VectorType

type Operand = Value | float
type Load = Callable[[Value], Value]
type Emitted = Callable[..., Any]  # Numba checks its arguments and result, when it compiles the caller.
type _Emitter = Callable[..., Value | tuple[Value, ...] | None]


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, Vector) else kind


def _suffix(kind: ir.Type) -> str:
    return (f"v{kind.count}" if isinstance(kind, Vector) else "") + _element(kind).intrinsic_name


class Value:
    """A scalar or vector in the code being emitted. Scalars spread across a vector operand."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw, self.kind = code, raw, raw.type
        self.is_float = _element(self.kind) in (F32, F64)

    def _apply(self, other: Operand, on_integers: str, on_floats: str = "") -> Value:
        operation = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, operation(self.raw, self.code.value(other, self.kind).raw))

    def _compare(self, symbol: str, other: Operand) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.code, compare(symbol, self.raw, self.code.value(other, self.kind).raw))

    def __add__(self, other: Operand) -> Value:
        return self._apply(other, "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return self._apply(other, "sub", "fsub")

    def __mul__(self, other: Operand) -> Value:
        return self._apply(other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._apply(other, "sdiv", "fdiv")

    def __and__(self, other: Operand) -> Value:
        return self._apply(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._apply(other, "or_")

    def __lshift__(self, other: Operand) -> Value:
        return self._apply(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._apply(other, "lshr")

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __getitem__(self, lane: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(lane)))

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw))

    def __abs__(self) -> Value:
        return self._generic("fabs")

    def fields(self) -> list[Value]:
        """Of a tuple."""
        return [Value(self.code, self.code.builder.extract_value(self.raw, n)) for n in range(self.kind.count)]

    def _generic(self, name: str, *others: Operand) -> Value:
        operands = [self.code.value(other, self.kind) for other in others]
        return self.code.call(f"llvm.{name}.{_suffix(self.kind)}", self.kind, self, *operands)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self._generic("fma", factor, addend)

    def sqrt(self) -> Value:
        return self._generic("sqrt")

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        otherwise = self.code.value(if_false, if_true.kind)
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, otherwise.raw))

    def min(self, other: Operand) -> Value:
        return (self < other).choose(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).choose(self, other)

    def convert(self, how: str, element: ir.Type) -> Value:
        """Apply an LLVM cast such as `sitofp` or `trunc` to each lane."""
        kind = Vector(element, self.kind.count) if isinstance(self.kind, Vector) else element
        return Value(self.code, getattr(self.code.builder, how)(self.raw, kind))

    def view(self, kind: ir.Type) -> Value:
        return Value(self.code, self.code.builder.bitcast(self.raw, kind))

    def opaque(self) -> Value:
        """The same integer, with its origin hidden, so that LLVM keeps it in a register as it is."""
        signature = ir.FunctionType(self.kind, [self.kind])
        return Value(self.code, self.code.builder.asm(signature, "", "=r,0", [self.raw], side_effect=False))

    def mask(self) -> Value:
        """A vector of comparisons as the bits of an integer."""
        return self.view(ir.IntType(self.kind.count)).convert("zext", I64)

    def lowest_bit(self) -> Value:
        return self.code.call("llvm.cttz.i64", I64, self, self.code.value(1, ir.IntType(1)))

    def bit_count(self) -> Value:
        return self._generic("ctpop")

    def pick(self, lanes: Sequence[int], then: Value | None = None) -> Value:
        """The given lanes of this vector followed by `then`."""
        order = ir.Constant(Vector(I32, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, (then or self).raw, order))

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
        """Combine the two halves until `lanes` remain."""
        half = self.kind.count // 2
        if half < lanes:
            return self
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).fold(combine, lanes)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        return self.fold(combine, 1)[0]

    def load(self, kind: ir.Type) -> Value:
        return Value(self.code, self.code.builder.load(self._pointer(kind), align=1))

    def load_first(self, kind: ir.Type, count: Value) -> Value:
        """Load `count` lanes and zeros, touching no memory beyond them."""
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self.code.call(name, kind, *self._first_lanes(kind, count), self.code.value(0, kind))

    def store_first(self, value: Value, count: Value) -> None:
        with self.code.builder.if_else((count < value.kind.count).raw) as (some, every):
            with some:
                name = f"llvm.masked.store.{_suffix(value.kind)}.p0"
                self.code.call(name, ir.VoidType(), value, *self._first_lanes(value.kind, count))
            with every:  # Masked stores are slow on some CPUs.
                self.store(value)

    def _first_lanes(self, kind: ir.Type, count: Value) -> tuple[Value, ...]:
        """A masked access's pointer, alignment and mask."""
        lanes = self.code.lanes(Vector(I32, kind.count))
        return Value(self.code, self._pointer(kind)), self.code.value(1, I32), lanes < count.convert("trunc", I32)

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self._pointer(value.kind), align=1)

    def prefetch(self, count: Value | None = None) -> None:
        """The cache line at this address, or `count` bytes from it."""
        if count is not None:
            with self.code.loop(self, self + count, 64) as line:
                line.prefetch()
            return
        read, keep_close, data = (self.code.value(flag, I32) for flag in (0, 3, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), Value(self.code, self._pointer(I8)), read, keep_close, data)

    def _pointer(self, kind: ir.Type) -> ir.Value:
        return self.code.builder.inttoptr(self.raw, kind.as_pointer())


class Variable:
    """A value that changes inside a run-time loop."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        with self._code.builder.goto_entry_block():
            self._place = self._code.builder.alloca(initial.kind)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._place))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.raw, self._place)


class Code:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def value(self, source: Operand, kind: ir.Type) -> Value:
        """A number, scalar or vector as a value of type `kind`."""
        if not isinstance(source, Value):
            lanes = [source] * kind.count if isinstance(kind, Vector) else source
            return Value(self, ir.Constant(kind, lanes))
        if source.kind == kind:
            return source
        return source.view(Vector(source.kind, 1)).pick([0] * kind.count)

    def flags(self, mask: Value) -> Value:
        """The inverse of `Value.mask`."""
        return mask.view(Vector(ir.IntType(1), mask.kind.width))

    def lanes(self, kind: ir.Type) -> Value:
        """0, 1, 2 and so on."""
        return Value(self, ir.Constant(kind, list(range(kind.count))))

    def variable(self, initial: Operand, kind: ir.Type) -> Variable:
        return Variable(self.value(initial, kind))

    def call(self, name: str, result: ir.Type, *operands: Value) -> Value:
        signature = ir.FunctionType(result, [operand.kind for operand in operands])
        function = self.builder.module.globals.get(name) or ir.Function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [operand.raw for operand in operands]))

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        builder, (first, end) = self.builder, (self.value(limit, I64).raw for limit in (start, stop))
        before, (test, body, after) = builder.block, (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(I64)
        index.add_incoming(first, before)
        builder.cbranch(builder.icmp_signed("<", index, end), body, after)
        builder.position_at_end(body)
        yield Value(self, index)
        index.add_incoming(builder.add(index, I64(step), flags=["nsw"]), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)

    def sweep(self, count: Value, kind: ir.Type, step: Callable[[Value, Load], None]) -> None:
        """Call `step(byte offset, load)` over `count` floats; the last load pads with zeros."""
        whole = count & -kind.count
        with self.loop(0, whole * 4, kind.count * 4) as offset:
            step(offset, lambda start: (start + offset).load(kind))
        with self.when(whole < count):
            step(whole * 4, lambda start: (start + whole * 4).load_first(kind, count - whole))


def emitted(result: types.Type, *argument_types: types.Type) -> Callable[[_Emitter], Emitted]:
    """Turn `emit(code, *values)` into a function that compiled code can call."""

    def decorate(emit: _Emitter) -> Emitted:
        def generate(builder: ir.IRBuilder, given: list[ir.Value]) -> ir.Value | list[ir.Value] | None:
            code = Code(builder)
            # A vector spilled across a page boundary costs a quarter of the speed, at one stack depth in twelve.
            builder.function.attributes.alignstack = 64
            builder.function.attributes.add("nounwind")  # llvmlite writes the alignment only beside another attribute.
            outcome = emit(code, *(Value(code, argument) for argument in given))
            return [part.raw for part in outcome] if isinstance(outcome, tuple) else outcome and outcome.raw

        return emitting(types.Emitter(result, argument_types, generate))

    return decorate


def _converting(result: types.Type, argument_types: tuple[types.Type, ...] | None) -> Emitted:
    return emitting(types.Emitter(result, argument_types, lambda builder, given: given[0]))


def _pointer_to(element: np.dtype) -> Emitted:
    return _converting(types.Pointer(element), (types.int64,))


def record_at(record: np.dtype) -> Emitted:
    """Make a function that views an address as a NumPy record."""
    return _converting(record, (types.int64,))


address_of = _converting(types.int64, None)

# In compiled code, `floats(address)[i]` reads or writes like a C pointer.
floats, ints, longs = (_pointer_to(element) for element in (types.float32, types.int32, types.int64))
signed_bytes, unsigned_bytes, unsigned_shorts = map(_pointer_to, (types.int8, types.uint8, types.uint16))


@emitted(types.void, types.int64)
def prefetch(code: Code, address: Value) -> None:
    address.prefetch()


@emitted(types.void, types.int64, types.int64)
def prefetch_bytes(code: Code, address: Value, count: Value) -> None:
    address.prefetch(count)


@emitted(types.int64, types.int64)
def lowest_bit(code: Code, mask: Value) -> Value:
    return mask.lowest_bit()


@emitted(types.int64, types.int64)
def bit_count(code: Code, mask: Value) -> Value:
    return mask.bit_count()
