"""Tiny runs of the Transformers Trainer, here or on gloo ranks, and ways to kill them."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ckptfast.integrations.transformers import TrainerMixin, TrainerOptions
from tests.support import ranks

# A test that kills its ranks needs new ones, which then start with these imported.
ranks._PRELOAD += ["transformers.models.gpt2.modeling_gpt2", "ckptfast.integrations.transformers"]

TOKENS = torch.randint(16, (8, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class StopAtStep3(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 3


def gpt(**sizes):
    sizes = {"vocab_size": 16, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2} | sizes
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def with_lora():
    seed = torch.initial_seed()
    torch.manual_seed(0)  # Stands for loading the pretrained weights.
    base = gpt()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))


def arguments(folder, **options):
    return {
        "output_dir": str(folder),
        "max_steps": 6,
        "save_steps": 3,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    } | options


def make_trainer(
    folder, kind=Trainer, seed=0, callbacks=None, model=gpt, asynchronous=False, **options
):
    torch.manual_seed(seed)
    ours = {"ckptfast_options": TrainerOptions(asynchronous=True)} if asynchronous else {}
    return kind(
        model=model(),
        args=transformers.TrainingArguments(**arguments(folder, **options)),
        train_dataset=DATA,
        eval_dataset=DATA,
        callbacks=callbacks,
        **ours,
    )


def whole_weights(model):
    state = getattr(model, "module", model).state_dict()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def train(folder, resume=None, kill=None, **options):
    with accelerating("fsdp" in options), killed(kill) if kill else contextlib.nullcontext():
        trainer = make_trainer(folder, **options)
        trainer.train(resume_from_checkpoint=resume)
        return whole_weights(trainer.model)


@contextlib.contextmanager
def killed(moment):
    """SIGKILL comes when a file or folder is about to get a name whose path has ``moment``."""

    def unless_killed(rename):
        def call(source, target, **options):
            if moment in str(target):
                ranks.die()
            return rename(source, target, **options)

        return call

    with (
        mock.patch("os.replace", unless_killed(os.replace)),
        mock.patch.object(Path, "rename", unless_killed(Path.rename)),
    ):
        yield


@contextlib.contextmanager
def accelerating(fsdp=False):
    """A fresh Accelerate. It turns FSDP on only for accelerators, so here it is told to."""
    start = AcceleratorState.__init__

    def start_with_fsdp(self, *args, fsdp_plugin=None, **options):
        start(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = (
                DistributedType.FSDP
            )
            self.fsdp_plugin = fsdp_plugin

    world = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size()} if is_rank() else {}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in world.items()}),
        mock.patch.object(AcceleratorState, "__init__", start_with_fsdp if fsdp else start),
    ):
        AcceleratorState._reset_state(reset_partial_state=True)
        yield


@contextlib.contextmanager
def with_deepspeed():
    """Accelerate has no DeepSpeed with ``cpu=True``, and otherwise neither gloo nor bf16."""
    with (
        mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"),
        mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", "NO")),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True),
    ):
        import deepspeed

        # Without this optional op, which takes minutes to compile, it communicates through gloo.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        unset_hf_deepspeed_config()
        yield deepspeed


def is_rank():
    return dist.is_initialized() and "LOCAL_RANK" in os.environ


def kill_ranks(size, function, *args, **options):
    """Run what kills a rank. The others then go too, as they do under torchrun.

    It may be any rank: the one that keeps a node's local folder is the first to lock it.
    """
    with ranks.Ranks(size) as doomed:
        doomed.start(function, *args, **options)
        if not doomed.wait_for_a_death():
            raise AssertionError(f"no rank was killed: they gave {doomed.collect()}")


def names(folder):
    return sorted(path.name for path in folder.iterdir())
