"""Prints results as tables: ``python -m benchmarks.report RESULTS.json``."""

from __future__ import annotations

import argparse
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
    "write_gbps": "durable write, GB/s",
    "read_gbps": "read, GB/s",
    "copy_gbps": "copy, GB/s",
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


def print_run(run: dict[str, Any]) -> None:
    title = run["suite"]
    if run["workload"] not in ("", title):
        title += f", {run['workload']}"
    if run["description"]:
        title += f": {run['description']}"
    if run["error"]:
        print(f"\n{title}\n\n{run['error']}\n", flush=True)
        return
    rows = run["rows"]
    metrics = [m for m in _COLUMNS if any(m in row["metrics"] for row in rows.values())]
    print_table(
        f"{title} ({run['raw_bytes'] / 1e6:,.0f} MB)",
        ["", *(_COLUMNS[metric] for metric in metrics)],
        [[name, *(_cell(row, metric) for metric in metrics)] for name, row in rows.items()],
    )
    errors = [f"{name}: {row['error']}" for name, row in rows.items() if row["error"]]
    print(*errors, *run["notes"], sep="\n", flush=True)


def print_targets(results: dict[str, Any]) -> None:
    rows = [
        [target.name, target.workload, target.shown, target.goal, target.verdict]
        for target in targets.evaluate(results)
    ]
    if rows:
        print_table("Targets", ["", "workload", "measured", "target", "verdict"], rows)


def _cell(row: dict[str, Any], metric: str) -> str:
    if row["error"]:
        return str(row["error"].partition(":")[0])
    if metric not in row["metrics"]:
        return ""
    figure = row["metrics"][metric]
    if metric.endswith("_mb"):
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
        print_run(run)
    print_targets(results)


if __name__ == "__main__":
    main()
