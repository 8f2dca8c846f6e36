"""Opens the local tier: finds what the nodes hold, takes that over, and begins a stint of saves."""

from __future__ import annotations

import dataclasses
import errno
import secrets
import threading
from contextlib import suppress
from typing import Any

from ckptfast.errors import CheckpointError, StorageError, log_and_warn
from ckptfast.ranks.communicator import Communicator
from ckptfast.ranks.operation import Operation, heartbeat
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.listing import Run
from ckptfast.runs.local_records import NodeRecord, RunRecord, latest_commit
from ckptfast.runs.order import Commit, best_first, describe_steps
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.training.route import DirectRoute, Policy
from ckptfast.training.tier import census
from ckptfast.training.tier.carrying import fetch_copies
from ckptfast.training.tier.census import Census
from ckptfast.training.tier.copier import Copier
from ckptfast.training.tier.ledger import Held, Ledger
from ckptfast.training.tier.nodes import meet_nodes
from ckptfast.training.tier.options import TierOptions
from ckptfast.training.tier.placement import Pull
from ckptfast.training.tier.resuming import lost
from ckptfast.training.tier.shelf import Shelf


class OpenTier:
    """All ranks build it together, and then call ``survey``, ``take_over`` and ``begin``."""

    def __init__(
        self,
        shelf: Shelf,
        direct: DirectRoute | None,
        options: TierOptions,
        policy: Policy,
        operation: Operation,
        comm: Communicator,
    ) -> None:
        comm.agree(options[1:], "durable_every and local_copies")
        self.shelf, self.direct, self.options, self.policy = shelf, direct, options, policy
        self.nodes = nodes = meet_nodes(shelf, options.copies, operation, comm, policy.timeout)
        self.copies = min(options.copies, nodes.count)
        self.ledger = Ledger(policy.retention, has_directory=direct is not None)
        self.copier = None
        if direct is not None:
            self.copier = Copier(
                self.ledger, shelf.folder, direct, nodes.side, policy.timeout, self.landed
            )
        self.is_taken_over = self.has_begun = False
        # The rest is rank 0's.
        self.census = Census([])
        self.run_id: str | None = None
        self.sequence = 1
        self.shapes: dict[int, bool] = {}
        """Whether each step that either tier had is a folder."""
        self._run: Run | None = None
        self._note: RunRecord | None = None
        self._after: tuple[float, ...] = ()
        self._losses = 0
        self._noting = threading.Lock()
        if nodes.fault is not None and direct is None:
            raise StorageError(errno.EIO, f"The local folder cannot be used. {nodes.fault}")

    def warnings(self) -> list[str]:
        nodes = self.nodes
        if nodes.fault is not None:
            return [f"Saving straight to the directory: the local folder is broken. {nodes.fault}"]
        found = []
        if self.copies < self.options.copies:
            found.append(
                f"local_copies is {self.options.copies}, but there can be only {self.copies}: that "
                "is how many local folders the ranks see."
            )
        if self.policy.lineage is not None and not nodes.has_links:
            found.append(
                f"{self.shelf.folder} has no hard links, so every save will be a full one."
            )
        return found

    def survey(self, comm: Communicator) -> None:
        if self.copier is not None:
            self.copier.drain(heartbeat)
        self.is_taken_over = False
        if self.direct is not None and comm.rank == 0:
            self._note = RunRecord.read(self.direct.folder)
        run = comm.broadcast(self._note and self._note.run)
        own = None
        if self.shelf.is_leader:
            if self.direct is None or run is not None:
                self.shelf.bring_back(run)
            own = self.shelf.inventory()
        if strays := comm.exchange(own, lambda values: self._count(values, comm)):
            log_and_warn(
                f"Passing over {describe_steps(strays)} in {self.shelf.folder}, from another run "
                "or from a line of saves that this run has left."
            )

    def _count(self, values: list[Any], comm: Communicator) -> list[int]:
        inventories = {rank: found for rank, found in enumerate(values) if found is not None}
        if self.direct is None:
            self.census = census.take_without_directory(inventories)
            self.shapes = self.census.shapes()
            return self.census.strays
        self._run = run = self.direct.read()
        note = self._note
        holds = note is not None and note.holds(run)
        self.census = census.take(
            inventories,
            note and note.run,
            lambda summary: bool(note and holds and note.names(summary)),
        )
        if not holds:  # Then nothing that is wrong with the local steps matters either.
            self.census = Census(self.census.nodes, self.census.run, strays=self.census.strays)
        self.shapes = {e.step: _is_folder(e) for e in (*run.entries, *run.unfinished)}
        self.shapes |= self.census.shapes()
        latest = latest_commit(run)
        return [step for step in self.census.strays if latest is None or step > (latest.step or 0)]

    def take_over(self, comm: Communicator) -> None:
        """Enter what is whole in the ledgers, give it its copies again, and copy it on."""
        run, rows, durable, best = comm.broadcast(self._accounts() if comm.rank == 0 else None)
        orders = comm.exchange(None, lambda all: self.census.orders(len(all), self.copies))
        held = [
            Held(Commit(*commit), save_id, forced, dict(map(tuple, duties)))
            for (commit, save_id, forced), (duties, _) in zip(rows, orders, strict=True)
        ]
        if held:
            self._claim(run, comm)
        if held and self.copies > 1:
            repairs = [
                (each, [Pull(*pull) for pull in pulls])
                for each, (_, pulls) in zip(held, orders, strict=True)
            ]
            for each, pulls in repairs:
                if pulls:
                    self.shelf.expect(each.commit.step)
            timeout = self.policy.timeout
            if cause := fetch_copies(repairs, None, self.shelf.folder, self.nodes, comm, timeout):
                log_and_warn(f"Some local checkpoints lack their copies on other nodes. {cause}")
        with self.ledger.lock:
            self.ledger.restart(held, durable, [Commit(*commit) for commit in best])
        self.is_taken_over = True
        comm.barrier()
        if self.copier is not None:
            self.copier.kick()

    def _accounts(self) -> list[Any]:
        rows = [
            [dataclasses.astuple(s.commit), s.save_id, s.summary.forced] for s in self.census.whole
        ]
        run = self._run.with_damage(self.direct.damaged) if self._run and self.direct else None
        sound = [entry for entry in run.entries if entry.state is State.WHOLE] if run else []
        latest = latest_commit(dataclasses.replace(run, entries=sound)) if run else None
        retention = self.policy.retention
        best = best_first(run.whole if run else [], retention.ranking)[: retention.keep_best or 0]
        durable = latest.sequence if latest else 0
        return [self.census.run, rows, durable, [dataclasses.astuple(commit) for commit in best]]

    def _claim(self, run: str, comm: Communicator) -> None:
        warning = None
        if self.shelf.is_leader and self.shelf.note is None:
            note = NodeRecord(
                run, self.direct.name if self.direct else None, self.nodes.count, False
            )
            try:
                warning = self.shelf.claim(note)
            except WRITE_FAILURES as error:  # Each save then takes the detour.
                if self.direct is None:
                    raise
                warning = str(error)
        if warning := comm.exchange(warning, lambda all: next(filter(None, all), None)):
            log_and_warn(warning)

    def begin(self, comm: Communicator) -> None:
        """Before the first save. From here on, the local steps that were not found are void."""
        run, self.run_id = comm.broadcast(self._begin(comm) if comm.rank == 0 else None)
        self._claim(run, comm)
        self.has_begun = True

    def _begin(self, comm: Communicator) -> list[str | None]:
        found = self.census
        run = found.run or secrets.token_hex(8)
        if self.direct is None:
            if found.has_committed and not found.whole:
                raise lost(found, self.shelf.folder)
            self.sequence = found.next_sequence
            return [run, run]
        keeper = self.direct.keeper
        keeper.take()
        self.sequence = max(found.next_sequence, keeper.next_sequence())
        assert self._run is not None
        latest = latest_commit(self._run)
        with self._noting:
            note = RunRecord(
                run,
                str(self.shelf.folder),
                self.nodes.writer_id,
                [stock.summary.sequence or 0 for stock in found.whole],
                [stock.summary.writer_id or "" for stock in found.whole],
                [latest.sequence or 0, latest.created] if latest else self._after,
            )
            note.write(self.direct.folder)
            self._note = note
        # If the job before was killed before its first copy, only the nodes know the history.
        earlier = found.whole[-1].summary.run_id if found.whole else None
        return [run, earlier if earlier and keeper.is_own(earlier) else keeper.run_id]

    def landed(self) -> None:
        """Once the run's folder has a commit, finding it empty means that it was begun anew."""
        assert self.direct is not None
        with self._noting, suppress(CheckpointError):  # The next commit tries again.
            self._after = (0, 0.0)
            losses = self.direct.keeper.times_lost  # After one, the folder may be a new one.
            if self._note is not None and (not self._note.after or losses != self._losses):
                note = self._note._replace(after=self._note.after or self._after)
                note.write(self.direct.folder)
                self._note, self._losses = note, losses


def _is_folder(entry: RunEntry) -> bool:
    if entry.summary is not None:
        return bool(entry.summary.shard_bytes)
    return entry.state is State.UNFINISHED or entry.location.kind() == "folder"
