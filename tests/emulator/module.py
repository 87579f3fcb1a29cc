"""`cupy.RawModule`, compiled by g++ against cuda.h."""

import collections
import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.emulator.arrays import ndarray, queue

HEADER = Path(__file__).with_name("cuda.h")
FLAGS = ["-std=c++17", "-O1", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none"]

launched, code_bytes_read = collections.Counter(), collections.Counter()  # By kernel.
watched_codes = [0, 0]  # The address and size of a table's.


def build(code):
    """IVFKIT_EMULATOR_FLAGS adds compiler flags, such as sanitizers."""
    extra = os.environ.get("IVFKIT_EMULATOR_FLAGS", "").split()
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in re.findall(r"__global__ void .*?\)\s+(\w+)\(", code))
    arch, _, rest = code.partition("\n")  # The header needs to know it too.
    text = f"{arch}\n{HEADER.read_text()}{rest}{exports}"
    folder = Path(__file__).with_name("__pycache__")
    folder.mkdir(exist_ok=True)
    library = folder / f"kernels-{hashlib.sha256(repr((text, FLAGS, extra)).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            command = ["g++", *FLAGS, *extra, "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{work}/kernels.so"]
            subprocess.run(command, input=text.encode("ascii"), check=True)
            os.replace(f"{work}/kernels.so", library)
    return ctypes.PyDLL(str(library))  # Holds the GIL: the emulator runs one kernel at a time.


class RawModule:
    def __init__(self, *, code, options=()):
        self._library = build(code)
        self._library.take_code_bytes_read.restype = ctypes.c_longlong

    def get_function(self, name):
        describe, launch = (getattr(self._library, f"{prefix}_{name}") for prefix in ("signature", "launch"))
        describe.restype = launch.restype = ctypes.c_char_p
        declared = describe().decode().split()

        def kernel(grid, block, args, *, shared_mem=0):
            assert len(grid) == len(block) == 1 and 0 < grid[0] < 2**31
            assert shared_mem <= kernel.max_dynamic_shared_size_bytes
            values = [_by_value(name, *pair) for pair in zip(declared, args, strict=True)]
            addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            queue("launches")
            launched[name] += 1
            self._library.watch_codes(*map(ctypes.c_size_t, watched_codes))
            if failure := launch(int(grid[0]), block[0], shared_mem, addresses):
                raise RuntimeError(f"{name}: {failure.decode()}")
            code_bytes_read[name] += self._library.take_code_bytes_read()

        kernel.max_dynamic_shared_size_bytes = 48 << 10
        return kernel


def _by_value(kernel, declared, argument):
    if declared.startswith("*"):
        if argument is None:
            return np.zeros(1, np.int64)
        if isinstance(argument, ndarray) and argument.dtype == declared[1:] and argument.flags.c_contiguous:
            return np.array([argument.data.ptr])
    elif isinstance(argument, np.ndarray) and argument.size == 1 and declared == f"struct{argument.itemsize}":
        return argument
    elif isinstance(argument, np.generic) and argument.dtype.name == declared:
        return np.array([argument])
    raise TypeError(f"{kernel} declares {declared}, but got {argument!r}")
