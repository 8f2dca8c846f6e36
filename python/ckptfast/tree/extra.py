"""Decides what a save records beside its tree, so that a resume is exact or can refuse.

Each tensor that training uses and that the tree lacks is *extra* or *assumed*. An extra one is
stored, because training may change it. Of an assumed one, only a checksum is stored.

``unlisted.py`` finds what a module's ``state_dict()`` omits, ``initial.py`` knows what training has
changed, and ``gradients.py`` which gradients are still needed. docs/format.md specifies the record,
and ``restoring/extra.py`` reads it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format import walk
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.markers import PerRank, Sharded
from ckptfast.optimizer_steps import are_zeroed_in_place
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import cuts, gradients, rng, stages
from ckptfast.tree.checksums import cached_checksums, has_values
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.frameworks.partitions import ModuleStandIn, OptimizerStandIn
from ckptfast.tree.index import TensorIndex
from ckptfast.tree.initial import (
    DERIVED,
    SMALL_BYTES,
    add_baselines,
    baseline_of,
    changed_requires_grad,
    checksum_text,
    detached,
    initial_of,
    may_have_changed,
    modes_of,
    root_baseline,
)
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import ModuleInfo, inspect_module
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.select import Selection
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    has_nonscalar_attributes,
    inspect_registered,
    is_metric,
    own_attributes,
    scan_module,
    values_at,
    wrapped_objects,
)


class Visited(NamedTuple):
    """A module, an optimizer or another object with ``state_dict()`` that the walk has met."""

    path: KeyPath
    value: Any
    node: Node
    per_rank: bool


_PARTS = "values", "initial", "earlier", "assumed", "trained", "stages"
Store = Callable[[Any, KeyPath, Any, bool], Node]
"""Makes the node of a value from its key path, its kind, and whether it is kept by rank."""


class Recorder:
    """Collects the record of extra state for one save.

    The tree walk fills ``objects`` and then calls ``record``. ``for_run`` says that a
    ``Checkpointer`` makes the save, so that training may resume from it even if it has no
    optimizer.
    """

    def __init__(
        self, index: TensorIndex, selection: Selection | None, for_run: bool, ranks: int
    ) -> None:
        self._index, self._selection, self._for_run = index, selection or Selection(), for_run
        self._ranks = ranks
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

    def node(self) -> Node:
        """Return the record as a node, without its empty parts."""
        tensors = {key: each for key, each in self._to_checksum.items() if has_values(each)}
        self._to_checksum = {}
        checksums = map(str, cached_checksums(list(tensors.values())))
        self._parts["assumed"].update(zip(tensors, checksums, strict=True))
        return dict_node({name: dict_node(part) for name, part in self._parts.items() if part})

    def record(
        self,
        names: Mapping[int, str],
        store: Store,
        refuse: Callable[[Refusal, Any, KeyPath], object],
    ) -> None:
        """Record the extra and assumed state of all visited objects, once the tree is complete.

        ``names`` has the key of each module's parameter, by its ``id``. ``refuse`` is given each
        refusal, with the path of the object that caused it.
        """
        self._names, self._store, self._tensors_in_tree = names, store, len(self._index.tensors)
        kept = [each for each in self.objects if self._selection.may_keep(each.path)]
        modules = [each for each in kept if isinstance(each.value, nn.Module)]
        optimizers = [(each, each) for each in kept if isinstance(each.value, Optimizer)]
        for wrapper, inner in self._wrapped(kept):
            if isinstance(inner.value, Optimizer):
                optimizers.append((wrapper, inner))
            else:
                modules.append(inner)
        self._optimizers = [each.value for _, each in optimizers]
        self._resumable = self._for_run or bool(optimizers)
        self._has_modules = bool(modules)
        for outer, each in (*zip(modules, modules, strict=True), *optimizers):
            try:
                if isinstance(each.value, nn.Module):
                    self._record_module(each)
                else:
                    self._record_optimizer(outer, each)
            except Refusal as refusal:
                refuse(refusal, None, outer.path)
        for path, (owner, kind, values) in self._of_stages.items():
            try:
                if key_name(path) not in self._parts["values"]:
                    self._store_now(owner, path, stages.unite(values, path[-1:]), kind)
            except Refusal as refusal:
                refuse(refusal, None, owner.path)
        if self._resumable and (self._ranks > 1 or self.staged):
            self._record_cut(kept)
        del self._store  # It refers to the caller, and a cycle would keep the tensors alive.

    def _wrapped(self, kept: Sequence[Visited]) -> Iterator[tuple[Visited, Visited]]:
        """Yield each wrapper with each module or optimizer that is saved only through it."""
        seen = {id(each.value) for each in self.objects}
        for wrapper in kept:
            if isinstance(wrapper.value, nn.Module | OptimizerStandIn):
                continue
            for path, inner in wrapped_objects(wrapper.value, wrapper.path):
                if id(inner) in seen:
                    continue
                if isinstance(inner, nn.Module):
                    info = inspect_registered(inner)
                    if not any(map(self._index.holds, info.state.values())):
                        continue
                    self.module_infos[id(inner)] = info
                elif not self._wraps_optimizer(wrapper):
                    continue
                seen.add(id(inner))
                yield wrapper, Visited(path, inner, None, wrapper.per_rank)

    def _wraps_optimizer(self, outer: Visited) -> bool:
        """Return whether an object wraps its optimizer, and does not just refer to it as a
        scheduler does.
        """
        keys = {key for key, _ in walk.children(outer.node)}
        return (
            hasattr(outer.value, "zero_grad")
            or not keys.isdisjoint(("param_groups", "optimizer"))
            or (self._for_run and not hasattr(outer.value, "get_last_lr"))
        )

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

    def staged_modules(self) -> list[KeyPath]:
        """Return the keys of the modules that were given as ``Stages``."""
        return [path for path, value in self.staged.items() if stages.is_module(value)]

    def _record_cut(self, kept: Sequence[Visited]) -> None:
        """Record which layers this rank holds, and which groups its schedulers' lists are for."""
        by_path: dict[KeyPath, list[Visited]] = {}
        for each in kept:
            by_path.setdefault(each.path, []).append(each)
        for path, parts in by_path.items():
            first, node = parts[0], None
            if isinstance(first.value, nn.Module):
                if path in self.staged and self._ranks > 1:
                    cut = cuts.cut_of(self.module_infos[id(each.value)] for each in parts)
                    node = self._store(cut, path, "other", True)
            elif (
                stages.is_scheduler(first.value)
                and self._selection.keeps_all(path)
                and not first.per_rank
            ):
                schedulers = [each.value for each in parts]
                node = cuts.schedule_node(
                    schedulers,
                    first.node,
                    self._names,
                    lambda ends: self._store(ends, (), "other", False),
                )
            if node is not None:
                self._parts["stages"][key_name(path)] = node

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
        tracked, with_tensors = set(map(id, owners.values())), set()
        for item in items:
            if item.kind is UnlistedKind.METRIC:
                if is_full:
                    self._put(module, item.key, PerRank(item.value), "buffer")
            elif item.value is not None and not has_values(item.value):
                continue
            elif item.kind not in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
                self._record_weight(module, item)
            elif id(item.owner) in tracked or (is_full and isinstance(item.owner, nn.Module)):
                self._record_buffer(module, item)
                with_tensors.add(id(item.owner))
        add_baselines(items, owners, before_training=False)
        for prefix, owner in owners.items():
            self._record_attributes(module, prefix, owner, has_tensors=id(owner) in with_tensors)
        if self._resumable and not is_partitioned:
            self._record_parameters(module, info)
        if self._resumable and (modes := modes_of(info)):
            for prefix, mode in modes.to_record().items():
                self._put(module, f"{prefix}training", PerRank(mode), "other")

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
        self, module: Visited, prefix: str, owner: Any, *, has_tensors: bool
    ) -> None:
        """Store the attributes that training has changed, other than single tensors."""
        baseline = baseline_of(owner)
        assert baseline is not None
        changes = baseline.changes(owner, self._is_in_tree)
        if has_tensors and not baseline.before_training:  # Any number may describe those tensors.
            for name, value in own_attributes(owner).items():
                if type(value) in (int, float) and name not in changes:
                    self._put(module, prefix + name, PerRank(value), "buffer")
        for name, value in changes.items():
            baseline.mark_changed(name)
            self._put_changed(module, prefix + name, detached(value))

    def _put_changed(self, module: Visited, key: str, value: Any) -> None:
        """Store a changed value that is not a tensor, and record that a resume must take it."""
        if self._put(module, key, PerRank(value), "buffer"):
            self._parts["initial"][key_name((*module.path, key))] = ""

    def _record_parameters(self, module: Visited, info: ModuleInfo) -> None:
        """Store ``requires_grad`` where it has changed, and gradients that no optimizer has."""
        for key, flag in changed_requires_grad(info).items():
            self._put(module, f"{key}.requires_grad", flag, "other")
        if self._optimizers and not self._optimized.issuperset(map(id, info.parameters.values())):
            for key, each in info.parameters.items():
                if id(each) not in self._optimized and each.requires_grad and each.grad is not None:
                    self._put(module, f"{key}.grad", each.grad.detach(), "other")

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
        if self._is_in_tree(value) or (initial is None and value.grad_fn is not None):
            return
        if initial is not None and initial.checksum == DERIVED:  # Pruning reads the last one.
            if self._resumable and self._put(module, item.key, value.detach(), "buffer"):
                self._parts["initial"][key_name(path)] = DERIVED
            return
        value, is_large = value.detach(), value.numel() * value.element_size() > SMALL_BYTES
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

    def _record_optimizer(self, outer: Visited, saved: Visited) -> None:
        """Store an optimizer's hidden moments, its parameters in no module, and unused gradients.

        ``outer`` is the object in the state: the optimizer itself, or a wrapper of it.
        """
        optimizer = saved.value
        is_flattened = isinstance(optimizer, OptimizerStandIn) and optimizer.partition_of
        if not self._is_excluded((*saved.path, "gradients")):
            if is_flattened:
                known, inner = gradients.zeroing(optimizer), parameters_of(optimizer.inner)
                for flag in gradients.flags_of_flattened(known, inner):
                    self._put(saved, "gradients", None, "other")
                    self._put(saved, flag, True, "other")
            elif optimizer is self._optimizers[0]:
                gradients.refuse_unreduced(self.module_infos.values())
        if is_flattened:
            return
        parameters = parameters_of(optimizer)
        ids = list(map(id, parameters))
        names = self._names if walk.is_optimizer(saved.node) else {}

        def by_label(values: Mapping[int, Any], *, fill: bool = False) -> dict[Any, Any]:
            """Key values as the optimizer's state is. ``fill`` adds ``None`` for the others."""
            pairs = zip(map(names.get, ids, itertools.count()), map(values.get, ids), strict=True)
            return dict(pairs if fill else itertools.compress(pairs, map(values.__contains__, ids)))

        unsaved = {
            key: p.detach()
            for key, p in zip(ids, parameters, strict=True)
            if key not in self._names and p.requires_grad and not (p.numel() and self._is_saved(p))
        }
        if hidden := self._hidden_state(outer, optimizer):
            if unsaved or not isinstance(outer.value, Optimizer):
                raise Refusal(
                    "its state_dict() omits the moments of the optimizer within it, so training "
                    "could not continue from this checkpoint. Make state_dict() return them, or "
                    f"add that optimizer (.{'.'.join(map(str, saved.path[len(outer.path) :]))}) "
                    "to the state."
                )
            self._put(saved, "hidden_state", by_label(hidden), "optimizer")
        if outer is not saved and self._is_covered(optimizer):
            return
        # An optimizer that is saved with no weights at all is saved alone on purpose.
        if unsaved and (
            self._for_run or self._has_modules or len(unsaved) < len(_trained_by(optimizer))
        ):
            self._put(saved, "parameters", by_label(unsaved), "weight")
        used = gradients.used_mark(parameters)
        flags = gradients.zeroing(optimizer).flags_of_save(used)
        pending = gradients.pending(parameters, None if "carried" in flags else used)
        # NaN in a buffer does not flag a save as diverged. Under a scaler it only skips a step.
        is_scaled = any(isinstance(each.value, torch.amp.GradScaler) for each in self.objects)
        kind = "buffer" if is_scaled else "other"
        nothing: Any = {} if self.staged else None  # Only dicts are united with other stages'.
        if self._put(
            saved, "gradients", by_label(pending, fill=True) if pending else nothing, kind
        ):
            for flag in sorted(flags):
                self._put(saved, flag, True, "other")
        is_accumulating = any(each is not gradients.ZEROS for each in pending.values())
        if is_accumulating and are_zeroed_in_place(parameters):
            self._put(saved, "zeroed_in_place", True, "other")

    def _is_covered(self, inner: Optimizer) -> bool:
        """Return whether an optimizer that was recorded before this one has all its parameters."""
        before = self._optimizers[: list(map(id, self._optimizers)).index(id(inner))]
        return any(each.param_groups is inner.param_groups for each in before) or {
            id(parameter) for each in before for parameter in parameters_of(each)
        }.issuperset(map(id, parameters_of(inner)))

    def _hidden_state(self, outer: Visited, optimizer: Optimizer) -> dict[int, Any]:
        """Return an optimizer's state by parameter ``id``, if the tree lacks its tensors."""
        if outer.value is optimizer and type(optimizer).state_dict is Optimizer.state_dict:
            return {}
        if isinstance(optimizer, OptimizerStandIn) or not self._selection.keeps_all(outer.path):
            return {}
        state = getattr(optimizer, "state", {})
        entries = {id(key): value for key, value in state.items() if isinstance(value, dict)}
        probed = [*entries.values()][:: max(1, len(entries) - 1)]
        if all(map(self._is_saved, _moments(probed))):
            return {}
        # Its state_dict() may have returned copies, so compare the sizes of what is left over.
        moments = list(_moments(entries.values()))
        live = {_address(each) for each in (*moments, *parameters_of(optimizer))}
        tensors = (self._index.tensors[number] for number in walk.tensor_ids(outer.node))
        copied = sum(local_tensor(each).numel() for each in tensors if _address(each) not in live)
        lacking = sum(local_tensor(each).numel() for each in moments if not self._is_saved(each))
        return entries if copied < lacking else {}

    def record_left_out(self, root: Any, paths: Collection[KeyPath], kept: Sequence[Any]) -> None:
        """Record the values at ``paths`` in ``root``, which ``select`` and ``exclude`` have
        dropped.

        Frozen tensors get a checksum, and trained state is listed by key. ``kept`` are the stored
        tensors.
        """
        if not self._resumable:
            return
        found = list(
            values_at(root, set(paths), lambda m: self.module_infos.get(id(m)) or inspect_module(m))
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
                    self._parts["assumed"][key_name(path)] = repr(value)
                continue
            elif not (is_stateful(value) or type(value) in (torch.Generator, *rng.CLASSES)):
                continue
            self._parts["trained"][key_name(path)] = True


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


def _trained_by(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of an optimizer that are not frozen."""
    return [each for each in parameters_of(optimizer) if getattr(each, "requires_grad", True)]


def _moments(entries: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in entries of an optimizer's state, other than scalars such as ``step``."""
    values = (value for entry in entries for value in entry.values())
    return (value for value in values if isinstance(value, torch.Tensor) and value.dim())


def _address(tensor: Any) -> int:
    """Return a number that is equal for tensors that start in the same memory."""
    local = local_tensor(tensor)
    is_plain = type(local) in PLAIN_TENSORS and local.layout == torch.strided
    return (is_plain and local.data_ptr()) or id(tensor)
