"""A lasting ``eval()`` or ``train()`` is restored, and that of a validation pass is not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from ckptfast import Checkpointer, StateMismatchError
from tests.support.resuming import same


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def nothing(*_):
    pass


def job(folder, steps, before=nothing, setup=nothing, begin=nothing, validated=lambda m: None):
    model = build()
    before(model)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1)}
    with Checkpointer(folder) as ckpt:
        last = ckpt.resume(state)
        setup(model)
        for step in range(0 if last is None else last + 1, steps):
            begin(model, step)
            batch = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
            state["optim"].zero_grad()
            model(batch).square().mean().backward()
            state["optim"].step()
            if (part := validated(model)) is not None:
                part.eval()
            ckpt.save(step, state)
            if part is not None:
                part.train()
    return list(model.state_dict().values())


def at(when, change):
    return lambda model, step: step == when and change(model)


PROGRAMS = {
    "freezes a norm": {"begin": at(1, lambda m: m[1].eval())},
    "freezes it at once": {"begin": at(0, lambda m: m[1].eval())},
    "freezes all": {"begin": at(1, nn.Module.eval)},
    "thaws a norm": {"before": lambda m: m[1].eval(), "begin": at(1, nn.Module.train)},
    "freezes and thaws": {"begin": lambda m, step: step in (1, 3) and m[1].train(step == 3)},
    "validates all": {"validated": lambda m: m},
    "validates a part": {"validated": lambda m: m[1]},
    "starts as a pretrained model": {"before": nn.Module.eval, "setup": nn.Module.train},
    "prunes by the last weight": {
        "before": lambda m: prune.identity(m[0], "weight"),
        "begin": lambda m, step: m[0].weight_mask.mul_(1 - m[0].weight.detach().abs() / 9),
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_that_stops_after_every_step_is_the_unbroken_one(tmp_path, name):
    for steps in range(1, 6):
        resumed = job(tmp_path / "a", steps, **PROGRAMS[name])
    assert same(resumed, job(tmp_path / "b", 5, **PROGRAMS[name]))


def test_a_model_that_resumes_for_evaluation_stays_in_eval_mode(tmp_path):
    job(tmp_path, 2, **PROGRAMS["starts as a pretrained model"])
    model = build().eval()
    Checkpointer(tmp_path).resume({"model": model}, select="model")
    assert not any(each.training for each in model.modules())


def test_a_resumed_job_that_skips_train_raises_and_the_remedy_works(tmp_path):
    program = {"before": nn.Module.eval, "begin": at(0, nn.Module.train)}
    job(tmp_path / "a", 2, **program)
    with pytest.raises(StateMismatchError, match=r"Call train\(\) after resume"):
        job(tmp_path / "a", 5, **program)
    resumed = job(tmp_path / "a", 5, setup=nn.Module.train, **program)
    assert same(resumed, job(tmp_path / "b", 5, **program))


def test_a_rollback_undoes_a_later_switch(tmp_path):
    model = build()
    state = {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1)}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.resume(state)
        for step in range(2):
            model[1].train(step == 0)
            state["optim"].step()
            ckpt.save(step, state)
        ckpt.resume(state, step=0)
    assert model[1].training


def test_a_copy_that_training_makes_in_eval_mode_resumes_in_it(tmp_path):
    for step in range(3):
        model = build()
        state = {"model": model, "optim": torch.optim.SGD(model.parameters()), "best": build()}
        with Checkpointer(tmp_path) as ckpt:
            if ckpt.resume(state) is None:
                state["best"] = copy.deepcopy(model).eval()
            assert model.training
            assert not any(each.training for each in state["best"].modules())
            state["optim"].step()
            ckpt.save(step, state)
