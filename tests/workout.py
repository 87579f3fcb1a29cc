"""A short run through every kernel and branch, for checks that need a process of their own."""

from unittest import mock

import numpy as np

import ivfkit
from ivfkit.backend.stopping import Rule, Shape
from tests.emulator import module
from tests.reference import (
    METRICS,
    assert_exact_both_ways,
    assert_nearest,
    assert_same,
    blobs,
    cells_of,
    filled,
    normal,
)


def run(device, metrics=METRICS, dims=(3, 37, 128, 130)):
    for metric in metrics:
        for dim in dims:
            _search(device, metric, dim)
            if metric != "ip":
                _cluster(device, metric, dim)


def signs(device, metrics=METRICS, dim=70):
    """Returns the answers, which are the same everywhere."""
    rows, queries, answers = blobs(900, dim, 2, spread=3), blobs(12, dim, 2, spread=3) + normal(12, dim, 1), []
    rows[:200], rows[200:300] = rows[0], rows[200:300] + 40  # Ties, and a group too far for the centre to serve.
    queries[:2] = rows[[0, 250]]
    for metric in metrics:
        index = filled(rows[::-23], rows, metric=metric, bits=1, device=device)
        assert_exact_both_ways(index, queries[:2], rows, 300)
        assert_exact_both_ways(index, queries, rows, 5)
        answers += [*index.search(queries, 5, nprobe=9), *index.search(queries[:3], 250, nprobe=30)]
        _search_by_rule(index, queries)
    return answers


def _search(device, metric, dim):
    rows, queries = normal(900, dim), normal(37, dim, 1)
    rows[:300] = rows[0]  # Ties overflow every queue.
    for nlist in (2, 290):
        index = filled(normal(nlist, dim, 2), rows, metric=metric, device=device)
        assert_nearest(cells_of(index, range(900)), rows, index.centroids, metric.replace("ip", "l2"))
        assert_exact_both_ways(index, np.vstack([rows[:1], queries[: 1 + 70 // nlist]]), rows, 5)
        assert_exact_both_ways(index, queries[:2], rows, 600)
    expected = index.to("cpu").search(queries, 5, nprobe=40)
    assert_same(index.search(queries, 5, nprobe=40), expected)
    with mock.patch("ivfkit.backend.cuda.search.is_worth_screening_cells", return_value=True):
        assert_same(index.search(queries, 5, nprobe=40), expected)
    _search_by_rule(index, queries[:12])


def _search_by_rule(index, queries):
    """Also with so little room that some queries must be searched again."""

    def found(on):
        storage, spreads = on._state.storage, np.linspace(0.1, 1, on.nlist, dtype=np.float32)
        with storage.partition.backend.activate():
            rule = Rule(storage.partition.backend.asarray(spreads), 20, 27_000, Shape(1 / 8, 0.15, 1, 40), 0.5)
            return storage.partition.backend.search(
                storage.partition.probing, storage.all_rows.table, queries, rule, 5
            )[0]

    expected = found(index.to("cpu"))
    assert_same(found(index), expected)
    with mock.patch("ivfkit.backend.cuda.scan.affordable_width", return_value=8):
        assert_same(found(index), expected)


def opens_few_blocks(metric, dim):
    """The first cut changes no answer, so only the work done shows whether it is right."""
    index = filled(normal(1, dim), normal(4000, dim, 1), metric=metric, device="cuda")
    module.code_bytes_read.clear()
    index.search(normal(20, dim, 2), 1, nprobe=1)
    assert 1 <= module.code_bytes_read["merge_blocks"] / (20 * 16 * dim) < 15


def _cluster(device, metric, dim):
    rows = normal(600, dim)
    rows[::2] += 1e3 * np.tile(normal(2, dim, 1), (150, 1))  # Codes cannot tell these groups' centroids apart.
    for count, init, pilot_from in ((150, rows[:150], np.inf), (150, rows[:150], 0), (12, "k-means++", np.inf)):
        settings = {"init": init, "metric": metric, "max_iter": 2, "random_state": 0}
        with mock.patch("ivfkit.backend.cuda.assign._PAIRS_WORTH_A_PILOT", pilot_from):  # At 0, several origins.
            model, expected = (
                ivfkit.KMeans(count, device=where, **settings).fit(rows, sample_weight=np.arange(600))
                for where in (device, "cpu")
            )
        assert_nearest(model.labels_, rows, model.cluster_centers_, metric)
        assert_same([model.cluster_centers_, model.inertia_], [expected.cluster_centers_, expected.inertia_])
