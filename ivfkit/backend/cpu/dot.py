"""The screen's dot-product step: the only code that depends on the CPU.

Each form multiplies one word of a query by the same word of several rows. Rows store
8-bit codes plus 128, so a sum starts from -128 times the sum of the query's codes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import llvmlite.binding as llvm
from llvmlite import ir

from ivfkit._core import loading
from ivfkit.backend.cpu.simd import F32, I8, I16, I32, Code, Value, Vector
from ivfkit.backend.table import LONGEST_HALF_RUN, RUN_WORDS


def _in_pieces(length: int, choose: Callable[[Value, Value], Value], tables: Value, places: Value) -> Value:
    count = tables.kind.count
    if count == length:
        return choose(tables, places)
    halves = range(count // 2), range(count // 2, count)
    low, high = (_in_pieces(length, choose, tables.pick(half), places.pick(half)) for half in halves)
    return low.pick(range(count), high)


def _chosen_bytes(table: Value, places: Value) -> Value:
    """On x86, LLVM makes one instruction of this."""
    builder, chosen = table.code.builder, ir.Constant(table.kind, ir.Undefined)
    for lane in range(table.kind.count):
        chosen = builder.insert_element(chosen, builder.extract_element(table.raw, (places[lane] & 15).raw), I32(lane))
    return Value(table.code, chosen)


@dataclass(frozen=True)
class Portable:
    """Plain vector arithmetic, which LLVM lowers for any CPU."""

    lanes: int = 8  # Rows in a vector; a tile is two vectors wide.
    run_words: int = 1 << 20  # Words summed before `widen`.
    query_limit: int = 127
    query_run_norm: float = math.inf

    def start(self, code_sums: Value) -> Value:
        """The word that a run's sum starts from, given the query's code sums by byte."""
        return code_sums.reduce(Value.__add__) * -128

    def step(self, total: Value, rows: Value, query: Value) -> Value:
        kind = Vector(I8, 4 * self.lanes)
        products = rows.view(kind).convert("zext", I16) * query.view(kind).convert("sext", I16)
        for byte in range(4):
            total += products.pick(range(byte, kind.count, 4)).convert("sext", I32)
        return total

    def widen(self, total: Value) -> Value:
        return total

    def to_float(self, total: Value) -> Value:
        return total.convert("sitofp", F32)

    def look_up(self, tables: Value, places: Value) -> Value:
        """Of 64 bytes, each sixteen `places` choose from the sixteen `tables` beside them."""
        return _in_pieces(16, _chosen_bytes, tables, places)


@dataclass(frozen=True)
class Vnni(Portable):
    lanes: int = 16

    def step(self, total: Value, rows: Value, query: Value) -> Value:
        return total.code.call("llvm.x86.avx512.vpdpbusd.512", total.kind, total, rows, query)

    def look_up(self, tables: Value, places: Value) -> Value:
        return tables.code.call("llvm.x86.avx512.pshuf.b.512", tables.kind, tables, places)


@dataclass(frozen=True)
class Avx2(Portable):
    """Sums stay in 16 bits for a run of 16 words, which halves the multiplies.

    They may wrap on the way. The final value cannot: each 16-bit lane sees 32 components, whose
    codes are scaled to lengths of at most 136 and 240, and 136 * 240 < 2^15 (Cauchy-Schwarz).
    """

    run_words: int = RUN_WORDS
    query_limit: int = 63  # 2 * 255 * 63 < 2^15, so a pair of products never saturates.
    query_run_norm: float = 2**15 // LONGEST_HALF_RUN

    def start(self, code_sums: Value) -> Value:
        halves = (code_sums.pick([0, 2]) + code_sums.pick([1, 3])) * -128
        return halves.convert("trunc", I16).view(I32)

    def step(self, total: Value, rows: Value, query: Value) -> Value:
        narrow, codes = Vector(I16, 16), Vector(I8, 32)
        pairs = total.code.call("llvm.x86.avx2.pmadd.ub.sw", narrow, rows.view(codes), query.view(codes))
        return (total.view(narrow) + pairs).view(total.kind)

    def widen(self, total: Value) -> Value:
        narrow = Vector(I16, 16)
        return total.code.call("llvm.x86.avx2.pmadd.wd", total.kind, total.view(narrow), total.code.value(1, narrow))

    def look_up(self, tables: Value, places: Value) -> Value:
        return _in_pieces(32, partial(tables.code.call, "llvm.x86.avx2.pshuf.b", Vector(I8, 32)), tables, places)


@dataclass(frozen=True)
class Neon(Portable):
    def look_up(self, tables: Value, places: Value) -> Value:
        return _in_pieces(16, partial(tables.code.call, "llvm.aarch64.neon.tbl1.v16i8", Vector(I8, 16)), tables, places)


def _on_neon(instruction: str, total: Value, rows: Value, query: Value) -> Value:
    """A register holds four rows, so a vector of eight takes two instructions."""
    name, sums, codes = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", Vector(I32, 4), Vector(I8, 16)
    low, high = (
        total.code.call(name, sums, total.pick(half), rows.pick(half).view(codes), query.pick(half).view(codes))
        for half in (range(4), range(4, 8))
    )
    return low.pick(range(8), high)


@dataclass(frozen=True)
class Usdot(Neon):
    def step(self, total: Value, rows: Value, query: Value) -> Value:
        return _on_neon("usdot", total, rows, query)


@dataclass(frozen=True)
class Sdot(Neon):
    """Both factors must be signed, so the rows' 128 is taken off as they are read, and sums start from zero."""

    def start(self, code_sums: Value) -> Value:
        return code_sums.code.value(0, I32)

    def step(self, total: Value, rows: Value, query: Value) -> Value:
        signed = rows.view(Vector(I8, 4 * self.lanes)) + -128
        return _on_neon("sdot", total, signed.view(rows.kind), query)


@dataclass(frozen=True)
class Dense(Portable):
    """Words are float32 components: for rows too short to gain from 8-bit codes."""

    def step(self, total: Value, rows: Value, query: Value) -> Value:
        kind = Vector(F32, self.lanes)
        return rows.view(kind).fma(query.view(kind), total.view(kind)).view(total.kind)

    def to_float(self, total: Value) -> Value:
        return total.view(Vector(F32, self.lanes))


def _arm_assembly(triple: str, cpu: str, features: str) -> list[str]:
    """The words of what LLVM makes of two plain dot products, one signed and one mixed.

    On Arm a CPU's name implies most of its features, and the list leaves them out. An instruction
    that is named but absent would abort the process, so LLVM is left to choose them here.
    """
    module = ir.Module()
    for extension in ("sext", "zext"):
        function = ir.Function(module, ir.FunctionType(I32, [Vector(I8, 16)] * 2), extension)
        code = Code(ir.IRBuilder(function.append_basic_block()))
        row, query = (Value(code, argument) for argument in function.args)
        products = row.convert(extension, I32) * query.convert("sext", I32)
        code.builder.ret(code.call("llvm.vector.reduce.add.v16i32", I32, products).raw)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
    return machine.emit_assembly(llvm.parse_assembly(str(module))).replace(".", " ").split()


def forms_for(triple: str, cpu: str, features: str) -> list[Portable]:
    """The 8-bit forms that an LLVM target can run, best first."""
    if triple.startswith(("aarch64", "arm64")):
        assembly = _arm_assembly(triple, cpu, features)
        return [
            *(form for sign, form in (("usdot", Usdot()), ("sdot", Sdot())) if sign in assembly),
            Neon(),
            Portable(),
        ]
    needs = {"+avx512vnni": Vnni(), "+avx2": Avx2()}
    return [*(form for sign, form in needs.items() if sign in features.split(",")), Portable()]


def runnable_forms() -> list[Portable]:
    loading.machine()  # Starts LLVM.
    return forms_for(*loading.target())
