"""From object code to a Python function. That takes LLVM's linker, but not Numba."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

PYTHON_FUNCTIONS = (
    "PyObject_IsInstance", "PyObject_IsTrue", "PyLong_AsUnsignedLongLongMask", "PyFloat_AsDouble", "PyErr_Occurred",
    "PyErr_BadArgument", "PyEval_SaveThread", "PyEval_RestoreThread", "Py_BuildValue",
)  # fmt: skip
_METH_FASTCALL = 0x80


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@cache
def target() -> Target:
    """This CPU, unless Numba's variables name another."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None)
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:
            features = ""
    return Target(llvm.get_process_triple(), cpu, features)


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, cpu, features = target()
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, 3, relocation, "jitdefault", jit=True)


def function_in(objects: list[bytes], name: str) -> Callable[..., Any]:
    for each in PYTHON_FUNCTIONS:
        llvm.add_symbol(each, ctypes.cast(getattr(ctypes.pythonapi, each), ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    for each_object in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(each_object))
    engine.finalize_object()
    definition = _MethodDefinition(name.encode(), engine.get_function_address(name), _METH_FASTCALL, None)
    engine.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # Like the code, it must outlast any module at exit.
    new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new_function(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), np.ndarray, None)
