"""Checks on the emulator's power, and on the paths that this machine would not otherwise take."""

import subprocess

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from ivfkit.backend.cpu import dot, simd
from ivfkit.backend.cuda import source
from tests import workout
from tests.reference import run_python

EMULATED_WORKOUT = (
    "from tests.emulator import fake_cupy; fake_cupy.install(); from tests import workout; workout.run('cuda'{})"
)
BARRIER = "__syncthreads();"


@pytest.mark.parametrize("which", ["all", *range(source.kernel_source().count(BARRIER))])
def test_deleting_a_barrier_fails(emulator, which):
    code = f"""
        from ivfkit.backend.cuda import launch
        pieces = launch.kernel_source().split({BARRIER!r})
        joints = ["" if {which!r} in ("all", n) else {BARRIER!r} for n in range(len(pieces) - 1)]
        text = pieces[0] + "".join(map(str.__add__, joints, pieces[1:]))
        launch.kernel_source = lambda: text
        print("ready", flush=True)
        {EMULATED_WORKOUT.format(", ['l2'], [37]")}
    """
    done = run_python(code, check=False)
    assert "ready" in done.stdout and done.returncode != 0 and "CalledProcessError" not in done.stderr


def test_the_workout_passes_unharmed(device):
    workout.run(device, ["l2"], [37])


def test_the_instructions_of_compute_capability_75_under_sanitizers(emulator):
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if "/" not in runtime:
        pytest.skip("g++ has no AddressSanitizer runtime")
    flags = "-D__CUDA_ARCH__=750 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all --param asan-stack=0"
    preload = f"{runtime} libstdc++.so.6"
    run_python(
        EMULATED_WORKOUT.format(", dims=[3, 37]"),
        IVFKIT_EMULATOR_FLAGS=flags,
        LD_PRELOAD=preload,
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.parametrize("form", [*map(repr, dot.runnable_forms()[1:]), "Portable(lanes=16)"])
def test_each_dot_product_form_that_this_cpu_can_run(form, tmp_path):
    """Sixteen lanes are the tile of AVX-512, which so gets tested without its one instruction."""
    code = f"""
        from math import inf
        from ivfkit.backend.cpu import dot
        from ivfkit.backend.cpu.dot import *
        dot.runnable_forms = lambda: [{form}]
        from tests import workout
        workout.run("cpu")
        from ivfkit.backend.cpu import coding
        assert coding.FORM == {form}
    """
    run_python(code, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("form", "cpu", "instruction"), [(dot.Vnni(), "znver4", "vpdpbusd"), (dot.Avx2(), "haswell", "vpmaddubsw")]
)
def test_the_x86_forms_select_their_instructions(form, cpu, instruction):
    kind, module = simd.Vector(simd.I32, form.lanes), ir.Module()
    function = ir.Function(module, ir.FunctionType(kind, [kind] * 3), "step")
    code = simd.Code(ir.IRBuilder(function.append_basic_block()))
    code.builder.ret(form.widen(form.step(*(simd.Value(code, argument) for argument in function.args))).raw)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    assert instruction in llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine(cpu).emit_assembly(parsed)
