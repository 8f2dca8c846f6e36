"""Prints results as tables: ``python -m benchmarks.report RESULTS.json``."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks import targets
from benchmarks.tables import print_table, with_spread

_COLUMNS = {
    "save_s": "durable save, s",
    "cold_live_s": "cold into live, s",
    "warm_live_s": "warm into live, s",
    "cold_new_s": "cold into new, s",
    "warm_new_s": "warm into new, s",
    "size_percent": "size, %",
    "save_extra_mb": "save, extra MB",
    "live_extra_mb": "into live, extra MB",
    "first_stall_s": "first stall, s",
    "stall_s": "steady stall, s",
    "lost_s": "lost, s",
    "step_s": "usual step, s",
    "steps": "steps meanwhile",
    "s": "time, s",
    "cpu_s": "CPU time, s",
    "us": "CPU time for each tensor, µs",
    "written_mb": "written, MB",
    "save": "call to commit, s",
    "resume": "resume, s",
    "write_gbps": "durable write, GB/s",
    "read_gbps": "read, GB/s",
    "copy_gbps": "copy, GB/s",
    "hash_gbps": "hash, GB/s",
    "none_gbps": '"none", GB/s',
    "fast_gbps": '"fast", GB/s',
}


def summary(results: dict[str, Any]) -> str:
    machine = results["machine"]
    parts = [
        f"{machine['cpu']}, {machine['cores']} cores",
        machine["gpu"],
        machine["file_system"],
        f"torch {machine['versions']['torch']}",
    ]
    return ", ".join(filter(None, parts))


def print_machine(results: dict[str, Any]) -> None:
    print(f"{summary(results)}.\nMedians of {results['repeats']}, ± half the range.", flush=True)
    if not results["in_memory"] and not results["machine"]["cache_drops"]:
        print("Dropping the page cache could not be confirmed here: cold reads may be warm.")


def print_run(run: dict[str, Any], in_memory: bool) -> None:
    heading = ", ".join(filter(None, dict.fromkeys([run["suite"], run["workload"]])))
    print(f"\n## {heading} ({run['seconds']:.0f} s)", flush=True)
    if output := run.get("output"):
        print(f"\n`{run['description']}`\n{output.rstrip()}", flush=True)
    if run["error"]:
        print(f"\n{run['error']}", flush=True)
        return
    rows = run["rows"]
    metrics = [m for m in _COLUMNS if any(m in row["metrics"] for row in rows.values())]
    size = f"{run['raw_bytes'] / 1e6:,.0f} MB" if run["raw_bytes"] else ""
    if rows:
        print_table(
            ": ".join(filter(None, [size, run["description"]])),
            ["", *(_COLUMNS[metric] for metric in metrics)],
            [[name, *(_cell(row, metric) for metric in metrics)] for name, row in rows.items()],
        )
    errors = [f"{name}: {row['error']}" for name, row in rows.items() if row["error"]]
    for line in *errors, *run["notes"]:
        print(f"- {line}", flush=True)
    targets.print_targets("Targets", targets.evaluate(run, in_memory))


def print_misses(results: dict[str, Any]) -> None:
    misses = [
        dataclasses.replace(target, name=f"{run['suite']}: {target.name}")
        for run in results["runs"]
        for target in targets.evaluate(run, results["in_memory"])
        if target.bound is not None and target.verdict != "met"
    ]
    targets.print_targets("## Targets that were not met, apart from those of commands", misses)


def _cell(row: dict[str, Any], metric: str) -> str:
    if metric not in row["metrics"]:
        return str(row["error"] or "").partition(":")[0]
    figure = row["metrics"][metric]
    if metric.endswith("_extra_mb"):
        return f"{figure['max']:,.0f}"
    if metric == "size_percent":
        return f"{figure['median']:.1f}"
    return with_spread(figure["samples"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report")
    parser.add_argument("results", type=Path, help="the JSON of `python -m benchmarks`")
    results = json.loads(parser.parse_args().results.read_text())
    print_machine(results)
    for run in results["runs"]:
        print_run(run, results["in_memory"])
    print_misses(results)


if __name__ == "__main__":
    main()
