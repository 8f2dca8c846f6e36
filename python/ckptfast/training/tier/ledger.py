"""The local checkpoints of a run: which to copy next, and which to keep. No I/O.

Every rank has a ledger. All see the same commits in the same order, so they agree without a word.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckptfast.format.names import ROOT_NAME, shard_name, step_name
from ckptfast.records import SaveResult
from ckptfast.runs.order import Commit, best_first
from ckptfast.runs.retention import Retention
from ckptfast.training.tier.placement import ROOT


def path_of(step: int, save_id: str, unit: int) -> str:
    """Within a local folder. A single file has no ``save_id``."""
    if not save_id:
        return step_name(step)
    name = ROOT_NAME if unit == ROOT else shard_name(bytes.fromhex(save_id), unit)
    return f"{step_name(step)}/{name}"


@dataclass(eq=False)
class Held:
    commit: Commit
    save_id: str
    """In hex. Empty for a single file."""
    forced: bool
    duties: dict[int, int] = field(default_factory=dict)
    """The units that this rank answers for, and how many other ranks are asked first."""
    result: SaveResult | None = None
    """``None`` if an earlier job saved it."""
    lacks_copies: bool = False
    damage: str | None = None
    """Why it cannot be copied, if it cannot."""

    @property
    def sequence(self) -> int:
        return self.commit.sequence or 0


class Ledger:
    def __init__(self, retention: Retention, has_directory: bool) -> None:
        self._retention, self._has_directory = retention, has_directory
        self.lock = threading.RLock()
        """Hold it to change the ledger, or to ask it more than one thing."""
        self.held: list[Held] = []
        """Oldest first."""
        self.durable = 0
        """The sequence number of the latest commit in the run's folder."""
        self.due = 0
        """The run's folder is to get this commit or a later one."""
        self._best: list[Commit] = []

    def restart(self, held: list[Held], durable: int, best: Iterable[Commit]) -> None:
        """``best`` are the best of the run's folder. All that is newer than it is due."""
        self.held, self.durable, self._best = [], durable, list(best)
        for each in held:
            self.add(each, is_due=True)
        for newest in held[-1:]:
            newest.forced = True  # The job may not go on from it, and it must not be lost then.

    def add(self, new: Held, is_due: bool) -> None:
        self.held = [*(old for old in self.held if old.commit.step != new.commit.step), new]
        self.rank(new.commit)
        if is_due:
            self.due = new.sequence

    def rank(self, commit: Commit) -> None:
        rivals = [other for other in self._best if other.step < commit.step]
        retention = self._retention
        self._best = best_first([*rivals, commit], retention.ranking)[: retention.keep_best or 0]

    def pending(self) -> list[Held]:
        """Those that could still be copied."""
        held = self.held if self._has_directory else []
        return [each for each in held if each.sequence > self.durable and each.damage is None]

    def is_durable(self) -> bool:
        """Whether the run's folder has the latest of these, or something later."""
        return all(held.sequence <= self.durable for held in self.held)

    def is_wanted(self, held: Held) -> bool:
        every = self._retention.keep_every
        is_milestone = every is not None and held.commit.step % every == 0
        return held.forced or is_milestone or held.commit in self._best

    def wanted(self) -> list[Held]:
        """The pending ones that must not be skipped."""
        return list(filter(self.is_wanted, self.pending()))

    def next_to_copy(self) -> Held | None:
        pending = self.pending()
        goal = self.wanted()[:1] or (pending[-1:] if self.due > self.durable else [])
        if not goal:
            return None
        # If the run has diverged, its last finite checkpoint goes first.
        finite = [h for h in pending if h.commit.finite and h.sequence <= goal[0].sequence]
        return (finite or goal)[-1]

    def trim(self, pinned: Collection[Held]) -> None:
        """Forget all that need not stay."""
        if self._has_directory:
            sound = [h for h in self.held if h.sequence >= self.durable and h.damage is None]
            pending = self.pending()
            kept = sound[-1:] + self.wanted()
            for wanted in *self.wanted(), *pending[-1:]:
                kept += [h for h in pending if h.commit.finite and h.sequence <= wanted.sequence][
                    -1:
                ]
        else:
            sound, retention = self.held, self._retention
            places = retention.keeps_for_now([h.commit for h in sound]) if sound else set()
            kept = [h for h in sound if h.commit in places or retention.keeps_for_ever(h.commit)]
        safest = {*kept, *pinned, *[h for h in sound if not h.lacks_copies][-1:]}
        self.held = [h for h in self.held if h in safest]
