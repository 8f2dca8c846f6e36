import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptfast import UnsupportedTypeError
from ckptfast.tree.flatten import flatten
from ckptfast.tree.modules import inspect_module, own_metadata
from tests.support.values import assert_same, round_trip


def compiled(module):
    return torch.compile(module, backend="eager")


def network():
    inner = nn.ModuleDict({"module": nn.Linear(2, 2), "_orig_mod": nn.BatchNorm1d(2)})
    return nn.Sequential(inner, nn.Linear(2, 2))


@pytest.mark.parametrize("outer", [nn.DataParallel, compiled, checkpoint_wrapper])
@pytest.mark.parametrize("inner", [nn.DataParallel, compiled, checkpoint_wrapper])
def test_wrappers_are_seen_through_and_real_children_are_kept(outer, inner):
    plain = network()
    model = copy.deepcopy(plain)
    model[0]["_orig_mod"] = inner(model[0]["_orig_mod"])
    model[0] = inner(model[0] if outer is inner else outer(model[0]))
    model = outer(model).cpu()
    assert_same(round_trip(model), plain.state_dict())

    other = network().state_dict()
    state, own_keys, *_ = inspect_module(model)
    own_keys = own_keys or {key: key for key in state}
    assert state["0.module.weight"] is next(model.parameters())
    renamed = type(other)((own_keys[key], value) for key, value in other.items())
    renamed._metadata = own_metadata(model, other._metadata)
    versions = model.state_dict()._metadata
    assert {"version": 2} in renamed._metadata.values()
    assert all(versions[prefix] == entry for prefix, entry in renamed._metadata.items())
    model.load_state_dict(renamed)
    assert_same(round_trip(model), other)


def test_entries_have_kinds_and_only_loose_parameters_have_flags():
    model = nn.BatchNorm1d(2)
    state = {"model": model, "loose": nn.Parameter(torch.ones(1)), "same": model.weight}
    found = {entry.path[-1]: (entry.kind, entry.flags) for entry in flatten(state).entries}
    assert found["weight"] == ("weight", 0)
    assert found["running_mean"] == ("buffer", 0)
    assert found["loose"] == ("other", 3)
    assert_same(round_trip(state), {**state, "model": model.state_dict()})
    state = dict(reversed(state.items()))
    assert_same(round_trip(state), {**state, "model": model.state_dict()})


class Marked(nn.Parameter):
    pass


class NoArguments(nn.Linear):
    def state_dict(self):
        return super().state_dict()


class IgnoresArguments(nn.Linear):
    def state_dict(self, *args, **kwargs):
        return dict(super().state_dict())


class ExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3, "scale": torch.ones(1)}


class Subclassed(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = Marked(self.weight.data)


@pytest.mark.parametrize("cls", [NoArguments, IgnoresArguments, ExtraState, Subclassed])
def test_an_unusual_module_is_saved_as_its_state_dict(cls):
    model = cls(2, 2)
    assert_same(round_trip(model), model.state_dict())
    assert inspect_module(model).state["weight"] is model.weight
    assert [entry.kind for entry in flatten(model).entries[:2]] == ["weight", "weight"]


@pytest.mark.filterwarnings("ignore")
def test_spectral_norm_and_quantized_modules_load_their_own_state():
    for make in (
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2))),
    ):
        model, fresh = make(), make()
        fresh.load_state_dict(round_trip(model))
        assert_same(fresh.state_dict(), model.state_dict())


def test_a_tensor_subclass_in_a_module_is_refused():
    class Packed(torch.Tensor):
        pass

    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(torch.ones(2, 2).as_subclass(Packed))
    with pytest.raises(UnsupportedTypeError, match=r"'model/weight'.*subclass of Tensor"):
        flatten({"model": model})


def test_a_module_that_contains_itself_is_refused():
    model = nn.Sequential()
    model.append(model)
    with pytest.raises(UnsupportedTypeError, match=r"'model'.*its own submodule"):
        flatten({"model": model})
