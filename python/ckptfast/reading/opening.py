"""Finds the checkpoint that a path means, and opens it by its content."""

from __future__ import annotations

import difflib
import errno
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import IO, Any, TypeVar

from ckptfast.catalog.entries import RunEntry, State
from ckptfast.catalog.history import Wanted, check_wanted
from ckptfast.catalog.run import choose, read_run
from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    UnsupportedFormatError,
    naming,
    warn,
)
from ckptfast.format.container import Container, Role
from ckptfast.format.names import ROOT_NAME, RUN_NOTE_NAME, parse_shard_name, parse_step_name
from ckptfast.format.sniff import identify
from ckptfast.pipeline.inflight import wait_for_saves
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.sharded import ShardedCheckpoint
from ckptfast.reading.single import SingleCheckpoint
from ckptfast.storage import fileobj, locate
from ckptfast.storage.base import Location, ReadHandle, ReplacedError
from ckptfast.waiting import TIMEOUT, check_timeout

T = TypeVar("T")
PathOrFile = str | os.PathLike[str] | Location | IO[bytes]

_ATTEMPTS = 20


def with_checkpoint(
    path: PathOrFile,
    use: Callable[[Checkpoint], T],
    *,
    step: Wanted = None,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
) -> T:
    """Call ``use`` on the open checkpoint, and again if a writer replaces it meanwhile."""

    def attempt() -> T:
        checkpoint = open_checkpoint(
            path,
            step=step,
            timeout=timeout,
            storage_options=storage_options,
            allow_pickle=allow_pickle,
        )
        with closing(checkpoint), naming(checkpoint.name):
            return use(checkpoint)

    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except ReplacedError:
            continue
    return attempt()


def open_checkpoint(
    path: PathOrFile,
    *,
    step: Wanted = None,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
) -> Checkpoint:
    timeout, step = check_timeout(timeout), check_wanted(step)
    given: Any = path
    if fileobj.is_file_object(given):
        if step is not None:
            raise ValueError("step= chooses from the folder of a run, so it needs that path.")
        return open_file(fileobj.reader(given, timeout), None)
    location = locate(given, timeout=timeout, storage_options=storage_options)
    wait_for_saves(reading=location)
    if step is None:
        return _open_location(location, allow_pickle)
    return _open_entry(*choose(location, step), allow_pickle)


def _open_entry(entry: RunEntry, notes: list[str], allow_pickle: bool) -> Checkpoint:
    # What lacks only a shard still opens, for the tensors that the other shards hold.
    if entry.error is not None and entry.state is not State.STRANGER and entry.summary is None:
        raise entry.error
    for note in notes + entry.doubts():
        warn(note)
    try:
        return _open_location(entry.location, allow_pickle)
    except CheckpointNotFoundError:
        if entry.error is not None:
            raise entry.error from None
        raise ReplacedError(f"{entry.location} was pruned while it was being opened.") from None


def _open_location(location: Location, allow_pickle: bool) -> Checkpoint:
    kind = location.kind()
    if kind is None:
        raise _not_found(f"There is no checkpoint at {location}.", _near_misses(location))
    if kind == "file":
        return open_file(location.open(), location)
    if (location / ROOT_NAME).kind() == "file":
        return open_file((location / ROOT_NAME).open(), location / ROOT_NAME)
    if (run := read_run(location)).entries:
        return _open_entry(run.entries[-1], run.doubts(run.entries[-1]), allow_pickle)

    from ckptfast.reading.foreign import open_foreign_folder

    names = [name for name in run.names if not name.startswith(".")]
    if (foreign := open_foreign_folder(location, names, allow_pickle)) is not None:
        return foreign
    if any(map(parse_shard_name, names)):
        raise _not_found(
            f"{location} holds shards but no {ROOT_NAME}: no save to it was committed.", []
        )
    if RUN_NOTE_NAME in run.names:
        raise CheckpointNotFoundError(
            errno.ENOENT,
            f"No checkpoint has reached {location} yet. Its run saves to a local tier first, which "
            "`ckptfast ls` shows and Checkpointer.resume reads.",
        )
    inside = [location / name for name in sorted(names)[-50:]]
    raise _not_found(
        f"The folder {location} is not a checkpoint.", list(filter(_looks_right, inside))
    )


def open_file(handle: ReadHandle, location: Location | None) -> Checkpoint:
    """The checkpoint that a file is, or belongs to. It takes over ``handle``."""
    try:
        kind = identify(handle)
        if kind != "ckptfast":
            from ckptfast.reading.foreign import open_foreign

            return open_foreign(kind, handle, location)
        container = Container(handle)
        if container.role == Role.SINGLE:
            return SingleCheckpoint(container)
        if location is None:
            raise UnsupportedFormatError(
                f"{handle.name} is one file of a collective checkpoint. Give its folder's path."
            )
        if container.role == Role.ROOT:
            return ShardedCheckpoint(location.parent, container)
    except BaseException:
        handle.close()
        raise
    handle.close()
    return _open_owner(location, container.save_id)


def _open_owner(shard: Location, save_id: bytes) -> Checkpoint:
    """The checkpoint that a shard belongs to."""
    root = shard.parent / ROOT_NAME
    if root.kind() == "file":
        with closing(root.open()) as handle:
            owner = Container(handle)
        if owner.role == Role.ROOT and owner.save_id == save_id:
            return _open_location(root, allow_pickle=False)
    raise _not_found(
        f"{shard} is one shard of a collective save whose {ROOT_NAME} is not beside it.",
        [shard.parent] if root.kind() == "file" else [],
    )


def _looks_right(location: Location) -> bool:
    try:
        if location.kind() == "folder":
            return any(
                n == ROOT_NAME or parse_step_name(n) is not None for n in location.children()
            )
        with closing(location.open()) as handle:
            identify(handle)
    except CheckpointError:
        return False
    return True


def _near_misses(location: Location) -> list[Location]:
    parent, name = location.parent, location.name
    if parent.kind() == "file" or (parent / ROOT_NAME).kind() == "file":
        return [parent]
    names = [other for other in parent.children() if not other.startswith(".")]
    alike = [other for other in sorted(names) if other.split(".")[0] == name.split(".")[0]]
    close = alike[:3] or difflib.get_close_matches(name, names, cutoff=0.8)
    return list(filter(_looks_right, (parent / other for other in close)))


def _not_found(fact: str, candidates: list[Location]) -> CheckpointError:
    choices = " or ".join(map(str, candidates[-3:]))
    advice = f"Did you mean {choices}?" if choices else "Check the path."
    return CheckpointNotFoundError(errno.ENOENT, f"{fact} {advice}")
