"""``verify``: checks every byte of a checkpoint, in little memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import IO, Any

from ckptfast.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
    problem_of,
)
from ckptfast.reading import megatron_folders, trainer_folders
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.foreign.hub import find_weights
from ckptfast.reading.opening import PathOrFile, with_checkpoint
from ckptfast.reading.plugin_runs import choose_step, read_any_run
from ckptfast.records import Problem
from ckptfast.reports import VerifyReport
from ckptfast.runs.order import StepChoice, check_step_choice
from ckptfast.runtime.background import wait_for_saves
from ckptfast.runtime.progress import Meter, Progress, metered
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import fileobj, locate
from ckptfast.storage.base import Location


def verify(
    path: str | os.PathLike[str] | IO[bytes],
    *,
    step: StepChoice = None,
    timeout: float = TIMEOUT,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VerifyReport:
    """Read and decode every byte, and report all the damage.

    >>> report = ckptfast.verify("runs/a/last.ckpt")
    >>> report.ok, report.problems

    Of a run, it checks the latest checkpoint or the one that ``step`` names. Damage is reported,
    not raised. A path that holds no checkpoint, or one that this version cannot read, raises as it
    does in ``load``.
    """
    timeout, step = check_timeout(timeout), check_step_choice(step)
    given: Any = path
    if not fileobj.is_file_object(given):
        location = locate(given, timeout=timeout, storage_options=storage_options)
        wait_for_saves(reading=location)
        if (folder := find_trainer_folder(location, step, timeout)) is not None:
            return check_trainer_folder(folder, progress, timeout)
        given = location
    return _verify_one(given, progress, timeout, step)


def find_trainer_folder(location: Location, step: StepChoice, timeout: float) -> Location | None:
    """Return the ``checkpoint-N`` folder that a path and a step mean, if they mean one."""
    if location.kind() != "folder":
        return None
    if step is None and trainer_folders.is_trainer_folder(location):
        return location
    names = location.children()
    if all(trainer_folders.step_of(name) is None for name in names):
        return None
    if step is not None:
        found = [choose_step(location, step, timeout)[0]]
    else:  # Without a step, a final model beside the checkpoints is meant.
        found = [] if find_weights(location, names) else read_any_run(location, timeout).entries
    return next(filter(trainer_folders.is_trainer_folder, (e.location for e in found[-1:])), None)


def check_trainer_folder(folder: Location, progress: Progress, timeout: float) -> VerifyReport:
    """Verify every file on a Trainer folder's list, or without a list, all that can be checked."""
    files = trainer_folders.read_list(folder)
    total = sum(file.size for file in files.values() if file.xxh128) if type(files) is dict else 0
    with metered(progress, "Verifying", total, timeout) as meter:
        problems = list(trainer_folders.check_files(folder, meter))
    parts = [folder / trainer_folders.STATE_NAME]
    if files is None and not problems and find_weights(folder, folder.children()):
        parts.append(folder)  # That stands for its weights.
    for part in parts:
        try:
            if part.kind() is not None:
                problems += _verify_one(part, progress, timeout).problems
        except (CheckpointNotFoundError, UnsupportedFormatError) as error:
            if not problems:  # Otherwise it is one more sign of the damage that was found.
                problems.append(Problem(file=str(part), cause=str(error)))
    return VerifyReport(path=str(folder), problems=tuple(dict.fromkeys(problems)))


def _verify_one(
    path: PathOrFile, progress: Progress, timeout: float, step: StepChoice = None
) -> VerifyReport:
    """Open and verify one checkpoint. Damage that prevents opening it is reported too."""
    try:
        return with_checkpoint(
            path,
            lambda checkpoint: check(checkpoint, progress, timeout, path),
            step=step,
            timeout=timeout,
        )
    except CorruptCheckpointError as error:
        problem = problem_of(error)
        return VerifyReport(path=problem.file, problems=(problem,))


def check(
    checkpoint: Checkpoint, progress: Progress, timeout: float, path: PathOrFile
) -> VerifyReport:
    """Read every byte of the checkpoint that was opened from ``path``, and report its damage."""
    problems: list[Problem] = []
    if isinstance(path, Location):  # This comes first, since a job may soon save over the folder.
        with contextlib.suppress(CorruptCheckpointError):  # It is reported below.
            problems += megatron_folders.check_files(path, checkpoint, Meter(timeout))
    with metered(progress, "Verifying", checkpoint.summary.raw_bytes, timeout) as meter:
        try:
            problems.extend(checkpoint.check(meter))
            _ = checkpoint.tree  # Reading it validates it.
        except CorruptCheckpointError as error:
            problems.append(problem_of(error))
    return VerifyReport(path=checkpoint.name, problems=tuple(dict.fromkeys(problems)))
