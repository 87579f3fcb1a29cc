"""The roots of indexes that live in a file or a folder."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path

from ivfkit.index import folder_state
from ivfkit.index.folder_state import Saved
from ivfkit.index.root import Prepare, Root
from ivfkit.index.state import IndexState
from ivfkit.index.summary import Summary
from ivfkit.persistence.folder import Folder, Writer


def identity_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class FileRoot(Root):
    def __init__(self, path: Path, read: Callable[[], IndexState]) -> None:
        """`path` is replaced whenever what `read` gives would change."""
        self._path, self._read, self._identity = path, read, identity_of(path)
        super().__init__(read())

    def change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        remedy = "use ivfkit.load, or save it with folder=True and open that with mode 'a'"
        raise io.UnsupportedOperation(f"this index is open read-only; to change it, {remedy}")

    def refresh(self) -> None:
        self._in_turn(self._refresh)

    def _refresh(self) -> None:
        if (identity := identity_of(self._path)) != self._identity:
            self.state, self._identity = _alike(self.state, self._read()), identity


def _alike(old: IndexState, new: IndexState) -> IndexState:
    before, after = old.storage.partition, new.storage.partition
    if (before.dim, before.metric, before.backend) != (after.dim, after.metric, after.backend):
        raise ValueError("the index has been replaced by one of another width or metric; open it again")
    return new


class FolderReader(Root):
    def __init__(self, folder: Folder, saved: Saved) -> None:
        super().__init__(saved.state)
        self._folder, self._saved = folder, saved

    def _adopt(self, saved: Saved) -> None:
        saved.state.storage.partition.backend.finish()
        self._saved, self.state = saved, saved.state

    def change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        raise io.UnsupportedOperation("this index is open read-only; to change it, open it with mode 'a'")

    def refresh(self) -> None:
        self._in_turn(self._catch_up)

    def _catch_up(self) -> None:
        saved = folder_state.read(self._folder, self.state.storage.partition.backend, self._saved)
        self._adopt(saved._replace(state=_alike(self.state, saved.state)))


class FolderWriter(FolderReader):
    """A change is committed to the folder before any search can see it."""

    def __init__(self, writer: Writer, saved: Saved) -> None:
        super().__init__(writer.folder, saved)
        self._writer, self._is_closed = writer, False

    def change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        return self._in_turn(self._writing, self._change, prepare)

    def _writing[Outcome](self, work: Callable[..., Outcome], *arguments: object) -> Outcome:
        if self._is_closed:
            raise ValueError("the index is closed")
        if self._writer.process != os.getpid():
            raise io.UnsupportedOperation("only the process that opened this index can change it, not a fork of that")
        self._writer.check_in_place()
        try:
            return work(*arguments)
        except BaseException:
            with contextlib.suppress(Exception):  # The next change tries again.
                self.state.storage.partition.backend.drain()
                self._recover()
            raise

    def _recover(self) -> None:
        """A change that was stopped may have been committed all the same, or have left files behind."""
        if not self._is_closed and self._writer.process == os.getpid():
            self._writer.abandon()
            self._writer.check_in_place()
            self._catch_up()
            self._writer.sweep(self._saved.manifest.files)

    def _change[Outcome](self, prepare: Prepare[Outcome]) -> Outcome:
        state, outcome = prepare(self.state)
        if state is not self.state:
            self._adopt(folder_state.commit(self._writer, self._saved, state))
        return outcome

    def _fold(self, into_one: bool) -> None:
        self._adopt(folder_state.fold(self._writer, self._saved, self.state, into_one, calibrates=True))

    def compact(self) -> None:
        self._in_turn(self._writing, self._fold, True)

    def close(self) -> None:
        if self._writer.process == os.getpid():
            self._turns.take(self._close)

    def _wind_up(self) -> bytes:
        if self._saved.manifest.first_segments:
            self._fold(False)
        return b"" if self._writer.is_sealed else Summary.of(self.state).encoded()

    def _close(self) -> None:
        """Stores the calibration and a summary, to spare readers the work. Changes are on disk even if that fails."""
        if self._is_closed:
            return
        note = b""
        try:
            with contextlib.suppress(OSError, MemoryError):
                note = self._on_device(self._writing, self._wind_up)
        finally:
            self._is_closed = True
            self._writer.close(note)
