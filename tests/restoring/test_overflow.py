"""No cast of a restore turns a finite value into infinity."""

import pytest
import torch
from torch import nn

import ckptfast
from tests.support.restoring import holder


class Copies:
    def __init__(self, w):
        self.w = w

    def state_dict(self):
        return {"w": self.w}

    def load_state_dict(self, state):
        self.w.data.copy_(state["w"])


def hooked(w):
    module = holder(w=w)
    module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


TARGETS = {
    "dict": lambda w: {"w": w},
    "module": lambda w: holder(w=w),
    "meta": lambda w: holder(w=w.to("meta")),
    "hooked": hooked,
    "object": Copies,
    "parameter of an object": lambda w: Copies(nn.Parameter(w)),
}


@pytest.mark.parametrize("write", [ckptfast.save, torch.save])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_value_that_is_too_large_for_its_target_is_an_error(tmp_path, kind, write):
    write({"w": torch.tensor([1.0, -1e5])}, tmp_path / "a")
    with pytest.raises(ckptfast.StateMismatchError, match=r"'w' holds -100000.*float16"):
        ckptfast.restore(TARGETS[kind](torch.zeros(2).half()), tmp_path / "a")
    write({"w": torch.tensor([65504.0, -torch.inf])}, tmp_path / "a")
    assert ckptfast.restore(TARGETS[kind](torch.zeros(2).half()), tmp_path / "a").complete


def test_an_object_that_takes_the_saved_dtype_is_not_refused(tmp_path):
    class Adopts(Copies):
        def load_state_dict(self, state):
            self.w = state["w"]

    ckptfast.save({"w": torch.tensor(1e5)}, tmp_path / "a")
    ckptfast.restore(live := Adopts(torch.tensor(0.0).half()), tmp_path / "a")
    assert live.w == 1e5
