"""Resumes from the newest step that is whole anywhere: on the nodes, or in the run's folder."""

from __future__ import annotations

import errno
from dataclasses import dataclass

from ckptfast.errors import CheckpointError, StorageError, corrupt, log_and_warn
from ckptfast.format.names import step_name
from ckptfast.ranks.communicator import Communicator
from ckptfast.records import Problem, RestoreReport
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.listing import Run
from ckptfast.runs.order import Commit, StepChoice
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.storage.base import Location
from ckptfast.training.resume import Choice, Restore, Resumer, choice_of, latest_of
from ckptfast.training.tier.census import Census, Stock
from ckptfast.training.tier.gathered import Gathered, copy_named, gathering
from ckptfast.training.tier.nodes import Nodes


def lost(census: Census, local: Location) -> CheckpointError:
    causes = [f"Step {step}: {cause}" for step, cause in census.flaws.items()]
    causes = causes or ["No node has the root of any step."]
    return corrupt(
        f"No checkpoint of this run is whole in {local}. If nodes are missing, start again with "
        "them. To begin anew, delete that folder on every node.\n" + "\n".join(causes),
        Problem(file=str(local), cause=causes[-1]),
    )


@dataclass(frozen=True)
class TierResumer(Resumer):
    """If the run has no directory, ``folder`` is the local one."""

    local: Location
    nodes: Nodes
    census: Census
    """Empty but on rank 0."""
    lineage: IncrementalState | None

    def _read_run(self, comm: Communicator) -> Run:
        if self.folder is self.local:
            return Run(self.local, [], [], [], frozenset())
        return super()._read_run(comm)

    def _choose(self, wanted: StepChoice, comm: Communicator) -> Choice | None:
        census, durable = self.census, self._read_run(comm)
        replaced = {commit.step: commit.sequence or 0 for commit in durable.whole}
        stocks = {
            self.local / step_name(stock.commit.step): stock
            for stock in census.whole
            if replaced.get(stock.commit.step, 0) <= (stock.commit.sequence or 0)
        }
        run = durable.including(
            [RunEntry(place, s.commit.step, State.WHOLE, s.summary) for place, s in stocks.items()]
        )
        choice: Choice | None = None
        if wanted is None:
            choice = latest_of(run, self.incomplete)
        elif isinstance(wanted, str):
            run.check_usable()
            if best := run.best(self.retention.ranking):
                choice = choice_of(
                    best, [f"Took the best, passing over {f}" for f in run.describe_problems()]
                )
        elif (place := self.local / step_name(wanted)) in stocks:
            choice = choice_of(run.whole[stocks[place].commit], [])
        if choice is None:
            choice = self._choose_durable(wanted, run, comm)
        if choice is None:
            return None
        stock = stocks.get(self.local / choice.name)
        is_local = stock is not None and stock.commit == Commit(*choice.commit)
        notes = [
            f"Resumed from step {choice.saved_step}, passing over the local copy of step {step}: "
            f"{cause}"
            for step, cause in census.flaws.items()
            if step == choice.saved_step or (wanted is None and step > choice.saved_step)
        ]
        local = stock.save_id if stock is not None and is_local else None
        return choice._replace(notes=choice.notes + notes, local=local)

    def _choose_durable(self, wanted: StepChoice, run: Run, comm: Communicator) -> Choice | None:
        census = self.census
        cause = census.flaws.get(wanted) if isinstance(wanted, int) else None
        if cause is not None and all(entry.step != wanted for entry in run.entries):
            message = f"Step {wanted} is not whole in {self.local}: {cause}"
            raise corrupt(message, Problem(file=str(self.local), cause=cause))
        is_alone = self.folder is self.local
        if not run.entries and census.has_committed and (is_alone or census.is_damaged):
            raise lost(census, self.local)
        if wanted is not None and (
            is_alone or wanted not in ["best", *(e.step for e in run.entries)]
        ):
            metric = self.retention.metric
            raise run.not_found(f"the metric {metric!r}" if wanted == "best" else f"step {wanted}")
        choice = None if is_alone else super()._choose(wanted, comm)
        if choice is None and census.has_committed:
            log_and_warn(
                f"Starting afresh: no save had reached {self.folder}, and none is whole in the "
                "local folders of these nodes."
            )
        return choice

    def _stock(self, choice: Choice) -> Stock | None:
        return next((s for s in self.census.whole if s.commit == Commit(*choice.commit)), None)

    def _restore(self, choice: Choice, restore: Restore) -> RestoreReport:
        if self.lineage is not None:
            self.lineage.reset()
        if choice.local is None:
            return super()._restore(choice, restore)
        place = self.local / choice.name
        if self.nodes.peers is None:
            report = _restore_locally(restore, place)
            self._build_on(place, choice)
            return report
        with (
            self.operation.meet("Checkpointer.resume") as comm,
            gathering(self.local, self._stock(choice), self.nodes, comm) as finder,
        ):
            gathered = Gathered(finder, choice.name, is_single=not choice.local)
            report = _restore_locally(restore, gathered)
            if any(name.endswith(f"-{comm.rank:05}.shard") for name in place.children()):
                self._build_on(gathered, choice)
        return report

    def _build_on(self, place: Location, choice: Choice) -> None:
        if (lineage := self.lineage) is not None:
            lineage.adopt(place, choice.saved_step, self.nodes.rank, self.timeout)
            lineage.last = lineage.last and lineage.last._replace(folder=self.local / choice.name)

    def _note_damage(
        self, choice: Choice, failure: CheckpointError | None, comm: Communicator
    ) -> bool:
        if choice.local is None:
            return super()._note_damage(choice, failure, comm)

        def decide(values: list[list[str] | None]) -> list[str]:
            met, stock = {each[0]: each[1] for each in values if each}, self._stock(choice)
            if not met or stock is None:
                return []
            causes = list(met.values())
            self.census.discard(stock, list(filter(None, map(copy_named, met))), causes[0])
            return causes if stock in self.census.whole else [""]

        own = failure and [getattr(failure, "file", ""), str(failure)]
        causes: list[str] = comm.exchange(own, decide)
        for cause in filter(None, causes[:1]):
            log_and_warn(f"Taking another node's copy of step {choice.saved_step}: {cause}")
        return bool(causes)


def _restore_locally(restore: Restore, place: Location) -> RestoreReport:
    """A local disk that cannot be read is no outage: it will not come back."""
    try:
        return restore(place)
    except StorageError as error:
        if error.errno != errno.EIO:
            raise
        damage = corrupt(str(error), Problem(file=str(place), cause=str(error)))
        damage.report = error.report
        raise damage from error
