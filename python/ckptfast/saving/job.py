"""A save that has been checked and planned, but has not read its tensors yet."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ckptfast.errors import logger
from ckptfast.pipeline.parts import WholeParts
from ckptfast.pipeline.writer import Part
from ckptfast.records import SaveResult


def log_save(result: SaveResult) -> None:
    logger.info(
        "Saved %s: %.1f MB stored of %.1f MB, stall %.3f s, duration %.3f s",
        *(result.path, result.stored_bytes / 1e6, result.raw_bytes / 1e6),
        *(result.timings.get("stall", result.seconds), result.seconds),
    )


class Job(ABC):
    """Exactly one of ``run`` and ``abandon`` is called, possibly on another thread."""

    parts: list[Part] | WholeParts
    """All that the save will read from live tensors. Everything else has been copied already."""

    def is_quick(self) -> bool:
        """Whether writing the live tensors takes about as long as a snapshot would."""
        return False

    def try_run(self, parts: Sequence[Part]) -> SaveResult | None:
        """``run``, but it may give up and return ``None``. A slower ``run`` must then follow."""
        return self.run(parts)

    def settle(self, defer: Callable[[Part], bool] | None) -> None:  # noqa: B027
        """Before a snapshot: mark those of ``parts`` that it need not copy."""

    @abstractmethod
    def run(self, parts: Sequence[Part]) -> SaveResult:
        """Write and commit. ``parts`` is ``self.parts``, or a snapshot of them in the same order.

        A snapshot of a part is a flat tensor of just its bytes, with ``start`` equal to 0.
        """

    @abstractmethod
    def abandon(self, error: BaseException) -> None:
        """Give up before ``run``, and tell the other ranks why."""
