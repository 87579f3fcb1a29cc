"""`python -m tests.fingerprint` prints digests that must be the same on every CPU, after the form that made them."""

import hashlib

import numpy as np

import ivfkit
from ivfkit._core import signatures as types
from ivfkit._core.compiling import object_code
from ivfkit._core.jit import callables
from ivfkit._core.loading import function_in
from ivfkit.backend.cpu.coding import FORM
from ivfkit.backend.cpu.simd import I8, I32, Vector, emitted
from tests.reference import METRICS, assert_exact_both_ways, filled


def assert_true_products(form):
    """Every pair of a row's code and a query's code, against integer arithmetic."""
    kind = Vector(I32, form.lanes)

    @emitted(types.void, types.int64, types.int64, types.int64)
    def multiply(code, rows, query, products):
        start = code.value(form.start(query.load(Vector(I8, 4)).convert("sext", I32)), kind)
        products.store(form.widen(form.step(start, rows.load(kind), code.value(query.load(I32), kind))))

    objects = object_code("f", lambda rows, query, out: multiply(rows, query, out), [types.int64] * 3, callables)
    compiled = function_in(objects, "f")
    codes, products = np.arange(-128, 128), np.empty(form.lanes, np.int32)
    for first in range(-form.query_limit, form.query_limit + 1):
        query = np.array([first, -first // 2, 1, -first], np.int8)
        for rows in np.stack([np.roll(codes, 77 * byte) for byte in range(4)], 1).reshape(-1, form.lanes, 4):
            stored = (rows + 128).astype(np.uint8)
            compiled(stored.ctypes.data, query.ctypes.data, products.ctypes.data)
            np.testing.assert_array_equal(products, rows @ query)


def _rows(count, dim, seed):
    """From integers, since the C library's logarithm, and so a normal draw, may differ between machines."""
    return (np.random.default_rng(seed).integers(-(2**20), 2**20, (count, dim)) / 2**18).astype(np.float32)


def _results(metric, dim):
    rows, queries = _rows(3000, dim, 0), _rows(37, dim, 1)
    table = filled(rows[:1], rows[:48], metric=metric, device="cpu")._state.storage.all_rows.table
    yield "codes", [table.blocks.codes, table.blocks.bases]
    index = ivfkit.build(rows, nlist=20, metric=metric, device="cpu")
    yield "cells", [index.centroids, index.cell_sizes]
    yield "exact", assert_exact_both_ways(index, queries, rows, 10)
    yield "one query", assert_exact_both_ways(index, queries[:1], rows, 1)
    yield "nprobe", index.search(queries, nprobe=3)
    yield "recall", index.search(queries, recall=0.8)
    index = ivfkit.build(rows, nlist=20, metric=metric, bits=1, device="cpu")
    yield "one bit", [*index.search(queries, nprobe=3), *index.search(queries, recall=0.8)]
    if metric != "ip":
        model = ivfkit.KMeans(40, metric=metric, max_iter=3, random_state=0, device="cpu").fit(rows)
        yield "k-means", [model.cluster_centers_, model.labels_, model.inertia_]


def main():
    print(type(FORM).__name__.lower())
    assert_true_products(FORM)
    for metric in METRICS:
        for dim in (3, 37, 130):
            for name, arrays in _results(metric, dim):
                digest = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays))
                print(metric, dim, name, digest.hexdigest()[:16])


if __name__ == "__main__":
    main()
