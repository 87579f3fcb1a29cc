"""Turns a recall into an nprobe, from panels that are kept in step with the index."""

from __future__ import annotations

import array
import bisect
import math
from dataclasses import dataclass, field

import numpy as np

from ivfkit import hashing
from ivfkit.arrays import to_host
from ivfkit.ids import distinct
from ivfkit.inputs import Rows
from ivfkit.partition import Partition
from ivfkit.search.panel import Panel, affected, measure, probe_orders
from ivfkit.search.results import RecallCurve
from ivfkit.storage.base import Scope, Storage
from ivfkit.storage.undo import Undo

_MOST_USER_QUERIES = 2048
_TOLERANCE = 0.01  # The true recall may fall this far short only by a three-sigma accident.
_FEWEST_MISSES = 4  # A recall that expects fewer misses than this in the panel cannot be told from 1.
_USER_QUERIES_OUTDATED_BY = 0.1
_ENOUGH_USER_QUERIES = 100


def panel_shape(k: int) -> tuple[int, int]:
    """Queries and depth. Deep panels need fewer queries, since each one averages more neighbours."""
    if k <= 16:
        return (2048, 4) if k <= 4 else (1024, 16)
    return 384, max(128, 1 << (k - 1).bit_length())


class ChangeLog:
    """The ids changed most recently. `version` counts all that ever were."""

    def __init__(self, version: int = 0) -> None:
        self.version = version
        self._recent = array.array("q")

    def record(self, ids: np.ndarray, rows: int, undo: Undo) -> None:
        undo.keep_attributes(self)
        self.version += len(ids)
        if len(self._recent) + len(ids) > max(rows // 32, 256):  # By now most of a panel is stale anyway.
            self._recent = array.array("q")
        else:
            recent, length = self._recent, len(self._recent)
            undo.on_failure(lambda: recent.__delitem__(slice(length, None)))
            recent.frombytes(ids.tobytes())

    def since(self, version: int) -> np.ndarray | None:
        missed = self.version - version
        return distinct(np.array(self._recent[-missed:], np.int64)) if missed <= len(self._recent) else None


@dataclass
class Measured:
    panel: Panel
    version: int
    rate: float  # The share of stored rows that serve as queries.
    nprobes: dict[tuple[int, float], int] = field(default_factory=dict)


# By depth, and by whether the queries are the user's.
Panels = dict[tuple[int, bool], Measured]


@dataclass(frozen=True, eq=False)
class Calibration:
    """Replaced, never altered, when the centroids or the user's queries change."""

    seed: int
    log: ChangeLog
    user_queries: np.ndarray | None = None  # As the metric compares them.
    tuned_at: int = 0

    def tuned(self, partition: Partition, queries: Rows) -> Calibration:
        if not queries.count:
            raise ValueError("tune needs at least one query")
        queries.largest_magnitude(partition.backend)
        chosen = np.sort(np.random.default_rng(self.seed).permutation(queries.count)[:_MOST_USER_QUERIES])
        kept = to_host(partition.prepare(queries.convert(partition.backend, chosen)))
        return Calibration(self.seed, self.log, kept, self.log.version)

    def nprobe(self, storage: Storage, scope: Scope, panels: Panels, k: int, recall: float) -> int:
        """The least nprobe that reaches `recall` with room for sampling error, or nlist."""
        sources = [False]
        if self.user_queries is not None:
            outdated = self.log.version - self.tuned_at > _USER_QUERIES_OUTDATED_BY * storage.count
            sources = [True, False] if outdated or len(self.user_queries) < _ENOUGH_USER_QUERIES else [True]
        needs = []
        for from_user in sources:
            measured = self._current(storage, scope, panels, k, from_user)
            if (k, recall) not in measured.nprobes:
                measured.nprobes[k, recall] = _least_nprobe(measured.panel.ranks[:, :k], recall, scope.partition.nlist)
            needs.append(measured.nprobes[k, recall])
        return max(needs)

    def curve(self, storage: Storage, scope: Scope, panels: Panels, k: int) -> RecallCurve:
        from_user, nlist = self.user_queries is not None, scope.partition.nlist
        panel = self._current(storage, scope, panels, k, from_user).panel
        ranks, rows = panel.ranks[:, :k].copy(), np.zeros(nlist)
        for part, order in probe_orders(scope, self._queries(storage, panel.ids, from_user)):
            held = np.cumsum(scope.eligible[order], axis=1)
            prefix = (held < min(k, scope.count)).sum(axis=1, keepdims=True)  # Probed whatever nprobe is.
            rows += np.maximum(held, np.take_along_axis(held, prefix, axis=1)).sum(axis=0)
            ranks[part] = np.where(ranks[part] <= prefix, np.minimum(ranks[part], 0), ranks[part])
        hits = np.cumsum(np.bincount(ranks[ranks >= 0]))
        recall = hits / hits[-1] if len(hits) else np.ones(1)
        return RecallCurve(np.arange(1, len(recall) + 1), recall, rows[: len(recall)] / max(len(ranks), 1))

    def _queries(self, storage: Storage, ids: np.ndarray, from_user: bool) -> np.ndarray:
        partition = storage.partition
        return partition.backend.asarray(self.user_queries) if from_user else partition.prepare(storage.fetch(ids))

    def _current(self, storage: Storage, scope: Scope, panels: Panels, k: int, from_user: bool) -> Measured:
        size, depth = panel_shape(k)
        old = panels.get((depth, from_user))
        if old is not None and old.version == self.log.version:
            return old
        changed = None if old is None else self.log.since(old.version)
        present = None if changed is None else changed[storage.cells_of(changed) >= 0]

        # In steps, so that small changes keep the sample.
        rate = min(1.0, size / 2 ** (math.floor(4 * math.log2(max(storage.count, 1))) / 4))
        if self.user_queries is not None and from_user:
            ids = np.full(len(self.user_queries), -1)
        elif old is not None and present is not None and rate == old.rate:
            drawn = present[hashing.uniform(present, self.seed) < rate]
            ids = distinct(np.concatenate([old.panel.ids[storage.cells_of(old.panel.ids) >= 0], drawn]))
        else:
            ids = storage.sample_ids(rate, self.seed)
        queries = self._queries(storage, ids, from_user)

        if old is None or changed is None or present is None or not len(old.panel.ids):
            panel = measure(storage, scope, ids, queries, depth)
        else:
            panel = old.panel.take(np.arange(len(ids)) if from_user else np.searchsorted(old.panel.ids[:-1], ids))
            stale = np.flatnonzero(affected(storage, panel, queries, changed, present) | (panel.ids != ids))
            if len(stale):
                fresh = measure(storage, scope, ids[stale], queries[scope.backend.asarray(stale)], depth)
                for whole, piece in zip(panel, fresh, strict=True):
                    whole[stale] = piece
        panels[depth, from_user] = measured = Measured(panel, self.log.version, rate)
        return measured


def _least_nprobe(ranks: np.ndarray, recall: float, nlist: int) -> int:
    ranks = ranks[ranks[:, 0] >= 0]
    counts = (ranks >= 0).sum(axis=1)
    if (1 - recall) * counts.sum() < _FEWEST_MISSES:
        return nlist

    def suffices(nprobe: int) -> bool:
        recalls = 1 - (ranks >= nprobe).sum(axis=1) / counts
        error = recalls.std() / math.sqrt(len(recalls))
        return bool(recalls.mean() - max(error / 2, 3 * error - _TOLERANCE) >= recall)

    return 1 + bisect.bisect_left(range(1, int(ranks.max()) + 1), True, key=suffices)
