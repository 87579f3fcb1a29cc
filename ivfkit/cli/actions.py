"""What the commands do: read files, call the library, write files, and return a report."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

import ivfkit
from ivfkit.cli import plots
from ivfkit.cli.source import Asked, Nearness, Settings, Source, listed
from ivfkit.index import opening
from ivfkit.index.evaluation import recall_against_speed
from ivfkit.inputs.columns import BASE_NAMES, QUERY_NAMES, TRUTH_NAMES, Wanted
from ivfkit.io import binary, outputs, vectors
from ivfkit.io.atomic import lock_file
from ivfkit.io.hdf5 import declared_metric
from ivfkit.io.request import Request, open_text
from ivfkit.persistence.folder import Folder
from ivfkit.storage.ids import LARGEST_ID, parse_ids

Report = dict[str, object]

_SECONDS_BETWEEN_ATTEMPTS, _ATTEMPTS_IN_SILENCE = 0.05, 100


def _request(source: Source, usual_members: tuple[str, ...] = BASE_NAMES) -> Request:
    wanted = Wanted(listed(source.columns), source.member, source.id_column, usual_members, listed(source.keep) or ())
    return Request(source.path, wanted, source.header)


def _kept(source: Source) -> dict[str, np.ndarray] | None:
    if source.keep is None:
        return None
    from ivfkit.io.metadata import read_columns

    return read_columns(_request(source), listed(source.keep))


def _filter(text: str | None) -> dict[str, object] | None:
    try:
        where = None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""--where takes JSON, such as '{{"year": {{"$gte": 2020}}}}' ({error})""") from None
    if text is not None and not isinstance(where, dict):
        raise ValueError("--where takes one JSON object")
    return where


def _read(source: Source, usual_members: tuple[str, ...] = BASE_NAMES) -> tuple[np.ndarray, np.ndarray | None]:
    """Hashes that an index cannot hold as integers become strings, as they do in a text file."""
    rows, ids = vectors.read(_request(source, usual_members))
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
    files = (
        file
        for source in inputs
        for file in (source.iterdir() if Folder(source).holds_index else vectors.files_at(source))
    )
    if path.exists() and any(map(path.samefile, files)):
        raise ValueError(f"{path} is also an input, which writing would destroy")


def _turn(path: Path) -> FileLock:
    """Commands that write one index take turns, so that none overwrites another's change."""
    real = Path(os.path.realpath(path))
    return FileLock(lock_file(real.with_name(f".{real.name}.lock"), real))


def _open_in_turn(folder: Path, device: str) -> ivfkit.IVFIndex:
    attempts = 0
    while True:
        with contextlib.suppress(BlockingIOError):
            return ivfkit.open(folder, "a", device=device)
        if (attempts := attempts + 1) == _ATTEMPTS_IN_SILENCE:
            print("ivfkit: waiting for another program to close the index.", file=sys.stderr)
        time.sleep(_SECONDS_BETWEEN_ATTEMPTS)


def _save(index: ivfkit.IVFIndex, path: Path) -> None:
    """With its calibration, or every later command would measure that again."""
    with index._backend.activate():
        index._state.calibration.limits()
    index.save(path)


@contextlib.contextmanager
def _changing(path: Path, device: str) -> Iterator[ivfkit.IVFIndex]:
    if not path.exists():
        raise FileNotFoundError(f"there is no index at {path}")
    if path.is_dir():
        with _open_in_turn(path, device) as index:
            yield index
        return
    with _turn(path):
        index = ivfkit.load(path, device=device)
        yield index
        _save(index, path)


def _summary(index: ivfkit.IVFIndex) -> Report:
    return {"rows": len(index), "dim": index.dim, "nlist": index.nlist, "metric": index.metric, "bits": index.bits}


def _saved(index: ivfkit.IVFIndex, output: Path) -> Report:
    with index:
        if not output.is_dir():
            with _turn(output):
                _save(index, output)
        return {**_summary(index), "device": index.device, "saved": str(output)}


def build(source: Source, output: Path, is_folder: bool, settings: Settings, device: str) -> Report:
    _check_output(output, (), source.path)
    if output.is_dir() and not is_folder:
        raise IsADirectoryError(f"{output} is a folder; to build in an empty one, add --folder")
    (rows, ids), (nlist, metric, bits, adapt, seed) = _read(source), settings
    index = ivfkit.build(
        rows, ids, metadata=_kept(source), nlist=nlist, metric=metric or declared_metric(source.path) or "l2",
        bits=bits, path=output if is_folder else None, adapt=adapt, seed=seed, device=device,
    )  # fmt: skip
    return _saved(index, output)


def convert(old: Path, output: Path, bits: int, seed: int, device: str) -> Report:
    _check_output(output, (), old)
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder")
    index = ivfkit.from_faiss(old, bits=bits, seed=seed, device=device)
    return _saved(index, output)


def add(path: Path, source: Source, upsert: bool, device: str) -> Report:
    (rows, ids), metadata = _read(source), _kept(source)
    if upsert and ids is None:
        raise ValueError(f"--upsert needs ids, and {source.path} has none")
    with _changing(path, device) as index:
        before = len(index)
        ids = ids.astype(str) if ids is not None and ids.dtype.kind in "iu" and index.has_string_ids else ids
        if upsert and ids is not None:
            index.upsert(rows, ids, metadata=metadata)
        else:
            given = index.add(rows, ids, metadata=metadata)
        report = {"added": len(index) - before, "replaced": len(rows) + before - len(index)}
        if ids is None and len(given):
            report["first_id"] = int(given[0])
        return {**report, **_summary(index), "needs_retrain": index.health().needs_retrain}


def remove(path: Path, ids: list[str], ids_file: Path | None, where: str | None, device: str) -> Report:
    if (not ids and ids_file is None) == (where is None):
        raise ValueError("give the ids to remove, or --ids-file; or else --where")
    if where is not None:
        with _changing(path, device) as index:
            return {"removed": index.remove(where=_filter(where)), **_summary(index)}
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


def compact(path: Path, device: str) -> Report:
    with _changing(path, device) as index:
        index.compact()
        return _summary(index)


def verify(path: Path) -> Report:
    return {**_summary(ivfkit.IVFIndex._from_state(opening.verify(path))), "sound": True}


def search(path: Path, source: Source, output: Path, asked: Asked, device: str) -> Report:
    (k, nprobe, recall, where, keep), shown = asked, listed(asked.keep) or []
    _check_output(output, outputs.TABLE_SUFFIXES if keep else outputs.NEIGHBOUR_SUFFIXES, path, source.path)
    (queries, query_ids), index = _read(source, QUERY_NAMES), ivfkit.open(path, device=device)
    if unknown := [name for name in shown if name not in index.metadata([])]:
        raise ValueError(f"the index has no column {unknown[0]!r}, only {list(index.metadata([]))}")
    found = index.search(queries, k, nprobe=nprobe, recall=recall, where=_filter(where))
    columns = index.metadata(found.ids[outputs.is_found(found.ids)]) if shown else {}
    outputs.write_neighbours(output, outputs.Neighbours(*found, query_ids, {name: columns[name] for name in shown}))
    scanned = float(found.rows_scanned.sum() / max(len(queries), 1))
    return {"queries": len(queries), "k": k, "mean_rows_scanned": scanned, "saved": str(output)}


def evaluate(path: Path, source: Source, truth: Path | None, k: int, plot: Path | None, device: str) -> Report:
    if plot is not None:
        _check_output(plot, plots.SUFFIXES, path)
    queries, index = _read(source, QUERY_NAMES)[0], ivfkit.open(path, device=device)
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
    index = ivfkit.open(path, device="cpu")
    report = index.health()
    if plot is not None:
        plots.cells_and_drift(report, plot)
    sizes = {"smallest_cell": int(report.cell_sizes.min()), "largest_cell": int(report.cell_sizes.max())}
    return {**_summary(index), **sizes, **report.to_dict()}


def cluster(source: Source, k: int, output: Path | None, metric: str, balanced: bool, seed: int, device: str) -> Report:
    if output is None and not source.path.exists():
        vectors.files_at(source.path)  # Raises, unless it is a glob.
        raise ValueError("a glob gives no name to the output; give one with -o")
    output = output or source.path.absolute().with_suffix(".clusters.npz")
    written = [output, outputs.centres_path(output)] if output.suffix.lower() == ".csv" else [output]
    for path in written:
        _check_output(path, outputs.CLUSTER_SUFFIXES, source.path)
    rows, ids = _read(source)
    model = ivfkit.KMeans(k, metric=metric, balanced=balanced, random_state=seed, device=device).fit(rows)
    outputs.write_clusters(output, model.labels_, model.cluster_centers_, ids)
    figures = {"rows": len(rows), "clusters": k, "inertia": model.inertia_, "rounds": model.n_iter_}
    figures["largest_cluster"] = int(np.bincount(model.labels_).max())
    return {**figures, "saved": ", ".join(map(str, written))}


def dedup(source: Source, output: Path, nearness: Nearness, plot: Path | None, device: str) -> Report:
    from ivfkit.curation.duplicates import labels_by_threshold

    _check_output(output, (".npz", *outputs.TABLE_SUFFIXES), source.path)
    if plot is not None:
        _check_output(plot, plots.SUFFIXES, source.path)
    (rows, ids), (threshold, metric, recall, seed) = _read(source), nearness
    thresholds = [threshold, *(plots.thresholds_around(threshold, metric) if plot else ())]
    numbers, dropped = np.arange(len(rows)), dict[float, int]()
    for each, labels in zip(
        thresholds, labels_by_threshold(rows, thresholds, metric, recall, seed, device, None), strict=True
    ):
        if not dropped:
            named = numbers if ids is None else ids
            outputs.write_table(output, {"id": named, "group": named[labels], "keep": labels == numbers})
            groups = int((np.bincount(labels, minlength=1) > 1).sum())
        dropped[each] = int((labels != numbers).sum())
    if plot is not None:
        plots.dropped_against_threshold(dropped, threshold, metric, plot)
    return {"rows": len(rows), "groups": groups, "dropped": dropped[threshold], "saved": str(output)}
