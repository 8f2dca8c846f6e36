"""Many saves beside a DataLoader that forks, with counts of what the process holds."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore
from torch.utils.data import DataLoader, TensorDataset

import ckptfast
from tests.reliability.harness.processes import status_bytes
from tests.reliability.harness.scenarios import Scenario, scratch, version_of
from tests.reliability.harness.tally import require
from tests.support.threaded_ranks import ThreadGroup

Counts = dict[str, int]

_SCENARIO = Scenario()


def _batches(per_epoch: int) -> Iterator[Any]:
    """Each epoch forks a new worker, often while a save is in flight."""
    data = TensorDataset(torch.arange(per_epoch))
    loader = DataLoader(data, num_workers=1, collate_fn=len, multiprocessing_context="fork")
    while True:
        yield from loader


def run(parent: Path, saves: int, ranks: int = 0) -> tuple[Counts, Counts]:
    """Return the counts after the first fifth of the saves, and at the end.

    Without ranks, ``save``, ``save_async`` and a ``Checkpointer`` take turns. Ranks are threads,
    each with its own connection to a TCPStore.
    """
    with scratch(parent) as folder, ExitStack() as stack:
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        clients = [TCPStore("127.0.0.1", store.port) for _ in range(ranks)]
        groups: list[Any] = [ThreadGroup(client, n, ranks) for n, client in enumerate(clients)]
        groups = groups or [None]
        runs = [ckptfast.Checkpointer(folder / "run", keep_last=2, group=g) for g in groups]
        pool = stack.enter_context(ThreadPoolExecutor(len(groups)))
        for run in runs:
            stack.enter_context(run)

        def save(step: int, rank: int) -> None:
            group, state = groups[rank], _SCENARIO.state(step, groups[rank])
            if step % 3 == 0:
                runs[rank].save(step, state, blocking=bool(ranks))
            elif step % 3 == 1 and not ranks:
                ckptfast.save_async(state, folder / "last.ckpt")
            else:
                ckptfast.save(state, folder / "last.ckpt", group=group)

        def advance(steps: range) -> Counts:
            batches = _batches(per_epoch=min(100, saves // 5))
            for step, _ in zip(steps, batches, strict=False):
                list(pool.map(save, itertools.repeat(step), range(len(groups))))
            del batches
            for run in runs:
                run.wait()
            last = max(step for step in steps if step % 3)
            found = version_of(ckptfast.load(folder / "last.ckpt"), _SCENARIO.size)
            require(found == last, f"saved {last}, but found {found}")
            return _count_resources(folder, store.num_keys)

        return advance(range(saves // 5)), advance(range(saves // 5, saves))


def _count_resources(folder: Path, keys: Callable[[], int]) -> Counts:
    """The least of a few looks, since threads and connections take a moment to end."""
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names alive, and is slow to fill.
    looks = []
    for _ in range(10):
        time.sleep(0.05)
        looks.append(
            {
                "descriptors": len(os.listdir("/proc/self/fd")),
                "threads": len(os.listdir("/proc/self/task")),
                "store keys": keys(),
                "files": len(list(folder.rglob("*"))),
                "Python objects": sys.getallocatedblocks(),
                "KiB resident": status_bytes("RssAnon") >> 10,
            }
        )
    return {name: min(look[name] for look in looks) for name in looks[0]}


def growth(before: Counts, after: Counts) -> list[str]:
    """What has grown by more than allocators and caches account for."""
    slack = {"Python objects": 2000, "KiB resident": 16 << 10}
    return [name for name in before if after[name] > before[name] + slack.get(name, 0)]
