"""Decides which checkpoints of a run may be deleted. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ckptfast.arguments import choice, whole_number
from ckptfast.format.schema import Ranking
from ckptfast.runs.order import Commit, best_first, newest_first, split_history

Mode = Literal["min", "max"]

_LOWER_IS_BETTER = re.compile(
    r"\b(loss(es)?|perplexity|ppl|err(ors?)?|wer|cer|r?mse|mae|mape|nll|bp[bc]|fid|cross entropy)"
    r"( (train(ing)?|val(id(ation)?)?|eval|test|dev|epoch|step|mean|avg|average|total|ema|rate))*"
    r"( dataloader idx)?$"
)
_REVERSING = re.compile(
    r"\b(neg(ative|ated)?|minus|inv(erse)?|reciprocal|non?|not|without|zero|free|delta)\b"
    r"|\b(at|over|vs|acc(uracy)?|profit|gain|win)\b"
)
_SUBTRACTED_OR_DIVIDED = r"(^|[\s/_(])1? ?-|(^|[\s/(])1(\.0*)? ?/"  # "1-wer" and "1/loss"


def implied_mode(metric: str) -> Mode | None:
    """Return "min" if a metric's name plainly says that lower is better, and otherwise ``None``.

    That is so if it ends in a word such as "loss", but for words such as "val" or "mean", and
    nothing negates it.
    """
    words = " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()))
    is_negated = _REVERSING.search(words) or re.search(_SUBTRACTED_OR_DIVIDED, metric)
    return "min" if _LOWER_IS_BETTER.search(words) and not is_negated else None


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The ``keep_`` options of a ``Checkpointer``, and the metric that ranks its checkpoints."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    keep_if: Callable[[int], bool] | None = None
    metric: str | None = None
    mode: Mode | None = None
    """It is filled in if the name of the metric implies it."""

    def __post_init__(self) -> None:
        for name in "keep_last", "keep_best", "keep_every":
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if not (self.keep_if is None or callable(self.keep_if)):
            raise TypeError(f"keep_if must be a function of a step, not {self.keep_if!r}")
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be the name of a metric, not {self.metric!r}")
        if self.keep_best and self.metric is None:
            raise ValueError("keep_best needs metric=, the name of the metric to rank by")
        if self.mode is not None:
            object.__setattr__(self, "mode", choice("mode", self.mode, get_args(Mode)))
        elif self.metric is not None:
            object.__setattr__(self, "mode", implied_mode(self.metric))
        if self.keep_best:
            self.require_ranking()

    @property
    def deletes(self) -> bool:
        """Whether any ``keep_`` option but ``keep_if`` is set. If not, every checkpoint stays."""
        return bool(self.keep_last or self.keep_best or self.keep_every)

    @property
    def ranking(self) -> Ranking | None:
        return Ranking(self.metric, self.mode) if self.metric is not None and self.mode else None

    def require_ranking(self) -> Ranking:
        """Return the ranking, or raise an error that says what is missing."""
        if self.metric is None:
            raise ValueError("to find the best checkpoint, give the Checkpointer metric= and mode=")
        if (ranking := self.ranking) is None:
            raise ValueError(
                f"the name {self.metric!r} does not say which checkpoint is the best: add "
                'mode="max" if higher is better, or mode="min" if lower is'
            )
        return ranking

    def milestones(self, commits: Collection[Commit]) -> set[Commit]:
        """Return the commits that ``keep_if`` keeps, and the first at or past each ``keep_every``.

        If that is a partial save, the first complete one before the next multiple stays too.
        """
        exempt = {commit for commit in commits if self.keep_if and self.keep_if(commit.step)}
        if (every := self.keep_every) is None:
            return exempt
        first: dict[tuple[int, bool], Commit] = {}
        for commit in sorted(commits, key=lambda commit: commit.step):
            if commit.step >= every or commit.step == 0:
                first.setdefault((commit.step // every, False), commit)
                if not commit.partial:
                    first.setdefault((commit.step // every, True), commit)
        return exempt.union(first.values())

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
    commits: Sequence[Commit],
    policy: Retention,
    pinned: Collection[Commit] = (),
    abandoned: Container[Commit] = (),
) -> RetentionDecision:
    """Decide which of ``commits``, given oldest first, stay. The ``pinned`` ones all do.

    An ``abandoned`` one counts towards no option, and stays until the run reaches its step again.
    """
    current = [commit for commit in commits if commit not in abandoned]
    position = current[-1].step if current else -1
    reached = [commit for commit in current if commit.step <= position]
    best = policy.best_of(reached)
    essential = {*_last_finite(reached), *best[:1]}
    recent = split_history(current)[0][: policy.keep_last or 1]
    kept = {*(c for c in commits if c.step > position), *recent, *best, *essential, *pinned}
    if policy.keep_best and not any(policy.metric in commit.metrics for commit in current):
        kept = set(commits)  # The metric may be misspelt, so any of them may be the best.
    milestones = policy.milestones(reached)
    if every := policy.keep_every:  # Later decisions must see that these have their milestone.
        periods = {commit.step // every for commit in kept}
        kept |= {commit for commit in milestones if commit.step // every in periods}
    surplus = {c for c in commits if c not in kept and c.sequence and c not in milestones}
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
