"""Copies what is intact of a damaged checkpoint into a new file, for ``ckptfast salvage``."""

from __future__ import annotations

import dataclasses
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.tables import is_table
from ckptfast.format.walk import (
    DROPPED,
    children,
    is_branch,
    leaves,
    length,
    tensor_ids,
    with_values,
)
from ckptfast.reading.batches import read_batches
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.per_rank import consolidate
from ckptfast.records import KeyPath, Problem, key_name
from ckptfast.reports import ConvertResult
from ckptfast.runtime.progress import metered
from ckptfast.storage.base import Location
from ckptfast.tools.convert import Conversion, Settings, check_target, merge_extra, write

_LISTED_IN_METADATA = 1000


@dataclass(frozen=True)
class Salvaged:
    """The file that a salvage wrote, and the keys that it could not recover."""

    written: ConvertResult | None
    """``None`` if nothing was intact."""
    lost: list[Problem]
    """One for each key that is not in the new file."""


def salvage(
    checkpoint: Checkpoint, source: Location, target: Location, settings: Settings
) -> Salvaged:
    """Check every tensor of a checkpoint, and write all values that are intact to ``target``."""
    check_target(checkpoint, source, target, settings)
    conversion = Conversion(checkpoint, target, settings)
    problems: dict[int, Problem] = {}

    def placeholder(path: KeyPath, error: CorruptCheckpointError) -> Node:
        """Record a value lost with its shard, and return a node with a negative tensor id."""
        problems[-1 - len(problems)] = problem_of(error)
        return [-len(problems)]

    tree = consolidate(checkpoint, checkpoint.tree, conversion.notes, placeholder)
    extra = dict_node({})
    if settings.format != "safetensors":
        notes = conversion.notes if settings.format == "ckptfast" else []
        with suppress(CorruptCheckpointError):  # A lost shard is reported with the tree's keys.
            extra = merge_extra(checkpoint, lambda _: True, notes)
    ids = [id_ for id_ in tensor_ids(dict_node({"": tree, "extra": extra})) if id_ not in problems]
    total = conversion.raw_bytes(ids)
    with metered(settings.progress, "Checking", total, settings.timeout) as meter:
        deque(read_batches(checkpoint, ids, meter, problems), maxlen=0)
    conversion.lost = set(problems)

    lost: dict[KeyPath, Problem] = {}
    intact = False
    for path, node in leaves(tree, into_tables=False):
        if found := [problems[id_] for id_ in tensor_ids(node) if id_ in problems]:
            lost[path] = dataclasses.replace(found[0], key=path)
        else:
            intact = True
    for path, node in leaves(extra):
        if found := [problems[id_] for id_ in tensor_ids(node) if id_ in problems]:
            lost[path[1:2]] = dataclasses.replace(found[0], key=path[1:2])
    if length(extra):
        conversion.extra = merge_extra(checkpoint, lambda name: (name,) not in lost, [])
    if not intact:
        return Salvaged(None, list(lost.values()))
    if lost:
        names = [key_name(path) for path in list(lost)[:_LISTED_IN_METADATA]]
        conversion.metadata = {"salvaged": {"lost_count": len(lost), "lost": names}}
    if not checkpoint.checksummed:
        conversion.notes.append(
            "The source has no checksums: a changed bit in what was kept would go unnoticed."
        )
    return Salvaged(write(conversion, _without(tree, (), lost)), list(lost.values()))


def _without(node: Node, path: KeyPath, lost: dict[KeyPath, Problem]) -> Node:
    """Return a tree without the leaves whose key paths are in ``lost``."""
    if path in lost:
        return DROPPED
    if not is_branch(node) or is_table(node):
        return node
    return with_values(node, [_without(child, (*path, key), lost) for key, child in children(node)])
