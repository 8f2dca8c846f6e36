"""Chooses the checkpoint to resume from, and falls back past damage, on all ranks together."""

from __future__ import annotations

import errno
import itertools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    corrupt,
    log_and_warn,
    logger,
)
from ckptfast.format.container import damaged
from ckptfast.format.names import STEP_PREFIX, step_name, step_of
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation, heartbeat
from ckptfast.records import Problem, RestoreReport
from ckptfast.restoring.assumed import is_incomplete_save
from ckptfast.restoring.plan import LEFT_OUT
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run, check_is_run, choose_entry, read_run
from ckptfast.runs.order import Commit, StepChoice
from ckptfast.runs.retention import Retention
from ckptfast.storage.base import Location

Restore = Callable[[Location], RestoreReport]

_ATTEMPTS = 8
"""How often to choose again because the run's writer pruned the choice meanwhile."""
_SUBFOLDERS = 16
"""How many names in a folder with no steps are searched for a run that was copied into it."""


class Choice(NamedTuple):
    """What rank 0 tells the others."""

    name: str
    saved_step: int
    commit: list[Any]
    notes: list[str]
    local: str | None = None
    """Its save id, if it is to be read from the local tier."""


@dataclass(frozen=True)
class Resumer:
    folder: Location
    retention: Retention
    operation: Operation
    timeout: float
    damaged: dict[Commit, CorruptCheckpointError]
    """Checkpoints that a restore found damage in, with the cause. Those found here are added."""
    incomplete: dict[Commit, CheckpointError] = field(default_factory=dict, kw_only=True)
    """Partial saves that are not enough for these targets, with the cause."""

    def resume(self, wanted: StepChoice, restore: Restore) -> tuple[int, RestoreReport] | None:
        """The step restored and its report, or ``None`` if the run has no checkpoint."""
        attempts = _ATTEMPTS
        touched: set[str] = set()  # Keys that hold values of a checkpoint that was given up.
        while (choice := self._agree_on(wanted)) is not None:
            # `restore` raises any other error on every rank. None of those, a mismatch or an
            # outage least of all, says that an older checkpoint is the better one.
            failure = None
            try:
                report: RestoreReport | None = self._restore(choice, restore)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                failure, report = error, error.report
            except StateMismatchError as error:
                if wanted is not None or not is_incomplete_save(error):
                    raise
                self.incomplete[Commit(*choice.commit)] = error
                continue
            with self.operation.meet("Checkpointer.resume") as comm:
                corrupt = self._note_damage(choice, failure, comm)
                failed = comm.any(failure is not None)
                attempts -= not corrupt
                is_final = choice.local is None and (wanted is not None or not attempts)
                if failure is not None and is_final:
                    raise failure
                if report is not None and not failed:
                    _check_all_replaced(touched, report)
                comm.barrier()  # Every rank learns of an error above.
            if report is not None and not failed:
                for note in choice.notes:
                    log_and_warn(note)
                logger.info("Resumed from %s", report.path)
                return choice.saved_step, report
            if report is not None:
                touched.update(report.restored, report.damaged)
        if attempts < _ATTEMPTS or touched:
            raise CheckpointNotFoundError(
                f"The checkpoints of {self.folder} were deleted while they were being restored."
            )
        return None

    def _restore(self, choice: Choice, restore: Restore) -> RestoreReport:
        return restore(self.folder / choice.name)

    def _note_damage(
        self, choice: Choice, failure: CheckpointError | None, comm: Communicator
    ) -> bool:
        """Whether any rank has met damage. Pruning must not count on that checkpoint."""
        if found := comm.any(isinstance(failure, CorruptCheckpointError)):
            self.damaged[Commit(*choice.commit)] = (
                failure
                if isinstance(failure, CorruptCheckpointError)
                else damaged(str(self.folder / choice.name), "another rank could not read its part")
            )
        return found

    def _agree_on(self, wanted: StepChoice) -> Choice | None:
        with self.operation.meet("Checkpointer.resume") as comm:
            choice = comm.broadcast(self._choose(wanted, comm) if comm.rank == 0 else None)
            if choice is not None:
                return Choice(*choice)
            if comm.rank != 0 and self._read_run(comm).entries:
                raise CoordinationError(
                    f"Rank {comm.rank} sees checkpoints in {self.folder}, but rank 0 sees none. "
                    "Put the run on storage that all ranks share."
                )
            comm.barrier()  # Nobody starts afresh until every rank has looked.
            return None

    def _read_run(self, comm: Communicator) -> Run:
        run = read_run(self.folder).with_damage(self.damaged)
        check_is_run(self.folder, run.names)
        return run

    def _choose(self, wanted: StepChoice, comm: Communicator) -> Choice | None:
        if wanted is not None:
            return choice_of(*choose_entry(self.folder, wanted, self.retention.ranking))
        run = self._read_run(comm)
        choice = latest_of(run, self.incomplete)
        if choice is None and (hint := sign_of_lost_steps(run)):
            raise CheckpointNotFoundError(
                errno.ENOENT,
                f"Found no checkpoint to resume in {self.folder}, but {hint} To start a new run, "
                "use an empty folder.",
            )
        return choice


def latest_of(run: Run, incomplete: Mapping[Commit, CheckpointError] = {}) -> Choice | None:
    """Choose the latest step that is not known to be ``incomplete``, and raise if all are."""
    run.check_usable()
    if not (order := run.latest_first()):
        return None
    latest = order[0]
    # Saves with the same patterns lack the same keys.
    causes = {e.commit.partial: incomplete[e.commit] for e in order if e.commit in incomplete}
    if not (order := [entry for entry in order if entry.commit.partial not in causes]):
        raise causes[latest.commit.partial]
    entry = order[0]
    notes = [
        f"Resumed from step {entry.step}, passing over {flaw}" for flaw in run.describe_problems()
    ]
    if entry is not latest:
        notes.append(f"Resumed from step {entry.step}, since {causes[latest.commit.partial]}")
    finite = next((other.step for other in order if other.commit.finite), None)
    return choice_of(entry, notes + run.order_warnings(latest), finite)


def choice_of(entry: RunEntry, notes: list[str], last_finite: int | None = None) -> Choice:
    commit = entry.commit
    if not commit.finite:
        notes.append(
            f"Step {entry.step} of {entry.location.parent} holds NaN or infinity."
            + ("" if last_finite is None else f" resume(state, step={last_finite}) has none.")
        )
    identity = [commit.step, commit.sequence, commit.finite, commit.run_id]
    return Choice(entry.location.name, entry.saved_step, identity, notes + entry.name_warnings())


def sign_of_lost_steps(run: Run) -> str | None:
    """Why a folder with no steps may not be the new run that it seems to be."""
    place = run.folder
    while not run.names and place.parent != place:
        if place.is_link() and place.kind() is None:
            return (
                f"{place} is a symbolic link to something that is not there. If the run is not "
                "new, stop it, and mount or put back what the link leads to."
            )
        place = place.parent
    others = [name for name in run.names if step_of(name) is None and not name.startswith(".")]
    for name in others:
        if re.match(rf"{STEP_PREFIX}[0-9]+\.ckpt", name):
            return f"it holds {name!r}. Only a name such as {step_name(100)} counts as a step."
    for name in others[:_SUBFOLDERS]:
        heartbeat()
        inner = run.folder / name
        with suppress(StorageError):
            steps = inner.children_like(STEP_PREFIX) if inner.kind() == "folder" else []
            if any(step_of(child) is not None for child in steps):
                return f"{inner} holds steps. If that is the run, pass that folder."
    return None


def _check_all_replaced(touched: set[str], report: RestoreReport) -> None:
    """Raise if the fallback neither restored nor verified a key that a failed attempt wrote."""
    missing = {*report.missing, *(key for key, why in report.skipped.items() if why == LEFT_OUT)}

    def is_missing(key: str) -> bool:
        return not missing.isdisjoint(itertools.accumulate(key.split("/"), "{}/{}".format))

    if left := sorted(filter(is_missing, touched)):
        error = corrupt(
            f"A damaged checkpoint was partly restored, and {report.path} lacks {left[0]!r}, which "
            "therefore holds a value from the damaged one. Build the state afresh, and call "
            f"resume(state, step={report.step}).",
            Problem(file=report.path, cause=f"it lacks {left[0]!r}"),
        )
        error.report = report
        raise error
