"""The launches of a scan. Sizes come from the host's copy of the cell sizes, so nothing waits."""

import numpy as np

from ivfkit.backend.base import Array
from ivfkit.backend.cuda.launch import Launcher
from ivfkit.backend.cuda.source import constant
from ivfkit.backend.table import Table, code_words
from ivfkit.inputs import spans

_WARP = 32
_ROUND_STARTS = (0, 1, 4)  # Probe ranks. Each round screens against the thresholds that the last one left.
_LARGEST_SEEDED_K = 512
_BUCKETS_A_NEIGHBOUR = 4
_BLOCKS_TO_FILL_A_GPU = 1024


def _padded_words(table: Table) -> int:
    step = constant("STEP_WORDS")
    return -(-code_words(table.dim, table.dense) // step) * step


def entry_bytes(table: Table) -> int:
    return 4 * (_padded_words(table) + constant("TERMS"))


def empty_entries(table: Table, count: int) -> tuple[Array, Array]:
    xp = table.backend.xp
    return xp.empty(count * _padded_words(table), np.int32), xp.empty(count * constant("TERMS"), np.float32)


def scan(launch: Launcher, table: Table, queries: Array, probes: Array, keys: Array, ids: Array) -> None:
    backend, width, k = table.backend, probes.shape[1], keys.shape[1]
    chunks = -(-np.sort(table.host_sizes)[::-1] // constant("CHUNK_ROWS"))
    seed_bytes = 4 * (_BUCKETS_A_NEIGHBOUR * min(k, _LARGEST_SEEDED_K) + _WARP)
    query_bytes = width * (entry_bytes(table) + 16) + 4 * int(chunks[:width].sum()) + seed_bytes
    starts = [start for start in _ROUND_STARTS if start < width]
    for part in spans(len(queries), backend.scratch_bytes // query_bytes):
        thresholds = keys[part, -1].copy()
        for start, stop in zip(starts, [*starts[1:], width], strict=True):
            columns = backend.xp.ascontiguousarray(probes[part, start:stop])
            seed = start == 0 and k <= _LARGEST_SEEDED_K
            _round(launch, table, queries[part], columns, keys[part], ids[part], thresholds, chunks, seed)


def _round(
    launch: Launcher, table: Table, queries: Array, probes: Array, keys: Array, ids: Array,
    thresholds: Array, chunks: np.ndarray, seed: bool,
) -> None:  # fmt: skip
    xp, (count, width), k, cells = table.backend.xp, probes.shape, keys.shape[1], len(chunks)
    pairs, block = count * width, launch.block_threads
    counts, ranks, totals = xp.zeros(cells, np.int32), xp.empty(pairs, np.int32), xp.empty(3 * (cells + 1), np.int64)
    launch("rank_pairs", pairs, table, probes, pairs, counts, ranks)
    launch("plan_round", block, table, counts, totals)
    coded = (*empty_entries(table, pairs), xp.empty(pairs, np.int32))
    launch("code_pairs", pairs * _WARP, table, queries, probes, ranks, pairs, width, totals, *coded)

    tiles = pairs // constant("TILE_QUERIES") + min(pairs, cells)  # At most; surplus blocks return at once.
    splits = max(1, min(_BLOCKS_TO_FILL_A_GPU // tiles, int(chunks[0]) * _WARP // block))
    if seed:
        seed_splits = -(-_BUCKETS_A_NEIGHBOUR * k // _WARP)
        buckets = xp.empty((count, seed_splits * _WARP), np.float32)
        launch("seed_buckets", tiles * seed_splits * block, table, totals, *coded, pairs, seed_splits, buckets)
        launch("seed_thresholds", count * _WARP, buckets, ranks, count, buckets.shape[1], k, thresholds)

    masks = xp.empty(count * int(chunks[:width].sum()), np.uint32)
    launch("screen_cells", tiles * splits * block, table, totals, *coded, pairs, splits, thresholds, masks)
    launch(
        "merge_survivors", count * block, table, queries, probes, ranks, width, totals, masks, k, keys, ids, thresholds
    )
