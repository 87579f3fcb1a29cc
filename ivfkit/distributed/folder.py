"""Saving and loading shards. The folder is the one that a single machine uses, with a segment for each shard."""

import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ivfkit.backend.base import Backend
from ivfkit.distributed.origins import Origin, format_1_counts
from ivfkit.distributed.storage import ShardedStorage
from ivfkit.index import describing, opening, saving
from ivfkit.index.state import IndexState
from ivfkit.index.summary import Summary
from ivfkit.persistence import format_1
from ivfkit.persistence.container import blaming, damage
from ivfkit.persistence.folder import Folder, Writer
from ivfkit.storage.base import Storage
from ivfkit.storage.partition import Partition

NO_ADAPTING = "a sharded index cannot adapt; build it without adapt, and call retrain when health says so"
_SECONDS_TO_WAIT = 60  # For another save.


def _commit(writer: Writer, state: IndexState, storage: ShardedStorage, path: Path) -> None:
    """Workers are given the caller's `path`, since their links may lead to the folder in another way."""
    folder = writer.folder
    try:
        segments = storage.shards.each("save", str(path))
        if missing := [name for name in segments if not (folder.path / name).exists()]:
            raise OSError(f"{missing[0]} was written where this process cannot see it; save to a shared file system")
        writer.commit(saving.manifest_around(folder, state, segments))
    except BaseException:
        writer.abandon()
        writer.sweep(folder.manifest().files if folder.holds_index else ())
        raise


def write(state: IndexState, storage: ShardedStorage, path: str | os.PathLike[str]) -> None:
    folder, summary, note = Folder(path), Summary.of(state), b""
    folder.path.mkdir(exist_ok=True)
    writer = Writer(folder, _SECONDS_TO_WAIT)
    try:
        replaced = [folder.path / format_1.MANIFEST] if folder.is_format_1 else []
        if replaced:
            format_1.sharded_files(folder.path)  # Refuses to replace some other program's file.
        _commit(writer, state, storage, folder.path)
        note = summary.encoded()
        for file in replaced + [file for file in folder.path.iterdir() if format_1.SHARD_FILE.fullmatch(file.name)]:
            file.unlink()
        version, ends = opening.version_of(folder.path), storage.all_rows.shard_counts.cumsum().tolist()
    finally:
        writer.close(note)
    storage.shards.origins = [Origin(folder.path, version, *run) for run in pairwise([0, *ends])]


class Described(NamedTuple):
    """All of a saved index but its rows."""

    path: Path
    version: str
    partition: Partition
    rows: int
    around: Callable[[Storage], IndexState]

    def origins(self, shards: int) -> list[Origin]:
        ends = [self.rows * number // shards for number in range(shards + 1)]
        return [Origin(self.path, self.version, *run) for run in pairwise(ends)]


def describe(path: Path, backend: Backend) -> Described:
    version = opening.version_of(path)
    if opening.is_format_1(path):
        (header, tensors, *_), files, promised = opening.format_1_files(path)
        names, count = opening.format_1_names(files), sum(format_1_counts(path)[1])
        if promised not in (None, count):
            raise damage(path, f"its shards hold {count:,} rows, not {promised:,}")
    else:
        state = opening.mapped(path)[0]
        if state.adaptation:
            raise ValueError(f"{path} adapts, and {NO_ADAPTING}")
        header, tensors = describing.describe(state, describing.limits_to_save(state))
        names, count = saving.names_in_memory(state), state.storage.count
    with blaming(path):
        partition = describing.partition_of(header, tensors, backend)
    return Described(
        path, version, partition, count, lambda rows: describing.state_around(rows, names, header, tensors)
    )
