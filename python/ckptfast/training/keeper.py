"""The one process that may change a run folder: it holds the lock, marks its work, and prunes."""

from __future__ import annotations

import errno
import secrets
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ckptfast.errors import (
    CheckpointError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
    logger,
)
from ckptfast.format.container import digest
from ckptfast.format.names import (
    LOCK_NAME,
    STEP_PREFIX,
    backup_link_name,
    step_name,
    step_of,
)
from ckptfast.ranks.operation import heartbeat
from ckptfast.runs.changes import note_rewind
from ckptfast.runs.entries import RunEntry, State, find_entry, read_entry
from ckptfast.runs.index import SHORT_RUN, write_index
from ckptfast.runs.intents import save_ids_in
from ckptfast.runs.listing import Run, check_is_run, read_run
from ckptfast.runs.order import Commit
from ckptfast.runs.retention import Retention
from ckptfast.runtime import waiting
from ckptfast.storage import locks
from ckptfast.storage.base import Location
from ckptfast.training.clearer import Clearer

_INDEX_EVERY = 4  # Commits. Those that the index lacks cost each listing a few requests.
_LOOKED_AT_SINGLY = 4  # For more kept checkpoints than this, one listing of the folder is quicker.


class Keeper:
    """Lists the folder once and then follows its own commits, so that a save costs the same
    however many checkpoints are kept. After ``take``, one thread at a time calls ``begin``,
    ``committed`` and ``prune`` for each save.
    """

    def __init__(
        self,
        folder: Location,
        retention: Retention,
        damaged: Mapping[Commit, CorruptCheckpointError],
    ) -> None:
        self._folder, self._retention, self._damaged = folder, retention, damaged
        self.run_id: str | None = None
        """Names this run in its checkpoints, to tell them from any that are copied in."""
        self.stale = False
        """Set when the folder may differ from what is remembered, as after a failed save."""
        self.times_lost = 0
        """How often the lock had to be taken again, as when the folder was moved."""
        self.complaints: list[str] = []
        """Warnings that wait for the training thread, where the user's filters can act on them."""
        self._open: list[Commit] = []  # Those whose fate is still open.
        self._known: dict[int, Commit] = {}  # All that are there, by step.
        self._highest = -1  # Since the last rollback.
        self._last_name = ""  # Of the steps, in the order in which a store lists them.
        self._sequence = 1
        self._writing = False
        self._lost: str | None = None  # Why the lock is no longer held.
        self._indexed: dict[int, RunEntry] = {}
        self._unindexed: set[int] = set()
        self._clearer = Clearer(folder)
        self._lock, self._taking, self._progress = ExitStack(), threading.Lock(), 0
        self._unlock = weakref.finalize(self, self._lock.close)

    def take(self) -> None:
        """Lock and list the folder, unless that has been done.

        A worker does it, where Ctrl-C cannot fall between taking the lock and remembering it.
        """
        future = waiting.start(self._take_once)
        while not future.ended.wait(waiting.SIGNAL_SECONDS):
            heartbeat()
        future.result(None)

    def _take_once(self) -> None:
        with self._taking:
            if self.run_id is None and self._unlock.alive:
                place = digest(self._folder.identity.encode(errors="replace")).hex()[:16]
                with self._locked() as run:
                    run.with_damage(self._damaged).check_end()
                self._highest = max(self._known, default=-1)
                # A run that was copied elsewhere, or begun anew here, is another line of commits.
                lines = (commit.run_id or "" for commit in reversed(run.whole))
                ours = (line for line in lines if line.startswith(place))
                self.run_id = next(ours, place + secrets.token_hex(4))

    @contextmanager
    def _locked(self) -> Iterator[Run]:
        """Lock and list the folder. If the caller accepts what is there, the lock is kept."""
        folder = self._folder
        with ExitStack() as stack:
            try:
                stack.enter_context((folder / LOCK_NAME).lock())
            except CoordinationError as error:
                raise CoordinationError(
                    f"Another Checkpointer is saving to {folder}. Close it, or use another folder. "
                    f"Ranks share a folder by saving collectively. ({error})"
                ) from None
            except StorageError:
                if folder.kind() == "file":
                    check_is_run(folder, [])
                raise
            run = read_run(folder)
            check_is_run(folder, run.names)
            yield run
            self._remember(run)
            self._lock.push(stack.pop_all())

    def release(self) -> None:
        with self._taking:
            if self._unlock.alive and self._lost is None:
                self._update_index(least=1)
            self._unlock()

    def _remember(self, run: Run) -> None:
        # A copy or link under another name takes no place: it may be nothing without its original.
        self._open = [c for c in run.with_damage(self._damaged).whole if c.sequence is not None]
        self._known = {commit.step: commit for commit in run.whole}
        self._last_name = max(map(step_name, self._known), default="")
        self._sequence = max(self._sequence, run.next_sequence)
        self._indexed = {entry.step: entry for entry in run.entries if entry.version_tag}
        self._unindexed = self._indexed.keys() - run.from_index
        self._clearer.remember(run)
        self.stale = False
        with self._complaining(f"Could not delete the unfinished saves in {self._folder}"):
            self._clearer.sweep(run)

    def next_sequence(self) -> int:
        self._sequence += 1
        return self._sequence - 1

    def has_metric(self) -> bool:
        return any(self._retention.metric in commit.metrics for commit in self._open)

    def overtaken(self, first: int) -> list[int]:
        """The steps from ``first`` on, unless they have been left behind already."""
        if first > self._highest:
            return []
        self._highest, known = -1, self._known.copy()  # The copier may be changing it.
        return [step for step, c in known.items() if step >= first and c not in self._damaged]

    def is_own(self, history: str) -> bool:
        """Whether a history was begun in this folder."""
        return self.run_id is not None and history[:16] == self.run_id[:16]

    def has_step(self, step: int) -> bool:
        return step in self._known

    def is_complete(self, step: int) -> bool:
        """Return whether a step is whole, and was saved without ``select`` or ``exclude``."""
        commit = self._known.get(step)
        return commit is not None and not commit.partial and commit not in self._damaged

    def shape_of(self, step: int) -> str | None:
        """Whether a file or a folder is in the place of a step. Neither can replace the other."""
        place = self._folder / step_name(step)
        return place.kind() if step in self._clearer.listed and not place.is_link() else None

    def begin(self, step: int, saves: Collection[str]) -> None:
        """Make the place of a step ready for a save, or refuse to replace what is there.

        A save that writes a folder gives the ids of all the shards that it may put in.
        """
        place = self._folder / step_name(step)
        self._confirm_lock(str(place))
        self.stale |= self._writing  # Ctrl-C may have fallen between a commit and its note.
        self._writing = True
        self._clearer.listed.add(step)
        is_link = place.is_link()
        kind = None if is_link else place.kind()
        entry = read_entry(place, step) if is_link or kind else None
        if entry and (entry.is_partial_copy or entry.state in (State.UNREADABLE, State.FOREIGN)):
            raise StorageError(
                errno.EEXIST, f"Cannot save step {step}, which would replace this: {entry.error}"
            )
        if kind == ("file" if saves else "folder"):
            raise StorageError(
                errno.EEXIST,
                f"Cannot save step {step}: {place} is a {kind}, and this save writes a "
                f"{'folder' if saves else 'file'}. Neither can replace the other atomically. "
                f"Move that {kind} out of the run, with any later steps that are {kind}s.",
            )
        if is_link and self._clearer.loans.lends(step):
            raise StorageError(
                errno.EEXIST,
                f"Cannot save step {step}: {place} is a symbolic link, and later steps need files "
                "behind it. Put the folder itself in its place, or delete those steps and restart.",
            )
        if is_link:  # The save must not write through it, and may yet fail.
            place.rename_link(backup_link_name(step))
        if saves and (is_link or entry is None or entry.summary is None):
            is_leftover = entry is not None and entry.state is State.UNFINISHED
            self._clearer.mark(
                step, {*saves, *save_ids_in(place.children() if is_leftover else ())}
            )

    def _confirm_lock(self, place: str) -> None:
        """If the folder was moved or the lock lapsed, lock it again unless another has saved."""
        try:
            locks.confirm(place)
        except CoordinationError as error:
            self._lost = str(error)
            self._lock.close()
        if (cause := self._lost) is not None:
            with self._locked() as run:
                if any(c.sequence and c != self._known.get(c.step) for c in run.whole):
                    raise CoordinationError(
                        f"This Checkpointer lost its lock on {self._folder}, and another has saved "
                        "there since. It will save nothing more. Restart the job."
                    )
            self._lost = None
            self.times_lost += 1
            self._complain(f"Took the lock on {self._folder} again, after losing it: {cause}")

    def committed(self, commit: Commit, has_bases: bool) -> None:
        """Note a durable commit. From here on, a failure is only a warning."""
        step = commit.step
        self._known[step] = commit
        self._highest = max(self._highest, step)
        self._open = [*(old for old in self._open if old.step != step), commit]
        self._indexed.pop(step, None)
        self._unindexed.add(step)
        with self._complaining(f"Could not tidy {self._folder}"):
            self._clearer.committed(step, has_bases)
            if step_name(step) < self._last_name:
                note_rewind(self._folder)
        self._last_name = max(self._last_name, step_name(step))
        self._writing = False

    def prune(self) -> None:
        """Delete what the last commit has made surplus."""
        last = self._open[-1]
        with self._complaining(f"Could not look into {self._folder}, so nothing was pruned"):
            if self.stale:
                locks.confirm(str(self._folder / step_name(last.step)))
                self._remember(read_run(self._folder))
                self._open = [*(old for old in self._open if old.step != last.step), last]
            kept, surplus = self._decide()
            self._clearer.look_for_borrowers(bool(surplus))
            self._open = [
                commit
                for commit in self._open
                if commit in kept or (commit in surplus and not self._delete(surplus[commit]))
            ]
            self._clearer.trim_lenders()
        self._update_index(least=_INDEX_EVERY)

    def _decide(self) -> tuple[set[Commit], dict[Commit, RunEntry]]:
        """What is kept for now and what goes, once both have been seen to be as remembered."""
        retention, last = self._retention, self._open[-1]
        seen: dict[Commit, RunEntry] = {}
        while True:
            kept = retention.keeps_for_now(self._open)
            surplus = [c for c in self._open if c not in kept and not retention.keeps_for_ever(c)]
            if not surplus:
                return kept, {}
            vital = retention.vital(self._open)
            others = [c for c in kept if c.step < last.step and c not in vital and c not in seen]
            gone: set[Commit] = set()
            if len(others) > _LOOKED_AT_SINGLY:
                there = set(map(step_of, self._folder.children_like(STEP_PREFIX)))
                gone, others = {commit for commit in others if commit.step not in there}, []
            # Even the last may be gone: on_commit may have moved it away.
            unseen = list({last, *vital, *others, *surplus}.difference(seen))
            seen |= self._look_at(unseen)
            gone |= {commit for commit in unseen if commit not in seen}
            if not gone:
                return kept, {commit: seen[commit] for commit in surplus}
            self._open = [commit for commit in self._open if commit not in gone]
            for commit in gone:
                self._known.pop(commit.step, None)
            if last in gone:
                return set(self._open), {}

    def _look_at(self, commits: Sequence[Commit]) -> dict[Commit, RunEntry]:
        """Those of the commits that are still there, and whole."""
        found = waiting.in_parallel(
            lambda commit: find_entry(self._folder, commit.step, thorough=True),
            commits,
            width=self._folder.parallel_reads,
        )
        self.stale |= any(entry and entry.state is State.UNREADABLE for entry in found)
        return {
            commit: entry
            for commit, entry in zip(commits, found, strict=True)
            if entry and entry.state is State.WHOLE and entry.commit == commit
        }

    def _delete(self, entry: RunEntry) -> bool:
        if self._clearer.loans.lent(entry.step) and entry.location.is_link():
            return False  # Other steps reach their bases through it.
        with self._complaining(f"Could not delete {entry.location}; the next save will try again"):
            self._clearer.remove(entry)
            self._known.pop(entry.step, None)
            self._indexed.pop(entry.step, None)
            self._unindexed.discard(entry.step)
            return True
        return False

    def _update_index(self, least: int) -> None:
        if not self._folder.has_version_tags:
            self._unindexed.clear()
        if len(self._unindexed) >= least and len(self._known) >= SHORT_RUN:
            with suppress(CheckpointError):  # It is only a hint.
                for step in self._unindexed - self._indexed.keys():
                    if entry := find_entry(self._folder, step):
                        self._indexed[step] = entry
                write_index(self._folder, self._indexed.values())
            self._unindexed.clear()

    @contextmanager
    def _complaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError) as error:
            self.stale = True
            self._complain(f"{what}: {error}")
        except BaseException:
            self.stale = True  # Ctrl-C may have left the account of loans half changed.
            raise

    def _complain(self, message: str) -> None:
        logger.warning("%s", message)
        self.complaints.append(message)
