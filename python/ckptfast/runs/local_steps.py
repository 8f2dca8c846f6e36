"""What this node's local folder holds of a run, for a look from outside the job."""

from __future__ import annotations

import errno
from typing import NamedTuple

from ckptfast.errors import StorageError
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run, read_run
from ckptfast.runs.local_records import NodeRecord, RunRecord
from ckptfast.storage.base import Location
from ckptfast.storage.local import LocalLocation


class LocalSteps(NamedTuple):
    folder: Location
    entries: list[RunEntry]
    nodes: int
    """With more than one, a step that lacks files here may yet be whole."""


def local_steps(run: Run, timeout: float) -> LocalSteps | None:
    """Those that continue the run, or all of them if ``run`` is a local folder itself."""
    if (own := NodeRecord.read(run.folder)) is not None:
        return LocalSteps(run.folder, run.entries, own.nodes)
    if (note := RunRecord.read(run.folder)) is None or not note.holds(run):
        return None
    folder = LocalLocation(note.local, timeout)
    try:
        node = NodeRecord.read(folder)
    except StorageError as error:
        if error.errno != errno.EACCES:
            raise
        return None  # Only the user who runs the job can enter its local folder.
    if node is None or node.run != note.run:
        return None
    entries = [e for e in read_run(folder).entries if e.summary is None or note.names(e.summary)]
    return LocalSteps(folder, entries, node.nodes) if entries else None
