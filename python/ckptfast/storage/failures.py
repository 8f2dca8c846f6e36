"""Turns what the operating system reports, or fails to report in time, into ckptfast's errors."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CommitUnknownError,
    StorageError,
    option,
)
from ckptfast.runtime import waiting

T = TypeVar("T")

WRITE_FAILURES = StorageError, CommitUnknownError
"""What putting a file in place raises when the storage fails."""

# How long cleaning up may hold a caller who already has an error to raise. It goes on afterwards.
CLEANUP_SECONDS = 5.0

_REMEDIES = {
    errno.ENOSPC: "Free some space, or save somewhere else.",
    errno.EDQUOT: "Free some of your quota, or save somewhere else.",
    errno.EACCES: "Check the permissions of the file and its folder.",
    errno.EPERM: "Check the permissions of the file and its folder.",
    errno.EROFS: "Save to a writable file system.",
    errno.ENOTDIR: "Part of the path is a file; choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ELOOP: "Fix the symbolic links in the path.",
    errno.EMFILE: "Close some files, or raise the limit with 'ulimit -n'.",
    errno.EFBIG: "Raise the file size limit, or save to another file system.",
    errno.EBUSY: "If the file itself is mounted into a container, mount its folder instead.",
}


def storage_error(
    error: OSError, action: str, name: object, remedy: str | None = None
) -> StorageError:
    """Turn an ``OSError`` into a ``StorageError``: "Cannot <action> <name>", cause and remedy."""
    code = error.errno or errno.EIO
    cause = error.strerror or str(error) or os.strerror(code)
    remedy = remedy or _REMEDIES.get(code, "Check the storage, then try again.")
    failure = StorageError(code, f"Cannot {action} {name}: {cause}. {remedy}")
    failure.file = str(name)
    return failure


def timed_out(action: str, name: object, timeout: float | None) -> StorageError:
    """Return the error for storage that made no progress for ``timeout`` seconds."""
    return StorageError(
        errno.ETIMEDOUT,
        f"Cannot {action} {name}: the storage made no progress for {timeout:g} s. "
        f"Check that it is reachable, or raise {option('timeout')}.",
    )


def not_found(name: object) -> CheckpointNotFoundError:
    """Return the error for a file that does not exist."""
    return CheckpointNotFoundError(errno.ENOENT, f"{name} does not exist. Check the path.")


def is_a_folder(name: object) -> StorageError:
    """Return the error for saving a file where a folder is."""
    return StorageError(
        errno.EISDIR,
        f"{name} is a folder, and a file cannot take its place. "
        "Name a file inside it, or remove it first.",
    )


def already_ended(name: object) -> StorageError:
    """Return the error for using a write handle after its commit or abort."""
    return StorageError(errno.EBADF, f"The save of {name} has already ended.")


def commit_unknown(name: object, cause: Exception) -> CommitUnknownError:
    """Return the error for a commit that may or may not have taken effect."""
    return CommitUnknownError(
        f"{name} holds the old checkpoint or the new one, whole, but the storage failed before "
        f"confirming which. Save again. The cause: {getattr(cause, 'strerror', None) or cause}"
    )


def guarded(
    call: Callable[[], T],
    action: str,
    name: object,
    timeout: float | None,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Run a blocking call on a worker, and raise a timeout or ``OSError`` as a ``StorageError``.

    The error says "Cannot <action> <name>". ``discard`` releases a result that comes too late.
    """
    try:
        if (trip := _this_thread.trip) is not None:
            return trip.run(call, action, name, timeout, discard)
        return waiting.start(call, discard).result(timeout)
    except waiting.DeadlineExceeded:
        raise timed_out(action, name, timeout) from None
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(error, action, name) from error


def clean_up(call: Callable[[], object], timeout: float | None) -> None:
    """Run a blocking call on a worker, wait only briefly for it, and ignore its failure."""
    with suppress(Exception):
        if (trip := _this_thread.trip) is not None:
            trip.run(call, "read", trip.name, timeout)
        else:
            waiting.start(call).result(min(waiting.bounded(timeout), CLEANUP_SECONDS))


class _Trip:
    """The blocking calls of one ``in_one_trip``. Its worker makes them, and its caller watches."""

    def __init__(self, name: object, on_progress: Callable[[], object]) -> None:
        self.name, self._on_progress = name, on_progress
        self.is_abandoned = False
        self._current: tuple[str, object, float | None, float] | None = None
        self._has_moved = False

    def run(
        self,
        call: Callable[[], T],
        action: str,
        name: object,
        timeout: float | None,
        discard: Callable[[T], object] | None = None,
    ) -> T:
        """On the worker: make a call, and raise if the caller has gone."""
        outer = self._current  # Calls nest.
        self._current = action, name, timeout, time.monotonic() + waiting.bounded(timeout)
        try:
            value = call()
        finally:
            self._current, self._has_moved = outer, True
        if not self.is_abandoned:
            return value
        if discard is not None:
            discard(value)
        raise StorageError(errno.ETIMEDOUT, f"Nobody waits to {action} {name} any more.")

    def watch(self) -> None:
        """On the caller's thread: report progress, or raise if the worker's call is overdue."""
        if self._has_moved:
            self._has_moved = False
            self._on_progress()
        if (current := self._current) is not None and time.monotonic() > current[3]:
            raise timed_out(*current[:3])


class _ThisThread(threading.local):
    trip: _Trip | None = None


_this_thread = _ThisThread()


def in_one_trip(read: Callable[[], T], name: object, on_progress: Callable[[], object]) -> T:
    """Run ``read`` on a worker, where its blocking calls need no further worker each.

    Each still has its own timeout. After one, or Ctrl-C, ``read`` is left behind, so it must change
    nothing. ``on_progress`` is called on this thread while its calls keep ending.
    """
    if _this_thread.trip is not None:
        return read()
    trip = _Trip(name, on_progress)

    def travel() -> T:
        try:
            _this_thread.trip = trip
            return read()
        finally:
            _this_thread.trip = None

    try:
        return waiting.start(travel).result(None, trip.watch)
    finally:
        trip.is_abandoned = True
