"""A folder or a glob of files, as one matrix that is never whole in memory."""

import glob
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from ivfkit._core.stacked import StackedRows
from ivfkit.inputs.columns import IdSource, some_of
from ivfkit.io.request import NoRowsError, Request, Vectors, form_of

Read = Callable[[Request], Vectors]


def shards_at(path: Path, forms: Collection[str], text_forms: Collection[str]) -> list[Path] | None:
    """In natural order, so that part.2 precedes part.10. None if `path` is one file."""
    if path.is_file():
        return None
    if path.is_dir():
        found = [file for file in path.rglob("*") if not any(part[0] in "._" for part in file.relative_to(path).parts)]
        found = [file for file in found if form_of(file) in forms and file.is_file()]
        found = [
            file for file in found if form_of(file) not in text_forms
        ] or found  # Beside binary files, text is notes.
        if len(kinds := {form_of(file).replace(".pq", ".parquet") for file in found}) > 1:
            raise ValueError(
                f"{path} holds files of several forms, {sorted(kinds)}; choose with a glob such as '*{min(kinds)}'"
            )
    elif glob.escape(str(path)) != str(path):
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    else:
        raise FileNotFoundError(f"{path} does not exist")
    if not (files := [file for file in found if file.is_file()]):
        raise (
            ValueError(f"{path} holds no file of vectors")
            if path.is_dir()
            else FileNotFoundError(f"no file matches {path}")
        )
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file))


def _joined_ids(pieces: list[np.ndarray]) -> np.ndarray:
    """NumPy would make floats of int64 and uint64."""
    if all(piece.dtype.kind in "iu" for piece in pieces):
        for dtype in (np.int64, np.uint64):
            if all(
                np.iinfo(dtype).min <= int(piece.min()) and int(piece.max()) <= np.iinfo(dtype).max for piece in pieces
            ):
                return np.concatenate([piece.astype(dtype) for piece in pieces])
    return np.array([str(each) for piece in pieces for each in piece.tolist()], object)


def _in_line_with(first: Vectors, shard: Vectors) -> np.ndarray:
    """The shard's rows, with its columns in the first's order."""
    if odd := set(shard.columns) ^ set(first.columns):
        raise ValueError(
            f"its columns differ from the first shard's in {some_of(sorted(odd))}; see columns= or --columns"
        )
    if shard.rows.shape[1] != first.rows.shape[1]:
        raise ValueError(
            f"its rows have {shard.rows.shape[1]} values, but the first shard's have {first.rows.shape[1]}"
        )
    if (shard.ids is None) != (first.ids is None):
        raise ValueError(
            f"it has {'no ' * (shard.ids is None)}ids, unlike the first shard; name them with id_column= or --id-column"
        )
    places = {name: place for place, name in enumerate(shard.columns)}
    return shard.rows if shard.columns == first.columns else shard.rows[:, [places[name] for name in first.columns]]


def _rows_of(read: Read, request: Request) -> np.ndarray:
    return read(request).rows


class _Shard(NamedTuple):
    request: Request
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int | None  # In the temporary file, unless it can be mapped where it is.
    ids: np.ndarray | None
    id_source: IdSource


def _survey(requests: list[Request], read: Read, decoded: IO[bytes]) -> Iterator[_Shard]:
    """Checks each shard that holds a row."""
    first = None
    for request in requests:
        try:
            shard = read(request)
        except NoRowsError:
            continue
        if len(shard.rows):
            first = first or shard._replace(rows=shard.rows[:0].copy())
            try:
                rows = _in_line_with(first, shard)
            except ValueError as error:
                raise ValueError(f"{request.path}: {error}") from None
            offset = None if isinstance(rows, np.memmap) else decoded.tell()
            if offset is not None:
                decoded.write(np.ascontiguousarray(rows).view(np.uint8).data)
            yield _Shard(request, rows.shape, rows.dtype, offset, shard.ids, shard.id_source)


def read_shards(request: Request, files: list[Path], read: Read) -> Vectors:
    """Shards that can be mapped stay where they are. Others are decoded one at a time into a temporary file."""
    with tempfile.TemporaryFile() as decoded:
        shards = list(_survey([request._replace(path=file.absolute()) for file in files], read, decoded))
        decoded.flush()
        spilled = np.memmap(decoded, np.uint8, "c") if decoded.tell() else np.empty(0)
    if not shards:
        raise ValueError(f"{request.path} holds no rows")
    dim, types = shards[0].shape[1], {shard.dtype for shard in shards}
    ids = None if shards[0].ids is None else _joined_ids([shard.ids for shard in shards if shard.ids is not None])
    if len(types) == 1 and all(shard.offset is not None for shard in shards):
        return Vectors(spilled.view(types.pop()).reshape(-1, dim), ids, (), shards[0].id_source)
    openers = [
        partial(_rows_of, read, own)
        if offset is None
        else partial(np.asarray, np.ndarray(shape, dtype, spilled, offset))
        for own, shape, dtype, offset, *_ in shards
    ]
    rows = StackedRows(openers, [shard.shape[0] for shard in shards], dim, np.result_type(*types))
    return Vectors(cast(np.ndarray, rows), ids, (), shards[0].id_source)
