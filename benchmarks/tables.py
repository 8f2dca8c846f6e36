"""Markdown tables that also read well in a terminal."""

from __future__ import annotations

import statistics
from collections.abc import Sequence


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(3, *(len(row[i]) for row in (header, *rows))) for i in range(len(header))]
    print(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)) + " |")
    print(flush=True)


def with_spread(values: Sequence[float] | None, spec: str = ".3g") -> str:
    """The median, and half the range as a share of it: ``1.25 ±4%``."""
    if not values:
        return ""
    median = statistics.median(values)
    if len(values) == 1 or median == 0:
        return format(median, spec)
    return f"{median:{spec}} ±{(max(values) - min(values)) / 2 / abs(median):.0%}"
