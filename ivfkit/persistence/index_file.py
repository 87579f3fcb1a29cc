"""The index file: a safetensors container that ends in a checksum of all that precedes it.

The safetensors package can neither stream a tensor out nor checksum one on the way in, and an
index must not be held twice, so the container's few lines are written here.
"""

import contextlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import numpy as np

from ivfkit._core.row_types import RowType
from ivfkit._core.spans import spans
from ivfkit.io.atomic import replacing, start_syncing
from ivfkit.persistence.snapshot import Snapshot

FORMAT_VERSION = 2
_LONGEST_HEADER = 1 << 20
_CHUNK_BYTES = 1 << 20  # Small enough to stay in cache from the read to the checksum to the copy.
_DTYPES = {"I64": "<i8", "F64": "<f8", "F32": "<f4", "I32": "<i4", "U8": "|u1"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_ROW_CODES = dict(zip(RowType, ("F32", "F16", "BF16", "I8", "U8"), strict=True))
_ROW_TYPES = {code: row_type for row_type, code in _ROW_CODES.items()}
_DTYPES |= {code: row_type.dtype.str for code, row_type in _ROW_TYPES.items()}

Path = str | os.PathLike[str]


class OtherFormatError(ValueError):
    pass


def _layout(shapes: dict[str, tuple[str, list[int]]]) -> tuple[dict[str, object], int]:
    entries: dict[str, object] = {}
    end = 0
    for name, (code, shape) in shapes.items():
        start, end = end, end + math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    return entries, end


def write(taken: Snapshot, path: Path) -> None:
    tensors = dict(sorted(taken.tensors.items(), key=lambda item: -item[1].itemsize))
    # Eight-byte values first, and text padded with spaces, so that every tensor is aligned.
    if "names" in tensors:
        tensors["names"] = np.append(tensors["names"], np.full(-len(tensors["names"]) % 4, ord(" "), np.uint8))
    shapes = {name: (_CODES[tensor.dtype.str], list(tensor.shape)) for name, tensor in tensors.items()}
    rows = (_ROW_CODES[taken.row_type], [len(tensors["ids"]), tensors["centroids"].shape[1]])
    shapes |= {"rows": rows, "checksum": ("U8", [4])}
    metadata = {"format": "ivfkit", "version": str(FORMAT_VERSION), "index": json.dumps(taken.header)}
    header = json.dumps({"__metadata__": metadata, **_layout(shapes)[0]}).encode()
    header += b" " * (-len(header) % 8)

    with replacing(path) as file:
        checksum = 0
        opening = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
        for piece in chain([opening], tensors.values(), map(taken.row_type.narrow, taken.rows)):
            checksum = zlib.crc32(piece.data, checksum)
            file.write(piece.data)
            start_syncing(file, piece.nbytes)
        file.write(checksum.to_bytes(4, "little"))


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0

    def fill(self, array: np.ndarray) -> np.ndarray:
        if self._file.readinto(array) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError("it is cut short")
        self._checksum = zlib.crc32(array.data, self._checksum)
        return array

    def rows_then_checksum(self, count: int, dim: int, row_type: RowType) -> Iterator[np.ndarray]:
        buffer = np.empty((min(count, _CHUNK_BYTES // (4 * dim) + 1), dim), row_type.dtype)
        for part in spans(count, len(buffer)):
            yield row_type.widen(self.fill(buffer[: part.stop - part.start]))
        if self._file.read() != self._checksum.to_bytes(4, "little"):
            raise ValueError("its checksum does not match")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Snapshot]:
    """The checksum is tested when the last rows have been taken."""
    with open(path, "rb") as file:
        try:
            yield _parse(file)
        except OtherFormatError as error:
            raise ValueError(f"{path} {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged, or not an ivfkit index: {cause}") from error


def _parse(file: BinaryIO) -> Snapshot:
    reader, size = _Reader(file), os.fstat(file.fileno()).st_size
    length = int(reader.fill(np.empty(1, "<u8"))[0])
    if length > min(size - 8, _LONGEST_HEADER):
        if re.match(rb"I[A-Za-z]\w\w", length.to_bytes(8, "little")):
            raise OtherFormatError("is a Faiss index; convert it with `ivfkit import OLD -o NEW`, or ivfkit.from_faiss")
        raise ValueError(f"it claims a header of {length:,} bytes, in a file of {size:,}")
    entries = json.loads(reader.fill(np.empty(length, np.uint8)).tobytes())
    metadata = entries.pop("__metadata__")
    if metadata["format"] != "ivfkit":
        raise ValueError(f"its format is {metadata['format']!r}")
    if int(metadata["version"]) > FORMAT_VERSION:
        raise OtherFormatError(f"has format version {metadata['version']}, above {FORMAT_VERSION}; upgrade ivfkit")

    if any(type(side) is not int or side < 0 for entry in entries.values() for side in entry["shape"]):
        raise ValueError("a shape is not made of counts")
    expected, end = _layout({name: (entry["dtype"], entry["shape"]) for name, entry in entries.items()})
    if 8 + length + end != size:
        raise ValueError(f"its header describes {8 + length + end:,} bytes, but it has {size:,}")
    if entries != expected or list(entries)[-2:] != ["rows", "checksum"]:
        raise ValueError("its tensors are out of place")
    count, dim = entries["rows"]["shape"]
    if (
        entries["ids"]["shape"] != [count]
        or entries["centroids"]["shape"][1:] != [dim]
        or entries["rows"]["dtype"] not in _ROW_TYPES
    ):
        raise ValueError("its rows do not match its ids and centroids")
    tensors = {name: reader.fill(np.empty(e["shape"], _DTYPES[e["dtype"]])) for name, e in list(entries.items())[:-2]}
    row_type = _ROW_TYPES[entries["rows"]["dtype"]]
    return Snapshot(json.loads(metadata["index"]), tensors, reader.rows_then_checksum(count, dim, row_type), row_type)
