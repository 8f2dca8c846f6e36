"""Locks on a folder: the kernel's ``FileLock``, and a lease for storage that has no locks.

A lease is a claim file that its holder keeps rewriting. A contender publishes a claim beside the
lock's path and then looks for others, so of two that race at least one sees the other. A claim is
void once its process is known to have ended or, where that cannot be known, once it has stayed
unchanged for a whole lease. No clocks are compared.

A holder that was frozen or cut off may therefore have been replaced. Every commit and removal
calls ``confirm`` first, so that it stops changing the folder. Kernel locks can be lost too, and
join that check through ``watch``.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    StorageError,
    logger,
)
from ckptfast.runtime.threads import after_fork, start_thread
from ckptfast.storage.base import Location, ReplacedError
from ckptfast.storage.failures import CLEANUP_SECONDS, guarded
from ckptfast.storage.host import OWNER_PATTERN, Owner, mount_of, this_process
from ckptfast.storage.posix import UNSUPPORTED, Descriptor, ensure_folder

RENEW_SECONDS = 5.0
LEASE_SECONDS = 30.0
_TRUSTED_SHARE = 2 / 3  # of a lease; the rest is for requests already on their way

_CLAIM = re.compile(rf"(.*)\.({OWNER_PATTERN})\.[0-9a-f]{{8}}", re.DOTALL)

_watched: set[Lock] = set()
after_fork(_watched.clear)


class Lock(Protocol):
    def covers(self, path: str) -> bool:
        """Return whether this lock protects ``path``."""

    def confirm(self) -> None:
        """Raise ``CoordinationError`` if it is lost."""


def _held_error(lock: object, holder: str) -> CoordinationError:
    """Return the error for a lock that a live ``holder`` has."""
    return CoordinationError(
        f"{lock} is held by {holder}, which is still running. Stop it, or use another folder."
    )


def _lost_error(lock: object) -> CoordinationError:
    """Return the error for a lock whose file or folder is gone."""
    return CoordinationError(
        f"This process has lost the lock {lock}: it or its folder was moved or removed, or the "
        "file server dropped it. Another writer may be there now, so nothing more is changed in "
        "that folder. Close the Checkpointer that held the lock, or restart the job."
    )


@contextmanager
def hold_lease(lock: Location, *, movable: bool = False) -> Iterator[None]:
    """Hold a lease for a block.

    If the folder is ``movable``, each ``confirm`` looks for the claim.
    """
    lease, pid = _Lease(lock, movable), os.getpid()
    with watch(lease):
        try:
            lease.acquire()
            yield
        finally:
            if os.getpid() == pid:
                lease.release()


@contextmanager
def watch(lock: Lock) -> Iterator[None]:
    """Have the module's ``confirm`` check ``lock`` until the block ends."""
    try:
        _watched.add(lock)
        yield
    finally:
        _watched.discard(lock)


def confirm(path: str) -> None:
    """Raise ``CoordinationError`` if ``path`` is in a folder whose lock this process has lost."""
    for lock in list(_watched):
        if lock.covers(path):
            lock.confirm()


def is_inside(path: str, folder: str) -> bool:
    """Return whether ``path`` is below ``folder``, judging by their spelling alone."""
    return path.startswith(f"{folder.rstrip('/')}/")


def _is_ours(claim: Location) -> bool:
    """Return whether a claim file belongs to a lease that this process holds now."""
    return any(
        isinstance(lock, _Lease) and lock.claim.name == claim.name for lock in list(_watched)
    )


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # goes on while the machine is suspended


class _Lease:
    """One process's claim on a lock, which a thread rewrites every few seconds."""

    def __init__(self, lock: Location, movable: bool) -> None:
        self.claim = lock.parent / f"{lock.name}.{this_process()}.{secrets.token_hex(4)}"
        self._lock = lock
        self._movable = movable
        self._renewed = _now()
        self._acquired = self._lost = self._gone = False
        self._renewing = threading.Lock()
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(self) -> None:
        """Write the claim, and raise ``CoordinationError`` if another live process has one."""
        self._write_claim()
        # There are no new threads at exit. confirm() then renews as needed.
        self._renewer = start_thread("ckptfast-lease", self._keep_renewing)
        self._wait_out_other_claims()
        self._acquired = True

    def release(self) -> None:
        self._released.set()
        if self._renewer is not None:
            self._renewer.join(CLEANUP_SECONDS)
        with suppress(CheckpointError):
            self.claim.remove()

    def covers(self, path: str) -> bool:
        inside = is_inside(path, str(self._lock.parent))
        return self._acquired and inside and not _CLAIM.fullmatch(path)

    def confirm(self) -> None:
        if self._is_overdue():
            self._renew()
        elif self._movable:
            with self._renewing:
                self._check_folder_moved()
        if self._gone:
            raise _lost_error(self._lock)
        if self._lost:
            raise CoordinationError(
                "This process was paused or cut off for so long that another took over "
                f"{self._lock}. It will change nothing more in that folder. Restart it."
            )

    def _check_folder_moved(self) -> None:
        """Count the lease as lost if its claim has vanished, though it is too fresh to be taken."""
        if (
            self._movable
            and not self._lost
            and not self._is_overdue()
            and self.claim.kind() is None
        ):
            self._lost = self._gone = True

    def _is_overdue(self) -> bool:
        """Return whether the last renewal is so old that another process may soon take over."""
        return _now() - self._renewed > _TRUSTED_SHARE * LEASE_SECONDS

    def _keep_renewing(self) -> None:
        """Renew the claim every few seconds, until the lease is released or lost."""
        while not self._released.wait(RENEW_SECONDS) and not self._lost:
            try:
                self._renew()
                if self._released.is_set():  # and release() may have given up waiting
                    self.claim.remove()
            except CheckpointError as error:
                logger.warning("Cannot renew the lock %s: %s", self._lock, error)

    def _renew(self) -> None:
        """Rewrite the claim, or count the lease as lost if another process has taken over."""
        with self._renewing:
            self._check_folder_moved()
            if self._lost:
                return
            began = _now()
            # A successor removes our claim first, and has one of its own for as long as it runs.
            self._lost = self._is_overdue() and self.claim.kind() is None
            if not self._lost:
                self._write_claim()
                self._lost = self._acquired and self._is_overdue() and self._has_other_holder()
            if self._lost:
                logger.error("Another process has taken over the lock %s.", self._lock)
                self.claim.remove()
            else:
                self._renewed = began

    def _write_claim(self) -> None:
        """Write the claim with new random content, which shows others that its holder is alive."""
        self.claim.publish(secrets.token_hex(8).encode())

    def _has_other_holder(self) -> bool:
        """Return whether a process that is not known to be dead has a claim on the lock."""
        return any(owner.alive() is not False for _, owner in self._other_claims())

    def _other_claims(self) -> list[tuple[Location, Owner]]:
        """Return the other claim files on this lock, each with the process that wrote it."""
        folder = self._lock.parent
        matches = filter(None, map(_CLAIM.fullmatch, folder.children_like(self._lock.name)))
        return [
            (folder / match[0], Owner.parse(match[2]))
            for match in matches
            if match[1] == self._lock.name and match[0] != self.claim.name
        ]

    def _wait_out_other_claims(self) -> None:
        """Remove the claims of dead processes, and raise if any other's holder is alive.

        A claim from another host is watched for a whole lease, to see whether it is rewritten.
        """
        watched: dict[Location, bytes] = {}
        for claim, owner in self._other_claims():
            alive = _is_ours(claim) if owner == this_process() else owner.alive()
            if alive is False:
                with suppress(StorageError):  # void all the same, if it is not ours to delete
                    claim.remove()
            elif (content := _read_claim(claim)) is not None:
                if alive:
                    raise _held_error(self._lock, f"process {owner.pid}")
                watched[claim] = content
        if watched:
            message = "Waiting up to %g s to see whether the holder of %s is still running."
            logger.warning(message, LEASE_SECONDS, self._lock)
        expiry = _now() + LEASE_SECONDS
        while watched:
            time.sleep(RENEW_SECONDS / 5)
            expired = _now() >= expiry
            for claim, content in list(watched.items()):
                latest = _read_claim(claim)
                if latest not in (None, content):
                    raise _held_error(self._lock, "a process on another host")
                if latest is None or expired:
                    claim.remove()
                    del watched[claim]


def _read_claim(claim: Location) -> bytes | None:
    """Return a claim file's content, or ``None`` if it is gone."""
    try:
        return claim.read_bytes(64)
    except CheckpointNotFoundError:
        return None
    except ReplacedError:
        return _read_claim(claim)


# What I/O through a descriptor reports once the server has dropped its lock or its file.
_LOST = frozenset({errno.EIO, errno.ESTALE})
# A full disk says nothing against the lock, and must not stop the deletions that would free it.
_HARMLESS = UNSUPPORTED | {errno.ENOSPC, errno.EDQUOT}


class FileLock:
    """The kernel's lock on a file, which exists while it is held or after its holder is killed.

    The constructor takes the lock, or raises ``CoordinationError``. It and ``release`` block, so
    run them on a worker under a deadline.
    """

    def __init__(self, path: str, timeout: float | None) -> None:
        self._path = path
        self._timeout = timeout
        self._lost = False
        folder = os.path.realpath(os.path.dirname(path))
        self._mount = mount_of(folder, ensure_folder(folder).st_dev)
        while True:
            self._open()
            try:
                locked = self._file.lock(shared=not self._writable)
                if locked is False or (locked and not self._writable and self._file.is_shared()):
                    raise _held_error(path, "another writer")
                # Its last holder may have removed it between our open and our lock.
                if locked is None or (self._file.is_at(path) and not self._remove_foreign_file()):
                    break
            except BaseException:
                self._file.discard()
                raise
            self._file.discard()
        self.seen_everywhere = bool(locked) and self._mount.global_locks

    def covers(self, path: str) -> bool:
        return is_inside(path, os.path.dirname(self._path))

    def confirm(self) -> None:
        if not guarded(self._is_held, "confirm the lock", self._path, self._timeout):
            raise _lost_error(self._path)

    def release(self) -> None:
        """Remove the lock file if it is still ours, and unlock it."""
        if self._file.fd >= 0:  # closed already in a forked child
            with suppress(OSError):
                if self._is_held():  # or the file is a successor's
                    os.unlink(self._path)
            self._file.discard()

    def _open(self) -> None:
        """Open or create the lock file. It is opened read-only if it is another user's."""
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW  # it is written to
            self._file, self._writable = Descriptor(self._path, flags), True
        except PermissionError:
            if not os.path.lexists(self._path):
                raise
            # Another user's file. A read lock that nobody shares excludes as well as a write lock.
            try:
                self._file, self._writable = Descriptor(self._path, os.O_RDONLY), False
            except PermissionError as error:
                raise StorageError(
                    errno.EACCES,
                    f"Cannot read the lock {self._path} to see whether its holder still runs. "
                    "Delete it if no job is saving to that folder.",
                ) from error
        else:
            with suppress(OSError):  # whatever the umask, so that the next user can test the lock
                os.fchmod(self._file.fd, os.fstat(self._file.fd).st_mode & 0o777 | 0o444)

    def _remove_foreign_file(self) -> bool:
        """Remove the lock file if it is another user's, and return whether it was removed."""
        if self._writable:
            return False
        try:
            os.unlink(self._path)
        except PermissionError as error:
            if error.errno != errno.EPERM:
                raise
            return False
        return True

    def _is_held(self) -> bool:
        """Return whether the locked file is still at its path, and its server still honours the
        lock.
        """
        try:
            if self._lost or not self._file.is_at(self._path):
                self._lost = True
            elif self._writable and not self._mount.local:
                # Only I/O that reaches the server reveals a lost lock: "Lost locks" in fcntl(2).
                os.pwrite(self._file.fd, b"\n", 0)
                os.fdatasync(self._file.fd)
        except OSError as error:
            if error.errno in _LOST or isinstance(error, NotADirectoryError):
                self._lost = True
            elif error.errno not in _HARMLESS:
                raise
        return not self._lost
