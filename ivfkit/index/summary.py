"""What `ivfkit info` reports. It is stored whole beside the rows, so that reading it needs no compiled code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ivfkit.index.health import HealthReport, assess
from ivfkit.index.state import IndexState
from ivfkit.persistence.container import blaming, read_frame, unsealed
from ivfkit.persistence.folder import Folder
from ivfkit.storage.base import Fit
from ivfkit.training.adapting import Adaptation
from ivfkit.training.cells import default_nlist

TENSOR = "summary"


class Summary(NamedTuple):
    dim: int
    metric: str
    bits: int
    training_rows: int | None
    adaptation: Adaptation | None
    fit: Fit
    baseline: Fit

    @classmethod
    def of(cls, state: IndexState) -> Summary:
        partition, baseline = state.storage.partition, state.baseline
        settings = partition.dim, partition.metric.name, partition.bits
        return cls(*settings, baseline.training_rows, state.adaptation, state.storage.fit(), baseline.fit)

    def health(self) -> HealthReport:
        suitable = default_nlist(int(self.fit.sizes.sum()), self.dim, self.bits)
        return assess(self.fit, self.baseline, self.training_rows, suitable, self.adaptation)

    def encoded(self) -> bytes:
        return json.dumps(self, default=lambda value: value.tolist()).encode()

    @classmethod
    def decoded(cls, body: bytes) -> Summary:
        dim, metric, bits, training_rows, adaptation, *fits = json.loads(body)
        fit, baseline = (Fit(np.array(sizes, np.int64), *sums) for sizes, *sums in fits)
        return cls(dim, metric, bits, training_rows, adaptation and Adaptation(*adaptation), fit, baseline)


def _in_file(path: Path) -> bytes | None:
    with path.open("rb") as file:
        frame = read_frame(file, path)
        if TENSOR not in frame.shapes:
            return None
        file.seek(frame.starts[TENSOR])
        return unsealed(file.read(frame.shapes[TENSOR].size))


def stored(path: Path) -> Summary | None:
    """None for format 1, for a folder that has been changed and not closed, and if its checksum does not match."""
    with blaming(path):
        body = Folder(path).closing_note() if path.is_dir() else _in_file(path)
        return Summary.decoded(body) if body else None
