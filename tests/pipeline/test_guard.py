"""A write to a tensor that a save is reading fails that save."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptfast
from ckptfast.pipeline import snapshot
from ckptfast.pipeline.transfer import Transfer
from tests.support.ranks import shared_ranks
from tests.support.training import PATIENCE

SAVES = {
    "blocking": ckptfast.save,
    "background": lambda *args, **options: ckptfast.save_async(*args, **options).result(),
}
WRITES = {
    "counted": lambda state: state["small"][500].add_(1),  # The sample would not show it.
    "under way": lambda state: state["large"].numpy()[:1000].fill(1),  # It is not counted yet.
}


def while_read(write):
    """Write whenever this thread has waited for the engine, as another thread could."""
    wait, caller = Transfer.wait, threading.current_thread()

    def wait_and_write(transfer, meter):
        wait(transfer, meter)
        if threading.current_thread() is caller:
            write()

    return mock.patch.object(Transfer, "wait", wait_and_write)


def save_while_written(path, save, write, collective=False):
    state = {"small": torch.zeros(1000), "large": torch.zeros(1 << 18)}
    group = dist.group.WORLD if collective else None
    is_writer = not collective or dist.get_rank() == 1
    with while_read(lambda: is_writer and WRITES[write](state)):
        SAVES[save](state, path, group=group)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(("write", "key"), [("counted", "small"), ("under way", "large")])
def test_a_write_by_another_thread_fails_the_save(tmp_path, save, write, key):
    with pytest.raises(ckptfast.CheckpointError, match=f"'{key}' changed while it was being read"):
        save_while_written(tmp_path / "one", save, write)
    for error in shared_ranks(2).attempt(save_while_written, tmp_path / "two", save, write, True):
        assert f"'{key}' changed while it was being read" in str(error)
    assert not list(tmp_path.glob("one")) + list(tmp_path.glob("two/root.ckpt"))


def test_a_write_between_the_hash_and_the_snapshot_fails_the_save(tmp_path):
    state = {"frozen": torch.zeros(2 << 20)}
    with ckptfast.Checkpointer(tmp_path, incremental="reuse") as ckpt:
        ckpt.save(0, state)
        ckpt.wait()
        begin = snapshot.Snapshot.begin
        with (
            mock.patch.object(
                snapshot.Snapshot, "begin", lambda *args: (state["frozen"].add_(1), begin(*args))
            ),
            pytest.raises(ckptfast.CheckpointError, match="'frozen' changed"),
        ):
            ckpt.save(1, state)


@pytest.mark.parametrize("save", SAVES)
def test_memory_that_other_processes_train_in_is_saved_as_it_is_found(tmp_path, save):
    shared = torch.zeros(1 << 18).share_memory_()
    with while_read(lambda: shared.data.add_(1)):
        SAVES[save](shared, tmp_path / "a")
    assert ckptfast.verify(tmp_path / "a").ok


def test_tensors_without_a_version_counter_are_saved(tmp_path):
    with torch.inference_mode():
        state = [torch.ones(3)]
    ckptfast.save_async([*state, torch.ones(2)], tmp_path / "a").result()
    assert ckptfast.load(tmp_path / "a")[0].equal(state[0])


def write_during_overlap(folder, write, sharded=False):
    model = torch.nn.Linear(64, 64)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    gate, finish = threading.Event(), snapshot.Snapshot.finish
    with (
        mock.patch.object(snapshot.Snapshot, "finish", lambda s: gate.wait(PATIENCE) and finish(s)),
        ckptfast.Checkpointer(folder, overlap=True) as ckpt,
        torch.no_grad(),
    ):
        ckpt.save(0, {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1)})
        write(model.weight)
        gate.set()


def multiply_by_one(weight):
    weight.mul_(1)  # Only the version counter shows it.


def clamp_data(weight):
    weight.data.clamp_(-1e-6, 1e-6)


@pytest.mark.parametrize("write", [multiply_by_one, clamp_data])
def test_a_write_before_the_optimizer_step_fails_an_overlapped_save(tmp_path, write):
    with pytest.raises(ckptfast.CheckpointError, match=r"'model/weight' changed.*overlap=True"):
        write_during_overlap(tmp_path / "one", write)
    for error in shared_ranks(2).attempt(write_during_overlap, tmp_path / "two", write, True):
        assert "'model/weight' changed" in str(error)


def test_a_write_that_is_undone_after_the_copy_fails_an_overlapped_save(tmp_path):
    model, start = torch.nn.Linear(64, 64, bias=False), snapshot.Snapshot._start

    def swap_copy_and_swap_back(self, *args):
        model.weight.data.neg_()
        transfer = start(self, *args)
        transfer.wait(self._meter)
        model.weight.data.neg_()
        return transfer

    with (
        mock.patch.object(snapshot.Snapshot, "_start", swap_copy_and_swap_back),
        pytest.raises(ckptfast.CheckpointError, match="'model/weight' changed"),
        ckptfast.Checkpointer(tmp_path, overlap=True) as ckpt,
    ):
        ckpt.save(0, {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1)})
