"""Scans that miss no row, of a table whose own screen could: its rows get 8-bit codes, a part at a time."""

import numpy as np

from ivfkit._core.arrays import Floats, Longs, to_host
from ivfkit._core.spans import batches
from ivfkit.backend.base import Backend
from ivfkit.backend.codecs import BYTES
from ivfkit.backend.packing import Groups, packed_table
from ivfkit.backend.table import BLOCK_ROWS, Table, run_offsets

_QUERIES_WORTH_CODES = 3  # For each row. Fewer just measure it.


def scan_proven(backend: Backend, table: Table, queries: Floats, probes: Longs, keys: Floats, ids: Longs) -> Longs:
    """`Backend.scan`."""
    blocks, spans = table.blocks, table.spans
    assert table.source and spans.starts is not None and blocks.slots is not None
    visits = np.bincount(to_host(probes).ravel() + 1, minlength=table.cells + 1)[1:]
    sizes, starts = spans.host_sizes * (visits > 0), to_host(spans.starts) * BLOCK_ROWS
    if visits.dot(sizes) <= _QUERIES_WORTH_CODES * sizes.sum():
        return backend.scan(table, queries, probes, keys, ids)

    scanned, ends = backend.xp.zeros(len(queries), np.int64), sizes.cumsum()
    for part in batches(backend, int(ends[-1]), table.dim + 64):
        firsts, stops = (
            (bounds.clip(part.start, part.stop) - ends + sizes).clip(0, sizes) for bounds in (ends - sizes, ends)
        )
        cells = np.arange(table.cells).repeat(stops - firsts)
        positions = backend.asarray((starts + firsts)[cells] + run_offsets(stops - firsts))
        is_eligible = to_host(blocks.bases[positions] < np.inf)
        if blocks.removed_at is not None:
            is_eligible &= to_host(blocks.removed_at[positions] > table.version)
        slots, held = (
            to_host(blocks.slots[positions])[is_eligible],
            np.bincount(cells[is_eligible], minlength=table.cells),
        )
        coded = packed_table(backend, table.key, BYTES, table.source, Groups(table.origins, slots, held))
        scanned += backend.scan(coded, queries, probes, keys, ids)
    return scanned
