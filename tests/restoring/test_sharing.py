"""Targets that share memory or identity end up as they were saved, or the restore fails."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.optim import lr_scheduler

import ckptfast
from tests.support.restoring import network, refusal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


VIEWS = {
    "ends": lambda base: [base[:4], base[2:]],
    "whole and part": lambda base: [base, base[1:2]],
    "transposed": lambda base: [base.view(2, 3), base.view(2, 3).T],
    "windows": lambda base: [base.unfold(0, 3, 1)],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_overlapping_targets_need_saved_values_that_agree(path, kind):
    saved, live = torch.randn(6), torch.zeros(6)
    ckptfast.save(VIEWS[kind](saved), path)
    ckptfast.restore(VIEWS[kind](live), path)
    assert torch.equal(live, saved)

    ckptfast.save([torch.randn(view.shape) for view in VIEWS[kind](saved)], path)
    with pytest.raises(ckptfast.StateMismatchError, match="its memory overlaps") as caught:
        ckptfast.restore(VIEWS[kind](live), path)
    assert caught.value.report.restored == ()


def test_interleaved_targets_do_not_overlap(path):
    ckptfast.save([torch.ones(3), torch.full((3,), 2.0)], path)
    live = torch.zeros(3, 2)
    ckptfast.restore(list(live.unbind(1)), path)
    assert live.tolist() == [[1, 2]] * 3


def with_alias(seed, *, hooked=False):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return {"best": model.state_dict(), "model": model}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("drift", [0, 1])
def test_an_alias_of_a_module_that_was_saved_as_a_copy_becomes_one(path, drift, hooked):
    saved, live = with_alias(0), with_alias(1, hooked=hooked)
    saved["best"] = copy.deepcopy(saved["best"])
    saved["model"][0].weight.data += drift
    ckptfast.save(saved, path)
    ckptfast.restore(live, path)
    assert torch.equal(live["model"][0].weight, saved["model"][0].weight)
    for parameter in live["model"].parameters():
        parameter.data += 1
    torch.testing.assert_close(live["best"], saved["best"], rtol=0, atol=0)
    assert live["best"]["0.weight"] is live["best"]["1.weight"]


@pytest.mark.parametrize("hooked", [False, True])
def test_an_alias_of_a_module_that_was_saved_tied_stays_tied(path, hooked):
    live = with_alias(1, hooked=hooked)
    ckptfast.save(with_alias(0), path)
    ckptfast.restore(live, path)
    assert live["best"]["0.bias"].data_ptr() == live["model"][0].bias.data_ptr()


def test_the_state_dict_of_a_tied_module_is_not_untied(path):
    live = with_alias(1)["best"]
    ckptfast.save({key: torch.randn_like(value) for key, value in live.items()}, path)
    refusal(live, path, "1.weight: it is tied to 0.weight")


@pytest.mark.parametrize("drift", [0, 1])
@pytest.mark.parametrize("tied", [False, True])
def test_plain_targets_are_tied_only_if_they_were_saved_tied(path, tied, drift):
    x = torch.ones(2)
    best = x if tied else x + drift
    ckptfast.save({"x": x, "best": best, "kept": [best]}, path)
    first = torch.zeros(2)
    live = {"x": first, "best": first, "kept": [first.detach()]}
    ckptfast.restore(live, path)
    for each in x, first:
        each += 5
    torch.testing.assert_close(live, {"x": x, "best": best, "kept": [best]}, rtol=0, atol=0)
    assert live["x"] is first
    assert live["kept"][0].data_ptr() == live["best"].data_ptr()


STARTS = {"tensor": torch.zeros, "array": np.zeros, "list": lambda size: [0] * size}


@pytest.mark.parametrize("kind", STARTS)
@pytest.mark.parametrize("container", [list, tuple])
def test_one_value_in_two_places_becomes_two_if_it_was_saved_as_two(path, kind, container):
    make = STARTS[kind]
    ckptfast.save({"pair": container([make(2), make(2)])}, path)
    live = {"pair": container([make(2)] * 2)}
    ckptfast.restore(live, path)
    live["pair"][0][0] = 1
    assert [list(each) for each in live["pair"]] == [[1, 0], [0, 0]]
    ckptfast.save({"pair": container([make(2)] * 2)}, path)
    live = {"pair": container([make(2)] * 2)}
    ckptfast.restore(live, path)
    assert live["pair"][0] is live["pair"][1]


def test_a_copy_of_a_trained_tensor_that_starts_as_that_tensor_is_untied(path):
    x, live = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    ckptfast.save({"best": x.detach().clone(), "x": x}, path)
    ckptfast.restore(state := {"best": live, "x": live}, path)
    assert state["x"] is live
    live.data += 1
    assert (state["best"], state["best"].requires_grad) == (1, False)


@pytest.mark.parametrize("value", [1.0, 2.0])
@pytest.mark.parametrize("save", [ckptfast.save, torch.save], ids=["own", "torch"])
def test_one_dict_under_two_keys_is_untied_if_two_were_saved(path, value, save):
    saved = {"a": {"w": torch.ones(1), "step": 1}, "b": {"w": torch.tensor([value]), "step": 1}}
    save(saved, path)
    first = {"w": torch.zeros(1), "step": 0}
    ckptfast.restore(live := {"a": first, "b": first}, path)
    first["w"] += 5
    assert live == {"a": {"w": 6, "step": 1}, "b": {"w": value, "step": 1}}


@pytest.mark.filterwarnings("ignore:.*(single process|existing checkpoint)")
def test_one_dict_under_two_keys_needs_equal_values_from_a_file_that_records_no_links(path):
    def saved(w):
        return {"a": {"w": torch.ones(1), "step": 1}, "b": {"w": torch.tensor([w]), "step": 1}}

    live = {"w": torch.zeros(1), "step": 0}
    dcp.save(saved(2.0), checkpoint_id=path, no_dist=True)
    refusal({"a": live, "b": live}, path, "b: it is tied to a")
    dcp.save(saved(1.0), checkpoint_id=path, no_dist=True)
    ckptfast.restore({"a": live, "b": live}, path)
    assert live == {"w": 1, "step": 1}


def test_a_container_that_was_saved_twice_stays_one(path):
    ckptfast.save(dict.fromkeys("ab", [1, 2]), path)  # noqa: RUF024
    items = []
    live = dict.fromkeys("ab", items)
    ckptfast.restore(live, path)
    assert live["a"] is live["b"] is items
    assert items == [1, 2]


def test_two_containers_that_were_saved_as_one_become_one(path):
    ckptfast.save(dict.fromkeys("ab", [1, 2]), path)  # noqa: RUF024
    ckptfast.restore(live := {"a": [], "b": None}, path)
    assert live["a"] is live["b"]


def test_one_object_under_two_keys_needs_equal_saved_values(path):
    def scheduler(size):
        return lr_scheduler.StepLR(optim.SGD(network(0).parameters()), size)

    def generator(seed):
        return torch.Generator().manual_seed(seed)

    for make in scheduler, generator:
        live = dict.fromkeys("ab", make(9))
        ckptfast.save({"a": make(1), "b": make(1)}, path)
        assert ckptfast.restore(live, path).restored == ("a", "b")
        ckptfast.save({"a": make(1), "b": make(2)}, path)
        with pytest.raises(ckptfast.StateMismatchError, match="b: it is tied to a") as caught:
            ckptfast.restore(live, path)
        assert not caught.value.report.changed


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_a_mapping_of_tensors_takes_the_saved_order(path, cls):
    ckptfast.save({"cache": cls(b=torch.ones(1), note=1, a=torch.ones(1))}, path)
    first = torch.zeros(1)
    cache = cls(a=first, b=torch.zeros(1))
    ckptfast.restore({"cache": cache}, path)
    assert list(cache) == ["b", "note", "a"]
    assert cache["a"] is first


def test_modules_that_were_saved_as_two_are_not_resumed_as_one(path):
    def make(duplicate):
        model = network(0)
        return {"best": duplicate(model), "model": model, "optim": optim.SGD(model.parameters())}

    ckptfast.save(make(copy.deepcopy), path)
    refusal(make(lambda model: model), path, "model: it is the same module as best")
    ckptfast.restore(make(copy.deepcopy), path)
    ckptfast.restore(dict.fromkeys(["best", "model"], network(1)), path)
    ckptfast.save(make(lambda model: model), path)
    ckptfast.restore(make(lambda model: model), path)


def test_a_group_that_the_script_holds_stays_that_of_the_optimizer(path):
    ckptfast.save(optim.SGD(network(0).parameters(), 0.5), path)
    live = optim.SGD(network(0).parameters(), 0.1)
    group = live.param_groups[0]
    ckptfast.restore(live, path)
    assert live.param_groups[0] is group
    assert group["lr"] == 0.5
