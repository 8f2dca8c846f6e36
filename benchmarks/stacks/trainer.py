"""A checkpoint of the Transformers Trainer with AdamW, with the mixin and without.

    python -m benchmarks.stacks.trainer [--model NAME] [--dir FOLDER] [--repeats N]

Each figure is the time that a step which saves spends in the save, on one trained model.
"""

from __future__ import annotations

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.files import make_durable, scratch, stored_bytes
from benchmarks.measure import Figures, interleave, timed
from benchmarks.stacks.report import DURABLE, SIZE, WAITS, report
from ckptfast import verify
from ckptfast.integrations.transformers import TrainerMixin, TrainerOptions

STOCK, BLOCKING, BACKGROUND = "Trainer", "TrainerMixin", "TrainerMixin, asynchronous"


class MixedTrainer(TrainerMixin, transformers.Trainer):
    pass


def trainers(name: str, folder: Path) -> dict[str, Any]:
    """They share one model and one optimizer, which the first trains for a step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, 32), generator=torch.manual_seed(0))
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    stock = transformers.Trainer(model, arguments, train_dataset=data)
    stock.train()
    made = {STOCK: stock}
    for label, asynchronous in (BLOCKING, False), (BACKGROUND, True):
        ours = made[label] = MixedTrainer(
            model,
            arguments,
            optimizers=(stock.optimizer, stock.lr_scheduler),
            ckptfast_options=TrainerOptions(asynchronous=asynchronous),
        )
        ours.state = stock.state
    return made


def save(trainer: Any, parent: Path) -> Figures:
    with scratch(parent) as folder:
        trainer.args.output_dir = str(folder)
        saved = folder / f"checkpoint-{trainer.state.global_step}"
        trainer.control = transformers.TrainerControl(should_save=True)
        end_of_step = None, None, trainer.model, None, 0, None, 0.0
        waits = timed(lambda: trainer._maybe_log_save_evaluate(*end_of_step))
        is_ours = isinstance(trainer, TrainerMixin)
        rest = timed(trainer._ckptfast_wait if is_ours else lambda: make_durable(saved))
        if is_ours and not (found := verify(saved)):
            raise AssertionError(str(found))
        return {WAITS: waits, DURABLE: waits + rest, SIZE: stored_bytes(saved) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    transformers.logging.disable_progress_bar()
    with scratch(options.dir) as folder:
        made = trainers(options.model, folder)
        saves = {name: functools.partial(save, each, folder) for name, each in made.items()}
        results = interleave(saves, options.repeats)
    report(results, options.model, stock=STOCK, blocking=BLOCKING, background=BACKGROUND)


if __name__ == "__main__":
    main()
