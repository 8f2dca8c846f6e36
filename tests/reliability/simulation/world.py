"""Virtual time, the ranks that live in it, and the faults that strike them.

Each thread of a rank is a greenlet. One runs at a time, so a seed decides all that happens.
"""

from __future__ import annotations

import errno
import heapq
import itertools
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

from ckptfast.errors import StorageError
from ckptfast.runtime import background
from tests.reliability.harness.tally import Violation

_END_OF_TIME = 1000.0


@dataclass(frozen=True)
class Fault:
    """``kind`` is one of these:

    ``late``, ``absent``: the rank comes late to call number ``at``, or leaves it out.
    ``freeze``, ``die``, ``interrupt``: at its step number ``at``, it stops for a while, stops for
    good, or gets Ctrl-C. A step is a request to the store or the storage that is no repetition.
    ``disk``: its first request to the storage from that step on fails.
    ``cut off``, ``store stalls``, ``store dies``: from that step, the store answers this rank late,
    answers all late, or is gone.
    """

    kind: str
    rank: int
    at: int
    seconds: float


@dataclass(eq=False)
class Rank:
    number: int
    dead: bool = False
    frozen_until: float = 0.0
    cut_off_until: float = 0.0
    steps: set = field(default_factory=set)
    call: int = -1
    running: list = field(default_factory=list)
    uncollected: list = field(default_factory=list)


class World:
    """It stands in for the ``time`` module too. With ``hosted``, the store lives in rank 0."""

    def __init__(self, seed, size, faults, hosted):
        self.random = random.Random(seed)
        self.ranks = [Rank(number) for number in range(size)]
        self.armed, self.struck = list(faults), []
        self.now = 0.0
        self.calm_from = 0.0
        """When the last of the faults that have struck is over."""
        self.store_is_gone = False
        self.violations = []
        self.rank = None
        """Whose turn it is. ``None`` once the run is over."""
        self._hosted = hosted
        self._queue, self._order, self._threads = [], itertools.count(), []
        self._scheduler = getcurrent()

    def spawn(self, rank, function, background=False):
        """Start a thread of ``rank``, or with ``None`` something that no rank's fate affects."""
        thread = greenlet(function, self._scheduler)
        thread.rank, thread.background = rank or Rank(-1), background
        thread.locals = SimpleNamespace()
        self._threads.append(thread)
        self._wake(thread, self.now)

    def _wake(self, thread, when):
        heapq.heappush(self._queue, (when, next(self._order), thread))

    def run(self):
        try:
            while self._queue:
                self.now, _, thread = heapq.heappop(self._queue)
                rank = thread.rank
                if self.now > _END_OF_TIME:
                    raise Violation(f"rank {rank.number} hangs in call {rank.call}")
                if rank.frozen_until > self.now:
                    self._wake(thread, rank.frozen_until)
                elif not rank.dead:
                    self.rank = rank
                    background._running, background._unreported = rank.running, rank.uncollected
                    background._this_thread = thread.locals
                    thread.switch()
        finally:
            self.rank = None
            for thread in self._threads:
                background._running, background._unreported = thread.rank.running, []
                thread.throw()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        """Like a real sleep, it may take longer."""
        self.pause(seconds + 0.08 * self.random.random())

    def pause(self, seconds):
        if self.rank is None:
            raise GreenletExit
        self._wake(getcurrent(), self.now + seconds)
        self._scheduler.switch()

    def wait(self, is_over, timeout=None):
        give_up = self.now + (_END_OF_TIME if timeout is None else timeout)
        while not is_over() and self.now < give_up:
            self.sleep(0.01)
        return is_over()

    def take(self, *kinds, reached):
        """The fault of one of these kinds that is due on the current rank, if any."""
        for fault in self.armed:
            if fault.rank == self.rank.number and fault.at <= reached and fault.kind in kinds:
                self.armed.remove(fault)
                self.struck.append(fault)
                self.calm_from = max(self.calm_from, self.now + fault.seconds)
                return fault
        return None

    def step(self, action, name, on_storage=False):
        """Called before each request. Other ranks may run first, and a fault may strike."""
        if (rank := self.rank) is None:
            raise GreenletExit
        if self.random.random() < 0.15:
            self.pause(0.002 * self.random.random())
        if not self.armed:
            return
        rank.steps.add((rank.call, action, name))
        kinds = ["freeze", "die", "cut off", "store stalls", "store dies"]
        kinds += ["disk"] * on_storage + ["interrupt"] * (not getcurrent().background)
        if fault := self.take(*kinds, reached=len(rank.steps)):
            self._strike(fault, rank)

    def _strike(self, fault, rank):
        kind, until = fault.kind, self.now + fault.seconds
        is_host = self._hosted and rank.number == 0
        if kind == "disk":
            raise StorageError(errno.EIO, "a simulated fault of the disk")
        if kind == "interrupt":
            raise KeyboardInterrupt
        self.store_is_gone |= kind == "store dies" or (kind == "die" and is_host)
        everyone = kind == "store stalls" or (kind == "freeze" and is_host)
        for each in self.ranks if everyone else [rank] * (kind == "cut off"):
            each.cut_off_until = max(each.cut_off_until, until)
        rank.dead = kind == "die"
        if kind == "freeze":
            rank.frozen_until = until
        self.pause(0)
