"""Turns what the operating system reports, or fails to report in time, into ckptfast's errors."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CommitUnknownError,
    StorageError,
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
        "Check that it is reachable, or raise timeout=.",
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
        waiting.start(call).result(min(waiting.bounded(timeout), CLEANUP_SECONDS))
