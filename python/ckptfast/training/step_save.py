"""One save of a ``Checkpointer``: where it goes, and what follows its commit."""

from __future__ import annotations

import dataclasses
import errno
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptfast.errors import CoordinationError, StorageError
from ckptfast.format.schema import Summary
from ckptfast.pipeline import resources
from ckptfast.ranks.communicator import Communicator, disagreement
from ckptfast.ranks.operation import warn_later
from ckptfast.records import SaveResult
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.inventory import ROOT, LocalCommit
from ckptfast.runs.local_folder import LocalFolder
from ckptfast.runs.order import Commit
from ckptfast.runs.step_folder import save_ids_in
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.saving.request import Destination, SaveRequest
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.training.local_tier import LocalTier
from ckptfast.training.shard_copy import EarlierCopy


class StepPlan(NamedTuple):
    """What rank 0 decides about one save, and tells all ranks."""

    sequence: int
    run_id: str | None
    save_id: str
    """In hex. It is empty if the step is to be a single file."""
    metrics: Mapping[str, float]
    forced: bool = False
    """Whether the copy from a local tier must not skip it. The fields below are for a tier too."""
    is_due: bool = False
    """Whether it is to be copied to the durable folder."""
    is_full: bool = False
    """Whether an incremental save must build on nothing."""
    pruning: Sequence[tuple[int, str | None]] = ()
    """The argument of each node's ``LocalTier.prune`` before it writes."""
    earlier_steps: Sequence[int] = ()
    """The last local steps that stay."""


class StepSave:
    """All ranks call ``agree``, write the ``request``, and then call ``replicate`` and ``finish``.

    Args:
        request: Its identity has the step and the metrics. ``agree`` fills in the rest.
    """

    def __init__(
        self,
        request: SaveRequest,
        durable: Catalog | None,
        tier: LocalTier | None,
        on_commit: Callable[[SaveResult], object] | None,
    ) -> None:
        assert request.identity.step is not None
        self.request, self._step = request, request.identity.step
        self._durable, self._tier, self._on_commit = durable, tier, on_commit
        self._local: LocalCommit | None = None
        self._surplus: Sequence[tuple[int, str | None]] = ()

    def agree(self, comm: Communicator, check: Callable[[Mapping[str, float]], None]) -> None:
        """Have rank 0 plan the save, once ``check`` has seen all ranks' metrics there.

        Each metric has the value of the lowest rank that gives it.
        """
        request, durable, tier, step = self.request, self._durable, self._tier, self._step

        def decide(given: list[Any]) -> StepPlan:
            if complaint := disagreement([each for each, _ in given], "the step to save"):
                raise CoordinationError(complaint)
            if durable is not None:
                durable.lock()
            metrics: dict[str, float] = {}
            for _, own in given:
                metrics = metrics | own | metrics
            check(metrics)
            return self._plan_durable(metrics) if tier is None else self._plan_local(tier, metrics)

        if tier is not None:
            tier.prepare_to_save(comm)
        self._plan = plan = StepPlan(*comm.exchange([step, dict(request.identity.metrics)], decide))
        incremental, layout = request.incremental, tier.nodes.layout if tier else None
        destinations: list[_LocalStep | _DurableStep] = []
        if tier is not None and tier.nodes.layout.fault is None:
            may_be_quick = request.options.compression in ("auto", "none") and (
                incremental is None or incremental.longest_chain == 1
            )
            destinations.append(_LocalStep(tier, step, plan, may_be_quick))
        if durable is not None:
            destinations.append(_DurableStep(durable, step, plan, incremental, tier))
        if incremental is not None:
            if layout is not None and (last := incremental.last) is not None:
                is_elsewhere = last.folder.parent != destinations[0].folder
                if plan.is_full or is_elsewhere or not layout.has_hard_links:
                    incremental.reset()
            incremental.check(step, comm)
        identity = dataclasses.replace(
            request.identity,
            sequence=plan.sequence,
            run_id=plan.run_id,
            save_id=bytes.fromhex(plan.save_id) or None,
            metrics=plan.metrics,
            writer_id=layout.writer_id if layout else None,
            forced=plan.is_due,  # The next job cannot tell which of them retention would keep.
        )
        self.request = dataclasses.replace(request, destinations=destinations, identity=identity)

    def _plan_durable(self, metrics: Mapping[str, float]) -> StepPlan:
        """On rank 0: choose the sequence number and the id of a save with no local tier."""
        durable = self._durable
        assert durable is not None
        save_id = self._new_save_id(durable.is_folder.get(self._step))
        return StepPlan(durable.next_sequence(), durable.run_id, save_id, metrics)

    def _plan_local(self, tier: LocalTier, metrics: Mapping[str, float]) -> StepPlan:
        """On rank 0: wait for room in the queue of copies, then plan a save to the local tier."""
        step, identity, durable = self._step, self.request.identity, self._durable
        catalog, replicator = tier.catalog, tier.replicator
        if (repeated := catalog.commits.get(step)) is not None:
            replicator.drain()  # The save would replace files that may yet be read.
        is_folder = durable.is_folder.get(step) if durable else None
        # Skipping its copy would leave another state under this step in the durable folder.
        forced = identity.forced or (durable is not None and step in durable.commits)
        partial = self.request.options.partial
        commit = Commit(step, tier.next_sequence(), True, tier.run_id, metrics, partial)
        is_nth = (tier.saves + 1) % tier.options.durable_every == 0
        if is_due := forced or is_nth or catalog.would_want(commit):
            replicator.wait_for_room()
        tier.is_replacing = repeated is not None
        is_full, replicator.found_damage = replicator.found_damage, False
        return StepPlan(
            sequence=commit.sequence or 0,
            run_id=tier.run_id,
            save_id=self._new_save_id(bool(repeated.save_id) if repeated else is_folder),
            metrics=metrics,
            forced=forced,
            is_due=is_due,
            is_full=is_full,
            pruning=catalog.prune(tier.resumed),
            earlier_steps=catalog.begin(step),
        )

    def _new_save_id(self, is_folder: bool | None) -> str:
        """Return a new id for a folder, or "" for a single file.

        A lone process writes a step that it repeats in the form that ``is_folder`` says it has.
        """
        is_folder = self.request.incremental is not None if is_folder is None else is_folder
        return os.urandom(16).hex() if is_folder or self.request.operation.group is not None else ""

    def _commit_of(self, result: SaveResult) -> Commit:
        plan, partial = self._plan, self.request.options.partial
        return Commit(self._step, plan.sequence, result.finite, plan.run_id, plan.metrics, partial)

    def replicate(self, result: SaveResult) -> None:
        """After a local commit, give its files their replicas. A failure is one on all ranks."""
        if result.durable or (tier := self._tier) is None:
            return
        operation, plan = self.request.operation, self._plan
        writers = range(operation.world_size if plan.save_id and operation.rank == 0 else 0)
        holders = {ROOT: [0]} | {rank: [rank] for rank in writers}
        summary = Summary(
            **vars(self._commit_of(result)), forced=plan.forced, raw_bytes=result.raw_bytes
        )
        local = LocalCommit(summary, plan.save_id, holders, result, tier.copies > 1, plan.is_due)
        self._local = local
        tier.catalog.nodes_have_pruned(self._step)
        if tier.copies == 1 and tier.durable is not None:
            return
        try:
            with operation.meet("Copying to other nodes") as comm:
                if tier.copies > 1:
                    self._fetch_replicas(tier, local, comm)
                if tier.durable is None:
                    self._enter(tier, local)
                    self._surplus = comm.exchange(None, lambda _: tier.catalog.prune())
        except BaseException:
            self._enter(tier, local)
            raise

    def _fetch_replicas(self, tier: LocalTier, local: LocalCommit, comm: Communicator) -> None:
        wanted = [(local.files, tier.nodes.layout.fetches)]
        earlier = next((EarlierCopy(step) for step in reversed(self._plan.earlier_steps)), None)
        cause = tier.replicator.fetch_replicas(wanted, earlier, [local], comm)
        local.lacks_replicas = cause is not None
        if cause is not None:
            message = f"Step {self._step} lacks its copies on other nodes. {cause}"
            if tier.durable is None:
                raise StorageError(errno.EIO, message)
            warn_later(message)
            if self.request.incremental is not None:
                self.request.incremental.reset()  # A base may be what could not be copied.

    def _enter(self, tier: LocalTier, local: LocalCommit) -> None:
        """Add a local commit to the run's checkpoints, and start its copy if that is due."""
        if tier.durable is None:
            tier.commits.pop(self._step, None)
            tier.commits[self._step] = local.commit
        if tier.nodes.rank == 0:
            tier.catalog.add(local)
        tier.replicator.add(self._plan.sequence, self._plan.is_due or local.lacks_replicas)

    def after_commit(self, result: SaveResult) -> None:
        """Do all that follows the commit of a background save."""
        self.replicate(result)
        self.finish(result)

    def finish(self, result: SaveResult) -> None:
        """Record the commit, call ``on_commit``, and prune. It may fail on rank 0 alone."""
        tier, is_rank_0 = self._tier, self.request.operation.rank == 0
        if tier is not None:
            tier.saves, tier.resumed, tier.is_replacing = tier.saves + 1, None, False
        if tier is not None and self._local is not None:
            self._finish_local(tier, self._local, result)
            return
        assert self._durable is not None
        commit = self._commit_of(result)
        if tier is not None:
            tier.catalog.add_durable(commit)
            tier.replicator.add_durable(self._plan.sequence, result)
            if is_rank_0:
                tier.note_durable_commit()
        if is_rank_0:
            self._durable.finish(commit, result, result.stored_bytes > result.written_bytes)

    def _finish_local(self, tier: LocalTier, local: LocalCommit, result: SaveResult) -> None:
        try:
            if tier.local.is_leader:
                _tidy(tier.local, lambda: tier.local.finish(self._step))
            if tier.nodes.rank == 0 and self._on_commit is not None:
                self._on_commit(result)
        finally:
            if tier.durable is not None:  # Only now, so that the copy's on_commit comes second.
                self._enter(tier, local)
        if tier.durable is None:
            _tidy(tier.local, lambda: tier.prune(self._surplus))


def _tidy(local: LocalFolder, tidy: Callable[[], None]) -> None:
    """Call ``tidy``. The save has been committed, so a failure only warns."""
    try:
        tidy()
    except WRITE_FAILURES as error:
        warn_later(f"Could not tidy {local.location}: {error}")


class _DurableStep(Destination):
    """A step in the durable folder, which all ranks share."""

    def __init__(
        self,
        catalog: Catalog,
        step: int,
        plan: StepPlan,
        incremental: IncrementalState | None,
        tier: LocalTier | None,
    ) -> None:
        super().__init__(catalog.folder.place_of(step), as_folder=bool(plan.save_id))
        self.folder, self._catalog, self._step, self._plan = catalog.location, catalog, step, plan
        self._incremental, self._tier = incremental, tier

    def prepare(self) -> None:
        if self._tier is not None:
            self._tier.replicator.drain()  # Commits keep their order, and the catalog one user.
            self._tier.replicator.earlier = None
        save_ids = {self._plan.save_id} - {""}
        last = self._incremental and self._incremental.last
        if save_ids and last and last.folder.has_links:  # Its shards may be linked into the step.
            save_ids |= save_ids_in(last.folder.children()) | {base.save_id for base in last.bases}
        self._catalog.begin(self._step, save_ids)


class _LocalStep(Destination):
    """A step in the local folder of each node."""

    is_local = True

    def __init__(self, tier: LocalTier, step: int, plan: StepPlan, may_be_quick: bool) -> None:
        super().__init__(tier.local.folder.place_of(step), as_folder=bool(plan.save_id))
        self.folder, self._tier, self._step, self._plan = tier.local.location, tier, step, plan
        self._may_be_quick = may_be_quick

    def prepare_node(self) -> None:
        """Prune only now, so that two steps stay between saves, and this one gets the pages."""
        self._tier.prune(self._plan.pruning)
        if (local := self._tier.local).is_leader:
            local.begin(self._step, self._plan.save_id, self._plan.earlier_steps)

    def check_room(self, size: int, snapshot: int) -> None:
        """Check a folder in memory, since running out of that would end the job."""
        local = self._tier.local
        if not local.pages.in_memory():
            return
        share = self._tier.nodes.layout.ranks_here
        needed = size * self._tier.copies - local.pages.spare_bytes() // share
        room = max(resources.room_in_memory(local.used_bytes() // share + snapshot), 0)
        if needed > room:
            raise StorageError(
                errno.ENOMEM,
                f"{local.location} is in memory, and this save needs {needed} bytes more where "
                f"{room} are allowed. CKPTFAST_SNAPSHOT_BYTES sets the limit.",
            )

    def is_quick(self, on_host: bool) -> bool:
        return self._may_be_quick and on_host and self.is_in_memory()

    def is_in_memory(self) -> bool:
        try:
            return self._tier.local.pages.in_memory()
        except StorageError:
            return False
