"""Writes the runs in tests/golden/0.2.0/killed: `python golden_killed_runs.py FOLDER`.

It imports nothing but the public API, so that the Python of a release can run it. Each job saves
steps 0 to 2 and is then killed. With a local tier, only step 0 has reached the directory.
"""

import errno
import hashlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import ckptfast


class Run(NamedTuple):
    incremental: str | None
    ranks: int = 1
    has_links: bool = True
    has_local: bool = False
    has_directory: bool = True

    def checkpointer(self, folder, rank=0, **options):
        return ckptfast.Checkpointer(
            folder / "run" if self.has_directory else None,
            local=folder / f"node-{rank}" if self.has_local else None,
            durable_every=100 if self.has_local and self.has_directory else 1,
            incremental=self.incremental,
            **options,
        )


RUNS = {
    "reuse-links": Run("reuse", ranks=2),
    "reuse-references": Run("reuse", has_links=False),
    "delta-links": Run("delta"),
    "delta-references": Run("delta", ranks=2, has_links=False),
    "local-files": Run(None, has_local=True),
    "local-delta": Run("delta", has_local=True),
    "local-two-nodes": Run("reuse", ranks=2, has_local=True),
    "local-alone": Run("reuse", has_local=True, has_directory=False),
}


def _noise(name):
    return torch.frombuffer(
        bytearray(hashlib.shake_128(name.encode()).digest(4200)), dtype=torch.int16
    )


def state_at(step):
    """One tensor is frozen, and one changes a little. The log is stored as a column table."""
    bits = _noise("nudged") & 0x3FFF
    bits[: 10 * step] += 1
    log = [{"n": n % (step + 2)} for n in range(1000)]
    return {"frozen": _noise("frozen"), "nudged": bits.view(torch.bfloat16), "log": log}


def _refuse_link(*_):
    raise OSError(errno.EPERM, "no hard links here")


def _job(run, folder, rank, store_file):
    if run.ranks > 1:
        dist.init_process_group("gloo", f"file://{store_file}", world_size=run.ranks, rank=rank)
    if not run.has_links:
        os.link = _refuse_link
    ckpt = run.checkpointer(folder, rank, keep_last=2)
    for step in range(3):
        ckpt.save(step, state_at(step), blocking=step == 0)
    ckpt.steps()  # It waits for the commit, and asks for no copy.
    if run.ranks > 1:
        dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name, run in RUNS.items():
        if not (folder := Path(sys.argv[1], name)).exists():
            with tempfile.TemporaryDirectory() as scratch:
                jobs = [
                    multiprocessing.Process(target=_job, args=(run, folder, rank, f"{scratch}/s"))
                    for rank in range(run.ranks)
                ]
                for job in jobs:
                    job.start()
                for job in jobs:
                    job.join()
