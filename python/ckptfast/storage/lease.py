"""A lock for storage that has none, made of files that their holders keep rewriting.

A contender publishes a claim beside the lock's path and then looks for others, so of two that
race at least one sees the other. A claim is void once its process is known to have ended or,
where that cannot be known, once it has stayed unchanged for a whole lease. No clocks are compared.
"""

from __future__ import annotations

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptfast.errors import CheckpointError, CheckpointNotFoundError, CoordinationError
from ckptfast.storage.base import Location, ReplacedError
from ckptfast.storage.failures import CLEANUP_SECONDS
from ckptfast.storage.owners import OWNER_PATTERN, Owner, this_process

RENEW_SECONDS = 5.0
LEASE_SECONDS = 30.0

_log = logging.getLogger("ckptfast")
_claimed_here: set[str] = set()


def taken(lock: object, holder: str) -> CoordinationError:
    return CoordinationError(
        f"{lock} is held by {holder}, which is still running. Stop it, or use another folder."
    )


@contextmanager
def hold(lock: Location) -> Iterator[None]:
    me = this_process()
    claim = lock.parent / f"{lock.name}.{me}.{secrets.token_hex(4)}"
    released = threading.Event()
    renewer = threading.Thread(
        target=_keep_renewing, args=(claim, released), name="ckptfast-lease", daemon=True
    )
    _claimed_here.add(claim.name)
    try:
        _renew(claim)
        renewer.start()
        _outlast_others(lock, claim)
        yield
    finally:
        if os.getpid() == me.pid:
            _claimed_here.discard(claim.name)
            released.set()
            if renewer.is_alive():
                renewer.join(CLEANUP_SECONDS)
            with suppress(CheckpointError):
                claim.remove()


def _outlast_others(lock: Location, mine: Location) -> None:
    pattern = re.compile(rf"{re.escape(lock.name)}\.({OWNER_PATTERN})\.[0-9a-f]{{8}}")
    watched: dict[Location, bytes] = {}
    for match in filter(None, map(pattern.fullmatch, lock.parent.children())):
        claim, owner = lock.parent / match[0], Owner.parse(match[1])
        if claim == mine:
            continue
        alive = owner.alive()
        if owner == this_process():
            alive = claim.name in _claimed_here  # if not, it could not be removed on release
        if alive is False:
            claim.remove()
        elif (content := _read(claim)) is not None:
            if alive:
                raise taken(lock, f"process {owner.pid}")
            watched[claim] = content
    if watched:
        _log.warning("Waiting up to %g s to see if the holder of %s is alive.", LEASE_SECONDS, lock)
    expiry = time.monotonic() + LEASE_SECONDS
    while watched:
        expired = time.monotonic() >= expiry
        for claim, content in list(watched.items()):
            now = _read(claim)
            if now not in (None, content):
                raise taken(lock, "a process on another host")
            if now is None or expired:
                claim.remove()
                del watched[claim]
        if watched:
            time.sleep(RENEW_SECONDS / 5)


def _keep_renewing(claim: Location, released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        try:
            if claim.kind() is None and not released.is_set():
                _log.error(
                    "The lock %s was taken over or deleted; another process may be writing to "
                    "this folder too.",
                    claim,
                )
            _renew(claim)
            if released.is_set():
                claim.remove()
        except CheckpointError as error:
            _log.warning("Cannot renew the lock %s: %s", claim, error)


def _renew(claim: Location) -> None:
    writer = claim.create()
    try:
        writer.write(secrets.token_hex(8).encode())
        writer.commit()
    finally:
        writer.abort()


def _read(claim: Location) -> bytes | None:
    try:
        reader = claim.open()
        try:
            return reader.read(0, min(reader.size, 64))
        finally:
            reader.close()
    except CheckpointNotFoundError:
        return None
    except ReplacedError:
        return _read(claim)
