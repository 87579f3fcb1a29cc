"""An index as plain values and host arrays: the common ground of saving, pickling and `to`.

docs/format.md lists the fields.
"""

from collections.abc import Iterable
from typing import NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from ivfkit._core.arrays import Floats
from ivfkit._core.row_types import RowType

Tensors: TypeAlias = dict[str, np.ndarray]


class Header(TypedDict):
    """One read from a file only claims these types, until it has been checked."""

    metric: str
    bits: NotRequired[int]
    seed: int
    next_id: int
    changes: int
    tuned_at: int
    training_rows: int | None
    baseline: list[float]
    removed: NotRequired[int]
    period: NotRequired[tuple[int, int, float]]
    rule: NotRequired[list[float]]


class Snapshot(NamedTuple):
    header: Header
    tensors: Tensors
    rows: Iterable[Floats]  # In chunks, in the order of `tensors["ids"]`.
    row_type: RowType = RowType.FLOAT32  # What they are stored as.
