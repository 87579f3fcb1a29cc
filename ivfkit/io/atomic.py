"""Replacing a file so that a failure at any point leaves the old one."""

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_ACCESS_LIST = "system.posix_acl_access"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, and rename. A link is followed.

    The owner and permissions are those of the old file, or of `like` if that is given.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    try:
        old = (like or target).stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    mode = old.st_mode & 0o777 | 0o600 if old else 0o666  # A private file stays so even where chmod is refused.
    try:
        with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _copy_access(like or target, old, stat.S_IMODE(old.st_mode), file.fileno())
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(target.parent)


def lock_file(path: Path, guarded: Path) -> Path:
    """Create `path` for those who may write `guarded`. It stays, so one of root's own would shut them out for good."""
    with contextlib.suppress(OSError):  # Mostly, one is there already, or there is nothing to guard yet.
        old = guarded.stat()
        with open(path, "xb") as file:
            _copy_access(guarded, old, old.st_mode & 0o666 | 0o600, file.fileno())
    return path


def _copy_access(source: Path, old: os.stat_result, mode: int, descriptor: int) -> None:
    """As much as this user and this file system allow. The owner goes last, since only an owner may set the rest."""
    if os.name != "posix":
        return
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    with contextlib.suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


def _sync(descriptor: int) -> None:
    """A file system may lack the means to sync. Any other error means that the data may be lost."""
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _if_supported():
        os.fsync(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync_folder(folder: Path) -> None:
    """Makes the rename last. It never raises: the file is replaced by now, and an error would say otherwise."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def start_syncing(file: BinaryIO, count: int) -> None:
    """Have the disk start on the last `count` bytes now, rather than all at once at the sync.

    On Linux this advice writes out dirty pages, and does not drop them.
    """
    if sys.platform == "linux" and count:
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)
