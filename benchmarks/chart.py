"""Draws results: ``python -m benchmarks.chart RESULTS.json CHART.svg``."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.report import summary

_PANELS = {
    "save_s": "Durable save, seconds",
    "cold_live_s": "Cold load, seconds",
    "warm_live_s": "Warm load, seconds",
    "size_percent": "Size, % of raw",
}
_OURS, _THEIRS, _INK = "#0b6bcb", "#a9b2bc", "#24292f"


def draw(results: dict[str, Any], path: Path) -> bool:
    """A row of panels for each workload, ckptfast at its defaults. False if there is no row."""
    runs = [run for run in results["runs"] if run["suite"] == "roundtrip" and _bars(run)]
    if not runs:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    metrics = [m for m in _PANELS if m in next(iter(_bars(runs[0]).values()))]
    heights = [1.0 + 0.26 * len(_bars(run)) for run in runs]
    with matplotlib.rc_context({"font.size": 10, "text.color": _INK, "svg.hashsalt": "ckptfast"}):
        figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained", facecolor="white")
        rows = figure.subfigures(len(runs), 1, squeeze=False, height_ratios=heights)[:, 0]
        for row, run in zip(rows, runs, strict=True):
            title = f"{run['raw_bytes'] / 1e6:,.0f} MB: {run['description']}"
            row.suptitle(title, x=0.01, ha="left", fontsize=10.5, fontweight="bold")
            panels = row.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
            for axes, metric in zip(panels, metrics, strict=True):
                _panel(axes, _bars(run), metric)
            panels[0].invert_yaxis()
        figure.supxlabel(
            f"Shorter is better. Medians of {results['repeats']}; lines span the range. "
            f"Loads fill live tensors.\n{summary(results)}",
            fontsize=9,
        )
        figure.savefig(path, metadata={"Date": None})
    return True


def _bars(run: dict[str, Any]) -> dict[str, Any]:
    return {
        name: row["metrics"]
        for name, row in run["rows"].items()
        if row["metrics"] and not name.startswith("ckptfast-")
    }


def _panel(axes: Any, bars: dict[str, Any], metric: str) -> None:
    longest = max(figures[metric]["max"] for figures in bars.values())
    for place, (name, figures) in enumerate(bars.items()):
        median, low, high = (figures[metric][key] for key in ("median", "min", "max"))
        axes.barh(place, median, height=0.7, color=_OURS if name == "ckptfast" else _THEIRS)
        axes.plot([low, high], [place, place], color=_INK, linewidth=0.8)
        axes.text(
            high + 0.03 * longest,
            place,
            f"{median:.0f}" if metric == "size_percent" else f"{median:#.3g}",
            va="center",
            fontweight="bold" if name == "ckptfast" else "normal",
        )
    axes.set_title(_PANELS[metric], loc="left", fontsize=10)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set(xticks=[], xlim=(0, 1.35 * longest))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart")
    parser.add_argument("results", type=Path, help="the JSON of `python -m benchmarks`")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    if not draw(json.loads(options.results.read_text()), options.chart):
        parser.error(f"{options.results} holds no figures of the roundtrip suite")


if __name__ == "__main__":
    main()
