"""From a table's batches to one matrix."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ivfkit._core.rounding import LARGEST_MAGNITUDE
from ivfkit.inputs.columns import Column, Kind, Roles
from ivfkit.inputs.precision import check_rounding
from ivfkit.inputs.rows import Rows
from ivfkit.inputs.tables import matrix_of


def stacked(pieces: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Pieces that make `count` rows in all. Each can be freed as soon as it is copied."""
    whole, done = None, 0
    for piece in pieces:
        if len(piece) == count:
            return np.require(piece, requirements="W")
        whole = np.empty((count, piece.shape[1]), piece.dtype) if whole is None else whole
        if piece.shape[1] != whole.shape[1]:
            raise ValueError(f"row {done} has {piece.shape[1]} values, but row 0 has {whole.shape[1]}")
        whole[done : (done := done + len(piece))] = piece
    if done != count:
        raise ValueError(f"it holds {done:,} rows, but promises {count:,}")
    return np.empty((0, 0), np.float32) if whole is None else whole


def matrices(batches: Iterable[pa.RecordBatch]) -> Iterator[np.ndarray]:
    done = 0
    for batch in filter(len, batches):
        yield matrix_of(batch, done)
        done += len(batch)


def table_matrix(table: pa.Table) -> np.ndarray:
    return stacked(matrices(table.to_batches()), len(table))


def column_names(columns: Sequence[Column], roles: Roles) -> list[str]:
    return [columns[place].name for place in roles.vector if columns[place].kind is Kind.NUMBER]


def narrowed(rows: np.ndarray) -> np.ndarray:
    """Values parsed from text as float32, unless that would lose the structure: then their user can say so, or cope."""
    largest = max(rows.max(initial=0), -rows.min(initial=0))
    if largest <= LARGEST_MAGNITUDE:
        with contextlib.suppress(ValueError):
            check_rounding(Rows(rows), largest)
            return rows.astype(np.float32)
    return rows
