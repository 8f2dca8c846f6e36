"""One save: it flattens the state, and writes it to the first destination that works."""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import numpy as np

from ckptfast.errors import logger, naming
from ckptfast.pipeline.snapshot import Excess
from ckptfast.pipeline.table import Mask, TensorTable
from ckptfast.pipeline.transfer import HOST
from ckptfast.ranks.operation import warn_later
from ckptfast.records import SaveResult
from ckptfast.runtime.garbage import gc_paused
from ckptfast.saving.layout import FileLayout, SaveLayout
from ckptfast.saving.request import SaveRequest
from ckptfast.saving.shards import LocalShards
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES

T = TypeVar("T")
Steps = Generator[None, None, SaveResult]


def run_to_end(steps: Generator[None, None, T]) -> T:
    """Run all that is left of a generator, and return what it returns."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(T, end.value)


class Job(ABC):
    """A save that has been checked and planned, but has not read the values of its tensors yet.

    Either ``steps`` or ``abandon`` ends it, possibly on another thread.
    """

    table: TensorTable
    """All that the save will read from live tensors. Everything else has been copied already."""
    least_room = 0
    """A snapshot of fewer bytes would be of no use, so all rows are then the excess."""

    def run_live(self, fits: bool) -> SaveResult | None:
        """Write the live tensors now, if a snapshot would not help.

        If the snapshot ``fits``, that is so if writing takes about as long. If not, it is so for a
        destination in memory, and while a failure would send all the rows on to another
        destination. A result ends the job.
        """
        return None

    @abstractmethod
    def rows_to_copy(self, deferred: Mask) -> Mask:
        """Return the rows of ``table`` that a snapshot must hold.

        The rows in ``deferred`` can be copied while training goes on, which costs it nothing.
        """

    @abstractmethod
    def leave_out_replicas(self, wanted: Mask, fits: bool) -> Mask:
        """Return the ``wanted`` rows less those that other ranks will store, if finding out pays.

        It always does unless they ``fit`` in memory.
        """

    @abstractmethod
    def steps(self, table: TensorTable, excess: Excess | None = None) -> Steps:
        """Write and commit. ``table`` is ``self.table``, or the table of a snapshot of it.

        With an ``excess`` it is the former. The generator then pauses once, when it has no more use
        for the live tensors, and may be resumed on another thread.
        """

    def run(self, table: TensorTable) -> SaveResult:
        """Take all the ``steps`` on this thread."""
        return run_to_end(self.steps(table))

    @abstractmethod
    def abandon(self, error: BaseException) -> None:
        """Give up, and tell the other ranks why. It does no harm once the job has ended."""


class SaveJob(Job):
    """Saves ``obj`` as ``request`` says. With ``background``, a snapshot will probably follow.

    A failure on one rank is raised on all, so the ranks go on to the next destination together.
    """

    def __init__(self, obj: object, request: SaveRequest, background: bool) -> None:
        self._began = time.perf_counter()
        self._request, self._untried = request, list(request.destinations)
        first, group = self._untried[0], request.operation.group
        is_file, name = group is None and not first.as_folder, str(first.target)
        with naming(name), gc_paused():
            self._layout = FileLayout(request) if is_file else _folder_layout(request, background)
            with self._abandoning_on_error(), self._layout.timed("plan" if is_file else "flatten"):
                flat = request.flatten(obj, background, request.operation.world_size)
                shards = LocalShards.of(flat, group is None, name)
                self.table = shards.table(flat, name)
                self._layout.plan(flat, shards, self.table)
            del flat  # While the collector is off, so that it never has to scan what this frees.

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        """Abandon the save if the block raises, so that no other rank waits for it."""
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def run_live(self, fits: bool) -> SaveResult | None:
        on_host = bool(np.all(self.table.rows["device"] == HOST))
        while True:
            first, *others = self._untried
            with self._request.operation.running():
                if not (first.is_quick(on_host) if fits else others or first.is_in_memory()):
                    return None
            if (result := run_to_end(self._write_to_next(self.table, None))) is not None:
                return result

    def rows_to_copy(self, deferred: Mask) -> Mask:
        return self._layout.rows_to_copy(self.table, deferred)

    def leave_out_replicas(self, wanted: Mask, fits: bool) -> Mask:
        while True:
            with self._falling_back():  # Another rank may find the destination broken meanwhile.
                return self._layout.leave_out_replicas(self.table, wanted, fits)

    def steps(self, table: TensorTable, excess: Excess | None = None) -> Steps:
        assert excess is None or len(self._untried) == 1
        while (result := (yield from self._write_to_next(table, excess))) is None:
            pass
        return result

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """If the block raises, give up the destination. Raise too, unless the next may work."""
        try:
            yield
        except BaseException as error:
            if len(self._untried) == 1 or not isinstance(error, WRITE_FAILURES):
                self.abandon(error)
                raise
            self._layout.abandon(error, goes_on=True)
            del self._untried[0]
            self._layout.move_to(self._untried[0])
            folder = cast(Location, self._untried[0].target).parent
            step = self._request.identity.step
            with self._abandoning_on_error(), self._request.operation.running():
                warn_later(f"Saving step {step} straight to {folder}, since: {error}")

    def _write_to_next(
        self, table: TensorTable, excess: Excess | None
    ) -> Generator[None, None, SaveResult | None]:
        """Write to the next destination. Return ``None`` if that failed and another is left."""
        written = None
        with self._falling_back():
            written = yield from self._layout.write(table, excess)
        if written is None:
            return None
        path, totals = written
        return SaveResult(
            path=path,
            seconds=time.perf_counter() - self._began,
            timings=dict(self._layout.timings),
            step=self._request.identity.step,
            durable=not self._untried[0].is_local,
            **totals._asdict(),
        )

    def abandon(self, error: BaseException) -> None:
        if self._untried:
            self._layout.abandon(error, goes_on=False)
            self._untried = []


def _folder_layout(request: SaveRequest, background: bool) -> SaveLayout:
    """Return the layout of a folder, whose many modules a single file does not wait to import."""
    from ckptfast.saving.collective import FolderLayout

    return FolderLayout(request, background)


def with_stall(result: SaveResult, seconds: float) -> SaveResult:
    """Return a copy of a result whose ``stall_seconds`` is ``seconds``."""
    return dataclasses.replace(result, timings={**result.timings, "stall": seconds})


def log_save(result: SaveResult) -> None:
    """Log the sizes and times of a save, or of its copy from a local tier, at the level INFO."""
    logger.info(
        "%s %s: %.1f MB written for %.1f MB of state, stall %.3f s, duration %.3f s",
        "Copied to" if "copy" in result.timings else "Saved",
        *(result.path, result.written_bytes / 1e6, result.raw_bytes / 1e6),
        *(result.stall_seconds, result.seconds),
    )
