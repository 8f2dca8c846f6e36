"""Decides what a save records beside its tree, so that a resume is exact or can refuse.

Each tensor that training uses and that the tree lacks is *extra* or *assumed*. An extra one is
stored, because training may change it. Of an assumed one, only a checksum is stored.

``extra_modules.py`` records the modules, and this file the optimizers and what a selection drops.
``unlisted.py`` finds what a module's ``state_dict()`` omits, ``initial.py`` knows what training has
changed, and ``gradients.py`` which gradients are still needed. docs/reference/format specifies the
record, and ``restoring/extra.py`` reads it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format import walk
from ckptfast.markers import Sharded
from ckptfast.records import KeyPath, key_name
from ckptfast.tree import cuts, gradients, rng, stages
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.extra_modules import ModuleRecorder, Store, Visited, parameters_of
from ckptfast.tree.frameworks.partitions import OptimizerStandIn
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import inspect_module
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.unlisted import (
    inspect_registered,
    values_at,
    wrapped_objects,
)


class Recorder(ModuleRecorder):
    """Collects the record of extra state for one save.

    The tree walk fills ``objects`` and then calls ``record``. ``for_run`` says that a
    ``Checkpointer`` makes the save, so that training may resume from it even if it has no
    optimizer.
    """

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

    def _record_optimizer(self, outer: Visited, saved: Visited) -> None:
        """Store an optimizer's hidden moments, its parameters in no module, and unused gradients.

        ``outer`` is the object in the state: the optimizer itself, or a wrapper of it.
        """
        optimizer = saved.value
        wants_gradients = not self._is_excluded((*saved.path, "gradients"))
        if wants_gradients and optimizer is self._optimizers[0]:
            gradients.refuse_unreduced(self.module_infos.values())
        parameters = parameters_of(optimizer)
        ids = list(map(id, parameters))
        names = self._names if walk.is_optimizer(saved.node) else {}

        def by_label(values: Mapping[int, Any], *, fill: bool = False) -> dict[Any, Any]:
            """Key values as the optimizer's state is. ``fill`` adds ``None`` for the others."""
            pairs = zip(map(names.get, ids, itertools.count()), map(values.get, ids), strict=True)
            return dict(pairs if fill else itertools.compress(pairs, map(values.__contains__, ids)))

        def put_gradients(*, is_flat: bool) -> None:
            pending, flags = gradients.to_save(optimizer, parameters)
            # NaN in a buffer does not flag a save as diverged. Under a scaler it only skips a step.
            is_scaled = any(isinstance(each.value, torch.amp.GradScaler) for each in self.objects)
            # Only dicts are united with those of other stages, and of ranks with other shards.
            nothing: Any = {} if self.staged or is_flat else None
            value = by_label(pending, fill=not is_flat) if pending else nothing
            if self._put(saved, "gradients", value, "buffer" if is_scaled else "other"):
                for flag in sorted(flags):
                    self._put(saved, flag, True, "other")

        if isinstance(optimizer, OptimizerStandIn) and optimizer.partition_of:
            if (
                wants_gradients and gradients.zeroing(optimizer).flat
            ):  # DeepSpeed has its own check.
                put_gradients(is_flat=True)
            return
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
        put_gradients(is_flat=False)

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
            elif not (
                is_stateful(value) or type(value) is torch.Generator or rng.is_generator(value)
            ):
                continue
            self._parts["trained"][key_name(path)] = True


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
