"""Commands that write one index take turns, so that none overwrites another's change."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

import ivfkit
from ivfkit.io.atomic import lock_file

_SECONDS_BETWEEN_ATTEMPTS, _ATTEMPTS_IN_SILENCE = 0.05, 100


def _turn(path: Path) -> FileLock:
    real = Path(os.path.realpath(path))
    return FileLock(lock_file(real.with_name(f".{real.name}.lock"), real))


def _open_in_turn(folder: Path, device: str) -> ivfkit.IVFIndex:
    attempts = 0
    while True:
        with contextlib.suppress(BlockingIOError):
            return ivfkit.open(folder, "a", device=device)
        if (attempts := attempts + 1) == _ATTEMPTS_IN_SILENCE:
            print("ivfkit: waiting for another program to close the index.", file=sys.stderr)
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _save(index: ivfkit.IVFIndex, path: Path) -> None:
    """With its calibration, or every later command would measure that again."""
    with index._backend.activate():
        index._state.calibration.limits()
    index.save(path)


@contextlib.contextmanager
def changing(path: Path, device: str) -> Iterator[ivfkit.IVFIndex]:
    if not path.exists():
        raise FileNotFoundError(f"there is no index at {path}")
    if path.is_dir():
        with _open_in_turn(path, device) as index:
            yield index
        return
    with _turn(path):
        index = ivfkit.load(path, device=device)
        yield index
        _save(index, path)


def save_in_turn(index: ivfkit.IVFIndex, path: Path) -> None:
    with _turn(path):
        _save(index, path)
