"""Merges the trees of all ranks into the one tree of a root.

Each rank contributes an outline: its tree, with a marker in place of each value that stays in its
shard. Mappings are united. Where ranks hold different values at one place, that place becomes a
``RANKED`` node and each value stays in its rank's shard, so nothing is ever made up from two ranks'
values. Trees are compared as JSON text, since ``==`` takes 1 for 1.0 and True, and 0.0 for -0.0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ckptfast.format import tags, walk
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError
from ckptfast.format.tables import is_table
from ckptfast.format.tags import MODULE, OPTIMIZER, PER_RANK, RANKED, STATEFUL, Reason

Address = list[str | int | None]
"""The way to a node: a key or position for each container, and ``None`` for each wrapper."""
_OBJECTS = (STATEFUL, tags.OBJECT, tags.INSTANCE)


class Variant(NamedTuple):
    """A node, and the numbers of the outlines that have it."""

    node: Node
    sources: tuple[int, ...]


def marker(why: str) -> Node:
    """Return the placeholder node for a value that each rank keeps in its own shard."""
    return {"t": RANKED, "p": [], "a": {"why": why}}


def _is_marker(node: Node) -> bool:
    return walk.tag_of(node) == RANKED


def _descendants(node: Node) -> Iterator[Node]:
    """Yield a node and all nodes below it, except the rows of column tables."""
    pending = [node]
    while pending:
        item = pending.pop()
        yield item
        if type(item) is dict and not is_table(item):
            pending += [item["w"]] if "w" in item else item.get("v") or item.get("p") or ()


def has_ranked(node: Node) -> bool:
    """Return whether a tree holds a ``RANKED`` node, which stands for a per-rank value."""
    return any(map(_is_marker, _descendants(node)))


def _has_state(node: Node) -> bool:
    """Return whether a tree holds a tensor or a per-rank value."""
    return any(type(item) is list or _is_marker(item) for item in _descendants(node))


def outline(node: Node, tensor: Callable[[int], Node]) -> Node:
    """Return a rank's tree with markers in place of its per-rank values, ready to be merged.

    ``tensor`` maps a tensor's id to its new node, or to a marker.
    """
    if type(node) is list:
        return tensor(node[0])
    if type(node) is not dict or is_table(node):
        return node
    if node["t"] == PER_RANK:
        return marker(str(walk.reason_of(node)))
    if "w" in node:
        inner = outline(node["w"], tensor)
        return inner if node["t"] == tags.VARIABLE and _is_marker(inner) else {**node, "w": inner}
    if "v" in node:
        return {**node, "v": [outline(child, tensor) for child in node["v"]]}
    parts = [outline(part, tensor) for part in node.get("p", ())]
    return next(filter(_is_marker, parts), {**node, "p": parts})


def _can_merge_children(nodes: Sequence[Node], in_object: bool) -> bool:
    """Return whether the ranks' nodes at one key are containers to merge child by child.

    If not, and they differ, each rank keeps its whole node. ``in_object`` says that they lie within
    an object's state.
    """
    first = nodes[0]
    if not all(type(node) is dict and node["t"] == first["t"] for node in nodes) or "p" in first:
        return False
    tag = first["t"]
    if tag != tags.ORDERED_DICT and len({encode_json(node.get("a")) for node in nodes}) > 1:
        return False
    if "k" in first:
        if len({frozenset(walk.labels(node["k"])) for node in nodes}) == 1:
            return True
        # An object's own table, such as the files that a loader has seen, is one value.
        return not (in_object or tag == tags.COUNTER) or any(map(_has_state, nodes))
    if "v" in first and any(len(node["v"]) != len(first["v"]) for node in nodes):
        return False
    return tag in (MODULE, STATEFUL, OPTIMIZER) or (
        tag != tags.VARIABLE and any(map(_has_state, nodes))
    )


def mask(node: Node, other: Node, in_object: bool = False) -> Node:
    """Return an outline with a marker in place of each value that differs in ``other``.

    Merging gives the same result with it or without. But ranks that differ only in a few values,
    such as their loss, are left with equal outlines, of which rank 0 need read only one.
    """
    if _is_marker(node) or encode_json(node) == encode_json(other):
        return node
    if not _can_merge_children([node, other], in_object):
        return node if type(node) is list else marker(Reason.DIVERGED)
    if "w" in node:
        inner = mask(node["w"], other["w"], in_object or node["t"] in _OBJECTS)
        return {**node, "w": inner}
    theirs = dict(walk.children(other))
    values = [
        mask(child, theirs[key], in_object) if key in theirs else child
        for key, child in walk.children(node)
    ]
    return {**node, "v": values}


def merge(
    outlines: Sequence[Node],
    is_buffer: Callable[[int], bool],
    rank_set: Callable[[tuple[int, ...]], int],
    section: str = "tree",
) -> Node:
    """Return the root's tree: the union of the ranks' outlines.

    ``rank_set`` takes the positions of some outlines, and returns an id for the set of their ranks.
    ``section`` is where the shards keep the values that ``RANKED`` nodes stand for.
    """
    variants = [Variant(node, (number,)) for number, node in enumerate(outlines)]
    return _Merger(is_buffer, rank_set, section).merge(variants, [], False)


class _Merger:
    """The recursion of ``merge``, with the arguments that stay the same throughout."""

    def __init__(
        self,
        is_buffer: Callable[[int], bool],
        rank_set: Callable[[tuple[int, ...]], int],
        section: str,
    ) -> None:
        self._where = {} if section == "tree" else {"in": section}
        self._is_buffer = is_buffer
        self._rank_set = rank_set

    def merge(self, variants: list[Variant], at: Address, in_object: bool) -> Node:
        """Return one node for all the variants that the ranks have at the address ``at``."""
        if len(variants) > 1:
            variants = _distinct(variants)
        nodes = [variant.node for variant in variants]
        first = nodes[0]
        if len(nodes) == 1 and not has_ranked(first):
            return first
        if not _can_merge_children(nodes, in_object):
            return self._ranked(variants, at)
        if first["t"] == OPTIMIZER or all(map(_has_optimizer_layout, nodes)):
            return self._optimizer(variants, at)
        if "w" in first:
            inner = [Variant(node["w"], sources) for node, sources in variants]
            in_object = in_object or first["t"] in _OBJECTS
            return {**first, "w": self.merge(inner, [*at, None], in_object)}
        return self._container(variants, at, in_object, {})

    def _container(
        self, variants: list[Variant], at: Address, in_object: bool, fixed: dict[Any, Node]
    ) -> Node:
        """Merge mappings or sequences child by child.

        ``fixed`` gives children that are merged already.
        """
        children: dict[str | int, list[Variant]] = {}
        keys: dict[str | int, Node] = {}
        metadata: dict[str, Any] = {}
        for node, sources in variants:
            for number, (label, child) in enumerate(walk.children(node)):
                children.setdefault(label, []).append(Variant(child, sources))
                if "k" in node:
                    keys.setdefault(label, node["k"][number])
            if node["t"] == tags.ORDERED_DICT and "a" in node:
                metadata |= {k: v for k, v in node["a"]["metadata"].items() if k not in metadata}
        merged = dict(variants[0].node)
        merged["v"] = [
            fixed[label] if label in fixed else self.merge(found, [*at, label], in_object)
            for label, found in children.items()
        ]
        if "k" in merged:
            merged["k"] = list(keys.values())
        if metadata:
            merged["a"] = {"metadata": metadata}
        return merged

    def _optimizer(self, variants: list[Variant], at: Address) -> Node:
        """Merge optimizers, or the dicts that their ``state_dict()`` gave."""
        groups = _merge_groups([dict(walk.children(variant.node)) for variant in variants])
        if groups is None:
            return self._ranked(variants, at)
        if "w" not in variants[0].node:
            return self._container(variants, at, False, {"param_groups": groups})
        inner = [Variant(node["w"], sources) for node, sources in variants]
        merged = self._container(inner, [*at, None], False, {"param_groups": groups})
        return {**variants[0].node, "w": merged}

    def _ranked(self, variants: list[Variant], at: Address) -> Node:
        """Return the ``RANKED`` node that says which ranks keep their own value, and why."""
        reasons = {self._reason(variant.node) for variant in variants}
        sources = tuple(sorted(source for variant in variants for source in variant.sources))
        why = reasons.pop() if len(reasons) == 1 else Reason.DIVERGED
        attributes = {"why": why, "ranks": self._rank_set(sources), "at": at, **self._where}
        return {"t": RANKED, "p": [], "a": attributes}

    def _reason(self, node: Node) -> str:
        """Return the ``Reason`` for which a rank keeps this node in its own shard."""
        if _is_marker(node):
            return str(walk.reason_of(node))
        return Reason.BUFFER if type(node) is list and self._is_buffer(node[0]) else Reason.DIVERGED


def _distinct(variants: Iterable[Variant]) -> list[Variant]:
    """Combine the variants whose nodes are equal as JSON, joining their sources."""
    found: dict[bytes, tuple[Node, list[int]]] = {}
    for node, sources in variants:
        found.setdefault(encode_json(node), (node, []))[1].extend(sources)
    return [Variant(node, tuple(sources)) for node, sources in found.values()]


def _has_optimizer_layout(node: dict[str, Any]) -> bool:
    """Return whether a plain dict node looks like an optimizer's ``state_dict()``."""
    if "k" not in node or "state" not in node["k"] or "param_groups" not in node["k"]:
        return False
    groups = walk.find(node, ("param_groups",))
    return has_ranked(groups) or (
        _is_list(groups)
        and all(
            type(group) is dict
            and "k" in group
            and _is_list(dict(walk.children(group)).get("params"))
            for group in groups["v"]
        )
    )


def _is_list(node: Node) -> bool:
    return walk.tag_of(node) == tags.LIST


def _merge_groups(optimizers: list[dict[Any, Node]]) -> Node | None:
    """Return all ranks' ``param_groups`` as one list node, or ``None`` if they conflict."""
    lists = [optimizer.get("param_groups") for optimizer in optimizers]
    if any(map(has_ranked, lists)):
        return None
    groups = [group for node in lists for _, group in walk.children(node)]
    if any(type(name) is not str for group in groups for name in _names(group)):
        # Numbers mean the same only where everything else about the parameters does.
        states = {frozenset(dict(walk.children(fields.get("state")))) for fields in optimizers}
        return lists[0] if len(states) == len(set(map(encode_json, lists))) == 1 else None
    if len(set(map(encode_json, lists))) == 1:
        return lists[0]
    settings: dict[str, bytes] = {}
    merged: dict[bytes, Node] = {}
    for group in groups:
        names = _names(group)
        own = encode_json(_with_parameters(group, []))
        fresh = [position for position, name in enumerate(names) if name not in settings]
        if any(settings.setdefault(name, own) != own for name in names):
            return None
        if fresh or not names:
            kept = _with_parameters(group, fresh)
            merged.setdefault(encode_json(kept), kept)
    return {"t": tags.LIST, "v": list(merged.values())}


def _names(group: Node) -> list[Any]:
    """Return the names or numbers in the ``params`` of a parameter group's node."""
    return [name for _, name in walk.children(walk.find(group, ("params",)))]


def _with_parameters(group: Node, positions: list[int]) -> Node:
    """Return a parameter group's node with only the parameters at these positions."""
    count = len(_names(group))
    values = [
        {**value, "v": [value["v"][position] for position in positions]}
        if key in ("params", "param_names") and len(walk.children(value)) == count > 0
        else value
        for key, value in walk.children(group)
    ]
    return {**group, "v": values}


class NodeFinder:
    """Looks up nodes by ``Address`` in one rank's tree, caching the children of each container."""

    def __init__(self, tree: Node) -> None:
        self._tree = tree
        self._children: dict[int, dict[str | int, Node]] = {}

    def find(self, at: Address) -> Node:
        """Return the node at an address, or raise ``MalformedError`` if there is none."""
        node = self._tree
        for step in at:
            if type(node) is dict and "w" in node and step is None:
                node = node["w"]
                continue
            if id(node) not in self._children:
                self._children[id(node)] = dict(walk.children(node))
            if type(step) not in (str, int) or step not in self._children[id(node)]:
                raise MalformedError("it lacks a value that the root says it has")
            node = self._children[id(node)][step]
        return node
