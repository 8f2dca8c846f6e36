"""Keeps the many files of an open checkpoint behind a bounded number of descriptors."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptfast.storage.base import ReadHandle, ReplacedError

OPEN_AT_ONCE = 64


class OpenFiles:
    """Closes the least recently used file, and opens it again when it is next wanted."""

    def __init__(self) -> None:
        self._open: OrderedDict[_PooledHandle, ReadHandle] = OrderedDict()
        self._busy: list[_PooledHandle] = []
        self._lock = threading.Lock()

    def add(self, handle: ReadHandle, reopen: Callable[[], ReadHandle]) -> ReadHandle:
        """Take over ``handle``, and return one that calls ``reopen`` if it had to be closed."""
        file = _PooledHandle(self, handle, reopen)
        with self.use(file, handle):
            return file

    @contextmanager
    def use(self, file: _PooledHandle, handle: ReadHandle | None = None) -> Iterator[ReadHandle]:
        """Yield the real handle of ``file``, reopened if necessary, and keep it open meanwhile."""
        spare: list[ReadHandle] = []
        with self._lock:
            self._busy.append(file)
            handle = self._open.get(file, handle)
        try:
            if handle is None:
                handle = file.reopen()
                if handle.version() != file.first_version:
                    handle.close()
                    raise ReplacedError(f"{file.name} was replaced while it was being read.")
            with self._lock:
                if self._open.setdefault(file, handle) is not handle:  # Another thread was faster.
                    spare.append(handle)
                    handle = self._open[file]
                self._open.move_to_end(file)
                if (surplus := len(self._open) - OPEN_AT_ONCE) > 0:
                    idle = [other for other in self._open if other not in self._busy]
                    spare += map(self._open.pop, idle[:surplus])
            for other in spare:
                other.close()
            yield handle
        finally:
            with self._lock:
                self._busy.remove(file)

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()


class _PooledHandle(ReadHandle):
    """A file of ``OpenFiles``. Its ``fd`` is valid until ``OPEN_AT_ONCE`` others have been used."""

    def __init__(self, files: OpenFiles, first: ReadHandle, reopen: Callable[[], ReadHandle]):
        self._files, self.reopen, self.first_version = files, reopen, first.version()
        self.name, self.size, self.remote = first.name, first.size, first.remote

    @property
    def fd(self) -> int | None:  # type: ignore[override]
        with self._files.use(self) as handle:
            return handle.fd

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._files.use(self) as handle:
            handle.read_into(offset, buffer)

    def close(self) -> None:
        """Do nothing, since ``OpenFiles`` closes its files together."""
