"""Writes the sections that roots and shards add to the container."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptfast.errors import UnsupportedTypeError
from ckptfast.format import walk
from ckptfast.format.bases import Records
from ckptfast.format.contents import dict_node, index_sections, tree_sections
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.schema import Base, MalformedError, TensorEntry
from ckptfast.format.sharded import merge
from ckptfast.format.sharded.index import SHARD, SLOT, SLOT_NUMBER
from ckptfast.format.sharded.layout import to_progressions
from ckptfast.saving.planner import WritePlan

BaseReference = tuple[str, int | None]
"""A base's save id, and the step whose folder has it, or ``None`` if the new folder does."""


class Report(NamedTuple):
    """What a rank tells rank 0 once its shard is durable."""

    size: int
    digest: str
    raw_bytes: int
    finite: bool
    outline: str
    """The digest under which the outline of its tree has been posted."""
    bases: Sequence[BaseReference] = ()
    base_bytes: int = 0


def merge_bases(by_rank: Sequence[Sequence[BaseReference]]) -> tuple[Base, ...]:
    """Return the root's list of bases, given the ``bases`` of each rank's report."""
    stretches: dict[BaseReference, list[list[int]]] = {}
    for rank, own in enumerate(by_rank):
        for save_id, step in own:
            found = stretches.setdefault((save_id, step), [])
            if found and found[-1][1] == rank:
                found[-1][1] += 1
            else:
                found.append([rank, rank + 1])
    return tuple(Base(save_id, step, ranks) for (save_id, step), ranks in stretches.items())


def shard_sections(
    trees: Node, entries: list[TensorEntry], slots: Sequence[int], extents: Records
) -> dict[str, bytes]:
    """Return a shard's sections. ``slots`` gives each tensor's slot in the root, or -1."""
    return {
        **tree_sections(trees),
        **index_sections(entries),
        "slots": np.array(slots, SLOT_NUMBER).tobytes(),
        "extents": extents.tobytes(),
    }


def root_sections(
    plan: WritePlan,
    diverged: Collection[int],
    reports: Sequence[Report],
    outlines: Mapping[str, Node],
) -> dict[str, bytes]:
    """Merge the ranks' trees, and return the sections of the root.

    ``diverged`` has the slots whose replicas differ. ``outlines`` has the ranks' trees by digest.
    Each has ``tree`` and ``extra``, and refers to tensors by slot.
    """
    members: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        members.setdefault(report.outline, []).append(rank)
    ranks = list(members.values())
    rank_sets: dict[tuple[int, ...], int] = {}
    tree, extra = (
        merge.merge(
            [walk.find(outlines[digest], (section,)) for digest in members],
            lambda slot: plan.slots[slot].entry.kind == "buffer",
            lambda sources: rank_sets.setdefault(sources, len(rank_sets)),
            section,
        )
        for section in ("tree", "extra")
    )
    trees = dict_node({"tree": tree, "extra": extra})
    try:
        if tree is not walk.find(outlines[reports[0].outline], ("tree",)):
            walk.validate(tree, len(plan.slots))
    except MalformedError as error:  # A value kept by rank takes one more level than a scalar.
        raise UnsupportedTypeError(f"Cannot save: {error}. Make the state flatter.") from None
    ids = {slot: number for number, slot in enumerate(sorted(walk.tensor_ids(trees)))}
    slots = [
        (before, total, layout, ids.get(n, -1), is_per_rank or n in diverged)
        for n, (_, layout, (before, _, total), is_per_rank) in enumerate(plan.slots)
    ]
    shards = [(report.size, bytes.fromhex(report.digest)) for report in reports]
    return {
        "chunks": b"",
        "shards": np.array(shards, SHARD).tobytes(),
        **tree_sections(walk.with_ids(trees, ids)),
        **index_sections([plan.slots[slot].entry for slot in ids], plan.left_out),
        "slots": np.array(slots, SLOT).tobytes(),
        "layouts": encode_json(plan.layouts),
        "ranks": encode_json(
            [to_progressions(sorted(r for s in sources for r in ranks[s])) for sources in rank_sets]
        ),
    }
