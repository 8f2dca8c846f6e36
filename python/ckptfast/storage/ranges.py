"""Reads and writes open files with as few copies as their storage allows, and little of the GIL."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

import numpy as np

from ckptfast.storage.base import ReadHandle, WriteHandle
from ckptfast.storage.failures import guarded
from ckptfast.storage.mapped_file import map_range
from ckptfast.storage.posix import UNSUPPORTED

_WORTH_MAPPING = 1 << 20
_COPY_STEP = 2 << 20
_SYNC_STEP = 256 << 20


def read_in_place(file: ReadHandle, offset: int, view: memoryview, timeout: float) -> None:
    """Like ``read_into``, except that after a timeout ``view`` may still be written to."""
    done = 0
    if (fd := file.fd) is not None:
        done = guarded(lambda: os.preadv(fd, [view], offset), "read", file.name, timeout)
    if done < len(view):
        file.read_into(offset + done, view[done:])  # It reads the rest, or says why it cannot.


def borrow_range(file: ReadHandle, offset: int, size: int, timeout: float) -> memoryview:
    """Those bytes, for a system call to read. They may be the file's own pages: never write them.

    It may block for as long as the disk does.
    """
    if size >= _WORTH_MAPPING and (fd := file.fd) is not None:
        with suppress(OSError):  # Reading it says better what is wrong.
            return map_range(fd, offset, size)
    view = np.empty(size, np.uint8).data
    read_in_place(file, offset, view, timeout)
    return view


class Appender:
    """In place of ``file.write``. After a timeout, the data may still be read."""

    def __init__(self, file: WriteHandle, timeout: float) -> None:
        self._file, self._timeout = file, timeout
        self._size = self._synced = 0

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        if (fd := self._file.fd) is None:
            for start in range(0, len(view), _COPY_STEP):
                self._file.write(view[start : start + _COPY_STEP])
        else:
            guarded(lambda: self._write(fd, view), "write", self._file.name, self._timeout)

    def _write(self, fd: int, view: memoryview) -> None:
        while view and self._file.fd == fd:  # Once it is aborted, the number may be another file's.
            if not (written := os.pwrite(fd, view, self._size)):
                raise OSError(errno.EIO, "the storage takes no data")
            view, self._size = view[written:], self._size + written
        if self._file.fd != fd or self._size < _COPY_STEP:
            return
        try:
            if self._size - self._synced >= _SYNC_STEP:  # Or the commit could outlast its timeout.
                os.fdatasync(fd)
                self._synced = self._size
            # This starts writing back what is dirty, and frees what is not.
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
