"""The files that a command reads, and those that it is about to write."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ivfkit.cli.source import Source, listed
from ivfkit.inputs.columns import BASE_NAMES, Wanted
from ivfkit.io import vectors
from ivfkit.io.request import Request
from ivfkit.persistence.folder import Folder
from ivfkit.storage.ids import LARGEST_ID


def _request(source: Source, usual_members: tuple[str, ...] = BASE_NAMES) -> Request:
    wanted = Wanted(listed(source.columns), source.member, source.id_column, usual_members, listed(source.keep) or ())
    return Request(source.path, wanted, source.header)


def read_rows(source: Source, usual_members: tuple[str, ...] = BASE_NAMES) -> tuple[np.ndarray, np.ndarray | None]:
    """Hashes that an index cannot hold as integers become strings, as they do in a text file."""
    rows, ids = vectors.read(_request(source, usual_members))
    is_hashed = (
        ids is not None and ids.dtype.kind in "iu" and len(ids) and (ids.min() < -(2**32) or ids.max() > LARGEST_ID)
    )
    return rows, ids.astype(str) if ids is not None and is_hashed else ids


def read_kept(source: Source, texts: Collection[str] = ()) -> dict[str, np.ndarray] | None:
    if source.keep is None:
        return None
    from ivfkit.io.metadata import read_columns

    return read_columns(_request(source), listed(source.keep), texts)


def check_output(path: Path, suffixes: tuple[str, ...], *inputs: Path) -> None:
    """Before the work, rather than after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    files = (
        file
        for source in inputs
        for file in (source.iterdir() if Folder(source).holds_index else vectors.files_at(source))
    )
    if path.exists() and any(map(path.samefile, files)):
        raise ValueError(f"{path} is also an input, which writing would destroy")
