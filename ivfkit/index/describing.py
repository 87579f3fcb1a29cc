"""All of a state but its rows, as a header and tensors; and back again, with every value checked."""

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arguments import real_number, whole_number
from ivfkit._core.arrays import to_host
from ivfkit._core.metrics import metric_named
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import checked_bits
from ivfkit.backend.stopping import Shape
from ivfkit.index.state import Baseline, IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.metadata.columns import Kind
from ivfkit.metadata.schema import Field, Schema
from ivfkit.persistence.snapshot import Counters, Header, Tensors
from ivfkit.persistence.tensor_file import TensorFile, of_shape
from ivfkit.search.calibration import Calibration, Period, Tuning
from ivfkit.search.limits import DEPTHS, MISSES, Limits
from ivfkit.storage.base import Fit, Storage
from ivfkit.storage.ids import IdMap, Names
from ivfkit.storage.partition import Partition
from ivfkit.training.adapting import Adaptation

_TENSORS = ("centroids", "baseline_sizes", "user_queries", "spreads", "limits")


def counters_of(state: IndexState) -> Counters:
    return {
        "next_id": state.id_map.next_number,
        "changes": state.calibration.changes,
        "removed": state.removed,
        "string_ids": state.id_map.names is not None,
        "schema": [(name, *field) for name, field in state.schema.items()],
        "adaptation": state.adaptation,
    }


def limits_to_save(state: IndexState) -> Limits | None:
    """The rows that the period began with are not saved, so unless they are these, they must be measured now."""
    calibration = state.calibration
    return calibration.period.limits if calibration.period.changes == calibration.changes else calibration.limits()


def describe(state: IndexState, limits: Limits | None) -> tuple[Header, Tensors]:
    partition, (seed, queries, tuned_at), period = (
        state.storage.partition,
        state.calibration.tuning,
        state.calibration.period,
    )
    header: Header = {
        **counters_of(state),
        "metric": partition.metric.name,
        "bits": partition.bits,
        "seed": seed,
        "tuned_at": tuned_at,
        "training_rows": state.baseline.training_rows,
        "baseline": [*state.baseline.fit[1:]],
        "period": (period.rows, period.changes, period.mean_square),
    }
    tensors = {"centroids": partition.host_centroids, "baseline_sizes": state.baseline.fit.sizes}
    if queries is not None:
        tensors["user_queries"] = queries
    if limits is not None:
        header["rule"] = list(limits.shape)
        tensors |= {"spreads": to_host(limits.spreads), "limits": limits.table}
    return header, tensors


def tensors_in(file: TensorFile) -> Tensors:
    return {name: file.read(name) for name in _TENSORS if name in file.shapes}


def tensor(tensors: Tensors, name: str, dtype: type, *sides: int | None) -> np.ndarray:
    return of_shape(name, tensors[name], dtype, *sides).copy()


def backend_for(header: Header, tensors: Tensors, device: str) -> Backend:
    key, bits = metric_named(header["metric"]).key, checked_bits(header.get("bits", 8))
    return backends.select(device, tensors["centroids"].shape[-1], key, bits)


def partition_of(header: Header, tensors: Tensors, backend: Backend) -> Partition:
    centroids = Rows(tensor(tensors, "centroids", np.float32, None, None), "centroids")
    values = centroids.read(backend, slice(0, whole_number("nlist", centroids.count)))
    return Partition(backend, values, metric_named(header["metric"]), checked_bits(header.get("bits", 8)))


def _limits(partition: Partition, header: Header, tensors: Tensors) -> Limits:
    shape = Shape(*(real_number("rule", value) for value in header["rule"]))
    spreads = tensor(tensors, "spreads", np.float32, partition.nlist)
    table = tensor(tensors, "limits", np.float64, 2, len(DEPTHS), len(MISSES))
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


def _calibration(first_rows: Storage, header: Header, tensors: Tensors) -> Calibration:
    partition = first_rows.partition
    seed, changes, tuned_at = (whole_number(key, header[key], 0) for key in ("seed", "changes", "tuned_at"))
    queries = tensor(tensors, "user_queries", np.float32, None, partition.dim) if "user_queries" in tensors else None
    if queries is not None:
        Rows(queries, "the tuning queries").largest_magnitude(partition.backend)
    if "period" not in header:
        return Calibration.starting(first_rows, Tuning(seed, queries, tuned_at), changes)
    rows, started, mean_square = header["period"]
    start = (whole_number("period", rows, 0), whole_number("period", started, 0), real_number("period", mean_square))
    basis = _limits(partition, header, tensors) if "rule" in header else first_rows
    return Calibration(Tuning(seed, queries, tuned_at), changes, Period(*start, basis))


def counted(counters: Counters) -> tuple[int, Schema, Adaptation | None]:
    """The last three fields of a state."""
    schema = {str(name): Field(Kind(kind), bool(has_huge)) for name, kind, has_huge in counters.get("schema", ())}
    adaptation = counters.get("adaptation") and Adaptation(
        *(whole_number("adaptation", each, 0) for each in counters["adaptation"] or ())
    )
    return whole_number("removed", counters.get("removed", 0), 0), schema, adaptation or None


def state_around(
    storage: Storage, names: Names | None, header: Header, tensors: Tensors, first_rows: Storage | None = None
) -> IndexState:
    """The inverse of `describe`. By default, any calibration that is still to be measured began with these rows."""
    sums = (real_number("baseline", value) for value in header["baseline"])
    fit = Fit(tensor(tensors, "baseline_sizes", np.int64, storage.partition.nlist), *sums)
    trained = None if header["training_rows"] is None else whole_number("training_rows", header["training_rows"])
    id_map = IdMap(whole_number("next_id", header["next_id"], 0), names)
    calibration = _calibration(first_rows or storage, header, tensors)
    return IndexState(storage, id_map, calibration, Baseline(fit, trained), *counted(header))
