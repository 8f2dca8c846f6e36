"""What a suite is given, and what it hands back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import Result
from benchmarks.targets import Target

CORES = len(os.sched_getaffinity(0))
TMPFS = Path("/dev/shm")


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    in_memory: bool
    """Whether `folder` is on tmpfs, where no read is cold."""
    device: str
    size: float
    large_size: float
    small_count: int
    repeats: int
    peers: tuple[str, ...]
    tmpfs: Path = TMPFS


@dataclass(frozen=True)
class Outcome:
    rows: dict[str, Result]
    raw_bytes: int
    notes: list[str] = field(default_factory=list)
    description: str = ""
    """What was measured, if the workload's own description does not say."""
    targets: list[Target] = field(default_factory=list)
    """Those that `targets.evaluate` does not work out from the rows."""
