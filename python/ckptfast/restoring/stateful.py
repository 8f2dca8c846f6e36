"""Objects with ``load_state_dict``. Each gets new values, as it would from ``torch.load``."""

from __future__ import annotations

import copy
import functools
from typing import Any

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
from ckptfast.restoring.leniency import KeyDifference, tensors_in
from ckptfast.restoring.plan import NOTHING, Later, Plan, Restored, Stage
from ckptfast.restoring.values import Composer, refuse_kind
from ckptfast.tree.build import InnerState
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.index import lacks_memory
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.rng import RNGState


def match_stateful(plan: Plan, live: Any, node: Node, path: KeyPath) -> None:
    if not callable(getattr(live, "load_state_dict", None)):
        plan.found.refuse(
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
        plan.found.skipped[key_name(path)] = "the GradScaler is disabled"
        return
    while tag_of(node) == PER_RANK:
        node = node["w"]
    composer = _ObjectComposer(plan, live, path)
    value = composer.value(node, state, path)
    composer.judge_keys(node, state)
    plan.objects.append(Restored(path, live, state, value))
    plan.found.matched.append(path)
    stage = Stage.GENERATORS if isinstance(live, RNGState) else Stage.VALUES
    plan.act(stage, path, lambda: composer.load(value(), state))


class _ObjectComposer(Composer):
    wants_objects = True

    def __init__(self, plan: Plan, live: Any, path: KeyPath) -> None:
        super().__init__(plan)
        self._live, self._path = live, path
        self._lacking: dict[KeyPath, Any] = {}
        self._objects: dict[KeyPath, Any] = {}
        self._unmade: list[KeyPath] = []
        self._resized: dict[str, tuple[int, ...]] = {}
        self._wider: dict[KeyPath, Later] = {}
        """Saved tensors of a wider dtype than the live ones, which the object may cast."""
        self._kept: list[tuple[tensors.LiveTensor, Later]] = []

    def lack(self, path: KeyPath, live: Any) -> None:
        # Private keys come and go between versions, and numbered ones as training goes on.
        below = path[len(self._path) :]
        if not all(type(key) is str for key in below) or str(path[-1])[:1] == "_":
            return
        if len(below) == 1 or containers.holds(live, containers.is_live):
            self._lacking[path] = live

    def lack_object(self, path: KeyPath) -> None:
        self._unmade.append(path)

    def keep_object(self, node: Node, live: Any, path: KeyPath) -> Node:
        self._objects[path] = live
        return super().keep_object(node, live, path)

    def _tensor(self, number: int, live: Any, path: KeyPath) -> Node:
        node, entry = super()._tensor(number, live, path), self.plan.saved.entry(number)
        if type(node) is not list or not tensors.is_dense(live) or nn.parameter.is_lazy(live):
            return node
        if tensors.shape_of(live) != entry.shape:
            self._resized[key_name(path)] = entry.shape
        elif isinstance(live, nn.Parameter | Sharded) and not lacks_memory(local_tensor(live)):
            # Others refer to it, so a copy must not take its place.
            self._kept.append((live, self.plan.fills[node[0]].value))
            tensors.check_range(self.plan, path, live, self._kept[-1][1])
            return Given(live)
        if can_overflow(dtype_of(self.plan.saved.checkpoint, entry), local_tensor(live).dtype):
            self._wider[path] = self.plan.fills[node[0]].value
        return node

    def judge_keys(self, node: Node, state: Any) -> None:
        """An object may do without some keys, unless the state is plainly not its own."""
        if not self._lacking:
            return
        plan, saved = self.plan, {label for label, _ in children(node)}
        home = getattr(self._live.load_state_dict, "__module__", None)
        foreign = isinstance(state, dict) and any(
            key not in state and str(key)[:1] != "_" for key in saved
        )
        if not saved or not plan.saved.options.strict or (foreign and home in _UNCHECKED):
            plan.found.missing |= self._lacking
            return
        for path in self._lacking:
            plan.found.skipped[key_name(path)] = (
                "not saved, so left to its object's load_state_dict"
            )

    def load(self, state: Any, before: Any) -> None:
        difference = KeyDifference(before, state)
        self._fill_kept()
        changes = self._plainer_changes()
        spare = copy.copy(state) if changes else None  # It may take keys out before it fails.
        try:
            self._live.load_state_dict(state)
        except (AttributeError, LookupError, TypeError):
            if not changes:
                raise
            self._live.load_state_dict(_changed(spare, changes, self._path))
        self._fill_kept()  # Again, in case it has reset them.
        if self._resized or self._wider or self._unmade or difference:
            after = self._live.state_dict()
            for path, tensor in tensors_in(after, self._path):
                self._check_taken(path, tensor)
            for path in self._unmade:
                self._check_made(path, after)
            self._report_keys(*difference.judge(after))

    def _check_taken(self, path: KeyPath, tensor: Any) -> None:
        """An object that copies into its old tensor would broadcast or overflow without a word."""
        if not isinstance(tensor, torch.Tensor):
            return
        if path in self._wider:
            check_cast(local_tensor(self._wider[path]()), tensor.dtype, path, KEEP_DTYPE)
        if (shape := self._resized.get(key_name(path))) is not None and tensor.shape != shape:
            raise ValueError(f"{key_name(path)} kept its shape {tuple(tensor.shape)}, not {shape}")

    def _check_made(self, path: KeyPath, state: Any) -> None:
        """An object may make an inner one from its state, but must not just keep that state."""
        for label in path[len(self._path) :]:
            state = (containers.items_of(state) or {}).get(label, (label, None))[1]
        if isinstance(state, InnerState):
            self.plan.found.refuse(
                path,
                "it was an object, and its owner has no such object to take the saved state",
                "Create the inner object before you restore, or leave it out with exclude=.",
            )
            raise mismatch_error(self.plan.found, self.plan.saved)

    def _report_keys(self, missing: dict[KeyPath, Any], unexpected: list[KeyPath]) -> None:
        found = self.plan.found
        for below, tensor in missing.items():
            found.missing[(*self._path, *below)] = tensor
            found.skipped.pop(key_name((*self._path, *below)), None)
        found.unexpected += [(*self._path, *below) for below in unexpected]
        if self.plan.saved.options.strict and (missing or unexpected):
            raise mismatch_error(found, self.plan.saved)

    def _plainer_changes(self) -> dict[KeyPath, Later]:
        """For an object that cannot take the state as torch would give it.

        It may expect inner objects as ``load`` gives them. And without ``strict``, it may need
        the keys that were not saved.
        """
        changes: dict[KeyPath, Later] = {
            path: functools.partial(_state_of, inner) for path, inner in self._objects.items()
        }
        if not self.plan.saved.options.strict:
            changes |= {path: functools.partial(self._lacking.get, path) for path in self._lacking}
        return changes

    def _fill_kept(self) -> None:
        for live, value in self._kept:
            local_tensor(live).detach().copy_(local_tensor(value()).detach())


_UNCHECKED = frozenset(("torch.optim.lr_scheduler", "torch.optim.swa_utils"))
"""The schedulers here take any keys as attributes, and translate none."""


def _state_of(inner: Any) -> Any:
    return inspect_module(inner).state if isinstance(inner, nn.Module) else inner.state_dict()


def _changed(value: Any, changes: dict[KeyPath, Later], path: KeyPath) -> Any:
    """``value`` with other values at some paths."""
    if path in changes:
        return changes[path]()
    below = {at[len(path)] for at in changes if at[: len(path)] == path}
    items = containers.items_of(value) or {}
    found = {label: items.get(label, (label, None)) for label in below}
    new = {key: _changed(item, changes, (*path, label)) for label, (key, item) in found.items()}
    return containers.write(copy.copy(value), new) if new else value
