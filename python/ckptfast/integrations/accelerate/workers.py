"""Saves and restores the random generators of a loader's persistent workers.

Such workers are seeded once, so their generators at the start of an epoch depend on all earlier
epochs. Each worker therefore sends the states of its generators along with every batch.
"""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ckptfast.integrations.accelerate import compat

_UNUSED = ""
"""In place of a worker's state: it has loaded nothing. ``None`` is a state that is not known."""
_KINDS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_DEPTH, _WIDTH = 6, 64


class _ReportedBatch(NamedTuple):
    """A batch, with its worker's number and random state before and after loading it."""

    batch: Any
    worker: int
    before: str
    after: str


class Workers:
    """Tracks, in the main process, the random state of each persistent worker of ``loader``."""

    def __init__(self, loader: Any) -> None:
        self._loader: DataLoader[Any] = loader
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._seed: torch.Tensor | None = None  # The generator from which their seeds were drawn.
        self._latest: list[str | None] = []
        self._reported: set[int] = set()
        self.at_start: list[str | None] = []
        """Each worker's state at the start of the latest pass."""
        self.uses_random = False
        """Whether they have been seen to use random numbers."""

    def start(self, saved: Mapping[str, Any] | None = None) -> Iterator[Any]:
        """Start the workers and return the iterator.

        ``saved`` gives their states for the next pass.
        """
        loader, count = self._loader, self._loader.num_workers
        source = loader.generator or torch.default_generator
        if saved:
            source.set_state(saved["seed"].cpu())
        states = list(saved["states"]) if saved else []
        self._seed, self.uses_random = source.get_state(), bool(states)
        self._latest = states or [_UNUSED] * count
        self.at_start, self._reported = list(self._latest), set()
        # A new iterator at once gives each worker this many batches to load.
        ahead = count * (loader.prefetch_factor or 0)
        ahead = ahead if self._is_stream or not states else min(ahead, len(loader))
        discarded = [len(range(number, ahead, count)) for number in range(count)]
        own = loader.worker_init_fn, loader.collate_fn
        reporter = _ReportingCollate(*own, list(states), discarded)
        loader.worker_init_fn, loader.collate_fn = reporter.start, reporter
        try:
            return iter(loader)
        finally:
            loader.worker_init_fn, loader.collate_fn = own

    def iterate(self, ended: bool) -> Iterator[Any]:
        """Return the iterator of a new pass. ``ended`` says that the last was read to its end."""
        if not compat.has_iterator(self._loader):
            return self.start()
        self._latest = self.at_end(ended)
        self.at_start, self._reported = list(self._latest), set()
        return iter(self._loader)

    def at_end(self, ended: bool) -> list[str | None]:
        """Return each worker's random state after the latest pass, or ``None`` where it is unknown.

        Workers load ahead of a pass that is abandoned, and a stream runs on after its last batch.
        """
        is_known = not self._reported or (ended and not self._is_stream)
        return list(self._latest) if is_known else [None] * len(self._latest)

    def batch_of(self, item: _ReportedBatch) -> Any:
        """Record the random state that a worker sent with a batch, and return the batch alone."""
        if item.worker not in self._reported:
            self._reported.add(item.worker)
            self.at_start[item.worker] = item.before
        self._latest[item.worker] = item.after
        self.uses_random |= item.before != item.after
        return item.batch

    def saved(self, states: list[str | None]) -> dict[str, Any] | None:
        """Return the seed and states to save for ``start``, or ``None`` if they cannot matter.

        A stream may take its order from the workers' seed even if they draw no random numbers.
        """
        if self._seed is None or not (self.uses_random or self._is_stream):
            return None
        return {"seed": self._seed, "states": list(states) if self.uses_random else []}


@dataclass
class _ReportingCollate:
    """A worker's ``collate_fn``, which attaches the worker's random state to each batch.

    After a resume it undoes the draws of the first batches, which the main process discards.
    """

    initialise: Callable[[int], object] | None
    collate: Callable[[Any], Any]
    saved: list[str | None]
    discarded: list[int]

    def start(self, worker: int) -> None:
        """Run the user's ``worker_init_fn``, then find and restore the worker's generators."""
        if self.initialise is not None:
            self.initialise(worker)
        dataset = getattr(get_worker_info(), "dataset", None)
        found = dict.fromkeys(_generators_in([dataset, self.collate], _DEPTH, set()))
        self._generators = [random, np.random, torch.default_generator, *found]
        self._worker, self._state = worker, self._read()
        if self.saved:
            self._write(self.saved[worker] or self._state)

    def __call__(self, samples: Any) -> _ReportedBatch:
        batch, before = self.collate(samples), self._state
        if self.saved and self.discarded[self._worker]:
            self.discarded[self._worker] -= 1
            self._write(before)
        self._state = self._read()
        return _ReportedBatch(batch, self._worker, before, self._state)

    def _read(self) -> str:
        """Return the states of all of this worker's generators as JSON text."""
        states = [_state_of(generator) for generator in self._generators]
        return json.dumps(states, default=lambda array: array.tolist())

    def _write(self, text: str) -> None:
        """Set all of this worker's generators from the JSON text that ``_read`` gave."""
        self._state = text
        for generator, state in zip(self._generators, json.loads(text), strict=False):
            _set_state(generator, state)


def _generators_in(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yield the generators that a data set or its transforms keep in attributes and short lists."""
    if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom):
        yield value
    elif depth and id(value) not in seen and not isinstance(value, ModuleType | type):
        seen.add(id(value))
        inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        if len(inner) <= _WIDTH:
            for each in inner.values() if isinstance(inner, dict) else inner:
                yield from _generators_in(each, depth - 1, seen)


def _state_of(generator: Any) -> Any:
    """Return the state of a Python, NumPy or torch generator, in a form that suits JSON."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> None:
    """Give a Python, NumPy or torch generator the state that ``_state_of`` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)
