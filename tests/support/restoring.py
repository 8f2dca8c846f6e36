"""Small models and training steps for the tests of restore."""

import copy

import pytest
import torch
from torch import nn

import ckptfast
from tests.support.values import assert_same


def network(seed, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def holder(**tensors):
    """A module with these parameters."""
    module = nn.Module()
    for name, tensor in tensors.items():
        setattr(module, name, tensor if isinstance(tensor, nn.Module) else nn.Parameter(tensor))
    return module


class Attributes:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))

        def loss(batch=batch):
            optimizer.zero_grad()
            value = model(batch).square().mean()
            value.backward()
            return value

        optimizer.step(loss)
        if scheduler is not None:
            scheduler.step()


def step_randomly(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()


def state_of(value):
    """A copy of everything that a restore could change."""
    if type(value) is dict:
        return {key: state_of(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(state_of, value))
    return copy.deepcopy(value.state_dict() if hasattr(value, "state_dict") else value)


def assert_same_state(actual, expected):
    assert_same(state_of(actual), state_of(expected))


def refusal(targets, path, match=None, kind=ckptfast.StateMismatchError, **options):
    """The error of a restore that must fail and change nothing."""
    before = state_of(targets)
    with pytest.raises(kind, match=match) as caught:
        ckptfast.restore(targets, path, **options)
    assert_same(state_of(targets), before)
    assert not caught.value.report.changed
    assert not caught.value.report.complete
    return caught.value


def flip_a_bit_of(tensor, path):
    """Damage a tensor that is small enough to be stored as it is."""
    data = bytearray(path.read_bytes())
    data[data.index(tensor.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
