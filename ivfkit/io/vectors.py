"""`read_vectors`: chooses a reader by the file's suffix."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from ivfkit._core.printable import printable
from ivfkit.inputs.columns import Wanted, vouched
from ivfkit.io import binary, hdf5
from ivfkit.io.request import COMPRESSED, NoRowsError, Request, Vectors, form_of
from ivfkit.io.shards import read_shards, shards_at

# By name, so that reading a plain array does not wait for PyArrow to load.
_TEXT = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".vec"), "text.read_text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_lines.read_json_lines"),
}
TABLES = {
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather", ".ipc", ".arrows"), "columnar.read_table"),
    **_TEXT,
}
_READERS = {
    ".npy": "binary.read_npy",
    **dict.fromkeys(binary.VECS_TYPES, "binary.read_vecs"),
    **dict.fromkeys(binary.BIN_TYPES, "binary.read_bin"),
    ".npz": "containers.read_npz",
    **dict.fromkeys(hdf5.SUFFIXES, "hdf5.read_hdf5"),
    ".safetensors": "containers.read_safetensors",
    **TABLES,
    ".bin": "word2vec.read_word2vec",
}


def read_vectors(
    path: str | os.PathLike[str], *, columns: str | Sequence[str | int] | None = None, member: str | None = None,
    id_column: str | int | None = None, header: bool | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:  # fmt: skip
    """Read vectors, and any ids that they have, from a file, a folder of shards or a glob.

    Args:
        path: Its suffix chooses the form, such as .npy, .fvecs, .h5, .safetensors, .parquet, .jsonl or .csv.
        columns: The columns of a table that make the vector: names, numbers from 0, or ranges such as "e0:e99".
        member: The array, data set, tensor or column of vectors, where a file holds several.
        id_column: The member or column that holds ids; in a table, also a column's number from 0.
        header: Whether a text file's first row holds column names, where that cannot be told.

    Returns:
        `(vectors, ids)`, of shapes (rows, dim) and (rows,). `ids` is None if the file has none. Vectors keep the
        file's type, and are memory-mapped where the form allows. Shards come as one array that is read in pieces.

    Raises:
        ValueError: The file is damaged, has an unknown suffix, or leaves in doubt which columns are the vector.
    """
    listed = None if columns is None else [columns] if isinstance(columns, str | int) else list(columns)
    return read(Request(Path(path), Wanted(listed, member, id_column), header))


def files_at(path: Path) -> list[Path]:
    """All that `read` would open."""
    return shards_at(path, _READERS, _TEXT) or [path]


def read(request: Request) -> tuple[np.ndarray, np.ndarray | None]:
    shards = shards_at(request.path, _READERS, _TEXT)
    rows, ids, _, id_source = _read_file(request) if shards is None else read_shards(request, shards, _read_file)
    if not len(rows) and form_of(request.path) in TABLES:
        raise ValueError(f"{request.path} holds no rows")
    return rows, None if ids is None else vouched(ids, id_source)


def _read_file(request: Request) -> Vectors:
    path, form = request.path, form_of(request.path)
    if form not in _READERS:
        raise ValueError(f"{path}: the suffix must be one of {', '.join(_READERS)}")
    if path.suffix.lower() in COMPRESSED and form not in (*_TEXT, ".bin"):
        raise ValueError(f"{path}: only text and word2vec files are read compressed; unpack it first")
    if request.wanted.columns is not None and form not in TABLES:
        raise ValueError(f"{path} is not a table, so it has no columns to name")
    module, _, reader = _READERS[form].partition(".")
    with blaming(path):
        rows, ids, *rest = getattr(import_module(f"ivfkit.io.{module}"), reader)(request)
        rows = rows[None] if rows.ndim == 1 else rows
        if rows.ndim != 2 or not (rows.dtype.kind in "fiub" or np.can_cast(rows.dtype, np.float32)):
            raise ValueError(f"it holds {rows.dtype} of shape {rows.shape}, not a matrix of real numbers")
        if ids is not None and len(ids) != len(rows):
            raise ValueError(f"it holds {len(ids):,} ids for {len(rows):,} rows")
    return Vectors(rows, ids, *rest)


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    with open(path, "rb") as file:  # Any OSError after this is the fault of the contents.
        if not file.read(1):
            raise NoRowsError(f"{path} is empty")
    try:
        yield
    except (ValueError, EOFError, OSError, NotImplementedError) as error:
        is_ours = type(error) in (ValueError, NoRowsError)
        cause = str(error) if is_ours else f"it is cut short, damaged or not what its suffix says ({error})"
        raise (NoRowsError if isinstance(error, NoRowsError) else ValueError)(printable(f"{path}: {cause}")) from error
