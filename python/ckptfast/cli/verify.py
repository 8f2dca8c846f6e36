"""``ckptfast verify``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ckptfast.cli import output
from ckptfast.cli.invocation import (
    DAMAGED,
    FINE,
    USAGE,
    Invocation,
    message_of,
    pickle_option,
    step_option,
    with_invocation,
)
from ckptfast.cli.output import count, say
from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedTypeError,
    problem_of,
)
from ckptfast.records import Problem

if TYPE_CHECKING:
    from ckptfast.reading.checkpoint import Checkpoint
    from ckptfast.storage.base import Location


@dataclass(frozen=True)
class _Outcome:
    """The result of checking one checkpoint."""

    path: str
    format: str | None = None
    checksummed: bool | None = None
    problems: tuple[Problem, ...] = ()
    error: Exception | None = None
    """Why it could not be checked at all."""

    @property
    def code(self) -> int:
        """The exit code that this result calls for."""
        if isinstance(self.error, CheckpointNotFoundError | UnsupportedTypeError | ValueError):
            return USAGE
        return DAMAGED if self.problems or self.error else FINE

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "ok": self.code == FINE,
            "problems": list(map(output.problem_json, self.problems)),
            "error": self.error and message_of(self.error),
        }


@click.command(short_help="Read every byte of checkpoints or runs, and name what is damaged.")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@step_option
@pickle_option
@with_invocation
def verify(invocation: Invocation, paths: tuple[str, ...]) -> int:
    """Read every byte of each checkpoint, and name every damaged tensor.

    A run folder, or the output folder of a Transformers or Lightning trainer, stands for all of its
    checkpoints. Where another tool's format has no checksums, only its structure can be checked,
    and the output says so.
    """
    outcomes = []
    for path in paths:
        for outcome in _check_path(invocation, path):
            outcomes.append(outcome)
            if not invocation.json:
                _show(outcome)
    code = min({outcome.code for outcome in outcomes} - {FINE}, default=FINE)  # Damage comes first.
    if invocation.json:
        output.say_json({"ok": code == FINE, "checkpoints": [o.to_json() for o in outcomes]})
    elif len(outcomes) > 1:
        failed = sum(outcome.code != FINE for outcome in outcomes)
        say(f"{count(len(outcomes), 'checkpoint')}, {failed or 'none'} with problems.", "bold")
    return code


def _check_path(invocation: Invocation, path: str) -> Iterator[_Outcome]:
    """Check the checkpoint at a path, or each one if it is a run folder, and yield the results."""
    from ckptfast.reading.foreign.hub import find_weights
    from ckptfast.reading.plugin_runs import OutputFolder, read_any_run
    from ckptfast.runs.entries import State
    from ckptfast.storage.urls import without_credentials

    try:
        location = invocation.locate(path)
        is_whole_run = invocation.step is None and location.kind() == "folder"
        found = read_any_run(location, invocation.timeout) if is_whole_run else None
        run, is_plugins = found.entries if found else [], isinstance(found, OutputFolder)
        # Trainer's output folder may hold the final model beside the checkpoints.
        has_model = is_plugins and find_weights(location, location.children())
    except (CheckpointError, ValueError) as error:
        yield _Outcome(without_credentials(path), error=error)
        return
    if not run or has_model:
        yield _check(invocation, location)
    for entry in run:
        if entry.state in (State.FOREIGN, State.UNREADABLE):
            yield _Outcome(str(entry.location), error=entry.error)
            continue
        if isinstance(entry.error, CorruptCheckpointError) and not (entry.summary or is_plugins):
            yield _Outcome(str(entry.location), problems=(problem_of(entry.error),))
            continue
        outcome = _check(invocation, entry.location)
        if not isinstance(outcome.error, CheckpointNotFoundError):  # Or it was pruned meanwhile.
            yield outcome


def _check(invocation: Invocation, location: Location) -> _Outcome:
    """Read every byte of one checkpoint. Damage and other errors are returned, not raised."""
    from ckptfast.reading import trainer_folders
    from ckptfast.reading.verify import check, check_trainer_folder, find_trainer_folder

    def use(checkpoint: Checkpoint) -> _Outcome:
        problems = check(checkpoint, invocation.progress, invocation.timeout, location).problems
        known = tuple(
            Problem(file=checkpoint.name, cause=str(e)) for e in checkpoint.incomplete[:1]
        )
        return _Outcome(
            checkpoint.name, checkpoint.format, checkpoint.checksummed, known + problems
        )

    try:
        if folder := find_trainer_folder(location, invocation.step, invocation.timeout):
            report = check_trainer_folder(folder, invocation.progress, invocation.timeout)
            is_listed = trainer_folders.read_list(folder) is not None
            return _Outcome(report.path, "transformers", is_listed, report.problems)
        return invocation.read_incomplete(location, use)
    except CorruptCheckpointError as error:
        return _Outcome(str(location), problems=(problem_of(error),))
    except CheckpointError as error:
        return _Outcome(str(location), error=error)


def _show(outcome: _Outcome) -> None:
    """Print one checkpoint's verdict, with its problems or error."""
    if outcome.error is not None:
        say(f"FAILED   {outcome.path}", "red")
        say(f"  {message_of(outcome.error)}")
    elif outcome.problems:
        say(f"DAMAGED  {outcome.path}", "red")
        output.say_problems(outcome.problems, outcome.path)
    elif outcome.checksummed:
        say(f"ok       {outcome.path}", "green")
    else:
        say(f"readable {outcome.path}", "yellow")
        say("  It is complete, but it has no checksums: a changed bit would go unnoticed.")
