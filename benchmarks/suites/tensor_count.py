"""The CPU time that the training thread spends on each tensor in a later save."""

from __future__ import annotations

import gc
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ckptfast
from benchmarks import files
from benchmarks.measure import Figures, interleave
from benchmarks.settings import Outcome, Settings
from benchmarks.tables import with_spread
from benchmarks.targets import Target
from tests.support.identical import check_identical
from tests.support.ranks import Ranks

_CASES = "one process", "a process group", "DTensors", 'incremental="reuse"'
_ELEMENTS = 64
_AIM_MICROSECONDS = 5
_EARLIER_SAVES = 2


def run(settings: Settings, workload: str) -> Outcome:
    count = max(settings.small_count // 5, 1)
    with Ranks(2) as ranks:

        def figures(case: str) -> Figures:
            with files.scratch(settings.folder) as folder:
                return {"us": max(ranks.run(measure, case, count, folder))}

        rows = interleave({case: partial(figures, case) for case in _CASES}, settings.repeats)
    targets = [
        Target(
            f"CPU time of the training thread for each of {count:,} tensors, {case}",
            row.error or f"{with_spread(row.samples['us'])} µs",
            row.median("us"),
            _AIM_MICROSECONDS,
            " µs",
            at_most=True,
        )
        for case, row in rows.items()
    ]
    note = "The group and the DTensors have two ranks, of which the slower counts."
    description = "a later save of a `Checkpointer`, for many small tensors that do not change"
    return Outcome(rows, 4 * _ELEMENTS * count, [note], description, targets)


def measure(case: str, count: int, folder: Path) -> float:
    """Return this rank's microseconds for each tensor. Only rank 0 runs a case without a group."""
    is_collective = case in ("a process group", "DTensors")
    if dist.get_rank() and not is_collective:
        return 0
    torch.manual_seed(0)
    whole = {f"layers.{n}.weight": torch.randn(_ELEMENTS) for n in range(count)}
    state: dict[str, Any] = whole
    if case == "DTensors":
        mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
        state = {
            key: DTensor.from_local(tensor.chunk(2)[rank].clone(), mesh, [Shard(0)])
            for key, tensor in whole.items()
        }
    with ckptfast.Checkpointer(
        folder,
        keep_last=1,
        distributed=is_collective,
        incremental="reuse" in case,
    ) as ckpt:
        for step in range(_EARLIER_SAVES + 1):
            gc.collect()
            start = time.thread_time()
            ckpt.save(step, state)
            seconds = time.thread_time() - start
            ckpt.wait()
        check_identical(ckptfast.load(str(ckpt.latest)), whole)
    return seconds / count * 1e6
