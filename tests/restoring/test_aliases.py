"""Values that training has made share memory do so again after a resume."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import ckptfast
from ckptfast.format.schema import MalformedError
from ckptfast.restoring.aliases import _parse
from tests.support.ranks import shared_ranks
from tests.support.restoring import Attributes

# What a job starts with, what step 1 does, and what each later step does. `s` is the state, `m` its
# model, and `z` and `n` make a tensor and an array of zeros.
PROGRAMS = {
    "a row of an array": ("s['a'] = n(3, 3); s['b'] = None", "s['b'] = s['a'][1]", "s['b'] += 1"),
    "a reversed column": ("s['a'] = n(3, 3)", "s['b'] = [s['a'][::-1, 1]]", "s['b'][0][0] += 1"),
    "a row with a target": ("s['a'] = n(3, 3); s['b'] = n(3)", "s['b'] = s['a'][1]", "s['b'] += 1"),
    "a transposed base": ("s['a'] = n(2, 3).T", "s['b'] = s['a'][1]", "s['b'] += 1"),
    "an array of a tensor": ("s['a'] = z(3)", "s['b'] = s['a'].numpy()", "s['a'] += 1"),
    "a tensor of an array": (
        "s['a'] = n(3)",
        "s['b'] = torch.from_numpy(s['a'][1:])",
        "s['a'] += 1",
    ),
    "an array of a weight": ("", "s['b'] = m.weight.detach().numpy()[1]", ""),
    "an array of a moment": ("", "s['b'] = s['optim'].state[m.bias]['exp_avg'].numpy()", ""),
    "an attribute of a weight": ("", "m.b = m.weight.detach().numpy()", ""),
    "a row of an array attribute": ("m.a = n(3, 3); m.b = None", "m.b = m.a[1]", "m.b += 1"),
    "a row of a tensor attribute": ("m.a = z(3, 3); m.b = None", "m.b = m.a[1]", "m.b += 1"),
    "an array attribute that moves on": (
        "m.a = n(3, 3); m.b = m.a[1]",
        "m.b = m.a[2]; m.b += 1",
        "m.b += 1",
    ),
    "a tensor attribute that moves on": (
        "m.a = z(3, 3); m.b = m.a[1]",
        "m.b = m.a[2]; m.b += 1",
        "m.b += 1",
    ),
    "a key in an array attribute": ("m.a = n(3, 3)", "s['b'] = m.a[1]", "s['b'] += 1"),
    "a key in an attribute": ("m.a = z(3, 3)", "s['b'] = m.a[1]", "s['b'] += 1"),
    "an attribute that moves on": (
        "m.register_buffer('a', z(3, 3)); m.b = m.a[0]",
        "m.b = m.a[1]",
        "m.b += 1",
    ),
    "an object's row": (
        "s['a'] = o = Attributes(a=n(3, 3), b=None)",
        "o.b = o.a[1]",
        "o.b += 1",
    ),
    "two tensors": ("s['a'] = z(3); s['b'] = b = z(3)", "s['a'] = b", "b += 1"),
    "a tensor's row": ("s['a'] = z(3, 3); s['b'] = z(3)", "s['b'] = s['a'][1]", "s['b'] += 1"),
    "two arrays": ("s['a'] = a = n(3); s['b'] = n(3)", "s['b'] = a", "a += 1"),
    "two arrays, the later kept": ("s['a'] = n(3); s['b'] = b = n(3)", "s['a'] = b", "b += 1"),
    "two tensor attributes": ("m.a = z(3); m.b = z(3)", "m.b = m.a", "m.a += 1"),
    "two array attributes": ("m.a = n(3); m.b = n(3)", "m.b = m.a", "m.a += 1"),
    "two buffers": ("m.a = nn.Buffer(z(3)); m.b = nn.Buffer(z(3))", "m.b = m.a", "m.a += 1"),
    "a key and an attribute": ("s['a'] = z(3); m.b = z(3)", "m.b = s['a']", "m.b += 1"),
    "a key and a weight": ("s['a'] = z(2)", "s['a'] = m.bias.detach()", ""),
    "an average and a weight": ("s['a'] = nn.Linear(2, 2)", "s['a'].bias.data = m.bias.data", ""),
}


def picture(value):
    if isinstance(value, nn.Module):
        return picture([*value.state_dict().values(), *(getattr(value, k, None) for k in "ab")])
    if isinstance(value, Attributes):
        return picture([value.a, value.b])
    if isinstance(value, list):
        return list(map(picture, value))
    return None if value is None else (type(value), value.tolist())


def run(folder, program, stop):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters(), 0.1)}
    names = {**globals(), "s": state, "m": model, "z": torch.zeros, "n": lambda *s: np.zeros(s)}
    exec(program[0], names)
    with ckptfast.Checkpointer(folder) as ckpt:
        for step in range((ckpt.resume(state) or 0) + 1, stop + 1):
            model(torch.ones(2)).square().sum().backward()
            state["optim"].step()
            state["optim"].zero_grad()
            exec(program[min(step, 2)], names)
            ckpt.save(step, state)
    return picture([model, state.get("a"), state.get("b")])


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, name):
    resumed = [run(tmp_path / "a", PROGRAMS[name], stop) for stop in (1, 2, 3)]
    assert resumed[-1] == run(tmp_path / "b", PROGRAMS[name], 3)


def resume_own_rows(folder):
    rank = torch.distributed.get_rank()

    def make():
        return {"a": ckptfast.PerRank(np.zeros((3, 2))), "b": ckptfast.PerRank(None)}

    saved, live = make(), make()
    saved["b"].value = saved["a"].value[rank] if rank < 2 else np.zeros(2)
    with ckptfast.Checkpointer(folder) as ckpt:
        ckpt.save(1, saved)
        ckpt.resume(live)
    live["b"].value += 1
    return live["a"].value[:, 0].tolist()


def test_each_rank_gets_its_own_view(tmp_path):
    assert list(shared_ranks(3).run(resume_own_rows, tmp_path)) == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_parameters_that_training_has_tied_must_be_tied_before_a_resume(tmp_path):
    def make(tied):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if tied:
            model[1].weight = model[0].weight
        return {"model": model, "optim": optimizer}

    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, make(True))
        with pytest.raises(ckptfast.StateMismatchError, match=r"was tied to model/0\.weight"):
            ckpt.resume(make(False))
        assert ckpt.resume(make(True)) == 1


def test_an_excluded_or_cast_base_leaves_the_saved_values(tmp_path):
    base = torch.arange(4.0)
    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": base, "b": base.numpy()[2:]})
        for own, options in (torch.zeros(4), {"exclude": "a"}), (torch.zeros(4).double(), {}):
            ckpt.resume(live := {"a": own, "b": None}, **options)
            own.zero_()
            assert live["b"].tolist() == [2, 3]


def test_an_alias_follows_a_renamed_base(tmp_path):
    base = np.arange(4.0)
    with ckptfast.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": base, "b": base[2:]})
        ckpt.resume(live := {"c": np.zeros(4), "b": None}, rename={"a": "c"})
    live["c"] += 1
    assert live["b"].tolist() == [3, 4]


@pytest.mark.parametrize("at", range(7))
@pytest.mark.parametrize("junk", [None, [[]], 1.5])
def test_a_malformed_row_is_refused(at, junk):
    row = [["b"], "tensor", "float32", [2], [4], 8, ["a"], ["float32", [4], [4]]]
    assert _parse(json.dumps(row)).offset == 8
    row[at] = junk
    with pytest.raises(MalformedError):
        _parse(json.dumps(row))
