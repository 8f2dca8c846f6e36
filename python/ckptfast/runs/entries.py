"""Finds out what a file or folder that is named as a step of a run really is.

People copy, link, rename, archive and delete in run folders, so a name proves nothing.
"""

from __future__ import annotations

import enum
import errno
from contextlib import closing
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
from ckptfast.runs.order import Commit
from ckptfast.runs.references import first_missing_base
from ckptfast.runs.step_folder import first_foreign_name, intent_covers, is_claimed
from ckptfast.storage.base import Location, ReadHandle, ReplacedError, retry_if_replaced

_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.ENOMEDIUM, errno.ENOENT)
"""Those of a step that is another user's, archived, or a link to nothing."""

Shape = Literal["file", "folder", "rootless"]
"""What a listing has shown at the place of a step. Knowing it spares requests."""


class State(enum.Enum):
    """The states of a step. The values are the words that the commands print."""

    WHOLE = "whole"
    """As far as its summary shows. Only reading all of it finds damage in a tensor."""
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"
    """It may be whole: another user's, archived, too new, or behind a link that leads nowhere."""
    UNFINISHED = "leftover"
    """It has no root, and its writer has marked it as its own: a save or a deletion that is under
    way, or the shards of a pruned step that later ones still need."""
    FOREIGN = "stranger"
    """Something other than a checkpoint of ckptfast's, such as a ``torch.save`` file."""


@dataclass(frozen=True)
class RunEntry:
    """One step of a run. Unless it is whole or unfinished, ``error`` says what is wrong."""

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
    """Whether it has shards, but no root and no intent file, as during a copy by hand."""

    @property
    def saved_step(self) -> int:
        """The step at which it was saved. That is not ``step`` if someone has renamed it."""
        saved = self.summary.step if self.summary else None
        return self.step if saved is None else saved

    def name_warnings(self) -> list[str]:
        """Return a warning if its name and its content disagree on the step, and else none."""
        message = (
            f"{self.location} is named as step {self.step}, but was saved at step "
            f"{self.saved_step}, and holds the state of that step."
        )
        return [message] * (self.saved_step != self.step)

    @property
    def commit(self) -> Commit:
        """Its place in the run. A renamed one has no sequence number, so it is never pruned."""
        assert self.summary is not None
        commit = Commit.of(self.summary)
        if self.summary.step == self.step:
            return commit
        sequence = commit.sequence if self.summary.step is None else None
        return replace(commit, step=self.step, sequence=sequence)

    def is_folder(self) -> bool:
        """Return whether it is a folder of shards, and not a single file."""
        if self.summary is not None:
            return bool(self.summary.shard_bytes)
        return self.state is State.UNFINISHED or self.location.kind() == "folder"

    @property
    def may_refer(self) -> bool:
        """Whether it needs shards in the folders of other steps, or cannot be read to tell."""
        if self.summary is None:
            return self.state in (State.DAMAGED, State.UNREADABLE)
        return any(base.step is not None for base in self.summary.bases)

    @property
    def may_become_readable(self) -> bool:
        """Whether the storage failed to read it, for a reason that may well pass."""
        return isinstance(self.error, StorageError) and self.error.errno not in _LASTING_ERRORS


def find_entry(
    run: Location, step: int, thorough: bool = False, shape: Shape = "file"
) -> RunEntry | None:
    """Read a step of a run, or the backup link that stands for it while it is being replaced."""
    entry = read_entry(run / step_name(step), step, thorough, shape)
    if (entry is None or entry.state is State.UNFINISHED) and (
        run / backup_link_name(step)
    ).is_link():
        return read_entry(run / backup_link_name(step), step, thorough)
    return entry


def read_entry(
    place: Location, step: int, thorough: bool = False, shape: Shape = "file"
) -> RunEntry | None:
    """Read the summary at ``place``, or return ``None`` if nothing is there.

    With ``thorough``, a checkpoint that lacks a shard or a base counts as damaged.
    """
    shapes = iter([shape])  # Once a writer is at work on it, the listing is out of date.
    try:
        return retry_if_replaced(lambda: _read_once(place, step, thorough, next(shapes, "file")))
    except CheckpointError as error:
        if isinstance(error, StorageError) and error.errno == errno.ETIMEDOUT:
            raise  # That is about the storage, and not about this entry.
        state = State.DAMAGED if isinstance(error, CorruptCheckpointError) else State.UNREADABLE
        return RunEntry(place, step, state, error=error)


def _open(place: Location) -> ReadHandle | None:
    """Open a file, or return ``None`` if there is a folder or nothing. A dead link is raised."""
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


def _read_once(
    place: Location, step: int, thorough: bool, shape: Shape = "file"
) -> RunEntry | None:
    """Classify what is at ``place``. It raises ``ReplacedError`` if that changes meanwhile."""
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
            return foreign_entry(place, step, what)
    if file.role != role:
        return foreign_entry(
            place, step, f"{handle.name} is not the file that belongs at that place."
        )
    size = handle.size + file.summary.shard_bytes
    entry = RunEntry(place, step, State.WHOLE, file.summary, size, version_tag=handle.version_tag)
    return _with_shards_checked(entry, file) if thorough and role == Role.ROOT else entry


def _other_format(handle: ReadHandle) -> str | None:
    """Return a sentence that says what a file is, or ``None`` if it is a damaged one of ours."""
    try:
        kind = identify(handle)
    except CorruptCheckpointError:
        return None
    except UnsupportedFormatError as error:
        return str(error)
    return None if kind == "ckptfast" else f"{handle.name} is a {kind} file."


def foreign_entry(place: Location, step: int, what: str) -> RunEntry:
    """Make the entry of something that is no checkpoint. The sentence ``what`` says what it is."""
    error = UnsupportedFormatError(
        f"{what} It is named like a checkpoint of a ckptfast run, so move it elsewhere. If it is "
        "another tool's checkpoint, `ckptfast convert` can then write it back under this name."
    )
    return RunEntry(place, step, State.FOREIGN, error=error)


def _with_shards_checked(entry: RunEntry, root: Container) -> RunEntry:
    """Return ``entry``, as a damaged one if any of its shards or bases is missing."""
    names = set(entry.location.children())
    shards = (shard_name(root.save_id, rank) for rank in range(root.summary.world_size))
    if (rank := next((n for n, name in enumerate(shards) if name not in names), None)) is not None:
        place = entry.location / shard_name(root.save_id, rank)
        error = damaged(str(place), f"this shard, of rank {rank}, is missing")
    elif (missing := first_missing_base(entry.location, root.summary, names)) is not None:
        error = missing
    else:
        return entry
    again = _read_once(entry.location, entry.step, thorough=False)
    if again is None or again.summary != entry.summary:
        raise ReplacedError(f"{entry.location} keeps changing while it is looked at.")
    return replace(entry, state=State.DAMAGED, error=error)


def _without_root(place: Location, step: int) -> RunEntry | None:
    """Classify a folder that has no root, as unfinished, foreign or an incomplete copy."""
    names = place.children()
    if not names and place.kind() is None:
        return None
    if (name := first_foreign_name(names)) is not None:
        return foreign_entry(
            place, step, f"{place} is a folder with other files, such as {name!r}."
        )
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
