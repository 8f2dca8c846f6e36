"""Rank 0's account of the local checkpoints: which to copy next, and which to keep. No I/O."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from ckptfast.runs.inventory import Inventory, LocalCommit
from ckptfast.runs.order import Commit
from ckptfast.runs.retention import Retention, apply_retention


class LocalCatalog:
    """The training, saving and copying threads may all call it.

    A commit is *pending* while it is later than all in the durable folder, and is not known to be
    damaged. A pending one is *required* if the copy must not skip it.
    """

    def __init__(self, retention: Retention, has_directory: bool) -> None:
        self._retention, self._has_directory = retention, has_directory
        self._lock = threading.RLock()
        self.commits: dict[int, LocalCommit] = {}
        """By step, oldest first."""
        self.durable = 0
        """The sequence number of the latest commit in the durable folder."""
        self.copying: LocalCommit | None = None
        """The checkpoint that is being copied, which must stay meanwhile."""
        self._undecided: list[LocalCommit] = []  # All but those that are kept for ever.
        self._best: list[Commit] = []  # Of both folders.
        self._changed: set[int] = set()  # The steps of which a node may hold more than is kept.
        self._latest = 0  # It never falls, so ``settled`` can reach any commit that a rank knows.

    def restart(self, inventory: Inventory, durable: int, best: Iterable[Commit]) -> None:
        """Take over what the nodes hold. ``best`` are the best commits of the durable folder."""
        with self._lock:
            self.commits, self._undecided = {}, []
            self.durable, self._best, self._changed = durable, list(best), set(inventory.steps)
            for local in inventory.whole:
                self.add(local)
            for newest in inventory.whole[-1:]:
                newest.forced = True  # The job may not go on from it, and must not lose it then.

    def add(self, new: LocalCommit) -> None:
        """Enter a local commit, in place of any earlier one of its step."""
        with self._lock:
            step, self._latest = new.commit.step, max(self._latest, new.files.sequence)
            undecided = [*(each for each in self._undecided if each.commit.step != step), new]
            self.commits.pop(step, None)
            self.commits[step], self._undecided = new, undecided
            self._best = self._best_with(new.commit)

    def add_durable(self, commit: Commit) -> None:
        """Enter a commit that was saved straight to the durable folder."""
        with self._lock:
            self.durable, self._best = commit.sequence or 0, self._best_with(commit)

    def _best_with(self, commit: Commit) -> list[Commit]:
        earlier = [other for other in self._best if other.step < commit.step]
        return self._retention.best_of([*earlier, commit])

    def would_require(self, commit: Commit) -> bool:
        """Return whether retention wants a commit that is about to be made."""
        with self._lock:
            return self._retention.is_milestone(commit) or commit in self._best_with(commit)

    def is_required(self, local: LocalCommit) -> bool:
        """Return whether a commit must reach the durable folder, however far the copy is behind."""
        commit = local.commit
        return local.forced or self._retention.is_milestone(commit) or commit in self._best

    def sound_commits(self, step: int | None = None) -> list[Commit]:
        """Return the commits that the run will keep, or else that of ``step`` in any case."""
        with self._lock:
            if step is not None:
                return [self.commits[step].commit] if step in self.commits else []
            kept = self.required() if self._has_directory else self.commits.values()
            return [local.commit for local in kept]

    def pending(self) -> list[LocalCommit]:
        with self._lock:
            known = self.commits.values() if self._has_directory else ()
            return [c for c in known if c.files.sequence > self.durable and c.damage is None]

    def required(self) -> list[LocalCommit]:
        with self._lock:
            return list(filter(self.is_required, self.pending()))

    def settled(self) -> int:
        """Return a sequence number up to which no commit is pending."""
        with self._lock:
            pending = self.pending()
            return pending[0].files.sequence - 1 if pending else max(self._latest, self.durable)

    def start_copy(self, due: int) -> LocalCommit | None:
        """Choose the next checkpoint to copy, and keep it until ``copying`` is cleared.

        That is the oldest required one, or else the newest if the durable folder has yet to reach
        the sequence number ``due``. If the run has diverged, its last finite checkpoint goes first.
        """
        with self._lock:
            goal = self.required()[:1] or (self.pending()[-1:] if due > self.durable else [])
            self.copying = (self._last_finite(goal[0]) or goal)[0] if goal else None
            return self.copying

    def _last_finite(self, goal: LocalCommit) -> list[LocalCommit]:
        """Return the last finite pending commit up to ``goal``, as a list of one or none."""
        earlier = (c for c in self.pending() if c.files.sequence <= goal.files.sequence)
        return [each for each in earlier if each.commit.finite][-1:]

    def prune(self, resumed: int | None = None) -> list[tuple[int, str | None]]:
        """Forget the checkpoints that need not stay, and return what the nodes must do about it.

        For each step that has changed, that is the id of the save to keep there, or ``None``.
        ``resumed`` is a step that must stay.
        """
        with self._lock:
            commits = [each.commit for each in self._undecided]
            pinned = [each.commit for each in self._pinned(resumed)]
            if self._has_directory or not commits:
                kept, surplus = set(pinned), set(commits).difference(pinned)
            else:
                kept, surplus, _ = apply_retention(commits, self._retention, pinned)
            for commit in surplus:  # In this order, the next call finishes what Ctrl-C cuts short.
                self._changed.add(commit.step)
                self.commits.pop(commit.step, None)
            self._undecided = [each for each in self._undecided if each.commit in kept]
            saves = {step: self.commits.get(step) for step in sorted(self._changed)}
            return [(step, local.save_id if local else None) for step, local in saves.items()]

    def _pinned(self, resumed: int | None) -> list[LocalCommit]:
        """Return the commits that a restart or the copy needs, whatever retention says."""
        sound = [c for c in self._undecided if c.files.sequence >= self.durable and not c.damage]
        replicated = [each for each in sound if not each.lacks_replicas]
        goals = [*self.required(), *self.pending()[-1:]]
        finite = [each for goal in goals for each in self._last_finite(goal)]
        in_use = [c for c in self._undecided if c is self.copying or c.commit.step == resumed]
        return [*sound[-1:], *replicated[-1:], *goals, *finite, *in_use]

    def begin(self, step: int) -> list[int]:
        """Note that a step is about to be saved, and return the last two that it may build on."""
        with self._lock:
            self._changed.add(step)
            return [each.commit.step for each in self._undecided[-2:]]

    def nodes_have_pruned(self, step: int) -> None:
        """Note that the save of ``step`` has committed, so every node has done its pruning."""
        with self._lock:
            self._changed = {step}
