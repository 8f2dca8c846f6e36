"""Draws results: ``python -m benchmarks.chart RESULTS.json CHART.svg``."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.report import summary

_PANELS = {
    "roundtrip": {
        "save_s": "Durable save, seconds",
        "cold_live_s": "Cold load, seconds",
        "warm_live_s": "Warm load, seconds",
        "size_percent": "Size, % of raw",
    },
    "lora": {"s": "Durable save, seconds", "written_mb": "Written, MB"},
    "local": {"save": "Save, seconds", "resume": "Resume, seconds"},
}
_TITLES = {"lora": "incremental saves of a LoRA run", "local": "local saves, to tmpfs"}
_SHORT_NAMES = {"torch.distributed.checkpoint": "dcp"}
_OURS, _THEIRS, _INK = "#0b6bcb", "#a9b2bc", "#24292f"


def draw(results: dict[str, Any], path: Path) -> bool:
    """A row of panels for each workload, ckptfast at its defaults. False if there is no row."""
    runs = [run for run in results["runs"] if _panels(run)]
    rows = [[run] for run in runs if run["suite"] == "roundtrip"]
    if others := [run for run in runs if run["suite"] != "roundtrip"]:
        rows.append(others)
    if not rows:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    heights = [1.0 + 0.26 * max(len(_bars(run)) for run in row) for row in rows]
    with matplotlib.rc_context({"font.size": 10, "text.color": _INK, "svg.hashsalt": "ckptfast"}):
        figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained", facecolor="white")
        bands = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)[:, 0]
        for band, row in zip(bands, rows, strict=True):
            for place, run in zip(band.subfigures(1, len(row), False)[0], row, strict=True):
                _group(place, run)
        figure.supxlabel(
            f"Shorter is better. Medians of {results['repeats']}; lines span the range. "
            f"Loads fill live tensors.\n{summary(results)}",
            fontsize=9,
        )
        figure.savefig(path, metadata={"Date": None})
    return True


def _bars(run: dict[str, Any]) -> dict[str, Any]:
    """The libraries that have figures, with ckptfast first."""
    first = next(iter(_PANELS.get(run["suite"], ())), None)
    return {
        _SHORT_NAMES.get(name, name): run["rows"][name]["metrics"]
        for name in sorted(run["rows"], key=lambda name: name != "ckptfast")
        if first in run["rows"][name]["metrics"] and not name.startswith("ckptfast-")
    }


def _panels(run: dict[str, Any]) -> dict[str, str]:
    figures: dict[str, Any] = next(iter(_bars(run).values()), {})
    return {m: title for m, title in _PANELS.get(run["suite"], {}).items() if m in figures}


def _group(place: Any, run: dict[str, Any]) -> None:
    title = f"{run['raw_bytes'] / 1e6:,.0f} MB: {_TITLES.get(run['suite'], run['description'])}"
    place.suptitle(title, x=0.01, ha="left", fontsize=10.5, fontweight="bold")
    panels = place.subplots(1, len(_panels(run)), sharey=True, squeeze=False)[0]
    for axes, (metric, name) in zip(panels, _panels(run).items(), strict=True):
        axes.set_title(name, loc="left", fontsize=10)
        _panel(axes, _bars(run), metric)
    panels[0].invert_yaxis()


def _panel(axes: Any, bars: dict[str, Any], metric: str) -> None:
    longest = max(figures[metric]["max"] for figures in bars.values())
    for place, (name, figures) in enumerate(bars.items()):
        median, low, high = (figures[metric][key] for key in ("median", "min", "max"))
        axes.barh(place, median, height=0.7, color=_OURS if name == "ckptfast" else _THEIRS)
        axes.plot([low, high], [place, place], color=_INK, linewidth=0.8)
        axes.text(
            high + 0.03 * longest,
            place,
            f"{median:.0f}" if metric == "size_percent" or median >= 100 else f"{median:#.3g}",
            va="center",
            fontweight="bold" if name == "ckptfast" else "normal",
        )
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
        parser.error(f"{options.results} holds no figures of the suites {', '.join(_PANELS)}")


if __name__ == "__main__":
    main()
