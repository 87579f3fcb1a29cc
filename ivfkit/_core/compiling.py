"""From a Python function to object code that needs nothing of Numba's to run.

Numba only translates each function to LLVM's language here, and the whole is then optimised once. Left to itself,
it would optimise and assemble every function again inside each of its callers, which takes several times as long.
"""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, config, typed_passes, untyped_passes
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

from ivfkit._core import loading, signatures
from ivfkit._core.calling import ArrayParts, add_wrapper
from ivfkit._core.signatures import Emitter

_Function = Callable[..., object]
_Generate = Callable[[BaseContext, ir.IRBuilder, list[ir.Value]], ir.Value]
_Resolve = Callable[[tuple[types.Type, ...]], tuple[types.Type, Sequence[types.Type], _Generate]]
_declared: set[_Function] = set()
_assembled: dict[str, set[bytes]] = {}  # For each function too large to inline, the objects that it needs.


class _Translation(JITCodeLibrary):
    """One function's unoptimised code, and those that it calls."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


def _gather(library: JITCodeLibrary, modules: dict[JITCodeLibrary, llvm.ModuleRef], objects: set[bytes]) -> None:
    """What a function needs: the objects that already hold a part of it, and the modules of the rest."""
    if library.name in _assembled:
        objects |= _assembled[library.name]
    elif not isinstance(library, _Translation):
        modules[library] = library._get_module_for_linking()
    elif library not in modules:
        modules[library] = library._final_module
        for callee in library._linking_libraries:
            _gather(callee, modules, objects)


class _Pipeline(compiler.CompilerBase):
    """Of Numba's twenty passes, the few that plain arithmetic and loops need."""

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("ivfkit")
        for each in (
            *(untyped_passes.TranslateByteCode, untyped_passes.FixupArgs, untyped_passes.IRProcessing),
            *(untyped_passes.ReconstructSSA, typed_passes.NopythonTypeInference, typed_passes.PreLowerStripPhis),
            *(typed_passes.NativeLowering, typed_passes.NoPythonBackend),
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


def _type_of(described: signatures.Type) -> types.Type:
    if isinstance(described, signatures.Array):
        return types.Array(_type_of(described.dtype), described.ndim, "C", readonly=not described.is_written)
    if isinstance(described, signatures.Several):
        return types.UniTuple(_type_of(described.dtype), described.length)
    if isinstance(described, signatures.Pointer):
        return types.CPointer(_type_of(described.dtype))
    return types.void if described is None else numba.from_dtype(described)


@functools.cache
def _translated(function: _Function, argument_types: tuple[types.Type, ...]) -> compiler.CompileResult:
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"  # Nothing compiled allocates or raises.
    library = _Translation(context.codegen(), function.__name__)
    translated = compiler.compile_extra(
        cpu_target.typing_context, context, function, argument_types, None, flags, {}, library, _Pipeline
    )
    library._name = translated.fndesc.mangled_name
    return translated


def _call(
    context: BaseContext, builder: ir.IRBuilder, callee: compiler.CompileResult, values: list[ir.Value]
) -> ir.Value:
    return context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values)[1]


def _calling(function: _Function) -> _Resolve:
    """Whatever integer is given for an `int` becomes int64, so that few functions are translated twice."""
    notes = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    def resolve(given: tuple[types.Type, ...]) -> tuple[types.Type, Sequence[types.Type], _Generate]:
        wanted = tuple(
            types.int64
            if note in (int, "int") and isinstance(kind, types.Integer) and kind != types.uint64
            else types.unliteral(kind)
            for note, kind in zip(notes, given, strict=True)
        )
        callee = _translated(function, wanted)

        def generate(context: BaseContext, builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
            context.add_linking_libs([callee.library])
            return _call(context, builder, callee, values)

        return callee.signature.return_type, wanted, generate

    return resolve


def _emitting(emitter: Emitter) -> _Resolve:
    def resolve(given: tuple[types.Type, ...]) -> tuple[types.Type, Sequence[types.Type], _Generate]:
        result = _type_of(emitter.result)

        def generate(context: BaseContext, builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
            if emitter.arguments is None:
                values = [
                    builder.ptrtoint(context.make_array(given[0])(context, builder, values[0]).data, ir.IntType(64))
                ]
            outcome = emitter.emit(builder, values)
            if isinstance(outcome, list):
                return context.make_tuple(builder, result, outcome)
            if isinstance(result, types.Record | types.CPointer):
                return builder.inttoptr(outcome, context.get_value_type(result))
            return context.get_dummy_value() if outcome is None else outcome

        return result, given if emitter.arguments is None else list(map(_type_of, emitter.arguments)), generate

    return resolve


def _intrinsic(name: str, resolve: _Resolve) -> object:
    def typed(typing_context: object, *given: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        result, wanted, generate = resolve(given)

        def lowered(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, packed: Sequence[ir.Value]
        ) -> ir.Value:
            each = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], wanted, strict=True)
            return generate(context, builder, [context.cast(builder, *argument) for argument in each])

        return result(types.StarArgTuple.from_types(given)), lowered

    typed.__name__ = name
    return intrinsic(typed)


def _declare(callables: dict[_Function, Emitter | None]) -> None:
    fresh = {
        function: _intrinsic(function.__name__, _calling(function) if emitter is None else _emitting(emitter))
        for function, emitter in callables.items()
        if function not in _declared
    }
    cpu_target.target_context.refresh()
    cpu_target.typing_context.refresh()
    for function, stand_in in fresh.items():
        cpu_target.typing_context.insert_global(function, cpu_target.typing_context.resolve_value_type(stand_in))
        _declared.add(function)


def _wrapper(name: str, callee: compiler.CompileResult, argument_types: Sequence[signatures.Type]) -> llvm.ModuleRef:
    context, result = cpu_target.target_context, callee.signature.return_type

    def packed(builder: ir.IRBuilder, given: ir.Value | ArrayParts, kind: types.Type) -> ir.Value:
        if not isinstance(given, ArrayParts):
            return context.cast(builder, given, types.float64 if isinstance(kind, types.Float) else types.int64, kind)
        array, size = context.make_array(kind)(context, builder), ir.IntType(64)(kind.dtype.bitwidth // 8)
        strides = [functools.reduce(builder.mul, given.shape[axis + 1 :], size) for axis in range(kind.ndim)]
        data = builder.bitcast(given.data, array.data.type)
        context.populate_array(array, data=data, shape=given.shape, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()

    def call(builder: ir.IRBuilder, given: list[ir.Value | ArrayParts]) -> list[ir.Value]:
        outcome = _call(
            context,
            builder,
            callee,
            [packed(builder, *pair) for pair in zip(given, callee.signature.args, strict=True)],
        )
        is_tuple = isinstance(result, types.BaseTuple)
        parts = zip(cgutils.unpack_tuple(builder, outcome), result, strict=True) if is_tuple else [(outcome, result)]
        return [
            context.cast(builder, value, kind, types.float64 if isinstance(kind, types.Float) else types.int64)
            for value, kind in parts
            if kind != types.void
        ]

    with context.push_code_library(callee.library):
        add_wrapper(module := context.create_module("entry"), name, argument_types, call)
    return llvm.parse_assembly(str(module))


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging the caller's functions. Ours use raw addresses, and cannot run as Python."""
    with global_compiler_lock:
        config.reload_config()  # Or the compiler would, and undo this.
        setting, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = setting


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Numba makes millions of objects, and searching them for cycles takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def object_code(
    name: str,
    function: _Function,
    argument_types: Sequence[signatures.Type],
    callables: dict[_Function, Emitter | None],
) -> list[bytes]:
    """The objects to link, of which the last defines `name`."""
    modules, objects = dict[JITCodeLibrary, llvm.ModuleRef](), set[bytes]()
    with _jit_enabled(), _without_collecting():
        _declare(callables)
        callee = _translated(function, tuple(map(_type_of, argument_types)))
        module = _wrapper(name, callee, argument_types)
        _gather(callee.library, modules, objects)
    for part in modules.values():
        module.link_in(part, preserve=True)
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = llvm.Linkage.internal
    for each in module.functions:
        if not each.is_declaration and each.name != name:
            each.linkage = llvm.Linkage.linkonce_odr  # `internal` would inline even large functions, which is slow.
    machine, options = loading.machine(), llvm.create_pipeline_tuning_options(3)
    options.loop_vectorization = True
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    names = {library.name for library in modules}
    kept = [each for each in module.functions if each.name in names and not each.is_declaration]
    for each in kept:
        each.linkage = llvm.Linkage.external
    own = bytes(machine.emit_object(module))
    _assembled.update({each.name: objects | {own} for each in kept})
    return [*objects, own]
