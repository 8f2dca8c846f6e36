"""Modules and objects with loading logic of their own get what torch would have given them."""

import collections

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler

import ckptfast
from tests.support.restoring import Attributes, assert_same_state, holder, network, refusal, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


class Clears(nn.Linear):
    def _load_from_state_dict(self, *args):
        nn.init.zeros_(self.weight)
        super()._load_from_state_dict(*args)


class Blends(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict({**state, "bias": (state["bias"] + self.bias) / 2})


class Lenient(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict(state, strict=False)


class Growing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.arange(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table.resize_(state[prefix + "table"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def keeps_its_bias():
    def hook(module, state, prefix, *_):
        state[prefix + "bias"] = module.bias

    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_pre_hook(hook)
    return layer


def excuses_keys():
    def hook(module, keys):
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_post_hook(hook)
    return layer


def with_buffer(value):
    module = nn.Module()
    module.register_buffer("b", value)
    return module


def linear(**changes):
    state = {"weight": torch.randn(2, 2), "bias": torch.randn(2)} | changes
    return {key: value for key, value in state.items() if value is not None}


ACCEPTED = {
    "clears first": (lambda: Clears(2, 2), linear),
    "reads the old value": (lambda: Blends(2, 2), linear),
    "declines a value": (keeps_its_bias, linear),
    "resizes": (lambda: Growing(2), lambda: {"table": torch.arange(5)}),
    "is never strict": (lambda: Lenient(2, 2), lambda: linear(old=1)),
    "excuses keys": (excuses_keys, lambda: linear(old=torch.ones(1))),
    "renames keys": (
        lambda: parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: linear(weight=None, weight_g=torch.randn(2, 1), weight_v=torch.randn(2, 2)),
    ),
    "predates a counter": (
        lambda: nn.BatchNorm1d(2, affine=False),
        lambda: {"running_mean": torch.randn(2), "running_var": torch.rand(2)},
    ),
    "has a scalar": (lambda: with_buffer(torch.tensor(0.0)), lambda: {"b": torch.ones(1)}),
    "has a mask": (lambda: with_buffer(torch.zeros(2).bool()), lambda: {"b": torch.ones(2).byte()}),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_a_strict_restore_equals_a_strict_load_state_dict(path, case):
    make, saved = ACCEPTED[case]
    torch.save(saved(), path)
    ours, theirs = (torch.manual_seed(0) and make() for _ in range(2))
    theirs.load_state_dict(torch.load(path))
    report = ckptfast.restore(ours, path)
    assert (report.missing, report.unexpected) == ((), ())
    assert_same_state(ours, theirs)


def test_what_the_logic_did_is_reported(path):
    ckptfast.save({"grows": Growing(5), "lenient": linear(old=1)}, path)
    report = ckptfast.restore({"grows": Growing(2), "lenient": Lenient(2, 2)}, path)
    assert report.resized == {"grows/table": ((2,), (5,))}
    assert set(report.skipped) == {"lenient/old"}
    assert report.restored == ("grows/table", "lenient/weight", "lenient/bias")


def test_keys_that_the_logic_rejects_are_missing_and_unexpected(path):
    ckptfast.save(linear(bias=None, old=torch.ones(1)), path)
    with pytest.raises(ckptfast.StateMismatchError, match="does not fit") as caught:
        ckptfast.restore(Clears(2, 2), path)
    for report in caught.value.report, ckptfast.restore(Clears(2, 2), path, strict=False):
        assert (report.missing, report.unexpected) == (("bias",), ("old",))
    assert caught.value.report.changed


@pytest.mark.parametrize("make", [lambda: Lenient(2, 2), excuses_keys])
def test_a_tensor_that_a_module_tolerates_not_to_get_is_missing(path, make):
    ckptfast.save(linear(bias=None), path)
    assert refusal(make(), path).report.missing == ("bias",)
    assert ckptfast.restore(make(), path, strict=False).missing == ("bias",)


def test_a_tensor_that_a_lenient_module_drops_is_unexpected(path):
    ckptfast.save(linear(bias=None, old=torch.ones(1)), path)
    with pytest.raises(ckptfast.StateMismatchError) as caught:
        ckptfast.restore(Lenient(2, 2), path)
    assert (caught.value.report.missing, caught.value.report.unexpected) == (("bias",), ("old",))


def test_a_key_that_a_hook_throws_away_is_not_called_restored(path):
    ckptfast.save(linear(), path)
    live = nn.Linear(2, 2)
    live.register_load_state_dict_pre_hook(lambda module, state, *_: state.pop("bias"))
    with pytest.raises(ckptfast.StateMismatchError, match="does not fit"):
        ckptfast.restore(live, path)
    report = ckptfast.restore(live, path, strict=False)
    assert (report.restored, report.missing) == (("weight",), ("bias",))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_restored(path):
    saved, live = (torch.jit.script(network(seed)) for seed in (0, 1))
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)


def test_logic_that_takes_nothing_is_an_error_even_without_strict(path):
    ckptfast.save({"module." + key: value for key, value in linear().items()}, path)
    with pytest.raises(ckptfast.StateMismatchError, match=r"rename=\{'module.': ''\}"):
        ckptfast.restore(Clears(2, 2), path, strict=False)


def test_the_rest_of_a_model_is_still_checked_first(path):
    ckptfast.save(holder(own=Growing(5), plain=nn.Linear(2, 2)), path)
    refusal(holder(own=Growing(2), plain=nn.Linear(2, 3)), path, "plain.weight: shape")
    ckptfast.save(with_buffer(torch.tensor([0.5])), path)
    refusal(with_buffer(torch.tensor([0])), path, "b: dtype")
    state = nn.BatchNorm1d(2).state_dict()
    del state["num_batches_tracked"]  # Its version says that it had one.
    ckptfast.save(state, path)
    refusal(nn.BatchNorm1d(2), path, "num_batches_tracked")


def test_only_the_keys_that_logic_sees_take_memory(path):
    def make():
        big = checkpoint_wrapper(nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(1 << 16)))
        model = holder(big=big, own=Clears(2, 2))
        model.register_load_state_dict_post_hook(lambda *_: None)
        return model

    saved, live = make(), make()
    ckptfast.save(saved, path)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        ckptfast.restore(live, path)
    assert 0 < sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 100_000
    assert_same_state(live, saved)


def test_a_meta_module_that_clears_itself_gets_the_saved_values(path):
    saved, live = Clears(2, 2), Clears(2, 2, device="meta")
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)


def test_ties_are_checked_under_logic_too(path):
    ckptfast.save(holder(a=nn.Linear(2, 2), b=Clears(2, 2)), path)
    live = holder(a=nn.Linear(2, 2), b=Clears(2, 2))
    live.b.weight = live.a.weight
    refusal(live, path, "b.weight: it is tied to a.weight")


def test_an_optimizer_follows_keys_that_its_module_renames(path):
    def make(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Linear(3, 2))
        return {"model": model, "optim": optim.Adam(model.parameters())}

    with pytest.warns(FutureWarning):
        saved, live = make(nn.utils.weight_norm), make(parametrizations.weight_norm)
    train(*saved.values(), range(2))
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live["optim"], saved["optim"])


class Scaled(nn.Linear):
    """Like a 4-bit layer of bitsandbytes, it saves keys that it does not load."""

    def __init__(self, scale, kind):
        super().__init__(2, 2)
        self.scale, self.kind = torch.tensor(scale), kind

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight.scale"] = self.scale
        state[prefix + "weight.kind"] = torch.tensor(self.kind)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_key_that_is_saved_but_not_loaded_is_put_back_or_refused(path, hooked):
    ckptfast.save(Scaled(2.0, kind=4), path)
    live, other = Scaled(1.0, kind=4), Scaled(1.0, kind=8)
    for module in (live, other) if hooked else ():
        module.register_load_state_dict_pre_hook(lambda *_: None)
    ckptfast.restore(live, path)
    assert live.scale == 2
    with pytest.raises(ckptfast.StateMismatchError, match=r"'weight\.kind'.*differs"):
        ckptfast.restore(other, path)


def test_state_outside_the_state_dict_is_reported(path):
    class Frozen(nn.Linear):
        def state_dict(self):
            return {"bias": self.bias}

    def make():
        model = Frozen(2, 2)
        model.register_buffer("table", torch.ones(2), persistent=False)
        return model

    saved, live = make(), make()
    ckptfast.save(saved, path)
    report = ckptfast.restore(live, path)
    assert torch.equal(live.bias, saved.bias)
    assert list(report.unsaved) == ["weight"]


class Ring:
    def __init__(self, items):
        self.items = items

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        with torch.no_grad():
            self.items[:] = 0
            self.items[:] = state["items"]


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda v: nn.Parameter(torch.tensor(v))])
def test_an_object_that_clears_itself_first_gets_the_saved_values(path, kind):
    ckptfast.save(Ring(kind([1.0, 2.0])), path)
    live = Ring(kind([5.0, 5.0]))
    ckptfast.restore(live, path)
    assert live.items.tolist() == [1, 2]


def test_an_object_gets_separate_values_for_what_it_shared(path):
    ckptfast.save(Attributes(slots=[np.ones(1), np.full(1, 2.0)]), path)
    live = Attributes(slots=[np.zeros(1)] * 2)
    ckptfast.restore(live, path)
    assert [slot.item() for slot in live.slots] == [1, 2]


def test_an_object_keeps_the_parameters_and_shards_that_others_refer_to(path):
    ckptfast.save({"weight": torch.ones(2), "shard": torch.ones(4)}, path)
    weight, local = nn.Parameter(torch.zeros(2)), torch.zeros(2)
    live = Attributes(weight=weight, shard=ckptfast.Sharded(local, (4,), (2,)))
    ckptfast.restore(live, path)
    assert live.weight is weight
    assert weight.tolist() == local.tolist() == [1, 1]


class TakesDicts(Attributes):
    def load_state_dict(self, state):
        self.parts[0].load_state_dict(state["parts"][0])


@pytest.mark.parametrize("cls", [Attributes, TakesDicts])
def test_an_object_within_an_object_is_restored_and_stays(path, cls):
    saved, inner = network(0), network(1)
    ckptfast.save(cls(parts=[saved]), path)
    live = cls(parts=[inner])
    ckptfast.restore(live, path)
    assert live.parts[0] is inner
    assert_same_state(inner, saved)


def test_an_object_that_is_not_there_yet_must_be_made_by_its_owner(path):
    class Makes(Attributes):
        def load_state_dict(self, state):
            self.inner = Attributes(**state["inner"])

    ckptfast.save(Attributes(inner=Attributes(count=1)), path)
    with pytest.raises(ckptfast.StateMismatchError, match="inner: it was an object"):
        ckptfast.restore(Attributes(inner=None), path)
    ckptfast.restore(live := Makes(inner=None), path)
    assert live.inner.count == 1


def test_a_function_is_never_replaced_by_its_name(path):
    ckptfast.save(Attributes(make=network, seen=collections.defaultdict(network, a=1)), path)
    live = Attributes(make=holder, seen=collections.defaultdict(holder))
    report = ckptfast.restore(live, path)
    assert (live.make, live.seen.default_factory, live.seen) == (holder, holder, {"a": 1})
    assert "the live one stays" in report.skipped["make"]
    with pytest.warns(ckptfast.CheckpointWarning, match="'make'.*cannot be called"):
        ckptfast.restore(Attributes(make=None), path)


def test_an_object_decides_about_keys_that_were_not_saved(path):
    def plateau():
        return lr_scheduler.ReduceLROnPlateau(optim.SGD(network(0).parameters()))

    state = plateau().state_dict() | {"best": 0.5}
    del state["patience"]
    ckptfast.save({"sched": state, "ring": {"size": 2}}, path)
    live, ring = plateau(), Ring(torch.zeros(2))
    assert "sched/patience" in ckptfast.restore({"sched": live}, path).skipped
    assert (live.best, live.patience) == (0.5, 10)
    with pytest.raises(ckptfast.StateMismatchError, match="KeyError: 'items'"):
        ckptfast.restore({"ring": ring}, path)
    assert ckptfast.restore({"ring": ring}, path, strict=False).missing == ("ring/items",)


class ClearsItsMoments(optim.Adam):
    def load_state_dict(self, state):
        for entry in self.state.values():
            entry["exp_avg"].zero_()
        super().load_state_dict(state)


def test_an_optimizer_that_clears_itself_first_gets_the_saved_values(path):
    saved, live = (
        {"model": m, "optim": ClearsItsMoments(m.parameters())} for m in map(network, (0, 1))
    )
    for run in saved, live:
        train(*run.values(), range(2))
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert_same_state(live, saved)
