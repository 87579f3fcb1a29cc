"""A folder's files: which are ours, who may write them, and when they go. None is changed once it has its name."""

import contextlib
import errno
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from ivfkit.io.atomic import lock_file, replacing, sync_folder
from ivfkit.persistence import format_1, journal, segment_file
from ivfkit.persistence.container import FORMAT_VERSION, PathLike, blaming, check_version, damage, sealed, unsealed
from ivfkit.persistence.journal import Extent, Journal, Reading
from ivfkit.persistence.snapshot import Tensors
from ivfkit.persistence.tensor_file import TensorFile, write_tensors
from ivfkit.storage.part import Contents
from ivfkit.storage.partition import Partition
from ivfkit.storage.segment import Segment

_LOCK, _SEAL = ".lock", "journal.seal"
_OUR_FILE = re.compile(r"(head|rows|names)-[0-9a-f]{16}\.ivf")
_DRAFT = re.compile(r"\.(head-|rows-|names-|journal\.).*\.tmp")


class Manifest(NamedTuple):
    head: str  # The file with the centroids, the calibration, and the removals.
    segments: Sequence[str]
    names: Sequence[str]  # Files of string ids.
    period: str  # The head with which the present calibration began,
    first_segments: Sequence[str]  # and the rows that it began with, until they have been measured.

    @property
    def files(self) -> set[str]:
        return {self.head, *self.segments, *self.names, *self.first_segments}

    def encoded(self) -> bytes:
        return json.dumps({"version": FORMAT_VERSION, **self._asdict()}).encode()

    @classmethod
    def decoded(cls, body: bytes, folder: Path) -> "Manifest":
        with blaming(folder):
            fields = json.loads(body)
            check_version(folder, fields.pop("version"))
            manifest = cls(**fields)
            if not all(map(_OUR_FILE.fullmatch, manifest.files)):
                raise ValueError("its manifest names a file that is not its own")
            return manifest


def _new_name(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}.ivf"


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()

    @property
    def holds_index(self) -> bool:
        return (self.path / journal.NAME).exists()

    @property
    def is_format_1(self) -> bool:
        return not self.holds_index and (self.path / format_1.MANIFEST).exists()

    def check_vacant(self) -> None:
        """A start that was killed before it had any rows leaves only what can be swept."""
        if self.path.exists() and not (
            self.path.is_dir()
            and all(
                name == _LOCK or (name.startswith("head-") and _OUR_FILE.fullmatch(name)) or _DRAFT.fullmatch(name)
                for name in os.listdir(self.path)
            )
        ):
            raise FileExistsError(
                f"{self.path} is not empty, and a new index would not replace it; choose another path"
            )

    def open_journal(self) -> Journal:
        if not self.holds_index:
            raise damage(self.path, f"it has no {journal.NAME}, as after a build that was stopped")
        return Journal(self.path / journal.NAME)

    def read_journal(self, known: Extent | None = None) -> Reading:
        with contextlib.closing(self.open_journal()) as opened:
            return opened.read(known)

    def manifest(self) -> Manifest:
        return Manifest.decoded(self.read_journal().manifest, self.path)

    def file(self, name: str) -> TensorFile:
        file = TensorFile(self.path / name)
        if file.header.get("name") != name:
            raise damage(file.path, "another file has been given its name")
        return file

    def creating(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """With the journal's owner and permissions, so that no change lets in or shuts out a reader."""
        return replacing(self.path / name, like=self.path / journal.NAME)

    def write_tensors(self, kind: str, header: Mapping[str, object], tensors: Tensors) -> str:
        with self.creating(name := _new_name(kind)) as file:
            write_tensors(file, {**header, "name": name}, tensors)
        return name

    def write_rows(self, partition: Partition, pieces: Sequence[Contents], progress: bool | None) -> str:
        with self.creating(name := _new_name("rows")) as file:
            segment_file.write(file, partition, pieces, progress, {"name": name}, {})
        return name

    def write_segment(self, partition: Partition, pieces: Sequence[Contents], progress: bool | None) -> Segment:
        return Segment(segment_file.read(self.file(self.write_rows(partition, pieces, progress)), partition))

    def closing_note(self) -> bytes | None:
        """What the last writer left as it closed, if the journal is still as it was then and no file is missing."""
        with contextlib.suppress(FileNotFoundError):
            note = unsealed((self.path / _SEAL).read_bytes(), (self.path / journal.NAME).read_bytes())
            if note and all((self.path / name).exists() for name in self.manifest().files):
                return note
        return None

    def check_journal(self) -> None:
        """Every byte of a closed one. SQLite's unused bytes have no checksum while it is being written."""
        with contextlib.closing(self.open_journal()) as opened:
            opened.check_whole()
        with contextlib.suppress(FileNotFoundError):
            seal = (self.path / _SEAL).read_bytes()
            note = unsealed(seal, (self.path / journal.NAME).read_bytes())
            if note is None and seal == (self.path / _SEAL).read_bytes():
                raise damage(self.path / journal.NAME, f"it does not match {_SEAL}")


class Writer:
    """The one right to change a folder, which lasts until `close` or the end of the process."""

    def __init__(self, folder: Folder, seconds_to_wait: float = 0) -> None:
        folder = Folder(os.path.realpath(folder.path))  # A link may be pointed at another index meanwhile.
        self.folder, self.process = folder, os.getpid()
        self._journal: Journal | None = None
        self._lock = FileLock(lock_file(folder.path / _LOCK, folder.path), thread_local=False)
        try:
            self._lock.acquire(timeout=seconds_to_wait)
        except Timeout:
            remedy = 'close that index first, or open this one with mode "r"'
            raise BlockingIOError(errno.EAGAIN, f"{folder.path} is already open for writing; {remedy}") from None
        self._locked = os.stat(self._lock.lock_file)

    @property
    def is_in_place(self) -> bool:
        """Whether the path still leads to the folder that was locked. Any other is not ours to change."""
        try:
            return os.path.samestat(self._locked, os.stat(self._lock.lock_file))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def check_in_place(self) -> None:
        if not self.is_in_place:
            raise FileNotFoundError(f"{self.folder.path} was moved, deleted or replaced while open for writing")

    def sweep(self, kept: Collection[str]) -> None:
        """Delete the files of earlier states and failed changes. Readers that have mapped one can still read it."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder.path) if self.is_in_place else ():
                if (_OUR_FILE.fullmatch(name) or _DRAFT.fullmatch(name)) and name not in kept:
                    with contextlib.suppress(OSError):
                        (self.folder.path / name).unlink()

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            (self.folder.path / _SEAL).unlink(missing_ok=True)
            sync_folder(self.folder.path)
            opened = self.folder.open_journal()
            opened.start_writing()
            self._journal = opened
        return self._journal

    def abandon(self) -> None:
        """Roll back any transaction that an interruption has left open."""
        if self._journal:
            self._journal.roll_back()

    def log(self, change: bytes, after: Extent) -> Extent:
        self.check_in_place()
        return self.journal.write(after.first, after.last + 1, change)

    def commit(self, manifest: Manifest, last: int | None = None) -> Extent:
        """Make the folder's index the one of these files. `last` is the journal's last number, if it is known."""
        self.check_in_place()
        path = self.folder.path / journal.NAME
        if self.folder.holds_index:
            number = 1 + (self.journal.read().extent.last if last is None else last)
            extent = self.journal.write(number, number, manifest.encoded())
        else:
            draft = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
            extent = Journal.create(draft, manifest.encoded())
            with replacing(path) as file:
                file.write(draft.read_bytes())
        self.sweep(manifest.files)
        return extent

    @property
    def is_sealed(self) -> bool:
        """Whether the folder is as a writer closed it."""
        return (self.folder.path / _SEAL).exists()

    def close(self, note: bytes = b"") -> None:
        if self.process != os.getpid():
            return
        try:
            if self.is_in_place and self.folder.holds_index and not self.is_sealed:
                with (
                    contextlib.suppress(OSError, ValueError),
                    contextlib.closing(self._journal or self.folder.open_journal()) as opened,
                ):
                    if opened.settle():
                        opened.close()
                        with self.folder.creating(_SEAL) as file:
                            file.write(sealed(note, (self.folder.path / journal.NAME).read_bytes()))
        finally:
            self.release()

    def discard(self) -> None:
        """Delete the index, and let go."""
        with contextlib.suppress(OSError):
            self.check_in_place()
            for name in (journal.NAME, _SEAL):
                (self.folder.path / name).unlink(missing_ok=True)
            self.sweep(())
            (self.folder.path / _LOCK).unlink()
        self.release()

    def release(self) -> None:
        self._lock.release(force=True)


@contextlib.contextmanager
def starting(folder: Folder) -> Iterator[Writer]:
    """For a new index. If the block fails, nothing of it is left."""
    folder.check_vacant()
    if not folder.path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {folder.path}: the folder {folder.path.parent} does not exist")
    was_there = folder.path.exists()
    folder.path.mkdir(exist_ok=True)
    sync_folder(folder.path.parent)
    writer = Writer(folder)
    try:
        folder.check_vacant()  # Again, now that nobody else can start.
    except BaseException:
        writer.release()
        raise
    try:
        yield writer
    except BaseException:
        writer.discard()
        if not was_there:
            with contextlib.suppress(OSError):
                folder.path.rmdir()
        raise
