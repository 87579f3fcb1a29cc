"""How far a search probes: from the user's nprobe or recall to a way of searching."""

from enum import Enum, auto
from typing import NamedTuple

from ivfkit._core.arguments import real_number, whole_number
from ivfkit.backend.stopping import Rule
from ivfkit.search.calibration import Calibration
from ivfkit.search.probing import FEW_ROWS
from ivfkit.storage.base import RowSet

DEFAULT_RECALL = 0.95

_ROWS_A_CELL_NOT_WORTH_PROBING = 8
_ONE_REGION = 0.25
_ROWS_A_NEIGHBOUR_WORTH_PROBING = 32


class Exact(Enum):
    BY_BOUNDS = auto()
    EVERY_ROW = auto()


type Effort = int | Rule | Exact  # An integer is an nprobe.


class Recall(NamedTuple):
    mean: float


def checked(nprobe: object, recall: object) -> Effort | Recall:
    if nprobe is not None:
        if recall is not None:
            raise ValueError("give nprobe or recall, not both")
        return whole_number("nprobe", nprobe)
    return checked_recall(DEFAULT_RECALL if recall is None else recall)


def checked_recall(recall: object) -> Recall:
    recall = real_number("recall", recall)
    if not 0 < recall <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, not {recall}")
    return Recall(recall)


def _is_narrow_filter(allowed: RowSet, whole: RowSet) -> bool:
    # Few queries lie near a filter that keeps to one region. For the rest, the order of the cells says little.
    return (
        allowed.count <= max(2 * FEW_ROWS, _ROWS_A_CELL_NOT_WORTH_PROBING * allowed.partition.nlist)
        or allowed.effective_cells < _ONE_REGION * whole.effective_cells
    )


def cheapest_for(recall: Recall, k: int, allowed: RowSet, whole: RowSet, calibration: Calibration) -> Effort:
    count = allowed.count
    if _is_narrow_filter(allowed, whole) if count < whole.count else (recall.mean < 1 and count <= FEW_ROWS):
        return Exact.EVERY_ROW
    if recall.mean == 1 or _ROWS_A_NEIGHBOUR_WORTH_PROBING * k > count:
        return Exact.BY_BOUNDS
    limits, cell_rows = calibration.limits(), whole.count / whole.partition.nlist
    cell_rows = min(cell_rows, count / allowed.effective_cells) if count < whole.count else cell_rows
    return (limits and limits.rule(k, recall.mean, count / whole.count, cell_rows)) or Exact.BY_BOUNDS
