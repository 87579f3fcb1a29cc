"""How far a search probes: from the user's nprobe or recall to a number of cells."""

from typing import Any

from ivfkit.arguments import real_number, whole_number
from ivfkit.search.calibration import Calibration, Panels, panel_shape
from ivfkit.search.probing import FEW_ROWS
from ivfkit.storage.base import Scope, Storage

DEFAULT_RECALL = 0.95
EXACT, EVERY_ROW = 0, -1  # In place of an nprobe.

_ROWS_A_CELL_NOT_WORTH_PROBING = 8
_ONE_REGION = 0.25
_COSTLY_TO_CALIBRATE = 1 << 23  # Eligible rows times dimensions.


def check(nprobe: Any, recall: Any) -> tuple[int | None, float]:
    if nprobe is not None:
        if recall is not None:
            raise ValueError("give nprobe or recall, not both")
        return whole_number("nprobe", nprobe), 0.0
    recall = DEFAULT_RECALL if recall is None else real_number("recall", recall)
    if not 0 < recall <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, not {recall}")
    return None, recall


def _is_narrow_filter(scope: Scope, whole: Scope) -> bool:
    # Few queries lie near a filter that keeps to one region. For the rest, the probe order says
    # little: it saves few rows, and a recall estimated on some queries does not carry over to others.
    return (
        scope.count <= max(FEW_ROWS, _ROWS_A_CELL_NOT_WORTH_PROBING * scope.partition.nlist)
        or scope.effective_cells < _ONE_REGION * whole.effective_cells
    )


def nprobe_for(
    storage: Storage, calibration: Calibration, scope: Scope, panels: Panels, reused: bool,
    queries: int, k: int, recall: float,
) -> int:  # fmt: skip
    """The cheapest way to `recall`. `reused` says whether later searches will share the scope's `panels`."""
    whole = storage.scope(None)
    if (recall < 1 and scope.count <= FEW_ROWS) if scope is whole else _is_narrow_filter(scope, whole):
        return EVERY_ROW
    if recall == 1 or 4 * k > scope.count or not queries:
        return EXACT
    # A filter that is used once would spend more on calibration than on exact answers.
    if not reused and queries <= panel_shape(k)[0] and scope.count * scope.partition.dim > _COSTLY_TO_CALIBRATE:
        return EXACT
    nprobe = calibration.nprobe(storage, scope, panels, k, recall)
    return nprobe if nprobe < scope.partition.nlist else EXACT
