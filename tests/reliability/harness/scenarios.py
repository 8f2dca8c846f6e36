"""The ways to save that are put under faults. Each writes numbered versions of one state."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch._C._distributed_c10d import HashStore

import ckptfast
from ckptfast.format.names import ROOT_NAME, intent_name, step_name, step_of
from ckptfast.runs.listing import read_run
from ckptfast.storage import locate
from tests.reliability.harness.tally import require
from tests.support.increments import links, nudge, weights
from tests.support.reference_reader import shard_paths
from tests.support.threaded_ranks import ThreadGroup

Errors = list[BaseException | None]


@functools.cache
def _noise(size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(size)
    return torch.randint(256, (size,), generator=generator, dtype=torch.uint8)


def whole_state(version: int, size: int) -> dict[str, torch.Tensor]:
    """Every tensor differs between versions, so that a mixture of two cannot pass for either."""
    return {
        "version": torch.tensor(version),
        "noise": _noise(size) + version % 251,
        "plain": torch.full((4, 8192), version, dtype=torch.int32),
    }


def lasting_state(version: int) -> dict[str, torch.Tensor]:
    """Version 1 needs the shards of version 0. Later ones need those of 1, and let 0 go."""
    drifting = weights(8192, 0)
    nudge(drifting, version)
    early, late = min(version, 1), version * (version > 1)
    return {"early": _noise(3000) + early, "late": _noise(3001) + late, "drifting": drifting}


def version_of(state: dict[str, torch.Tensor], size: int, incremental: bool = False) -> int:
    version = int(state["version"])
    expected = whole_state(version, size) | (lasting_state(version) if incremental else {})
    same = state.keys() == expected.keys() and all(state[k].equal(expected[k]) for k in expected)
    require(same, f"version {version} came back with other values")
    return version


def on_ranks(count: int, call: Callable[[Any], object], store: Any = None) -> Errors:
    """What ``call(group)`` raised on each rank, played by a thread. With 0, there is no group."""
    store = store or HashStore()
    groups: list[Any] = [ThreadGroup(store, rank, count) for rank in range(count)]
    with ThreadPoolExecutor(max(count, 1)) as pool:
        return [task.exception() for task in [pool.submit(call, g) for g in groups or [None]]]


@dataclass(frozen=True)
class Scenario:
    call: Literal["save", "save_async", "Checkpointer"] = "save"
    ranks: int = 0
    """0 for a single file."""
    size: int = 20_000
    first: bool = False
    """Whether the save under test is the first, and has to make its folders."""
    io: Literal["buffered", "direct"] = "buffered"
    bases: Literal["linked", "referenced"] | None = None
    """Makes a Checkpointer incremental, on storage with hard links or without."""
    keep_last: int | None = 1

    def __str__(self) -> str:
        ranks = f", {self.ranks} rank{'s' * (self.ranks > 1)}" if self.ranks else ""
        bases = f", {self.bases} bases" if self.bases else ""
        return f"{'first ' * self.first}{self.call}{ranks}{bases}"

    def path(self, folder: Path) -> Path:
        return folder / "runs" / ("a" if self.call == "Checkpointer" else "last.ckpt")

    def state(self, version: int, group: Any) -> dict[str, Any]:
        state: dict[str, Any] = whole_state(version, self.size)
        state |= lasting_state(version) if self.bases else {}
        if group is not None:
            rows = 4 // group.size()
            top = rows * group.rank()
            state["plain"] = ckptfast.Sharded(state["plain"][top : top + rows], (4, 8192), (top, 0))
        return state

    def attempt(self, folder: Path, version: int, timeout: float = 30) -> Errors:
        """Save a version, and return what each rank raised."""
        os.environ["CKPTFAST_IO"] = self.io
        if self.bases and version == 1:
            self.save(folder, 0)

        def save(group: Any) -> None:
            state, path = self.state(version, group), self.path(folder)
            options: dict[str, Any] = {"group": group, "compression": "fast", "timeout": timeout}
            if self.call == "Checkpointer":
                options |= {"incremental": "delta", "full_every": 2} if self.bases else {}
                with ckptfast.Checkpointer(path, keep_last=self.keep_last, **options) as run:
                    if self.bases:
                        run.resume(self.state(0, group))
                    # A process has one background thread, which ranks cannot share.
                    run.save(version, state, blocking=group is not None)
            elif self.call == "save_async":
                ckptfast.save_async(state, path, **options).result()
            else:
                ckptfast.save(state, path, **options)

        with links(self.bases != "referenced"):
            return on_ranks(self.ranks, save)

    def save(self, folder: Path, version: int) -> None:
        for error in filter(None, self.attempt(folder, version)):
            raise error

    def load(self, folder: Path, timeout: float = 30) -> int:
        state = ckptfast.load(self.path(folder), timeout=timeout)
        return version_of(state, self.size, bool(self.bases))

    def found(self, folder: Path) -> int:
        """The version that a restart gets, or 0. It raises if any checkpoint is not whole."""
        path = self.path(folder)
        is_run = self.call == "Checkpointer"
        problems = read_run(locate(path)).describe_problems() if is_run else []
        require(not problems, f"a restart finds {problems}")
        try:
            version = self.load(folder)
        except ckptfast.CheckpointNotFoundError:
            return 0
        steps = ckptfast.Checkpointer(path).steps() if self.call == "Checkpointer" else None
        for place in [path] if steps is None else [path / step_name(step) for step in steps]:
            problems = ckptfast.verify(place).problems
            require(not problems, f"{place.name} is not whole: {problems}")
        return version

    def stray_files(self, folder: Path) -> list[Path]:
        """The files, and the folders of a run, that are no part of the latest checkpoint."""
        latest = Path(ckptfast.inspect(self.path(folder)).path)
        ours = {latest, *latest.parents}
        if self.ranks or self.bases:
            ours |= {latest / ROOT_NAME, *shard_paths(latest)}
            for owner in {shard.parent for shard in shard_paths(latest)} - {latest}:
                ours |= {owner, owner.with_name(intent_name(step_of(owner.name) or 0))}
        return sorted(path.relative_to(folder) for path in set(folder.rglob("*")) - ours)

    def check_recovered(self, folder: Path, version: int) -> None:
        """The save that followed a fault must be there, and nothing else."""
        require(self.found(folder) == version, "the next save was lost")
        strays = self.stray_files(folder)
        require(not strays, f"the next save left {strays}")


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="ckptfast-", dir=parent)).resolve()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
