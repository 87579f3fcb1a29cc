"""Taking rows into memory on any device, with the codes that they have."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ivfkit._core.arrays import Array, to_host
from ivfkit.backend.table import SPARE_BLOCKS, Blocks, PageGuard, aligned_zeros, blocks_for
from ivfkit.metadata.columns import Column
from ivfkit.metadata.texts import TextList
from ivfkit.storage.cells import CellLayout
from ivfkit.storage.ledger import CELL, SQUARE, Ledger
from ivfkit.storage.local import Filing, Generation, LocalStorage
from ivfkit.storage.part import Part
from ivfkit.storage.partition import Partition
from ivfkit.storage.row_sets import Layer
from ivfkit.storage.row_store import RowStore, copy_into
from ivfkit.storage.segment import Segment


def copied_blocks(partition: Partition, blocks: Blocks, guard: PageGuard | None) -> Blocks:
    def copied(array: Array | None) -> Array:
        assert array is not None
        return copy_into(aligned_zeros(partition.backend.xp, array.shape, array.dtype), array, guard)

    return Blocks(blocks.codec, *map(copied, blocks.arrays))


def _copied_column(column: Column) -> Column:
    texts = None if column.texts is None else TextList(column.texts.at(np.arange(len(column.texts))))
    return Column(column.kind, copy_into(np.empty_like(column.codes), column.codes, column.guard), texts)


def _copied(partition: Partition, layer: Layer) -> tuple[RowStore, Blocks, dict[str, Column]]:
    columns = {name: _copied_column(column) for name, column in layer.columns.items()}
    return (
        RowStore.copy_of(partition, layer.source),
        copied_blocks(partition, layer.blocks, layer.source.guard),
        columns,
    )


def _of_local(partition: Partition, storage: LocalStorage) -> LocalStorage:
    """Whatever a later change has written to the arrays counts as left by a failed one."""
    (store, blocks, columns), filing = _copied(partition, storage.all_rows.layer), storage.filing
    ledger = filing.ledger._replace(entries=filing.ledger.entries.copy(), buckets=filing.ledger.buckets.copy())
    ledger.buckets[-1] = max(ledger.buckets[-1], np.count_nonzero(ledger.buckets[:-1] >= 0))
    generation, layout = Generation(), filing.layout._replace(blocks=blocks)
    generation.last_marked = ledger.version + 1
    filing = filing._replace(generation=generation, ledger=ledger, layout=layout, columns=columns, writing=None)
    return LocalStorage(partition, store, filing, storage.count)


def _of_segment(partition: Partition, segment: Segment) -> LocalStorage:
    file, layer = segment.file, segment.file.layer
    file.check_numbers()
    store, blocks, columns = _copied(partition, layer)
    layout = CellLayout(blocks, layer.starts, blocks_for(layer.sizes), len(blocks.codes) - SPARE_BLOCKS)
    ledger, sizes = Ledger.of_free_slots(np.arange(store.capacity)), np.zeros_like(layer.sizes)
    ledger, _ = ledger.entered(store.host_ids, segment.facts(CELL), sizes, layout.room)
    ledger.entries[: segment.count, SQUARE] = file.guard.checked(file.squares)
    filing = Filing(Generation(), ledger, layout, sizes, None, layer.radii, columns, None)
    return LocalStorage(partition, store, filing, segment.count)


def on_host(part: Part, chunks: Iterable[Array]) -> Iterator[np.ndarray]:
    """Whoever takes a part's chunks may have made another GPU current."""
    remaining = iter(chunks)
    while True:
        with part.partition.backend.activate():
            chunk = next(map(to_host, remaining), None)
        if chunk is None:
            return
        yield chunk


def in_memory(partition: Partition, parts: Sequence[Part]) -> LocalStorage:
    """The largest part is copied as it lies, and any others are added to it."""
    largest, *others = sorted(parts, key=lambda part: -part.count)
    if isinstance(largest, Segment):
        whole = Segment(largest.file)
        removed = () if largest.hidden is None else np.setdiff1d(whole.present_ids(), largest.present_ids(), True)
        storage = _of_segment(partition, whole)
        storage = storage.without(np.asarray(removed)) if len(removed) else storage
    else:
        assert isinstance(largest, LocalStorage)
        storage = _of_local(partition, largest)
    for part in others:
        if part.count:
            contents = part.contents()
            columns = {name: column.portable() for name, column in contents.columns.items()}
            storage = storage.with_contents(contents._replace(chunks=on_host(part, contents.chunks), columns=columns))
    return storage
