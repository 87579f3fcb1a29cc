"""An index as plain values and host arrays. docs/format.md lists the fields.

A header that was read from a file only claims its types, until it has been checked.
"""

from collections.abc import Iterable
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from ivfkit._core.arrays import Floats
from ivfkit._core.row_types import RowType

type Tensors = dict[str, np.ndarray]


class Counters(TypedDict):
    """What even a small change may alter."""

    next_id: int
    changes: int
    removed: NotRequired[int]
    string_ids: NotRequired[bool]
    schema: NotRequired[list[tuple[str, str, bool]]]
    adaptation: NotRequired[tuple[int, int, int] | None]


class Header(Counters):
    metric: str
    bits: NotRequired[int]
    seed: int
    tuned_at: int
    training_rows: int | None
    baseline: list[float]
    period: NotRequired[tuple[int, int, float]]
    rule: NotRequired[list[float]]
    name: NotRequired[str]  # In a folder.
    columns: NotRequired[list[tuple[str, str]]]  # Beside a segment.


class Snapshot(NamedTuple):
    """Rows with no codes, as a pickle and format 1 hold them."""

    header: Header
    tensors: Tensors
    rows: Iterable[Floats]  # In chunks, in the order of `tensors["ids"]`.
    row_type: RowType = RowType.FLOAT32  # What they are stored as.
