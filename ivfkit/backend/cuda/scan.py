"""The launches of a scan. Sizes come from the host's copy of the cell sizes, so nothing waits."""

import numpy as np

from ivfkit.arrays import Array
from ivfkit.backend.cuda.launch import Launcher
from ivfkit.backend.cuda.source import constant
from ivfkit.backend.table import Table, code_words
from ivfkit.spans import spans

_WARP = 32
_STAGES = 3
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


def scan(
    launch: Launcher, table: Table, queries: Array, probes: Array | None, keys: Array, ids: Array, scanned: Array | None
) -> None:
    """`Backend.scan`, except that the eligible rows are added to `scanned`."""
    width, k = 1 if probes is None else probes.shape[1], keys.shape[1]
    mask_words = int(table.largest_sizes[width - 1]) // constant("CHUNK_ROWS") + width
    seed_bytes = 4 * (_BUCKETS_A_NEIGHBOUR * min(k, _LARGEST_SEEDED_K) + _WARP)
    query_bytes = width * (entry_bytes(table) + 16) + 4 * mask_words + seed_bytes
    for part in spans(len(queries), table.backend.scratch_bytes // query_bytes):
        pieces = (None if array is None else array[part] for array in (queries, probes, keys, ids, scanned))
        _scan_batch(launch, table, width, mask_words, *pieces)


def _scan_batch(
    launch: Launcher, table: Table, width: int, mask_words: int,
    queries: Array, probes: Array | None, keys: Array, ids: Array, scanned: Array | None,
) -> None:  # fmt: skip
    xp, (count, k), block, totalled = table.backend.xp, keys.shape, launch.block_threads, constant("TOTALS")
    pairs, cells = count * width, len(table.host_sizes)

    def most_tiles(columns: int) -> int:
        """Surplus blocks return at once."""
        return count * columns // constant("TILE_QUERIES") + min(count * columns, min(columns, _STAGES) * cells)

    counts, ranks = xp.zeros(_STAGES * cells, np.int32), xp.empty(pairs, np.int32)
    totals = xp.empty(totalled * (_STAGES * cells + 1), np.int64)
    launch("rank_pairs", pairs, table, probes, pairs, width, counts, ranks, scanned)
    launch("plan_groups", totalled * block, table, width, counts, totals)
    owners, tile_groups = xp.empty(pairs, np.int32), xp.empty(most_tiles(width), np.int32)
    coded = (totals, *empty_entries(table, pairs), owners, tile_groups, pairs)
    launch("code_pairs", pairs * _WARP, table, queries, probes, ranks, width, *coded)

    seeds = None
    if k <= _LARGEST_SEEDED_K:
        splits = -(-_BUCKETS_A_NEIGHBOUR * k // _WARP)
        buckets, seeds = xp.empty((count, splits * _WARP), np.float32), xp.empty(count, np.float32)
        launch("seed_buckets", most_tiles(1) * splits * block, table, *coded, splits, buckets)
        launch("seed_thresholds", count * _WARP, buckets, ranks, count, width, buckets.shape[1], k, seeds)

    masks, most_splits = xp.empty(count * mask_words, np.uint32), int(table.largest_sizes[0]) // block
    middle = min(width, constant("LAST_STAGE_FROM"))
    for start, stop in ((0, middle), (middle, width)):  # The second round meets the thresholds that the first left.
        if start < stop:
            tiles = most_tiles(stop - start)
            splits = max(1, min(_BLOCKS_TO_FILL_A_GPU // tiles, most_splits))
            launch("screen_cells", tiles * splits * block, table, *coded, start, stop, splits, seeds, k, keys, masks)
            survivors = (probes, ranks, width, totals, start, stop, masks)
            launch("merge_survivors", count * block, table, queries, *survivors, k, keys, ids)
