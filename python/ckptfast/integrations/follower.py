"""Keeps live objects at the latest checkpoint of a run that another process writes."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch

from ckptfast.arguments import seconds
from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    log_and_warn,
    naming,
)
from ckptfast.format.schema import Summary
from ckptfast.ranks.communicator import SingleProcess
from ckptfast.ranks.operation import Operation
from ckptfast.reading import trainer_folders
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.reading.opening import open_checkpoint, open_entry
from ckptfast.reading.plugin_runs import output_version, read_any_run
from ckptfast.reading.updates import Updater
from ckptfast.records import RestoreReport
from ckptfast.restoring.matching import check_targets
from ckptfast.restoring.renaming import Rename
from ckptfast.restoring.restore import Restoration
from ckptfast.restoring.saved import RestoreOptions
from ckptfast.runs.changes import RunVersion, read_run_version
from ckptfast.runs.listing import check_is_run, why_steps_may_be_lost
from ckptfast.runtime.waiting import TIMEOUT, check_timeout
from ckptfast.storage import locate
from ckptfast.storage.base import retry_if_replaced
from ckptfast.tree.select import Patterns


class Follower:
    """Follows a run through its storage alone, with no lock and no group. See docs/incremental.md.

    The run may also be the output folder of a Transformers or Lightning trainer. A Transformers
    or PEFT model gets the weights of a ``checkpoint-N`` as from ``load_pretrained``.

    ::

        for report in ckptfast.Follower("runs/a", {"model": model}):
            evaluate(model, report.step)

    Args:
        poll_seconds: How long to pause between two looks at the run.
        timeout: Seconds without progress after which a read fails.

    The other arguments are those of ``restore``. Use it from one thread.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        targets: Any,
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
        self._targets, self._pause, self._timeout = targets, poll_seconds, check_timeout(timeout)
        self._options = RestoreOptions(
            strict=strict, select=select, exclude=exclude, rename=rename, allow_pickle=allow_pickle
        )
        self._run = locate(run, timeout=self._timeout, storage_options=storage_options)
        self._updater = Updater()
        self._current: Summary | None = None
        self._step: int | None = None  # The number in the name of the checkpoint that is current.
        self._seen: RunVersion | None = None  # From that step on.
        self._unreported: dict[str, None] = {}  # Keys that an update changed before it failed.

    def update(self, timeout: float | None = 0.0) -> RestoreReport | None:
        """Bring the targets to the latest checkpoint, or return ``None`` if they have it.

        It waits up to ``timeout`` seconds for a new one, or for ever if that is ``None``. The
        report's ``restored`` leaves out the tensors that did not change.
        """
        wait = math.inf if timeout is None else seconds("timeout", timeout, allow_zero=True)
        deadline = time.monotonic() + wait
        while (report := self._poll()) is None and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(self._pause, left))
        return report

    def __iter__(self) -> Follower:
        return self

    def __next__(self) -> RestoreReport:
        report = self.update(timeout=None)
        assert report is not None
        return report

    def _poll(self) -> RestoreReport | None:
        return retry_if_replaced(self._catch_up, also=(CheckpointNotFoundError,))

    def _catch_up(self) -> RestoreReport | None:
        """Look at the run once, and restore its latest checkpoint if that is a new one."""
        now, report = read_run_version(self._run, self._step), None
        if not now.steps:  # It may be the output folder of a trainer, which has other names.
            now = now._replace(rewound=now.rewound + output_version(self._run))
        if now == self._seen:
            return None
        try:
            if (choice := self._successor(now) or self._latest()) is not None:
                step, checkpoint, summary = choice
                with closing(checkpoint), naming(checkpoint.name):
                    report = self._apply(checkpoint, step)
                self._current = summary
                later = {number: found for number, found in now.steps.items() if number >= step}
                self._step, now = step, now._replace(steps=later)
            elif self._step is not None and self._step not in now.steps:
                self._step = self._seen = None  # The run is gone, and may begin again at any step.
                return None
        except CorruptCheckpointError:
            self._seen = now  # It is raised once. The next checkpoint may be whole.
            raise
        self._seen = now
        return report

    def _successor(self, now: RunVersion) -> tuple[int, Checkpoint, Summary] | None:
        """Open the highest step, if the run has plainly just gone on, so no listing is needed."""
        current, seen = self._current, self._seen
        if current is None or seen is None or now.rewound != seen.rewound or not now.steps:
            return None
        if (step := max(now.steps)) <= max(seen.steps, default=step):
            return None
        found = now.steps[step]
        try:
            if found.is_file:
                checkpoint = self._updater.open(found.location, found.save_ids)
            else:
                checkpoint = open_checkpoint(found.location, timeout=self._timeout)
        except CheckpointError:
            return None  # A listing says what it is.
        summary = checkpoint.summary
        goes_on = summary.run_id == current.run_id and (summary.sequence or 0) > (
            current.sequence or 0
        )
        if isinstance(checkpoint, NativeCheckpoint) and goes_on and summary.step == step:
            return step, checkpoint, summary
        checkpoint.close()
        return None

    def _latest(self) -> tuple[int, Checkpoint, Summary] | None:
        """List the run and open what ``resume`` would take, unless the targets have that."""
        run = read_any_run(self._run, self._timeout)
        check_is_run(self._run, run.names)
        if (entry := next(iter(run.candidates()), None)) is None or entry.summary is None:
            if (hint := why_steps_may_be_lost(run)) is not None:
                log_and_warn(f"Found no checkpoint to follow in {self._run}, but {hint}")
            return None
        for problem in run.describe_problems() if entry is not run.entries[-1] else ():
            log_and_warn(f"Following step {entry.step}, passing over {problem}")
        current, summary = self._current, entry.summary
        if current and current.created == summary.created and current.run_id == summary.run_id:
            return None
        for warning in run.order_warnings(entry) + entry.name_warnings():
            log_and_warn(warning)
        return entry.step, open_entry(entry, [], self._timeout), summary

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

    def _apply(self, checkpoint: Checkpoint, step: int) -> RestoreReport:
        """Restore an open checkpoint, and report the keys that changed since the last report."""
        checkpoint, is_adapter = self._under_live_names(checkpoint, step)
        options = dataclasses.replace(self._options, strict=False) if is_adapter else self._options
        # Only ckptfast's own format has the hashes that show which tensors have changed.
        updater = self._updater if isinstance(checkpoint, NativeCheckpoint) else None
        operation = Operation(timeout=self._timeout)
        call = Restoration(self._targets, checkpoint.name, options, operation, updater)
        try:
            call.attempt(checkpoint, SingleProcess())
        except BaseException as error:
            report = call.report(complete=False)
            self._unreported |= dict.fromkeys((*report.restored, *report.damaged))
            if self._unreported:
                self._current = None
            if isinstance(error, CheckpointError):
                error.report = report
            raise
        report = call.report(complete=True)
        changed, self._unreported = self._unreported | dict.fromkeys(report.restored), {}
        missing = () if is_adapter else report.missing  # The base model is not meant to be there.
        return dataclasses.replace(report, restored=tuple(changed), missing=missing)
