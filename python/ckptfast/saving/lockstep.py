"""Notices when the ranks of a save that has no step number are at different training steps.

A rank that leaves out one save to a fixed path would put its next shard beside the older shards of
the other ranks. Two counters can show that: the steps of the optimizers, and the number of
collectives that the group has run. Either may also differ for a good reason. ``Join`` gives the
ranks different numbers of steps, and gloo counts the sends of pipeline stages as collectives. So a
counter is believed only where it should be equal, and only if the other does not contradict it.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptfast.errors import CoordinationError
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.format.schema import TensorEntry
from ckptfast.pipeline.table import TensorTable
from ckptfast.records import KeyPath
from ckptfast.saving.shards import LocalShards

_SETUP_COLLECTIVES = 16
"""A job may run this many before it trains, so they do not show that its ranks train together."""


class Counters(NamedTuple):
    """One rank's counters at its call of ``save``."""

    tensors: str
    """A digest of the keys and shapes of its tensors."""
    collectives: int | None
    steps: dict[str, float]
    """The highest step of each optimizer, by a digest of the keys and shapes of its state."""
    background: bool
    """Whether the rank goes on training while its save waits for the others."""


def count_collectives(group: Any) -> int | None:
    """Return how many collectives the group has run.

    It is ``None`` if the backend keeps no count, or if training may be going on in another thread.
    """
    if threading.current_thread() is not threading.main_thread():
        return None
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


def step_pieces(shards: LocalShards) -> list[int]:
    """Return the pieces that are optimizers' step counts, apart from those under a ``PerRank``."""
    return [
        piece
        for piece, tensor in enumerate(shards.tensor_ids.tolist())
        if (path := shards.entries[tensor].path)[-1:] == ("step",)
        and path[-3:-2] == ("state",)
        and shards.entries[tensor].shape in ((), (1,))
        and tensor not in shards.per_rank
    ]


def optimizer_steps(
    entries: Sequence[TensorEntry], table: TensorTable, pieces: Sequence[int]
) -> dict[str, float]:
    """Return ``Counters.steps``, from the step counts that are these ``pieces`` of ``table``."""
    highest: dict[KeyPath, float] = defaultdict(float)
    for piece in pieces:
        optimizer = (table.paths[piece] or ())[:-2]
        highest[optimizer] = max(highest[optimizer], float(table.value_of(piece)))
    states = defaultdict(list)
    for entry in entries if highest else ():
        states[entry.path[:-2]].append((entry.path, entry.shape))
    return {digest(encode_json(states[key])).hex(): step for key, step in highest.items()}


def check(ranks: list[Counters], history: list[list[Counters]]) -> None:
    """On rank 0: raise if the ranks are out of step. It keeps the last two saves in ``history``."""
    if cause := _steps_differ(ranks, history) or _collectives_differ(ranks, history):
        raise CoordinationError(
            f"the ranks are at different training steps: {cause}. One of them has probably left "
            "out an earlier save, so nothing was committed. Restart the job, and make every rank "
            "call every save. If the ranks are meant to differ in this way, save with a "
            "Checkpointer, which compares the step that you give it."
        )
    history[:] = [*history[-1:], ranks]


def _counts(ranks: list[Counters]) -> dict[int, float]:
    """Return the count of collectives of each rank that has one."""
    return {n: own.collectives for n, own in enumerate(ranks) if own.collectives is not None}


def _steps(ranks: list[Counters]) -> dict[int, float]:
    """Return the highest optimizer step of each rank that has an optimizer."""
    return {n: max(own.steps.values()) for n, own in enumerate(ranks) if own.steps}


def _common(values: dict[int, float], size: int) -> float | None:
    """Return the value that all ``size`` ranks have, or ``None`` if they do not share one."""
    return values[0] if len(values) == size and len(set(values.values())) == 1 else None


def _difference(values: dict[int, float], what: str) -> str | None:
    """Return a clause that names the lowest and the highest rank, or ``None`` if all are equal."""
    if len(set(values.values())) < 2:
        return None
    low, high = min(values, key=values.__getitem__), max(values, key=values.__getitem__)
    return f"rank {low} has {what.format(values[low])}, but rank {high} has {values[high]:.0f}"


def _kept_pace(ranks: list[Counters], history: list[list[Counters]], read: Any) -> bool:
    """Return whether a counter was equal on all ranks at the last two saves, and grew between."""
    tensors = [own.tensors for own in ranks]
    alike = [earlier for earlier in history if [own.tensors for own in earlier] == tensors]
    return len({_common(read(earlier), len(ranks)) for earlier in alike} - {None}) == 2


def _steps_differ(ranks: list[Counters], history: list[list[Counters]]) -> str | None:
    """Return how the optimizer steps show that the ranks are out of step, if they do."""
    steps = _steps(ranks)
    if history and _steps(history[-1]) == steps:
        return None
    if history:
        least = _counts(history[-1]).get(0, 0) + 1
    else:
        least = min(max(steps.values(), default=0), _SETUP_COLLECTIVES)
    if (_common(_counts(ranks), len(ranks)) or -1) >= least:
        return None  # They have just run the same collectives.
    by_optimizer: dict[str, dict[int, float]] = defaultdict(dict)
    for rank, own in enumerate(ranks):
        for optimizer, step in own.steps.items():
            by_optimizer[optimizer][rank] = step
    compared = [*by_optimizer.values(), *[steps] * _kept_pace(ranks, history, _steps)]
    causes = (_difference(values, "taken {:.0f} optimizer steps") for values in compared)
    return next(filter(None, causes), None)


def _collectives_differ(ranks: list[Counters], history: list[list[Counters]]) -> str | None:
    """Return how the counts of collectives show that the ranks are out of step, if they do."""
    if _common(_steps(ranks), len(ranks)) is not None:
        return None
    # Between two ranks, each send and its receive add one to both counts. Among more, only sends
    # can make the counts of blocking saves differ, since a collective waits for a rank that saves.
    may_run_ahead = any(own.background for own in ranks)
    if len(ranks) == 2 or (may_run_ahead and _kept_pace(ranks, history, _counts)):
        return _difference(_counts(ranks), "run {:.0f} collectives of the group")
    return None
