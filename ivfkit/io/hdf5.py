"""HDF5. Only values that were written to the file itself are read."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ivfkit._core.extras import require
from ivfkit.inputs.columns import is_id_name
from ivfkit.io.binary import mapped
from ivfkit.io.containers import pick
from ivfkit.io.request import Request, Vectors

if TYPE_CHECKING:
    import h5py

SUFFIXES = (".h5", ".hdf5")
_METRICS = {None: None, "euclidean": "l2", "angular": "cosine", "cosine": "cosine", "dot": "ip", "ip": "ip"}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["h5py.File"]:
    h5py = require("h5py", "io", "Reading HDF5")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, OverflowError, SystemError) as error:
        raise ValueError(f"it is cut short, damaged or not HDF5 ({error})") from error


def _leads_elsewhere(file: "h5py.File", name: str, depth: int = 0) -> bool:
    """Whether a link on the way to `name` leaves the file or leads nowhere. It opens no other file to find out."""
    import h5py

    parts = [part for part in name.split("/") if part]
    for count in range(1, len(parts) + 1):
        link = file.get("/".join(parts[:count]), getlink=True)
        if isinstance(link, h5py.SoftLink) and depth < 16:
            target = link.path if link.path.startswith("/") else "/".join([*parts[: count - 1], link.path])
            return _leads_elsewhere(file, "/".join([target, *parts[count:]]), depth + 1)
        if not isinstance(link, h5py.HardLink):
            return True
    return False


def _check_stored(name: str, data: "h5py.Dataset") -> None:
    if data.is_virtual or data.external:
        raise ValueError(
            f"{name!r} keeps its values in other files, which are never followed; read those, or copy it in"
        )
    if data.chunks:
        is_whole = data.id.get_num_chunks() >= math.prod(
            -(-side // step) for side, step in zip(data.shape, data.chunks, strict=True)
        )
    else:
        is_whole = (
            data.size * data.id.get_type().get_size() <= data.id.get_storage_size() <= data.file.id.get_filesize()
        )
    if not is_whole:
        raise ValueError(f"{name!r} declares shape {data.shape}, but not all of it was ever written")


def read_hdf5(request: Request) -> Vectors:
    with _opened(request.path) as file:
        import h5py

        names: list[str] = []
        file.visit_links(names.append)
        elsewhere = {name for name in names if _leads_elsewhere(file, name)}
        shapes = {name: getattr(file[name], "shape", None) for name in names if name not in elsewhere}

        def load(name: str) -> np.ndarray:
            if name in elsewhere:
                raise ValueError(f"{name!r} is a link to nothing, or to another file; name that file instead")
            _check_stored(name, data := file[name])
            if data.dtype.kind in "OS":
                return np.asarray(data.asstr("utf-8")[()])
            offset, is_plain = data.id.get_offset(), data.id.get_type() == h5py.h5t.py_create(data.dtype)
            return mapped(request.path, offset, data.shape, data.dtype) if is_plain and offset else np.asarray(data[()])

        for name in elsewhere:  # It could be the vectors or the ids, so it must not be passed over in silence.
            shapes[name] = (0, 0)
            if name == request.wanted.id_column or (request.wanted.id_column is None and is_id_name(name)):
                load(name)
        return pick(request, {name: shape for name, shape in shapes.items() if shape}, load)


def declared_metric(path: Path) -> str | None:
    """The metric that an ann-benchmarks file names."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return None
    with _opened(path) as file:
        name = file.attrs.get("distance")
    name = name.decode() if isinstance(name, bytes) else name if name is None else str(name)
    if name not in _METRICS:
        raise ValueError(f"{path} asks for the {name!r} distance, which ivfkit lacks; choose one with --metric")
    return _METRICS[name]
