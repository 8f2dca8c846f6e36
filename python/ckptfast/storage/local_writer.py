"""Writes a local file under a temporary name, and commits it: fsync, close, rename, fsync."""

from __future__ import annotations

import errno
import os
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from ckptfast.errors import StorageError, warn
from ckptfast.runtime import waiting
from ckptfast.runtime.threads import after_fork
from ckptfast.storage import locks, temporaries
from ckptfast.storage.base import WriteHandle
from ckptfast.storage.failures import already_ended, clean_up, commit_unknown, guarded, is_a_folder
from ckptfast.storage.posix import (
    UNSUPPORTED,
    Descriptor,
    make_folder,
    sync_ancestors,
    sync_file_system,
    sync_folder,
)
from ckptfast.storage.syncing import Syncer

# Dropping the last reference to a file frees its blocks, which from this size takes long enough
# to be worth doing after the caller has its answer.
_SLOW_TO_FREE = 16 << 20

_rename_locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
_rename_locks_guard = threading.Lock()
_freeing: list[waiting.Future[None]] = []


@after_fork
def _reset_in_child() -> None:
    global _rename_locks, _rename_locks_guard
    _rename_locks, _rename_locks_guard = weakref.WeakValueDictionary(), threading.Lock()
    _freeing.clear()


def create(
    path: str, expected_size: int, timeout: float | None, replace_link: bool = False
) -> LocalWriter:
    """Start a new file that will replace ``path`` when it is committed."""
    return open_writer(
        path, timeout, lambda: LocalWriter(path, expected_size, timeout, replace_link)
    )


def open_writer(path: str, timeout: float | None, make: Callable[[], LocalWriter]) -> LocalWriter:
    """Return the writer that ``make`` builds on a worker.

    Warn if another process saves ``path``.
    """
    locks.confirm(path)  # or a folder that was moved away would be made again
    writer = guarded(make, "save", path, timeout, LocalWriter.abort)
    if writer.contended:
        try:
            warn(
                f"Another process is also saving {path}. Each writes a whole checkpoint and the "
                "last to finish wins. Save from one rank only, or pass group= to save together."
            )
        except BaseException:
            writer.abort()
            raise
    return writer


class LocalWriter(WriteHandle):
    """A new local file under a temporary name.

    Its constructor and private methods block, so they run on a worker under a deadline.
    """

    def __init__(
        self, path: str, expected_size: int, timeout: float | None, replace_link: bool
    ) -> None:
        self.name = path
        self._timeout = timeout
        self._pid = os.getpid()
        self._state = threading.Lock()
        self._committing = self._abandoned = False
        self._renaming = False
        """Set once the path may change, and cleared only if it provably has not."""

        if replace_link and os.path.islink(path):
            parent, name = os.path.split(path)
            old, self._target = None, os.path.join(os.path.realpath(parent), name)
        else:
            old, self._target = _status_if_replaceable(path), os.path.realpath(path)
        folder = os.path.dirname(self._target)
        self._folder_status = make_folder(folder)
        temporaries.clear_dropped()
        _wait_for_space(folder, expected_size)
        mode = 0o666 if old is None else old.st_mode & 0o777 | 0o600
        self.temporary = temporaries.Temporary(self._target, mode, self._folder_status.st_dev, self)
        self.fd = self.temporary.file.fd
        if old is not None:
            with suppress(OSError):
                os.fchown(self.fd, -1, old.st_gid)
            with suppress(OSError):
                os.fchmod(self.fd, old.st_mode & 0o777)
        self.contended = temporaries.sweep_for(self._target, self.temporary.mount)

    def write(self, data: bytes | memoryview) -> None:
        self._check_open()
        rest = memoryview(bytes(data))  # a stuck worker must not hold the caller's buffer
        while rest:
            rest = rest[self._write_some(rest) :]

    def _write_some(self, data: memoryview) -> int:
        """Make one ``write`` system call, and return how many bytes it took."""

        def write() -> int:
            return os.write(self.temporary.file.fd, data)

        written = guarded(write, "write", self.name, self._timeout)
        if not written:
            raise StorageError(errno.EIO, f"Cannot write {self.name}: the storage takes no data.")
        return written

    def commit(self) -> None:
        self._check_open()
        try:
            guarded(self._commit, "save", self.name, self._timeout)
        except BaseException as error:
            with self._state:
                self._abandoned = True
                uncertain = self._renaming
            clean_up(self.temporary.unlink, self._timeout)  # a rename yet to happen now fails
            if uncertain and isinstance(error, Exception):
                raise commit_unknown(self.name, error) from error
            raise

    def abort(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._state:
            handled = self._committing or (self._abandoned and self.fd is None)
            self._abandoned = True
            self.fd = None
        if not handled:
            clean_up(self._discard, self._timeout)

    def _check_open(self) -> None:
        """Raise after a commit or an abort, and in a forked child."""
        if self._committing or self._abandoned or os.getpid() != self._pid:
            raise already_ended(self.name)

    def _discard(self) -> None:
        """Delete and close the temporary file."""
        self.temporary.unlink()
        self.temporary.release()

    def _commit(self) -> None:
        """Flush the file, rename it over the target and sync the folder, unless it was aborted."""
        with self._state:
            if self._abandoned:
                return
            self._committing = True  # from here on, only this worker closes the descriptors
            self.fd = None
        replaced = None
        try:
            written, folder = self._flush(), os.path.dirname(self._target)
            sync_ancestors(folder, self._folder_status)  # The flush has done most of its work.
            locks.confirm(self.name)  # only now, because the flush can take minutes
            replaced = self._open_replaced()
            # An earlier rename of this path, stuck and given up on, must not land after ours.
            with _rename_locks_guard:
                rename_lock = _rename_locks.setdefault(self._target, threading.Lock())
            with rename_lock:
                with self._state:
                    if self._abandoned:
                        raise InterruptedError
                    self._renaming = True
                self._rename(written)
            sync_folder(folder)
        except BaseException:
            self.temporary.unlink()
            raise
        finally:
            self.temporary.release()
            if replaced is not None:
                _freeing[:] = [waiting.start(replaced.discard)]

    def _flush(self) -> os.stat_result:
        """Make the file's data durable, close it, and return its status."""
        file = self.temporary.file
        try:
            os.fsync(file.fd)  # never twice: a second call succeeds though the data is lost
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            sync_file_system(file.fd)
        status = os.fstat(file.fd)
        file.close()
        return status

    def _open_replaced(self) -> Descriptor | None:
        """Open a large file that is about to be replaced, so that freeing it can be put off."""
        if self.temporary.mount.local:
            with suppress(OSError):
                if os.stat(self._target).st_size >= _SLOW_TO_FREE:
                    return Descriptor(self._target, os.O_PATH)
        return None

    def _rename(self, written: os.stat_result) -> None:
        """Rename the file over the target. After an error, work out whether it happened anyway."""
        try:
            os.replace(self.temporary.path, self._target)
        except OSError:
            # Over a network, a rename can take effect and still report an error.
            with suppress(FileNotFoundError):
                if os.path.samestat(written, os.stat(self._target)):
                    return
            if self.temporary.mount.local or os.path.lexists(self.temporary.path):
                self._renaming = False
            raise


def _status_if_replaceable(path: str) -> os.stat_result | None:
    """Return the status of the file at ``path``, if any. Raise if a save must not replace it."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise is_a_folder(path)
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(
            errno.EINVAL,
            f"Cannot save {path}: it is a device, pipe or socket. "
            "To stream into it, pass open(path, 'wb') instead of the path.",
        )
    if not status.st_mode & 0o222 and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    return status


def _wait_for_space(folder: str, expected_size: int) -> None:
    """If the disk is nearly full, wait until the last replaced file has been freed."""
    for call in list(_freeing):
        if not call.ended.wait(0):
            space = os.statvfs(folder)
            if space.f_bavail * space.f_frsize < 2 * expected_size:
                call.ended.wait(None)


def share_file(handle: WriteHandle, size: int, timeout: float) -> tuple[str, bool]:
    """Give a new file its size, so that other processes can fill it through ``SharedFile``.

    Return its temporary name, and whether its disk is this host's own.
    """
    assert isinstance(handle, LocalWriter)
    temporary = handle.temporary
    guarded(lambda: os.ftruncate(temporary.file.fd, size), "write", handle.name, timeout)
    return os.path.basename(temporary.path), temporary.mount.local


class SharedFile:
    """An unfinished file that several processes fill, each at its own offsets.

    The process that created it commits it, once all have closed it.
    """

    def __init__(self, path: str, name: str, timeout: float, *, checking: bool = False) -> None:
        """Open the file. With ``checking``, ``put`` compares with the file and writes nothing."""
        self._name, self._timeout, self._checking = name, timeout, checking
        flags = os.O_RDONLY if checking else os.O_WRONLY
        self._file = guarded(
            lambda: Descriptor(path, flags), "write", name, timeout, Descriptor.discard
        )
        self._syncer = Syncer(self._file, name, timeout)

    def put(self, data: memoryview, offsets: Sequence[int]) -> None:
        """Cut ``data`` into one equal piece for each offset, and write each piece there."""
        size = len(data) // len(offsets)
        move = self._compare if self._checking else self._write

        def run() -> None:
            for number, offset in enumerate(offsets):
                move(data[number * size : (number + 1) * size], offset)

        guarded(run, "write", self._name, self._timeout)
        # Pages that hold short pieces of several writers would go to the disk more than once.
        if len(offsets) == 1 and not self._checking:
            self._syncer.wrote(size)

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            if not (done := os.pwrite(self._file.fd, data, offset)):
                raise OSError(errno.EIO, "the storage takes no data")
            data, offset = data[done:], offset + done

    def _compare(self, data: memoryview, offset: int) -> None:
        """Raise ``StorageError`` unless the file holds ``data`` at ``offset``."""
        if os.pread(self._file.fd, len(data), offset) != bytes(data):
            raise StorageError(
                errno.EIO,
                f"Cannot write {self._name}: it does not hold what this rank wrote at byte "
                f"{offset}. Either a weight changed meanwhile, or this storage cannot take several "
                "writers of one file. Then use ckptfast.save, and `ckptfast convert` afterwards.",
            )

    def finish(self) -> None:
        """Make what was written durable, and close."""

        def flush() -> None:
            try:
                os.fsync(self._file.fd)
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
            self._file.close()

        if not self._checking:
            self._syncer.finish()
            guarded(flush, "save", self._name, self._timeout)

    def close(self) -> None:
        clean_up(self._file.discard, self._timeout)
