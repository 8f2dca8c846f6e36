"""`ModelParallelStrategy` on gloo ranks, and the `pytorch_lightning` package."""

import contextlib
import functools
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import ckptfast
from tests.support import ranks
from tests.support.command import run
from tests.support.ranks import shared_ranks
from tests.support.trainers import kill_ranks, killed, names, whole_weights
from tests.support.training import assert_same

ranks._PRELOAD += ["ckptfast.integrations.lightning", "ckptfast.integrations.pytorch_lightning"]

PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
packages = pytest.mark.parametrize("package", PACKAGES)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


def modules(package):
    ours = importlib.import_module(f"ckptfast.integrations.{package}")
    return importlib.import_module(PACKAGES[package]), ours


def model_class(package):
    class Model(modules(package)[0].LightningModule):
        def __init__(self, width=6):
            super().__init__()
            self.save_hyperparameters()
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
            )

        def configure_model(self):
            if self.device_mesh is not None:
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return Model


def fit(folder, package, epochs=4, seed=0, resume=None, kill=None, stock=False, **options):
    theirs, ours = modules(package)
    extra = options.pop("extra", None)
    plugins = options.pop("plugin", False) and [ours.CheckpointIO()]
    world, settings = {}, {"plugins": None if stock else [ours.CheckpointIO()]}
    if dist.is_initialized():  # Lightning then takes the ranks for those of torchrun.
        size = dist.get_world_size()
        world = {"TORCHELASTIC_RUN_ID": "0", "GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
        world |= {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(size), "MASTER_PORT": "0"}
        kind = (theirs.strategies if stock else ours).ModelParallelStrategy
        strategy = kind(data_parallel_size=size, tensor_parallel_size=1, **options)
        settings = {"strategy": strategy, "devices": size, "plugins": plugins or None}
    torch.manual_seed(seed)
    model = model_class(package)()
    model.hparams.extra = extra
    data = DataLoader(torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), batch_size=2)
    with mock.patch.dict(os.environ, world), killed(kill) if kill else contextlib.nullcontext():
        trainer = theirs.Trainer(
            max_epochs=epochs,
            callbacks=[theirs.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)],
            accelerator="cpu",
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **settings,
        )
        trainer.fit(model, data, ckpt_path=resume)
    return whole_weights(model)


def parameters(weights):
    """Lightning's own checkpoint keeps only one rank's batch-norm statistics."""
    return {name: value for name, value in weights.items() if "running" not in name}


@packages
def test_a_sharded_run_killed_in_a_save_resumes_exactly(tmp_path, package):
    unbroken = shared_ranks(2).run(fit, tmp_path / "stock", package, stock=True)
    folder = tmp_path / "ours"
    kill_ranks(2, fit, folder, package, kill="epoch=2.ckpt/")
    assert_same(shared_ranks(2).run(fit, folder, package, seed=1, resume="last"), unbroken)
    assert ckptfast.inspect(folder / "last.ckpt").world_size == 2
    assert "2 checkpoints, none with problems" in run("verify", folder).out
    assert run("ls", folder, "--json").json["latest"] == 12


def test_a_sharded_checkpoint_opens_on_three_ranks_and_on_one_process(tmp_path):
    saved = shared_ranks(2).run(fit, tmp_path, "lightning", epochs=2)[0]
    assert names(tmp_path) == ["epoch=1.ckpt", "last.ckpt"]
    for resumed in shared_ranks(3).run(fit, tmp_path, "lightning", epochs=2, seed=1, resume="last"):
        assert_same(resumed, saved)
    assert_same(fit(tmp_path, "lightning", epochs=2, seed=1, resume="last"), saved)
    opened = modules("lightning")[1].load_from_checkpoint(
        model_class("lightning"), tmp_path / "last.ckpt"
    )
    assert_same(opened.state_dict(), saved)


def test_a_run_of_the_stock_strategy_can_switch_midway(tmp_path):
    two, folder = shared_ranks(2), tmp_path / "run"
    unbroken = two.run(fit, tmp_path / "unbroken", "lightning")
    two.run(fit, folder, "lightning", epochs=2, stock=True)
    resumed = two.run(fit, folder, "lightning", seed=1, resume="last")
    assert_same(parameters(resumed[0]), parameters(unbroken[0]))
    assert names(folder) == ["epoch=3.ckpt", "last.ckpt"]
    assert ckptfast.inspect(folder / "last.ckpt").format == "ckptfast"


def test_lightnings_own_strategy_resumes_from_a_gathered_save_through_the_plugin(tmp_path):
    two, options = shared_ranks(2), {"stock": True, "save_distributed_checkpoint": False}
    saved = two.run(fit, tmp_path, "lightning", epochs=2, plugin=True, **options)[0]
    resumed = two.run(fit, tmp_path, "lightning", 2, 1, "last", plugin=True, **options)[0]
    assert_same(resumed, saved)


def test_a_sharded_save_replaces_the_link_to_an_earlier_checkpoint(tmp_path):
    shared_ranks(2).run(fit, tmp_path, "lightning", epochs=1)
    (tmp_path / "last.ckpt").rename(tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    shared_ranks(2).run(fit, tmp_path, "lightning", epochs=2, resume="last")
    steps = {name: ckptfast.load(tmp_path / name)["global_step"] for name in names(tmp_path)}
    assert steps == {"best.ckpt": 3, "epoch=1.ckpt": 6, "last.ckpt": 6}


def test_a_sharded_save_pickles_a_hyperparameter_that_needs_it(tmp_path):
    shared_ranks(2).run(fit, tmp_path, "lightning", epochs=1, extra=functools.partial(max, 3))
    saved = ckptfast.load(tmp_path / "last.ckpt", allow_pickle=True)
    assert saved["hyper_parameters"]["extra"](1) == 3


def test_a_gathered_save_is_refused_before_training(tmp_path):
    options = {"save_distributed_checkpoint": False}
    for outcome in shared_ranks(2).attempt(fit, tmp_path, "lightning", **options):
        assert isinstance(outcome, ckptfast.UnsupportedTypeError)
        assert "save_distributed_checkpoint" in str(outcome)


def test_the_plugin_works_in_pytorch_lightning(tmp_path):
    package, folder = "pytorch_lightning", tmp_path / "run"
    unbroken = fit(tmp_path / "stock", package, stock=True)
    fit(folder, package, epochs=2)
    assert ckptfast.inspect(folder / "last.ckpt").format == "ckptfast"
    assert_same(fit(folder, package, seed=1, resume="last"), unbroken)
    opened = modules(package)[1].load_from_checkpoint(model_class(package), folder / "last.ckpt")
    assert_same(opened.state_dict(), unbroken)
    run("verify", folder)
