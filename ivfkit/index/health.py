"""Whether the centroids still suit the rows."""

import dataclasses
import math

import numpy as np

from ivfkit.storage.base import Fit
from ivfkit.training.adapting import Adaptation

DRIFT_LIMIT = 0.1
_OUTGROWN_NLIST = 2.8
_OUTGROWN_ROWS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class HealthReport:
    """How well an index's centroids suit its rows, from `IVFIndex.health`. It prints as a table.

    If `needs_retrain` is True, `IVFIndex.retrain` should make searches cheaper, and `reason` says why.
    `cell_sizes` has the number of rows in each cell, (nlist,).
    """

    rows: int
    nlist: int
    cell_sizes: np.ndarray
    baseline_cell_sizes: np.ndarray
    """The cell sizes just after training."""
    empty_cells: int
    imbalance: float
    """nlist * sum(n^2) / sum(n)^2: 1 for even cells, and a search costs about this many times more."""
    training_rows_per_centroid: float | None
    drift: float
    """The larger of `cell_shift` and `distance_growth`."""
    cell_shift: float
    """The share of rows that would have to change cells to restore the baseline, beyond chance."""
    distance_growth: float
    """The relative rise in mean distance from row to centroid, beyond chance."""
    needs_retrain: bool
    reason: str
    adapts: bool = False
    adaptations: int = 0
    """How many changes have split or merged cells."""

    def to_dict(self) -> dict[str, object]:
        """Every field as a plain Python value, fit for JSON."""
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}

    def __repr__(self) -> str:
        sizes, trained = self.cell_sizes, self.training_rows_per_centroid
        lines = {
            "rows": f"{self.rows:,}",
            "cells": f"{self.nlist:,} ({self.empty_cells:,} empty)",
            "cell size": f"least {sizes.min():,}, median {np.median(sizes):,.0f}, most {sizes.max():,}",
            "imbalance": f"{self.imbalance:.2f}",
            "training rows a centroid": "unknown" if trained is None else f"{trained:,.0f}",
            "drift": f"{self.drift:.3f} (limit {DRIFT_LIMIT})",
            "adapts": f"yes, in {self.adaptations:,} changes so far" if self.adapts else "no",
            "needs retrain": f"{'yes' if self.needs_retrain else 'no'}: {self.reason}",
        }
        return "\n".join(f"{label:<26}{text}" for label, text in lines.items())


def _drift(now: Fit, then: Fit, training_rows: int | None) -> tuple[float, float]:
    rows, first_rows = int(now.sizes.sum()), int(then.sizes.sum())
    if not rows or not first_rows:
        return 0.0, 0.0
    noise = math.sqrt(1 / rows + 1 / first_rows)
    pooled = (now.sizes + then.sizes) / (rows + first_rows)
    by_chance = noise * (float(np.sqrt(pooled).sum()) / math.sqrt(2 * math.pi) + 0.5)
    shift = float(np.abs(now.sizes / rows - then.sizes / first_rows).sum()) / 2 - by_chance

    mean, first_mean = now.distance_sum / rows, then.distance_sum / first_rows
    if first_mean == 0:
        return max(shift, 0.0), float(mean > 0)
    spread = math.sqrt(max(then.square_sum / first_rows / first_mean**2 - 1, 0))
    # Centroids lie nearer to the rows that trained them than to new rows of the same kind.
    optimism = len(now.sizes) / training_rows if training_rows else 0
    return max(shift, 0.0), max(mean / first_mean - 1 - 3 * spread * noise - optimism, 0.0)


def assess(
    now: Fit, baseline: Fit, training_rows: int | None, suitable_nlist: int, adaptation: Adaptation | None
) -> HealthReport:
    sizes, rows, nlist = now.sizes, int(now.sizes.sum()), len(now.sizes)
    shift, growth = _drift(now, baseline, training_rows)
    reasons = []
    if growth > DRIFT_LIMIT:
        reasons.append(f"rows lie {growth:.0%} farther from their centroids than they did at first")
    if shift > DRIFT_LIMIT:
        reasons.append(f"the data has drifted, with {shift:.0%} of the rows crowding into other cells than at first")
    if suitable_nlist > _OUTGROWN_NLIST * nlist and rows > _OUTGROWN_ROWS * baseline.sizes.sum():
        reasons.append(f"the index has grown to {rows:,} rows, which suit {suitable_nlist:,} cells, not {nlist:,}")
    reasons = [] if adaptation else reasons
    return HealthReport(
        rows=rows,
        nlist=nlist,
        cell_sizes=sizes.copy(),
        baseline_cell_sizes=baseline.sizes.copy(),
        empty_cells=int((sizes == 0).sum()),
        imbalance=nlist * float(((sizes / rows) ** 2).sum()) if rows else 1.0,
        training_rows_per_centroid=None if training_rows is None else training_rows / nlist,
        drift=max(shift, growth),
        cell_shift=shift,
        distance_growth=growth,
        needs_retrain=bool(reasons),
        reason="; ".join(reasons)
        or ("the cells adapt to the rows" if adaptation else "the centroids still suit the rows"),
        adapts=adaptation is not None,
        adaptations=adaptation.steps if adaptation else 0,
    )
