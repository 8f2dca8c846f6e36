import random

import numpy as np
import pytest
import torch

import ckptfast
from ckptfast.format.schema import MalformedError
from ckptfast.tree import rng
from ckptfast.tree.build import build
from ckptfast.tree.flatten import flatten
from tests.support.values import round_trip

BITS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]
MAKERS = [
    random.Random,
    np.random.RandomState,
    *BITS,
    *(lambda seed, bits=bits: np.random.Generator(bits(seed)) for bits in BITS),
]


def draw(generator):
    if type(generator) is random.Random:
        return generator.gauss(0, 1)  # It keeps every other number for the next call.
    if type(generator) is np.random.Generator:
        child = generator.spawn(1)[0] if hasattr(generator, "spawn") else generator  # NumPy 1.25.
        return generator.integers(99, size=3, dtype="u4").tolist(), child.random()
    return generator.random_raw() if type(generator) in BITS else generator.normal()


@pytest.mark.parametrize("make", MAKERS)
def test_a_generator_carries_on_where_it_was(make):
    original, live = make(1), make(2)
    draw(original)
    loaded = round_trip(original)
    assert rng.kind_of(loaded) == rng.kind_of(original)
    rng.copy_state(live, loaded)
    assert draw(round_trip(original)) == draw(live) == draw(original)


@pytest.mark.parametrize(("bits", "key"), [(BITS[0], "pos"), (BITS[3], "buffer_pos")])
def test_a_position_outside_the_state_is_refused(bits, key):
    tree = flatten(bits(0)).tree
    node = tree["p"][0] if key == "buffer_pos" else tree["p"][0]["v"][1]
    node["v"][node["k"].index(key)] = -9
    with pytest.raises(MalformedError, match="position"):
        build(tree, [].__getitem__)


def test_generators_are_read_after_every_state_dict_has_drawn():
    ours, python = torch.Generator(), random.Random(0)

    def numbers(ours, python):
        return [torch.rand(()).item(), torch.rand((), generator=ours).item(), python.random()]

    class Draws(torch.optim.SGD):
        def state_dict(self):
            return {"probe": numbers(ours, python)}

    loaded = round_trip([ckptfast.RNGState(), ours, python, Draws([torch.ones(1)])])
    expected = numbers(ours, python)
    ckptfast.RNGState().load_state_dict(loaded[0])
    assert numbers(*loaded[1:3]) == expected
