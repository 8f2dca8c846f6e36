"""The golden incremental runs. `python -m tests.support.golden_increments FOLDER` writes them.

"reuse" has linked bases, which a checkout turns into copies. "delta" has two ranks and referenced
bases, some in a pruned step.
"""

import sys
from contextlib import closing
from pathlib import Path

import torch

from tests.support.golden import bell
from tests.support.increments import links
from tests.support.threaded_ranks import ThreadedCheckpointer

KEPT = [1, 2]


def state_at(step):
    """Step 2 adds a delta to one chain, and reuses the delta of another."""
    state = {"frozen": bell(300, "frozen").half(), "new": bell(20, str(step)).float()}
    for name, dtype, changes in [
        ("bfloat16", torch.bfloat16, step),
        ("float16", torch.float16, min(step, 1)),
        ("float32", torch.float32, step),
    ]:
        state[name] = bell(4100 // dtype.itemsize, name).to(dtype)
        bits = state[name].view(torch.int32 if dtype.itemsize == 4 else torch.int16)
        for change in range(changes):
            bits += (bell(len(bits), f"{name} {change}") * 32).to(bits.dtype)
    for name, pace in ("sparse", 2**-15), ("classes", 2**-9):
        moves = sum(bell(4100, f"{name} {change}") for change in range(step))
        state[name] = (bell(4100, name) + pace * moves).bfloat16()
    return state


def write_run(folder, mode, ranks, linked):
    run = ThreadedCheckpointer(folder, ranks, incremental=mode, keep_last=len(KEPT))
    with links(linked), closing(run):
        for step in range(KEPT[-1] + 1):
            run.save(step, state_at(step), blocking=True)


if __name__ == "__main__":
    for mode, ranks, linked in ("reuse", 1, True), ("delta", 2, False):
        if not (folder := Path(sys.argv[1], mode)).exists():
            write_run(folder, mode, ranks, linked)
