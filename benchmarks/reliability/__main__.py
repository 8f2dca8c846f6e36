"""Tests the promises under faults, bad input and load. It exits with 1 if any is broken."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.reliability.parts import PARTS, SAMPLE, Session, outcomes
from benchmarks.tables import print_table
from tests.reliability.harness.processes import Server


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    options.dir.mkdir(parents=True, exist_ok=True)
    totals, broken, began = [], False, time.monotonic()
    for number, name in enumerate(names := options.parts or list(PARTS), 1):
        _say(f"Running {name}, part {number} of {len(names)}...")
        start = time.monotonic()
        with closing(Server()) as server:  # Its own, so that no failure outlasts a part.
            session = Session(
                server, options.dir.resolve(), options.seed, options.share, options.python
            )
            rows = _play(name, session)
        cases, seconds = session.total.cases, time.monotonic() - start
        print_table(f"{name} ({seconds:.0f} s)", PARTS[name][0], rows)
        for violation in session.violations:
            print(f"VIOLATION {violation}")
        count = f"{cases:,}" if cases else f"{len(rows)} rows"
        is_sample = any(SAMPLE in row[0] for row in rows)
        count += f" ({SAMPLE})" * is_sample
        totals.append([name, count, str(len(session.violations)), f"{seconds:.0f}"])
        detail = f": {outcomes(session.total)}" if cases else ""
        print(f"\nTotal of {name}: {count}{detail}. Violations: {totals[-1][2]}.", flush=True)
        broken = broken or bool(session.violations)
    minutes = (time.monotonic() - began) / 60
    title = f"Totals, with seed {options.seed} and share {options.share:g} ({minutes:.0f} minutes)"
    print_table(title, ["Part", "Cases", "Violations", "Seconds"], totals)
    return int(broken)


def _play(name: str, session: Session) -> list[Sequence[str]]:
    rows, start = [], time.monotonic()
    try:
        for row in PARTS[name][1](session):
            rows.append(row)
            _say(f"  after {time.monotonic() - start:.0f} s: {' | '.join(row)}")
    except Exception as error:
        session.violations.append(f"{name} stopped: {type(error).__name__}: {error}")
    return rows


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default, all")
    add("--dir", type=Path, default="build/reliability", help="a folder on the storage to test")
    add("--seed", type=int, default=0)
    add("--share", type=float, default=1.0, help="scales samples and sizes, such as 0.1 or 10")
    add(
        "--python",
        type=lambda path: Path(path).absolute(),
        action="append",
        default=[],
        help="for portability: install into this environment, instead of making two (repeatable)",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if not options.share > 0:
        parser.error("--share must be above 0")
    return options


if __name__ == "__main__":
    sys.exit(main())
