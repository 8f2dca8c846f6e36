"""Saves the position of a loader that Accelerate has prepared, and resumes it exactly.

It decides which pass over the loader a checkpoint is in, and which passes a resume must undo.
``replay.py`` reads the batches, and brings the loader back to a saved one.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import data_loader
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckptfast.errors import StateMismatchError
from ckptfast.integrations.accelerate import compat
from ckptfast.integrations.accelerate.passes import Pass, Passes
from ckptfast.integrations.accelerate.proxy import LoaderProxy, fingerprint
from ckptfast.integrations.accelerate.replay import ReplayableLoader
from ckptfast.markers import PerRank

_STATES: weakref.WeakSet[LoaderState] = weakref.WeakSet()
"""The trackers of all prepared loaders that still exist."""
_CLOCK = itertools.count()


class LoaderState(ReplayableLoader):
    """Tracks one prepared loader, and saves and restores its place in the data.

    The saved ``order`` is equal on all ranks. There is a ``position`` only if each rank needs one.
    """

    sampled_each_epoch = False
    """Set it if the program takes a sample batch from this loader before each epoch."""

    @staticmethod
    def of(loader: Any, number: int) -> LoaderState:
        """Return the tracker of a prepared loader, installing it on first use."""
        dispatches = isinstance(loader, data_loader.DataLoaderDispatcher)
        compat.check_loader(loader, dispatches)
        if type(base := loader.base_dataloader) is not LoaderProxy:
            base = loader.base_dataloader = LoaderProxy(
                base, LoaderState(loader, dispatches, number)
            )
        state: LoaderState = base._ckptfast_state
        return state

    def __init__(self, loader: Any, dispatches: bool, number: int) -> None:
        super().__init__(loader, dispatches, number)
        self._number = number
        self._error: str | None = None  # Why the last resume has proved to be inexact.
        self._position: dict[str, Any] | None = None  # Restored, and not yet used.
        self._restored: dict[str, Any] | None = None  # Kept until training goes on.
        self._first_pass: tuple[int, list[Any]] | None = None  # Its time and the generators then.
        _STATES.add(self)
        weakref.finalize(loader, _STATES.discard, self)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and shuffling state, and this rank's position if a resume needs it."""
        if self._error:
            raise StateMismatchError(self._error)
        loader, passes, position = self._loader, self._passes, self._position
        self._record_end()
        may_train = passes.trains or not any(each._passes.trains for each in list(_STATES))
        epoch = passes.current(
            loader.iteration, may_train and not loader.gradient_state.sync_gradients
        )
        if epoch is not None:
            _forget_restored()
        elif self._restored is not None and passes.trains and self._only_partial_passes():
            position = self._restored["position"]
            return {"order": self._restored["order"]} | _per_rank(position)
        order = {"epoch": loader.iteration, "started": self._started} | passes.history()
        others = list(self._generators)
        if isinstance(self._sampler, data_loader.SeedableRandomSampler):
            order["seed"] = self._sampler.initial_seed
        elif isinstance(self._shuffler, torch.Generator) and self._ahead == 1:
            order["generator"] = self._shuffler.get_state()
            others.remove(self._shuffler)
        if passes.latest is None:
            return {"order": order} | _per_rank(position)
        position = {"generators": [generator.get_state() for generator in self._generators]}
        ended, workers = passes.latest.ended, self._workers
        if workers and (saved := workers.saved(workers.at_end(ended))):
            position["workers"] = saved
        if self._has_state_across_epochs:
            position["ended" if ended else "left"] = loader.state_dict()
        if epoch is not None and not epoch.ended:
            # The resumed program may say with set_epoch that this epoch is over.
            over = {"epoch": loader.iteration, "if_over": position}
            position = {"generators": position["generators"]} | self._position_in_epoch(epoch)
            return {"order": order} | _per_rank(position | over)
        if epoch is not None:  # At its last batch, the loader has yet to count the epoch.
            order["epoch"] = loader.iteration + 1
        only_seeds = all(g is self._base.generator and not self._base.num_workers for g in others)
        return {"order": order} | _per_rank(None if len(position) == 1 and only_seeds else position)

    def _position_in_epoch(self, epoch: Pass) -> dict[str, Any]:
        """Return what is needed to resume an open pass at the batch after the last one used."""
        used = max(0, epoch.fetched - 1) // self._ahead * self._ahead
        progress = {"opening": epoch.opening, "used": used, "steps": epoch.steps}
        progress["was_left"] = not epoch.is_open
        if self._workers and epoch.opening["reuses_workers"]:
            progress["workers"] = self._workers.saved(self._workers.at_start)
        if used:  # Otherwise it is a rank to which the batches are sent.
            last, *waiting = list(epoch.recent)[used - epoch.fetched - 1 :]
            progress |= {"snapshot": last.snapshot, "before_next": waiting[0].generators}
            progress["next"] = fingerprint([fetch.batch for fetch in waiting])
        return progress

    def _record_end(self) -> None:
        """Mark the latest pass as ended if Accelerate has handed out its last batch."""
        if (latest := self._passes.latest) is not None:
            latest.ended |= self._loader.end_of_dataloader

    def _record_step(self) -> None:
        """Count an optimizer step, after which the restored state is no longer kept.

        Raise if the program has now shown that its resume was not exact.
        """
        self._restored = None
        self._record_end()
        is_later, has_stepped = self._passes.trains, self._passes.has_stepped
        if self._passes.record_step() and is_later:
            for each in list(_STATES):
                each._passes.samples = bool(each._passes.samples)
                if has_stepped:  # This job has seen all that comes between two epochs.
                    each._check_undone_sample()
        if self._passes.ran_too_long:
            self._passes.ran_too_long = False
            self._error = (
                "This program cuts its epochs short, but its resume went on with the saved epoch "
                "for longer than an unbroken run would have. Call loader.set_epoch(epoch) before "
                "each epoch, count an epoch's steps from the saved step, and resume from a "
                "checkpoint that was saved before that resume. To go on from a later one all the "
                "same, or with epochs of another length, also pass "
                f'exclude="loaders/{self._number}/order/cuts".'
            )
            raise StateMismatchError(self._error)

    def _check_undone_sample(self) -> None:
        """Raise if a resume undid a sample that has now proved to come before each epoch."""
        undid, self._passes.undid_sample = self._passes.undid_sample, False
        if undid and self._passes.samples:
            self._error = (
                "This program takes a sample batch before each epoch, but its resume after the "
                "first epoch undid one as a start-up sample, so it has differed from an unbroken "
                f'run since. Set state["loaders"][{self._number}].sampled_each_epoch = True, take '
                "any start-up sample before you call resume, and resume from the first epoch's "
                "checkpoint again. To go on from a later one all the same, also pass "
                f'exclude="loaders/{self._number}/order/undid_sample".'
            )
            raise StateMismatchError(self._error)

    def _only_partial_passes(self) -> bool:
        """Return whether there has been a pass since the restore, and none has reached its end."""
        epoch = self._restored and self._restored["order"]["epoch"]
        return self._passes.latest is not None and self._loader.iteration == epoch

    # Restoring

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the epoch and the generators, and keep the position for the next iteration."""
        position = state.get("position")
        self._restore(state["order"], position.value if isinstance(position, PerRank) else position)
        self._error = None

    def _check_workers(self, position: Mapping[str, Any]) -> None:
        """Raise if a position lacks the state of persistent workers."""
        if None in (position.get("workers") or {}).get("states", ()):
            raise StateMismatchError(
                "The persistent workers of this loader use random numbers, and their generators "
                "were not known at the save: the loader had just been left early, or is a stream "
                "between two epochs. Resume from another step, or " + self._remedy
            )

    def _restore(self, order: Mapping[str, Any], position: dict[str, Any] | None) -> None:
        """Bring the loader to the saved ``order``, and keep ``position``."""
        self._check_workers(position or {})
        self._loader.set_epoch(order["epoch"])
        if "seed" in order:
            self._sampler.initial_seed = order["seed"]
        if "generator" in order and self._shuffler is not None:
            self._shuffler.set_state(order["generator"].cpu())
        if position is not None and "generators" in position:
            for generator, saved in zip(self._generators, position["generators"], strict=True):
                generator.set_state(saved.cpu())
        self._started = order.get("started", order["epoch"] > 0)
        is_in_first = position is not None and position.get("opening", {}).get("prepared")
        if self._workers or ((position or self._started) and not is_in_first):
            self._drop_iterator()
        self._passes = Passes(order)
        self._position, self._first_pass = position, None
        self._restored = {"order": order, "position": position}

    def forget_position(self) -> None:
        """Discard a restored position, so that the next pass starts at its first batch."""
        self._position = self._restored = None

    def _undo_extra_passes(self) -> None:
        """Undo the passes that a resumed program has made on its way back to the training loop.

        The unbroken run made them before the save. Between two epochs, though, an evaluation may
        be due, and so may a sample batch if the program takes one for each epoch. Until a
        second epoch has shown that, a sample counts as one that is taken only at start-up.
        """
        if self._restored is None or not self._passes.trains:
            return
        if self._passes.latest is not None and not self._only_partial_passes():
            _forget_restored()
            return
        in_epoch = "used" in (self._restored["position"] or ())
        undone = []
        for each in list(_STATES):
            latest = each._passes.latest
            if each._restored and each._first_pass and latest:
                if latest.is_open and each is not self:
                    continue
                repeats = each.sampled_each_epoch or each._restored["order"].get("samples")
                if in_epoch or (each._is_sample(latest) and not repeats):
                    in_doubt = not in_epoch and repeats is None
                    matters = in_doubt and each._has_advanced(each._first_pass[1])
                    undone.append((each._first_pass, each, each._restored, matters))
        for (_, generators), each, restored, matters in sorted(undone, key=lambda row: -row[0][0]):
            each._set_random_state(generators)
            order = restored["order"] | ({"undid_sample": True} if matters else {})
            each._restore(order, restored["position"])

    def _has_advanced(self, generators: list[Any]) -> bool:
        """Return whether the passes since ``generators`` were read may affect what follows."""
        if self._has_own_order or (self._workers and self._workers.uses_random):
            return True
        return fingerprint(generators) != fingerprint(self._random_state())

    def _is_sample(self, epoch: Pass) -> bool:
        """Return whether a pass only peeked at the first batches, with no training on them."""
        was_left = self._loader.iteration == epoch.opening["epoch"]
        return was_left and not epoch.trains and (self._rank0_fetches or epoch.fetched <= 2)

    def _record_samples(self) -> None:
        """As a later epoch starts, record which loaders were peeked at since the last step."""
        if self._passes.trains and not self._passes.is_training:
            for each in list(_STATES):
                last = each._passes.since_step
                if last is not None and each._is_sample(last):
                    each._passes.samples = True

    # Iterating

    def iterate(self) -> Iterator[Any]:
        """Return the batches of a new pass, or the remaining batches of a restored one."""
        self._undo_extra_passes()
        self._record_samples()
        position = self._position or {}
        if self._passes.is_over(position, self._loader.iteration):
            self._check_workers(position := position["if_over"])
            self._drop_iterator()
        now = self._random_state()
        epoch, batches = self._open_pass(position, now)
        self._first_pass = self._first_pass or (next(_CLOCK), now)
        self._position = None
        handed_out = (batch for batch in batches)
        epoch.iterator = weakref.ref(handed_out)
        self._passes.add(epoch)
        return handed_out


def _forget_restored() -> None:
    """Drop every loader's restored state: training has gone on, so no pass is undone any more."""
    for state in list(_STATES):
        state._restored = None


def _after_step(*_: Any) -> None:
    """Tell every tracked loader of an optimizer step. It is a global optimizer hook."""
    if torch.compiler.is_compiling():  # This would break the graph of a compiled step.
        return
    for state in list(_STATES):
        state._record_step()


register_optimizer_step_post_hook(_after_step)


def _per_rank(position: Any) -> dict[str, Any]:
    """Return a dict with ``position`` as a ``PerRank`` value, or an empty one for ``None``."""
    return {} if position is None else {"position": PerRank(position)}
