"""Timing that is fair on a noisy machine: interleaved repeats, medians and spread."""

from __future__ import annotations

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

Figures = Mapping[str, float]

SHORT_ROUNDS = 3
"""Timings of less than a second are noisy and cheap, so they get this many times the rounds."""


@dataclass
class Result:
    """The samples of one contestant by metric, and the error that stopped it, if any."""

    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    error: str | None = None

    def median(self, metric: str) -> float | None:
        values = self.samples.get(metric)
        return statistics.median(values) if values else None

    def to_json(self) -> dict[str, Any]:
        metrics = {
            name: {"median": statistics.median(v), "min": min(v), "max": max(v), "samples": v}
            for name, v in self.samples.items()
        }
        return {"metrics": metrics, "error": self.error}


def timed(call: Callable[[], object]) -> float:
    """Seconds that `call` takes, not counting the release of what it returns."""
    start = time.perf_counter()
    kept = call()
    seconds = time.perf_counter() - start
    del kept
    return seconds


def interleave(contestants: Mapping[str, Callable[[], Figures]], repeats: int) -> dict[str, Result]:
    """Runs every contestant once a round, so that drift in the machine falls on all alike.

    Each round starts with another contestant. One that raises sits out the remaining rounds, and
    loses its earlier samples: they may be those of wrong results.
    """
    results = {name: Result() for name in contestants}
    names = list(contestants)
    for round_ in range(repeats):
        first = round_ * len(names) // repeats
        for name in names[first:] + names[:first]:
            result = results[name]
            if result.error is None:
                with recording_failure(name, result):
                    for metric, value in contestants[name]().items():
                        result.samples[metric].append(value)
    return results


@contextmanager
def recording_failure(name: str, result: Result) -> Iterator[None]:
    """Turns an exception into `result.error`, so that one failure does not end a long run."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Rust panics and DCP's errors are not an Exception.
        if isinstance(error, ModuleNotFoundError) and "." not in str(error.name):
            result.error = f"not installed: {error.name}"
        else:
            result.error = f"failed: {type(error).__name__}: {' '.join(str(error).split())[-400:]}"
        result.samples.clear()
        print(f"{name}: {result.error}", file=sys.stderr, flush=True)
