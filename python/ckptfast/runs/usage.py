"""Measures the room that a run takes, where its checkpoints share files."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import closing, suppress

from ckptfast.errors import CheckpointError
from ckptfast.format.names import parse_shard_name
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run, needed_shards
from ckptfast.runs.references import open_base
from ckptfast.runs.step_folder import is_claimed, read_root
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import ReadHandle


def kept_for_later_steps(run: Run) -> list[int]:
    """Return the pruned steps whose folders hold nothing but shards that other steps need."""

    def is_only_kept(entry: RunEntry) -> bool:
        names, needed = entry.location.children(), needed_shards(entry.step, run.entries, True)
        return not is_claimed(names) and all(n in needed for n in filter(parse_shard_name, names))

    owners = {base.step for e in run.entries if e.summary for base in e.summary.bases}
    return [entry.step for entry in run.unfinished if entry.step in owners and is_only_kept(entry)]


def total_bytes(run: Run) -> int:
    """Return the size of the checkpoints and their bases. A file with several names counts once."""
    total = sum(entry.stored_bytes for entry in run.entries)
    if not any(entry.summary and entry.summary.bases for entry in run.entries):
        return total
    folders = [entry for entry in run.entries if entry.summary and entry.summary.shard_bytes]
    width = run.folder.parallel_reads
    ids = in_parallel(_save_id, folders, lambda: None, width)
    owners = dict(zip(ids, folders, strict=True))
    referrers = {
        (entry.step if base.step is None else base.step, base.save_id, name): entry
        for entry in folders
        if entry.summary
        for base in entry.summary.bases
        for name in base.names()
    }

    def uncounted(key: tuple[int, str, str]) -> dict[Hashable, int]:
        """Return a base's size by its identity, unless a listed checkpoint has counted it."""
        step, save_id, name = key
        entry, owner, shard = referrers[key], owners.get(save_id), parse_shard_name(name)
        assert entry.summary is not None
        assert shard is not None
        if owner is not None and owner.step == step:
            return {}
        try:
            with closing(open_base(entry.location, entry.summary, *shard)[1]) as handle:
                identity, size = _identity(handle), handle.size
        except CheckpointError:
            return {}  # Pruned just now, or missing, which the entry reports.
        if owner is not None:
            with suppress(CheckpointError), closing((owner.location / name).open()) as handle:
                if _identity(handle) == identity:
                    return {}
        return {identity: size}

    found = in_parallel(uncounted, list(referrers), lambda: None, width)
    return total + sum({key: size for file in found for key, size in file.items()}.values())


def _save_id(entry: RunEntry) -> str | None:
    with suppress(CheckpointError):
        if (root := read_root(entry.location)) is not None:
            return str(root.save_id.hex())
    return None


def _identity(handle: ReadHandle) -> Hashable:
    """Return a value that is equal for all the hard links of one file."""
    if handle.fd is None:
        return handle.name
    status = os.fstat(handle.fd)
    return status.st_dev, status.st_ino
