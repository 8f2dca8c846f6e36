"""A strict restore of a save that was made with select= or exclude=."""

import dataclasses

import pytest
import torch
from torch import nn, optim

import ckptfast
from tests.support.restoring import assert_same_state, holder, network, refusal, state_of, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def trained(seed, rate=0.1):
    model = network(seed)
    state = {"model": model, "optim": optim.Adam(model.parameters(), lr=rate)}
    train(*state.values(), range(2))
    return state


def test_what_was_left_out_is_skipped_and_the_rest_is_strict(path):
    saved, live = network(0), network(1)
    ckptfast.save({"model": saved, "ema": network(2)}, path, select="model/2.*")
    report = ckptfast.restore({"model": live, "ema": network(3)}, path)
    assert report.restored == ("model/2.weight", "model/2.bias")
    assert report.skipped["model/0.weight"] == report.skipped["ema"] == "left out of the save"
    assert_same_state(live[2], saved[2])
    assert_same_state(live[0], network(1)[0])
    longer = live.append(nn.Linear(2, 2, bias=False))
    assert refusal({"model": longer}, path).report.missing == ("model/3.weight",)


def test_what_was_left_out_follows_a_rename(path):
    ckptfast.save({"model": network(0)}, path, exclude="model/0.*")
    live = {"net": holder(body=network(1))}
    assert "net/body.0.bias" in ckptfast.restore(live, path, rename={"model/": "net/body."}).skipped


@pytest.mark.parametrize("part", ["state", "param_groups"])
def test_an_optimizer_keeps_the_part_that_was_left_out(path, part):
    saved, live = trained(0), trained(1, rate=0.2)
    expected = state_of(saved["optim"]) | {part: state_of(live["optim"])[part]}
    ckptfast.save(saved, path, exclude=f"optim/{part}")
    report = ckptfast.restore(live, path)
    assert any(key.startswith(f"optim/{part}") for key in report.skipped)
    assert_same_state(live["optim"], expected)


@dataclasses.dataclass
class Counts:
    step: object
    cache: object


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_records_and_lists_keep_their_type_and_what_was_left_out(path, kind):
    def make(value):
        return {"counts": Counts(kind(value), kind(value)), "items": [kind(value) for _ in "abc"]}

    ckptfast.save(make(1), path, exclude=["counts/cache", "items/1"])
    live = make(0)
    assert set(ckptfast.restore(live, path).skipped) == {"counts/cache", "items/1"}
    assert live == {"counts": Counts(1, 0), "items": [1, 0, 1]}


@pytest.mark.parametrize("at_save", [False, True])
def test_a_gap_in_a_list_is_filled_from_the_target_or_refused(tmp_path, at_save):
    saving, restoring = ({"exclude": "log/1"}, {}) if at_save else ({}, {"exclude": "log/1"})
    ckptfast.save({"log": [10, 11, 12]}, tmp_path / "a", **saving)
    ckptfast.restore(long := {"log": [0, 1]}, tmp_path / "a", **restoring)
    with pytest.raises(ckptfast.StateMismatchError, match="too short to supply them"):
        ckptfast.restore(short := {"log": []}, tmp_path / "a", **restoring)
    assert (long["log"], short["log"]) == ([10, 1, 12], [])
