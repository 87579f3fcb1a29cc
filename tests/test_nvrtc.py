"""Every kernel compiles for every supported generation, with no driver present."""

import ctypes
import re
import site
from pathlib import Path

import pytest

from ivfkit.backend.cuda.source import OPTIONS, kernel_source, signatures

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@pytest.fixture(scope="module")
def nvrtc():
    found = sorted(
        path for folder in site.getsitepackages() for path in Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")
    )
    if not found:
        pytest.skip("NVRTC is not installed; the test extra brings it on Linux")
    for builtins in found[-1].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(found[-1]))


def fetch(nvrtc, program, what):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


@pytest.mark.parametrize("target", [75, 80, 90, 120])
def test_kernels_compile_to_tensor_core_code_without_spills(nvrtc, target):
    program = ctypes.c_void_p()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernel_source().encode("ascii"), b"ivfkit.cu", 0, None, None)
        == 0
    )
    options = [option.encode() for option in (*OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{target}", "--ptxas-options=-v")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    log = fetch(nvrtc, program, "ProgramLog")
    print(log)
    assert status == 0 and "warning" not in log
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == set(signatures())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}

    entries = dict(re.findall(r"\.entry (\w+)(.*?)(?=\.entry|\Z)", fetch(nvrtc, program, "PTX"), re.DOTALL))
    instruction = "mma.sync.aligned.m8n8k16" if target == 75 else "mma.sync.aligned.m16n8k32"
    assert instruction in entries["assign_rows"] and instruction in entries["screen_cells"]
