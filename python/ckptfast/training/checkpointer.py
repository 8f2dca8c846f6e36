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
from typing import TYPE_CHECKING, Any, cast, get_args

from ckptfast.arguments import choice, flag, plain_metrics, whole_number
from ckptfast.errors import StateMismatchError, log_and_warn, logger, warn
from ckptfast.format.schema import Ranking
from ckptfast.pipeline.writer import Compression, Part
from ckptfast.ranks.group_state import default_group
from ckptfast.ranks.operation import Operation
from ckptfast.records import SaveResult
from ckptfast.restoring.restore import Restoration
from ckptfast.restoring.saved import RestoreOptions
from ckptfast.runs.entries import RunEntry
from ckptfast.runs.listing import Run
from ckptfast.runs.order import StepChoice, check_step_choice, describe_steps
from ckptfast.runs.retention import Mode, Retention
from ckptfast.runtime.background import run_in_background, wait_for_saves, wait_until_idle
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.saving.background import PendingSave, start_save
from ckptfast.saving.incremental.state import Incremental, IncrementalState
from ckptfast.saving.request import (
    Replicas,
    SaveRequest,
)
from ckptfast.saving.save import save_now
from ckptfast.storage import locate
from ckptfast.training.overlap import deferrable, hold_steps
from ckptfast.training.route import Booking, DirectRoute, Policy, Route, StepOptions
from ckptfast.training.schedule import Schedule
from ckptfast.training.tier.options import TierOptions
from ckptfast.training.tier.route import TieredRoute
from ckptfast.tree.initial import record_initial_values
from ckptfast.tree.select import Patterns

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ckptfast.records import RestoreReport
    from ckptfast.restoring.renaming import Rename


class Checkpointer:
    """The checkpoints of one run, in one folder or under one URL. See docs/training.md.

    ::

        state = {"model": model, "optim": optim, "rng": ckptfast.RNGState()}
        with ckptfast.Checkpointer("runs/a", keep_last=3, every_steps=100) as ckpt:
            last = ckpt.resume(state)
            for step in range(0 if last is None else last + 1, steps):
                ...
                ckpt.save(step, state)

    With a process group initialised, every rank calls ``save``, ``should_save`` and ``resume``
    alike. ``group`` narrows that to some ranks, and ``distributed=False`` to this process.
    Use it from one thread.

    Args:
        keep_last, keep_best, keep_every: Keep the newest, the best by ``metric`` and ``mode``, and
            the multiples of a step. With none of them, nothing is deleted.
        every_steps, every_seconds: ``save`` skips the calls in between.
        save_on_sigterm: After SIGTERM, ``save`` saves at once, waits, and sets ``preempted``.
        overlap: Copy parameters and optimizer state during the next forward and backward pass.
            Nothing but an optimizer step may change them meanwhile.
        on_commit: Called with each ``SaveResult`` on rank 0, after the commit and before pruning,
            on the thread that wrote the save.
        incremental: ``"reuse"`` does not store unchanged chunks again. ``"delta"`` also stores
            changed ones as differences, in chains of ``full_every`` saves. By default a chain
            goes on while a restore stays quick, for at most 20 saves.
        local: A folder on this node, such as one in ``/dev/shm``. Saves commit there first, and
            every ``durable_every``-th is copied on to ``directory``. See docs/local.md.
        local_copies: How many nodes hold each shard. With ``local``, ``directory`` may be ``None``.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Mode = "min",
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
        mode = choice("mode", mode, get_args(Mode))
        if group is not None and not distributed:
            raise ValueError("group= makes a Checkpointer collective: leave out distributed=False")
        if not (on_commit is None or callable(on_commit)):
            raise TypeError(f"on_commit must be a function of a SaveResult, not {on_commit!r}")
        if full_every is not None:
            full_every = whole_number("full_every", full_every, 1)
        self._lineage = IncrementalState.of(incremental, full_every)
        self._options = StepOptions(
            compression=cast(Compression, compression),
            replicas=replicas,
            allow_pickle=allow_pickle,
            timeout=check_timeout(timeout),
            ranking=None if metric is None else Ranking(metric, mode),
        )
        self._retention = Retention(
            keep_last=keep_last,
            keep_best=keep_best,
            keep_every=keep_every,
            metric=metric,
            mode=mode,
        )
        timeout = self._options.timeout
        policy = Policy(self._retention, self._lineage, on_commit, timeout)
        tier = TierOptions.of(local, durable_every, local_copies, directory is not None)
        direct = None
        if directory is not None or tier is None:
            folder = locate(cast(str, directory), timeout=timeout, storage_options=storage_options)
            direct = DirectRoute(folder, policy)
        self._route: Route = TieredRoute(direct, tier, policy) if tier else cast(Route, direct)
        self._folder = self._route.folder
        self._group = group
        self._distributed = distributed

        hooks = ExitStack()
        self._unhook = weakref.finalize(self, hooks.close)
        self._schedule = Schedule(every_steps, every_seconds, save_on_sigterm)
        hooks.callback(self._schedule.close)
        self._overlap = overlap
        if overlap:
            hooks.callback(hold_steps().remove)

        self._route.close_with(self)
        self._has_met = False
        self._late_failure: Exception | None = None  # Of on_commit, for all ranks to raise.
        self._position: int | None = None  # The step last resumed, or whose save last began.
        self._inherited: list[int] = []  # The steps for whose sake a save was refused.
        self._answer: tuple[int, bool] | None = None  # From should_save, for the save that follows.
        self._pending: PendingSave | None = None
        self._result: SaveResult | None = None
        self._warned: set[str] = set()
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
            with operation.meet("Locking the run folder", self._route.name) as comm:
                comm.agree(self._route.name, "the run folder")
                self._route.lock(operation, comm)
                comm.barrier()
        if not due:
            self._answer = None
            # Ranks finish at different moments, so they wait for a step at which all can raise.
            if operation.group is None and self._pending is not None and self._pending.done():
                self._collect()
            if operation.group is None:
                self._route.check()
            return False

        # What fails here fails on all ranks, and the step stays due for another try.
        with operation.meet("Checkpointer.save", f"{self._route.name} {step}") as comm:
            self._collect()
            wait_for_saves()
            options = dataclasses.replace(
                self._options,
                select=select,
                exclude=exclude,
                metadata=metadata,
                step=step,
                metrics=plain_metrics(metrics),
                lineage=self._lineage,
            )
            blocking = blocking or self._schedule.stopping
            booking = self._route.book(step, options, force or blocking, operation, comm)
            if comm.rank == 0:
                self._check(step, options)
            comm.agree(step, "the step to save")
        options = booking.options
        request = SaveRequest(
            operation, booking.destinations, options, options, self._lineage, True
        )
        self._position = step  # Even a save that is interrupted may commit.
        try:
            if blocking:
                booking.secure(result := save_now(state, request))
            else:
                self._pending = start_save(
                    state,
                    request,
                    overlap=self._defer(state),
                    after=booking.finish,
                )
        except BaseException:
            self._route.failed()
            raise
        if blocking:
            self._finish_blocking(booking, result, operation)
        else:
            self._saved()
        return True

    def _saved(self) -> None:
        self._answer = None
        self._preempted = self._schedule.stopping
        self._schedule.saved()

    def _finish_blocking(self, booking: Booking, result: SaveResult, operation: Operation) -> None:
        failure = _failure_of(lambda: booking.notify(result))
        self._route.make_durable()
        failure = failure or _failure_of(self._route.check)
        self._saved()
        if failure is not None:
            if operation.group is None:
                raise failure
            logger.error("on_commit failed, and the next call will raise that: %r", failure)
            self._late_failure = failure
        self._report(result)

    def should_save(self, step: int) -> bool:
        """Whether ``save(step, ...)`` would save, so that costly metrics can wait until then."""
        return self._is_due(whole_number("step", step, 0), self._operation())

    def _is_due(self, step: int, operation: Operation) -> bool:
        if not self._unhook.alive:
            raise ValueError(f"the Checkpointer of {self._folder} is closed")
        if self._answer is None or self._answer[0] != step:
            self._answer = step, self._schedule.due(step, operation, self._options.timeout)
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
        is restored or raises. The other arguments are those of ``restore``.
        """
        if (step := check_step_choice(step)) == "best":
            self._require_metric()
        operation = self._operation()
        with operation.meet("Checkpointer.resume", self._route.name) as comm:
            self._collect()  # A save in flight may still be reading the tensors.
            options = RestoreOptions(
                strict=strict,
                select=select,
                exclude=exclude,
                rename=rename,
                allow_pickle=self._options.allow_pickle,
            )
            comm.agree([self._route.name, step], "the run folder and the step to resume")
        outcome = self._route.resume(
            step,
            lambda place: Restoration(state, place, options, operation, resumes=True).run(),
            operation,
        )
        if outcome is None:
            record_initial_values(state)
        self._position, self._last_restore = outcome or (None, None)
        self._answer = None
        self._schedule.restart(self._position)
        return self._position

    def wait(self) -> SaveResult | None:
        """Wait for the save in flight, and raise if it failed. Returns the last one committed."""
        self._collect()
        result = self._route.make_durable()
        self._route.check()
        self._complain()
        return result or self._result

    def close(self) -> None:
        """``wait``, then release the folder and the hooks. Reading still works afterwards.

        A SIGTERM that no save has answered then goes to the handler that was there before.
        """
        self._close(is_failing=False)

    def _close(self, is_failing: bool) -> None:
        def release() -> None:
            if self._pending is None:
                self._route.close(is_failing)
            else:  # The wait was interrupted, and the save goes on.
                run_in_background(functools.partial(self._route.close, is_failing))

        if self._pending is not None and self._pending._is_inherited():
            self._pending = None
        with ExitStack() as afterwards:
            for call in self._pass_on_sigterm, self._unhook, release:
                afterwards.callback(call)
            self._collect()
        self._complain()

    def _pass_on_sigterm(self) -> None:
        if self._schedule.take_unserved():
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
        latest = next(iter(run.latest_first()), None)
        for doubt in run.order_warnings(latest) + latest.name_warnings() if latest else ():
            self._warn_once(doubt)
        return _path_of(latest)

    @property
    def best(self) -> str | None:
        """The path of the best checkpoint by ``metric``, or ``None`` if none has that metric."""
        self._require_metric()
        return _path_of(self._listing().best(self._retention.ranking))

    @property
    def last_restore(self) -> RestoreReport | None:
        """The report of the last ``resume``."""
        return self._last_restore

    @property
    def preempted(self) -> bool:
        """Whether a checkpoint has been committed because of SIGTERM. The same on every rank."""
        return self._preempted

    def _operation(self) -> Operation:
        return Operation(
            default_group() if self._group is None and self._distributed else self._group,
            self._options.timeout,
            warnings=self._route.complaints,
        )

    def _defer(self, state: Any) -> Callable[[Part], bool] | None:
        if not self._overlap:
            return None
        if (defer := deferrable(state)) is None:
            self._warn_once(
                "overlap=True has no effect: the state holds no optimizer whose step ckptfast can "
                "hold back, so all of it is copied at once. Pass a torch optimizer itself, not its "
                "state_dict()."
            )
        return defer

    def _collect(self) -> None:
        if (failure := self._late_failure) is not None:
            self._late_failure = None
            raise failure
        if (pending := self._pending) is None:
            return
        try:
            result = pending.result()
        except BaseException:
            self._route.failed()
            raise
        finally:
            if pending.done():
                self._pending = None
        self._report(result)

    def _report(self, result: SaveResult) -> None:
        was_finite = self._result is None or self._result.finite
        self._result = result
        if was_finite and not result.finite:
            log_and_warn(
                f"{result.path} holds NaN or infinity. It was saved and flagged, and the last "
                "finite checkpoint will not be deleted."
            )
        self._complain()

    def _complain(self) -> None:
        while self._route.complaints:
            warn(self._route.complaints.pop(0))

    def _check(self, step: int, options: StepOptions) -> None:
        """Refuse a save that would lose state, and warn of one that may surprise its caller."""
        metrics = options.metrics
        if options.partial and self._route.is_complete(step):
            raise StateMismatchError(
                f"Cannot save step {step} with select= or exclude=: it would replace the complete "
                f"checkpoint of that step in {self._folder}. Save the part to a path of its own, "
                "with ckptfast.save."
            )
        first = step if self._position is None else min(step, self._position + 1)
        first += step == self._position  # Saving a step again merely replaces it.
        overtaken = sorted(self._route.overtaken(first))
        if self._position is None:  # These are another job's, and this one has not resumed.
            self._inherited = overtaken = overtaken or [s for s in self._inherited if s >= step]
        if overtaken and self._position is None:
            raise StateMismatchError(
                f"Cannot save step {step}: {self._folder} already has {describe_steps(overtaken)}, "
                "and this job has not resumed from it. Call resume() first, with step= to go back "
                "to an earlier one, or use another folder for a new run."
            )
        if overtaken:
            log_and_warn(
                f"Saving step {step}, although {self._folder} already has "
                f"{describe_steps(overtaken)}. This save becomes the latest. Each of those stays "
                "until the run reaches its step, and may then be replaced or pruned: copy out any "
                "that you want."
            )
        metric = self._retention.metric
        if metric and metrics and metric not in metrics and not self._route.has_metric():
            self._warn_once(
                f"metrics has {sorted(metrics)} but not {metric!r}. A checkpoint without it is "
                "never the best, and nothing is pruned until one has it."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log_and_warn(message)

    def _require_metric(self) -> None:
        if self._retention.metric is None:
            raise ValueError("to find the best checkpoint, give the Checkpointer metric= and mode=")

    def _listing(self) -> Run:
        if self._pending is not None:
            wait_until_idle()  # It collects no failure: one rank alone may be asking.
        run = self._route.read()
        run.check_usable()
        for flaw in run.describe_problems():
            self._warn_once(f"Leaving out {flaw}")
        return run


def _failure_of(call: Callable[[], None]) -> Exception | None:
    try:
        call()
    except Exception as error:
        return error
    return None


def _path_of(entry: RunEntry | None) -> str | None:
    return None if entry is None else str(entry.location)
