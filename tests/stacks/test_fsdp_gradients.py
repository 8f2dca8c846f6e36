"""Under FSDP on two ranks, a resume is exact or raises, however the program zeroes gradients."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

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


def wrap(kind, module):
    if kind == "fsdp2":
        return fully_shard(module, mesh=mesh(2))
    strategy = ShardingStrategy.NO_SHARD if kind == "whole" else None
    return FullyShardedDataParallel(
        module, None, strategy, device_id=torch.device("cpu"), use_orig_params=kind != "flat"
    )


def gan_outcomes(kind, cases, folder):
    options = {
        "build": lambda: test_gradients.players(lambda module: wrap(kind, module)),
        "group": dist.group.WORLD,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            case: test_gradients.gan_outcome(folder / str(n), *case, **options)
            for n, case in enumerate(cases)
        }


@pytest.mark.parametrize("kind", ["fsdp2", "flat", "original"])
def test_a_gan_resumes(tmp_path, kind):
    expected = {}
    for habit in "to None", "to zeros":
        expected[habit, "first", (1,)] = expected[habit, "first", (4, 5)] = "exact"
        expected[habit, "after the save", (1,)] = "refused"
        # Only a save or a restore shows which flat parameter has the original ones.
        expected[habit, "after the save", (4,)] = "refused" if kind == "original" else "exact"
    for found in shared_ranks(2).run(gan_outcomes, kind, list(expected), tmp_path):
        assert found == expected


def validated(kind, frozen, stop, syncs, to_none, path):
    """Step after every second batch, validate after each, and zero just after a save would be."""

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[0].bias.requires_grad_(not frozen)
        model = wrap(kind, model)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.1)}

    def train(state, batches):
        model, optim = state.values()
        for batch in batches:
            with contextlib.nullcontext() if syncs or batch % 2 else model.no_sync():
                model(torch.full((2, 4), batch + dist.get_rank() + 1.0)).square().mean().backward()
            if batch % 2:
                optim.step()
            with torch.no_grad():
                result = model(torch.ones(4)).tolist()
            if batch % 2 and batch != batches[-1]:
                optim.zero_grad(to_none)
        return result

    train(state := build(), range(stop))
    try:
        ckptfast.save(state, path, group=dist.group.WORLD)
    except ckptfast.CheckpointError as error:
        return "refused" if "gradients" in str(error) and "exclude=" not in str(error) else error
    ckptfast.restore(state := build(), path, group=dist.group.WORLD)
    return "exact" if train(state, range(stop, 8)) == train(build(), range(8)) else "wrong"


def validated_outcomes(cases, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case: validated(*case, folder / str(n)) for n, case in enumerate(cases)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp1_resumes_after_a_validation_and_within_an_accumulation(tmp_path, ranks):
    expected = {("original", True, stop, True, True): "exact" for stop in (3, 4) if ranks == 2}
    expected["whole", True, 4, True, False] = "refused"  # A validation writes as a backward does.
    for kind in "flat", "original", "whole":
        for to_none in True, False:
            expected |= {(kind, False, stop, True, to_none): "exact" for stop in (1, 3, 4, 5)}
            expected[kind, False, 3, False, to_none] = "refused"
    for found in shared_ranks(ranks).run(validated_outcomes, list(expected), tmp_path):
        assert found == expected


def probe_outcomes(kind, cases, folder):
    def wrap_layers(model):
        for n, layer in enumerate(model if kind != "original" else ()):
            model[n] = wrap(kind, layer)
        return wrap(kind, model)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            case: test_gradients.probe_outcome(
                folder / str(n), *case, lambda: test_gradients.with_head(wrap_layers)
            )
            for n, case in enumerate(cases)
        }


@pytest.mark.parametrize("kind", ["fsdp2", "flat", "original"])
def test_gradients_in_no_optimizer_are_kept_or_discarded(tmp_path, kind):
    expected = {
        (owner, "after the save", to_none, stops): "exact"
        for owner in ("model", "optim")
        for to_none, stops in [(True, (1,)), (True, (3, 4)), (False, (3,))]
    }
    expected["model", "after the save", True, (1,)] = "refused"
    expected["model", "first", True, (1,)] = "exact"
    for found in shared_ranks(2).run(probe_outcomes, kind, list(expected), tmp_path):
        assert found == expected
