"""Finds the checkpoint that a path means, which may be a step of a run, and opens it."""

from __future__ import annotations

import difflib
import errno
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any, TypeVar

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    naming,
    warn,
)
from ckptfast.format.names import ROOT_NAME, RUN_RECORD_NAME, parse_shard_name, parse_step_name
from ckptfast.format.sniff import identify
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.formats import not_found, open_file
from ckptfast.runs.order import StepChoice, check_step_choice
from ckptfast.runtime.background import wait_for_saves
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import fileobj, locate
from ckptfast.storage.base import Location, ReadHandle, ReplacedError, retry_if_replaced

# What only folders need is imported where it is used, so that reading a file starts sooner.
if TYPE_CHECKING:
    from ckptfast.runs.entries import RunEntry

T = TypeVar("T")
PathOrFile = str | os.PathLike[str] | Location | IO[bytes]


def with_checkpoint(
    path: PathOrFile,
    use: Callable[[Checkpoint], T],
    *,
    step: StepChoice = None,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
) -> T:
    """Call ``use`` on the open checkpoint, and again if a writer replaces it meanwhile."""

    def attempt() -> T:
        checkpoint = open_checkpoint(
            path, step=step, timeout=timeout, storage_options=storage_options
        )
        with closing(checkpoint), naming(checkpoint.name):
            return use(checkpoint)

    return retry_if_replaced(attempt)


def open_checkpoint(
    path: PathOrFile,
    *,
    step: StepChoice = None,
    timeout: float = TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open the checkpoint that a path or a file object means. The caller must close it.

    For a run folder, that is ``step`` or else the latest. It first waits for this process's own
    background saves to that path.
    """
    timeout, step = check_timeout(timeout), check_step_choice(step)
    given: Any = path
    if fileobj.is_file_object(given):
        if step is not None:
            raise ValueError("step= chooses from the folder of a run, so it needs that path.")
        return open_file(fileobj.reader(given, timeout), None)
    location = locate(given, timeout=timeout, storage_options=storage_options)
    wait_for_saves(reading=location)
    if step is None:
        return _open_location(location, timeout)

    from ckptfast.reading.plugin_runs import choose_step

    entry, warnings = choose_step(location, step, timeout)
    return open_entry(entry, warnings + entry.name_warnings(), timeout)


def open_entry(entry: RunEntry, warnings: list[str], timeout: float) -> Checkpoint:
    """Open one checkpoint of a run, after issuing the ``warnings`` about why it was chosen."""
    from ckptfast.reading import trainer_folders
    from ckptfast.runs.entries import State

    # What lacks only a shard still opens, for the tensors that the other shards hold. So does a
    # Trainer's folder, whose weights may be whole.
    may_open = entry.summary is not None or trainer_folders.step_of(entry.location.name) is not None
    if entry.error is not None and entry.state is not State.FOREIGN and not may_open:
        raise entry.error
    for warning in warnings:
        warn(warning)
    try:
        checkpoint = _open_location(entry.location, timeout)
    except CheckpointNotFoundError:
        if entry.error is not None:
            raise entry.error from None
        raise ReplacedError(f"{entry.location} was pruned while it was being opened.") from None
    if entry.summary is not None and checkpoint.summary.step is None:
        # A framework keeps the step and the metrics outside the summary of its checkpoint.
        facts: dict[str, Any] = {"step": entry.summary.step, "metrics": entry.summary.metrics}
        checkpoint.summary = replace(checkpoint.summary, **facts)
    return checkpoint


def _open_location(location: Location, timeout: float) -> Checkpoint:
    """Open a file, a checkpoint's folder, or the latest checkpoint in a run or output folder."""

    def open_file_or_root() -> tuple[ReadHandle | None, Location | None]:
        if (kind := location.kind()) is None:
            return None, None
        file = location if kind == "file" else location / ROOT_NAME
        return file.open() if kind == "file" or file.kind() == "file" else None, file

    handle, file = location.in_one_trip(open_file_or_root)
    if file is None:
        raise not_found(f"There is no checkpoint at {location}.", _similar_checkpoints(location))
    if handle is not None:
        return open_file(handle, file)

    from ckptfast.runs.listing import read_run

    if (run := read_run(location)).entries:
        run.check_latest_is_known()
        latest = (run.current or run.entries)[-1]
        return open_entry(latest, run.order_warnings(latest) + latest.name_warnings(), timeout)

    from ckptfast.reading import megatron_folders, trainer_folders
    from ckptfast.reading.foreign import open_foreign_folder
    from ckptfast.reading.plugin_runs import read_output_folder

    names = [name for name in run.names if not name.startswith(".")]
    if {*megatron_folders.STATE_NAMES} & {*names} and (
        state := megatron_folders.state_in(location)
    ):
        return _open_location(state, timeout)
    if (foreign := open_foreign_folder(location, names)) is not None:
        return foreign
    if trainer_folders.STATE_NAME in names and trainer_folders.is_trainer_folder(location):
        # A sharded model has no file of weights. It is saved beside its optimizer.
        return _open_location(location / trainer_folders.STATE_NAME, timeout)
    if entries := read_output_folder(run, timeout).entries:
        return open_entry(entries[-1], [], timeout)
    if any(map(parse_shard_name, names)):
        raise not_found(
            f"{location} holds shards but no {ROOT_NAME}: no save to it was committed.", []
        )
    if RUN_RECORD_NAME in run.names:
        raise CheckpointNotFoundError(
            errno.ENOENT,
            f"No checkpoint has reached {location} yet. Its run saves to a local tier first, which "
            "`ckptfast ls` shows and Checkpointer.resume reads.",
        )
    inside = [location / name for name in sorted(names)[-50:]]
    raise not_found(
        f"The folder {location} is not a checkpoint.", list(filter(_looks_like_checkpoint, inside))
    )


def _looks_like_checkpoint(location: Location) -> bool:
    """Tell whether the location is a file of a known format, a checkpoint's folder or a run."""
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


def _similar_checkpoints(location: Location) -> list[Location]:
    """Return the checkpoints that may have been meant by a path that does not exist."""
    parent, name = location.parent, location.name
    if parent.kind() == "file" or (parent / ROOT_NAME).kind() == "file":
        return [parent]
    names = [other for other in parent.children() if not other.startswith(".")]
    alike = [other for other in sorted(names) if other.split(".")[0] == name.split(".")[0]]
    close = alike[:3] or difflib.get_close_matches(name, names, cutoff=0.8)
    return list(filter(_looks_like_checkpoint, (parent / other for other in close)))
