"""How Numba code is compiled."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar

import numba
from numba import types
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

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


def _compile(function: Callable[..., _Result], argument_types: tuple[types.Type, ...]) -> Callable[..., _Result]:
    with _jit_enabled():
        dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
        dispatcher._cache = DiskCache(function)
        dispatcher.compile(argument_types)
    dispatcher.disable_compile()
    return dispatcher


def entry(*argument_types: types.Type) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Compile a function for these types at its first call, to run without the GIL."""

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        compiled = None

        @wraps(function)
        def call(*arguments: object) -> _Result:
            nonlocal compiled
            if compiled is None:
                compiled = _compile(function, argument_types)
            return compiled(*arguments)

        return call

    return decorate
