"""A background save never needs bytes that it has left out of its snapshot."""

import os
import shutil
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast import Checkpointer
from ckptfast.pipeline.snapshot import Snapshot
from ckptfast.pipeline.table import ABSENT
from tests.support.increments import CHUNK, assert_all_load, copy_of, shards_in, weights
from tests.support.ranks import shared_ranks
from tests.support.storage_calls import fills_up
from tests.support.training import PATIENCE, path_of

pytestmark = pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")


@contextmanager
def held_back():
    """Holds a save just after its call, and lists the bytes in its snapshot."""
    gate, finish, copied = threading.Event(), Snapshot.finish, []

    def wait_and_finish(snapshot):
        assert gate.wait(PATIENCE)
        table = finish(snapshot)
        copied.append(table.nbytes(table.rows["state"] != ABSENT))
        return table

    with mock.patch.object(Snapshot, "finish", wait_and_finish):
        yield gate, copied


def save_and_overwrite(ckpt, step, state, meanwhile=lambda: None):
    """The tensors hold other values while the save is written. Returns the snapshot's size."""
    before = copy_of(state)
    with held_back() as (gate, copied):
        ckpt.save(step, state)
        for tensor in state.values():
            tensor.fill_(7)
        meanwhile()
        gate.set()
        ckpt.wait()
    for key, tensor in state.items():
        tensor.copy_(before[key])
    return copied[0]


def frozen_state():
    return {"frozen": weights(8 * CHUNK + 100, 0), "adapter": weights(8192, 1)}


def warm_up(ckpt, state):
    for step in range(3):
        state["adapter"] += 1
        copied = save_and_overwrite(ckpt, step, state)
    return copied


def largest_shard(folder):
    return max(shards_in(folder), key=os.path.getsize)


def rot(file, *offsets):
    with open(file, "r+b") as opened:
        for offset in offsets:
            opened.seek(offset)
            opened.write(b"rotten")


HARMS = {
    "cut off": lambda run: os.truncate(largest_shard(run), 1000),
    "moved": lambda run: path_of(run, 2).rename(run.parent / "kept"),
    "deleted": lambda run: shutil.rmtree(path_of(run, 2)),
}


@pytest.mark.parametrize("mode", ["reuse", "delta"])
@pytest.mark.parametrize(
    ("harm", "early"), [("cut off", True), ("moved", True), ("moved", False), ("deleted", False)]
)
def test_a_save_outlives_the_loss_of_its_bases(tmp_path, mode, harm, early):
    run, state = tmp_path / "run", frozen_state()
    with Checkpointer(run, incremental=mode) as ckpt:
        assert warm_up(ckpt, state) < 3 * CHUNK
        if early:
            HARMS[harm](run)
        save_and_overwrite(ckpt, 3, state, lambda: early or HARMS[harm](run))
    assert_all_load(run, {3: state}, [3])


def test_rereading_repairs_chunks_that_change_just_after_the_call(tmp_path):
    state = frozen_state()
    with Checkpointer(tmp_path, incremental="reuse", compression="none") as ckpt:
        warm_up(ckpt, state)
        rot(largest_shard(tmp_path), *range(5000, 8 * CHUNK, CHUNK))
        assert max(save_and_overwrite(ckpt, step, state) for step in range(3, 8)) < 6 * CHUNK
    assert_all_load(tmp_path, {7: state}, [7])


@pytest.mark.parametrize("base_is_lost", [False, True])
def test_a_save_that_leaves_the_local_tier_finds_the_bytes_that_it_left_out(tmp_path, base_is_lost):
    run, local, state = tmp_path / "run", tmp_path / "local", frozen_state()
    with Checkpointer(run, local=local, incremental="reuse", compression="fast") as ckpt:
        warm_up(ckpt, state)
        with fills_up(local, room=0):
            if base_is_lost:  # The live tensors are then the only source.
                with held_back() as (gate, _):
                    ckpt.save(3, state)
                    os.truncate(largest_shard(local), 1000)
                    gate.set()
                    ckpt.wait()
            else:
                assert save_and_overwrite(ckpt, 3, state) < 3 * CHUNK
    assert_all_load(run, {3: state}, [3])


def leave_the_tier_from_two_threads(run, memory, disk, direct_rank):
    """The rank whose folder is in memory writes during the call. The other takes a snapshot."""
    state, local = frozen_state(), memory if dist.get_rank() == direct_rank else disk
    with Checkpointer(run, local=local, incremental="reuse", timeout=PATIENCE) as ckpt:
        ckpt.save(0, state)
        ckpt.wait()
        with fills_up(local, room=0):
            ckpt.save(1, state)
            ckpt.wait()


@pytest.mark.parametrize("direct_rank", [0, 1])
def test_ranks_leave_the_local_tier_together_with_or_without_a_snapshot(
    tmp_path, memory_folder, direct_rank
):
    run = tmp_path / "run"
    shared_ranks(2).run(
        leave_the_tier_from_two_threads, run, memory_folder, tmp_path / "local", direct_rank
    )
    assert_all_load(run, {1: frozen_state()}, [1])


def test_a_save_whose_bytes_are_nowhere_any_more_commits_nothing(tmp_path):
    state = frozen_state()

    def destroy():
        os.truncate(largest_shard(tmp_path), 1000)
        shutil.rmtree(path_of(tmp_path, 2))

    with Checkpointer(tmp_path, incremental="reuse") as ckpt:
        warm_up(ckpt, state)
        with pytest.raises(ckptfast.CheckpointError, match="'frozen' was lost during this save"):
            save_and_overwrite(ckpt, 3, state, destroy)
        save_and_overwrite(ckpt, 4, state)
    assert not (path_of(tmp_path, 3) / "root.ckpt").exists()
    assert_all_load(tmp_path, {4: state}, [4])


def save_as_shares_move(run, event, replicas):
    rank, state = dist.get_rank(), frozen_state()
    state["frozen"] = weights(16 * CHUNK, 0)
    with Checkpointer(run, incremental="reuse", replicas=replicas) as ckpt:
        copied = warm_up(ckpt, state)
        if event == "joins":
            state = {"ema": weights(9 * CHUNK, 2), **state}
        elif event == "leaves one rank" and rank:
            del state["frozen"]
        elif event == "diverges" and rank:
            state["frozen"][5] += 1
        if event == "blocks" and rank:
            ckpt.save(3, state, blocking=True)
        else:
            save_and_overwrite(ckpt, 3, state)
        for step in 4, 5:
            save_and_overwrite(ckpt, step, state)
        for step in 3, 5:
            targets = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
            ckpt.resume(targets, step, strict=False)
            torch.testing.assert_close(targets, state, rtol=0, atol=0)
    return copied


@pytest.mark.parametrize("replicas", ["verify", "trust"])
@pytest.mark.parametrize("event", ["joins", "leaves one rank", "diverges", "blocks"])
def test_a_rank_has_the_chunks_that_become_its_to_store(tmp_path, event, replicas):
    assert max(shared_ranks(2).run(save_as_shares_move, tmp_path, event, replicas)) < 3 * CHUNK


@pytest.mark.parametrize("local", [False, True])
def test_the_first_save_after_a_resume_checks_what_the_resume_did_not_read(tmp_path, local):
    run, state = None if local else tmp_path, frozen_state()
    options = {"incremental": "reuse", "compression": "none", "local": tmp_path if local else None}
    with Checkpointer(run, **options) as ckpt:
        ckpt.save(0, state)
    rot(largest_shard(tmp_path), 7 * CHUNK)
    with Checkpointer(run, **options) as ckpt:
        ckpt.resume(state, exclude="frozen")
        ckpt.save(1, state)
        assert ckpt.wait().written_bytes < 2 * CHUNK
    assert_all_load(tmp_path, {1: state}, [1])


def test_the_slice_that_is_reread_moves_on_from_job_to_job(tmp_path):
    state, options = frozen_state(), {"incremental": "reuse", "compression": "none"}
    with Checkpointer(tmp_path, **options) as ckpt:
        warm_up(ckpt, state)
    base, intact = largest_shard(tmp_path), largest_shard(tmp_path).read_bytes()
    for step in range(3, 13, 2):
        base.write_bytes(intact)
        with Checkpointer(tmp_path, **options) as ckpt:
            ckpt.resume(state)
            ckpt.save(step, state, blocking=True)
            rot(base, 7 * CHUNK)
            ckpt.save(step + 1, state)
    assert_all_load(tmp_path, {12: state}, [12])
