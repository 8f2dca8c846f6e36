"""``rollback`` and ``prune``, which change a run between its jobs. It imports no torch."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from ckptfast.errors import CheckpointNotFoundError, CoordinationError, warn
from ckptfast.runs import usage
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.listing import Run, check_is_run, read_run
from ckptfast.runs.local_records import NodeRecord, RunRecord, disown_local_steps, local_steps
from ckptfast.runs.order import StepChoice
from ckptfast.runs.retention import Retention
from ckptfast.storage.base import Location


@contextmanager
def locked(catalog: Catalog) -> Iterator[None]:
    """Hold a run's lock, or refuse if a job has it. Unlike a first save, it deletes nothing."""
    with closing(catalog):
        try:
            catalog.folder.lock()
        except CoordinationError as error:
            raise CoordinationError(
                f"A job or another command is writing to {catalog.location}. Stop it or wait for "
                f"its end, and try again. ({error.__context__ or error})"
            ) from None
        yield


def read_existing(folder: Location) -> Run:
    """List a run thoroughly, or raise if the folder is none. Locking it would create it."""
    run = read_run(folder, thorough=True)
    check_is_run(folder, run.names)
    if (node := NodeRecord.read(folder)) is not None and (node.directory or node.nodes > 1):
        raise ValueError(
            f"{folder} is a local tier, which only its job may change. Pass the run's own folder"
            + (f", {node.directory}." if node.directory else ", if it has one.")
        )
    if not (run.entries or run.unfinished or RunRecord.read(folder)):
        raise CheckpointNotFoundError(
            errno.ENOENT,
            f"{folder} holds no checkpoint of a ckptfast run. Those are named like "
            "step-00000100.ckpt. Check the path.",
        )
    return run


def roll_back(folder: Location, step: StepChoice, timeout: float) -> tuple[int, list[int]]:
    """Make a step the run's latest. Return its number, and the steps that this abandons."""
    read_existing(folder)
    with locked(catalog := Catalog(folder, Retention())):
        run = read_run(folder, thorough=True)
        local = local_steps(run, timeout)
        others = local.entries if local and local.folder != folder else []
        target = (both := run.including(others)).candidates(step)[0]
        for warning in both.best_warnings(target) if step == "best" else ():
            warn(warning)
        # In a bucket, a job's listing overlooks lost shards, and the record must suit that listing.
        abandoned = catalog.roll_back(
            target.commit, others, None if folder.has_version_tags else run
        )
        disown_local_steps(folder, others)
    return target.saved_step, abandoned


class Pruned(NamedTuple):
    """What ``prune`` has deleted, or would."""

    deleted: list[int]
    kept: list[int]
    freed_bytes: int


def prune(folder: Location, steps: Sequence[int], retention: Retention, dry_run: bool) -> Pruned:
    """Delete ``steps``, or if there are none, what ``retention`` does not keep."""
    catalog = Catalog(folder, retention)
    with nullcontext() if dry_run else locked(catalog):
        run = left = read_run(folder, thorough=True)
        check_is_run(folder, run.names)
        surplus = [] if steps else catalog.surplus_in(run)
        deleted = sorted(set(steps) or {entry.step for entry in surplus})
        for step in deleted:  # Any refusal comes before the first deletion.
            if steps:
                run.deletable(step)  # Only its error names all the steps that are there.
                surplus.insert(0, left.deletable(step))  # Later steps may need earlier ones.
            left = replace(left, entries=[e for e in left.entries if e.step != step])
        freed = usage.total_bytes(run) - usage.total_bytes(left)
        if not dry_run:
            catalog.delete(run, surplus)
    return Pruned(deleted, sorted(entry.step for entry in left.entries), freed)
