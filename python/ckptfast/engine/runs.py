"""Lists the checkpoints of a run folder in the order in which they were committed."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

from ckptfast.errors import CheckpointError, CheckpointNotFoundError
from ckptfast.format.container import Container
from ckptfast.format.names import ROOT_NAME, parse_step_name
from ckptfast.format.schema import Summary
from ckptfast.storage.base import Location, ReplacedError

_LISTINGS = 20


@dataclass(frozen=True)
class RunEntry:
    """``summary`` is ``None`` if it could not be read, and then ``error`` says why."""

    location: Location
    step: int
    summary: Summary | None
    stored_bytes: int
    error: CheckpointError | None


def read_summary(location: Location) -> tuple[Summary, int]:
    """The summary of a single file or of a collective folder, and the size of all its files."""
    file = location / ROOT_NAME if location.kind() == "folder" else location
    try:
        return _read_summary(file)
    except ReplacedError:
        return _read_summary(file)


def _read_summary(file: Location) -> tuple[Summary, int]:
    with closing(file.open()) as handle:
        summary = Container(handle).summary
        return summary, handle.size + summary.shard_bytes


def list_run(folder: Location) -> list[RunEntry]:
    """The committed checkpoints, oldest first.

    One whose sequence cannot be read is placed as late as its step allows, so that damage to the
    newest checkpoint is not mistaken for damage to an old one.
    """
    ordered: list[tuple[int, int, RunEntry]] = []
    unordered: list[RunEntry] = []
    for entry in _read_entries(folder):
        if entry.summary is None or entry.summary.sequence is None:
            unordered.append(entry)
        else:
            ordered.append((entry.summary.sequence, entry.step, entry))
    entries = [entry for _, _, entry in sorted(ordered, key=lambda item: item[:2])]
    for entry in sorted(unordered, key=lambda entry: entry.step):
        earlier = (i for i in reversed(range(len(entries))) if entries[i].step < entry.step)
        entries.insert(next(earlier, -1) + 1, entry)
    return entries


def _read_entries(folder: Location) -> list[RunEntry]:
    """A checkpoint that vanishes was pruned for a later one, which the listing may have missed."""
    known: dict[str, RunEntry] = {}
    absent: set[str] = set()
    for _ in range(_LISTINGS):
        steps = {n: step for n in folder.children() if (step := parse_step_name(n)) is not None}
        for name in sorted(steps.keys() - known.keys()):
            try:
                known[name] = RunEntry(
                    folder / name, steps[name], *read_summary(folder / name), None
                )
            except CheckpointNotFoundError:
                continue  # Pruned just now, or not committed yet.
            except CheckpointError as error:
                known[name] = RunEntry(folder / name, steps[name], None, 0, error)
        earlier, absent = absent, steps.keys() - known.keys()
        if absent <= earlier:
            break
    return [known[name] for name in steps if name in known]
