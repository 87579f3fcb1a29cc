"""The code between Python and a compiled function: it checks and unpacks the arguments, and lets go of the GIL."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from ivfkit._core import signatures

_BYTE, _INT, _LONG, _DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
_OBJECT = _BYTE.as_pointer()
# Offsets in NumPy 2's array and dtype objects, which are part of its C interface.
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + at for at in (0, 8, 16, 40, 48))
_KIND, _BYTE_ORDER, _ITEM_SIZE = (object.__basicsize__ + at for at in (8, 10, 24))
_CONTIGUOUS, _WRITEABLE = 0x1, 0x400


class ArrayParts(NamedTuple):
    data: ir.Value
    shape: list[ir.Value]


# From a builder and the arguments, to the results as int64 or float64. It may add blocks.
Call = Callable[[ir.IRBuilder, list[ir.Value | ArrayParts]], list[ir.Value]]


class _Wrapper:
    def __init__(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT, _LONG]), name)
        self.array_type, self.arguments, self.count = function.args
        self.builder, self._refused = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
        with self.builder.goto_block(self._refused):
            self.python("PyErr_BadArgument", _INT)
            self.builder.ret(_OBJECT(None))

    def python(self, name: str, result: ir.Type, *arguments: ir.Value, fixed: int | None = None) -> ir.Value:
        module, kinds = self.builder.module, [each.type for each in arguments[:fixed]]
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, kinds, bool(fixed)), name)
        return self.builder.call(function, arguments)

    def field(self, start: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        builder = self.builder
        return builder.load(builder.bitcast(builder.gep(start, [_LONG(offset)]), kind.as_pointer()))

    def require(self, value: ir.Value, expected: int, sign: str = "==") -> None:
        following = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_signed(sign, value, value.type(expected)), following, self._refused)
        self.builder.position_at_end(following)

    def array(self, given: ir.Value, wanted: signatures.Array) -> ArrayParts:
        self.require(self.python("PyObject_IsInstance", _INT, given, self.array_type), 1)
        dtype, flags = self.field(given, _DTYPE, _OBJECT), _CONTIGUOUS | _WRITEABLE * wanted.is_written
        self.require(self.field(given, _NDIM, _INT), wanted.ndim)
        self.require(self.builder.and_(self.field(given, _FLAGS, _INT), _INT(flags)), flags)
        self.require(self.field(dtype, _KIND, _BYTE), ord(wanted.dtype.kind))
        self.require(self.field(dtype, _BYTE_ORDER, _BYTE), ord(">"), "!=")
        self.require(self.field(dtype, _ITEM_SIZE, _LONG), wanted.dtype.itemsize)
        shape = self.field(given, _SHAPE, _OBJECT)
        return ArrayParts(
            self.field(given, _DATA, _OBJECT), [self.field(shape, 8 * n, _LONG) for n in range(wanted.ndim)]
        )

    def scalar(self, given: ir.Value, wanted: np.dtype) -> ir.Value:
        """As int64 or float64."""
        if wanted.kind == "b":
            value = self.builder.sext(self.python("PyObject_IsTrue", _INT, given), _LONG)
        elif wanted.kind == "f":
            value = self.python("PyFloat_AsDouble", _DOUBLE, given)
        else:
            value = self.python("PyLong_AsUnsignedLongLongMask", _LONG, given)
        self.require(self.builder.ptrtoint(self.python("PyErr_Occurred", _OBJECT), _LONG), 0)
        return value


def add_wrapper(module: ir.Module, name: str, argument_types: Sequence[signatures.Type], call: Call) -> None:
    """A METH_FASTCALL function, whose `self` is NumPy's array type. A wrong argument is a TypeError."""
    wrapper, unpacked = _Wrapper(module, name), list[ir.Value | ArrayParts]()
    wrapper.require(wrapper.count, len(argument_types))
    for number, wanted in enumerate(argument_types):
        given = wrapper.field(wrapper.arguments, 8 * number, _OBJECT)
        unpacked.append(
            wrapper.array(given, wanted)
            if isinstance(wanted, signatures.Array)
            else wrapper.scalar(given, np.dtype(wanted))
        )
    thread = wrapper.python("PyEval_SaveThread", _OBJECT)
    results = call(wrapper.builder, unpacked)
    wrapper.python("PyEval_RestoreThread", ir.VoidType(), thread)
    letters = bytearray(b"".join(b"d" if result.type == _DOUBLE else b"L" for result in results) + b"\0")
    form = ir.GlobalVariable(module, ir.ArrayType(_BYTE, len(letters)), "result_form")
    form.initializer, form.linkage, form.global_constant = form.value_type(letters), "private", True
    wrapper.builder.ret(wrapper.python("Py_BuildValue", _OBJECT, form.bitcast(_OBJECT), *results, fixed=1))
