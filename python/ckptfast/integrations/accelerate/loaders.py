"""Saves where a loader that Accelerate has prepared is, and takes it back there exactly.

A prepared loader fetches ahead of the training loop, and keeps no count of its batches. So a
stand-in between it and its ``DataLoader`` notes the random generators at the start of each epoch
and before each fetch. A resume starts the epoch with the same generators, and passes over the
batches that were used. It skips most of them if the loader is a ``StatefulDataLoader``.
"""

from __future__ import annotations

import collections
import itertools
import random
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import data_loader
from torch.utils.data import IterableDataset

from ckptfast.errors import StateMismatchError
from ckptfast.format.container import digest
from ckptfast.integrations.accelerate import compat
from ckptfast.markers import PerRank

_LIBRARIES = "accelerate", "torch", "torchdata"
"""The order of their samplers depends only on the epoch and on generators that are saved."""


class _Fetch(NamedTuple):
    """The generators and the ``StatefulDataLoader`` just before a fetch, and the batch it gave."""

    generators: Any
    snapshot: Any
    batch: Any


@dataclass
class _Epoch:
    number: int
    opening: dict[str, Any]
    """What is needed to make the epoch's iterator again."""
    recent: collections.deque[_Fetch]
    fetched: int = 0


class _StandIn:
    """The ``base_dataloader`` of a prepared loader. It passes on everything but iteration."""

    def __init__(self, base: Any, state: LoaderState) -> None:
        self._ckptfast_base, self._ckptfast_state = base, state

    def __getattr__(self, name: str) -> Any:
        if name == "worker_init_fn":
            # Only skip_first_batches asks for this, to make a loader that finishes the epoch in
            # this one's place. The saved position must then not shorten the next epoch as well.
            self._ckptfast_state.forget_position()
        return getattr(self._ckptfast_base, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A prepared loader passes for an instance of its base's class."""
        return type(self._ckptfast_base)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ckptfast_base.__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._ckptfast_base)

    def __iter__(self) -> Iterator[Any]:
        return self._ckptfast_state.iterate()


class LoaderState:
    """Its ``order`` is equal on all ranks. It has a ``position`` only where each rank needs one."""

    @staticmethod
    def of(loader: Any) -> LoaderState:
        dispatches = isinstance(loader, data_loader.DataLoaderDispatcher)
        compat.check_loader(loader, dispatches)
        if type(base := loader.base_dataloader) is not _StandIn:
            base = loader.base_dataloader = _StandIn(base, LoaderState(loader, dispatches))
        return base._ckptfast_state

    def __init__(self, loader: Any, dispatches: bool) -> None:
        self._loader: Any = weakref.proxy(loader)  # A cycle would keep its workers alive.
        self._base, self._dispatches = loader.base_dataloader, dispatches
        self._epoch: _Epoch | None = None
        self._position: dict[str, Any] | None = None  # Restored, and not yet used.
        self._has_iterated = self._skips_first = False
        # A dispatcher fetches a batch for each rank at once, on rank 0.
        together = dispatches and not (loader.split_batches or loader.submesh_tp)
        self._ahead = loader.state.num_processes if together else 1

        base, samplers = self._base, _samplers(self._base)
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
        self._outlasts_epochs = stateful and any(
            hasattr(each, "state_dict") for each in holders[1:]
        )
        # A snapshot omits the workers' generators. Only a check of the batches would show that.
        self._takes_snapshots = stateful and (self._has_own_order or not base.num_workers)
        if stateful and base.num_workers:
            # Accelerate started the workers before it had given the loader its final sampler.
            base.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        loader, epoch, position = self._loader, self._epoch, self._position
        order = {"epoch": loader.iteration}
        others = list(self._generators)
        if isinstance(self._sampler, data_loader.SeedableRandomSampler):
            order["seed"] = self._sampler.initial_seed
        elif isinstance(self._shuffler, torch.Generator) and self._ahead == 1:
            order["generator"] = self._shuffler.get_state()
            others.remove(self._shuffler)
        if epoch is not None:
            position = {"generators": [generator.get_state() for generator in self._generators]}
            if not loader.end_of_dataloader:
                position |= self._progress(epoch)
            else:
                # At its last batch, the loader has yet to count the epoch that is ending.
                order["epoch"] = max(loader.iteration, epoch.number + 1)
                if self._outlasts_epochs:
                    position["ended"] = loader.state_dict()
                elif all(g is self._base.generator and not self._base.num_workers for g in others):
                    position = None
        return {"order": order} | ({} if position is None else {"position": PerRank(position)})

    def _progress(self, epoch: _Epoch) -> dict[str, Any]:
        used = max(0, epoch.fetched - 1) // self._ahead * self._ahead
        progress = {"opening": epoch.opening, "used": used}
        if used:  # Otherwise it is a rank to which the batches are sent.
            last, *waiting = list(epoch.recent)[used - epoch.fetched - 1 :]
            progress |= {"snapshot": last.snapshot, "before_next": waiting[0].generators}
            progress["next"] = _fingerprint([fetch.batch for fetch in waiting])
        return progress

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        order, position = state["order"], state.get("position")
        position = position.value if isinstance(position, PerRank) else position
        self._loader.set_epoch(order["epoch"])
        if "seed" in order:
            self._sampler.initial_seed = order["seed"]
        if "generator" in order and self._shuffler is not None:
            self._shuffler.set_state(order["generator"].cpu())
        if position is not None and "generators" in position:
            for generator, saved in zip(self._generators, position["generators"], strict=True):
                generator.set_state(saved.cpu())
        if self._loader.use_stateful_dataloader and (position or order["epoch"]):
            self._base.load_state_dict({})  # This drops the iterator that Accelerate has made.
        self._epoch, self._position = None, position

    def forget_position(self) -> None:
        self._position = None

    def iterate(self) -> Iterator[Any]:
        """Start an epoch, or go on with the one that was restored."""
        loader, base, position = self._loader, self._base, self._position or {}
        if self._skips_first:
            loader.skip_batches, self._skips_first = 0, False
        reuses_workers = base.persistent_workers and (self._has_iterated or loader.iteration > 0)
        reuses_workers = position.get("opening", {}).get("reuses_workers", reuses_workers)
        now = self._random_state()
        if "ended" in position or (reuses_workers and not self._has_iterated):
            if "ended" in position:
                base.load_state_dict(position["ended"])
            iter(base)  # It stands for the iterator of the epoch before.
            loader.set_epoch(loader.iteration)
            self._set_random_state(now)
        elif position and "generators" not in position:  # Release 0.2 saved only a snapshot.
            base.load_state_dict(position)
            self._takes_snapshots = True
        self._has_iterated = True
        if "used" in position:
            batches = self._resume(position)
            self._set_random_state(now)
        else:
            iterator = iter(base)
            opening = {
                "before": now,
                "after": self._random_state(),
                "reuses_workers": reuses_workers,
            }
            batches = self._read(iterator, opening)
        self._position = None
        return batches

    def _read(self, iterator: Iterator[Any], opening: Any, fetched: int = 0) -> Iterator[Any]:
        recent = collections.deque[_Fetch](maxlen=self._ahead + 1)
        epoch = self._epoch = _Epoch(self._loader.iteration, opening, recent, fetched)

        def batches() -> Iterator[Any]:
            while True:
                generators = self._random_state()
                snapshot = self._base.state_dict() if self._takes_snapshots else None
                try:
                    batch = next(iterator)
                except StopIteration:
                    return
                recent.append(_Fetch(generators, snapshot, batch if self._has_own_order else None))
                epoch.fetched += 1
                yield batch

        return batches()

    def _reopen(self, opening: Mapping[str, Any], fetched: int = 0) -> Iterator[Any]:
        self._loader.set_epoch(self._loader.iteration)  # A sampler may have gone on to the next.
        self._set_random_state(opening["before"])
        iterator = iter(self._base)
        self._set_random_state(opening["after"])
        return self._read(iterator, opening, fetched)

    def _resume(self, position: Mapping[str, Any]) -> Iterator[Any]:
        used, opening = position["used"], position["opening"]
        if self._dispatches:
            # A dispatcher fills up its last batch from its first, so it gets that and skips it.
            self._loader.skip_batches, self._skips_first = 1, True
        if not used:
            return self._reopen(opening)
        usable = position["snapshot"] is not None and self._loader.use_stateful_dataloader
        for snapshot in [position["snapshot"]] * usable + [None]:
            first: list[Any] = []
            if snapshot is None or self._dispatches:
                batches = self._reopen(opening)
                first += itertools.islice(batches, self._ahead * self._dispatches)
            if snapshot is not None:
                # It is from one batch earlier. That fetch makes the sampler shuffle as it did then.
                self._base.load_state_dict(snapshot)
                batches = self._reopen(opening, used - 1)
            left = used - len(first) if snapshot is None else 1
            collections.deque(itertools.islice(batches, left), maxlen=0)
            self._set_random_state(position["before_next"])
            waiting = list(itertools.islice(batches, self._ahead))
            checked = waiting if self._has_own_order else [None] * len(waiting)
            if _fingerprint(checked) == position["next"]:
                return itertools.chain(first, waiting, batches)
        self._epoch = None
        raise StateMismatchError(
            f"The loader cannot go on after batch {used} of its epoch: it now gives other data "
            "there than when it was saved. Its data has changed, or its order depends on random "
            "numbers that were not saved. Seed them from the epoch, or pass "
            'exclude="loaders/*/position" to resume, which starts the epoch again.'
        )

    def _random_state(self) -> list[Any]:
        generators = torch.default_generator, *self._generators
        return [random.getstate(), np.random.get_state(), *(g.get_state() for g in generators)]

    def _set_random_state(self, state: list[Any]) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])
        generators = torch.default_generator, *self._generators
        for generator, saved in zip(generators, state[2:], strict=True):
            generator.set_state(saved.cpu())


def _samplers(holder: Any) -> list[Any]:
    """The samplers and batch samplers of a loader, and those that they wrap."""
    inner = [getattr(holder, name, None) for name in ("sampler", "batch_sampler")]
    return [each for one in inner if one is not None for each in (one, *_samplers(one))]


def _fingerprint(value: Any) -> bytes:
    """A digest of the tensors, arrays and plain values in a batch."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return digest(b"".join(map(_fingerprint, value)))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return digest(value.tobytes())
    return digest(repr(value if isinstance(value, str | bytes | int | float) else None).encode())
