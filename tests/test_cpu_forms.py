"""The forms of the CPU's dot product that this machine would not otherwise take."""

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from ivfkit import backend as backends
from ivfkit._core.metrics import L2
from ivfkit.backend.cpu import dot, simd
from ivfkit.backend.packing import Centroids
from tests import workout
from tests.fingerprint import assert_true_products
from tests.reference import filled, normal, run_python


def code_bytes():
    table = filled(normal(1, 150), normal(40, 150, 1), device="cpu")._state.storage.all_rows.table
    backend, rows = backends.select("cpu"), normal(40, 150, 1)
    routed = backend.routing_keys(Centroids(backend, rows, L2), normal(5, 150, 2))
    arrays = table.blocks.codes, table.blocks.bases, routed, *workout.signs("cpu", ["l2"])
    return b"".join(array.tobytes() for array in arrays).hex()


@pytest.mark.parametrize("form", [*map(repr, dot.runnable_forms()[1:]), "Portable(lanes=16)"])
def test_each_dot_product_form_that_this_cpu_can_run(form, tmp_path):
    """Sixteen lanes are the tile of AVX-512, which so gets tested without its one instruction."""
    code = f"""
        from math import inf
        from ivfkit.backend.cpu import dot
        from ivfkit.backend.cpu.dot import *
        dot.runnable_forms = lambda: [{form}]
        from tests import workout
        workout.run("cpu", dims=(3, 37, 130))
        from ivfkit.backend.cpu import coding
        assert coding.FORM == {form}
        from tests.test_cpu_forms import code_bytes
        print(code_bytes())
    """
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == code_bytes()


@pytest.mark.parametrize("form", dot.runnable_forms(), ids=lambda form: type(form).__name__)
def test_a_form_multiplies_every_pair_of_codes_exactly(form):
    assert_true_products(form)


@pytest.fixture
def every_target():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


LINUX_ARM, APPLE = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0"


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "form", "instruction"),
    [
        ("x86_64-linux-gnu", "znver4", "+avx2,+avx512vnni", dot.Vnni(), "vpdpbusd"),
        ("x86_64-linux-gnu", "haswell", "+avx2,-avx512vnni", dot.Avx2(), "vpmaddubsw"),
        (LINUX_ARM, "neoverse-n1", "+neon", dot.Sdot(), "\tsdot"),
        (LINUX_ARM, "neoverse-v1", "+neon,+sve", dot.Usdot(), "\tusdot"),
        (LINUX_ARM, "generic", "+dotprod", dot.Sdot(), "\tsdot"),
        (LINUX_ARM, "cortex-a72", "+neon", dot.Neon(), "mul"),
        (APPLE, "apple-m1", "", dot.Sdot(), "\tsdot"),
        (APPLE, "apple-m2", "", dot.Usdot(), "\tusdot"),
    ],
)
def test_a_cpu_gets_its_form_and_the_form_its_instruction(every_target, triple, cpu, features, form, instruction):
    assert dot.forms_for(triple, cpu, features)[0] == form
    kind, module = simd.Vector(simd.I32, form.lanes), ir.Module()
    function = ir.Function(module, ir.FunctionType(kind, [kind] * 3), "step")
    code = simd.Code(ir.IRBuilder(function.append_basic_block()))
    code.builder.ret(form.widen(form.step(*(simd.Value(code, argument) for argument in function.args))).raw)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    assert instruction in llvm.Target.from_triple(triple).create_target_machine(cpu, features).emit_assembly(parsed)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "haswell", "+avx2", "vpshufb"),
        (LINUX_ARM, "cortex-a72", "+neon", "\ttbl"),
        (APPLE, "apple-m1", "", "\ttbl"),
    ],
)
def test_a_look_up_is_one_instruction_a_register(every_target, triple, cpu, features, instruction):
    kind, module = simd.Vector(simd.I8, 64), ir.Module()
    function = ir.Function(module, ir.FunctionType(kind, [kind] * 2), "look_up")
    code = simd.Code(ir.IRBuilder(function.append_basic_block()))
    form = dot.forms_for(triple, cpu, features)[0]
    code.builder.ret(form.look_up(*(simd.Value(code, argument) for argument in function.args)).raw)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
    assembly = machine.emit_assembly(llvm.parse_assembly(str(module)))
    assert instruction in assembly and assembly.count("\n") < 50
