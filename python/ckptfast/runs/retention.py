"""Decides which checkpoints of a run may be deleted. It does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckptfast.arguments import whole_number
from ckptfast.format.schema import Ranking
from ckptfast.runs.order import Commit, best_first, newest_first, split_abandoned

Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The ``keep_`` options of a ``Checkpointer``, and the metric that ranks its checkpoints."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: Mode = "min"

    def __post_init__(self) -> None:
        for name in "keep_last", "keep_best", "keep_every":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be the name of a metric, not {self.metric!r}")
        if self.keep_best and self.metric is None:
            raise ValueError("keep_best needs metric=, the name of the metric to rank by")

    @property
    def deletes(self) -> bool:
        """Whether any ``keep_`` option is set. Without one, every checkpoint stays."""
        return bool(self.keep_last or self.keep_best or self.keep_every)

    @property
    def ranking(self) -> Ranking | None:
        return None if self.metric is None else Ranking(self.metric, self.mode)

    def is_milestone(self, commit: Commit) -> bool:
        """Return whether ``keep_every`` keeps a commit."""
        return self.keep_every is not None and commit.step % self.keep_every == 0

    def best_of(self, commits: Collection[Commit]) -> list[Commit]:
        """Return the commits that ``keep_best`` keeps, the best first."""
        return best_first(commits, self.ranking)[: self.keep_best or 0]


class RetentionDecision(NamedTuple):
    """What retention makes of some commits. One that is in neither set is kept for ever.

    A caller may leave such a one out of all later decisions, so that their cost does not grow.
    """

    kept: set[Commit]
    """These stay for now, and a later commit may displace them."""
    surplus: set[Commit]
    essential: set[Commit]
    """The kept ones that a run cannot do without, such as its best and its last finite one."""


def apply_retention(
    commits: Sequence[Commit], policy: Retention, pinned: Collection[Commit] = ()
) -> RetentionDecision:
    """Decide which of ``commits``, given oldest first, stay. The ``pinned`` ones all do."""
    # A step that a rollback left ahead of the run stays, but counts towards no option.
    reached = [commit for commit in commits if commit.step <= commits[-1].step]
    best = policy.best_of(reached)
    essential = {*_last_finite(reached), *best[:1]}
    recent = split_abandoned(commits)[0][: policy.keep_last or 1]
    kept = {*set(commits).difference(reached), *recent, *best, *essential, *pinned}
    if policy.keep_best and not any(policy.metric in commit.metrics for commit in commits):
        kept = set(commits)  # The metric may be misspelt, so any of them may be the best.
    surplus = {c for c in commits if c not in kept and c.sequence and not policy.is_milestone(c)}
    return RetentionDecision(kept, surplus if policy.deletes else set(), essential)


def _last_finite(commits: Sequence[Commit]) -> list[Commit]:
    """Return the last finite complete save, and since then the last one of each selection."""
    last: dict[str, Commit] = {}
    for commit in newest_first(commits):
        if commit.finite:
            last.setdefault(commit.partial, commit)
            if not commit.partial:
                break
    return list(last.values())
