"""A range of an open file, with as few copies as its storage allows, and none under the GIL."""

from __future__ import annotations

import os
from contextlib import suppress

import numpy as np

from ckptfast.storage.base import ReadHandle
from ckptfast.storage.failures import guarded
from ckptfast.storage.mapped_file import map_range

_WORTH_MAPPING = 1 << 20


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
