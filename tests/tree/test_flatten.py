import argparse
import functools
import gc
import pickle
import sys
from collections import OrderedDict, defaultdict
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from ckptfast import CheckpointWarning, PerRank, RNGState, Sharded, UnsupportedTypeError
from ckptfast.format import limits, tags
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.tree import atoms
from ckptfast.tree.build import build
from ckptfast.tree.flatten import flatten
from tests.support.values import DTYPES, assert_same, every_value, patterned, round_trip, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental|deprecated)")


def test_every_value_comes_back_exactly():
    assert_same(round_trip(every_value()), every_value())


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (0.0, -0.0),
        (1, True),
        ([1], (1,)),
        ({"a": 1, "b": 1}, {"b": 1, "a": 1}),
        (torch.zeros(1), -torch.zeros(1)),
        (torch.zeros(1), torch.zeros(1, requires_grad=True)),
        (torch.zeros(1), torch.zeros(1, dtype=torch.int32)),
        (np.zeros(2), np.zeros((1, 2))),
    ],
)
def test_the_comparison_tells_near_values_apart(a, b):
    with pytest.raises(AssertionError):
        assert_same({"x": a}, {"x": b})


def test_the_tags_and_the_table_of_atoms_agree():
    assert set(atoms.BY_TAG) == tags.SIMPLE_ATOMS


def test_every_tag_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/format/values.md").read_text()
    every = tags.MAPPINGS | tags.SEQUENCES | tags.WRAPPERS | tags.ATOMS
    assert [tag for tag in every if f"`{tag}`" not in page] == []


def test_every_dtype_of_this_torch_can_be_saved():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    dense = {dtype for dtype in dtypes if not str(dtype).startswith("torch.q")}
    assert {str(dtype)[6:] for dtype in dense} <= set(ITEM_SIZES)
    for dtype in dense:
        assert_same(round_trip(patterned(dtype, 3, 2).t()), patterned(dtype, 3, 2).t())


@st.composite
def strided_tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    strides = [draw(st.integers(0, 7)) for _ in shape]
    base = patterned(draw(st.sampled_from(DTYPES)), 64)
    return base.as_strided(shape, strides, draw(st.integers(0, 5)))


HASHABLE = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=()), max_size=4)
    | st.binary(max_size=4)
    | st.dates(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
TREES = st.recursive(
    HASHABLE
    | strided_tensors()
    | st.complex_numbers()
    | st.lists(st.floats() | st.integers() | st.booleans(), min_size=9, max_size=12),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(HASHABLE, inner, max_size=3)
        | st.dictionaries(HASHABLE, inner, max_size=3).map(OrderedDict)
        | inner.map(PerRank)
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(TREES)
def test_random_trees_come_back_exactly(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "items",
    [
        [0.5] * 20 + [float("nan")],
        [float("nan"), *range(20), 10**400],
        [1e308] * 20,
        [1] * 20 + [2**64, 0.5],
        [1 << 20_000] * 20,
        ["a"] * 20 + [chr(0xD83D) + chr(0xDE00)],
        [True, 1, 1.0] * 9,
    ],
    ids=lambda items: str(len(items)),
)
def test_one_odd_item_in_a_long_list_survives(items):
    assert_same(round_trip(items), items)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"])
def test_quantized_tensors_keep_their_integers_and_scales(dtype):
    values = torch.arange(15.0).reshape(3, 5) / 4
    tensors = [torch.quantize_per_tensor(values, 0.3, 1, getattr(torch, dtype))]
    if dtype != "qint32":
        scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.0, 1.0, 0.5])
        tensors.append(torch.quantize_per_channel(values, scales, zeros, 0, getattr(torch, dtype)))
    if "x" not in dtype:
        tensors += [tensors[0].t(), tensors[0][1:], tensors[0][:0]]
    assert_same(round_trip(tensors), tensors)


def test_sparse_parameters_and_batches_come_back():
    value = [nn.Parameter(torch.eye(3).to_sparse()), torch.ones(2, 2, 2).to_sparse_csr()]
    value += [torch.zeros(3, 3).to_sparse(), torch.ones(2, 3).to_sparse(1)]
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "array",
    [
        np.broadcast_to(np.arange(3), (2, 3)),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.zeros(3, "u1,f8")["f1"],
        np.zeros(2, np.dtype("u1,f8", align=True)),
        np.arange(3, dtype=np.longlong),
        np.ones(2, np.longdouble),
        np.empty((0, 2), "U3"),
        np.array("x"),
    ],
)
def test_awkward_arrays_come_back_equal_and_writable(array):
    loaded = round_trip(array)
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert np.array_equal(loaded, array)
    assert loaded.flags.writeable


def test_a_config_keeps_interpolations_and_flags():
    config = OmegaConf.create({"base": 2, "part": {"copy": "${base}"}})
    OmegaConf.set_struct(config, True)
    loaded = round_trip({"whole": config, "part": config.part})
    assert_same(loaded["whole"], config)
    assert loaded["part"]["copy"] == 2


def test_a_config_loads_as_plain_data_without_omegaconf(monkeypatch):
    tree = flatten(OmegaConf.create({"a": [1]})).tree
    interpolated = flatten(OmegaConf.create({"a": 1, "b": ["${a}"]})).tree
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    with pytest.warns(CheckpointWarning, match="omegaconf is not installed"):
        assert_same(build(tree, None), {"a": [1]})
    with pytest.raises(UnsupportedTypeError, match="Install omegaconf"):
        build(interpolated, None)


def test_the_default_device_and_inference_mode_change_nothing():
    expected = every_value()
    tree, tensors = stored(flatten(expected))
    with torch.device("meta"), torch.inference_mode():
        assert flatten(expected).tree == tree
        assert all(tensor.is_cpu for tensor in flatten(RNGState()).tensors)
        loaded = build(tree, tensors.__getitem__)
    assert_same(loaded, expected)


def test_equal_sets_give_equal_nodes():
    assert list({0, 8}) != list({8, 0})
    assert flatten({0, 8}).tree == flatten({8, 0}).tree


def test_the_tree_does_not_follow_later_changes():
    state = {"losses": [0.5] * 20, "short": [1], "buffer": bytearray(2000), "order": OrderedDict()}
    state["order"]._metadata = OrderedDict({"": {"version": 1, "notes": []}})
    flat = flatten(state)
    before = pickle.loads(pickle.dumps(state))
    state["losses"].append(1.0)
    state["short"][0] = state["buffer"][0] = 2
    state["order"]._metadata[""]["notes"].append(1)
    tree, tensors = stored(flat)
    assert_same(build(tree, tensors.__getitem__), before)


def test_tensors_are_not_copied():
    view = torch.ones(4, 4).t()[1:]
    assert flatten([view]).tensors[0] is view


class TestTies:
    def test_detached_aliases_are_stored_once_and_come_back_tied(self):
        weight = torch.ones(3)
        state = {"a": weight, "b": weight.detach()}
        assert [entry.path for entry in flatten(state).entries] == [("a",)]
        loaded = round_trip(state)
        assert loaded["a"] is loaded["b"]

    def test_other_views_of_one_address_are_not_tied(self):
        base = torch.tensor([[1 + 1j, 2], [3, 4]])
        views = [base, base.t(), base[0], base.conj(), base.view(torch.int64), base.conj().imag]
        views += [base.imag, base.t()]
        assert len(flatten(views).entries) == len(views) - 1
        assert_same(round_trip(views), views)

    def test_empty_tensors_are_tied_only_if_related(self):
        empty = torch.empty(0)
        assert flatten([empty, torch.empty(0), empty.detach()]).tree["v"] == [[0], [1], [0]]

    @pytest.mark.parametrize("step", [1, -1])
    def test_a_parameter_and_its_data_keep_their_types_and_their_memory(self, step):
        parameter = nn.Parameter(torch.ones(3))
        value = [parameter, parameter.data, parameter, parameter.data][::step]
        loaded = round_trip(value)
        assert_same(loaded, value)
        assert len({tensor.data_ptr() for tensor in loaded}) == 1
        assert loaded[0] is loaded[2]
        assert loaded[1] is loaded[3]

    def test_nothing_is_tied_across_per_rank(self):
        tensor, array = torch.ones(2), np.ones(2)
        flat = flatten([tensor, array, PerRank([tensor, array, tensor]), tensor])
        assert len(flat.entries) == 4
        assert flat.per_rank == {2, 3}
        assert flat.tree["v"][3] == [0]

    def test_arrays_sparse_tensors_and_generators_are_stored_once(self):
        value = [np.ones(2), torch.eye(2).to_sparse(), torch.Generator()] * 2
        assert len(flatten(value).entries) == 4
        loaded = round_trip(value)
        assert all(loaded[at] is loaded[at + 3] for at in range(3))

    def test_temporaries_are_never_mistaken_for_ties(self):
        class Fresh:
            def __init__(self, number):
                self.number = number

            def state_dict(self):
                return [torch.full((2,), self.number), np.array([str(self.number)])]

        objects = [Fresh(number) for number in range(20)]
        assert_same(round_trip(objects), [item.state_dict() for item in objects])

    def test_a_shard_has_its_global_shape_and_is_tied_only_to_itself(self):
        empty = torch.empty(0, 3)
        one, other = (Sharded(empty, (8, 3), (0, 0)) for _ in range(2))
        flat = flatten([one, other, one])
        assert flat.tree["v"] == [[0], [1], [0]]
        assert flat.entries[0].shape == (8, 3)
        assert flat.tensors == [one, other]


class Table(dict):
    pass


class Tagged(torch.Tensor):
    pass


def freed(start, left=0):
    tensor = torch.ones(8)[start:]
    tensor.untyped_storage().resize_(left)
    return tensor


def shrunk_under(view):
    view.untyped_storage().resize_(28)
    return view


def cyclic():
    items = []
    items.append(argparse.Namespace(items=items))
    return items


PICKLABLE = {
    "dict subclass": (lambda: Table(a=1), "plain dict"),
    "object": (lambda: Fraction(1, 3), "fractions.Fraction"),
    "tensor subclass": (lambda: torch.ones(1).as_subclass(Tagged), "subclass of Tensor"),
    "object array": (lambda: np.array([None]), "not plain data"),
    "object field": (lambda: np.zeros(1, "i4,O"), "not plain data"),
    "masked array": (lambda: np.ma.array([1], mask=[True]), "plain ndarray"),
    "partial factory": (lambda: defaultdict(functools.partial(int, 1)), "default_factory"),
}
NEVER = {
    "meta": (lambda: torch.empty(2, device="meta"), "meta device"),
    "freed": (lambda: freed(0), "freed"),
    "freed view": (lambda: freed(2), "freed"),
    "shrunk": (lambda: freed(0, left=28), "shrunk"),
    "shrunk view": (lambda: freed(2, left=28), "shrunk"),
    "shrunk strided": (lambda: shrunk_under(torch.ones(8)[::7]), "shrunk"),
    "cycle": (cyclic, "contains itself"),
    "lazy module": (lambda: nn.LazyLinear(2), "forward pass"),
    "lambda": (lambda: lambda: 0, "module level"),
    "lambda factory": (lambda: defaultdict(lambda: 0), "default_factory"),
    "tensor key": (lambda: {torch.ones(1): 1}, "cannot be in a key"),
    "tensor in a set": (lambda: {torch.ones(1)}, "cannot be in a key, a set"),
    "dimensions": (lambda: torch.ones([1] * 65), "limits"),
    "expanded": (lambda: torch.ones(1).expand(1 << 43), "limits"),
    "huge empty": (lambda: torch.empty(0, 1 << 50), "limits"),
    "colliding keys": (lambda: {n * sys.hash_info.modulus for n in range(300)}, "same hash"),
    "mkldnn": (lambda: torch.ones(2).to_mkldnn(), "dense"),
    "bad sparse": (
        lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
        "rules of its layout",
    ),
    "unpicklable": (lambda: (x for x in ()), "[Rr]egister"),
}


@pytest.mark.parametrize("case", PICKLABLE)
def test_a_refusal_names_the_key_and_pickle_is_the_way_out(case):
    make, cause = PICKLABLE[case]
    state = {"a": [0, make()]}
    with pytest.raises(UnsupportedTypeError, match=f"'a/1'.*{cause}.*allow_pickle"):
        flatten(state)
    tree, tensors = stored(flatten(state, allow_pickle=True))
    with pytest.raises(UnsupportedTypeError, match=r"'a/1'.*pickle of .*allow_pickle=True"):
        build(tree, tensors.__getitem__)
    loaded = build(tree, tensors.__getitem__, allow_pickle=True)
    assert (type(loaded["a"][1]), repr(loaded)) == (type(state["a"][1]), repr(state))


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("case", NEVER)
def test_what_could_not_load_is_refused_with_its_key(case, allow_pickle):
    make, cause = NEVER[case]
    with pytest.raises(UnsupportedTypeError, match=f"Cannot save 'a/1.*{cause}"):
        flatten({"a": [0, make()]}, allow_pickle=allow_pickle)
    assert gc.isenabled()


def test_tensors_in_a_pickle_are_stored_apart_and_stay_tied():
    weight = torch.ones(1000)
    state = [weight, Table(w=weight, again=weight), Table(w=weight)]
    assert len(flatten(state, allow_pickle=True).entries) == 1
    loaded = round_trip(state, allow_pickle=True)
    assert loaded[0] is loaded[1]["w"] is loaded[1]["again"] is loaded[2]["w"]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {(1,): x}, PerRank])
@pytest.mark.parametrize("core", [0, {(1,): 1}, RNGState()], ids=["int", "key", "rng"])
def test_nesting_either_loads_or_is_refused(wrap, core):
    outcomes = set()
    for depth in (*range(limits.NESTING - 7, limits.NESTING + 3), 2000):
        value = functools.reduce(lambda inner, _: wrap(inner), range(depth), core)
        try:
            flat = flatten(value)
        except UnsupportedTypeError as error:
            outcomes.add("nested more than 100" in str(error) and "refused")
        else:
            build(flat.tree, flat.tensors.__getitem__)
            outcomes.add("loaded")
    assert outcomes == {"loaded", "refused"}


def test_too_many_tensors_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 3)
    flatten([torch.ones(1) for _ in range(3)])
    for make in (torch.ones, np.ones):
        with pytest.raises(UnsupportedTypeError, match=r"'3'.*at most 3 tensors"):
            flatten([make(1) for _ in range(4)])


def test_keys_that_are_spelled_alike_get_distinct_paths():
    state = {key: torch.ones(1) for key in (None, "None", 1, "1", (1,), "(1,)")}
    assert len({entry.path for entry in flatten(state).entries}) == 6
