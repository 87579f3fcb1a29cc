"""The emulator is strict enough to catch a kernel's mistakes, and runs what a GPU here would not."""

import re
import subprocess

import pytest

from ivfkit._core.metrics import COSINE
from ivfkit.backend.codecs import BYTES
from ivfkit.backend.cuda import source
from tests import workout
from tests.reference import run_python

INSTALL = "from tests.emulator import fake_cupy; fake_cupy.install(); from tests import workout"
NARROW, WIDE = 37, 130


def _sites(pattern, dim):
    text = source.kernel_source(source.Variant.of(dim, BYTES, COSINE), 90)
    return range(len(re.findall(pattern, text)))


def _fails_with(pattern, replacement, which, dim):
    """Whether the workout fails once the pattern's `which`-th match in the cosine kernels is replaced."""
    code = f"""
        import itertools, re
        from ivfkit.backend.cuda import launch, source
        def spoiled(variant, arch):
            text, numbers = source.kernel_source(variant, arch), itertools.count()
            if variant is None or variant.key != {COSINE}:
                return text
            changed = re.sub({pattern!r}, lambda found: {replacement!r} if next(numbers) == {which} else found[0], text)
            print("spoiled" * (changed != text), flush=True)
            return changed
        launch.kernel_source = spoiled
        {INSTALL}; workout.run("cuda", ["cosine"], [{dim}]); workout.opens_few_blocks("cosine", {dim})
    """
    done = run_python(code, check=False, IVFKIT_EMULATOR_FLAGS="-Og")  # Compiling takes longer than running.
    return "spoiled" in done.stdout and done.returncode != 0 and "CalledProcessError" not in done.stderr


BARRIER = r"__syncthreads\(\);"


@pytest.mark.parametrize(
    "which", [pytest.param(site, marks=[pytest.mark.optin] * bool(site % 8)) for site in _sites(BARRIER, NARROW)]
)
def test_deleting_a_barrier_fails(emulator, which):
    assert _fails_with(BARRIER, "", which, NARROW)


@pytest.mark.parametrize("dim", [NARROW, WIDE])
@pytest.mark.parametrize(
    "stand_in",
    [
        "__syncthreads(); await_copies();",
        *(pytest.param(half, marks=pytest.mark.optin) for half in ("__syncthreads();", "await_copies();")),
    ],
)
def test_a_tile_needs_its_wait_and_then_its_barrier(emulator, dim, stand_in):
    assert _fails_with(rf"await_copies\(\);\s*{BARRIER}", stand_in, 0, dim)


def test_a_misaligned_copy_fails(emulator):
    assert _fails_with(r"lines\[lane_g\(\)\]\[4 \* lane_t\(\)\]", "lines[lane_g()][4 * lane_t() + 1]", 0, NARROW)


@pytest.mark.parametrize("dim", [NARROW, WIDE])
def test_the_workout_passes_unharmed(emulator, dim):
    workout.run("cuda", ["cosine"], [dim])
    workout.opens_few_blocks("cosine", dim)


@pytest.mark.parametrize(
    ("arch", "dims"), [(75, [NARROW]), pytest.param(75, [WIDE], marks=pytest.mark.optin), (90, [3, NARROW, WIDE])]
)
def test_the_old_and_the_new_instructions_under_sanitizers(emulator, arch, dims):
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if "/" not in runtime:
        pytest.skip("g++ has no AddressSanitizer runtime")
    run_python(
        f"{INSTALL}; workout.run('cuda', ['l2'], {dims}); {arch} < 90 or workout.signs('cuda', ['l2'])",
        IVFKIT_CUDA_ARCH=str(arch),
        IVFKIT_EMULATOR_FLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all --param asan-stack=0",
        LD_PRELOAD=f"{runtime} libstdc++.so.6",
        ASAN_OPTIONS="detect_leaks=0",
    )
