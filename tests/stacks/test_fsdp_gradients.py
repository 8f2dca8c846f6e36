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
from tests.training import test_gradients


def decay_shards(optim, step):
    for parameter in optim.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.to_local().mul_(0.5)


HABITS = test_gradients.HABITS | {"decay shards": decay_shards}


def build(kind):
    """A kind that ends in a number optimizes only that many parameters, and freezes no others."""
    kind, _, count = kind.partition(" ")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    if kind == "fsdp2":
        fully_shard(model[0], mesh=mesh(2))
        fully_shard(model, mesh=mesh(2))
    else:
        cpu = torch.device("cpu")
        if kind == "flat" and count:
            model[0] = FullyShardedDataParallel(model[0], device_id=cpu)
        model = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=kind == "original")
    optimized = list(model.parameters())[: int(count) if count else None]
    return {"model": model, "optim": torch.optim.AdamW(optimized, 0.1)}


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
        if isinstance(model, FullyShardedDataParallel):
            model.clip_grad_norm_(1)  # It counts the gradients that are in no optimizer.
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


@pytest.mark.parametrize("kind", ["fsdp2", "flat", "original", "fsdp2 1", "flat 1", "original 3"])
def test_carried_gradients_are_restored_or_refused(tmp_path, kind):
    expected = {
        (habit, place, stop): "exact"
        for habit in ("to None", "to zeros")
        for place in ("first", "after a pass", "after the save")
        for stop in ([4] if place == "after a pass" else [1, 4])
    }
    decays = ["decay", "decay shards"] if "fsdp2" in kind else ["decay"]
    for habit in "never", *decays:
        expected[habit, "first", 1] = "refused"
        expected[habit, "first", 4] = "exact" if "fsdp2" in kind else "refused"
    expected |= {(habit, "after the save", 4): "refused" for habit in decays}
    for found in shared_ranks(2).run(outcomes, kind, list(expected), tmp_path):
        assert found == expected
