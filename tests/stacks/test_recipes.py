"""Runs each recipe of docs/guide/frameworks.md twice, as typed.

The second launch must resume.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.support.ranks import shared_ranks
from tests.support.trainers import accelerating, whole_weights
from tests.support.training import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore:.*LeafSpec", "error::ckptfast.CheckpointWarning"
)

PAGE = Path(__file__).parents[2] / "docs/guide/frameworks.md"
DATA = torch.randn(14, 4, generator=torch.Generator().manual_seed(0))


def launch(heading, folder, names):
    """Run the first sample under a heading, with ``names`` for what the reader supplies."""
    section = re.split(rf"(?m)^#+ {re.escape(heading)}$", PAGE.read_text())[1]
    folder.mkdir(exist_ok=True)
    before = os.getcwd()
    os.chdir(folder)
    try:
        exec(re.search(r"```python\n((?s:.*?))```", section)[1], names)
    finally:
        os.chdir(before)
    return names


def test_the_trainer_recipe_resumes(tmp_path):
    def train():
        with accelerating():
            return launch("Transformers and TRL", tmp_path, {"__name__": "script"})["model"]

    unbroken = train().state_dict()
    shutil.rmtree(tmp_path / "out/checkpoint-20")
    earlier = (tmp_path / "out/checkpoint-15").stat().st_mtime_ns
    assert_same(train().state_dict(), unbroken)
    assert (tmp_path / "out/checkpoint-15").stat().st_mtime_ns == earlier
    assert_same(train().state_dict(), unbroken)


def launch_accelerate(folder, steps):
    torch.manual_seed(0)
    model, losses = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)), []
    optimizer = torch.optim.AdamW(model.parameters())

    def train_on(batch):
        names["accelerator"].backward(loss := names["model"](batch).square().mean())
        for call in names["optimizer"].step, names["scheduler"].step, names["optimizer"].zero_grad:
            call()
        losses.append(loss.item())

    names = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        "loader": DataLoader(DATA, 2, shuffle=True),
        "steps": steps,
        "train_on": train_on,
    }
    with accelerating():
        launch("Accelerate", folder, names)
    return losses


def test_the_accelerate_recipe_resumes(tmp_path):
    unbroken = launch_accelerate(tmp_path / "unbroken", 120)
    launch_accelerate(tmp_path / "run", 105)
    assert launch_accelerate(tmp_path / "run", 120) == unbroken[105:]


class MyModel(lightning.LightningModule):
    def __init__(self, epochs=0):
        super().__init__()
        self.layer, self.epochs = torch.nn.Linear(4, 2), epochs

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        self.first_epoch = self.current_epoch

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        self.trainer.should_stop = self.current_epoch + 1 == self.epochs

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


def launch_lightning(heading, folder, epochs, seed):
    torch.manual_seed(seed)
    model = MyModel(epochs)
    # Lightning takes a test's rank for one of torchrun.
    world = {"TORCHELASTIC_RUN_ID": "0", "GROUP_RANK": "0", "RANK": "0", "WORLD_SIZE": "1"}
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, world) if dist.is_initialized() else contextlib.nullcontext():
        launch(heading, folder, {"model": model, "MyModel": MyModel, "loader": DataLoader(DATA, 7)})
    return model.first_epoch, whole_weights(model)


def launch_lightning_twice(heading, folder):
    _, unbroken = launch_lightning(heading, folder / "unbroken", 4, seed=0)
    launch_lightning(heading, folder / "run", 2, seed=0)
    assert_same(launch_lightning(heading, folder / "run", 4, seed=1), (2, unbroken))


def test_the_lightning_recipe_resumes(tmp_path):
    launch_lightning_twice("Lightning", tmp_path)


def test_the_recipe_for_sharded_models_resumes(tmp_path):
    shared_ranks(1).run(launch_lightning_twice, "Sharded models", tmp_path)


def test_the_dcp_recipe_resumes(tmp_path):
    first, second = (launch("`torch.distributed.checkpoint`", tmp_path, {}) for _ in range(2))
    assert_same(second["model"].state_dict(), first["model"].state_dict())
