"""``save_async``: a snapshot now, and the rest of the save in the background."""

from __future__ import annotations

import contextvars
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ckptfast import keywords
from ckptfast.pipeline.arena import Arena
from ckptfast.pipeline.snapshot import Excess, Snapshot
from ckptfast.pipeline.table import Part
from ckptfast.pipeline.transfer import HOST
from ckptfast.pipeline.writer import Compression
from ckptfast.ranks.operation import Operation
from ckptfast.records import SaveResult
from ckptfast.runtime.background import QueuedSave, refuse_in_background
from ckptfast.runtime.progress import Progress
from ckptfast.runtime.threads import after_fork
from ckptfast.runtime.waiting import TIMEOUT
from ckptfast.saving.job import Job, SaveJob, Steps, log_save, run_to_end, with_stall
from ckptfast.saving.request import (
    Destination,
    Replicas,
    SaveOptions,
    SaveRequest,
    Target,
)
from ckptfast.saving.save import find_target, wait_for_turn
from ckptfast.storage.base import Location
from ckptfast.tree.select import Patterns

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


# Held from the wait for one save to the start of the next, so that two threads cannot both start.
_turn = threading.RLock()


@after_fork
def _reset_in_child() -> None:
    global _turn
    _turn = threading.RLock()


class PendingSave:
    """A save that ``save_async`` has started."""

    _result: SaveResult

    def __init__(
        self,
        job: Job,
        target: Target,
        operation: Operation,
        after: Callable[[SaveResult], None] | None,
        for_run: bool,
    ) -> None:
        self._name, self._operation, self._rank = str(target), operation, operation.rank
        self._job: Job | None = job  # Until it has ended.
        self._steps: Steps | None = None  # Once it has begun, on the training thread.
        self._context = contextvars.copy_context()  # Of those steps, on either thread.
        self._after = after
        self._snapshot: Snapshot | None = None
        self._error: Exception | None = None
        place = target if isinstance(target, Location) else None
        self._queued = QueuedSave(self._finish, place, for_run)

    def result(self, timeout: float | None = None) -> SaveResult:
        """Wait for the commit, or raise what the save raised.

        After ``timeout`` seconds it raises ``TimeoutError``, and the save goes on.
        """
        self._queued.collect(timeout)
        return self._result

    def done(self) -> bool:
        """Whether the save has committed or failed."""
        return self._queued.ended

    def _is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that started the save."""
        return self._queued.process != os.getpid()

    def _start(self, overlap: Callable[[Part], bool] | None) -> None:
        """On the training thread: capture the values, and queue the rest of the save."""
        job = self._job
        assert job is not None
        try:
            if overlap is not None or not self._run_live(job, fits=True):
                self._copy(job, overlap)
            self._stall = time.perf_counter() - self._operation.began
            self._queued.start()
        except BaseException as error:
            if not self._queued.accepted:
                self._abandon(error)
            raise

    def _copy(self, job: Job, overlap: Callable[[Part], bool] | None) -> None:
        """Take the snapshot, and meanwhile write the rows for which it has no room."""
        table = job.table
        deferred = np.zeros(len(table), bool) if overlap is None else table.rows_where(overlap)
        wanted = job.rows_to_copy(deferred)
        for_gpus = bool(np.any(table.rows["device"] != HOST))
        arena = Arena.take(size := table.pack(wanted)[1], for_gpus, snug=not wanted.all())
        if arena.room < job.least_room:
            arena.room = 0
        with self._failing_later():
            wanted = job.leave_out_replicas(wanted, size <= arena.room)
        fits = size <= arena.room or table.pack(wanted)[1] <= arena.room
        if self._job is None or (not fits and self._run_live(job, fits)):
            arena.give_back()
            return
        snapshot = Snapshot(arena, table, wanted, self._name, self._operation.timeout)
        self._snapshot = snapshot
        snapshot.begin(deferred)
        if not fits:
            with self._failing_later():
                self._steps = job.steps(table, Excess(snapshot.excess, snapshot.finish))
                self._context.run(next, self._steps)
        if self._error is None:
            snapshot.settle()
            self._queued.fence = None if overlap is None else snapshot.fence

    def _run_live(self, job: Job, fits: bool) -> bool:
        """Call ``job.run_live``, keep its outcome, and return whether it ended the job."""
        with self._failing_later():
            if (result := job.run_live(fits)) is not None:
                self._result, self._job = result, None
        return self._job is None

    @contextmanager
    def _failing_later(self) -> Iterator[None]:
        """Keep the error with which the job ends, to raise it where the other ranks do."""
        try:
            yield
        except Exception as error:
            self._error = error
            self._abandon(error)  # No copy may go on reading tensors once the call has returned.

    def _abandon(self, error: BaseException) -> None:
        """End the job, however far it has come, and give the snapshot's memory back."""
        try:
            if self._steps is not None:
                with suppress(type(error)):
                    self._context.run(self._steps.throw, error)
            if self._job is not None:
                self._job.abandon(error)
        finally:
            self._release()

    def _release(self) -> None:
        snapshot, self._snapshot, self._job, self._steps = self._snapshot, None, None, None
        if snapshot is not None:
            snapshot.release()

    def _write(self) -> None:
        """Write the snapshot, unless the job has ended on the training thread."""
        if self._error is not None:
            raise self._error
        if self._steps is not None:
            self._result = self._context.run(run_to_end, self._steps)
        elif (job := self._job) is not None and self._snapshot is not None:
            try:
                table = self._snapshot.finish()
            except BaseException as error:
                job.abandon(error)
                raise
            self._result = job.run(table)

    def _finish(self) -> None:
        """In the background: write the snapshot, log the result, and call ``after``."""
        after, self._after = self._after, None
        try:
            self._write()
        finally:
            self._release()
        self._result = with_stall(self._result, self._stall + self._queued.held_seconds)
        if self._rank == 0:
            log_save(self._result)
        if after is not None:
            with self._operation.running():
                after(self._result)


def save_async(
    obj: object,
    path: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    select: Patterns = None,
    exclude: Patterns = None,
    compression: Compression = "auto",
    metadata: Mapping[str, Any] | None = None,
    group: ProcessGroup | None = None,
    timeout: float = TIMEOUT,
    allow_pickle: bool = False,
    progress: Progress = None,
    replicas: Replicas = "verify",
    storage_options: Mapping[str, Any] | None = None,
    **torch_keywords: Any,
) -> PendingSave:
    """Like ``save``, but return as soon as the values have been copied.

    >>> pending = ckptfast.save_async(state, "runs/a/last.ckpt")
    >>> train_some_more()
    >>> pending.result()

    What does not fit in the memory for a copy is written before it returns.

    One save is in flight at a time: the next waits for it, and so does the end of the program. A
    failure is logged at once, and raised by ``result()`` or else by the next save.
    """
    operation = Operation(group, timeout, progress)
    with operation.failing_together("save"):
        path = keywords.path_of("save_async", path, torch_keywords, keywords.SAVE)
        options = SaveOptions(
            select=select,
            exclude=exclude,
            compression=compression,
            metadata=metadata,
            allow_pickle=allow_pickle,
            replicas=replicas,
        )
        target = find_target(path, storage_options, operation)
    return start_save(obj, SaveRequest(operation, [Destination(target)], options))


def start_save(
    obj: object,
    request: SaveRequest,
    *,
    overlap: Callable[[Part], bool] | None = None,
    after: Callable[[SaveResult], None] | None = None,
) -> PendingSave:
    """Start a background save.

    Parts for which ``overlap`` is true are copied while the caller goes on, and must not change
    until ``wait_for_copies()`` has returned. ``after`` runs once the commit is durable.
    """
    make = functools.partial(SaveJob, obj, request, background=True)
    target, operation = request.destinations[0].target, request.operation
    return start_job(make, target, operation, overlap=overlap, after=after, for_run=request.for_run)


def start_job(
    make: Callable[[], Job],
    target: Target,
    operation: Operation,
    *,
    overlap: Callable[[Part], bool] | None = None,
    after: Callable[[SaveResult], None] | None = None,
    for_run: bool = False,
) -> PendingSave:
    """Wait for the save in flight, and then start the job that ``make`` returns.

    ``for_run`` is that of ``SaveRequest``. The other arguments are those of ``start_save``.
    """
    refuse_in_background("start another")
    with _turn:
        wait_for_turn(operation)
        pending = PendingSave(make(), target, operation, after, for_run)
        pending._start(overlap)
        return pending
