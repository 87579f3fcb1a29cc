"""An index that splits and merges its own cells."""

import numpy as np
import pytest

import ivfkit
from tests.reference import METRICS, assert_exact_both_ways, assert_nearest, assert_same, blobs, cells_of, normal


def by_topic(count, seed):
    rows = blobs(count, 12, 10, seed, spread=2)
    return rows[np.argsort(np.arange(count) % 10, kind="stable")]


def compared(index, queries):
    curve = index.to("cpu").tune(queries)
    return index.nlist + np.interp(0.95, curve.recall, curve.rows_scanned)


@pytest.mark.parametrize(("metric", "bits"), [*((metric, 8) for metric in METRICS), ("cosine", 1)])
def test_it_keeps_its_shape_as_topics_come_and_go(metric, bits):
    index, old, new = ivfkit.IVFIndex(dim=12, metric=metric, bits=bits), by_topic(12_000, 0), by_topic(12_000, 1)
    held, old[5] = np.zeros((0, 12), np.float32), 0
    for rows in (old, new):
        for start in range(0, 12_000, 200):
            index.upsert(rows[start : start + 200], range(start, start + 200))
            held = np.vstack([rows[: start + 200], held[start + 200 :]])
            if start % 2200 == 0:
                assert_exact_both_ways(index, rows[::3000], held, 5)
                assert_nearest(cells_of(index, range(len(held))), held, index.centroids, metric.replace("ip", "l2"))
        queries = rows[::20] + normal(600, 12) / 2
        assert compared(index, queries) < 1.2 * compared(ivfkit.build(rows, metric=metric, bits=bits), queries)
    report = index.health()
    assert report.adapts and report.adaptations > 10 and not report.needs_retrain
    before = index.nlist
    index.remove(range(9000))
    assert index.nlist < before * 0.7 and index.cell_sizes.min() > 0


def test_copies_and_folders_adapt_alike(tmp_path, device):
    rows = by_topic(3400, 0)
    index, folder = ivfkit.IVFIndex(dim=12, device="cpu"), ivfkit.open(tmp_path, "a", dim=12, device=device)
    for batch in np.split(rows, 10):
        index = index.to("cpu")
        for each in (index, folder):
            each.add(batch, metadata={"first": batch[:, 0]})
    assert index.nlist > 30
    for each in (folder, ivfkit.open(tmp_path)):
        assert_same([each.centroids, each.metadata(range(3400))["first"]], [index.centroids, rows[:, 0].astype(float)])


def test_centroids_stay_put_unless_asked():
    rows = by_topic(6000, 0)
    fixed, adapting = (ivfkit.build(rows[:5], adapt=adapt) for adapt in (False, True))
    for index in (fixed, adapting):
        index.add(rows)
    assert (fixed.nlist, fixed.adapt, adapting.adapt) == (1, False, True) and adapting.nlist > 60


def test_equal_rows_do_not_breed_cells():
    index = ivfkit.IVFIndex(dim=4)
    for _ in range(30):
        index.add(np.ones((500, 4)))
    assert index.nlist < 250 and index.search([1, 1, 1, 1], 2).ids.tolist() == [[0, 1]]
