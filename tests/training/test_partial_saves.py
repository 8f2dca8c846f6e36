"""Runs that mix complete saves with those of ``select=`` and ``exclude=``."""

import pytest
import torch

from ckptfast import Checkpointer, CheckpointWarning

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
        with pytest.warns(CheckpointWarning, match=r"Step 2 was saved with .*step=1\)"):
            assert ckpt.resume(state_at(9)) == 2
        ckpt.save(3, state_at(3), blocking=True, **part)
        assert ckpt.steps() == [1, 3]
        ckpt.save(4, state_at(4))
    assert ckpt.steps() == [4]


def test_a_run_of_partial_saves_alone_is_pruned_and_resumed_as_any_other(tmp_path):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step in range(3):
            ckpt.save(step, state_at(step), select="a")
        assert ckpt.resume(state_at(9)) == 2
    assert ckpt.steps() == [2]


def test_replacing_the_only_complete_checkpoint_warns(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        for step in range(2):
            ckpt.save(step, state_at(step))
        ckpt.save(1, state_at(1), select="a", blocking=True)
    with Checkpointer(tmp_path / "alone") as ckpt:
        ckpt.save(0, state_at(0))
        with pytest.warns(CheckpointWarning, match="the only complete checkpoint"):
            ckpt.save(0, state_at(0), select="a", blocking=True)
