"""Ranks whose local folders differ. They are processes on loopback; tests/stacks has real nodes."""

import contextlib
import errno
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast.format.names import ROOT_NAME
from tests.support import increments
from tests.support.files import flip
from tests.support.ranks import shared_ranks
from tests.support.run_folders import hearing
from tests.support.storage_calls import after_commit_of
from tests.support.tiers import big, frozen_store, kill, settle, steps_in, value_of
from tests.support.training import path_of


def state_at(step):
    """The ranks divide both tensors between them, so each needs all shards."""
    return {"frozen": increments.weights(8 << 20, 0), "w": torch.full((1 << 20,), float(step))}


def job(run, base, nodes, steps, options, ends=False):
    """``nodes`` names the folder of each rank. Returns the step resumed, and the warnings."""
    ckpt = ckptfast.Checkpointer(run, local=base / nodes[dist.get_rank()], timeout=30, **options)
    state = {key: torch.zeros_like(value) for key, value in state_at(0).items()}
    with hearing() as said:
        try:
            last = ckpt.resume(state)
            if last is not None:
                torch.testing.assert_close(state, state_at(last), rtol=0, atol=0)
            for step in steps:
                ckpt.save(step, state_at(step))
                ckpt.steps()
        finally:
            ckpt.close() if ends else kill(ckpt)
    return last, " ".join(said)


def on_nodes(run, base, nodes, steps=(), ends=False, **options):
    outcomes = shared_ranks(len(nodes)).run(job, run, base, nodes, steps, options, ends)
    (last,) = {last for last, _ in outcomes}
    return last, "".join(said for _, said in outcomes)


def shard(base, node, step, rank):
    (path,) = (base / node).glob(f"step-{step:08}.ckpt/*-{rank:05}.shard")
    return path


@pytest.mark.parametrize("nodes", ["aa", "ab", "aabb"])
def test_each_node_copies_its_own_shards(tmp_path, memory_folder, nodes):
    assert on_nodes(tmp_path, memory_folder, nodes, range(1, 4), durable_every=2) == (None, "")
    assert steps_in(tmp_path) == [2]
    assert len(increments.shards_in(memory_folder)) == 2 * len(nodes)
    assert on_nodes(tmp_path, memory_folder, nodes[::-1], [4], ends=True, durable_every=2) == (
        3,
        "",
    )
    assert increments.assert_all_load(tmp_path, {n: state_at(n) for n in range(5)}) == [2, 3, 4]
    assert [path for path in memory_folder.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("incremental", [None, "reuse"])
def test_a_run_without_a_directory_outlives_one_node_after_another(memory_folder, incremental):
    options = {"local_copies": 2, "incremental": incremental}
    on_nodes(None, memory_folder, "abc", [1, 2, 3], **options)
    for lost, nodes, steps, last in (
        ("a", "cdb", [], 3),
        ("b", "ddec", [4, 5], 3),
        ("d", "ce", [], 5),
    ):
        shutil.rmtree(memory_folder / lost)
        assert on_nodes(None, memory_folder, nodes, steps, **options) == (last, "")
    state = state_at(0)
    with ckptfast.Checkpointer(None, local=memory_folder / "e") as ckpt:
        assert ckpt.resume(state) == 5
    assert state["w"][0] == 5


def test_a_lost_shard_gives_way_to_the_directory_or_raises(tmp_path, memory_folder):
    for run, base, every in (tmp_path, memory_folder / "1", 2), (None, memory_folder / "2", 1):
        on_nodes(run, base, "ab", [1, 2, 3], durable_every=every)
        shutil.rmtree(base / "b")
    last, said = on_nodes(tmp_path, memory_folder / "1", "ab")
    assert last == 2
    assert "no node has the shard of rank 1" in said
    for error in shared_ranks(2).attempt(job, None, memory_folder / "2", "ab", [], {}):
        assert isinstance(error, ckptfast.CorruptCheckpointError)
        assert "no node has the shard of rank 1" in str(error)
    assert steps_in(memory_folder / "2/a") == [2, 3]


def test_a_run_that_loses_all_it_had_starts_afresh_and_never_takes_the_old_steps(run, local):
    on_nodes(run, local, "ab", [1, 2, 3], durable_every=100)
    last, said = on_nodes(run, local, "ac", [1], durable_every=100)
    assert (last, "Starting afresh" in said) == (None, True)
    last, said = on_nodes(run, local, "bca")
    assert last == 1


def test_a_start_afresh_destroys_nothing_before_it_saves(run, local):
    on_nodes(run, local, "ab", [1, 2, 3], durable_every=100)
    assert on_nodes(run, local, "ac", ends=True, durable_every=100)[0] is None
    assert on_nodes(run, local, "ab", durable_every=100)[0] == 3


def roll_back(run, base, nodes, step, options):
    local = base / nodes[dist.get_rank()]
    ckpt = ckptfast.Checkpointer(run, local=local, every_steps=100, timeout=30, **options)
    with hearing():
        assert not ckpt.save(ckpt.resume(state_at(0), step) + 1, {})
    kill(ckpt)


def test_without_a_directory_a_rollback_outlives_the_nodes_that_recorded_it(local):
    options = {"local_copies": 2, "keep_last": 3}
    on_nodes(None, local, "ab", [1, 2, 3], **options)
    shared_ranks(2).run(roll_back, None, local, "ab", 1, options)
    for nodes in "cb", "cd":
        assert on_nodes(None, local, nodes, **options) == (1, "")
    shared_ranks(2).run(roll_back, None, local, "cd", 3, options)
    assert on_nodes(None, local, "ad", **options) == (3, "")  # The record on a is out of date.


def test_the_loss_of_the_node_that_had_the_root_is_warned_of(tmp_path, memory_folder):
    on_nodes(tmp_path, memory_folder, "ab", [1, 2, 3], durable_every=2)
    shutil.rmtree(memory_folder / "a")
    last, said = on_nodes(tmp_path, memory_folder, "ab")
    assert (last, "step 3: no node has its root" in said) == (2, True)


@pytest.mark.parametrize(("harmed", "last"), [("a", 3), ("b", 3), ("ab", 2)])
def test_a_bad_copy_gives_way_to_the_other(tmp_path, memory_folder, harmed, last):
    options = {"local_copies": 2, "durable_every": 100}
    on_nodes(tmp_path, memory_folder, "abc", [2, 3], **options)
    for node in harmed:
        flip(shard(memory_folder, node, 3, 0), 100_000)
    step, said = on_nodes(tmp_path, memory_folder, "abc", ends=True, **options)
    assert step == last
    assert "Taking another node's copy of step 3" in said or "passing over the local" in said
    assert increments.assert_all_load(tmp_path, {last: state_at(last)}) == [last]


def spoil_and_wait(run, base):
    rank = dist.get_rank()
    with ckptfast.Checkpointer(
        run, local=base / "ab"[rank], local_copies=2, durable_every=9
    ) as ckpt:
        ckpt.save(1, state_at(1))
        settle(ckpt)
        if rank == 1:
            flip(shard(base, "b", 1, 1), 100_000)
            assert ckpt.wait().durable  # The other rank is elsewhere meanwhile.
        dist.barrier()


def test_one_rank_can_wait_and_the_copy_takes_the_sound_shard(tmp_path, memory_folder):
    shared_ranks(2).run(spoil_and_wait, tmp_path, memory_folder)
    assert increments.assert_all_load(tmp_path, {1: state_at(1)}) == [1]


def save_with_a_full_node(run, base, compression):
    rank, replace = dist.get_rank(), os.replace

    def full(source, target):
        if rank == 1 and target.startswith(str(base)) and "step-00000002.ckpt/" in target:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    options = {"local": base / "ab"[rank], "durable_every": 9, "compression": compression}
    with (
        hearing() as said,
        mock.patch("os.replace", full),
        ckptfast.Checkpointer(run, incremental="reuse", timeout=30, **options) as ckpt,
    ):
        for step in range(4):
            ckpt.save(step, state_at(step))
    return said


@pytest.mark.parametrize("compression", ["auto", "fast"])
def test_all_ranks_save_to_the_directory_if_one_node_is_full(tmp_path, memory_folder, compression):
    for (said,) in shared_ranks(2).run(save_with_a_full_node, tmp_path, memory_folder, compression):
        assert "Saving step 2 straight to" in said
    assert increments.assert_all_load(tmp_path, {n: state_at(n) for n in range(4)}) == [2, 3]


def test_two_runs_on_the_nodes_are_not_guessed_between(memory_folder):
    for node in "ab":
        with ckptfast.Checkpointer(None, local=memory_folder / node) as ckpt:
            ckpt.save(1, state_at(1))
    for error in shared_ranks(2).attempt(job, None, memory_folder, "ab", [], {}):
        assert "hold two runs" in str(error)
    assert on_nodes(None, memory_folder, "cb") == (1, "")


def save_with_a_failing_hook(run, base):
    def refuse(result):
        if result.durable and result.step == 1:
            raise KeyError("no such hook")

    with ckptfast.Checkpointer(run, local=base, on_commit=refuse, timeout=30) as ckpt:
        ckpt.save(1, big(1), blocking=True)
        with pytest.raises(Exception, match="no such hook"):
            ckpt.save(2, big(2), blocking=True)
        ckpt.save(2, big(2), blocking=True)


def test_a_hook_that_fails_for_the_copy_is_raised_by_the_same_call_on_all(run, local):
    shared_ranks(2).run(save_with_a_failing_hook, run, local)


def save_while_one_replicator_is_stuck(run, base):
    rank = dist.get_rank()
    with (
        ckptfast.Checkpointer(run, local=base / "ab"[rank], keep_last=1) as ckpt,
        frozen_store(run) if rank else contextlib.nullcontext(),
    ):
        for step in range(8):
            ckpt.save(step, big(step))
        settle(ckpt)
        return steps_in(base / "ab"[rank])


def test_a_copy_that_is_stuck_on_one_rank_fills_no_node(run, local):
    assert max(map(len, shared_ranks(2).run(save_while_one_replicator_is_stuck, run, local))) <= 3
    assert value_of(ckptfast.load(run)) == 7


def save_while_rank_0_stalls_in_the_commit(run, base):
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    dist.barrier()
    with ckptfast.Checkpointer(run, local=base / "ab"[rank], timeout=3) as ckpt:
        ckpt.save(1, big(1), blocking=True)
        with (
            after_commit_of(path_of(base / "a", 2) / ROOT_NAME, lambda: store.get(str(run))),
            pytest.raises(ckptfast.CoordinationError),
        ):
            ckpt.save(2, big(2), blocking=True)
        store.set(str(run), "has given up")
        dist.barrier()  # Rank 0 takes another timeout to find that rank 1 has left.
        ckpt.save(3, big(3))
    return ckpt.steps()


def test_a_local_commit_that_some_rank_never_hears_of_fails_on_all(run, local):
    assert shared_ranks(2).run(save_while_rank_0_stalls_in_the_commit, run, local) == [[1, 3]] * 2


def save_while_rank_0_stalls_after_the_commit(run, base):
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    options = {"local": base / "ab"[rank], "on_commit": lambda _: store.get(str(run))}
    dist.barrier()
    with ckptfast.Checkpointer(run, timeout=3, **options) as ckpt:
        with pytest.raises(ckptfast.CoordinationError, match="tried again"):
            ckpt.save(1, big(1), blocking=True)
        store.set(str(run), "has given up")
        dist.barrier()
    return ckpt.steps()


def test_if_one_rank_gives_up_on_the_copy_of_a_blocking_save_all_do(run, local):
    assert shared_ranks(2).run(save_while_rank_0_stalls_after_the_commit, run, local) == [[1]] * 2
