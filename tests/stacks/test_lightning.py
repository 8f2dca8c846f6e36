import contextlib
import dataclasses
import errno
import functools
import multiprocessing.connection
import os
import pickle
import socket
import time
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from omegaconf import DictConfig, OmegaConf
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

import ckptfast
from ckptfast.integrations import lightning as ours
from ckptfast.integrations.lightning import CheckpointIO, load_from_checkpoint
from ckptfast.saving.job import SaveJob
from tests.support.ranks import shared_ranks
from tests.support.training import (
    assert_same,
    child_process,
    failing_commits,
    marked,
    paused_commits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*LeafSpec")


class Model(lightning.LightningModule):
    def __init__(self, width=3, optimizer=torch.optim.AdamW, activation=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), activation or torch.nn.Tanh())

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(folder, epochs, *, seed=0, plugin=(), resume=None, callbacks=(), model=None, **options):
    data = DataLoader(torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), batch_size=2)
    torch.manual_seed(seed)
    model = model or Model()
    keeping = {"filename": "{epoch}", "save_last": True, "monitor": "train/loss"}
    keeper = ModelCheckpoint(folder, **keeping | options.pop("keeping", {}))
    weights_only = options.pop("weights_only", None)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=None if plugin is False else [CheckpointIO(**dict(plugin))],
        callbacks=[keeper, *callbacks],
        accelerator="cpu",
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, data, ckpt_path=resume, weights_only=weights_only)
    return trainer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_stopped_run_resumes_to_identical_weights(tmp_path):
    unbroken = fit(tmp_path / "unbroken", 4, plugin=False)
    fit(tmp_path / "run", 2)
    assert ckptfast.inspect(tmp_path / "run" / "last.ckpt").format == "ckptfast"
    resumed = fit(tmp_path / "run", 4, seed=1, resume="last")
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert names(tmp_path / "run") == names(tmp_path / "unbroken")


def stop_and_resume_on_two_ranks(pipe, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    ddp = {"strategy": "ddp_fork", "devices": 2}
    unbroken = fit(folder / "unbroken", 4, plugin=False, **ddp)
    fit(folder / "run", 2, **ddp)
    resumed = fit(folder / "run", 4, seed=1, resume="last", **ddp)
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    pipe.send("identical")


def test_a_stopped_ddp_run_resumes_to_identical_weights(tmp_path):
    with child_process(stop_and_resume_on_two_ranks, tmp_path) as (_, pipe):
        assert pipe.recv() == "identical"
    assert names(tmp_path / "run") == names(tmp_path / "unbroken")


def join_two_ranks(rank, port):
    """Tell Lightning that this process is a rank already, so that it starts no others."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    # With this, torch connects to the test's store, and opens none on every interface.
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")


def on_two_ranks(function, folder):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    with (
        child_process(function, folder, 0, store.port) as (_, first),
        child_process(function, folder, 1, store.port) as (_, second),
    ):
        waiting, results = [first, second], []
        while waiting:  # Whichever ends first, so that a rank's death fails the test at once.
            waiting.remove(ready := multiprocessing.connection.wait(waiting)[0])
            results.append(ready.recv())
        return results


def save_and_read_with_fabric(pipe, folder, rank, port):
    join_two_ranks(rank, port)
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=CheckpointIO())
    fabric.launch()
    seen = []
    for step in range(5):
        for path in folder / "same.ckpt", folder / f"{step}.ckpt":
            fabric.save(path, {"step": step, "weights": torch.rand(1 << 20)})
            seen += [ckptfast.load(path, select="step")["step"], fabric.load(path)["step"]]
    pipe.send(seen)


def test_every_rank_reads_what_fabric_has_just_saved(tmp_path):
    assert on_two_ranks(save_and_read_with_fabric, tmp_path) == [sorted([*range(5)] * 4)] * 2


def follow_the_docs_as_one_of_two_ranks(pipe, folder, rank, port):
    join_two_ranks(rank, port)
    trainer = fit(folder, 2, resume="last", strategy="ddp", devices=2)
    best = load_from_checkpoint(Model, trainer.checkpoint_callback.best_model_path)
    trainer.save_checkpoint(folder / "final.ckpt")
    final = load_from_checkpoint(Model, folder / "final.ckpt")
    assert_same(final.state_dict(), trainer.lightning_module.state_dict())
    pipe.send(best.layers[0].weight.tolist())


def test_every_rank_reads_what_the_trainer_has_just_saved(tmp_path):
    first, second = on_two_ranks(follow_the_docs_as_one_of_two_ranks, tmp_path)
    assert first == second


def test_a_folder_that_deepspeed_wrote_is_deleted_when_its_strategy_asks(tmp_path):
    (folder := tmp_path / "epoch=0.ckpt" / "checkpoint").mkdir(parents=True)
    torch.save({}, folder / "mp_rank_00_model_states.pt")
    strategy = object.__new__(DeepSpeedStrategy)  # Only its constructor needs deepspeed.
    strategy.cluster_environment, strategy.checkpoint_io = None, CheckpointIO()
    strategy.remove_checkpoint(folder.parent)
    assert names(tmp_path) == []


def test_a_run_of_the_stock_plugin_can_switch_midway(tmp_path):
    unbroken = fit(tmp_path / "unbroken", 4)
    fit(tmp_path / "run", 2, plugin=False)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="weights_only=False"):
        fit(tmp_path / "run", 4, resume="last")  # Its hyperparameters hold a pickled class.
    resumed = fit(tmp_path / "run", 4, seed=1, resume="last", plugin={"allow_pickle": True})
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_the_plugin_works_on_after_the_end_of_fit(tmp_path):
    trainer = fit(tmp_path, 1, model=Model(width=5))
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    model = load_from_checkpoint(Model, tmp_path / "final.ckpt", optimizer=torch.optim.SGD)
    assert_same(model.state_dict(), trainer.model.state_dict())
    assert (model.hparams.width, model.hparams.optimizer) == (5, torch.optim.SGD)


def test_a_class_among_the_hyperparameters_is_not_imported(tmp_path):
    fit(tmp_path, 1)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="register"):
        load_from_checkpoint(Model, tmp_path / "last.ckpt").configure_optimizers()


def test_a_module_among_the_hyperparameters_must_be_passed_again(tmp_path):
    trainer = fit(tmp_path, 1, model=Model(activation=torch.nn.PReLU()))
    with pytest.raises(ckptfast.UnsupportedTypeError, match="pass it as activation="):
        load_from_checkpoint(Model, tmp_path / "last.ckpt")
    model = load_from_checkpoint(Model, tmp_path / "last.ckpt", activation=torch.nn.PReLU())
    assert_same(model.state_dict(), trainer.model.state_dict())


class Configured(lightning.LightningModule):
    training_step = Model.training_step

    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.layers = torch.nn.Linear(4, config.size.width)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_omegaconf_hyperparameters_keep_their_type(tmp_path):
    fit(tmp_path, 1, model=Configured(OmegaConf.create({"size": {"width": 7}})))
    model = load_from_checkpoint(Configured, tmp_path / "last.ckpt")
    assert isinstance(model.hparams, DictConfig)
    assert model.layers.out_features == 7


def test_an_old_checkpoint_goes_only_after_its_replacement_is_committed(tmp_path):
    plugin = CheckpointIO(asynchronous=True)
    plugin.save_checkpoint(marked(0), tmp_path / "old")
    plugin.wait()
    with paused_commits() as reached:
        plugin.save_checkpoint(marked(1), tmp_path / "new")
        plugin.remove_checkpoint(tmp_path / "old")
        reached.wait()
        assert (tmp_path / "old").exists()
        assert isinstance(pickle.loads(pickle.dumps(plugin)), CheckpointIO)
    plugin.teardown()
    assert names(tmp_path) == ["new"]


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_failed_save_ends_the_fit_and_deletes_nothing(tmp_path, epochs):
    with contextlib.ExitStack() as stack:

        def fill_the_disk(trainer, _):
            if trainer.current_epoch == 1:
                trainer.strategy.checkpoint_io.wait()
                trainer.checkpoint_callback.save_last = False
                stack.enter_context(failing_commits())

        callbacks = [LambdaCallback(on_train_epoch_start=fill_the_disk)]
        with pytest.raises(ckptfast.StorageError, match="epoch=1"):
            fit(tmp_path, epochs, callbacks=callbacks, plugin={"asynchronous": True})
    assert names(tmp_path) == ["epoch=0.ckpt", "last.ckpt"]


def test_a_failed_save_does_not_mask_the_error_that_ended_the_fit(tmp_path, caplog):
    def fail(trainer, *_):
        trainer.save_checkpoint(tmp_path / "doomed-step=0.ckpt")
        raise KeyError("mine")

    callbacks = [LambdaCallback(on_train_epoch_start=fail)]
    with failing_commits(), pytest.raises(KeyError, match="mine"):
        fit(tmp_path, 1, callbacks=callbacks, plugin={"asynchronous": True})
    assert "No space left" in caplog.text


def test_a_failed_deletion_is_raised(tmp_path):
    plugin = CheckpointIO(asynchronous=True)
    plugin.save_checkpoint(marked(0), tmp_path / "old")
    plugin.wait()
    with mock.patch("os.unlink", side_effect=OSError(errno.EIO, "Input/output error")):
        with paused_commits():
            plugin.save_checkpoint(marked(1), tmp_path / "new")
            plugin.remove_checkpoint(tmp_path / "old")
        with pytest.raises(ckptfast.StorageError, match="old"):
            plugin.teardown()


@pytest.mark.parametrize(("name", "asynchronous"), [("a.ckpt", False), ("hpc_ckpt_1.ckpt", True)])
def test_a_synchronous_or_requeue_save_ends_before_it_returns(tmp_path, name, asynchronous):
    with failing_commits(), pytest.raises(ckptfast.StorageError):
        CheckpointIO(asynchronous=asynchronous).save_checkpoint(marked(0), tmp_path / name)


def save_through_fsdp(path):
    model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu"))
    strategy = FSDPStrategy(checkpoint_io=CheckpointIO())
    saved = {"pytorch-lightning_version": "2", "state_dict": model.state_dict()}
    strategy.save_checkpoint(saved, str(path))


def test_fsdp_strategy_gets_a_file_that_it_can_load_with_torch(tmp_path):
    shared_ranks(1).run(save_through_fsdp, tmp_path / "a.ckpt")
    assert list(torch.load(tmp_path / "a.ckpt")["state_dict"]) == ["weight", "bias"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_save_replaces_the_link_to_the_best_checkpoint(tmp_path, asynchronous):
    plugin = CheckpointIO(asynchronous=asynchronous)
    plugin.save_checkpoint(marked(0), tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    plugin.save_checkpoint(marked(1), tmp_path / "last.ckpt")
    assert_same(ckptfast.load(tmp_path / "last.ckpt"), marked(1))
    assert_same(ckptfast.load(tmp_path / "best.ckpt"), marked(0))


def test_the_link_to_the_last_checkpoint_never_waits_for_a_background_save(tmp_path):
    def look(trainer, _):
        seen.append((tmp_path / "last.ckpt").exists())

    def slowly(*arguments, run=SaveJob.run, **options):
        time.sleep(0.1)
        return run(*arguments, **options)

    seen = []
    options = {"keeping": {"save_last": "link", "monitor": None}, "plugin": {"asynchronous": True}}
    with mock.patch.object(SaveJob, "run", slowly):
        fit(tmp_path, 4, callbacks=[LambdaCallback(on_train_epoch_start=look)], **options)
    assert seen[2:] == [True, True]


@dataclasses.dataclass
class Size:
    width: int


@dataclasses.dataclass
class Settings:
    size: Size | None


class Annotated(Model):
    def __init__(self, settings: Settings, other=None, optimizer=torch.optim.SGD):
        super().__init__(settings.size.width, optimizer)


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
def test_a_dataclass_among_the_hyperparameters_comes_back_or_is_refused(tmp_path):
    path, settings = tmp_path / "last.ckpt", Settings(Size(5))
    fit(tmp_path, 1, model=Annotated(settings))
    found = load_from_checkpoint(Annotated, path).hparams.settings
    assert (type(found), type(found.size), found) == (Settings, Size, settings)
    assert Settings not in torch.serialization.get_safe_globals()

    fit(tmp_path, 2, model=Annotated(settings, Count(3)), resume="last")
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"Count.*weights_only=False"):
        load_from_checkpoint(Annotated, path)
    found = load_from_checkpoint(Annotated, path, weights_only=False).hparams
    assert (type(found.other), found.optimizer) == (Count, torch.optim.SGD)


@dataclasses.dataclass
class Count:
    value: int


@pytest.mark.filterwarnings("ignore::ckptfast.CheckpointWarning")
def test_a_dataclass_in_the_state_loads_when_it_does_without_the_plugin(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "a.ckpt"
    plugin.save_checkpoint({"callbacks": {"mine": [Count(3)]}}, path)
    with pytest.raises(ckptfast.UnsupportedTypeError, match="weights_only=False"):
        plugin.load_checkpoint(path)
    assert type(plugin.load_checkpoint(path, weights_only=False)["callbacks"]["mine"][0]) is Count
    with torch.serialization.safe_globals([Count]):
        assert type(plugin.load_checkpoint(path)["callbacks"]["mine"][0]) is Count


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_partial_is_saved_and_loads_as_it_does_without_the_plugin(tmp_path, asynchronous):
    optimizer = functools.partial(torch.optim.SGD, momentum=0.5)
    fit(tmp_path, 1, model=Model(optimizer=optimizer), plugin={"asynchronous": asynchronous})
    with pytest.raises(ckptfast.UnsupportedTypeError, match="weights_only=False") as refusal:
        load_from_checkpoint(Model, tmp_path / "last.ckpt")
    assert "exclude" not in str(refusal.value)
    model = load_from_checkpoint(Model, tmp_path / "last.ckpt", weights_only=False)
    assert model.configure_optimizers()[0][0].defaults["momentum"] == 0.5
    assert fit(tmp_path, 2, model=model, resume="last", weights_only=False).global_step == 6


def test_a_lightning_without_a_private_name_is_refused_by_that_name(tmp_path, monkeypatch):
    fit(tmp_path, 1)
    monkeypatch.delattr("lightning.pytorch.core.saving._load_state")
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"core\.saving\._load_state"):
        load_from_checkpoint(Model, tmp_path / "last.ckpt")
    strategy = ours.ModelParallelStrategy()
    del strategy._save_distributed_checkpoint
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"Strategy\._save_distributed"):
        strategy.setup_environment()


def test_fabric_saves_and_loads_through_the_plugin(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    saved, fresh = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    fabric.save(tmp_path / "a.ckpt", {"model": saved})
    fabric.load(tmp_path / "a.ckpt", {"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())
    assert ckptfast.inspect(tmp_path / "a.ckpt").format == "ckptfast"
