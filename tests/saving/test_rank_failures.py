import errno
import gc
import os
import shutil
import signal
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckptfast
from ckptfast import CommitUnknownError, CoordinationError, Sharded, StorageError
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.runs import step_folder as folder
from ckptfast.storage import locate
from tests.support.ranks import Died, Ranks, die, freeze, shared_ranks


def save(path, number, extra=None, **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    state = {
        "x": Sharded(torch.full([2], number), [2 * size], [2 * rank]),
        "y": torch.full([3], number),
        "extra": extra,
    }
    return ckptfast.save(state, path, group=dist.group.WORLD, **{"timeout": 30, **options})


def number_in(path):
    assert ckptfast.verify(path).ok
    loaded = ckptfast.load(path)
    (number,) = {*loaded["x"].tolist(), *loaded["y"].tolist()}
    return number


def save_with_fault(path, rank, owner, name, fault, after=False, **options):
    """Save the number 2, with ``fault`` called in place of, or after, a function on one rank."""
    original = getattr(owner(), name)

    def faulty(*args, **kwargs):
        result = original(*args, **kwargs) if after else None
        fault()
        return result

    with ExitStack() as stack:
        if dist.get_rank() == rank:
            stack.enter_context(mock.patch.object(owner(), name, faulty))
        return save(path, 2, **options)


def writer():
    return ContainerWriter


def folder_module():
    return folder


def disk_full():
    raise StorageError(errno.ENOSPC, "No space left on device")


def save_to_own_path(path):
    save(f"{path}-{dist.get_rank() // 3}", 1)


def test_ranks_that_pass_different_paths_all_raise(tmp_path):
    for error in shared_ranks(4).attempt(save_to_own_path, tmp_path / "ckpt"):
        assert isinstance(error, CoordinationError)
        assert f"rank 3 has '{tmp_path}/ckpt-1'" in str(error)
    assert not os.listdir(tmp_path)


def save_to_own_disk(base):
    """``/proc/self/cwd`` is one path that leads each process to a folder of its own."""
    disk, before = base / str(dist.get_rank()), os.getcwd()
    disk.mkdir()
    os.chdir(disk)
    try:
        save("/proc/self/cwd/ckpt", 1, timeout=2)
    finally:
        os.chdir(before)


def test_ranks_that_see_different_disks_all_raise(tmp_path):
    for error in shared_ranks(2).attempt(save_to_own_disk, tmp_path):
        assert isinstance(error, CoordinationError)
        assert "rank 1 cannot see" in str(error)
    assert not list(tmp_path.glob("*/*"))


def save_unsupported_on(rank, path):
    save(path, 2, extra=object() if dist.get_rank() == rank else None)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_value_that_one_rank_cannot_save_is_raised_on_all(tmp_path, rank):
    ranks, path = shared_ranks(4), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    errors = ranks.attempt(save_unsupported_on, rank, path)
    assert all(type(e) is ckptfast.UnsupportedTypeError and "'extra'" in str(e) for e in errors)
    assert f"rank {rank}" in str(errors[1])
    assert number_in(path) == 1
    ranks.run(save, path, 3)
    assert number_in(path) == 3


@pytest.mark.parametrize(
    ("rank", "owner", "name"),
    [
        *[(rank, writer, name) for rank in (0, 2) for name in ("write", "finish", "commit")],
        (0, folder_module, "check_shards"),
    ],
)
def test_a_full_disk_on_one_rank_is_raised_on_all_and_leaves_nothing(tmp_path, rank, owner, name):
    ranks, path = shared_ranks(4), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    before = sorted(os.listdir(path))
    errors = ranks.attempt(save_with_fault, path, rank, owner, name, disk_full)
    assert all(type(e) is StorageError and e.errno == errno.ENOSPC for e in errors)
    assert f"rank {rank}" in str(errors[1])
    assert sorted(os.listdir(path)) == before
    assert number_in(path) == 1
    ranks.run(save, path, 3)
    assert number_in(path) == 3


def save_and_lose_a_shard(path):
    check = folder.check_shards

    def truncate_first(*args):
        os.truncate(max(path.glob("*.shard")), 10)
        check(*args)

    with mock.patch.object(folder, "check_shards", truncate_first):
        save(path, 1)


def test_a_shard_of_the_wrong_size_stops_the_commit(tmp_path):
    for error in shared_ranks(2).attempt(save_and_lose_a_shard, tmp_path / "ckpt"):
        assert isinstance(error, StorageError)
        assert "Rank 1 wrote" in str(error)
    assert not os.listdir(tmp_path)


def save_unless(rank, path):
    if dist.get_rank() != rank:
        save(path, 2, timeout=0.5)


def test_a_rank_that_never_calls_is_named_and_the_next_save_works(tmp_path):
    ranks, path = shared_ranks(4), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    outcomes = ranks.attempt(save_unless, 2, tmp_path / "left out")
    assert outcomes.pop(2) is None
    assert all(type(e) is CoordinationError and "from rank 2" in str(e) for e in outcomes)
    assert os.listdir(tmp_path) == ["ckpt"]
    ranks.run(save, path, 3)
    assert number_in(path) == 3


@pytest.mark.parametrize(("rank", "name"), [(1, "write"), (1, "commit"), (0, "commit")])
def test_a_frozen_rank_is_named_and_may_thaw_without_harm(tmp_path, rank, name):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    ranks.start(save_with_fault, path, rank, writer, name, freeze, after=True, timeout=1)
    try:
        (error,) = ranks.collect([1 - rank])
    finally:
        os.kill(ranks.processes[rank].pid, signal.SIGCONT)
    for outcome in error, *ranks.collect([rank]):
        assert type(outcome) is CoordinationError
        assert f"from rank {rank}" in str(outcome)
    assert number_in(path) == 1
    ranks.run(save, path, 3)
    assert number_in(path) == 3
    assert len(os.listdir(path)) == 3


def test_killed_saves_are_named_lose_nothing_and_do_not_pile_up(tmp_path):
    path = tmp_path / "ckpt"
    shared_ranks(2).run(save, path, 1)
    for rank, name in (1, "finish"), (0, "commit"), (0, "commit"):
        with Ranks(2) as ranks:
            outcomes = ranks.attempt(
                save_with_fault, path, rank, writer, name, die, after=True, timeout=1
            )
        assert isinstance(outcomes.pop(rank), Died)
        assert type(outcomes[0]) is CoordinationError
        assert f"from rank {rank}" in str(outcomes[0])
        assert number_in(path) == 1
        assert len(list(path.glob("*.shard"))) <= 4
    shared_ranks(2).run(save, path, 3)
    assert len(os.listdir(path)) == 3


def test_a_rank_that_loses_rank_0_after_the_commit_finds_that_it_succeeded(tmp_path):
    path = tmp_path / "ckpt"
    with Ranks(2, hosted=True) as ranks:
        died, result = ranks.attempt(save_with_fault, path, 0, folder_module, "sweep_replaced", die)
    assert isinstance(died, Died)
    assert result.stored_bytes == ckptfast.inspect(path).stored_bytes
    assert number_in(path) == 2


def save_with_root_fault(path, fault):
    """``fault`` strikes rank 0 when it has decided to commit, but has not renamed the root yet."""
    replace = os.replace

    def faulty(source, target, **options):
        if os.path.basename(target) == "root.ckpt":
            fault()
        replace(source, target, **options)

    with mock.patch.object(os, "replace", faulty):
        return save(path, 2, timeout=1)


def test_a_commit_that_may_yet_happen_is_reported_as_unknown(tmp_path):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    ranks.start(save_with_root_fault, path, freeze)
    try:
        (error,) = ranks.collect([1])
        assert type(error) is CommitUnknownError
        assert number_in(path) == 1
        assert len(list(path.glob("*.shard"))) == 4
    finally:
        os.kill(ranks.processes[0].pid, signal.SIGCONT)
        ranks.collect([0])
    assert number_in(path) in (1, 2)
    ranks.run(save, path, 3)
    assert number_in(path) == 3


def test_shards_are_not_swept_while_another_job_holds_the_folder(tmp_path):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save, path, 1)
    theirs = path / f"{'ab' * 16}-00000.shard"
    with folder.claimed(locate(path), 1, tuple):
        shutil.copy(next(path.glob("*.shard")), theirs)
        for error in ranks.attempt(save, path, 2, timeout=0.5):
            assert "Another job has been saving" in str(error)
        assert theirs.exists()
    ranks.run(save, path, 3)
    assert not theirs.exists()


def destroy_the_group_during_a_save(path):
    destroyed = threading.Event()
    pending = ckptfast.save_async(
        torch.ones(3), path, group=dist.group.WORLD, progress=lambda *_: destroyed.wait(30)
    )
    dist.destroy_process_group()
    gc.collect()
    destroyed.set()
    pending.result()


def test_a_background_save_outlives_its_process_group(tmp_path):
    with Ranks(2, hosted=True) as ranks:
        ranks.run(destroy_the_group_during_a_save, tmp_path / "ckpt")
    assert ckptfast.load(tmp_path / "ckpt").tolist() == [1, 1, 1]


def test_a_group_that_meets_in_a_file_saves_fails_and_recovers(tmp_path):
    path = tmp_path / "ckpt"
    with Ranks(2, file=tmp_path / "store") as ranks:
        ranks.run(save, path, 1)
        assert "rank 1" in str(ranks.attempt(save_unsupported_on, 1, path)[0])
        ranks.run(save, path, 3)
    assert number_in(path) == 3
