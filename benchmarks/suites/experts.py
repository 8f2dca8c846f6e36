"""A mixture of experts with AdamW, whose many small tensors make Python's work the whole cost."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ckptfast
from benchmarks import workloads
from benchmarks.measure import SHORT_ROUNDS, Figures, interleave, timed
from benchmarks.settings import Outcome, Settings
from benchmarks.tables import with_spread
from benchmarks.targets import Target, time_ratio
from benchmarks.training import State
from tests.support.identical import check_identical
from tests.support.ranks import Ranks

_WIDTH = 8
_EXPERTS = 64
_RESUMES = {"ckptfast, 1 rank": (1, 5.5), "ckptfast, 2 ranks": (2, 10.75), "torch.load": (1, None)}
"""The ranks of each row, and its aim in CPU seconds."""

_held: dict[str, Any] = {}  # In a rank's process.


def _expert() -> nn.Module:
    names = "gate_proj", "up_proj", "down_proj"
    return nn.ModuleDict({name: nn.Linear(_WIDTH, _WIDTH, bias=False) for name in names})


def _layer(experts: int) -> nn.Module:
    router = nn.Linear(_WIDTH, experts, bias=False)
    mlp = {"router": router, "experts": nn.ModuleList(_expert() for _ in range(experts))}
    return nn.ModuleDict({"norm": nn.RMSNorm(_WIDTH), "mlp": nn.ModuleDict(mlp)})


def _trained(tensors: int) -> dict[str, Any]:
    """At least so many tensors: each parameter has three in AdamW. Its gradients are random."""
    torch.manual_seed(0)
    experts = min(_EXPERTS, -(-tensors // 12))
    depth = -(-tensors // (4 * (3 * experts + 2)))
    model = nn.ModuleDict({"layers": nn.ModuleList(_layer(experts) for _ in range(depth))})
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _state_dicts(live: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.state_dict() for key, value in live.items()}


def _flat(saved: Mapping[str, Any]) -> State:
    states = saved["optimizer"]["state"].items()
    slots = {f"{n}.{slot}": tensor for n, state in states for slot, tensor in state.items()}
    return {**saved["model"], **slots}


def run_stall(settings: Settings, workload: str) -> Outcome:
    live, steps = _trained(settings.small_count * 2 // 5), itertools.count()
    with ckptfast.Checkpointer(settings.folder / "run", keep_last=1) as ckpt:

        def save() -> Figures:
            live["optimizer"].step()
            gc.collect()
            seconds = timed(lambda: ckpt.save(next(steps), live))
            ckpt.wait()
            check_identical(_flat(ckptfast.load(str(ckpt.latest))), _flat(_state_dicts(live)))
            return {"s": seconds}

        def own() -> Figures:
            live["optimizer"].step()
            gc.collect()
            return {"s": timed(lambda: _state_dicts(live))}

        save()
        rows = interleave({"ckptfast": save, "state_dict()": own}, SHORT_ROUNDS * settings.repeats)
    state = _flat(_state_dicts(live))
    name = f"Stall of a later save of {len(state):,} tensors, over their own `state_dict()`"
    return Outcome(
        rows,
        workloads.nbytes(state),
        description="the stall of a `Checkpointer`, for a mixture of experts with AdamW",
        targets=[time_ratio(name, rows, "ckptfast", "state_dict()", 4, at_most=True)],
    )


def run_resume(settings: Settings, workload: str) -> Outcome:
    with Ranks(1) as one, Ranks(2) as two:
        pools = {1: one, 2: two}
        for pool in pools.values():
            count, nbytes = pool.run(hold, 2 * settings.small_count, settings.folder)[0]
        if "torch.save" in settings.peers:
            one.run(save_with_torch, settings.folder)

        def figures(name: str) -> Figures:
            pool = pools[_RESUMES[name][0]]
            return {"cpu_s": sum(pool.run(resume, settings.folder, name == "torch.load"))}

        names = [n for n in _RESUMES if n != "torch.load" or "torch.save" in settings.peers]
        rows = interleave({name: partial(figures, name) for name in names}, settings.repeats)
    targets = [
        Target(
            f"CPU time to resume {count:,} tensors on {name.partition(', ')[2]}",
            row.error or f"{with_spread(row.samples['cpu_s'])} s",
            row.median("cpu_s"),
            bound,
            " s",
            at_most=True,
        )
        for name, row in rows.items()
        if (bound := _RESUMES[name][1])
    ]
    note = (
        "The optimizer is new, and the file is warm. Two ranks hold replicas, and their times are "
        "added. torch.load is followed by load_state_dict."
    )
    return Outcome(rows, nbytes, [note], "a resume of a mixture of experts with AdamW", targets)


def _checkpointer(folder: Path) -> ckptfast.Checkpointer:
    size = dist.get_world_size()
    return ckptfast.Checkpointer(folder / str(size), group=dist.group.WORLD if size > 1 else None)


def hold(tensors: int, folder: Path) -> tuple[int, int]:
    """Saves the state that this rank will resume. Returns its numbers of tensors and bytes."""
    _held["live"] = live = _trained(tensors)
    live["model"].zero_grad()
    with _checkpointer(folder) as ckpt:
        ckpt.save(0, live, blocking=True)
    _held["expected"] = {key: tensor.clone() for key, tensor in _flat(_state_dicts(live)).items()}
    return len(_held["expected"]), workloads.nbytes(_held["expected"])


def save_with_torch(folder: Path) -> None:
    torch.save(_state_dicts(_held["live"]), folder / "torch")


def resume(folder: Path, with_torch: bool) -> float:
    live = _held["live"]
    for parameter in live["model"].parameters():
        parameter.detach().zero_()
    live["optimizer"] = torch.optim.AdamW(live["model"].parameters(), fused=True)
    gc.collect()
    dist.barrier()
    start = time.process_time()
    if with_torch:
        for key, saved in torch.load(folder / "torch", weights_only=False).items():
            live[key].load_state_dict(saved)
    else:
        with _checkpointer(folder) as ckpt:
            ckpt.resume(live)
    seconds = time.process_time() - start
    check_identical(_flat(_state_dicts(live)), _held["expected"])
    return seconds
