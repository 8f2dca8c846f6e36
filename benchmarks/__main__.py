"""Runs ckptfast beside its peers, and compares the outcome with its targets."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from benchmarks import chart, machine, report, runner, workloads
from benchmarks.peers import DEFAULT_PEERS, PEERS
from benchmarks.settings import Settings


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if ckptfast or a whole suite failed. A missed target is a result, not a failure."""
    options = _parse(arguments)
    options.dir.mkdir(parents=True, exist_ok=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    description = machine.describe(options.dir, options.device)
    settings = Settings(
        folder=options.dir.resolve(),
        in_memory=description["file_system"] in ("tmpfs", "ramfs"),
        device=options.device,
        size=options.size,
        small_count=options.small_count,
        repeats=options.repeats,
        peers=options.peers,
    )
    results: dict[str, Any] = {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": description,
        "device": settings.device,
        "in_memory": settings.in_memory,
        "repeats": settings.repeats,
        "runs": [],
    }
    report.print_machine(results)
    for suite in options.suites:
        names = runner.workloads_of(suite, options.workloads)
        if not names:
            print(f"\n{suite}: skipped, as it needs {' or '.join(workloads.TRAINING_STATES)}.")
        for workload in names:
            print(f"Running {suite} {workload}".rstrip() + "...", file=sys.stderr, flush=True)
            results["runs"].append(runner.run_isolated(suite, workload, settings, options.timeout))
            options.json.write_text(json.dumps(results, indent=1) + "\n")
            report.print_run(results["runs"][-1])
    report.print_targets(results)
    if results["runs"]:
        print(f"Results: {options.json}")
    try:
        if chart.draw(results, options.json.with_suffix(".svg")):
            print(f"Chart: {options.json.with_suffix('.svg')}")
    except ModuleNotFoundError as error:
        print(f"No chart: {error.name} is not installed.")
    return int(any(map(_has_failed, results["runs"])))


def _has_failed(run: dict[str, Any]) -> bool:
    all_ours = run["suite"] == "threads"
    ours = [row for name, row in run["rows"].items() if all_ours or name.startswith("ckptfast")]
    return any(entry["error"] for entry in (run, *ours))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--dir", type=Path, default="build/benchmarks", help="a folder on the storage to measure")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the tensors live")
    add(
        "--workloads",
        type=_names(None),
        default="weights,train",
        help="comma-separated: weights, train, a Hugging Face model name, or, with no download, "
        "builtin-weights and builtin-train",
    )
    add(
        "--size",
        type=_positive(float),
        default=workloads.DEFAULT_SIZE,
        help="GB of each built-in workload (training builtin-weights takes 8 times as much "
        "memory); the limits are measured on half as much",
    )
    add(
        "--suites",
        type=_names(runner.SUITES),
        default=",".join(runner.SUITES),
        help="comma-separated",
    )
    add(
        "--peers",
        type=_names(PEERS),
        default=",".join(DEFAULT_PEERS),
        help="comma-separated, ckptfast's own rows included; there is also torch.save-defaults",
    )
    add("--repeats", type=_positive(int), default=3, help="interleaved rounds")
    add(
        "--small-count",
        type=_positive(int),
        default=workloads.SMALL_COUNT,
        help="tensors in the small suite",
    )
    add("--timeout", type=_positive(float), default=1800, help="seconds for a suite on a workload")
    add(
        "--json",
        type=Path,
        default="build/benchmarks/results.json",
        help="where the results go, after every suite; the chart goes beside them",
    )
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    return options


def _names(known: Collection[str] | None) -> Callable[[str], tuple[str, ...]]:
    def names(text: str) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in chosen:
            if known is not None and name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return chosen

    return names


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not convert(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return convert(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
