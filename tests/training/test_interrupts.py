"""Ctrl-C at each point where Python could deliver it."""

import gc
import itertools
import os
import sys
from pathlib import Path

import psutil
import pytest

import ckptfast
from ckptfast import Checkpointer
from ckptfast.runtime import waiting
from tests.support.training import PATIENCE, assert_same, marked, path_of

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")

# The code that holds files and locks, and all that stands between it and the caller.
HOLDERS = tuple(
    str(Path(ckptfast.__file__).parent / name)
    for name in (
        *("storage", "runtime/waiting.py", "runtime/background.py", "saving", "training", "runs"),
        *("pipeline", "reading"),
    )
)


class Interrupts:
    """Interrupts each call at the first place that no earlier call has been interrupted at."""

    def __init__(self):
        self.seen = set()

    def _profile(self, frame, event, _):
        ours = frame.f_code.co_filename.startswith(HOLDERS)
        if ours and event in ("call", "c_return") and frame.f_code.co_name != "__del__":
            caller = frame.f_back
            place = frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti
            if place not in self.seen:
                self.seen.add(place)
                self.last = place
                raise KeyboardInterrupt

    def during(self, call, *args, **kwargs):
        """Whether there was a place left."""
        before = len(self.seen)
        try:
            sys.setprofile(self._profile)
            call(*args, **kwargs)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return len(self.seen) > before


class Workers:
    """Lets a test wait for the calls that an interrupted caller has left to its workers."""

    def __init__(self, monkeypatch):
        self._futures, self._worker = [], waiting._acquire_worker
        monkeypatch.setattr(waiting, "_acquire_worker", lambda: self)

    def put(self, future):
        self._worker().put(future)
        self._futures.append(future.ended)

    def wait(self):
        while self._futures:
            assert self._futures.pop(0).wait(PATIENCE)


@pytest.fixture
def workers(monkeypatch):
    return Workers(monkeypatch)


@pytest.fixture(autouse=True)
def no_flushes(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # They would take most of the time.


def is_tidy(folder, names):
    """Whether ``folder`` holds just these, and only its lock is open."""
    opened = [Path(file.path) for file in psutil.Process().open_files()]
    held = {file.name for file in opened if file.parent == folder}
    return set(os.listdir(folder)) == names and held <= {".lock"}


@pytest.mark.parametrize("blocking", [True, False])
def test_after_an_interrupted_save_the_next_one_works_and_tidies_up(tmp_path, workers, blocking):
    interrupts, steps = Interrupts(), itertools.count()
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        while interrupts.during(ckpt.save, next(steps), marked(-1), blocking=blocking):
            workers.wait()
            ckpt.save(step := next(steps), marked(step), blocking=True)
            assert is_tidy(tmp_path, {".lock", path_of(tmp_path, step).name}), interrupts.last
            assert_same(ckptfast.load(tmp_path), marked(step))
    assert len(interrupts.seen) > 50


def test_a_first_save_that_is_interrupted_does_not_lock_out_its_retry(tmp_path):
    interrupts = Interrupts()
    for run in itertools.count():
        with Checkpointer(tmp_path / str(run), every_steps=2) as ckpt:
            if not interrupts.during(ckpt.save, 1, marked(1)):  # It only takes the lock.
                break
            assert ckpt.save(2, marked(2), blocking=True)
    assert run > 20


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # A lost Ctrl-C.
def test_an_interrupted_load_keeps_no_file_open(tmp_path, workers):
    interrupts = Interrupts()
    ckptfast.save(marked(1), tmp_path / "a.ckpt")
    while interrupts.during(ckptfast.load, tmp_path / "a.ckpt"):
        workers.wait()
    gc.collect()
    assert is_tidy(tmp_path, {"a.ckpt"})
    assert len(interrupts.seen) > 50
