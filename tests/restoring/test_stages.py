"""Pipeline stages: whatever the cut, training goes on as that of the whole model does."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

import ckptfast
from ckptfast import PerRank, Stages
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same

LAYERS = ["emb", "a", "b", "c", "head"]
SCHEDULES = {
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o,
        [
            lr_scheduler.LinearLR(o, 0.1, total_iters=2),
            lr_scheduler.ConstantLR(o),
            lr_scheduler.CosineAnnealingLR(o, 9),
        ],
        [2, 4],
    ),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], 9),
}


class Block(nn.Linear):
    """A layer with state that ``state_dict()`` omits."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0
        self.register_buffer("average", torch.zeros(4), persistent=False)


class Model(nn.ModuleDict):
    def forward(self, value):
        for layer in self.values():
            value = layer(value)
        return value


def whole_model(seed, tied):
    torch.manual_seed(seed)
    layers = {"emb": nn.Embedding(7, 4), **{name: Block() for name in "abc"}}
    layers["head"] = nn.Linear(4, 7, bias=False)
    if tied:
        layers["head"].weight = layers["emb"].weight
    return Model(layers)


def cut_out(model, names):
    stage = copy.deepcopy(model)
    for name in set(LAYERS) - set(names):
        del stage[name]
    return stage


def optimizer(modules, grouping):
    groups = {}
    named = {p: name for each in modules for name, p in each.named_parameters()}
    for parameter, name in named.items():
        layer = name.split(".")[-2].replace("head", "emb")
        rate = {"one": 1, "kind": parameter.dim(), "layer": 1 + LAYERS.index(layer)}[grouping]
        groups.setdefault(rate, []).append(parameter)
    return torch.optim.AdamW([{"params": own, "lr": 0.01 * rate} for rate, own in groups.items()])


def build(cut, seed, *, tied=True, grouping="kind", schedule="exponential", each=True):
    """The state of a rank with these lists of layers, or of the whole model for ``None``."""
    model = whole_model(seed, tied)
    modules = [model] if cut is None else [cut_out(model, names) for names in cut]
    optimizers = [
        optimizer(own, grouping) for own in ([[m] for m in modules] if each else [modules])
    ]
    schedulers = [SCHEDULES[schedule](optim) for optim in optimizers]
    join = Stages if each and cut is not None else lambda parts: parts[0]
    model = model if cut is None else Stages(modules)
    return {"model": model, "optim": join(optimizers), "sched": join(schedulers)}


def parts(value):
    return value if isinstance(value, Stages) else [value]


def train(state, steps):
    for _ in range(steps):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach().sin()
        for block in (m for stage in parts(state["model"]) for m in stage.modules()):
            if isinstance(block, Block):
                block.calls += 1
                block.average += block.bias.detach() * block.calls
        for each in (*parts(state["optim"]), *parts(state["sched"])):
            each.step()
    return state


def assert_continues(state, **options):
    """After two more steps, each stage equals its layers of a whole model that took five."""
    train(state, 2)
    wanted = train(build(None, 0, **options), 5)["model"]
    for stage in parts(state["model"]):
        for name, layer in stage.items():
            assert_same(layer.state_dict(), wanted[name].state_dict())
            if isinstance(layer, Block):
                assert layer.calls == 5
                assert_same(layer.average, wanted[name].average)


def random_cuts(rng, size):
    """Each rank's stages, which are dealt out at random."""
    count = rng.randint(size, len(LAYERS))
    bounds = [0, *sorted(rng.sample(range(1, len(LAYERS)), count - 1)), len(LAYERS)]
    stages = [LAYERS[a:b] for a, b in itertools.pairwise(bounds)]
    rng.shuffle(stages)
    if size == 1 and rng.random() < 0.4:
        return [None]
    return [stages[rank::size] for rank in range(size)]


def own(cuts):
    return cuts[dist.get_rank() if len(cuts) > 1 else 0]


def start(run, cuts, each, options):
    state = build(own(cuts), 0, each=each, **options)
    with ckptfast.Checkpointer(run, distributed=len(cuts) > 1) as ckpt:
        assert ckpt.resume(state) is None
        ckpt.save(2, train(state, 3))


def go_on(run, cuts, each, options):
    state = build(own(cuts), 1, each=each, **options)
    with ckptfast.Checkpointer(run, distributed=len(cuts) > 1) as ckpt:
        assert ckpt.resume(state) == 2
    assert_continues(state, **options)


@pytest.mark.parametrize("seed", range(24))
def test_any_cut_resumes_as_any_other(tmp_path, seed):
    rng = random.Random(seed)
    options = {
        "tied": rng.random() < 0.7,
        "grouping": rng.choice(["one", "kind", "layer"]),
        "schedule": rng.choice(list(SCHEDULES)),
    }
    for job in start, go_on:
        size = rng.choice([1, 2, 2, 3])
        arguments = tmp_path, random_cuts(rng, size), rng.random() < 0.5, options
        job(*arguments) if size == 1 else shared_ranks(size).run(job, *arguments)


HALVES = [["emb", "a"], ["b", "c", "head"]]
V = [["emb", "head"], ["a", "b", "c"]]


@pytest.mark.parametrize("each", [False, True])
def test_stages_may_hold_equal_copies_under_one_name(tmp_path, each):
    cut = [["emb", "a"], ["b", "c", "emb", "head"]]
    ckptfast.save_async(train(build(cut, 0, each=each), 3), tmp_path / "c").result()
    for target in cut, None:
        state = build(target, 1, each=each)
        ckptfast.restore(state, tmp_path / "c")
        for block in (m for s in parts(state["model"]) for m in s.values() if isinstance(m, Block)):
            assert block.average.any()
        train(state, 2)
        wanted = train(build(None, 0), 5)["model"]["emb"].weight
        for stage in parts(state["model"]):
            assert_same(stage["emb"].weight, wanted)


def test_a_loaded_checkpoint_of_stages_fits_the_whole_model(tmp_path):
    ckptfast.save(train(build(HALVES, 0), 3), tmp_path / "c")
    model = whole_model(1, tied=False)
    model.load_state_dict(ckptfast.load(tmp_path / "c")["model"])
    assert_same(
        model.state_dict()["c.bias"], train(build(None, 0), 3)["model"].state_dict()["c.bias"]
    )


@pytest.mark.parametrize("cut", [HALVES, None])
def test_an_exported_optimizer_of_stages_is_refused_with_a_remedy_that_works(tmp_path, cut):
    ckptfast.save(train(build(HALVES, 0), 3), tmp_path / "c")
    ckptfast.convert(tmp_path / "c", tmp_path / "c.pt")
    with pytest.raises(ckptfast.StateMismatchError, match="restore from the original checkpoint"):
        ckptfast.restore(state := build(cut, 1), tmp_path / "c.pt")
    ckptfast.restore(state, tmp_path / "c")
    assert_continues(state)


def test_renumbered_stages_of_one_rank_are_refused(tmp_path):
    stages = Stages([nn.Sequential(nn.Linear(2, 2)) for _ in range(2)])
    with pytest.raises(ckptfast.CheckpointError, match=r"two stages use the name '0\.weight' for"):
        ckptfast.save({"model": stages}, tmp_path / "c")


def save_renumbered(path, width, wrap):
    torch.manual_seed(rank := dist.get_rank())
    stages = Stages([nn.Sequential(nn.Linear(2, 2 + width * rank))])
    ckptfast.save({"model": PerRank(stages) if wrap else stages}, path, group=dist.group.WORLD)


@pytest.mark.parametrize("width", [0, 1])
def test_renumbered_stages_of_two_ranks_are_refused(tmp_path, width):
    for error in shared_ranks(2).attempt(save_renumbered, tmp_path / "c", width, False):
        assert "'model/0.weight': the stages of two ranks use this name" in str(error)
    with pytest.raises(ckptfast.CheckpointNotFoundError):
        ckptfast.load(tmp_path / "c")
    shared_ranks(2).run(save_renumbered, tmp_path / "c", width, True)


def test_a_layer_that_no_stage_has_is_unexpected(tmp_path):
    ckptfast.save(train(build(None, 0), 1), tmp_path / "c")
    with pytest.raises(ckptfast.StateMismatchError) as caught:
        ckptfast.restore(build([["emb", "a"], ["c", "head"]], 0), tmp_path / "c")
    assert set(caught.value.report.unexpected) == {
        f"{lead}model/b.{name}" for lead in ("", "optim/state/") for name in ("weight", "bias")
    }


def test_copies_whose_moments_differ_cannot_be_tied(tmp_path):
    state = train(build(HALVES, 0), 1)
    state["optim"][1].state[state["model"][1]["head"].weight]["exp_avg"] += 1
    ckptfast.save(state, tmp_path / "c")
    with pytest.raises(ckptfast.StateMismatchError, match="their saved values differ"):
        ckptfast.restore(build(None, 0), tmp_path / "c")


def test_accumulating_gradients_follow_their_parameters_unless_a_tie_changes(tmp_path):
    state = build(HALVES, 0)
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().cos()
    ckptfast.save(state, tmp_path / "c")
    ckptfast.restore(state := build([["emb"], ["a", "b"], ["c", "head"]], 1), tmp_path / "c")
    for parameter in state["model"].parameters():
        assert_same(parameter.grad, parameter.detach().cos())
    with pytest.raises(ckptfast.StateMismatchError, match="still accumulating"):
        ckptfast.restore(build(V, 0), tmp_path / "c")
    ckptfast.restore(build(V, 0), tmp_path / "c", exclude="*gradients")


def test_a_frozen_layer_that_was_left_out_is_checked_on_its_new_stage(tmp_path):
    def frozen(cut, seed):
        state = build(cut, seed)
        next(s for s in state["model"] if "b" in s)["b"].requires_grad_(False)
        return state

    ckptfast.save(frozen(HALVES, 0), tmp_path / "c", exclude="model/b.*")
    ckptfast.restore(frozen([["emb", "a", "b"], ["c", "head"]], 0), tmp_path / "c")
    with pytest.raises(ckptfast.StateMismatchError, match="left it out as frozen"):
        ckptfast.restore(frozen([["emb", "a", "b"], ["c", "head"]], 1), tmp_path / "c")


def test_a_constant_that_differs_is_refused_in_any_stage(tmp_path):
    def scaled(cut, scales):
        state = build(cut, 0)
        for stage, scale in zip(parts(state["model"]), scales, strict=True):
            stage.register_buffer("table", torch.arange(4.0) * scale, persistent=False)
        return state

    ckptfast.save(scaled(HALVES, [1, 1]), tmp_path / "c")
    ckptfast.restore(scaled(None, [1]), tmp_path / "c")
    for scales in [1, 2], [2, 1]:
        with pytest.raises(ckptfast.StateMismatchError, match="model/table"):
            ckptfast.restore(scaled(HALVES, scales), tmp_path / "c")
    with pytest.raises(ckptfast.CheckpointError, match="two stages use the name 'table'"):
        ckptfast.save(scaled(HALVES, [1, 2]), tmp_path / "c")


def move_a_layer(folder):
    """Two pipeline ranks with two replicas each, of which one has counted and switched layer b."""
    (half, replica), group = divmod(dist.get_rank(), 2), dist.group.WORLD
    state = build([HALVES[half]], 0)
    if half:
        state["model"][0]["c"].register_buffer("mean", torch.full((2,), float(replica)))
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.resume(state)
        if half and replica:
            state["model"][0]["b"].eval().calls = 7
        for _ in range(2):
            state["optim"][0].step()
        ckpt.save(0, state)
    found = []
    for cut in HALVES, [["emb", "a", "b"], ["c", "head"]]:
        state = build([cut[half]], 1)
        if half:
            state["model"][0]["c"].register_buffer("mean", torch.full((2,), 9.0))
        ckptfast.restore(state, folder, group=group)
        if "b" in (stage := state["model"][0]):
            found.append((stage["b"].calls, stage["b"].training))
        assert not half or stage["c"].mean[0] == replica
    return found


def test_what_differs_by_replica_stays_with_its_rank_or_moves_with_its_layer(tmp_path):
    found = shared_ranks(4).run(move_a_layer, tmp_path)
    assert found == [[(7, False)], [(7, False)], [(0, True)], [(7, False)]]


def save_halves(path):
    with ckptfast.Checkpointer(path) as ckpt:
        ckpt.resume(state := build([HALVES[dist.get_rank()]], 0, grouping="layer"))
        ckpt.save(2, train(state, 3))


def restore_without_optimizer(path, cut):
    state = build([cut[dist.get_rank()]], 0, grouping="layer")
    ckptfast.restore(state, path, exclude="optim", group=dist.group.WORLD)
    return state["sched"][0].last_epoch


def test_a_scheduler_needs_its_optimizer_only_for_a_new_cut(tmp_path):
    shared_ranks(2).run(save_halves, tmp_path)
    assert shared_ranks(2).run(restore_without_optimizer, tmp_path, HALVES[::-1]) == [3, 3]
    for error in shared_ranks(2).attempt(restore_without_optimizer, tmp_path, V):
        assert "saved for other parameter groups" in str(error)


def test_the_schedulers_of_one_ranks_stages_need_no_optimizers_for_the_same_cut(tmp_path):
    saved = train(build(HALVES, 0, grouping="layer"), 3)
    ckptfast.save(saved, tmp_path / "c")
    ckptfast.restore(state := build(HALVES, 1, grouping="layer"), tmp_path / "c", exclude="optim")
    assert [s.state_dict() for s in state["sched"]] == [s.state_dict() for s in saved["sched"]]


def test_a_checkpoint_of_stages_resumes_after_its_conversion_to_one_file(tmp_path):
    shared_ranks(2).run(save_halves, tmp_path / "run")
    ckptfast.convert(tmp_path / "run", tmp_path / "one.ckpt")
    ckptfast.restore(state := build(None, 1, grouping="layer"), tmp_path / "one.ckpt")
    assert_continues(state, grouping="layer")


class App:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert state == self.state


def test_stages_may_be_in_an_objects_state(tmp_path):
    ckptfast.save(App(train(build(HALVES, 0), 3)), tmp_path / "c")
    ckptfast.restore(App(state := build(V, 1)), tmp_path / "c")
    assert_same(state["model"][1]["b"].weight, train(build(None, 0), 3)["model"]["b"].weight)
    assert [each.last_epoch for each in state["sched"]] == [3, 3]


def wrapped(cut, seed):
    """Two pipeline ranks with two replicas each. Their stages are wrapped in different ways."""
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("pp", "dp"))
    model = whole_model(seed, tied=True)
    first, second = (cut_out(model, names) for names in cut[mesh["pp"].get_local_rank() :: 2])
    fully_shard(first, mesh=mesh["dp"])
    second = nn.parallel.DistributedDataParallel(second, process_group=mesh["dp"].get_group())
    modules = Stages([torch.compile(first, backend="eager"), second])
    optimizers = Stages([optimizer([each], "one") for each in modules])
    schedulers = Stages(map(SCHEDULES["lambda"], optimizers))
    return {"model": modules, "optim": optimizers, "sched": schedulers}


def step(state, steps):
    for _ in range(steps):
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach() * 0.5
        for each in (*parts(state["optim"]), *parts(state["sched"])):
            each.step()
    return state


def recut_wrapped(folder):
    group = dist.group.WORLD
    state = wrapped([["emb"], ["a"], ["b", "c"], ["head"]], 0)
    ckptfast.save(step(state, 2), folder / "one", group=group)
    state = wrapped([["emb", "a"], ["b"], ["c"], ["head"]], 1)
    ckptfast.restore(state, folder / "one", group=group)
    ckptfast.save(step(state, 2), folder / "two", group=group)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="fully_shard refuses any ModuleDict")
def test_wrapped_stages_are_cut_anew(tmp_path):
    shared_ranks(4).run(recut_wrapped, tmp_path)
    state, wanted = (build(None, seed, grouping="one", schedule="lambda") for seed in (1, 0))
    ckptfast.restore(state, tmp_path / "two")
    torch.testing.assert_close(
        step(state, 1)["model"].state_dict(), step(wanted, 5)["model"].state_dict()
    )


def save_traced(path):
    from torch.distributed.pipelining import SplitPoint, pipeline

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
    pipe = pipeline(model, (torch.ones(2, 3),), split_spec={"2": SplitPoint.BEGINNING})
    stage = pipe.build_stage(dist.get_rank(), torch.device("cpu"))
    ckptfast.save(Stages([stage]), path, group=dist.group.WORLD)
    return model.state_dict()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="pipeline() cannot split a Sequential")
def test_the_stages_of_torchs_pipelining_have_the_whole_models_names(tmp_path):
    wanted, _ = shared_ranks(2).run(save_traced, tmp_path / "c")
    assert_same(dict(ckptfast.load(tmp_path / "c")), dict(wanted))


def test_bad_stages_are_named(tmp_path):
    state = build(HALVES, 0)
    with pytest.raises(TypeError, match=r"Stages\(\[module\]\)"):
        Stages(nn.Sequential(nn.ReLU()))
    with pytest.raises(TypeError, match="Put this AdamW into one"):
        Stages(state["optim"][0])
    with pytest.raises(TypeError, match="got Model, AdamW"):
        Stages([state["model"][0], state["optim"][0]])
    with pytest.raises(ValueError, match="at least one"):
        Stages([])
    with pytest.raises(ckptfast.CheckpointError, match="joined by their parameters' names"):
        ckptfast.save({"optim": state["optim"]}, tmp_path / "c")
