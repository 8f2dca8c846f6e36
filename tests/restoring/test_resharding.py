import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckptfast
from ckptfast import PerRank, Sharded
from ckptfast.storage.local import LocalLocation
from tests.support.parallel import Net, make_state, mesh, train, whole
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same

STRATEGIES = ["ddp", "fsdp", "hsdp", "tp", "fsdp+tp"]


def save(state, path):
    ckptfast.save(state, path, group=dist.group.WORLD, timeout=30)


def restore(state, path, **options):
    return ckptfast.restore(state, path, group=dist.group.WORLD, timeout=30, **options)


def save_trained(strategy, path):
    state = make_state(strategy)
    train(state, 2)
    save(state, path)
    saved = whole(state)
    train(state, 2, first=2)
    return saved, whole(state)


def resume(strategy, path):
    state = make_state(strategy, seed=1)
    restore(state, path)
    restored = whole(state)
    train(state, 2, first=2)
    return restored, whole(state)


@pytest.mark.parametrize(
    ("source", "other"), list(zip(STRATEGIES, [*STRATEGIES[2:], *STRATEGIES[:2]], strict=True))
)
def test_state_moves_between_meshes_and_world_sizes(tmp_path, source, other):
    path = tmp_path / "ckpt"
    saved, continued = shared_ranks(4).run(save_trained, source, path)[0]
    assert_same(shared_ranks(4).run(resume, source, path)[3], (saved, continued))
    for size, strategy in (4, other), (3, "fsdp"), (2, "tp"):
        assert_same(shared_ranks(size).run(resume, strategy, path)[-1][0], saved)
    plain = make_state("plain", seed=1)
    ckptfast.restore(plain, path)
    assert_same(whole(plain), saved)


def test_a_single_file_restores_into_shards(tmp_path):
    state = make_state("plain")
    train(state, 2)
    ckptfast.save(state, tmp_path / "ckpt")
    assert_same(shared_ranks(4).run(resume, "fsdp+tp", tmp_path / "ckpt")[2][0], whole(state))


def rows_of(whole):
    part = whole.chunk(dist.get_world_size())[dist.get_rank()]
    return Sharded(part, whole.shape, [len(part) * dist.get_rank()])


def save_rows(path):
    save({"w": rows_of(torch.arange(8))}, path)


def restore_rows(path):
    state, opened, open_file = (
        {"w": rows_of(torch.zeros(8, dtype=torch.int64))},
        [],
        LocalLocation.open,
    )
    LocalLocation.open = lambda self: opened.append(self.name) or open_file(self)
    try:
        restore(state, path)
    finally:
        LocalLocation.open = open_file
    return state["w"].local.tolist(), sorted(name[-7] for name in opened if name.endswith(".shard"))


def test_a_rank_opens_only_the_shards_that_it_needs(tmp_path):
    shared_ranks(4).run(save_rows, tmp_path / "ckpt")
    assert shared_ranks(2).run(restore_rows, tmp_path / "ckpt") == [
        ([0, 1, 2, 3], ["0", "1"]),
        ([4, 5, 6, 7], ["2", "3"]),
    ]


def draw_twice(path):
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    save({"rng": ckptfast.RNGState()}, path)
    first = torch.rand(()).item(), random.random()
    restore({"rng": ckptfast.RNGState()}, path)
    return first, (torch.rand(()).item(), random.random())


def test_each_rank_gets_its_own_generators_back(tmp_path):
    firsts, seconds = zip(*shared_ranks(4).run(draw_twice, tmp_path / "ckpt"), strict=True)
    assert firsts == seconds
    assert len(set(firsts)) == 4


def uneven_state(shift):
    norm = nn.BatchNorm1d(2)
    norm.running_mean += dist.get_rank() + shift
    return {"norm": norm, "loss": dist.get_rank() + shift}


def save_uneven(path):
    save(uneven_state(10), path)


def restore_uneven(path, **options):
    state = uneven_state(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ckptfast.CheckpointWarning)
        restore(state, path, **options)
    return state["norm"].running_mean[0].item(), state["loss"]


def test_diverged_state_returns_to_its_rank_and_only_buffers_move(tmp_path):
    path = tmp_path / "ckpt"
    shared_ranks(4).run(save_uneven, path)
    assert shared_ranks(4).run(restore_uneven, path) == [(n, n) for n in range(10, 14)]
    for error in shared_ranks(2).attempt(restore_uneven, path):
        assert isinstance(error, ckptfast.StateMismatchError)
        assert "loss" in str(error)
    assert shared_ranks(2).run(restore_uneven, path, exclude="loss") == [(10, 0), (10, 1)]


def two_copies(path, wrap):
    """Two pairs of ranks, each with its own sharded tensor under one key."""

    def shard(value):
        return distribute_tensor(value, mesh(2, 2)["inner"], [Shard(0)], src_data_rank=None)

    own = torch.arange(5) + 10 * (dist.get_rank() // 2)
    save({"w": wrap(shard(own))}, path)
    target = shard(torch.zeros_like(own))
    restore({"w": wrap(target)}, path)
    assert torch.equal(target.full_tensor(), own)


def bare(value):
    return value


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
@pytest.mark.parametrize("wrap", [bare, PerRank])
def test_sharded_tensors_that_share_a_key_but_differ_are_not_mixed(tmp_path, wrap):
    shared_ranks(4).run(two_copies, tmp_path / "ckpt", wrap)
    firsts = [0, 0, 10, 10]
    assert_same(
        ckptfast.load(tmp_path / "ckpt")["w"], {r: torch.arange(5) + firsts[r] for r in range(4)}
    )
    assert ckptfast.verify(tmp_path / "ckpt").ok


def stage(layers, seed=0, renumber=False):
    """Some of four equal layers, each with its own learning rate, and an optimizer of their own."""
    model = nn.ModuleDict()
    for position, layer in enumerate(layers):
        torch.manual_seed(seed + layer)
        model[str(position if renumber else layer)] = nn.Linear(3, 3)
    groups = [
        {"params": module.parameters(), "lr": 1.0 if seed else 0.01 * (layer + 1)}
        for layer, module in zip(layers, model.values(), strict=True)
    ]
    optim = torch.optim.AdamW(groups)
    if not seed:
        for module in model.values():
            module(torch.ones(3)).square().sum().backward()
        optim.step()
    return {"model": model, "optim": optim}


def own_layers():
    count = 4 // dist.get_world_size()
    return range(count * dist.get_rank(), count * (dist.get_rank() + 1))


def save_stage(path, keys=("model", "optim"), **options):
    state = stage(own_layers(), **options)
    save({key: state[key] for key in keys}, path)


def restore_stage(path, keys=("model", "optim"), **options):
    state, expected = stage(own_layers(), 100, **options), stage(own_layers(), **options)
    restore({key: state[key] for key in keys}, path)
    for key in keys:
        assert_same(whole(state[key]), whole(expected[key]))


def test_pipeline_stages_keep_their_state_and_settings_however_they_are_cut(tmp_path):
    path = tmp_path / "ckpt"
    shared_ranks(2).run(save_stage, path)
    for size in 2, 4, 1:
        shared_ranks(size).run(restore_stage, path)
    assert_same(whole(ckptfast.load(path)), whole(stage(range(4))))


@pytest.mark.parametrize("options", [{"renumber": True}, {"keys": ["optim"]}])
def test_stages_whose_names_clash_return_only_to_their_own_ranks(tmp_path, options):
    path = tmp_path / "ckpt"
    shared_ranks(2).run(save_stage, path, **options)
    shared_ranks(2).run(restore_stage, path, **options)
    for error in shared_ranks(4).attempt(restore_stage, path, **options):
        assert isinstance(error, ckptfast.StateMismatchError)


def zero_state(seed):
    torch.manual_seed(seed)
    model = Net()
    return {"model": model, "optim": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)}


def resume_zero_by_rank(path):
    def per_rank(state):
        return {"model": state["model"], "optim": PerRank(state["optim"].optim)}

    first, second = zero_state(0), zero_state(1)
    train(first, 2)
    save(per_rank(first), path)
    restore(per_rank(second), path)
    for state in first, second:
        train(state, 2, first=2)
    assert_same(whole(second["model"]), whole(first["model"]))


def test_the_inner_optimizer_of_a_zero_one_resumes_by_rank(tmp_path):
    shared_ranks(2).run(resume_zero_by_rank, tmp_path / "ckpt")


def resume_zero_under_a_schedule(path, is_older):
    def make(seed):
        state = zero_state(seed)
        return state | {"sched": torch.optim.lr_scheduler.CosineAnnealingLR(state["optim"], 9)}

    def per_rank(state):
        return state | {"optim": PerRank(state["optim"].optim)}

    def advance(state, steps):
        for step in steps:
            train(state, 1, first=step)
            state["sched"].step()

    first, second = make(0), make(1)
    advance(first, range(3))
    if is_older:  # The inner settings as they are, one step behind.
        save(first | {"optim": PerRank(first["optim"].optim.state_dict())}, path)
        with pytest.raises(ckptfast.StateMismatchError, match="strict=False") as caught:
            restore(per_rank(second), path)
        assert not caught.value.report.changed
        restore(per_rank(second), path, strict=False)
        assert second["optim"].param_groups[0]["lr"] == first["optim"].param_groups[0]["lr"]
        return
    save(per_rank(first), path)
    restore(per_rank(second), path)
    for state in first, second:
        advance(state, range(3, 6))
    assert_same(whole(second["model"]), whole(first["model"]))


@pytest.mark.parametrize("is_older", [False, True])
def test_the_inner_optimizer_of_a_zero_one_resumes_its_schedule(tmp_path, is_older):
    shared_ranks(2).run(resume_zero_under_a_schedule, tmp_path / "ckpt", is_older)


def save_two_steps(folder):
    with ckptfast.Checkpointer(folder) as ckpt:
        for step in 1, 2:
            ckpt.save(step, {"x": step})


def resume_with_a_stale_view(folder, blind):
    hidden, kind, children = "step-00000002.ckpt", LocalLocation.kind, LocalLocation.children
    if dist.get_rank() == blind:
        LocalLocation.kind = lambda self: None if hidden in str(self) else kind(self)
        LocalLocation.children = lambda self: [n for n in children(self) if n != hidden]
    try:
        state = {"x": 0}
        with ckptfast.Checkpointer(folder) as ckpt:
            return ckpt.resume(state), state["x"]
    finally:
        LocalLocation.kind, LocalLocation.children = kind, children


def test_ranks_that_see_different_newest_checkpoints_agree_or_all_raise(tmp_path):
    ranks = shared_ranks(4)
    ranks.run(save_two_steps, tmp_path)
    assert ranks.run(resume_with_a_stale_view, tmp_path, 0) == [(1, 1)] * 4
    for error in ranks.attempt(resume_with_a_stale_view, tmp_path, 2):
        assert isinstance(error, ckptfast.CheckpointNotFoundError)


def keep_best(strategy, start, folder):
    state = make_state(strategy) | start
    with ckptfast.Checkpointer(folder, timeout=30) as ckpt:
        if ckpt.resume(state) is None:
            now = state["model"].state_dict()
            other = torch.arange(9.0).view(3, 3)
            state["best"], state["alias"] = copy.deepcopy(now), now
            state["more"] = [distribute_tensor(other, mesh(dist.get_world_size()), [Shard(0)])]
            state["more"].append(distribute_tensor(other, mesh(dist.get_world_size())))
            state["more"].append(state["more"][1].sum())
            state["whole"] = whole(now)
            ckpt.save(0, state)
    train(state, 1)
    if torch.__version__ >= "2.9":  # Before, FSDP2's first forward pass gave shards new memory.
        assert_same(whole(state["alias"]), whole(state["model"]))
    state["model"].load_state_dict(state["best"])
    assert_same(whole(state["model"]), state["whole"])
    assert {type(each) for each in state["whole"].values()} == {torch.Tensor}
    assert [each.placements for each in state["more"]] == [(Shard(0),), *[(Replicate(),)] * 2]
    for each in state["more"][:2]:
        assert each.full_tensor().flatten().tolist() == list(range(9))
    assert state["more"][2].item() == 36


@pytest.mark.parametrize("start", [{}, dict.fromkeys(["best", "alias", "more", "whole"])])
@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
@pytest.mark.parametrize("first", [1, 2])
def test_a_resume_gives_dtensors_back_where_there_is_no_target(tmp_path, first, strategy, start):
    for size in first, 1, 2, *([3] if strategy == "fsdp" else []):
        shared_ranks(size).run(keep_best, strategy, start, tmp_path)


def average_weights(strategy, folder, stop, options):
    state = make_state(strategy)
    with ckptfast.Checkpointer(folder, timeout=30, **options) as ckpt:
        for step in range((ckpt.resume(state) or 0) + 1, stop + 1):
            train(state, 1, step)
            now = [each.detach() for each in state["model"].parameters()]
            for mean, each in zip(state.setdefault("ema", copy.deepcopy(now)), now, strict=True):
                mean.lerp_(each, 0.25)
            ckpt.save(step, state)
    return whole(state["model"]), list(map(whole, state["ema"]))


@pytest.mark.parametrize("options", [{}, {"incremental": "delta"}])
@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
def test_one_rank_resumes_an_average_of_dtensors_that_training_adds(tmp_path, strategy, options):
    ranks = shared_ranks(1)
    [unbroken] = ranks.run(average_weights, strategy, tmp_path / "a", 4, options)
    for stop in 2, 3, 4:
        [resumed] = ranks.run(average_weights, strategy, tmp_path / "b", stop, options)
    assert_same(resumed, unbroken)
