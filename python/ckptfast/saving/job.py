"""One save: it flattens the state, and writes it to the first destination that works."""

from __future__ import annotations

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from ckptfast.errors import logger, naming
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


class Job(ABC):
    """A save that has been checked and planned, but has not read the values of its tensors yet.

    Exactly one of ``run`` and ``abandon`` ends it, possibly on another thread.
    """

    table: TensorTable
    """All that the save will read from live tensors. Everything else has been copied already."""

    def run_if_quick(self) -> SaveResult | None:
        """Write the live tensors now, if that takes about as long as a snapshot would.

        A result or an error ends the job. After ``None``, ``run`` or ``abandon`` must follow.
        """
        return None

    @abstractmethod
    def rows_to_copy(self, deferred: Mask) -> Mask:
        """Return the rows of ``table`` that a snapshot must hold.

        The rows in ``deferred`` can be copied while training goes on, which costs it nothing.
        """

    @abstractmethod
    def run(self, table: TensorTable) -> SaveResult:
        """Write and commit. ``table`` is ``self.table``, or the table of a snapshot of it."""

    @abstractmethod
    def abandon(self, error: BaseException) -> None:
        """Give up before ``run``, and tell the other ranks why."""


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

    def run_if_quick(self) -> SaveResult | None:
        with self._abandoning_on_error(), self._request.operation.running():
            is_quick = self._untried[0].is_quick(bool(np.all(self.table.rows["device"] == HOST)))
        return self._write_to_next(self.table) if is_quick else None

    def rows_to_copy(self, deferred: Mask) -> Mask:
        return self._layout.rows_to_copy(self.table, deferred)

    def run(self, table: TensorTable) -> SaveResult:
        while (result := self._write_to_next(table)) is None:
            pass
        return result

    def _write_to_next(self, table: TensorTable) -> SaveResult | None:
        """Write to the next destination. Return ``None`` if that failed and another is left."""
        destination, layout, step = self._untried.pop(0), self._layout, self._request.identity.step
        try:
            path, totals = layout.write(table)
        except BaseException as error:
            goes_on = bool(self._untried) and isinstance(error, WRITE_FAILURES)
            layout.abandon(error, goes_on)
            if not goes_on:
                raise
            layout.move_to(self._untried[0])
            folder = cast(Location, self._untried[0].target).parent
            with self._abandoning_on_error(), self._request.operation.running():
                warn_later(f"Saving step {step} straight to {folder}, since: {error}")
            return None
        return SaveResult(
            path=path,
            seconds=time.perf_counter() - self._began,
            timings=dict(layout.timings),
            step=step,
            durable=not destination.is_local,
            **totals._asdict(),
        )

    def abandon(self, error: BaseException) -> None:
        """Give up before ``run``: tell the other ranks why, and release what was planned."""
        self._layout.abandon(error, goes_on=False)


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
