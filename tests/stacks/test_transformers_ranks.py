"""The Trainer mixin on gloo ranks."""

import functools
import os
import re
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import ckptfast
from tests.support.command import run
from tests.support.ranks import shared_ranks
from tests.support.trainers import (
    FSDP2,
    StopAtStep3,
    Trainer,
    accelerating,
    gpt,
    kill_ranks,
    make_trainer,
    names,
    train,
    whole_weights,
    with_lora,
)
from tests.support.training import assert_same, cut_off, failing_commits

BACKENDS = {"DDP": {}, "FSDP2": FSDP2}
backends = pytest.mark.parametrize("backend", BACKENDS)


def on_two_ranks(folder, **options):
    first, second = shared_ranks(2).run(train, folder, **options)
    assert_same(first, second)
    return first


@backends
@pytest.mark.parametrize("asynchronous", [False, True], ids=["blocking", "background"])
def test_a_run_killed_in_a_save_resumes_exactly(tmp_path, backend, asynchronous):
    unbroken = on_two_ranks(tmp_path / "stock", kind=transformers.Trainer, **BACKENDS[backend])
    folder = tmp_path / "ours"
    options = {"asynchronous": asynchronous, "save_total_limit": 1, **BACKENDS[backend]}
    moment = "checkpoint-6/ckptfast-files.json" if asynchronous else "checkpoint-6/optimizer.ckpt"
    kill_ranks(2, train, folder, kill=moment, **options)
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert_same(on_two_ranks(folder, resume=True, seed=1, **options), unbroken)
    assert names(folder) == ["checkpoint-6"]
    run("verify", folder)


def state_at_step_3(folder, resume, options):
    """The weights, moments and learning rate, whole: after the save, or before the first step."""
    found = []

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **kwargs):
            if state.global_step == 3 and not found:
                moments = [
                    {k: getattr(v, "full_tensor", v.clone)() for k, v in optimizer.state[p].items()}
                    for p in model.parameters()
                ]
                weights = {k: v.clone() for k, v in whole_weights(model).items()}
                found.extend([weights, moments, optimizer.param_groups[0]["lr"]])

        on_step_end = on_train_begin

    train(folder, resume=resume, seed=int(resume), callbacks=[Look()], **options)
    return found


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "DDP"), (3, "FSDP2")),
        ((2, "FSDP2"), (3, "FSDP2")),
        ((2, "FSDP2"), (1, "DDP")),
        ((2, "DDP"), (1, "DDP")),
    ],
    ids=str,
)
def test_a_run_resumes_on_another_number_of_ranks(tmp_path, before, after):
    saved = shared_ranks(before[0]).run(state_at_step_3, tmp_path, False, BACKENDS[before[1]])[0]
    shutil.rmtree(tmp_path / "checkpoint-6")
    if after[0] == 1:
        with pytest.warns(ckptfast.CheckpointWarning, match="another number of ranks"):
            resumed = state_at_step_3(tmp_path, True, {})
    else:
        resumed = shared_ranks(after[0]).run(state_at_step_3, tmp_path, True, BACKENDS[after[1]])[0]
    assert saved
    assert_same(resumed, saved)


def test_a_stock_fsdp2_run_can_switch_midway_and_a_lost_shard_is_passed_over(tmp_path):
    unbroken = on_two_ranks(tmp_path / "unbroken", **FSDP2)
    folder = tmp_path / "run"
    on_two_ranks(folder, kind=transformers.Trainer, callbacks=[StopAtStep3()], **FSDP2)
    assert ckptfast.verify(folder / "checkpoint-3").ok
    assert_same(on_two_ranks(folder, resume=True, seed=1, **FSDP2), unbroken)
    cut_off(max((folder / "checkpoint-6" / "optimizer.ckpt").glob("*-*")))
    assert not ckptfast.verify(folder / "checkpoint-6").ok
    assert_same(on_two_ranks(folder, resume=True, seed=1, **FSDP2), unbroken)
    run("verify", folder / "checkpoint-6")


def test_shards_are_moved_into_a_checkpoint_that_an_unsharded_run_left(tmp_path):
    train(tmp_path, seed=5)
    unbroken = on_two_ranks(tmp_path, **FSDP2)
    run("verify", tmp_path)
    resume = str(tmp_path / "checkpoint-3")
    assert_same(on_two_ranks(tmp_path, resume=resume, seed=1, **FSDP2), unbroken)


def test_fsdp2_loads_the_best_model_at_the_end(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "greater_is_better": True}
    best = on_two_ranks(tmp_path, load_best_model_at_end=True, **options, **FSDP2)
    assert_same(best, ckptfast.load(tmp_path / "checkpoint-3" / "optimizer.ckpt")["model"])


def test_ddp_loads_the_best_model_unless_it_is_damaged(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "greater_is_better": True}
    options |= {"load_best_model_at_end": True}
    best = on_two_ranks(tmp_path, **options)
    assert_same(best, gpt().from_pretrained(tmp_path / "checkpoint-3").state_dict())
    cut_off(tmp_path / "checkpoint-3" / "model.safetensors")
    for outcome in shared_ranks(2).attempt(train, tmp_path, resume=True, **options):
        assert isinstance(outcome, ckptfast.CheckpointError)
        assert "checkpoint-3/model.safetensors" in str(outcome)


def test_weights_that_fsdp2_gathers_are_written_in_the_background_as_stock_writes_them(tmp_path):
    options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
    on_two_ranks(tmp_path / "stock", kind=transformers.Trainer, **options)
    on_two_ranks(tmp_path / "ours", asynchronous=True, **options)
    for name in "model.safetensors", "config.json":
        ours, stock = (tmp_path / each / "checkpoint-3" / name for each in ("ours", "stock"))
        assert ours.read_bytes() == stock.read_bytes()


def train_with_lora(folder, **options):
    return train(folder, model=with_lora, **options, **FSDP2)


def test_fsdp2_with_lora_saves_only_the_adapters_and_resumes_exactly(tmp_path):
    unbroken = shared_ranks(2).run(train_with_lora, tmp_path)
    checkpoint = tmp_path / "checkpoint-3"
    saved = ckptfast.load(checkpoint / "optimizer.ckpt")["model"]
    assert list(saved) == [name for name in unbroken[0] if "lora_" in name]
    resumed = shared_ranks(2).run(train_with_lora, tmp_path, resume=str(checkpoint), seed=1)
    assert_same(resumed, unbroken)


def resume_on_another_base(folder):
    def model():
        changed = with_lora()
        changed.get_input_embeddings().weight.data += 1
        return changed

    return train(folder, model=model, resume=True, **FSDP2)


def test_a_sharded_resume_that_is_refused_advises_what_a_trainer_can_do(tmp_path):
    shared_ranks(2).run(train_with_lora, tmp_path)
    wider = {"model": functools.partial(gpt, n_embd=16), "resume": True, **FSDP2}
    for cause, outcomes in {
        "left it out as frozen": shared_ranks(2).attempt(resume_on_another_base, tmp_path),
        "missing from the checkpoint": shared_ranks(2).attempt(train, tmp_path, **wider),
    }.items():
        for outcome in outcomes:
            assert isinstance(outcome, ckptfast.StateMismatchError)
            assert cause in str(outcome)
            assert "start a new run" in str(outcome)
            assert not re.search("exclude=|strict=|rename=", str(outcome))


def train_with_added_tokens(folder, method, **options):
    def model():
        base = transformers.GPT2LMHeadModel.from_pretrained(folder / "base")
        base.resize_token_embeddings(20, mean_resizing=False)  # The new rows depend on the seed.
        return peft.get_peft_model(base, method)

    return train(folder, model=model, **options, **FSDP2)


def test_fsdp2_with_lora_keeps_the_embeddings_of_added_tokens(tmp_path):
    gpt().save_pretrained(tmp_path / "base")
    method = peft.LoraConfig(r=2, fan_in_fan_out=True)
    unbroken = shared_ranks(2).run(train_with_added_tokens, tmp_path, method)
    options = {"resume": str(tmp_path / "checkpoint-3"), "seed": 1}
    assert_same(shared_ranks(2).run(train_with_added_tokens, tmp_path, method, **options), unbroken)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_changed_bit_in_a_shard_is_passed_over(tmp_path, rank):
    unbroken = on_two_ranks(tmp_path, **FSDP2)
    shard = sorted(tmp_path.glob("checkpoint-6/optimizer.ckpt/*.shard"))[rank]
    data = bytearray(shard.read_bytes())
    data[60] ^= 1
    shard.write_bytes(data)
    assert not ckptfast.verify(tmp_path / "checkpoint-6").ok
    assert_same(on_two_ranks(tmp_path, resume=True, seed=1, **FSDP2), unbroken)
    run("verify", tmp_path)


class SavesItsOwnOptimizer(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        os.makedirs(output_dir, exist_ok=True)
        torch.save(self.state.global_step, f"{output_dir}/critic-{dist.get_rank()}.pt")


class SavesAfterwards(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        step = self.state.global_step
        torch.save(step, f"{self.args.output_dir}/checkpoint-{step}/critic-{dist.get_rank()}.pt")


@backends
@pytest.mark.parametrize("kind", [SavesItsOwnOptimizer, SavesAfterwards])
def test_the_files_that_a_subclass_writes_on_each_rank_stay(tmp_path, backend, kind):
    unbroken = on_two_ranks(tmp_path, kind=kind, **BACKENDS[backend])
    assert len(list(tmp_path.glob("checkpoint-*/critic-*.pt"))) == 4
    shutil.rmtree(tmp_path / "checkpoint-6")
    run("verify", tmp_path)
    resumed = on_two_ranks(tmp_path, kind=kind, resume=True, seed=1, **BACKENDS[backend])
    assert_same(resumed, unbroken)


def train_on_a_full_disk(folder, options):
    if dist.get_rank():
        return train(folder, **options)
    with failing_commits():
        return train(folder, **options)


@backends
def test_a_save_that_fails_on_one_rank_raises_on_all(tmp_path, backend):
    outcomes = shared_ranks(2).attempt(train_on_a_full_disk, tmp_path, BACKENDS[backend])
    assert [type(outcome) for outcome in outcomes] == [ckptfast.StorageError] * 2
    assert not list(tmp_path.glob("checkpoint-*"))


def start(folder, options):
    with accelerating(fsdp=True):
        make_trainer(folder, **options).train()


def test_shards_on_unshared_disks_are_refused_before_training(tmp_path):
    for outcome in shared_ranks(2).attempt(start, tmp_path, FSDP2 | {"save_on_each_node": True}):
        assert isinstance(outcome, ckptfast.UnsupportedTypeError)
        assert "save_on_each_node" in str(outcome)
