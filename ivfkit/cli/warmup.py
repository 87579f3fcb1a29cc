"""`ivfkit warmup`.

One compiled function serves every metric and type of row, so there are few. Which of them a call needs depends on
its sizes, so listing them is surer than making calls.
"""

import contextlib
import tempfile
import time
from importlib import import_module
from pathlib import Path

import ivfkit
from ivfkit._core import compile_cache, loading
from ivfkit._core.jit import Entry
from ivfkit._core.progress import Progress
from ivfkit.cli.display import Report


def _entries() -> list[Entry[object]]:
    root = Path(ivfkit.__file__).parents[1]
    names = (".".join(path.relative_to(root).with_suffix("").parts) for path in compile_cache.sources())
    values = [value for name in names for value in vars(import_module(name.removesuffix(".__init__"))).values()]
    return list(dict.fromkeys(value for value in values if isinstance(value, Entry)))


def _writable_folder() -> Path:
    for folder in compile_cache.folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    raise PermissionError("no cache folder can be written; set NUMBA_CACHE_DIR, now and wherever ivfkit will run")


def fill_cache() -> Report:
    folder, entries, start = _writable_folder(), _entries(), time.perf_counter()
    with Progress("Compiling", len(entries), None) as bar:
        for entry in entries:
            _ = entry.native
            bar.advance()
    seconds = round(time.perf_counter() - start, 1)
    return {"functions": len(entries), "cpu": loading.target().cpu, "compile_cache": str(folder), "seconds": seconds}
