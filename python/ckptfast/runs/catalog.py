"""What the writer of a run knows of its durable folder, and the pruning after each commit."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from ckptfast.errors import (
    CheckpointError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
    logger,
)
from ckptfast.format.names import (
    STEP_PREFIX,
    backup_link_name,
    parse_shard_name,
    step_name,
    step_of,
)
from ckptfast.ranks.operation import current_operation, heartbeat, warn_later
from ckptfast.records import SaveResult
from ckptfast.runs.changes import note_rewind
from ckptfast.runs.entries import RunEntry, State, find_entry, read_entry
from ckptfast.runs.index import IndexWriter
from ckptfast.runs.listing import Run, check_is_run, read_run
from ckptfast.runs.order import Commit, descends_from, new_run_id, run_id_prefix
from ckptfast.runs.referrers import Referrers
from ckptfast.runs.retention import Retention, apply_retention
from ckptfast.runs.rollback import Abandoned
from ckptfast.runs.run_folder import RunFolder
from ckptfast.runs.step_folder import save_ids_in, sweep_unneeded
from ckptfast.runtime import waiting
from ckptfast.storage.base import Location

_CHECKED_SINGLY = 4
"""To see that more kept checkpoints than this are still there, one listing is quicker."""


class Catalog:
    """Lists the durable folder once, and then follows its own commits and deletions.

    A save therefore costs the same however many checkpoints are kept. Only rank 0 locks it. After
    that, one thread at a time calls ``begin`` and ``finish`` for each save.
    """

    def __init__(
        self,
        location: Location,
        retention: Retention,
        on_commit: Callable[[SaveResult], object] | None = None,
    ) -> None:
        self.folder, self.location = RunFolder(location), location
        self._retention, self._on_commit = retention, on_commit
        self.commits: dict[int, Commit] = {}
        """By step, the checkpoints that are whole as far as their summaries show."""
        self.damaged: dict[Commit, CorruptCheckpointError] = {}
        """The commits in whose tensors a resume has found damage, with the cause."""
        self.is_folder: dict[int, bool] = {}
        """For each step that is there in any state, whether it is a folder and not a file."""
        self.run_id: str | None = None
        """Names this run in its checkpoints, to tell them from any that are copied in."""
        self.stale = False
        """Set when the folder may differ from this account, as after a failed save."""
        self.abandoned = Abandoned()
        self.may_prune = True
        """A resume clears it until the next save, since a local tier may commit a copy before."""
        self.times_relocked = 0
        self._undecided: list[Commit] = []  # Those that retention may yet delete, oldest first.
        self._referrers = Referrers(location)
        self._index = IndexWriter(location)
        self._last_name = ""  # Of the steps, in the order in which a store lists them.
        self._sequence = 1
        self._is_saving = self._is_closed = False
        self._locking = threading.Lock()

    def read(self) -> Run:
        """List the folder afresh, counting as damaged what a resume has found to be so."""
        return self.folder.read().with_damage(self.damaged)

    def sound_commits(self, step: int | None = None) -> list[Commit]:
        """Return the commits that are not known to be damaged, or only that of ``step``."""
        known = [*self.commits.values()] if step is None else [self.commits.get(step)]
        return [commit for commit in known if commit and commit not in self.damaged]

    def lock(self) -> None:
        """Lock and list the folder, unless that has been done.

        A worker does it, where Ctrl-C cannot fall between taking the lock and remembering it.
        """
        operation = current_operation()

        def lock_once() -> None:
            with self._locking, operation.running():
                if self.run_id is None and not self._is_closed:
                    self.folder.lock(self._open)

        if self.run_id is None:
            future = waiting.start(lock_once)
            while not future.ended.wait(waiting.SIGNAL_SECONDS):
                heartbeat()  # Each of the worker's calls to the storage has a deadline of its own.
            future.result(None)

    def _open(self) -> None:
        """List the folder that has just been locked, and choose the run's id."""
        run = self.folder.read()
        run.with_damage(self.damaged).check_latest_is_readable()
        self._refresh(run)
        # A run that was copied elsewhere, or begun anew here, gets a new id.
        identity = self.location.identity
        last = next((c.run_id or "" for c in reversed(run.whole) if c.sequence), "")
        is_own = last.startswith(run_id_prefix(identity))
        self.run_id = last if is_own else new_run_id(identity, run.whole)

    def began_here(self, run_id: str) -> bool:
        """Return whether a run id was made for this folder, and not for one at another path."""
        return self.run_id is not None and run_id[:16] == self.run_id[:16]

    def close(self) -> None:
        """Bring the folder's index up to date, and release the lock for good."""
        with self._locking:
            self._is_closed = True
            if self.folder.is_locked:
                self._index.write(len(self.commits), at_once=True)
            self.folder.unlock()

    def next_sequence(self, least: int = 0) -> int:
        """Return a sequence number for a new save, above all in the folder and all given before."""
        self._sequence, self.may_prune = max(self._sequence, least) + 1, True
        return self._sequence - 1

    def refresh(self) -> None:
        """List the locked folder again, and delete what killed writers have left."""
        self._refresh(self.folder.read())

    def _refresh(self, run: Run) -> None:
        """Replace this account by a listing, and delete what killed writers have left."""
        # A copy or link under another name is not counted: it may be nothing without its original.
        self._undecided = [c for c in run.with_damage(self.damaged).whole if c.sequence is not None]
        self.commits = {commit.step: commit for commit in run.whole}
        self.abandoned = run.abandoned
        self.is_folder = {e.step: e.is_folder() for e in (*run.entries, *run.unfinished)}
        self._last_name = max(map(step_name, self.commits), default="")
        self._sequence = max(self._sequence, run.next_sequence)
        self._index.reset(run.entries, run.from_index)
        self._referrers.reset(run.entries)
        self.stale = False
        with self._tolerating(f"Could not delete the unfinished saves in {self.location}"):
            self._sweep(run)

    def begin(self, step: int, save_ids: Collection[str]) -> None:
        """Make the place of a step ready for a save, or refuse to replace what is there.

        A save that writes a folder gives the ids of all the shards that it may put in.
        """
        self._confirm_lock()
        self.stale |= self._is_saving  # Ctrl-C may have fallen between a commit and its record.
        self._is_saving = True
        place = self.folder.place_of(step)
        is_link = place.is_link()
        kind = None if is_link else place.kind()
        entry = read_entry(place, step) if is_link or kind else None
        is_in_the_way = entry is not None and entry.state in (State.UNREADABLE, State.FOREIGN)
        if entry and entry.is_partial_copy:  # Shards of this very save only need completing.
            found = save_ids_in(place.children())
            is_in_the_way = is_link or not (found and found <= set(save_ids))
        if entry and is_in_the_way:
            raise StorageError(
                errno.EEXIST, f"Cannot save step {step}, which would replace this: {entry.error}"
            )
        if entry and entry.saved_step != step and not is_link:
            raise StorageError(
                errno.EEXIST,
                f"Cannot save step {step}, which would replace this: {entry.name_warnings()[0]} "
                "Give it its name back, or move it out of the run.",
            )
        if kind == ("file" if save_ids else "folder"):
            raise StorageError(
                errno.EEXIST,
                f"Cannot save step {step}: {place} is a {kind}, and this save writes a "
                f"{'folder' if save_ids else 'file'}. Neither can replace the other atomically. "
                f"Move that {kind} out of the run, with any later steps that are {kind}s.",
            )
        if is_link and self._referrers.referenced(step):
            raise StorageError(
                errno.EEXIST,
                f"Cannot save step {step}: {place} is a symbolic link, and later steps need files "
                "behind it. Put the folder itself in its place, or delete those steps and restart.",
            )
        self.is_folder[step] = bool(save_ids)
        if is_link:  # The save must not write through it, and may yet fail.
            place.rename_link(backup_link_name(step))
        if save_ids and (is_link or entry is None or entry.summary is None):
            left = place.children() if entry and entry.state is State.UNFINISHED else ()
            self.folder.write_intent(step, {*save_ids, *save_ids_in(left)})

    def _confirm_lock(self) -> None:
        if cause := self.folder.relock_if_lost(self._check_no_other_writer):
            self.times_relocked += 1
            warn_later(f"Took the lock on {self.location} again, after losing it: {cause}")

    def _check_no_other_writer(self) -> None:
        """List the folder, and raise if another job has saved there while the lock was lost."""
        run = self.folder.read()
        if any(c.sequence and c != self.commits.get(c.step) for c in run.whole):
            raise CoordinationError(
                f"This Checkpointer lost its lock on {self.location}, and another has saved "
                "there since. It will save nothing more. Restart the job."
            )
        self._refresh(run)

    def roll_back(
        self, target: Commit, local: Sequence[RunEntry] = (), listed: Run | None = None
    ) -> list[int]:
        """Durably make ``target`` the latest, and return the steps that this abandons.

        ``local`` are the checkpoints that a local tier holds. The folder must be locked, and
        ``listed`` is its listing, if the caller has made one under that lock.
        """
        self._confirm_lock()
        self._refresh(run := listed or self.folder.read())
        run = run.including(list(local))
        self._sequence = max(self._sequence, run.next_sequence) + 1
        rivals = run.doubtful_rivals(run.whole[target]) if target in run.whole else []
        self._record(run.abandoned.after_rollback(target, run.entries, self._sequence - 1, rivals))
        if self.abandoned.rows != run.abandoned.rows:
            note_rewind(self.location)
        return sorted({entry.step for entry in run.current if entry in self.abandoned})

    def _record(self, abandoned: Abandoned) -> None:
        if abandoned.rows != self.abandoned.rows:
            abandoned.write(self.location)
            self.abandoned = abandoned

    def prune(self) -> list[int]:
        """List the locked folder, delete what retention does not keep, and return those steps."""
        run = read_run(self.location, thorough=True)
        check_is_run(self.location, run.names)
        self.delete(run, surplus := self.surplus_in(run))
        return sorted(entry.step for entry in surplus)

    def surplus_in(self, run: Run) -> list[RunEntry]:
        """Return the checkpoints of a thorough listing that retention does not keep."""
        run = run.with_damage(self.damaged)
        run.check_usable()
        run.check_latest_is_known()
        commits = [commit for commit in run.whole if commit.sequence is not None]
        decision = apply_retention(commits, self._retention, abandoned=run.abandoned)
        return [run.whole[commit] for commit in commits if commit in decision.surplus]

    def delete(self, run: Run, entries: Sequence[RunEntry]) -> None:
        """Delete entries of ``run``, which was listed under the lock. Needed shards stay."""
        self._confirm_lock()
        self._refresh(run)
        for entry in entries:
            self._delete_step(entry)
        self._trim_released()
        self.stale = True

    def finish(self, commit: Commit, result: SaveResult, has_bases: bool) -> None:
        """Record a durable commit, call ``on_commit``, and prune. Only ``on_commit`` may raise."""
        step = commit.step
        self.commits[step] = commit
        self._undecided = [*(old for old in self._undecided if old.step != step), commit]
        self._index.forget(step, is_replaced=True)
        with self._tolerating(f"Could not tidy {self.location}"):
            self._referrers.read(step) if has_bases else self._referrers.forget(step)
            if step in self.folder.intents:
                self.folder.clear_intent(step)
            self._remove_backup_link(step)
            if is_rewind := step_name(step) < self._last_name:
                note_rewind(self.location)
            if commit not in self.abandoned:
                # If they were copied in, nothing else would show that this save came after them.
                ahead = [c for c in self.commits.values() if c.step > step] if is_rewind else []
                others = (c for c in ahead if c.sequence and c.run_id != commit.run_id)
                passed = (c for c in others if not descends_from(commit, c))
                self._record(self.abandoned.after_commit(commit, passed))
        self._last_name = max(self._last_name, step_name(step))
        self._is_saving = False
        if self._on_commit is not None:
            self._on_commit(result)
        with self._tolerating(f"Could not look into {self.location}, so nothing was pruned"):
            if self.may_prune and commit not in self.abandoned:
                self._prune(commit)
        self._index.write(len(self.commits))

    def _prune(self, last: Commit) -> None:
        """Delete the steps and the shards that the commit ``last`` has made surplus."""
        if self.stale:
            if not self.folder.is_lock_intact():
                raise CoordinationError("This process has lost its lock on the folder.")
            self.refresh()
            self._undecided = [*(old for old in self._undecided if old.step != last.step), last]
        kept, surplus = self._find_surplus(last)
        self._look_for_referrers(is_deleting=bool(surplus))
        self._undecided = [
            commit
            for commit in self._undecided
            if commit in kept or (commit in surplus and not self._try_to_delete(surplus[commit]))
        ]
        self._trim_released()

    def _find_surplus(self, last: Commit) -> tuple[set[Commit], dict[Commit, RunEntry]]:
        """Apply retention, again and again until the folder is seen to hold what it counted on."""
        seen: dict[Commit, RunEntry] = {}
        while True:
            kept, surplus, essential = apply_retention(
                self._undecided, self._retention, abandoned=self.abandoned
            )
            if not surplus:
                return kept, {}
            others = [c for c in kept - essential if c.step < last.step and c not in seen]
            gone: set[Commit] = set()
            if len(others) > _CHECKED_SINGLY:
                there = set(map(step_of, self.location.children_like(STEP_PREFIX)))
                gone, others = {commit for commit in others if commit.step not in there}, []
            # Even the last may be gone: on_commit may have moved it away.
            unseen = list({last, *essential, *others, *surplus}.difference(seen))
            seen |= self._find_whole(unseen)
            gone |= {commit for commit in unseen if commit not in seen}
            if not gone:
                return kept, {commit: seen[commit] for commit in surplus}
            self._undecided = [commit for commit in self._undecided if commit not in gone]
            for commit in gone:
                self.commits.pop(commit.step, None)
            if last in gone:
                return set(self._undecided), {}

    def _find_whole(self, commits: Sequence[Commit]) -> dict[Commit, RunEntry]:
        """Return the entries of those of ``commits`` that are still there with all their files."""
        found = waiting.in_parallel(
            lambda commit: find_entry(self.location, commit.step, thorough=True),
            commits,
            width=self.location.parallel_reads,
        )
        self.stale |= any(entry and entry.state is State.UNREADABLE for entry in found)
        return {
            commit: entry
            for commit, entry in zip(commits, found, strict=True)
            if entry and entry.state is State.WHOLE and entry.commit == commit
        }

    def _try_to_delete(self, entry: RunEntry) -> bool:
        """Delete a surplus step, and return whether that worked. A failure is only a warning."""
        if self._referrers.needed(entry.step) and entry.location.is_link():
            return False  # Other steps reach their bases through it.
        with self._tolerating(f"Could not delete {entry.location}; the next save will try again"):
            self._delete_step(entry)
            return True
        return False

    def _delete_step(self, entry: RunEntry) -> None:
        if self._referrers.needed(entry.step) and entry.location.is_link():
            raise StorageError(
                errno.EBUSY,
                f"Cannot delete {entry.location}: it is a symbolic link, and later steps need "
                "files behind it. Delete those steps first.",
            )
        self._delete(entry)
        self.commits.pop(entry.step, None)
        self._index.forget(entry.step)

    def _delete(self, entry: RunEntry) -> bool:
        """Delete a step but for the shards that others need, and return whether all is gone."""
        step, has_root = entry.step, entry.summary is not None
        if not entry.is_folder() or entry.location.is_link():
            entry.location.remove()
            is_gone = True
        else:
            is_gone = self.folder.delete(step, self._referrers.needed(step, not has_root), has_root)
        self._referrers.forget(step)
        if is_gone:
            self.is_folder.pop(step, None)
        return is_gone

    def _sweep(self, run: Run) -> None:
        """Delete unfinished saves and spent intent files. The lock proves their writers gone."""
        folder = self.location
        folder.sweep()
        unfinished = list(run.unfinished)
        for entry in run.entries:
            step, backup = entry.step, backup_link_name(entry.step)
            if entry.location.name == backup:  # The save that was to replace it was cut short.
                found = read_entry(self.folder.place_of(step), step)
                unfinished += [found] if found and found.state is State.UNFINISHED else []
            elif entry.state is State.WHOLE and backup in run.names:
                self._remove_backup_link(step)
        if spare := [entry for entry in unfinished if self._has_unneeded_shards(entry)]:
            # A killed writer may not have made durable what left these shards without a root.
            for entry in *spare, *run.entries[-1:]:
                entry.location.sync()
        in_use = {entry.step for entry in run.entries if entry.state is State.UNREADABLE}
        for entry in unfinished:
            if not self._referrers.referenced(entry.step):
                logger.info("Deleting %s, which was left unfinished", entry.location)
            if not self._delete(entry):
                in_use.add(entry.step)
        for intended in map(step_of, folder.children_like(".")):
            if intended is not None and intended not in in_use:
                self.folder.place_of(intended).sync()  # What the intent covered must be durable.
                folder.sync()
                self.folder.clear_intent(intended)

    def _has_unneeded_shards(self, entry: RunEntry) -> bool:
        needed = self._referrers.needed(entry.step, is_pruned=True)
        return any(parse_shard_name(n) and n not in needed for n in entry.location.children())

    def _remove_backup_link(self, step: int) -> None:
        if (backup := self.location / backup_link_name(step)).is_link():
            backup.remove()

    def _look_for_referrers(self, is_deleting: bool) -> None:
        """Read the steps that failed to be read before, and any that someone has copied in."""
        self._referrers.read_unread()
        if self._referrers.are_sharing and (is_deleting or self._referrers.former):
            for listed in set(map(step_of, self.location.children_like(STEP_PREFIX))):
                if listed is not None and listed not in self.is_folder:
                    self._referrers.read(listed)
                    self.is_folder[listed] = self.folder.place_of(listed).kind() == "folder"

    def _trim_released(self) -> None:
        """Delete the shards that only the deleted or replaced steps needed."""
        for step in self._referrers.release(self.folder.intents):
            self._trim(step)

    def _trim(self, step: int) -> None:
        """Delete the shards that a step's folder kept for others, and that none needs any more."""
        entry = read_entry(self.folder.place_of(step), step, shape="folder")
        if entry is not None and entry.state is State.UNFINISHED:
            self._delete(entry)
        elif entry is not None and entry.state is State.WHOLE and not entry.location.is_link():
            sweep_unneeded(entry.location, lambda: self._referrers.needed(step))

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        """Turn a failure of the storage into a warning, after which the folder is listed again."""
        try:
            yield
        except (CheckpointError, OSError) as error:
            self.stale = True
            warn_later(f"{what}: {error}")
        except BaseException:
            self.stale = True  # Ctrl-C may have left this account half changed.
            raise
