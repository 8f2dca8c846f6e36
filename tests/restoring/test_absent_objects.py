"""A resume that continues training does not put a dict where an object was saved."""

import copy

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import Checkpointer, StateMismatchError


def build(best):
    model = nn.Linear(2, 2)
    return {"model": model, "optim": torch.optim.SGD(model.parameters()), "best": best}


def saved(folder, best):
    with Checkpointer(folder) as ckpt:
        ckpt.save(1, build(best))
    return Checkpointer(folder)


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), ckptfast.RNGState])
@pytest.mark.parametrize(
    ("hold", "empty", "key"),
    [
        (lambda each: each, None, "best"),
        (lambda each: [each], None, "best/0"),
        (lambda each: {"it": each}, {}, "best/it"),
        (lambda each: {"it": each, "loss": 1}, {"it": None, "loss": 9}, "best/it"),
    ],
)
def test_a_saved_object_needs_an_object(tmp_path, make, hold, empty, key):
    ckpt = saved(tmp_path, hold(make()))
    with pytest.raises(StateMismatchError, match=f"{key}: it was saved from a module or another"):
        ckpt.resume(build(copy.copy(empty)))
    assert ckpt.resume(build(copy.copy(empty)), exclude=key) == 1
    assert ckpt.resume(build(hold(make()))) == 1


def test_a_state_dict_needs_no_object(tmp_path):
    state = build(None)
    best = copy.deepcopy({key: state[key].state_dict() for key in ("model", "optim")})
    saved(tmp_path / "both", best).resume(live := build(None))
    assert torch.equal(live["best"]["model"]["bias"], state["model"].bias)
    saved(tmp_path / "one", best["model"]).resume(live := build(None))
    assert torch.equal(live["best"]["bias"], state["model"].bias)


def test_a_job_that_does_not_train_may_take_an_objects_state(tmp_path):
    saved(tmp_path, best := nn.Linear(2, 2)).resume(live := {"best": None})
    assert torch.equal(live["best"]["bias"], best.bias)
