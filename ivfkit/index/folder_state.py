"""A state as a folder holds it: read from the files and the journal, and written back to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ivfkit.backend.base import Backend
from ivfkit.index import describing, saving
from ivfkit.index.state import Baseline, IndexState
from ivfkit.metadata.texts import TextTable
from ivfkit.persistence import changes, segment_file
from ivfkit.persistence.changes import Change
from ivfkit.persistence.container import blaming, damage
from ivfkit.persistence.folder import Folder, Manifest, Writer
from ivfkit.persistence.journal import Extent, Reading
from ivfkit.persistence.snapshot import Tensors
from ivfkit.persistence.tensor_file import TensorFile
from ivfkit.search.calibration import Period
from ivfkit.storage.ids import IdMap, Names
from ivfkit.storage.layered import MERGED_UP_TO, MOST_TAIL_BYTES, LayeredStorage
from ivfkit.storage.segment import Segment, SegmentFile

_MOST_CHANGES = 512  # In the journal. Each costs a reader some microseconds at opening.
_FIRST = "first."  # Marks the masks of `Manifest.first_segments`.


class Saved(NamedTuple):
    state: IndexState
    manifest: Manifest
    extent: Extent
    logged_bytes: int
    has_limits: bool
    first_masks: Tensors
    files: Sequence[TensorFile] = ()  # Those that were mapped to read it.


def layered(state: IndexState) -> LayeredStorage:
    assert isinstance(state.storage, LayeredStorage)
    return state.storage


def _masks(segments: Sequence[Segment], prefix: str = "") -> Tensors:
    return {prefix + segment.file.name: segment.hidden for segment in segments if segment.hidden is not None}


def _at_manifest(folder: Folder, reading: Reading, device: str | Backend, earlier: Saved | None) -> Saved:
    """Keeps the earlier state's maps, with what is known of their pages, and its calibration if that still holds."""
    manifest = Manifest.decoded(reading.manifest, folder.path)
    reused = [] if earlier is None else [segment.file for segment in layered(earlier.state).segments]
    files = {file.name: file for file in reused if file.name in manifest.files}
    mapped = {name: folder.file(name) for name in manifest.files - files.keys()}
    head = mapped[manifest.head]
    with blaming(head.path):
        header, tensors = head.header, describing.tensors_in(head)
        backend = describing.backend_for(header, tensors, device) if isinstance(device, str) else device
    with backend.activate(), blaming(head.path):
        partition = reused[0].layer.partition if files else describing.partition_of(header, tensors, backend)

        def storage_of(names: Sequence[str], prefix: str = "") -> LayeredStorage:
            for name in names:
                files[name] = files.get(name) or segment_file.read(mapped[name], partition)
            segments = [_segment(files[name], head, prefix + name) for name in names]
            return LayeredStorage.of(partition, segments, folder.write_segment)

        tables = tuple(segment_file.read_texts(mapped[name], "names") for name in manifest.names)
        first = storage_of(manifest.first_segments, _FIRST) if manifest.first_segments else None
        names = Names({}, {}, tables) if header["string_ids"] else None
        state = describing.state_around(storage_of(manifest.segments), names, header, tensors, first)
    if earlier and earlier.manifest.period == manifest.period and "rule" not in header:
        state.calibration = state.calibration._replace(period=earlier.state.calibration.period)
    first_masks = _masks(first.segments, _FIRST) if first else {}
    return Saved(state, manifest, reading.extent, 0, "rule" in header, first_masks, list(mapped.values()))


def _segment(file: SegmentFile, head: TensorFile, mask: str) -> Segment:
    return Segment(file, head.read(mask, np.uint16, file.layer.mask_length) if mask in head.shapes else None)


def _replayed(state: IndexState, records: Sequence[bytes]) -> IndexState:
    partition = state.storage.partition
    counters, removed, added, names = changes.combined([Change.decoded(body, partition.dim) for body in records])
    if len(added.ids) and not 0 <= added.cells.min() <= added.cells.max() < partition.nlist:
        raise ValueError("a cell number is out of range")
    storage = layered(state).without(removed)
    storage = storage.with_contents(added) if len(added.ids) else storage
    id_map = state.id_map.admitting(np.array(names, object), added.ids) if names else state.id_map
    id_map = IdMap(counters["next_id"], id_map.names or (Names({}, {}) if counters["string_ids"] else None))
    calibration = state.calibration._replace(changes=counters["changes"])
    baseline = state.baseline if state.baseline.is_final else Baseline(storage.fit(), None)
    return IndexState(storage, id_map, calibration, baseline, *describing.counted(counters), selected=state.selected)


def read(folder: Folder, device: str | Backend, earlier: Saved | None = None) -> Saved:
    """The latest state. Given an earlier one, only what has changed since is read."""
    known = earlier.extent if earlier else None
    reading = folder.read_journal(known)
    while True:
        try:
            saved = earlier if earlier and not reading.is_whole else _at_manifest(folder, reading, device, earlier)
            break
        except FileNotFoundError as error:  # A writer may have replaced the manifest and its files meanwhile.
            if (again := folder.read_journal(known)).manifest == reading.manifest:
                raise damage(folder.path, f"{error.filename} is missing") from None
            reading = again
    if not reading.changes:
        return saved
    with saved.state.storage.partition.backend.activate(), blaming(folder.path):
        state = _replayed(saved.state, reading.changes)
    logged_bytes = saved.logged_bytes + sum(map(len, reading.changes))
    return saved._replace(state=state, extent=reading.extent, logged_bytes=logged_bytes)


def _record(saved: Saved, state: IndexState) -> bytes | None:
    """None unless the change is small, and touches only rows that are in the tail or hidden."""
    before, (removed, added) = saved.state, state.delta
    then, now, period = layered(before), layered(state), state.calibration.period
    if (
        saved.extent.last - saved.extent.first >= _MOST_CHANGES
        or saved.logged_bytes + 8 * len(removed) + 4 * now.partition.dim * len(added) > MOST_TAIL_BYTES
        or [segment.file for segment in then.segments] != [segment.file for segment in now.segments]
        or period is not before.calibration.period
        or (period.limits is not None and not saved.has_limits)
        or state.baseline.is_final != before.baseline.is_final
    ):
        return None
    names = state.id_map.names
    return Change(describing.counters_of(state), removed, now.tail.contents(added), names and names.at(added)).encoded()


def commit(writer: Writer, saved: Saved, state: IndexState) -> Saved:
    """Make the next state last."""
    record = _record(saved, state)
    if record is None:
        return fold(writer, saved, state)
    extent = writer.log(record, saved.extent)
    return saved._replace(state=state, extent=extent, logged_bytes=saved.logged_bytes + len(record))


def _folded_names(folder: Folder, state: IndexState, into_one: bool) -> tuple[TextTable, ...]:
    names = state.id_map.names
    assert names is not None
    numbers, kept = np.fromiter(names.by_number, np.int64), list(names.tables)
    while kept and (into_one or len(kept[0]) <= MERGED_UP_TO * len(numbers)):
        table = kept.pop(0)
        numbers = np.concatenate([numbers, table.guard.checked(table.numbers)])
    numbers = np.unique(numbers[state.storage.cells_of(numbers) >= 0])
    if not len(numbers):
        return tuple(kept)
    return (segment_file.read_texts(folder.file(saving.write_names(folder, names, numbers)), "names"), *kept)


def fold(
    writer: Writer, saved: Saved | None, state: IndexState, into_one: bool = False, calibrates: bool = False
) -> Saved:
    """Write whatever is only in memory or the journal to files, and start the journal again."""
    folder, period, names = writer.folder, state.calibration.period, state.id_map.names
    is_new_period = saved is None or period is not saved.state.calibration.period
    tables = () if names is None else _folded_names(folder, state, into_one)
    storage = layered(state).folded(into_one)
    if is_new_period and period.limits is None:  # Every reader must measure the same layers.
        period = Period(period.rows, period.changes, period.mean_square, storage)
    id_map = IdMap(state.id_map.next_number, names and Names({}, {}, tables))
    state = replace(
        state, storage=storage, id_map=id_map, calibration=state.calibration._replace(period=period)
    ).unselected()

    segments, limits = (
        [each.file.name for each in storage.segments],
        state.calibration.limits() if calibrates else period.limits,
    )
    first_segments: Sequence[str] = ()
    first_masks = {}
    if limits is None and period.needs_limits:
        first_segments = saved.manifest.first_segments if saved and not is_new_period else segments
        first_masks = saved.first_masks if saved and not is_new_period else _masks(storage.segments, _FIRST)
    head = saving.write_head(folder, state, limits, _masks(storage.segments) | first_masks)
    began_with = saved.manifest.period if saved and not is_new_period else head
    manifest = Manifest(head, segments, [table.name for table in tables], began_with, first_segments)
    extent = writer.commit(manifest, saved.extent.last if saved else None)
    return Saved(state, manifest, extent, 0, limits is not None, first_masks)
