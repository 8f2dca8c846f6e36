"""Incremental saves and followers on real optimizer steps, each figure beside its target.

Run it with ``python -m benchmarks.incremental``, or add ``--only CASE``.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import files, steps
from benchmarks import incremental_cases as cases
from benchmarks.measure import Result, recording_failure
from benchmarks.targets import Target, print_targets

CASES = {
    "lora": cases.lora,
    "full": cases.full_training,
    "train": cases.training_deltas,
    "restore": cases.restores,
    "follower": cases.follower,
}
TITLE = (
    "LoRA trains a whole model. The other rows replay recorded steps of part of one block, "
    "repeated to the stated\nsize where they are timed. Saves that are "
    f"{steps.STEPS} steps apart go back and forth between two recorded states."
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--size", type=float, default=0.269, help="GB of bf16 weights; full training has 3x that"
    )
    parser.add_argument(
        "--repeats", type=int, default=5, choices=range(1, steps.CHAIN), metavar="N"
    )
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()))
    args = parser.parse_args(argv)

    targets: list[Target] = []
    for name in args.only:
        start, outcome = time.monotonic(), Result()
        with files.scratch(args.dir) as folder, recording_failure(name, outcome):
            for target in CASES[name](cases.Trial(folder, args.size * 1e9, args.repeats)):
                print(" | ".join(target.cells), file=sys.stderr, flush=True)
                targets.append(target)
        if outcome.error:
            targets.append(Target(name, outcome.error, None, None))
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print_targets(TITLE, targets)
    if "restore" in args.only and not files.cache_drops(args.dir):
        print(f"The page cache of {args.dir} cannot be dropped, so no restore was cold.")
    return int(
        any(
            target.measured is None and "not installed" not in target.workload for target in targets
        )
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    raise SystemExit(main())
