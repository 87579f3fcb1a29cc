"""The commands that need no index."""

from pathlib import Path

import numpy as np

import ivfkit
from ivfkit.cli import plots
from ivfkit.cli.display import Report
from ivfkit.cli.files import check_output, read_rows
from ivfkit.cli.source import Nearness, Source
from ivfkit.io import outputs, vectors


def cluster(source: Source, k: int, output: Path | None, metric: str, balanced: bool, seed: int, device: str) -> Report:
    if output is None and not source.path.exists():
        vectors.files_at(source.path)  # Raises, unless it is a glob.
        raise ValueError("a glob gives no name to the output; give one with -o")
    output = output or source.path.absolute().with_suffix(".clusters.npz")
    written = [output, outputs.centres_path(output)] if output.suffix.lower() == ".csv" else [output]
    for path in written:
        check_output(path, outputs.CLUSTER_SUFFIXES, source.path)
    rows, ids = read_rows(source)
    model = ivfkit.KMeans(k, metric=metric, balanced=balanced, random_state=seed, device=device).fit(rows)
    outputs.write_clusters(output, model.labels_, model.cluster_centers_, ids)
    figures = {"rows": len(rows), "clusters": k, "inertia": model.inertia_, "rounds": model.n_iter_}
    figures["largest_cluster"] = int(np.bincount(model.labels_).max())
    return {**figures, "saved": ", ".join(map(str, written))}


def dedup(source: Source, output: Path, nearness: Nearness, plot: Path | None, device: str) -> Report:
    from ivfkit.curation.duplicates import labels_by_threshold

    check_output(output, (".npz", *outputs.TABLE_SUFFIXES), source.path)
    if plot is not None:
        check_output(plot, plots.SUFFIXES, source.path)
    (rows, ids), (threshold, metric, recall, seed) = read_rows(source), nearness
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
