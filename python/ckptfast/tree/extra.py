"""Decides what a save records beside its tree, so that a resume is exact or can refuse.

Each tensor that training uses and that the tree lacks is *extra* or *assumed*. An extra one is
stored, because training may change it. Of an assumed one, only a checksum is stored.
docs/format.md specifies the record, and ``restoring/extra.py`` reads it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format import walk
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.markers import PerRank, Sharded
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import gradients, rng
from ckptfast.tree.checksums import cached_checksum, has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.frameworks.partitions import ModuleStandIn, OptimizerStandIn
from ckptfast.tree.index import TensorIndex
from ckptfast.tree.initial import (
    DERIVED,
    SMALL_BYTES,
    baseline_of,
    changed_requires_grad,
    checksum_text,
    detached,
    initial_of,
    may_have_changed,
    note_owners,
    root_baseline,
)
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import ModuleInfo, inspect_module
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.select import Selection
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    attributes_of,
    inspect_registered,
    is_metric,
    unlisted_in,
    values_at,
    wrapped_objects,
)


class Visited(NamedTuple):
    """A module, an optimizer or another object with ``state_dict()`` that the walk has met."""

    path: KeyPath
    value: Any
    node: Node
    per_rank: bool


Store = Callable[[Any, KeyPath, Any, bool], Node]
"""Makes the node of a value from its key path, its kind, and whether it is kept by rank."""


class Recorder:
    """Collects the record of one save. ``for_run`` says that a ``Checkpointer`` makes that save."""

    def __init__(self, index: TensorIndex, selection: Selection | None, for_run: bool) -> None:
        self._index, self._selection, self._for_run = index, selection or Selection(), for_run
        self.objects: list[Visited] = []
        self.surveys: dict[int, ModuleInfo] = {}
        """By the ``id`` of each module among the objects."""
        self.excluded: list[KeyPath] = []
        """The keys of extra values that ``exclude`` has matched."""
        self._optimizers: list[Optimizer] = []
        self._values: dict[str, Node] = {}
        self._notes: dict[str, dict[str, Any]] = {
            part: {} for part in ("initial", "earlier", "assumed", "trained")
        }

    def node(self) -> Node:
        """Return the record, with only those of its parts that are not empty."""
        parts = {"values": self._values, **self._notes}
        return dict_node({name: dict_node(part) for name, part in parts.items() if part})

    def record(
        self,
        names: Mapping[int, str],
        store: Store,
        refuse: Callable[[Refusal, Any, KeyPath], object],
    ) -> None:
        """Go through the objects, once the tree is complete. ``names`` is by parameter ``id``."""
        self._names, self._store, self._in_tree = names, store, len(self._index.tensors)
        kept = [each for each in self.objects if self._selection.may_keep(each.path)]
        modules = [each for each in kept if isinstance(each.value, nn.Module)]
        optimizers = [(each, each) for each in kept if isinstance(each.value, Optimizer)]
        for holder, held in self._held(kept):
            if isinstance(held.value, Optimizer):
                optimizers.append((holder, held))
            else:
                modules.append(held)
        self._optimizers = [each.value for _, each in optimizers]
        self._resumable = self._for_run or bool(optimizers)
        self._has_modules = bool(modules)
        steps = [(each.path, functools.partial(self._module, each)) for each in modules]
        steps += [
            (by.path, functools.partial(self._optimizer, by, each)) for by, each in optimizers
        ]
        for path, step in steps:
            try:
                step()
            except Refusal as refusal:
                refuse(refusal, None, path)
        del self._store  # It refers to the caller, and a cycle would keep the tensors alive.

    def _held(self, kept: Sequence[Visited]) -> Iterator[tuple[Visited, Visited]]:
        """Yield each wrapper with each module or optimizer that is saved only through it."""
        seen = {id(each.value) for each in self.objects}
        for holder in kept:
            if isinstance(holder.value, nn.Module | OptimizerStandIn):
                continue
            for path, held in wrapped_objects(holder.value, holder.path):
                if id(held) in seen:
                    continue
                if isinstance(held, nn.Module):
                    found = inspect_registered(held)
                    if not any(map(self._index.holds, found.state.values())):
                        continue
                    self.surveys[id(held)] = found
                elif not self._wraps_optimizer(holder):
                    continue
                seen.add(id(held))
                yield holder, Visited(path, held, None, holder.per_rank)

    def _wraps_optimizer(self, holder: Visited) -> bool:
        """Tell a wrapper from an object that only refers to an optimizer, as a scheduler does."""
        keys = {key for key, _ in walk.children(holder.node)}
        return (
            hasattr(holder.value, "zero_grad")
            or not keys.isdisjoint(("param_groups", "optimizer"))
            or (self._for_run and not hasattr(holder.value, "get_last_lr"))
        )

    def _put(self, owner: Visited, key: str, value: Any, kind: str) -> bool:
        """Store an extra value, unless ``exclude`` matches it. Return whether it was stored."""
        path = (*owner.path, key)
        if self._selection.excludes(path):
            self.excluded.append(path)
            return False
        self._values[key_name(path)] = self._store(value, path, kind, owner.per_rank)
        return True

    def _assume(self, path: KeyPath, tensor: Any) -> None:
        if has_values(tensor):
            self._notes["assumed"][key_name(path)] = str(cached_checksum(tensor))

    def _module(self, module: Visited) -> None:
        found, is_partitioned = (
            self.surveys[id(module.value)],
            isinstance(module.value, ModuleStandIn),
        )
        is_full = self._resumable or is_metric_module(found)
        items, owners = unlisted_in(
            found, may_have_changed if is_full else None, is_partitioned=is_partitioned
        )
        if not is_full:
            owners = {
                lead: each for lead, each in owners.items() if has_nonpersistent_buffers(each)
            }
        elif root_baseline(found):  # Later helpers are caches.
            owners = {k: v for k, v in owners.items() if isinstance(v, nn.Module) or baseline_of(v)}
        tracked, stored = set(map(id, owners.values())), set()
        for item in items:
            value = item.value
            if item.kind is UnlistedKind.METRIC:
                if is_full:
                    self._put(module, item.key, PerRank(value), "buffer")
            elif value is not None and not has_values(value):
                continue
            elif item.kind in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
                if id(item.owner) in tracked or (is_full and isinstance(item.owner, nn.Module)):
                    self._buffer(module, item)
                    stored.add(id(item.owner))
            elif self._is_saved(value):
                continue
            elif self._is_trained(item):
                self._put(module, item.key, value, "weight")
            elif self._resumable:
                self._assume((*module.path, item.key), value)
        note_owners(items, owners, before_training=False)
        for lead, owner in owners.items():
            self._attributes(module, lead, owner, has_tensors=id(owner) in stored)
        if self._resumable and not is_partitioned:
            self._parameters(module, found)

    def _attributes(self, module: Visited, lead: str, owner: Any, *, has_tensors: bool) -> None:
        """Store the attributes that training has changed, other than single tensors."""
        first = baseline_of(owner)
        assert first is not None
        changes = first.changes(owner, self._is_in_tree)
        if has_tensors and not first.before_training:  # Any number may describe those tensors.
            for name, value in attributes_of(owner):
                if type(value) in (int, float) and name not in changes:
                    self._put(module, lead + name, PerRank(value), "buffer")
        for name, value in changes.items():
            first.mark_changed(name)
            if self._put(module, lead + name, PerRank(detached(value)), "buffer"):
                self._notes["initial"][key_name((*module.path, lead + name))] = ""

    def _parameters(self, module: Visited, found: ModuleInfo) -> None:
        """Store ``requires_grad`` where it has changed, and gradients that no optimizer has."""
        for key, flag in changed_requires_grad(found).items():
            self._put(module, f"{key}.requires_grad", flag, "other")
        if self._optimizers and not self._stepped.issuperset(map(id, found.parameters.values())):
            for key, each in found.parameters.items():
                if id(each) not in self._stepped and each.requires_grad and each.grad is not None:
                    self._put(module, f"{key}.grad", each.grad.detach(), "other")

    def _is_saved(self, tensor: torch.Tensor) -> bool:
        """Return whether the save holds this tensor, or a larger one of which it is a view."""
        return self._index.holds(tensor) or (tensor._base is not None and self._is_in_tree(tensor))

    def _is_in_tree(self, tensor: torch.Tensor) -> bool:
        """Return the same for the tree alone, without what has been stored beside it."""
        base: Any = tensor._base
        index = self._index
        if type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
            return index.holds(tensor) or (base is not None and index.holds(base))
        return any(
            number < self._in_tree
            and (each is tensor or index.tensors[number].nbytes >= each.nbytes)
            for each in ([tensor] if type(base) not in PLAIN_TENSORS else [tensor, base])
            for number in index.numbers_at(each.data_ptr())
        )

    def _is_trained(self, item: Unlisted) -> bool:
        if not self._optimizers:
            return item.kind is UnlistedKind.UNREGISTERED and bool(item.value.requires_grad)
        return id(item.value) in self._stepped

    @functools.cached_property
    def _stepped(self) -> set[int]:
        return {id(each) for optimizer in self._optimizers for each in _trained_by(optimizer)}

    def _buffer(self, module: Visited, item: Unlisted) -> None:
        """Record a tensor that may be a constant, a cache, or something that training updates."""
        path, value, initial = (*module.path, item.key), item.value, initial_of(item)
        if value is None:
            if (
                initial
                and initial.checksum
                and self._put(module, item.key, PerRank(None), "buffer")
            ):
                self._notes["initial"][key_name(path)] = ""
            return
        is_derived = value.grad_fn is not None if initial is None else initial.checksum == DERIVED
        if is_derived or self._is_in_tree(value):
            return
        value, is_small = value.detach(), value.numel() * value.element_size() <= SMALL_BYTES
        is_new = initial is not None and f"{list(value.shape)}:" not in initial.checksum
        if not is_small and initial is not None and not initial.has_changed:
            initial.has_changed = is_new or checksum_text(value) != initial.checksum
        # At first sight, only a persistent buffer is known to be left out on purpose.
        is_constant = (
            item.kind is UnlistedKind.ATTRIBUTE if initial is None else not initial.has_changed
        )
        if is_constant and not is_small:
            if self._selection.excludes(path):
                self.excluded.append(path)
            else:
                known = initial and initial.checksum
                self._notes["assumed"][key_name(path)] = known or checksum_text(value)
            return
        is_own = is_new and type(value) is torch.Tensor  # Another rank's may have another shape.
        if self._put(module, item.key, PerRank(value) if is_own else value, "buffer"):
            if not is_small:  # On another rank it may be unchanged.
                self._notes["assumed"][key_name(path)] = None
            if initial is not None:
                part = "initial" if initial.before_training else "earlier"
                self._notes[part][key_name(path)] = initial.checksum

    def _optimizer(self, holder: Visited, saved: Visited) -> None:
        optimizer = saved.value
        parameters = parameters_of(optimizer)
        is_flattened = isinstance(optimizer, OptimizerStandIn) and optimizer.partition_of
        if self._selection.excludes(path := (*saved.path, "gradients")):
            self.excluded.append(path)
        elif is_flattened:
            gradients.refuse_flattened(gradients.pending(parameters_of(optimizer.inner)))
        elif optimizer is self._optimizers[0]:
            gradients.refuse_unreduced(
                p for found in self.surveys.values() for p in found.submodules
            )
        if is_flattened:
            return
        names = self._names if walk.is_optimizer(saved.node) else {}

        def by_label(values: Mapping[int, Any], *, fill: bool = False) -> dict[Any, Any]:
            places = enumerate(map(id, parameters))
            return {names.get(p, at): values.get(p) for at, p in places if fill or p in values}

        unnamed = [each for each in parameters if id(each) not in self._names]
        loose = {
            id(p): p.detach()
            for p in unnamed
            if p.requires_grad and not (p.numel() and self._is_saved(p))
        }
        if hidden := self._hidden_state(holder, optimizer):
            if loose or not isinstance(holder.value, Optimizer):
                raise Refusal(
                    "its state_dict() omits the moments of the optimizer within it, so training "
                    "could not continue from this checkpoint. Make state_dict() return them, or "
                    f"add that optimizer (.{'.'.join(map(str, saved.path[len(holder.path) :]))}) "
                    "to the state."
                )
            self._put(saved, "hidden_state", by_label(hidden), "optimizer")
        if holder is not saved and self._is_covered(optimizer):
            return
        # An optimizer that is saved with no weights at all is saved alone on purpose.
        if loose and (
            self._for_run or self._has_modules or len(loose) < len(_trained_by(optimizer))
        ):
            self._put(saved, "parameters", by_label(loose), "weight")
        pending = gradients.pending(parameters)
        # NaN in a buffer does not flag a save as diverged. Under a scaler it only skips a step.
        is_scaled = any(isinstance(each.value, torch.amp.GradScaler) for each in self.objects)
        kind = "buffer" if is_scaled else "other"
        self._put(saved, "gradients", by_label(pending, fill=True) if pending else None, kind)

    def _is_covered(self, inner: Optimizer) -> bool:
        """Return whether an optimizer that was recorded before this one has all its parameters."""
        before = self._optimizers[: list(map(id, self._optimizers)).index(id(inner))]
        return any(each.param_groups is inner.param_groups for each in before) or {
            id(parameter) for each in before for parameter in parameters_of(each)
        }.issuperset(map(id, parameters_of(inner)))

    def _hidden_state(self, holder: Visited, optimizer: Optimizer) -> dict[int, Any]:
        """Return an optimizer's state by parameter ``id``, if the tree lacks its tensors."""
        if holder.value is optimizer and type(optimizer).state_dict is Optimizer.state_dict:
            return {}
        if isinstance(optimizer, OptimizerStandIn) or not self._selection.keeps_all(holder.path):
            return {}
        state = getattr(optimizer, "state", {})
        entries = {id(key): value for key, value in state.items() if isinstance(value, dict)}
        probed = [*entries.values()][:: max(1, len(entries) - 1)]
        if all(map(self._is_saved, _moments(probed))):
            return {}
        # Its state_dict() may have returned copies, so compare the sizes of what is left over.
        moments = list(_moments(entries.values()))
        live = {_address(each) for each in (*moments, *parameters_of(optimizer))}
        tensors = (self._index.tensors[number] for number in walk.tensor_ids(holder.node))
        copied = sum(local_tensor(each).numel() for each in tensors if _address(each) not in live)
        lacking = sum(local_tensor(each).numel() for each in moments if not self._is_saved(each))
        return entries if copied < lacking else {}

    def record_left_out(self, root: Any, paths: Collection[KeyPath], kept: Sequence[Any]) -> None:
        """Record what ``select`` and ``exclude`` have dropped. ``kept`` are the stored tensors."""
        if not self._resumable:
            return
        found = list(
            values_at(root, set(paths), lambda m: self.surveys.get(id(m)) or inspect_module(m))
        )
        optimizers = [*self._optimizers, *(v for _, v in found if isinstance(v, Optimizer))]
        trained = {_address(each) for optimizer in optimizers for each in _trained_by(optimizer)}
        stored = set(map(_address, kept))
        for path, value in found:
            if isinstance(value, torch.Tensor | Sharded):
                if _address(value) in stored:
                    continue
                if _address(value) not in trained:
                    self._assume(path, value)
                    continue
            elif type(value) in (int, float):
                if not self._selection.excludes(path):  # It may be a counter.
                    self._notes["assumed"][key_name(path)] = repr(value)
                continue
            elif not (is_stateful(value) or type(value) in (torch.Generator, *rng.CLASSES)):
                continue
            self._notes["trained"][key_name(path)] = True


def is_metric_module(module: ModuleInfo) -> bool:
    """Return whether a module is a torchmetrics metric or a collection of them, and not a model."""
    cls: type = type(module.submodules[0].module)
    return not module.state or is_metric(cls)


def has_nonpersistent_buffers(owner: Any) -> bool:
    """Return whether a module has non-persistent buffers, which a save of weights includes."""
    return isinstance(owner, nn.Module) and bool(owner._non_persistent_buffers_set)


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _trained_by(optimizer: Optimizer) -> list[Any]:
    return [each for each in parameters_of(optimizer) if getattr(each, "requires_grad", True)]


def _moments(entries: Any) -> Iterator[torch.Tensor]:
    values = (value for entry in entries for value in entry.values())
    return (value for value in values if isinstance(value, torch.Tensor) and value.dim())


def _address(tensor: Any) -> int:
    """Return a number that is equal for tensors that start in the same memory."""
    local = local_tensor(tensor)
    is_plain = type(local) in PLAIN_TENSORS and local.layout == torch.strided
    return (is_plain and local.data_ptr()) or id(tensor)
