"""Keeps live objects at the latest checkpoint of a run that another process writes."""

from __future__ import annotations

import dataclasses
import errno
import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ckptfast.arguments import seconds
from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    log_and_warn,
    naming,
)
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.group_state import store_of
from ckptfast.ranks.operation import Operation
from ckptfast.reading import trainer_folders
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.downloads import NOT_FINITE, Download
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.next_step import Look, RunPosition, StepFinder, Wanted
from ckptfast.reading.opening import open_entry
from ckptfast.reading.updates import Updater
from ckptfast.records import RestoreReport
from ckptfast.restoring.matching import check_targets
from ckptfast.restoring.renaming import Rename
from ckptfast.restoring.restore import Restoration
from ckptfast.restoring.saved import RestoreOptions
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.order import StepChoice, check_step_choice
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import locate
from ckptfast.storage.base import ReplacedError, retry_if_replaced
from ckptfast.tree.select import Patterns

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_UPDATE, _FETCH = "Follower.update", "Follower.fetch"
_TRIED_AGAIN = ReplacedError, CheckpointNotFoundError


@dataclasses.dataclass
class _Step:
    """An open step of the run, and what has been read of it."""

    number: int
    opened: Checkpoint
    download: Download
    """Its checkpoint is a view of the open one, if the targets have other names."""
    is_adapter: bool
    position: RunPosition
    """On rank 0, where the follower is once it has applied this step."""


@dataclasses.dataclass
class _Call:
    """One call of ``update`` or ``fetch``, and what has come of it."""

    name: str
    operation: Operation
    wanted: Wanted
    deadline: float
    began: float = 0.0
    """When its current look at the run began."""
    has_met: bool = False
    """Whether all ranks have begun its current attempt."""
    pause: float = 0.0
    """The seconds until its next look, by rank 0's clock. Without any, the call is over."""
    lacking: str | None = None
    """Why the step that was named could not be taken by the deadline."""
    report: RestoreReport | None = None


class Follower:
    """Follows a run through its storage alone, with no lock. See docs/reference/following.md.

    The run may also be the output folder of a Transformers or Lightning trainer. A Transformers
    or PEFT model gets the weights of a ``checkpoint-N`` as from ``load_pretrained``.

    ::

        for report in ckptfast.Follower("runs/a", {"model": model}):
            evaluate(model, report.step)

    Args:
        group: A process group whose ranks all make each call, and take the same step or none.
        poll_seconds: How long to pause between two looks at the run.
        timeout: Seconds without progress after which a read fails.

    The other arguments are those of ``restore``. Calls from several threads take turns.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        targets: Any,
        group: ProcessGroup | None = None,
        *,
        strict: bool = True,
        select: Patterns = None,
        exclude: Patterns = None,
        rename: Rename = None,
        poll_seconds: float = 1.0,
        allow_pickle: bool = False,
        timeout: float = TIMEOUT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if (poll_seconds := seconds("poll_seconds", poll_seconds)) == math.inf:
            raise ValueError("poll_seconds must be a finite number of seconds")
        check_targets(targets)
        if group is not None:
            store_of(group)
        self._targets, self._pause, self._timeout = targets, poll_seconds, check_timeout(timeout)
        self._options = RestoreOptions(
            strict=strict, select=select, exclude=exclude, rename=rename, allow_pickle=allow_pickle
        )
        self._run = locate(run, timeout=self._timeout, storage_options=storage_options)
        self._group, self._turn = group, threading.RLock()
        self._updater = Updater()
        self._finder = StepFinder(self._run, self._timeout, self._updater.open)
        self._position = RunPosition()  # Only rank 0 looks at the run, and knows this.
        self._fetched: _Step | None = None
        self._unreported: dict[str, None] = {}  # Keys that an update changed before it failed.

    def update(self, timeout: float | None = 0.0, step: StepChoice = None) -> RestoreReport | None:
        """Bring the targets to the latest finite, whole step, or return ``None`` if they have it.

        It waits up to ``timeout`` seconds for a new one, or for ever if that is ``None``. After
        ``fetch``, it applies what that fetched, and does not touch the storage. The report's
        ``restored`` leaves out the tensors that did not change.

        Args:
            step: The step to take instead, or ``"best"``. If the run still lacks it after
                ``timeout``, that is an error. If that step was fetched, the run is listed, since a
                restarted trainer may have saved it anew.
        """
        with self._turn:
            return self._follow(_UPDATE, timeout, step).report

    def fetch(self, timeout: float | None = 0.0) -> int | None:
        """Download and verify the step that ``update`` would take, and return its number.

        It waits as ``update`` does, and returns ``None`` if the targets have the latest. It only
        reads the targets, so they may be in use meanwhile. If the download would exceed the
        snapshot's limit, it raises ``MemoryError``.
        """
        with self._turn:
            self._follow(_FETCH, timeout, None)
            return None if self._fetched is None else self._fetched.opened.summary.step

    def __iter__(self) -> Follower:
        return self

    def __next__(self) -> RestoreReport:
        report = self.update(timeout=None)
        assert report is not None
        return report

    def _follow(self, name: str, timeout: float | None, step: StepChoice) -> _Call:
        """Look at the run, on all ranks together, until a step is taken or the time is up."""
        operation = Operation(self._group, self._timeout)
        with operation.failing_together(name):
            wait = math.inf if timeout is None else seconds("timeout", timeout, allow_zero=True)
            call = _Call(name, operation, check_step_choice(step), time.monotonic() + wait)
        while True:
            call.began = time.monotonic()
            retry_if_replaced(lambda: self._attempt_together(call), also=_TRIED_AGAIN)
            if call.pause <= 0:
                break
            with operation.failing_together(name):
                time.sleep(call.pause)
        if call.lacking is not None:
            raise CheckpointNotFoundError(errno.ENOENT, call.lacking)
        return call

    def _attempt_together(self, call: _Call) -> None:
        """Make an attempt. If this rank gives up, stop any that failed too and would try again."""
        call.has_met = False
        try:
            self._attempt(call)
        except BaseException as error:
            if isinstance(error, _TRIED_AGAIN) or not call.has_met:
                raise
            with call.operation.failing_together(call.name):
                raise

    def _attempt(self, call: _Call) -> None:
        """Choose a step, and fetch or apply it. ``ReplacedError`` asks for another attempt."""
        step, is_retry = None, False
        try:
            with call.operation.meet(call.name) as comm:
                step, is_retry = self._choose(call, comm)
                if step is not None:
                    self._take(step, call, comm)
        except CorruptCheckpointError as error:
            if step is not None and step.position.entry is not None:
                self._finder.note_damage(step.position.entry, error)
            if has_diverged := error.cause == NOT_FINITE:
                log_and_warn(f"Passing over a step: {error}")
            # Damage is raised once, unless it has left targets partly changed.
            if has_diverged or (is_retry and not self._unreported):
                raise ReplacedError(str(error)) from error
            raise
        except StorageError as error:
            if error.errno == errno.ESTALE and error.rank is not None:
                raise ReplacedError(str(error.strerror)) from error
            raise
        finally:
            if step is not None and step is not self._fetched:
                step.opened.close()

    def _choose(self, call: _Call, comm: Communicator) -> tuple[_Step | None, bool]:
        """Open the step that rank 0 picks, if any, and say whether that was damaged before."""
        comm.agree(call.wanted, "step=")
        call.has_met = True
        if comm.any(bool(self._unreported)):  # The targets hold no one step.
            self._position = RunPosition()
        if comm.any(self._fetched is None):
            self._drop_fetched()
        if self._fetched is not None and call.wanted == self._fetched.number:
            entry = self._fetched.position.entry  # Only rank 0 has it.
            if comm.any(entry is not None and self._finder.is_outdated(entry)):
                self._drop_fetched()
        fetched, only_fetches, call.pause = self._fetched, call.name == _FETCH, 0.0
        if fetched is not None and not only_fetches and call.wanted in (None, fetched.number):
            self._fetched = None
            return fetched, False
        ahead = fetched if only_fetches else None
        look, news = Look(RunPosition()), None
        with ExitStack() as on_error:
            if comm.rank == 0:
                at = self._position if ahead is None else ahead.position
                look = self._finder.look(at, call.wanted, call.began)
                if look.checkpoint is not None:
                    on_error.callback(look.checkpoint.close)
                elif ahead is None:
                    self._position = look.position
                else:
                    ahead.position = look.position
                news = self._describe(look, call, may_wait=ahead is None)
            choice, call.pause, call.lacking = comm.broadcast(news)
            if choice is None:
                return None, False
            self._drop_fetched()
            name, number, is_retry = choice
            if (opened := look.checkpoint) is None:
                entry = RunEntry(self._run / name, number, State.WHOLE)
                opened = open_entry(entry, [], self._timeout)
                on_error.callback(opened.close)
            if opened.summary.step is None:  # No Checkpointer wrote it, so only its name says.
                opened.summary = dataclasses.replace(opened.summary, step=number)
            view, is_adapter = self._under_live_names(opened, number)
            step = _Step(number, opened, Download(view, comm.size > 1), is_adapter, look.position)
            on_error.pop_all()
        return step, is_retry

    def _describe(self, look: Look, call: _Call, may_wait: bool) -> list[Any]:
        """Return what all ranks need of a look: its step, the pause to make, and what it lacks."""
        if look.checkpoint is not None and (entry := look.position.entry) is not None:
            is_retry = call.wanted is None and self._finder.is_damaged(entry)
            return [[self._finder.name_of(str(entry.location)), entry.step, is_retry], 0.0, None]
        if not may_wait or (call.wanted is not None and look.lacking is None):
            return [None, 0.0, None]
        pause = min(self._pause, call.deadline - time.monotonic())
        if pause > 0 or look.lacking is None:
            return [None, pause, None]
        if not isinstance(look.lacking, CheckpointNotFoundError):
            raise look.lacking
        return [None, 0.0, look.lacking.strerror]  # If raised here, it would count as pruning.

    def _drop_fetched(self) -> None:
        if self._fetched is not None:
            self._fetched.opened.close()
        self._fetched = None

    def _under_live_names(self, checkpoint: Checkpoint, step: int) -> tuple[Checkpoint, bool]:
        """Return the checkpoint under the targets' keys, and whether it is only a PEFT adapter.

        Transformers and PEFT store many weights under other names or in other shapes.
        """
        if isinstance(checkpoint, NativeCheckpoint) or self._options.rename is not None:
            return checkpoint, False
        modeling = sys.modules.get("transformers.modeling_utils")
        modules = self._targets.modules() if isinstance(self._targets, torch.nn.Module) else ()
        if modeling and any(isinstance(module, modeling.PreTrainedModel) for module in modules):
            folder = self._run / f"checkpoint-{step}"
            if checkpoint.format != "dcp" and trainer_folders.is_trainer_folder(folder):
                from ckptfast.integrations.transformers.loading import under_live_names

                return under_live_names(self._targets, checkpoint, folder)
        return checkpoint, False

    def _take(self, step: _Step, call: _Call, comm: Communicator) -> None:
        """Fetch a step, or apply it and report the keys that changed since the last report."""
        download, checkpoint = step.download, step.download.checkpoint
        download.keeps_all = call.name == _FETCH
        download.must_be_finite = call.wanted is None and step.opened.format_version is None
        options = self._options
        if step.is_adapter:
            options = dataclasses.replace(options, strict=False)
        following = self._updater, download
        restoration = Restoration(
            self._targets, checkpoint.name, options, call.operation, following=following
        )
        try:
            with naming(step.opened.name):
                restoration.attempt(checkpoint, comm)
        except BaseException as error:
            report = restoration.report(complete=False)
            self._unreported |= dict.fromkeys((*report.restored, *report.damaged))
            if isinstance(error, CheckpointError):
                error.report = report
            raise
        if download.keeps_all:
            self._fetched = step
            return
        report, self._position = restoration.report(complete=True), step.position
        changed, self._unreported = self._unreported | dict.fromkeys(report.restored), {}
        missing = () if step.is_adapter else report.missing  # The base model is not saved.
        call.report = dataclasses.replace(report, restored=tuple(changed), missing=missing)
