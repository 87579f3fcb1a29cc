"""Float64 brute force, and checks against it that allow only the distance function's own rounding."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import ivfkit

METRICS = ("l2", "cosine", "ip")
ROOT = Path(__file__).parent.parent


def normal(rows, dim, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dim)).astype(np.float32)


def blobs(rows, dim, count, seed=0, spread=10):
    random = np.random.default_rng(seed)
    centres = spread * random.standard_normal((count, dim))
    return (centres[np.arange(rows) % count] + random.standard_normal((rows, dim))).astype(np.float32)


X = normal(1000, 16)
X.flags.writeable = False


def filled(centroids, x, ids=None, **settings):
    index = ivfkit.IVFIndex(centroids, **settings)
    index.add(x, ids)
    return index


def _unit(rows):
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def keys_and_slack(queries, rows, metric):
    """Distances (negated scores for ip), and how far float32 may be from each."""
    queries, rows = (np.atleast_2d(np.asarray(a, np.float32)).astype(np.float64) for a in (queries, rows))
    rounding, underflow = (queries.shape[1] / 8 + 8) * 2.0**-24, queries.shape[1] * 2.0**-126
    if metric == "ip":
        return -queries @ rows.T, rounding * (np.abs(queries) @ np.abs(rows).T) + underflow
    if metric == "cosine":
        keys = np.array([((_unit(rows) - query) ** 2).sum(axis=1) / 2 for query in _unit(queries)])
        keys[~queries.any(axis=1)], keys[:, ~rows.any(axis=1)] = 1, 1
        return keys, rounding * keys + 2.0**-21 * np.sqrt(keys) + 2.0**-44
    keys = np.array([((rows - query) ** 2).sum(axis=1) for query in queries])
    return keys, rounding * keys + underflow


def assert_true_neighbours(result, queries, rows, metric="l2", ids=None):
    """`result` holds each query's best of `rows`, in order, with ties by id and padding only at the end."""
    distances, found = result
    ids = np.arange(len(rows)) if ids is None else np.asarray(ids)
    real, sign = min(found.shape[1], len(rows)), -1 if metric == "ip" else 1
    assert distances.dtype == np.float32 and found.dtype == np.int64
    assert (found[:, real:] == -1).all() and (sign * distances[:, real:] == np.inf).all()
    if not real:
        return
    order = np.argsort(ids)
    assert np.isin(found[:, :real], ids).all()
    places, keys = order[np.searchsorted(ids[order], found[:, :real])], sign * distances[:, :real]
    truth, slack = keys_and_slack(queries, rows, metric)
    assert (np.abs(keys - np.take_along_axis(truth, places, 1)) <= np.take_along_axis(slack, places, 1)).all()
    assert ((np.diff(keys) > 0) | ((np.diff(keys) == 0) & (np.diff(found[:, :real]) > 0))).all()
    np.put_along_axis(truth, places, np.inf, 1)
    assert (truth + slack >= keys[:, -1:]).all()


def assert_nearest(labels, rows, centroids, metric="l2"):
    keys, slack = keys_and_slack(rows, centroids, metric)
    assert (np.take_along_axis(keys - slack, labels[:, None], 1)[:, 0] <= (keys + slack).min(axis=1)).all()


def assert_same(left, right):
    for mine, theirs in zip(left, right, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


def assert_exact_both_ways(index, queries, rows, k, ids=None, allow=None):
    probed = index.search(queries, k, nprobe=index.nlist, allow=allow)
    assert_true_neighbours(probed, queries, rows, index.metric, ids)
    assert_same(index.search_exact(queries, k, allow=allow), probed)
    return probed


def recall(found, truth):
    return (found[:, :, None] == truth[:, None, :]).any(axis=2).mean()


def cells_of(index, ids):
    return index._state.storage.cells_of(np.asarray(ids, np.int64))


def run_python(code, check=True, **environment):
    """In a new process. A variable given as None is unset."""
    variables = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
