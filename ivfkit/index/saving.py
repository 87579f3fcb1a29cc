"""From a state to a snapshot, and back."""

import json
from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import Array, to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import checked_bits
from ivfkit.backend.stopping import Shape
from ivfkit.index.state import Baseline, IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.persistence.snapshot import Header, Snapshot, Tensors
from ivfkit.search.calibration import Calibration, Period, Tuning
from ivfkit.search.limits import DEPTHS, MISSES, Limits
from ivfkit.storage.base import Fit, Storage
from ivfkit.storage.ids import IdMap, Names, check_new
from ivfkit.storage.local import Contents, LocalStorage
from ivfkit.storage.partition import Partition


def take(state: IndexState) -> Snapshot:
    """The rows are read lazily."""
    assert isinstance(state.storage, LocalStorage)
    ids, cells, row_type, chunks = state.storage.contents()
    header, tensors = describe(state)
    tensors |= {"ids": ids, "cells": cells}
    if state.id_map.names is not None:
        text = json.dumps(state.id_map.ids_of(ids).tolist(), ensure_ascii=False)
        tensors["names"] = np.frombuffer(text.encode("utf-8", "surrogatepass"), np.uint8)
    return Snapshot(header, tensors, _on_host(state.storage.backend, iter(chunks)), row_type)


class Pickled(TypedDict):
    header: Header
    tensors: Tensors
    rows: list[np.ndarray]
    row_type: int
    on_cpu: bool


def _on_host(backend: Backend, chunks: Iterator[Array]) -> Iterator[np.ndarray]:
    """Whoever takes the chunks may have made another GPU current."""
    while True:
        with backend.activate():
            chunk = next(map(to_host, chunks), None)
        if chunk is None:
            return
        yield chunk


def describe(state: IndexState) -> tuple[Header, Tensors]:
    """Everything but the rows and their ids."""
    partition, calibration = state.storage.partition, state.calibration
    (seed, queries, tuned_at), period = calibration.tuning, calibration.period
    # The rows that the period began with are not saved, so unless they are these, they must be measured now.
    limits = period.limits if period.changes == calibration.changes else calibration.limits()
    header: Header = {
        "metric": partition.metric.name,
        "bits": partition.bits,
        "seed": seed,
        "next_id": state.id_map.next_number,
        "changes": calibration.changes,
        "tuned_at": tuned_at,
        "training_rows": state.baseline.training_rows,
        "baseline": [*state.baseline.fit[1:]],
        "removed": state.removed,
        "period": (period.rows, period.changes, period.mean_square),
    }
    tensors = {"centroids": partition.host_centroids, "baseline_sizes": state.baseline.fit.sizes}
    if queries is not None:
        tensors["user_queries"] = queries
    if limits is not None:
        header["rule"] = list(limits.shape)
        tensors |= {"spreads": to_host(limits.spreads), "limits": limits.table}
    return header, tensors


def _tensor(tensors: Tensors, name: str, dtype: type, *shape: int | None) -> np.ndarray:
    found = tensors[name]
    fits = found.ndim == len(shape) and all(want in (None, have) for want, have in zip(shape, found.shape, strict=True))
    if found.dtype != dtype or not fits:
        raise ValueError(f"{name} is {found.dtype} of shape {found.shape}, which does not fit the rest")
    return found.copy()


def checked_rows(chunks: Iterable[np.ndarray], partition: Partition, count: int, wanted: slice) -> Iterator[Array]:
    """The `wanted` run of the `count` rows that should come, on the partition's device."""
    done = 0
    for chunk in chunks:
        rows = Rows(chunk, "the stored rows", partition.dim)
        rows.first_row, done = done, done + rows.count
        part = slice(max(wanted.start - rows.first_row, 0), min(wanted.stop, done) - rows.first_row)
        if part.start < part.stop:
            yield rows.read(partition.backend, part)
    if done != count:
        raise ValueError(f"there are {done:,} rows for {count:,} ids")


def bits_of(header: Header) -> int:
    return checked_bits(header.get("bits", 8))


def partition_of(header: Header, tensors: Tensors, backend: Backend) -> Partition:
    centroids = Rows(_tensor(tensors, "centroids", np.float32, None, None), "centroids")
    whole_number("nlist", centroids.count)
    return Partition(
        backend, centroids.read(backend, slice(0, centroids.count)), metric_named(header["metric"]), bits_of(header)
    )


def checked_ids(snapshot: Snapshot, nlist: int) -> tuple[np.ndarray, np.ndarray, dict[int, str] | None]:
    """The rows' ids and cells, and any string ids by number."""
    header, tensors, *_ = snapshot
    ids = _tensor(tensors, "ids", np.int64, None)
    cells = _tensor(tensors, "cells", np.int32, len(ids))
    check_new(ids, len(ids))
    if len(ids) and not (cells.min() >= 0 and cells.max() < nlist and int(ids.max()) < header["next_id"]):
        raise ValueError("a cell number or an id is out of range")
    names = None
    if "names" in tensors:
        texts = json.loads(_tensor(tensors, "names", np.uint8, None).tobytes().decode("utf-8", "surrogatepass"))
        if set(map(type, texts)) - {str} or len(set(texts)) != len(ids):
            raise ValueError("the string ids do not match the rows")
        names = dict(zip(ids.tolist(), texts, strict=True))
    return ids, cells, names


def restore(snapshot: Snapshot, device: str) -> IndexState:
    """Checks every size and number that a kernel will index by."""
    header, tensors, chunks, row_type = snapshot
    backend = backends.select(
        device, tensors["centroids"].shape[-1], metric_named(header["metric"]).key, bits_of(header)
    )
    with backend.activate():
        partition = partition_of(header, tensors, backend)
        ids, cells, names = checked_ids(snapshot, partition.nlist)
        rows = checked_rows(chunks, partition, len(ids), slice(0, len(ids)))
        storage = LocalStorage.empty(partition).with_contents(Contents(ids, cells, row_type, rows))
        return state_around(storage, names, header, tensors)


def _limits(partition: Partition, header: Header, tensors: Tensors) -> Limits:
    shape = Shape(*(real_number("rule", value) for value in header["rule"]))
    spreads = _tensor(tensors, "spreads", np.float32, partition.nlist)
    table = _tensor(tensors, "limits", np.float64, 2, len(DEPTHS), len(MISSES))
    if not (
        shape.softness > 0
        and max(map(abs, shape[:3])) <= 1
        and 0 <= shape.core < np.inf
        and shape.wariness >= 0
        and ((spreads >= 0) & (spreads < np.inf)).all()
        and ((abs(table) < 2**31) | (table == np.inf)).all()
    ):
        raise ValueError("the calibration is out of range")
    return Limits(partition.backend.asarray(spreads), shape, table, partition.codec.is_proven)


def _calibration(storage: Storage, header: Header, tensors: Tensors) -> Calibration:
    partition = storage.partition
    seed, changes, tuned_at = (whole_number(key, header[key], 0) for key in ("seed", "changes", "tuned_at"))
    queries = _tensor(tensors, "user_queries", np.float32, None, partition.dim) if "user_queries" in tensors else None
    if queries is not None:
        Rows(queries, "the tuning queries").largest_magnitude(partition.backend)
    calibration = Calibration.starting(storage, Tuning(seed, queries, tuned_at), changes)
    rows, started, mean_square = header.get("period", (storage.count, changes, 0))
    if started == changes and "rule" not in header:
        return calibration
    start = (whole_number("period", rows, 0), whole_number("period", started, 0), real_number("period", mean_square))
    limits = _limits(partition, header, tensors) if "rule" in header else None
    return calibration._replace(period=Period(*start, limits))


def state_around(storage: Storage, names: dict[int, str] | None, header: Header, tensors: Tensors) -> IndexState:
    """The inverse of `describe`."""
    sums = (real_number("baseline", value) for value in header["baseline"])
    baseline = Fit(_tensor(tensors, "baseline_sizes", np.int64, storage.partition.nlist), *sums)
    trained = None if header["training_rows"] is None else whole_number("training_rows", header["training_rows"])
    id_map = IdMap(whole_number("next_id", header["next_id"], 0), None if names is None else Names.of(names))
    removed = whole_number("removed", header.get("removed", 0), 0)
    return IndexState(storage, id_map, _calibration(storage, header, tensors), Baseline(baseline, trained), removed)
