"""The files that a save writes, and the simpler of the two layouts: a single file."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from ckptfast.format.container import Role
from ckptfast.format.contents import index_sections, tree_sections
from ckptfast.format.schema import Summary
from ckptfast.pipeline.snapshot import Excess
from ckptfast.pipeline.table import ABSENT, Guard, Mask, TensorTable
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.runtime.progress import metered
from ckptfast.saving.request import Destination, SaveRequest
from ckptfast.saving.shards import LocalShards
from ckptfast.storage import fileobj
from ckptfast.storage.base import Location, WriteHandle
from ckptfast.tree.flatten import Flat


class Totals(NamedTuple):
    """The sizes of a whole checkpoint, and whether its values are finite."""

    raw_bytes: int
    stored_bytes: int
    written_bytes: int
    finite: bool

    @staticmethod
    def of(summary: Summary, root_size: int) -> Totals:
        written = summary.shard_bytes + root_size
        return Totals(summary.raw_bytes, written + summary.base_bytes, written, summary.finite)


Writing = Generator[None, None, tuple[str, Totals]]


class SaveLayout(ABC):
    """Writes the files of one ``SaveJob``. It starts at the request's first destination."""

    def __init__(self, request: SaveRequest) -> None:
        self._request, self._operation = request, request.operation
        self.timings: dict[str, float] = defaultdict(float)
        self.move_to(request.destinations[0])

    def move_to(self, destination: Destination) -> None:
        """Direct the next ``write`` to ``destination``."""
        self._destination, self._name = destination, str(destination.target)

    def plan(self, flat: Flat, shards: LocalShards, table: TensorTable) -> None:
        """On the training thread: keep what ``write`` needs of the state, but no tensor."""
        self._trees, self._left_out, self._shards = flat.trees, flat.left_out, shards
        self._staged = flat.staged

    def rows_to_copy(self, table: TensorTable, deferred: Mask) -> Mask:
        """Return the rows that a snapshot must hold. See ``Job.rows_to_copy``."""
        return np.ones(len(table), bool)

    def leave_out_replicas(self, table: TensorTable, wanted: Mask, fits: bool) -> Mask:
        """Return the ``wanted`` rows that are still needed. See ``Job.leave_out_replicas``."""
        return wanted

    @abstractmethod
    def write(self, table: TensorTable, excess: Excess | None) -> Writing:
        """Write and commit the checkpoint, and return its path and its sizes.

        With an ``excess``, it pauses once, as ``Job.steps`` does.
        """

    @abstractmethod
    def abandon(self, error: BaseException, goes_on: bool) -> None:
        """Clean up after a failure. If the save ``goes_on``, ``move_to`` is called next."""

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the duration of the block to ``timings``."""
        start = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - start

    def _write_rows(
        self,
        out: ContainerWriter,
        table: TensorTable,
        rows: Mask,
        excess: Excess | None,
        guard: Guard,
        write: Callable[[TensorTable, Mask], object],
    ) -> Generator[None, None, None]:
        """Pass ``rows`` to ``write``: the excess, and after a pause the others as they arrive."""
        if excess is not None:
            with self.timed("write"):
                write(table, rows & excess.rows)
                guard.check()
            guard.release()
            out.move_to_background()
            yield
            table, rows = excess.rest(), rows & ~excess.rows
        with self.timed("write"):
            for some in table.as_they_arrive(rows):
                write(table, some)

    def _guard(self, table: TensorTable) -> Guard:
        """Return a guard of all the live tensors in ``table``. A snapshot has none."""
        live = np.full(len(table), table.is_live)
        return Guard(table, self._name, live, live)

    def _check_room(self, size: int, table: TensorTable) -> None:
        """Ask the destination whether it has room for ``size`` bytes beside the snapshot."""
        snapshot = 0 if table.is_live else table.nbytes(table.rows["state"] != ABSENT)
        self._destination.check_room(size, snapshot)


class FileLayout(SaveLayout):
    """One process writes everything into one file."""

    def write(self, table: TensorTable, excess: Excess | None) -> Writing:
        request, operation, guard = self._request, self._operation, self._guard(table)
        raw_bytes = int(table.rows["size"].sum())
        with operation.running():
            self._destination.prepare_node()
            self._destination.prepare()
            self._check_room(raw_bytes, table)
        with ExitStack() as stack:
            with self.timed("write"):
                sections = index_sections(self._shards.entries, self._left_out)
                sections |= tree_sections(self._trees)
                meter = stack.enter_context(
                    metered(operation.progress, "Saving", raw_bytes, operation.timeout)
                )
                handle, compression = self._create(raw_bytes), request.options.compression
                out = stack.enter_context(
                    ContainerWriter(
                        handle, Role.SINGLE, os.urandom(16), compression, not table.is_live, meter
                    )
                )
            finite = True

            def write(source: TensorTable, rows: Mask) -> None:
                nonlocal finite
                some = source if rows.all() else source[rows]
                finite &= some.is_finite(out.write(some))

            yield from self._write_rows(out, table, np.ones(len(table), bool), excess, guard, write)
            with self.timed("write"):
                guard.check()
                size, _ = out.finish(request.summary(raw_bytes=raw_bytes, finite=finite), sections)
            with self.timed("commit"):
                out.commit()
        return handle.name, Totals(raw_bytes, size, size, finite)

    def _create(self, size: int) -> WriteHandle:
        """Start a file of about ``size`` bytes at the path, or in the file object."""
        if isinstance(target := self._destination.target, Location):
            return target.create(size, replace_link=self._destination.replace_link)
        return fileobj.writer(target, self._operation.timeout)

    def abandon(self, error: BaseException, goes_on: bool) -> None:
        """The writer has discarded its file, and nobody else is waiting."""
