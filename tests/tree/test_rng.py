import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from ckptfast import CheckpointWarning, RNGState, StateMismatchError
from ckptfast.tree.flatten import flatten
from tests.support.values import assert_same, round_trip


def draw():
    return [random.gauss(0, 1), np.random.normal(), torch.randn(3)]


def test_every_generator_continues_where_it_was():
    draw()  # Leaves a spare normal value in Python's and NumPy's.
    state = round_trip(RNGState())
    expected = draw()
    RNGState().load_state_dict(state)
    assert_same(draw(), expected)


def test_its_tensors_belong_to_the_rank():
    flat = flatten({"rng": RNGState()})
    assert flat.per_rank == set(range(len(flat.entries)))
    assert (flat.tree["v"][0]["t"], flat.tree["v"][0]["w"]["t"]) == ("per_rank", "rng")


def test_cuda_is_left_alone_until_it_is_initialised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert RNGState().state_dict()["cuda"] == []


def test_fewer_gpus_give_a_warning_and_the_rest_is_restored(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    state = {**RNGState().state_dict(), "cuda": [torch.zeros(16, dtype=torch.uint8)] * 2}
    expected = draw()
    with pytest.warns(CheckpointWarning, match="2 CUDA devices, but this process has 0"):
        RNGState().load_state_dict(state)
    assert_same(draw(), expected)


def test_the_generator_in_use_follows_a_run_to_a_machine_without_its_device(monkeypatch):
    """With torch.cuda's functions replaced, so it shows only which state goes to which device."""
    states = [torch.tensor([device]) for device in range(4)]
    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: len(states),
        "current_device": lambda: len(states) - 1,
        "get_rng_state_all": states.copy,
        "set_rng_state": lambda state, device: states.__setitem__(device, state),
    }
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    saved = RNGState().state_dict()
    del states[2:]
    with pytest.warns(CheckpointWarning, match="absent devices"):
        RNGState().load_state_dict(saved)
    assert states == [0, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(torch=torch.zeros(3, dtype=torch.uint8)),
        lambda state: state.pop("cuda"),
        lambda state: state["numpy"]["state"].update(pos=1 << 30),
    ],
)
def test_a_bad_state_changes_nothing(damage):
    state = RNGState().state_dict()
    damage(state)
    draw()
    before = RNGState().state_dict()
    with pytest.raises(StateMismatchError, match="random number generators"):
        RNGState().load_state_dict(state)
    assert_same(RNGState().state_dict(), before)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_generators_continue_where_they_were():
    torch.rand(1, device="cuda")
    own = torch.Generator("cuda").manual_seed(3)
    state = round_trip({"rng": RNGState(), "own": own})
    expected = [torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=own)]
    RNGState().load_state_dict(state["rng"])
    again = [torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=state["own"])]
    assert_same(again, expected)


def test_a_state_without_generators_does_not_wait_to_import_them(tmp_path):
    code = """if True:
        import sys, torch
        state, before = torch.nn.Linear(2, 2).state_dict(), set(sys.modules)
        import ckptfast
        ckptfast.save(state, sys.argv[1])
        ckptfast.load(sys.argv[1])
        assert not {"numpy.random", "ckptfast.reports"} & (set(sys.modules) - before)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=True)
