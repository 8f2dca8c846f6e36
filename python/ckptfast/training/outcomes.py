"""Brings the results, failures and warnings of a run's saves back to the training thread."""

from __future__ import annotations

import time
from collections.abc import Callable

from ckptfast.errors import log_and_warn, logger, warn
from ckptfast.records import SaveResult
from ckptfast.runs.catalog import Catalog
from ckptfast.saving.background import PendingSave
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.saving.job import with_stall
from ckptfast.training.local_tier import LocalTier
from ckptfast.training.status import StatusTracker
from ckptfast.training.step_save import StepSave


class SaveOutcomes:
    """Holds a ``Checkpointer``'s save in flight, and what its saves have yet to raise or warn."""

    def __init__(
        self,
        durable: Catalog | None,
        tier: LocalTier | None,
        incremental: IncrementalState | None,
        status: StatusTracker,
    ) -> None:
        self._durable, self._tier = durable, tier
        self._incremental, self._status = incremental, status
        self.pending: PendingSave | None = None
        self.result: SaveResult | None = None
        self.warnings: list[str] = []  # From other threads, for the training thread to issue.
        self._late_failure: Exception | None = None  # Of on_commit, for all ranks to raise.

    def collect(self) -> None:
        """Wait for the save in flight, and raise its failure or take its result."""
        if (failure := self._late_failure) is not None:
            self._late_failure = None
            raise failure
        if (pending := self.pending) is None:
            return
        try:
            result = pending.result()
        except BaseException:
            self.note_failed_save()
            raise
        finally:
            if pending.done():
                self.pending = None
        self._report(result)

    def _report(self, result: SaveResult) -> None:
        """Keep the result of a commit, and issue the warnings that go with it."""
        was_finite = self.result is None or self.result.finite
        self.result = result
        if was_finite and not result.finite:
            log_and_warn(
                f"{result.path} holds NaN or infinity. It was saved and flagged, and the last "
                "finite checkpoint will not be deleted."
            )
        self.issue_warnings()

    def issue_warnings(self) -> None:
        while self.warnings:
            warn(self.warnings.pop(0))

    def finish_blocking(
        self, save: StepSave, result: SaveResult, on_durable: Callable[[], None]
    ) -> None:
        """Do what follows the commit of a blocking save, and wait until that is durable.

        ``on_durable`` is then called, even if ``on_commit`` or a copy has failed meanwhile.
        """
        failure = _failure_of(lambda: save.finish(result))
        if self._tier is not None and self._durable is not None:
            with save.request.operation.meet("Checkpointer.save") as comm:
                self._tier.make_durable()
                comm.barrier()  # If one rank gives up on the copy, all do.
        failure = failure or _failure_of(self.check_copies)
        on_durable()
        if failure is not None:
            if save.request.operation.group is None:
                raise failure
            logger.error("on_commit failed, and the next call will raise that: %r", failure)
            self._late_failure = self._status.error = failure
        self._report(with_stall(result, time.perf_counter() - save.request.operation.began))

    def check_copies(self) -> None:
        """Raise if a copy from the local tier has failed."""
        if self._tier is not None:
            with self._status.noting_errors():
                self._tier.check()

    def note_failed_save(self) -> None:
        """Distrust what is remembered of the folders, since the save may have committed anyway."""
        if self._durable is not None:
            self._durable.stale = True
        if self._tier is not None and self._incremental is not None:
            self._incremental.reset()


def _failure_of(call: Callable[[], None]) -> Exception | None:
    """Make a call, and return the exception that it raises, if any."""
    try:
        call()
    except Exception as error:
        return error
    return None
