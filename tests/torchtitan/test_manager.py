"""torchtitan's real Trainer on gloo ranks, with ckptfast's manager and with its own."""

import dataclasses
import errno
import hashlib
import os
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import fsspec.config
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import ckptfast
from ckptfast.pipeline.table import Part
from ckptfast.reading.native import NativeCheckpoint
from ckptfast.runtime.background import wait_until_idle
from ckptfast.saving.background import start_save
from tests.support import s3, titan
from tests.support.ranks import die, shared_ranks

STEPS = 6
GUARD = "step-999999999"
GOLDEN = Path(__file__).parents[1] / "golden/0.3.0/torchtitan"
_running = []  # In a rank's process: the trainers that are left to be killed.


def manager_config(is_stock=False, **options):
    titan.library()
    from torchtitan.components import checkpointer
    from torchtitan.config import Function

    from ckptfast.integrations.torchtitan import CheckpointManager

    if "purge_exempt" in options:
        options["purge_exempt"] = Function.Config(fn=options["purge_exempt"].__contains__)
    cls = checkpointer.CheckpointManager if is_stock else CheckpointManager
    return cls.Config(**{"interval": 2, "last_save_model_only": False, **options})


def digest(state):
    sums = hashlib.sha256()
    for key, value in sorted(state.items()):
        if isinstance(value, torch.Tensor):
            value = (value.full_tensor() if isinstance(value, DTensor) else value).numpy().tobytes()
        sums.update(key.encode() + (value if isinstance(value, bytes) else repr(value).encode()))
    return sums.hexdigest()


def die_before_the_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("root.ckpt"):
        die()


def train_on_rank(assets, folder, stop=STEPS, die_in=None, closes=True, **options):
    """Train up to ``stop``, and describe the steps that ran and the state after the last."""
    config = titan.trainer_config(assets, folder, manager_config(**options), steps=STEPS)
    from torchtitan.components.optim import EMA

    config.optim.ema = EMA.Config(decays=[0.9])
    trainer, ran, draws = config.build(), [], []
    engine, train_step = trainer.engine, trainer.train_step

    def step(data):
        train_step(data)
        ran.append(engine.num_completed_steps)
        draws.append(torch.rand(1 + dist.get_rank())[-1].item())
        if ran[-1] == die_in:
            engine.checkpointer.maybe_wait_for_saving()
            sys.addaudithook(die_before_the_commit)

    trainer.train_step = step
    trainer.should_continue_training = lambda: engine.num_completed_steps < stop
    try:
        trainer.train()
    finally:
        trainer.close() if closes else _running.append(trainer)
    wait_until_idle()
    states = engine.checkpointer.states
    sums = {key: digest(states[key].state_dict()) for key in ("model", "optimizer", "ema")}
    return types.SimpleNamespace(
        ran=ran, draws=draws, sums=sums, data=trainer.dataloader.state_dict()
    )


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return titan.write_assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def train(assets):
    return lambda *args, ranks=2, **kw: shared_ranks(ranks).run(train_on_rank, assets, *args, **kw)


@pytest.fixture(scope="module")
def refused(assets):
    def errors(*args, ranks=2, **options):
        found = shared_ranks(ranks).attempt(train_on_rank, assets, *args, **options)
        assert all(isinstance(each, BaseException) for each in found)
        return "\n".join([str(found[0]), *getattr(found[0], "__notes__", ())])

    return errors


@pytest.fixture(scope="module")
def stock(train, tmp_path_factory):
    """An unbroken run under torchtitan's own manager, with steps 2, 4 and 6."""
    folder = tmp_path_factory.mktemp("stock")
    return types.SimpleNamespace(ranks=train(folder, is_stock=True), folder=folder / "checkpoint")


def copy_steps(stock, folder, *steps):
    for step in steps:
        shutil.copytree(stock.folder / f"step-{step}", folder / "checkpoint" / f"step-{step}")


def names(folder):
    return sorted(os.listdir(folder / "checkpoint"))


def our_steps(folder):
    with ckptfast.Checkpointer(folder / "checkpoint" / "ckptfast") as run:
        return run.steps()


def assert_ends_as(stock, ranks, first, has_generators=True):
    for unbroken, resumed in zip(stock.ranks, ranks, strict=True):
        assert resumed.ran == list(range(first, STEPS + 1))
        assert (resumed.sums, resumed.data) == (unbroken.sums, unbroken.data)
        assert (resumed.draws == unbroken.draws[first - 1 :]) == has_generators


def test_killed_runs_resume_bit_for_bit(assets, stock, train, tmp_path, memory_folder):
    tiered = {"local": str(memory_folder), "durable_every": 10, "incremental": "reuse"}
    train(tmp_path / "tiered", stop=5, closes=False, **tiered)
    ranks = shared_ranks(2)
    ranks.start(train_on_rank, assets, tmp_path, die_in=4, incremental="delta")
    assert ranks.wait_for_a_death()
    ranks.close()
    assert list(tmp_path.glob("checkpoint/ckptfast/step-00000004.ckpt/*.shard"))
    assert (our_steps(tmp_path), our_steps(tmp_path / "tiered")) == ([2], [])
    assert_ends_as(stock, train(tmp_path, incremental="delta"), 3)
    assert our_steps(tmp_path) == [2, 4, 6]
    assert ckptfast.verify(tmp_path / "checkpoint/ckptfast")
    assert_ends_as(stock, train(tmp_path / "tiered", **tiered), 5)
    assert our_steps(tmp_path / "tiered")[-1] == 6


@pytest.mark.parametrize("mode", ["disabled", "async_with_pinned_mem"])
def test_the_other_modes_resume_too(stock, train, tmp_path, mode):
    train(tmp_path, stop=5, async_mode=mode)
    assert_ends_as(stock, train(tmp_path, async_mode=mode), 5)


def test_another_number_of_ranks_gets_the_same_state(train, refused, tmp_path):
    saved = train(tmp_path, stop=4)[0]
    assert "exclude_from_loading" in refused(tmp_path, ranks=1)
    options = {"exclude_from_loading": ["dataloader"]}
    assert train(tmp_path, ranks=1, stop=4, **options)[0].sums == saved.sums
    (single,) = train(tmp_path, ranks=1, **options)
    assert single.ran == [5, 6]
    back = train(tmp_path, **options)[0]
    assert (back.ran, back.sums) == ([], single.sums)


def test_a_stock_run_is_continued_and_handed_back(stock, train, refused, tmp_path):
    copy_steps(stock, tmp_path, 2)
    assert train(tmp_path, stop=4, interval=1, keep_latest_k=2)[0].ran == [3, 4]
    assert "stock_format=True" in refused(tmp_path, is_stock=True)
    assert names(tmp_path) == ["ckptfast", "step-2", GUARD]
    assert train(tmp_path, stop=5, interval=1, keep_latest_k=2, stock_format=True)[0].ran == [5]
    assert names(tmp_path) == ["ckptfast", "step-2", "step-5"]
    assert_ends_as(stock, train(tmp_path, is_stock=True), 6, has_generators=False)
    assert train(tmp_path)[0].ran == []


def test_retention_prunes_only_our_steps_that_are_not_exempt(stock, train, tmp_path):
    shutil.copytree(stock.folder / "step-2", tmp_path / "checkpoint/step-0")  # A seed.
    options = {"enable_first_step_checkpoint": True, "keep_latest_k": 2, "purge_exempt": [1]}
    assert train(tmp_path, **options)[0].ran == [1, 2, 3, 4, 5, 6]
    assert our_steps(tmp_path) == [1, 4, 6]
    assert names(tmp_path) == ["ckptfast", "step-0", GUARD]


def test_load_step_rolls_back_in_either_format(stock, train, refused, tmp_path):
    copy_steps(stock, tmp_path, 2, 4)
    train(tmp_path, interval=1)
    assert_ends_as(stock, train(tmp_path, load_step=5), 6, has_generators=False)
    assert "step 1" in refused(tmp_path, load_step=1)
    assert train(tmp_path, load_step=2, stop=3, interval=1)[0].ran == [3]
    assert_ends_as(stock, train(tmp_path), 4, has_generators=False)


def test_a_rollback_holds_while_the_run_is_handed_back(stock, train, refused, tmp_path):
    back = {"interval": 1, "stock_format": True}
    train(tmp_path / "ours", stop=4)
    train(tmp_path / "ours", load_step=2, stop=3, **back)
    assert train(tmp_path / "ours", stop=4)[0].ran == [4]

    copy_steps(stock, tmp_path, 2, 4)
    train(tmp_path, load_step=2, stop=3, **back)
    assert "stock_format=True" in refused(tmp_path, is_stock=True)  # It would take step 4.
    assert train(tmp_path, stop=5, **back)[0].ran == [4, 5]
    assert_ends_as(stock, train(tmp_path, is_stock=True), 6, has_generators=False)


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_rollback_holds_if_only_the_export_follows(stock, train, tmp_path, is_stock):
    copy_steps(stock, tmp_path, 2, 4) if is_stock else train(tmp_path, stop=4)
    options = {"interval": 10, "last_save_model_only": True, "exclude_from_loading": ["dataloader"]}
    rolled_back = train(tmp_path, load_step=2, **options)[0]
    assert rolled_back.sums != stock.ranks[0].sums
    restarted = train(tmp_path, **options)[0]
    assert (restarted.ran, restarted.sums) == ([], rolled_back.sums)


def warnings_of_loads(folder):
    def save(*steps, **options):
        manager = build_stages(folder, [[0]], **options)
        for step in steps:
            manager.save(step)
        manager.close()

    def load():
        manager = build_stages(folder, [[0]])
        with pytest.warns(ckptfast.CheckpointWarning) as caught:
            assert manager.load()
        manager.close()
        return [str(each.message) for each in caught if "step-00000004" in str(each.message)]

    save(2, 4)
    step = folder / "checkpoint/ckptfast/step-00000004.ckpt"
    (step / "root.ckpt" if step.is_dir() else step).write_bytes(b"")
    first = load()
    save(6, is_stock=True)
    return first, load()


def test_a_damaged_step_gets_one_warning_that_is_true(tmp_path):
    [([ours], [theirs])] = shared_ranks(1).run(warnings_of_loads, tmp_path)
    assert ours.startswith("Resumed from step 2, passing over")
    assert theirs.startswith("Passing over")


def test_a_stock_step_stands_in_for_our_damaged_ones(stock, train, refused, tmp_path):
    copy_steps(stock, tmp_path, 2)
    train(tmp_path, stop=4)
    (tmp_path / "checkpoint/ckptfast/step-00000004.ckpt/root.ckpt").write_bytes(b"")
    assert "load_step=2" in refused(tmp_path)
    assert_ends_as(stock, train(tmp_path, load_step=2), 3, has_generators=False)
    assert train(tmp_path)[0].ran == []


def test_exclusions_and_load_only(stock, train, refused, tmp_path):
    train(tmp_path, stop=2)
    assert "typo" in refused(tmp_path, exclude_from_loading=["typo"])
    got = train(tmp_path, load_only=True, exclude_from_loading=["rng", "ema"])[0]
    unbroken = stock.ranks[0]
    assert got.draws == unbroken.draws[:4]
    assert [key for key in got.sums if got.sums[key] != unbroken.sums[key]] == ["ema"]
    assert our_steps(tmp_path) == [2]


def test_an_initial_load_takes_either_format(stock, train, tmp_path):
    saved = train(tmp_path / "a", stop=2)[0]
    ours, theirs = tmp_path / "a/checkpoint/ckptfast", stock.folder / "step-2"
    got = [train(tmp_path / "b", stop=0, initial_load_path=str(p))[0] for p in (ours, theirs)]
    assert got[0].sums == got[1].sums
    assert [key for key in saved.sums if got[0].sums[key] == saved.sums[key]] == ["model"]
    options = {"initial_load_path": str(ours / "step-00000002.ckpt")}
    assert_ends_as(stock, train(tmp_path / "b", initial_load_model_only=False, **options), 3)
    assert train(tmp_path / "b", **options)[0].ran == []


@pytest.mark.parametrize("in_hf", [False, True])
def test_the_last_step_is_exported_as_torchtitan_does(stock, train, refused, tmp_path, in_hf):
    options = {"last_save_model_only": True, "last_save_in_hf": in_hf}
    train(tmp_path, export_dtype="bfloat16", **options)
    export = tmp_path / "checkpoint/step-6"
    name = "model.norm.weight" if in_hf else "norm.weight"
    assert ckptfast.load(export)[name].dtype == torch.bfloat16
    assert_ends_as(stock, train(tmp_path, **options), 5)  # An export is not resumed from.
    start = {"initial_load_path": str(export), "initial_load_in_hf": in_hf}
    assert train(tmp_path / "b", stop=0, **start)[0].sums["model"] == stock.ranks[0].sums["model"]
    shutil.rmtree(tmp_path / "checkpoint/ckptfast")
    assert "holds step-6" in refused(tmp_path)


def build_stages(dump_folder, parts, **options):
    """A manager of pipeline stages, each of which has some layers of one model, after a step."""
    config = manager_config(**options)
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    stages = [torch.nn.ModuleDict({str(n): torch.nn.Linear(4, 4) for n in part}) for part in parts]
    adam = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
    optimizers = adam.build(model_parts=stages)
    schedulers = LRSchedulersContainer.Config().build(optimizers=optimizers, training_steps=999)
    for stage in stages:
        sum(layer(torch.rand(4)).sum() for layer in stage.values()).backward()
    optimizers.step()
    return config.build(
        model_parts=stages,
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(dump_folder),
    )


def save_or_load_stages(folder, parts_by_rank):
    manager = build_stages(folder, parts_by_rank[dist.get_rank()])
    assert manager.load() or manager.save(2)
    manager.close()
    states = {**manager.states["model"].state_dict(), **manager.states["optimizer"].state_dict()}
    return {key: digest({key: value}) for key, value in states.items()}


def test_pipeline_stages_have_the_names_of_the_whole_model(tmp_path):
    cuts = [[[0], [2]], [[1], [3]]], [[[0, 1, 2]], [[3]]], [[[0, 1, 2, 3]]]
    found = [shared_ranks(len(cut)).run(save_or_load_stages, tmp_path, cut) for cut in cuts]
    saved, *restored = [{k: v for rank in ranks for k, v in rank.items()} for ranks in found]
    assert restored == [saved, saved]
    model = ckptfast.load(tmp_path / "checkpoint/ckptfast", select="model")["model"]
    assert sorted(model) == [f"{n}.{name}" for n in range(4) for name in ("bias", "weight")]


def keys_read_by_loads(folder):
    """Return the top-level keys whose tensors the probe reads, and a load without the optimizer."""
    run_stages(folder, 2)
    left_out = ["optimizer", "lr_scheduler"]
    manager = build_stages(folder, [[dist.get_rank()]], exclude_from_loading=left_out)
    keys, read = [], NativeCheckpoint.try_read

    def noting(checkpoint, requests, meter):
        keys.extend(checkpoint.tensors[each.tensor].path[0] for each in requests)
        return read(checkpoint, requests, meter)

    with mock.patch.object(NativeCheckpoint, "try_read", noting):
        assert manager._run.probe()[0] == 2
        probed = set(keys)
        assert manager.load()
    manager.close()
    return probed, set(keys) - {"rng"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_load_reads_only_the_states_that_it_needs(tmp_path, ranks):
    assert shared_ranks(ranks).run(keys_read_by_loads, tmp_path) == [(set(), {"model"})] * ranks


def check_one_manager(folder):
    manager = build_stages(folder, [[0]], async_mode="async_with_pinned_mem")
    with mock.patch("ckptfast.training.checkpointer.start_save", wraps=start_save) as start:
        manager.save(2)
    defers, weight = start.call_args.kwargs["overlap"], manager.states["model"].state_dict()
    assert defers(Part(weight["0.weight"], 0, 64))
    assert not defers(Part(torch.ones(16), 0, 64))
    manager.maybe_wait_for_saving()

    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.replace", side_effect=full):
        manager.save(4)
        with pytest.raises(ckptfast.StorageError, match="space"):
            manager.close()

    manager = build_stages(folder, [[0]])
    manager._generators._meshes = ["another mesh"]
    before = torch.get_rng_state()
    with pytest.warns(ckptfast.CheckpointWarning, match="generators are not restored"):
        assert manager.load()
    assert torch.equal(torch.get_rng_state(), before)

    (folder / "new/checkpoint/step-2").mkdir(parents=True)
    (folder / "new/checkpoint/step-2/__0_0.distcp").touch()
    with pytest.warns(ckptfast.CheckpointWarning, match="Passing over step-2"):
        assert not build_stages(folder / "new", [[0]]).load()
    with mock.patch.object(dist, "get_backend", return_value="fake"):  # noqa: SIM117
        with pytest.raises(ValueError, match=r"comm\.backend"):
            build_stages(folder, [[0]])
    return [field.name for field in dataclasses.fields(manager_config())]


def test_overlap_failures_other_meshes_and_the_documented_options(tmp_path):
    (options,) = shared_ranks(1).run(check_one_manager, tmp_path)
    page = (Path(__file__).parents[2] / "docs/reference/frameworks/torchtitan.md").read_text()
    assert [name for name in options if f"`{name}`" not in page] == []


def continue_on_s3(port):
    def build(**options):
        return build_stages("", [[0]], folder="s3://runs/a", **options)

    options = {"s3": s3.options_for(port)}
    with mock.patch.dict(os.environ, s3.ENVIRONMENT), mock.patch.dict(fsspec.config.conf, options):
        for step, is_stock in (2, True), (4, False):
            manager = build(is_stock=is_stock)
            assert manager.load() != is_stock
            manager.save(step)
            manager.close()
        saved, manager = digest(manager.states["model"].state_dict()), build(stock_format=True)
        assert manager.load()
        manager.save(6)
        manager.close()
        manager = build(is_stock=True)
        assert manager.load()
        assert digest(manager.states["model"].state_dict()) == saved
        return ckptfast.inspect("s3://runs/a/ckptfast").step


def test_a_folder_on_s3():
    with s3.moto_server() as port:
        with mock.patch.dict(os.environ, s3.ENVIRONMENT):
            s3.direct_client(port).create_bucket(Bucket="runs")
        assert shared_ranks(1).run(continue_on_s3, port) == [4]


def run_stages(folder, *steps, load_step=-1, **options):
    """Load, then step and save. Describe the state after the load, and the one saved last."""
    manager = build_stages(folder, [[dist.get_rank()]], interval=1, **options)
    model, optimizers = manager.states["model"], manager.states["optimizer"]

    def describe():
        return digest({**model.state_dict(), **optimizers.state_dict()})[:16]

    manager.load(load_step)
    loaded = describe()
    for step in steps:
        optimizers.step()
        manager.save(step)
    manager.close()
    return loaded, describe()


def lose_the_last_abandoned_step(folder):
    run_stages(folder, 2, 4, 6, is_stock=True)
    _, saved = run_stages(folder, 3, load_step=2)
    shutil.rmtree(folder / "checkpoint/step-6")  # The final export replaces it too.
    loaded, later = run_stages(folder, 5, stock_format=True)
    assert loaded == saved
    _, last = run_stages(folder, 6, is_stock=True)
    assert run_stages(folder)[0] == last != later


def test_a_rollback_holds_when_the_last_abandoned_step_is_gone(tmp_path):
    shared_ranks(1).run(lose_the_last_abandoned_step, tmp_path)


def save_golden(folder):
    """This made the golden folder, which is never rewritten: users have such folders."""
    run_stages(folder, 1, 4, is_stock=True)
    saved = run_stages(folder, 2, 3, load_step=1, incremental="delta")[1]
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "checkpoint/step-1")
        for file in folder.glob("checkpoint/step-4/*.distcp"):
            file.unlink()  # They are large, and a right resume does not read them.
    return saved


def test_the_golden_folder_resumes_before_its_abandoned_step(tmp_path):
    ranks, folder = shared_ranks(2), shutil.copytree(GOLDEN, tmp_path / "run")
    assert ckptfast.verify(folder / "checkpoint/ckptfast")
    loaded, saved = zip(*ranks.run(run_stages, folder, 4, incremental="delta"), strict=True)
    assert loaded == ("257d69852c5d7a71", "95a2bd093c84f322")
    assert tuple(each for each, _ in ranks.run(run_stages, folder)) == saved != loaded
    assert our_steps(folder) == [2, 3, 4]
