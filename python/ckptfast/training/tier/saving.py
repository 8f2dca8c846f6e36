"""One rank's part in one save with a local tier."""

from __future__ import annotations

import errno
from collections.abc import Callable

from ckptfast.errors import StorageError, logger
from ckptfast.format.names import step_name
from ckptfast.pipeline import resources
from ckptfast.ranks.operation import Operation, heartbeat
from ckptfast.records import SaveResult
from ckptfast.saving.request import Destination
from ckptfast.storage.base import Location
from ckptfast.storage.failures import WRITE_FAILURES
from ckptfast.training.route import Booking, Prepared, StepOptions, commit_of
from ckptfast.training.tier.carrying import Earlier, fetch_copies
from ckptfast.training.tier.ledger import Held
from ckptfast.training.tier.opening import OpenTier
from ckptfast.training.tier.placement import ROOT


class TierSave(Destination):
    """``options`` are the same on all ranks. ``resumed`` is a step that must stay for now."""

    is_local = True

    def __init__(
        self,
        tier: OpenTier,
        options: StepOptions,
        operation: Operation,
        is_due: bool,
        resumed: int | None,
        complaints: list[str],
        done: Callable[[SaveResult], None],
    ) -> None:
        assert options.step is not None
        super().__init__(tier.shelf.folder / step_name(options.step), as_folder=options.as_folder)
        self._tier, self._options, self._operation, self._step = (
            tier,
            options,
            operation,
            options.step,
        )
        self._is_due, self._resumed = is_due, resumed
        self._complaints, self._done = complaints, done
        self._save_id = options.save_id.hex() if options.save_id else ""
        self._held: Held | None = None

    def booking(self) -> Booking:
        tier = self._tier
        options = self._options
        destinations: list[Destination] = [self] if tier.nodes.fault is None else []
        destinations += [self._straight()] if tier.direct else []
        target = destinations[0].target
        assert isinstance(target, Location)
        last = options.lineage.last if options.lineage else None
        can_build = last is None or (last.folder.parent == target.parent and tier.nodes.has_links)
        if options.lineage is not None and not can_build:
            options.lineage.reset()
        return Booking(destinations, options, self._secure, self._notify)

    def prepare_node(self) -> None:
        """Pruning only now leaves two checkpoints between saves, and this one the older's pages."""
        tier = self._tier
        self._prune(lambda kept: tier.shelf.begin(self._step, self._save_id, kept[-2:]))

    def _prune(self, then: Callable[[list[Held]], None] = lambda _: None) -> None:
        tier, ledger = self._tier, self._tier.ledger
        with ledger.lock:
            busy = tier.copier.pinned if tier.copier else None
            ledger.trim([h for h in ledger.held if h is busy or h.commit.step == self._resumed])
            kept = list(ledger.held)
        if tier.shelf.is_leader:
            tier.shelf.confirm()
            tier.shelf.keep_only(kept)
            then(kept)

    def check_room(self, size: int, snapshot: int) -> None:
        """A full disk says so itself. Memory that runs out would end the job."""
        tier, pages = self._tier, self._tier.shelf.pages
        if not pages.in_memory():
            return
        share = tier.nodes.neighbours
        needed = size * tier.copies - pages.spare_bytes() // share
        room = resources.room_in_memory(tier.shelf.used_bytes() // share + snapshot)
        if needed > max(room, 0):
            raise StorageError(
                errno.ENOMEM,
                f"{tier.shelf.folder} is in memory, and this save needs {needed} bytes more where "
                f"{max(room, 0)} are allowed. CKPTFAST_SNAPSHOT_BYTES sets the limit.",
            )

    def is_quick(self, on_host: bool) -> bool:
        options = self._options
        has_deltas = options.lineage is not None and options.lineage.longest_chain > 1
        if has_deltas or options.compression not in ("auto", "none"):
            return False
        try:
            return on_host and self._tier.shelf.pages.in_memory()
        except StorageError:
            return False

    def _straight(self) -> Destination:
        direct, copier = self._tier.direct, self._tier.copier
        assert direct is not None
        assert copier is not None

        def before_writing() -> None:
            copier.drain(heartbeat)  # The commits keep their order, and the Keeper has one user.
            copier.forget_earlier()
            direct.begin(self._options)

        return Prepared(direct.folder / step_name(self._step), self.as_folder, before_writing)

    def _complain(self, message: str) -> None:
        logger.warning("%s", message)
        self._complaints.append(message)

    def _secure(self, result: SaveResult) -> None:
        """Give each file its copies on other nodes."""
        if result.durable:
            return
        tier, options, rank = self._tier, self._options, self._tier.nodes.rank
        duties = dict.fromkeys([ROOT] * (rank == 0) + [rank] * bool(self._save_id), 0)
        commit = commit_of(options, result)
        held = self._held = Held(commit, self._save_id, options.forced, duties, result)
        if tier.copies == 1:
            return
        held.lacks_copies = True
        earlier = next((Earlier(h.commit.step) for h in reversed(tier.ledger.held)), None)
        try:
            with self._operation.meet("Copying to other nodes") as comm:
                wanted, folder = [(held, tier.nodes.pulls)], tier.shelf.folder
                cause = fetch_copies(wanted, earlier, folder, tier.nodes, comm, options.timeout)
            if cause is not None:
                message = f"Step {self._step} lacks its copies on other nodes. {cause}"
                if tier.direct is None:
                    raise StorageError(errno.EIO, message)
                self._complain(message)
        except BaseException:
            self._enter(held)
            raise
        held.lacks_copies = cause is not None
        if held.lacks_copies and options.lineage is not None:
            options.lineage.reset()  # A base may be what could not be copied.

    def _enter(self, held: Held) -> None:
        tier = self._tier
        with tier.ledger.lock:
            tier.ledger.add(held, self._is_due or held.lacks_copies)
        if tier.copier is not None:
            tier.copier.kick()

    def _notify(self, result: SaveResult) -> None:
        tier, on_commit = self._tier, self._tier.policy.on_commit
        self._done(result)
        if self._held is None:
            self._note_detour(result)
            return
        try:
            if tier.shelf.is_leader:
                self._tidy(lambda: tier.shelf.committed(self._step))
            if tier.nodes.rank == 0 and on_commit is not None:
                on_commit(result)
        finally:
            self._enter(self._held)
        if tier.direct is None:
            self._resumed = None
            self._tidy(self._prune)

    def _note_detour(self, result: SaveResult) -> None:
        tier, commit = self._tier, commit_of(self._options, result)
        assert tier.direct is not None
        with tier.ledger.lock:
            tier.ledger.durable = commit.sequence or 0
            tier.ledger.rank(commit)
        if tier.nodes.rank == 0:
            tier.landed()
            tier.direct.saved(self._options, result)

    def _tidy(self, call: Callable[[], None]) -> None:
        try:
            call()
        except WRITE_FAILURES as error:
            self._complain(f"Could not tidy {self._tier.shelf.folder}: {error}")
