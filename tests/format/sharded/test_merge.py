from collections import Counter

import pytest
import torch
from torch import nn

import ckptfast
from ckptfast.format.json_text import encode_json
from ckptfast.format.sharded import merge
from ckptfast.tree.flatten import flatten
from tests.support.threaded_ranks import save_from_threads
from tests.support.values import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def merged(tmp_path):
    def save_and_load(*states):
        save_from_threads(states, tmp_path / "ckpt")
        assert ckptfast.verify(tmp_path / "ckpt").ok
        return ckptfast.load(tmp_path / "ckpt")

    return save_and_load


def test_mappings_are_united_at_any_depth(merged):
    one = torch.ones(1)
    assert_same(
        merged({"a": 1, (0, 1): [{"x": one}]}, {"b": 2, (0, 1): [{"y": one}]}),
        {"a": 1, (0, 1): [{"x": one, "y": one}], "b": 2},
    )


@pytest.mark.parametrize(
    "values",
    [
        (0.0, -0.0),
        ([1, 2, 3], [1, 5, 3]),
        ([torch.ones(1)], [torch.ones(1), torch.ones(1)]),
        (torch.ones(2), torch.ones(3)),
        (torch.ones(2), None),
        (torch.ones(2).numpy(), torch.zeros(2).numpy()),
        (torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse()),
        (Counter(a=1), Counter(b=1)),
    ],
)
def test_values_that_differ_stay_whole(merged, values):
    loaded = merged({"v": values[0]}, {}, {"v": values[1]})
    assert_same(loaded, {"v": {0: values[0], 2: values[1]}})


def test_an_objects_own_table_is_not_united_but_its_tensors_are(merged):
    one = torch.ones(1)
    loaded = merged(Stateful(seen={"a": 1}, w={"a": one}), Stateful(seen={"b": 1}, w={"b": one}))
    assert_same(loaded, {"seen": {0: {"a": 1}, 1: {"b": 1}}, "w": {"a": one, "b": one}})


def test_tied_tensors_stay_tied_when_they_diverge(merged):
    loaded = merged(*({"a": t, "b": t} for t in (torch.zeros(1), torch.ones(1))))
    assert loaded["a"][1] is loaded["b"][1]
    assert loaded["a"][1].item() == 1


def test_the_metadata_of_stages_is_united(merged):
    loaded = merged(*(nn.ModuleDict({name: nn.BatchNorm1d(1)}) for name in "ab"))
    assert loaded._metadata["a"] == loaded._metadata["b"] == {"version": 2}


def stage(names, lr):
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(1)) for name in names})
    return {"model": model, "optim": torch.optim.SGD(model.named_parameters(), lr)}


def test_a_parameter_of_two_stages_is_listed_in_one_group(merged):
    groups = merged(stage("ab", 0.1), stage("ac", 0.1))["optim"]["param_groups"]
    assert [(g["params"], g["param_names"]) for g in groups] == [([0, 1], ["a", "b"]), ([2], ["c"])]


def test_optimizers_that_disagree_about_a_parameter_stay_apart(merged):
    optim = merged(stage("ab", 0.1), stage("ac", 0.2))["optim"]
    assert {rank: own["param_groups"][0]["lr"] for rank, own in optim.items()} == {0: 0.1, 1: 0.2}


def test_the_numbered_state_dicts_of_unlike_optimizers_stay_apart(merged):
    saved = [
        {
            "state": {n: {"step": 1} for n in range(size)},
            "param_groups": [{"params": [*range(size)]}],
        }
        for size in (1, 2)
    ]
    assert merged(*({"optim": own} for own in saved)) == {"optim": dict(enumerate(saved))}


def test_ranks_that_differ_only_in_values_share_one_outline():
    leader, *others = (flatten({"step": 1, "loss": loss}).tree for loss in (0.1, 0.2, 0.3))
    assert len({encode_json(merge.mask(tree, leader)) for tree in others}) == 1
