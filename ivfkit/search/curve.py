"""Recall against a fixed nprobe, as `tune` reports it."""

import numpy as np

from ivfkit._core.arrays import to_host
from ivfkit._core.spans import batches
from ivfkit.search.panel import Panel, true_neighbours
from ivfkit.search.results import RecallCurve
from ivfkit.storage.base import Storage

_ENOUGH_NEIGHBOURS = 50_000  # Deep searches need fewer queries, since each one averages more.
_FEWEST_QUERIES = 32


def recall_curve(storage: Storage, panel: Panel, k: int) -> RecallCurve:
    allowed, nlist = storage.all_rows, storage.partition.nlist
    k = max(min(k, storage.count - panel.is_stored), 1)
    routed, cells, *_ = true_neighbours(storage, panel.first(max(_ENOUGH_NEIGHBOURS // k, _FEWEST_QUERIES)), k)
    hits, rows = np.zeros(nlist, np.int64), np.zeros(nlist)
    for part in batches(allowed.backend, len(cells), 32 * (nlist + k)):
        keys = allowed.backend.distances(storage.partition.probing, allowed.backend.asarray(routed.queries[part]))
        order = np.argsort(to_host(keys), axis=1, kind="stable")
        held, rank_of = np.cumsum(allowed.eligible[order], axis=1), np.empty_like(order)
        np.put_along_axis(rank_of, order, np.arange(nlist), axis=1)
        prefix = (held < k).sum(axis=1, keepdims=True)  # Probed whatever nprobe is.
        rows += np.maximum(held, np.take_along_axis(held, prefix, axis=1)).sum(axis=0)
        ranks = np.take_along_axis(rank_of, cells[part], axis=1)
        hits += np.bincount(np.where(ranks <= prefix, 0, ranks).ravel(), minlength=nlist)
    recall = np.cumsum(np.trim_zeros(hits, "b")) / cells.size if cells.size else np.ones(1)
    return RecallCurve(np.arange(1, len(recall) + 1), recall, rows[: len(recall)] / max(len(cells), 1))
