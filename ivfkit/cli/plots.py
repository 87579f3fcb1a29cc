"""The figures of `eval`, `info` and `dedup`."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ivfkit._core.extras import require
from ivfkit.curation.duplicates import LARGEST_COSINE_THRESHOLD
from ivfkit.index.evaluation import Point
from ivfkit.index.health import HealthReport
from ivfkit.io.atomic import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(width: float) -> "Figure":
    return require("matplotlib.figure", "plot", "--plot").Figure((width, 4), layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def recall_against_speed(points: list[Point], k: int, path: Path) -> None:
    figure = new_figure(6)
    axes = figure.subplots()
    places = [(point["recall"], point["queries_per_second"]) for point in points]
    axes.plot(*zip(*places, strict=True), marker="o")
    for point, place in zip(points, places, strict=True):
        axes.annotate(str(point["nprobe"]), place, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel=f"recall@{k}", ylabel="queries a second", title="Recall against speed, labelled by nprobe")
    axes.set_ylim(0, 1.12 * max(speed for _, speed in places))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    save(figure, path)


def cells_and_drift(report: HealthReport, path: Path) -> None:
    figure = new_figure(10)
    sizes, drift = figure.subplots(1, 2)
    sizes.hist(report.cell_sizes, bins=min(40, report.nlist))
    sizes.set(xlabel="rows in a cell", ylabel="cells", title=f"Cell sizes (imbalance {report.imbalance:.2f})")
    then, now = (100 * counts / max(counts.sum(), 1) for counts in (report.baseline_cell_sizes, report.cell_sizes))
    drift.scatter(then, now, s=10, alpha=0.6, label="a cell")
    drift.plot(*np.array([[0, then.max()]] * 2), color="grey", linewidth=1, label="no drift")
    verdict = "retrain" if report.needs_retrain else "no need to retrain"
    drift.set(xlabel="% of rows at first", ylabel="% of rows now", title=f"Drift {report.drift:.2f}: {verdict}")
    drift.legend()
    save(figure, path)


def thresholds_around(threshold: float, metric: str) -> list[float]:
    if metric == "ip":
        return [threshold + abs(threshold) * step for step in (-0.1, -0.05, -0.02, 0.02, 0.05, 0.1)]
    around = [(threshold or 0.01) * factor for factor in (0.125, 0.25, 0.5, 0.75, 1.5, 2)]
    return [each for each in around if metric != "cosine" or each <= LARGEST_COSINE_THRESHOLD]


def dropped_against_threshold(dropped: dict[float, int], chosen: float, metric: str, path: Path) -> None:
    figure = new_figure(6)
    axes = figure.subplots()
    axes.plot(*zip(*sorted(dropped.items()), strict=True), marker="o")
    axes.axvline(chosen, color="grey", linewidth=1)
    unit = {"cosine": "1 - cos", "l2": "squared distance"}.get(metric, "inner product")
    axes.set(
        xlabel=f"threshold ({unit})",
        ylabel="rows dropped",
        title=f"At {chosen:g}, {dropped[chosen]:,} rows are dropped",
    )
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    save(figure, path)
