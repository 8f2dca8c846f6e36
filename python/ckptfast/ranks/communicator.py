"""How the ranks of one collective call exchange values, and pass an error on to each other."""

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
    """Exchanges JSON values among the ranks of one call.

    Every rank makes the same calls on it, in the same order.
    """

    rank = 0
    size = 1

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    @abstractmethod
    def exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Gather ``value`` from all ranks, call ``decide`` on rank 0, and return its result on all.

        If the result is a ``Scatter``, each rank gets only its own item.
        """

    @abstractmethod
    def heartbeat(self) -> None:
        """Tell the others that this rank makes progress, and raise if one has failed.

        It is cheap.
        """

    @property
    @abstractmethod
    def plans(self) -> dict[str, Any]:
        """The save plans that these ranks agreed on in earlier calls. The caller fills it."""

    @abstractmethod
    def post(self, name: str, value: Any, *, once: bool = False) -> None:
        """Publish a value for other ranks to ``fetch``, until the next exchange ends.

        With ``once``, several ranks may post the same name, and only the first one's value is sent.
        """

    @abstractmethod
    def fetch(self, name: str, rank: int) -> Any:
        """Wait for the value that ``rank`` posts under ``name``, and return it."""

    @abstractmethod
    def seal(self) -> None:
        """On rank 0, within ``decide``: stop any other rank from failing this exchange.

        Call it just before a commit. It raises if a rank has failed or timed out already.
        """

    @abstractmethod
    def close(self, error: BaseException | None = None) -> None:
        """Leave the call, and have ``error``, if any, raised on the other ranks.

        It never raises.
        """

    @property
    def is_known_to_have_failed(self) -> bool:
        """Whether the exchange has certainly failed: before ``seal``, or by rank 0's own error."""
        return False

    def agree(self, value: Any, what: str) -> None:
        """Raise ``CoordinationError`` on every rank, unless all give the same value."""
        message = self.exchange(value, lambda values: disagreement(values, what))
        if message is not None:
            raise CoordinationError(message)

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's ``value`` on every rank."""
        return self.exchange(value if self.rank == 0 else None, lambda values: values[0])

    def any(self, flag: bool) -> bool:
        """Return whether any rank's ``flag`` is true."""
        return bool(self.exchange(bool(flag), any))

    def union(self, mask: int) -> int:
        """Return the bitwise or of every rank's non-negative integer."""
        return int(self.exchange(hex(mask), union_of), 16)

    def barrier(self) -> None:
        """Return once every rank has come this far without an error."""
        self.exchange(None, lambda _: None)

    @contextmanager
    def metered(
        self, progress: Progress, label: str, total: int, timeout: float
    ) -> Iterator[Meter]:
        """Yield a progress meter that also sends heartbeats. Only rank 0 draws a bar."""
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


_single_process_plans: dict[str, Any] = {}


class SingleProcess(Communicator):
    """The communicator of a process on its own. Values are not converted to JSON."""

    def __init__(self) -> None:
        self._posted: dict[str, Any] = {}

    @property
    def plans(self) -> dict[str, Any]:
        return _single_process_plans

    def post(self, name: str, value: Any, *, once: bool = False) -> None:
        self._posted[name] = value

    def fetch(self, name: str, rank: int) -> Any:
        return self._posted[name]

    def seal(self) -> None:
        """Do nothing, since no other rank can fail the call."""

    def close(self, error: BaseException | None = None) -> None:
        """Do nothing, since there is no other rank to tell."""

    def exchange(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        answer = decide([value])
        return answer[0] if isinstance(answer, Scatter) else answer

    def heartbeat(self) -> None:
        """Do nothing, since no other rank is waiting."""


def union_of(masks: list[str]) -> str:
    """Return the bitwise or of some hexadecimal numbers, in hexadecimal."""
    return hex(functools.reduce(operator.or_, (int(mask, 16) for mask in set(masks))))


def disagreement(values: Sequence[Any], what: str) -> str | None:
    """Return a message that says how the ranks' values differ, or ``None`` if all are equal."""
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
"""An error as JSON. A timeout also has the ``call``, and the number of ``absent`` ranks."""


def describe_failure(error: BaseException, rank: int) -> Failure:
    """Turn an error that ``rank`` raised into JSON, from which other ranks can rebuild it."""
    public = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    message = str(getattr(error, "strerror", None) or error) if public else repr(error)
    return {
        "rank": rank,
        "class": public[0] if public and isinstance(error, CheckpointError) else None,
        "errno": getattr(error, "errno", None) if isinstance(error, OSError) else None,
        "damage": vars(problem_of(error)) if isinstance(error, CorruptCheckpointError) else None,
        "subject": getattr(error, "_subject", None),
        "sealed": False,
        "from_background_save": getattr(error, "_from_background_save", False),
        "message": message[:_MESSAGE_LIMIT],
    }


def rebuild_error(failure: Failure, purpose: str) -> CheckpointError:
    """Return the exception that this rank raises for a failure of the call named ``purpose``."""
    error = _error_for(failure, purpose)
    error.rank, error._raised_elsewhere = failure["rank"], failure["from_background_save"]
    return error


def _error_for(failure: Failure, purpose: str) -> CheckpointError:
    """Return an error of the failure's class if ckptfast has it, or a ``CoordinationError``."""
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
    """Return "rank 3" or "ranks 1, 2" for a message, listing at most eight."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"ranks {', '.join(map(str, ranks[:8]))}{more}"
