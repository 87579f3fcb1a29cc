"""A saved sharded index: ordinary index files under fresh names, and a manifest that is replaced last."""

import contextlib
import json
import math
import os
import re
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ivfkit.backend.base import Backend
from ivfkit.distributed.shards import Shards
from ivfkit.distributed.storage import ShardedStorage
from ivfkit.index import saving
from ivfkit.index.state import IndexState
from ivfkit.io.atomic import lock_file, replacing
from ivfkit.persistence import index_file
from ivfkit.persistence.snapshot import Snapshot

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
_OUR_FILE = re.compile(r"[0-9a-f]{16}-(common|shard\d+)\.ivf")


def write(state: IndexState, shards: Shards, path: str | os.PathLike[str]) -> None:
    folder, stem = Path(path).absolute(), uuid.uuid4().hex[:16]
    folder.mkdir(exist_ok=True)
    with FileLock(lock_file(folder / ".lock", folder)):
        if (folder / MANIFEST).exists():
            _manifest(folder)  # Refuses to replace some other program's file.
        names, id_map = [f"{stem}-shard{number}.ivf" for number in range(len(shards))], state.id_map
        try:
            own_names: list[dict[int, str] | None] = [None] * len(shards)
            if id_map.names is not None:
                own_names = [
                    {n: id_map.names.by_number[n] for n in ids.tolist()} for ids in shards.each("sample_ids", 1.0, 0)
                ]
            tasks = [
                shards.submit(
                    number,
                    "save",
                    str(folder / name),
                    state.calibration.tuning.seed,
                    id_map.next_number,
                    own_names[number],
                )
                for number, name in enumerate(names)
            ]
            listing = [{"file": name, "rows": rows} for name, rows in zip(names, shards.gather(tasks), strict=True)]
            if missing := [name for name in names if not (folder / name).exists()]:
                raise OSError(
                    f"{missing[0]} was written where this process cannot see it; save to a shared file system"
                )
            header, tensors = saving.describe(state)
            tensors |= {"ids": np.zeros(0, np.int64), "cells": np.zeros(0, np.int32)}
            index_file.write(Snapshot(header, tensors, []), folder / f"{stem}-common.ivf")
            manifest = {
                "format": "ivfkit-sharded",
                "version": FORMAT_VERSION,
                "common": f"{stem}-common.ivf",
                "shards": listing,
            }
            with replacing(folder / MANIFEST) as file:
                file.write(json.dumps({**manifest, "rows": state.storage.count}, indent=1).encode())
        finally:
            _sweep(folder)


def _sweep(folder: Path) -> None:
    """Delete the files of earlier and failed saves."""
    current = _manifest(folder)["common"][:16] if (folder / MANIFEST).exists() else None
    for file in folder.iterdir():
        if _OUR_FILE.fullmatch(file.name) and file.name[:16] != current:
            with contextlib.suppress(OSError):
                file.unlink()


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != "ivfkit-sharded" or manifest["version"] != FORMAT_VERSION:
            raise ValueError(f"it is {manifest['format']} version {manifest['version']}; a newer ivfkit may read it")
        stem, files = manifest["common"][:16], [shard["file"] for shard in manifest["shards"]]
        if not _OUR_FILE.fullmatch(manifest["common"]) or files != [f"{stem}-shard{n}.ivf" for n in range(len(files))]:
            raise ValueError("its file names are not those of one save")
        if sum(shard["rows"] for shard in manifest["shards"]) != manifest["rows"] or not files:
            raise ValueError("its shards do not add up")
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged, or not ivfkit's: {error}") from error
    return manifest


def read(path: str | os.PathLike[str], shards: Shards, backend: Backend) -> IndexState:
    folder = Path(path).absolute()
    manifest = _manifest(folder)
    files = [folder / shard["file"] for shard in manifest["shards"]]
    if missing := [file for file in (*files, folder / manifest["common"]) if not file.exists()]:
        raise ValueError(f"{folder} is damaged: {missing[0].name} is missing")
    with index_file.reading(folder / manifest["common"]) as (header, tensors, no_rows, _):
        list(no_rows)  # Reaching the end tests the checksum.
        partition = saving.partition_of(header, tensors, backend)
    shards.each("open", partition.host_centroids, partition.metric.name, partition.bits)

    # Files are cut into just enough runs for each worker to get as many as the next.
    parts = len(shards) // math.gcd(len(shards), len(files))
    runs = [(str(file), part, parts) for file in files for part in range(parts)]
    found = shards.gather([shards.submit(n * len(shards) // len(runs), "load", *run) for n, run in enumerate(runs)])
    names = None if found[0] is None else {number: name for part in found for number, name in part.items()}
    storage = ShardedStorage(partition, shards)
    if storage.count != manifest["rows"]:
        raise ValueError(f"{folder} is damaged: its shards hold {storage.count:,} rows, not {manifest['rows']:,}")
    return saving.state_around(storage, names, header, tensors)
