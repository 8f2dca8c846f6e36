"""Walks over containers and plain data to make their nodes. ``flatten.py`` adds the tensors."""

from __future__ import annotations

import argparse
import contextlib
import enum
import json
import math
import operator
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ckptfast.format import limits, tables, tags, walk
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import SCALARS, Node
from ckptfast.format.schema import REQUIRES_GRAD, Kind, MalformedError
from ckptfast.format.walk import INT_LIMIT, SURROGATE
from ckptfast.records import KeyPath
from ckptfast.tree import atoms, instances, leaves, pickles
from ckptfast.tree.dtensors import PLAIN_TENSORS
from ckptfast.tree.index import TensorIndex, flags_of
from ckptfast.tree.links import LinkRecorder
from ckptfast.tree.refusal import NeedsPickle, Refusal, report
from ckptfast.tree.registry import is_trusted, qualified_name
from ckptfast.tree.select import Selection
from ckptfast.tree.stages import is_module

Handlers = dict[type, Callable[[Any, Any, KeyPath, Kind], Node]]
"""The methods that make nodes, by a value's exact type. That of ``object`` takes the rest."""

_NODE_BYTES, _ITEM_BYTES, _CHARACTER_BYTES = 256, 32, 12
_TEXTS = frozenset((str, bytes, bytearray))
_MOST_REFUSALS = 10_000
"""The walk ends here, since a web of cycles has no end of paths."""


class Walker:
    """Turns values into nodes, and collects the refusals so that one error can name them all.

    ``handlers`` has the method for each type. Each takes a value, its key path, and the ``Kind``
    that its tensors get, and returns its node.
    """

    def __init__(self, handlers: Handlers, allow_pickle: bool, selection: Selection | None) -> None:
        self.index = TensorIndex()
        self.links = LinkRecorder()
        self._handlers, self._fallback = handlers, handlers[object]
        self._allow_pickle = allow_pickle
        self._selection = selection
        self._ancestors: dict[int, Any] = {}
        self._deepest: KeyPath | None = None
        self._inline = False
        """Set within keys, sets, attributes and simple atoms, which refer to no tensor."""
        self._refusals: list[Refusal] = []
        self.bulk = 0
        """A generous estimate of the bytes of the tree as JSON, which is slow to find out."""

    def _check(self, tree: Node) -> None:
        """Raise one error for all the values that were refused, or if the tree is nested too
        deeply.
        """
        if self._deepest is not None and not self._refusals:
            try:  # One value can take a few levels of nodes.
                walk.validate(tree, len(self.index.entries))
            except MalformedError:
                self._refusals.append(_too_deep_error())
                self._refusals[0].path = self._deepest
        if self._refusals:
            raise report(self._refusals)

    def _refuse(self, refusal: Refusal, value: Any, path: KeyPath) -> Node:
        """Remember a refusal, unless its value is not selected, and return a node to go on with."""
        if self._inline:
            raise refusal
        refusal.path, selection = path, self._selection
        is_open = isinstance(value, Mapping | list | tuple) or leaves.is_stateful(value)
        if selection is None or (selection.may_keep if is_open else selection.keeps)(path):
            self._refusals.append(refusal)
            if len(self._refusals) >= _MOST_REFUSALS:
                raise report(self._refusals, complete=False)
        return None

    def node(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of any value.

        A value that is refused gets ``None``, and ``_check`` raises.
        """
        cls = type(value)
        self.bulk += _NODE_BYTES + (_CHARACTER_BYTES * len(value) if cls in _TEXTS else 0)
        if cls is not dict and (
            value is None
            or cls is bool
            or (cls is int and -INT_LIMIT <= value < INT_LIMIT)
            or (cls is float and math.isfinite(value))
            or (cls is str and (value.isascii() or not SURROGATE.search(value)))
        ):
            return value
        # A module that is left out still names its parameters for an optimizer.
        if (
            self._selection is not None
            and not (self._inline or is_module(value))
            and self._selection.ignores(path)
        ):
            return None
        ancestors, identity = self._ancestors, id(value)
        if identity in ancestors:
            cycle = Refusal("it contains itself. Break the cycle, or register its class.")
            return self._refuse(cycle, value, path)
        if len(ancestors) >= DEEP:
            if len(ancestors) > limits.NESTING:
                return self._refuse(_too_deep_error(), value, path)
            self._deepest = max(self._deepest or (), path, key=len)
        ancestors[identity] = value
        if (cls in _MUTABLE or (cls not in self._handlers and _may_be_mutable(value))) and (
            not self._inline
        ):
            self.links.visit(value, path)
        try:
            try:
                return self._handlers.get(cls, self._fallback)(self, value, path, kind)
            except NeedsPickle:
                if not self._allow_pickle:
                    raise
            return self._pickle(value, path, kind)
        except Refusal as refusal:
            return self._refuse(refusal, value, path)
        finally:
            del ancestors[identity]

    def _values(
        self, keys: Sequence[str | int], values: Iterable[Any], path: KeyPath, kind: Kind
    ) -> list[Node]:
        """Return the nodes of a container's values, with a quick path for plain tensors."""
        result: list[Node] = []
        add_dense, general = self.index.add_dense, self.node
        shortcut = None if self._inline else torch.Tensor
        for key, value in zip(keys, values):  # noqa: B905 (a keyword makes zip slow to call)
            here = path + (key,)  # noqa: RUF005 (twice as fast)
            node = None
            if type(value) is shortcut:
                try:
                    node = add_dense(value, here, kind, REQUIRES_GRAD if value.requires_grad else 0)
                except Refusal as refusal:
                    result.append(self._refuse(refusal, value, here))
                    continue
            result.append(node or general(value, here, kind))
        self.bulk += _ITEM_BYTES * len(result)
        return result

    def inline_nodes(self, values: Iterable[Any], path: KeyPath) -> list[Node]:
        """Return the nodes of values that may hold no tensor, such as keys.

        A refusal raises at once.
        """
        before, self._inline = self._inline, True
        try:
            return [self.node(value, path, "other") for value in values]
        finally:
            self._inline = before

    def _need_index(self, value: Any) -> None:
        """Raise if a value that needs tensors stands where none can be stored, as in a key or a
        set.
        """
        if self._inline:
            raise Refusal(
                f"a {type(value).__name__} cannot be in a key, a set, a slice or _metadata. "
                "Use a name or a position as the key, or a list."
            )

    def _keys(self, mapping: Any, path: KeyPath) -> tuple[list[Node], list[str | int]]:
        """Return the nodes of a mapping's keys, and the labels that stand for them in paths."""
        keys = list(mapping)
        if _ONLY_STR.issuperset(map(type, keys)) and (text := "".join(keys)).isascii():
            self.bulk += _CHARACTER_BYTES * len(text)
            return keys, keys
        self._count_bulk(keys)
        if all(map(walk.is_plain_key, keys)):
            return keys, keys
        leaves.check_hashes(keys)
        labels = walk.path_keys(keys)
        return [
            key
            if key is label
            else {"t": tags.KEY, "w": self.inline_nodes([key], (*path, label))[0], "a": label}
            for key, label in zip(keys, labels, strict=True)
        ], labels

    def _count_bulk(self, items: list[Any]) -> None:
        """Add the size of a list of scalars to the estimate ``bulk``."""
        self.bulk += _ITEM_BYTES * len(items)
        if str in map(type, items):
            self.bulk += _CHARACTER_BYTES * sum(len(item) for item in items if type(item) is str)

    def _dict(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a mapping, with a quick path for one that holds only scalars."""
        keys, labels = self._keys(value, path)
        values = value.values()
        if len(keys) > 8 and type(next(iter(values))) in SCALARS and leaves.are_own_nodes(values):
            self._count_bulk(nodes := list(values))
        else:
            nodes = self._values(labels, values, path, kind)
        return {"t": tags.DICT, "k": keys, "v": nodes}

    def _counter(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``collections.Counter``."""
        return {**self._dict(value, path, kind), "t": tags.COUNTER}

    def _defaultdict(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``defaultdict``, which stores its factory by name."""
        factory = value.default_factory
        name = None if factory is None else leaves.name_of(factory, "its default_factory")
        return {**self._dict(value, path, kind), "t": tags.DEFAULTDICT, "a": name}

    def _namespace(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of an ``argparse.Namespace`` or a ``SimpleNamespace``."""
        tag = tags.NAMESPACE if type(value) is argparse.Namespace else tags.SIMPLE_NAMESPACE
        return {**self._dict(vars(value), path, kind), "t": tag}

    def _ordered_dict(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of an ``OrderedDict``, and note its attributes for ``links.py``."""
        if vars(value).keys() - {"_metadata"} and not self._inline:
            others = {name: item for name, item in vars(value).items() if name != "_metadata"}
            self.index.with_attributes.append((path, others))
        return self._as_ordered(self._dict(value, path, kind), value, path)

    def _inner_state(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a loaded ``InnerState``, as that of the object which it came from."""
        node = (self._ordered_dict if vars(value) else self._dict)(value, path, kind)
        return {"t": tags.STATEFUL, "w": node}

    def attributes_node(self, attributes: dict[str, Any], path: KeyPath, tensors: bool) -> Node:
        """Return the node of a value's Python attributes. ``tensors`` allows tensors among them.

        Each attribute becomes a list of its value, or an empty list if that cannot be saved.
        Frameworks put hooks and process groups on parameters, so nothing here is refused.
        """
        before, self._allow_pickle, nodes = self._allow_pickle, False, {}
        for name, value in list(attributes.items()):
            if not walk.is_plain_key(name) or str(name).startswith("_ckptfast"):
                continue
            items: list[Node] = []
            with contextlib.suppress(Refusal):
                if type(value) not in PLAIN_TENSORS:
                    items = self.inline_nodes([value], (*path, name))
                elif tensors and (
                    node := self.index.add_dense(value, (*path, name), "other", flags_of(value))
                ):
                    items = [node]
            with contextlib.suppress(MalformedError):  # It may be nested too deeply.
                walk.validate({"t": tags.LIST, "v": items}, limits.TENSORS, _ATTRIBUTE_LEVELS)
                nodes[name] = {"t": tags.LIST, "v": items}
            nodes.setdefault(name, {"t": tags.LIST, "v": []})
        self._allow_pickle = before
        return dict_node(nodes)

    def _as_ordered(self, node: dict[str, Any], value: Any, path: KeyPath) -> Node:
        """Turn a dict's node into that of an ``OrderedDict``, with the value's ``_metadata``."""
        node["t"] = tags.ORDERED_DICT
        metadata = getattr(value, "_metadata", None)
        if metadata is None:
            return node
        if not isinstance(metadata, dict) or self._inline:
            raise _bad_metadata_error()
        stored = {}
        for prefix, entry in metadata.items():
            if type(prefix) is not str or not isinstance(entry, dict):
                raise _bad_metadata_error()
            version = entry.get("version")
            if type(version) is int and len(entry) == 1 and 0 <= version < INT_LIMIT:
                stored[prefix] = version
            else:
                stored[prefix] = self.inline_nodes([entry], (*path, "_metadata", prefix))[0]
        node["a"] = {"metadata": stored}
        return node

    def _sequence(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a list, tuple or deque. Many similar dicts become a table."""
        items: Sequence[Node] | None
        if len(value) > 8 and leaves.are_own_nodes(value):
            self._count_bulk(items := list(value))
        elif len(value) >= tables.FEWEST_ROWS and (items := self._table(value, path)):
            self.bulk += 2 * items.characters()  # Each may be escaped once more.
            for position, row in leaves.shared_items(value):
                self.links.visit(row, (*path, position))
            for position, key in leaves.shared_lists(value) if items.has_lists() else ():
                self.links.visit(value[position][key], (*path, position, key))
        else:
            items = self._values(range(len(value)), value, path, kind)
        if type(value) is deque:
            return {"t": tags.DEQUE, "v": items, "a": value.maxlen}
        return {"t": tags.LIST if type(value) is list else tags.TUPLE, "v": items}

    def _table(self, rows: Any, path: KeyPath) -> tables.Table | None:
        """Return rows as a table of columns if they are flat dicts, or else ``None``."""
        if self._inline or len(self._ancestors) > DEEP - tables.LEVELS:
            return None
        keys = chain.from_iterable(rows)
        if not (leaves.are_flat_dicts(rows) and _ONLY_STR.issuperset(map(type, keys))):
            return None

        def nodes(cells: list[Any]) -> tables.Column:
            is_ready = {float}.issuperset(map(type, cells)) or leaves.are_own_nodes(cells)
            return cells if is_ready else self.inline_nodes(cells, path)

        def columns(keys: tuple[str, ...], group: list[Any]) -> Iterator[Any]:
            self._count_bulk(list(keys))
            for key in keys:
                cells = list(map(operator.itemgetter(key), group))
                if {list}.issuperset(map(type, cells)):
                    items = list(chain.from_iterable(cells))
                    yield tables.Lists(list(map(len, cells)), nodes(items))
                else:
                    yield nodes(cells)

        try:
            return tables.make_table(map(tuple, rows), rows, columns)
        except Refusal:  # The walk over each row will name the key.
            return None

    def _set(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a set or frozen set, with its items in a fixed order."""
        leaves.check_hashes(value)
        parts = self.inline_nodes(value, path)
        # Equal sets must give equal nodes, whatever the hash seed of the process.
        parts.sort(key=None if {type(part) for part in parts} in ({int}, {str}) else json.dumps)
        return {"t": tags.SET if type(value) is set else tags.FROZENSET, "p": parts}

    def _atom(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of an immutable value that ``atoms.py`` knows, such as a date."""
        atom = atoms.BY_TYPE[type(value)]
        return {"t": atom.tag, "p": self.inline_nodes(atom.split(value), path)}

    def _bytes(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of ``bytes`` or a ``bytearray``."""
        tag = tags.BYTES if type(value) is bytes else tags.BYTEARRAY
        return {"t": tag, "p": [leaves.blob(value, path, None if self._inline else self.index)]}

    def _pickle(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a pickled value, whose tensors are stored as ordinary ones."""
        data, tensors = pickles.dumps(value, external_tensors=not self._inline)
        self.bulk += _CHARACTER_BYTES * len(data)
        parts = [leaves.blob(data, path, None if self._inline else self.index)]
        parts += self._values(range(1, len(tensors) + 1), tensors, path, kind)
        return {"t": tags.PICKLE, "p": parts, "a": qualified_name(type(value))}

    def _prefers_pickle(self, value: Any) -> bool:
        """Return whether pickles are allowed, and only one would bring back the value's class."""
        cls = type(value)
        return self._allow_pickle and not is_trusted(cls) and "<" not in cls.__qualname__

    def _instance(self, value: Any, path: KeyPath, kind: Kind) -> Node:
        """Return the node of an enum member, dataclass, named tuple or trusted object, or else
        ``None``.
        """
        cls = type(value)
        if cls not in instances.STAND_INS and self._prefers_pickle(value):
            return None
        attributes = {"class": instances.saved_name(value)}
        if isinstance(value, enum.Enum | instances.MemberStandIn):
            parts = self.inline_nodes(instances.member_parts(value), path)
            return {"t": tags.ENUM, "p": parts, "a": attributes}
        if (form := instances.kind_of(cls)) is not None:
            fields: dict[str, Any] | None = instances.fields_of(value)
        elif self._allow_pickle or isinstance(value, torch.Tensor) or not is_trusted(cls):
            return None
        else:
            form, fields = instances.OBJECT, instances.reduce(value)
        if fields is None:
            return None
        inner = self._dict(fields, path, kind)
        return {"t": tags.INSTANCE, "w": inner, "a": {**attributes, "kind": form}}


def _may_be_mutable(value: Any) -> bool:
    """Return whether a value may be mutable, so that two references to it must stay one object."""
    return not (callable(value) or isinstance(value, _UNCHANGING))


def _bad_metadata_error() -> Refusal:
    return Refusal("its _metadata is not a dict of plain dicts by module name. Delete it.")


def _too_deep_error() -> Refusal:
    return Refusal(f"it is nested more than {limits.NESTING} levels deep. Make the state flatter.")


DEEP = limits.NESTING // 4
_ATTRIBUTE_LEVELS = limits.NESTING - 8
_MUTABLE = frozenset(
    (
        *(dict, OrderedDict, Counter, defaultdict, list, deque, set, bytearray),
        *(argparse.Namespace, types.SimpleNamespace),
    )
)
_UNCHANGING = torch.Tensor, np.generic, np.dtype, enum.Enum, tuple
"""A tensor is among them because its ties are found by its memory."""
_ONLY_STR = frozenset((str,))
PLAIN_DATA: Handlers = {
    **dict.fromkeys(atoms.BY_TYPE, Walker._atom),
    **dict.fromkeys((list, tuple, deque), Walker._sequence),
    **dict.fromkeys((set, frozenset), Walker._set),
    **dict.fromkeys((bytes, bytearray), Walker._bytes),
    **dict.fromkeys((argparse.Namespace, types.SimpleNamespace), Walker._namespace),
    dict: Walker._dict,
    OrderedDict: Walker._ordered_dict,
    Counter: Walker._counter,
    defaultdict: Walker._defaultdict,
}
