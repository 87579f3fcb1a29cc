"""Writing a state to a file or a folder, and copying one to a device."""

from collections.abc import Sequence

import numpy as np

from ivfkit._core.arrays import Longs
from ivfkit._core.spans import spans
from ivfkit.index import describing, summary
from ivfkit.index.state import IndexState
from ivfkit.index.summary import Summary
from ivfkit.io.atomic import replacing
from ivfkit.metadata.texts import table_tensors
from ivfkit.persistence import folder as folders
from ivfkit.persistence import segment_file
from ivfkit.persistence.container import PathLike, sealed
from ivfkit.persistence.folder import Folder, Manifest
from ivfkit.persistence.snapshot import Tensors
from ivfkit.search.limits import Limits
from ivfkit.storage.copying import in_memory
from ivfkit.storage.ids import Names

_NAMES_AT_ONCE = 1 << 16


def _name_tensors(names: Names, numbers: Longs) -> Tensors:
    chunks = (names.at(numbers[part]) for part in spans(len(numbers), _NAMES_AT_ONCE))
    return segment_file.prefixed("names", table_tensors(chunks, numbers))


def write_file(state: IndexState, path: PathLike) -> None:
    header, tensors = describing.describe(state, describing.limits_to_save(state))
    if state.id_map.names is not None:
        tensors |= _name_tensors(state.id_map.names, state.storage.sample_ids(1.0, 0))
    tensors[summary.TENSOR] = np.frombuffer(sealed(Summary.of(state).encoded()), np.uint8)
    pieces = [part.contents_by_cell() for part in state.parts]
    with replacing(path) as file:
        segment_file.write(file, state.storage.partition, pieces, False, header, tensors)


def write_names(folder: Folder, names: Names, numbers: Longs) -> str:
    return folder.write_tensors("names", {}, _name_tensors(names, numbers))


def write_head(folder: Folder, state: IndexState, limits: Limits | None, masks: Tensors) -> str:
    header, tensors = describing.describe(state, limits)
    return folder.write_tensors("head", header, tensors | masks)


def manifest_around(folder: Folder, state: IndexState, segments: Sequence[str]) -> Manifest:
    """Write the rest of a state whose rows are all in these segments. It is calibrated, so that no reader need be."""
    names = state.id_map.names
    written = [] if names is None else [write_names(folder, names, state.storage.sample_ids(1.0, 0))]
    head = write_head(folder, state, state.calibration.limits(), {})
    return Manifest(head, segments, written, head, ())


def write_folder(state: IndexState, path: PathLike) -> None:
    with folders.starting(Folder(path)) as writer:
        folder = writer.folder
        segment = folder.write_rows(state.storage.partition, [part.contents_by_cell() for part in state.parts], None)
        writer.commit(manifest_around(folder, state, [segment]))
        writer.close(Summary.of(state).encoded())


def names_in_memory(state: IndexState) -> Names | None:
    return state.id_map.names and state.id_map.in_memory(state.storage.sample_ids(1.0, 0)).names


def copied(state: IndexState, device: str) -> IndexState:
    """An independent state in memory."""
    header, tensors = describing.describe(state, describing.limits_to_save(state))
    names, backend = names_in_memory(state), describing.backend_for(header, tensors, device)
    with backend.activate():
        storage = in_memory(state.storage.partition.on(backend), state.parts)
        return describing.state_around(storage, names, header, tensors)
