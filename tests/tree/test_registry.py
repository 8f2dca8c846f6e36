import dataclasses
import enum
from collections import defaultdict
from fractions import Fraction

import pytest
import torch

from ckptfast import CheckpointWarning, UnsupportedTypeError, register
from ckptfast.format.walk import SCALARS
from ckptfast.tree import registry
from ckptfast.tree.build import build
from ckptfast.tree.flatten import flatten
from ckptfast.tree.flattener import _HANDLERS
from ckptfast.tree.stages import Stages
from tests.support.values import assert_same, round_trip


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    for name in ("_by_target", "_by_name", "_by_qualified_name"):
        monkeypatch.setattr(registry, name, dict(getattr(registry, name)))


def test_encode_and_decode_may_use_any_saveable_value():
    class Scaled(torch.Tensor):
        pass

    register(Fraction, name="fraction", encode=str, decode=Fraction)
    register(
        Scaled,
        name="scaled",
        encode=lambda tensor: tensor.as_subclass(torch.Tensor),
        decode=lambda tensor: tensor.as_subclass(Scaled),
    )
    value = {Fraction(1, 3): torch.ones(2).as_subclass(Scaled)}
    assert_same(round_trip(value), value)


def test_a_dataclass_is_not_initialised_twice():
    @dataclasses.dataclass
    class Config:
        width: int

        def __post_init__(self):
            self.width *= 2
            self.derived = self.width + 1

    register(Config, name="config")
    assert vars(round_trip(Config(2))) == {"width": 4, "derived": 5}


def test_a_dataclass_may_gain_fields_that_have_defaults():
    def define(*fields):
        return register(dataclasses.make_dataclass("Config", fields, slots=True), name="config")

    tree = flatten({"config": define("width")(3)}).tree
    newer = define("width", ("depth", int, 7))
    assert build(tree, None) == {"config": newer(3, 7)}
    define("width", "heads")
    with pytest.raises(UnsupportedTypeError, match=r"'config'.*'heads' was not saved"):
        build(tree, None)


def test_flags_and_integer_enums_keep_their_class():
    access = register(enum.Flag("Access", "READ WRITE"), name="access")
    level = register(enum.IntEnum("Level", "LOW HIGH"), name="level")
    value = {level.HIGH: [access.READ | access.WRITE, access(0)]}
    assert_same(round_trip(value), value)


def test_a_subclass_of_a_registered_class_is_not_taken_for_it():
    base = register(dataclasses.make_dataclass("Base", ["x"]), name="base")
    with pytest.warns(CheckpointWarning, match="Derived"):
        loaded = round_trip(type("Derived", (base,), {})(1))
    assert (loaded.x, isinstance(loaded, base)) == (1, False)


def test_a_class_is_an_inert_name_until_it_is_registered():
    tree = flatten([torch.nn.GELU, torch.relu]).tree
    names = build(tree, None)
    with pytest.raises(UnsupportedTypeError, match=r"register\(it, name='torch.nn.*GELU'"):
        names[0]()
    assert flatten(names).tree == tree
    register(torch.nn.GELU, name="gelu")
    register(torch.relu, name="relu")
    assert build(tree, None) == [torch.nn.GELU, torch.relu]


def test_a_registered_lambda_can_be_a_default_factory():
    factory = register(lambda: 7, name="seven")
    assert round_trip(defaultdict(factory))["new"] == 7


def test_a_registered_module_class_is_still_saved_as_its_state():
    register(torch.nn.Linear, name="linear")
    assert list(round_trip(torch.nn.Linear(1, 1))) == ["weight", "bias"]


def test_mistakes_are_refused_at_registration():
    register(Fraction, name="taken", encode=str, decode=Fraction)
    with pytest.raises(ValueError, match=r"already registered, for fractions\.Fraction"):
        register(torch.nn.GELU, name="taken")
    with pytest.raises(ValueError, match="already saves"):
        register(dict, name="dict", encode=str, decode=str)
    with pytest.raises(ValueError, match="name must be"):
        register(Fraction, name="")
    with pytest.raises(TypeError, match="go together"):
        register(Fraction, name="half", encode=str)
    with pytest.raises(TypeError, match="class or a function"):
        register(Fraction(1), name="instance")


def test_the_classes_that_cannot_be_given_a_coding_are_those_that_flatten_handles():
    assert _HANDLERS.keys() - {object} | SCALARS == registry.BUILT_IN_ENCODINGS | {Stages}
    with pytest.raises(ValueError, match="already saves"):
        registry.register(Stages, encode=list, decode=Stages)
