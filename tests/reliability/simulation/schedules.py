"""Draws a schedule from a seed, plays it, and checks the promises."""

from __future__ import annotations

import functools
import gc
import logging
import random
import warnings
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

import ckptfast
from ckptfast import CheckpointError, CommitUnknownError
from tests.reliability.harness.tally import Tally, require
from tests.reliability.simulation import doubles
from tests.reliability.simulation.world import Fault, World
from tests.support.threaded_ranks import ThreadGroup

TIMEOUT = 1.0
PROGRAMS = ("one path", "changing paths", "Checkpointer")

_KINDS = {
    **{"late": 3, "freeze": 6, "cut off": 3, "store stalls": 2},
    **{"disk": 3, "interrupt": 2, "die": 2, "store dies": 1, "absent": 1},
}
_DELAYS = ("late", "freeze", "cut off", "store stalls")
_FATAL = ("die", "store dies", "absent")
_STEPS = (150, 70)  # About as many as rank 0 and another rank make in two calls.
_STORMY_CALLS = 3  # A fault that has not struck by then never does.
_CALLS_TO_RECOVER = 5


@dataclass(frozen=True)
class Schedule:
    seed: int
    size: int
    program: str
    background: bool
    lockstep: bool
    """Whether the ranks wait for each other between calls, as training makes them."""
    hosted: bool
    faults: tuple[Fault, ...]
    short_of_memory: tuple[int, ...] = ()
    """The ranks that have no room for a snapshot."""

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed)
        size, program = draw.choice([2, 2, 3, 3, 4, 5]), draw.choice(PROGRAMS)
        # To one path, a call that is left out cannot be told from a late one.
        kinds = {k: n for k, n in _KINDS.items() if (k, program) != ("absent", "one path")}
        faults = []
        for kind in draw.choices(list(kinds), list(kinds.values()), k=draw.choice([1, 1, 2, 3])):
            rank = draw.choice([0, draw.randrange(1, size)])
            at = draw.randrange(2 if kind in ("late", "absent") else _STEPS[rank > 0])
            timeouts = draw.choice([draw.uniform(0.2, 3.5), draw.uniform(0.9, 1.5)])
            faults.append(Fault(kind, rank, at, TIMEOUT * timeouts * (kind in _DELAYS)))
        flags = [draw.random() < chance for chance in (0.4, 0.4, 0.3)]
        short = draw.sample(range(size), draw.choice([0, 0, 1, size]))
        return Schedule(seed, size, program, *flags, tuple(faults), tuple(short))


class Play:
    """The ranks save again and again, until a call that began after the faults has committed."""

    def __init__(self, schedule):
        self.schedule = schedule
        self.world = World(schedule.seed, schedule.size, schedule.faults, schedule.hosted)
        self.store, self.disk = doubles.Store(self.world), doubles.Disk(self.world)
        self.outcomes = defaultdict(dict)
        """By call and rank: ``None`` if it returned, and else its error."""
        self._is_made = {}
        self._calm_calls = []

    def run(self):
        with doubles.installed(self.world, self.schedule.short_of_memory), _quiet():
            for rank in self.world.ranks:
                self.world.spawn(rank, functools.partial(self._train, rank))
            self.world.run()
        return self

    def _is_doomed(self):
        return any(fault.kind in _FATAL for fault in self.world.struck)

    def _goes_on(self, call):
        """The first rank to get this far decides for all."""
        world, calm = self.world, self._calm_calls
        if call not in self._is_made:
            if call >= _STORMY_CALLS:
                world.armed.clear()
            enough = 2 if self._is_doomed() else _CALLS_TO_RECOVER
            self._is_made[call] = len(calm) < enough and not self.disk.committed.intersection(calm)
            if self._is_made[call] and not world.armed and world.now >= world.calm_from:
                calm.append(call)
        return self._is_made[call]

    def _train(self, rank):
        world, schedule = self.world, self.schedule
        options = {"group": ThreadGroup(self.store, rank.number, schedule.size), "timeout": TIMEOUT}
        folder, run, started = doubles.Place(self.disk, "/run"), None, {}
        if schedule.program == "Checkpointer":
            run = ckptfast.Checkpointer(folder, keep_last=1, **options)
        while self._goes_on(call := rank.call + 1):
            rank.call = call
            if schedule.lockstep:
                world.wait(lambda: all(r.dead or r.call >= rank.call for r in world.ranks))
            if fault := world.take("late", "absent", reached=call):
                world.pause(fault.seconds)
                if fault.kind == "absent":
                    continue
            state = {"w": torch.tensor([call])}
            path = folder / ("last" if schedule.program == "one path" else str(call))
            try:
                if run:
                    run.save(call, state, blocking=not schedule.background)
                    started[call] = run._outcomes.pending
                elif schedule.background:
                    started[call] = ckptfast.save_async(state, path, **options)
                else:
                    ckptfast.save(state, path, **options)
                self.outcomes[call][rank.number] = None
            except (CheckpointError, KeyboardInterrupt) as error:
                self.outcomes[call][rank.number] = error
        for call, pending in started.items():
            try:
                pending and pending.result()
            except CheckpointError as error:
                self.outcomes[call][rank.number] = error
        if run:
            with suppress(CheckpointError):
                run.close()

    def judge(self):
        """Raise ``Violation``, or say how the schedule ended."""
        world, committed = self.world, self.disk.committed
        require(not world.violations, "; ".join(world.violations))
        errors = []
        for call, by_rank in self.outcomes.items():
            for rank, error in by_rank.items():
                errors += [error] * (error is not None)
                if world.ranks[rank].dead:
                    continue
                if not isinstance(error, CommitUnknownError | KeyboardInterrupt):
                    require(
                        (error is None) == (call in committed),
                        f"call {call} was {'' if call in committed else 'not '}committed, but its "
                        f"outcome on rank {rank} is {error!r}",
                    )
        if self._is_doomed():
            return "lost a rank, the store or a call"
        require(committed.intersection(self._calm_calls), f"saves fail for good: {errors[-1:]}")
        if all(f.kind in _DELAYS for f in world.struck):
            delay = sum(fault.seconds for fault in world.struck)
            require(delay > TIMEOUT / 2 or not errors, f"a short delay failed a save: {errors[:1]}")
        if any(isinstance(error, CommitUnknownError) for error in errors):
            return "recovered from an unknown commit"
        if not world.struck:
            return "reached no fault"
        return "recovered from a failed save" if errors else "failed no save"


@contextmanager
def _quiet():
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def run(seeds):
    """A violation names its schedule, which ``Play(Schedule.drawn(seed)).run()`` plays again."""
    tally = Tally()
    gc.freeze()  # Or most of the time goes into collections that walk torch's objects.
    try:
        for schedule in map(Schedule.drawn, seeds):
            tally.add(schedule, lambda schedule=schedule: Play(schedule).run().judge())
    finally:
        gc.unfreeze()
    return tally
