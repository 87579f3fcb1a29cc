"""How Numba code is compiled."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

import numba
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.extending import register_jitable

from ivfkit._core.cached import cached
from ivfkit._core.compile_cache import DiskCache

# Nothing compiled allocates, so reference counts would only cost atomic instructions.
_OPTIONS: dict[str, object] = {"_nrt": False, "error_model": "numpy"}

_Result = TypeVar("_Result")

if hasattr(os, "register_at_fork"):  # Or a child forked while another thread compiles could never compile.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def inner(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Lets compiled code call a function. Numba converts and checks the arguments."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


def reads(dtype: types.Type, ndim: int = 1) -> types.Array:
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(dtype: types.Type, ndim: int = 1) -> types.Array:
    return types.Array(dtype, ndim, "C")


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


def _compile(function: Callable[..., _Result], argument_types: tuple[types.Type, ...]) -> Dispatcher:
    with _jit_enabled():
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
        dispatcher._cache = DiskCache(function)
        dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    return dispatcher


class Entry(Generic[_Result]):
    """A function that is compiled for fixed types at its first call, to run without the GIL."""

    def __init__(self, argument_types: tuple[types.Type, ...], function: Callable[..., _Result]) -> None:
        self._function, self._argument_types, self.__doc__ = function, argument_types, function.__doc__

    @cached
    def _checked(self) -> Dispatcher:
        return _compile(self._function, self._argument_types)

    @cached
    def unchecked(self) -> Callable[..., _Result]:
        """Quicker to call, but an array of another type or layout is misread."""
        (compiled,) = self._checked.overloads.values()
        return compiled.entry_point

    def __call__(self, *arguments: object) -> _Result:
        return self._checked(*arguments)


def entry(*argument_types: types.Type) -> Callable[[Callable[..., _Result]], Entry[_Result]]:
    return partial(Entry, argument_types)
