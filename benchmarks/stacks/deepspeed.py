"""A checkpoint of a DeepSpeed ZeRO engine with AdamW, by ckptfast and by ``save_checkpoint``.

    python -m benchmarks.stacks.deepspeed [--model NAME] [--stage N] [--ranks N] [--dir FOLDER]

The ranks are gloo processes. A time is that of the slowest rank, from a barrier.
"""

from __future__ import annotations

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ckptfast
from benchmarks.files import make_durable, scratch, stored_bytes
from benchmarks.measure import Figures, interleave, timed
from benchmarks.stacks.report import DURABLE, SIZE, WAITS, report
from tests.support.engines import library
from tests.support.ranks import Ranks

STOCK, BLOCKING, BACKGROUND = "save_checkpoint", "ckptfast.save", "ckptfast.save_async"

_live: dict[str, Any] = {}  # In a rank's process.


def start(name: str, stage: int) -> None:
    """Train for one step, so that the moments are real."""
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 50_000_000)
    engine = _live["engine"] = library().initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), fused=True),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": stage, **buckets},
        },
    )[0]
    generator = torch.manual_seed(dist.get_rank())
    tokens = torch.randint(model.config.vocab_size, (1, 16), generator=generator)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def save_on_rank(how: str, path: Path) -> tuple[float, float]:
    engine, pending = _live["engine"], []

    def call() -> None:
        if how == STOCK:
            engine.save_checkpoint(path)
        elif how == BLOCKING:
            ckptfast.save(engine, path, group=dist.group.WORLD)
        else:
            pending.append(ckptfast.save_async(engine, path, group=dist.group.WORLD))

    def finish() -> None:
        if how == STOCK:
            make_durable(path)
        for each in pending:
            each.result()

    dist.barrier()
    waits = timed(call)
    return waits, waits + timed(finish)


def save(ranks: Ranks, how: str, parent: Path, unchecked: set[str]) -> Figures:
    with scratch(parent) as folder:
        path = folder / "checkpoint"
        waits, durable = map(max, zip(*ranks.run(save_on_rank, how, path), strict=True))
        if how in unchecked and not (found := ckptfast.verify(path)):
            raise AssertionError(str(found))
        unchecked.discard(how)
        return {WAITS: waits, DURABLE: durable, SIZE: stored_bytes(path) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with Ranks(options.ranks) as ranks:
        ranks.run(start, options.model, options.stage)
        unchecked = {BLOCKING, BACKGROUND}
        saves = {
            how: functools.partial(save, ranks, how, options.dir.resolve(), unchecked)
            for how in (STOCK, BLOCKING, BACKGROUND)
        }
        results = interleave(saves, options.repeats)
    title = f"{options.model} under ZeRO-{options.stage} on {options.ranks} ranks"
    report(results, title, stock=STOCK, blocking=BLOCKING, background=BACKGROUND)


if __name__ == "__main__":
    main()
