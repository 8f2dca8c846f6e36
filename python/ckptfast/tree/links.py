"""Records what a tree cannot show: overlapping views, repeated containers, and attributes.

The tree stores each of those values in full, so a reader that ignores this record still gets every
value. docs/format-values.md specifies the record, and ``tree/relinking.py`` reads it.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch

from ckptfast.format import strides
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import SCALARS, Node
from ckptfast.records import KeyPath
from ckptfast.tree.index import TensorIndex, View

T = TypeVar("T")
Encode = Callable[[dict[str, Any], KeyPath], Node]
"""Makes the node of the attributes of the value at a key path."""

SECTION = "links"
"""The key of the record in a checkpoint's ``extra``."""
ALIGNMENT = 16

_last: dict[str, tuple[Any, Node]] = {}
"""Each costly part of the last record, after all that it was made from. It holds no tensor."""


class Unvisited(NamedTuple):
    """Dicts of tensors whose nodes the walk has taken from the last save."""

    path: KeyPath
    labels: Sequence[str | int]
    values: Sequence[Any]


class LinkRecorder:
    def __init__(self) -> None:
        self.unvisited: list[Unvisited] = []
        self._seen: dict[int, tuple[Any, KeyPath]] = {}
        self._repeats: dict[KeyPath, KeyPath] = {}

    def visit(self, value: Any, path: KeyPath) -> None:
        """Note a mutable value. It is kept alive, so that no other value takes its ``id``."""
        first = self._seen.setdefault(id(value), (value, path))[1]
        if first is not path and first != path:
            self._repeats[path] = first

    def close(self, index: TensorIndex, keeps: Callable[[KeyPath], bool] | None) -> None:
        """End the search, since the tree is complete. ``keeps`` says which keys are selected."""
        self._parts = {"views": _views(index), "same": self._same()}
        found = index.with_attributes[:]
        self._attributes = found if keeps is None else [each for each in found if keeps(each[0])]

    def node(self, encode: Encode) -> Node:
        """Return the record. Call ``close`` first."""
        parts = {**self._parts, "attributes": self._attributes_node(encode)}
        return dict_node({name: node for name, node in parts.items() if node["k"]})

    def _same(self) -> Node:
        ids = set(map(id, chain.from_iterable(each.values for each in self.unvisited)))
        count = sum(len(each.values) for each in self.unvisited)
        if len(ids) < count or not ids.isdisjoint(self._seen):
            for path, labels, values in self.unvisited:
                for label, value in zip(labels, values, strict=True):
                    self.visit(value, (*path, label))
        groups: dict[KeyPath, list[str]] = {}
        for path, first in self._repeats.items():
            groups.setdefault(first, [_name(first)]).append(_name(path))
        # Sorted, since all ranks must agree, whichever occurrence each has met first.
        ordered = sorted(map(sorted, groups.values()))
        return dict_node({other: least for least, *others in ordered for other in others})

    def _attributes_node(self, encode: Encode) -> Node:
        found = self._attributes

        def make() -> Node:
            nodes = ((_name(path), encode(attributes, path)) for path, attributes in found)
            return dict_node({key: node for key, node in nodes if node["k"]})

        dicts = list(map(operator.itemgetter(1), found))
        values = list(chain.from_iterable(map(dict.values, dicts)))
        if not SCALARS.issuperset(types := list(map(type, values))):
            return make()
        paths = list(map(operator.itemgetter(0), found))
        return _cached("attributes", (paths, list(map(tuple, dicts)), types, values), make)


def _cached(name: str, sources: Any, make: Callable[[], Node]) -> Node:
    last = _last.get(name)
    if last is None or last[0] != sources:
        last = _last[name] = sources, make()
    return last[1]


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _name(path: KeyPath) -> str:
    """It has no brackets, since a manifest may hold only so many."""
    return _text(path)[1:-1]


def _views(index: TensorIndex) -> Node:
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
        return dict_node({_name(rows[0][0]): _text(rows) for rows in sorted(groups, key=_first)})

    return _cached("views", (views, storages, owners, index.entries[:]), make)


def _first(rows: list[Any]) -> str:
    return _name(rows[0][0])


def _groups(index: TensorIndex, views: Iterable[View]) -> Iterator[list[Any]]:
    """The rows of each group of overlapping views of one storage."""
    spans = []
    for view in views:
        tensor = index.tensors[view[0]]
        if tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            stop = view[1] + strides.span(tensor.shape, view[2]) * tensor.itemsize
            spans.append((view[1], stop, view))
    for start, _, group in overlapping(spans):
        yield [(index.entries[number].path, at - start, steps) for number, at, steps in group]


def overlapping(spans: Iterable[tuple[int, int, T]]) -> Iterator[tuple[int, int, list[T]]]:
    """Group byte ranges that overlap. Yield each group of two or more, with an aligned range."""
    groups: list[list[Any]] = []
    for start, stop, item in sorted(spans, key=operator.itemgetter(0)):
        if groups and start < groups[-1][1]:
            groups[-1][1] = max(groups[-1][1], stop)
            groups[-1][2].append(item)
        else:
            groups.append([start - start % ALIGNMENT, stop, [item]])
    return ((start, stop, items) for start, stop, items in groups if len(items) > 1)
