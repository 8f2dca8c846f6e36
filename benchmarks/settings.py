"""What a suite is given, and what it hands back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import Result

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    in_memory: bool
    """Whether `folder` is on tmpfs, where no read is cold."""
    device: str
    size: float
    small_count: int
    repeats: int
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    rows: dict[str, Result]
    raw_bytes: int
    notes: list[str] = field(default_factory=list)
