"""``restore``, which puts a checkpoint into live objects, and its steps across ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ckptfast.errors import CheckpointError, StateMismatchError, warn
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.downloads import Download
from ckptfast.reading.opening import PathOrFile, with_checkpoint
from ckptfast.reading.updates import Updater
from ckptfast.records import RestoreReport, key_name
from ckptfast.restoring import assumed
from ckptfast.restoring.apply import Applier, TargetChanges
from ckptfast.restoring.containers import caching_log_checks
from ckptfast.restoring.diagnosis import mismatch_error, raise_if_mismatched
from ckptfast.restoring.matching import Matcher, check_targets
from ckptfast.restoring.plan import Plan
from ckptfast.restoring.renaming import Rename
from ckptfast.restoring.repeats import Repeats
from ckptfast.restoring.saved import RestoreOptions, SavedState
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Meter, Progress
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.storage.base import ReplacedError
from ckptfast.storage.urls import without_credentials
from ckptfast.tree.instances import warn_of_stand_ins
from ckptfast.tree.select import Patterns

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

_REOPENINGS = 2
_MANY_TENSORS = 10_000
"""From this many on, the garbage collector stays paused while they are read and handed over."""


def restore(
    targets: Any,
    path: PathOrFile,
    *,
    step: StepChoice = None,
    strict: bool = True,
    select: Patterns = None,
    exclude: Patterns = None,
    rename: Rename = None,
    group: ProcessGroup | None = None,
    allow_pickle: bool = False,
    timeout: float = TIMEOUT,
    progress: Progress = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RestoreReport:
    """Put a checkpoint back into live objects, in place, and say what was and was not restored.

    >>> state = {"model": model, "optim": optim, "epoch": 0}
    >>> print(ckptfast.restore(state, "runs/a/last.ckpt"))

    ``targets`` has the form of what was saved, less any top-level keys that you do not want. Keys,
    shapes and dtypes are checked before anything changes. Every ``CheckpointError`` from this call
    has a ``report`` of what had been found and changed.

    Args:
        step: If ``path`` is a run folder: a step, or ``"best"``, in place of the latest.
        strict: Raise for missing and unexpected keys, instead of only reporting them.
        select: Globs or tuples of keys. Only what they match is restored.
        exclude: The same, for what to leave as it is.
        rename: New key prefixes by old, or a function of a saved key's name, such as
            ``"model/fc.weight"``. An optimizer's state follows its parameters.
        group: Restore on all ranks of this process group together.
        allow_pickle: Unpickle values that were saved with ``allow_pickle``. That can run any code.
        timeout: Seconds without progress after which the call fails.
        progress: ``True`` for a bar, or a function of the bytes done and in all.
        storage_options: Passed to fsspec for a URL.
    """
    operation = Operation(group, timeout, progress, name="restore")
    with operation.failing_together("restore"):
        options = RestoreOptions(
            strict=strict, select=select, exclude=exclude, rename=rename, allow_pickle=allow_pickle
        )
    return Restoration(targets, path, options, operation).run(step, storage_options)


def restore_leniently(targets: Any, checkpoint: Checkpoint, comm: Communicator) -> RestoreReport:
    """Restore with ``strict=False`` from a checkpoint that is open already."""
    call = Restoration(targets, checkpoint.name, RestoreOptions(strict=False), Operation())
    try:
        call.attempt(checkpoint, comm)
    except CheckpointError as error:
        error.report = call.report(complete=False)
        raise
    return call.report(complete=True)


class Restoration:
    """One restore, resume or update of a follower. It starts again if the save is replaced.

    ``resumes`` adds the checks that the checkpoint is enough to continue training from. A follower
    gives ``following``: its updater limits the writes to tensors that have changed, and its
    download serves the reads. While that ``keeps_all``, an attempt only reads and checks.
    """

    def __init__(
        self,
        targets: Any,
        path: PathOrFile,
        options: RestoreOptions,
        operation: Operation,
        *,
        following: tuple[Updater, Download] | None = None,
        resumes: bool = False,
    ) -> None:
        self._path, self._following, self._resumes = path, following, resumes
        self._download = following[1] if following else None
        self._targets, self._options = targets, options
        self._operation = operation
        self._name = without_credentials(str(path))
        self._plan: Plan | None = None
        self._changes = TargetChanges()
        self._disagreements = 0

    def run(
        self, step: StepChoice = None, storage_options: Mapping[str, Any] | None = None
    ) -> RestoreReport:
        """Open the checkpoint and restore it, on all ranks together."""
        try:
            with self._operation.meet("restore") as comm:
                check_targets(self._targets)
                with_checkpoint(
                    self._path,
                    lambda checkpoint: self.attempt(checkpoint, comm),
                    step=step,
                    timeout=self._operation.timeout,
                    storage_options=storage_options,
                )
        except CheckpointError as error:
            error.report = self.report(complete=False)
            raise
        return self.report(complete=True)

    @caching_log_checks()
    def attempt(self, checkpoint: Checkpoint, comm: Communicator) -> None:
        """Restore from an open checkpoint, on all ranks together.

        Raises ``ReplacedError`` if a writer replaces it meanwhile. Call it again with the new one.
        """
        self._name, self._plan = checkpoint.name, None
        self._changes.start_again()
        self._check_same_save(checkpoint, comm)
        with ExitStack() as pause:
            pause.enter_context(gc_paused())
            try:
                self._execute(checkpoint, comm, resume_gc=pause.close)
            finally:
                if self._plan is not None:
                    self._plan.release()
        comm.barrier()

    def _execute(
        self, checkpoint: Checkpoint, comm: Communicator, resume_gc: Callable[[], None]
    ) -> None:
        """Plan, check, read and apply. ``resume_gc`` ends the pause of the garbage collector."""
        progress, timeout = self._operation.progress, self._operation.timeout
        together = functools.partial(_on_all_ranks, comm, checkpoint)
        with checkpoint.parsing():
            plan = self._make_plan(checkpoint, comm)
            compared = self._following[0].base_checksums if self._following else {}
            assumed.check_before(plan, self._targets, comm, compared)
            if self._resumes:
                with comm.metered(None, "Comparing", 0, timeout) as meter:
                    plan.unchanged = together(lambda: assumed.unchanged_fills(plan, meter))
            applier = Applier(plan, self._changes, self._download)
            repeats = Repeats(plan, self._targets)
            if len(plan.fills) < _MANY_TENSORS:
                resume_gc()
            with comm.metered(progress, "Restoring", applier.allocate(), timeout) as meter:
                together(lambda: self._stage(plan, applier, meter))
                if self._only_fetches:
                    with suppress(StateMismatchError):  # It is for the checksums that it reads.
                        assumed.check_after(plan, comm)
                    return
                together(lambda: applier.fill(meter))
        applier.apply(comm.heartbeat, before_values=resume_gc)
        repeats.tie()
        with checkpoint.parsing():
            assumed.check_after(plan, comm)

    @property
    def _only_fetches(self) -> bool:
        return self._download is not None and self._download.keeps_all

    def _check_same_save(self, checkpoint: Checkpoint, comm: Communicator) -> None:
        """Raise ``ReplacedError`` on all ranks if they opened different saves, to retry."""
        if comm.size == 1 or comm.exchange(checkpoint.identity, lambda ids: len(set(ids)) == 1):
            return
        self._disagreements += 1
        if self._disagreements > _REOPENINGS:
            comm.agree(checkpoint.identity, f"the save that they see at {checkpoint.name}")
        raise ReplacedError(f"{checkpoint.name} was replaced while the ranks opened it")

    def _make_plan(self, checkpoint: Checkpoint, comm: Communicator) -> Plan:
        """Match the targets with the checkpoint on all ranks, and raise if they do not fit."""

        def match() -> Matcher:
            saved = SavedState(checkpoint, self._options, comm.rank, comm.size)
            self._plan = Plan(saved, self._resumes)
            return Matcher(self._plan, self._targets)

        matcher = _on_all_ranks(comm, checkpoint, match)
        plan = matcher.plan
        taken = matcher.claimed_keys(comm)
        _on_all_ranks(comm, checkpoint, lambda: matcher.finish(taken))
        self._changes.refuse_mixed_saves(plan)
        result = plan.result
        if result.is_fatal(strict=self._options.strict):
            result.confirm([*result.maybe_missing, *result.maybe_unexpected])
            raise mismatch_error(plan)
        # A rank may have nothing to restore, as long as it lacks nothing and another rank has.
        work = result.matched or result.maybe_unexpected or result.warnings or plan.matched_buffers
        if not comm.any(bool(work)):
            raise mismatch_error(plan)
        return plan

    def _stage(self, plan: Plan, applier: Applier, meter: Meter) -> None:
        """Do all that comes before the first change of a target, and raise for any mismatch."""
        applier.stage(meter)
        raise_if_mismatched(plan)
        if not self._only_fetches:
            for message in plan.result.warnings:
                warn(message)
            warn_of_stand_ins(plan.result.untrusted)
        if self._following is not None:
            applier.pick_changed(*self._following, meter)

    def report(self, *, complete: bool) -> RestoreReport:
        """Return what has been found and changed so far. ``complete`` says that all succeeded."""
        plan, changes = self._plan, self._changes
        restored = plan.result.matched if complete and plan is not None else changes.restored
        changed = (path for path in restored if path not in changes.unchanged)
        return dataclasses.replace(
            RestoreReport(path=self._name)
            if plan is None
            else plan.result.report(plan.saved.checkpoint),
            complete=complete,
            restored=tuple(dict.fromkeys(map(key_name, changed))),
            damaged=tuple(map(key_name, changes.damaged)),
        )


def _on_all_ranks(comm: Communicator, checkpoint: Checkpoint, step: Callable[[], T]) -> T:
    """Run ``step``, and return its result once it has succeeded on every rank.

    A ``ReplacedError`` on one rank is raised on all, so that they start again together.
    """
    try:
        result = step()
    except ReplacedError:
        comm.any(True)
        raise
    if comm.any(False):
        raise ReplacedError(f"{checkpoint.name} was replaced while another rank read it")
    return result
