"""Descriptors, and durable or private folders. All of it may block, and raises ``OSError``."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

from ckptfast.runtime.threads import after_fork

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP})

# One byte far past any data, because locks on SMB are mandatory and would stop our own writes.
_LOCKED_BYTE = 1 << 62
_REMEMBERED_FOLDERS = 1024

_open: set[Descriptor] = set()
_durable: dict[str, int] = {}


class Descriptor:
    """An open file that a forked child does not keep.

    A ``DataLoader`` worker can outlive its parent. It must not hold the parent's locks, nor the
    disk space of files deleted since.
    """

    def __init__(self, path: str, flags: int, mode: int = 0o666) -> None:
        self.fd = os.open(path, flags | os.O_CLOEXEC, mode)
        self._locked = False
        _open.add(self)

    def lock(self, *, shared: bool = False) -> bool | None:
        """Try to lock the file: ``False`` if someone holds it, ``None`` if the mount has no locks.

        The lock belongs to this descriptor, so it excludes other threads too, and closing another
        descriptor of the file does not drop it.
        """
        try:
            self._set_lock(fcntl.F_RDLCK if shared else fcntl.F_WRLCK)
        except OSError as error:
            return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
        self._locked = True
        return True

    def is_shared(self) -> bool:
        """Return whether another descriptor holds a lock on the file too."""
        answer = fcntl.fcntl(self.fd, fcntl.F_OFD_GETLK, _lock_request(fcntl.F_WRLCK))
        return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)

    def is_at(self, path: str) -> bool:
        """Return whether ``path`` still names this open file."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        """Close it, once. The descriptor is gone even if this raises."""
        try:
            _open.remove(self)
        except KeyError:
            return
        if self._locked:
            with suppress(OSError):  # a child forked a moment ago may not have let go yet
                self._set_lock(fcntl.F_UNLCK)
        fd, self.fd = self.fd, -1
        os.close(fd)

    def discard(self) -> None:
        """Close the file, ignoring any error."""
        with suppress(OSError):
            self.close()

    def _set_lock(self, kind: int) -> None:
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _lock_request(kind))


def _lock_request(kind: int) -> bytes:
    """Return the ``struct flock`` of this kind for the one byte that all our locks cover."""
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, _LOCKED_BYTE, 1, 0)


@after_fork
def _close_in_child() -> None:
    """Close every ``Descriptor`` in a forked child, leaving the parent's locks in place."""
    for descriptor in list(_open):
        descriptor._locked = False  # unlocking would release the parent's lock
        descriptor.discard()


def sync_file_system(fd: int) -> None:
    """Write out all that the kernel holds for the mount of ``fd``, for one that has no fsync."""
    if ctypes.CDLL(None, use_errno=True).syncfs(fd):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def sync_folder(path: str) -> None:
    """Make the folder's entries durable, where the mount and its permissions allow."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
    except PermissionError:
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED and error.errno not in (errno.EBADF, errno.EROFS):
            raise
    finally:
        with suppress(OSError):
            os.close(fd)


def make_folder(path: str) -> os.stat_result:
    """Create the resolved ``path`` and its ancestors where they are missing. Return its status."""
    try:
        return os.stat(path)
    except FileNotFoundError:
        _durable.pop(path, None)
        make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        return os.stat(path)


def sync_ancestors(path: str, status: os.stat_result) -> None:
    """Make sure that a power cut will not take away the folder ``path``, which has this status.

    A folder that exists may be seconds old, made by the caller or by another rank. So the first
    use of any folder syncs its ancestors, whoever made them.
    """
    if _durable.get(path) != status.st_ino:
        parent = os.path.dirname(path)
        if parent != path and (above := os.stat(parent)).st_dev == status.st_dev:
            sync_ancestors(parent, above)
            sync_folder(parent)
        if len(_durable) >= _REMEMBERED_FOLDERS:
            _durable.clear()
        _durable[path] = status.st_ino


def ensure_folder(path: str) -> os.stat_result:
    """Make the resolved ``path`` a folder that a power cut will not take away."""
    sync_ancestors(path, status := make_folder(path))
    return status


def make_private(path: str) -> None:
    """Create the folder at the absolute ``path`` if it is missing, and give it mode 0700.

    It raises ``ValueError`` if another user owns, shares or may have planted the folder. It may
    block, and raises ``OSError`` if the storage fails.
    """
    folder = _resolve_safely(Path(path), 0o700)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise ValueError(f"{folder} belongs to another user (uid {status.st_uid})")
    if status.st_mode & 0o077:
        # Changing the mode of a folder such as /tmp would lock its other users out.
        is_public = status.st_mode & stat.S_ISVTX or folder == folder.parent
        if is_public or any(map(_is_foreign, folder.iterdir())):
            raise ValueError(f"{folder} is shared with other users")
        folder.chmod(0o700)
        if folder.stat().st_mode & 0o077:
            raise OSError(errno.ENOTSUP, "its file system cannot keep other users out")
    ensure_folder(str(folder))


def _resolve_safely(path: Path, mode: int) -> Path:
    """Resolve ``path`` name by name, creating what is missing, the last folder with ``mode``.

    Raise ``ValueError`` at an entry that another user put in a world-writable folder.
    """
    if path == path.parent:
        return path
    parent = _resolve_safely(path.parent, 0o755)
    if path.name == "..":
        return parent.parent
    path = parent / path.name
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            path.mkdir(mode)
    if parent.stat().st_mode & stat.S_IWOTH and _is_foreign(path):
        raise ValueError(f"{path} was put there by another user (uid {path.lstat().st_uid})")
    if path.is_symlink():
        with suppress(FileNotFoundError):
            path.stat()  # It raises if the links form a loop.
        return _resolve_safely(parent / path.readlink(), mode)
    if not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return path


def _is_foreign(path: Path) -> bool:
    """Return whether ``path`` belongs to neither this user nor root."""
    try:
        return path.lstat().st_uid not in (0, os.geteuid())
    except FileNotFoundError:  # Another rank has just removed a file of its own.
        return False
