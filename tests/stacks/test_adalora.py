"""PEFT's AdaLoRA keeps its scores and ranks outside ``state_dict()``, and resumes exactly."""

import peft
import pytest
import torch
from torch import nn

import ckptfast
from tests.support.values import assert_same


def run(folder, stop):
    torch.manual_seed(0)
    config = peft.AdaLoraConfig(
        init_r=6, target_r=2, tinit=1, tfinal=3, deltaT=2, total_step=10, target_modules=["0", "1"]
    )
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), config)
    optim = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    state = {"model": model, "optim": optim, "rng": ckptfast.RNGState()}
    with ckptfast.Checkpointer(folder) as ckpt:
        for step in range((ckpt.resume(state) or 0) + 1, stop + 1):
            model(torch.randn(5, 8)).square().mean().backward()
            optim.step()
            model.base_model.update_and_allocate(step)
            optim.zero_grad()
        ckpt.save(stop, state)
    return model.state_dict()


@pytest.mark.parametrize("stops", [(3, 6, 7), (8,)])
def test_a_run_resumes_in_each_phase_of_the_schedule(tmp_path, stops):
    for stop in stops:
        run(tmp_path / "a", stop)
    assert_same(run(tmp_path / "a", 10), run(tmp_path / "b", 10))
