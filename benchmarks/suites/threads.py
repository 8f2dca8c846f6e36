"""How the save pipeline scales with threads when storage costs nothing."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks import workloads
from benchmarks.measure import Figures, interleave
from benchmarks.settings import CORES, Outcome, Settings

# The values of Element and Effort in csrc/codec/chunk.h.
_ELEMENTS = {torch.float16: 6, torch.bfloat16: 7, torch.float32: 8}
_EFFORTS = {"none": 0, "fast": 1}
_PASSES = 3


def run(settings: Settings, workload: str) -> Outcome:
    from ckptfast._native import time_null_save

    tensors = workloads.load(workload, size=settings.size, device=settings.device).values()
    dtype = max(tensors, key=lambda tensor: tensor.nbytes).dtype
    data = torch.cat([tensor.cpu().flatten() for tensor in tensors if tensor.dtype == dtype])

    def rates(threads: int) -> Figures:
        save = partial(time_null_save, data.data_ptr(), data.nbytes, _ELEMENTS.get(dtype, 0))
        seconds = {
            name: sum(save(effort, threads) for _ in range(_PASSES)) / _PASSES
            for name, effort in _EFFORTS.items()
        }
        return {f"{name}_gbps": data.nbytes / value / 1e9 for name, value in seconds.items()}

    counts = sorted({CORES, *(1 << power for power in range(CORES.bit_length()))})
    rows = interleave({f"x{n}": partial(rates, n) for n in counts}, settings.repeats)
    return Outcome(rows, data.nbytes, ["xN is N threads, from host memory to a null sink."])
