"""The part of a ``Trainer``'s save that can go on in the background."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ckptfast.format.schema import Kind
from ckptfast.integrations.transformers.output_folder import FileVersions, TrainerFolder
from ckptfast.integrations.transformers.weights import DelayedWeights
from ckptfast.pipeline.snapshot import Excess
from ckptfast.pipeline.table import Mask, TensorTable
from ckptfast.ranks.operation import Operation
from ckptfast.records import SaveResult
from ckptfast.runtime.progress import Meter
from ckptfast.saving.job import Job, SaveJob, Steps
from ckptfast.saving.request import (
    SaveRequest,
)


@dataclass(kw_only=True)
class UnfinishedCheckpoint:
    """A folder in which Trainer writes its files, and what remains to be done afterwards."""

    run: TrainerFolder
    folder: Path
    """The ``checkpoint-N``, either in ``run.staging`` or in its final place."""
    earlier: FileVersions
    """The files that were in the folder before this save."""
    commits: bool
    """Whether this rank commits it."""
    collective: bool
    delays: bool
    """Whether the job writes the optimizer and deletes older checkpoints, in place of Trainer."""
    limit: int | None
    best: str | None = None
    has_state: bool = False
    """Whether the checkpoint has an ``optimizer.ckpt``."""
    state: dict[str, Any] | None = None
    """What this rank still has to put in ``optimizer.ckpt``."""
    weights: DelayedWeights | None = None


class FolderJob(Job):
    """Writes what an unfinished checkpoint lacks, commits it, and then deletes older ones.

    It ends on every rank only once that is done, and with the same outcome.
    """

    def __init__(self, work: UnfinishedCheckpoint, request: SaveRequest, background: bool) -> None:
        self._began = time.perf_counter()
        self._work, self._request, operation = work, request, request.operation
        self._state: Job | None = None
        if work.state is not None:
            if work.collective:
                self._state = SaveJob(work.state, request, background)
            else:
                alone = Operation(None, operation.timeout, self._beat)
                with operation.failing_together("save"):
                    self._state = SaveJob(
                        work.state, dataclasses.replace(request, operation=alone), background
                    )
        self._comm = operation.communicator("save", work.folder.name)
        # The pieces and rows of the state come first, so that they keep their numbers.
        own = TensorTable([], [], []) if self._state is None else self._state.table
        weights = work.weights.tensors if work.weights else []
        self._state_rows, self._state_pieces = np.arange(len(own)), len(own.sizes)
        kinds: list[Kind] = ["weight"] * len(weights)
        self.table = TensorTable(
            [*own.tensors, *weights],
            [*own.kinds, *kinds],
            [*own.paths, *(None for _ in weights)],
            own.wrappers,
            own.wrapped,
        )
        self.least_room = self.table.pack(np.arange(len(self.table)) >= len(own))[1]

    def rows_to_copy(self, deferred: Mask) -> Mask:
        wanted = np.ones(len(self.table), bool)
        if self._state is not None:
            wanted[self._state_rows] = self._state.rows_to_copy(deferred[self._state_rows])
        return wanted

    def leave_out_replicas(self, wanted: Mask, fits: bool) -> Mask:
        if (state := self._state) is not None:
            wanted, rows = wanted.copy(), self._state_rows
            wanted[rows] = state.leave_out_replicas(wanted[rows], fits)
            state.table.release()
        return wanted

    def steps(self, table: TensorTable, excess: Excess | None = None) -> Steps:
        work, name, rows = self._work, self._work.folder.name, self._state_rows
        tables, state_excess = [table], None
        # The weights are written in one go. If any do not fit, then none of the state does either.
        if excess is not None and not excess.rows[len(rows) :].any():

            def rest() -> TensorTable:
                tables.append(excess.rest())
                return tables[-1][rows]

            state_excess = Excess(excess.rows[rows], rest)
        with self._comm:
            saved = self._state and (yield from self._state.steps(table[rows], state_excess))
            if work.weights is not None:
                pieces = range(self._state_pieces, len(table.sizes))
                work.weights.write(list(map(tables[-1].value_of, pieces)))
            if excess is not None and state_excess is None:
                yield
            self._comm.barrier()  # Every rank's files are there.
            size = 0
            if work.commits:
                meter = Meter(self._request.operation.timeout, report=self._beat)
                size = work.run.commit(work.folder, work.earlier, work.has_state, meter)
                if work.delays:
                    work.run.rotate(work.limit, name, work.best)
                work.run.clean_staging()
            size = self._comm.broadcast(size)
        return SaveResult(
            path=str(work.run.path / name),
            raw_bytes=size + (saved.raw_bytes - saved.stored_bytes if saved else 0),
            stored_bytes=size,
            written_bytes=size,
            seconds=time.perf_counter() - self._began,
            timings={},
            finite=saved.finite if saved else True,
            step=self._request.identity.step,
        )

    def abandon(self, error: BaseException) -> None:
        if self._state is not None:
            self._state.abandon(error)
        self._comm.close(error)

    def _beat(self, *_: int) -> None:
        """Tell the waiting ranks that this one makes progress."""
        self._comm.heartbeat()
