"""What every vector reader is asked, and what it gives."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np

from ivfkit.inputs.columns import IdSource, Wanted

if TYPE_CHECKING:
    import pyarrow as pa

COMPRESSED = (".gz", ".bz2", ".zst")


class Request(NamedTuple):
    path: Path
    wanted: Wanted = Wanted()
    header: bool | None = None


class Vectors(NamedTuple):
    rows: np.ndarray
    ids: np.ndarray | None = None
    columns: Sequence[str] = ()  # Of a table, where each is one dimension.
    id_source: IdSource = IdSource.NAMED


class NoRowsError(ValueError):
    """No fault in one shard among others."""


def form_of(path: Path) -> str:
    """The suffix, apart from one that names a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def open_bytes(path: Path) -> "pa.NativeFile":
    import pyarrow as pa

    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(path.suffix.lower())
    return pa.input_stream(path, codec, buffer_size=1 << 20)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"its encoding is not UTF-8; save it as UTF-8 text ({error.reason})") from error
