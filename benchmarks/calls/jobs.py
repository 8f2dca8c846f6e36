"""Times the save and the resume of a framework's training job, with ckptfast and without."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Protocol

from benchmarks import files
from benchmarks.calls.trial import OURS, Clock, Sides


class Job(Protocol):
    """Saves and resumes in the way that `name` says. A resume checks what it has restored."""

    def save(self, name: str, clock: Clock, folder: Path) -> None: ...

    def resume(self, name: str, clock: Clock, folder: Path) -> None: ...


def saving(job: Job, peer: str) -> Sides:
    def side(name: str, clock: Clock, folder: Path) -> None:
        job.save(name, clock, folder)
        job.resume(name, Clock(), folder)

    return {name: partial(side, name) for name in (OURS, peer)}


def resuming(job: Job, peer: str, folder: Path) -> Sides:
    for name in OURS, peer:
        job.save(name, Clock(), folder / name)
    files.fill_cache(folder)

    def side(name: str, clock: Clock, _: Path) -> None:
        job.resume(name, clock, folder / name)

    return {name: partial(side, name) for name in (OURS, peer)}
