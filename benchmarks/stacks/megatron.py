"""A GPT under Megatron Core's distributed optimizer, by its own strategies and by ckptfast's.

    make build/megatron/.installed
    build/megatron/bin/python -m benchmarks.stacks.megatron [--hidden N] [--dir FOLDER]

The ranks are two gloo processes. A time is that of the slowest rank, from a barrier.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.files import drop_cache, make_durable, scratch, stored_bytes
from benchmarks.measure import Figures, interleave, timed
from benchmarks.stacks.report import DURABLE, SIZE, WAITS
from benchmarks.tables import print_table, with_spread
from tests.support.ranks import Ranks

STOCK, BLOCKING, BACKGROUND = "Megatron", "ckptfast", "ckptfast, in the background"
LOAD = "cold load (s)"

_live: dict[str, Any] = {}  # In a rank's process.


def start(hidden: int) -> None:
    """Train for one step, so that the moments are real."""
    from tests.support.megatron import Job

    job = _live["job"] = Job(0, hidden=hidden, layers=4)
    job.train([0])
    _live["expected"] = [tensor.clone() for tensor in job.tensors()]


def save_on_rank(how: str, path: Path) -> tuple[float, float]:
    from megatron.core import dist_checkpointing

    from ckptfast.integrations.megatron import SaveStrategy

    state, requests = _live["job"].sharded(), []
    strategy = None if how == STOCK else SaveStrategy()
    call = functools.partial(dist_checkpointing.save, async_sharded_save=how == BACKGROUND)
    dist.barrier()
    waits = timed(lambda: requests.append(call(state, str(path), strategy)))
    rest = requests[0].finalize if how == BACKGROUND else functools.partial(make_durable, path)
    return waits, waits + timed(rest)


def load_on_rank(how: str, path: Path) -> float:
    from megatron.core import dist_checkpointing

    from ckptfast.integrations.megatron import LoadStrategy

    job, loaded = _live["job"], []
    state = job.sharded(is_loading=True)
    for tensor in job.tensors():
        tensor.zero_()
    strategy = None if how == STOCK else LoadStrategy()
    dist.barrier()
    seconds = timed(lambda: loaded.append(dist_checkpointing.load(state, str(path), strategy)))
    job.take(loaded[0])
    if not all(map(torch.equal, job.tensors(), _live["expected"])):
        raise AssertionError("the loaded state differs")
    return seconds


def save_and_load(ranks: Ranks, how: str, parent: Path) -> Figures:
    with scratch(parent) as path:
        waits, durable = map(max, zip(*ranks.run(save_on_rank, how, path), strict=True))
        drop_cache(path)
        load = max(ranks.run(load_on_rank, how, path))
        return {WAITS: waits, DURABLE: durable, LOAD: load, SIZE: stored_bytes(path) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=768)
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with Ranks(2) as ranks:
        ranks.run(start, options.hidden)
        sides = {
            how: functools.partial(save_and_load, ranks, how, options.dir.resolve())
            for how in (STOCK, BLOCKING, BACKGROUND)
        }
        results = interleave(sides, options.repeats)
    columns = WAITS, DURABLE, LOAD, SIZE
    rows = [
        [name, *(result.error or with_spread(result.samples[c], ".4g") for c in columns)]
        for name, result in results.items()
    ]
    print_table(f"A GPT of 4 layers, {options.hidden} wide, on 2 ranks", ["", *columns], rows)
    if any(result.error for result in results.values()):
        raise SystemExit(1)
    for name, column, target in (
        (BLOCKING, DURABLE, 1.5),
        (BLOCKING, LOAD, 2),
        (BACKGROUND, WAITS, 5),
    ):
        ours, theirs = (statistics.median(results[n].samples[column]) for n in (name, STOCK))
        verdict = "met" if theirs >= target * ours else "MISSED"
        print(f"{name}: {column} is {theirs / ours:.1f}x as quick. Target {target}x: {verdict}.")


if __name__ == "__main__":
    main()
