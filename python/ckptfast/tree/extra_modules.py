"""Holds the record of extra state, and adds to it what modules' ``state_dict()`` omits."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.markers import PerRank
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import stages, unoptimized
from ckptfast.tree.aliases import Place, find_aliases
from ckptfast.tree.attribute_values import (
    OBJECT,
    SMALL_BYTES,
    Recipe,
    can_store,
    detached,
    is_shared,
    tensors_in,
)
from ckptfast.tree.checksums import cached_checksums, has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor
from ckptfast.tree.frameworks.partitions import ModuleStandIn
from ckptfast.tree.index import TensorIndex
from ckptfast.tree.initial import (
    DERIVED,
    SHARED,
    add_baselines,
    baseline_of,
    changed_requires_grad,
    checksum_text,
    initial_of,
    may_have_changed,
    modes_of,
    root_baseline,
)
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.registry import name_for
from ckptfast.tree.select import Selection
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    has_nonscalar_attributes,
    is_metric,
    own_attributes,
    scan_module,
)


class Visited(NamedTuple):
    """A module, an optimizer or another object with ``state_dict()`` that the walk has met."""

    path: KeyPath
    value: Any
    node: Node
    per_rank: bool


_PARTS = "values", "initial", "earlier", "assumed", "trained", "stages", "aliases"
Store = Callable[[Any, KeyPath, Any, bool], Node]
"""Makes the node of a value from its key path, its kind, and whether it is kept by rank."""


class ModuleRecorder:
    """The half of ``extra.Recorder`` that stores values and looks through modules."""

    # ``Recorder.record`` sets these.
    _store: Store
    _resumable: bool
    _tensors_in_tree: int

    def __init__(
        self,
        index: TensorIndex,
        visited: Set[int],
        selection: Selection | None,
        for_run: bool,
        ranks: int,
    ) -> None:
        self._index, self._selection, self._for_run = index, selection or Selection(), for_run
        self._ranks, self._visited = ranks, visited
        self.objects: list[Visited] = []
        self.staged: dict[KeyPath, stages.Stages] = {}
        """The objects that were given as ``Stages``. Each stage is among ``objects``."""
        self._of_stages: dict[KeyPath, tuple[Visited, str, list[Any]]] = {}
        """The owner and kind of each of their extra values, and what each stage has there."""
        self.module_infos: dict[int, ModuleInfo] = {}
        """By the ``id`` of each module among the objects."""
        self.excluded: list[KeyPath] = []
        """The keys of extra values that ``exclude`` has matched."""
        self._optimizers: list[Optimizer] = []
        self._parts: dict[str, dict[str, Node]] = {part: {} for part in _PARTS}
        self._to_checksum: dict[str, Any] = {}
        self._attributes: list[Place] = []
        self._homes: dict[int, tuple[str, bool]] = {}
        """By ``id``, the first key of each of a module's helpers, and whether training made it."""

    def record_aliases(self, arrays: list[Place]) -> None:
        """Record which arrays and attributes lie in the memory of another saved value."""
        if self._for_run:
            self._parts["aliases"] = find_aliases(
                list(dict([*arrays, *self._attributes]).items()), self._index
            )

    def node(self) -> Node:
        """Return the record as a node, without its empty parts."""
        tensors = {key: each for key, each in self._to_checksum.items() if has_values(each)}
        self._to_checksum = {}
        checksums = map(str, cached_checksums(list(tensors.values())))
        self._parts["assumed"].update(zip(tensors, checksums, strict=True))
        return dict_node({name: dict_node(part) for name, part in self._parts.items() if part})

    def _put(self, owner: Visited, key: str, value: Any, kind: str) -> bool:
        """Store an extra value, unless ``exclude`` matches it. Return whether it was stored."""
        path = (*owner.path, key)
        if self._is_excluded(path):
            return False
        if owner.path in self.staged:
            values = self._of_stages.setdefault(path, (owner, kind, []))[2]
            values.append(value)
            if isinstance(owner.value, Optimizer):
                return True  # The stages' dicts by parameter are united at the end.
            if len(values) > 1:
                stages.check_same(values[0], value, (key,))
                return True
        self._store_now(owner, path, value, kind)
        return True

    def _store_now(self, owner: Visited, path: KeyPath, value: Any, kind: str) -> None:
        self._parts["values"][key_name(path)] = self._store(value, path, kind, owner.per_rank)

    def _is_excluded(self, path: KeyPath) -> bool:
        """Return whether ``exclude`` matches an extra value, and if so add it to ``excluded``."""
        if is_excluded := self._selection.excludes(path):
            self.excluded.append(path)
        return is_excluded

    def _assume(self, path: KeyPath, tensor: Any) -> None:
        """Record the checksum of a frozen tensor that is not stored, for a resume to compare."""
        self._to_checksum[key_name(path)] = tensor  # ``node`` takes them together.

    def _record_module(self, module: Visited) -> None:
        """Record what a module's ``state_dict()`` omits.

        A save of weights alone takes only unlisted weights, and the non-persistent buffers with the
        attributes beside them. A save that training can resume from takes everything.
        """
        info = self.module_infos[id(module.value)]
        is_partitioned = isinstance(module.value, ModuleStandIn)
        is_full = self._resumable or is_metric_module(info)
        needs_search = may_have_changed if is_full else has_nonscalar_attributes
        items, owners = scan_module(info, needs_search, is_partitioned=is_partitioned)
        if not is_full:
            owners = {k: each for k, each in owners.items() if has_nonpersistent_buffers(each)}
        elif root_baseline(info):  # A helper that has appeared since then is a cache.
            owners = {k: v for k, v in owners.items() if isinstance(v, nn.Module) or baseline_of(v)}
        changes = {
            prefix: first.changes(owner, self._is_in_tree)
            for prefix, owner in owners.items()
            if (first := baseline_of(owner))
        }
        whole = {f"{prefix}{name}." for prefix, names in changes.items() for name in names}
        owners = {prefix: owner for prefix, owner in owners.items() if prefix not in whole}
        self._homes = {id(owner): (prefix[:-1], False) for prefix, owner in owners.items()}
        tracked, with_tensors = set(map(id, owners.values())), set()
        for item in items:
            if item.kind is UnlistedKind.METRIC:
                if is_full:
                    self._put(module, item.key, PerRank(item.value), "buffer")
            elif item.value is not None and not has_values(item.value):
                continue
            elif item.kind not in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
                self._record_weight(module, item)
            elif item.key[: -len(item.name)] in whole:
                continue
            elif id(item.owner) in tracked or (is_full and isinstance(item.owner, nn.Module)):
                self._record_buffer(module, item)
                with_tensors.add(id(item.owner))
        is_new = root_baseline(info) is None
        add_baselines(items, owners, before_training=False)
        for prefix, owner in owners.items():
            has_tensors = id(owner) in with_tensors
            self._record_attributes(module, prefix, owner, changes.get(prefix, {}), has_tensors)
        if self._resumable and not is_partitioned:
            self._record_parameters(module, info)
        if self._optimizers and (info.partition_of or not is_partitioned):
            self._record_unoptimized(module, info)
        if self._resumable and (modes := modes_of(info)):
            if is_new and self._is_made_by_training(info):
                modes.keep_eval()
            for prefix, mode in modes.to_record().items():
                self._put(module, f"{prefix}training", PerRank(mode), "other")

    def _is_made_by_training(self, info: ModuleInfo) -> bool:
        """Return whether a new module is in no optimizer, and a resume has seen the others."""
        baselines = map(root_baseline, self.module_infos.values())
        return any(each and each.before_training for each in baselines) and (
            self._optimized.isdisjoint(map(id, info.parameters.values()))
        )

    def _record_weight(self, module: Visited, item: Unlisted) -> None:
        """Store an unlisted parameter if it is trained, and otherwise record its checksum."""
        weight = item.value
        if self._is_saved(weight):
            return
        if self._optimizers:
            is_trained = id(weight) in self._optimized
        else:
            is_trained = item.kind is UnlistedKind.UNREGISTERED
        if is_trained and weight.requires_grad:
            self._put(module, item.key, weight, "weight")
        elif self._resumable:
            self._assume((*module.path, item.key), weight)

    def _record_attributes(
        self, module: Visited, prefix: str, owner: Any, changes: dict[str, Any], has_tensors: bool
    ) -> None:
        """Store the attributes that training has changed, other than single tensors."""
        baseline = baseline_of(owner)
        assert baseline is not None
        for name, value in vars(owner).items():  # An array that is not stored may be a base.
            if type(value) is np.ndarray:
                self._attributes.append(((*module.path, prefix + name), value))
        if has_tensors and not baseline.before_training:  # Any number may describe those tensors.
            for name, value in own_attributes(owner).items():
                if type(value) in (int, float) and name not in changes:
                    self._put(module, prefix + name, PerRank(value), "buffer")
        for name, value in changes.items():
            baseline.mark_changed(name)
            if type(value) is Recipe:
                self._put_recipe(module, prefix + name, value, vars(owner).get(name))
            else:
                self._put_changed(module, prefix + name, value)

    def _put_recipe(self, module: Visited, key: str, recipe: Recipe, live: Any) -> None:
        """Store the parts of a value, and record how a resume must make it of them."""
        if recipe.form != OBJECT:
            self._put_changed(module, key, recipe.parts, recipe.form)
        elif id(live) in self._visited and can_store(live):  # It is also the value of a key.
            self._put_changed(module, key, live)
        else:
            home = self._homes.setdefault(id(live), (key, True))
            text = json.dumps([name_for(type(live)), recipe.others, *home])
            self._put_changed(module, key, recipe.parts, text)

    def _put_changed(self, module: Visited, key: str, value: Any, form: str = "") -> None:
        """Store a changed value that is not a tensor, and record that a resume must take it."""
        value = detached(value)
        initial = form or (SHARED if is_shared(value, self._visited) else "")
        has_shards = any(map(is_dtensor, tensors_in(value)))
        if self._put(module, key, value if has_shards else PerRank(value), "buffer"):
            self._parts["initial"][key_name((*module.path, key))] = initial

    def _record_parameters(self, module: Visited, info: ModuleInfo) -> None:
        """Store ``requires_grad`` where it has changed."""
        for key, flag in changed_requires_grad(info).items():
            self._put(module, f"{key}.requires_grad", flag, "other")

    def _record_unoptimized(self, module: Visited, info: ModuleInfo) -> None:
        """Store the gradients that no optimizer has, and what the save assumes about them."""
        for key, gradient, flags in unoptimized.to_save(info, self._optimized, self._optimizers[0]):
            if gradient is not None:
                self._put(module, f"{key}.grad", gradient, "other")
            if flags and not self._is_excluded((*module.path, f"{key}.grad")):
                self._put(module, f"{key}.grad_flags", " ".join(sorted(flags)), "other")

    def _is_saved(self, tensor: torch.Tensor) -> bool:
        """Return whether the save holds this tensor, or a larger one of which it is a view."""
        return self._index.holds(tensor) or (tensor._base is not None and self._is_in_tree(tensor))

    def _is_in_tree(self, tensor: torch.Tensor) -> bool:
        """Return whether the tree, without the extra state, holds this tensor or its base."""
        base: Any = tensor._base
        index = self._index
        if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
            return index.holds(tensor) or (base is not None and index.holds(base))
        return any(
            number < self._tensors_in_tree
            and (each is tensor or index.tensors[number].nbytes >= each.nbytes)
            for each in ([tensor] if type(base) not in PLAIN_TENSORS else [tensor, base])
            for number in index.numbers_at(each.data_ptr())
        )

    @functools.cached_property
    def _optimized(self) -> set[int]:
        """The ids of the parameters of all recorded optimizers."""
        return set(map(id, itertools.chain.from_iterable(map(parameters_of, self._optimizers))))

    def _record_buffer(self, module: Visited, item: Unlisted) -> None:
        """Record an unlisted buffer or tensor attribute: a constant, a cache, or training state.

        It is stored if it is small or has changed. Of a large constant, only the checksum is.
        """
        path, value, initial = (*module.path, item.key), item.value, initial_of(item)
        if value is None:
            if initial and initial.checksum:
                self._put_changed(module, item.key, None)
            return
        if not value.requires_grad and not self._selection.excludes(path):
            self._attributes.append((path, value))
        if self._is_in_tree(value) or (initial is None and value.grad_fn is not None):
            return
        if initial is not None and initial.checksum == DERIVED:  # Pruning reads the last one.
            if self._resumable and self._put(module, item.key, value.detach(), "buffer"):
                self._parts["initial"][key_name(path)] = DERIVED
            return
        value, is_large = value.detach(), value.numel() * value.element_size() > SMALL_BYTES
        if is_dtensor(value) and item.kind is UnlistedKind.ATTRIBUTE:
            is_large = False  # All ranks must store their shards, whichever have changed.
        is_reshaped = initial is not None and f"{list(value.shape)}:" not in initial.checksum
        if is_large and initial is not None and not initial.has_changed:
            initial.has_changed = is_reshaped or checksum_text(value) != initial.checksum
        # At first sight, only a non-persistent buffer is taken to be something that changes.
        is_constant = not initial.has_changed if initial else item.kind is UnlistedKind.ATTRIBUTE
        if is_large and is_constant:
            if not self._is_excluded(path):
                known = initial and initial.checksum
                self._parts["assumed"][key_name(path)] = known or checksum_text(value)
            return
        per_rank = is_reshaped and type(value) is torch.Tensor  # The ranks' shapes may differ.
        if self._put(module, item.key, PerRank(value) if per_rank else value, "buffer"):
            if is_large:  # On another rank it may be unchanged.
                self._parts["assumed"][key_name(path)] = None
            if initial is not None:
                part = "initial" if initial.before_training else "earlier"
                self._parts[part][key_name(path)] = initial.checksum


def is_metric_module(module: ModuleInfo) -> bool:
    """Return whether a module is a torchmetrics metric or a collection of them, and not a model."""
    cls: type = type(module.submodules[0].module)
    return not module.state or is_metric(cls)


def has_nonpersistent_buffers(owner: Any) -> bool:
    """Return whether a module has non-persistent buffers, which a save of weights includes."""
    return isinstance(owner, nn.Module) and bool(owner._non_persistent_buffers_set)


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of all of an optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
