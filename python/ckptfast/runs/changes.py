"""Tells in two requests whether a run may have a new latest checkpoint, however long it is.

A reader lists only the steps from its own on. A writer that commits a step whose name sorts before
another, as after a rollback, says so by rewriting one small file.
"""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfast.errors import CheckpointNotFoundError
from ckptfast.format.names import (
    REWOUND_NAME,
    ROOT_NAME,
    STEP_PREFIX,
    parse_step_name,
    save_id_before_rank,
    step_name,
    step_of,
)
from ckptfast.runs.entries import find_entry
from ckptfast.runtime.waiting import in_parallel
from ckptfast.storage.base import Location

_TOKEN_BYTES = 16


def note_rewind(run: Location) -> None:
    """Tell the run's followers that a step was committed below the highest one."""
    (run / REWOUND_NAME).publish(secrets.token_bytes(_TOKEN_BYTES))


@dataclass(frozen=True)
class StepVersion:
    """Identifies one save of a step."""

    location: Location
    """A path that opens it."""
    version: object
    """It changes if the step is saved again."""
    is_file: bool = False
    """Whether the path is known to be a file."""
    save_ids: list[bytes] = field(default_factory=list, compare=False)
    """Those of the shards that the listing showed in its folder."""


class RunVersion(NamedTuple):
    """The steps of a run from some step on. If two are equal, nothing was committed between."""

    steps: dict[int, StepVersion]
    rewound: bytes


def read_run_version(run: Location, since: int | None) -> RunVersion:
    """List the committed steps from ``since`` on, or all of them if that is ``None``."""
    first = "" if since is None else step_name(since)
    look = _from_tags if run.has_version_tags else _from_summaries
    looks: list[Callable[[], Any]] = [lambda: look(run, first), lambda: _read_rewind_token(run)]
    width = run.parallel_reads
    return RunVersion(*run.in_one_trip(lambda: in_parallel(lambda it: it(), looks, width=width)))


def _from_tags(run: Location, first: str) -> dict[int, StepVersion]:
    """Find the steps from the name ``first`` on in a store's listing, without opening them."""
    found: dict[int, StepVersion] = {}
    save_ids: dict[int, list[bytes]] = defaultdict(list)
    for path, tag in run.version_tags(STEP_PREFIX, first[:-1]).items():
        name, slash, inside = path.partition("/")
        if (step := parse_step_name(name)) is None:
            continue
        if slash and not inside:  # A store that cannot list roots gives just the folder.
            found |= _read_step_version(run, step)
        elif inside in ("", ROOT_NAME):
            file = run / name / inside if inside else run / name
            found[step] = StepVersion(file, tag, True, save_ids[step])
        elif (save_id := save_id_before_rank(inside)) is not None:
            save_ids[step].append(save_id)
    return found


def _from_summaries(run: Location, first: str) -> dict[int, StepVersion]:
    """Find the steps from the name ``first`` on by reading the summary of each."""
    steps = {step_of(name) for name in run.children_like(STEP_PREFIX) if name >= first}
    return {
        k: v for step in steps if step is not None for k, v in _read_step_version(run, step).items()
    }


def _read_step_version(run: Location, step: int) -> dict[int, StepVersion]:
    entry = find_entry(run, step)
    if entry is None or (entry.summary is None and entry.error is None):
        return {}
    return {step: StepVersion(entry.location, entry.summary and entry.summary.created)}


def _read_rewind_token(run: Location) -> bytes:
    """Return a value that changes with each ``note_rewind``."""
    try:
        with closing((run / REWOUND_NAME).open()) as handle:
            return (
                handle.version_tag.encode()
                if handle.version_tag
                else handle.read(0, min(handle.size, _TOKEN_BYTES))
            )
    except CheckpointNotFoundError:
        return b""
