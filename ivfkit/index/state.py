"""All that an index is at one moment. A change makes the next state, and never alters one that exists."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from ivfkit._core.arrays import Longs
from ivfkit._core.cached import cached
from ivfkit.backend.base import Shortcut
from ivfkit.inputs.rows import Rows
from ivfkit.search import searcher
from ivfkit.search.calibration import Calibration, Tuning
from ivfkit.search.effort import Effort
from ivfkit.search.selection import Selection
from ivfkit.storage.base import Fit, NewRows, RowSet, Storage
from ivfkit.storage.ids import IdMap, check_new, distinct
from ivfkit.training import cells

_BASELINE_ROWS = 200
# Of the rows present. This keeps an index of 128 dimensions within 1.5 times its float32 rows.
_MOST_REMOVED_SHARE, _ALWAYS_TOLERATED_ROWS = 32, 512
_SHORTCUTS_KEPT = 32
_NO_IDS = np.zeros(0, np.int64)


class Baseline:
    """How the first rows lay in the cells, to measure drift against."""

    def __init__(self, fit: Fit, training_rows: int | None) -> None:
        """Centroids trained elsewhere have no `training_rows`, and take their baseline from the first rows added."""
        self.fit, self.training_rows = fit, training_rows
        self.is_final = training_rows is not None or fit.sizes.sum() >= _BASELINE_ROWS


@dataclass(eq=False)
class IndexState:
    storage: Storage
    id_map: IdMap
    calibration: Calibration
    baseline: Baseline
    removed: int = 0  # Rows since their room was last reclaimed.
    # Each selection's rows, and the count of changes that they are as of. The states of one period share this. It is
    # not kept in the selections, so that an idle one holds no old rows alive.
    selected: WeakKeyDictionary[Selection, tuple[int, RowSet]] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def around(cls, storage: Storage, id_map: IdMap, seed: int, training_rows: int | None = None) -> IndexState:
        """With no history."""
        return cls(storage, id_map, Calibration.starting(storage, Tuning(seed)), Baseline(storage.fit(), training_rows))

    @cached
    def shortcuts(self) -> dict[object, Shortcut | None]:
        """By the arguments of earlier searches. One is made at the second, since a state may be searched only once."""
        return {}

    def note_search(self, arguments: object, allowed: RowSet, k: int, effort: Effort) -> None:
        if len(self.shortcuts) >= _SHORTCUTS_KEPT:
            self.shortcuts.clear()
        if self.shortcuts.get(arguments) is None:
            self.shortcuts[arguments] = searcher.shortcut(allowed, k, effort) if arguments in self.shortcuts else None

    def rows_in(self, selection: Selection | None) -> RowSet:
        if selection is None:
            return self.storage.all_rows
        now, (then, rows) = self.calibration.changes, self.selected.get(selection, (-1, None))
        if rows is not None and then < now:
            rows = self.storage.allowing_again(rows, lambda numbers: selection.holds(self.id_map.ids_of(numbers)))
        if rows is None or then > now:  # A slow search may be on an earlier state.
            rows = self.storage.allowing(self.id_map.numbers_of(selection.ids))
        if then < now:
            self.selected[selection] = now, rows
        return rows

    def added(self, rows: NewRows, ids: np.ndarray | None, progress: bool | None) -> tuple[IndexState, np.ndarray]:
        """Also gives the ids, which are automatic if none are given."""
        if ids is None:
            ids = self.id_map.automatic(rows.count)
            return self._stored(rows, ids, ids, None, progress), ids
        check_new(ids, rows.count)
        known = self.id_map.numbers_of(ids)
        if not self.id_map.are_unused(known) and self.storage.holds_any(known):
            first = ids[self.storage.cells_of(known) >= 0].tolist()[0]
            raise ValueError(f"id {first!r} is already in the index; use upsert to replace its row")
        return self._stored(rows, ids, self.id_map.new_numbers(ids), None, progress), ids

    def upserted(self, rows: NewRows, ids: np.ndarray, progress: bool | None) -> IndexState:
        check_new(ids, rows.count)
        numbers = self.id_map.numbers_for(ids, self.storage)
        return self._stored(rows, ids, numbers, numbers, progress)

    def _stored(
        self, rows: NewRows, ids: np.ndarray, numbers: Longs, replaced: Longs | None, progress: bool | None
    ) -> IndexState:
        if not rows.count:
            return self
        storage = self.storage.changed(replaced, rows, numbers, progress)
        removed = self.storage.count + rows.count - storage.count
        return self._followed_by(storage, self.id_map.admitting(ids, numbers), numbers, removed)

    def without(self, ids: np.ndarray) -> IndexState:
        storage = self.storage.changed(distinct(self.id_map.numbers_of(ids)), None, _NO_IDS, False)
        removed = self.storage.count - storage.count
        return self._followed_by(storage, self.id_map, _NO_IDS, removed) if removed else self

    def _followed_by(self, storage: Storage, id_map: IdMap, stored: Longs, removed: int) -> IndexState:
        """Reclaiming room starts a period of calibration, whose rows would otherwise be kept."""
        calibration, removed = self.calibration.after(storage, len(stored) or removed, stored), self.removed + removed
        if removed > max(storage.count // _MOST_REMOVED_SHARE, _ALWAYS_TOLERATED_ROWS):
            storage, removed = storage.reclaimed(), 0
            calibration = calibration.restarted(storage)
        baseline = self.baseline if self.baseline.is_final else Baseline(storage.fit(), None)
        selected = self.selected if calibration.period is self.calibration.period else WeakKeyDictionary()
        return IndexState(storage, id_map.pruned(storage), calibration, baseline, removed, selected)

    def trained_on(self, rows: int) -> IndexState:
        return replace(
            self, calibration=self.calibration.restarted(self.storage), baseline=Baseline(self.baseline.fit, rows)
        )

    def tuned(self, queries: Rows) -> IndexState:
        return replace(self, calibration=self.calibration.tuned(self.storage, queries))

    def retrained(self, nlist: int | None, seed: int, progress: bool | None) -> IndexState:
        old, count = self.storage.partition, self.storage.count
        nlist = cells.choose_nlist(nlist, count, old.dim, old.bits)
        training_rows = cells.sample_size(count, nlist)
        train = partial(cells.train_cells, nlist=nlist, metric=old.metric, seed=seed, progress=progress)
        # Another draw than calibration's, whose rows should not all be training rows.
        centroids = self.storage.on_sample(train, training_rows / count, seed + 2**63)
        storage = self.storage.refiled(old.moved_to(centroids), progress)
        return IndexState(
            storage, self.id_map, self.calibration.restarted(storage), Baseline(storage.fit(), training_rows)
        )
