"""Under FSDP on two ranks, a resume is exact or raises, however the program zeroes gradients."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import ckptfast
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks
from tests.training.test_gradients import HABITS


def build(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    if kind == "fsdp2":
        fully_shard(model[0], mesh=mesh(2))
        fully_shard(model, mesh=mesh(2))
    else:
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=kind == "original")
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.1)}


def train(state, habit, place, steps):
    """The last step ends where a save would be."""
    model, optim, losses = state["model"], state["optim"], []
    for step in steps:
        inputs = torch.full((2, 4), step + dist.get_rank() + 1.0)
        if place == "after a pass":  # As a GAN's generator sends one through the discriminator.
            model(inputs).sum().backward()
        loss = model(inputs).square().mean()
        if place != "after the save":
            HABITS[habit](optim, step)
        loss.backward()
        optim.step()
        losses.append(loss.item())
        if place == "after the save" and step != steps[-1]:
            HABITS[habit](optim, step)
    return losses


def outcome(kind, habit, place, stop, path):
    warnings.simplefilter("ignore")
    unbroken = train(build(kind), habit, place, range(stop + 3))
    train(state := build(kind), habit, place, range(stop))
    try:
        ckptfast.save(state, path, group=dist.group.WORLD)
        ckptfast.restore(state := build(kind), path, group=dist.group.WORLD)
        resumed = train(state, habit, place, range(stop, stop + 3))
    except ckptfast.CheckpointError as error:
        return "refused" if "gradients" in str(error) else str(error)
    return "exact" if resumed == unbroken[stop:] else "wrong"


def outcomes(kind, cases, folder):
    with warnings.catch_warnings():
        return {case: outcome(kind, *case, folder / str(n)) for n, case in enumerate(cases)}


@pytest.mark.parametrize("kind", ["fsdp2", "flat", "original"])
def test_carried_gradients_are_restored_or_refused(tmp_path, kind):
    expected = {
        (habit, place, stop): "exact"
        for habit in ("to None", "to zeros")
        for place in ("first", "after a pass", "after the save")
        for stop in ([4] if place == "after a pass" else [1, 4])
    }
    for habit in "never", "decay":
        expected[habit, "first", 1] = "refused"
        expected[habit, "first", 4] = "exact" if kind == "fsdp2" else "refused"
    expected["decay", "after the save", 4] = "refused"
    assert shared_ranks(2).run(outcomes, kind, list(expected), tmp_path) == [expected] * 2
