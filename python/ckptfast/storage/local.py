"""Paths on this machine's disks and mounts."""

from __future__ import annotations

import errno
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, TypeVar

from ckptfast.errors import StorageError
from ckptfast.storage import local_writer, locks, temporaries
from ckptfast.storage.base import Location, ReadHandle, ReplacedError, WriteHandle, byte_view
from ckptfast.storage.failures import clean_up, guarded, in_one_trip, not_found
from ckptfast.storage.host import mount_of
from ckptfast.storage.locks import FileLock
from ckptfast.storage.posix import UNSUPPORTED, Descriptor, ensure_folder, sync_folder

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_LINKS = UNSUPPORTED | {errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EIO}  # EIO is rclone's.
_READ_STEP = 8 << 20
_HEAD, _TAIL = 4 << 10, 64 << 10


class LocalLocation(Location):
    """An absolute path on a mounted file system. Each call on it runs under the timeout."""

    has_links = True

    def __init__(self, path: str, timeout: float | None) -> None:
        self._path = path
        self._timeout = timeout

    def __str__(self) -> str:
        return self._path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalLocation) and other._path == self._path

    __hash__ = Location.__hash__

    def _at(self, path: str) -> LocalLocation:
        """Return the location of another path, with this one's settings."""
        return LocalLocation(path, self._timeout)

    def __truediv__(self, name: str) -> LocalLocation:
        return self._at(os.path.join(self._path, name))

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def parent(self) -> LocalLocation:
        return self._at(os.path.dirname(self._path))

    @property
    def identity(self) -> str:
        return self._guarded("resolve", lambda: os.path.realpath(self._path))

    def kind(self) -> Literal["file", "folder"] | None:
        def look() -> Literal["file", "folder"] | None:
            try:
                return "folder" if stat.S_ISDIR(os.stat(self._path).st_mode) else "file"
            except _ABSENT:
                return None

        return self._guarded("look at", look)

    def children(self) -> list[str]:
        def names() -> list[str]:
            try:
                return sorted(os.listdir(self._path))
            except _ABSENT:
                return []

        return self._guarded("list", names)

    def in_one_trip(
        self, read: Callable[[], T], on_progress: Callable[[], object] = lambda: None
    ) -> T:
        return in_one_trip(read, self._path, on_progress)

    def is_link(self) -> bool:
        return self._guarded("look at", lambda: os.path.islink(self._path))

    def followed(self) -> Location:
        return self._at(self.identity) if self.is_link() else self

    def rename_link(self, name: str) -> None:
        locks.confirm(self._path)
        self._guarded("rename", lambda: os.rename(self._path, str(self.parent / name)))
        self.parent.sync()

    def hard_link(self, source: Location) -> bool:
        def link() -> bool:
            ensure_folder(os.path.dirname(self._path))
            try:
                temporaries.link_over(str(source), self._path)
            except OSError as error:
                if error.errno not in _NO_LINKS:
                    raise
                return False
            return True

        return self._guarded("link", link)

    def open(self) -> ReadHandle:
        return self._guarded(
            "open", lambda: LocalReader(self._path, self._path, self._timeout), LocalReader.close
        )

    def create(self, expected_size: int = 0, *, replace_link: bool = False) -> WriteHandle:
        return local_writer.create(self._path, expected_size, self._timeout, replace_link)

    def remove(self) -> None:
        def delete() -> None:
            try:
                is_folder = stat.S_ISDIR(os.lstat(self._path).st_mode)
                (os.rmdir if is_folder else os.unlink)(self._path)
            except OSError as error:
                if not isinstance(error, (*_ABSENT, FileExistsError)) and (
                    error.errno != errno.ENOTEMPTY
                ):
                    raise

        locks.confirm(self._path)
        self._guarded("remove", delete)

    def sweep(self) -> None:
        def sweep() -> None:
            folder = os.path.realpath(self._path)
            with suppress(*_ABSENT):
                temporaries.sweep(folder, mount_of(folder, os.stat(folder).st_dev))

        locks.confirm(os.path.join(self._path, ""))
        self._guarded("sweep", sweep)

    def sync(self) -> None:
        def sync() -> None:
            with suppress(*_ABSENT):
                sync_folder(self._path)

        self._guarded("sync", sync)

    @contextmanager
    def lock(self) -> Iterator[None]:
        locks.confirm(str(self.parent))  # which is made if it is missing
        held = self._guarded("lock", lambda: FileLock(self._path, self._timeout), FileLock.release)
        try:
            with (
                locks.watch(held) if held.seen_everywhere else locks.hold_lease(self, movable=True)
            ):
                yield
        finally:
            clean_up(held.release, self._timeout)

    def _guarded(
        self, action: str, call: Callable[[], T], discard: Callable[[T], object] | None = None
    ) -> T:
        return guarded(call, action, self._path, self._timeout, discard)


def _require_there(path: str, name: str) -> None:
    """Raise if ``path`` has been removed, since ``pages.py`` may then reuse the opened file."""
    try:
        os.stat(path)
    except _ABSENT:
        raise not_found(name) from None


class LocalReader(ReadHandle):
    """An open regular file. Its constructor blocks, so run it on a worker under a deadline.

    It reads both ends at once, where every format has its index, to spare two trips to a worker.
    """

    def __init__(self, path: str, name: str, timeout: float | None) -> None:
        self.name = name
        self._timeout = timeout
        try:
            file = Descriptor(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
        except _ABSENT:
            raise not_found(name) from None
        except BlockingIOError:
            _require_there(path, name)
            raise
        try:
            _require_there(path, name)
            status = os.fstat(fd := file.fd)
            if stat.S_ISDIR(status.st_mode):
                raise StorageError(errno.EISDIR, f"Cannot read {name}: it is a folder.")
            if not stat.S_ISREG(status.st_mode):
                raise StorageError(
                    errno.EINVAL,
                    f"Cannot read {name}: it is a device or pipe. "
                    "To stream from it, pass open(path, 'rb') instead of the path.",
                )
            os.set_blocking(fd, True)
            tail = max(0, status.st_size - _TAIL)
            self._ends: dict[int, bytes] = {}
            with suppress(OSError):  # The read that needs these bytes will report it.
                for offset, size in {0: _HEAD, tail: status.st_size - tail}.items():
                    self._ends[offset] = os.pread(fd, size, offset)
        except BaseException:
            file.discard()
            raise
        self._close = weakref.finalize(self, file.discard)  # in case Ctrl-C skips ``close``
        self._close.atexit = False
        self.fd = fd
        self.size = status.st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done = 0
        with byte_view(buffer) as view:
            while done < view.nbytes:
                # Into a buffer of the worker's own, which it may still fill after a timeout.
                data = self._read_some(offset + done, min(view.nbytes - done, _READ_STEP))
                view[done : done + len(data)] = data
                done += len(data)

    def read(self, offset: int, size: int) -> bytes:
        if 0 < size <= _READ_STEP and len(data := self._read_some(offset, size)) == size:
            return data
        return super().read(offset, size)

    def _read_some(self, offset: int, size: int) -> bytes:
        """Return between one and ``size`` bytes from ``offset``, or raise."""
        fd = -1 if self.fd is None else self.fd
        for start, data in self._ends.items():
            if start <= offset and offset + size <= start + len(data):
                return data[offset - start : offset - start + size]

        def read() -> bytes:
            try:
                data = os.pread(fd, size, offset)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
                raise ReplacedError(f"{self.name} was replaced while being read.") from error
            if data:
                return data
            if offset < self.size:
                raise ReplacedError(f"{self.name} was cut short while being read.")
            raise OSError(errno.EIO, f"it ends before byte {offset}")

        return guarded(read, "read", self.name, self._timeout)

    def close(self) -> None:
        fd, self.fd, self._ends = self.fd, None, {}
        if fd is not None:
            clean_up(self._close, self._timeout)
