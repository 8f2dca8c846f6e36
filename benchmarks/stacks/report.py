"""The table and the verdicts of a framework's own save beside ckptfast's two kinds."""

from __future__ import annotations

import statistics

from benchmarks.measure import Result
from benchmarks.tables import print_table, with_spread

WAITS, DURABLE, SIZE = "training waits (s)", "durable after (s)", "size (MB)"


def report(
    results: dict[str, Result], title: str, *, stock: str, blocking: str, background: str
) -> None:
    """The last three are keys of ``results``. It exits if any save failed."""
    columns = WAITS, DURABLE, SIZE
    rows = [
        [name, *(result.error or with_spread(result.samples[c], ".4g") for c in columns)]
        for name, result in results.items()
    ]
    print_table(f"{title}, in fp32 with AdamW. {stock}'s files are synced.", ["", *columns], rows)
    if any(result.error for result in results.values()):
        raise SystemExit(1)
    for name, column, target in (background, WAITS, 0.2), (blocking, DURABLE, 1.0):
        ours, theirs = (statistics.median(results[n].samples[column]) for n in (name, stock))
        verdict = "met" if ours <= target * theirs else "MISSED"
        print(f"{name}: {column} is {ours / theirs:.2f} of {stock}'s. Target {target}: {verdict}.")
    first = results[background].samples[WAITS][0]
    print(f"The first background save, which allocates the copy's memory, waits {first:.3g} s.")
