import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing._internal.two_tensor import TwoTensor

import ckptfast
from ckptfast.reading.native import SingleCheckpoint
from ckptfast.storage.base import ReplacedError
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks
from tests.support.restoring import (
    assert_same_state,
    holder,
    network,
    refusal,
    state_of,
    step_randomly,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def stepped(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    state = {"model": model, "optim": optim.AdamW(model.parameters())}
    step_randomly(state["optim"])
    return state


def restore_into_sharded_meta_model(path):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    fully_shard(model)
    adam = optim.AdamW(model.parameters())
    ckptfast.restore({"model": model, "optim": adam}, path, group=dist.group.WORLD)
    assert all(adam.state[p]["exp_avg"].placements == p.placements for p in model.parameters())
    plain = stepped(0)
    torch.testing.assert_close(model(torch.ones(2, 3)), plain["model"](torch.ones(2, 3)))
    for module, optimizer in ((model, adam), plain.values()):
        optimizer.zero_grad()
        module(torch.ones(2, 3)).sum().backward()
        for parameter in module.parameters():  # Versions of FSDP reduce differently over gloo.
            parameter.grad.fill_(1)
        optimizer.step()
    for ours, theirs in zip(model.parameters(), plain["model"].parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs)
    return tuple(adam.state[model[0].weight]["exp_avg"].to_local().shape)


def test_a_sharded_meta_model_and_its_fresh_optimizer_train_on(path):
    ckptfast.save(stepped(0), path)
    assert shared_ranks(2).run(restore_into_sharded_meta_model, path) == [(3, 3), (2, 3)]


def restore_state_of_every_kind(path):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    def spread(whole, placement):
        return distribute_tensor(whole, mesh(2), [placement], src_data_rank=None)

    def make():
        model = holder(w=spread(torch.zeros(4, 6), Shard(0)))
        return {"model": model, "optim": Custom(model.parameters())}

    def describe(value):
        if isinstance(value, DTensor):
            return value.placements, describe(value.to_local())
        return (
            list(map(describe, value)) if type(value) is list else (value.tolist(), value.stride())
        )

    torch.manual_seed(0)
    saved, live = make(), make()
    entry = saved["optim"].state[saved["model"].w] = {
        "local": torch.randn(2, 6) + dist.get_rank(),
        "whole": torch.randn(4, 6),
        "factors": [spread(torch.randn(4, 1), Shard(0)), spread(torch.randn(1, 6), Replicate())],
        "columns": spread(torch.randn(4, 6), Shard(1)),
        "scalar": spread(torch.randn(()), Replicate()),
        "pair": DTensor.from_local(
            TwoTensor(torch.randn(2, 6), torch.randn(2, 6)), mesh(2), [Shard(0)]
        ),
    }
    ckptfast.save(saved, path, group=dist.group.WORLD)
    for _ in "fresh", "warm":
        with torch.serialization.safe_globals([TwoTensor]):
            ckptfast.restore(live, path, group=dist.group.WORLD)
        restored = live["optim"].state[live["model"].w]
        for key in entry.keys() - {"pair"}:
            assert describe(restored[key]) == describe(entry[key]), key
        assert restored["pair"].placements == (Shard(0),)
        assert torch.equal(restored["pair"].to_local().b, entry["pair"].to_local().b)


class Custom(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
def test_the_state_of_a_sharded_parameter_comes_back_as_it_was(path):
    shared_ranks(2).run(restore_state_of_every_kind, path)


class Total:
    def __init__(self, value):
        self.value = torch.tensor(value)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
        dist.all_reduce(self.value)


def restore_in_two_orders(path):
    state = dict([("a", Total(1)), ("b", Total(10))][:: -1 if dist.get_rank() else 1])
    ckptfast.save(state, path, group=dist.group.WORLD)
    ckptfast.restore(state, path, group=dist.group.WORLD)
    return state["a"].value.item(), state["b"].value.item()


def test_all_ranks_load_their_targets_in_one_order(path):
    assert shared_ranks(2).run(restore_in_two_orders, path) == [(2, 20)] * 2


def stage(names):
    model = holder(**{name: torch.randn(4) for name in names})
    groups = [{"params": [p], "lr": ord(name)} for name, p in model.named_parameters()]
    return {"model": model, "optim": optim.Adam(groups)}


def restore_stage(path, names):
    state = stage(names[dist.get_rank()])
    state["optim"].param_groups[0]["lr"] = 0
    ckptfast.restore(state, path, group=dist.group.WORLD)
    return state_of(state["optim"])


def test_a_key_is_unexpected_only_if_no_rank_takes_it(path):
    saved = stage("abc")
    step_randomly(saved["optim"])
    ckptfast.save(saved, path)
    _, last = shared_ranks(2).run(restore_stage, path, ["ab", "c"])
    assert_same_state(last["state"][0], saved["optim"].state_dict()["state"][2])
    assert last["param_groups"][0]["lr"] == ord("c")
    for error in shared_ranks(2).attempt(restore_stage, path, ["a", "c"]):
        assert isinstance(error, ckptfast.StateMismatchError)
        assert "model/b" in str(error)
        assert "model/c" not in str(error)


def restore_with_local_names(path):
    model = holder(local=torch.zeros(1))
    rename = {"ab"[dist.get_rank()]: "local"}
    ckptfast.restore(model, path, rename=rename, group=dist.group.WORLD)
    return model.local.item()


def test_stages_may_rename_differently(path):
    ckptfast.save(holder(a=torch.ones(1), b=torch.full((1,), 2.0)), path)
    assert shared_ranks(2).run(restore_with_local_names, path) == [1, 2]


def restore_a_misfit_on_rank_one(path):
    live = network(1, width=4 + dist.get_rank())
    return str(refusal(live, path, group=dist.group.WORLD))


def test_a_mismatch_on_one_rank_changes_nothing_on_any(path):
    ckptfast.save(network(0), path)
    first, second = shared_ranks(2).run(restore_a_misfit_on_rank_one, path)
    assert "rank 1" in first
    assert second in first


def restore_own_file(folder):
    live, path = {"step": 0}, folder / str(dist.get_rank())
    refusal(live, path, "disagree", kind=ckptfast.CoordinationError, group=dist.group.WORLD)


def test_ranks_that_see_different_saves_all_raise(tmp_path):
    for rank in range(2):
        ckptfast.save({"step": rank}, tmp_path / str(rank))
    shared_ranks(2).run(restore_own_file, tmp_path)


def restore_while_rank_one_sees_a_replacement(path):
    live, read = network(2), SingleCheckpoint.try_read
    with pytest.MonkeyPatch.context() as patch:

        def replace(*_):
            patch.setattr(SingleCheckpoint, "try_read", read)
            ckptfast.save(network(1), path)
            raise ReplacedError("replaced")

        if dist.get_rank() == 1:
            patch.setattr(SingleCheckpoint, "try_read", replace)
        ckptfast.restore(live, path, group=dist.group.WORLD)
    assert_same_state(live, network(1))


def test_a_replacement_on_one_rank_makes_all_start_again(path):
    ckptfast.save(network(0), path)
    shared_ranks(2).run(restore_while_rank_one_sees_a_replacement, path)


def ranked_state(value):
    model = network(0)
    model[1].running_mean.fill_(value)
    return {"model": model, "rng": ckptfast.RNGState(), "seen": ckptfast.PerRank([value])}


def save_and_restore_ranked_state(path):
    saved, live = ranked_state(dist.get_rank() + 1), ranked_state(0)
    torch.manual_seed(dist.get_rank())
    ckptfast.save(saved, path, group=dist.group.WORLD)
    expected = torch.rand(1)
    ckptfast.restore(live, path, group=dist.group.WORLD)
    assert torch.rand(1) == expected
    return live["seen"].value, live["model"][1].running_mean[0].item()


def test_per_rank_state_needs_its_own_world_size(path):
    assert shared_ranks(2).run(save_and_restore_ranked_state, path) == [([1], 1), ([2], 2)]
    live = ranked_state(0)
    refusal(live, path, "seen: saved per rank at world size 2, but restored at 1")
    with pytest.warns(ckptfast.CheckpointWarning, match="random number generators at 'rng'"):
        report = ckptfast.restore(live, path, strict=False)
    assert set(report.skipped) == {"rng", "seen"}
    assert (live["seen"].value, live["model"][1].running_mean[0].item()) == ([0], 1)


def restore_a_single_file_on_all(path):
    live = ranked_state(0)
    refusal(live, path, "world size 1, but restored at 2", group=dist.group.WORLD)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = ckptfast.restore(live, path, exclude="seen", group=dist.group.WORLD)
    return list(report.skipped), [warning.category for warning in caught]


def test_one_process_does_not_give_its_generators_to_every_rank(path):
    ckptfast.save(ranked_state(1), path)
    expected = ["rng"], [ckptfast.CheckpointWarning]
    assert shared_ranks(2).run(restore_a_single_file_on_all, path) == [expected] * 2


def save_diverged_steps(path):
    state = stepped(0)
    state["optim"].state[state["model"][0].bias]["step"] -= dist.get_rank()  # It went unused.
    ckptfast.save(state, path, group=dist.group.WORLD)


def test_moments_are_not_restored_without_their_step(path):
    shared_ranks(2).run(save_diverged_steps, path)
    live = stepped(1)
    live["optim"].state.clear()
    refusal(live, path, "0.bias/step: saved per rank")
    ckptfast.restore(live, path, strict=False)
    assert live["model"][0].bias not in live["optim"].state
    assert len(live["optim"].state) == 3
