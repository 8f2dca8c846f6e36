"""Builds the values whose form the checkpoint decides: plain data, and the state of objects."""

from __future__ import annotations

import copy
import enum
import functools
from collections import defaultdict, deque
from typing import Any

import torch
from torch import nn

from ckptfast.format import tags
from ckptfast.format.nodes import Given, Node
from ckptfast.format.tables import is_table
from ckptfast.format.tags import MODULE, OPTIMIZER, PER_RANK, RNG, STATEFUL
from ckptfast.format.walk import (
    SCALARS,
    children,
    host_tensor_ids,
    is_mapping,
    renumber,
    tag_of,
    tags_of,
    tensor_ids,
)
from ckptfast.markers import PerRank
from ckptfast.reading.fill import CPU, new_tensor
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, subclasses, tensors
from ckptfast.restoring.plan import NOTHING, Deferred, Fill, Plan
from ckptfast.restoring.tensors import LiveTensor
from ckptfast.tree import instances
from ckptfast.tree.build import build
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.links import PathLinks
from ckptfast.tree.registry import UnresolvedName, name_for, qualified_name
from ckptfast.tree.stages import Stages

STATE_DICT_TAGS = frozenset((MODULE, OPTIMIZER, STATEFUL, RNG))
"""The tags of what was saved by its ``state_dict()``."""
_FIRST_DEFERRED = 1 << 40
"""In a planned node, an id from this one up stands for a deferred value, and not for a fill."""
_KINDS = {
    STATEFUL: "object's state",
    RNG: "RNGState",
    tags.SPARSE: "sparse tensor",
    tags.SUBCLASS: "subclass of Tensor",
    tags.LOCAL: "shard",
    tags.RANDOM: "random generator",
}


class ValuePlanner:
    """Plans how to turn a saved node into a new value, with the live value as a guide.

    The guide gives devices, shardings and what a file can only name. What is not selected keeps its
    live value. Each ``_plan_`` method returns a copy of its node whose tensor ids are positions in
    ``plan.fills``, and in which a ``Given`` node holds each live value that stays.
    """

    wants_objects = False
    """Whether the owner of the value expects objects where objects were saved."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._deferred: list[Deferred] = []

    def value(self, node: Node, live: Any, path: KeyPath) -> Deferred:
        """Plan a node from ``Plan.resolve``, and return a function that later gives its value."""
        if type(node) in SCALARS:
            return lambda: node
        containers.collect_classes(live, self.plan.classes)
        tree = self._plan_node(node, live, path)

        def tensor(number: int) -> int:
            return self._new_tensor(number, path, self.device(number, None, path))

        if (marks := self.plan.saved.marks_at(path)) is not None:
            marks = marks.map_attributes(lambda attributes: renumber(attributes, tensor))
        result = functools.cache(lambda: self._build(tree, path, marks))
        self.plan.preparations.append(result)
        return result

    def _deferred_node(self, make: Deferred) -> Node:
        """Return a node that stands for the result of ``make``, where ``build`` cannot make it."""
        self._deferred.append(functools.cache(make))
        return [_FIRST_DEFERRED + len(self._deferred) - 1]

    def _build(self, tree: Node, path: KeyPath, marks: PathLinks | None = None) -> Any:
        """Build the Python value of a planned node, once its tensors have been read."""
        fills, name = self.plan.fills, key_name(path)
        built = build(
            {"t": tags.DICT, "k": [name], "v": [tree]} if path else tree,  # For the key in errors.
            lambda number: (
                fills[number].value()
                if number < _FIRST_DEFERRED
                else self._deferred[number - _FIRST_DEFERRED]()
            ),
            allow_pickle=self.plan.saved.options.allow_pickle,
            classes=self.plan.classes,
            untrusted=self.plan.result.untrusted,
            links=PathLinks({name: marks}) if path and marks else marks,
        )
        return built[name] if path else built

    def _plan_node(self, node: Node, live: Any, path: KeyPath) -> Node:
        """Plan a node of any kind: a tensor, a container, a name or another encoded value."""
        if type(node) is list:
            return self._plan_tensor(node[0], live, path)
        if type(node) is not dict:
            return node
        tag = node["t"]
        if subclasses.is_unsplittable(node):
            return self._plan_unsplittable(node, live, path)
        if (name := instances.class_name(node)) is not None:
            live = self._use_live_class(name, node, live)
        if "w" in node:
            if tag == RNG:
                return renumber(node, lambda number: self._new_tensor(number, path, CPU))
            if tag == PER_RANK and isinstance(live, PerRank):
                live = live.value
            return {**node, "w": self._plan_node(node["w"], live, path)}
        if tag == tags.DEFAULTDICT and isinstance(live, defaultdict):
            plain = self._plan_container(
                {"t": tags.DICT, "k": node["k"], "v": node["v"]}, live, path
            )
            return self._deferred_node(
                lambda: defaultdict(live.default_factory, self._build(plain, path))
            )
        if tag == tags.DICT and self.plan.saved.is_partial(path) and not isinstance(live, dict):
            return self._plan_partial(node, live, path)
        if "v" in node:
            return self._plan_container(node, live, path)
        if tag == tags.NAME:
            return self._plan_name(node, live, path)
        on_host = host_tensor_ids(node)

        def part(number: int) -> int:
            device = CPU if number in on_host else self.device(number, live, path)
            return self._new_tensor(number, path, device)

        return renumber(node, part)

    def _use_live_class(self, name: str, node: dict[str, Any], live: Any) -> Any:
        """Let the live value's class stand for the saved one, and return the guide for its fields.

        A dataclass or enum serves even if it has moved to another module.
        """
        cls, kind = type(live), node["a"].get("kind")
        if kind == instances.OBJECT:
            if name_for(cls) != name:
                return NOTHING
            self.plan.classes.setdefault(name, cls)
            return instances.reduce(live)
        alike = isinstance(live, enum.Enum) if kind is None else instances.kind_of(cls) == kind
        if alike and name.rpartition(".")[2] == cls.__name__:
            self.plan.classes.setdefault(name, cls)
        return live

    def _plan_partial(self, node: dict[str, Any], live: Any, path: KeyPath) -> Node:
        """Plan a sequence or dataclass that a partial save stored as a dict of some items."""
        tree: Any = self._plan_container(node, live, path)
        if containers.items_of(live) is None:
            return tree
        if containers.fields_of(live) is None and set(tree["k"]) != set(range(len(tree["k"]))):
            self._refuse_gap(path)

        def whole() -> Any:
            items = self._build(tree, path)
            if containers.fields_of(live) is not None:
                return containers.write(copy.copy(live), items)
            values = [items[position] for position in sorted(items)]
            return deque(values, live.maxlen) if isinstance(live, deque) else type(live)(values)

        return self._deferred_node(whole)

    def _refuse_gap(self, path: KeyPath) -> None:
        """Refuse a sequence with a position that neither the checkpoint nor the target supplies."""
        self.plan.refuse(
            path,
            "some of its items are left out, and the target is too short to supply them",
            "Give the target an item at each position that is left out, or take the others from "
            "load(), which gives them by position.",
        )

    def _plan_unsplittable(self, node: dict[str, Any], live: Any, path: KeyPath) -> Node:
        """Plan a tensor subclass or one rank's shard, which must be sharded as the target is."""
        if is_dtensor(live) and not subclasses.check_shard(self.plan, path, live, node):
            return None
        tree = renumber(node, lambda n: self._new_tensor(n, path, self.device(n, live, path)))
        if not is_dtensor(live):
            return tree
        return self._deferred_node(lambda: subclasses.as_shard(self._build(tree, path), live))

    def _plan_name(self, node: dict[str, Any], live: Any, path: KeyPath) -> Node:
        """Plan a saved class or function: the registered one, the live one, or else a stand-in."""
        saved = self._build(node, path)
        if not isinstance(saved, UnresolvedName):
            return Given(saved)
        result = self.plan.result
        if callable(live) and not isinstance(live, UnresolvedName):
            if not hasattr(live, "__qualname__") or qualified_name(live) != saved.name:
                result.skipped[key_name(path)] = f"saved as {saved.name}, but the live one stays"
            return Given(live)
        if self.wants_objects:
            result.warnings[
                f"{key_name(path)!r} is restored as a name that cannot be called, since its owner "
                f"has no such value yet. Call ckptfast.register(it, name={saved.name!r}) first."
            ] = None
        return Given(saved)

    def _plan_child(self, node: Node, live: Any, path: KeyPath) -> Node:
        """Plan an item of a container. A stateful object there is restored in place, and stays."""
        if isinstance(live, Stages) or (
            is_stateful(live) and containers.is_irreplaceable(live) and not torch.is_tensor(live)
        ):
            if not STATE_DICT_TAGS.isdisjoint(tags_of(node)) or (
                is_mapping(node) and not isinstance(live, dict)
            ):
                return self.keep_object(node, live, path)
        elif not isinstance(live, dict) and tag_of(node) in STATE_DICT_TAGS:
            self.on_object_without_target(path)
        return self._plan_node(node, live, path)

    def keep_object(self, node: Node, live: Any, path: KeyPath) -> Node:
        """Plan to restore an inner object in place, and return a node that stands for it."""
        self.plan.match(live, node, path)
        return Given(live)

    def _plan_container(self, node: dict[str, Any], live: Any, path: KeyPath) -> Node:
        """Plan each item of a dict or sequence. Items that are not selected stay as they are."""
        plan, mapping = self.plan, "k" in node
        if is_table(node):
            if plan.saved.keeps_all(path) and not containers.contains(
                live, containers.is_restored_in_place
            ):
                return node
        elif not mapping and not plan.saved.selective and SCALARS.issuperset(map(type, node["v"])):
            return node
        items = containers.items_of(live) or {}
        result: dict[str, Any] = {**node, "v": []} | ({"k": []} if mapping else {})

        def put(key: Node, value: Node) -> None:
            result["v"].append(value)
            if mapping:
                result["k"].append(key)

        def take(key: Node, child: Node, guide: Any, here: KeyPath) -> None:
            child = plan.resolve(child, here, guide)
            if child is not NOTHING:
                if not mapping and here[-1] != len(result["v"]):
                    self._refuse_gap(path)
                put(key, self._plan_child(child, guide, here))
            elif guide is not NOTHING:
                put(key, Given(guide))

        # Beside live tensors, a further saved one may belong to another pipeline stage.
        staged = mapping and plan.saved.size > 1 and containers.contains(live, _is_live_tensor)
        saved = children(node)
        for key, (label, child) in zip(node.get("k", range(len(saved))), saved, strict=True):
            here = (*path, label)
            if label in items:
                take(key, child, items.pop(label)[1], here)
            elif staged and tensor_ids(child):
                plan.add_unclaimed(here, child, functools.partial(take, key, child, NOTHING, here))
            else:
                take(key, child, NOTHING, here)
        for label, (key, value) in items.items() if mapping else ():
            here = (*path, label)
            if plan.expects(here):
                self.on_unsaved_key(here, value)
            else:
                put(
                    key if key is label else {"t": tags.KEY, "w": Given(key), "a": label},
                    Given(value),
                )
        return result

    def on_unsaved_key(self, path: KeyPath, live: Any) -> None:
        """Tell a subclass of a live key that was not saved. The new value does not have it."""

    def on_object_without_target(self, path: KeyPath) -> None:
        """Tell a subclass of a saved object that has no live one. The new value has its state."""

    def device(self, number: int, live: Any, path: KeyPath) -> torch.device:
        """Return the device on which to allocate a saved tensor."""
        return tensors.device_for(self.plan, self.plan.saved.entry(number), live)

    def _plan_tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        """Plan a dense saved tensor, with the device and sharding of the live one, if any."""
        plan = self.plan
        if not tensors.is_dense(live) or nn.parameter.is_lazy(live):
            position = self._new_tensor(number, path, self.device(number, None, path))
            plan.untargeted.append(plan.fills[position])
            return [position]
        fits = tensors.shape_of(live) == plan.saved.entry(number).shape
        if fits and tensors.is_placeholder(live):
            tensors.plan_fill(plan, path, live, number)
            return Given(live)
        allocate = tensors.allocator_near(plan, path, live, number)
        if allocate is None:
            return None
        if tensors.is_distributed(live):
            return [plan.add(Fill(path, number, allocate=allocate))]
        return [plan.add_once((number, self.device(number, live, path)), number, path, allocate)]

    def _new_tensor(self, number: int, path: KeyPath, device: torch.device) -> int:
        """Plan to read a saved tensor into new memory on a device. Returns its fill's position."""
        allocate = functools.partial(new_tensor, self.plan.saved.checkpoint, number, device)
        return self.plan.add_once((number, device), number, path, allocate)


def _is_live_tensor(value: Any) -> bool:
    return isinstance(value, LiveTensor)


class _TrainingPlanner(ValuePlanner):
    """Plans a value with which training goes on, so a saved object must not become a dict."""

    def _plan_node(self, node: Node, live: Any, path: KeyPath) -> Node:
        """Refuse an object's state, unless the target is a dict and so asks for that."""
        if tag_of(node) not in STATE_DICT_TAGS or isinstance(live, dict):
            return super()._plan_node(node, live, path)
        self.plan.refuse(
            path,
            "it was saved from a module or another object with state_dict(), and has no target",
            "Only an object's state is saved. Put an object of the same kind there before you "
            "resume. To go on without it, name it in exclude=.",
        )
        return None


def match_value(
    plan: Plan, node: Node, live: Any, path: KeyPath, *, needs_objects: bool = False
) -> Deferred:
    """Plan a new value for a key, with ``live`` as the guide, and count the key as matched."""
    value = (_TrainingPlanner if needs_objects else ValuePlanner)(plan).value(node, live, path)
    plan.result.matched.append(path)
    return value


def describe(node: Node) -> str:
    """Return a phrase for the kind of a saved node, such as ``"a tensor"``, for a message."""
    while tag_of(node) in (PER_RANK, tags.VARIABLE):
        node = node["w"]
    if type(node) is list:
        return "a tensor"
    if node is None:
        return "None"
    name = tag_of(node) or type(node).__name__
    name = _KINDS.get(name, name)
    return f"{'an' if name[0] in 'aeio' else 'a'} {name}"


def refuse_kind(plan: Plan, path: KeyPath, node: Node, live: Any) -> None:
    """Record that a saved value is of another kind than its target, such as a list for a module."""
    why = f"the checkpoint has {describe(node)}, the target is a {type(live).__name__}"
    advice = (
        "A pickled object cannot be restored in place. If you trust the checkpoint, take the "
        "object from load(path, allow_pickle=True), and give its state_dict() to the target."
    )
    plan.refuse(path, why, advice if tag_of(node) == tags.PICKLE and is_stateful(live) else None)
