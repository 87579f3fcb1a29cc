"""Compiled code on disk. Whatever is wrong with a file or a folder costs only a compilation.

Numba's own cache will not do. It needs all of Numba loaded, raises on a damaged file, skips a folder that it can read
but not write, and notices edits to one source file only.
"""

import contextlib
import hashlib
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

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
    chosen, home = os.environ.get("NUMBA_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    first, own = Path(chosen, "ivfkit") if chosen else _PACKAGE / "__pycache__", Path(home, "numba", "ivfkit")
    return [first, own] if own.is_absolute() else [first]  # For a user with no home, "~" stays as it is.


@cache
def _digest() -> bytes | None:
    """Of the sources. None if they are not at hand, as in a zip file."""
    try:
        texts = [path.read_bytes() for path in sources()]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(texts)).digest() if texts else None


_digest()  # Now, or an upgrade before a function's first call would file the old code under the new key.


def _file_name(function: str, target: tuple[str, ...]) -> str | None:
    """It tells all that the machine code must match."""
    setting = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), np.__version__.partition(".")[0], target
    return (
        (digest := _digest()) and f"{function}-{hashlib.sha256(digest + repr(setting).encode()).hexdigest()[:16]}.bin"
    ) or None


@cache
def _say_once(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Standard error may be full, closed or None.
        sys.stderr.write(f"ivfkit: {message}\n")


def _checksum(name: str, code: bytes) -> bytes:
    """It starts each file, so one that is half written, or written by two processes at once, is a miss."""
    return hashlib.sha256(os.fsencode(name) + code).digest()


def read(function: str, target: tuple[str, ...]) -> bytes | None:
    if name := _file_name(function, target):
        for folder in folders():
            with contextlib.suppress(OSError), (folder / name).open("rb") as file:
                checksum, code = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == _checksum(name, code):
                    return code
    _say_once("compiling for this CPU; later runs use the cached code.")
    return None


def write(function: str, target: tuple[str, ...], code: bytes) -> None:
    if not (name := _file_name(function, target)):
        return _say_once("no source files, so nothing is cached.")
    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(_checksum(name, code) + code)
            return
    _say_once("no writable cache folder; set NUMBA_CACHE_DIR.")
