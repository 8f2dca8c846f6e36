"""Runs each suite in a process of its own.

A first save is then really the first, and a crash, a hang or a GPU fault costs one table only.
"""

from __future__ import annotations

import dataclasses
import gc
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import files, workloads
from benchmarks.measure import Result, recording_failure
from benchmarks.settings import Outcome, Settings
from benchmarks.suites import footprint, limits, loop, roundtrip, stall, threads

SUITES: Mapping[str, Callable[[Settings, str], Outcome]] = {
    "limits": limits.run,
    "roundtrip": roundtrip.run,
    "memory": footprint.run,
    "stall": stall.run,
    "loop": loop.run,
    "small": roundtrip.run_small,
    "threads": threads.run,
}

_EXIT_SECONDS = 30


def workloads_of(suite: str, chosen: Sequence[str]) -> list[str]:
    """Which of the chosen workloads a suite runs on."""
    if suite == "limits":
        return [""]
    if suite == "small":
        return ["small"]
    if suite in ("stall", "loop"):
        return [name for name in chosen if name in workloads.TRAINING_STATES]
    return list(chosen[:1] if suite == "threads" else chosen)


def run_isolated(suite: str, workload: str, settings: Settings, timeout: float) -> dict[str, Any]:
    """One entry of a report's ``runs``."""
    context: Any = multiprocessing.get_context(
        "forkserver" if settings.device == "cpu" else "spawn"
    )
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.checkpoint"])
    receiver, sender = context.Pipe(duplex=False)
    entry = {
        "suite": suite,
        "workload": workload,
        "description": workloads.describe(workload) if workload else "",
        "raw_bytes": 0,
        "rows": {},
        "notes": [],
        "error": None,
    }
    start = time.perf_counter()
    with files.scratch(settings.folder) as folder, receiver:
        settings = dataclasses.replace(settings, folder=folder)
        process = context.Process(target=_run, args=(suite, workload, settings, sender))
        process.start()
        sender.close()
        try:
            if receiver.poll(timeout):
                entry.update(receiver.recv())
                process.join(_EXIT_SECONDS)
            else:
                entry["error"] = f"failed: no result after {timeout:g} s"
        except EOFError:
            process.join(_EXIT_SECONDS)
            entry["error"] = f"failed: its process ended with status {process.exitcode}"
        finally:
            process.kill()
            process.join()
    return entry | {"seconds": time.perf_counter() - start}


def _run(suite: str, workload: str, settings: Settings, sender: Connection) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.freeze()  # Or a collection that walks all of torch lands in some contestant's time.
    failure = Result()
    with recording_failure(suite, failure):
        outcome = SUITES[suite](settings, workload)
        rows = {name: result.to_json() for name, result in outcome.rows.items()}
        sender.send({"rows": rows, "raw_bytes": outcome.raw_bytes, "notes": outcome.notes})
    if failure.error is not None:
        sender.send({"error": failure.error})
