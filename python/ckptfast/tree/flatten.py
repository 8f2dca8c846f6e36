"""From a live object to a tree of nodes and a flat list of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ckptfast.format import walk
from ckptfast.format.contents import dict_node, entries_in
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.markers import Sharded
from ckptfast.records import KeyPath
from ckptfast.runtime.garbage import gc_paused
from ckptfast.tree import placements
from ckptfast.tree.flattener import Flattener
from ckptfast.tree.refusal import Refusal, report
from ckptfast.tree.select import Patterns, Selection, dropped, prune, without_matches


class Flat(NamedTuple):
    """``tensors[i]`` is the live value of ``entries[i]``. The tree is a copy."""

    tree: Node
    entries: list[TensorEntry]
    tensors: list[torch.Tensor | Sharded]
    per_rank: set[int]
    """The ids of the tensors under a ``PerRank``."""
    bulk: int = 0
    """A generous estimate of the bytes of the tree as JSON."""
    local_shards: Sequence[KeyPath] = ()
    """The keys of the ``LOCAL`` nodes."""
    left_out: Sequence[KeyPath] = ()
    idle: Sequence[str] = ()
    """For one rank of several: the patterns that match nothing here."""
    extra: Node = dict_node({})
    """What a resume needs beside the tree. See ``tree/extra.py``."""
    shardings: Sequence[Any] = ()
    """The id of each sharded tensor, and all else that decides which parts this rank holds."""
    staged: Sequence[KeyPath] = ()
    """The keys of the modules that are given as ``Stages``."""

    @property
    def trees(self) -> Node:
        """The tree and the extra state in one node, by the names of their sections."""
        return dict_node({"tree": self.tree, "extra": self.extra})


def flatten(
    obj: Any,
    *,
    allow_pickle: bool = False,
    select: Patterns = None,
    exclude: Patterns = None,
    ranks: int = 1,
    recall: bool = False,
    for_run: bool = False,
) -> Flat:
    """Turn a live object into a tree of JSON nodes and a list of the tensors that it refers to.

    Raises one ``UnsupportedTypeError``, with the keys, for all that would not load again.

    ``recall`` makes the next such call quicker, and the trees of the two share nodes. ``for_run``
    says that training will resume from this save.
    """
    partial = select is not None or exclude is not None
    selection = Selection(select, exclude) if partial else None
    flattener = Flattener(allow_pickle, selection, recall, ranks, for_run)
    with gc_paused():
        tree = flattener.node(obj, (), "other")
        flattener.finish(tree)
        flattener.remember()
        index = flattener.index
        flat = Flat(
            tree,
            index.entries,
            index.tensors,
            index.per_rank,
            flattener.bulk,
            flattener.local_shards,
            extra=flattener.extra_node(),
            shardings=index.shardings,
        )
        if partial:
            flat = _part_of(flat, obj, flattener, select, exclude, ranks)
        if flat.shardings:
            flat = _with_whole_dtensors(flat)
        flat = flat._replace(staged=flattener.recorder.staged_modules())
        vars(flattener).clear()  # It is in a cycle, which the collector would be slow to free.
        return flat


def inline_node(value: Any) -> Node:
    """Return the node of a value that holds no tensor, such as the context of a subclass."""
    try:
        return Flattener(False, None, False).inline_nodes([value], ())[0]
    except Refusal as refusal:
        raise report([refusal]) from refusal.__cause__


def _with_whole_dtensors(flat: Flat) -> Flat:
    """Return ``flat`` with the record of the ``DTensor``s that are stored as plain tensors."""
    node = placements.whole_dtensors(flat.entries, flat.tensors, flat.shardings)
    parts = {str(name): part for name, part in walk.children(flat.extra)}
    return flat._replace(extra=dict_node({**parts, placements.PART: node})) if node["k"] else flat


def _part_of(
    flat: Flat, obj: Any, flattener: Flattener, select: Patterns, exclude: Patterns, ranks: int
) -> Flat:
    """Return ``flat`` with only what ``select`` and ``exclude`` choose, its tensors renumbered."""
    idle: list[str] = []
    recorder = flattener.recorder
    in_tree = without_matches(exclude, flat.tree, recorder.excluded)
    tree = prune(flat.tree, select, in_tree, idle if ranks > 1 else None)
    entries = entries_in(tree, flat.entries)
    left_out = list(dropped(flat.tree, tree))
    recorder.record_left_out(obj, left_out, [flat.tensors[old] for old in entries])
    entries = {
        **entries,
        **{n: entries.get(n, flat.entries[n]) for n in walk.tensor_ids(flat.extra)},
    }
    numbers = {old: new for new, old in enumerate(entries)}
    return Flat(
        walk.with_tables(walk.renumber(tree, numbers.__getitem__)),
        list(entries.values()),
        [flat.tensors[old] for old in numbers],
        {numbers[old] for old in flat.per_rank if old in numbers},
        flat.bulk,
        list(filter(Selection(select, exclude).keeps, flat.local_shards)),
        left_out,
        idle,
        walk.renumber(flattener.extra_node(), numbers.__getitem__),
        [(numbers[old], *facts) for old, *facts in flat.shardings if old in numbers],
    )
