"""Decides which pass over a loader a resume goes on with, if any.

A pass is one iterator over the loader. The training loop's pass goes on after a resume. One that
was left early with no optimizer step in it, such as an evaluation or a sample batch, does not.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptfast.errors import UnsupportedTypeError


class Fetch(NamedTuple):
    """The generators and the ``StatefulDataLoader`` just before a fetch, and the batch it gave."""

    generators: Any
    snapshot: Any
    batch: Any


@dataclass(eq=False)
class Pass:
    """One iteration over a loader, from ``iter(loader)`` until it ends or is abandoned."""

    opening: dict[str, Any]
    """What is needed to make the iterator again."""
    recent: collections.deque[Fetch]
    steps: int = 0
    """The optimizer steps that were taken while it was open."""
    fetched: int = 0
    trains: bool = False
    ended: bool = False
    """Whether its last batch has been handed out."""
    iterator: Callable[[], object] = lambda: None
    """A weak reference, which dies when the program leaves the loop."""

    @property
    def is_open(self) -> bool:
        """Whether the program still holds this pass's iterator."""
        return self.iterator() is not None


class Passes:
    """The passes over one loader that may still matter, and what earlier ones have shown."""

    def __init__(self, trains: bool = False, limit: int = 0, samples: bool = False) -> None:
        self.trains = trains
        """Whether the program has trained on this loader."""
        self.limit = limit
        """The steps after which the program last left a pass and then trained on a new one."""
        self.samples = samples
        """Whether the program takes sample batches between epochs."""
        self.latest: Pass | None = None
        self._passes: list[Pass] = []

    @property
    def is_training(self) -> bool:
        """Whether a pass with optimizer steps is open and has batches left."""
        return any(each.is_open and each.trains and not each.ended for each in self._passes)

    @property
    def since_step(self) -> Pass | None:
        """The latest pass, unless it was left before the last optimizer step."""
        return self.latest if self.latest in self._passes else None

    def history(self) -> dict[str, Any]:
        """Return what earlier passes have shown, as keyword arguments for a new ``Passes``."""
        return {"trains": self.trains, "limit": self.limit, "samples": self.samples}

    def add(self, new: Pass) -> None:
        """Record a new pass, and forget abandoned ones that nothing was trained on."""
        self._passes = [each for each in self._passes if each.is_open or each.trains] + [new]
        self.latest = new

    def record_fetch(self, fetching: Pass) -> None:
        """Count a pass as training if it fetches again after it was dismissed as a sample."""
        if fetching.is_open and fetching not in self._passes:  # It was taken for a sample.
            fetching.steps, fetching.trains = fetching.steps + 1, True
            self._passes.insert(0, fetching)

    def record_step(self) -> None:
        """Count an optimizer step for the newest open pass, and forget those that were left."""
        if not (is_open := [each for each in self._passes if each.is_open]):
            self._passes = []
            return
        *older, newest = is_open
        for each in self._passes:
            if each.steps and not (each.is_open or each.ended):
                self.limit = each.steps
        newest.steps += 1
        newest.trains = self.trains = True
        self._passes = [each for each in older if each.steps and not each.ended] + [newest]

    def current(self, epoch: int, accumulates: bool) -> Pass | None:
        """Return the pass that a resume should continue, or ``None`` if it should start a new one.

        Args:
            epoch: The loader's number for its next pass.
            accumulates: Whether batches of this loader are waiting for their optimizer step.
        """
        is_open = [each for each in self._passes if each.is_open]
        stepped = [each for each in is_open if each.steps]
        if len(stepped) > 1:
            raise UnsupportedTypeError(
                "Two iterators over one prepared loader are in use, and only one can be resumed. "
                "Delete the one that you no longer need, or prepare a second loader for it."
            )
        if is_open:
            found = (stepped or is_open)[-1]
            found.trains = self.trains = True
            return found
        for left in reversed(self._passes):
            if left.trains or accumulates:
                restarts = left.opening["epoch"] != epoch or 0 < self.limit == left.steps
                return None if restarts else left
        return None
