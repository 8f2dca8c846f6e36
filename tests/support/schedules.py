"""An optimizer of two groups under a scheduler, and the rates that it steps with."""

import pytest
import torch

import ckptfast


def new_run(make, lr):
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 2 * lr}]
    optim = torch.optim.AdamW(groups, lr)
    return {"model": model, "optim": optim, "sched": make(optim, lr)}


def rates(run, steps):
    found = []
    for _ in range(steps):
        found += [float(group["lr"]) for group in run["optim"].param_groups]
        run["optim"].step()
        run["sched"].step()
    return found


def assert_own_rate_lasts(make, path, exclude="optim/param_groups"):
    saved, live, unbroken = (new_run(make, lr) for lr in (0.1, 0.01, 0.01))
    rates(saved, 5)
    ckptfast.save(saved, path)
    ckptfast.restore(live, path, exclude=exclude)
    assert rates(live, 8) == pytest.approx(rates(unbroken, 13)[10:], rel=1e-9)
