"""The schedulers of Transformers and Accelerate keep a learning rate that a restore leaves out."""

import pytest
from accelerate import Accelerator
from transformers import SchedulerType, get_scheduler

import ckptfast
from tests.support.schedules import assert_own_rate_lasts, new_run

BY_METRIC = ("reduce_lr_on_plateau", "greedy")
OPTIONS = {
    "cosine_with_min_lr": {"min_lr": 1e-3},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-3},
    "warmup_stable_decay": {"num_decay_steps": 10},
}


def maker(name):
    return lambda optim, lr: get_scheduler(name, optim, 3, 16, OPTIONS.get(name))


@pytest.mark.parametrize("name", [t.value for t in SchedulerType if t.value not in BY_METRIC])
def test_a_new_rate_lasts(tmp_path, name):
    assert_own_rate_lasts(maker(name), tmp_path / "a")


@pytest.mark.parametrize("name", BY_METRIC)
def test_a_new_rate_lasts_under_a_scheduler_that_follows_a_metric(tmp_path, name):
    saved, live = new_run(maker(name), 0.1), new_run(maker(name), 0.01)
    saved["sched"].step(1.0)
    ckptfast.save(saved, tmp_path / "a")
    ckptfast.restore(live, tmp_path / "a", exclude="optim/param_groups")
    live["sched"].step(2.0)
    assert (live["sched"].best, live["sched"].get_last_lr()) == (1.0, [0.01, 0.02])


def test_a_new_rate_lasts_under_accelerate(tmp_path):
    prepare = Accelerator(cpu=True).prepare_scheduler
    assert_own_rate_lasts(lambda optim, lr: prepare(maker("linear")(optim, lr)), tmp_path / "a")
