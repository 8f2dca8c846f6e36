"""A folder on this node that, on tmpfs, writes new files over the pages of removed ones.

New pages must be allocated, cleared and mapped, which takes several times as long as filling them.
So a large file that is removed becomes a *spare*, and the next file of about its size takes it.
Each process keeps open and mapped the files that it wrote. That makes them unfit for any other
process, so each rank gets its own back.
"""

from __future__ import annotations

import fcntl
import os
import secrets
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from ckptfast.runtime.threads import after_fork
from ckptfast.storage import local_writer, locks
from ckptfast.storage.base import Location, Mapped, WriteHandle, byte_view
from ckptfast.storage.failures import clean_up, guarded
from ckptfast.storage.host import mount_of
from ckptfast.storage.local import LocalLocation
from ckptfast.storage.local_writer import LocalWriter
from ckptfast.storage.posix import Descriptor, make_private
from ckptfast.storage.temporaries import Temporary
from ckptfast.storage.zero_copy import MappedFile

T = TypeVar("T")

SPARE_FOLDER = ".spare"
_LARGE = 1 << 20
_MAX_SPARE_RATIO = 2
"""A spare may be this many times as large as the file that takes it."""

_all: weakref.WeakSet[Pages] = weakref.WeakSet()


@after_fork
def _forget_in_child() -> None:
    for pages in _all:
        pages._kept.clear()


class Pages:
    """A local folder whose ``folder`` location reuses the memory of removed files on tmpfs.

    It is safe to use from several threads, and from several processes that each make their own.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._spare_folder = os.path.join(path, SPARE_FOLDER)
        self._kept: dict[int, MappedFile] = {}
        """The files that this process has committed, by inode."""
        self.folder: Location = _PagedLocation(path, self)
        _all.add(self)

    def in_memory(self) -> bool:
        """Return whether the folder, which must exist, is on tmpfs or ramfs."""
        return self._guarded("look at", self._in_memory)

    def spare_bytes(self) -> int:
        """Return the total size of the removed files that are kept for reuse."""
        return self._guarded("list", lambda: sum(s.st_size for s in self._spares().values()))

    def drop_spares(self) -> None:
        """Delete the removed files that are kept for reuse, which frees their memory."""

        def drop() -> None:
            for path in self._spares():
                with suppress(FileNotFoundError):
                    os.unlink(path)
            with suppress(OSError):
                os.rmdir(self._spare_folder)
            self._close_deleted()

        self._guarded("clear", drop)

    def close(self) -> None:
        """Release this process's mappings and descriptors."""
        clean_up(self._kept.clear, self._timeout)

    def _guarded(self, action: str, call: Callable[[], T]) -> T:
        return guarded(call, action, self._path, self._timeout)

    # The rest blocks, and raises ``OSError``.

    def _in_memory(self) -> bool:
        folder = os.path.realpath(self._path)
        return mount_of(folder, os.stat(folder).st_dev).in_memory

    def _free_bytes(self) -> int:
        space = os.statvfs(self._path)
        if space.f_blocks == 0 and self._in_memory():  # ramfs, or tmpfs without a limit
            return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return space.f_bavail * space.f_frsize

    def _spares(self) -> dict[str, os.stat_result]:
        """Return the status of each spare file, by path."""
        found = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self._spare_folder):
                path = os.path.join(self._spare_folder, name)
                with suppress(FileNotFoundError):
                    if stat.S_ISREG((status := os.lstat(path)).st_mode):
                        found[path] = status
        return found

    def _close_deleted(self) -> None:
        """Close the kept files that have been deleted, so that their memory is freed."""
        for inode, file in self._kept.copy().items():
            if file.status().st_nlink == 0:
                self._kept.pop(inode, None)

    def _keep_as_spare(self, path: str) -> bool:
        """Move a large file on tmpfs among the spares, and return whether it was moved."""
        try:
            status = os.lstat(path)
            is_worth_it = stat.S_ISREG(status.st_mode) and status.st_size >= _LARGE
            if not (is_worth_it and status.st_nlink == 1 and self._in_memory()):
                return False
            with suppress(FileExistsError):
                os.mkdir(self._spare_folder)
            os.rename(path, os.path.join(self._spare_folder, secrets.token_hex(8)))
        except OSError:
            return False
        return True

    def _take_spare(self, size: int, adopt: Callable[[str], None]) -> MappedFile | None:
        """Have ``adopt`` move away the best unused spare for ``size`` bytes, and return it, if any.

        Other spares are deleted if the new file would otherwise have no room.
        """

        def preference(path: str) -> tuple[bool, int]:
            return spares[path].st_ino not in self._kept, abs(spares[path].st_size - size)

        with suppress(OSError), self._lock_spares():
            spares, taken, lacking = self._spares(), None, size
            for path in sorted(spares, key=preference):
                status = spares[path]
                if status.st_size <= _MAX_SPARE_RATIO * size and (
                    file := self._open_if_unused(path, status)
                ):
                    with suppress(FileNotFoundError):  # It was dropped this moment.
                        adopt(path)
                        self._kept.pop(status.st_ino, None)
                        taken, lacking = file, size - spares.pop(path).st_size
                        break
            with suppress(OSError):
                for path, status in spares.items():  # Spares must never be why a file has no room.
                    if lacking > self._free_bytes() and self._open_if_unused(path, status):
                        os.unlink(path)
                        self._kept.pop(status.st_ino, None)
            return taken
        return None

    def _open_if_unused(self, path: str, status: os.stat_result) -> MappedFile | None:
        """Return a spare, open, if no process has it open or mapped. Otherwise return ``None``."""
        try:
            file = self._kept.get(status.st_ino) or MappedFile(path)
            return file if file.is_unused() else None
        except BlockingIOError:
            return None
        except OSError:  # It can never be proved unused, so it only takes room.
            with suppress(OSError):
                os.unlink(path)
            self._kept.pop(status.st_ino, None)
            return None

    @contextmanager
    def _lock_spares(self) -> Iterator[None]:
        """Lock the spares' folder, since a rank that looks at one makes it seem in use."""
        folder = Descriptor(self._spare_folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder.fd, fcntl.LOCK_EX)
            yield
        finally:
            folder.discard()


class _PagedLocation(LocalLocation):
    """A path in a ``Pages`` folder.

    Its new files take spares, and its removed ones become spares.
    """

    def __init__(self, path: str, pages: Pages) -> None:
        super().__init__(path, pages._timeout)
        self._pages = pages

    def _at(self, path: str) -> LocalLocation:
        is_inside = os.path.join(path, "").startswith(os.path.join(self._pages._path, ""))
        return _PagedLocation(path, self._pages) if is_inside else super()._at(path)

    def create(self, expected_size: int = 0, *, replace_link: bool = False) -> WriteHandle:
        return local_writer.open_writer(
            self._path,
            self._timeout,
            lambda: _PagedWriter(self._path, expected_size, replace_link, self._pages),
        )

    def remove(self) -> None:
        locks.confirm(self._path)
        if not self._guarded("remove", lambda: self._pages._keep_as_spare(self._path)):
            super().remove()


class _PagedWriter(LocalWriter):
    """Writes a large file through a mapping.

    It picks a spare on first use, when the size is known.
    """

    def __init__(self, path: str, expected_size: int, replace_link: bool, pages: Pages) -> None:
        pages._close_deleted()
        if not os.path.isdir(pages._path):  # It was deleted, and must not come back open to all.
            make_private(pages._path)
        super().__init__(path, expected_size, pages._timeout, replace_link)
        self.in_memory = self.temporary.mount.in_memory
        self._pages, self._expected_size = pages, expected_size
        self._begun = False
        self._file: MappedFile | None = None
        self._view: memoryview | None = None
        self._written: int | None = None
        """How many bytes ``write`` has had, if that is what fills a mapped file."""

    def map_memory(self, likely_size: int) -> Mapped | None:
        most = max(likely_size, self._expected_size)
        view = self._map(likely_size, most + most // 64 + _LARGE)  # With room for a manifest.
        return None if view is None or self._file is None else Mapped(view, self._file.ready)

    def reserve(self, size: int) -> memoryview | None:
        """Map and allocate the whole file, for the caller to fill in place of ``write``."""
        view = self._map(size, size)
        if view is not None:
            self._allocate(size)
        return view

    def write(self, data: bytes | memoryview) -> None:
        if not self._begun and self._map(self._expected_size, self._expected_size) is not None:
            self._written = 0
        if self._written is None or self._view is None:
            return super().write(data)
        self._check_open()
        with byte_view(data) as view:
            start, stop = self._written, self._written + view.nbytes
            if stop <= len(self._view):
                self._allocate(stop)
                self._view[start:stop] = view
            else:
                os.lseek(self.temporary.file.fd, start, os.SEEK_SET)
                super().write(view)
        self._written = stop

    def _allocate(self, size: int) -> None:
        """Allocate the first ``size`` bytes, so that a full tmpfs raises and sends no SIGBUS."""
        file = self._file
        if file is not None and size > file.ready:
            guarded(lambda: file.allocate(size), "write", self.name, self._timeout)

    def _map(self, likely_size: int, size: int) -> memoryview | None:
        """Map ``size`` bytes of a spare or the new file.

        After ``None``, the file is plain and empty.
        """
        self._check_open()
        if self._begun:
            raise RuntimeError(f"{self.name} is being written already.")
        self._begun = True

        def begin() -> None:
            file = self._pages._take_spare(likely_size, self._switch_to_spare) if is_large else None
            self._file = file or MappedFile(self.temporary.path)
            self._view = self._file.view(size)
            if self._view is None:
                self._file = None
                os.ftruncate(self.temporary.file.fd, 0)

        is_large = likely_size >= _LARGE
        if self.in_memory and size > 0 and max(likely_size, self._expected_size) >= _LARGE:
            guarded(begin, "write", self.name, self._timeout)
        return self._view

    def _switch_to_spare(self, spare: str) -> None:
        """Make the file at ``spare`` this writer's temporary, in place of the empty one."""
        status = os.fstat(self.temporary.file.fd)
        adopted = Temporary(self._target, 0, status.st_dev, self, source=spare)
        with suppress(OSError):
            os.fchmod(adopted.file.fd, stat.S_IMODE(status.st_mode))
        with self._state:
            unwanted = adopted
            if not self._abandoned:
                unwanted, self.temporary, self.fd = self.temporary, adopted, adopted.file.fd
        unwanted.unlink()
        unwanted.release()

    def _flush(self) -> os.stat_result:
        if self._written is not None:
            os.ftruncate(self.temporary.file.fd, self._written)
        status = super()._flush()
        file, view, self._file, self._view = self._file, self._view, None, None
        if file is not None and view is not None:
            if self._written is None:
                file.ready = min(len(view), status.st_size)
            if status.st_size >= _LARGE:
                self._pages._kept[status.st_ino] = file
        return status

    def _discard(self) -> None:
        super()._discard()
        file, self._file, self._view = self._file, None, None
        if file is not None:
            file.close()
