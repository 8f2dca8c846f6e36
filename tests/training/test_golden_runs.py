import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

import ckptfast
from tests.support import golden_killed_runs as killed
from tests.support.golden_runs import LOSSES, adapters, state_at
from tests.support.increments import (
    assert_all_load,
    links,
    needed_shards,
    reused_and_deltas,
    shards_in,
)
from tests.support.ranks import shared_ranks
from tests.support.training import assert_same

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"


@pytest.fixture(params=["run", "collective-run"])
def run(request, tmp_path):
    return shutil.copytree(GOLDEN / request.param, tmp_path / "run")


def assert_at(state, step):
    expected = state_at(step)
    assert state["step"] == step
    for key in "model", "optim":
        assert_same(state[key].state_dict(), expected[key].state_dict())


def test_every_step_of_a_released_run_resumes(run):
    ckpt = ckptfast.Checkpointer(run, metric="loss")
    assert ckpt.steps() == list(LOSSES)
    for wanted, step in [(None, 25), ("best", 20), *zip(LOSSES, LOSSES, strict=True)]:
        state = state_at(0)
        assert ckpt.resume(state, wanted) == step
        assert_at(state, step)


def test_a_released_run_goes_on_and_is_pruned(run):
    with ckptfast.Checkpointer(run, keep_last=2, keep_best=1, metric="loss") as ckpt:
        assert ckpt.resume(state_at(0)) == 25
        with pytest.warns(ckptfast.CheckpointWarning, match="steps 30, 40"):
            ckpt.save(50, state_at(50), metrics={"loss": 4.0})
        assert ckpt.steps() == [20, 25, 50]
    state = state_at(0)
    ckptfast.restore(state, run)
    assert_at(state, 50)


def test_a_partial_save_without_a_record_resumes_unchecked():
    state = adapters(trained=0)
    state["model"].weight += 1
    assert ckptfast.Checkpointer(GOLDEN.with_name("0.2.0") / "adapters").resume(state) == 1
    assert (state["model"].bias.tolist(), state["model"].mean.tolist()) == ([1, 1], [0, 0])


def test_a_stored_record_is_restored_and_checked():
    ckpt, state = ckptfast.Checkpointer(GOLDEN / "adapters"), adapters(trained=0)
    assert ckpt.resume(state) == 1
    bias, loose = state["optim"].param_groups[0]["params"]
    found = [each.tolist() for each in (bias, state["model"].mean, bias.grad, loose)]
    assert found == [[1, 1], [2, 2], [3, 3], [1]]
    for name in "weight", "table":
        getattr((state := adapters(trained=0))["model"], name).add_(1)
        with pytest.raises(ckptfast.StateMismatchError, match=f"model/{name}: "):
            ckptfast.restore(state, ckpt.latest) if name == "weight" else ckpt.resume(state)


@pytest.mark.parametrize("node", ["node-0", "node-1"])
def test_a_released_local_folder_resumes_and_is_copied(tmp_path, node):
    folder, state = shutil.copytree(GOLDEN / "tiers", tmp_path / "tiers"), state_at(0)
    with ckptfast.Checkpointer(folder / "run", local=folder / node) as ckpt:
        assert ckpt.resume(state) == 3
        assert_at(state, 3)
    assert ckpt.steps() == [2, 3]
    assert ckptfast.verify(ckpt.latest).ok


def go_on_after_the_kill(name, folder):
    """Resume each step that is left, and then save step 3."""
    run = killed.RUNS[name]
    rank = dist.get_rank() if run.ranks > 1 else 0
    state = killed.state_at(7)
    state["frozen"].zero_()
    with links(run.has_links), run.checkpointer(folder, rank, keep_last=2) as ckpt:
        for step in (0, 1, 2) if run.has_local and run.has_directory else (1, 2):
            assert ckpt.resume(state, None if step == 2 else step) == step
            assert_same(state, killed.state_at(step))
        ckpt.save(3, killed.state_at(3))


@pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")
@pytest.mark.parametrize("name", killed.RUNS)
def test_a_run_that_release_0_2_0_left_resumes_and_goes_on(tmp_path, name):
    run = killed.RUNS[name]
    folder = shutil.copytree(GOLDEN.with_name("0.2.0") / "killed" / name, tmp_path / name)
    for shard in folder.rglob("*.shard"):  # Git has made copies of the hard links.
        if (first := min(shard.parents[1].rglob(shard.name))) != shard:
            shard.unlink()
            shard.hardlink_to(first)
    if run.ranks > 1:
        shared_ranks(run.ranks).run(go_on_after_the_kill, name, folder)
    else:
        go_on_after_the_kill(name, folder)
    kept = folder / ("run" if run.has_directory else "node-0")
    assert assert_all_load(kept, {step: killed.state_at(step) for step in (2, 3)}) == [2, 3]
    assert not run.incremental or reused_and_deltas(kept, 3)[0] > 0
    assert set(shards_in(folder)) == needed_shards(kept)
    assert not (run.has_directory and list(folder.glob("node-*/*")))
