"""All that an index is at one moment. A change makes the next state, and never alters one that exists."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ivfkit._core.arrays import Longs
from ivfkit._core.cached import cached
from ivfkit.backend.base import Shortcut
from ivfkit.inputs.rows import Rows
from ivfkit.metadata import schema as schemas
from ivfkit.metadata.columns import Columns
from ivfkit.metadata.conditions import EVERY_ROW, NO_ROW, Condition, parse_condition
from ivfkit.metadata.schema import Schema
from ivfkit.search import searcher
from ivfkit.search.calibration import Calibration, Tuning
from ivfkit.search.effort import Effort
from ivfkit.search.selection import ChosenIds, Matches, Selection
from ivfkit.storage.base import Addition, Fit, NewRows, RowSet, Storage
from ivfkit.storage.ids import IdMap, check_new, distinct
from ivfkit.storage.layered import LayeredStorage
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.part import Part
from ivfkit.storage.partition import Move
from ivfkit.training import adapting, cells
from ivfkit.training.adapting import Adaptation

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


class Delta(NamedTuple):
    """The ids that a change took out, and then put in."""

    removed: Longs = _NO_IDS
    added: Longs = _NO_IDS


class Batch(NamedTuple):
    """What a caller gives to be stored."""

    rows: NewRows
    ids: np.ndarray | None
    columns: Columns
    progress: bool | None


_NO_DELTA = Delta()


@dataclass(eq=False)
class IndexState:
    storage: Storage
    id_map: IdMap
    calibration: Calibration
    baseline: Baseline
    removed: int = 0  # Rows since their room was last reclaimed.
    schema: Schema = field(default_factory=dict)
    adaptation: Adaptation | None = None
    delta: Delta = _NO_DELTA  # From the state before.
    # Each selection's rows, and the count of changes that they are as of. The states of one period share this. It is
    # not kept in the selections, so that an idle one holds no old rows alive.
    selected: WeakKeyDictionary[Selection, tuple[int, RowSet]] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def around(cls, storage: Storage, id_map: IdMap, seed: int, training_rows: int | None = None) -> IndexState:
        """With no history."""
        return cls(storage, id_map, Calibration.starting(storage, Tuning(seed)), Baseline(storage.fit(), training_rows))

    @property
    def parts(self) -> tuple[Part, ...]:
        assert isinstance(self.storage, LocalStorage | LayeredStorage)
        return self.storage.parts

    @cached
    def shortcuts(self) -> dict[object, Shortcut | None]:
        """By the arguments of earlier searches. One is made at the second, since a state may be searched only once."""
        return {}

    def note_search(self, arguments: object, allowed: RowSet, k: int, effort: Effort) -> None:
        if len(self.shortcuts) >= _SHORTCUTS_KEPT:
            self.shortcuts.clear()
        if self.shortcuts.get(arguments) is None:
            self.shortcuts[arguments] = searcher.shortcut(allowed, k, effort) if arguments in self.shortcuts else None

    def condition(self, where: object) -> Condition:
        """An index with no rows knows nothing of the columns to come, and matches nothing."""
        condition = parse_condition(where, self.schema if self.storage.count else None)
        return condition if self.storage.count or condition == EVERY_ROW else NO_ROW

    def rows_in(self, selection: Selection | None) -> RowSet:
        if selection is None:
            return self.storage.all_rows
        now, (then, rows) = self.calibration.changes, self.selected.get(selection, (-1, None))
        if rows is None or then != now:
            rows = self._select(selection, rows if then < now else None)  # A slow search may be on an earlier state.
        if then < now:
            self.selected[selection] = now, rows
        return rows

    def _select(self, selection: Selection, earlier: RowSet | None) -> RowSet:
        if isinstance(selection, Matches):
            return self.rows_in(selection.within).matching(self.condition(selection.where))
        assert isinstance(selection, ChosenIds)
        later = earlier and self.storage.allowing_again(earlier, lambda ids: selection.holds(self.id_map.ids_of(ids)))
        return later or self.storage.allowing(self.id_map.numbers_of(selection.ids))

    def numbers_where(self, where: object) -> Longs:
        condition = self.condition(where)
        if condition == EVERY_ROW:
            raise ValueError("an empty filter would remove every row; to do that, remove index.ids")
        return self.storage.all_rows.matching(condition).ids()

    def present_numbers(self, ids: np.ndarray) -> Longs:
        numbers = self.id_map.numbers_of(ids)
        if len(absent := ids[self.storage.cells_of(numbers) < 0]):
            raise KeyError(absent[:1].tolist()[0])
        return numbers

    def added(self, batch: Batch) -> tuple[IndexState, np.ndarray]:
        """Also gives the ids, which are automatic if none are given."""
        if (ids := batch.ids) is None:
            ids = self.id_map.automatic(batch.rows.count)
            return self._stored(batch, ids, ids, None), ids
        check_new(ids, batch.rows.count)
        known = self.id_map.numbers_of(ids)
        if not self.id_map.are_unused(known) and self.storage.holds_any(known):
            first = ids[self.storage.cells_of(known) >= 0].tolist()[0]
            raise ValueError(f"id {first!r} is already in the index; use upsert to replace its row")
        return self._stored(batch, ids, self.id_map.new_numbers(ids), None), ids

    def upserted(self, batch: Batch, replaced: object = None) -> IndexState:
        assert batch.ids is not None
        check_new(batch.ids, batch.rows.count)
        numbers = self.id_map.numbers_for(batch.ids, self.storage)
        removed = numbers if replaced is None else distinct(np.concatenate([numbers, self.numbers_where(replaced)]))
        return self._stored(batch, batch.ids, numbers, removed) if len(numbers) else self.without(removed)

    def _with_the_rest(self, numbers: Longs, columns: Columns) -> Columns:
        """Any column that is not given keeps its values."""
        return self.storage.columns_of(numbers) | columns if self.schema.keys() - columns.keys() else columns

    def _stored(self, batch: Batch, ids: np.ndarray, numbers: Longs, removed: Longs | None) -> IndexState:
        if not batch.rows.count:
            return self
        schema, columns = schemas.admitting(self.schema, batch.columns)
        addition = Addition(batch.rows, numbers, columns if removed is None else self._with_the_rest(numbers, columns))
        storage = self.storage.changed(removed, addition, batch.progress)
        delta = Delta(_NO_IDS if removed is None else removed, numbers)
        return self._followed_by(storage, self.id_map.admitting(ids, numbers), schema, delta)

    def relabelled(self, ids: np.ndarray, given: Columns) -> IndexState:
        numbers, (schema, columns) = self.present_numbers(ids), schemas.admitting(self.schema, given)
        check_new(ids, len(ids))
        if not len(numbers) or not columns:
            return self
        storage = self.storage.relabelled(numbers, self._with_the_rest(numbers, columns))
        return self._followed_by(storage, self.id_map, schema, Delta(numbers, numbers))

    def without(self, numbers: Longs) -> IndexState:
        storage = self.storage.changed(numbers := distinct(numbers), None, False)
        if storage.count == self.storage.count:
            return self
        return self._followed_by(storage, self.id_map, self.schema, Delta(numbers))

    def _followed_by(self, storage: Storage, id_map: IdMap, schema: Schema, delta: Delta) -> IndexState:
        """Reclaiming room starts a period of calibration, whose rows would otherwise be kept."""
        removed = self.storage.count + len(delta.added) - storage.count
        changed = max(len(delta.added), removed)
        calibration, removed = self.calibration.after(storage, changed, delta.added), self.removed + removed
        baseline = self.baseline if self.baseline.is_final else Baseline(storage.fit(), None)
        adaptation, adapted = self.adaptation, None
        if adaptation and adaptation.is_due(calibration.changes, storage.count):
            with contextlib.suppress(MemoryError):
                move = adapting.next_move(storage, adaptation, calibration.tuning.seed)
                adapted = move and storage.refiled(move, None)
            adaptation = adaptation._replace(looked_at=calibration.changes, steps=adaptation.steps + bool(adapted))
        if adapted or removed > max(storage.count // _MOST_REMOVED_SHARE, _ALWAYS_TOLERATED_ROWS):
            storage, removed = adapted or storage.reclaimed(), 0
            calibration = calibration.restarted(storage)
            baseline = Baseline(storage.fit(), None) if adapted else baseline
        selected = self.selected if calibration.period is self.calibration.period else WeakKeyDictionary()
        return IndexState(
            storage, id_map.pruned(storage), calibration, baseline, removed, schema, adaptation, delta, selected
        )

    def unselected(self) -> IndexState:
        """For rows that have been laid out afresh, whose old arrays no selection should hold."""
        return replace(self, selected=WeakKeyDictionary())

    def compacted(self) -> IndexState:
        return replace(self, storage=self.storage.reclaimed()).unselected()

    def trained_on(self, rows: int, adaptation: Adaptation | None) -> IndexState:
        calibration, baseline = self.calibration.restarted(self.storage), Baseline(self.baseline.fit, rows)
        adaptation = adaptation and adaptation._replace(looked_at=calibration.changes)
        return replace(self, calibration=calibration, baseline=baseline, adaptation=adaptation)

    def tuned(self, queries: Rows) -> IndexState:
        return replace(self, calibration=self.calibration.tuned(self.storage, queries))

    def retrained(self, nlist: int | None, seed: int, progress: bool | None) -> IndexState:
        old, count = self.storage.partition, self.storage.count
        is_chosen, is_on_disk = nlist is not None, isinstance(self.storage, LayeredStorage)
        nlist, training_rows = cells.plan(nlist, count, old.dim, old.bits, is_on_disk)
        adaptation = self.adaptation and self.adaptation._replace(least_nlist=nlist if is_chosen else 1)
        train = partial(cells.train_cells, nlist=nlist, metric=old.metric, seed=seed, progress=progress)
        # Another draw than calibration's, whose rows should not all be training rows.
        centroids = self.storage.on_sample(train, training_rows / count, seed + 2**63)
        storage = self.storage.refiled(Move(old, centroids), progress)
        refiled = replace(self, storage=storage, baseline=Baseline(storage.fit(), None), removed=0)
        return refiled.trained_on(training_rows, adaptation).unselected()
