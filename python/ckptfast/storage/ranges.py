"""A range of an open file, with as few copies as its storage allows, and none under the GIL."""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np

from ckptfast.storage.base import ReadHandle
from ckptfast.storage.failures import guarded

_WORTH_MAPPING = 1 << 20
_MADV_POPULATE_READ = 22
_madvise = ctypes.CDLL(None).madvise  # That of the mmap module keeps the GIL.
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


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
        skip = offset % mmap.PAGESIZE
        with suppress(OSError, ValueError):  # Reading it says better what is wrong.
            pages = mmap.mmap(fd, skip + size, access=mmap.ACCESS_READ, offset=offset - skip)
            pages.madvise(mmap.MADV_DONTFORK)
            address = np.frombuffer(pages, np.uint8).ctypes.data
            # Unlike a fault in the middle of a send, this reports a page that cannot be read.
            if _madvise(address, skip + size, _MADV_POPULATE_READ) == 0:
                as_writable: Any = _Pointer(address + skip, size, pages)  # torch has no other kind.
                return np.asarray(as_writable).data
    view = np.empty(size, np.uint8).data
    read_in_place(file, offset, view, timeout)
    return view


class _Pointer:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "u1"}
        self._owner = owner
