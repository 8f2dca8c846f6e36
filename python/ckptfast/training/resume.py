"""Chooses the checkpoint to resume from, and falls back past damage, on all ranks together."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptfast.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    corrupt,
    log_and_warn,
    logger,
)
from ckptfast.format.container import damaged
from ckptfast.format.names import parse_shard_name
from ckptfast.format.schema import Ranking
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation, heartbeat
from ckptfast.records import Problem, RestoreReport
from ckptfast.restoring.assumed import is_incomplete_save
from ckptfast.restoring.plan import LEFT_OUT
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.inventory import LocalCommit
from ckptfast.runs.listing import Run, choose_entry, why_steps_may_be_lost
from ckptfast.runs.order import Commit, StepChoice, split_history
from ckptfast.runs.references import needs_shard
from ckptfast.saving.incremental.state import IncrementalState
from ckptfast.storage.base import Location, retry_if_replaced
from ckptfast.training.local_tier import LocalTier
from ckptfast.training.node_files import NodeFiles, NodesLocation


class _Choice(NamedTuple):
    """The checkpoint that rank 0 tells all ranks to try."""

    name: str
    saved_step: int
    identity: list[Any]
    """The fields by which its ``Commit`` is told from others."""
    warnings: list[str]
    """To be issued if it is restored."""
    local_save_id: str | None
    """``None`` unless it is to be read from the local tier."""
    passed_over: list[str]
    """Phrases such as "the damaged step 7: ...", for those that would have been preferred."""

    @property
    def commit(self) -> Commit:
        return Commit(*self.identity)


class _ChoicePruned(CheckpointNotFoundError):
    """The run's writer has deleted the chosen checkpoint, so the choice must be made again."""


class Resume:
    """One call of ``Checkpointer.resume``, from the durable folder, the local tier or both.

    Args:
        restore: Restores the user's state from a path, on all ranks together.
    """

    def __init__(
        self,
        wanted: StepChoice,
        restore: Callable[[Location], RestoreReport],
        operation: Operation,
        durable: Catalog | None,
        tier: LocalTier | None,
        ranking: Ranking | None,
        incremental: IncrementalState | None,
    ) -> None:
        self._wanted, self._restore, self._operation = wanted, restore, operation
        self._durable, self._tier = durable, tier
        self._ranking, self._incremental = ranking, incremental
        self._not_enough: dict[Commit, CheckpointError] = {}  # Partial saves, with what they lack.
        self._touched: set[str] = set()  # Keys that hold values of a checkpoint that was given up.
        self._has_tried = False
        self.commit: Commit | None = None
        """The checkpoint that was restored."""
        self.passed_over: list[str] = []
        """Phrases for the checkpoints that would have been preferred to it."""
        self.warnings: list[str] = []
        """The other doubts about the choice. ``announce`` issues both."""
        self.listed: Run | None = None
        """On rank 0: the durable folder when that was chosen."""
        self._replicas: dict[str, tuple[int, int]] = {}  # Those that the last restore opened.

    def run(self) -> tuple[int, RestoreReport] | None:
        """Return the step that was restored and its report, or ``None`` if the run has none."""
        tier = self._tier
        if self._durable is not None:
            self._durable.may_prune = False
        try:
            if tier is not None:
                with self._operation.meet("Checkpointer.resume") as comm:
                    tier.survey(comm)
            outcome = retry_if_replaced(self._restore_first_sound, also=(_ChoicePruned,))
            if tier is not None and not tier.is_closed:
                tier.resumed = outcome and outcome[0]
                with self._operation.meet("Checkpointer.resume") as comm:
                    tier.take_over(comm)
            return outcome
        finally:
            if self._durable is not None:
                self._durable.stale = True
            if tier is not None and tier.is_closed:  # It had the folders for just this call.
                tier.disconnect()

    def announce(self, step: int | None, report: RestoreReport | None) -> None:
        """Tell the user what ``run`` has restored, and any doubts about that choice."""
        passed = [f"Resumed from step {step}, passing over {each}" for each in self.passed_over]
        for warning in passed + self.warnings:
            log_and_warn(warning)
        if report is not None:
            logger.info("Resumed from %s", report.path)

    def _restore_first_sound(self) -> tuple[int, RestoreReport] | None:
        """Try the candidates in order, until one is restored or the error is no fault of it."""
        while (choice := self._agree_on_choice()) is not None:
            # A restore raises any other error on every rank. None of those, a mismatch or an
            # outage least of all, says that an older checkpoint is the better one.
            failure = None
            try:
                report: RestoreReport | None = self._read(choice)
            except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                failure, report = error, error.report
            except StateMismatchError as error:
                if self._wanted is not None or not is_incomplete_save(error):
                    raise
                self._not_enough[choice.commit] = error
                continue
            with self._operation.meet("Checkpointer.resume") as comm:
                is_damaged = self._note_damage(choice, failure, comm)
                has_failed = comm.any(failure is not None)
                if failure and self._wanted is not None and choice.local_save_id is None:
                    raise failure
                if report is not None and not has_failed:
                    _check_all_replaced(self._touched, report)
                comm.barrier()  # Every rank learns of an error above.
            if report is not None and not has_failed:
                self.passed_over, self.warnings = choice.passed_over, choice.warnings
                self.commit = choice.commit
                return choice.saved_step, report
            self._touched.update((*report.restored, *report.damaged) if report else ())
            if not is_damaged:
                self._has_tried = True
                raise _ChoicePruned(errno.ENOENT, self._deleted_meanwhile()) from failure
        if self._has_tried or self._touched:
            raise CheckpointNotFoundError(errno.ENOENT, self._deleted_meanwhile())
        return None

    def _deleted_meanwhile(self) -> str:
        return f"The checkpoints of {self._folder} were deleted while they were being restored."

    @property
    def _folder(self) -> Location:
        """The run's folder, which is the local one if it has no other."""
        if self._durable is not None:
            return self._durable.location
        assert self._tier is not None
        return self._tier.local.location

    def _agree_on_choice(self) -> _Choice | None:
        """Return rank 0's next candidate, or ``None`` if all ranks see a run with no steps."""
        with self._operation.meet("Checkpointer.resume") as comm:
            choice = comm.broadcast(self._choose() if comm.rank == 0 else None)
            if choice is not None:
                return _Choice(*choice)
            if comm.rank != 0 and self._durable is not None and self._durable.read().entries:
                raise CoordinationError(
                    f"Rank {comm.rank} sees checkpoints in {self._folder}, but rank 0 sees none. "
                    "Put the run on storage that all ranks share."
                )
            comm.barrier()  # Nobody starts afresh until every rank has looked.
            return None

    def _choose(self) -> _Choice | None:
        """On rank 0: return the first candidate of both tiers that may be enough to go on."""
        wanted, tier = self._wanted, self._tier
        if tier is None and wanted is not None:
            return _choice_of(*choose_entry(self._folder, wanted, self._ranking))
        if self._durable is None:
            run = Run(self._folder, [])
        elif tier is not None and tier.surveyed is not None and self.listed is None:
            run = tier.surveyed  # It was made a moment ago.
        else:
            run = self._durable.read()
        self.listed = run
        if tier is not None and self._durable is None:
            run = Run(self._folder, [], abandoned=tier.inventory.abandoned)
        local = self._local_entries(tier, run) if tier else {}
        run = run.including([entry for entry, _ in local.values()])
        if tier is not None:
            self._check_local_losses(tier, run)
        if not (order := run.candidates(wanted, self._ranking)):
            self._check_run_is_new(run)
            return None
        # Saves with the same patterns lack the same keys.
        causes = {commit.partial: error for commit, error in self._partial_among(order).items()}
        if not (enough := [entry for entry in order if entry.commit.partial not in causes]):
            raise causes[order[0].commit.partial]
        entry, warnings, passed = enough[0], [], []
        if wanted is None:
            passed += run.describe_problems()
            if entry is not order[0]:
                cause = str(causes[order[0].commit.partial])
                warnings.append(f"Resumed from step {entry.saved_step}, since {cause}")
            warnings += run.order_warnings(order[0])
        elif wanted == "best":
            warnings += run.best_warnings(entry)
        for step, cause in tier.inventory.problems.items() if tier else ():
            if step == entry.saved_step or (wanted is None and step > entry.saved_step):
                passed.append(f"the local copy of step {step}: {cause}")
        last_finite = next((each.step for each in enough if each.commit.finite), None)
        choice = _choice_of(entry, warnings, last_finite)._replace(passed_over=passed)
        return choice._replace(local_save_id=local.get(entry.location, (None, None))[1])

    def _partial_among(self, order: list[RunEntry]) -> dict[Commit, CheckpointError]:
        return {e.commit: self._not_enough[e.commit] for e in order if e.commit in self._not_enough}

    def _local_entries(self, tier: LocalTier, run: Run) -> dict[Location, tuple[RunEntry, str]]:
        """Return the whole local checkpoints and their save ids, but for any that was replaced."""
        durable = {commit.step: commit.sequence or 0 for commit in run.whole}
        found = {}
        for local in tier.inventory.whole:
            step, sequence, save_id = local.files
            if durable.get(step, 0) <= sequence:
                place = tier.local.folder.place_of(step)
                found[place] = RunEntry(place, step, State.WHOLE, local.summary), save_id
        return found

    def _check_local_losses(self, tier: LocalTier, run: Run) -> None:
        """Raise if what is asked for was in the local tier alone, and is no longer whole there."""
        inventory, folder, wanted = tier.inventory, tier.local.location, self._wanted
        cause = inventory.problems.get(wanted) if isinstance(wanted, int) else None
        if cause is not None and all(entry.step != wanted for entry in run.entries):
            message = f"Step {wanted} is not whole in {folder}: {cause}"
            raise corrupt(message, Problem(file=str(folder), cause=cause))
        is_lost = inventory.has_committed and (self._durable is None or inventory.is_damaged)
        if is_lost and not run.entries:
            raise inventory.nothing_whole_error(folder)

    def _check_run_is_new(self, run: Run) -> None:
        """Raise unless a run without checkpoints may be started afresh."""
        if self._durable is not None and (hint := why_steps_may_be_lost(run)):
            raise CheckpointNotFoundError(
                errno.ENOENT,
                f"Found no checkpoint to resume in {self._folder}, but {hint} To start a new run, "
                "use an empty folder.",
            )
        if self._tier is not None and self._tier.inventory.has_committed:
            self.warnings.append(
                f"Starting afresh: no save had reached {self._folder}, and none is whole in the "
                "local folders of these nodes."
            )

    def _read(self, choice: _Choice) -> RestoreReport:
        """Restore the chosen checkpoint, and have the next incremental save build on it."""
        tier, incremental = self._tier, self._incremental
        if tier is not None and incremental is not None:
            incremental.reset()  # Local saves cannot build on one in the durable folder.
        if tier is None or choice.local_save_id is None:
            report = self._restore(place := self._folder / choice.name)
            if tier is None:
                self._build_on(place, place, choice)
            return report
        place = tier.local.location / choice.name
        if tier.nodes.peers is None:
            report = self._restore_local(place)
            self._build_on(place, place, choice)
            return report
        with self._operation.meet("Checkpointer.resume") as comm:
            files = NodeFiles(tier.local.location, tier.nodes, comm)
            self._replicas = files.replicas
            with files.serving(self._local_commit(choice)):
                source = NodesLocation(files, choice.name, is_single_file=not choice.local_save_id)
                report = self._restore_local(source)
                if any(name.endswith(f"-{comm.rank:05}.shard") for name in place.children()):
                    self._build_on(source, place, choice)
        return report

    def _restore_local(self, source: Location) -> RestoreReport:
        """Restore from the local tier. An unreadable disk there is damage, not an outage."""
        try:
            return self._restore(source)
        except StorageError as error:
            if error.errno != errno.EIO:
                raise
            damage = corrupt(str(error), Problem(file=error.file or str(source), cause=str(error)))
            damage.report = error.report
            raise damage from error

    def _build_on(self, source: Location, place: Location, choice: _Choice) -> None:
        """Read this rank's hashes from ``source``, for the next save to build on ``place``."""
        is_renamed = choice.commit.step != choice.saved_step  # It may be renamed back.
        if (incremental := self._incremental) is not None and not is_renamed:
            operation = self._operation
            incremental.adopt(source, choice.commit.step, operation.rank, operation.timeout)
            incremental.last = incremental.last and incremental.last._replace(folder=place)

    def _local_commit(self, choice: _Choice) -> LocalCommit | None:
        """Return the chosen local checkpoint on rank 0, and ``None`` on the others."""
        whole = self._tier.inventory.whole if self._tier else []
        return next((local for local in whole if local.commit == choice.commit), None)

    def _note_damage(
        self, choice: _Choice, failure: CheckpointError | None, comm: Communicator
    ) -> bool:
        """Return whether any rank has met damage, and if so keep it from being chosen again."""
        if choice.local_save_id is not None:
            return self._discard_replicas(choice, failure, comm)
        assert self._durable is not None
        own = failure if isinstance(failure, CorruptCheckpointError) else None
        durable = self._durable

        def decide(reports: list[Any]) -> list[str] | None:
            first: list[str] | None = next(filter(None, reports), None)
            if first is not None and self._wanted is None:
                self._condemn_sharers(durable, choice, own or damaged(first[0], first[1]))
            return first

        if found := comm.exchange(own and [own.file, own.cause or str(own)], decide):
            durable.damaged[choice.commit] = own or damaged(found[0], found[1])
        return bool(found)

    def _condemn_sharers(
        self, durable: Catalog, choice: _Choice, error: CorruptCheckpointError
    ) -> None:
        """On rank 0: count as damaged the earlier steps that need the shard in which damage is.

        Each save builds on the one before, so those all have the very chunk that is damaged.
        """
        folder, _, name = error.file.rpartition("/")
        shard = self._folder / folder.rpartition("/")[2] / name
        if parse_shard_name(name) is None or str(shard) != error.file:
            return
        run = durable.read()
        line = split_history([entry.commit for entry in run.current if entry.summary])[0]
        for commit in line[line.index(choice.commit) + 1 :] if choice.commit in line else ():
            heartbeat()
            entry = run.whole.get(commit)
            if entry and entry.summary and needs_shard(entry.location, entry.summary, shard):
                durable.damaged[commit] = error

    def _discard_replicas(
        self, choice: _Choice, failure: CheckpointError | None, comm: Communicator
    ) -> bool:
        """Have rank 0 forget the local replicas that failed, and return whether any did."""

        def decide(reports: list[Any]) -> list[str] | None:
            failures, local = [each for each in reports if each], self._local_commit(choice)
            if not failures or local is None or self._tier is None:
                return None
            replicas = {(replica[0], replica[1]) for replica, _ in failures if replica}
            self._tier.inventory.discard(local, replicas, cause := failures[0][1])
            return [cause] if local in self._tier.inventory.whole else []

        report = failure and (self._replicas.get(getattr(failure, "file", "")), str(failure))
        causes: list[str] | None = comm.exchange(report, decide)
        for cause in causes or ():
            log_and_warn(f"Taking another node's copy of step {choice.saved_step}: {cause}")
        return causes is not None


def _choice_of(entry: RunEntry, warnings: list[str], last_finite: int | None = None) -> _Choice:
    """Describe an entry for the other ranks, with a warning if its weights are not finite."""
    commit = entry.commit
    if not commit.finite:
        warnings.append(
            f"Step {entry.step} of {entry.location.parent} holds NaN or infinity."
            + ("" if last_finite is None else f" resume(state, step={last_finite}) has none.")
        )
    identity = [commit.step, commit.sequence, commit.finite, commit.run_id]
    warnings += entry.name_warnings()
    return _Choice(entry.location.name, entry.saved_step, identity, warnings, None, [])


def _check_all_replaced(touched: set[str], report: RestoreReport) -> None:
    """Raise if the fallback neither restored nor verified a key that a failed attempt wrote."""
    missing = {*report.missing, *(key for key, why in report.skipped.items() if why == LEFT_OUT)}

    def is_missing(key: str) -> bool:
        return not missing.isdisjoint(itertools.accumulate(key.split("/"), "{}/{}".format))

    if left := sorted(filter(is_missing, touched)):
        error = corrupt(
            f"A damaged checkpoint was partly restored, and {report.path} lacks {left[0]!r}, which "
            "therefore holds a value from the damaged one. Build the state afresh, and call "
            f"resume(state, step={report.step}).",
            Problem(file=report.path, cause=f"it lacks {left[0]!r}"),
        )
        error.report = report
        raise error
