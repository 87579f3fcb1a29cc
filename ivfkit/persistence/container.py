"""The frame of every index file: a safetensors header, and the errors of a file that is not as it should be.

The safetensors package can neither stream a tensor out nor map one, so the container's few lines are written here.
"""

import contextlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from ivfkit._core.row_types import RowType

FORMAT_VERSION = 2
ROW_CODES = dict(zip(RowType, ("F32", "F16", "BF16", "I8", "U8"), strict=True))
ROW_TYPES = {code: row_type for row_type, code in ROW_CODES.items()}
DTYPES = {code: row_type.dtype for code, row_type in ROW_TYPES.items()}
DTYPES |= {code: np.dtype(name) for code, name in dict(I64="i8", F64="f8", I32="i4", I16="i2", U16="u2").items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_LONGEST_HEADER = 4 << 20

type PathLike = str | os.PathLike[str]


class Shape(NamedTuple):
    code: str
    sides: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Shape":
        return cls(CODES[array.dtype], array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.sides) * DTYPES[self.code].itemsize


class Frame(NamedTuple):
    header: str  # ivfkit's own header, as JSON.
    shapes: dict[str, Shape]
    starts: dict[str, int]  # In the file.


class NamedError(ValueError):
    """Its message names the file already."""


def damage(path: PathLike, cause: object) -> NamedError:
    return NamedError(f"{path} is damaged, or not an ivfkit index: {cause}")


@contextlib.contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Around the use of values from a file, which only claim their types."""
    try:
        yield
    except NamedError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        if " is damaged" in str(error):
            raise
        raise damage(path, f"{error} is missing or unknown" if isinstance(error, KeyError) else error) from error


def sealed(body: bytes, beside: bytes = b"") -> bytes:
    """After a line with a checksum, which covers some other bytes too."""
    return b"%08x\n" % zlib.crc32(body, zlib.crc32(beside)) + body


def unsealed(seal: bytes, beside: bytes = b"") -> bytes | None:
    """None if the checksum does not match."""
    body = seal.partition(b"\n")[2]
    return body if sealed(body, beside) == seal else None


def check_version(path: PathLike, version: int) -> None:
    if version > FORMAT_VERSION:
        raise NamedError(f"{path} has format version {version}, above {FORMAT_VERSION}; upgrade ivfkit")


def entries_for(shapes: dict[str, Shape]) -> dict[str, object]:
    entries: dict[str, object] = {}
    end = 0
    for name, shape in shapes.items():
        entries[name] = {
            "dtype": shape.code,
            "shape": list(shape.sides),
            "data_offsets": [end, end := end + shape.size],
        }
    return entries


def read_frame(file: BinaryIO, path: PathLike) -> Frame:
    """Compares every size with the file's, before anything is allocated."""
    size, opening = os.fstat(file.fileno()).st_size, file.read(8)
    length = int.from_bytes(opening, "little")
    if length > min(size - 8, _LONGEST_HEADER):
        if re.match(rb"I[A-Za-z]\w\w", opening):
            raise NamedError(
                f"{path} is a Faiss index; convert it with `ivfkit import OLD -o NEW`, or ivfkit.from_faiss"
            )
        raise ValueError(f"it claims a header of {length:,} bytes, in a file of {size:,}")
    entries = json.loads(file.read(length))
    metadata = entries.pop("__metadata__")
    if metadata["format"] != "ivfkit":
        raise ValueError(f"its format is {metadata['format']!r}")
    check_version(path, int(metadata["version"]))
    shapes = {name: Shape(entry["dtype"], tuple(entry["shape"])) for name, entry in entries.items()}
    if any(type(side) is not int or side < 0 for shape in shapes.values() for side in shape.sides):
        raise ValueError("a shape is not made of counts")
    if (described := 8 + length + sum(shape.size for shape in shapes.values())) != size:
        raise ValueError(f"its header describes {described:,} bytes, but it has {size:,}")
    if entries != entries_for(shapes):
        raise ValueError("its tensors are out of place")
    starts = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}
    return Frame(metadata["index"], shapes, starts)
