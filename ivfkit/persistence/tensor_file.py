"""Format 2: aligned tensors that can be mapped, and then a checksum for each page of all that precedes it."""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ivfkit._core.arrays import address
from ivfkit._core.spans import spans
from ivfkit.backend.cpu.guard import PAGE_BYTES, Guard, write_checksums
from ivfkit.io.atomic import start_syncing
from ivfkit.persistence.container import (
    DTYPES,
    FORMAT_VERSION,
    PathLike,
    Shape,
    blaming,
    entries_for,
    read_frame,
)
from ivfkit.persistence.snapshot import Header, Tensors

_ALIGNMENT = 64
_CHECKSUMMED_PAGES = 1 << 16  # At a time.
_SYNCED_EARLY_FROM = 256 << 10


def _view(pages: np.ndarray, start: int, shape: Shape) -> np.ndarray:
    return pages[start : start + shape.size].view(DTYPES[shape.code]).reshape(shape.sides)


def _mapped(file: BinaryIO, is_read_at_random: bool) -> np.ndarray:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if is_read_at_random and hasattr(mmap, "MADV_RANDOM"):
        memory.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(memory, np.uint8)


class TensorWriter:
    """Tensors may be written in any order and in pieces. Writing through a map would crash on a full disk."""

    def __init__(self, file: BinaryIO, header: Mapping[str, object], shapes: dict[str, Shape]) -> None:
        self._file, self._shapes, self._starts, end = file, dict[str, Shape](), dict[str, int](), 0
        for number, (name, shape) in enumerate(shapes.items()):
            gap = -(end + shape.size) % (PAGE_BYTES if number + 1 == len(shapes) else _ALIGNMENT)
            self._shapes |= {name: shape} | ({f"gap.{number}": Shape("U8", (gap,))} if gap else {})
            self._starts[name], end = end, end + shape.size + gap
        metadata = {"format": "ivfkit", "version": str(FORMAT_VERSION), "index": json.dumps(header)}

        def text_for(pages: int) -> bytes:
            every = self._shapes | {"checksums": Shape("I64", (pages,))}
            return json.dumps({"__metadata__": metadata, **entries_for(every)}).encode()

        self._first = -(-(8 + len(text_for(end + 10**6))) // PAGE_BYTES) * PAGE_BYTES
        self._pages = (self._first + end) // PAGE_BYTES
        file.write((self._first - 8).to_bytes(8, "little") + text_for(self._pages).ljust(self._first - 8))
        file.truncate(self._pages * PAGE_BYTES)

    def write(self, name: str, array: np.ndarray, first: int = 0) -> None:
        """From item `first` on."""
        if array.size:
            assert array.dtype == DTYPES[self._shapes[name].code]
            self._file.seek(self._first + self._starts[name] + first * (array.nbytes // len(array)))
            self._file.write(np.ascontiguousarray(array).data)
            if array.nbytes >= _SYNCED_EARLY_FROM:
                start_syncing(self._file, array.nbytes)

    def written(self, name: str) -> np.ndarray:
        self._file.flush()
        return _view(_mapped(self._file, False), self._first + self._starts[name], self._shapes[name])

    def finish(self) -> None:
        self._file.flush()
        pages, checksums = _mapped(self._file, False), np.empty(self._pages, np.int64)
        for part in spans(self._pages, _CHECKSUMMED_PAGES):
            write_checksums(address(pages), part.start, checksums[part])
        self._file.seek(self._pages * PAGE_BYTES)
        self._file.write(checksums.data)


def write_tensors(file: BinaryIO, header: Mapping[str, object], tensors: Tensors) -> None:
    writer = TensorWriter(file, header, {name: Shape.of(tensor) for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        writer.write(name, tensor)
    writer.finish()


class TensorFile:
    """Opening checks the header. A tensor's bytes must pass `guard` before they are used."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        with open(path, "rb") as file, blaming(path):
            frame = read_frame(file, path)
            self.shapes, self._starts, whole = frame.shapes, frame.starts, _mapped(file, True)
            end, first = frame.starts["checksums"], min(frame.starts.values())
            if self.shapes["checksums"] != Shape("I64", (end / PAGE_BYTES,)) or end + end // 512 != len(whole):  # type: ignore[arg-type]
                raise ValueError("its checksums do not cover it")
            self._pages = whole[:end]
            self.guard = Guard(str(path), self._pages, whole[end:].view(np.int64))
            self.guard.checked(self._pages[:first])
            self.header: Header = json.loads(frame.header)

    def mapped(self, name: str, dtype: type | np.dtype | None = None, *sides: int | None) -> np.ndarray:
        """Given a type, the tensor must have it, and these sides but for any that is None."""
        if self._starts[name] % _ALIGNMENT:
            raise ValueError(f"{name} is not aligned")
        array = _view(self._pages, self._starts[name], self.shapes[name])
        return array if dtype is None else of_shape(name, array, dtype, *sides)

    def read(self, name: str, dtype: type | np.dtype | None = None, *sides: int | None) -> np.ndarray:
        return self.guard.checked(self.mapped(name, dtype, *sides))

    def check_whole(self) -> None:
        self.guard.checked(self._pages)


def of_shape(name: str, array: np.ndarray, dtype: type | np.dtype, *sides: int | None) -> np.ndarray:
    fits = array.ndim == len(sides) and all(want in (None, have) for want, have in zip(sides, array.shape, strict=True))
    if array.dtype != dtype or not fits:
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, which does not fit the rest")
    return array
