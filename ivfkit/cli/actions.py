"""What the commands do: read files, call the library, write files, and return a report."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

import ivfkit
from ivfkit.cli import plots
from ivfkit.cli.source import Source
from ivfkit.index.evaluation import recall_against_speed
from ivfkit.inputs.columns import BASE_NAMES, QUERY_NAMES, TRUTH_NAMES, Wanted
from ivfkit.io import binary, outputs, vectors
from ivfkit.io.atomic import lock_file
from ivfkit.io.hdf5 import declared_metric
from ivfkit.io.request import Request, open_text
from ivfkit.storage.ids import LARGEST_ID, parse_ids

Report = dict[str, object]


def _read(source: Source, usual_members: tuple[str, ...] = BASE_NAMES) -> tuple[np.ndarray, np.ndarray | None]:
    """Hashes that an index cannot hold as integers become strings, as they do in a text file."""
    columns = None if source.columns is None else [name.strip() for name in source.columns.split(",")]
    wanted = Wanted(columns, source.member, source.id_column, usual_members)
    rows, ids = vectors.read(Request(source.path, wanted, source.header))
    is_hashed = (
        ids is not None and ids.dtype.kind in "iu" and len(ids) and (ids.min() < -(2**32) or ids.max() > LARGEST_ID)
    )
    return rows, ids.astype(str) if ids is not None and is_hashed else ids


def _check_output(path: Path, suffixes: tuple[str, ...], *inputs: Path) -> None:
    """Before the work, rather than after it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}")
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists() and any(path.samefile(file) for source in inputs for file in vectors.files_at(source)):
        raise ValueError(f"{path} is also an input, which writing would destroy")


def _turn(path: Path) -> FileLock:
    """Commands that write one index take turns, so that none overwrites another's change."""
    real = Path(os.path.realpath(path))
    return FileLock(lock_file(real.with_name(f".{real.name}.lock"), real))


@contextlib.contextmanager
def _changing(path: Path, device: str) -> Iterator[ivfkit.IVFIndex]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no index at {path}")
    with _turn(path):
        index = ivfkit.load(path, device=device)
        yield index
        index.save(path)


def _summary(index: ivfkit.IVFIndex) -> Report:
    return {"rows": len(index), "dim": index.dim, "nlist": index.nlist, "metric": index.metric, "bits": index.bits}


def _saved(index: ivfkit.IVFIndex, output: Path) -> Report:
    with _turn(output):
        index.save(output)
    return {**_summary(index), "device": index.device, "saved": str(output)}


def build(
    source: Source, output: Path, nlist: int | None, metric: str | None, bits: int, seed: int, device: str
) -> Report:
    _check_output(output, (), source.path)
    rows, ids = _read(source)
    metric = metric or declared_metric(source.path) or "l2"
    index = ivfkit.build(rows, ids, nlist=nlist, metric=metric, bits=bits, seed=seed, device=device)
    return _saved(index, output)


def convert(old: Path, output: Path, bits: int, seed: int, device: str) -> Report:
    _check_output(output, (), old)
    index = ivfkit.from_faiss(old, bits=bits, seed=seed, device=device)
    return _saved(index, output)


def add(path: Path, source: Source, upsert: bool, device: str) -> Report:
    rows, ids = _read(source)
    if upsert and ids is None:
        raise ValueError(f"--upsert needs ids, and {source.path} has none")
    with _changing(path, device) as index:
        before = len(index)
        ids = ids.astype(str) if ids is not None and ids.dtype.kind in "iu" and index.has_string_ids else ids
        if upsert and ids is not None:
            index.upsert(rows, ids)
        else:
            given = index.add(rows, ids)
    report = {"added": len(index) - before, "replaced": len(rows) + before - len(index)}
    if ids is None and len(given):
        report["first_id"] = int(given[0])
    return {**report, **_summary(index), "needs_retrain": index.health().needs_retrain}


def remove(path: Path, ids: list[str], ids_file: Path | None, device: str) -> Report:
    if not ids and ids_file is None:
        raise ValueError("give the ids to remove, or --ids-file")
    if ids_file is not None and ids_file.suffix.lower() == ".npy":
        ids = ids + list(map(str, parse_ids(binary.read_list(ids_file))))
    elif ids_file is not None:
        with open_text(ids_file) as file:
            ids = ids + [line.rstrip("\r\n") for line in file if line.strip()]
    with _changing(path, device) as index:
        if index.has_string_ids:
            wanted: set[int | str] = set(ids)
        elif odd := [text for text in ids if not text.strip().isdecimal()]:
            raise ValueError(f"this index has integer ids, and {odd[0]!r} is not one (a file goes after --ids-file)")
        else:
            wanted = set(map(int, ids))
        removed = index.remove(wanted)
    return {"removed": removed, "unknown": len(wanted) - removed, **_summary(index)}


def retrain(path: Path, nlist: int | None, seed: int, device: str) -> Report:
    with _changing(path, device) as index:
        index.retrain(nlist, seed=seed)
    return _summary(index)


def search(
    path: Path, source: Source, output: Path, k: int, nprobe: int | None, recall: float | None, device: str
) -> Report:
    _check_output(output, outputs.NEIGHBOUR_SUFFIXES, path, source.path)
    queries, query_ids = _read(source, QUERY_NAMES)
    found = ivfkit.load(path, device=device).search(queries, k, nprobe=nprobe, recall=recall)
    outputs.write_neighbours(output, *found, query_ids)
    scanned = float(found.rows_scanned.sum() / max(len(queries), 1))
    return {"queries": len(queries), "k": k, "mean_rows_scanned": scanned, "saved": str(output)}


def evaluate(path: Path, source: Source, truth: Path | None, k: int, plot: Path | None, device: str) -> Report:
    if plot is not None:
        _check_output(plot, plots.SUFFIXES, path)
    queries, index = _read(source, QUERY_NAMES)[0], ivfkit.load(path, device=device)
    true_ids = None if truth is None else vectors.read(Request(truth, Wanted(usual_members=TRUTH_NAMES), False))[0]
    points = recall_against_speed(index, queries, k, true_ids)
    if plot is not None:
        plots.recall_against_speed(points, k, plot)
    return {
        "device": index.device,
        "queries": len(queries),
        "k": k,
        "truth": str(truth or "exact search"),
        "points": points,
    }


def info(path: Path, plot: Path | None) -> Report:
    if plot is not None:
        _check_output(plot, plots.SUFFIXES, path)
    index = ivfkit.load(path, device="cpu")
    report = index.health()
    if plot is not None:
        plots.cells_and_drift(report, plot)
    sizes = {"smallest_cell": int(report.cell_sizes.min()), "largest_cell": int(report.cell_sizes.max())}
    return {**_summary(index), **sizes, **report.to_dict()}


def cluster(source: Source, k: int, output: Path | None, metric: str, seed: int, device: str) -> Report:
    if output is None and not source.path.exists():
        vectors.files_at(source.path)  # Raises, unless it is a glob.
        raise ValueError("a glob gives no name to the output; give one with -o")
    output = output or source.path.absolute().with_suffix(".clusters.npz")
    written = [output, outputs.centres_path(output)] if output.suffix.lower() == ".csv" else [output]
    for path in written:
        _check_output(path, outputs.CLUSTER_SUFFIXES, source.path)
    rows, ids = _read(source)
    model = ivfkit.KMeans(k, metric=metric, random_state=seed, device=device).fit(rows)
    outputs.write_clusters(output, model.labels_, model.cluster_centers_, ids)
    figures = {"rows": len(rows), "clusters": k, "inertia": model.inertia_, "rounds": model.n_iter_}
    return {**figures, "saved": ", ".join(map(str, written))}
