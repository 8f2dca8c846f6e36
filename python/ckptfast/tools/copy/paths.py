"""Finds what the two paths of ``cp`` mean, and copies a checkpoint that is to be in no run."""

from __future__ import annotations

import errno
from contextlib import ExitStack
from dataclasses import replace

from ckptfast.errors import CheckpointNotFoundError, UnsupportedFormatError, warn
from ckptfast.format.names import ROOT_NAME, parse_shard_name, parse_step_name
from ckptfast.reading import megatron_folders
from ckptfast.runs import step_folder
from ckptfast.runs.entries import RunEntry, State, read_entry
from ckptfast.runs.listing import Run, read_run
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.progress import Progress, metered
from ckptfast.storage.base import Location, retry_if_replaced
from ckptfast.tools.copy.checkpoint import KnownShards, copy_dcp_marker, copy_file, copy_folder
from ckptfast.tools.copy.result import CopyResult
from ckptfast.tools.copy.run import RunCopy, is_there, only_local, other_files

_OTHER_FORMATS = "Copy it with a plain tool, or use `ckptfast convert`."


def copy(
    source: Location,
    destination: Location,
    *,
    step: StepChoice,
    is_folder: bool,
    progress: Progress,
    timeout: float,
) -> CopyResult:
    """Copy a run, one ``step`` of it as a new run, or one checkpoint.

    ``is_folder`` says that the destination was written with a slash at its end.
    """
    if (kind := source.kind()) is None:
        raise CheckpointNotFoundError(
            errno.ENOENT, f"There is nothing at {source}. Check the path."
        )
    is_one = kind == "file" or _is_checkpoint_folder(source)
    if is_one and step is not None:
        raise ValueError(
            f"{source} is one checkpoint, and --step chooses from a run. Leave it out."
        )
    if not is_one:
        _check_outside_checkpoints(destination)
        return RunCopy(lambda: _read(source, step, timeout), destination, progress, timeout).run()
    if _is_meant_to_hold(destination, is_folder, kind):
        destination /= source.name
    _check_outside_checkpoints(destination.parent)
    if (number := parse_step_name(destination.name)) is None:
        return retry_if_replaced(lambda: _copy_alone(source, destination, progress, timeout))

    def as_run() -> tuple[Run, bool]:
        return Run(source.parent, [_read_one(source, number)]), False

    result = RunCopy(as_run, destination.parent, progress, timeout).run()
    return replace(result, destination=str(destination))


def _is_checkpoint_folder(place: Location) -> bool:
    return any(name == ROOT_NAME or parse_shard_name(name) for name in place.children())


def _is_meant_to_hold(destination: Location, has_slash: bool, source_kind: str) -> bool:
    """Return whether one checkpoint goes inside ``destination``, and not in its place."""
    if destination.kind() != "folder":
        return has_slash and not destination.name.endswith(".ckpt")
    if _is_checkpoint_folder(destination) or destination.name.endswith(".ckpt"):
        return False
    has_others = step_folder.first_foreign_name(destination.children()) is not None
    return has_slash or has_others or source_kind == "file"


def _check_outside_checkpoints(folder: Location) -> None:
    """Refuse to write in a step or a checkpoint, which files of another kind would spoil."""
    for place in folder, folder.parent:
        is_step = parse_step_name(place.name) is not None
        if is_step or (place.has_links and (place / ROOT_NAME).kind()):
            raise ValueError(
                f"{place} is the place of one checkpoint, so the copy cannot go inside it. Choose "
                "another destination."
            )


def _read(source: Location, step: StepChoice, timeout: float) -> tuple[Run, bool]:
    """List what is to be copied of a run, and return whether that is the whole run."""
    run = read_run(source, thorough=True)
    local = only_local(run, timeout)
    if local and (not run.entries or any(step in (entry.step, "latest") for entry in local)):
        wanted = next((entry for entry in local if entry.step == step), local[-1])
        raise CheckpointNotFoundError(
            errno.ENOENT,
            f"Step {wanted.step} of {source} is only in the local tier so far, at "
            f"{wanted.location}. Give that path as the source, wait until a job has copied it, "
            "or name an earlier step.",
        )
    if not run.entries and megatron_folders.state_in(source):
        raise UnsupportedFormatError(
            f"{source} is a Megatron folder. Copy all of it, with its hidden .metadata, with a "
            "plain tool such as `cp -r`, and check the copy with `ckptfast verify`."
        )
    if not run.entries:
        raise CheckpointNotFoundError(
            errno.ENOENT,
            f"{source} holds no checkpoint of a ckptfast run. Those are named like "
            f"step-00000100.ckpt. Is it another tool's folder? {_OTHER_FORMATS}",
        )
    if step is None:
        return run, True
    entry = run.candidates(step)[0]
    later = run.current[run.current.index(entry) :] if step == "latest" else []
    for warning in run.best_warnings(entry) if step == "best" else ():
        warn(warning)
    return Run(source, [entry, *(each for each in later if each.error)]), False


def _read_one(source: Location, step: int) -> RunEntry:
    """Return the entry of one checkpoint, or raise unless it is whole."""
    entry = read_entry(source, step, thorough=True)
    if entry is None or entry.state is State.UNFINISHED:
        raise CheckpointNotFoundError(
            errno.ENOENT, f"{source} has no {ROOT_NAME}: it is pruned, or not yet committed."
        )
    if entry.state is State.FOREIGN:
        raise UnsupportedFormatError(f"{source} is not a ckptfast checkpoint. {_OTHER_FORMATS}")
    if entry.error is not None:
        raise entry.error
    return entry


def _copy_alone(
    source: Location, place: Location, progress: Progress, timeout: float
) -> CopyResult:
    """Copy one checkpoint with all its bases to a path that is no step of a run."""
    entry = _read_one(source, 0)
    assert entry.summary is not None
    result = CopyResult(str(place), left_out=other_files(entry))
    with ExitStack() as stack:
        if not is_there(entry, read_entry(place, 0, thorough=True)) and entry.is_folder():
            names = place.children()  # They are of this save, and are kept if they are sound.
            stack.enter_context(step_folder.claimed(place, timeout, lambda: names))
        if is_there(entry, read_entry(place, 0, thorough=True)):
            if entry.is_folder():
                copy_dcp_marker(source, place)
            return replace(result, already_there=[None])
        total = entry.stored_bytes + entry.summary.base_bytes
        meter = stack.enter_context(metered(progress, "Copying", total, timeout))
        if entry.is_folder():
            written = copy_folder(entry, place, KnownShards(), meter)
        else:
            written = copy_file(entry, place, meter)
    return replace(result, copied=[None], written_bytes=written)
