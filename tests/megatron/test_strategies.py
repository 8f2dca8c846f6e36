"""Megatron Core's own ``dist_checkpointing`` with ckptfast's strategies, on two gloo ranks."""

import argparse
import contextlib
import errno
import hashlib
import os
import random
import shutil
import subprocess
import threading
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import ckptfast
from ckptfast.cli import main
from ckptfast.pipeline import arena
from ckptfast.reading import megatron_folders
from ckptfast.saving import background
from ckptfast.saving.commit import CollectiveCommit
from tests.support.ranks import Died, die, shared_ranks
from tests.support.values import assert_same, raw_bytes

RESHARDABLE = "fully_reshardable"
GOLDEN = Path(__file__).parents[1] / "golden/0.3.0/megatron"
TINY = {"vocabulary": 64, "hidden": 8, "layers": 1}


def imported():
    """Only ranks import Megatron, since its shims change torch."""
    from tests.support.megatron import Job, OnCPU  # isort: skip
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import fully_parallel

    from ckptfast.integrations import megatron

    return types.SimpleNamespace(
        Job=Job, OnCPU=OnCPU, dc=dist_checkpointing, wrappers=fully_parallel, ours=megatron
    )


def call(function, *args):
    try:
        return function(*args)
    except imported().dc.core.CheckpointingException as error:
        raise RuntimeError(str(error)) from error  # Only a rank could unpickle Megatron's class.


def on_ranks(function, *args):
    return shared_ranks(2).run(call, function, *args)


def errors_of(function, *args):
    return shared_ranks(2).attempt(call, function, *args)


def save(state, folder, strategy, **options):
    folder.mkdir(exist_ok=True)
    return imported().dc.save(state, str(folder), strategy, **options)


def table(value=1, vocabulary=6):
    return torch.arange(2.0 * vocabulary * 3).view(2, vocabulary, 3) + value


def small(value, vocabulary=6):
    """Two layers of a table, of which each rank has half the rows, and each rank's generators."""
    dc, rank = imported().dc, dist.get_rank()
    whole = table(value, vocabulary)
    layers = [
        dc.ShardedTensor.from_rank_offsets(
            "table",
            whole[layer].chunk(2)[rank],
            *((0, layer, 2), (1, rank, 2)),
            prepend_axis_num=1,
            allow_shape_mismatch=True,
        )
        for layer in range(2)
    ]
    generators = random.Random(value + rank).getstate(), np.random.RandomState(value).get_state()
    return {
        "layers": layers,
        "scalar": dc.ShardedTensor.from_rank_offsets("s", torch.tensor(value), replica_id=rank),
        "rng": dc.mapping.ShardedObject("rng", generators, (2,), (rank,)),
    }


def save_small(folder, value, stock=False, **options):
    state = {**small(value), "args": argparse.Namespace(iteration=value)}
    return save(state, folder, None if stock else imported().ours.SaveStrategy(), **options)


def check_small(folder, value):
    m, expected = imported(), small(value)
    loaded = m.dc.load(small(99), str(folder), m.ours.LoadStrategy())
    assert loaded.pop("args").iteration == value
    expected = m.dc.dict_utils.dict_list_map_outplace(lambda each: each.data, expected)
    assert_same(loaded, expected)


def resume(root, how, tp):
    m = imported()
    job, saver, loader = m.Job(0, tp), m.ours.SaveStrategy(), m.ours.LoadStrategy()
    job.train(range(2))
    if how == "fully parallel":
        group = job.optimizer.chained_optimizers[0].data_parallel_group
        saver = m.wrappers.FullyParallelSaveStrategyWrapper(saver, group)
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(background, "Excess", wraps=background.Excess) as excess,
    ):
        if is_short := how == "background, in little memory":
            patch.setenv("CKPTFAST_SNAPSHOT_BYTES", "100000")
            patch.setattr(arena, "_spare", [])
        request = save(
            {**job.sharded(), "iteration": 2},
            root / "ckpt",
            None if how == "stock" else saver,
            async_sharded_save="background" in how,
        )
    assert excess.called == is_short
    expected = job.train(range(2, 6))
    assert "background" not in how or request.finalize()

    job = m.Job(1, tp)
    if how == "fully parallel":
        group = job.optimizer.chained_optimizers[0].data_parallel_group
        loader = m.wrappers.FullyParallelLoadStrategyWrapper(loader, group)
    state = job.sharded(is_loading=True)
    with m.OnCPU() if how == "fully parallel" else contextlib.nullcontext():
        loaded = m.dc.load(state, str(root / "ckpt"), loader, strict="raise_all")
    job.take(loaded)
    assert job.train(range(loaded["iteration"], 6)) == expected
    assert np.isfinite(expected).all()


@pytest.mark.parametrize(
    ("how", "tp"),
    [
        ("blocking", 2),
        ("background", 1),
        ("background, in little memory", 1),
        ("fully parallel", 1),
        ("stock", 1),
    ],
)
def test_a_gpt_resumes_with_equal_losses(tmp_path, how, tp):
    on_ranks(resume, tmp_path, how, tp)


def reshard(root, layout, first, others):
    m = imported()
    job = m.Job(0, *first)
    if first[1] == 1:
        job.train(range(2))
    else:  # Stages do not train here, so give them moments.
        for tensor in job.tensors():
            tensor.copy_(torch.rand(tensor.shape) if tensor.dim() else 3)
    strategies = {"ours": m.ours.LoadStrategy(), "stock": None}
    save(job.sharded(layout), root / "ours", m.ours.SaveStrategy())
    save(job.sharded(layout), root / "stock", None)
    for sizes in others:
        results = []
        for seed, (name, strategy) in enumerate(strategies.items(), 1):
            job = m.Job(seed, *sizes)
            job.take(m.dc.load(job.sharded(layout, is_loading=True), str(root / name), strategy))
            results.append(job.tensors())
        assert_same(*results)
    ours, stock = (
        m.dc.serialization.load_sharded_metadata(root / n, s) for n, s in strategies.items()
    )
    del stock["common_state/shard_0_1"]
    assert ours == stock


@pytest.mark.parametrize("first", [(2, 1), (1, 2)])
def test_other_tensor_and_pipeline_sizes_get_what_the_stock_loader_gives(tmp_path, first):
    on_ranks(reshard, tmp_path, RESHARDABLE, first, [(1, 1), first[::-1]])


def pad_the_vocabulary(root):
    m = imported()
    save_small(root / "ours", 1)
    save_small(root / "stock", 1, stock=True)
    for vocabulary in 4, 8, 16:
        ours = m.dc.load(small(9, vocabulary), str(root / "ours"), m.ours.LoadStrategy())
        assert_same(ours["layers"], m.dc.load(small(9, vocabulary), str(root / "stock"))["layers"])


def test_a_vocabulary_with_other_padding_loads_as_it_does_from_a_stock_folder(tmp_path):
    on_ranks(pad_the_vocabulary, tmp_path)


def mismatch(folder):
    m = imported()
    save_small(folder, 1)
    for key, message in ("s", r"'s' in the shape \(\), not \(2,\)"), ("new", "has no 'new'"):
        extra = m.dc.ShardedTensor.from_rank_offsets(key, torch.ones(2), replica_id=dist.get_rank())
        state = {"layers": small(9)["layers"], "extra": extra}
        with pytest.raises(ckptfast.StateMismatchError, match=message):
            m.dc.load(state, str(folder), m.ours.LoadStrategy())
        assert_same(state["layers"][0].data, small(9)["layers"][0].data)
    key = "optimizer.distributed.dp_group_idx_1.optimizer"  # What a larger tensor size asks for.
    moved = {"optimizer": m.dc.mapping.ShardedObject(key, None, (2,), (dist.get_rank(),))}
    with pytest.raises(ckptfast.StateMismatchError, match=RESHARDABLE):
        m.dc.load(moved, str(folder), m.ours.LoadStrategy())
    assert "extra" not in m.dc.load(
        state, str(folder), m.ours.LoadStrategy(), strict="log_unexpected"
    )
    for strict in "assume_ok_unexpected", "log_all":
        with pytest.raises(BaseException, match=r"with ckptfast.*s LoadStrategy"):
            m.dc.load(small(9), str(folder), strict=strict)
    with pytest.raises(BaseException, match=r"or with ckptfast\.load"):
        m.dc.load_plain_tensors(str(folder))
    whole = m.dc.load_tensors_metadata(str(folder), m.ours.LoadStrategy())
    assert_same(m.dc.load(whole, str(folder), m.ours.LoadStrategy(), False)["table"], table())


def test_mismatches_and_the_stock_loader_get_errors_and_the_tools_open_the_folder(tmp_path):
    on_ranks(mismatch, tmp_path)
    assert_same(ckptfast.load(tmp_path)["tensors"]["table"], table())


def replace(folder):
    for value, stock in enumerate([True, False, False, True]):
        save_small(folder, value, stock, verify_integrity=True)
        check_small(folder, value)
    if dist.get_rank() == 0:
        assert ckptfast.inspect(folder).format == "dcp"
        (folder / "common.pt").touch()
    with pytest.raises(ckptfast.CheckpointError, match=r"common\.pt of an older checkpoint"):
        save_small(folder, 5)


def test_saves_of_both_kinds_replace_each_other(tmp_path):
    on_ranks(replace, tmp_path)
    before = (tmp_path / ".metadata").read_bytes()
    assert "Megatron's own strategy saved" in str(errors_of(repair, tmp_path)[0])
    assert (tmp_path / ".metadata").read_bytes() == before


def test_damage_is_noticed_and_the_common_state_can_be_repaired(tmp_path):
    on_ranks(save_small, old := tmp_path / "old", 1)
    on_ranks(save_small, new := tmp_path / "new", 2)
    for name in ".metadata", "state.ckpt.distcp":
        shutil.copy(old / name, new)
    for error in errors_of(check_small, new, 2):
        assert isinstance(error, ckptfast.CorruptCheckpointError)
        assert f"repair({str(new)!r})" in str(error)
    on_ranks(repair, new)
    on_ranks(check_small, new, 2)

    [shard] = new.glob("state.ckpt/*1.shard")
    data = bytearray(shard.read_bytes())
    data[data.index(torch.tensor([11.0, 12.0]).numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    assert isinstance(errors_of(check_small, new, 2)[1], ckptfast.CorruptCheckpointError)
    assert not ckptfast.verify(new).ok
    for shard in new.glob("state.ckpt/*.shard"):
        shard.unlink()
    assert "DAMAGED" in CliRunner().invoke(main, ["verify", str(new)]).output


def test_verify_checks_the_files_beside_the_checkpoint(tmp_path):
    on_ranks(save_small, tmp_path, 1)
    for name in ".metadata", "metadata.json", "state.ckpt.distcp":
        whole = (file := tmp_path / name).read_bytes()
        for damaged in whole[:-1], b"", None, whole.replace(b"t", b"u"):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            assert CliRunner().invoke(main, ["verify", str(tmp_path)]).exit_code
            if name != ".metadata" or damaged == whole[:-1]:  # Otherwise the folder does not open.
                [problem] = ckptfast.verify(tmp_path).problems
                assert (problem.file, "repair(" in problem.cause) == (str(file), True)
        on_ranks(repair, tmp_path)
        assert CliRunner().invoke(main, ["verify", str(tmp_path)]).exit_code == 0


def replace_during_a_load(root):
    m = imported()
    read = m.dc.serialization.load_common_state_dict
    for number, kinds in enumerate([[False, False], [False] * 3, [True, False], [False, True]]):
        save_small(folder := root / str(number), 0, kinds[0])

        def read_then_replace(*args, folder=folder, kinds=kinds, **options):
            common = read(*args, **options)
            dist.barrier()
            for value, stock in enumerate(kinds[1:], 1):
                save_small(folder, value, stock)
            return common

        with (
            mock.patch.object(m.dc.serialization, "load_common_state_dict", read_then_replace),
            pytest.raises(ckptfast.CheckpointError, match="Load it again"),
        ):
            m.dc.load(small(9), str(folder), m.ours.LoadStrategy(), strict="log_all")
        check_small(folder, len(kinds) - 1)


def test_a_load_raises_if_the_folder_is_replaced_after_the_common_state_was_read(tmp_path):
    on_ranks(replace_during_a_load, tmp_path)


def repair(folder):
    if dist.get_rank() == 0:
        imported().ours.repair(folder)


def poll(folder):
    commit, may_commit, called = CollectiveCommit.commit, threading.Event(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CollectiveCommit, "commit", lambda *a: may_commit.wait() and commit(*a))
        request = save_small(folder, 1, async_sharded_save=True)
        request.add_finalize_fn(lambda: called.append(True))
        assert not request.finalize(blocking=False)
        assert not (folder / "metadata.json").exists()
        dist.barrier()
        may_commit.set()
        while not request.finalize(blocking=False):
            assert not called
    assert request.finalize()
    assert called == [True]
    check_small(folder, 1)


def test_a_background_save_is_finalized_once_and_only_when_it_has_ended(tmp_path):
    on_ranks(poll, tmp_path)


def fail(folder):
    m = imported()
    own = m.dc.mapping.ShardedObject(
        "own", dist.get_rank() and threading.Lock(), (2,), (dist.get_rank(),)
    )
    save({"own": own}, folder, m.ours.SaveStrategy(), async_sharded_save=True)


def test_a_refusal_on_one_rank_reaches_all_and_leaves_nothing_to_load(tmp_path):
    for error in errors_of(fail, tmp_path):
        assert "Cannot save 'objects/own/shard_1_2'" in str(error)
    assert not (tmp_path / "metadata.json").exists()
    on_ranks(save_small, tmp_path, 1)


def save_plainly(root):
    job, world = imported().Job(0), dist.group.WORLD
    live = {"model": job.model, "optimizer": job.optimizer}
    for state in live, job.optimizer.chained_optimizers[0], job.sharded(), small(1):
        for allow_pickle in False, True:
            with pytest.raises(ckptfast.UnsupportedTypeError, match=r"integrations\.megatron") as e:
                ckptfast.save(state, root / "ckpt", group=world, allow_pickle=allow_pickle)
            assert "exclude" not in str(e.value)
    ckptfast.save({**live, "optimizer": job.optimizer.state_dict()}, root / "ckpt", group=world)
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"integrations\.megatron"):
        ckptfast.restore(live, root / "ckpt", group=world)

    job = imported().Job(0, tp=2)
    expected = [weight.detach() for weight in job.gpt.parameters()]
    ckptfast.save(job.model, root / "weights", group=world)
    ckptfast.restore((job := imported().Job(1, tp=2)).model, root / "weights", group=world)
    assert_same([weight.detach() for weight in job.gpt.parameters()], expected)


def test_a_plain_save_is_right_or_names_the_adapter(tmp_path):
    on_ranks(save_plainly, tmp_path)


def die_at_the_commit(folder):
    CollectiveCommit.publish = lambda *_: die()
    save_small(folder, 2)


def test_a_killed_save_never_loads_and_leaves_what_it_was_replacing(tmp_path):
    on_ranks(save_small, old := tmp_path / "old", 1)
    ranks = shared_ranks(2)
    ranks.start(die_at_the_commit, old)
    assert isinstance(ranks.collect([0])[0], Died)
    ranks.close()
    assert len(list(old.glob("*.ckpt/*.shard"))) == 4
    on_ranks(check_small, old, 1)

    # Without the files of the earlier save, it is what a killed first save leaves.
    shutil.copytree(old / "state.ckpt", (new := tmp_path / "new") / "state.ckpt")
    (new / "state.ckpt" / "root.ckpt").unlink()
    for error in errors_of(check_small, new, 2):
        assert "is not a distributed checkpoint" in str(error)
    on_ranks(save_small, new, 3)
    on_ranks(check_small, new, 3)


def copy_at_each_change(root, stock):
    """Replace a checkpoint twice, and keep what a kill before each renaming or deletion leaves."""
    folder, copying = root / "live", threading.RLock()

    def copy_then(change):
        def changed(*args, **options):
            with copying, contextlib.suppress(shutil.Error):  # Rank 1 renames its shard meanwhile.
                shutil.copytree(folder, root / f"killed-{len(list(root.iterdir())):03}")
            return change(*args, **options)

        return changed

    save_small(folder, 1, stock)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink", "rmdir") * (dist.get_rank() == 0):
            patch.setattr(os, name, copy_then(getattr(os, name)))
        save_small(folder, 2)
        save_small(folder, 3, async_sharded_save=True).finalize()
    dist.barrier()
    values = []
    for killed in sorted(root.glob("killed-*")):
        values.append(value := imported().dc.load_common_state_dict(killed)["args"].iteration)
        check_small(killed, value)
        if value > 1 or not stock:
            assert ckptfast.load(killed)["tensors"]["s"] == value
        save_small(killed, 4)
        check_small(killed, 4)
        assert len(list(killed.glob("*.ckpt"))) == 1
    assert values == sorted(values)
    assert set(values) == {1, 2, 3}


@pytest.mark.parametrize("stock", [False, True])
def test_a_replacement_killed_at_any_point_leaves_the_old_or_the_new(tmp_path, stock):
    on_ranks(copy_at_each_change, tmp_path, stock)


def finalize_late(folder):
    save_small(folder, 1)
    first = save_small(folder, 2, async_sharded_save=True)
    check_small(folder, 1)
    second = save_small(folder, 3, async_sharded_save=True)
    check_small(folder, 2)
    second.finalize()
    first.finalize()
    check_small(folder, 3)


def test_a_folder_loads_while_it_is_replaced_and_requests_finalize_in_any_order(tmp_path):
    on_ranks(finalize_late, tmp_path)


def fail_to_switch(folder):
    m, called = imported(), []
    save_small(folder, 1)
    request = save_small(folder, 2, async_sharded_save=True)
    with (
        mock.patch.object(background.PendingSave, "result", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        m.ours.saving._finish()
    request.finalize()
    check_small(folder, 2)

    request = save_small(folder, 3, async_sharded_save=True)
    request.add_finalize_fn(lambda: called.append(True))
    full = ckptfast.StorageError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch.object(m.ours.saving, "switch_to", side_effect=full),
        pytest.raises(ckptfast.CheckpointError, match="No space"),
    ):
        save_small(folder, 4)
    with pytest.raises(ckptfast.CheckpointError, match="No space"):
        request.finalize()
    assert not called
    check_small(folder, 2)


def test_finalize_succeeds_only_if_the_folder_was_switched(tmp_path):
    on_ranks(fail_to_switch, tmp_path)


@pytest.mark.parametrize("is_committed", [False, True])
def test_repair_takes_the_last_whole_checkpoint_and_deletes_none(tmp_path, is_committed):
    on_ranks(save_small, folder := tmp_path / "folder", 1)
    shutil.copytree(folder / "state.ckpt", tmp_path / "kept")
    on_ranks(save_small, folder, 2)
    other = (tmp_path / "kept").rename(folder / "state.ckpt")
    if not is_committed:
        (other / "root.ckpt").unlink()
    (folder / ".metadata").write_bytes(b"")
    on_ranks(repair, folder)
    on_ranks(check_small, folder, 2)
    assert other.exists()


def test_verify_finds_no_damage_in_a_folder_that_is_replaced_meanwhile(tmp_path, monkeypatch):
    on_ranks(save_small, tmp_path, 1)
    compare = megatron_folders.compare_files

    def replace_then_compare(*args):
        monkeypatch.undo()
        on_ranks(save_small, tmp_path, 2)
        return compare(*args)

    monkeypatch.setattr(megatron_folders, "compare_files", replace_then_compare)
    report = ckptfast.verify(tmp_path)
    assert (report.ok, report.path) == (True, str(tmp_path / "state-2.ckpt"))


def load_directly(root):
    save_small(root / "a", 1)
    save_small(root / "b", 2)
    check_small(root / "a", 1)
    assert imported().ours.LoadStrategy().load(small(9), root / "b")["scalar"] == 2


def test_an_earlier_load_is_not_taken_for_part_of_a_direct_call(tmp_path):
    on_ranks(load_directly, tmp_path)


def test_cp_names_a_remedy_that_works(tmp_path):
    result = CliRunner().invoke(main, ["cp", str(GOLDEN), str(copy := tmp_path / "copy")])
    assert result.exit_code
    assert "`cp -r`" in " ".join(result.output.split())
    subprocess.run(["cp", "-r", GOLDEN, copy], check=True)
    assert CliRunner().invoke(main, ["verify", str(copy)]).exit_code == 0
    on_ranks(resume_golden, copy)


def digest(job):
    return hashlib.sha256(b"".join(map(raw_bytes, job.tensors()))).hexdigest()[:16]


def save_golden(folder):
    """This made the golden folder, which is never rewritten: users have such folders."""
    m = imported()
    job = m.Job(0, **TINY)
    for step in range(2):
        job.train([step])
        save({**job.sharded(), "iteration": step + 1}, folder, m.ours.SaveStrategy())
    return digest(job), job.train(range(2, 5))


def resume_golden(folder):
    m = imported()
    job, loader = m.Job(1, **TINY), m.ours.LoadStrategy()
    job.take(loaded := m.dc.load(job.sharded(is_loading=True), str(folder), loader))
    return digest(job), job.train(range(loaded["iteration"], 5))


def test_the_golden_folder_resumes(tmp_path):
    assert ckptfast.verify(GOLDEN).ok
    expected = [
        ("5137269b074205ec", [4.166, 4.159, 4.186]),
        ("7df57ad8c0cc93ba", [4.167, 4.153, 4.162]),
    ]
    for (sums, losses), saved in zip(on_ranks(resume_golden, GOLDEN), expected, strict=True):
        assert (sums, losses) == (saved[0], pytest.approx(saved[1], abs=0.01))
    on_ranks(save_small, tmp_path, 1)
    for file in GOLDEN / "state-2.ckpt.distcp", tmp_path / "state.ckpt.distcp":
        assert b"ckptfast.integrations.megatron\nnote_read\n" in file.read_bytes()
