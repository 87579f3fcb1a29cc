"""`find_duplicates` on real rows with planted copies, against a Faiss IVF self-join that finds as many pairs."""

from functools import partial

import faiss
import numpy as np
from scipy.sparse import coo_array, csgraph

import ivfkit
from bench.datasets import Data, cached
from bench.measure import least_nprobe, race, report, timed
from ivfkit.training.cells import default_nlist

DATA = ("sentences", "tokens")
_THRESHOLD, _COPIED_SHARE = 0.05, 10
_ROUNDING = 1e-5


def _with_copies(rows: np.ndarray) -> np.ndarray:
    """Each lies towards some other row, at any distance up to the threshold."""
    random = np.random.default_rng(0)
    faiss.normalize_L2(rows := rows.copy())
    originals, others = rows[random.integers(len(rows), size=(2, len(rows) // _COPIED_SHARE))]
    faiss.normalize_L2(across := others - np.vecdot(others, originals)[:, None] * originals)
    cosines = 1 - random.uniform(0, _THRESHOLD, (len(originals), 1)).astype(np.float32)
    return random.permutation(np.vstack([rows, cosines * originals + np.sqrt(1 - cosines**2) * across]))


def _true_pairs(rows: np.ndarray) -> np.ndarray:
    """Two row numbers and a distance each, a little past the threshold too."""
    found = []
    for start in range(0, len(rows), 1000):
        cosines = rows[start : start + 1000] @ rows[start:].T
        left, right = np.nonzero(cosines >= 1 - _THRESHOLD - _ROUNDING)
        found.append(np.array([left + start, right + start, 1 - cosines[left, right]])[:, left < right])
    return np.hstack(found)


def _groups(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return csgraph.connected_components(coo_array((np.ones(len(left)), (left, right)), (count, count)), False)[1]


def _faiss_index(rows: np.ndarray) -> faiss.Index:
    index = faiss.index_factory(rows.shape[1], f"IVF{default_nlist(len(rows))},Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    index.add(rows)
    return index


def run(data: Data) -> None:
    rows, made = _with_copies(data.base), {}
    *ends, distances = cached(f"{data.name}_pairs", (rows,), partial(_true_pairs, rows))
    ends = np.array(ends, int)
    widest, (left, right) = _groups(len(rows), *ends), ends[:, distances <= _THRESHOLD - _ROUNDING]

    def recall(labels: np.ndarray) -> float:
        return float((labels[left] == labels[right]).mean())

    def self_join(nprobe: int) -> np.ndarray:
        made["index"].nprobe = nprobe
        offsets, _, ids = made["index"].range_search(rows, 1 - _THRESHOLD)
        return _groups(len(rows), np.arange(len(rows)).repeat(np.diff(offsets).astype(int)), ids)

    labels, exact = (ivfkit.find_duplicates(rows, _THRESHOLD, recall=each) for each in (0.99, 1))
    assert (widest[labels] == widest).all() and (widest[exact] == widest).all() and recall(exact) == 1
    building = timed(lambda: made.update(index=_faiss_index(rows)))
    nprobe = least_nprobe(lambda p: recall(self_join(p)), min(recall(labels), 0.99), 64)
    crowded = np.vstack([rows[: len(rows) // 2], rows[:1].repeat(len(rows) // 2, axis=0)])
    ours, with_crowd = race(*(partial(ivfkit.find_duplicates, each, _THRESHOLD) for each in (rows, crowded)))
    notes = f"{len(left):,} pairs; recall {recall(labels):.4f}; Faiss at nprobe {nprobe}"
    notes += f"; a search within each of {made['index'].nlist} clusters misses {1 - recall(self_join(1)):.1%}"
    report(f"{data.name}, build and join", ours, "Faiss", building + timed(partial(self_join, nprobe)), 5, notes)
    report(f"{data.name}, half the rows equal", with_crowd, "none equal", ours, 1 / 3)
