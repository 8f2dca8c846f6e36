"""The two small files that tie local folders to a run. docs/format-local.md has the rules."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ckptfast.errors import CheckpointNotFoundError
from ckptfast.format.json_text import encode_json
from ckptfast.format.names import NODE_RECORD_NAME, RUN_RECORD_NAME
from ckptfast.format.schema import Summary
from ckptfast.runs.listing import Run
from ckptfast.storage.base import Location

_LARGEST = 1 << 20


class NodeRecord(NamedTuple):
    """In a local folder: whose steps these are."""

    run: str
    directory: str | None
    nodes: int
    committed: bool
    """Whether a save has ever been whole here, with its copies."""

    def write(self, folder: Location) -> None:
        (folder / NODE_RECORD_NAME).publish(encode_json(self._asdict()))

    @staticmethod
    def read(folder: Location) -> NodeRecord | None:
        match _read(folder / NODE_RECORD_NAME):
            case None:
                return None
            case {
                "run": str(run),
                "directory": str() | None as directory,
                "nodes": int(nodes),
                "committed": bool(committed),
            }:
                return NodeRecord(run, directory, nodes, committed)
        return NodeRecord("", None, 1, True)  # It is damaged, so the steps belong to no known run.


class RunRecord(NamedTuple):
    """In the run's folder: which local checkpoints continue it."""

    run: str
    local: str
    """The path of the local folder on rank 0."""
    writer_id: str
    """The last ``Checkpointer`` that saved with a local tier."""
    inherited: Sequence[int]
    """The sequence numbers of the local checkpoints that it found, and went on from."""
    inherited_from: Sequence[str]
    """The stint of each."""
    after: Sequence[float]
    """The sequence number and the time of the folder's latest commit then, if it had one."""

    def write(self, folder: Location) -> None:
        fields = self._asdict()
        fields["stint"] = fields.pop("writer_id")
        (folder / RUN_RECORD_NAME).publish(encode_json(fields))

    @staticmethod
    def read(folder: Location) -> RunRecord | None:
        match _read(folder / RUN_RECORD_NAME):
            case {
                "run": str(run),
                "local": str(local),
                "stint": str(stint),
                "inherited": list(inherited),
                "inherited_from": list(stints),
                "after": [] | [int(), int() | float()] as after,
            }:
                return RunRecord(run, local, stint, inherited, stints, after)
        return None

    def names(self, summary: Summary) -> bool:
        inherited = list(zip(self.inherited, self.inherited_from, strict=False))
        return (
            summary.writer_id == self.writer_id
            or (summary.sequence, summary.writer_id) in inherited
        )

    def holds(self, run: Run) -> bool:
        """False if the run has since been emptied, or continued without this local tier."""
        if (latest := latest_commit(run)) is None:
            return bool(run.entries) or not self.after
        if self.names(latest) or not self.after:
            return self.names(latest)
        return (latest.sequence or 0) <= self.after[0] and latest.created <= self.after[1]


def latest_commit(run: Run) -> Summary | None:
    """Of those that a ``Checkpointer`` wrote, damaged or not."""
    counted = (e.summary for e in reversed(run.entries) if e.summary and e.commit.sequence)
    return next(counted, None)


def _read(place: Location) -> Any:
    """``None`` if there is no such file, and ``{}`` if it is damaged."""
    with suppress(CheckpointNotFoundError), closing(place.open()) as handle:
        with suppress(ValueError, RecursionError):
            return json.loads(handle.read(0, min(handle.size, _LARGEST))) or {}
        return {}
    return None
