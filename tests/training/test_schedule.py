import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfast import Checkpointer
from ckptfast.training import schedule
from tests.support.training import PATIENCE, marked, path_of


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("calls", "saved"), [(range(1, 11), [4, 8]), (range(0, 14, 3), [0, 6, 9, 12])]
)
def test_saves_when_the_step_reaches_or_passes_a_multiple(tmp_path, calls, saved):
    with Checkpointer(tmp_path, every_steps=4) as ckpt:
        assert [step for step in calls if ckpt.save(step, marked(step))] == saved
    assert ckpt.steps() == saved


def test_saves_when_the_time_since_the_last_save_is_up(tmp_path, clock):
    with Checkpointer(tmp_path, every_seconds=25) as ckpt:
        for step in range(1, 11):
            clock[0] += 10
            ckpt.save(step, marked(step), force=step == 4)
    assert ckpt.steps() == [3, 4, 7, 10]


def test_either_interval_makes_a_step_due(tmp_path, clock):
    with Checkpointer(tmp_path, every_steps=4, every_seconds=25) as ckpt:
        for step in range(1, 9):
            clock[0] += 10
            ckpt.save(step, marked(step))
    assert ckpt.steps() == [3, 4, 7, 8]


def test_save_does_what_should_save_said(tmp_path, clock):
    with Checkpointer(tmp_path, every_steps=4, every_seconds=25) as ckpt:
        assert not ckpt.should_save(3)
        clock[0] += 30
        assert not ckpt.save(3, marked(3))
        assert ckpt.should_save(5)
        assert ckpt.should_save(5)
        assert ckpt.save(5, marked(5))


def test_sigterm_makes_the_next_save_due_and_committed(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with Checkpointer(tmp_path, every_steps=100, save_on_sigterm=True) as ckpt:
        for step in range(1, 10):
            ckpt.save(step, marked(step))
            if step == 3:
                signal.raise_signal(
                    signal.SIGTERM
                )  # Too late for this step: no exit without a save.
            if ckpt.preempted:
                break
        assert step == 4
        assert path_of(tmp_path, 4).exists()
    assert signal.getsignal(signal.SIGTERM) == before


def test_sigterm_is_left_alone_by_default(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with Checkpointer(tmp_path):
        assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_still_ends_a_forked_child(tmp_path):
    with Checkpointer(tmp_path, save_on_sigterm=True):
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join(PATIENCE)
    assert child.exitcode == -signal.SIGTERM


def test_catching_sigterm_is_refused_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(Checkpointer, tmp_path, save_on_sigterm=True).result()
