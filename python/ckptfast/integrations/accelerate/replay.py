"""Reads a loader that Accelerate has prepared, and replays a pass over it up to a saved batch.

A prepared loader fetches ahead of the training loop, and keeps no count of its batches. So a proxy
between it and its ``DataLoader`` records the random generators at the start of each epoch and
before each fetch. A resume starts the epoch with the same generators, and discards the batches that
were used. It need not load most of them if the loader is a ``StatefulDataLoader``.
"""

from __future__ import annotations

import collections
import itertools
import random
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import data_loader
from torch.utils.data import IterableDataset

from ckptfast.errors import StateMismatchError
from ckptfast.integrations.accelerate import compat
from ckptfast.integrations.accelerate.passes import Fetch, Pass, Passes
from ckptfast.integrations.accelerate.proxy import fingerprint, samplers_of
from ckptfast.integrations.accelerate.workers import Workers

_LIBRARIES = "accelerate", "torch", "torchdata"
"""The order of their samplers depends only on the epoch and on generators that are saved."""


class ReplayableLoader:
    """Fetches from the ``DataLoader`` inside a prepared loader, recording what a replay needs."""

    def __init__(self, loader: Any, dispatches: bool, number: int) -> None:
        self._remedy = f'pass exclude="loaders/{number}/position" to start its epoch again.'
        self._loader: Any = weakref.proxy(loader)  # A cycle would keep its workers alive.
        self._base, self._dispatches = loader.base_dataloader, dispatches
        self._passes = Passes({})
        self._skips_first = False
        self._rank0_fetches = dispatches and loader.state.num_processes > 1
        # A dispatcher fetches a batch for each rank at once, on rank 0.
        together = dispatches and not (loader.split_batches or loader.submesh_tp)
        self._ahead = loader.state.num_processes if together else 1

        base, samplers = self._base, samplers_of(self._base)
        self._sampler = data_loader.get_sampler(loader)
        seeded = data_loader.SeedableRandomSampler
        holders = [base, base.dataset, *(each for each in samplers if not isinstance(each, seeded))]
        # On several ranks, only this attribute leads to the generator of a sharded stream.
        shared = getattr(loader, "synchronized_generator", None)
        found = [shared, *(getattr(holder, "generator", None) for holder in holders)]
        self._generators = [g for g in dict.fromkeys(found) if isinstance(g, torch.Generator)]
        self._shuffler = shared or getattr(self._sampler, "generator", None)
        self._has_own_order = isinstance(base.dataset, IterableDataset) or any(
            type(sampler).__module__.partition(".")[0] not in _LIBRARIES for sampler in samplers
        )
        stateful = loader.use_stateful_dataloader
        stream = base.dataset
        if isinstance(stream, data_loader.IterableDatasetShard):
            stream = stream.dataset
        self._hub_stream = stream if compat.is_hub_stream(stream) else None
        self._has_state_across_epochs = stateful and any(
            hasattr(each, "state_dict") and each is not self._hub_stream for each in holders[1:]
        )
        # A snapshot omits the workers' generators. Only a check of the batches would show that.
        self._takes_snapshots = (
            stateful
            and (self._has_own_order or not base.num_workers)
            and not (self._hub_stream is not None and compat.has_shuffle_buffer(stream))
        )
        self._workers = Workers(base) if base.persistent_workers else None
        self._started = not stateful and compat.has_iterator(base)
        # prepare has started a stateful loader's workers, with random numbers that are gone now.
        # A resumed program has the same ones only if it sets a seed. torch's own has 64 bits.
        is_seeded = (base.generator or torch.default_generator).initial_seed() < 2**32
        self._has_prepared = bool(stateful and base.num_workers and is_seeded and not self._workers)
        if base.num_workers and not self._has_prepared:
            self._drop_iterator()

    def _open_pass(self, position: Mapping[str, Any], now: list[Any]) -> tuple[Pass, Iterator[Any]]:
        """Begin a new pass, or go on with the one that ``position`` is in. Return its batches too.

        ``now`` is the present state of the random generators, which a replay must leave as it is.
        """
        loader, base = self._loader, self._base
        if self._skips_first:
            loader.skip_batches, self._skips_first = 0, False
        if "used" in position:
            opening = {"epoch": loader.iteration} | position["opening"]
            steps = position.get("steps", 0)
            epoch = Pass(opening, collections.deque(maxlen=self._ahead + 1), steps, steps)
            epoch.was_left = position.get("was_left", False)
            batches = self._resume(position, epoch)
            self._set_random_state(now)
        else:
            if position and "generators" not in position:  # Release 0.2 saved only a snapshot.
                base.load_state_dict(position)
                self._takes_snapshots = True
            elif self._started and not compat.has_iterator(base):
                self._replay_earlier_pass(position)
                self._set_random_state(now)
            opening = {"epoch": loader.iteration, "before": now, "prepared": self._has_prepared}
            opening["reuses_workers"] = self._started and self._workers is not None
            epoch = Pass(opening, collections.deque(maxlen=self._ahead + 1))
            batches = self._read(self._iterator(), epoch)
            opening["after"] = self._random_state()
        self._started, self._has_prepared = True, False
        return epoch, batches

    def _drop_iterator(self) -> None:
        """Discard the loader's cached iterator and workers, so the next pass makes new ones."""
        self._has_prepared = False
        if self._loader.use_stateful_dataloader:
            self._base.load_state_dict({})
        else:
            compat.set_iterator(self._base, None)

    def _iterator(self) -> Iterator[Any]:
        """Return a new iterator over the real loader, tracking any persistent workers."""
        latest = self._passes.latest
        return (
            self._workers.iterate(not latest or latest.ended) if self._workers else iter(self._base)
        )

    def _replay_earlier_pass(self, position: Mapping[str, Any]) -> None:
        """Bring the loader to the state in which the passes before the save had left it.

        That starts persistent workers, and gives a data set or sampler the state that it keeps.
        """
        snapshot = position.get("ended", position.get("left"))
        if snapshot is not None:
            self._base.load_state_dict(snapshot)
        elif self._workers is None:
            return
        iterator = (
            self._workers.start(position.get("workers")) if self._workers else iter(self._base)
        )
        if "left" in position:  # That snapshot is from before the last fetch.
            next(iterator, None)
        self._loader.set_epoch(self._loader.iteration)

    def _read(self, iterator: Any, epoch: Pass) -> Iterator[Any]:
        """Yield an iterator's batches, recording the random and loader state before each."""
        is_checked = self._has_own_order or self._workers or epoch.opening.get("prepared")
        while True:
            self._passes.record_fetch(epoch)
            generators = self._random_state()
            snapshot = iterator.state_dict() if self._takes_snapshots else None
            try:
                batch = next(iterator)
            except StopIteration:
                epoch.ended |= not self._rank0_fetches
                return
            batch = self._workers.batch_of(batch) if self._workers else batch
            epoch.recent.append(Fetch(generators, snapshot, batch if is_checked else None))
            epoch.fetched += 1
            yield batch

    def _reopen(self, position: Mapping[str, Any], epoch: Pass, snapshot: Any = None) -> Any:
        """Make the iterator of a saved pass again, at its start or at ``snapshot``."""
        loader, opening, number = self._loader, epoch.opening, self._loader.iteration
        if snapshot is not None:
            self._base.load_state_dict(snapshot)
        elif self._workers:
            self._drop_iterator()
            if opening["reuses_workers"]:
                self._replay_earlier_pass(position)
        loader.set_epoch(opening["epoch"])  # A sampler may have gone on to the next.
        loader.iteration = number
        self._set_random_state(opening["before"])
        iterator = self._iterator()
        self._set_random_state(opening["after"])
        return iterator

    def _resume(self, position: Mapping[str, Any], epoch: Pass) -> Iterator[Any]:
        """Return the remaining batches of a saved pass.

        Raise if the loader now gives other data.
        """
        used, is_prepared = position["used"], self._has_prepared
        if self._dispatches:
            # A dispatcher fills up its last batch from its first, so it gets that and skips it.
            self._loader.skip_batches, self._skips_first = 1, True
        if not used:
            return self._read(self._reopen(position, epoch), epoch)
        snapshot = position["snapshot"] if self._loader.use_stateful_dataloader else None
        if (position.get("workers") or {}).get("states"):
            snapshot = None
        first: list[Any] = []
        if snapshot is None or self._dispatches or is_prepared:
            iterator = self._reopen(position, epoch)
            first += itertools.islice(self._read(iterator, epoch), self._ahead * self._dispatches)
        passed = len(first)
        if snapshot is not None:
            # It is from one batch earlier. That fetch makes the sampler shuffle as it did then.
            rest = self._skip_used_batches(
                self._reopen(position, epoch, snapshot), used - 1, position, epoch
            )
            if self._hub_stream is not None:  # It would start each pass of this epoch there.
                self._hub_stream.load_state_dict({})
            if rest is not None:
                return itertools.chain(first, rest)
            if is_prepared:  # Only prepare can make this iterator.
                compat.set_iterator(self._base, iterator)
            else:
                iterator, passed = self._reopen(position, epoch), 0
        if (rest := self._skip_used_batches(iterator, passed, position, epoch)) is not None:
            return itertools.chain(first, rest)
        raise StateMismatchError(
            f"The loader cannot go on after batch {used} of its epoch: it now gives other data "
            "there than when it was saved. Its data has changed, or it depends on random numbers "
            "that were not saved. Seed them from the epoch, and set the same seed as before "
            "ahead of prepare, or " + self._remedy
        )

    def _skip_used_batches(
        self, iterator: Any, passed: int, position: Mapping[str, Any], epoch: Pass
    ) -> Iterator[Any] | None:
        """Discard the used batches, of which ``passed`` are gone already, and return the rest.

        Return ``None`` if the next batch is not the one that the saved run had fetched.
        """
        epoch.fetched, epoch.ended, batches = passed, False, self._read(iterator, epoch)
        collections.deque(itertools.islice(batches, position["used"] - passed), maxlen=0)
        self._set_random_state(position["before_next"])
        waiting = list(itertools.islice(batches, self._ahead))
        found = [fetch.batch for fetch in epoch.recent][-len(waiting) :] if waiting else []
        return itertools.chain(waiting, batches) if fingerprint(found) == position["next"] else None

    def _random_state(self) -> list[Any]:
        """Return the states of the Python, NumPy, torch and loader generators."""
        generators = torch.default_generator, *self._generators
        return [random.getstate(), np.random.get_state(), *(g.get_state() for g in generators)]

    def _set_random_state(self, state: list[Any]) -> None:
        """Restore the generators' states that ``_random_state`` returned."""
        random.setstate(state[0])
        np.random.set_state(state[1])
        generators = torch.default_generator, *self._generators
        for generator, saved in zip(generators, state[2:], strict=True):
            generator.set_state(saved.cpu())
