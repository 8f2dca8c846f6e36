import errno
import gc
import os
import shutil
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptfast
from ckptfast import PerRank, Sharded
from ckptfast.pipeline.snapshot import Snapshot
from ckptfast.reading.opening import with_checkpoint
from ckptfast.runs.step_folder import remove_checkpoint
from ckptfast.saving import rounds
from ckptfast.storage import locate
from tests.support.parallel import make_state, train, whole
from tests.support.ranks import shared_ranks
from tests.support.values import assert_same, every_value

MIB = 1 << 20


def save(state, path, **options):
    return ckptfast.save(state, path, group=dist.group.WORLD, **{"timeout": 30, **options})


def shard_sizes(path):
    return [file.stat().st_size for file in sorted(path.glob("*.shard"))]


def save_trained(strategy, path, replicas="verify"):
    state = make_state(strategy)
    train(state, 2)
    return save(state, path, replicas=replicas), whole(state)


@pytest.mark.parametrize("replicas", ["verify", "trust"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp", "tp", "tp+replicas", "fsdp+tp"])
def test_one_process_reads_what_many_saved(tmp_path, strategy, replicas):
    path = tmp_path / "ckpt"
    outcomes = shared_ranks(4).run(save_trained, strategy, path, replicas)
    assert_same(whole(ckptfast.load(path)), outcomes[0][1])
    assert ckptfast.verify(path).ok
    info = ckptfast.inspect(path)
    assert info.world_size == 4
    assert info.stored_bytes == sum(file.stat().st_size for file in path.iterdir())
    assert {(r.raw_bytes, r.stored_bytes) for r, _ in outcomes} == {
        (info.raw_bytes, info.stored_bytes)
    }


def shared_values():
    return {key: value for key, value in every_value().items() if key != "per_rank"}


def save_every_value(path):
    save({"shared": shared_values(), "own": PerRank(shared_values())}, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_value_survives(tmp_path):
    shared_ranks(2).run(save_every_value, tmp_path / "many")
    ckptfast.save(shared_values(), tmp_path / "one")
    expected = ckptfast.load(tmp_path / "one")
    assert_same(
        ckptfast.load(tmp_path / "many"), {"shared": expected, "own": {0: expected, 1: expected}}
    )


def big_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2048, 3000), nn.Linear(3000, 900), nn.Linear(900, 3000))


def save_big(path, replicas):
    snapshots, finish = [], Snapshot.finish

    def spy(snapshot):
        snapshots.append(snapshot._size)
        return finish(snapshot)

    with mock.patch.object(Snapshot, "finish", spy):
        for _ in range(2):
            options = {"group": dist.group.WORLD, "replicas": replicas, "compression": "fast"}
            ckptfast.save_async(big_model(), path, **options).result()
    return max(snapshots)


@pytest.mark.parametrize("replicas", ["verify", "trust"])
def test_replicated_state_is_written_once_and_divided_evenly(tmp_path, replicas):
    copied = shared_ranks(4).run(save_big, tmp_path / "many", replicas)
    single = ckptfast.save(big_model(), tmp_path / "one", compression="fast")
    sizes = shard_sizes(tmp_path / "many")
    assert max(sizes) < 1.1 * min(sizes)
    assert ckptfast.inspect(tmp_path / "many").stored_bytes < 1.01 * single.stored_bytes
    assert_same(ckptfast.load(tmp_path / "many"), ckptfast.load(tmp_path / "one"))
    assert max(copied) <= (single.raw_bytes + 999 if replicas == "verify" else single.raw_bytes / 3)


def diverged_state(rank):
    model = nn.BatchNorm1d(3)
    model.running_mean += rank + 1
    late = torch.zeros(5 * MIB // 4)
    late[-1] = rank == 3  # One element of one rank, outside what most ranks write.
    return {
        "model": model,
        "late": late,
        "same": torch.arange(4),
        "stats": {
            "epoch": 3,
            "loss": rank / 2,
            "flag": [1, True, 1.0, 1][rank],
            "seen": [0] * rank,
        },
        "own": PerRank({"cursor": torch.arange(rank)}),
    }


def save_diverged(path, run):
    result = run(diverged_state(dist.get_rank()), path, group=dist.group.WORLD)
    getattr(result, "result", int)()


@pytest.mark.parametrize("run", [ckptfast.save, ckptfast.save_async])
def test_values_that_differ_are_kept_for_each_rank(tmp_path, run):
    shared_ranks(4).run(save_diverged, tmp_path / "ckpt", run)
    with pytest.warns(ckptfast.CheckpointWarning, match="differed between the ranks"):
        loaded = ckptfast.load(tmp_path / "ckpt")
    states = dict(enumerate(map(diverged_state, range(4))))
    assert_same(loaded["late"], {rank: state["late"] for rank, state in states.items()})
    assert_same(loaded["own"], {rank: state["own"].value for rank, state in states.items()})
    for key in "loss", "flag", "seen":
        assert_same(loaded["stats"][key], {r: state["stats"][key] for r, state in states.items()})
    assert loaded["stats"]["epoch"] == 3
    assert_same(loaded["same"], torch.arange(4))
    assert_same(loaded["model"], states[0]["model"].state_dict())
    assert ckptfast.verify(tmp_path / "ckpt").ok


def save_unequal_trusted(path):
    torch.manual_seed(dist.get_rank())
    save(nn.Linear(3, 3), path, replicas="trust")


def test_trusted_replicas_that_plainly_differ_are_refused(tmp_path):
    for error in shared_ranks(2).attempt(save_unequal_trusted, tmp_path / "ckpt"):
        assert isinstance(error, ckptfast.StateMismatchError)
        assert "copies of 'weight' differ" in str(error)
    assert not (tmp_path / "ckpt").exists()


def save_as_a_neighbour_changes(path):
    torch.manual_seed(0)
    state = {"first": nn.Linear(1024, 1024), "second": nn.Linear(8, 8)}
    only_first = {"first": state["first"]}
    for own in state, only_first:
        ckptfast.save_async(
            own if dist.get_rank() else state, path, group=dist.group.WORLD, replicas="trust"
        ).result()
    return whole(state)


def test_a_trusted_snapshot_follows_a_plan_that_another_rank_has_changed(tmp_path):
    for state in shared_ranks(2).run(save_as_a_neighbour_changes, tmp_path / "ckpt"):
        assert_same(whole(ckptfast.load(tmp_path / "ckpt")), state)


def count_plans(path):
    plans, agree = [], rounds.agree_on_plan
    rounds.agree_on_plan = lambda *args: plans.append(step) or agree(*args)
    try:
        for step in range(4):
            tensor = torch.full([11], step)
            extra = {"extra": torch.ones(1)} if step >= 2 and dist.get_rank() == 1 else {}
            save({"counted": tensor, "step": step, **extra}, path)
    finally:
        rounds.agree_on_plan = agree
    alive = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    return plans, alive() is None


def test_a_plan_is_reused_until_any_rank_changes_and_holds_no_tensor(tmp_path):
    assert shared_ranks(2).run(count_plans, tmp_path / "ckpt") == [([0, 2], True)] * 2
    expected = {"counted": torch.full([11], 3), "step": 3, "extra": torch.ones(1)}
    assert_same(ckptfast.load(tmp_path / "ckpt"), expected)


def train_during_a_save(path):
    state = make_state("fsdp")
    train(state, 1)
    before, go_on = whole(state), threading.Event()
    if dist.get_rank() == 1:
        dist.barrier()  # The other ranks' calls must return before this one's is made.
    pending = ckptfast.save_async(
        state, path, group=dist.group.WORLD, progress=lambda *_: go_on.wait(30)
    )
    if dist.get_rank() != 1:
        dist.barrier()
    train(state, 2, first=1)
    assert not pending.done()
    go_on.set()
    pending.result()
    return before


def test_collectives_run_during_a_background_save(tmp_path):
    before, *_ = shared_ranks(4).run(train_during_a_save, tmp_path / "ckpt")
    assert_same(whole(ckptfast.load(tmp_path / "ckpt")), before)


def save_number(path, number, **options):
    rank = dist.get_rank()
    return save({"x": Sharded(torch.full([2], number), [4], [2 * rank])}, path, **options)


def test_repeated_saves_leave_one_generation_and_no_keys(tmp_path):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save_number, path, 0)
    keys = ranks.store.num_keys()
    for number in range(1, 4):
        ranks.run(save_number, path, number, metadata={"number": number})
    assert ranks.store.num_keys() == keys
    assert sorted(file.suffix for file in path.iterdir()) == [".ckpt", ".shard", ".shard"]
    assert ckptfast.load(path)["x"].tolist() == [3] * 4
    assert ckptfast.inspect(path).metadata == {"number": 3}


def save_nan_on_one_rank(path):
    return save_number(path, float("nan") if dist.get_rank() else 0.0).finite


def test_a_nan_on_one_rank_is_flagged_on_all(tmp_path):
    assert shared_ranks(2).run(save_nan_on_one_rank, tmp_path / "ckpt") == [False, False]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("ckpt", errno.ENOTDIR),
        ("ckpt/notes.txt", errno.ENOTEMPTY),
        ("ckpt/root.ckpt", errno.ENOTEMPTY),
    ],
)
def test_other_peoples_files_are_never_replaced(tmp_path, name, code):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    ckptfast.save("mine", tmp_path / name)
    before = sorted(tmp_path.rglob("*"))
    for error in shared_ranks(2).attempt(save_number, tmp_path / "ckpt", 1):
        assert isinstance(error, ckptfast.StorageError)
        assert error.errno == code
    assert sorted(tmp_path.rglob("*")) == before
    assert ckptfast.load(tmp_path / name) == "mine"


def test_a_link_to_a_folder_is_followed_and_kept(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    shared_ranks(2).run(save_number, tmp_path / "link", 1)
    assert (tmp_path / "link").is_symlink()
    assert ckptfast.verify(tmp_path / "real").ok


def test_a_damaged_checkpoint_can_be_replaced(tmp_path):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save_number, path, 1)
    (path / "root.ckpt").write_bytes(bytes(100))
    ranks.run(save_number, path, 2)
    assert ckptfast.load(path)["x"].tolist() == [2] * 4
    assert len(os.listdir(path)) == 3


def save_in_pairs(path):
    pair, _ = dist.new_subgroups(2)
    rank = dist.get_rank()
    for _ in range(3):
        shard = Sharded(torch.full([2], rank // 2), [4], [rank % 2 * 2])
        ckptfast.save(shard, path, group=pair)


def test_two_groups_on_one_path_leave_a_whole_checkpoint(tmp_path):
    shared_ranks(4).run(save_in_pairs, tmp_path / "ckpt")
    assert ckptfast.load(tmp_path / "ckpt").tolist() in ([0] * 4, [1] * 4)
    assert len(os.listdir(tmp_path / "ckpt")) == 3


def save_on_rank_0_only(path):
    if dist.get_rank() == 0:
        ckptfast.save(nn.Linear(2, 2), path)


def save_shards_alone(path):
    ckptfast.save(make_state("fsdp"), path)


def test_a_save_without_a_group_involves_no_other_rank(tmp_path):
    shared_ranks(2).run(save_on_rank_0_only, tmp_path / "ckpt")
    assert (tmp_path / "ckpt").is_file()
    for error in shared_ranks(2).attempt(save_shards_alone, tmp_path / "other"):
        assert isinstance(error, ckptfast.UnsupportedTypeError)
        assert "group=" in str(error)


@pytest.mark.parametrize("harm", ["missing", "another save", "another rank", "cut off"])
def test_a_wrong_shard_is_refused_by_name(tmp_path, harm):
    for name in "old", "new":
        shared_ranks(2).run(save_number, tmp_path / name, 1)
    first, shard = sorted((tmp_path / "new").glob("*.shard"))
    if harm == "missing":
        shard.unlink()
    elif harm == "cut off":
        os.truncate(shard, 100)
    else:
        shutil.copy(first if harm == "another rank" else max(tmp_path.glob("old/*.shard")), shard)
    with pytest.raises(ckptfast.CorruptCheckpointError, match=f"{shard.name}.*{harm}"):
        ckptfast.load(tmp_path / "new")
    assert {problem.file for problem in ckptfast.verify(tmp_path / "new").problems} == {str(shard)}


def test_a_reader_that_races_a_replacement_starts_again(tmp_path):
    ranks, path = shared_ranks(2), tmp_path / "ckpt"
    ranks.run(save_number, path, 1)
    calls = []

    def read(checkpoint):
        calls.append(checkpoint.identity)
        if len(calls) == 1:
            ranks.run(save_number, path, 2)
        return list(checkpoint.extents(0))

    assert len(with_checkpoint(path, read)) == 2
    assert len(set(calls)) == 2


def test_removing_a_checkpoint_spares_other_files(tmp_path):
    for name in "alone", "shared":
        shared_ranks(2).run(save_number, tmp_path / name, 1)
    (tmp_path / "shared" / "notes.txt").write_text("mine")
    for name in "alone", "shared":
        remove_checkpoint(locate(tmp_path / name))
    assert [str(f.relative_to(tmp_path)) for f in tmp_path.rglob("*")] == [
        "shared",
        "shared/notes.txt",
    ]
