"""Makes the parts of the ``links`` record, for a save and for the reader of ``torch.save`` files.

docs/reference/format/extra.md specifies the record, and ``tree/links.py`` reads it.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.records import KeyPath

T = TypeVar("T")
ViewRow = tuple[KeyPath, int, tuple[int, ...]]
"""A view's key path, its offset in bytes, and its strides."""

SECTION = "links"
"""The key of the record in a checkpoint's ``extra``."""
ALIGNMENT = 16


def record_node(views: Node, same: Node, attributes: Node) -> Node:
    """Return the whole record, without its empty parts."""
    parts = {"views": views, "same": same, "attributes": attributes}
    return dict_node({name: node for name, node in parts.items() if node["k"]})


def views_node(groups: Iterable[tuple[int, int, list[ViewRow]]]) -> Node:
    """Return the record of the groups of views that ``overlapping`` has found."""
    texts = {
        _name(rows[0][0]): _compact_json([(path, at - start, steps) for path, at, steps in rows])
        for start, _, rows in groups
    }
    return dict_node(dict(sorted(texts.items())))


def same_node(repeats: Iterable[tuple[KeyPath, KeyPath]]) -> Node:
    """Return the record of repeated containers, given each later key path with the first one."""
    groups: dict[KeyPath, list[str]] = {}
    for path, first in repeats:
        groups.setdefault(first, [_name(first)]).append(_name(path))
    # Sorted, since all ranks must agree, whichever occurrence each has met first.
    ordered = sorted(map(sorted, groups.values()))
    return dict_node({other: least for least, *others in ordered for other in others})


def attributes_node(nodes: Iterable[tuple[KeyPath, Node]]) -> Node:
    """Return the record of attributes, given a dict node of them for each key path."""
    return dict_node({_name(path): node for path, node in nodes if node["k"]})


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


def _compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _name(path: KeyPath) -> str:
    """Return a key path as JSON without its brackets, since a manifest may hold only so many."""
    return _compact_json(path)[1:-1]
