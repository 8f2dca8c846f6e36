"""What a run folder holds now. Reading it takes no lock and creates nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ckptfast.engine.runs import list_run
from ckptfast.errors import CorruptCheckpointError, UnsupportedFormatError
from ckptfast.storage.base import Location
from ckptfast.training.retention import Commit


@dataclass(frozen=True)
class Listing:
    commits: list[Commit]
    """In commit order, oldest first."""
    damaged: dict[int, str]
    """The cause, by step."""
    next_sequence: int


def read_listing(folder: Location, damaged: Collection[Commit] = ()) -> Listing:
    """List a run. ``damaged`` are checkpoints that open, but that a restore found damage in.

    Raises for a checkpoint that may be whole but cannot be read here, as in a storage outage:
    carrying on without it would throw work away.
    """
    if folder.kind() == "file":
        raise UnsupportedFormatError(
            f"{folder} is a file, but a Checkpointer takes the folder of a run. Pass that folder, "
            "or read this file with ckptfast.restore or ckptfast.load."
        )
    commits = []
    causes = {}
    highest = unknown = 0
    for entry in list_run(folder):
        if (summary := entry.summary) is not None:
            commit = Commit(entry.step, summary.sequence, summary.finite, summary.metrics)
            highest = max(highest, summary.sequence or 0)
            if commit in damaged:
                causes[entry.step] = f"{entry.location} could not be restored."
            else:
                commits.append(commit)
        elif isinstance(entry.error, CorruptCheckpointError):
            causes[entry.step] = str(entry.error)
            unknown += 1
        elif entry.error is not None:
            raise entry.error
    # Skip the numbers that unreadable checkpoints may hold, in case they are repaired.
    return Listing(commits, causes, highest + unknown + 1)


def nothing_whole(folder: object, causes: Collection[str]) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"Every checkpoint in {folder} is damaged. Copy one back from elsewhere, keep the intact "
        "tensors with `ckptfast salvage`, or use another folder to start afresh.\n"
        + "\n".join(causes)
    )
