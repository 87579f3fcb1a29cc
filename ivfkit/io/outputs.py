"""Writing neighbours and clusters."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivfkit._core.arrays import is_found
from ivfkit.io.atomic import replacing

NEIGHBOUR_SUFFIXES = (".npz", ".csv", ".ivecs", ".parquet")
TABLE_SUFFIXES = (".csv", ".parquet")
CLUSTER_SUFFIXES = (".npz", ".csv")
_ORDINARY_ID, _MOST_CHARACTERS = 1024, 1 << 24


class Neighbours(NamedTuple):
    distances: np.ndarray
    ids: np.ndarray
    query_ids: np.ndarray | None
    columns: dict[str, np.ndarray]  # With a value for each id that `is_found`.


def spreadsheet_safe(value: object) -> object:
    """An apostrophe keeps text from running as a formula. One already there is doubled, so this can be undone."""
    if isinstance(value, str) and (value[:1] in ("\t", "\r", "\n", "'") or value.lstrip()[:1] in tuple("=+-@")):
        return f"'{value}"
    return value


def _write_csv(path: Path, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        csv.writer(text).writerow(map(spreadsheet_safe, names))
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(spreadsheet_safe, row) for row in rows)
        text.detach()


def _unicode_array(ids: np.ndarray) -> np.ndarray:
    """Loads without pickle, but pads each string to the longest, and drops any NUL at its end."""
    texts = [text or "" for text in ids.ravel().tolist()]
    longest = max(map(len, texts), default=0)
    if longest > _ORDINARY_ID and longest * len(texts) > _MOST_CHARACTERS:
        raise ValueError(f".npz would pad every id to the longest, of {longest:,} characters; write .csv instead")
    if any(text.endswith("\0") for text in texts):
        raise ValueError(".npz cannot hold an id that ends in a NUL character; write .csv instead")
    return np.array(texts, str).reshape(ids.shape)


def _write_npz(path: Path, **arrays: np.ndarray | None) -> None:
    plain = {name: _unicode_array(a) if a.dtype == object else a for name, a in arrays.items() if a is not None}
    with replacing(path) as file:
        np.savez(file, **plain)  # type: ignore[arg-type]


def _neighbour_columns(found: Neighbours) -> dict[str, np.ndarray]:
    queries, ranks = places = is_found(found.ids).nonzero()
    named = queries if found.query_ids is None else found.query_ids[queries]
    own = {"query": named, "rank": ranks, "id": found.ids[places], "distance": found.distances[places]}
    return own | {f"metadata.{name}" if name in own else name: values for name, values in found.columns.items()}


def _cells(column: np.ndarray) -> list[object]:
    """A missing value is an empty cell."""
    if column.dtype.kind == "M":
        return np.where(np.isnat(column), None, np.datetime_as_string(column, timezone="UTC")).tolist()  # type: ignore[call-overload]
    return np.where(column == column, column, None).tolist()  # type: ignore[call-overload]


def write_table(path: Path, columns: dict[str, np.ndarray]) -> None:
    if path.suffix.lower() == ".npz":
        _write_npz(path, **columns)
    elif path.suffix.lower() == ".csv":
        _write_csv(path, list(columns), zip(*map(_cells, columns.values()), strict=True))
    else:
        import pyarrow as pa
        from pyarrow import parquet

        with replacing(path) as file:
            parquet.write_table(
                pa.table({name: pa.array(each, from_pandas=True) for name, each in columns.items()}), file
            )


def write_neighbours(path: Path, found: Neighbours) -> None:
    suffix, ids = path.suffix.lower(), found.ids
    if suffix == ".npz":
        _write_npz(path, ids=ids, distances=found.distances, query_ids=found.query_ids)
    elif suffix in TABLE_SUFFIXES:
        columns = _neighbour_columns(found)
        if suffix == ".csv":  # The fewest digits that give each back.
            columns["distance"] = columns["distance"].astype(str).astype(np.float64)
        write_table(path, columns)
    else:
        if ids.dtype == object or ids.max(initial=0) > np.iinfo(np.int32).max:
            raise ValueError(".ivecs holds only integer ids below 2^31, which these are not; write .npz or .csv")
        with replacing(path) as file:
            file.write(np.column_stack([np.full(len(ids), ids.shape[1]), ids]).astype("<i4").tobytes())


def centres_path(path: Path) -> Path:
    return path.with_suffix(".centres.csv")


def write_clusters(path: Path, labels: np.ndarray, centres: np.ndarray, ids: np.ndarray | None) -> None:
    if path.suffix.lower() == ".npz":
        _write_npz(path, labels=labels, centres=centres, ids=ids)
        return
    _write_csv(
        path, ("id", "label"), zip(range(len(labels)) if ids is None else ids.tolist(), labels.tolist(), strict=True)
    )
    _write_csv(centres_path(path), [f"x{column}" for column in range(centres.shape[1])], centres.tolist())
