"""Runs each suite in a process of its own.

A first save is then really the first, and a crash, a hang or a GPU fault costs one table only.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks import commands, files, incremental_cases, local_tier, workloads
from benchmarks.isolation import Stopped, isolated
from benchmarks.settings import Outcome, Settings
from benchmarks.suites import (
    experts,
    footprint,
    hashes,
    large,
    limits,
    load_pretrained,
    loop,
    names,
    roundtrip,
    stall,
    tensor_count,
    threads,
)

SUITES: Mapping[str, Callable[[Settings, str], Outcome]] = {
    "limits": limits.run,
    "roundtrip": roundtrip.run,
    "load-pretrained": load_pretrained.run,
    "memory": footprint.run,
    "stall": stall.run,
    "excess": stall.run_excess,
    "loop": loop.run,
    "small": roundtrip.run_small,
    "threads": threads.run,
    "experts": experts.run_stall,
    "tensors": tensor_count.run,
    "resume": experts.run_resume,
    "names": names.run,
    "lora": incremental_cases.run_lora,
    "hashes": hashes.run,
    "local": local_tier.run_speed,
    "large": large.run,
}
DEFAULT = (
    *("roundtrip", "memory", "stall", "experts", "tensors", "resume", "names", "calls"),
    *("excess", "lora", "incremental", "deltas", "local", "local-stall", "node-copy", "large"),
)
ALL = tuple(dict.fromkeys([*DEFAULT, *SUITES, *commands.COMMANDS]))
ON_A_GPU = (
    *("limits", "roundtrip", "load-pretrained", "memory", "stall", "loop", "small", "threads"),
    *("hashes", "excess"),
)


def workloads_of(suite: str, chosen: Sequence[str]) -> list[str]:
    """Which of the chosen workloads a suite runs on."""
    if suite in commands.COMMANDS:
        return [""]
    prefix = "builtin-" * all(name.startswith("builtin-") for name in chosen)
    match suite:
        case "limits" | "load-pretrained" | "experts" | "tensors" | "resume" | "names" | "hashes":
            return [""]
        case "small":
            return ["small"]
        case "lora":
            return [f"{prefix}lora"]
        case "large":
            return [f"{prefix}weights"]
        case "stall" | "excess" | "loop" | "local":
            return [name for name in chosen if name in workloads.TRAINING_STATES]
    return list(chosen[:1] if suite == "threads" else chosen)


def run_isolated(suite: str, workload: str, settings: Settings, timeout: float) -> dict[str, Any]:
    """One entry of a report's ``runs``."""
    entry: dict[str, Any] = {
        "suite": suite,
        "workload": workload,
        "device": settings.device,
        "description": "",
        "raw_bytes": 0,
        "rows": {},
        "notes": [],
        "targets": [],
        "output": "",
        "error": None,
    }
    start = time.perf_counter()
    # These folders are made here, so that they go even if the process is killed.
    with files.scratch(settings.folder) as folder, files.scratch(settings.tmpfs) as tmpfs:
        settings = dataclasses.replace(settings, folder=folder, tmpfs=tmpfs)
        if suite in commands.COMMANDS:
            run = commands.run(suite, settings, timeout)
        else:
            produce = partial(_run, suite, workload, settings)
            run = isolated(produce, timeout, device=settings.device)
        try:
            for fields in run:
                entry |= fields
        except Stopped as error:
            entry["error"] = str(error)
    return entry | {"seconds": time.perf_counter() - start}


def _run(suite: str, workload: str, settings: Settings) -> Iterator[dict[str, Any]]:
    outcome = SUITES[suite](settings, workload)
    yield {
        "description": outcome.description or (workload and workloads.describe(workload)),
        "raw_bytes": outcome.raw_bytes,
        "rows": {name: result.to_json() for name, result in outcome.rows.items()},
        "notes": outcome.notes,
        "targets": [dataclasses.asdict(target) for target in outcome.targets],
    }
