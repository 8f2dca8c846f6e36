"""Real faults: SIGKILL at random moments, and readers and writers that race on one path."""

from __future__ import annotations

import itertools
import mmap
import os
import random
import select
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ckptfast
from tests.reliability.harness.processes import Child
from tests.reliability.harness.scenarios import Scenario, scratch, version_of
from tests.reliability.harness.tally import Tally, require


def kill_while_saving(save: Callable[[int], None], version: int, rng: random.Random) -> int:
    """Fork a process that saves ever later versions, and kill it at a random moment of a save.

    Returns the last version whose save returned. The first always does, and is timed.
    """
    ours, theirs = os.pipe()

    def keep_saving() -> None:
        for later in itertools.count(version + 1):
            save(later)
            os.write(theirs, b".")

    began = time.monotonic()
    child = Child(keep_saving)
    os.close(theirs)
    try:
        if not select.select([ours], [], [], 60)[0] or not os.read(ours, 1):
            child.result(5)
        time.sleep(rng.uniform(0, time.monotonic() - began))
        child.kill()
        return version + 1 + len(os.read(ours, 1 << 16))
    finally:
        child.kill()
        os.close(ours)


def run(scenario: Scenario, parent: Path, count: int, seed: int = 0) -> Tally:
    """Kill one writer after another on the same path. Each inherits what the last one left."""
    tally, rng, version = Tally(), random.Random(seed), 0
    # One save's worth: two generations of shards and roots, the locks, a nonce and a folder.
    most = 2 * scenario.ranks + 5 if scenario.ranks else 2

    def kill(folder: Path) -> str:
        nonlocal version
        returned = kill_while_saving(partial(scenario.save, folder), version, rng)
        version = scenario.found(folder)
        require(version in (returned, returned + 1), f"saved {returned}, but found {version}")
        strays = scenario.stray_files(folder)
        require(len(strays) <= most, f"stray files pile up: {strays}")
        return "new" if version > returned else "old"

    with scratch(parent) as folder:
        for number in range(count):
            tally.add(f"kill {number}", partial(kill, folder))
        scenario.save(folder, version + 1)
        tally.violations += [f"never swept: {path}" for path in scenario.stray_files(folder)]
    return tally


def race(scenario: Scenario, parent: Path, saves: int, writers: int = 2, readers: int = 2) -> Tally:
    """Each writer saves ``saves`` times, while the readers load and verify without a pause."""
    finished = mmap.mmap(-1, 1)

    def write(folder: Path, writer: int) -> Tally:
        def save(version: int) -> str:
            scenario.save(folder, version)
            return "saves"

        tally = Tally()
        for version in range(2 + writer, 2 + writers * saves, writers):
            tally.add(f"save {version}", partial(save, version))
        return tally

    def read(path: Path) -> Tally:
        def load() -> str:
            version_of(ckptfast.load(path), scenario.size)
            problems = ckptfast.verify(path).problems
            require(not problems, f"a replacement was taken for damage: {problems}")
            return "reads"

        tally = Tally()
        while not (finished[0] and tally.cases):
            tally.add("read", load)
        return tally

    with scratch(parent) as folder:
        scenario.save(folder, 1)
        reading = [Child(partial(read, scenario.path(folder))) for _ in range(readers)]
        writing = [Child(partial(write, folder, writer)) for writer in range(writers)]
        tally = Tally()
        for child in writing:
            tally.merge(child.result(600))
        finished[0] = 1
        for child in reading:
            tally.merge(child.result())
        if (last := scenario.found(folder)) < 2 + writers * (saves - 1):
            tally.violations.append(f"version {last} is no writer's last")
        tally.violations += [f"never swept: {path}" for path in scenario.stray_files(folder)]
    return tally
