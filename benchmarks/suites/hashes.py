"""Hashing frozen weights where they are, and the stall of a LoRA save, which waits for that."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch

import ckptfast
from benchmarks.measure import Figures, interleave, timed
from benchmarks.settings import Outcome, Settings
from benchmarks.targets import Target
from benchmarks.tensors import wait_for_stream
from ckptfast.pipeline.hashing import hash_parts
from ckptfast.pipeline.table import Part
from ckptfast.runtime.progress import Meter
from tests.support.identical import check_identical

_LAYERS = 224
"""A 7B Llama has as many matrices, of 13 GB in all."""
_FROZEN_PER_TRAINED = 400
"""Adapters of rank 8 on all of them have about this share of the elements."""


def run(settings: Settings, workload: str) -> Outcome:
    device, count = settings.device, max(_FROZEN_PER_TRAINED, int(settings.size * 5e8 / _LAYERS))
    frozen = [torch.randn(count, dtype=torch.bfloat16, device=device) for _ in range(_LAYERS)]
    adapters = [
        torch.randn(count // _FROZEN_PER_TRAINED, device=device, requires_grad=True) for _ in frozen
    ]
    optimizer = torch.optim.AdamW(adapters)
    state = {"frozen": frozen, "adapters": adapters, "optimizer": optimizer}
    steps = itertools.count()

    def hashing(skip: int) -> Figures:
        parts = [Part(view := tensor[skip:], 0, view.nbytes) for tensor in frozen]
        wait_for_stream(device)
        seconds = timed(lambda: hash_parts(parts, "the benchmark", Meter(600)))
        return {"hash_gbps": sum(part.stop for part in parts) / seconds / 1e9}

    def stall() -> Figures:
        for adapter in adapters:
            adapter.grad = torch.randn_like(adapter)
        optimizer.step()
        optimizer.zero_grad()
        wait_for_stream(device)
        seconds = timed(lambda: ckpt.save(next(steps), state))
        seconds += timed(lambda: wait_for_stream(device))
        ckpt.wait()
        return {"stall_s": seconds}

    contestants: dict[str, Callable[[], Figures]] = {
        "ckptfast, hashing": partial(hashing, 0),
        "ckptfast, hashing at 2-byte alignment": partial(hashing, 1),
        "ckptfast, a later LoRA save": stall,
    }
    with ckptfast.Checkpointer(settings.folder / "run", incremental="reuse", keep_last=1) as ckpt:
        interleave(contestants, 2)  # The full save, and the one that finds what changes.
        rows = interleave(contestants, settings.repeats)
    loaded = ckptfast.load(settings.folder / "run", map_location="cpu")
    for saved, live in zip(loaded["frozen"] + loaded["adapters"], frozen + adapters, strict=True):
        check_identical({"tensor": saved}, {"tensor": live.cpu()})

    on_gpu, size = device != "cpu", sum(tensor.nbytes for tensor in frozen)
    speed = rows["ckptfast, hashing"].median("hash_gbps")
    seconds = rows["ckptfast, a later LoRA save"].median("stall_s")
    note = f"{size / 1e9:.3g} GB frozen"
    targets = [
        Target(
            "Hashing, from the call to the result", note, speed, 500 if on_gpu else None, " GB/s"
        ),
        Target(
            "The stall of a later LoRA save (`--size 13` is a 7B model)",
            note,
            seconds and seconds * 1e3,
            50 if on_gpu else None,
            " ms",
            at_most=True,
        ),
    ]
    return Outcome(rows, size, description="frozen bf16 weights with adapters", targets=targets)
