"""What a restore does to save time on many small tensors changes no result, error or report."""

import gc
import random
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import ckptfast
from ckptfast.tree.dtensors import local_tensor
from tests.support.counting import lines_run
from tests.support.parallel import mesh
from tests.support.ranks import shared_ranks
from tests.support.restoring import holder, step_randomly
from tests.support.shortcuts import without_shortcuts
from tests.support.values import raw_bytes

LAYERS = 8


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state + 1


def with_weight(change):
    def build():
        layer = nn.Linear(3, 3)
        layer.weight = nn.Parameter(change(layer.weight.detach()))
        return layer

    return build


def with_buffer(make, persistent=True):
    def build():
        layer = nn.Linear(3, 3)
        layer.register_buffer("mask", make(), persistent)
        return layer

    return build


def with_hook():
    def double(module, state, lead, *_):
        if f"{lead}weight" in state:
            state[f"{lead}weight"] = state[f"{lead}weight"] * 2

    layer = nn.Linear(3, 3)
    layer.register_load_state_dict_pre_hook(double)
    return layer


def without_memory():
    layer = nn.Linear(3, 3)
    layer.weight.untyped_storage().resize_(0)
    return layer


def for_inference():
    with torch.inference_mode():
        return nn.Linear(3, 3)


SHARDABLE = [
    lambda: nn.Linear(3, 3, bias=False),
    lambda: nn.Linear(3, 1),
    lambda: nn.BatchNorm1d(3),
    lambda: checkpoint_wrapper(nn.Linear(3, 3)),
    lambda: nn.Linear(3, 3, dtype=torch.bfloat16),
    with_buffer(lambda: torch.rand(3) > 0.5),
    with_buffer(lambda: torch.rand(3).round()),
    with_buffer(lambda: torch.rand(3), persistent=False),
]
SAVEABLE = [
    *SHARDABLE,
    lambda: nn.InstanceNorm1d(3, affine=True),
    lambda: Counting(3, 3),
    with_hook,
    with_weight(lambda weight: weight.t()),
    with_weight(lambda weight: weight.double()),
    with_weight(lambda weight: weight[:0]),
]
RESTORABLE = [
    *SAVEABLE,
    lambda: nn.Linear(3, 3, device="meta"),
    lambda: nn.LazyLinear(3),
    with_weight(lambda weight: weight[:1].expand(3, 3)),
    with_weight(lambda weight: weight.repeat(1, 2)[:, ::2]),
    without_memory,
    for_inference,
]
ODD_STATES = [
    lambda state: state.clear(),
    lambda state: state.pop("step"),
    lambda state: state.update(step=3),
    lambda state: state.update(step=torch.tensor(3)),
    lambda state: state.update(exp_avg=state["exp_avg"].double()),
    lambda state: state.update(exp_avg=state["exp_avg"].t().contiguous().t()),
    lambda state: state.update(exp_avg=state["exp_avg_sq"]),
    lambda state: state.update(exp_avg=torch.rand(2)),
    lambda state: state.update(exp_avg=None),
    lambda state: state.update(more=torch.rand(())),
    lambda state: state.update(more=[torch.rand(()), "a"]),
    lambda state: state.update(step=state.pop("step")),
]
OPTIONS = [
    *[{}] * 6,
    {"exclude": "*/exp_avg"},
    {"exclude": "model/[25].*"},
    {"exclude": "optim/state/model/[34].weight/step"},
    {"select": "optim"},
    {"select": ["model", "optim/state/*/step"]},
    {"rename": {"model/1.": "model/2.", "model/2.": "model/1."}},
]


class Plain(optim.Optimizer):
    """Unlike torch's own, it takes state of any shape."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})


def some(dice, count, choices):
    """For each of ``count`` places ``None``, or one of few choices, so that each one recurs."""
    chosen, rate = dice.sample(choices, 2), dice.choice([0, 0, 0.3, 0.6])
    return [dice.choice(chosen) if dice.random() < rate else None for _ in range(count)]


def make_state(seed, *, live, ranks):
    """The saved and the live state of a seed are mostly alike."""
    both, own = random.Random(seed), random.Random(f"{seed} {live}")
    torch.manual_seed(2 * seed + live)
    kinds = some(both, LAYERS, SHARDABLE if ranks else SAVEABLE)
    if live:
        changes = some(own, LAYERS, SHARDABLE if ranks else RESTORABLE)
        kinds = [change or kind for change, kind in zip(changes, kinds, strict=True)]
    is_sharded = ranks and own.random() < 0.6
    is_meta = live and own.random() < 0.15
    with torch.device("meta" if is_meta else "cpu"):
        model = nn.Sequential(*(kind() if kind else nn.Linear(3, 3) for kind in kinds))
    if (both if own.random() < 0.7 else own).random() < 0.2 and not (kinds[3] or kinds[6]):
        model[6].weight = model[3].weight
    if is_sharded:
        fully_shard(model.float(), mesh=mesh(2))
    parameters = list(model.parameters())
    cut = both.choice([0, 5])
    groups = [{"params": part} for part in (parameters[:cut], parameters[cut:]) if part]
    groups[0]["capturable"] = own.random() < 0.2
    optimizer = both.choice([optim.AdamW, Plain])(groups)
    oddities = some(both if own.random() < 0.5 else own, len(parameters), ODD_STATES)
    is_stepped = not live or (not is_meta and own.random() < 0.5)
    for parameter, oddity in zip(parameters, oddities, strict=True):
        if is_stepped and not nn.parameter.is_lazy(parameter):
            state = optimizer.state[parameter]
            state["step"] = torch.rand(())
            for key in "exp_avg", "exp_avg_sq":
                state[key] = torch.empty_like(parameter)
                local_tensor(state[key]).uniform_()
            if oddity:
                oddity(state)
    state = {"model": model, "optim": optimizer}
    return {"optim": optimizer} if both.random() < 0.1 and not is_meta else state


def values_of(state):
    found = dict(state["model"].state_dict(keep_vars=True)) if "model" in state else {}
    for number, group in enumerate(state["optim"].param_groups):
        for position, parameter in enumerate(group["params"]):
            for key, value in state["optim"].state.get(parameter, {}).items():
                found[number, position, key] = value
    return found


def describe(before, after):
    """Each value's bits and layout, and which others it is or shares memory with."""
    objects = {id(value): key for key, value in before.items()}
    memories = {}
    for key, value in after.items():
        if not torch.is_tensor(value) or nn.parameter.is_lazy(value):
            yield key, repr(value)
            continue
        local = local_tensor(value).detach()
        has_memory = not local.is_meta and local.untyped_storage().nbytes()
        yield (
            *(key, type(value), objects.setdefault(id(value), key), value.requires_grad),
            *(value.dtype, value.shape, value.stride(), getattr(value, "placements", None)),
            *(local.device, local.shape, local.stride(), local.untyped_storage().nbytes()),
            has_memory and (memories.setdefault(local.data_ptr(), key), raw_bytes(local)),
        )


def outcome(seed, path, ranks, group):
    dice = random.Random(f"{seed} options")
    options = {**dice.choice(OPTIONS), "strict": dice.random() < 0.5}
    state = make_state(seed, live=True, ranks=ranks)
    before = values_of(state)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            error, report = None, ckptfast.restore(state, path, group=group, **options)
        except (ckptfast.CheckpointError, ValueError) as caught:
            error, report = caught, getattr(caught, "report", None)
    return {
        "kind": type(error).__name__,
        "error": str(error),
        "report": report and repr(vars(report)),
        "warnings": [str(each.message) for each in warned],
        "values": list(describe(before, values_of(state))),
    }


def damage(path, dice):
    file = max(path.iterdir(), key=lambda f: (f.suffix, f.name)) if path.is_dir() else path
    data = bytearray(file.read_bytes())
    data[dice.randrange(len(data) // 4)] ^= 1
    file.write_bytes(data)


def compare(seeds, folder, *, ranks):
    """Returns how often each kind of error came up."""
    group, kinds = dist.group.WORLD if ranks else None, Counter()
    for seed in seeds:
        path, dice = folder / f"{seed}.ckpt", random.Random(f"{seed} file")
        partial = {"exclude": "optim/state/*/exp_avg_sq"} if dice.random() < 0.1 else {}
        ckptfast.save(make_state(seed, live=False, ranks=ranks), path, group=group, **partial)
        if (is_damaged := dice.random() < 0.1) and not (ranks and dist.get_rank()):
            damage(path, dice)
        if ranks:
            dist.barrier()
        # Each rank reads damage alone, or chance would decide when it hears of another's error.
        arguments = seed, path, ranks, None if is_damaged else group
        quick = outcome(*arguments)
        with without_shortcuts():
            full = outcome(*arguments)
        assert quick == full, f"seed {seed}"
        kinds[full["kind"]] += 1
    return kinds


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", [0, 100])
def test_one_process_gets_the_same_either_way(tmp_path, first):
    kinds = compare(range(first, first + 100), tmp_path, ranks=False)
    assert kinds["NoneType"] > 30
    assert kinds["StateMismatchError"] > 10


def test_two_ranks_get_the_same_either_way(tmp_path):
    for kinds in shared_ranks(2).run(compare, range(60), tmp_path, ranks=True):
        assert kinds["NoneType"] > 20
        assert kinds["StateMismatchError"] > 3


def test_states_are_not_alike_if_their_parameters_were_not(tmp_path):
    def state(dtype):
        model = holder(a=torch.rand(2, dtype=dtype), b=torch.rand(2))
        return {"model": model, "optim": Plain(model.parameters())}

    saved, live = state(torch.float64), state(torch.float32)
    for parameter in saved["model"].parameters():
        saved["optim"].state[parameter]["sum"] = torch.rand(2, dtype=torch.float64)
    ckptfast.save(saved, tmp_path / "a.ckpt")
    ckptfast.restore(live, tmp_path / "a.ckpt")
    dtypes = [entry["sum"].dtype for entry in live["optim"].state.values()]
    assert dtypes == [torch.float32, torch.float64]


def experts(count):
    model = holder(**{f"e{number}": holder(w=torch.randn(4)) for number in range(count)})
    return {"model": model, "optim": optim.AdamW(model.parameters())}


def lines_per_tensor(path, strategy, is_stepped):
    group = None if strategy == "alone" else dist.group.WORLD

    def work(count):
        saved, live = experts(count), experts(count)
        for state in saved, live:
            torch.manual_seed(0)
            for parameter in state["model"].parameters():
                parameter.detach().normal_()
            if strategy == "sharded":
                fully_shard(state["model"], mesh=mesh(2))
                state["optim"] = optim.AdamW(state["model"].parameters())
            if state is saved or is_stepped:
                step_randomly(state["optim"])
        ckptfast.save(saved, path, group=group)
        return lines_run(lambda: ckptfast.restore(live, path, group=group))

    work(2)  # For the imports.
    return (work(120) - work(20)) / 100 / 4


@pytest.mark.parametrize("is_stepped", [False, True])
@pytest.mark.parametrize(
    ("strategy", "most"), [("alone", 300), ("replicated", 320), ("sharded", 410)]
)
def test_a_further_tensor_costs_few_lines(tmp_path, strategy, most, is_stepped):
    arguments = tmp_path / "a.ckpt", strategy, is_stepped
    if strategy == "alone":
        assert lines_per_tensor(*arguments) < most
    else:
        assert min(shared_ranks(2).run(lines_per_tensor, *arguments)) < most


@pytest.mark.parametrize(("many", "is_paused"), [(1, True), (100, False)])
def test_the_collector_pauses_only_for_many_tensors_and_never_for_other_objects(
    tmp_path, monkeypatch, many, is_paused
):
    monkeypatch.setattr("ckptfast.restoring.restore._MANY_TENSORS", many)
    seen = []

    class Loader:
        def state_dict(self):
            return {"position": 1}

        def load_state_dict(self, state):
            seen.append(gc.isenabled())

    state = {**experts(2), "loader": Loader()}
    state["optim"].register_load_state_dict_post_hook(lambda _: seen.append(gc.isenabled()))
    ckptfast.save(state, tmp_path / "a.ckpt")
    ckptfast.restore(state, tmp_path / "a.ckpt")
    assert seen == [not is_paused, True]
    assert gc.isenabled()
