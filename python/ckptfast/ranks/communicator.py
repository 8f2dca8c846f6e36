"""The ranks that make one call together. A process on its own is a team of one."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from ckptfast.runtime.progress import Meter, Progress, metered


class Scatter(list[Any]):
    """An answer from ``Communicator.exchange`` with one item for each rank."""


class Communicator(ABC):
    """Every rank makes the same calls on it, in the same order. Values are JSON."""

    rank = 0
    size = 1

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    @abstractmethod
    def exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Give rank 0 every rank's value, and every rank what rank 0's ``decide`` makes of them."""

    @abstractmethod
    def heartbeat(self) -> None:
        """Say that this rank is making progress. Raises if another has failed. Cheap."""

    @property
    @abstractmethod
    def plans(self) -> dict[str, Any]:
        """What this team has worked out in earlier calls, for the caller to fill."""

    @abstractmethod
    def post(self, name: str, value: Any, *, once: bool = False) -> None:
        """Offer a value to ``fetch`` until the next exchange ends. With ``once``, any rank may."""

    @abstractmethod
    def fetch(self, name: str, rank: int) -> Any:
        """Wait for what ``rank`` posts."""

    @abstractmethod
    def seal(self) -> None:
        """Rank 0's point of no return, within ``decide``: from now no other rank can fail it."""

    @abstractmethod
    def close(self, error: BaseException | None = None) -> None:
        """Leave, and pass ``error`` on to the other ranks. It never raises."""

    @property
    def is_known_to_have_failed(self) -> bool:
        """Whether the round failed before any seal, or after it by rank 0's own account."""
        return False

    def agree(self, value: Any, what: str) -> None:
        """Raise ``CoordinationError`` on every rank, unless all give the same value."""
        complaint = self.exchange(value, lambda values: disagreement(values, what))
        if complaint is not None:
            raise CoordinationError(complaint)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.exchange(value if self.rank == 0 else None, lambda values: values[0])

    def any(self, flag: bool) -> bool:
        return bool(self.exchange(bool(flag), any))

    def union(self, mask: int) -> int:
        """The bitwise or of every rank's non-negative integer."""
        return int(self.exchange(hex(mask), union_of), 16)

    def barrier(self) -> None:
        """Return once every rank has come this far without an error."""
        self.exchange(None, lambda _: None)

    @contextmanager
    def metered(
        self, progress: Progress, label: str, total: int, timeout: float
    ) -> Iterator[Meter]:
        """The others wait for as long as this meter moves. Only rank 0 draws a bar."""
        with metered(
            None if progress is True and self.rank else progress, label, total, timeout
        ) as meter:
            show = meter.report

            def report(done: int, total: int) -> None:
                self.heartbeat()
                if show is not None:
                    show(done, total)

            meter.report = report
            yield meter


_lone_plans: dict[str, Any] = {}


class SingleProcess(Communicator):
    """Values reach their readers as they are, without the trip through JSON."""

    def __init__(self) -> None:
        self._posted: dict[str, Any] = {}

    @property
    def plans(self) -> dict[str, Any]:
        return _lone_plans

    def post(self, name: str, value: Any, *, once: bool = False) -> None:
        self._posted[name] = value

    def fetch(self, name: str, rank: int) -> Any:
        return self._posted[name]

    def seal(self) -> None:
        """Nobody else can fail the call."""

    def close(self, error: BaseException | None = None) -> None:
        """There is nobody to tell."""

    def exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        answer = decide([value])
        return answer[0] if isinstance(answer, Scatter) else answer

    def heartbeat(self) -> None:
        """Nobody is waiting."""


def union_of(masks: list[str]) -> str:
    """The bitwise or of some hexadecimal numbers."""
    return hex(functools.reduce(operator.or_, (int(mask, 16) for mask in set(masks))))


def disagreement(values: Sequence[Any], what: str) -> str | None:
    """A message that says how the ranks' values differ, if they do."""
    others = [rank for rank, value in enumerate(values) if value != values[0]]
    if not others:
        return None
    more = f" ({name_ranks(others)} differ from rank 0)" if len(others) > 1 else ""
    return (
        f"the ranks disagree on {what}: rank 0 has {values[0]!r}, but rank {others[0]} has "
        f"{values[others[0]]!r}{more}. Give every rank the same."
    )


_MESSAGE_LIMIT = 20_000

Failure = dict[str, Any]
"""What ``describe_failure`` gives. A timeout adds ``absent``, a count of ranks, and ``call``."""


def describe_failure(error: BaseException, rank: int) -> Failure:
    public = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    message = str(getattr(error, "strerror", None) or error) if public else repr(error)
    return {
        "rank": rank,
        "class": public[0] if public and isinstance(error, CheckpointError) else None,
        "errno": getattr(error, "errno", None) if isinstance(error, OSError) else None,
        "damage": vars(problem_of(error)) if isinstance(error, CorruptCheckpointError) else None,
        "subject": getattr(error, "_subject", None),
        "sealed": False,
        "late_news": getattr(error, "_from_background_save", False),
        "message": message[:_MESSAGE_LIMIT],
    }


def rebuild_error(failure: Failure, purpose: str) -> CheckpointError:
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
