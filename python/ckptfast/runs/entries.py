"""What one thing that is named as a step of a run really is.

People copy, link, rename, archive and delete in run folders, so a name proves nothing.
"""

from __future__ import annotations

import enum
import errno
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Literal

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
    corrupt,
)
from ckptfast.format.container import Container, Role, damaged
from ckptfast.format.names import ROOT_NAME, backup_link_name, shard_name, step_name
from ckptfast.format.schema import Summary
from ckptfast.format.sniff import identify
from ckptfast.records import Problem
from ckptfast.runs.intents import intent_covers
from ckptfast.runs.order import Commit
from ckptfast.runs.references import first_missing_base
from ckptfast.runs.step_folder import first_foreign_name, is_claimed
from ckptfast.storage.base import Location, ReadHandle, ReplacedError

_LOOKS = 20

Shape = Literal["file", "folder", "rootless"]
"""What a listing has shown at the place of a step. Knowing it spares requests."""


class State(enum.Enum):
    WHOLE = "whole"
    """As far as its summary shows. Only reading all of it finds damage in a tensor."""
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"
    """It may be whole: another user's, archived, too new, or behind a link that leads nowhere."""
    UNFINISHED = "leftover"
    """What its writer marked as its own, and has no root: a save or a deletion that is under way,
    or the shards of a pruned step that later ones still need."""
    FOREIGN = "stranger"


@dataclass(frozen=True)
class RunEntry:
    """Unless it is whole or a leftover, ``error`` says why not."""

    location: Location
    step: int
    """The number in its name."""
    state: State
    summary: Summary | None = None
    stored_bytes: int = 0
    """Of the files that its own save wrote."""
    error: CheckpointError | None = None
    version_tag: str | None = None
    """That of the file from which ``summary`` was read."""
    is_partial_copy: bool = False
    """Shards with no root and no mark. They may be all that is left of a checkpoint."""

    @property
    def saved_step(self) -> int:
        """It differs from ``step`` if someone has renamed the checkpoint."""
        saved = self.summary.step if self.summary else None
        return self.step if saved is None else saved

    def name_warnings(self) -> list[str]:
        """A warning, if its name and its content disagree."""
        message = (
            f"{self.location} is named as step {self.step}, but was saved at step "
            f"{self.saved_step}, and holds the state of that step."
        )
        return [message] * (self.saved_step != self.step)

    @property
    def commit(self) -> Commit:
        summary = self.summary
        assert summary is not None
        sequence = summary.sequence if self.saved_step == self.step else None
        return Commit(
            self.step, sequence, summary.finite, summary.run_id, summary.metrics, summary.partial
        )


def find_entry(
    run: Location, step: int, thorough: bool = False, shape: Shape = "file"
) -> RunEntry | None:
    """The entry of a step, or the link that stands for it until its replacement is committed."""
    entry = read_entry(run / step_name(step), step, thorough, shape)
    if (entry is None or entry.state is State.UNFINISHED) and (
        run / backup_link_name(step)
    ).is_link():
        return read_entry(run / backup_link_name(step), step, thorough)
    return entry


def read_entry(
    place: Location, step: int, thorough: bool = False, shape: Shape = "file"
) -> RunEntry | None:
    """``None`` if nothing is there. ``thorough`` also looks whether every shard is."""
    try:
        for _ in range(_LOOKS - 1):
            with suppress(ReplacedError):  # A writer is at work on it.
                return _look(place, step, thorough, shape)
            shape = "file"
        return _look(place, step, thorough)
    except CheckpointError as error:
        if isinstance(error, StorageError) and error.errno == errno.ETIMEDOUT:
            raise  # That is about the storage, and not about this entry.
        state = State.DAMAGED if isinstance(error, CorruptCheckpointError) else State.UNREADABLE
        return RunEntry(place, step, state, error=error)


def _open(place: Location) -> ReadHandle | None:
    try:
        return place.open()
    except CheckpointNotFoundError:
        if place.is_link():
            raise StorageError(
                errno.ENOENT,
                f"{place} is a symbolic link to something that is not there. Mount or put back "
                "what it leads to, or remove the link.",
            ) from None
    except StorageError as error:
        if error.errno != errno.EISDIR:
            raise
    return None


def _look(place: Location, step: int, thorough: bool, shape: Shape = "file") -> RunEntry | None:
    handle, role = _open(place) if shape == "file" else None, Role.SINGLE
    if handle is None and shape != "rootless":
        handle, role = _open(place / ROOT_NAME), Role.ROOT
    if handle is None:
        return _without_root(place, step)
    with closing(handle):
        try:
            file = Container(handle)
        except CorruptCheckpointError:
            if (what := _other_format(handle)) is None:
                raise
            return stranger(place, step, what)
    if file.role != role:
        return stranger(place, step, f"{handle.name} is not the file that belongs at that place.")
    size = handle.size + file.summary.shard_bytes
    entry = RunEntry(place, step, State.WHOLE, file.summary, size, version_tag=handle.version_tag)
    return _with_shards_checked(entry, file) if thorough and role == Role.ROOT else entry


def _other_format(handle: ReadHandle) -> str | None:
    """What a file is, if it is not a damaged one of ours."""
    try:
        kind = identify(handle)
    except CorruptCheckpointError:
        return None
    except UnsupportedFormatError as error:
        return str(error)
    return None if kind == "ckptfast" else f"{handle.name} is a {kind} file."


def stranger(place: Location, step: int, what: str) -> RunEntry:
    error = UnsupportedFormatError(
        f"{what} It is named like a checkpoint of a ckptfast run, so move it elsewhere. If it is "
        "another tool's checkpoint, `ckptfast convert` can then write it back under this name."
    )
    return RunEntry(place, step, State.FOREIGN, error=error)


def _with_shards_checked(entry: RunEntry, root: Container) -> RunEntry:
    names = set(entry.location.children())
    shards = (shard_name(root.save_id, rank) for rank in range(root.summary.world_size))
    if (rank := next((n for n, name in enumerate(shards) if name not in names), None)) is not None:
        place = entry.location / shard_name(root.save_id, rank)
        error = damaged(str(place), f"this shard, of rank {rank}, is missing")
    elif (missing := first_missing_base(entry.location, root.summary, names)) is not None:
        error = missing
    else:
        return entry
    again = _look(entry.location, entry.step, thorough=False)
    if again is None or again.summary != entry.summary:
        raise ReplacedError(f"{entry.location} keeps changing while it is looked at.")
    return replace(entry, state=State.DAMAGED, error=error)


def _without_root(place: Location, step: int) -> RunEntry | None:
    names = place.children()
    if not names and place.kind() is None:
        return None
    if (name := first_foreign_name(names)) is not None:
        return stranger(place, step, f"{place} is a folder with other files, such as {name!r}.")
    is_ours = ROOT_NAME not in names and not place.is_link()
    if is_ours and (is_claimed(names) or intent_covers(place.parent, step, names)):
        return RunEntry(place, step, State.UNFINISHED)
    if ROOT_NAME in names or place.kind() != "folder" or place.children() != names:
        raise ReplacedError(f"{place} keeps changing while it is looked at.")
    cause = f"it has no {ROOT_NAME}, as when a copy of it is not finished"
    error = corrupt(
        f"{place} is incomplete: {cause}. Finish the copy, or move the folder away.",
        Problem(file=str(place), cause=cause),
    )
    return RunEntry(place, step, State.DAMAGED, error=error, is_partial_copy=bool(names))
