"""Finds the step of a run that a follower should take next, in few requests."""

from __future__ import annotations

import errno
import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    log_and_warn,
)
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.downloads import NOT_FINITE
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.opening import open_checkpoint, open_entry
from ckptfast.reading.plugin_runs import OutputFolder, output_version, read_any_run
from ckptfast.runs.changes import RunVersion, read_run_version
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.listing import Run, check_is_run, why_steps_may_be_lost
from ckptfast.runs.order import describe_steps, split_history
from ckptfast.storage.base import Location, ReplacedError

Wanted = int | Literal["best"] | None
"""A step, the best one, or ``None`` for the latest that is finite and whole."""

_RETRY_SECONDS = 60.0
"""How soon a damaged step is read again, although its file looks as it did."""


class RunPosition(NamedTuple):
    """Where a follower is in a run."""

    entry: RunEntry | None = None
    """The checkpoint that it has."""
    seen: RunVersion | None = None
    """The run at the last look, from that checkpoint's step on."""
    is_settled: bool = False
    """Whether only a new commit or a rollback can give it another latest step."""
    is_unscanned: bool = False
    """Whether its checkpoint is a trainer's and was taken by name, so that it may not be finite."""


class Look(NamedTuple):
    """The result of one look at a run."""

    position: RunPosition
    """Where the follower is once it has taken ``checkpoint``, or at once if there is none."""
    checkpoint: Checkpoint | None = None
    """It is open, and the caller closes it."""
    lacking: CheckpointError | None = None
    """Why the step that was named cannot be taken yet."""


@dataclass
class _Damage:
    """A save that failed its checks when it was read. A copy of it may yet be completed."""

    entry: RunEntry
    file: str
    found_at: float
    version: str | None = None
    """That of the file before it was read, or ``None`` if that is not known."""


class StepFinder:
    """Looks at a run for a follower, and remembers which of its steps proved damaged.

    Args:
        open_root: Opens a single file or a root, given the save ids of the shards beside it.
    """

    def __init__(
        self,
        run: Location,
        timeout: float,
        open_root: Callable[[Location, list[bytes]], Checkpoint],
    ) -> None:
        self._run, self._timeout, self._open_root = run, timeout, open_root
        self._damaged: dict[int, _Damage] = {}
        self._diverged: dict[int, RunEntry] = {}  # Those whose summaries do not say so.
        self._reported: set[str] = set()

    def look(self, at: RunPosition, wanted: Wanted, began: float) -> Look:
        """Look at the run once, and open the checkpoint to take unless the follower has it.

        A step that has proved damaged since the time ``began`` is not tried again.
        """
        step = at.entry.step if at.entry and at.seen else None
        now = read_run_version(self._run, step)
        if not now.steps:  # It may be the output folder of a trainer, which has other names.
            now = now._replace(rewound=now.rewound + output_version(self._run))
        if wanted is None and at.is_settled and now == at.seen:
            self._damaged.clear()
            return Look(at)
        is_ahead = isinstance(wanted, int) and step is not None and wanted > step
        if is_ahead and now.steps and wanted not in now.steps:
            return Look(at, lacking=self._not_found(wanted, f"Its last is step {max(now.steps)}."))
        look = self._successor(at, now, wanted) or self._from_listing(at, now, wanted, began)
        if look.checkpoint is not None and (entry := look.position.entry) is not None:
            later = {number: found for number, found in now.steps.items() if number >= entry.step}
            return look._replace(position=look.position._replace(seen=now._replace(steps=later)))
        if step is not None and not now.steps:  # The run is gone, and may begin again at any step.
            return look._replace(position=look.position._replace(seen=None, is_settled=False))
        return look

    def is_outdated(self, entry: RunEntry) -> bool:
        """Return whether the run has saved that step anew, or has gone back to before it."""
        history = _history(read_any_run(self._run, self._timeout), None)
        if same_step := next((each for each in history if each.step == entry.step), None):
            return not _is_same_save(same_step, entry)
        return bool(history) and history[0].step < entry.step

    def note_damage(self, entry: RunEntry, error: CorruptCheckpointError) -> None:
        """Pass over a step from now on, until the file that ``error`` names has changed."""
        if error.cause == NOT_FINITE:
            self._diverged[entry.step] = entry
            return
        known = self._damage_of(entry)
        version = known.version if known and known.file == error.file else None
        self._damaged[entry.step] = _Damage(entry, error.file, time.monotonic(), version)

    def is_damaged(self, entry: RunEntry) -> bool:
        """Return whether an earlier read of this save has found damage."""
        return self._damage_of(entry) is not None

    def name_of(self, path: str) -> str:
        """Return a path relative to the run, or unchanged if it is not within the run."""
        return path.removeprefix(str(self._run / "x")[:-1])

    def _damage_of(self, entry: RunEntry) -> _Damage | None:
        known = self._damaged.get(entry.step)
        return known if known and _is_same_save(known.entry, entry) else None

    def _is_still_damaged(self, entry: RunEntry, began: float) -> bool:
        """Return whether there is no reason to read a damaged step again."""
        if (known := self._damage_of(entry)) is None:
            return False
        if known.found_at >= began:
            return True
        version = "unreadable"
        if (name := self.name_of(known.file)) != known.file:
            with suppress(CheckpointError), closing((self._run / name).open()) as handle:
                version = handle.version()
        if version == known.version and began < known.found_at + _RETRY_SECONDS:
            return True
        known.version, known.found_at = version, -math.inf  # It is due until a read has failed.
        return False

    def _successor(self, at: RunPosition, now: RunVersion, wanted: Wanted) -> Look | None:
        """Open a new step, if the run has plainly just gone on, so that no listing is needed."""
        current, seen = at.entry.summary if at.entry else None, at.seen
        if current is None or seen is None or now.rewound != seen.rewound or not now.steps:
            return None
        step = max(now.steps) if wanted is None else wanted
        if not isinstance(step, int) or step not in now.steps or step in self._damaged:
            return None
        if step <= max(seen.steps, default=step):
            return None
        found = now.steps[step]
        try:
            if found.is_file:
                checkpoint = self._open_root(found.location, found.save_ids)
            else:
                checkpoint = open_checkpoint(found.location, timeout=self._timeout)
        except CheckpointError:
            return None  # A listing says what it is.
        summary = checkpoint.summary
        is_later = (summary.sequence or 0) > (current.sequence or 0)
        goes_on = summary.run_id == current.run_id and is_later and summary.step == step
        if isinstance(checkpoint, NativeCheckpoint) and goes_on and summary.finite:
            entry = RunEntry(found.location, step, State.WHOLE, summary)
            return Look(RunPosition(entry, now, wanted is None), checkpoint)
        checkpoint.close()
        return None

    def _from_listing(self, at: RunPosition, now: RunVersion, wanted: Wanted, began: float) -> Look:
        """List the run, and open the checkpoint to take unless the follower has it."""
        run = read_any_run(self._run, self._timeout)
        check_is_run(self._run, run.names)
        if wanted is None:
            at = RunPosition() if at.is_unscanned else at
            entry, is_settled, warnings = self._latest(run, at.entry, began)
        else:
            try:
                entry, is_settled = self._named(run, at.entry, wanted), False
            except CheckpointError as error:
                return Look(at, lacking=error)
            warnings = run.best_warnings(entry) if wanted == "best" else []
            if not entry.commit.finite:
                warnings.append(f"Step {entry.step} of {self._run} holds NaN or infinity.")
        is_new = entry is not None and not _is_same_save(entry, at.entry)
        if entry is not None and is_new:
            warnings += entry.name_warnings()
        unreported, self._reported = [w for w in warnings if w not in self._reported], set(warnings)
        for warning in unreported:
            log_and_warn(warning)
        if entry is None or not is_new:
            return Look(at._replace(seen=now, is_settled=is_settled))
        checkpoint = open_entry(entry, [], self._timeout)
        if not isinstance(run, OutputFolder) and checkpoint.summary.created != _created(entry):
            checkpoint.close()
            raise ReplacedError(f"{entry.location} was replaced while it was being opened.")
        is_unscanned = wanted is not None and checkpoint.format_version is None
        return Look(RunPosition(entry, now, is_settled, is_unscanned), checkpoint)

    def _latest(
        self, run: Run, current: RunEntry | None, began: float
    ) -> tuple[RunEntry | None, bool, list[str]]:
        """Return the latest finite, whole step, whether that is settled, and warnings about it."""
        try:
            run.check_usable()
            run.check_latest_is_known()
        except CheckpointNotFoundError as error:
            return None, False, [f"Waiting for another step. {error.strerror}"]
        except CorruptCheckpointError as error:
            is_known, self._reported = str(error) in self._reported, {str(error)}
            if is_known:
                return None, False, [str(error)]
            raise
        if not run.current:
            hint = why_steps_may_be_lost(run)
            message = f"Found no checkpoint to follow in {self._run}, but {hint}"
            return None, True, [message] if hint else []
        history, chosen, is_settled, diverged = _history(run, current), None, True, []
        for entry in history:
            if not entry.commit.finite:
                diverged.append(entry.step)
            elif _is_same_save(entry, self._diverged.get(entry.step)):
                continue
            elif not _is_same_save(entry, current) and self._is_still_damaged(entry, began):
                is_settled = False
            else:
                chosen = entry
                break
        later = [entry for entry in run.current if chosen is None or entry.step >= chosen.step]
        problems = []
        if any(entry.state is not State.WHOLE for entry in [*later, run.current[-1]]):
            is_settled, problems = False, run.describe_problems()
        if diverged:
            problems.append(f"{describe_steps(sorted(diverged))}, for NaN or infinity.")
        following = f"Following step {chosen.step}" if chosen else f"Waiting for {self._run}"
        warnings = [f"{following}, passing over {problem}" for problem in problems]
        return chosen, is_settled, warnings + (run.order_warnings(history[0]) if history else [])

    def _named(self, run: Run, current: RunEntry | None, wanted: Wanted) -> RunEntry:
        """Return the best step or that of a given number, or raise why it cannot be taken."""
        if wanted == "best":
            return run.candidates(wanted)[0]
        if entry := next((each for each in _history(run, current) if each.step == wanted), None):
            return entry
        for entry in (entry for entry in run.entries if entry.step == wanted):
            if entry.error is not None and entry not in run.abandoned:
                raise entry.error
            raise self._not_found(wanted, "A rollback has abandoned that step.")
        steps = describe_steps(sorted(entry.step for entry in _history(run, None)))
        raise self._not_found(wanted, f"It has {steps}.")

    def _not_found(self, step: Wanted, fact: str) -> CheckpointNotFoundError:
        return CheckpointNotFoundError(
            errno.ENOENT,
            f"{self._run} has no step {step} to follow. {fact} If it is yet to be saved, try again "
            "later, or wait for it with a Follower's update(timeout=).",
        )


def _history(run: Run, current: RunEntry | None) -> list[RunEntry]:
    """Return the whole checkpoints that no rollback has abandoned, newest first.

    If the run has gone on from ``current``, that counts even once it is pruned. So a follower stays
    there when the later steps are of no use, and does not go back to an old milestone.
    """
    if current is not None and (ours := current.commit) not in run.whole:
        commits = (entry.commit for entry in run.current if entry.summary)
        last = max((c.sequence or 0 for c in commits if c.run_id == ours.run_id), default=0)
        if run.abandoned.next_sequence - 1 <= (ours.sequence or 0) < last:  # No rollback since.
            run = run.including([current])
    history, _ = split_history([entry.commit for entry in run.current if entry.summary])
    return [run.whole[commit] for commit in history if commit in run.whole]


def _created(entry: RunEntry) -> float | None:
    return entry.summary.created if entry.summary else None


def _is_same_save(entry: RunEntry, other: RunEntry | None) -> bool:
    """Return whether two whole entries are the same save of a step."""
    if other is None:
        return False
    return (_created(entry), entry.commit.run_id) == (_created(other), other.commit.run_id)
