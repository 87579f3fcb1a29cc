"""The commands that read an index."""

from pathlib import Path

import ivfkit
from ivfkit._core.arrays import is_found
from ivfkit.cli import plots
from ivfkit.cli.display import Report, outline
from ivfkit.cli.files import check_output, read_rows
from ivfkit.cli.source import Asked, Source, listed, parse_filter
from ivfkit.index import opening, summary
from ivfkit.index.evaluation import recall_against_speed
from ivfkit.inputs.columns import QUERY_NAMES, TRUTH_NAMES, Wanted
from ivfkit.io import outputs, vectors
from ivfkit.io.request import Request


def verify(path: Path) -> Report:
    return {**outline(ivfkit.IVFIndex._from_state(opening.verify(path))), "sound": True}


def search(path: Path, source: Source, output: Path, asked: Asked, device: str) -> Report:
    (k, nprobe, recall, where, keep), shown = asked, listed(asked.keep) or []
    check_output(output, outputs.TABLE_SUFFIXES if keep else outputs.NEIGHBOUR_SUFFIXES, path, source.path)
    (queries, query_ids), index = read_rows(source, QUERY_NAMES), ivfkit.open(path, device=device)
    if unknown := [name for name in shown if name not in index.metadata([])]:
        raise ValueError(f"the index has no column {unknown[0]!r}, only {list(index.metadata([]))}")
    found = index.search(queries, k, nprobe=nprobe, recall=recall, where=parse_filter(where))
    columns = index.metadata(found.ids[is_found(found.ids)]) if shown else {}
    outputs.write_neighbours(output, outputs.Neighbours(*found, query_ids, {name: columns[name] for name in shown}))
    scanned = float(found.rows_scanned.sum() / max(len(queries), 1))
    return {"queries": len(queries), "k": k, "mean_rows_scanned": scanned, "saved": str(output)}


def evaluate(path: Path, source: Source, truth: Path | None, k: int, plot: Path | None, device: str) -> Report:
    if plot is not None:
        check_output(plot, plots.SUFFIXES, path)
    queries, index = read_rows(source, QUERY_NAMES)[0], ivfkit.open(path, device=device)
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
        check_output(plot, plots.SUFFIXES, path)
    facts = summary.stored(path) or summary.Summary.of(ivfkit.open(path, device="cpu")._state)
    report = facts.health()
    if plot is not None:
        plots.cells_and_drift(report, plot)
    sizes = {"smallest_cell": int(report.cell_sizes.min()), "largest_cell": int(report.cell_sizes.max())}
    shape = {"rows": report.rows, "dim": facts.dim, "nlist": report.nlist, "metric": facts.metric, "bits": facts.bits}
    return {**shape, **sizes, **report.to_dict()}
