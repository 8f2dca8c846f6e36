"""Which checkpoints of a run are the latest and the best, and which may go. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckptfast.training.arguments import whole_number

Mode = Literal["min", "max"]


@dataclass(frozen=True)
class Commit:
    """A checkpoint of a run. Functions here take them in commit order, oldest first."""

    step: int
    sequence: int | None
    """``None`` if no ``Checkpointer`` wrote it. Such a checkpoint is never deleted."""
    finite: bool = True
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)


def split_abandoned(commits: Sequence[Commit]) -> tuple[list[Commit], list[Commit]]:
    """The commits that lead to the latest one, and those that a rollback undid. Newest first."""
    history: list[Commit] = []
    abandoned: list[Commit] = []
    for commit in reversed(commits):
        (abandoned if history and commit.step > history[-1].step else history).append(commit)
    return history, abandoned


def newest_first(commits: Sequence[Commit]) -> list[Commit]:
    """The order in which to try resuming. What a rollback undid is the last resort."""
    history, abandoned = split_abandoned(commits)
    return history + abandoned


@dataclass(frozen=True, kw_only=True)
class Retention:
    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: Mode = "min"

    def __post_init__(self) -> None:
        for name in "keep_last", "keep_best", "keep_every":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}")
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be the name of a metric, not {self.metric!r}")
        if self.keep_best and self.metric is None:
            raise ValueError("keep_best needs metric=, the name of the metric to rank by")

    @property
    def deletes(self) -> bool:
        return bool(self.keep_last or self.keep_best or self.keep_every)

    def keeps_for_ever(self, commit: Commit) -> bool:
        milestone = self.keep_every is not None and commit.step % self.keep_every == 0
        return milestone or commit.sequence is None or not self.deletes

    def ranked(self, commits: Iterable[Commit]) -> list[Commit]:
        """Those that have the metric, best first. NaN ranks last, and the earlier wins a tie."""
        metric = self.metric
        if metric is None:
            return []

        def badness(commit: Commit) -> tuple[bool, bool, float]:
            value = commit.metrics[metric]
            if math.isnan(value):
                return True, not commit.finite, 0.0
            return False, not commit.finite, value if self.mode == "min" else -value

        return sorted((commit for commit in commits if metric in commit.metrics), key=badness)

    def keeps_for_now(self, commits: Sequence[Commit]) -> set[Commit]:
        """Those that hold a place which a later commit may take."""
        history, _ = split_abandoned(commits)
        # A checkpoint ahead of the run is kept, but the run may yet replace it: it takes no place.
        ahead = {commit for commit in commits if commit.step > history[0].step}
        behind = [commit for commit in commits if commit not in ahead]
        return {
            *ahead,
            *history[: self.keep_last or 1],
            *self.ranked(behind)[: self.keep_best or 0],
            *[commit for commit in newest_first(behind) if commit.finite][:1],
        }
