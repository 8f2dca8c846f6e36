import gc
import multiprocessing
import os
import resource
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import ckptfast
from ckptfast import Checkpointer
from tests.support.training import (
    PATIENCE,
    assert_same,
    child_process,
    failing_commits,
    make_state,
    marked,
    path_of,
    paused_commits,
    train_step,
    values,
)

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


@pytest.mark.parametrize("overlap", [False, True])
def test_saves_the_values_of_the_call_while_training_goes_on(tmp_path, overlap):
    state = make_state()
    train_step(state)
    expected = values(state)
    with Checkpointer(tmp_path, overlap=overlap) as ckpt:
        with paused_commits():
            ckpt.save(0, state)
            train_step(state)
            assert not path_of(tmp_path, 0).exists()
        ckpt.resume(state)
    assert_same(values(state), expected)


def test_records_the_step_metadata_and_metrics_of_any_numeric_type(tmp_path):
    loss = torch.ones(1, requires_grad=True) * 2
    metrics = {"a": loss, "b": np.float32(0.5), "c": 3, "d": torch.tensor(4), "e": None}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(torch.tensor(7), marked(0), metrics=metrics, metadata={"commit": "abc"})
        assert ckpt.wait().path == ckpt.latest
    info = ckptfast.inspect(ckpt.latest)
    assert (info.step, info.metadata) == (7, {"commit": "abc"})
    assert info.metrics == {"a": 2, "b": 0.5, "c": 3, "d": 4}


@pytest.mark.parametrize("metrics", [{"a": torch.ones(2)}, {"a": "0.5"}, {1: 2}, {"a": 1j}, 0.5])
def test_refuses_metrics_that_are_not_named_numbers(tmp_path, metrics):
    with Checkpointer(tmp_path) as ckpt:
        with pytest.raises(TypeError, match="metrics must map names"):
            ckpt.save(0, marked(0), metrics=metrics)
        assert ckpt.steps() == []


@pytest.mark.parametrize("step", [-1, 1.0, True, "3", None])
def test_refuses_a_step_that_is_no_whole_number(tmp_path, step):
    with pytest.raises((TypeError, ValueError), match="step must be"):
        Checkpointer(tmp_path).save(step, marked(0))


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every": 1.5},
        {"keep_best": 1},
        {"mode": "lowest"},
        {"every_steps": 0},
        {"every_seconds": float("nan")},
        {"compression": "zip"},
        {"timeout": 0},
    ],
    ids=str,
)
def test_refuses_a_bad_option_by_name(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Checkpointer(tmp_path, **options)


def test_best_needs_a_metric(tmp_path):
    with pytest.raises(ValueError, match="metric="):
        Checkpointer(tmp_path).resume(marked(0), step="best")


@pytest.mark.parametrize(
    "call",
    [
        lambda ckpt: ckpt.save(2, marked(2)),
        lambda ckpt: ckpt.save(1, marked(1)),
        lambda ckpt: ckpt.resume(marked(0)),
        Checkpointer.wait,
        Checkpointer.close,
    ],
    ids=["save", "skipped save", "resume", "wait", "close"],
)
def test_the_next_call_raises_a_background_failure_once(tmp_path, call):
    with Checkpointer(tmp_path, every_steps=2) as ckpt:
        with failing_commits():
            ckpt.save(0, marked(0))
            assert ckpt.steps() == []
        with pytest.raises(ckptfast.StorageError, match="step-00000000"):
            call(ckpt)


@pytest.mark.parametrize("ending", [None, SystemExit(0)])
def test_leaving_the_block_raises_a_background_failure_and_unlocks(tmp_path, ending):
    def script():
        with failing_commits(), Checkpointer(tmp_path) as ckpt:
            ckpt.save(0, marked(0))
            if ending:
                raise ending

    with pytest.raises(ckptfast.StorageError):
        script()
    assert not list(tmp_path.iterdir())


def test_a_background_failure_does_not_mask_the_users_exception(tmp_path, caplog):
    def script():
        with failing_commits(), Checkpointer(tmp_path) as ckpt:
            ckpt.save(0, marked(0))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        script()
    assert "also failed" in caplog.text
    assert sys.version_info < (3, 11) or "No space left" in caught.value.__notes__[0]


def test_the_users_exception_lets_the_save_in_flight_commit(tmp_path):
    def script():
        with Checkpointer(tmp_path) as ckpt:
            ckpt.save(0, marked(0))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        script()
    assert list(tmp_path.iterdir()) == [path_of(tmp_path, 0)]


def test_a_closed_checkpointer_reads_but_does_not_save(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(0, marked(0))
    ckpt.close()
    assert ckpt.resume(marked(1)) == 0
    with pytest.raises(ValueError, match="closed"):
        ckpt.save(1, marked(1))


def test_a_second_writer_is_refused_while_readers_are_welcome(tmp_path):
    with Checkpointer(tmp_path, every_steps=10) as second:
        with Checkpointer(tmp_path) as first:
            first.save(0, marked(0), blocking=True)
            assert second.resume(marked(1)) == 0
            with pytest.raises(ckptfast.CoordinationError, match="Another Checkpointer"):
                second.save(1, marked(1))  # Refused at once, not when the first save is due.
        second.save(10, marked(10))
        assert second.steps() == [0, 10]


def test_a_checkpointer_that_is_dropped_releases_the_folder(tmp_path):
    Checkpointer(tmp_path).save(0, marked(0), blocking=True)
    gc.collect()
    with Checkpointer(tmp_path) as ckpt:
        assert ckpt.save(1, marked(1))


def save_and_stall(pipe, folder):
    ckpt = Checkpointer(folder)
    ckpt.save(0, marked(0), blocking=True)
    with paused_commits() as reached:
        ckpt.save(1, marked(1))
        reached.wait()
        pipe.send("stalled")
        pipe.recv()


def test_a_killed_writer_locks_nobody_out_and_its_unfinished_files_are_swept(tmp_path):
    with child_process(save_and_stall, tmp_path) as (_, pipe):
        assert pipe.recv() == "stalled"
        with pytest.raises(ckptfast.CoordinationError):
            Checkpointer(tmp_path).save(5, marked(5))
    with Checkpointer(tmp_path) as ckpt:
        assert ckpt.resume(marked(9)) == 0
        ckpt.save(2, marked(2))
    assert sorted(tmp_path.iterdir()) == [path_of(tmp_path, 0), path_of(tmp_path, 2)]


def end_mid_save(pipe, folder):
    replace = os.replace

    def replace_after_the_script(*args):
        threading.main_thread().join()
        replace(*args)

    ckpt = Checkpointer(folder, keep_last=1)
    ckpt.save(0, marked(0), blocking=True)
    os.replace = replace_after_the_script
    ckpt.save(1, marked(1))


def test_a_script_that_ends_mid_save_without_closing_commits_and_prunes(tmp_path):
    with child_process(end_mid_save, tmp_path) as (process, _):
        process.join(PATIENCE)
        assert process.exitcode == 0
    assert Checkpointer(tmp_path).steps() == [1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_that_forks_mid_save_harms_neither_the_save_nor_the_lock(tmp_path):
    with Checkpointer(tmp_path, save_on_sigterm=True) as ckpt:
        with paused_commits() as reached:
            ckpt.save(0, marked(0))
            reached.wait()
            loader = DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
            assert [int(batch) for batch in loader] == [0, 1, 2, 3]
        assert ckptfast.verify(ckpt.latest).ok
        with pytest.raises(ckptfast.CoordinationError):
            Checkpointer(tmp_path).save(1, marked(1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_close_the_checkpointer_during_its_parents_save(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        with paused_commits() as reached:
            ckpt.save(0, marked(0))
            reached.wait()
            # As when a child of os.fork() leaves the ``with`` block through sys.exit().
            child = multiprocessing.get_context("fork").Process(target=ckpt.close, daemon=True)
            child.start()
            child.join(PATIENCE)
        assert child.exitcode == 0
        assert ckptfast.verify(ckpt.wait().path).ok
        with pytest.raises(ckptfast.CoordinationError):
            Checkpointer(tmp_path).save(1, marked(1))


def save_2000_times(pipe, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    os.fsync = lambda fd: None  # It would take most of the time, and holds no resource.
    process, samples = psutil.Process(), []
    state = {"model": torch.nn.Linear(64, 64), "step": 0}
    with Checkpointer(folder, keep_last=2, keep_every=690) as ckpt:
        for state["step"] in range(2000):
            ckpt.save(state["step"], state)
            if state["step"] in (299, 1999):
                ckpt.wait()
                gc.collect()
                samples.append(
                    (process.num_fds(), process.num_threads(), process.memory_info().rss)
                )
    pipe.send(samples)


def test_2000_saves_under_256_descriptors_stay_flat_and_restart_from_a_chosen_step(tmp_path):
    with child_process(save_2000_times, tmp_path) as (_, pipe):
        (fds, threads, memory), (late_fds, late_threads, late_memory) = pipe.recv()
    assert late_fds <= fds
    assert late_threads <= threads + 2  # Those of the last save may not have ended yet.
    assert late_memory - memory < 4 << 20
    ckpt, state = Checkpointer(tmp_path), {"step": None}
    assert ckpt.steps() == [0, 690, 1380, 1998, 1999]
    assert ckpt.resume(state, step=690) == state["step"] == 690


def test_a_run_can_live_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with Checkpointer(url, keep_last=2) as ckpt:
        for step in range(4):
            ckpt.save(step, marked(step))
    state = marked(0)
    assert (ckpt.steps(), Checkpointer(url).resume(state)) == ([2, 3], 3)
    assert_same(ckptfast.load(ckpt.latest), state)
