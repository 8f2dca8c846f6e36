"""`load_pretrained`, `save_pretrained` and `TrainerMixin`, beside Transformers' own."""

from __future__ import annotations

import math
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

import ckptfast
from benchmarks import files
from benchmarks.calls.jobs import resuming, saving
from benchmarks.calls.runs import flat
from benchmarks.calls.states import Spec, normal
from benchmarks.calls.trial import OURS, Clock, Sides, Trial, check_equal, copy_of, scramble
from ckptfast.integrations.transformers import (
    TrainerMixin,
    TrainerOptions,
    load_pretrained,
    save_pretrained,
)
from tests.support.identical import check_identical

STOCK = "Transformers"


class _Trainer(TrainerMixin, transformers.Trainer):
    pass


def llama(spec: Spec, share: float = 1) -> Any:
    """A Llama with `share` of the spec's bytes, unless the spec names a model."""
    transformers.logging.disable_progress_bar()
    if spec.model:
        return AutoModelForCausalLM.from_pretrained(spec.model, dtype=spec.dtype)
    layers = max(1, spec.count // 9)
    elements = spec.nbytes * share / spec.dtype.itemsize
    width = 16 * max(1, round(math.sqrt(elements / (13 * layers + 8)) / 16))
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": 3 * width}
    sizes |= {"vocab_size": 4 * width, "num_hidden_layers": layers, "num_attention_heads": 4}
    model, rng = _on_meta(LlamaConfig(**sizes), spec.dtype).to_empty(device="cpu"), random.Random(0)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    for parameter in model.parameters():
        parameter.detach().copy_(normal(parameter.shape, rng))
    return model


def _on_meta(config: Any, dtype: torch.dtype) -> Any:
    build: Any = AutoModelForCausalLM.from_config
    with torch.device("meta"):
        return build(config, dtype=dtype)


def pretrained_save(trial: Trial) -> Sides:
    model = llama(trial.spec)
    model.save_pretrained(reference := trial.folder / "reference")
    files.make_durable(reference)

    def weights(folder: Path) -> dict[str, torch.Tensor]:
        return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}

    def side(name: str, clock: Clock, folder: Path) -> None:
        with clock:
            if name == OURS:
                save_pretrained(model, folder)
            else:
                model.save_pretrained(folder)
                files.make_durable(folder)
        check_identical(weights(folder), weights(reference))

    return {name: partial(side, name) for name in (OURS, STOCK)}


def pretrained_load(trial: Trial) -> Sides:
    """Both build a model. `from_pretrained` leaves weights mapped, so those are then copied."""
    model, source = llama(trial.spec), trial.folder / "model"
    model.save_pretrained(source)
    files.make_durable(source)

    def side(name: str, clock: Clock, _: Path) -> None:
        with clock:
            if name == OURS:
                loaded = _on_meta(transformers.AutoConfig.from_pretrained(source), model.dtype)
                load_pretrained(loaded, source)
            else:
                loaded = AutoModelForCausalLM.from_pretrained(source, dtype=model.dtype)
                for parameter in loaded.parameters():
                    if not parameter.untyped_storage().resizable():
                        parameter.data = parameter.data.clone()
        check_identical(loaded.state_dict(), model.state_dict())

    return {name: partial(side, name) for name in (OURS, STOCK)}


class _Job:
    """A model that was trained for its one step, and the trainers that save and resume it."""

    def __init__(self, trial: Trial, asynchronous: bool = False) -> None:
        self._model = llama(trial.spec, share=1 / 3)
        self._options = TrainerOptions(asynchronous=asynchronous)
        self._trained = self._trainer(STOCK, trial.folder)
        self._trained.train()
        self._expected = copy_of(self._tensors(self._trained))

    def _trainer(self, name: str, folder: Path, **options: Any) -> Any:
        tokens = torch.arange(32) % self._model.config.vocab_size
        arguments = transformers.TrainingArguments(
            str(folder), max_steps=1, save_strategy="no", report_to=[], use_cpu=True
        )
        arguments.disable_tqdm = True
        build = partial(_Trainer, ckptfast_options=self._options)
        trainer = (build if name == OURS else transformers.Trainer)(
            self._model,
            arguments,
            train_dataset=[{"input_ids": tokens, "labels": tokens}],
            **options,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def _tensors(self, trainer: Any) -> dict[str, torch.Tensor]:
        return flat(self._model.state_dict(), trainer.optimizer.state_dict())

    def save(self, name: str, clock: Clock, folder: Path) -> None:
        """What a step that saves spends on it. Only a blocking save must be durable by then."""
        optimizers = self._trained.optimizer, self._trained.lr_scheduler
        trainer = self._trainer(name, folder, optimizers=optimizers)
        trainer.state = self._trained.state
        trainer.control = transformers.TrainerControl(should_save=True)
        with clock:
            trainer._maybe_log_save_evaluate(None, None, self._model, None, 0, None, 0.0)
            if name == STOCK and not self._options.asynchronous:
                files.make_durable(folder)
        if name == OURS:
            trainer._ckptfast_wait()
            check_equal(ckptfast.verify(folder / "checkpoint-1").problems, ())

    def resume(self, name: str, clock: Clock, folder: Path) -> None:
        """A `train` that finds no step left to take."""
        scramble(self._model.state_dict())
        trainer = self._trainer(name, folder)
        with clock:
            trainer.train(resume_from_checkpoint=True)
        check_identical(self._tensors(trainer), self._expected)


def trainer_save(trial: Trial, *, asynchronous: bool = False) -> Sides:
    return saving(_Job(trial, asynchronous), STOCK)


trainer_save_async = partial(trainer_save, asynchronous=True)


def trainer_resume(trial: Trial) -> Sides:
    return resuming(_Job(trial), STOCK, trial.folder)
