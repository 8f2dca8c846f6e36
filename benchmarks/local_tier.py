"""A local tier on tmpfs: saves, resumes, stalls and memory, each figure beside its target.

Run it with ``python -m benchmarks.local_tier``. Memory counts all that the tmpfs gains meanwhile,
so nothing else should write to it.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import queue
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ckptfast
from benchmarks import files, workloads
from benchmarks.measure import Figures, Result, interleave, timed
from benchmarks.memory import PeakMemory
from benchmarks.peers import PEERS
from benchmarks.settings import TMPFS, Outcome, Settings
from benchmarks.tables import with_spread
from benchmarks.targets import Target, print_targets, time_ratio
from benchmarks.tensors import copy_into, host_buffers
from benchmarks.throttle import throttled
from benchmarks.training import State
from ckptfast.pipeline import resources
from tests.support.identical import check_identical

COPY, OURS, LM, DCP = "a plain copy", "ckptfast", "lm-resiliency", "torch.distributed.checkpoint"
_NEVER = 10**9
_MOVE = 32 << 20
_WARM_UP = 4
"""Saves that may need new pages: two checkpoints, the one that a copy holds, and one to spare."""


@dataclass(frozen=True)
class Bench:
    state: State
    blank: State
    """Live tensors for a resume to fill."""
    memory: Path
    disk: Path
    repeats: int

    def train(self) -> None:
        """Change every tensor, so that no earlier save can pass for the last."""
        for tensor in self.state.values():
            tensor.view(-1)[:1] += 1

    def round_trip(self, save: Callable[[], object], resume: Callable[[], object]) -> Figures:
        self.train()
        figures = {"save": timed(save), "resume": timed(resume)}
        check_identical(self.blank, self.state)
        return figures


class Tier:
    """A `Checkpointer` whose saves can be followed to their local commits."""

    def __init__(self, bench: Bench, directory: str, local: Path, durable_every: int) -> None:
        self._bench, self._steps = bench, itertools.count()
        self._commits: queue.SimpleQueue[ckptfast.SaveResult] = queue.SimpleQueue()
        self.copies = 0
        self.checkpointer = ckptfast.Checkpointer(
            directory, local=local, durable_every=durable_every, keep_last=1, on_commit=self._note
        )

    def _note(self, result: ckptfast.SaveResult) -> None:
        if result.durable:
            self.copies += 1
        else:
            self._commits.put(result)

    def save(self) -> float:
        """Returns the stall, once the save is committed locally."""
        stall = timed(lambda: self.checkpointer.save(next(self._steps), self._bench.state))
        self._commits.get(timeout=600)
        return stall


def plain_copy(bench: Bench, stack: ExitStack) -> Callable[[], Figures]:
    """The quicker of torch's parallel copy, which a busy machine slows badly, and `memmove`."""
    sizes = [-(-tensor.nbytes // 64) * 64 for tensor in bench.state.values()]
    path = stack.enter_context(files.scratch(bench.memory)) / "mapped"
    mapped = torch.from_file(str(path), shared=True, size=sum(sizes), dtype=torch.uint8)
    places = {
        key: place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (key, tensor), place in zip(bench.state.items(), mapped.split(sizes), strict=True)
    }
    mapped.zero_()

    pool = stack.enter_context(ThreadPoolExecutor(resources.cores()))
    moves = [
        (places[key].data_ptr() + at, tensor.data_ptr() + at, min(_MOVE, tensor.nbytes - at))
        for key, tensor in bench.state.items()
        for at in range(0, tensor.nbytes, _MOVE)
    ]

    def copy() -> Figures:
        by_torch = timed(lambda: copy_into(places, bench.state))
        by_memmove = timed(lambda: list(pool.map(lambda move: ctypes.memmove(*move), moves)))
        return dict.fromkeys(["save", "resume"], min(by_torch, by_memmove))

    return copy


def ours(bench: Bench, stack: ExitStack) -> Callable[[], Figures]:
    directory, local = (stack.enter_context(files.scratch(p)) for p in (bench.disk, bench.memory))
    tier = Tier(bench, str(directory), local, _NEVER)
    stack.enter_context(tier.checkpointer)
    for _ in range(_WARM_UP):
        tier.save()

    def round_trip() -> Figures:
        figures = bench.round_trip(tier.save, lambda: tier.checkpointer.resume(bench.blank))
        tier.checkpointer.wait()  # A resume starts a copy, which must not slow the next library.
        return figures

    return round_trip


def lm_resiliency(bench: Bench, stack: ExitStack) -> Callable[[], Figures]:
    """One process with no process group, so it opens no socket."""
    from lm_resiliency.checkpointing import InMemoryCheckpointManager, InMemoryCkptConfig

    folder, steps = stack.enter_context(files.scratch(bench.memory)), itertools.count(1)

    def manager() -> Any:
        config = InMemoryCkptConfig(
            disk_folder=str(folder),
            disk_flush_interval=0,
            run_id="benchmark",
            verify_integrity=True,
            pin_memory=False,
        )
        return closing(InMemoryCheckpointManager(config))

    saver = stack.enter_context(manager())

    def capture(step: int) -> None:
        saver.save(bench.state, step)
        saver.maybe_wait()

    def save() -> None:
        capture(step := next(steps))
        saver.persist_verified_boundary(step)  # Only this adds checksums, and outlives the process.

    def resume() -> None:
        with manager() as restarted:
            copy_into(bench.blank, restarted.load()[0])

    def round_trip() -> Figures:
        figures = bench.round_trip(save, resume)
        for step in list(folder.rglob("step-*")):
            shutil.rmtree(step)
        return {**figures, "capture": timed(lambda: capture(next(steps)))}

    for _ in range(2):  # It has two buffers to map.
        capture(next(steps))
    return round_trip


def dcp(bench: Bench, stack: ExitStack) -> Callable[[], Figures]:
    def round_trip() -> Figures:
        with files.scratch(bench.memory) as folder:
            peer, path = PEERS["dcp"], folder / "checkpoint"
            assert peer.restore is not None
            restore = peer.restore
            return bench.round_trip(
                lambda: peer.save(bench.state, path), lambda: restore(bench.blank, path)
            )

    return round_trip


def speed(bench: Bench) -> dict[str, Result]:
    makers = {COPY: plain_copy, OURS: ours, LM: lm_resiliency, DCP: dcp}
    with ExitStack() as stack:
        made: dict[str, Callable[[], Figures]] = {}

        def run(name: str) -> Figures:
            if name not in made:
                made[name] = makers[name](bench, stack)
            return made[name]()

        return interleave({name: partial(run, name) for name in makers}, bench.repeats)


def speed_targets(results: dict[str, Result]) -> Iterator[Target]:
    for what, label, bound in ("save", "From the call to a commit", 3), ("resume", "Resume", 2.5):
        yield time_ratio(f"{label}: time over a plain copy", results, OURS, COPY, bound, True, what)
        for peer in LM, DCP:
            lead = 1 if what == "save" else None
            yield time_ratio(f"Its speed over {peer}", results, peer, OURS, lead, metric=what)
        if what == "save" and (capture := results[LM].samples.get("capture")):
            name = f"Its time over {LM}'s unchecked copy within the process"
            seconds = results[OURS].median(what)
            ratio = seconds and seconds / statistics.median(capture)
            yield Target(name, f"{with_spread(capture)} s", ratio, None)


def run_speed(settings: Settings, workload: str) -> Outcome:
    """The rows of `--only speed`, as a suite."""
    state = workloads.load(workload, size=settings.size)
    torch.set_num_threads(resources.cores())
    bench = Bench(state, host_buffers(state), settings.tmpfs, settings.folder, settings.repeats)
    rows = speed(bench)
    return Outcome(rows, workloads.nbytes(state), targets=list(speed_targets(rows)))


def run_beside(bench: Bench, rate: float | None, pause: float) -> tuple[list[float], PeakMemory]:
    """The stalls in steady state, while every save is due to be copied at `rate`.

    They cover the end of one copy, and the saves that follow it.
    """
    with (
        files.scratch(bench.disk) as directory,
        files.scratch(bench.memory) as local,
        throttled(directory, rate) as store,
    ):
        tier, stalls, since_a_copy = Tier(bench, store.url, local, 1), list[float](), 0
        with PeakMemory(bench.memory) as memory, tier.checkpointer:
            try:
                while len(stalls) < _WARM_UP + bench.repeats or since_a_copy < _WARM_UP:
                    bench.train()
                    stalls.append(tier.save())
                    since_a_copy += tier.copies > 0
                    time.sleep(pause)
            finally:
                store.rate = None
        ckptfast.restore(bench.blank, directory)
        check_identical(bench.blank, bench.state)
    return stalls[_WARM_UP:], memory


def stalls_and_memory(bench: Bench, rate: float, pause: float) -> Iterator[Target]:
    quick, first = run_beside(bench, None, pause)
    slow, second = run_beside(bench, rate, pause)
    limit = f"{rate / 1e6:g} MB/s"
    detail = "; ".join(
        f"{name} {statistics.median(stalls):.3g} s, at worst {max(stalls):.3g} s of {len(stalls)}"
        for name, stalls in [("limited", slow), ("not", quick)]
    )
    ratio = statistics.median(slow) / statistics.median(quick)
    yield Target(f"Stall with `directory` at {limit}, over no limit", detail, ratio, 1.1, "x", True)
    size = workloads.nbytes(bench.state)
    for name, memory in ("no limit", first), (limit, second):
        extra = memory.base + memory.extra - first.base  # With the buffers kept from the first run.
        name = f"Peak memory over the state, with {name}"
        yield Target(name, f"{extra / 1e6:,.0f} MB", extra / size, 3, at_most=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "stall"], help="the stall comes with memory")
    parser.add_argument("--workload", default="train")
    parser.add_argument("--size", type=float, default=1.0, help="GB, for built-in workloads")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--rate", type=float, default=20, help="MB/s of the slow directory")
    parser.add_argument("--pause", type=float, default=2, help="seconds between saves")
    parser.add_argument("--local", type=Path, default=TMPFS, help="a folder on tmpfs")
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args(argv)

    state = workloads.load(args.workload, size=args.size)
    bench = Bench(state, host_buffers(state), args.local, args.dir, args.repeats)
    torch.set_num_threads(resources.cores())
    later, targets = [], []
    if args.only != "speed":  # First, while ckptfast has no buffers yet.
        later = list(stalls_and_memory(bench, args.rate * 1e6, args.pause))
    if args.only != "stall":
        targets = list(speed_targets(speed(bench)))
    targets += later
    size = f"{workloads.nbytes(state) / 1e6:,.0f} MB, {resources.cores()} cores"
    print_targets(f"{workloads.describe(args.workload)}: {size}", targets)
    return int(any(t.measured is None and "not installed" not in t.workload for t in targets))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the tmpfs is emptied too
    raise SystemExit(main())
