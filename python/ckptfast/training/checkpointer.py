"""Saves, resumes and prunes the checkpoints of one training run."""

from __future__ import annotations

import dataclasses
import functools
import os
import signal
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any, cast

from ckptfast.arguments import flag, plain_metrics, whole_number
from ckptfast.errors import log_and_warn, logger
from ckptfast.optimizer_steps import check_end_of_job
from ckptfast.pipeline.table import Part
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.group_state import default_group
from ckptfast.ranks.operation import Operation
from ckptfast.records import SaveResult
from ckptfast.reports import RunStatus
from ckptfast.restoring.restore import Restoration
from ckptfast.restoring.saved import RestoreOptions
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run
from ckptfast.runs.order import StepChoice, check_step_choice
from ckptfast.runs.retention import Mode, Retention
from ckptfast.runtime.background import (
    in_background,
    run_in_background,
    wait_for_saves,
    wait_until_idle,
)
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.background import start_save
from ckptfast.saving.incremental.state import Incremental, IncrementalState
from ckptfast.saving.request import CommitIdentity, Replicas, SaveOptions, SaveRequest
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.training.local_tier import LocalTier, TierOptions
from ckptfast.training.outcomes import SaveOutcomes
from ckptfast.training.overlap import deferrable, hold_steps
from ckptfast.training.resume import Resume
from ckptfast.training.save_checks import SaveChecks
from ckptfast.training.schedule import Schedule
from ckptfast.training.status import StatusTracker
from ckptfast.training.step_save import StepSave
from ckptfast.training.writers import take_over
from ckptfast.tree.initial import record_initial_values
from ckptfast.tree.select import Patterns
from ckptfast.tree.unoptimized import watch_gradients

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ckptfast.records import RestoreReport
    from ckptfast.restoring.renaming import Rename


class Checkpointer:
    """The checkpoints of one run, in one folder or under one URL.

    See docs/reference/checkpointer.md.

    ::

        state = {"model": model, "optim": optim, "rng": ckptfast.RNGState()}
        with ckptfast.Checkpointer("runs/a", keep_last=3, every_steps=100) as ckpt:
            last = ckpt.resume(state)
            for step in range(0 if last is None else last + 1, steps):
                ...
                ckpt.save(step, state)

    With a process group initialised, every rank calls ``save``, ``should_save`` and ``resume``
    alike. ``group`` narrows that to some ranks, and ``distributed=False`` to this process.
    Use it from one thread, except for ``request_stop`` and ``status``.

    Args:
        keep_last, keep_best, keep_every: Keep the newest, the best by ``metric`` and ``mode``, and
            the first save at or past each multiple of a step. With none, nothing is deleted.
        keep_if: A function of a step. The steps that it accepts are never pruned.
        mode: ``"min"`` or ``"max"``. A metric with a name such as ``"loss"`` needs none.
        every_steps, every_seconds: ``save`` skips the calls in between.
        save_on_sigterm: Have SIGTERM do what ``request_stop`` does.
        overlap: Copy parameters and optimizer state during the next forward and backward pass.
            Nothing but an optimizer step may change them meanwhile.
        on_commit: Called with each ``SaveResult`` on rank 0, after the commit and before pruning,
            on the thread that wrote the save.
        incremental: ``"reuse"`` does not store unchanged chunks again. ``"delta"`` also stores
            changed ones as differences, in chains of ``full_every`` saves. By default a chain
            goes on while a restore stays quick, for at most 20 saves.
        local: A folder on this node, such as one in ``/dev/shm``. Saves commit there first, and
            every ``durable_every``-th is copied on to ``directory``. See docs/reference/local.md.
        local_copies: How many nodes hold each shard. With ``local``, ``directory`` may be ``None``.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        keep_if: Callable[[int], bool] | None = None,
        metric: str | None = None,
        mode: Mode | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        save_on_sigterm: bool = False,
        overlap: bool = False,
        on_commit: Callable[[SaveResult], object] | None = None,
        incremental: Incremental | bool | None = None,
        full_every: int | None = None,
        local: str | os.PathLike[str] | None = None,
        durable_every: int = 1,
        local_copies: int = 1,
        compression: Compression | None = "auto",
        replicas: Replicas = "verify",
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
        group: ProcessGroup | None = None,
        distributed: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        distributed, overlap = flag("distributed", distributed, True), flag("overlap", overlap)
        if group is not None and not distributed:
            raise ValueError("group= makes a Checkpointer collective: leave out distributed=False")
        if not (on_commit is None or callable(on_commit)):
            raise TypeError(f"on_commit must be a function of a SaveResult, not {on_commit!r}")
        if full_every is not None:
            full_every = whole_number("full_every", full_every, 1)
        self._incremental = IncrementalState.of(incremental, full_every)
        self._options = SaveOptions(
            compression=cast(Compression, compression), replicas=replicas, allow_pickle=allow_pickle
        )
        self._timeout = timeout = check_timeout(timeout)
        self._retention = Retention(
            keep_last=keep_last,
            keep_best=keep_best,
            keep_every=keep_every,
            keep_if=keep_if,
            metric=metric,
            mode=mode,
        )
        self._group, self._distributed, self._on_commit = group, distributed, on_commit
        tier = TierOptions.of(local, durable_every, local_copies, directory is not None)
        self._durable: Catalog | None = None
        self._tier: LocalTier | None = None
        self._name = "no directory"  # The run, in words that are the same on all ranks.
        if directory is not None or tier is None:
            folder = locate(cast(str, directory), timeout=timeout, storage_options=storage_options)
            self._durable, self._name = Catalog(folder, self._retention, on_commit), str(folder)
        if tier is not None:
            is_incremental = self._incremental is not None
            self._tier = LocalTier(tier, self._durable, self._retention, is_incremental, timeout)
            self._name += ", with a local tier"
        self._folder = str(self._durable.location) if self._durable else tier and tier.path
        holders = self._durable, self._tier and self._tier.local
        self._folders = [holder.location for holder in holders if holder]
        self._status = StatusTracker(self._tier)
        self._outcomes = SaveOutcomes(self._durable, self._tier, self._incremental, self._status)

        hooks = ExitStack()
        self._unhook = weakref.finalize(self, hooks.close)
        self._schedule = Schedule(every_steps, every_seconds, save_on_sigterm)
        hooks.callback(self._schedule.close)
        self._overlap = overlap
        if overlap:
            hooks.callback(hold_steps().remove)

        if self._tier is not None:
            self._tier.close_with(self)
        self._has_met = False
        self._answer: tuple[int, bool] | None = None  # From should_save, for the save that follows.
        self._warn_once = functools.cache(log_and_warn)
        self._checks = SaveChecks(self._durable, self._tier, metric, self._warn_once)
        self._preempted = False
        self._last_restore: RestoreReport | None = None

    def save(
        self,
        step: int,
        state: Any,
        *,
        select: Patterns = None,
        exclude: Patterns = None,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        blocking: bool = False,
        force: bool = False,
    ) -> bool:
        """Save ``state`` as it is now, if ``step`` is due or ``force`` is set. Returns whether so.

        The write goes on in the background unless ``blocking``. If it fails, the next ``save``,
        ``wait`` or ``close`` raises. ``select`` and ``exclude`` are those of ``ckptfast.save``.
        """
        step = whole_number("step", step, 0)
        blocking, force = flag("blocking", blocking), flag("force", force)
        operation = self._operation()
        due = self._is_due(step, operation) or force
        if not self._has_met:
            self._has_met = True  # Whatever comes of it, since the ranks may not all learn that.
            self._lock(operation)
        self._checks.record_rollback(operation)
        if not due:
            self._answer = None
            # Ranks finish at different moments, so they wait for a step at which all can raise.
            if operation.group is None:
                if self._outcomes.pending is not None and self._outcomes.pending.done():
                    self._outcomes.collect()
                self._outcomes.check_copies()
            return False

        # What fails here fails on all ranks, and the step stays due for another try.
        meeting = operation.meet("Checkpointer.save", f"{self._name} {step}")
        with self._status.stalling(operation.began), meeting as comm:
            self._outcomes.collect()
            self._schedule.agree_on_stop(comm, operation)
            blocking = blocking or self._schedule.stopping
            wait_for_saves(run=self._folders if blocking else None)
            options = dataclasses.replace(
                self._options, select=select, exclude=exclude, metadata=metadata
            )
            identity = CommitIdentity(
                step=step,
                metrics=plain_metrics(metrics),
                ranking=self._retention.ranking,
                forced=force or blocking,
            )
            request = SaveRequest(operation, [], options, identity, self._incremental, for_run=True)
            save = StepSave(request, self._durable, self._tier, self._on_commit)
            save.agree(comm, functools.partial(self._checks.check, step, bool(options.partial)))
        self._checks.note_save(step)
        with self._status.saving(step), operation.running():
            try:
                if blocking:
                    self._status.committed(result := save_now(state, save.request, self._folders))
                    save.replicate(result)
                else:
                    overlap = self._overlapped_parts(state)
                    after = self._status.on_commit(save.after_commit)
                    self._outcomes.pending = start_save(
                        state, save.request, overlap=overlap, after=after
                    )
                    self._status.pending = self._outcomes.pending
            except BaseException:
                self._outcomes.note_failed_save()
                raise
            if blocking:
                self._outcomes.finish_blocking(save, result, self._note_saved)
            else:
                self._note_saved()
        return True

    def _lock(self, operation: Operation) -> None:
        """Check that all ranks mean the same run, and have rank 0 lock its durable folder."""
        with operation.meet("Locking the run folder", self._name) as comm:
            comm.agree(self._name, "the run folder")
            take_over(self._tier or self._durable, self._folders, self._unhook)
            if self._tier is not None:
                self._tier.check_apart()
            if self._durable is not None and comm.rank == 0:
                self._durable.lock()
            comm.barrier()

    def _note_saved(self) -> None:
        self._answer = None
        self._preempted = self._schedule.stopping
        self._schedule.saved()

    def request_stop(self) -> None:
        """Have ``save`` save, wait until that is durable, and set ``preempted``, on all ranks.

        One rank may call it alone, from a signal handler or any thread.
        """
        self._schedule.request_stop()

    def should_save(self, step: int) -> bool:
        """Whether ``save(step, ...)`` would save, so that costly metrics can wait until then."""
        return self._is_due(whole_number("step", step, 0), self._operation())

    def _is_due(self, step: int, operation: Operation) -> bool:
        if not self._unhook.alive:
            raise ValueError(f"the Checkpointer of {self._folder} is closed")
        if self._answer is None or self._answer[0] != step:
            self._answer = step, self._schedule.due(step, operation)
        return self._answer[1]

    def resume(
        self,
        state: Any,
        step: StepChoice = None,
        *,
        strict: bool = True,
        select: Patterns = None,
        exclude: Patterns = None,
        rename: Rename = None,
    ) -> int | None:
        """Restore ``state`` in place, and return the step; ``None`` if the run has no checkpoint.

        It takes the latest checkpoint that is whole and holds enough to continue from. A ``step``
        is restored or raises, and the next call of ``save`` then abandons the later steps. The
        other arguments are those of ``restore``.
        """
        resumed, resume = self._resume(
            state, step, strict=strict, select=select, exclude=exclude, rename=rename
        )
        resume.announce(resumed, self._last_restore)
        return resumed

    def _resume(self, state: Any, step: StepChoice, **how: Any) -> tuple[int | None, Resume]:
        """Do all of ``resume`` but announce it. Return the step, and what it has to say."""
        if (step := check_step_choice(step)) == "best":
            self._retention.require_ranking()
        operation = self._operation()
        with operation.meet("Checkpointer.resume", self._name) as comm:
            self._outcomes.collect()  # A save in flight may still be reading the tensors.
            if self._tier is not None:
                take_over(self._tier, self._folders, self._unhook)
            wait_until_idle(self._folders)
            options = RestoreOptions(**how, allow_pickle=self._options.allow_pickle)
            comm.agree([self._name, step], "the run folder and the step to resume")
        resume = Resume(
            step,
            lambda place: Restoration(state, place, options, operation, resumes=True).run(),
            operation,
            self._durable,
            self._tier,
            self._retention.ranking,
            self._incremental,
        )
        if (outcome := resume.run()) is None:
            record_initial_values(state)
            watch_gradients(state)
        resumed, self._last_restore = outcome or (None, None)
        self._checks.note_resume(resumed, None if step is None else resume.commit)
        self._answer = None
        self._schedule.restart(resumed)
        self._status.resumed(resumed, resume.listed, operation)
        return resumed, resume

    def wait(self) -> SaveResult | None:
        """Wait for the save in flight, and raise if it failed. Returns the last one committed."""
        self._outcomes.collect()
        with self._status.noting_errors():
            result = self._tier and self._tier.make_durable()
        self._outcomes.check_copies()
        self._outcomes.issue_warnings()
        return result or self._outcomes.result

    def close(self) -> None:
        """``wait``, then release the folder and the hooks. Reading still works afterwards.

        A SIGTERM that no save has answered then goes to the handler that was there before.
        """
        self._close(is_failing=False)
        check_end_of_job()

    def _close(self, is_failing: bool) -> None:
        """Wait for the save in flight, and release all. A job that ``is_failing`` waits less."""
        durable, tier = self._durable, self._tier

        def close_folders() -> None:
            if tier is not None:
                tier.close(is_failing)
            elif durable is not None:
                durable.close()

        def release() -> None:
            if self._outcomes.pending is None:
                close_folders()
            else:  # The wait was interrupted, and the save goes on.
                run_in_background(close_folders)

        if self._outcomes.pending is not None and self._outcomes.pending._is_inherited():
            self._outcomes.pending = None
        with ExitStack() as afterwards:
            for call in self._pass_on_sigterm, self._unhook, release:
                afterwards.callback(call)
            self._outcomes.collect()
        self._outcomes.issue_warnings()

    def _pass_on_sigterm(self) -> None:
        """Raise again a SIGTERM that was caught, and that no save has answered."""
        if self._schedule.take_unanswered_signal():
            logger.warning("Passing on a SIGTERM that no durable save has answered.")
            wait_until_idle()  # By default the signal ends the process, and its other saves.
            signal.raise_signal(signal.SIGTERM)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_fine = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            if is_fine:
                self.close()
            else:
                self._close(is_failing=True)
        except Exception as failure:
            if error is None or is_fine:
                raise
            note = f"Closing the Checkpointer of {self._folder} also failed: {failure}"
            logger.error("%s", note)
            if hasattr(error, "add_note"):
                error.add_note(note)

    def steps(self) -> list[int]:
        """The steps in the folder, in the order of their commits."""
        return [commit.step for commit in self._listing().whole]

    @property
    def latest(self) -> str | None:
        """The path of the checkpoint committed last, or ``None`` if the run has none."""
        run = self._listing()
        latest = next(iter(run.candidates()), None)
        for doubt in run.order_warnings(latest) + latest.name_warnings() if latest else ():
            self._warn_once(doubt)
        return _path_of(latest)

    @property
    def best(self) -> str | None:
        """The path of the best checkpoint by ``metric``, or ``None`` if none has that metric."""
        ranking = self._retention.require_ranking()
        return _path_of(self._listing().best(ranking))

    @property
    def last_restore(self) -> RestoreReport | None:
        """The report of the last ``resume``."""
        return self._last_restore

    @property
    def preempted(self) -> bool:
        """Whether a checkpoint has been committed because of a stop. The same on every rank."""
        return self._preempted

    @property
    def status(self) -> RunStatus:
        """Where the saves stand. It never waits or raises, and needs no other rank."""
        return self._status.read()

    def _operation(self) -> Operation:
        group = default_group() if self._group is None and self._distributed else self._group
        return Operation(group, self._timeout, warnings=self._outcomes.warnings)

    def _overlapped_parts(self, state: Any) -> Callable[[Part], bool] | None:
        """Return a test for the tensors that may be copied after ``save`` has returned."""
        if not self._overlap:
            return None
        if (defer := deferrable(state)) is None:
            self._warn_once(
                "overlap=True has no effect: the state holds no optimizer whose step ckptfast can "
                "hold back, so all of it is copied at once. Pass a torch optimizer itself, not its "
                "state_dict()."
            )
        return defer

    def _listing(self) -> Run:
        """List the run, after the save in flight and the copies that are due."""
        if self._outcomes.pending is not None:
            wait_until_idle(self._folders)  # It collects no failure: one rank alone may be asking.
        tier = self._tier
        if tier is not None and tier.is_open and not in_background():
            tier.replicator.wait_until_idle()
        run = self._durable.read() if self._durable else cast(LocalTier, tier).read()
        run.check_usable()
        for flaw in run.describe_problems():
            self._warn_once(f"Leaving out {flaw}")
        return run


def _path_of(entry: RunEntry | None) -> str | None:
    return None if entry is None else str(entry.location)
