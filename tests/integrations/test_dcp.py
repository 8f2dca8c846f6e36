import dataclasses
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckptfast
from ckptfast.integrations.dcp import StorageReader, StorageWriter
from tests.support.ranks import shared_ranks
from tests.support.training import assert_same, damage_tensor, failing_commits, marked

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
        if dist.is_initialized():
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=0.1 + seed)
        self.step = 0

    def train_until(self, stop):
        while self.step < stop:
            batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(self.step))
            self.model(batch).square().mean().backward()
            self.optim.step()
            self.optim.zero_grad()
            self.step += 1

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optim)
        return {"model": model, "optim": optim, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        self.step = state["step"]

    def whole(self):
        state = self.state_dict()
        return torch.utils._pytree.tree_map_only(
            DTensor, DTensor.full_tensor, [state["model"], state["optim"]["state"]]
        )


def train_and_save(path, asynchronous):
    """The state after the 3 steps that are saved, and after 3 more."""
    run = Run(seed=0)
    run.train_until(3)
    saved = torch.utils._pytree.tree_map(torch.clone, run.whole())
    if asynchronous:
        group = dist.new_group() if dist.is_initialized() else None
        writer = StorageWriter(path, group=group)
        future = dcp.async_save({"run": run}, storage_writer=writer, process_group=group)
        run.train_until(6)
        future.result()
    else:
        dcp.save({"run": run}, storage_writer=StorageWriter(path))
        run.train_until(6)
    return saved, run.whole()


def resume(path, stop):
    run = Run(seed=1)
    dcp.load({"run": run}, storage_reader=StorageReader(path))
    run.train_until(stop)
    return run.whole()


@pytest.mark.parametrize("asynchronous", [False, True])
def test_one_process_resumes_to_identical_weights(tmp_path, asynchronous):
    _, unbroken = train_and_save(tmp_path / "ckpt", asynchronous)
    assert_same(resume(tmp_path / "ckpt", 6), unbroken)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_fsdp_resumes_to_identical_weights_and_reshards(tmp_path, asynchronous):
    path = tmp_path / "ckpt"
    saved, unbroken = shared_ranks(2).run(train_and_save, path, asynchronous)[0]
    assert_same(shared_ranks(2).run(resume, path, 6)[0], unbroken)
    assert_same(shared_ranks(3).run(resume, path, 3)[0], saved)
    assert_same(resume(path, 3), saved)
    loaded = ckptfast.load(path)["run"]
    assert_same(loaded["model"], saved[0])
    assert loaded["optim"]["param_groups"][0]["betas"] == (0.9, 0.999)


def test_reads_a_checkpoint_of_ckptfast_save(tmp_path):
    saved, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    ckptfast.save({"model": saved, "rows": [marked(1)], "ids": [1, 2]}, tmp_path / "ckpt")
    state = {"model": fresh, "rows": [marked(0)], "ids": []}
    dcp.load(state, storage_reader=StorageReader(tmp_path / "ckpt"))
    assert_same(fresh.state_dict(), saved.state_dict())
    assert_same([state["rows"], state["ids"]], [[marked(1)], [1, 2]])


def test_planners_that_do_not_flatten_round_trip(tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"a": marked(1)}, storage_writer=StorageWriter(tmp_path / "ckpt"), planner=planner)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load({"a": None}, storage_reader=StorageReader(tmp_path / "ckpt"), planner=planner)
    assert_same(planner.state_dict, {"a": marked(1)})


def test_checkpoint_id_redirects_a_writer_and_a_reader(tmp_path):
    dcp.save(marked(1), storage_writer=StorageWriter(tmp_path / "a"), checkpoint_id=tmp_path / "b")
    state = marked(0)
    dcp.load(state, storage_reader=StorageReader(tmp_path / "a"), checkpoint_id=tmp_path / "b")
    assert_same(state, marked(1))
    assert not (tmp_path / "a").exists()


def test_pickle_is_neither_written_nor_run_without_opting_in(tmp_path):
    path, value = tmp_path / "ckpt", io.StringIO("needs pickle")
    with pytest.raises(dcp.CheckpointException, match="allow_pickle"):
        dcp.save({"a": value}, storage_writer=StorageWriter(path))
    dcp.save({"a": value, **marked(1)}, storage_writer=StorageWriter(path, allow_pickle=True))

    state = {"a": None}
    with pytest.raises(dcp.CheckpointException, match="allow_pickle"):
        dcp.load(state, storage_reader=StorageReader(path))
    assert state == {"a": None}
    dcp.load(marked(0), storage_reader=StorageReader(path))
    dcp.load(state, storage_reader=StorageReader(path, allow_pickle=True))
    assert state["a"].getvalue() == "needs pickle"


@dataclasses.dataclass
class Inner:
    width: int


@dataclasses.dataclass
class Config:
    inner: Inner


def test_a_dataclass_comes_back_as_itself_or_is_refused(tmp_path, monkeypatch):
    saved = Config(Inner(3))
    dcp.save({"a": {"config": saved}}, storage_writer=StorageWriter(tmp_path))
    for live, allow_pickle in (Config(Inner(0)), False), (None, False), (None, True):
        state = {"a": {"config": live}}
        dcp.load(state, storage_reader=StorageReader(tmp_path, allow_pickle=allow_pickle))
        found = state["a"]["config"]
        assert (type(found), type(found.inner), found) == (Config, Inner, saved)
    monkeypatch.delitem(globals(), "Inner")
    with pytest.raises(dcp.CheckpointException, match=r"has not imported .*Inner"):
        dcp.load({"a": {"config": None}}, storage_reader=StorageReader(tmp_path))


def test_damage_and_absence_are_named(tmp_path):
    with pytest.raises(dcp.CheckpointException, match=str(tmp_path / "ckpt")):
        dcp.load(marked(0), storage_reader=StorageReader(tmp_path / "ckpt"))
    dcp.save(marked(1), storage_writer=StorageWriter(tmp_path / "ckpt"))
    damage_tensor(next((tmp_path / "ckpt").glob("*.shard")))
    with pytest.raises(dcp.CheckpointException, match="tensor 'x'"):
        dcp.load(marked(0), storage_reader=StorageReader(tmp_path / "ckpt"))


def replace_with_rank_1_failing(path, how):
    dcp.save(marked(1), storage_writer=StorageWriter(path))
    state = {**marked(2), f"only{dist.get_rank()}": torch.ones(2)}
    writer = StorageWriter(path, timeout=30)
    try:
        if dist.get_rank() == 1 and how == "disk":
            with failing_commits():
                dcp.save(state, storage_writer=writer)
        else:
            dcp.save(
                state | ({"bad": io.StringIO()} if dist.get_rank() else {}), storage_writer=writer
            )
    except dcp.CheckpointException as error:
        return str(error)


@pytest.mark.parametrize(("how", "cause"), [("disk", "No space left"), ("value", "allow_pickle")])
def test_a_failure_on_one_rank_raises_on_all_and_leaves_the_old_checkpoint(tmp_path, how, cause):
    for message in shared_ranks(2).run(replace_with_rank_1_failing, tmp_path / "ckpt", how):
        assert cause in message
    assert_same(ckptfast.load(tmp_path / "ckpt"), marked(1))


def test_uncoordinated_saves_are_refused(tmp_path):
    with pytest.raises(ckptfast.UnsupportedTypeError, match="use_collectives=False"):
        dcp.save(marked(1), storage_writer=StorageWriter(tmp_path / "ckpt"), use_collectives=False)


def save_without_naming_the_group(path):
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        with pytest.raises(dcp.CheckpointException, match="process_group as group="):
            dcp.save(marked(1), storage_writer=StorageWriter(path), process_group=group)


def test_a_writer_that_was_not_told_of_a_subgroup_says_so(tmp_path):
    shared_ranks(3).run(save_without_naming_the_group, tmp_path / "ckpt")
    assert not list(tmp_path.iterdir())


def save_marked(path, mark):
    dcp.save(marked(mark), storage_writer=StorageWriter(path))


@pytest.mark.parametrize("size", [1, 2])
def test_a_committed_save_has_the_file_by_which_torchtitan_knows_one(tmp_path, size):
    for mark in 1, 2:
        shared_ranks(size).run(save_marked, tmp_path / "step-1", mark)
        assert (tmp_path / "step-1" / ".metadata").is_file()
        assert_same(ckptfast.load(tmp_path / "step-1"), marked(mark))
    with pytest.raises(dcp.CheckpointException, match="ckptfast's StorageReader"):
        dcp.load(marked(0), checkpoint_id=tmp_path / "step-1")


def test_a_failed_save_is_not_marked(tmp_path):
    with failing_commits(), pytest.raises(dcp.CheckpointException):
        save_marked(tmp_path / "step-1", 1)
    assert not (tmp_path / "step-1" / ".metadata").exists()


def test_a_single_file_at_the_path_is_replaced(tmp_path):
    ckptfast.save(marked(0), tmp_path / "ckpt")
    save_marked(tmp_path / "ckpt", 1)
    assert_same(ckptfast.load(tmp_path / "ckpt"), marked(1))
