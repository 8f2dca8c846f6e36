"""Reads the record of ``tree/links.py``, which nobody vouches for, and makes views share memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ckptfast.format import limits, strides, tags, walk
from ckptfast.format.container import digest
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError
from ckptfast.format.sharded.merge import has_ranked
from ckptfast.records import KeyPath
from ckptfast.tree.index import same_bits
from ckptfast.tree.links import SECTION, overlapping

SEEN_THROUGH = frozenset((tags.PER_RANK, tags.STATEFUL))
"""Wrappers that may stand around one occurrence of a repeated value, and not around another."""
_NOT_SAVED = {"t": tags.LIST, "v": []}
_ABSENT: Any = object()
_Member = tuple[torch.Tensor, int, list[int]]
"""A tensor, and the offset in bytes and the strides that it had."""


@dataclass
class Marks:
    """What ``build`` must do at one key path, and below it."""

    below: dict[str | int, Marks] = field(default_factory=dict)
    same: KeyPath | None = None
    """All the values with this mark are one object."""
    attributes: Node = None

    def at(self, path: KeyPath) -> Marks | None:
        found: Marks | None = self
        for key in path:
            found = found and found.below.get(key)
        return found

    def add(self, path: KeyPath) -> Marks:
        found = self
        for key in path:
            found = found.below.setdefault(key, Marks())
        return found

    def map_attributes(self, change: Callable[[Node], Node]) -> Marks:
        below = {key: marks.map_attributes(change) for key, marks in self.below.items()}
        return Marks(below, self.same, self.attributes and change(self.attributes))


class Links:
    """The links between the values of ``tree``, which may have been pruned.

    A link to a key that the tree lacks is dropped. So is one that differed between ranks.
    """

    def __init__(self, extra: Node, tree: Node) -> None:
        record = dict(walk.children(extra)).get(SECTION)
        self._is_complete = record is not None
        self._firsts: dict[KeyPath, KeyPath] = {}
        self.marks = Marks()
        self.attribute_nodes: list[Node] = []
        self._tree = tree
        self._digests: dict[KeyPath, bytes | None] = {}
        self._children: dict[KeyPath, dict[str | int, Node]] = {}
        parts = {name: walk.children(node) for name, node in walk.children(record)}
        self._views = [text for _, text in parts.get("views", ()) if type(text) is str]
        for key, first in parts.get("same", ()):
            if type(first) is str:
                self._mark_same(_path(_parsed(f"[{key}]")), _path(_parsed(f"[{first}]")))
            else:
                self._is_complete = False
        for key, node in parts.get("attributes", ()):
            path = _path(_parsed(f"[{key}]"))
            if walk.tag_of(node) == tags.DICT and self._find(path) is not _ABSENT:
                items = [_NOT_SAVED if has_ranked(item) else item for item in node["v"]]
                self.marks.add(path).attributes = node = {**node, "v": items}
                self.attribute_nodes.append(node)

    def origin(self, path: KeyPath) -> KeyPath | None:
        """One path that stands for all those of a container. ``None`` if that is not recorded."""
        return self._firsts.get(path, path) if self._is_complete else None

    def _find(self, path: KeyPath) -> Node:
        if not path:
            return self._tree
        if (parent := path[:-1]) not in self._children:
            self._children[parent] = dict(walk.children(self._find(parent)))
        return self._children[parent].get(path[-1], _ABSENT)

    def _mark_same(self, path: KeyPath, first: KeyPath) -> None:
        self._firsts[path] = first
        if (found := self._digest(path)) is not None and found == self._digest(first):
            self.marks.add(path).same = self.marks.add(first).same = first

    def _digest(self, path: KeyPath) -> bytes | None:
        if path not in self._digests:
            node = self._find(path)
            while walk.tag_of(node) in SEEN_THROUGH:
                node = node["w"]
            self._digests[path] = digest(encode_json(node)) if type(node) is dict else None
        return self._digests[path]

    def share_memory(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """Turn filled tensors, given by id, into views of one storage wherever they overlapped."""
        unused = dict(tensors) if self._views else {}
        for text in self._views:
            spans: dict[torch.device, list[tuple[int, int, _Member]]] = {}
            for path, offset, steps in _rows(text):
                node = walk.unwrap(self._find(path))
                tensor = unused.pop(node[0], None) if type(node) is list else None
                if tensor is None or tensor.is_meta or not tensor.numel():
                    continue
                if len(steps) == tensor.dim() and offset % tensor.itemsize == 0:
                    stop = offset + strides.span(tensor.shape, steps) * tensor.itemsize
                    member = tensor, offset, steps
                    spans.setdefault(tensor.device, []).append((offset, stop, member))
            for on_device in spans.values():
                for start, stop, members in overlapping(on_device):
                    _share(members, start, stop)


def _share(members: list[_Member], start: int, stop: int) -> None:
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
        if tensor is not whole and same_bits(_bits(view), _bits(tensor)):
            tensor.data = view


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """The dtypes of fewer than eight bits cannot be copied as they are."""
    return tensor.detach().view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError("its record of links is not JSON") from None


def _path(keys: Any) -> KeyPath:
    if type(keys) is list and len(keys) <= limits.NESTING and {str, int} >= set(map(type, keys)):
        return tuple(keys)
    raise MalformedError("its record of links has a malformed key path")


def _rows(text: str) -> list[tuple[KeyPath, int, list[int]]]:
    rows, found = _parsed(text), []
    for row in rows if type(rows) is list else [None]:
        match row:
            case [path, offset, list(steps)] if all(
                type(number) is int and 0 <= number < 1 << 62 for number in (offset, *steps)
            ):
                found.append((_path(path), offset, steps))
            case _:
                raise MalformedError("its record of views is malformed")
    return found
