"""The mark that a ``Checkpointer`` puts beside a step's folder while it creates or deletes that.

It lists the ids of the saves that it is about. So one that a killed writer left does not make a
leftover of what someone copies to that step afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing

from ckptfast.errors import CheckpointNotFoundError
from ckptfast.format.names import intent_name, parse_shard_name
from ckptfast.storage.base import Location

_LARGEST = 1 << 20


def save_ids_in(names: Iterable[str]) -> set[str]:
    """The ids, in hex, of the saves that have a shard among these names."""
    return {save_id.hex() for save_id, _ in filter(None, map(parse_shard_name, names))}


def write_intent(run: Location, step: int, saves: Iterable[str]) -> None:
    (run / intent_name(step)).publish("\n".join(sorted(saves)).encode())


def intent_covers(run: Location, step: int, names: Iterable[str]) -> bool:
    """Whether the step has a mark, and it is about every shard among these names."""
    try:
        with closing((run / intent_name(step)).open()) as handle:
            listed = handle.read(0, min(handle.size, _LARGEST)).decode(errors="replace")
    except CheckpointNotFoundError:
        return False
    return save_ids_in(names) <= set(listed.split())
