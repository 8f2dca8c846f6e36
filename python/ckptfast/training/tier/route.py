"""The way of saves that commit on each node first."""

from __future__ import annotations

import dataclasses
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Collection

from ckptfast.errors import StorageError, log_and_warn, logger
from ckptfast.format.names import step_name
from ckptfast.format.schema import Summary
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation, heartbeat
from ckptfast.records import SaveResult
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.listing import Run, read_run
from ckptfast.runs.local_records import NodeRecord
from ckptfast.runs.order import StepChoice
from ckptfast.runtime.background import in_background, run_in_background, wait_until_idle
from ckptfast.storage.local import LocalLocation
from ckptfast.storage.locks import is_inside
from ckptfast.training.resume import Restore
from ckptfast.training.route import Booking, DirectRoute, Outcome, Policy, Route, StepOptions
from ckptfast.training.tier.opening import OpenTier
from ckptfast.training.tier.options import TierOptions
from ckptfast.training.tier.resuming import TierResumer
from ckptfast.training.tier.saving import TierSave
from ckptfast.training.tier.shelf import Shelf


class TieredRoute(Route):
    def __init__(self, direct: DirectRoute | None, options: TierOptions, policy: Policy) -> None:
        if direct is None and not policy.retention.deletes:  # Local room is bounded.
            policy = policy._replace(retention=dataclasses.replace(policy.retention, keep_last=2))
        self._direct, self._options, self._policy = direct, options, policy
        self._shelf = Shelf(options.path, policy.timeout)
        self.folder = direct.folder if direct else self._shelf.folder
        self.name = f"{direct.name if direct else 'no directory'}, with a local tier"
        self.complaints = direct.complaints if direct else []
        self._tier: OpenTier | None = None
        self._saves = 0
        self._resumed: int | None = None
        self._straight: SaveResult | None = None  # The last commit, if it took the detour.
        self._is_replacing = False  # On rank 0: a save of a step in the ledger has not ended well.
        self._left_behind: set[int] = set()  # By a rollback, which has been warned of.
        self._is_closed = False
        self._process = os.getpid()

    def close_with(self, owner: object) -> None:
        def close() -> None:
            if os.getpid() == self._process and self._tier is not None and not self._is_closed:
                run_in_background(lambda: self.close(is_failing=hasattr(sys, "last_value")))

        finalizer = weakref.finalize(owner, close)
        if multiprocessing.parent_process() is not None:  # It may end without ``atexit``.
            multiprocessing.util.Finalize(owner, finalizer, exitpriority=0)

    def lock(self, operation: Operation, comm: Communicator) -> None:
        self._check_apart()
        if self._direct is not None:
            self._direct.lock(operation, comm)

    def _check_apart(self) -> None:
        wait_until_idle()  # A Checkpointer that was dropped may still be closing.
        if self._tier is None and self._direct and isinstance(self.folder, LocalLocation):
            local, durable = self._shelf.folder.identity, self.folder.identity
            if is_inside(f"{local}/", durable) or is_inside(durable, local):
                raise ValueError(
                    f"local and directory must lie apart, but are {local} and {durable}"
                )

    def _open(self, operation: Operation, comm: Communicator) -> OpenTier:
        if self._tier is None:
            self._check_apart()
            try:
                tier = OpenTier(
                    self._shelf, self._direct, self._options, self._policy, operation, comm
                )
            except BaseException:
                self._shelf.release(empty=False)
                raise
            self._tier = tier
            for message in tier.warnings():
                log_and_warn(message)
        return self._tier

    def book(
        self,
        step: int,
        options: StepOptions,
        forced: bool,
        operation: Operation,
        comm: Communicator,
    ) -> Booking:
        tier = self._open(operation, comm)
        self.check()
        # A save that failed may still have committed, and so have replaced what the ledger lists.
        if comm.broadcast(self._is_replacing or not tier.is_taken_over):
            tier.survey(comm)
            tier.take_over(comm)
        if not tier.has_begun:
            tier.begin(comm)
        own = self._terms(tier, step, options, forced, operation, comm) if comm.rank == 0 else None
        sequence, save_id, metrics, forced, is_full = comm.broadcast(own)
        if (lineage := self._policy.lineage) is not None:
            if is_full:
                lineage.reset()
            lineage.check(step, comm)
        options = dataclasses.replace(
            options,
            sequence=sequence,
            run_id=tier.run_id,
            save_id=bytes.fromhex(save_id) or None,
            as_folder=bool(save_id),
            metrics=metrics,
            writer_id=tier.nodes.writer_id,
            forced=forced,
        )
        is_due = (self._saves + 1) % self._options.durable_every == 0
        save = TierSave(
            tier, options, operation, is_due, self._resumed, self.complaints, self._done
        )
        return save.booking()

    def _terms(
        self,
        tier: OpenTier,
        step: int,
        options: StepOptions,
        forced: bool,
        operation: Operation,
        comm: Communicator,
    ) -> list[object]:
        """Rank 0's, once there is room for the save."""
        is_repeated = any(held.commit.step == step for held in tier.ledger.held)
        is_full = False
        if (copier := tier.copier) is not None:
            copier.wait_for_room(heartbeat)
            if is_repeated:  # The save would replace files that may yet be read.
                copier.drain(heartbeat)
            is_full, copier.found_damage = copier.found_damage, False
        # Skipping it would leave another state under this step in the run's folder.
        forced |= self._direct is not None and self._direct.keeper.has_step(step)
        as_folder = operation.group is not None or tier.shapes.get(
            step, options.lineage is not None
        )
        self._is_replacing = is_repeated
        tier.sequence += 1
        save_id = os.urandom(16).hex() if as_folder else ""
        return [tier.sequence - 1, save_id, options.metrics, forced, is_full]

    def _done(self, result: SaveResult) -> None:
        self._saves, self._resumed, self._is_replacing = self._saves + 1, None, False
        self._straight = result if result.durable else None
        self._left_behind.discard(result.step or 0)

    def failed(self) -> None:
        if self._direct is not None:
            self._direct.failed()
        if self._policy.lineage is not None:
            self._policy.lineage.reset()

    def resume(self, wanted: StepChoice, restore: Restore, operation: Operation) -> Outcome:
        direct, (retention, lineage, _, timeout) = self._direct, self._policy
        if self._is_closed:  # Reading still works, and needs the folders for just this call.
            self._straight, self._tier = self.make_durable(), None
        try:
            with operation.meet("Checkpointer.resume") as comm:
                tier = self._open(operation, comm)
                tier.survey(comm)
            damaged, local = direct.damaged if direct else {}, self._shelf.folder
            outcome = TierResumer(
                self.folder,
                retention,
                operation,
                timeout,
                damaged,
                local,
                tier.nodes,
                tier.census,
                lineage,
            ).resume(wanted, restore)
            if not self._is_closed:
                with operation.meet("Checkpointer.resume") as comm:
                    tier.take_over(comm)
        finally:
            if direct is not None:
                direct.failed()
            if self._is_closed:
                self._release(empty=False)
        self._resumed = outcome and outcome[0]
        return outcome

    def read(self) -> Run:
        tier, local = self._tier, self._shelf.folder
        if self._direct is not None:
            if tier is not None and tier.copier is not None and not in_background():
                tier.copier.wait_until_idle()
            return self._direct.read()
        if tier is None or not tier.is_taken_over:
            if (note := NodeRecord.read(local)) is not None and note.nodes > 1:
                raise ValueError(
                    f"{local} holds only this node's part of each step. Call resume first, which "
                    "finds out what is whole."
                )
            return read_run(local)
        entries = [
            RunEntry(
                local / step_name(held.commit.step),
                held.commit.step,
                State.WHOLE,
                Summary(**vars(held.commit)),
            )
            for held in tier.ledger.held
        ]
        return Run(local, entries, [], [], frozenset())

    def overtaken(self, first: int) -> Collection[int]:
        assert self._tier is not None
        ledger, direct = self._tier.ledger, self._direct
        with ledger.lock:  # A local step that the copy may skip was never going to stay.
            steps = {held.commit.step for held in (ledger.wanted() if direct else ledger.held)}
        steps.update(direct.overtaken(first) if direct else ())
        steps = {step for step in steps - self._left_behind if step >= first}
        self._left_behind |= steps
        return steps

    def is_complete(self, step: int) -> bool:
        held = (each.commit for each in (self._tier.ledger.held if self._tier else []))
        in_folder = self._direct is not None and self._direct.is_complete(step)
        return in_folder or any(commit.step == step and not commit.partial for commit in held)

    def has_metric(self) -> bool:
        held, metric = self._tier.ledger.held if self._tier else [], self._policy.retention.metric
        in_folder = self._direct is not None and self._direct.has_metric()
        return in_folder or any(metric in each.commit.metrics for each in held)

    def check(self) -> None:
        if self._tier is not None and self._tier.copier is not None:
            self._tier.copier.check()

    def make_durable(self) -> SaveResult | None:
        if self._tier is None or (copier := self._tier.copier) is None:
            return self._straight
        if not self._is_closed:
            copier.flush()
        return self._straight or copier.result

    def close(self, is_failing: bool) -> None:
        if self._is_closed or os.getpid() != self._process:
            return
        self._is_closed, tier, direct = True, self._tier, self._direct
        copier = tier.copier if tier else None
        try:
            if copier is not None:
                copier.flush(is_failing)
                copier.check()
        finally:
            if direct is not None and copier is not None:
                copier.stop(lambda: direct.close(is_failing))
            elif direct is not None:
                direct.close(is_failing)
            self._release(bool(direct and tier and tier.is_taken_over and tier.ledger.is_durable()))

    def _release(self, empty: bool) -> None:
        if self._tier is not None and self._tier.nodes.peers is not None:
            self._tier.nodes.peers.close()
        try:
            self._shelf.release(empty)
        except StorageError as error:
            logger.warning("Could not free %s: %s", self._shelf.folder, error)
