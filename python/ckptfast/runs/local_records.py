"""The two small files that tie local folders to a run.

docs/reference/format/local.md has the rules.
"""

from __future__ import annotations

import errno
import json
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ckptfast.errors import CheckpointNotFoundError, StorageError
from ckptfast.format.json_text import encode_json
from ckptfast.format.names import NODE_RECORD_NAME, RUN_RECORD_NAME
from ckptfast.format.schema import Summary
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run, read_run
from ckptfast.storage.base import Location
from ckptfast.storage.local import LocalLocation

_LARGEST = 1 << 20


class NodeRecord(NamedTuple):
    """The file in a local folder that says which run its steps belong to."""

    run: str
    directory: str | None
    nodes: int
    committed: bool = False
    """Whether a save has ever been whole here, with its copies."""
    rollback: int = 0
    """Without a durable folder: the sequence number of the last rollback that is recorded here."""

    def is_of(self, run: str, directory: str | None, timeout: float) -> bool:
        """Return whether it is the record of ``run``, whose durable folder may have been moved.

        A copy of that folder has the run's name too, but is another run while the original lasts.
        """
        here, there = directory, self.directory
        if self.run != run or here is None or there is None or here == there:
            return self.run == run and here == there

        if not os.path.isabs(there):  # This job may have no credentials for that URL.
            return False
        with suppress(StorageError):  # A mount that hangs may still have the run.
            original = LocalLocation(there, timeout)
            record = RunRecord.read(original)
            is_moved = record is None or record.run != run
            return is_moved or original.identity == LocalLocation(here, timeout).identity
        return False

    def write(self, folder: Location) -> None:
        (folder / NODE_RECORD_NAME).publish(encode_json(self._asdict()))

    @staticmethod
    def read(folder: Location) -> NodeRecord | None:
        """Read a local folder's record, or return ``None`` if it has none."""
        match _read_json(folder / NODE_RECORD_NAME):
            case None:
                return None
            case {
                "run": str(run),
                "directory": str() | None as directory,
                "nodes": int(nodes),
                "committed": bool(committed),
                **later,
            } if isinstance(rollback := later.get("rollback", 0), int):
                return NodeRecord(run, directory, nodes, committed, rollback)
        return NodeRecord("", None, 1, True)  # It is damaged, so the steps belong to no known run.


class RunRecord(NamedTuple):
    """The file in a durable folder that says which local checkpoints continue it."""

    run: str
    local: str
    """The path of the local folder on rank 0."""
    writer_id: str
    """The last ``Checkpointer`` that saved with a local tier."""
    inherited: Sequence[int]
    """The sequence numbers of the local checkpoints that it found, and went on from."""
    inherited_from: Sequence[str]
    """The writer id of each."""
    after: Sequence[float]
    """The sequence number and the time of the folder's latest commit then, if it had one."""

    def write(self, folder: Location) -> None:
        fields = self._asdict()
        fields["stint"] = fields.pop("writer_id")
        (folder / RUN_RECORD_NAME).publish(encode_json(fields))

    @staticmethod
    def read(folder: Location) -> RunRecord | None:
        """Read a durable folder's record, or return ``None`` if it is missing or damaged."""
        match _read_json(folder / RUN_RECORD_NAME):
            case {
                "run": str(run),
                "local": str(local),
                "stint": str(writer_id),
                "inherited": list(inherited),
                "inherited_from": list(writers),
                "after": [] | [int(), int() | float()] as after,
            }:
                return RunRecord(run, local, writer_id, inherited, writers, after)
        return None

    def covers(self, summary: Summary) -> bool:
        """Return whether the last writer saved this checkpoint, or went on from it."""
        inherited = list(zip(self.inherited, self.inherited_from, strict=False))
        return (
            summary.writer_id == self.writer_id
            or (summary.sequence, summary.writer_id) in inherited
        )

    def is_current(self, run: Run) -> bool:
        """Return ``False`` if the run has since been emptied, or gone on without this tier."""
        if (latest := latest_commit(run)) is None:
            return bool(run.entries) or not self.after
        if self.covers(latest) or not self.after:
            return self.covers(latest)
        return (latest.sequence or 0) <= self.after[0] and latest.created <= self.after[1]


def latest_commit(run: Run) -> Summary | None:
    """Return the summary of the last step that a ``Checkpointer`` wrote, damaged or not."""
    counted = (e.summary for e in reversed(run.entries) if e.summary and e.commit.sequence)
    return next(counted, None)


def disown_local_steps(folder: Location, seen: Sequence[RunEntry] = ()) -> None:
    """Let only the ``seen`` local steps continue a locked run. Others would undo a rollback."""
    if (record := RunRecord.read(folder)) is None or not record.is_current(run := read_run(folder)):
        return
    summaries, latest = [entry.summary for entry in seen if entry.summary], latest_commit(run)
    record._replace(
        writer_id=secrets.token_hex(8),
        inherited=[summary.sequence or 0 for summary in summaries],
        inherited_from=[summary.writer_id or "" for summary in summaries],
        after=[latest.sequence or 0, latest.created] if latest else [0, 0],
    ).write(folder)


class LocalSteps(NamedTuple):
    """What this node's local folder holds of a run, as seen from outside the job."""

    folder: Location
    entries: list[RunEntry]
    nodes: int
    """With more than one, a step that lacks files here may yet be whole."""


def local_steps(run: Run, timeout: float) -> LocalSteps | None:
    """List the local steps that continue a run, or all of them if ``run`` is a local folder."""
    if (own := NodeRecord.read(run.folder)) is not None:
        return LocalSteps(run.folder, run.entries, own.nodes)
    if (record := RunRecord.read(run.folder)) is None or not record.is_current(run):
        return None
    folder = LocalLocation(record.local, timeout)
    try:
        node = NodeRecord.read(folder)
    except StorageError as error:
        if error.errno != errno.EACCES:
            raise
        return None  # Only the user who runs the job can enter its local folder.
    if node is None or node.run != record.run:
        return None
    entries = [e for e in read_run(folder).entries if not e.summary or record.covers(e.summary)]
    return LocalSteps(folder, entries, node.nodes) if entries else None


def _read_json(place: Location) -> Any:
    """Parse a JSON file. It gives ``None`` for a missing one, and ``{}`` for a damaged one."""
    with suppress(CheckpointNotFoundError):
        data = place.read_bytes(_LARGEST)
        with suppress(ValueError, RecursionError):
            return json.loads(data) or {}
        return {}
    return None
