"""Checkpoints of torchtitan's Trainer under FSDP2, by its own manager and by ckptfast's.

    make build/torchtitan/.installed
    build/torchtitan/bin/python -m benchmarks.stacks.torchtitan [--layers N] [--dir FOLDER]

The ranks are gloo processes. A time is that of the slowest rank, from a barrier.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.files import drop_cache, make_durable, scratch, stored_bytes
from benchmarks.measure import Figures, interleave, timed
from benchmarks.stacks.report import DURABLE, SIZE, WAITS
from benchmarks.tables import print_table, with_spread
from tests.support import titan
from tests.support.ranks import Ranks

LOAD = "cold load (s)"
MANAGERS = [f"{who} {mode}" for who in ("torchtitan", "ckptfast") for mode in ("disabled", "async")]
TARGETS = (DURABLE, "disabled", 1.5), (LOAD, "disabled", 2), (WAITS, "async", 5)

_managers: dict[str, Any] = {}  # In a rank's process.


def start(folder: Path, layers: int) -> None:
    """Train for one step, so that the moments are real, and make each manager."""
    trainer = titan.trainer_config(folder, folder, None, layers=layers, steps=1).build()
    trainer.train()
    from torchtitan.components import checkpointer

    from ckptfast.integrations.torchtitan import CheckpointManager

    engine = trainer.engine
    for name in MANAGERS:
        who, mode = name.split()
        cls: Any = CheckpointManager if who == "ckptfast" else checkpointer.CheckpointManager
        options: dict[str, Any] = {"folder": name, "interval": 1, "keep_latest_k": 0}
        _managers[name] = cls.Config(async_mode=mode, **options).build(
            model_parts=engine.model_parts,
            optimizers=engine.optim.optimizers,
            lr_schedulers=engine.optim.lr_schedulers,
            ema=None,
            extra_states={"train_state": engine, "dataloader": trainer.dataloader},
            sd_adapter=None,
            base_folder=str(folder),
        )


def save_on_rank(name: str, step: int) -> tuple[float, float]:
    dist.barrier()
    waits = timed(lambda: _managers[name].save(step))
    return waits, waits + timed(_managers[name].maybe_wait_for_saving)


def load_on_rank(name: str) -> float:
    dist.barrier()
    return timed(_managers[name].load)


def measure(ranks: Ranks, name: str, folder: Path, steps: itertools.count[int]) -> Figures:
    before = stored_bytes(folder / name)
    waits, durable = map(max, zip(*ranks.run(save_on_rank, name, step := next(steps)), strict=True))
    if name.startswith("torchtitan"):  # It syncs its files, but not their folders.
        durable += timed(lambda: make_durable(folder / name / f"step-{step}"))
    drop_cache(folder / name)
    size = (stored_bytes(folder / name) - before) / 1e6
    return {WAITS: waits, DURABLE: durable, LOAD: max(ranks.run(load_on_rank, name)), SIZE: size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="of 10 MB each, with AdamW")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with scratch(options.dir.resolve()) as folder, Ranks(options.ranks) as ranks:
        ranks.run(start, titan.write_assets(folder), options.layers)
        steps = itertools.count(1)
        calls = {name: functools.partial(measure, ranks, name, folder, steps) for name in MANAGERS}
        interleave(calls, 1)  # A first save plans and allocates.
        results = interleave(calls, options.repeats)
    if errors := [result.error for result in results.values() if result.error]:
        raise SystemExit(errors[0])
    columns = WAITS, DURABLE, LOAD, SIZE
    rows = [[n, *(with_spread(r.samples[c], ".3g") for c in columns)] for n, r in results.items()]
    title = f"Llama with {options.layers} layers on {options.ranks} ranks, in fp32 with AdamW."
    print_table(title, ["manager and async_mode", *columns], rows)
    for column, mode, target in TARGETS:
        theirs, ours = (
            statistics.median(results[name].samples[column]) for name in MANAGERS if mode in name
        )
        verdict = "met" if theirs >= target * ours else "MISSED"
        print(f"{column}, {mode}: {theirs / ours:.1f}x as fast. Target {target}x: {verdict}.")


if __name__ == "__main__":
    main()
