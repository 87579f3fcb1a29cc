"""Reading format 1: a file of rows with no codes that ends in one checksum, and a sharded folder of such files."""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ivfkit._core.row_types import RowType
from ivfkit._core.spans import spans
from ivfkit.persistence.container import DTYPES, ROW_TYPES, PathLike, blaming, damage, read_frame
from ivfkit.persistence.snapshot import Snapshot

MANIFEST = "manifest.json"
SHARD_FILE = re.compile(r"[0-9a-f]{16}-(common|shard\d+)\.ivf")
_CHUNK_BYTES = 1 << 20  # Small enough to stay in cache from the read to the checksum to the copy.


def is_format_1(path: PathLike) -> bool:
    with open(path, "rb") as file, blaming(path):
        return "checksum" in read_frame(file, path).shapes


def row_count(path: PathLike) -> int:
    with open(path, "rb") as file, blaming(path):
        return read_frame(file, path).shapes["rows"].sides[0]


def _contents(path: PathLike) -> Iterator[Snapshot | np.ndarray]:
    """The snapshot, and then its rows."""
    with open(path, "rb") as file, blaming(path):
        frame = read_frame(file, path)
        *names, _, _ = frame.shapes
        (count, dim), row_type = frame.shapes["rows"].sides, ROW_TYPES[frame.shapes["rows"].code]
        if list(frame.shapes)[-2:] != ["rows", "checksum"] or frame.shapes["ids"].sides != (count,):
            raise ValueError("its rows do not match its ids")
        file.seek(0)
        checksum = zlib.crc32(file.read(min(frame.starts.values())))

        def read(sides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            nonlocal checksum
            array = np.empty(sides, dtype)
            if file.readinto(array) != array.nbytes:
                raise ValueError("it is cut short")
            checksum = zlib.crc32(array.data, checksum)
            return array

        tensors = {name: read(frame.shapes[name].sides, DTYPES[frame.shapes[name].code]) for name in names}
        yield Snapshot(json.loads(frame.header), tensors, (), RowType(row_type))
        for part in spans(count, _CHUNK_BYTES // (4 * dim + 1) + 1):
            yield row_type.widen(read((part.stop - part.start, dim), row_type.dtype))
        if file.read() != checksum.to_bytes(4, "little"):
            raise ValueError("its checksum does not match")


def read(path: PathLike) -> Snapshot:
    """The checksum is tested when the last rows have been taken."""
    contents = _contents(path)
    snapshot = next(contents)
    assert isinstance(snapshot, Snapshot)
    return snapshot._replace(rows=contents)  # type: ignore[arg-type]


def sharded_files(folder: Path) -> tuple[Path, list[Path], int]:
    """The file that holds no rows, those of the shards, and their rows in all."""
    with blaming(folder / MANIFEST):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != "ivfkit-sharded" or manifest["version"] != 1:
            raise ValueError(f"it is {manifest['format']} version {manifest['version']}")
        common, names = manifest["common"], [shard["file"] for shard in manifest["shards"]]
        if not SHARD_FILE.fullmatch(common) or names != [f"{common[:16]}-shard{n}.ivf" for n in range(len(names))]:
            raise ValueError("its file names are not those of one save")
        if missing := [name for name in (common, *names) if not (folder / name).exists()]:
            raise damage(folder, f"{missing[0]} is missing")
        return folder / common, [folder / name for name in names], manifest["rows"]
