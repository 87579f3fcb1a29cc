"""The points of the sweep, and what each one's calls share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import faiss
import numpy as np

import ivfkit
from ivfkit.cli.demo import clustered_rows

NPROBE = 8
_MOST_VALUES = 640_000_000  # So 10,000,000 rows have 64 dimensions, and both sides fit in 16 GB.
_FACTORS = {
    "rows": (1000, 10_000, 1_000_000, 10_000_000),
    "dim": (2, 17, 100, 384, 768, 1536),
    "batch": (1, 10, 100, 10_000, 100_000),
    "k": (1, 100, 1000),
    "metric": ("cosine", "ip"),
    "dtype": ("uint8", "float16", "float64"),
}


@dataclass
class Point:
    folder: Path
    factor: str = "centre"
    rows: int = 100_000
    dim: int = 128
    batch: int = 1000
    k: int = 10
    metric: str = "l2"
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return self.factor if self.factor == "centre" else f"{self.factor} {getattr(self, self.factor)}"

    @cached_property
    def _both(self) -> np.ndarray:
        rows = clustered_rows(self.rows + self.batch, self.dim, seed=1)
        return ((5 * rows + 128).clip(0, 255) if self.dtype == "uint8" else rows).astype(self.dtype, copy=False)

    @property
    def base(self) -> np.ndarray:
        return self._both[: self.rows]

    @property
    def queries(self) -> np.ndarray:
        return self._both[self.rows :]

    @cached_property
    def ids(self) -> np.ndarray:
        """A batch of present ids."""
        return np.random.default_rng(0).permutation(self.rows)[: self.batch]

    @cached_property
    def index(self) -> ivfkit.IVFIndex:
        return ivfkit.build(self.base, metric=self.metric)

    @cached_property
    def peer(self) -> faiss.IndexIVFFlat:
        peer = self.index.to_faiss()
        peer.nprobe = NPROBE
        return peer

    @property
    def faiss_metric(self) -> int:
        return faiss.METRIC_L2 if self.metric == "l2" else faiss.METRIC_INNER_PRODUCT

    def for_faiss(self, rows: np.ndarray) -> np.ndarray:
        """Faiss has no cosine metric, so its users normalise a copy, and that is timed."""
        if self.metric == "cosine":
            faiss.normalize_L2(rows := rows.copy())
        return rows


def points(folder: Path) -> Iterator[Point]:
    yield Point(folder)
    for factor, values in _FACTORS.items():
        for value in values:
            point = Point(folder, factor, **{factor: value})
            yield replace(point, dim=min(point.dim, _MOST_VALUES // point.rows))
