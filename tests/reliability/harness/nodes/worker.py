"""The training script that ``torchrun`` runs. Its argument is a ``Plan``, as JSON.

It appends what happens to a journal, and can hold at a given moment until the harness lets it go.
Those files are the harness's own, and the library is never told of them.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.rendezvous import rendezvous
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It adds the backend "fake".

import ckptfast
from ckptfast.pipeline.writer import ContainerWriter
from ckptfast.reading import copying

STEPS, INTERVAL = 10, 2
_WIDTH, _BATCH = 500, 4


@dataclass(frozen=True)
class Plan:
    backend: str = "gloo"
    """With "gloo" the model is under FSDP2. With "fake", each rank trains the same replica."""
    directory: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """For the ``Checkpointer``."""
    resume_at: int | None = None
    holds: list[tuple[str, int]] = field(default_factory=list)
    """Moments, with their steps: "step" before one, "shard" before its shard is complete, "copy"
    while a shard comes from another node, and "upload" while it goes to the directory."""
    goes_on: bool = False
    """Whether training continues after a save has raised."""
    journal: str = ""


class Journal:
    def __init__(self, plan: Plan, rank: int, attempt: int) -> None:
        self._plan, self._rank, self._attempt = plan, rank, attempt

    def note(self, what: str, **details: object) -> None:
        entry = {"what": what, "rank": self._rank, "attempt": self._attempt, **details}
        with open(self._plan.journal, "ab", buffering=0) as file:
            file.write(f"{json.dumps(entry)}\n".encode())

    def reach(self, moment: str, step: int | None) -> None:
        if [moment, step] in self._plan.holds and not self._attempt:
            self.note(moment, step=step)
            while not Path(f"{self._plan.journal}-{moment}-{step}").exists():
                time.sleep(0.01)


def _add_moments(journal: Journal) -> None:
    finish, windows, move = ContainerWriter.finish, copying._plan_windows, copying._read_windows
    copy = threading.local()

    def finishing(self: ContainerWriter, summary: Any, sections: Any) -> Any:
        journal.reach("shard", summary.step)
        return finish(self, summary, sections)

    def planning(file: Any, *arguments: Any) -> Any:
        copy.step = file.summary.step if len(file.own_chunks()) else None
        return windows(file, *arguments)

    def moving(source: Any, *arguments: Any, **options: Any) -> None:
        move(source, *arguments, **options)
        journal.reach("copy" if source.remote else "upload", copy.step)

    ContainerWriter.finish, copying._plan_windows, copying._read_windows = (
        finishing,
        planning,
        moving,
    )


def _build(is_sharded: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = [nn.Linear(_WIDTH, _WIDTH) for _ in range(4)]
    layers[0].requires_grad_(False)  # For incremental saves to reuse.
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Dropout(0.1))))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        torch.manual_seed(1 + dist.get_rank())
    optim = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(optim, STEPS)
    return {"model": model, "optim": optim, "sched": sched, "rng": ckptfast.RNGState()}


def _fingerprint(state: dict[str, Any]) -> str:
    """Of all that this rank holds."""
    tensors = [*state["model"].parameters(), torch.get_rng_state()]
    for parameter in state["optim"].param_groups[0]["params"]:
        tensors += [value for _, value in sorted(state["optim"].state[parameter].items())]
    digest = xxhash.xxh3_64(repr(state["sched"].get_last_lr()).encode())
    for tensor in tensors:
        own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        digest.update(own.detach().reshape(-1).numpy())
    return digest.hexdigest()


def _train(plan: Plan, journal: Journal) -> None:
    state = _build(is_sharded=plan.backend == "gloo")

    def committed(result: ckptfast.SaveResult) -> None:
        journal.note("durable" if result.durable else "local", step=result.step)

    with ckptfast.Checkpointer(plan.directory, on_commit=committed, **plan.options) as ckpt:
        last = ckpt.resume(state, plan.resume_at)
        journal.note("resumed", step=last, state=last and _fingerprint(state))
        for step in range((last or 0) + 1, STEPS + 1):
            journal.reach("step", step)
            batch = torch.randn(_BATCH, _WIDTH)
            loss = (state["model"](batch) - batch).square().mean()
            loss.backward()
            state["optim"].step()
            state["optim"].zero_grad()
            state["sched"].step()
            journal.note("trained", step=step, loss=loss.item().hex(), state=_fingerprint(state))
            try:
                if step % INTERVAL == 0:
                    ckpt.save(step, state, force=step == STEPS)
            except ckptfast.CheckpointError as error:
                if not plan.goes_on:
                    raise
                journal.note("refused", step=step, kind=type(error).__name__, text=str(error))


def main() -> None:
    plan, attempt = Plan(**json.loads(sys.argv[1])), os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(rendezvous("env://"))
    journal = Journal(plan, rank, int(attempt))
    warnings.simplefilter("always", ckptfast.CheckpointWarning)
    warnings.showwarning = lambda message, *_: journal.note("warned", text=str(message))
    _add_moments(journal)
    dist.init_process_group(
        plan.backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    try:
        _train(plan, journal)
    except Exception as error:
        journal.note("failed", kind=type(error).__name__, text=str(error))
        raise
    journal.note("finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
