"""The commands on what the plugins write. tests/stacks makes such folders by training."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ckptfast
from ckptfast.reading.trainer_folders import describe, encode_list
from ckptfast.runtime.progress import Meter
from ckptfast.storage import locate
from tests.support.command import flip_in, run, weights
from tests.support.training import assert_same, cut_off

GOLDEN = Path(__file__).parents[1] / "golden" / "v1" / "trainer"


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "run") / "checkpoint-3"


def test_a_trainers_folder_with_no_list_is_readable(checkpoint):
    assert run("verify", checkpoint.parent).out.startswith(f"readable {checkpoint}")
    assert run("ls", checkpoint.parent, "--json").json["latest"] == 3


@pytest.mark.parametrize("name", ["optimizer.ckpt", "model.safetensors", "trainer_state.json"])
def test_a_file_that_is_cut_off_is_found_without_a_list(checkpoint, name):
    cut_off(checkpoint / name)
    assert [Path(problem.file).name for problem in ckptfast.verify(checkpoint).problems] == [name]
    for path in checkpoint, checkpoint.parent:
        assert name in run("verify", path, code=1).out


def test_the_final_model_beside_the_checkpoints_is_checked_too(checkpoint):
    cut_off(Path(shutil.copy(checkpoint / "model.safetensors", checkpoint.parent)))
    report = run("verify", checkpoint.parent, "--json", code=1).json
    assert [each["ok"] for each in report["checkpoints"]] == [False, True]


@pytest.mark.parametrize("content", ["[]", '{"version": 1, "files": {"../x": {}}}', "\xff"])
def test_a_malformed_list_is_damage(checkpoint, content):
    (checkpoint / "ckptfast-files.json").write_text(content)
    assert "not a list of files" in run("verify", checkpoint, code=1).out


def test_a_folder_of_lightning_is_listed_by_step_and_verified(tmp_path):
    for name, step in ("epoch=9.ckpt", 90), ("epoch=10.ckpt", 100), ("last.ckpt", 100):
        saved = {"global_step": step, "pytorch-lightning_version": "2", "state_dict": weights()}
        ckptfast.save(saved, tmp_path / name)
    rows = run("ls", tmp_path).out.splitlines()[1:4]
    assert [row.split()[0] for row in rows] == ["90", "100", "100"]
    assert rows[2].endswith("last.ckpt, latest")
    assert "3 checkpoints, none with problems" in run("verify", tmp_path).out
    cut_off(tmp_path / "last.ckpt")
    assert "3 checkpoints, 1 with problems" in run("verify", tmp_path, code=1).out
    assert "DAMAGED" in run("ls", tmp_path, code=1).out


def listed(folder, seed):
    ckptfast.save(weights(seed), folder / "optimizer.ckpt")
    safetensors.torch.save_file(weights(seed), folder / "model.safetensors")
    files = {f.name: describe(locate(folder), f.name, Meter(60)) for f in folder.iterdir()}
    (folder / "ckptfast-files.json").write_bytes(encode_list(files))
    return folder


def assert_mean(path, *seeds):
    expected = sum(weights(seed)["a"].double() for seed in seeds) / len(seeds)
    assert torch.equal(ckptfast.load(path)["a"], expected.float())


def test_last_averages_the_highest_steps_of_a_trainer(tmp_path):
    for step in 10, 8, 11, 9:
        listed(tmp_path / "run" / f"checkpoint-{step}", step)
    run("average", tmp_path / "run", tmp_path / "mean.pt", "--last", 2, "--weights", "1,0")
    assert_mean(tmp_path / "mean.pt", 10)


def test_last_counts_a_step_of_lightning_once(tmp_path):
    for name, step in ("epoch=9.ckpt", 90), ("epoch=10.ckpt", 100), ("last.ckpt", 100):
        saved = {"global_step": step, "pytorch-lightning_version": "2", **weights(step)}
        ckptfast.save(saved, tmp_path / "run" / name)
    run("average", tmp_path / "run", tmp_path / "mean.pt", "--last", 2)
    assert_mean(tmp_path / "mean.pt", 90, 100)


def test_a_trainers_weights_are_checked_before_they_are_converted_or_averaged(tmp_path):
    good, bad = (listed(tmp_path / f"checkpoint-{step}", step) for step in (1, 2))
    (good / "optimizer.ckpt").unlink()
    flip_in(bad / "model.safetensors", weights(2)["a"])
    run("convert", good, tmp_path / "out.pt")
    for command in ("convert", bad), ("average", bad, good):
        assert "has changed" in run(*command, tmp_path / "out.pt", code=1).err
    assert_mean(tmp_path / "out.pt", 1)


def test_an_export_that_an_old_adapter_would_cover_is_refused(tmp_path):
    source = listed(tmp_path / "checkpoint-1", 1)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        ckptfast.convert(source, tmp_path / "out")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["adapter_config.json"]


def test_every_read_of_a_trainers_weights_checks_their_hash(tmp_path):
    folder = listed(tmp_path / "checkpoint-1", 1)
    flip_in(folder / "model.safetensors", weights(1)["a"])
    targets = weights(0)
    for path in tmp_path, folder, folder / "model.safetensors":
        for read in ckptfast.load, lambda path: ckptfast.restore(targets, path):
            with pytest.raises(ckptfast.CorruptCheckpointError, match="has changed"):
                read(path)
    assert_same(targets, weights(0))
    assert_same(ckptfast.load(folder / "optimizer.ckpt"), weights(1))
    (folder / "ckptfast-files.json").unlink()
    assert not torch.equal(ckptfast.load(folder)["a"], weights(1)["a"])


def save_as_trainer(folder, step, seed, best=None):
    (place := folder / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    (place / "ckptfast-files.json").unlink(missing_ok=True)
    (place / "config.json").write_text(json.dumps({"step": step}))
    progress = {"best_model_checkpoint": best and f"old/checkpoint-{best}", "total_flos": seed}
    (place / "trainer_state.json").write_text(json.dumps(progress))
    listed(place, seed)


def save_as_stock_trainer(folder, step, seed, best=None):
    save_as_trainer(folder, step, seed, best)
    place = folder / f"checkpoint-{step}"
    for name in "ckptfast-files.json", "optimizer.ckpt":
        (place / name).unlink()
    torch.save({}, place / "optimizer.pt")


def save_as_lightning(folder, step, seed, best=None, save=ckptfast.save):
    keeper = {"monitor": "loss", "best_model_path": f"old/epoch={best}.ckpt"}
    saved = {"global_step": step, "pytorch-lightning_version": "2", "callbacks": {"a": keeper}}
    folder.mkdir(exist_ok=True)
    save(saved | weights(seed), folder / f"epoch={step}.ckpt")


def save_as_stock_lightning(*arguments, **options):
    save_as_lightning(*arguments, **options, save=torch.save)


frameworks = pytest.mark.parametrize(
    "save", [save_as_trainer, save_as_stock_trainer, save_as_lightning, save_as_stock_lightning]
)


@frameworks
def test_an_output_folder_is_a_run_for_every_reader(tmp_path, save):
    folder = tmp_path / "run"
    for step in 8, 9, 10:
        save(folder, step, step, best=min(step, 9))
    for wanted, step in (None, 10), (8, 8), ("best", 9):
        assert torch.equal(ckptfast.load(folder, step=wanted)["a"], weights(step)["a"])
        assert ckptfast.restore(weights(0), folder, step=wanted).step == step
        assert str(step) in Path(ckptfast.verify(folder, step=wanted).path).name
        option = ["--step", wanted] if wanted else []
        assert run("inspect", folder, *option, "--json").json["step"] == step
        for command in "convert", "salvage":
            run(command, folder, tmp_path / "out.pt", *option)
            assert_mean(tmp_path / "out.pt", step)
    listing = run("ls", folder, "--json").json
    assert (listing["latest"], listing["best"]) == (10, 9)
    run("diff", folder, ckptfast.inspect(folder, step=10).path)
    run("diff", folder, ckptfast.inspect(folder, step=9).path, code=1)
    with pytest.raises(ckptfast.CheckpointNotFoundError, match="steps 8, 9, 10"):
        ckptfast.load(folder, step=7)


@frameworks
def test_a_follower_follows_an_output_folder(tmp_path, save):
    targets = weights(0)
    follower = ckptfast.Follower(tmp_path, targets)
    assert follower.update() is None
    for step, seed in (9, 1), (10, 2), (10, 3):
        save(tmp_path, step, seed)
        assert follower.update().step == step
        assert_same(targets, weights(seed))
        assert follower.update() is None


def test_a_save_that_a_trainer_has_begun_is_not_the_latest(tmp_path):
    (tmp_path / "checkpoint-2").mkdir()
    safetensors.torch.save_file(weights(2), tmp_path / "checkpoint-2" / "model.safetensors")
    follower = ckptfast.Follower(tmp_path, weights(0))
    assert follower.update() is None
    save_as_trainer(tmp_path, 1, 1)
    assert follower.update().step == ckptfast.inspect(tmp_path).step == 1
    assert run("ls", tmp_path, "--json").json["unfinished"] == [2]


def test_a_damaged_last_checkpoint_of_lightning_is_not_passed_over_in_silence(tmp_path):
    save_as_lightning(tmp_path, 1, 1)
    cut_off(Path(shutil.copy(tmp_path / "epoch=1.ckpt", tmp_path / "last.ckpt")))
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"last\.ckpt"):
        ckptfast.load(tmp_path)


def test_the_export_of_a_step_has_that_steps_config(tmp_path):
    for step in 1, 2:
        save_as_trainer(tmp_path / "run", step, step)
    ckptfast.convert(tmp_path / "run", tmp_path / "out", step=1)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"step": 1}


def test_a_final_model_is_what_the_output_folder_means_without_a_step(tmp_path):
    save_as_trainer(tmp_path, 1, 1)
    safetensors.torch.save_file(weights(2), tmp_path / "model.safetensors")
    assert torch.equal(ckptfast.load(tmp_path)["a"], weights(2)["a"])
    assert torch.equal(ckptfast.load(tmp_path, step=1)["a"], weights(1)["a"])


def test_a_step_with_no_file_of_weights_opens_as_its_sharded_state(tmp_path):
    save_as_trainer(tmp_path, 1, 1)
    for name in "model.safetensors", "ckptfast-files.json":
        (tmp_path / "checkpoint-1" / name).unlink()
    assert ckptfast.inspect(tmp_path).path.endswith("optimizer.ckpt")


def test_a_config_in_utf_16_is_named_by_a_load_and_by_an_export(tmp_path):
    source = listed(tmp_path / "source", 1)
    config = listed(tmp_path / "out", 2) / "config.json"
    config.write_text('{"transformers_weights": "tuned.safetensors"}', "utf-16")
    for use in ckptfast.load, lambda folder: ckptfast.convert(source, folder):
        with pytest.raises(ckptfast.UnsupportedFormatError, match=r"out/config\.json is .* UTF-16"):
            use(config.parent)
