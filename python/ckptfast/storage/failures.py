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
    """``error``, met while trying to ``action`` (a verb) the file called ``name``."""
    code = error.errno or errno.EIO
    cause = error.strerror or str(error) or os.strerror(code)
    remedy = remedy or _REMEDIES.get(code, "Check the storage, then try again.")
    failure = StorageError(code, f"Cannot {action} {name}: {cause}. {remedy}")
    failure.file = str(name)
    return failure


def timed_out(action: str, name: object, timeout: float | None) -> StorageError:
    return StorageError(
        errno.ETIMEDOUT,
        f"Cannot {action} {name}: the storage made no progress for {timeout:g} s. "
        "Check that it is reachable, or raise timeout=.",
    )


def not_found(name: object) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(errno.ENOENT, f"{name} does not exist. Check the path.")


def is_a_folder(name: object) -> StorageError:
    return StorageError(
        errno.EISDIR,
        f"{name} is a folder, and a file cannot take its place. "
        "Name a file inside it, or remove it first.",
    )


def already_ended(name: object) -> StorageError:
    return StorageError(errno.EBADF, f"The save of {name} has already ended.")


def commit_unknown(name: object, cause: Exception) -> CommitUnknownError:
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
    """Make a blocking call under a deadline. ``discard`` releases a result that comes too late."""
    try:
        return waiting.start(call, discard).result(timeout)
    except waiting.DeadlineExceeded:
        raise timed_out(action, name, timeout) from None
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(error, action, name) from error


def clean_up(call: Callable[[], object], timeout: float | None) -> None:
    """Make a call whose failure changes nothing, waiting only briefly for it."""
    with suppress(Exception):
        waiting.start(call).result(min(waiting.bounded(timeout), CLEANUP_SECONDS))
