"""Plans the restore of any other object with ``load_state_dict``, such as a scheduler.

Each gets new values, as it would from ``torch.load``. Its ``state_dict()`` after the call shows
whether it has really taken them.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.errors import logger
from ckptfast.format.nodes import Given, Node
from ckptfast.format.tags import PER_RANK
from ckptfast.format.walk import children, is_mapping, tag_of
from ckptfast.markers import Sharded
from ckptfast.overflow import can_overflow, check_cast
from ckptfast.reading.fill import KEEP_DTYPE, dtype_of
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, tensors
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.plan import NOTHING, Deferred, Plan, Stage, StatefulTarget
from ckptfast.restoring.values import ValuePlanner, refuse_kind
from ckptfast.tree.build import InnerState
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_parts, local_tensor
from ckptfast.tree.index import lacks_memory
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.rng import RNGState
from ckptfast.tree.stages import is_module, stages_of, united_info

_SAMPLED = 256


_UNCHECKED = frozenset(("torch.optim.lr_scheduler", "torch.optim.swa_utils"))
"""The schedulers here take any keys as attributes, and translate none."""


def match_stateful(plan: Plan, live: Any, node: Node, path: KeyPath) -> None:
    """Plan to build an object's saved state, and to pass it to its ``load_state_dict``."""
    if not callable(getattr(live, "load_state_dict", None)):
        plan.refuse(
            path,
            f"{type(live).__name__} has state_dict() but no load_state_dict()",
            "Add the method, or take the state from load().",
        )
        return
    try:
        state = live.state_dict()
    except Exception:  # Some objects have no state to give until they have been used.
        logger.debug("%s gave no state_dict() to restore into", key_name(path), exc_info=True)
        state = NOTHING
    if isinstance(state, dict) and not is_mapping(node):
        refuse_kind(plan, path, node, live)
        return
    if isinstance(live, torch.amp.GradScaler) and not live.is_enabled() and children(node):
        plan.result.skipped[key_name(path)] = "the GradScaler is disabled"
        return
    while tag_of(node) == PER_RANK:
        node = node["w"]
    planner = _ObjectPlanner(plan, live, path)
    value = planner.value(node, state, path)
    planner.report_unsaved_keys(node, state)
    plan.objects.append(StatefulTarget(path, live, state, value))
    plan.result.matched.append(path)
    stage = Stage.GENERATORS if isinstance(live, RNGState) else Stage.VALUES
    plan.add_action(stage, path, lambda: planner.load(value(), state))


class _ObjectPlanner(ValuePlanner):
    """Plans one object's state, and later loads it and checks what the object did with it."""

    wants_objects = True

    def __init__(self, plan: Plan, live: Any, path: KeyPath) -> None:
        super().__init__(plan)
        self._live, self._path = live, path
        self._unsaved_keys: dict[KeyPath, Any] = {}
        self._objects: dict[KeyPath, Any] = {}
        self._without_target: list[KeyPath] = []
        self._resized: dict[str, tuple[int, ...]] = {}
        self._wider: dict[KeyPath, Deferred] = {}
        """Saved tensors of a wider dtype than the live ones, which the object may cast."""
        self._parameters: list[tuple[tensors.LiveTensor, Deferred]] = []

    def on_unsaved_key(self, path: KeyPath, live: Any) -> None:
        """Remember a public key of the live state that was not saved, to report it later."""
        # Private keys come and go between versions, and numbered ones as training goes on.
        below = path[len(self._path) :]
        if not all(type(key) is str for key in below) or str(path[-1])[:1] == "_":
            return
        if len(below) == 1 or containers.contains(live, containers.is_restored_in_place):
            self._unsaved_keys[path] = live

    def on_object_without_target(self, path: KeyPath) -> None:
        """Remember a saved inner object that has no live one, to check it after loading."""
        self._without_target.append(path)

    def keep_object(self, node: Node, live: Any, path: KeyPath) -> Node:
        """Plan to restore an inner object in place, and remember it for ``_fallback_changes``."""
        self._objects[path] = live
        return super().keep_object(node, live, path)

    def _plan_tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        """Plan a new tensor for the object, or a copy into the live one if that is a parameter.

        It remembers tensors of another shape or a wider dtype, to check them after loading.
        """
        node, entry = super()._plan_tensor(number, live, path), self.plan.saved.entry(number)
        if type(node) is not list or not tensors.is_dense(live) or nn.parameter.is_lazy(live):
            return node
        if tensors.shape_of(live) != entry.shape:
            self._resized[key_name(path)] = entry.shape
        elif isinstance(live, nn.Parameter | Sharded) and not lacks_memory(local_tensor(live)):
            # Others refer to it, so a copy must not take its place.
            self._parameters.append((live, self.plan.fills[node[0]].value))
            tensors.check_range(self.plan, path, live, self._parameters[-1][1])
            return Given(live)
        if can_overflow(dtype_of(self.plan.saved.checkpoint, entry), local_tensor(live).dtype):
            self._wider[path] = self.plan.fills[node[0]].value
        return node

    def report_unsaved_keys(self, node: Node, state: Any) -> None:
        """Report the object's keys that were not saved, as missing or else as skipped.

        Its ``load_state_dict`` may do without them, unless the state is plainly not its own.
        """
        if not self._unsaved_keys:
            return
        plan, saved = self.plan, {label for label, _ in children(node)}
        home = getattr(self._live.load_state_dict, "__module__", None)
        foreign = isinstance(state, dict) and any(
            key not in state and str(key)[:1] != "_" for key in saved
        )
        if not saved or not plan.saved.options.strict or (foreign and home in _UNCHECKED):
            plan.result.missing |= self._unsaved_keys
            return
        for path in self._unsaved_keys:
            plan.result.skipped[key_name(path)] = (
                "not saved, so left to its object's load_state_dict"
            )

    def load(self, state: Any, before: Any) -> None:
        """Call ``load_state_dict(state)``, and raise if the object dropped or distorted a tensor.

        ``before`` is the object's own state at the time of planning.
        """
        difference = KeyDifference(before, state)
        self._fill_parameters()
        changes = self._fallback_changes()
        backup = copy.copy(state) if changes else None  # It may take keys out before it fails.
        try:
            self._live.load_state_dict(state)
        except (AttributeError, LookupError, TypeError):
            if not changes:
                raise
            self._live.load_state_dict(_with_changes(backup, changes, self._path))
        self._fill_parameters()  # Again, in case it has reset them.
        if self._resized or self._wider or self._without_target or difference:
            after = self._live.state_dict()
            for path, tensor in tensors_in(after, self._path):
                self._check_tensor_taken(path, tensor)
            for path in self._without_target:
                self._check_inner_object(path, after)
            self._report_keys(*difference.unresolved(after))

    def _check_tensor_taken(self, path: KeyPath, tensor: Any) -> None:
        """Raise if the object's copy of a saved tensor was broadcast, or overflowed its dtype."""
        if not isinstance(tensor, torch.Tensor):
            return
        if path in self._wider:
            check_cast(local_tensor(self._wider[path]()), tensor.dtype, path, KEEP_DTYPE)
        if (shape := self._resized.get(key_name(path))) is not None and tensor.shape != shape:
            raise ValueError(f"{key_name(path)} kept its shape {tuple(tensor.shape)}, not {shape}")

    def _check_inner_object(self, path: KeyPath, state: Any) -> None:
        """Raise if the object kept an inner object's bare state in place of that object."""
        for label in path[len(self._path) :]:
            state = (containers.items_of(state) or {}).get(label, (label, None))[1]
        if isinstance(state, InnerState):
            self.plan.refuse(
                path,
                "it was an object, and its owner has no such object to take the saved state",
                "Create the inner object before you restore, or leave it out with exclude=.",
            )
            raise mismatch_error(self.plan)

    def _report_keys(self, missing: dict[KeyPath, Any], unexpected: list[KeyPath]) -> None:
        """Record the tensors that ``load_state_dict`` ignored or dropped, and raise if strict."""
        result = self.plan.result
        for below, tensor in missing.items():
            result.missing[(*self._path, *below)] = tensor
            result.skipped.pop(key_name((*self._path, *below)), None)
        result.unexpected += [(*self._path, *below) for below in unexpected]
        if self.plan.saved.options.strict and (missing or unexpected):
            raise mismatch_error(self.plan)

    def _fallback_changes(self) -> dict[KeyPath, Deferred]:
        """Return the values to substitute, by path, if ``load_state_dict`` fails the first time.

        It may expect inner objects as ``load`` gives them. And without ``strict``, it may need the
        keys that were not saved.
        """
        changes: dict[KeyPath, Deferred] = {
            path: functools.partial(_state_of, inner) for path, inner in self._objects.items()
        }
        if not self.plan.saved.options.strict:
            changes |= {
                path: functools.partial(self._unsaved_keys.get, path) for path in self._unsaved_keys
            }
        return changes

    def _fill_parameters(self) -> None:
        """Copy the saved values into the live parameters and shards of the object's state."""
        for live, value in self._parameters:
            for part, saved in zip(local_parts(live), local_parts(value()), strict=True):
                part.detach().copy_(saved.detach())


def _state_of(inner: Any) -> Any:
    """Return an object's ``state_dict()``, which for a module has canonical keys."""
    if is_module(inner):
        return united_info([inspect_module(each) for each in stages_of(inner)]).state
    return inner.state_dict()


def _with_changes(value: Any, changes: dict[KeyPath, Deferred], path: KeyPath) -> Any:
    """Return a copy of a nested value in which the paths in ``changes`` have other values."""
    if path in changes:
        return changes[path]()
    below = {at[len(path)] for at in changes if at[: len(path)] == path}
    items = containers.items_of(value) or {}
    found = {label: items.get(label, (label, None)) for label in below}
    new = {
        key: _with_changes(item, changes, (*path, label)) for label, (key, item) in found.items()
    }
    return containers.write(copy.copy(value), new) if new else value


class KeyDifference:
    """Finds the tensors that a tolerant ``load_state_dict`` leaves unrestored, or throws away.

    A tensor on one side only may be no fault, since a cache grows and old keys can be translated.
    So make this before the call, which may change both states, and ask ``unresolved`` after it.
    """

    def __init__(self, live: Any, saved: Any) -> None:
        self._live_only = {
            path: (_version(t), _sample(t)) for path, t in _tensors_only_in(live, saved)
        }
        # An object that has no such tensors yet may set the saved ones aside for its first use.
        self._saved_only = {
            path: _sample(t) for path, t in _tensors_only_in(saved, live, beside_others=True)
        }

    def __bool__(self) -> bool:
        return bool(self._live_only or self._saved_only)

    def unresolved(self, state: Any) -> tuple[dict[KeyPath, Any], list[KeyPath]]:
        """Return the missing tensors and the unexpected keys, given the state after the call."""
        after = dict(tensors_in(state, ()))
        missing = {path: after[path] for path in self._live_only if path in after}
        unexpected = [path for path in self._saved_only if path not in after]
        sources = {self._saved_only[path] for path in unexpected}
        translated = {
            path
            for path, tensor in (missing.items() if unexpected else ())
            if (_version(tensor), _sample(tensor)) != self._live_only[path]
            or _sample(tensor) in sources - {None}
        }
        missing = {path: tensor for path, tensor in missing.items() if path not in translated}
        return missing, [] if translated else unexpected


def is_tensor_like(value: Any) -> bool:
    """Return whether a value is a tensor, an array, or a stateful object such as a module."""
    return isinstance(value, torch.Tensor | np.ndarray) or containers.is_irreplaceable(value)


def tensors_in(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each tensor, array or stateful object in a nested value."""
    if is_tensor_like(value):
        yield path, value
    elif containers.contains(value, is_tensor_like):
        for label, (_, item) in (containers.items_of(value) or {}).items():
            yield from tensors_in(item, (*path, label))


def _tensors_only_in(
    one: Any, other: Any, path: KeyPath = (), *, beside_others: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the tensors of ``one`` for which ``other`` has no key, or has ``None``.

    With ``beside_others``, a container counts only if ``other`` has some tensor in it.
    """
    if one is other or not containers.contains(one, is_tensor_like):
        return
    if beside_others and not containers.contains(other, is_tensor_like):
        return
    if other is None:
        yield from tensors_in(one, path)
    elif (theirs := containers.items_of(other)) is not None:
        for label, (_, item) in (containers.items_of(one) or {}).items():
            here = (*path, label)
            if label in theirs:
                yield from _tensors_only_in(
                    item, theirs[label][1], here, beside_others=beside_others
                )
            else:
                yield from tensors_in(item, here)


def _version(value: Any) -> int | None:
    """Return a tensor's counter of in-place writes, or ``None`` if it has none."""
    return value._version if torch.is_tensor(value) and not value.is_inference() else None


def _sample(value: Any) -> str | None:
    """Return a few hundred of a tensor's elements as text, in which NaN equals NaN."""
    if isinstance(value, torch.Tensor | Sharded):
        value = local_tensor(value)
        if type(value) not in PLAIN_TENSORS or value.is_meta or not tensors.is_dense(value):
            return None
    elif not isinstance(value, np.ndarray):
        return None
    flat = value.reshape(-1)
    return repr(flat[:: len(flat) // _SAMPLED + 1].tolist())
