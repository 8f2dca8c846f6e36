"""FSDP1 and ``ZeroRedundancyOptimizer`` on gloo ranks. Gathers give the right values."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer

import ckptfast
from tests.support.partitioned import (
    MANY_WORDS,
    Awkward,
    assert_increments_are_exact,
    batch,
    die_while_saving,
    in_order,
    restore,
    save,
    two_groups,
)
from tests.support.ranks import Died, Ranks, shared_ranks
from tests.support.values import assert_same

BEFORE, AFTER = 3, 3
CPU = torch.device("cpu")
NESTED = {"auto_wrap_policy": ModuleWrapPolicy([nn.Conv1d])}
ORIGINAL = {"use_orig_params": True}
FSDP1 = {
    "flat": {},
    "nested": NESTED,
    "original": {**ORIGINAL, **NESTED},
    "gradients only": {**ORIGINAL, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "not sharded": {**ORIGINAL, "sharding_strategy": ShardingStrategy.NO_SHARD},
    "bf16": {**NESTED, "mixed_precision": MixedPrecision(torch.bfloat16, None, torch.bfloat16)},
}
ZERO = {"zero": {}, "zero buckets": {"parameters_as_bucket_view": True}}
CASES = [*FSDP1, *ZERO]


def build(case, seed, words=11):
    options = {**FSDP1, **ZERO}[case]
    model = Awkward(seed, frozen=case in ZERO or "use_orig_params" in options, words=words)
    model.shift.copy_(model.shift.bfloat16())  # FSDP rounds it, under mixed precision.
    if case in ZERO:
        optimizer = ZeroRedundancyOptimizer(two_groups(model), optim.AdamW, lr=0.01, **options)
        model = nn.parallel.DistributedDataParallel(model)
    else:
        if case == "nested":
            model.frozen = checkpoint_wrapper(model.frozen)
        model = FSDP(model, device_id=CPU, **options)
        groups = two_groups(model) if "use_orig_params" in options else model.parameters()
        optimizer = optim.AdamW(groups, 0.01)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    return {"optim": optimizer, "model": model, "schedule": schedule}


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = state["model"](batch(state["schedule"].last_epoch))
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["schedule"].step()
        losses.append(loss.item())
    return losses


def joined(model, optimizer, weights):
    """The state of each parameter, from the ranks that hold some of it, in their order."""
    own = {
        name.replace("_fsdp_wrapped_module.", ""): optimizer.state[parameter]
        for name, parameter in model.named_parameters()
        if optimizer.state.get(parameter)
    }
    parts = [own] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    if getattr(model, "sharding_strategy", None) == ShardingStrategy.NO_SHARD:
        return own
    moments = {}
    for name in {name for part in parts for name in part}:
        entries = [part[name] for part in parts if name in part]
        moments[name] = {"step": entries[0]["step"]} | {
            key: torch.cat([entry[key] for entry in entries]).view_as(weights[name])
            for key in ("exp_avg", "exp_avg_sq")
        }
    return moments


def gathered(state):
    """The whole weights, and the optimizer's state by parameter name."""
    model, optimizer = state["model"], state["optim"]
    if isinstance(model, FSDP):
        weights = model.state_dict()
    else:
        model, optimizer = model.module, optimizer.optim
        weights = model.state_dict()
    if isinstance(model, FSDP) and not model._use_orig_params:
        moments = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    else:  # On a CPU, torch's gather of these returns one moment for both.
        moments = joined(model, optimizer, weights)
    weights = {**weights, "shift": weights["shift"].float()}
    return copy.deepcopy(in_order({"weights": weights, "moments": moments}))


def run_until_killed(run):
    states = {case: build(case, 0) for case in CASES}
    checkpointer = ckptfast.Checkpointer(run / "run", timeout=10, overlap=True)
    for state in states.values():
        train(state, BEFORE)
    checkpointer.save(BEFORE, states)
    unbroken = {
        case: (gathered(state), train(state, AFTER), gathered(state))
        for case, state in states.items()
    }
    torch.save(unbroken, run / f"{dist.get_rank()}.pt")
    checkpointer.wait()
    die_while_saving(checkpointer, BEFORE + AFTER, states)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp1")
    with Ranks(2) as ranks:
        ranks.start(run_until_killed, folder)
        (outcome,) = ranks.collect([1])
        if not isinstance(outcome, Died):
            raise outcome
    return folder


def unbroken(run, case, rank=0):
    return torch.load(run / f"{rank}.pt")[case]


def resume(run, case):
    state = build(case, 1)
    saved, losses, end = unbroken(run, case, dist.get_rank())
    for _ in "into new objects", "back in time":
        with ckptfast.Checkpointer(run / "run") as checkpointer, warnings.catch_warnings():
            warnings.simplefilter("error", ckptfast.CheckpointWarning)
            assert checkpointer.resume({case: state}, select=case) == BEFORE
        assert train(state, AFTER) == losses
        assert_same(gathered(state), end)
        with torch.no_grad():  # FSDP keeps the weights that it gathers for this.
            state["model"](batch(0))
    assert not restore({case: state}, run / "run").unsaved
    assert_same(gathered(state), saved)


@pytest.mark.parametrize("case", CASES)
def test_a_run_killed_in_a_save_resumes_bit_for_bit(run, case):
    shared_ranks(2).run(resume, run, case)


@pytest.mark.parametrize("case", ["nested", "original", "zero buckets"])
def test_incremental_saves_are_exact(tmp_path, case):
    large = functools.partial(build, case, words=MANY_WORDS)
    shared_ranks(2).run(assert_increments_are_exact, tmp_path, large, train)


@pytest.mark.parametrize("case", CASES)
def test_one_plain_process_restores_it_into_a_plain_model(run, case):
    model = Awkward(1, frozen=case in ZERO or "use_orig_params" in FSDP1[case])
    optimizer = optim.AdamW(p for p in model.parameters() if p.requires_grad)
    targets = {case: {"model": model, "optim": optimizer}}
    ckptfast.restore(targets, run / "run", select=[(case, "model"), (case, "optim", "state")])
    moments = {n: optimizer.state[p] for n, p in model.named_parameters() if p.requires_grad}
    found = {"weights": model.state_dict(), "moments": moments}
    assert_same(in_order(found), unbroken(run, case)[0])


def reshard(run, case, into, path):
    state = build(into, 1)
    restore({case: state}, run / "run")
    assert_same(gathered(state), unbroken(run, case)[0])
    train(state, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckptfast.CheckpointWarning)
        save(state, path)
        loaded = ckptfast.load(path)["optim"]["state"]
    assert {entry["step"].item() for entry in loaded.values()} == {BEFORE + 1}


@pytest.mark.parametrize(
    ("case", "into"),
    [*((case, case) for case in CASES), ("flat", "nested"), ("original", "zero")],
)
def test_it_restores_on_three_ranks_and_wrapped_in_another_way(run, tmp_path, case, into):
    shared_ranks(3).run(reshard, run, case, into, tmp_path / "ckpt")


def resume_without_the_model(case, path):
    first, second = build(case, 0), build(case, 0)
    for state in first, second:
        train(state, 2)
    save(first["optim"], path)
    getattr(second["optim"], "optim", second["optim"]).state.clear()
    restore(second["optim"], path)
    assert train(second, 2) == train(first, 2)


@pytest.mark.parametrize("case", ["flat", "original", "zero"])
def test_an_optimizer_without_its_model_resumes_on_as_many_ranks(tmp_path, case):
    shared_ranks(2).run(resume_without_the_model, case, tmp_path / "ckpt")


def restore_from_another_key(path):
    with pytest.raises(ckptfast.StateMismatchError, match="net"):
        restore({"net": build("flat", 0)["model"]}, path)


def test_a_model_that_was_not_saved_is_reported(tmp_path):
    ckptfast.save({"model": Awkward(0)}, tmp_path / "ckpt")
    shared_ranks(2).run(restore_from_another_key, tmp_path / "ckpt")


class Factored(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["blocks"] = torch.zeros(2)


def save_unsupported(path):
    def refused(state, cause):
        with pytest.raises(ckptfast.UnsupportedTypeError, match=f"'x'.*{cause}"):
            save(state, path)

    model = FSDP(nn.Linear(4, 4), device_id=CPU)
    optimizer = Factored(model.parameters())
    optimizer.step()
    refused({"model": model, "x": optimizer}, "'blocks'")
    with FSDP.summon_full_params(model):
        refused({"x": model}, "summon_full_params")
    model.module.register_state_dict_post_hook(lambda *_: None)
    refused({"x": model}, "changes its own state_dict")
    permuted = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    refused({"x": FSDP(permuted, device_id=CPU)}, "channels_last")
    parameters = nn.Linear(2, 2).parameters()
    overlapped = ZeroRedundancyOptimizer(parameters, optim.Adam, overlap_with_ddp=True)
    refused({"x": overlapped}, "overlap_with_ddp")
    renamed = FSDP(nn.Linear(4, 4), device_id=CPU)
    del renamed._handle.flat_param._fqns  # As in a version of torch that has renamed it.
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"_fqns.*fully_shard"):
        save({"x": renamed}, path)


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    shared_ranks(2).run(save_unsupported, tmp_path / "ckpt")
