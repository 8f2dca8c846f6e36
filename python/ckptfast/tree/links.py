"""Records and restores what a tree cannot show: overlapping views, repeated containers, attributes.

The tree stores each of those values in full, so a reader that ignores this record still gets every
value. docs/reference/format/extra.md specifies it. ``LinkRecorder`` writes it and ``Links`` reads
it.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptfast.format import boxes, limits, links, tags, walk
from ckptfast.format.container import digest
from ckptfast.format.contents import dict_node
from ckptfast.format.json_text import encode_json
from ckptfast.format.links import SECTION as SECTION
from ckptfast.format.nodes import SCALARS, Node
from ckptfast.format.schema import MalformedError
from ckptfast.format.sharded.merge import has_ranked
from ckptfast.records import KeyPath
from ckptfast.tree.index import TensorIndex, View, same_bits

Encode = Callable[[dict[str, Any], KeyPath], Node]
"""Makes the node of the attributes of the value at a key path."""

_last: dict[str, tuple[Any, Node]] = {}
"""Each costly part of the last record, after all that it was made from. It holds no tensor."""


class Unvisited(NamedTuple):
    """Dicts of tensors whose nodes the walk has taken from the last save."""

    path: KeyPath
    labels: Sequence[str | int]
    values: Sequence[Any]


class LinkRecorder:
    """Finds the links between the values of one save, and makes their record."""

    def __init__(self) -> None:
        self.unvisited: list[Unvisited] = []
        self._seen: dict[int, tuple[Any, KeyPath]] = {}
        self.visited = self._seen.keys()
        """The ids of the mutable values so far."""
        self._repeats: dict[KeyPath, KeyPath] = {}
        self.arrays: list[tuple[KeyPath, Any]] = []
        """Each occurrence of a NumPy array, after its key path."""

    def visit(self, value: Any, path: KeyPath) -> None:
        """Note a mutable value. It is kept alive, so that no other value takes its ``id``."""
        first = self._seen.setdefault(id(value), (value, path))[1]
        if first is not path and first != path:
            self._repeats[path] = first

    def close(self, index: TensorIndex, keeps: Callable[[KeyPath], bool] | None) -> None:
        """End the search, since the tree is complete. ``keeps`` says which keys are selected."""
        self._parts = _views(index), self._same()
        found = index.with_attributes[:]
        self._attributes = found if keeps is None else [each for each in found if keeps(each[0])]

    def node(self, encode: Encode) -> Node:
        """Return the record. Call ``close`` first."""
        return links.record_node(*self._parts, self._attributes_node(encode))

    def _same(self) -> Node:
        """Return the record of repeated containers, which maps each key path to the least equal
        one.
        """
        ids = set(map(id, chain.from_iterable(each.values for each in self.unvisited)))
        count = sum(len(each.values) for each in self.unvisited)
        if len(ids) < count or not ids.isdisjoint(self._seen):
            for path, labels, values in self.unvisited:
                for label, value in zip(labels, values, strict=True):
                    self.visit(value, (*path, label))
        return links.same_node(self._repeats.items())

    def _attributes_node(self, encode: Encode) -> Node:
        """Return the record of the attributes of tensors and ``OrderedDict``s, by key path."""
        found = self._attributes

        def make() -> Node:
            return links.attributes_node((path, encode(each, path)) for path, each in found)

        dicts = list(map(operator.itemgetter(1), found))
        values = list(chain.from_iterable(map(dict.values, dicts)))
        if not SCALARS.issuperset(types := list(map(type, values))):
            return make()
        paths = list(map(operator.itemgetter(0), found))
        return _cached("attributes", (paths, list(map(tuple, dicts)), types, values), make)


def _cached(name: str, sources: Any, make: Callable[[], Node]) -> Node:
    """Return the last save's part of the record if ``sources`` are equal, or else ``make()``."""
    last = _last.get(name)
    if last is None or last[0] != sources:
        last = _last[name] = sources, make()
    return last[1]


def _views(index: TensorIndex) -> Node:
    """Return the record of tensors that overlap in memory: their paths, offsets and strides."""
    views = index.views
    if not views:
        return dict_node({})
    tensors = map(index.tensors.__getitem__, map(operator.itemgetter(0), views))
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    storages = list(map(operator.sub, addresses, map(operator.itemgetter(1), views)))
    owners = {storage: index.numbers_at(storage) for storage in set(storages)}

    def make() -> Node:
        members: dict[int, dict[int, View]] = {storage: {} for storage in owners}
        for storage, numbers in owners.items():
            for number in numbers:
                members[storage][number] = number, 0, index.tensors[number].stride()
        for storage, view in zip(storages, views, strict=True):
            members[storage][view[0]] = view
        groups = chain.from_iterable(_groups(index, each.values()) for each in members.values())
        return links.views_node(groups)

    return _cached("views", (views, storages, owners, index.entries[:]), make)


def _groups(
    index: TensorIndex, views: Iterable[View]
) -> Iterator[tuple[int, int, list[links.ViewRow]]]:
    """Yield each group of overlapping views of one storage, with its range of bytes."""
    spans = []
    for view in views:
        tensor = index.tensors[view[0]]
        if tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            stop = view[1] + boxes.span(tensor.shape, view[2]) * tensor.itemsize
            spans.append((view[1], stop, (index.entries[view[0]].path, view[1], view[2])))
    return links.overlapping(spans)


SEEN_THROUGH = frozenset((tags.PER_RANK, tags.STATEFUL))
"""Wrappers that may stand around one occurrence of a repeated value, and not around another."""
_NOT_SAVED = {"t": tags.LIST, "v": []}
_ABSENT: Any = object()
_Member = tuple[torch.Tensor, int, list[int]]
"""A tensor, and the offset in bytes and the strides that it had."""


@dataclass
class PathLinks:
    """The links that ``build`` must restore at one key path, and those below it by key."""

    below: dict[str | int, PathLinks] = field(default_factory=dict)
    same: KeyPath | None = None
    """All the values with the same path here are one object."""
    attributes: Node = None

    def at(self, path: KeyPath) -> PathLinks | None:
        """Return the links at a key path below this one, or ``None`` if there are none."""
        found: PathLinks | None = self
        for key in path:
            found = found and found.below.get(key)
        return found

    def add(self, path: KeyPath) -> PathLinks:
        """Return the links at a key path below this one, and create them if they are new."""
        found = self
        for key in path:
            found = found.below.setdefault(key, PathLinks())
        return found

    def map_attributes(self, change: Callable[[Node], Node]) -> PathLinks:
        """Return a copy in which ``change`` has been applied to each node of attributes."""
        below = {key: each.map_attributes(change) for key, each in self.below.items()}
        return PathLinks(below, self.same, self.attributes and change(self.attributes))


class Links:
    """Reads and checks the record of the links between the values of ``tree``.

    A link to a key that has been pruned from the tree is dropped. So is one that differed between
    ranks.
    """

    def __init__(self, extra: Node, tree: Node) -> None:
        record = dict(walk.children(extra)).get(SECTION)
        self._is_complete = record is not None
        self._firsts: dict[KeyPath, KeyPath] = {}
        self.by_path = PathLinks()
        self.repeats: dict[KeyPath, KeyPath] = {}
        """Each path of a repeated value, with the one path that stands for all of them."""
        self.attribute_nodes: list[Node] = []
        self._tree = tree
        self._digests: dict[KeyPath, bytes | None] = {}
        self._children: dict[KeyPath, dict[str | int, Node]] = {}
        parts = {name: walk.children(node) for name, node in walk.children(record)}
        self._views = [text for _, text in parts.get("views", ()) if type(text) is str]
        for key, first in parts.get("same", ()):
            if type(first) is str:
                self._link_same(
                    checked_path(_parse_json(f"[{key}]")), checked_path(_parse_json(f"[{first}]"))
                )
            else:
                self._is_complete = False
        for key, node in parts.get("attributes", ()):
            path = checked_path(_parse_json(f"[{key}]"))
            if walk.tag_of(node) == tags.DICT and self._find(path) is not _ABSENT:
                items = [_NOT_SAVED if has_ranked(item) else item for item in node["v"]]
                self.by_path.add(path).attributes = node = {**node, "v": items}
                self.attribute_nodes.append(node)

    def origin(self, path: KeyPath) -> KeyPath | None:
        """Return the one path that stands for all occurrences of the container at ``path``.

        Return ``None`` if the checkpoint does not record which containers were one object.
        """
        return self._firsts.get(path, path) if self._is_complete else None

    def _find(self, path: KeyPath) -> Node:
        """Return the tree's node at a key path, or ``_ABSENT``."""
        if not path:
            return self._tree
        if (parent := path[:-1]) not in self._children:
            node = self._find(parent)
            is_pickle = walk.tag_of(node) == tags.PICKLE  # Its tensors are keyed by position.
            self._children[parent] = dict(
                enumerate(node["p"]) if is_pickle else walk.children(node)
            )
        return self._children[parent].get(path[-1], _ABSENT)

    def _link_same(self, path: KeyPath, first: KeyPath) -> None:
        """Link two paths as one object, if the tree still has equal nodes at both."""
        self._firsts[path] = first
        if (found := self._digest(path)) is not None and found == self._digest(first):
            self.by_path.add(path).same = self.by_path.add(first).same = first
            self.repeats[first] = self.repeats[path] = first

    def _digest(self, path: KeyPath) -> bytes | None:
        """Return the hash of the node at a path, or ``None`` for a scalar, a tensor or no node."""
        if path not in self._digests:
            node = self._find(path)
            while walk.tag_of(node) in SEEN_THROUGH:
                node = node["w"]
            self._digests[path] = digest(encode_json(node)) if type(node) is dict else None
        return self._digests[path]

    def view_ids(self) -> set[int]:
        """Return the ids of the tensors that overlapped another, which ``share_memory`` needs."""
        paths = (path for text in self._views for path, _, _ in _parse_views(text))
        nodes = (walk.unwrap(self._find(path)) for path in paths)
        return {node[0] for node in nodes if type(node) is list}

    def share_memory(
        self, tensors: Mapping[int, torch.Tensor], fixed: Collection[int] | None = None
    ) -> None:
        """Turn filled tensors, given by id, into views of one storage wherever they overlapped.

        ``fixed`` has the ``id()`` of each that must keep its memory. If it is given, no new storage
        is made.
        """
        unused = dict(tensors) if self._views else {}
        for text in self._views:
            spans: dict[torch.device, list[tuple[int, int, _Member]]] = {}
            for path, offset, steps in _parse_views(text):
                node = walk.unwrap(self._find(path))
                tensor = unused.pop(node[0], None) if type(node) is list else None
                if tensor is None or tensor.is_meta or not tensor.numel():
                    continue
                if len(steps) == tensor.dim() and offset % tensor.itemsize == 0:
                    stop = offset + boxes.span(tensor.shape, steps) * tensor.itemsize
                    member = tensor, offset, steps
                    spans.setdefault(tensor.device, []).append((offset, stop, member))
            for on_device in spans.values():
                for start, stop, members in links.overlapping(on_device):
                    _share_storage(members, start, stop, fixed)


def _share_storage(
    members: list[_Member], start: int, stop: int, fixed: Collection[int] | None
) -> None:
    """Make tensors into views of one storage for the bytes from ``start`` to ``stop``.

    A tensor whose values that would change keeps its own memory.
    """
    if stop - start > limits.TENSOR_BYTES:
        raise MalformedError("its record of views asks for too much memory")
    first = members[0][0]
    whole = next(
        (
            tensor
            for tensor, offset, steps in members
            if (offset, tensor.nbytes, tuple(steps)) == (start, stop - start, tensor.stride())
        ),
        None,
    )
    if fixed is not None and (whole is None or whole.storage_offset()):
        return
    if whole is not None:
        storage = whole.untyped_storage()
    elif first.is_cpu:  # NumPy's zeros take memory only for the pages that are written.
        storage = torch.from_numpy(np.zeros(stop - start, np.uint8)).untyped_storage()
    else:
        storage = first.new_zeros(stop - start, dtype=torch.uint8).untyped_storage()
    views = [
        tensor.detach().new_empty(0).set_(storage, (at - start) // tensor.itemsize, tensor.shape, s)
        for tensor, at, s in members
    ]
    for view, (tensor, _, steps) in zip(views, members, strict=True) if whole is None else ():
        once = tuple(slice(None if step else 1) for step in steps)  # Of an expanded view.
        _bits(view)[once].copy_(_bits(tensor)[once])
    for view, (tensor, _, _) in zip(views, members, strict=True):
        # A tool may have changed or cast one of them since, and the stored values always win.
        if (
            tensor is not whole
            and id(tensor) not in (fixed or ())
            and tensor.data_ptr() != view.data_ptr()
            and same_bits(_bits(view), _bits(tensor))
        ):
            tensor.data = view


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view that can be copied, which a dtype of fewer than eight bits cannot be."""
    return tensor.detach().view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError("its record of links is not JSON") from None


def checked_path(keys: Any) -> KeyPath:
    """Return stored keys as a key path, or raise ``MalformedError``."""
    if type(keys) is list and len(keys) <= limits.NESTING and {str, int} >= set(map(type, keys)):
        return tuple(keys)
    raise MalformedError("its record of links has a malformed key path")


def _parse_views(text: str) -> list[tuple[KeyPath, int, list[int]]]:
    """Return the path, offset and strides of each view in one stored group, after checking them."""
    rows, found = _parse_json(text), []
    for row in rows if type(rows) is list else [None]:
        match row:
            case [path, offset, list(steps)] if all(
                type(number) is int and 0 <= number < 1 << 62 for number in (offset, *steps)
            ):
                found.append((checked_path(path), offset, steps))
            case _:
                raise MalformedError("its record of views is malformed")
    return found
