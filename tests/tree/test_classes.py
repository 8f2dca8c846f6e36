import collections
import copy
import dataclasses
import enum
import io
import pickle
import sys

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast import CheckpointWarning, UnsupportedTypeError
from ckptfast.tree import registry
from ckptfast.tree.build import build
from ckptfast.tree.flatten import flatten
from ckptfast.tree.instances import class_name
from tests.support.classes import Mode, Recipe, Scaled, Span, Vocabulary, trusting
from tests.support.command import run
from tests.support.forging import forge
from tests.support.values import round_trip

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for table in "_by_target", "_by_name", "_by_qualified_name":
        monkeypatch.setattr(registry, table, getattr(registry, table).copy())


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Table(collections.UserDict):
    pass


class Words(list):
    pass


class Slotted:
    __slots__ = ("size",)


class Tagged(torch.Tensor):
    pass


def records():
    return {
        "recipe": Recipe(0.1, Span(1, 2)),
        "members": [Mode.EVAL, Level.LOW, Access.READ | Access.WRITE],
        "keys": {Mode.TRAIN: 1, Span(3, 4): {Level.LOW}},
    }


def scaled(scheme="row"):
    return Scaled(torch.arange(6, dtype=torch.int8).view(2, 3).t(), torch.tensor(0.5), scheme)


def saved(value, save=ckptfast.save, **options):
    save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def test_untrusted_records_load_as_equal_stand_ins_with_one_warning(monkeypatch):
    monkeypatch.delitem(sys.modules, Mode.__module__)
    with pytest.warns(CheckpointWarning, match="classes.Mode, .*classes.Recipe") as warned:
        loaded = ckptfast.load(saved(records()))
    monkeypatch.undo()
    assert len(warned) == 1
    assert loaded == records() == copy.deepcopy(loaded) == pickle.loads(pickle.dumps(loaded))
    recipe, (mode, level, _) = loaded["recipe"], loaded["members"]
    assert (recipe.span.stop, recipe.span[0], mode.name, mode.value) == (2, 1, "EVAL", "eval")
    assert not isinstance(recipe, Recipe)
    assert (level == 1, mode == Mode.TRAIN, recipe != Recipe(0.2, Span(1, 2))) == (
        True,
        False,
        True,
    )
    assert flatten(loaded).tree == flatten(records()).tree


def test_a_member_of_an_enum_that_is_imported_loads_as_itself():
    assert ckptfast.load(saved([Mode.EVAL]))[0] is Mode.EVAL


@pytest.mark.parametrize("how", ["register", "safe globals", "pickle"])
def test_trusted_records_load_as_themselves(how):
    file = saved(records(), allow_pickle=how == "pickle")
    classes = [Recipe, Span, Mode, Level, Access]
    for cls in classes * (how == "register"):
        ckptfast.register(cls)
    with torch.serialization.safe_globals(classes * (how == "safe globals")):
        assert repr(ckptfast.load(file, allow_pickle=how == "pickle")) == repr(records())


def test_a_reader_can_supply_the_class_of_its_target():
    moved = dataclasses.make_dataclass("Moved", ["rate", "span", ("new", int, 7)])
    tree = flatten(Recipe(0.1, None)).tree
    assert build(tree, [].__getitem__, classes={class_name(tree): moved}) == moved(0.1, None, 7)


def test_register_is_a_decorator_with_or_without_arguments():
    @ckptfast.register
    class Bare(Vocabulary):
        pass

    @ckptfast.register(name="named")
    class Named(Vocabulary):
        pass

    loaded = round_trip([Bare(["a"]), Named(["b"])])
    assert [(type(item), item.words) for item in loaded] == [(Bare, ["a"]), (Named, ["b"])]
    assert class_name(flatten(loaded[1]).tree) == "named"
    with pytest.raises(ValueError, match="name="):
        ckptfast.register(lambda: 0)


@pytest.mark.parametrize("save", [ckptfast.save, torch.save])
def test_safe_globals_need_no_pickle_flag_but_must_be_trusted_at_the_load(save):
    slotted, tagged = Slotted(), torch.arange(3).as_subclass(Tagged)
    slotted.size, tagged.note = torch.ones(2), "x"
    state = [Vocabulary(["a"]), Table(a=1), slotted, tagged, scaled(), Recipe(0.1, Span(1, 2))]
    with trusting(Vocabulary, Table, Slotted, Tagged, Scaled, Recipe, Span):
        file = saved(state, save)
        loaded = ckptfast.load(file)
    assert list(map(type, loaded)) == list(map(type, state))
    assert [*loaded[:2], loaded[5]] == [*state[:2], state[5]]
    assert (loaded[2].size.tolist(), loaded[3].tolist(), loaded[3].note) == ([1, 1], [0, 1, 2], "x")
    assert loaded[4].contents() == scaled().contents()
    for position in range(5):
        with pytest.raises(UnsupportedTypeError, match=type(state[position]).__name__):
            ckptfast.load(io.BytesIO(file.getvalue()), select=(position,))


def test_a_safe_global_does_not_vouch_for_what_it_holds():
    with trusting(Vocabulary), pytest.raises(UnsupportedTypeError, match="allow_pickle"):
        ckptfast.load(saved(Vocabulary(Slotted()), torch.save))


@pytest.mark.parametrize("name", ["this.s", "builtins.list", "called"])
@pytest.mark.parametrize("value", [Vocabulary([]), scaled()], ids=["object", "subclass"])
def test_a_named_module_is_not_imported_and_a_named_function_is_not_called(value, name):
    ckptfast.register(lambda *args: pytest.fail("it was called"), name="called")
    with trusting():
        data = saved(value).getvalue()
    data = forge(data, tree=lambda tree: tree | {"a": tree["a"] | {"class": name}})
    with pytest.raises(UnsupportedTypeError, match="not trusted"):
        ckptfast.load(io.BytesIO(data))
    assert "this" not in sys.modules


def test_a_file_cannot_call_the_constructor_of_a_class_that_is_saved_by_its_attributes():
    def call(tree):
        return tree | {"w": {"t": "dict", "k": ["call"], "v": [{"t": "tuple", "v": [1]}]}}

    with trusting(), pytest.raises(UnsupportedTypeError, match="not made by calling"):
        ckptfast.load(io.BytesIO(forge(saved(Vocabulary([])).getvalue(), tree=call)))


def test_a_subclass_keeps_its_inner_tensors_context_flags_and_ties(monkeypatch):
    model = nn.Linear(2, 3, bias=False)
    model.weight = nn.Parameter(scaled(Mode.EVAL), requires_grad=False)
    file = saved({"model": model, "a": model.weight, "b": model.weight})
    assert len(ckptfast.inspect(io.BytesIO(file.getvalue())).tensors) == 2
    monkeypatch.delitem(sys.modules, Mode.__module__)
    with trusting(Scaled), pytest.raises(UnsupportedTypeError, match="Mode' is not trusted"):
        ckptfast.load(io.BytesIO(file.getvalue()))
    with trusting():
        loaded = ckptfast.load(file)
    assert loaded["model"]["weight"].contents() == model.weight.contents()
    assert loaded["a"] is loaded["b"]
    assert isinstance(loaded["a"], nn.Parameter)
    assert loaded["a"].codes.stride() == model.weight.codes.stride()


def test_all_refusals_come_at_once_with_lines_that_work(monkeypatch):
    class Broken:
        def state_dict(self):
            return 1 / 0

    state = {"a": Vocabulary([]), "b/c": [Words([1])], "d": Broken(), "epoch": 3}
    with pytest.raises(UnsupportedTypeError, match=r"'d': its state_dict.. raised Zero") as caught:
        flatten(state)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    *_, exclude = [line.strip() for line in str(caught.value).split("\n") if line[0] == " "]
    assert eval(f"ckptfast.load(saved(state, {exclude}))") == {"b/c": {}, "epoch": 3}
    del state["d"]
    monkeypatch.setattr(Words, "__module__", "tests.support.classes")
    monkeypatch.setattr("tests.support.classes.Words", Words, raising=False)
    with pytest.raises(UnsupportedTypeError) as caught:
        flatten(state)
    lines = [line.strip() for line in str(caught.value).split("\n") if line[0] == " "]
    exec("\n".join(lines[:-1]), {"ckptfast": ckptfast})
    assert round_trip(state) == state


def test_a_web_of_cycles_is_refused_without_following_every_path():
    web = [[] for _ in range(30)]
    for item in web:
        item.extend(web)
    with pytest.raises(UnsupportedTypeError, match="or more values"):
        flatten(web)


def test_an_object_that_restore_could_not_put_back_is_refused_in_a_run():
    one_way = type("OneWay", (), {"state_dict": lambda self: {}})()
    flatten({"x": one_way})
    with pytest.raises(UnsupportedTypeError, match=r"'x'.*load_state_dict"):
        flatten({"x": one_way}, for_run=True)


def test_records_convert_to_a_torch_file_of_plain_values(tmp_path):
    ckptfast.save(records(), tmp_path / "a.ckpt")
    run("convert", tmp_path / "a.ckpt", tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == {
        "recipe": {"rate": 0.1, "span": {"start": 1, "stop": 2}},
        "members": ["EVAL", 1, (Access.READ | Access.WRITE).name or 3],
        "keys": {"TRAIN": 1, (3, 4): {1}},
    }
