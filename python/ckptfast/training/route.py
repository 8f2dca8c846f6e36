"""The way that a ``Checkpointer``'s saves take to storage, and back."""

from __future__ import annotations

import dataclasses
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format.names import step_name
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation
from ckptfast.records import RestoreReport, SaveResult
from ckptfast.runs.intents import save_ids_in
from ckptfast.runs.listing import Run, check_is_run, read_run
from ckptfast.runs.order import Commit, StepChoice
from ckptfast.runs.retention import Retention
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.saving.request import (
    CommitIdentity,
    Destination,
    SaveOptions,
)
from ckptfast.storage.base import Location
from ckptfast.training.keeper import Keeper
from ckptfast.training.resume import Restore, Resumer

Outcome = tuple[int, RestoreReport] | None


class Policy(NamedTuple):
    retention: Retention
    lineage: IncrementalState | None
    on_commit: Callable[[SaveResult], object] | None
    timeout: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions(SaveOptions, CommitIdentity):
    timeout: float
    lineage: IncrementalState | None = None
    as_folder: bool = False


class Prepared(Destination):
    def __init__(self, target: Location, as_folder: bool, prepare: Callable[[], None]) -> None:
        super().__init__(target, as_folder=as_folder)
        self._prepare = prepare

    def prepare(self) -> None:
        self._prepare()


def _nothing(result: SaveResult) -> None:
    pass


class Booking(NamedTuple):
    """One save that is about to be made, and what follows its commit."""

    destinations: list[Destination]
    options: StepOptions
    secure: Callable[[SaveResult], None] = _nothing
    """The rest of the save. If it fails, it does so on all ranks."""
    notify: Callable[[SaveResult], None] = _nothing
    """Calls ``on_commit``, and prunes. It may fail on rank 0 alone."""

    def finish(self, result: SaveResult) -> None:
        self.secure(result)
        self.notify(result)


class Route(ABC):
    """Every rank has one. They call the methods that take ``ranks`` together."""

    folder: Location
    """The run's folder."""
    name: str
    """The run, in words that are the same on all ranks."""
    complaints: list[str]
    """Warnings that wait for the training thread."""

    @abstractmethod
    def lock(self, operation: Operation, comm: Communicator) -> None:
        """At the first call of ``save``."""

    @abstractmethod
    def book(
        self,
        step: int,
        options: StepOptions,
        forced: bool,
        operation: Operation,
        comm: Communicator,
    ) -> Booking: ...

    @abstractmethod
    def failed(self) -> None:
        """Note that the save last booked has failed, or was interrupted."""

    @abstractmethod
    def resume(self, wanted: StepChoice, restore: Restore, operation: Operation) -> Outcome: ...

    @abstractmethod
    def read(self) -> Run: ...

    @abstractmethod
    def overtaken(self, first: int) -> Collection[int]:
        """On rank 0: the steps from ``first`` on, unless they have been left behind already."""

    @abstractmethod
    def has_metric(self) -> bool: ...

    @abstractmethod
    def close(self, is_failing: bool) -> None:
        """``make_durable``, and release the folders. A job that ``is_failing`` waits less."""

    @abstractmethod
    def is_complete(self, step: int) -> bool:
        """On rank 0: return whether a step was saved, and without ``select`` or ``exclude``."""

    def close_with(self, owner: object) -> None:  # noqa: B027
        """Do what ``close`` would when ``owner`` is dropped, or the program ends."""

    def check(self) -> None:  # noqa: B027
        """Raise what has failed since the last commit."""

    def make_durable(self) -> SaveResult | None:
        """Wait until the last commit is in the run's folder. Returns it, if that took a copy."""
        return None


class DirectRoute(Route):
    """Straight to the run's folder, which all ranks share."""

    def __init__(self, folder: Location, policy: Policy) -> None:
        self.folder, self.name, self._policy = folder, str(folder), policy
        self.damaged: dict[Commit, CorruptCheckpointError] = {}
        self.keeper = Keeper(folder, policy.retention, self.damaged)  # Idle but on rank 0.
        self.complaints = self.keeper.complaints

    def lock(self, operation: Operation, comm: Communicator) -> None:
        if comm.rank == 0:
            self.keeper.take()

    def book(
        self,
        step: int,
        options: StepOptions,
        forced: bool,
        operation: Operation,
        comm: Communicator,
    ) -> Booking:
        target, keeper = self.folder / step_name(step), self.keeper
        if (lineage := self._policy.lineage) is not None:
            lineage.check(step, comm)
        if comm.rank != 0:
            return Booking([Destination(target)], options)
        keeper.take()
        # A lone process writes a step that it repeats in the form that the step has.
        usual = "folder" if lineage else "file"
        as_folder = operation.group is not None or (keeper.shape_of(step) or usual) == "folder"
        options = dataclasses.replace(
            options,
            sequence=keeper.next_sequence(),
            run_id=keeper.run_id,
            save_id=os.urandom(16) if as_folder else None,
            as_folder=as_folder,
        )
        destination = Prepared(target, as_folder, functools.partial(self.begin, options))
        return Booking([destination], options, notify=functools.partial(self.saved, options))

    def begin(self, options: StepOptions) -> None:
        assert options.step is not None
        saves = {options.save_id.hex()} if options.save_id else set()
        last = options.lineage and options.lineage.last
        if saves and last and last.folder.has_links:
            saves |= save_ids_in(last.folder.children())
        self.keeper.begin(options.step, saves)

    def saved(self, options: StepOptions, result: SaveResult) -> None:
        has_bases = result.stored_bytes > result.written_bytes
        self.committed(commit_of(options, result), result, has_bases)

    def committed(self, commit: Commit, result: SaveResult, has_bases: bool) -> None:
        self.keeper.committed(commit, has_bases)
        if self._policy.on_commit is not None:
            self._policy.on_commit(result)
        self.keeper.prune()

    def failed(self) -> None:
        self.keeper.stale = True

    def resume(self, wanted: StepChoice, restore: Restore, operation: Operation) -> Outcome:
        retention, lineage, _, timeout = self._policy
        try:
            resumer = Resumer(self.folder, retention, operation, timeout, self.damaged)
            outcome = resumer.resume(wanted, restore)
        finally:
            self.keeper.stale = True
        if lineage is not None and outcome is not None:
            rank = 0 if operation.group is None else operation.group.rank()
            lineage.adopt(self.folder / step_name(outcome[0]), outcome[0], rank, timeout)
        return outcome

    def read(self) -> Run:
        run = read_run(self.folder).with_damage(self.damaged)
        check_is_run(self.folder, run.names)
        return run

    def overtaken(self, first: int) -> Collection[int]:
        return self.keeper.overtaken(first)

    def is_complete(self, step: int) -> bool:
        return self.keeper.is_complete(step)

    def has_metric(self) -> bool:
        return self.keeper.has_metric()

    def close(self, is_failing: bool) -> None:
        self.keeper.release()


def commit_of(options: StepOptions, result: SaveResult) -> Commit:
    assert options.step is not None
    return Commit(
        options.step,
        options.sequence,
        result.finite,
        options.run_id,
        options.metrics,
        options.partial,
    )
