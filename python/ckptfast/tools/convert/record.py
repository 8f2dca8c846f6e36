"""Carries what a save recorded beside its tree into the single file that is made from it."""

from __future__ import annotations

from collections.abc import Callable

from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.sharded.merge import has_ranked
from ckptfast.format.tags import RANKED
from ckptfast.format.walk import children, tag_of
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.per_rank import value_for
from ckptfast.tree.checksums import Checksum, combined


def single_record(checkpoint: Checkpoint, keeps: Callable[[str], bool], notes: list[str]) -> Node:
    """Return the entries of ``checkpoint.extra`` whose names ``keeps`` accepts, for one rank."""
    parts: dict[str, dict[str, Node]] = {}
    initial = dict(children(dict(children(checkpoint.extra)).get("initial")))
    for part, entries in children(checkpoint.extra):
        for name, node in children(entries):
            node = value_for(checkpoint, node, None)
            if name in initial and part == "values" and tag_of(node) == RANKED:
                node = value_for(checkpoint, node, 0)  # As for the buffers beside this attribute.
            if part != "values" and tag_of(node) == RANKED:
                node = _whole_checksum(checkpoint, node)
            if has_ranked(node):
                notes.append(f"{name} differs between ranks, and is left out.")
            elif keeps(str(name)):
                parts.setdefault(str(part), {})[str(name)] = node
    return dict_node({part: dict_node(entries) for part, entries in parts.items()})


def _whole_checksum(checkpoint: Checkpoint, ranked: Node) -> Node:
    texts = [checkpoint.rank_node(ranked, rank) for rank in checkpoint.ranks_of(ranked)]
    if not all(":" in str(text) for text in texts):  # A number, or a buffer that was None.
        return texts[0]
    with checkpoint.parsing():
        shards = list(map(Checksum.parse, texts))
    return str(Checksum(shards[0].form, 0, *combined(shards)))
