"""Long lists: of small dicts in a state, and of names in `select`, `exclude` and `rename`."""

from __future__ import annotations

import gc
import pickle
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ckptfast
from benchmarks import workloads
from benchmarks.measure import SHORT_ROUNDS, Figures, interleave, timed
from benchmarks.settings import Outcome, Settings
from benchmarks.targets import time_ratio
from benchmarks.training import State
from tests.support.identical import WrongResultError, blank_like, check_identical

_OPTIONS = ("select", "exclude", "rename")


def _checked(call: Callable[[], Any], check: Callable[[Any], None]) -> Figures:
    returned = []
    gc.collect()
    seconds = timed(lambda: returned.append(call()))
    check(returned[0])
    return {"s": seconds}


def _history(count: int, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [
        {"step": seed + step, "loss": rng.random(), "lr": rng.random(), "split": "train"}
        for step in range(count)
    ]


def run_dicts(settings: Settings, workload: str) -> Outcome:
    count, path, pickled = settings.small_count, settings.folder / "ours", settings.folder / "plain"
    history, other = _history(count, 0), {"weight": torch.randn(64)}
    ckptfast.save({"history": history, **other}, path)
    pickled.write_bytes(pickle.dumps({"history": history, **other}))

    def check(state: dict[str, Any]) -> None:
        if repr(state.pop("history")) != repr(history):
            raise WrongResultError("the list is not what was saved")
        check_identical(state, other)

    def restore() -> Figures:
        live = {"history": _history(count, 1), **blank_like(other)}
        return _checked(lambda: ckptfast.restore(live, path), lambda _: check(live))

    loading, restoring, selecting = "ckptfast.load", "ckptfast.restore", "ckptfast, another key"
    contestants: dict[str, Callable[[], Figures]] = {
        "pickle": partial(_checked, lambda: pickle.loads(pickled.read_bytes()), check),
        loading: partial(_checked, lambda: ckptfast.load(path), check),
        restoring: restore,
        selecting: partial(
            _checked,
            lambda: ckptfast.load(path, select="weight"),
            partial(check_identical, expected=other),
        ),
    }
    interleave(contestants, 1)  # Imports.
    rows = interleave(contestants, SHORT_ROUNDS * settings.repeats)
    ratios: list[tuple[str, str, str, float | None]] = [
        (f"`load` of {count:,} small dicts, over plain unpickling", loading, "pickle", 3),
        ("`restore` into a list as long, over `load`", restoring, loading, 1.5),
        ("`load` of another key, over `load` of all", selecting, loading, None),
    ]
    targets = [time_ratio(name, rows, a, b, bound, at_most=True) for name, a, b, bound in ratios]
    return Outcome(rows, 0, description="a list of dicts of four scalars", targets=targets)


def _with_names(option: str, state: State, path: Path) -> Figures:
    """Names every second tensor."""
    names = list(state)[::2]
    if option == "rename":
        rename = {name: f"new.{name}" for name in names}
        expected = {rename.get(name, name): tensor for name, tensor in state.items()}
        live = blank_like(expected)
        restore = partial(ckptfast.restore, live, path, rename=rename)
        return _checked(restore, lambda _: check_identical(live, expected))
    kept = {name: state[name] for name in list(state)[option == "exclude" :: 2]}
    options: dict[str, Any] = {option: names}
    return _checked(
        partial(ckptfast.load, path, **options), partial(check_identical, expected=kept)
    )


def run_names(settings: Settings, workload: str) -> Outcome:
    few = max(2, settings.small_count // 100)
    contestants = {}
    for count in few, 10 * few:
        state, path = workloads.small(count), settings.folder / str(count)
        ckptfast.save(state, path)
        for option in _OPTIONS:
            contestants[f"ckptfast, {option}, {count:,}"] = partial(
                _with_names, option, state, path
            )
        if count == few:
            interleave(contestants, 1)  # Imports.
    rows = interleave(contestants, settings.repeats)
    targets = [
        time_ratio(
            f"`{option}` with ten times the names and tensors: time (linear is 10x)",
            rows,
            f"ckptfast, {option}, {10 * few:,}",
            f"ckptfast, {option}, {few:,}",
            15,
            at_most=True,
        )
        for option in _OPTIONS
    ]
    description = "lists that name half of the tensors, by the number of tensors"
    return Outcome(rows, 0, description=description, targets=targets)
