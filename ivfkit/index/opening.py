"""From a file or a folder of any format to a state."""

from collections.abc import Sequence
from pathlib import Path

from ivfkit import backend as backends
from ivfkit.index import describing, folder_state, saving, snapshots
from ivfkit.index.opened_roots import FileRoot, FolderReader, FolderWriter, identity_of
from ivfkit.index.root import Root
from ivfkit.index.state import IndexState
from ivfkit.persistence import format_1, segment_file
from ivfkit.persistence.container import NamedError, PathLike, blaming, damage
from ivfkit.persistence.folder import Folder, Writer
from ivfkit.persistence.snapshot import Snapshot
from ivfkit.persistence.tensor_file import TensorFile
from ivfkit.storage.ids import Names
from ivfkit.storage.layered import LayeredStorage
from ivfkit.storage.local import LocalStorage
from ivfkit.storage.segment import Segment


def is_format_1(path: Path) -> bool:
    return Folder(path).is_format_1 if path.is_dir() else format_1.is_format_1(path)


def format_1_files(path: Path) -> tuple[Snapshot, list[Path], int | None]:
    """What describes the index, the files with its rows, and how many those should be."""
    if not path.is_dir():
        return format_1.read(path), [path], None
    common, shards, count = format_1.sharded_files(path)
    snapshot = format_1.read(common)
    list(snapshot.rows)  # Reaching the end tests the checksum.
    return snapshot, shards, count


def format_1_names(files: list[Path]) -> Names | None:
    found = []
    for file in files:
        with blaming(file):
            found.append(snapshots.names_in(format_1.read(file)))
    if not any(each is not None for each in found):
        return None
    return Names.of({number: name for each in found for number, name in (each or {}).items()})


def read_format_1(path: Path, device: str) -> IndexState:
    (header, tensors, *_), files, count = format_1_files(path)
    with blaming(path):
        backend = describing.backend_for(header, tensors, device)
    with backend.activate(), blaming(path):
        storage = LocalStorage.empty(describing.partition_of(header, tensors, backend))
        for file in files:
            with blaming(file):
                storage = storage.with_contents(snapshots.contents_of(format_1.read(file), storage.partition))
        if count not in (None, storage.count):
            raise damage(path, f"its shards hold {storage.count:,} rows, not {count:,}")
        return describing.state_around(storage, format_1_names(files), header, tensors)


def map_file(file: TensorFile, device: str) -> IndexState:
    path = file.path
    with blaming(path):
        if "name" in file.header:
            raise NamedError(f"{path} is one part of an index, so open its folder")
        header, tensors = file.header, describing.tensors_in(file)
        backend = describing.backend_for(header, tensors, device)
    with backend.activate(), blaming(path):
        partition = describing.partition_of(header, tensors, backend)
        storage = LayeredStorage.of(
            partition, [Segment(segment_file.read(file, partition))], Folder(path).write_segment
        )
        names = Names({}, {}, (segment_file.read_texts(file, "names"),)) if header["string_ids"] else None
        return describing.state_around(storage, names, header, tensors)


def _read(path: Path, device: str) -> IndexState:
    if is_format_1(path):
        return read_format_1(path, device)
    return folder_state.read(Folder(path), device).state if path.is_dir() else map_file(TensorFile(path), device)


def version_of(path: Path) -> str:
    """It differs after any change."""
    if Folder(path).holds_index:
        return repr(Folder(path).read_journal().extent)
    return repr(identity_of(path))


def not_a_folder(path: Path) -> ValueError:
    remedy = "convert it with ivfkit.load(path).save(new_path, folder=True)"
    return ValueError(f'mode "a" needs a folder of the present format, and {path} is not one; {remedy}')


def root_of(path: Path, is_writable: bool, device: str) -> Root:
    backends.select(device)  # So that a bad name is not blamed on the file.
    if is_writable and not path.exists():
        raise FileNotFoundError(f"there is no index at {path}; give dim to make one")
    folder, is_old = Folder(path), is_format_1(path)
    if is_writable and (is_old or not path.is_dir()):
        raise not_a_folder(path)
    if is_old or not path.is_dir():
        return FileRoot(path, lambda: _read(path, device))
    if not is_writable:
        return FolderReader(folder, folder_state.read(folder, device))
    folder.open_journal().close()  # So that no lock file is left in a folder that is not ours.
    writer = Writer(folder)
    try:
        saved = folder_state.read(writer.folder, device)
    except BaseException:
        writer.release()
        raise
    writer.sweep(saved.manifest.files)
    return FolderWriter(writer, saved)


def mapped(path: Path) -> tuple[IndexState, Sequence[TensorFile]]:
    """On the CPU, with every file that it reads."""
    if path.is_dir():
        saved = folder_state.read(Folder(path), "cpu")
        return saved.state, saved.files
    return map_file(file := TensorFile(path), "cpu"), [file]


def load(path: PathLike, device: str) -> IndexState:
    backends.select(device)  # So that a bad name is not blamed on the file.
    if is_format_1(path := Path(path)):
        return read_format_1(path, device)
    state, files = mapped(path)
    with blaming(path):
        loaded = saving.copied(state, device)
        for file in files:  # Most pages have been checked as they were copied.
            file.check_whole()
    return loaded


def verify(path: Path) -> IndexState:
    """Check every byte."""
    if is_format_1(path):
        return read_format_1(path, "cpu")
    state, files = mapped(path)
    for file in files:
        file.check_whole()
    for segment in folder_state.layered(state).segments:
        segment.file.check_numbers()
    if path.is_dir():
        Folder(path).check_journal()
    return state
