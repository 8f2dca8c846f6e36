"""Views, repeated containers and attributes come back as they do from torch."""

import argparse
import collections
import copy
import io
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import ckptfast
from ckptfast.format import limits
from ckptfast.format.contents import dict_node
from ckptfast.format.schema import MalformedError
from ckptfast.tree.flatten import flatten
from ckptfast.tree.links import Links
from tests.support.ranks import Ranks
from tests.support.restoring import Attributes
from tests.support.values import assert_same

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


def saved(value, save=ckptfast.save, **options):
    save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def again(value, **options):
    return ckptfast.load(saved(value), **options)


def with_torch(value):
    return torch.load(saved(value, torch.save), weights_only=False)


VIEWS = {
    "whole and part": lambda base: [base, base[2:5]],
    "part first": lambda base: [base[2:5], base],
    "ends": lambda base: [base[1:8], base[5:]],
    "reshaped": lambda base: [base, base.view(3, 4), base.view(3, 4).T],
    "columns": lambda base: [base.view(3, 4)[:, :2], base.view(3, 4)[:, 1:3]],
    "expanded": lambda base: [base[:4], base[3:6].expand(2, 3)],
    "windows": lambda base: [base[:6], base[2:].unfold(0, 3, 1)],
    "parameters": lambda base: [base, *map(nn.Parameter, base.chunk(3))],
    "fused": lambda base: list(base.view(2, 6).chunk(3, dim=1)),
    "tied view": lambda base: [base, base[:2], nn.Parameter(base[:2])],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_to_one_view_shows_in_the_others_as_in_torch(kind):
    views = VIEWS[kind](torch.arange(12.0))
    ours, theirs = again(views), with_torch(views)
    assert_same(ours, views)
    for loaded in ours, theirs:
        loaded[0].fill_(1)
    assert_same(ours, theirs)
    assert [view.stride() for view in ours] == [view.stride() for view in theirs]


def test_views_of_two_dtypes_share_their_bytes():
    base = torch.ones(4)
    raw, floats = again([base.view(torch.uint8)[5:], base[2:]])
    raw.zero_()
    assert floats.tolist() == [0, 0]


def test_slices_that_do_not_overlap_cost_only_their_own_bytes():
    huge = torch.zeros(1 << 20)
    for views in [huge[:2], huge[-2:]], [huge[1000:1004], huge[1002:1006]]:
        assert len(saved(views, compression="none").getvalue()) < 20_000
        assert all(view.untyped_storage().nbytes() < 64 for view in again(views))


def test_a_module_over_a_flat_buffer_stays_over_it():
    model, flat = nn.Linear(2, 2), torch.arange(6.0)
    model.weight.data, model.bias.data = flat[:4].view(2, 2), flat[4:]
    state = {"model": model, "flat": flat}
    loaded = again(state)
    loaded["flat"] += 1
    assert loaded["model"]["bias"].tolist() == [5, 6]
    assert again(state, select="model/bias")["model"]["bias"].untyped_storage().nbytes() == 8
    assert again(state, map_location="meta")["flat"].is_meta
    part = ckptfast.load(saved(state, exclude="model/weight"))
    assert part["model"]["bias"].data_ptr() == part["flat"][4:].data_ptr()


def test_a_later_save_sees_what_has_changed_since_the_last():
    flat, rows = torch.zeros(200), [{"w": torch.zeros(1)} for _ in range(70)]
    state = {"flat": flat, "parts": list(flat.chunk(100)), "rows": rows}
    for change in (
        lambda: None,
        lambda: None,
        lambda: state.update(flat=flat.clone()),
        lambda: state.update(flat=flat, best=rows[3]),
        lambda: setattr(rows[5]["w"], "tag", 1),
        lambda: setattr(rows[5]["w"], "tag", True),
    ):
        change()
        later = repr(flatten(state, recall=True).extra)
        flatten([flat, flat[:1]])
        assert later == repr(flatten(state).extra)
        assert ("'views'" in later) == (state["flat"] is flat)
        assert ("'same'" in later) == ("best" in state)
    assert "[True]" in later


@pytest.mark.parametrize(
    "value",
    [[], {"a": [1]}, {1}, bytearray(1), collections.deque([1], 2), argparse.Namespace(a=1)],
)
def test_a_container_that_occurs_twice_is_one_object(value):
    state = {"a": value, "b": (0, value), "c": copy.deepcopy(value), "d": ckptfast.PerRank(value)}
    loaded = again(state)
    assert_same(loaded["a"], value)
    assert loaded["a"] is loaded["b"][1] is loaded["d"].value is not loaded["c"]


def test_repeats_within_repeats_and_rows_of_a_long_log():
    log = [{"step": step} for step in range(1000)]
    inner = {"log": log}
    loaded = again({"best": log[7], "a": inner, "b": [inner], "log": log})
    assert loaded["a"] is loaded["b"][0]
    assert loaded["a"]["log"] is loaded["log"]
    assert loaded["best"] is loaded["log"][7]
    assert loaded["log"] == log


def test_a_container_that_is_selected_in_part_is_not_its_repeat():
    config = {"a": 1, "b": 2}
    state = {"x": config, "y": config}
    for loaded in again(state, exclude="y/b"), ckptfast.load(saved(state, exclude="y/b")):
        assert loaded == {"x": config, "y": {"a": 1}}
    assert again(state, select="y") == {"y": config}


def test_attributes_of_tensors_come_back():
    model, plain, table = nn.Linear(2, 2), torch.ones(1), collections.OrderedDict(a=1)
    model.weight.no_decay, model.weight.main_grad = True, torch.ones(2)
    plain.names_of = {"axes": ("x",)}
    table.origin = "here"
    state = {"model": model, "p": model.weight, "plain": [plain], "table": table}
    for loaded in again(state), with_torch(state), again(dict(reversed(state.items()))):
        assert_same(vars(loaded["p"]), vars(model.weight))
        assert (loaded["plain"][0].names_of, loaded["table"].origin) == (plain.names_of, "here")
    assert len(ckptfast.inspect(saved(model)).tensors) == 2
    assert len(ckptfast.inspect(saved(state, select="plain")).tensors) == 1


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_an_attribute_that_is_not_data_stops_no_save_and_raises_when_it_is_used(allow_pickle):
    parameter = nn.Parameter(torch.ones(1))
    vars(parameter).update(hook=lambda: 1, lock=threading.Lock(), owner=nn.Linear(1, 1), rank=3)
    loaded = again(ckptfast.load(saved([parameter], allow_pickle=allow_pickle)))[0]
    assert copy.deepcopy(vars(loaded))["rank"] == 3
    for use in loaded.hook, lambda: bool(loaded.lock), lambda: loaded.owner.weight:
        with pytest.raises(ckptfast.UnsupportedTypeError, match="Set it again"):
            use()


def test_an_object_is_restored_with_its_views_repeats_and_attributes():
    def make(value):
        flat, log = torch.full((4,), value), [value]
        flat.scale = torch.tensor(value)
        return {"x": Attributes(flat=flat, head=flat[:2], log=log, pending=log)}

    ckptfast.restore(live := make(0.0), saved(make(1.0)))
    live["x"].flat += 1
    assert live["x"].head.tolist() == [2, 2]
    assert live["x"].log is live["x"].pending
    assert live["x"].flat.scale == 1


def save_together(path):
    flat, shared, own = torch.zeros(4), [1], [dist.get_rank()]
    flat.rank, flat.kind = dist.get_rank(), "flat"
    state = {"flat": flat, "head": flat[:2], "a": shared, "b": shared, "c": own, "d": own}
    ckptfast.save(state, path, group=dist.group.WORLD)
    live = {"a": (first := []), "b": [], "c": (second := []), "d": second}
    ckptfast.restore(live, path, group=dist.group.WORLD)
    assert live == {"a": shared, "b": shared, "c": own, "d": own}
    assert (live["b"] is first, live["d"] is live["c"]) == (True, True)


def test_a_collective_save_keeps_the_links_that_its_ranks_agree_on(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(save_together, tmp_path / "a")
    loaded = ckptfast.load(tmp_path / "a", exclude=["c", "d"])
    assert loaded["a"] is loaded["b"]
    assert loaded["head"].data_ptr() == loaded["flat"].data_ptr()
    assert loaded["flat"].kind == "flat"
    with pytest.raises(ckptfast.UnsupportedTypeError, match="'rank'"):
        bool(loaded["flat"].rank)


def warm_up():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = lr_scheduler.ConstantLR(optimizer)
    scheduler.after = lr_scheduler.StepLR(optimizer, 2)
    return scheduler


@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.state_dict()])
def test_the_state_of_an_inner_object_names_the_way_out_when_it_is_used_as_that(form):
    first, live = warm_up(), warm_up()
    first.after.last_epoch = 5
    inner, state = live.after, again(again(form(first)))
    assert state["after"] == first.after.state_dict() == with_torch(state)["after"]
    live.load_state_dict(state)
    for use in lambda: live.after.step(), lambda: setattr(live.after, "last_epoch", 1):
        with pytest.raises(ckptfast.UnsupportedTypeError, match=r"ckptfast\.restore"):
            use()
    live.after = inner
    ckptfast.restore(live, saved(form(first)))
    assert (live.after, inner.last_epoch) == (inner, 5)


def test_a_record_that_no_reader_would_accept_is_not_written(monkeypatch):
    monkeypatch.setattr(limits, "BRACKETS", 100)
    tensor = torch.ones(1)
    tensor.table = [[] for _ in range(100)]
    with pytest.raises(ckptfast.UnsupportedTypeError, match="extra section"):
        saved(tensor)


def read(part, key, text, tensors):
    tree = dict_node({name: [number] for number, name in enumerate("ab")})
    record = dict_node({"links": dict_node({part: dict_node({key: text})})})
    Links(record, tree).share_memory(dict(enumerate(tensors)))


@pytest.mark.parametrize(
    ("part", "key", "text"),
    [
        ("same", "[", '"a"'),
        ("same", '"b"', "[" * 100_000),
        ("same", '"b"', "[]"),
        ("views", "", "{}"),
        ("views", "", '[[["a"],-4,[1]]]'),
        ("views", "", '[[["a"],0,[1.0]]]'),
        ("views", "", f'[[["a"],0,[{1 << 61}]],[["b"],0,[1]]]'),
    ],
    ids=range(7),
)
def test_a_malformed_record_is_rejected(part, key, text):
    with pytest.raises(MalformedError):
        read(part, key, text, [torch.ones(2), torch.ones(2)])


def test_a_record_of_views_never_changes_a_stored_value():
    for rows in '[[["a"],0,[1]],[["b"],0,[1]]]', '[[["a"],0,[1]],[["b"],4,[0]]]':
        read("views", "", rows, tensors := [torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])])
        assert [tensor.tolist() for tensor in tensors] == [[1, 2], [3, 4]]
