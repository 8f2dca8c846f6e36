"""Restores what a save stored beside its tree: buffers, metrics, gradients and loose parameters.

``tree/extra.py`` writes that record. ``buffers.py`` decides on buffers and attributes, and
``assumed.py`` checks the tensors of which the record has only a checksum.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED
from ckptfast.format.walk import children, tag_of, without_wrapper
from ckptfast.gradient_marks import mark_reused
from ckptfast.optimizer_steps import FLAGS
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import leaves, tensors
from ckptfast.restoring.buffers import BufferMatch
from ckptfast.restoring.plan import NOTHING, Action, AssumedValue, Fill, LiveModule, Plan, Stage
from ckptfast.restoring.values import ValuePlanner, match_value
from ckptfast.tree import unoptimized
from ckptfast.tree.attribute_values import ABSENT
from ckptfast.tree.checksums import has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.extra_modules import has_nonpersistent_buffers, is_metric_module, parameters_of
from ckptfast.tree.gradients import ZEROS, zeroing
from ckptfast.tree.initial import (
    baseline_of,
    changed_requires_grad,
    initial_of,
    modes_of,
    record_baselines,
    root_baseline,
)
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    find_unlisted,
    inspect_registered,
    wrapped_objects,
)

_ATTRIBUTES = UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE
_NEVER_SAVED = {
    UnlistedKind.BUFFER: "a buffer that is not persistent, and that the checkpoint does not record",
    UnlistedKind.PARAMETER: "a parameter that state_dict() does not list",
    UnlistedKind.METRIC: "a metric's state, which only a restore with the optimizer puts back",
}


def match_extra(plan: Plan) -> None:
    """Plan the restore of the extra state of all targets. Call it after they have been matched."""
    optimizers = list(plan.optimizers)
    modules = list(plan.modules)
    for path, inner in _wrapped_objects(plan):
        if isinstance(inner, nn.Module):
            modules.append(LiveModule(path, inspect_registered(inner), is_partitioned=False))
        else:
            optimizers.append((path, inner))
    for module in modules:
        _ModuleExtras(plan, module).match()
    for path, optimizer in optimizers:
        _OptimizerExtras(plan, path, optimizer).match()


def _wrapped_objects(plan: Plan) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the modules and optimizers that are no targets themselves, but are inside one."""
    if plan.saved.record:
        seen = {id(each.info.submodules[0].module) for each in plan.modules}
        seen.update(id(each) for _, each in plan.optimizers)
        for path, holder in (*plan.optimizers, *(each[:2] for each in plan.objects)):
            for here, inner in wrapped_objects(holder, path):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    yield here, inner


class _ModuleExtras:
    """Plans the restore of what one module holds outside its ``state_dict()``."""

    def __init__(self, plan: Plan, module: LiveModule) -> None:
        self._plan, self._path, self._info = plan, module.path, module.info
        self._is_partitioned = module.is_partitioned
        self._items, self._owners = find_unlisted(module.info, is_partitioned=module.is_partitioned)
        self._buffers = BufferMatch(plan, module, self._owners)
        self._wants_all = plan.continues_training or is_metric_module(module.info)
        """False for a restore of the weights alone, which leaves counters and metrics alone."""

    def match(self) -> None:
        """Plan to restore, or else to compare, each of the module's unlisted values."""
        plan = self._plan
        if plan.resumes and plan.saved.record and root_baseline(self._info):
            self._roll_back()
        if self._wants_all:
            note = partial(record_baselines, self._info, is_partitioned=self._is_partitioned)
            plan.add_action(Stage.MODULES, self._path, note)
        recorded = plan.saved.record.keys_under("values", self._path)
        for key in sorted(recorded - {item.key for item in self._items}):
            self._match_recorded_key(key)
        if plan.continues_training and plan.optimizers:
            plan.add_action(Stage.VALUES, self._path, self._pass_on_flags)
        by_owner: dict[int, list[Unlisted]] = {}
        for item in self._items:
            if plan.saved.keeps(path := (*self._path, item.key)):
                self._match_item(item, path, by_owner)
        for group in by_owner.values():
            self._buffers.match(group)

    def _pass_on_flags(self) -> None:
        """Tell this job what the save has assumed about the gradients that no optimizer has."""
        saved = self._plan.saved

        def flags_of(key: str) -> list[str]:
            node = saved.for_rank(saved.record.get("values", (*self._path, f"{key}.grad_flags")))
            is_wanted = type(node) is str and saved.keeps((*self._path, f"{key}.grad"))
            return str(node).split() if is_wanted else []

        unoptimized.restart(self._info, [each for _, each in self._plan.optimizers], flags_of)

    def _match_recorded_key(self, key: str) -> None:
        """Handle a recorded key for which the live module has no unlisted tensor.

        It is a mode, an attribute that holds no tensor or does not exist yet, a parameter's
        ``grad`` or ``requires_grad``, or part of a metric that training has added.
        """
        plan, saved, path = self._plan, self._plan.saved, (*self._path, key)
        stem, dot, name = key.rpartition(".")
        if name == "training" and isinstance(owner := self._owners.get(stem + dot), nn.Module):
            if plan.continues_training and saved.keeps(path):
                self._match_mode(path, stem + dot, owner)
        elif (owner := self._owners.get(stem + dot)) is not None:
            live = getattr(owner, name, None)
            if not isinstance(live, nn.Module | nn.Parameter) and key not in self._info.state:
                self._items.append(Unlisted(key, owner, name, live, UnlistedKind.ATTRIBUTE))
        elif plan.continues_training and saved.keeps(path):
            if stem in self._info.parameters and name != "grad_flags":
                parameter = self._info.parameters[stem]
                _match_parameter(
                    plan, path, parameter, name, self._info.partition_of.get(parameter)
                )
            elif name == "_update_count" and saved.size == 1 and saved.same_world:
                plan.result.unexpected.append((*self._path, stem))

    def _match_mode(self, path: KeyPath, prefix: str, module: nn.Module) -> None:
        """Plan to put one submodule into the ``train()`` or ``eval()`` mode that it had."""
        saved = self._plan.saved
        node = saved.record.get("values", path)
        mode = value_for(saved.checkpoint, node, self._buffers.rank_for([node]))
        mode = without_wrapper(mode, PER_RANK)

        def switch() -> None:
            if modes := modes_of(self._info):
                modes.restore(prefix, module, mode)

        self._plan.add_action(Stage.VALUES, path, switch)

    def _match_item(
        self, item: Unlisted, path: KeyPath, by_owner: dict[int, list[Unlisted]]
    ) -> None:
        """Plan one unlisted value. A buffer or attribute goes into ``by_owner``, for later."""
        plan, saved = self._plan, self._plan.saved
        node, checksums = saved.record.get("values", path), saved.record.get("assumed", path)
        is_wanted = self._wants_all or item.kind in (UnlistedKind.BUFFER, UnlistedKind.UNREGISTERED)
        if is_wanted and saved.for_rank(checksums) is not None:
            is_late = self._buffers.has_custom_loading
            plan.assumed.append(AssumedValue(path, item.value, checksums, item, is_late))
        elif node is None or (item.kind is UnlistedKind.METRIC and not is_wanted):
            if item.value is not None and item.kind in _NEVER_SAVED and item.name[0] != "_":
                plan.result.unsaved[key_name(path)] = _NEVER_SAVED[item.kind]
        elif item.kind is UnlistedKind.METRIC:
            _match_metric(plan, path, item, saved.for_rank(node))
        elif item.kind in _ATTRIBUTES:
            if is_wanted or has_nonpersistent_buffers(item.owner):
                by_owner.setdefault(id(item.owner), []).append(item)
        elif (node := plan.resolve_rank(node, path, item.value)) is not NOTHING:
            leaves.match_tensor(plan, item.value, without_wrapper(node, PER_RANK), path)

    def _roll_back(self) -> None:
        """Plan to undo this job's changes to attributes that had not yet changed at the save.

        A save does not store those, so a job that resumes after it has trained takes them from
        its own baseline.
        """
        for key, flag in changed_requires_grad(self._info).items():
            self._undo(f"{key}.requires_grad", self._info.parameters[key].requires_grad_, not flag)
        if modes := modes_of(self._info):
            for prefix, module, mode in modes.switched():
                self._undo(f"{prefix}training", setattr, module, "training", mode)
        became_tensors: dict[int, list[str]] = {}
        for item in self._items:
            initial = initial_of(item) if item.kind in _ATTRIBUTES else None
            if (
                initial
                and not initial.checksum
                and item.value is not None
                and has_values(item.value)
            ):
                became_tensors.setdefault(id(item.owner), []).append(item.name)
        for prefix, owner in self._owners.items():
            if (first := baseline_of(owner)) is None or not first.before_training:
                continue
            changed = first.changes(owner, lambda tensor: _storage_of(tensor) in self._storages)
            for name in (*changed, *became_tensors.get(id(owner), ())):
                was_tensor = name in first.tensors and first.tensors[name].checksum
                is_lost = was_tensor and not hasattr(owner, name)
                if name not in first.copies and name not in first.tensors:
                    self._undo(prefix + name, delattr, owner, name)
                elif (value := first.copies.get(name)) is not ABSENT and not is_lost:
                    self._undo(prefix + name, self._buffers.put, owner, name, copy.deepcopy(value))
                elif self._is_unrecorded(path := (*self._path, prefix + name)):
                    why = "it has changed since that save, which did not store it"
                    self._plan.refuse(path, why, "Build the state afresh.")

    def _undo(self, key: str, run: Callable[..., object], *arguments: Any) -> None:
        """Plan to call ``run``, unless the checkpoint has a value for the key.

        It runs before all else, since the module may load the attribute in ``set_extra_state``.
        """
        if self._is_unrecorded(path := (*self._path, key)):
            self._plan.actions.insert(0, Action(Stage.MODULES, path, partial(run, *arguments)))

    def _is_unrecorded(self, path: KeyPath) -> bool:
        """Return whether a key is selected, and this rank saved no extra value for it."""
        saved = self._plan.saved
        node = saved.for_rank(saved.record.get("values", path))
        return saved.keeps(path) and (node is None or saved.is_of_other_ranks(node))

    @cached_property
    def _storages(self) -> set[int]:
        """The storages of the tensors in the module's ``state_dict()``."""
        return set(map(_storage_of, self._info.state.values()))


def _storage_of(value: Any) -> int:
    """Return the address of a plain tensor's storage, or the ``id`` of any other value."""
    is_plain = type(value) in PLAIN_TENSORS and value.layout == torch.strided
    return int(value.untyped_storage().data_ptr()) if is_plain else id(value)


def _match_parameter(plan: Plan, path: KeyPath, parameter: Any, name: str, partition: Any) -> None:
    """Plan the restore of a parameter's ``requires_grad``, or of a gradient outside optimizers."""
    node = plan.resolve_rank(plan.saved.record.get("values", path), path, NOTHING)
    if name == "requires_grad" and type(node := without_wrapper(node, PER_RANK)) is bool:
        plan.add_action(Stage.VALUES, path, lambda: parameter.requires_grad_(node))
        plan.result.matched.append(path)
    elif node is not NOTHING and (partition or isinstance(parameter, torch.Tensor)):
        _match_gradient(plan, path, parameter, node, partition)


def _match_metric(plan: Plan, path: KeyPath, item: Unlisted, node: Node) -> None:
    """Plan to restore one state of a torchmetrics metric, unless other ranks saved it."""
    if not plan.saved.same_world or tag_of(node) == RANKED:
        plan.result.skipped[key_name(path)] = "a metric's counts, saved by other ranks"
        return
    guide = item.value if isinstance(item.value, torch.Tensor) else NOTHING
    value = match_value(plan, without_wrapper(node, PER_RANK), guide, path)
    plan.add_action(
        Stage.VALUES, path, lambda: vars(item.owner).update({item.name: value(), "_computed": None})
    )


class _OptimizerExtras:
    """Plans the restore of an optimizer's gradients, loose parameters and hidden state."""

    def __init__(self, plan: Plan, path: KeyPath, optimizer: Optimizer) -> None:
        self._plan, self._path, self._optimizer = plan, path, optimizer
        self._partition_of = getattr(optimizer, "partition_of", {})

    def match(self) -> None:
        """Plan each recorded part. Recorded gradients replace all of the live ones."""
        for path, parameter, node in self._entries("parameters") or ():
            if id(parameter) not in self._filled:
                leaves.match_tensor(self._plan, parameter, node, path)
        for path, parameter, node in self._entries("hidden_state") or ():
            self._match_hidden_state(path, parameter, node)
        if (entries := self._entries("gradients")) is not None:
            self._plan.add_action(Stage.VALUES, self._path, self._clear_gradients)
            for path, parameter, node in entries:
                _match_gradient(
                    self._plan, path, parameter, node, self._partition_of.get(parameter)
                )
            if self._has_flag("zeroed_in_place"):
                self._plan.add_action(Stage.VALUES, self._path, self._mark_gradients)
            flags = list(filter(self._has_flag, FLAGS))
            self._plan.add_action(Stage.VALUES, self._path, partial(self._pass_on, flags))
        else:  # At an earlier stage, since a wrapper of this optimizer may have the flags.
            self._plan.add_action(Stage.OPTIMIZERS, self._path, partial(self._pass_on, []))

    def _has_flag(self, name: str) -> bool:
        return bool(self._plan.saved.record.get("values", (*self._path, name), None))

    def _pass_on(self, flags: list[str]) -> None:
        """Tell this job what the saving job knew or assumed about the zeroing of gradients."""
        zeroing(self._optimizer).restart(flags, self._stepped())

    def _stepped(self) -> list[torch.Tensor]:
        """Return the tensors that have the gradients. A flat one stands for its members."""
        found = (getattr(self._partition_of.get(each), "key", each) for each in self._parameters)
        return [each for each in found if isinstance(each, torch.Tensor)]

    @cached_property
    def _filled(self) -> set[int]:
        """The ``id`` of each live tensor that the plan fills already."""
        return {id(fill.live) for fill in self._plan.fills}

    @cached_property
    def _parameters(self) -> list[Any]:
        """The optimizer's parameters in order, with ``None`` for each that ``exclude`` names."""
        named = self._plan.parameters.values() if self._plan.saved.selective else ()
        excluded = {id(each.parameter) for each in named if self._plan.saved.excludes(each.path)}
        return [None if id(each) in excluded else each for each in parameters_of(self._optimizer)]

    def _entries(self, key: str) -> list[tuple[KeyPath, Any, Node]] | None:
        """Return the path, live parameter and this rank's node for each entry of a recorded part.

        ``key`` names the part, such as ``"gradients"``. The result is ``None`` if it is not
        recorded or not selected.
        """
        plan, path = self._plan, (*self._path, key)
        node = plan.saved.record.get("values", path, NOTHING) if plan.saved.keeps(path) else NOTHING
        if node is NOTHING or (node := plan.resolve_rank(node, path, NOTHING)) is NOTHING:
            return None
        nodes, pairs, entries = dict(children(node)), plan.pairs.get(self._path), []
        for position, parameter in enumerate(self._parameters if nodes else ()):
            label = position if pairs is None else getattr(pairs.get(id(parameter)), "label", None)
            if parameter is not None and label in nodes:
                # Unlike a buffer, one rank's gradient does not serve another number of ranks.
                if tag_of(own := nodes[label]) == RANKED and not plan.saved.same_world:
                    own = {"t": PER_RANK, "w": None}
                own = plan.resolve_rank(own, path, NOTHING)
                if (
                    type(own) in (list, dict)
                    and key == "gradients"
                    and pairs
                    and pairs[id(parameter)].is_retied
                ):
                    plan.refuse(
                        (*path, label),
                        "its gradient was still accumulating, and its ties have changed",
                        "Change the stages at a checkpoint from just after an optimizer step, or "
                        "drop the gradients with exclude='*gradients'.",
                    )
                elif own is not NOTHING and own is not None:
                    entries.append(((*path, label), parameter, own))
        return entries

    def _match_hidden_state(self, path: KeyPath, parameter: Any, node: Node) -> None:
        """Plan to restore a parameter's optimizer state that a wrapper's ``state_dict()`` hid.

        Moments of the parameter's shape go to its device, and are sharded as it is.
        """
        guide = {
            key: parameter
            for key, child in children(node)
            if type(child) is list
            and tensors.can_fill(parameter, self._plan.saved.entry(child[0]).shape)
        }
        value = ValuePlanner(self._plan).value(node, guide, path)
        self._plan.add_action(
            Stage.VALUES, path, lambda: self._optimizer.state.__setitem__(parameter, value())
        )

    def _mark_gradients(self) -> None:
        for parameter in self._stepped():
            if parameter.grad is not None:
                mark_reused(parameter.grad)

    def _clear_gradients(self) -> None:
        for parameter in self._stepped():
            parameter.grad = None


def _match_gradient(plan: Plan, path: KeyPath, parameter: Any, node: Node, partition: Any) -> None:
    """Plan to set ``parameter.grad`` to a saved gradient, which is dense, sparse or ``ZEROS``."""
    if partition is not None:
        if node != ZEROS and partition.shape.numel():
            shard = match_value(plan, node, parameter, path)
            plan.add_action(Stage.VALUES, path, lambda: partition.set_gradient(parameter, shard()))
        return
    if node == ZEROS:
        plan.add_action(Stage.VALUES, path, partial(_set_zero_gradient, parameter))
        return
    if type(node) is not list:
        value = ValuePlanner(plan).value(node, NOTHING, path)
    elif nn.parameter.is_lazy(parameter) or tensors.check_fit(
        plan, path, parameter, plan.saved.entry(node[0]).shape, local_tensor(parameter).dtype
    ):
        allocate = tensors.allocator_near(plan, path, parameter, node[0])
        plan.add(fill := Fill(path, node[0], allocate=allocate))
        plan.result.matched.append(path)
        value = fill.value
    else:
        return
    plan.add_action(Stage.VALUES, path, lambda: _set_gradient(parameter, value()))


def _set_gradient(parameter: Any, gradient: torch.Tensor) -> None:
    """Assign ``parameter.grad``, converted to the device and dtype that the parameter needs."""
    dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
    parameter.grad = gradient.to(parameter.device, dtype)


def _set_zero_gradient(parameter: Any) -> None:
    parameter.grad = torch.zeros_like(parameter)
    mark_reused(parameter.grad)
