"""Files of named arrays: npz and safetensors. Uncompressed members are memory-mapped."""

import json
import lzma
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ivfkit._core.extras import require
from ivfkit.io.binary import mapped, npy_header, refuse_pickle
from ivfkit.io.request import Request, Vectors

_SAFETENSORS_TYPES = {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8) if (kind, size) != ("F", 1)
}
_ML_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def pick(request: Request, shapes: dict[str, tuple[int, ...]], load: Callable[[str], np.ndarray]) -> Vectors:
    member = request.wanted.choose_member([name for name, shape in shapes.items() if len(shape) == 2])
    usual = next((name for name in request.wanted.usual_members if name in shapes), member)
    if request.wanted.member is None and member not in request.wanted.usual_members and usual != member:
        raise ValueError(
            f"{usual!r} has shape {shapes[usual]}, so it is no matrix; name another with member= or --member"
        )
    lists = [name for name, shape in shapes.items() if len(shape) == 1]
    # Beside several matrices, a list of another length belongs to another of them.
    if request.wanted.id_column is None and len(shapes) - len(lists) > 1:
        usual = next((name for name in request.wanted.usual_members if name in shapes), member)
    if request.wanted.member is None and member not in request.wanted.usual_members and usual != member:
        raise ValueError(
            f"{usual!r} has shape {shapes[usual]}, so it is no matrix; name another with member= or --member"
        )
    lists = [name for name in lists if shapes[name] == shapes[member][:1]]
    id_name = request.wanted.choose_ids(lists)
    if id_name is None:
        return Vectors(load(member))
    ids = np.array(load(id_name))
    return Vectors(load(member), np.char.decode(ids, "utf-8") if ids.dtype.kind == "S" else ids)


def read_npz(request: Request) -> Vectors:
    try:
        with zipfile.ZipFile(request.path) as archive:
            members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
            shapes = {name: npy_header(archive.open(info))[0] for name, info in members.items()}
            return pick(request, shapes, lambda name: _npz_member(request.path, archive, members[name]))
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, struct.error) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error


def _npz_member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(info) as member:
        shape, dtype, order = npy_header(member)
        refuse_pickle(dtype, info.filename)
        header_bytes, is_stored, unpacked = member.tell(), info.compress_type == zipfile.ZIP_STORED, bytearray()
        while piece := member.read(1 << 20):  # To the end, where zipfile tests the checksum. No size is taken on trust.
            unpacked += b"" if is_stored else piece
        if member.tell() - header_bytes != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{info.filename} is cut short or damaged: its bytes do not make shape {shape}")
    if not is_stored:
        return np.frombuffer(unpacked, dtype).reshape(shape, order=order)
    # A member follows a 30-byte record that ends with the lengths of its name and extra field.
    lengths = struct.unpack("<HH", np.fromfile(path, np.uint8, 4, offset=info.header_offset + 26).tobytes())
    return mapped(path, info.header_offset + 30 + sum(lengths) + header_bytes, shape, dtype, order)


def read_safetensors(request: Request) -> Vectors:
    import safetensors

    try:
        safetensors.safe_open(request.path, "np")  # Checks the layout, but would copy a tensor to return it.
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error
    with open(request.path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}

    def load(name: str) -> np.ndarray:
        code = entries[name]["dtype"]
        if code in _ML_TYPES:
            dtype = getattr(require("ml_dtypes", "io", f"Reading {code} tensors"), _ML_TYPES[code])
        elif (dtype := _SAFETENSORS_TYPES.get(code)) is None:
            raise ValueError(f"tensor {name!r} has type {code}, which cannot be read as vectors")
        return mapped(request.path, 8 + length + entries[name]["data_offsets"][0], tuple(entries[name]["shape"]), dtype)

    return pick(request, {name: tuple(entry["shape"]) for name, entry in entries.items()}, load)
