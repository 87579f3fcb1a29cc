"""Compiled code on disk. Whatever is wrong with a file or a folder costs only a compilation.

Numba's own cache will not do. It raises on a damaged file, skips a folder that it can read but not write,
and notices edits to one source file only. It also numbers the files of all CPUs in one index, on which they race.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.misc.appdirs import AppDirs

_PACKAGE = Path(__file__).parents[1]
# Every module with compiled code, and all that those import. A test follows the imports.
_SOURCES = (
    "_core/*.py",
    "backend/*.py",
    "backend/cpu/**/*.py",
    "curation/groups.py",
    "metadata/*.py",
    "storage/ledger.py",
    "storage/masks.py",
)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def sources() -> list[Path]:
    return sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))


def folders() -> list[Path]:
    """All are read, and the first that allows it is written."""
    first = Path(config.CACHE_DIR, "ivfkit") if config.CACHE_DIR else _PACKAGE / "__pycache__"
    own = Path(AppDirs("numba", appauthor=False).user_cache_dir, "ivfkit")
    return [first, own] if own.is_absolute() else [first]  # For a user with no home, "~" stays as it is.


@cache
def _key() -> str | None:
    """A digest of all that decides the machine code. None if the sources are not at hand, as in a zip file."""
    try:
        texts = [path.read_bytes() for path in sources()]
    except OSError:
        return None
    versions = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), np.__version__
    compiler = numba.__version__, llvmlite.__version__, config.OPT, config.BOUNDSCHECK
    cpu = cpu_target.target_context.codegen().magic_tuple()
    return hashlib.sha256(b"\0".join([*texts, repr((versions, compiler, cpu)).encode()])).hexdigest() if texts else None


_key()  # Now, or an upgrade before a function's first call would file the old code under the new key.


@cache
def _say_once(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Standard error may be full, closed or None.
        sys.stderr.write(f"ivfkit: {message}\n")


class DiskCache(NullCache):
    """What a Numba dispatcher asks before and after it compiles a function, which has one signature.

    A file starts with a checksum, so one that is half written, or written by two processes at once, is a miss.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        name = f"{function.__module__}.{function.__name__}-{function.__code__.co_firstlineno}"
        self._name = f"{name}-{key[:16]}.bin" if (key := _key()) else None

    def _paths(self) -> list[Path]:
        return [folder / self._name for folder in folders()] if self._name else []

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(os.fsencode(self._name or "") + content).digest()

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        context.refresh()
        for path in self._paths():
            with contextlib.suppress(Exception), path.open("rb") as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == self._checksum(content):
                    return CompileResult._rebuild(context, *pickle.loads(content))
        _say_once("compiling for this CPU; later runs use the cached code.")
        return None

    def save_overload(self, signature: object, compiled: CompileResult) -> None:
        if compiled.library.has_dynamic_globals:  # Addresses that hold in this process only.
            return
        content = serialize.dumps(compiled._reduce())
        for path in self._paths():
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._checksum(content) + content)
                return
        _say_once(
            "no writable cache folder; set NUMBA_CACHE_DIR." if self._name else "no source files, so nothing is cached."
        )
