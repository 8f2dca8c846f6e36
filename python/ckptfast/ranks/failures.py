"""One rank's error, as it is sent to the others and raised there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckptfast import errors
from ckptfast.errors import (
    CheckpointError,
    CoordinationError,
    CorruptCheckpointError,
    corrupt,
    problem_of,
)
from ckptfast.records import Problem

_MESSAGE_LIMIT = 20_000

Failure = dict[str, Any]
"""What ``describe`` gives. A timeout adds the number of ``absent`` ranks, and the ``call``."""


def describe(error: BaseException, rank: int) -> Failure:
    public = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    message = str(getattr(error, "strerror", None) or error) if public else repr(error)
    return {
        "rank": rank,
        "class": public[0] if public and isinstance(error, CheckpointError) else None,
        "errno": getattr(error, "errno", None) if isinstance(error, OSError) else None,
        "damage": vars(problem_of(error)) if isinstance(error, CorruptCheckpointError) else None,
        "subject": getattr(error, "_subject", None),
        "sealed": False,
        "late_news": getattr(error, "_late_news", False),
        "message": message[:_MESSAGE_LIMIT],
    }


def rebuild(failure: Failure, purpose: str) -> CheckpointError:
    error = _rebuild(failure, purpose)
    error.rank, error._raised_elsewhere = failure["rank"], failure["late_news"]
    return error


def _rebuild(failure: Failure, purpose: str) -> CheckpointError:
    message: str = failure["message"]
    if "absent" not in failure:
        message = f"{purpose} failed on rank {failure['rank']}: {message}"
    if damage := failure["damage"]:
        return corrupt(message, Problem(**damage | {"key": damage["key"] and tuple(damage["key"])}))
    cls: type[CheckpointError] = getattr(errors, failure["class"] or "", CoordinationError)
    if issubclass(cls, OSError) and failure["errno"] is not None:
        return cls(failure["errno"], message)
    return cls(message)._about(failure.get("subject", ""))


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"
