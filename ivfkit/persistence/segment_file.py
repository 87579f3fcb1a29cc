"""The tensors of a segment: rows in order of cell, with their codes, ids and columns. docs/format.md lists them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from ivfkit import backend as backends
from ivfkit._core.arrays import Ints, to_host
from ivfkit._core.progress import Progress
from ivfkit._core.row_types import RowType
from ivfkit._core.spans import batches
from ivfkit.backend.table import (
    BLOCK_ROWS,
    SPARE_BLOCKS,
    Blocks,
    CellSpans,
    RowSource,
    blocks_for,
    mask_length,
    page_addresses,
)
from ivfkit.metadata.columns import Column, Columns, Kind, scattered
from ivfkit.metadata.texts import TextTable, table_tensors
from ivfkit.persistence.container import ROW_CODES, ROW_TYPES, Shape, blaming
from ivfkit.persistence.snapshot import Tensors
from ivfkit.persistence.tensor_file import TensorFile, TensorWriter
from ivfkit.storage.base import MAX_ROWS
from ivfkit.storage.copying import copied_blocks
from ivfkit.storage.part import Contents, order_by_cell
from ivfkit.storage.partition import Partition
from ivfkit.storage.row_sets import Layer
from ivfkit.storage.row_store import RowStore, fit_on_device, read_rows
from ivfkit.storage.segment import SegmentFile, starts_for


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def read_texts(file: TensorFile, prefix: str) -> TextTable:
    with blaming(file.path):
        count = len(numbers := file.mapped(f"{prefix}.numbers", np.int64, None))
        offsets, lookup = (
            file.mapped(f"{prefix}.offsets", np.int64, count + 1),
            file.mapped(f"{prefix}.lookup", np.int64, count),
        )
        return TextTable(
            numbers, offsets, file.mapped(f"{prefix}.utf8", np.uint8, None), lookup, file.guard, file.path.name
        )


def _column_tensors(columns: Columns) -> Tensors:
    tensors = {}
    for number, column in enumerate(columns.values()):
        tensors[f"column.{number}"] = column.codes
        if column.texts is not None:
            codes = np.arange(len(column.texts))
            tensors |= prefixed(f"column.{number}", table_tensors([column.texts.at(codes)], codes))
    return tensors


def _read_columns(file: TensorFile, positions: int) -> Columns:
    columns = {}
    for number, (name, kind) in enumerate(file.header["columns"]):
        codes = file.mapped(f"column.{number}")
        if codes.dtype.kind != "i" or codes.shape != (positions,):
            raise ValueError(f"column {name!r} does not fit the rows")
        texts = read_texts(file, f"column.{number}") if kind == Kind.STRING else None
        columns[name] = Column(Kind(kind), codes, texts, file.guard)
    return columns


class _Order:
    """Where each of the rows goes."""

    def __init__(self, partition: Partition, pieces: Sequence[Contents]) -> None:
        cells = np.concatenate([np.zeros(0, np.int32), *(piece.cells for piece in pieces)])
        if len(cells) > MAX_ROWS:
            raise ValueError(f"an index holds at most {MAX_ROWS:,} rows on one machine")
        self.count, self.sizes = len(cells), np.bincount(cells, minlength=partition.nlist).astype(np.int32)
        self.starts, self.ends = starts_for(self.sizes), self.sizes.cumsum()
        self.blocks = int(blocks_for(self.sizes).sum()) + SPARE_BLOCKS
        self.slots = np.empty(self.count, np.int32)
        self.slots[order_by_cell(cells, partition.nlist)] = np.arange(self.count, dtype=np.int32)
        self._shifts = (self.starts * BLOCK_ROWS - self.ends + self.sizes).astype(np.int32)

    def positions(self, slots: Ints, cells: Ints) -> Ints:
        return slots + self._shifts[cells]

    def listed(self, blocks: slice) -> Ints:
        """The slots and cells of the rows in some blocks, and their positions within those."""
        low, high = (((edge - self.starts) * BLOCK_ROWS).clip(0, self.sizes) for edge in (blocks.start, blocks.stop))
        slots, cells = np.arange(low.sum(), high.sum()), np.arange(len(low)).repeat(high - low)
        return np.array([slots, cells, slots + self._shifts[cells] - blocks.start * BLOCK_ROWS], np.int32)


def _write_rows(writer: TensorWriter, chunks: Iterator[np.ndarray], slots: Ints, bar: Progress) -> None:
    done = 0
    for rows in chunks:
        own = slots[done : (done := done + len(rows))]
        if (own[1:] < own[:-1]).any():
            rows, own = rows[order := own.argsort()], own[order]
        for first, stop in pairwise([0, *(np.flatnonzero(np.diff(own) != 1) + 1).tolist(), len(own)]):
            writer.write("rows", rows[first:stop], own.item(first))
        bar.advance(len(rows))


def _write_codes(writer: TensorWriter, partition: Partition, order: _Order, row_type: RowType, bar: Progress) -> None:
    backend, dim, rows = partition.backend, partition.dim, writer.written("rows")
    norms, radii = np.empty(order.count * partition.metric.spherical, np.float32), np.zeros(partition.nlist, np.float32)
    source = RowSource(row_type, page_addresses(rows), norms if len(norms) else None, np.zeros(0, np.int64), (rows,))
    for part in batches(backend, order.blocks, 16 * BLOCK_ROWS * (dim + 16)):
        blocks, listed = Blocks.empty(np, partition.codec, part.stop - part.start, dim), order.listed(part)
        if listed.shape[1]:
            if len(norms):
                norms[listed[0]] = backend.norms(read_rows(backend, source, listed[0], dim))
            squares = backend.encode(partition.table(CellSpans(None, None, None, order.sizes), blocks, source), listed)
            writer.write("squares", squares, listed.item(0))
            firsts = np.flatnonzero(np.diff(listed[1], prepend=-1))
            np.maximum.at(radii, listed[1, firsts], np.sqrt(np.maximum.reduceat(squares, firsts)))
        for name, array in zip(("codes", "bases", "slots"), blocks.arrays, strict=True):
            assert array is not None
            writer.write(name, array.reshape(len(blocks.codes), -1)[:-SPARE_BLOCKS], part.start)
        bar.advance(listed.shape[1])
    writer.write("radii", radii)
    if len(norms):
        writer.write("norms", norms)


def _write_ids(writer: TensorWriter, pieces: Sequence[Contents], slots: Ints) -> None:
    ids = np.concatenate([np.zeros(0, np.int64), *(piece.ids for piece in pieces)])
    by_slot = np.empty_like(ids)
    by_slot[slots] = ids
    writer.write("ids", by_slot)
    del by_slot
    order = ids.argsort()
    writer.write("sorted_ids", ids[order])
    writer.write("sorted_slots", slots[order])


def _shapes(partition: Partition, count: int, blocks: int, row_type: RowType) -> dict[str, Shape]:
    by_row = {"ids": "I64", "squares": "F32", "sorted_ids": "I64", "sorted_slots": "I32"}
    return {
        "rows": Shape(ROW_CODES[row_type], (count, partition.dim)),
        "codes": Shape("I32", (blocks, partition.codec.block_words(partition.dim), BLOCK_ROWS)),
        "bases": Shape("F32", (blocks * BLOCK_ROWS,)),
        "slots": Shape("I32", (blocks * BLOCK_ROWS,)),
        "norms": Shape("F32", (count * partition.metric.spherical,)),
        "radii": Shape("F32", (partition.nlist,)),
        **{name: Shape(code, (count,)) for name, code in by_row.items()},
    }


def write(
    file: BinaryIO, partition: Partition, pieces: Sequence[Contents], progress: bool | None,
    header: Mapping[str, object], tensors: Tensors,
) -> None:  # fmt: skip
    """Beside any other header and tensors. The rows pass through memory a chunk at a time."""
    pieces = [piece for piece in pieces if len(piece.ids)]
    row_type = functools.reduce(RowType.joined, {piece.row_type for piece in pieces} or {RowType.FLOAT32})
    order, done, placed = _Order(partition, pieces), 0, []
    for piece in pieces:
        slots = order.slots[done : (done := done + len(piece.ids))]
        placed += [(order.positions(slots, piece.cells), piece.columns)] if piece.columns else []
    columns = scattered(BLOCK_ROWS * mask_length(order.blocks), placed)
    tensors = {"sizes": order.sizes, **_column_tensors(columns), **tensors}
    shapes = _shapes(partition, order.count, order.blocks, row_type)
    shapes |= {name: Shape.of(tensor) for name, tensor in tensors.items()}
    header = {**header, "columns": [(name, column.kind) for name, column in columns.items()]}
    with Progress("Writing", 2 * order.count, progress) as bar:
        writer = TensorWriter(file, header, shapes)
        chunks = (row_type.narrow(to_host(chunk)) for piece in pieces for chunk in piece.chunks)
        _write_rows(writer, chunks, order.slots, bar)
        _write_codes(writer, partition.on(backends.select("cpu")), order, row_type, bar)
        _write_ids(writer, pieces, order.slots)
        for name, tensor in tensors.items():
            writer.write(name, tensor)
        writer.finish()


def _on_device(layer: Layer) -> Layer:
    """For a device that cannot check a page as it reads it. Rows that do not fit stay in the map, or on the host."""
    partition, source = layer.partition, layer.source
    backend, guard, count = partition.backend, source.guard, len(source.ids)
    assert guard is not None
    if not backend.reads_any_host_memory or fit_on_device(partition, source.row_type, count, count // 2):
        source = RowStore.copy_of(partition, source).source
    else:
        guard.checked(source.slabs[0])
        norms = None if source.norms is None else backend.asarray(guard.checked(source.norms))
        ids = backend.asarray(guard.checked(source.ids))
        source = replace(source, pages=backend.asarray(source.pages), norms=norms, ids=ids, guard=None)
    return layer._replace(blocks=copied_blocks(partition, layer.blocks, guard), source=source)


def read(file: TensorFile, partition: Partition) -> SegmentFile:
    """Checks every size that a scan will index by."""
    with blaming(file.path):
        sizes, row_type = file.read("sizes", np.int32, partition.nlist).copy(), ROW_TYPES[file.shapes["rows"].code]
        count, blocks = int(sizes.sum()), int(blocks_for(sizes.astype(np.int64)).sum()) + SPARE_BLOCKS
        expected = _shapes(partition, count, blocks, row_type)
        if sizes.min() < 0 or count > MAX_ROWS or any(file.shapes[name] != shape for name, shape in expected.items()):
            raise ValueError("its tensors do not match its cells")
        rows, codes, bases, slots, norms, _, ids, squares, *by_id = map(file.mapped, expected)
        source = RowSource(row_type, page_addresses(rows), norms if len(norms) else None, ids, (rows,), file.guard)
        coded = Blocks(partition.codec, codes, bases, slots, np.zeros(partition.nlist, np.uint8))
        columns = _read_columns(file, BLOCK_ROWS * mask_length(blocks))
        layer = Layer(partition, coded, source, starts_for(sizes), sizes, file.read("radii").copy(), columns, file)
    found = SegmentFile(file.path.name, file.guard, layer, slots, ids, squares.view(np.int32), *by_id)
    if partition.backend.checks_pages:
        return found
    found.check_numbers()
    return replace(found, layer=_on_device(layer))
