"""Writes a golden run with a local tier: `python -m tests.support.golden_tiers FOLDER`.

Two nodes, with two copies, were killed after step 3. Only step 2 had reached the run's folder.
"""

import sys
from pathlib import Path

import torch.distributed as dist

import ckptfast
from tests.support.golden_runs import state_at
from tests.support.ranks import Ranks
from tests.support.tiers import kill


def write(folder):
    local = folder / f"node-{dist.get_rank()}"
    ckpt = ckptfast.Checkpointer(folder / "run", local=local, durable_every=2, local_copies=2)
    for step in 1, 2, 3:
        ckpt.save(step, state_at(step))
        ckpt.steps()
    kill(ckpt)


if __name__ == "__main__":
    from tests.support import golden_tiers

    with Ranks(2) as ranks:
        ranks.run(golden_tiers.write, Path(sys.argv[1], "tiers"))
