"""Makes a folder that only this user can enter, even in a shared place such as /dev/shm."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ckptfast.storage.posix import ensure_folder


def make_private(path: str) -> None:
    """Create the folder at the absolute ``path`` if it is missing, and give it mode 0700.

    It raises ``ValueError`` if another user owns, shares or may have planted the folder. It may
    block, and raises ``OSError`` if the storage fails.
    """
    folder = _follow(Path(path), 0o700)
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


def _follow(path: Path, mode: int) -> Path:
    """Resolve ``path`` one name at a time. If it is missing, it is made with ``mode``."""
    if path == path.parent:
        return path
    parent = _follow(path.parent, 0o755)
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
        return _follow(parent / path.readlink(), mode)
    if not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return path


def _is_foreign(path: Path) -> bool:
    try:
        return path.lstat().st_uid not in (0, os.geteuid())
    except FileNotFoundError:  # Another rank has just removed a file of its own.
        return False
