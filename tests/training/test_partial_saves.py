"""Runs that mix complete saves with those of ``select=`` and ``exclude=``."""

import pytest
import torch

from ckptfast import Checkpointer, CheckpointWarning, StateMismatchError

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


def state_at(step):
    return {key: torch.full((5000,), float(step)) for key in "ab"}


@pytest.mark.parametrize("has_tier", [False, True])
@pytest.mark.parametrize("part", [{"select": "a"}, {"exclude": "b"}])
def test_partial_saves_never_push_out_the_last_complete_one(tmp_path, part, has_tier):
    run, options = tmp_path / "run", {"local": tmp_path / "local"} if has_tier else {}
    with Checkpointer(run, keep_last=1, **options) as ckpt:
        ckpt.save(0, state_at(0))
        ckpt.save(1, state_at(1), exclude=[], force=True)
        ckpt.save(2, state_at(2), **part)
    assert ckpt.steps() == [1, 2]

    with Checkpointer(run, keep_last=1, **options) as ckpt:
        with pytest.warns(CheckpointWarning, match="Resumed from step 1, since .* lacks b"):
            assert ckpt.resume(state := state_at(9)) == 1
        assert state["a"][0] == state["b"][0] == 1
        assert ckpt.resume(state_at(9), exclude="b") == 2
        ckpt.save(3, state_at(3), blocking=True, **part)
        assert ckpt.steps() == [1, 3]
        ckpt.save(4, state_at(4))
    assert ckpt.steps() == [4]


def test_a_run_of_partial_saves_alone_is_pruned_and_resumed_as_any_other(tmp_path):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step in range(3):
            ckpt.save(step, state_at(step), select="a")
        assert ckpt.resume({"a": torch.zeros(5000)}) == 2
        assert ckpt.resume(state_at(2)) == 2
        with pytest.raises(StateMismatchError, match="not enough to resume from"):
            ckpt.resume(state := state_at(9))
        assert state["a"][0] == 9
    assert ckpt.steps() == [2]


def test_the_last_save_of_each_selection_is_kept(tmp_path):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step, keys in enumerate(["ab", "ab", "a", "a"]):
            ckpt.save(step, {**state_at(step), "base": torch.ones(2)}, select=list(keys))
    assert ckpt.steps() == [1, 3]


@pytest.mark.parametrize("has_tier", [False, True])
def test_a_partial_save_never_replaces_a_complete_one(tmp_path, has_tier):
    options = {"local": tmp_path / "local", "durable_every": 100} if has_tier else {}
    with Checkpointer(tmp_path / "run", **options) as ckpt:
        for step in range(2):
            ckpt.save(step, state_at(step))
        with pytest.raises(StateMismatchError, match="would replace the complete checkpoint"):
            ckpt.save(1, state_at(5), select="a")
        assert ckpt.resume(state := state_at(9)) == 1
    assert state["b"][0] == 1
