"""Binary file objects as places to save to and load from. They stay open and the caller's."""

from __future__ import annotations

import errno
import io
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckptfast.errors import StorageError
from ckptfast.runtime import waiting
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage.base import ReadHandle, WriteHandle, byte_view
from ckptfast.storage.failures import clean_up, guarded, timed_out
from ckptfast.storage.local import LocalReader
from ckptfast.storage.urls import without_credentials

T = TypeVar("T")

_STEP = 4 << 20
_SPOOLED_IN_MEMORY = 64 << 20
_POLL_SECONDS = 0.002
# These seek backwards by decompressing again from the start.
_SLOW_SEEKERS = frozenset({"bz2", "compression", "gzip", "lzma", "zipfile"})


def is_file_object(value: object) -> bool:
    """Return whether ``value`` is something to read or write, as opposed to a path."""
    if isinstance(value, str | bytes | os.PathLike) and not isinstance(value, io.IOBase):
        return False
    return any(hasattr(value, method) for method in ("read", "write"))


def writer(file: Any, timeout: float | None = TIMEOUT) -> WriteHandle:
    """Return a handle that writes from the file's position. It is neither atomic nor synced."""
    return _Writer(_Stream(file, timeout, "write"))


def reader(file: Any, timeout: float | None = TIMEOUT) -> ReadHandle:
    """Return a handle on the bytes from the file's position to its end.

    Closing the handle leaves the position at the end.
    """
    stream = _Stream(file, timeout, "read")
    span = stream.call(lambda: _seekable_span(file))
    if span is None:
        return _spool(stream)
    start, end = span
    if start == 0 and type(getattr(file, "raw", file)) is io.FileIO:
        with suppress(OSError):
            return stream.call(lambda: _reopen(stream))
    return _Reader(stream, start, end)


class _Stream:
    """A file object, checked to be open and binary, whose calls are made under a timeout."""

    def __init__(self, file: Any, timeout: float | None, action: str) -> None:
        name = getattr(file, "name", None)
        self.name = (
            without_credentials(name) if isinstance(name, str) else f"<{type(file).__name__}>"
        )
        self.file, self.timeout, self._action = file, timeout, action
        mode = "'wb'" if action == "write" else "'rb'"
        if isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
            raise TypeError(
                f"Cannot {action} {self.name}: it is open in text mode, and a checkpoint is "
                f"binary. Open it with mode {mode}, or use io.BytesIO."
            )
        # Only real files are asked: a subclass of IOBase that just defines read() inherits a "no".
        real = isinstance(getattr(file, "raw", file), io.FileIO)
        if (
            getattr(file, "closed", False) is True
            or not hasattr(file, action)
            or (real and not (file.writable() if action == "write" else file.readable()))
        ):
            raise StorageError(
                errno.EBADF,
                f"Cannot {action} {self.name}: it is closed, or not open for that. "
                f"Open it with mode {mode}.",
            )

    def call(self, call: Callable[[], T]) -> T:
        """Run a call that uses the file, under the timeout unless the file is a ``BytesIO``."""
        if type(self.file) is io.BytesIO:
            return call()
        return guarded(call, self._action, self.name, self.timeout)

    def when_ready(self, call: Callable[[], T | None]) -> T:
        """Repeat ``call`` while a non-blocking file answers ``None``."""
        expiry = time.monotonic() + waiting.bounded(self.timeout)
        while (result := self.call(call)) is None:
            if time.monotonic() > expiry:
                raise timed_out(self._action, self.name, self.timeout)
            time.sleep(_POLL_SECONDS)
        return result

    def read(self, size: int) -> bytes:
        """Return up to ``size`` bytes, or none at the end of the file."""
        data: bytes = self.when_ready(lambda: self.file.read(size))
        if isinstance(data, str):
            raise TypeError(f"Cannot read {self.name}: it gives text. Open it with mode 'rb'.")
        return data


class _Writer(WriteHandle):
    """Writes to a caller's file object, which may take only part of each write."""

    def __init__(self, stream: _Stream) -> None:
        self.name = stream.name
        self._stream = stream

    def write(self, data: bytes | memoryview) -> None:
        if type(self._stream.file) is io.BytesIO:
            self._stream.file.write(data)
            return
        whole = bytes(data)  # the file may keep what it is given
        done, step = 0, _STEP
        while done < len(whole):
            written = self._write_some(whole[done : done + step])
            done += written
            step = min(_STEP, 2 * written)  # so that short writes do not copy the rest each time

    def _write_some(self, data: bytes) -> int:
        """Write as much of ``data`` as the file takes at once, and return that count."""
        file = self._stream.file

        def write() -> int | None:
            try:
                count = file.write(data)
            except BlockingIOError as error:
                return getattr(error, "characters_written", 0) or None
            if isinstance(count, int) and not isinstance(count, bool):
                return count if count > 0 else None
            # None means "try later" from a raw file, and "all of it" from a simple wrapper.
            return None if isinstance(file, io.RawIOBase) and _is_nonblocking(file) else len(data)

        return self._stream.when_ready(write)

    def commit(self) -> None:
        def flush() -> bool | None:
            try:
                self._stream.file.flush()
            except BlockingIOError:
                return None
            return True

        if hasattr(self._stream.file, "flush"):
            self._stream.when_ready(flush)

    def abort(self) -> None:
        """What was written stays. It has no footer, so it cannot be taken for a checkpoint."""


class _Reader(ReadHandle):
    """Reads a range of a seekable file object. With ``owned``, closing it closes the file."""

    def __init__(self, stream: _Stream, start: int, end: int, *, owned: bool = False) -> None:
        self.name = stream.name
        self.size = max(0, end - start)
        self._stream, self._start, self._owned = stream, start, owned
        self._position = threading.Lock()
        self._closed = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        done = 0
        with self._position, byte_view(buffer) as view:
            if self._closed:
                raise StorageError(errno.EBADF, f"Cannot read {self.name}: an earlier read failed.")
            self._closed = True  # stays so if a call is left running, and may yet move the file
            self._stream.call(lambda: self._stream.file.seek(self._start + offset))
            while done < view.nbytes:
                data = self._stream.read(min(view.nbytes - done, _STEP))
                if not data:
                    break
                view[done : done + len(data)] = data
                done += len(data)
            self._closed = False
        if done < buffer.nbytes:
            raise StorageError(
                errno.EIO, f"Cannot read {self.name}: it ends at byte {offset + done}."
            )

    def close(self) -> None:
        file = self._stream.file
        if self._owned:
            clean_up(file.close, self._stream.timeout)
        elif not self._closed:
            clean_up(lambda: file.seek(self._start + self.size), self._stream.timeout)
        self._closed = True


def _is_nonblocking(file: io.RawIOBase) -> bool:
    try:
        return not os.get_blocking(file.fileno())
    except OSError:
        return True  # no descriptor to ask, so the documented meaning holds


def _seekable_span(file: Any) -> tuple[int, int] | None:
    """Return the file's position and its end, or ``None`` if it cannot seek cheaply."""
    if type(file).__module__.partition(".")[0] in _SLOW_SEEKERS:
        return None
    try:
        if hasattr(file, "seekable") and not file.seekable():
            return None
        start = file.tell()
        file.seek(0, os.SEEK_END)
    except (AttributeError, OSError, NotImplementedError, TypeError, ValueError):
        return None
    return start, file.tell()


def _reopen(stream: _Stream) -> ReadHandle:
    """Open a real file again with our own descriptor, for the native engine to read in parallel."""
    fd = stream.file.fileno()
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    stream.file.flush()
    return LocalReader(f"/proc/self/fd/{fd}", stream.name, stream.timeout)


def _spool(stream: _Stream) -> ReadHandle:
    """Copy a stream to where it can be read out of order: a checkpoint's index is at its end."""
    copy = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
    try:
        spooled = _Stream(copy, stream.timeout, "write")
        spooled.name = f"a copy of {stream.name} in {tempfile.gettempdir()}"
        sink = _Writer(spooled)
        while data := stream.read(_STEP):
            sink.write(data)
        sink.commit()
        handle = _Reader(spooled, 0, copy.tell(), owned=True)
    except BaseException:
        clean_up(copy.close, stream.timeout)
        raise
    handle.name = stream.name
    return handle
