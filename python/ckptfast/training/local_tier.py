"""A ``Checkpointer``'s local tier: finds what the nodes hold, and takes that over for this job."""

from __future__ import annotations

import dataclasses
import errno
import multiprocessing.util
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ckptfast.arguments import whole_number
from ckptfast.errors import CheckpointError, StorageError, log_and_warn, logger
from ckptfast.format.schema import Summary
from ckptfast.ranks.communicator import Communicator, Scatter
from ckptfast.ranks.operation import current_operation
from ckptfast.records import SaveResult
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.entries import RunEntry, State
from ckptfast.runs.inventory import (
    Inventory,
    NodeContents,
    SaveFiles,
    take_inventory,
    take_inventory_without_directory,
)
from ckptfast.runs.listing import Run, read_run
from ckptfast.runs.local_catalog import LocalCatalog
from ckptfast.runs.local_folder import LocalFolder
from ckptfast.runs.local_records import NodeRecord, RunRecord, latest_commit
from ckptfast.runs.order import Commit, describe_steps
from ckptfast.runs.retention import Retention
from ckptfast.runs.rollback import Abandoned, Row
from ckptfast.runtime.background import run_in_background
from ckptfast.storage import locate
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.storage.local import LocalLocation
from ckptfast.storage.locks import is_inside
from ckptfast.training.nodes import Nodes, find_nodes, place_repairs
from ckptfast.training.replicator import Replicator


class TierOptions(NamedTuple):
    """The arguments of a ``Checkpointer`` that set up its local tier."""

    path: str
    durable_every: int
    copies: int

    @staticmethod
    def of(
        local: str | os.PathLike[str] | None, durable_every: int, copies: int, has_directory: bool
    ) -> TierOptions | None:
        """Check the arguments, and return ``None`` if they ask for no local tier."""
        durable_every = whole_number("durable_every", durable_every, 1)
        copies = whole_number("local_copies", copies, 1)
        if local is None:
            if durable_every != 1 or copies != 1:
                raise ValueError(
                    "durable_every and local_copies need local=, a folder on this node"
                )
            return None
        if not isinstance(folder := locate(local), LocalLocation):
            raise ValueError(f"local must be a folder on this node, not the URL {folder}")
        if durable_every != 1 and not has_directory:
            raise ValueError("durable_every needs a directory to copy the checkpoints to")
        return TierOptions(str(folder), durable_every, copies)


class _Takeover(NamedTuple):
    """What rank 0 tells all ranks about the local checkpoints that this job goes on from."""

    run: str | None
    saves: list[SaveFiles]
    commits: list[Any]
    """The fields of each one's ``Commit``."""
    durable: int
    settled: int
    latest: int | None
    """The step of the last commit in either folder."""


class LocalTier:
    """Every rank has one, and they call the methods that take ``comm`` together.

    A job first has to ``survey`` the nodes, and then to ``take_over`` what they hold. A resume
    reads between the two. Before its first save, the job also writes the run's record.
    """

    nodes: Nodes
    replicator: Replicator

    def __init__(
        self,
        options: TierOptions,
        durable: Catalog | None,
        retention: Retention,
        is_incremental: bool,
        timeout: float,
    ) -> None:
        if durable is None and not retention.deletes:  # Local room is bounded.
            retention = dataclasses.replace(retention, keep_last=2)
        self.options, self.durable = options, durable
        self._directory = str(durable.location) if durable else None
        self._retention, self._is_incremental = retention, is_incremental
        self.local = LocalFolder(options.path, timeout)
        self.is_open = False
        """Whether the folders are locked, so that ``nodes`` and ``replicator`` are set."""
        self._closed_result: SaveResult | None = None
        self.copy_at_survey: SaveResult | None = None
        """The replicator's last result before the last survey. ``surveyed`` lacks later ones."""
        self.commits: dict[int, Commit] = {}
        """Without a durable folder: the checkpoints by step, so that any rank can list them."""
        self._abandoned = Abandoned()  # Likewise.
        self._latest_found: int | None = None
        self.is_taken_over = self.is_closed = self._has_begun = False
        self._process = os.getpid()
        # The rest is used on rank 0 only.
        self.catalog = LocalCatalog(retention, has_directory=durable is not None)
        self.inventory = Inventory([])
        self.run_id: str | None = None
        self.saves = 0
        """How many saves this job has committed."""
        self.resumed: int | None = None
        """The step that was resumed, which must stay until a save has been committed."""
        self.is_replacing = False
        """Whether a save that repeats a local step has begun, and has not ended well."""
        self._sequence = 0
        self.surveyed: Run | None = None
        """The durable folder at the last survey."""
        self._record: RunRecord | None = None
        self._record_lock = threading.Lock()
        self._has_durable_commit = False
        self._times_relocked = 0

    @property
    def copies(self) -> int:
        """How many nodes get each shard, which is at most how many there are."""
        return min(self.options.copies, self.nodes.layout.nodes)

    def check_apart(self) -> None:
        """Refuse a local folder within the durable one, or the other way round."""
        if self.durable is not None and isinstance(self.durable.location, LocalLocation):
            local, durable = self.local.location.identity, self.durable.location.identity
            if is_inside(f"{local}/", durable) or is_inside(durable, local):
                raise ValueError(
                    f"local and directory must lie apart, but are {local} and {durable}"
                )

    def _open(self, comm: Communicator) -> None:
        """Lock each node's folder and connect the ranks, unless that has been done."""
        if not self.is_open:
            self.check_apart()
            try:
                comm.agree(self.options[1:], "durable_every and local_copies")
                nodes = find_nodes(self.local, self.options.copies, current_operation(), comm)
                if (fault := nodes.layout.fault) is not None and self.durable is None:
                    raise StorageError(errno.EIO, f"The local folder cannot be used. {fault}")
                self.replicator = Replicator(
                    nodes, self.local.location, self.catalog, self.durable, self.note_durable_commit
                )
                self.nodes, self.is_taken_over, self.is_open = nodes, False, True
            except BaseException:
                self.local.close()
                raise
            self._warn_of_limits(nodes)

    def _warn_of_limits(self, nodes: Nodes) -> None:
        if (fault := nodes.layout.fault) is not None:
            log_and_warn(f"Saving straight to the directory: the local folder is broken. {fault}")
            return
        if self.copies < self.options.copies:
            log_and_warn(
                f"local_copies is {self.options.copies}, but there can be only {self.copies}: that "
                "is how many local folders the ranks see."
            )
        if self._is_incremental and not nodes.layout.has_hard_links:
            log_and_warn(
                f"{self.local.location} has no hard links, so every save will be a full one."
            )

    def survey(self, comm: Communicator) -> None:
        """Have each node list its folder, and make rank 0's ``inventory`` of the listings."""
        self._open(comm)
        self.replicator.drain()
        self.is_taken_over, self.copy_at_survey = False, self.replicator.result
        if self.durable is not None and comm.rank == 0:
            self._record = RunRecord.read(self.durable.location)
        run, contents = comm.broadcast(self._record and self._record.run), None
        if self.local.is_leader:
            if self.durable is None or run is not None:
                self.local.recover_steps(run, self._directory)
            contents = self.local.read_contents()
        if others := comm.exchange(contents, self._take_inventory):
            log_and_warn(
                f"Passing over {describe_steps(others)} in {self.local.location}: saved by "
                "another run, or abandoned when this run was rolled back or went on elsewhere."
            )

    def _take_inventory(self, values: list[Any]) -> list[int]:
        """On rank 0: combine the nodes' listings, and return the steps that are not this run's."""
        nodes = {rank: NodeContents.from_json(own) for rank, own in enumerate(values) if own}
        if self.durable is None:
            self.inventory = take_inventory_without_directory(nodes)
            return self.inventory.other_steps
        self.surveyed = run = self.durable.read()
        record = self._record
        if record is not None and record.is_current(run):
            self.inventory = take_inventory(nodes, record.run, record.covers)
        else:  # Then nothing that is wrong with the local steps matters either.
            found = take_inventory(nodes, record and record.run, lambda _: False)
            self.inventory = Inventory(found.nodes, found.run, found.steps, found.other_steps)
        latest = latest_commit(run)
        return [n for n in self.inventory.other_steps if latest is None or n > (latest.step or 0)]

    def take_over(self, comm: Communicator) -> None:
        """Adopt the whole checkpoints that were found, mend their replicas, and copy them on."""
        replicator = self.replicator
        takeover = _Takeover(*comm.exchange(None, lambda _: self._restart_catalog()))
        saves = [SaveFiles(*fields) for fields in takeover.saves]
        if saves and takeover.run is not None:
            self._claim(takeover.run, comm)
        if self.durable is None:  # A new node needs it before it gets any copy.
            self._spread_rollback(comm)
        if saves and self.copies > 1:
            wanted = list(zip(saves, comm.exchange(None, self._plan_repairs), strict=True))
            for files in saves:
                self.local.expect(files.step)
            if cause := replicator.fetch_replicas(wanted, None, self.inventory.whole, comm):
                log_and_warn(f"Some local checkpoints lack their copies on other nodes. {cause}")
        self.commits = {commit.step: commit for commit in (Commit(*c) for c in takeover.commits)}
        self._latest_found = takeover.latest
        comm.barrier()
        replicator.restart(saves[-1].sequence if saves else 0, takeover.durable, takeover.settled)
        self.is_taken_over = True  # Last, since it lets ``close`` delete what seems durable.

    def _restart_catalog(self) -> _Takeover:
        sound, abandoned, whole = [], self.inventory.abandoned, self.inventory.whole
        if self.durable is not None and self.surveyed is not None:
            sound, abandoned = (
                [*self.surveyed.with_damage(self.durable.damaged).whole],
                self.surveyed.abandoned,
            )
        self.catalog.restart(self.inventory, sound, abandoned)
        commits = [] if self.durable else [dataclasses.astuple(each.commit) for each in whole]
        saves, catalog = [each.files for each in whole], self.catalog
        last = [*sound[-1:], *(each.commit for each in whole[-1:])]
        latest = max(last, key=lambda commit: commit.sequence or 0).step if last else None
        return _Takeover(
            self.inventory.run, saves, commits, catalog.durable, catalog.settled(), latest
        )

    def _plan_repairs(self, ranks: list[None]) -> Scatter:
        """On rank 0: give each rank the shards to fetch, for each whole checkpoint in turn."""
        found = self.inventory
        repairs = [place_repairs(each.holders, found.nodes, self.copies) for each in found.whole]
        return Scatter([each.get(rank, []) for each in repairs] for rank in range(len(ranks)))

    def _claim(self, run: str, comm: Communicator) -> None:
        """Make each node's folder that of ``run``."""
        warning = None
        if self.local.is_leader and self.local.record is None:
            record = NodeRecord(run, self._directory, self.nodes.layout.nodes)
            try:
                warning = self.local.claim(record)
            except WRITE_FAILURES as error:  # Each save then goes to the durable folder.
                if self.durable is None:
                    raise
                warning = str(error)
        if warning := comm.exchange(warning, lambda all: next(filter(None, all), None)):
            log_and_warn(warning)

    def prepare_to_save(self, comm: Communicator) -> None:
        """Do whatever of the survey, the takeover and the run's record is still to be done."""
        self._open(comm)
        self.replicator.check()
        # A save that failed may still have committed, and so have replaced what rank 0 knows of.
        if comm.broadcast(self.is_replacing or not self.is_taken_over):
            self.survey(comm)
            self.take_over(comm)
        if not self._has_begun:
            self._claim(comm.exchange(None, lambda _: self._begin()), comm)
            self._has_begun = True

    def _begin(self) -> str:
        """On rank 0: make void the local steps that were not found, and return the run's name."""
        found = self.inventory
        run = found.run = found.run or secrets.token_hex(8)  # Ctrl-C may have this done twice.
        self._sequence = found.next_sequence
        if self.durable is None:
            if found.has_committed and not found.whole:
                raise found.nothing_whole_error(self.local.location)
            self.run_id = run
            return run
        self.durable.lock()
        # The job before may have saved since the survey, until it gave up the lock.
        latest = latest_commit(self.durable.read())
        with self._record_lock:
            record = RunRecord(
                run,
                str(self.local.location),
                self.nodes.layout.writer_id,
                [each.files.sequence for each in found.whole],
                [each.summary.writer_id or "" for each in found.whole],
                (latest.sequence or 0, latest.created) if latest else self._first_commit_mark(),
            )
            record.write(self.durable.location)
            self._record = record
        # If the job before was killed before its first copy, only the nodes know the run id.
        earlier = found.whole[-1].summary.run_id if found.whole else None
        is_own = earlier is not None and self.durable.began_here(earlier)
        self.run_id = earlier if is_own else self.durable.run_id
        return run

    def roll_back(self, target: Commit, comm: Communicator) -> list[int]:
        """Durably make ``target`` the latest. Rank 0 gets the kept steps that this abandons."""
        self.prepare_to_save(comm)  # It makes void what other nodes hold of later steps.
        self.replicator.drain()
        steps = self._abandon_after(target) if comm.rank == 0 else []
        if self.durable is None:
            self._spread_rollback(comm)
        return steps

    def _abandon_after(self, target: Commit) -> list[int]:
        """On rank 0: enter a rollback in the durable folder, or else in the ``inventory``."""
        found, catalog, place_of = self.inventory, self.catalog, self.local.folder.place_of
        local = [
            RunEntry(place_of(n), n, State.WHOLE, c.summary) for n, c in catalog.commits.items()
        ]
        if self.durable is not None:
            steps = self.durable.roll_back(target, local)
            catalog.roll_back(self.durable.abandoned, self.durable.sound_commits())
            return [step for step in steps if step in self.durable.commits]
        before, found.rollback = catalog.abandoned, self.next_sequence()
        found.abandoned = before.after_rollback(target, local, found.rollback)
        catalog.roll_back(found.abandoned, [])
        return sorted(e.step for e in local if e in found.abandoned and e not in before)

    def _spread_rollback(self, comm: Communicator) -> None:
        """Have each node record what rank 0's ``inventory`` says of the last rollback."""
        found = self.inventory
        rows, rollbacks, sequence = comm.broadcast([*found.abandoned.contents, found.rollback])
        self._abandoned = Abandoned((Row(*row) for row in rows), rollbacks)
        if self.local.is_leader:
            self.local.record_rollback(self._abandoned, sequence)

    def _first_commit_mark(self) -> tuple[float, ...]:
        """Return the record's ``after`` for a durable folder that was empty at the survey."""
        return (0, 0.0) if self._has_durable_commit else ()

    def next_sequence(self) -> int:
        """On rank 0: return a sequence number above those of both folders."""
        sequence = self.durable.next_sequence(self._sequence) if self.durable else self._sequence
        self._sequence = sequence + 1
        return sequence

    def note_durable_commit(self) -> None:
        """On rank 0: record that the durable folder has had a commit.

        From then on, finding that folder empty means that the run was begun anew.
        """
        assert self.durable is not None
        with self._record_lock, suppress(CheckpointError):  # The next commit tries again.
            self._has_durable_commit, record = True, self._record
            relocked = self.durable.times_relocked  # After that, the folder may be a new one.
            if record is not None and (not record.after or relocked != self._times_relocked):
                record = record._replace(after=record.after or self._first_commit_mark())
                record.write(self.durable.location)
                self._record, self._times_relocked = record, relocked

    def prune(self, saves: Sequence[tuple[int, str | None]]) -> None:
        """Carry out on this rank what ``LocalCatalog.prune`` has returned on rank 0."""
        for step in (step for step, save_id in saves if save_id is None):
            self.commits.pop(step, None)
        if self.local.is_leader:
            self.local.prune(saves)

    def check(self) -> None:
        """Raise what has gone wrong with the copies since the last call."""
        if self.is_open:
            self.replicator.check()

    def make_durable(self) -> SaveResult | None:
        """Wait until the last commit is in the durable folder, and return its result there."""
        if self.is_closed or not self.is_open:
            return self._closed_result
        self.replicator.flush()
        return self.replicator.result

    def read(self) -> Run:
        """List a run that has no durable folder."""
        folder = self.local.folder
        if self.is_taken_over:
            entries = [
                RunEntry(folder.place_of(step), step, State.WHOLE, Summary(**vars(commit)))
                for step, commit in self.commits.items()
            ]
            return Run(folder.location, entries, abandoned=self._abandoned)
        if (record := NodeRecord.read(folder.location)) is not None and record.nodes > 1:
            raise ValueError(
                f"{folder.location} holds only this node's part of each step. Call resume first, "
                "which finds out what is whole."
            )
        return read_run(folder.location)

    def close_with(self, owner: object) -> None:
        """Have the tier closed when ``owner`` is dropped, or when the program ends."""

        def close() -> None:
            if os.getpid() == self._process and self.is_open and not self.is_closed:
                run_in_background(lambda: self.close(is_failing=hasattr(sys, "last_value")))

        finalizer = weakref.finalize(owner, close)
        if multiprocessing.parent_process() is not None:  # It may end without ``atexit``.
            multiprocessing.util.Finalize(owner, finalizer, exitpriority=0)

    def close(self, is_failing: bool) -> None:
        """Make the last commit durable, and release both folders. A failing job waits less."""
        if self.is_closed or os.getpid() != self._process:
            return
        self.is_closed = True
        close_durable = self.durable.close if self.durable else lambda: None
        if not self.is_open:
            self.disconnect()  # Ctrl-C may have left it half open.
            close_durable()
            return
        try:
            self.replicator.flush(is_failing)
            self.replicator.check()
        finally:
            self.replicator.stop(close_durable)
            self._closed_result = self.replicator.result
            is_durable = self.durable is not None and self.replicator.is_durable
            went_back = self.resumed not in (None, self._latest_found)  # It may be only here.
            self.disconnect(delete_steps=is_durable and self.is_taken_over and not went_back)

    def disconnect(self, delete_steps: bool = False) -> None:
        """Close the connections to other nodes, and release this node's folder."""
        if self.is_open and self.nodes.peers is not None:
            self.nodes.peers.close()
        self.is_open = False
        try:
            self.local.close(delete_steps)
        except WRITE_FAILURES as error:
            logger.warning("Could not free %s: %s", self.local.location, error)
