"""Restores what a save stored beside its tree: buffers, metrics, gradients and loose parameters.

``tree/extra.py`` writes that record. ``assumed.py`` checks the tensors that it only describes.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED
from ckptfast.format.walk import children, tag_of, without_wrapper
from ckptfast.optimizer_steps import mark_used
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import leaves, tensors
from ckptfast.restoring.buffers import BufferMatch
from ckptfast.restoring.module_loading import custom_loading
from ckptfast.restoring.plan import (
    NOTHING,
    Action,
    AssumedValue,
    Deferred,
    Fill,
    LiveModule,
    Plan,
    Stage,
)
from ckptfast.restoring.values import ValuePlanner
from ckptfast.tree.checksums import has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.extra import has_nonpersistent_buffers, is_metric_module, parameters_of
from ckptfast.tree.gradients import ZEROS
from ckptfast.tree.initial import (
    ABSENT,
    baseline_of,
    changed_requires_grad,
    initial_of,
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

_NEVER_SAVED = {
    UnlistedKind.BUFFER: "a buffer that is not persistent, and that the checkpoint does not record",
    UnlistedKind.PARAMETER: "a parameter that state_dict() does not list",
    UnlistedKind.METRIC: "a metric's state, which only a restore with the optimizer puts back",
}


def match_extra(plan: Plan) -> None:
    """Plan the restore of the extra state of all targets. Call it after they have been matched."""
    optimizers = dict(plan.optimizers)
    modules = list(plan.modules)
    for path, inner in _wrapped_objects(plan):
        if isinstance(inner, nn.Module):
            modules.append(LiveModule(path, inspect_registered(inner), is_partitioned=False))
        else:
            optimizers[path] = inner
    for module in modules:
        _match_module(plan, module)
    for path, optimizer in optimizers.items():
        _OptimizerExtras(plan, path, optimizer).match()


def _wrapped_objects(plan: Plan) -> Iterator[tuple[KeyPath, Any]]:
    if plan.saved.record:
        seen = {id(each.survey.submodules[0].module) for each in plan.modules}
        seen.update(map(id, plan.optimizers.values()))
        for path, holder in (*plan.optimizers.items(), *(each[:2] for each in plan.objects)):
            for here, inner in wrapped_objects(holder, path):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    yield here, inner


def _match_module(plan: Plan, module: LiveModule) -> None:
    saved, found = plan.saved, module.survey
    is_full = plan.continues_training or is_metric_module(found)
    items, owners = find_unlisted(found, is_partitioned=module.is_partitioned)
    buffers, recorded = BufferMatch(plan, module), saved.record.keys_under("values", module.path)
    if plan.resumes and saved.record and root_baseline(found):
        _roll_back(plan, module, items, owners, buffers)
    if is_full:
        note = functools.partial(record_baselines, found, is_partitioned=module.is_partitioned)
        plan.add_action(Stage.MODULES, module.path, note)
    # The record also has attributes that hold no tensor in the target, or do not exist there yet.
    for key in sorted(recorded - {item.key for item in items}):
        stem, dot, name = key.rpartition(".")
        if (owner := owners.get(stem + dot)) is not None:
            live = getattr(owner, name, None)
            if not isinstance(live, nn.Module | nn.Parameter) and key not in found.state:
                items.append(Unlisted(key, owner, name, live, UnlistedKind.ATTRIBUTE))
        elif not (plan.continues_training and saved.keeps(path := (*module.path, key))):
            continue
        elif stem in found.parameters:
            _match_parameter(plan, path, found.parameters[stem], name)
        elif name == "_update_count" and saved.size == 1 and saved.same_world:
            plan.result.unexpected.append((*module.path, stem))  # A metric that training has added.
    by_owner: dict[int, list[Unlisted]] = {}
    for item in items:
        path = (*module.path, item.key)
        if not saved.keeps(path):
            continue
        node = saved.record.get("values", path)
        is_wanted = is_full or item.kind in (UnlistedKind.BUFFER, UnlistedKind.UNREGISTERED)
        if is_wanted and saved.for_rank(checksums := saved.record.get("assumed", path)) is not None:
            is_late = bool(custom_loading(found.submodules))
            plan.assumed.append(AssumedValue(path, item.value, checksums, item, is_late))
        elif node is None or (item.kind is UnlistedKind.METRIC and not is_wanted):
            if item.value is not None and item.kind in _NEVER_SAVED and item.name[0] != "_":
                plan.result.unsaved[key_name(path)] = _NEVER_SAVED[item.kind]
        elif item.kind is UnlistedKind.METRIC:
            _match_metric(plan, path, item, saved.for_rank(node))
        elif item.kind in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
            if is_wanted or has_nonpersistent_buffers(item.owner):
                by_owner.setdefault(id(item.owner), []).append(item)
        elif (node := plan.resolve_rank(node, path, item.value)) is not NOTHING:
            leaves.match_tensor(plan, item.value, without_wrapper(node, PER_RANK), path)
    for group in by_owner.values():
        buffers.match(group)


def _roll_back(
    plan: Plan,
    module: LiveModule,
    items: list[Unlisted],
    owners: dict[str, Any],
    buffers: BufferMatch,
) -> None:
    """Undo the changes that this job has made to attributes that were unchanged at the save."""

    def lacks(key: str) -> bool:
        path = (*module.path, key)
        node = plan.saved.for_rank(plan.saved.record.get("values", path))
        return plan.saved.keeps(path) and (node is None or plan.saved.is_of_other_ranks(node))

    def undo(key: str, run: Callable[..., object], *arguments: Any) -> None:
        if lacks(key):
            # First, since the module may load the attribute itself, as in set_extra_state().
            step = Action(Stage.MODULES, (*module.path, key), functools.partial(run, *arguments))
            plan.actions.insert(0, step)

    for key, flag in changed_requires_grad(module.survey).items():
        undo(f"{key}.requires_grad", module.survey.parameters[key].requires_grad_, not flag)

    def is_saved(tensor: torch.Tensor) -> bool:
        return _storage_of(tensor) in storages()

    storages = functools.cache(lambda: set(map(_storage_of, module.survey.state.values())))
    made = [
        item
        for item in items
        if item.kind in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE)
        and item.value is not None
        and (initial := initial_of(item))
        and not initial.checksum
        and has_values(item.value)
    ]
    for prefix, owner in owners.items():
        if (first := baseline_of(owner)) is None or not first.before_training:
            continue
        new = [each.name for each in made if each.owner is owner]
        for name in (*first.changes(owner, is_saved), *new):
            if name not in first.copies and name not in first.tensors:
                undo(prefix + name, delattr, owner, name)
            elif (value := first.copies.get(name)) is not ABSENT:
                undo(prefix + name, buffers.put, owner, name, copy.deepcopy(value))
            elif lacks(prefix + name):
                why = "it has changed since that save, which did not store it"
                plan.refuse((*module.path, prefix + name), why, "Build the state afresh.")


def _storage_of(value: Any) -> int:
    is_plain = type(value) in PLAIN_TENSORS and value.layout == torch.strided
    return int(value.untyped_storage().data_ptr()) if is_plain else id(value)


def _match_parameter(plan: Plan, path: KeyPath, parameter: Any, name: str) -> None:
    """Plan the restore of a parameter's ``requires_grad``, or of a gradient outside optimizers."""
    node = plan.resolve_rank(plan.saved.record.get("values", path), path, NOTHING)
    if name == "requires_grad" and type(node := without_wrapper(node, PER_RANK)) is bool:
        plan.add_action(Stage.VALUES, path, lambda: parameter.requires_grad_(node))
        plan.result.matched.append(path)
    elif node is not NOTHING and (value := _gradient(plan, path, parameter, node)):
        plan.add_action(Stage.VALUES, path, lambda: _set_gradient(parameter, value()))


def _match_metric(plan: Plan, path: KeyPath, item: Unlisted, node: Node) -> None:
    if not plan.saved.same_world or tag_of(node) == RANKED:
        plan.result.skipped[key_name(path)] = "a metric's counts, saved by other ranks"
        return
    guide = item.value if isinstance(item.value, torch.Tensor) else NOTHING
    value = ValuePlanner(plan).value(without_wrapper(node, PER_RANK), guide, path)
    plan.result.matched.append(path)
    plan.add_action(
        Stage.VALUES, path, lambda: vars(item.owner).update({item.name: value(), "_computed": None})
    )


class _OptimizerExtras:
    """Matches what was recorded for one optimizer, by the saved label of each parameter."""

    def __init__(self, plan: Plan, path: KeyPath, optimizer: Optimizer) -> None:
        self._plan, self._path, self._optimizer = plan, path, optimizer

    def match(self) -> None:
        for path, parameter, node in self._entries("parameters") or ():
            if id(parameter) not in self._filled:
                leaves.match_tensor(self._plan, parameter, node, path)
        if entries := self._entries("hidden_state"):
            self._act(entries, self._state, self._optimizer.state.__setitem__)
        if (entries := self._entries("gradients")) is not None:
            self._plan.add_action(Stage.VALUES, self._path, self._clear_gradients)
            self._act(entries, functools.partial(_gradient, self._plan), _set_gradient)

    @functools.cached_property
    def _filled(self) -> set[int]:
        return {id(fill.live) for fill in self._plan.fills}

    @functools.cached_property
    def _parameters(self) -> list[Any]:
        """Those whose state the caller has not excluded by excluding the parameter."""
        named = self._plan.parameters.values() if self._plan.saved.selective else ()
        excluded = {id(each.parameter) for each in named if self._plan.saved.excludes(each.path)}
        return [None if id(each) in excluded else each for each in parameters_of(self._optimizer)]

    def _entries(self, key: str) -> list[tuple[KeyPath, Any, Node]] | None:
        """Return this rank's node for each live parameter that has one. ``None`` if no record."""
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
                if own is not NOTHING and own is not None:
                    entries.append(((*path, label), parameter, own))
        return entries

    def _act(
        self,
        entries: list[tuple[KeyPath, Any, Node]],
        plan_value: Callable[[KeyPath, Any, Node], Deferred | None],
        assign: Callable[[Any, Any], object],
    ) -> None:
        def run(parameter: Any, value: Deferred) -> None:
            assign(parameter, value())

        for path, parameter, node in entries:
            if (value := plan_value(path, parameter, node)) is not None:
                self._plan.add_action(Stage.VALUES, path, functools.partial(run, parameter, value))

    def _state(self, path: KeyPath, parameter: Any, node: Node) -> Deferred:
        """Moments of the parameter's shape go to its device, and are sharded as it is."""
        guide = {
            key: parameter
            for key, child in children(node)
            if type(child) is list
            and tensors.can_fill(parameter, self._plan.saved.entry(child[0]).shape)
        }
        return ValuePlanner(self._plan).value(node, guide, path)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            if isinstance(parameter, torch.Tensor):
                parameter.grad = None


def _gradient(plan: Plan, path: KeyPath, parameter: Any, node: Node) -> Deferred | None:
    if node == ZEROS:
        return lambda: ZEROS
    if type(node) is not list:  # A sparse gradient.
        return ValuePlanner(plan).value(node, NOTHING, path)
    if not nn.parameter.is_lazy(parameter) and not tensors.check_fit(
        plan, path, parameter, plan.saved.entry(node[0]).shape, local_tensor(parameter).dtype
    ):
        return None
    allocate = tensors.allocator_near(plan, path, parameter, node[0])
    plan.add(fill := Fill(path, node[0], allocate=allocate))
    plan.result.matched.append(path)
    return fill.value


def _set_gradient(parameter: Any, gradient: Any) -> None:
    if gradient is ZEROS:
        parameter.grad = torch.zeros_like(parameter)
        mark_used(parameter.grad)  # Twice, to say that this program zeroes them in place.
        mark_used(parameter.grad)
    else:
        dtype = getattr(parameter, "grad_dtype", parameter.dtype) or gradient.dtype
        parameter.grad = gradient.to(parameter.device, dtype)
