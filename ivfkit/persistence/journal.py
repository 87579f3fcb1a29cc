"""A folder's SQLite database: a manifest of its files, and then each change that has been made since."""

import contextlib
import errno
import secrets
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ivfkit.persistence.container import blaming, damage

NAME = "journal.sqlite"
_BUSY_SECONDS, _SECONDS_TO_SETTLE = 60, 2
_TABLES = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE records (number INTEGER PRIMARY KEY, body BLOB NOT NULL, checksum INTEGER NOT NULL, stamp INTEGER);
    CREATE TABLE extent (first INTEGER NOT NULL, last INTEGER NOT NULL, checksum INTEGER NOT NULL);
    INSERT INTO extent VALUES (0, 0, 0);
"""
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_TOOBIG)
_ERROR_NUMBERS = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_READONLY: errno.EACCES}


class Extent(NamedTuple):
    """The numbers of the manifest's record and of the last. They only rise."""

    first: int
    last: int
    stamp: int  # The last record's, drawn at random. A folder that is restored from a copy uses numbers again.


class Reading(NamedTuple):
    extent: Extent
    manifest: bytes
    changes: list[bytes]
    is_whole: bool  # Or only the changes after those that were known.


def _checksum(number: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(number.to_bytes(8, "little")))


def _code_of(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._plain_errors():
            self._database = sqlite3.connect(
                f"{path.as_uri()}?mode=rw",
                timeout=_BUSY_SECONDS,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )

    @classmethod
    def create(cls, path: Path, manifest: bytes) -> Extent:
        path.touch()
        with contextlib.closing(cls(path)) as journal:
            with journal._plain_errors():
                journal._database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_TABLES}")
            return journal.write(1, 1, manifest)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            with blaming(self._path):
                yield
        except sqlite3.Error as error:
            if _code_of(error) in _DAMAGE:
                raise damage(self._path, error) from error
            raise OSError(_ERROR_NUMBERS.get(_code_of(error), errno.EIO), str(error), str(self._path)) from error

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        with self._plain_errors(), self._database as database:
            database.execute(f"BEGIN {kind}")
            yield database

    def roll_back(self) -> None:
        with self._plain_errors():
            self._database.rollback()

    def read(self, known: Extent | None = None) -> Reading:
        """Every change; or if the journal still starts with a known extent, only those after that."""
        with self._transaction("DEFERRED") as database:

            def bodies(first: int, last: int) -> list[bytes]:
                query = "SELECT number, body, checksum FROM records WHERE number BETWEEN ? AND ? ORDER BY number"
                found = database.execute(query, (first, last)).fetchall()
                if len(found) != last + 1 - first or any(
                    checksum != _checksum(number, body) for number, (_, body, checksum) in enumerate(found, first)
                ):
                    raise ValueError("a record is missing, or its checksum does not match")
                return [body for _, body, _ in found]

            def stamp_of(number: int) -> int:
                found = database.execute("SELECT stamp FROM records WHERE number = ?", (number,)).fetchone()
                return int(found[0]) if found else -1

            ((first, last, checksum),) = database.execute("SELECT first, last, checksum FROM extent").fetchall()
            if checksum != _checksum(first, last.to_bytes(8, "little")):
                raise ValueError("a checksum does not match")
            known = known if known and known.stamp == stamp_of(known.last) else None
            (manifest,), changes = bodies(first, first), bodies(1 + (known.last if known else first), last)
            return Reading(Extent(first, last, stamp_of(last)), manifest, changes, known is None)

    def write(self, first: int, last: int, body: bytes) -> Extent:
        """The last record of an extent, which is on disk when this returns. A manifest replaces all before it."""
        stamp = secrets.randbits(63)
        with self._transaction("IMMEDIATE") as database:
            if first == last:
                database.execute("DELETE FROM records")
            database.execute("INSERT INTO records VALUES (?, ?, ?, ?)", (last, body, _checksum(last, body), stamp))
            checksum = _checksum(first, last.to_bytes(8, "little"))
            database.execute("UPDATE extent SET first = ?, last = ?, checksum = ?", (first, last, checksum))
        return Extent(first, last, stamp)

    def _switch_to(self, mode: str, seconds: float) -> bool:
        """SQLite does not wait for readers here."""
        deadline = time.monotonic() + seconds
        with self._plain_errors():
            self._database.rollback()
            while True:
                try:
                    return bool(self._database.execute(f"PRAGMA journal_mode = {mode}").fetchone() == (mode,))
                except sqlite3.OperationalError as error:
                    if _code_of(error) != sqlite3.SQLITE_BUSY:
                        raise
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.002)

    def start_writing(self) -> None:
        """A write-ahead log takes one sync for each change, and never makes a reader wait."""
        self._switch_to("wal", _BUSY_SECONDS)
        with self._plain_errors():
            self._database.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")

    def settle(self) -> bool:
        """Become one file again, which can be read where nothing may be written. Returns whether that was done."""
        with contextlib.suppress(OSError, ValueError):
            return self._switch_to("delete", _SECONDS_TO_SETTLE)
        return False

    def check_whole(self) -> None:
        with self._plain_errors():
            if (verdict := self._database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise ValueError(verdict)

    def close(self) -> None:
        self._database.close()
