"""Follows a ``Checkpointer``'s saves, so that its ``status`` needs no wait and no storage."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptfast.ranks.operation import Operation
from ckptfast.records import SaveResult
from ckptfast.reports import RunStatus
from ckptfast.runs.listing import Run
from ckptfast.saving.background import PendingSave
from ckptfast.training.local_tier import LocalTier
from ckptfast.training.replicator import Replicator


class StatusTracker:
    """The training thread and the saving thread report to it, and any thread may read it."""

    def __init__(self, tier: LocalTier | None) -> None:
        self._tier = tier
        self.pending: PendingSave | None = None
        """The last save, if that was a background one."""
        self._committed: int | None = None
        self._durable: int | None = None
        self._saving: int | None = None
        self._stall = 0.0
        self.error: BaseException | None = None
        self._known_copy: SaveResult | None = None  # The tier's last, when _durable was set.

    def read(self) -> RunStatus:
        pending, replicator = self.pending, self._replicator()
        failure = pending._queued.error if pending else None
        saving = None if failure else self._saving  # Before _committed, which is set first.
        copy, committed, durable = self._last_copy(), self._committed, self._durable
        # After a rollback, the tier may still copy a later step.
        if copy and copy != self._known_copy and (copy.step or 0) <= (committed or 0):
            durable = copy.step
        return RunStatus(
            committed_step=committed,
            durable_step=durable,
            saving_step=saving,
            stall_seconds=self._stall + (pending._queued.held_seconds if pending else 0),
            error=failure or (replicator.error if replicator else None) or self.error,
        )

    def _replicator(self) -> Replicator | None:
        return getattr(self._tier, "replicator", None)

    def _last_copy(self) -> SaveResult | None:
        return replicator.result if (replicator := self._replicator()) else None

    def resumed(self, step: int | None, listed: Run | None, operation: Operation) -> None:
        """On all ranks: start over from a resumed step, which may be a local one.

        Rank 0 gives the listing of the durable folder from which it chose that.
        """
        copy, durable = self._last_copy(), step
        if self._tier is not None and step is not None:
            copy = self._tier.copy_at_survey

            def find(_: object) -> int | None:
                steps = [commit.step for commit in listed.whole] if listed else []
                return step if step in steps else next((n for n in steps[::-1] if n < step), None)

            with operation.meet("Checkpointer.resume") as comm:
                durable = comm.exchange(None, find)
        self._committed, self._durable, self._known_copy = step, durable, copy

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Bracket the part of ``save`` that writes, or that starts a background save."""
        if (last := self.pending) is not None:
            self.error = last._queued.error or self.error
            self.pending, self._stall = None, self._stall + last._queued.held_seconds
        try:
            self._saving = step
            with self.stalling(time.perf_counter()):
                yield
        finally:
            if self.pending is None:
                self._saving = None

    def committed(self, result: SaveResult) -> None:
        self._committed = result.step
        if result.durable:
            self._durable, self._known_copy = result.step, self._last_copy()
        self._saving = self.error = None

    def on_commit(self, then: Callable[[SaveResult], None]) -> Callable[[SaveResult], None]:
        """Return a function that notes a commit, and ``then`` passes it on."""

        def note(result: SaveResult) -> None:
            self.committed(result)
            then(result)

        return note

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Keep the error that leaves a block as that of the status."""
        try:
            yield
        except Exception as error:
            self.error = error
            raise

    @contextmanager
    def stalling(self, began: float) -> Iterator[None]:
        """Count the time from ``began`` to the end of a block as a stall, and note its error."""
        try:
            with self.noting_errors():
                yield
        finally:
            self._stall += time.perf_counter() - began
