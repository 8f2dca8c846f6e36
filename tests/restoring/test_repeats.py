"""Containers that were saved as one object come back as one, and no others do."""

import collections
import math
import random

import numpy as np
import pytest
import torch

import ckptfast
from tests.support.restoring import Attributes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


class Copying(Attributes):
    def load_state_dict(self, state):
        vars(self).update({key: list(value) for key, value in state.items()})


class InPlace(Attributes):
    def load_state_dict(self, state):
        self.log.clear()
        self.log.extend(state["log"])


class WithExtraState(torch.nn.Module):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def get_extra_state(self):
        return {"log": self.log}

    def set_extra_state(self, state):
        self.log = state["log"]


def random_state(shape, contents, ties):
    """The three seeds decide the containers' kinds, the numbers in them and which are reused."""
    shapes, numbers, reuses = random.Random(shape), random.Random(contents), random.Random(ties)
    made = []

    def make(depth):
        kind = shapes.choice([list, dict, set, tuple, collections.deque][:: 1 if depth else 2])
        items = [
            make(depth - 1) for _ in range(shapes.randrange(3) if depth and kind is not set else 0)
        ]
        items += [numbers.randrange(2) for _ in range(numbers.randrange(3))]
        if ties is not None and made and reuses.random() < 0.3:
            return reuses.choice(made)
        made.append(dict(zip("abcd", items, strict=False)) if kind is dict else kind(items))
        return made[-1]

    state = {key: make(3) for key in "abc"}
    return state | {"object": Attributes(x=make(2)), "with": {"w": torch.zeros(1), "x": make(2)}}


def picture(value, seen):
    """The value, with each mutable container numbered by its first occurrence."""
    if isinstance(value, Attributes):
        value = vars(value)
    if isinstance(value, int | torch.Tensor):
        return int(value)
    number = None if type(value) is tuple else seen.setdefault(id(value), len(seen))
    if isinstance(value, dict):
        return number, {key: picture(value[key], seen) for key in sorted(value)}
    items = sorted(value) if type(value) is set else value
    return number, type(value), [picture(item, seen) for item in items]


def test_any_aliasing_comes_back_in_any_targets(tmp_path):
    for seed in *range(40), 114, 337:
        saved = random_state(seed, seed, seed)
        with ckptfast.Checkpointer(run := tmp_path / str(seed)) as ckpt:
            ckpt.save(1, saved, blocking=True)
        expected = picture(saved, {})
        assert picture(ckptfast.load(run), {}) == expected, seed
        for ties in seed, None, seed + 1:
            ckptfast.restore(live := random_state(seed, seed + 1, ties), run)
            assert picture(live, {}) == expected, (seed, ties)
        live = {"object": Attributes(), "with": {"w": torch.zeros(1), "x": None}}
        ckptfast.restore(live := live | {"a": [], "b": {}, "c": None}, run)
        assert picture(live, {}) == expected, seed
        with ckptfast.Checkpointer(run) as ckpt:
            ckpt.resume(live := {"object": Attributes(), "with": {"w": torch.zeros(1)}})
        assert picture(live, {}) == expected, seed


@pytest.mark.parametrize("cls", [Attributes, Copying, InPlace, WithExtraState])
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_object_shares_its_list_with_a_key_however_it_loads(path, cls, is_tied):
    log = [1.0, math.nan]
    ckptfast.save({"log": log, "tracker": cls(log=log)}, path)
    log = []
    ckptfast.restore(live := {"log": log, "tracker": cls(log=log if is_tied else [])}, path)
    assert live["log"] is live["tracker"].log is log
    assert repr(log) == "[1.0, nan]"


def test_an_object_keeps_a_list_that_it_has_changed(path):
    class Forgetful(Attributes):
        def load_state_dict(self, state):
            self.log = state["log"][-1:]

    log = [1, 2]
    ckptfast.save({"log": log, "tracker": Forgetful(log=log)}, path)
    ckptfast.restore(live := {"log": None, "tracker": Forgetful(log=[])}, path)
    assert (live["log"], live["tracker"].log) == ([1, 2], [2])


def test_an_object_is_not_asked_again_for_repeats_within_its_own_state(path):
    class Loader(Attributes):
        def state_dict(self):
            assert not self.a, "this would start its workers"
            return super().state_dict()

    log = [1]
    ckptfast.save({"loader": Attributes(a=log, b=[log])}, path)
    ckptfast.restore({"loader": (loader := Loader(a=[], b=[]))}, path)
    assert loader.a is loader.b[0]


def test_an_optimizer_shares_its_setting_with_a_config(path):
    def make():
        model, betas = torch.nn.Linear(1, 1), [0.5, 0.9]
        adam = torch.optim.Adam([{"params": model.parameters(), "betas": betas}])
        return {"model": model, "optim": adam, "config": {"betas": betas}}

    ckptfast.save(make(), path)
    ckptfast.restore(live := make(), path)
    assert live["config"]["betas"] is live["optim"].param_groups[0]["betas"]


def test_a_key_without_a_target_gets_the_one_that_was_filled_in_place(path):
    saved, target = {"w": torch.ones(1)}, {"w": torch.zeros(1)}
    ckptfast.save({"best": [saved], "now": saved}, path)
    ckptfast.restore(live := {"best": None, "now": target}, path)
    assert live["best"][0] is live["now"] is target


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_resume_ties_a_key_without_a_target_to_the_tensor_that_was_filled(tmp_path, zeros):
    saved = zeros(1) + 1
    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"none": saved, "now": saved, "added": [saved], "own": saved})
        ckpt.resume(live := {"none": None, "now": (target := zeros(1)), "own": zeros(1)})
    target += 1
    assert [live["none"][0], live["added"][0][0], live["own"][0]] == [2, 2, 2]


def test_containers_are_made_one_only_if_they_hold_the_same_tensors(path):
    ckptfast.save(dict.fromkeys("abc", {"w": [torch.ones(1)]}), path)  # noqa: RUF024
    shared, own = torch.zeros(1), torch.zeros(1)
    ckptfast.restore(live := {"a": {"w": [shared]}, "b": {"w": [shared]}, "c": {"w": [own]}}, path)
    assert live["a"] is live["b"]
    assert live["a"]["w"][0] is shared
    assert live["c"]["w"][0] is own


def test_a_list_that_is_both_a_key_and_an_attribute_of_a_module_stays_one(tmp_path):
    for step in range(3):
        model = torch.nn.Linear(1, 1)
        model.log = []
        state = {"model": model, "optim": torch.optim.SGD(model.parameters()), "log": model.log}
        with ckptfast.Checkpointer(tmp_path) as ckpt:
            ckpt.resume(state)
            model.log.append(step)
            ckpt.save(step, state)
    assert state["log"] == model.log == [0, 1, 2]


def test_a_target_that_is_filled_in_place_takes_no_value_of_another_key(path):
    ckptfast.save({"now": {"w": torch.ones(1)}, "all": [{"w": 2}, 3]}, path)
    target = {"w": torch.zeros(1)}
    ckptfast.restore(live := {"now": target, "all": [target]}, path)
    assert live == {"now": {"w": 1}, "all": [{"w": 2}, 3]}


def test_repeats_follow_a_rename_and_spare_what_is_excluded(path):
    log = [1]
    ckptfast.save({"a": log, "b": [log], "c": log}, path)
    live = {"a": [], "d": [], "c": [7]}
    ckptfast.restore(live, path, rename={"b": "d"}, exclude="c")
    assert live == {"a": [1], "d": [[1]], "c": [7]}
    assert live["a"] is live["d"][0]


PARTINGS = {
    "the attribute is reset": "model.log = []",
    "the attribute is copied": "model.log = list(model.log)",
    "the key is copied": "state['logs']['first'] = list(model.log)",
    "they stay one": "",
}


@pytest.mark.parametrize("parting", PARTINGS)
@pytest.mark.parametrize("stop", [1, 2])
def test_a_key_and_an_attribute_of_a_module_may_part(tmp_path, parting, stop):
    def run(folder, stop):
        model = torch.nn.Linear(1, 1)
        model.log = []
        state = {"model": model, "logs": {"first": model.log}}
        with ckptfast.Checkpointer(tmp_path / folder) as ckpt:
            for step in range((ckpt.resume(state) or 0) + 1, stop + 1):
                model.log.append(step)
                exec(PARTINGS[parting] if step == 1 else "")
            ckpt.save(stop, state)
        return state["logs"], model.log

    run("a", stop)
    assert run("a", 4) == run("b", 4)


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_an_attribute_does_not_overwrite_the_key_that_it_has_parted_from(tmp_path, zeros):
    for job in range(2):
        model = torch.nn.Linear(1, 1)
        model.mean = zeros(1)
        state = {"model": model, "first": model.mean}
        with ckptfast.Checkpointer(tmp_path) as ckpt:
            if ckpt.resume(state) is None:
                model.mean += 1
                model.mean = model.mean + 1
                ckpt.save(job, state)
        assert (state["first"][0], model.mean[0]) == (1, 2)


def test_a_resume_gives_back_views_of_a_target_and_of_an_optimizer(tmp_path):
    for _ in range(2):
        weight = torch.nn.Parameter(torch.ones(1))
        adam = torch.optim.Adam([weight])
        state = {"optim": adam, "table": torch.zeros(3, 3), "row": None, "held": None}
        with ckptfast.Checkpointer(tmp_path) as ckpt:
            if ckpt.resume(state) is None:
                weight.sum().backward()
                adam.step()
                state |= {"row": state["table"][1], "held": adam.state_dict()}
                ckpt.save(1, state)
        state["row"] += 1
        adam.state[weight]["exp_avg"].fill_(5)
        assert state["table"].sum(1).tolist() == [0, 3, 0]
        assert state["held"]["state"][0]["exp_avg"] == 5
