"""The Trainer mixin on one process."""

import errno
import json
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers

import ckptfast
from ckptfast.integrations.transformers import TrainerMixin, TrainerOptions, compat
from ckptfast.pipeline.snapshot import Snapshot
from tests.support.command import run
from tests.support.trainers import (
    TOKENS,
    StopAtStep3,
    Trainer,
    accelerating,
    arguments,
    gpt,
    make_trainer,
    names,
    train,
    with_lora,
)
from tests.support.training import (
    PATIENCE,
    assert_same,
    child_process,
    cut_off,
    damage_tensor,
    failing_commits,
)

GOLDEN = Path(__file__).parents[1] / "golden" / "v1" / "trainer"
both_ways = pytest.mark.parametrize("asynchronous", [False, True], ids=["blocking", "background"])
pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), kind=transformers.Trainer)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder)
    return folder


@pytest.fixture
def checkpoint(finished_run, tmp_path):
    return shutil.copytree(finished_run / "checkpoint-3", tmp_path / "checkpoint-3")


@pytest.fixture
def newest(finished_run, checkpoint):
    return shutil.copytree(finished_run / "checkpoint-6", checkpoint.with_name("checkpoint-6"))


@both_ways
def test_a_stopped_run_resumes_to_identical_weights(checkpoint, unbroken, asynchronous):
    options = {"seed": 1, "save_total_limit": 1, "asynchronous": asynchronous}
    assert_same(train(checkpoint.parent, resume=True, **options), unbroken)
    assert names(checkpoint.parent) == ["checkpoint-6"]
    last = checkpoint.with_name("checkpoint-6")
    assert ckptfast.verify(last).ok
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(last).state_dict(), unbroken)


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_a_background_save_needs_no_room_for_all_of_the_state(
    checkpoint, unbroken, monkeypatch, share
):
    """The limit is a share of the weights' size, so nothing is copied, or all but an excess."""
    limit = int(share * (checkpoint / "model.safetensors").stat().st_size)
    monkeypatch.setenv("CKPTFAST_SNAPSHOT_BYTES", str(limit))
    monkeypatch.setattr("ckptfast.pipeline.arena._spare", [])
    copied, begin = [], Snapshot.begin
    monkeypatch.setattr(Snapshot, "begin", lambda s, *a: copied.append(s._size) or begin(s, *a))
    train(checkpoint.parent, resume=True, seed=1, asynchronous=True)
    assert any(copied) == (share > 1)
    last = checkpoint.with_name("checkpoint-6")
    assert ckptfast.verify(last).ok
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(last).state_dict(), unbroken)


def train_in_child(pipe, folder, options):
    train(folder, **options)


def kill(folder, moment, **options):
    with child_process(train_in_child, folder, {"kill": moment, **options}) as (child, _):
        child.join(4 * PATIENCE)
        assert child.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("moment", "asynchronous"),
    [
        ("checkpoint-6/optimizer.ckpt", False),
        ("checkpoint-6/optimizer.ckpt", True),
        ("checkpoint-6/ckptfast-files.json", True),
        ("run/checkpoint-6", False),
    ],
)
def test_a_run_killed_in_a_save_resumes_from_the_one_before(
    tmp_path, unbroken, moment, asynchronous
):
    folder = tmp_path / "run"
    kill(folder, moment, asynchronous=asynchronous, save_total_limit=1)
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert_same(train(folder, resume=True, seed=1), unbroken)
    assert names(folder) == ["checkpoint-3", "checkpoint-6"]


def test_a_checkpoint_that_was_being_replaced_at_a_kill_comes_back(checkpoint, unbroken):
    folder = checkpoint.parent
    (checkpoint / "notes.txt").write_text("mine")
    kill(folder, str(checkpoint), seed=5)
    assert_same(train(folder, resume=True, seed=1), unbroken)
    assert (checkpoint / "notes.txt").read_text() == "mine"


def test_a_replaced_checkpoint_keeps_other_files_but_none_of_the_old_save(tmp_path):
    train(tmp_path, kind=transformers.Trainer, seed=5)
    (tmp_path / "checkpoint-3" / "notes.txt").write_text("mine")
    train(tmp_path)
    expected = [*names(tmp_path / "checkpoint-6"), "notes.txt"]
    assert names(tmp_path / "checkpoint-3") == sorted(expected)
    assert (tmp_path / "checkpoint-3" / "optimizer.pt").stat().st_size < 100
    run("verify", tmp_path)


def flip_last_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", flip_last_bit),
        ("optimizer.ckpt", damage_tensor),
        ("optimizer.ckpt", cut_off),
        ("rng_state.pth", Path.unlink),
        ("trainer_state.json", cut_off),
        ("ckptfast-files.json", cut_off),
    ],
)
def test_damage_to_any_file_is_found_and_resume_passes_over_it(newest, unbroken, name, harm):
    harm(newest / name)
    assert {Path(problem.file).name for problem in ckptfast.verify(newest).problems} == {name}
    report = run("verify", newest.parent, "--json", code=1).json
    assert [each["ok"] for each in report["checkpoints"]] == [True, False]
    with pytest.warns(ckptfast.CheckpointWarning, match=f"not from checkpoint-6.*{name}"):
        assert_same(train(newest.parent, resume=True, seed=1), unbroken)
    assert ckptfast.verify(newest).ok


def test_ls_lists_the_output_folder(tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"}
    train(tmp_path, **best)
    listing = run("ls", tmp_path, "--json").json
    assert [row["step"] for row in listing["checkpoints"]] == [3, 6]
    assert (listing["latest"], listing["best"], listing["metric"]) == (6, 6, "eval_loss")
    cut_off(tmp_path / "checkpoint-6" / "model.safetensors")
    assert "DAMAGED" in run("ls", tmp_path, code=1).out
    assert run("ls", tmp_path, "--json", code=1).json["latest"] == 3


def test_what_the_released_mixin_wrote_still_resumes(tmp_path, unbroken):
    folder = shutil.copytree(GOLDEN, tmp_path / "run")
    partial = shutil.copytree(folder / "checkpoint-3", folder / "checkpoint-5")
    (partial / "trainer_state.json").unlink()  # As a kill left it.
    with pytest.warns(ckptfast.CheckpointWarning, match="not from checkpoint-5"):
        resumed = train(folder, resume=True, seed=1)
    # Close, not equal: the first three steps ran on another machine, which may round otherwise.
    torch.testing.assert_close(resumed, unbroken, atol=1e-3, rtol=0)
    assert transformers.GPT2LMHeadModel.from_pretrained(folder / "checkpoint-3").config.n_embd == 8


def test_a_run_of_the_stock_trainer_can_switch_midway(tmp_path, unbroken):
    train(tmp_path, kind=transformers.Trainer, callbacks=[StopAtStep3()])
    assert_same(train(tmp_path, resume=True, seed=1), unbroken)


@pytest.mark.parametrize("name", ["optimizer.ckpt", "rng_state.pth"])
def test_missing_state_raises(checkpoint, name):
    (checkpoint / name).unlink()
    with pytest.raises(ckptfast.CheckpointNotFoundError, match=f"checkpoint-3 has no {name}"):
        train(checkpoint.parent, resume=True)


def test_a_damaged_checkpoint_that_is_asked_for_raises(newest):
    damage_tensor(newest / "optimizer.ckpt")
    with pytest.raises(ckptfast.CorruptCheckpointError):
        train(newest.parent, resume=str(newest))


def test_an_edited_checkpoint_resumes_once_its_list_is_deleted(checkpoint, unbroken):
    progress = checkpoint / "trainer_state.json"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"logging_steps": 7}))
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"delete .*ckptfast-files\.json"):
        train(checkpoint.parent, resume=True)
    (checkpoint / "ckptfast-files.json").unlink()
    assert_same(train(checkpoint.parent, resume=True, seed=1), unbroken)


def test_training_goes_on_during_a_background_save_and_does_not_reach_it(tmp_path, finished_run):
    go, write, seen = threading.Event(), safetensors.torch.save_file, {}

    def held(tensors, *args, **options):
        assert not tensors or go.wait(PATIENCE)
        write(tensors, *args, **options)

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                seen["early"] = list(tmp_path.glob("checkpoint-*"))
                go.set()

    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            seen[state.global_step] = ckptfast.verify(
                tmp_path / f"checkpoint-{state.global_step}"
            ).ok

    Upload.on_save.__module__ = "transformers.integrations.integration_utils"
    with mock.patch("transformers.modeling_utils.safe_save_file", held):
        train(tmp_path, asynchronous=True, callbacks=[Watch(), Upload()])
    assert seen == {"early": [], 3: True, 6: True}
    ours, blocking = tmp_path / "checkpoint-3", finished_run / "checkpoint-3"
    assert (ours / "model.safetensors").read_bytes() == (
        blocking / "model.safetensors"
    ).read_bytes()
    moments = [ckptfast.load(f / "optimizer.ckpt")["optimizer"]["state"] for f in (ours, blocking)]
    assert_same(*moments)


@both_ways
def test_a_failed_save_is_raised_and_nothing_is_rotated_out(checkpoint, asynchronous):
    with failing_commits(), pytest.raises(ckptfast.StorageError, match="No space"):
        train(checkpoint.parent, resume=True, asynchronous=asynchronous, save_total_limit=1)
    assert list(checkpoint.parent.glob("checkpoint-*")) == [checkpoint]
    assert ckptfast.verify(checkpoint).ok


def test_a_callback_finds_the_folder_and_may_rewrite_it(tmp_path):
    class Rewrite(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
            (folder / "generation_config.json").unlink()

    with pytest.warns(ckptfast.CheckpointWarning, match=r"wait for each save.*Rewrite\.on_save"):
        train(tmp_path, asynchronous=True, callbacks=[Rewrite()])
    run("verify", tmp_path)


@both_ways
def test_the_best_checkpoint_is_kept_and_loaded_as_by_the_stock_trainer(tmp_path, asynchronous):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    stock = train(tmp_path / "stock", kind=transformers.Trainer, **options)
    assert_same(train(tmp_path / "ours", asynchronous=asynchronous, **options), stock)
    assert names(tmp_path / "ours") == ["checkpoint-2", "checkpoint-6"]
    for folder in (tmp_path / "ours").iterdir():
        progress = json.loads((folder / "trainer_state.json").read_text())
        assert progress["best_model_checkpoint"] == str(tmp_path / "ours" / "checkpoint-2")


@pytest.mark.parametrize("model", [gpt, with_lora])
def test_a_best_checkpoint_with_damaged_weights_is_not_loaded(tmp_path, model):
    class Damage(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 6:
                flip_last_bit(next(tmp_path.glob("checkpoint-3/*.safetensors")))

    options = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "constant", "model": model, "callbacks": [Damage()]}
    trainer = make_trainer(tmp_path, **options)
    trainer.compute_metrics = lambda _: {"constant": 1.0}
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"checkpoint-3.*has changed"):
        trainer.train()


@both_ways
def test_only_the_model_can_be_saved(tmp_path, unbroken, asynchronous):
    train(tmp_path, save_only_model=True, asynchronous=asynchronous)
    assert not list(tmp_path.glob("*/optimizer*"))
    run("verify", tmp_path)
    assert_same(gpt().from_pretrained(tmp_path / "checkpoint-6").state_dict(), unbroken)


def test_the_options_reach_the_save(tmp_path):
    class Odd(torch.optim.AdamW):
        def state_dict(self):
            return super().state_dict() | {"lock": Path.home}

    def fit(**options):
        with accelerating():
            settings = transformers.TrainingArguments(**arguments(tmp_path))
            model = gpt()
            data = [{"input_ids": row, "labels": row} for row in TOKENS]
            optimizers = Odd(model.parameters()), None
            Trainer(model, settings, train_dataset=data, optimizers=optimizers, **options).train()

    with pytest.raises(ckptfast.UnsupportedTypeError, match="allow_pickle"):
        fit()
    fit(ckptfast_options=TrainerOptions(allow_pickle=True, compression="none"))
    assert names(tmp_path) == ["checkpoint-3", "checkpoint-6"]
    with pytest.raises(ValueError, match="compression"):
        TrainerOptions(compression="zip")


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(16, 4)

    def forward(self, input_ids, labels):
        return {"loss": self.table(input_ids).square().mean()}


@pytest.mark.parametrize(
    "options",
    [
        {"model": lambda: gpt(n_embd=64), "optim": "adamw_torch_8bit"},
        {"model": Plain, "asynchronous": True},
    ],
    ids=["8-bit optimizer", "plain module"],
)
def test_other_models_and_optimizers_resume_exactly(tmp_path, options):
    with torch.compiler.set_stance("force_eager"):
        unbroken = train(tmp_path, **options)
        resumed = train(tmp_path, resume=str(tmp_path / "checkpoint-3"), seed=1, **options)
    assert_same(resumed, unbroken)


def fine_tune(pipe, folder, options):
    import datasets
    import tokenizers
    import trl

    from tests.support.trainers import killed

    words = tokenizers.models.WordLevel({str(n): n for n in range(16)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    ours = {"ckptfast_options": TrainerOptions(asynchronous=True)} if options else {}
    bases = (TrainerMixin, trl.SFTTrainer) if options else (trl.SFTTrainer,)
    torch.manual_seed(0)
    with accelerating(), killed(options.get("kill", "never")):
        trainer = type("Tuner", bases, {})(
            model=gpt(),
            args=trl.SFTConfig(**arguments(folder), bf16=False),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True),
            **ours,
        )
        trainer.train(resume_from_checkpoint=options.get("resume"))
    return trainer.model.state_dict()


def test_an_sft_run_with_lora_that_is_killed_in_a_save_resumes_exactly(tmp_path):
    unbroken = fine_tune(None, tmp_path / "stock", {})
    folder = tmp_path / "ours"
    with child_process(fine_tune, folder, {"kill": "checkpoint-6/optimizer.ckpt"}) as (child, _):
        child.join(4 * PATIENCE)
        assert child.exitcode == -signal.SIGKILL
    assert_same(fine_tune(None, folder, {"resume": True}), unbroken)
    run("verify", folder)
    opened = peft.PeftModel.from_pretrained(gpt(), folder / "checkpoint-6").state_dict()
    adapters = [name for name in unbroken if "lora_" in name]
    assert adapters
    assert_same([opened[name] for name in adapters], [unbroken[name] for name in adapters])


def test_an_unsupported_backend_is_refused_before_training(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.is_fsdp_xla_enabled = True
    with pytest.raises(ckptfast.UnsupportedTypeError, match="XLA"):
        trainer.train()


@pytest.mark.parametrize("order", [1, -1], ids=["to fused", "from fused"])
def test_a_change_of_adamws_kernel_resumes_as_in_a_plain_trainer(tmp_path, order):
    before, after = ["adamw_torch", "adamw_torch_fused"][::order]
    results = []
    for folder, kind in (tmp_path / "stock", transformers.Trainer), (tmp_path / "ours", Trainer):
        train(folder, kind=kind, optim=before, callbacks=[StopAtStep3()])
        results.append(train(folder, kind=kind, optim=after, resume=True))
    assert_same(*results)


def test_the_wrong_order_of_bases_is_refused():
    with pytest.raises(TypeError, match="Put it first"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})


@pytest.mark.parametrize(
    "name", [name for name in compat.TRAINER if name.startswith("transformers:Trainer.")]
)
def test_a_private_method_that_is_missing_is_refused_by_name(tmp_path, monkeypatch, name):
    trainer, method = make_trainer(tmp_path), name.partition(".")[2].partition("(")[0]
    monkeypatch.delattr(transformers.Trainer, method)
    with pytest.raises(ckptfast.UnsupportedTypeError, match=f"needs transformers.Trainer.{method}"):
        trainer.train()
    assert not names(tmp_path)


def test_every_method_that_the_mixin_overrides_is_checked(tmp_path, monkeypatch):
    overridden = {name for name in vars(TrainerMixin) if name in vars(transformers.Trainer)}
    checked = {name.partition("(")[0].rpartition(".")[2] for name in compat.TRAINER}
    assert {name for name in overridden - checked if not name.startswith("__")} == {"train"}
    monkeypatch.setattr(transformers.Trainer, "_save", lambda self, state_dict, output_dir: None)
    with pytest.raises(ckptfast.UnsupportedTypeError, match=r"_save\(output_dir, state_dict\)"):
        make_trainer(tmp_path).train()


def test_a_plain_trainer_fails_on_the_mixins_checkpoint_and_says_why(checkpoint):
    with pytest.raises(pickle.UnpicklingError, match="so resume with TrainerMixin"):
        train(checkpoint.parent, kind=transformers.Trainer, resume=True)


def test_a_checkpoint_that_both_kinds_of_trainer_wrote_is_refused(checkpoint):
    train(checkpoint.parent, kind=transformers.Trainer, seed=5)
    (checkpoint / "ckptfast-files.json").unlink()
    with pytest.raises(ckptfast.CheckpointError, match="Delete the older"):
        train(checkpoint.parent, resume=str(checkpoint))


@pytest.mark.parametrize("harm", [cut_off, lambda file: os.truncate(file, 0)], ids=["cut", "empty"])
@pytest.mark.parametrize(
    "name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "model.safetensors"]
)
def test_a_stock_checkpoint_with_a_short_file_is_passed_over(tmp_path, unbroken, name, harm):
    train(tmp_path, kind=transformers.Trainer)
    newest = tmp_path / "checkpoint-6"
    assert ckptfast.verify(newest).ok
    harm(newest / name)
    assert {Path(problem.file).name for problem in ckptfast.verify(newest).problems} == {name}
    with pytest.warns(ckptfast.CheckpointWarning, match=f"not from checkpoint-6.*{name}"):
        assert_same(train(tmp_path, resume=True, seed=1), unbroken)


@pytest.fixture
def no_folder_renames(monkeypatch):
    """As on a default gcsfuse mount."""
    rename = os.rename

    def rename_a_file(source, target):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_a_file)


@both_ways
@pytest.mark.usefixtures("no_folder_renames")
def test_a_mount_that_cannot_rename_folders_works(tmp_path, unbroken, asynchronous):
    options = {"save_total_limit": 1, "asynchronous": asynchronous}
    train(tmp_path, callbacks=[StopAtStep3()], **options)
    assert_same(train(tmp_path, resume=True, seed=1, **options), unbroken)
    assert names(tmp_path) == ["checkpoint-6"]
    run("verify", tmp_path)


def test_a_move_into_an_existing_checkpoint_that_was_cut_short_is_finished(tmp_path, unbroken):
    train(tmp_path, seed=5, callbacks=[StopAtStep3()])
    moves = mock.Mock(wraps=shutil.move, side_effect=[mock.DEFAULT, mock.DEFAULT, OSError("gone")])
    with mock.patch("shutil.move", moves), pytest.raises(OSError, match="gone"):
        train(tmp_path)
    assert not ckptfast.verify(tmp_path / "checkpoint-3").ok
    assert_same(train(tmp_path, resume=True, seed=1), unbroken)


class WritesInPlace(Trainer):
    def _save(self, *args, **kwargs):
        super()._save(*args, **kwargs)


@both_ways
def test_a_save_in_place_that_fails_deletes_nothing_and_is_passed_over(
    checkpoint, unbroken, asynchronous
):
    folder = checkpoint.parent
    options = {"kind": WritesInPlace, "asynchronous": asynchronous, "save_total_limit": 1}
    with failing_commits(), pytest.raises(ckptfast.StorageError, match="No space"):
        train(folder, resume=True, **options)
    last = transformers.trainer_utils.get_last_checkpoint(folder)
    assert not ckptfast.verify(last).ok
    with pytest.warns(ckptfast.CheckpointWarning, match="not from checkpoint-6"):
        assert_same(train(folder, resume=last, seed=1, **options), unbroken)
    assert names(folder) == ["checkpoint-6"]


def test_a_save_that_an_override_skips_leaves_an_earlier_checkpoint_alone(checkpoint):
    class Skips(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            pass

    before = {path: path.read_bytes() for path in checkpoint.iterdir()}
    train(checkpoint.parent, kind=type("Ours", (TrainerMixin, Skips), {}))
    assert names(checkpoint.parent) == ["checkpoint-3"]
    assert {path: path.read_bytes() for path in checkpoint.iterdir()} == before


def test_weights_under_names_that_cannot_be_converted_back_are_refused(tmp_path):
    train(tmp_path, kind=transformers.Trainer, callbacks=[StopAtStep3()])
    file = tmp_path / "checkpoint-3" / "model.safetensors"
    saved = {k.replace("ln_f", "norm"): v for k, v in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(saved, file)
    with pytest.raises(ckptfast.StateMismatchError, match="ln_f"):
        train(tmp_path, resume=True)
