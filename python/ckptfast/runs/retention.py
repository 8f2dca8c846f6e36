"""Which checkpoints of a run may go. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ckptfast.arguments import whole_number
from ckptfast.format.schema import Ranking
from ckptfast.runs.order import Commit, best_first, newest_first, split_abandoned

Mode = Literal["min", "max"]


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

    @property
    def ranking(self) -> Ranking | None:
        return None if self.metric is None else Ranking(self.metric, self.mode)

    def vital(self, commits: Sequence[Commit]) -> list[Commit]:
        """Return the best, the last finite complete save, and each selection's last one since."""
        behind = _behind(commits)
        last: dict[str, Commit] = {}
        for commit in (commit for commit in newest_first(behind) if commit.finite):
            last.setdefault(commit.partial, commit)
            if not commit.partial:
                break
        return [*last.values(), *best_first(behind, self.ranking)[: bool(self.keep_best)]]

    def keeps_for_now(self, commits: Sequence[Commit]) -> set[Commit]:
        """Those that hold a place which a later commit may take."""
        behind = _behind(commits)
        if self.keep_best and not any(self.metric in commit.metrics for commit in commits):
            return set(commits)  # The metric may be misspelt, so any of them may be the best.
        return {
            *set(commits).difference(behind),
            *split_abandoned(commits)[0][: self.keep_last or 1],
            *best_first(behind, self.ranking)[: self.keep_best or 0],
            *self.vital(commits),
        }


def _behind(commits: Sequence[Commit]) -> list[Commit]:
    """One that is ahead of the run is kept, but the run may yet replace it: it takes no place."""
    return [commit for commit in commits if commit.step <= commits[-1].step]
