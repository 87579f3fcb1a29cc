"""A state's answers to queries that may each have a filter of their own."""

from collections.abc import Iterator

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit._core.progress import Progress
from ivfkit.backend.base import Found
from ivfkit.backend.table import run_offsets
from ivfkit.index.state import IndexState
from ivfkit.inputs.rows import Rows
from ivfkit.metadata.conditions import EVERY_ROW, Condition
from ivfkit.search import effort, radius, searcher
from ivfkit.search.effort import Effort, Recall
from ivfkit.search.radius import Reach
from ivfkit.storage.base import RowSet


def _narrowed(allowed: RowSet, condition: Condition) -> RowSet:
    return allowed if condition == EVERY_ROW else allowed.matching(condition)


def _by_filter(
    state: IndexState, allowed: RowSet, queries: Rows, filters: list[object], progress: bool | None
) -> Iterator[tuple[list[int], RowSet, Rows]]:
    """Queries with equal filters go together."""
    if len(filters) != queries.count:
        raise ValueError(f"where has {len(filters):,} filters for {queries.count:,} queries")
    groups: dict[Condition, list[int]] = {}
    for number, where in enumerate(filters):
        groups.setdefault(EVERY_ROW if where is None else state.condition(where), []).append(number)
    queries.largest_magnitude(allowed.backend)  # Names a bad query by its number among them all.
    with Progress("Searching", queries.count, progress) as bar:
        for condition, which in groups.items():
            yield which, _narrowed(allowed, condition), Rows(queries.as_float32(allowed.backend, np.array(which)))
            bar.advance(len(which))


def effort_for(state: IndexState, allowed: RowSet, k: int, wanted: Effort | Recall) -> Effort:
    if isinstance(wanted, Recall):
        return effort.cheapest_for(wanted, k, allowed, state.storage.all_rows, state.calibration)
    return wanted


def nearest(
    state: IndexState, allowed: RowSet, where: object, queries: Rows, k: int, wanted: Effort | Recall,
    progress: bool | None,
) -> Found:  # fmt: skip
    if not isinstance(where, list | tuple):
        allowed = allowed if where is None else _narrowed(allowed, state.condition(where))
        return searcher.search(allowed, queries, k, effort_for(state, allowed, k, wanted), progress)
    shape = queries.count, k
    found = Found(np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty(queries.count, np.int64))
    for which, matching, some in _by_filter(state, allowed, queries, list(where), progress):
        for whole, piece in zip(found, nearest(state, matching, None, some, k, wanted, False), strict=True):
            whole[which] = to_host(piece)
    return found


def within(
    state: IndexState, allowed: RowSet, where: object, queries: Rows, reach: Reach, recall: Recall | None,
    progress: bool | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Offsets, keys and ids."""
    if not isinstance(where, list | tuple):
        rows = allowed if where is None else _narrowed(allowed, state.condition(where))

        def effort_at(k: int) -> Effort:
            return effort_for(state, rows, k, recall) if recall else effort.Exact.BY_BOUNDS

        return radius.search_radius(rows, queries, reach, effort_at, progress)
    counts, pieces = np.zeros(queries.count + 1, np.int64), []
    for which, matching, some in _by_filter(state, allowed, queries, list(where), progress):
        offsets, keys, ids = map(to_host, within(state, matching, None, some, reach, recall, False))
        counts[1:][which] = np.diff(offsets)
        pieces.append((which, keys, ids))
    offsets = counts.cumsum()
    all_keys, all_ids = np.empty(offsets[-1], np.float32), np.empty(offsets[-1], np.int64)
    for which, keys, ids in pieces:
        places = offsets[which].repeat(counts[1:][which]) + run_offsets(counts[1:][which])
        all_keys[places], all_ids[places] = keys, ids
    return offsets, all_keys, all_ids
