"""One Lightning script, run with the plugin and without. Both runs must give the same results."""

import shutil
import time
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader

import ckptfast
from ckptfast.integrations.lightning import CheckpointIO
from ckptfast.saving.job import SaveJob
from tests.support.command import run
from tests.support.training import cut_off
from tests.support.values import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")

DATA = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width))
        self.losses = []

    def forward(self, batch):
        return self.layers(batch)

    def training_step(self, batch):
        loss = (self(batch) - batch[:, :3]).square().mean()
        self.losses.append(loss.item())
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val", (self(batch) - batch[:, :3]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.3)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


class Archiver(lightning.Callback):
    """It copies a checkpoint as soon as it is saved, and writes a file of its own beside it."""

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint("run/now.ckpt", weights_only=trainer.current_epoch == 0)
        shutil.copy("run/now.ckpt", f"run/copy-{trainer.current_epoch}.ckpt")
        Path(f"run/notes-{trainer.current_epoch}.txt").write_text(str(module.losses))


def keeper(**options):
    return callbacks.ModelCheckpoint("run", **{"save_last": True, "monitor": "val"} | options)


SCRIPTS = {
    "top k": lambda: [keeper(filename="{epoch}-{val:.3f}", save_top_k=2)],
    "one name": lambda: [
        keeper(filename="best", monitor="loss", save_top_k=3, every_n_train_steps=1)
    ],
    "epoch names": lambda: [
        keeper(filename="{epoch}", monitor="loss", save_top_k=3, every_n_train_steps=1)
    ],
    "link": lambda: [keeper(monitor=None, save_last="link")],
    "two callbacks": lambda: [
        keeper(monitor="loss", mode="max", save_last=False, save_on_train_epoch_end=True),
        keeper(monitor=None, save_on_train_epoch_end=True),
    ],
    "files": lambda: [keeper(), Archiver(), callbacks.EarlyStopping("val", patience=9)],
    "ema": lambda: [keeper(), callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.5))],
    "swa": lambda: [keeper(), callbacks.StochasticWeightAveraging(0.1, 1, annealing_epochs=1)],
}


def run_script(folder, script, plugin, monkeypatch):
    """Train, resume in new objects, and validate the best checkpoint."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    results = []
    for epochs in 2, 4:
        torch.manual_seed(epochs)
        model, loader = Model(), DataLoader(DATA, batch_size=4)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            plugins=plugin and [CheckpointIO(**plugin)],
            callbacks=SCRIPTS[script](),
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, loader, loader, ckpt_path="last")
        results.append((model.losses, {k: v.clone() for k, v in model.state_dict().items()}))
    assert 0 < len(model.losses) < 8, "the second run did not resume"
    best = trainer.validate(model, loader, ckpt_path="best", verbose=False)
    return results, best, {file.name: contents(file) for file in sorted(Path("run").iterdir())}


def contents(file):
    if file.suffix != ".ckpt":
        return file.read_text()
    saved = ckptfast.load(file)
    return file.is_symlink(), {k: v for k, v in saved.items() if k not in ("callbacks", "loops")}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_plugin_changes_nothing_but_the_format(tmp_path, script, monkeypatch):
    stock = run_script(tmp_path / "stock", script, None, monkeypatch)
    assert_same(run_script(tmp_path / "ours", script, {"timeout": 60}, monkeypatch), stock)
    assert ckptfast.inspect("run").format == "ckptfast"


@pytest.mark.parametrize("script", ["top k", "one name", "epoch names", "two callbacks", "link"])
def test_slow_background_saves_overwrite_no_checkpoint(tmp_path, script, monkeypatch):
    def slowly(*arguments, run=SaveJob.run, **options):
        time.sleep(0.05)
        return run(*arguments, **options)

    stock = run_script(tmp_path / "stock", script, None, monkeypatch)
    with mock.patch.object(SaveJob, "run", slowly):
        ours = run_script(tmp_path / "ours", script, {"asynchronous": True}, monkeypatch)
    assert_same(ours, stock)


def test_the_best_step_of_the_folder_is_the_one_that_lightning_chose(tmp_path, monkeypatch):
    _, _, files = run_script(tmp_path / "ours", "top k", {"timeout": 60}, monkeypatch)
    best = min((name for name in files if "val=" in name), key=lambda n: n.partition("val=")[2])
    assert Path(ckptfast.inspect("run", step="best").path).name == best
    model = Model()
    assert ckptfast.Follower("run", {"state_dict": model}).update().step == 8
    assert_same(model.state_dict(), ckptfast.load("run/last.ckpt")["state_dict"])


@pytest.mark.parametrize("plugins", [None, [CheckpointIO()]], ids=["stock", "plugin"])
@pytest.mark.parametrize(
    ("filename", "extension"),
    [("{epoch}-{val/loss:.3f}", ".ckpt"), ("kept/{epoch}/model", ".ckpt"), ("{step}", ".weights")],
)
def test_a_folder_with_subfolders_or_another_extension_is_a_run(
    tmp_path, plugins, filename, extension
):
    class Slashed(Model):
        def validation_step(self, batch):
            self.log("val/loss", abs(self.current_epoch - 1.0))

    folder, model, loader = tmp_path / "runs" / "a", Slashed(), DataLoader(DATA, batch_size=4)
    saver = callbacks.ModelCheckpoint(folder, filename, monitor="val/loss", save_top_k=-1)
    saver.FILE_EXTENSION = extension
    follower = ckptfast.Follower(folder, {"state_dict": (served := Model())})
    followed = []
    watcher = callbacks.LambdaCallback(
        on_train_epoch_start=lambda *_: followed.append(follower.update())
    )
    lightning.Trainer(
        max_epochs=3,
        plugins=plugins,
        callbacks=[saver, watcher],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, loader, loader)
    assert [report and report.step for report in [*followed, follower.update()]] == [None, 2, 4, 6]
    assert_same(served.state_dict(), model.state_dict())

    ckptfast.convert(folder, folder / "export.pt", step=2)
    listing = run("ls", folder, "--json").json
    assert [row["step"] for row in listing["checkpoints"]] == [2, 4, 6]
    assert (listing["latest"], listing["best"]) == (6, 4)
    assert ckptfast.inspect(folder, step="best").path == saver.best_model_path
    assert run("ls", folder.parent, "--json").json["checkpoints"] == []
    cut_off(Path(saver.best_model_path))
    assert "3 checkpoints, 1 with problems" in run("verify", folder, code=1).out
