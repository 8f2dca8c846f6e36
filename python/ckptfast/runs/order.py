"""The order of a run's checkpoints, and which is the latest and the best. No I/O."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptfast.arguments import whole_number
from ckptfast.format.container import digest
from ckptfast.format.schema import Ranking, Summary

StepChoice = int | Literal["best", "latest"] | None
"""A step of a run, its best checkpoint, or its latest, which ``None`` also stands for."""
_MOST_ANCESTORS = 8


def check_step_choice(step: Any) -> int | Literal["best"] | None:
    """Check a ``step=`` argument, and return it with ``None`` in place of ``"latest"``."""
    if not isinstance(step, str):
        return None if step is None else whole_number("step", step, 0)
    if (name := step.strip().lower()) not in ("best", "latest"):
        raise ValueError(f"step must be an integer, 'best' or 'latest', not {step!r}")
    return "best" if name == "best" else None


@dataclass(frozen=True)
class Commit:
    """The facts that order and rank a checkpoint. Functions here take them oldest first."""

    step: int
    sequence: int | None
    """``None`` if no ``Checkpointer`` wrote it under this name. Such a one is never pruned."""
    finite: bool = True
    run_id: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)
    partial: str = field(default="", compare=False)
    """A name for the ``select`` and ``exclude`` patterns of the save, or "" if it is complete."""

    @staticmethod
    def of(summary: Summary) -> Commit:
        s = summary
        return Commit(s.step or 0, s.sequence, s.finite, s.run_id, s.metrics, s.partial)


def new_run_id(folder: str, commits: Iterable[Commit]) -> str:
    """Return the id for a line of saves that begins in a folder with these commits.

    It names the last lines that led there, each with the highest sequence number that it reached.
    """
    reached: dict[str, int] = {}
    for commit in commits:
        for name, sequence in *_ancestors(commit.run_id), (_name(commit.run_id), commit.sequence):
            reached[name] = max(reached.get(name, 0), sequence or 0)
    last = sorted(filter(reached.get, reached), key=reached.__getitem__)[-_MOST_ANCESTORS:]
    own = run_id_prefix(folder) + secrets.token_hex(4)
    return " ".join([own, *(f"{name}:{reached[name]}" for name in last)])


def _name(run_id: str | None) -> str:
    return digest((run_id or "").encode(errors="replace")).hex()[:8]


def _ancestors(run_id: str | None) -> list[tuple[str, int]]:
    found = re.findall(r" ([0-9a-f]{8}):([0-9]{1,18})", run_id or "")
    return [(name, int(sequence)) for name, sequence in found]


def descends_from(later: Commit | Summary, earlier: Commit | Summary) -> bool:
    """Return whether the line of saves of ``later`` began in a run that had ``earlier``."""
    return any(
        0 < (earlier.sequence or 0) <= sequence and name == _name(earlier.run_id)
        for name, sequence in _ancestors(later.run_id)
    )


def _is_later_by(first: Summary, second: Summary) -> tuple[bool, bool, bool]:
    """Return whether ``first`` is the later one by sequence number, by the clock and by step.

    If one descends from the other, that settles all three.
    """
    if first.run_id != second.run_id and (
        (is_later := descends_from(first, second)) or descends_from(second, first)
    ):
        return is_later, is_later, is_later
    return (
        (first.sequence or 0) > (second.sequence or 0),
        first.created > second.created,
        (first.step or 0) > (second.step or 0),
    )


def _sort_key(summary: Summary) -> tuple[int, float]:
    return summary.sequence or 0, summary.created  # A number is reused if its step is moved away.


def commit_order(summaries: Sequence[Summary]) -> list[int]:
    """Return the indices of the summaries, oldest first. Of equal ones, the last given is latest.

    Sequence numbers order the commits that have one run id. Of two with different ids, as when one
    was copied in, the later is that which wins two of three: sequence number, time and step.
    """
    lines: dict[str | None, list[int]] = {}
    for at in sorted(range(len(summaries)), key=lambda at: _sort_key(summaries[at])):
        lines.setdefault(summaries[at].run_id, []).append(at)
    order = []
    while left := [line for line in lines.values() if line]:
        latest = left[0]
        for line in left[1:]:
            if sum(_is_later_by(summaries[line[-1]], summaries[latest[-1]])) >= 2:
                latest = line
        order.append(latest.pop())
    return order[::-1]


def may_be_later(other: Summary, latest: Summary) -> bool:
    """Return whether there is reason to doubt that the writer of ``latest`` knew of ``other``."""
    by_sequence, by_clock, by_step = _is_later_by(other, latest)
    if other.run_id == latest.run_id:
        return by_clock  # The step says nothing: after a rollback, the higher one is the older.
    return by_sequence or by_clock or (by_step and other.run_id is not None)


def run_id_prefix(folder: str) -> str:
    """Return how the ids of the runs begin that are saved to the folder with this identity."""
    return digest(folder.encode(errors="replace")).hex()[:16]


def is_order_doubtful(other: Summary, latest: Summary, folder: str) -> bool:
    """Return whether only the user can say which of two checkpoints in a folder is the later.

    One from another line of saves has that claim if its step is higher. So has one that is newer
    by the clock, unless ``latest`` was saved into this very folder, on a machine that is behind.
    Copies of a run that went on at the same path share an id. Then it takes step and clock.
    """
    if not other.sequence or not may_be_later(other, latest):
        return False
    _, by_clock, by_step = _is_later_by(other, latest)
    if other.run_id == latest.run_id:
        return by_step
    is_from_here = (latest.run_id or "").startswith(run_id_prefix(folder))
    return by_step or (by_clock and not is_from_here)


def split_history(commits: Sequence[Commit]) -> tuple[list[Commit], list[Commit]]:
    """Return the commits that lead to the latest one, and those after which a lower step was saved.

    Both lists have the newest first.
    """
    history: list[Commit] = []
    undone: list[Commit] = []
    for commit in reversed(commits):
        (undone if history and commit.step > history[-1].step else history).append(commit)
    return history, undone


def newest_first(commits: Sequence[Commit]) -> list[Commit]:
    """Sort commits in the order in which to try resuming. What a lower step undid comes last."""
    history, undone = split_history(commits)
    return history + undone


def best_first(commits: Iterable[Commit], ranking: Ranking | None) -> list[Commit]:
    """Sort the commits that have the metric. NaN ranks last, and the earlier wins a tie."""
    if ranking is None:
        return []

    def badness(commit: Commit) -> tuple[bool, bool, float]:
        value = commit.metrics[ranking.metric]
        if math.isnan(value):
            return True, not commit.finite, 0.0
        return False, not commit.finite, value if ranking.mode == "min" else -value

    return sorted((commit for commit in commits if ranking.metric in commit.metrics), key=badness)


def describe_steps(steps: Sequence[int]) -> str:
    """Name some sorted steps in a phrase for a message, such as "steps 10, 20"."""
    if len(steps) > 8:
        return f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
    if len(steps) > 1:
        return f"steps {', '.join(map(str, steps))}"
    return f"step {steps[0]}" if steps else "no steps"
