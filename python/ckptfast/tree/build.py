"""Builds live objects from a tree of nodes, which comes from a file and may be malformed."""

from __future__ import annotations

import argparse
import base64
import pickle
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from ckptfast.errors import UnsupportedTypeError, warn
from ckptfast.format import tags, walk
from ckptfast.format.nodes import Given, Node
from ckptfast.format.schema import IS_PARAMETER, REQUIRES_GRAD, MalformedError, NewerFormatError
from ckptfast.format.tables import Table
from ckptfast.markers import PerRank, Sharded
from ckptfast.records import KeyPath, key_name
from ckptfast.runtime.garbage import gc_paused
from ckptfast.tree import arrays, atoms, configs, optimizers, pickles, rng, subclasses
from ckptfast.tree.index import with_flags
from ckptfast.tree.instances import Classes, warn_of_stand_ins
from ckptfast.tree.links import SEEN_THROUGH, PathLinks


class PlaceholderError(UnsupportedTypeError, AttributeError):
    """The error for the use of a placeholder, which stands for a value that was not rebuilt.

    It is an ``AttributeError`` too, so that ``hasattr`` and ``copy`` work on a placeholder.
    """


class InnerState(dict[Any, Any]):
    """The ``state_dict()`` of an object that stood within the state of another object.

    The outer object's ``load_state_dict`` may put it in the place of the inner object.
    """

    def __getattr__(self, name: str) -> NoReturn:
        raise PlaceholderError(
            f"{name!r} is used on the saved state_dict() of an object, which has taken the place "
            "of that object. Use ckptfast.restore() on the outer object, which keeps the inner "
            "one, or pass this dict to the inner object's load_state_dict()."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_metadata":
            self.__getattr__(name)
        vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as an ``OrderedDict``, which ``torch.load`` accepts."""
        return OrderedDict, (), vars(self) or None, None, iter(self.items())


class UnsavedAttribute:
    """The placeholder for a tensor's attribute that could not be saved. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise PlaceholderError(
            f"The attribute {vars(self).get('_name')!r} of this tensor was not saved, since it was "
            "not plain data. Set it again, or use ckptfast.restore(), which keeps the live tensor."
        )

    __getattr__ = __call__ = __bool__ = __iter__ = __getitem__ = _refuse

    def __repr__(self) -> str:
        return f"<attribute {self._name!r}, which was not saved>"


_ANY_ID = 1 << 63
_OBJECTS = frozenset((tags.STATEFUL, tags.MODULE, tags.OPTIMIZER))


def build(
    node: Node,
    tensor: Callable[[int], torch.Tensor],
    *,
    allow_pickle: bool = False,
    unpickler: type[pickle.Unpickler] = pickle.Unpickler,
    ranked: Callable[[Node], Any] | None = None,
    classes: Mapping[str, type] | None = None,
    untrusted: set[str] | None = None,
    links: PathLinks | None = None,
) -> Any:
    """Return the Python value of a node. ``tensor(id)`` must give the same filled tensor each time.

    ``ranked`` gives the value of a node that differs by rank. ``links`` say which values are one
    object, and which have attributes.

    ``classes`` are those of live values, by the names that nodes give; they come before the trusted
    ones. With ``allow_pickle``, any other is imported. Failing that, a dataclass, named tuple or
    enum gets a stand-in. Its class's name is added to ``untrusted`` if that is given, and is
    otherwise warned of.

    A bad node raises ``MalformedError`` or ``NewerFormatError``. A good one that this process
    cannot rebuild (a pickle, an unregistered class) raises ``UnsupportedTypeError``.
    """
    walk.validate(node, _ANY_ID)
    # An unpickler of the caller's own may restrict imports, so only the standard one allows them.
    known = Classes(classes or {}, may_import=allow_pickle and unpickler is pickle.Unpickler)
    builder = _Builder(tensor, unpickler if allow_pickle else None, ranked, known)
    try:
        value = builder.values([node if links is None else builder.with_links(node, links)])[0]
    except _Failure as failure:
        where = key_name(tuple(reversed(failure.keys)))
        if failure.unsupported:
            raise UnsupportedTypeError(f"Cannot load {where!r}: {failure}") from failure.__cause__
        raise MalformedError(
            f"the value at {where!r} is malformed: {failure}"
        ) from failure.__cause__
    if untrusted is None:
        warn_of_stand_ins(builder.classes.untrusted)
    else:
        untrusted |= builder.classes.untrusted
    return value


class _Failure(Exception):
    """The error for a node that cannot be built.

    It gathers its key path, innermost key first, as it propagates, so that success costs nothing.
    """

    def __init__(self, message: str, *, unsupported: bool = False) -> None:
        super().__init__(message)
        self.unsupported = unsupported
        self.keys: list[str | int] = []


class _Builder:
    """Turns nodes into values for one call of ``build``, and keeps tied values tied."""

    def __init__(
        self,
        tensor: Callable[[int], torch.Tensor],
        unpickler: type[pickle.Unpickler] | None,
        ranked: Callable[[Node], Any] | None,
        classes: Classes,
    ) -> None:
        self.classes = classes
        self._subclasses: dict[str, torch.Tensor] = {}
        self._tensor = tensor
        self._unpickler = unpickler
        self._ranked = ranked
        self._owners: dict[int, tuple[Node, Any]] = {}
        self._variables: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._in_attributes = False
        self._same: dict[KeyPath, Any] = {}
        self._in_object = False

    def with_links(self, node: Node, links: PathLinks) -> Node:
        """Return a copy of a node in which each value that has links is already built.

        Repeated values become one object, and tensors get their saved attributes.
        """
        if type(node) is Given:
            return node
        if walk.tag_of(node) in SEEN_THROUGH:
            return {**node, "w": self.with_links(node["w"], links)}
        if links.same in self._same:
            return Given(self._same[links.same])
        if links.below:
            node = self._children_with_links(node, links)
        if links.same is None and links.attributes is None:
            return node
        value = self.values([node])[0]
        if links.same is not None:
            self._same[links.same] = value
        if links.attributes is not None and isinstance(value, torch.Tensor | OrderedDict):
            for name, items in self.values([links.attributes])[0].items():
                if type(items) is not list:
                    raise _Failure("its attributes are malformed")
                # One that the class defines could hide a method, or decide how it is copied.
                if not hasattr(type(value), str(name)) and (items or name not in vars(value)):
                    vars(value)[name] = items[0] if items else UnsavedAttribute(name)
        return Given(value)

    def _children_with_links(self, node: Node, links: PathLinks) -> Node:
        """Return a copy of a node in which ``with_links`` has been applied to the children."""
        if type(node) is dict and "w" in node:
            return {**node, "w": self._children_with_links(node["w"], links)}
        if not walk.is_container(node):
            return node
        items = []
        for key, child in walk.children(node):
            try:
                items.append(
                    self.with_links(child, links.below[key]) if key in links.below else child
                )
            except _Failure as failure:
                failure.keys.append(key)
                raise
        return {**node, "v": items}

    def values(self, items: list[Node], parent: Node = None) -> list[Any]:
        """Return the value of each node. ``parent``, their container, gives the keys for errors."""
        if len(items) > 16 and walk.SCALARS.issuperset(map(type, items)):
            return list(items)
        result: list[Any] = []
        tensor = self._tensor
        try:
            for item in items:
                if type(item) is list:
                    try:
                        item = tensor(item[0])
                    except LookupError:
                        raise _Failure(f"there is no tensor {item[0]}") from None
                elif type(item) is dict:
                    item = self._tagged_value(item)
                elif type(item) is Given:
                    item = item.value
                result.append(item)
        except _Failure as failure:
            if parent is not None:
                failure.keys.append(walk.children(parent)[len(result)][0])
            raise
        return result

    def _rows(self, table: Table, parent: Node) -> list[Any]:
        """Return the dicts of a list that was stored as a table of columns."""
        try:
            with gc_paused():
                return table.dicts(self.values)
        except _Failure:
            return self.values(list(table), parent)  # It fails too, and knows the key.

    def _tagged_value(self, node: dict[str, Any]) -> Any:
        """Return the value of a node that is neither a scalar nor a reference to a tensor."""
        tag = node["t"]
        # The keys of a scheduler's state_dict() show what it is, even where the user called that.
        if not self._in_object and (tag == tags.STATEFUL or "base_lrs" in node.get("k", ())):
            return self._object_state(node)
        if tag == tags.RANKED:
            if self._ranked is None or self._in_attributes:
                raise _Failure("it refers to shards, but there are none")
            return self._ranked(node)
        if "v" in node:
            values = (self._rows if type(node["v"]) is Table else self.values)(node["v"], node)
            if tag == tags.LIST:
                return values
            if "k" in node:
                return _make_or_fail(self._mapping, node, self.values(node["k"]), values)
            return tuple(values) if tag == tags.TUPLE else _make_or_fail(_deque, node, values)
        if "w" in node:
            value = _make_or_fail(self._wrapper_value, node, self.values([node["w"]])[0])
            if self._in_object and tag in _OBJECTS and type(value) in (dict, OrderedDict):
                state = InnerState(value)
                vars(state).update(getattr(value, "__dict__", ()))
                return state
            return value
        parts = node.get("p", [])
        if tag == tags.SUBCLASS:
            if (key := repr(node)) not in self._subclasses:  # Equal nodes are tied.
                with self.classes.required():
                    self._subclasses[key] = _make_or_fail(self._subclass, node)
            return self._subclasses[key]
        owned = parts[:1] if tag == tags.PICKLE else parts
        ids = [part[0] for part in owned if type(part) is list]
        # A tensor is part of one value only, so a small tree cannot ask for many copies of it.
        for number in ids:
            if number in self._owners:
                owner, value = self._owners[number]
                if (owner["t"], owner["p"]) != (tag, parts):
                    raise _Failure(f"tensor {number} is part of two values")
                return value
        value = _make_or_fail(self._atom_value, node, self.values(parts))
        self._owners.update(dict.fromkeys(ids, (node, value)))
        return value

    def _object_state(self, node: dict[str, Any]) -> Any:
        """Return the value of an object's saved state, in which other objects become
        ``InnerState``.
        """
        self._in_object = True
        try:
            return self.values([node["w"]])[0] if "w" in node else self._tagged_value(node)
        finally:
            self._in_object = False

    def _subclass(self, node: dict[str, Any]) -> Any:
        """Return the instance of a tensor subclass, on the device of its inner tensors."""
        name, _, nodes, context = subclasses.saved_parts(node)
        inner = self.values(list(nodes.values()))
        if inner and (saved := node["a"].get("device")):
            context = subclasses.replace_device(context, saved, str(inner[0].device))
        parts = [*self.values([context]), *inner]
        return self.classes.make(name, lambda cls: subclasses.join(cls, node, parts))

    def _mapping(self, node: dict[str, Any], keys: list[Any], values: list[Any]) -> Any:
        """Return the dict, ``OrderedDict``, counter or namespace that a node describes."""
        if dict in map(type, node["k"]):
            _check_hashes(keys)
        items = dict(zip(keys, values, strict=True))
        if len(items) != len(keys):
            raise ValueError("it has the same key twice")
        match node["t"], node.get("a"):
            case tags.DICT, _:
                return items
            case tags.ORDERED_DICT, None:
                return OrderedDict(items)
            case tags.ORDERED_DICT, {"metadata": dict(metadata)}:
                result: Any = OrderedDict(items)
                result._metadata = self._metadata(metadata)
                return result
            case tags.COUNTER, _:
                return Counter(items)
            case tags.DEFAULTDICT, None | str() as name:
                return defaultdict(None if name is None else self.classes.named(name), items)
            case tags.NAMESPACE | tags.SIMPLE_NAMESPACE as tag, _:
                result = argparse.Namespace() if tag == tags.NAMESPACE else types.SimpleNamespace()
                vars(result).update(items)
                return result
        raise ValueError("it has impossible attributes")

    def _metadata(self, stored: dict[str, Any]) -> OrderedDict[str, Any]:
        """Return the ``_metadata`` of a module's ``state_dict()`` from its stored form."""
        if self._in_attributes:
            raise ValueError("its _metadata has _metadata")
        self._in_attributes = True
        metadata: OrderedDict[str, Any] = OrderedDict()
        for prefix, entry in stored.items():
            if type(entry) is int:
                metadata[prefix] = {"version": entry}
                continue
            walk.validate(entry, 0)
            metadata[prefix] = self.values([entry])[0]
            if not isinstance(metadata[prefix], dict):
                raise ValueError("its _metadata is not a dict of dicts")
        self._in_attributes = False
        return metadata

    def _wrapper_value(self, node: dict[str, Any], value: Any) -> Any:
        """Return the value of a node that wraps one other node, whose built value is ``value``."""
        match node["t"], node.get("a"):
            case tags.MODULE | tags.STATEFUL | tags.RNG | tags.KEY | tags.LOCAL, _:
                return value
            case tags.PER_RANK, _:
                return PerRank(value) if walk.reason_of(node) == tags.Reason.PER_RANK else value
            case tags.OPTIMIZER, None | dict() as attributes:
                return optimizers.by_number(value, (attributes or {}).get("groups"))
            case tags.OBJECT, str(name):
                return self.classes.decode(name, value)
            case tags.INSTANCE, {"class": str(name), "kind": str(kind)} if type(value) is dict:
                return self.classes.instance(name, kind, value)
            case tags.OMEGACONF, dict(flags):
                return configs.join_config(value, flags)
            case tags.VARIABLE, int(flags) if 0 <= flags <= IS_PARAMETER | REQUIRES_GRAD:
                return self._flagged_tensor(value, flags)
        raise ValueError("it has impossible attributes")

    def _flagged_tensor(self, base: Any, flags: int) -> Any:
        """Return a tensor as a ``Parameter`` or with ``requires_grad``, as ``flags`` say."""
        if not isinstance(base, torch.Tensor):
            if self._ranked is None and not isinstance(base, Sharded):
                raise ValueError("it does not wrap a tensor")
            return base  # A dict by rank, or a live shard that was restored into.
        if (id(base), flags) not in self._variables:
            self._variables[id(base), flags] = base, with_flags(base.detach(), flags)
        return self._variables[id(base), flags][1]

    def _atom_value(self, node: dict[str, Any], parts: list[Any]) -> Any:
        """Return the value of a node that has parts but no keys, such as a date, set or array."""
        tag, attributes = node["t"], node.get("a")
        if tag in atoms.BY_TAG:
            atom = atoms.BY_TAG[tag]
            if atom.parts is not None and tuple(map(type, parts)) != atom.parts:
                raise ValueError("it has the wrong parts")
            return atom.join(*parts)
        match tag, parts, attributes:
            case tags.SET | tags.FROZENSET, _, _:
                _check_hashes(parts)
                return set(parts) if tag == tags.SET else frozenset(parts)
            case tags.NAME, [str(name)], _:
                return self.classes.named(name)
            case tags.ENUM, [str() | None, _, bool()], {"class": str(name)}:
                return self.classes.member(name, parts)
            case tags.RANDOM, _, str(kind):
                return rng.join(kind, parts)
            case tags.BYTES, [data], _:
                return _stored_bytes(data)
            case tags.BYTEARRAY, [data], _:
                return bytearray(_stored_bytes(data))
            case tags.PICKLE, [data, *_], str(name):
                return pickles.loads(_stored_bytes(data), parts, name, self._unpickler)
            case tags.NDARRAY, [torch.Tensor() as data], {"dtype": dtype, "shape": shape}:
                return arrays.array_from_tensor(data, dtype, shape)
            case tags.NUMPY_SCALAR, [str(data)], _:
                return arrays.scalar_from_bytes(attributes, _stored_bytes(data))
            case tags.NUMPY_DTYPE, [], _:
                return arrays.parse_dtype(attributes)
            case tags.GENERATOR, [torch.Tensor() as state], str(device):
                return _generator(state.cpu(), torch.device(device))
            case tags.SPARSE, _, dict() if all(isinstance(part, torch.Tensor) for part in parts):
                return arrays.join_sparse(parts, attributes)
            case tags.QUANTIZED, [torch.Tensor(), _, _], dict():
                return arrays.join_quantized(parts, attributes)
        raise ValueError("it has the wrong parts or attributes")


def _make_or_fail(make: Callable[..., Any], node: dict[str, Any], *parts: Any) -> Any:
    """Return ``make(node, *parts)``, and turn what it raises into the failure of that node.

    Constructors raise all sorts of errors for bad arguments, and here those mean a bad node.
    """
    try:
        return make(node, *parts)
    except (_Failure, NewerFormatError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except UnsupportedTypeError as error:
        raise _Failure(str(error), unsupported=True) from error.__cause__
    except Exception as error:
        raise _Failure(f"not a valid {node['t']} ({str(error)[:300]})") from error


def _check_hashes(keys: list[Any]) -> None:
    """Raise if so many keys share a hash that a dict or set of them would be very slow."""
    if walk.hashes_collide(keys):
        raise ValueError("too many of its keys have the same hash")


def _deque(node: dict[str, Any], values: list[Any]) -> deque[Any]:
    """Return the deque of a node and its built items, which must fit its ``maxlen``."""
    result = deque(values, node.get("a"))
    if len(result) != len(values):
        raise ValueError("it is longer than its maxlen")
    return result


def _stored_bytes(part: Any) -> bytes:
    """Return the bytes that were stored as a tensor or as base64 text."""
    if isinstance(part, torch.Tensor):
        return arrays.bytes_from_tensor(part)
    return base64.b64decode(part, validate=True)


def _generator(state: torch.Tensor, device: torch.device) -> Any:
    """Return a ``torch.Generator`` with a state. If its device is absent, return the state."""
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != device.type:
            warn(
                f"A torch.Generator was saved on {device}, which this process lacks, so it is "
                "loaded as its state: a tensor of bytes."
            )
            return state
        if (device.index or 0) >= torch.accelerator.device_count():
            warn(f"A torch.Generator was saved on {device}, and is loaded on the current device.")
            device = torch.device(device.type)
    return torch.Generator(device).set_state(state)
