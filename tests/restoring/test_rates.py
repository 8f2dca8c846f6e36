"""A learning rate that a restore leaves out lasts, and its schedule goes on from the saved step."""

import pytest
import torch
from torch.optim import lr_scheduler as s
from torch.optim.swa_utils import SWALR

import ckptfast
from tests.support.schedules import assert_own_rate_lasts, new_run, rates

SCHEDULERS = {
    "lambda": lambda o, lr: s.LambdaLR(o, lambda step: step / 9),
    "multiplicative": lambda o, lr: s.MultiplicativeLR(o, lambda step: 0.9),
    "step": lambda o, lr: s.StepLR(o, 2),
    "multistep": lambda o, lr: s.MultiStepLR(o, [2, 7]),
    "constant": lambda o, lr: s.ConstantLR(o, total_iters=3),
    "linear": lambda o, lr: s.LinearLR(o, 0.1, total_iters=8),
    "exponential": lambda o, lr: s.ExponentialLR(o, 0.9),
    "polynomial": lambda o, lr: s.PolynomialLR(o, 20, 2),
    "cosine": lambda o, lr: s.CosineAnnealingLR(o, 8, lr * lr),
    "restarts": lambda o, lr: s.CosineAnnealingWarmRestarts(o, 3, 2, 1e-5),
    "cyclic": lambda o, lr: s.CyclicLR(o, lr, lr + 0.5, 3),
    "one cycle": lambda o, lr: s.OneCycleLR(o, lr, 20),
    "swa": lambda o, lr: SWALR(o, lr * lr, 7),
    "chained": lambda o, lr: s.ChainedScheduler([s.LinearLR(o, 0.1), s.ExponentialLR(o, 0.9)]),
    "sequential": lambda o, lr: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 9, 1e-4)], [3]
    ),
}


@pytest.mark.parametrize("exclude", ["optim/param_groups", "optim/param_groups/*/lr"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_run_goes_on_as_if_it_had_begun_with_the_new_rate(tmp_path, kind, exclude):
    assert_own_rate_lasts(SCHEDULERS[kind], tmp_path / "a", exclude)


def test_a_tensor_rate_stays_the_same_tensor(tmp_path):
    saved, live = (new_run(SCHEDULERS["step"], torch.tensor(lr)) for lr in (1.0, 0.5))
    rate = live["optim"].param_groups[0]["lr"]
    rates(saved, 2)
    ckptfast.save(saved, tmp_path / "a")
    report = ckptfast.restore(live, tmp_path / "a", exclude="optim/param_groups")
    assert live["optim"].param_groups[0]["lr"] is rate
    assert report.hyperparameters["optim/param_groups/0/lr"] == pytest.approx((0.5, 0.05))


def test_only_the_excluded_group_keeps_its_rate(tmp_path):
    saved, live = (new_run(lambda o, lr: s.LambdaLR(o, lambda _: 1.0), lr) for lr in (1.0, 0.25))
    ckptfast.save(saved, tmp_path / "a")
    ckptfast.restore(live, tmp_path / "a", exclude="optim/param_groups/1")
    assert rates(live, 2) == [1.0, 0.5] * 2


def test_a_rate_that_is_set_by_hand_or_steered_by_a_metric_stays(tmp_path):
    for make in SCHEDULERS["step"], lambda o, lr: s.ReduceLROnPlateau(o, min_lr=lr / 10):
        saved, live = new_run(make, 1.0), new_run(make, 0.1)
        ckptfast.save(saved, tmp_path / "a")
        live["optim"].param_groups[0]["lr"] = 0.07
        ckptfast.restore(live, tmp_path / "a", exclude="optim/param_groups")
        assert live["optim"].param_groups[0]["lr"] == 0.07
    assert live["sched"].min_lrs == [0.01, 0.01]
