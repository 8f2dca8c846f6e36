"""Whole histories of one process with a local tier, against a list of the saves that count."""

import contextlib
import functools
import math
import shutil
import tempfile
import threading
from errno import EHOSTUNREACH
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

import ckptfast
from ckptfast import Checkpointer
from tests.support import increments
from tests.support.histories import ANY, RunHistory, try_histories
from tests.support.storage_calls import before_writing_steps
from tests.support.tiers import full, kill, settle, steps_in
from tests.support.training import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")

RARELY = st.sampled_from([False] * 5 + [True])
INCREMENTAL = st.sampled_from([None, "reuse", "delta"])
KEEP = st.fixed_dictionaries(
    {},
    optional={"keep_last": st.integers(1, 2), "keep_best": st.just(1), "keep_every": st.just(4)},
)
MOST_WAITING = 3  # Saves that must not be skipped, before the next one waits for a copy.
FROZEN = increments.weights(8192, 0)


class Save(NamedTuple):
    number: int
    step: int = 0
    finite: bool = True
    loss: int = 0
    forced: bool = False

    @property
    def state(self):
        health = torch.tensor([0.0 if self.finite else math.nan])
        return {"number": torch.tensor(self.number), "health": health, "frozen": FROZEN.clone()}

    def check(self, state):
        torch.testing.assert_close(state, self.state, rtol=0, atol=0, equal_nan=True)


class Store:
    """Whether the run's folder takes new steps: it is up, frozen or dead."""

    def __init__(self):
        self.mode, self._changed, self.has_failed = "up", threading.Condition(), False

    def write(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self.mode != "frozen", PATIENCE)
            if self.mode == "dead":
                self.has_failed = True
                raise ckptfast.StorageError(EHOSTUNREACH, "The store is down.")

    def set(self, mode):
        with self._changed:
            self.mode = mode
            self._changed.notify_all()


class TierHistory(RunHistory):
    def __init__(self, memory, has_directory):
        super().__init__()
        self.store, self.memory, self.hooks = Store(), memory, contextlib.ExitStack()
        self.hooks.enter_context(before_writing_steps(self.run, self.store.write))
        self.directory = self.run if has_directory else None
        self.line = []  # The saves that count, in order.
        self.promised = 0  # The number of the last save that was said to be durable.
        self.highest = -1
        self.is_straight = True  # No step was ever repeated or gone back to.
        self.has_detoured = False
        self.waiting = 0  # Saves that the copy may not skip, since the store went down.

    def teardown(self):
        self.store.set("up")
        with self.hooks:
            super().teardown()

    @initialize(keep=KEEP, in_memory=st.booleans(), incremental=INCREMENTAL, every=ANY)
    def begin(self, keep, in_memory, incremental, every):
        self.keep = keep
        self.local = Path(tempfile.mkdtemp(dir=self.memory if in_memory else self.scratch.name))
        self.start(incremental, every)

    def start(self, incremental, every):
        self.writer = Checkpointer(
            self.directory,
            local=self.local,
            durable_every=[1, 2, 3, 100][every % 4] if self.directory else 1,
            incremental=incremental,
            metric="loss",
            timeout=PATIENCE,
            **self.keep,
        )
        self.resume(None, self.line[-1] if self.line else None)

    def resume(self, step, expected):
        state = Save(0).state
        assert self.writer.resume(state, step) == (expected and expected.step)
        (expected or Save(0)).check(state)
        self.step = expected.step if expected else 0

    def next_save(self, stride, nan=False, loss=50, force=False):
        self.step = max(self.step + stride, 0)
        save = Save(next(self.numbers), self.step, not nan, loss, force)
        self.is_straight &= self.step > self.highest
        self.highest = max(self.highest, self.step)
        return save

    @rule(
        saves=st.lists(
            st.tuples(st.sampled_from([1] * 8 + [2, 0, -2]), RARELY, ANY, RARELY),
            min_size=1,
            max_size=5,
        )
    )
    def train(self, saves):
        """No save waits for a store that is down, but for the reasons that the manual gives."""
        for stride, nan, loss, force in saves:
            is_repeated = max(self.step + stride, 0) <= self.highest
            save = self.next_save(stride, nan, loss, force)
            if is_repeated or self.waiting >= MOST_WAITING:
                self.store.set("up")
            self.waiting += force or save.step % 4 == 0 or "keep_best" in self.keep
            self.writer.save(save.step, save.state, metrics={"loss": loss}, force=force)
            settle(self.writer)
            self.line.append(save)
            if self.directory and self.store.mode != "up":
                finite = not all(each.finite for each in self.line)
                assert len(steps_in(self.local)) <= (3 + self.waiting) * (1 + finite)

    @rule(stride=st.integers(0, 1), nan=RARELY, loss=ANY)
    def save_while_the_local_folder_is_full(self, stride, nan, loss):
        self.store.set("up")
        save = self.next_save(stride, nan, loss)
        refusal = pytest.raises(ckptfast.StorageError, match="space")
        with full(self.local), contextlib.nullcontext() if self.directory else refusal:
            self.writer.save(save.step, save.state, metrics={"loss": loss})
            settle(self.writer)
            self.line.append(save)
            self.promised, self.has_detoured = save.number, self.has_detoured or nan

    @precondition(lambda self: self.directory)
    @rule(mode=st.sampled_from(["frozen", "dead"]))
    def lose_the_store(self, mode):
        self.store.set("up")
        # ``steps`` waits for the copies that are due, unless the last attempt has failed.
        self.writer.wait() if self.store.has_failed else self.writer.steps()
        self.store.has_failed = False
        self.store.set(mode)
        self.waiting = 0

    @rule(then_wipe=RARELY)
    def wait(self, then_wipe):
        self.store.set("up")
        self.writer.wait()
        self.check_all_is_kept()
        if then_wipe and self.directory:
            shutil.rmtree(self.local, ignore_errors=True)

    @rule(which=ANY)
    def roll_back(self, which):
        self.store.set("up")
        self.writer.wait()
        if steps := self.writer.steps():
            step = steps[which % len(steps)]
            self.resume(step, {save.step: save for save in self.line}[step])

    @rule(
        end=st.sampled_from(["close", "kill", "kill", "kill and wipe", "kill and go on elsewhere"]),
        incremental=INCREMENTAL,
        every=ANY,
    )
    def restart(self, end, incremental, every):
        if end == "close":
            self.store.set("up")
            self.writer.close()
            self.check_all_is_kept()
            assert not (self.directory and self.line and steps_in(self.local))
        else:
            self.store.set("up" if self.store.mode == "up" else "dead")
            kill(self.writer)
            self.store.set("up")
        if end == "kill and wipe":
            shutil.rmtree(self.local, ignore_errors=True)
            self.fall_back_to_the_directory()
        if end == "kill and go on elsewhere" and self.directory:
            self.fall_back_to_the_directory()
            with Checkpointer(self.run, metric="loss", **self.keep) as self.writer:
                self.resume(None, self.line[-1] if self.line else None)
                self.line.append(save := self.next_save(1))
                self.writer.save(save.step, save.state, metrics={"loss": save.loss})
            self.promised = save.number
        self.start(incremental, every)

    def fall_back_to_the_directory(self):
        number = int(ckptfast.load(self.run)["number"]) if Checkpointer(self.run).steps() else 0
        assert number >= (self.promised if self.directory else 0)
        self.is_straight &= not self.line or number == self.line[-1].number
        self.line = [save for save in self.line if save.number <= number]

    def check_all_is_kept(self):
        """Once the last save is as safe as it gets."""
        steps, by_step = self.writer.steps(), {save.step: save for save in self.line}
        assert steps[-1:] == [save.step for save in self.line[-1:]]
        for step in steps:
            by_step[step].check(ckptfast.load(self.directory or self.local, step=step))
        wanted = [s for s in by_step.values() if s.step % 4 == 0 and "keep_every" in self.keep]
        if self.directory and not self.keep:
            wanted += [save for save in by_step.values() if save.forced]
        if self.is_straight and (finite := [save for save in self.line if save.finite]):
            wanted += finite[-1:] * (not self.has_detoured)
            wanted += [min(finite, key=lambda save: save.loss)] * ("keep_best" in self.keep)
        assert {save.step for save in wanted} <= set(steps)
        self.promised = self.line[-1].number if self.line else 0


@pytest.mark.parametrize(("has_directory", "share"), [(True, 1), (False, 3)])
def test_any_history_resumes_its_last_save_and_keeps_what_is_wanted(
    monkeypatch, caplog, memory_folder, has_directory, share
):
    make = functools.partial(TierHistory, memory_folder, has_directory)
    try_histories(make, monkeypatch, caplog, count=18, steps=12, share=share)
