"""Plots of throughput against recall."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

Curve = list[tuple[float, float]]  # Recall, and queries a second.


def plot(title: str, panels: dict[int, dict[str, Curve]], path: Path) -> None:
    """A panel for each batch size, with a curve for each library."""
    figure = Figure((10, 3.2), layout="constrained")
    for axes, (size, curves) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for library, curve in curves.items():
            recalls, rates = zip(*curve, strict=True)
            axes.plot(recalls, [rate / 1000 for rate in rates], marker="o", markersize=3, label=library)
        axes.axvline(0.95, color="grey", linewidth=0.5)
        axes.set(title=f"{title}, batch {size:,}", xlabel="recall@10", yscale="log")
        axes.set_yticks([5, 10, 20, 50, 100], ["5", "10", "20", "50", "100"])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("thousand queries a second")
    figure.axes[-1].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
