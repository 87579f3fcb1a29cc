"""Marking functions for compilation. Numba is loaded only when the cache lacks one that is called."""

from __future__ import annotations

import marshal
import os
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from ivfkit._core import compile_cache, signatures
from ivfkit._core.cached import cached
from ivfkit._core.signatures import Emitter

callables: dict[Callable[..., object], Emitter | None] = {}  # All that compiled code may call.
_compiling = threading.RLock()

if hasattr(os, "register_at_fork"):  # Or a child forked while another thread compiles could never compile.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def inner[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Lets compiled code call a function. Numba converts and checks the arguments."""
    callables[function] = None
    return function


def emitting(emitter: Emitter) -> Callable[..., object]:
    def stand_in(*arguments: object) -> object:
        raise NotImplementedError("only compiled code can call this")

    callables[stand_in] = emitter
    return stand_in


def reads(dtype: np.dtype, ndim: int = 1) -> signatures.Array:
    return signatures.Array(dtype, ndim, False)


def writes(dtype: np.dtype, ndim: int = 1) -> signatures.Array:
    return signatures.Array(dtype, ndim, True)


class Entry[Result]:
    """A function that is compiled for fixed types at its first call, to run without the GIL."""

    def __init__(self, argument_types: tuple[signatures.Type, ...], function: Callable[..., Result]) -> None:
        self._function, self._argument_types, self.__doc__ = function, argument_types, function.__doc__

    @cached
    def native(self) -> Callable[..., Result]:
        from ivfkit._core import loading

        with _compiling:
            if "native" in vars(self):
                return self.native
            name = f"{self._function.__module__}.{self._function.__name__}-{self._function.__code__.co_firstlineno}"
            if (code := compile_cache.read(name, loading.target())) is None:
                from ivfkit._core.compiling import object_code

                code = marshal.dumps(object_code(name, self._function, self._argument_types, dict(callables)))
                compile_cache.write(name, loading.target(), code)
            vars(self)["native"] = loading.function_in(marshal.loads(code), name)
            return self.native

    def __call__(self, *arguments: object) -> Result:
        return self.native(*arguments)


def entry[Result](*argument_types: signatures.Type) -> Callable[[Callable[..., Result]], Entry[Result]]:
    return partial(Entry, argument_types)
