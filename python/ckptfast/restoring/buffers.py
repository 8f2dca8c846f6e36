"""Decides whether a buffer or an attribute that ``state_dict()`` omits takes its saved value.

One that training changes must take it. A tensor that is constant, such as a rotary table, must
already be equal to it: otherwise the model has been configured differently, or never initialised.
"""

from __future__ import annotations

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED
from ckptfast.format.walk import tag_of, tensor_ids, without_wrapper
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, tensors
from ckptfast.restoring.attribute_values import (
    CREATE_IT,
    CannotRebuild,
    Rebuilder,
    advance,
    is_recipe,
)
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.module_loading import custom_loading
from ckptfast.restoring.plan import NOTHING, Deferred, Fill, LiveModule, Plan, Stage
from ckptfast.restoring.values import ValuePlanner
from ckptfast.tree import rng
from ckptfast.tree.attribute_values import ABSENT, ITERATOR, tensors_in
from ckptfast.tree.cuts import cut_of
from ckptfast.tree.dtensors import is_dtensor, local_tensor
from ckptfast.tree.index import same_bits
from ckptfast.tree.initial import (
    DERIVED,
    SHARED,
    Initial,
    baseline_of,
    checksum_text,
    initial_of,
    set_initial,
)
from ckptfast.tree.unlisted import Unlisted, UnlistedKind


def refuse_constant(plan: Plan, path: KeyPath, *, can_take_saved: bool) -> None:
    """Record that a constant buffer differs from the saving job's, and say how to exclude it.

    ``can_take_saved`` is false if the checkpoint has only a checksum of it.
    """
    key = str(path[-1])
    in_all_layers = key_name((*path[:-1], f"*.{key.rpartition('.')[2]}" if "." in key else key))
    plan.refuse_unless_lenient(
        path,
        "state_dict() omits it, and it differs from the one that the saving job had",
        "Give such a buffer the values that it had; after to_empty(), it must be initialised again."
        + (" One that you fill with zeros takes the saved values." if can_take_saved else "")
        + f" If you changed it on purpose, pass exclude={in_all_layers!r}.",
    )


class AttributePlanner(ValuePlanner):
    """Plans an attribute's value. A GPU tensor with no live counterpart goes beside the weights."""

    def __init__(self, plan: Plan, module: LiveModule) -> None:
        super().__init__(plan)
        self._weight = next(iter(module.info.parameters.values()), None)

    def device(self, number: int, live: Any, path: KeyPath) -> torch.device:
        """Return the live tensor's device, or else the weights' if it was saved from a GPU."""
        is_guided = isinstance(live, torch.Tensor) or self.plan.saved.entry(number).device == "cpu"
        return super().device(number, live if is_guided else self._weight, path)


@dataclasses.dataclass(eq=False)
class _Attribute:
    """One buffer or attribute for which the checkpoint has a value."""

    plan: Plan
    item: Unlisted
    path: KeyPath
    value: Deferred
    first: Initial | None
    """What the saving job first saw in it. ``None`` if that job first saw it at this save."""
    fits: bool
    """Whether the live value is a tensor, and if it is dense, one of the saved shape."""

    @functools.cached_property
    def decision(self) -> Initial | None:
        """``None`` to keep the live value, or else what later saves must count as its first one.

        Read it once the saved value is built. It records a mismatch for a constant that differs.
        """
        item, first = self.item, self.first
        if not (self.plan.continues_training or (self.fits and item.kind is UnlistedKind.BUFFER)):
            return None
        try:
            live, saved = getattr(item.owner, item.name, None), self.value()
        except CannotRebuild as error:
            why, remedy = error.args
            advice = f"{remedy}. If training makes it anew, pass exclude={key_name(self.path)!r}."
            self.plan.refuse_unless_lenient(self.path, why, advice)
            return None
        at_save = checksum_text(saved)  # Empty unless it is a tensor.
        if first is not None and (first.checksum != at_save or not at_save):
            return dataclasses.replace(first, has_changed=True)  # The saving job changed it.
        if not at_save:
            return None
        if not isinstance(live, torch.Tensor):  # Such as a cache that the first step creates.
            return Initial("", before_training=True, has_changed=True)
        if live.grad_fn is not None:  # Each forward pass computes it again.
            return None
        if (own := initial_of(item)) is not None and own.checksum != checksum_text(live):
            return dataclasses.replace(own, has_changed=True)  # This job has changed it.
        if live.layout != torch.strided or live.shape != saved.shape:
            return None
        # Neither job has seen it change, so the two must agree unless the live one is blank.
        is_constant = first is not None and first.before_training
        ours, theirs = local_tensor(live).detach(), local_tensor(saved)
        if _are_close(ours, theirs):
            return Initial(at_save, is_constant) if ours.dtype == theirs.dtype else None
        if is_constant and bool((ours == 0).all()):
            return Initial(at_save, before_training=True)
        if not is_constant and bool((ours == ours.flatten()[:1]).all()):
            return Initial(checksum_text(live), before_training=True, has_changed=True)
        refuse_constant(self.plan, self.path, can_take_saved=True)
        return None

    def follows_siblings(self) -> bool:
        """Return whether it is also restored if training changed another attribute of its owner.

        That keeps a cache together with its length, where the length alone proves nothing.
        """
        if self.plan.continues_training:
            return not (self.fits or (self.first and self.first.before_training))
        return not self.fits or self.item.kind is UnlistedKind.ATTRIBUTE


class BufferMatch:
    """Plans and performs the restore of one module's unlisted buffers and attributes."""

    def __init__(self, plan: Plan, module: LiveModule, owners: dict[str, Any]) -> None:
        self._plan, self._module = plan, module
        self._rebuilder = Rebuilder(owners, next(iter(module.info.parameters.values()), None))
        self._advanced: set[Any] = set()
        self._taken: dict[int, Any] = {}
        """By the address of a live tensor, the new one that has been copied into it."""

    @functools.cached_property
    def has_custom_loading(self) -> bool:
        """Whether a load hook may compute buffers, which are then judged after it has run."""
        return bool(custom_loading(self._module.info.submodules))

    @functools.cached_property
    def _has_same_layers(self) -> bool:
        """Whether this rank saved the layers that it holds now."""
        saved, path = self._plan.saved, self._module.path
        if not saved.same_world or (node := saved.record.get("stages", path)) is None:
            return saved.same_world
        live = cut_of(each.info for each in self._plan.modules if each.path == path)
        return bool(without_wrapper(saved.for_rank(node), PER_RANK) == live)

    def rank_for(self, nodes: list[Node]) -> int:
        """Return the one rank whose saved values serve for attributes that belong together."""
        saved = self._plan.saved
        if self._has_same_layers:
            return saved.rank
        ranks = [saved.checkpoint.ranks_of(node) for node in nodes if tag_of(node) == RANKED]
        if saved.same_world and any(saved.rank in each for each in ranks):
            return saved.rank
        return min((each[0] for each in ranks), default=0)

    def match(self, items: list[Unlisted]) -> None:
        """Plan the restore of the recorded attributes of one submodule or helper object."""
        plan, saved = self._plan, self._plan.saved
        paths = [(*self._module.path, item.key) for item in items]
        nodes = [saved.record.get("values", path) for path in paths]
        rank = self.rank_for(nodes)
        siblings: list[_Attribute] = []
        for item, path, node in zip(items, paths, nodes, strict=True):
            if tag_of(node := value_for(saved.checkpoint, node, rank)) == RANKED:
                continue
            live, node = item.value, without_wrapper(node, PER_RANK)
            if (fits := isinstance(live, torch.Tensor)) and live.layout == torch.strided:
                if not tensors.is_dense(live) or tensors.is_placeholder(live):
                    continue
                fits = type(node) is list and saved.entry(node[0]).shape == tensors.shape_of(live)
            first = self._saved_initial(path, rank)
            form = first.checksum if first and is_recipe(first.checksum) else ""
            if form and not plan.continues_training:
                continue
            guide = live if fits else NOTHING
            if type(node) is dict:
                containers.collect_classes(live, plan.classes)
                contents = getattr(live, "__dict__", None) if form else live
                guide = contents if any(map(is_dtensor, tensors_in(contents))) else guide
            parts = AttributePlanner(plan, self._module).value(node, guide, path)
            value = functools.cache(functools.partial(self._rebuild, form, node, parts, live))
            attribute = _Attribute(plan, item, path, value, first, fits)
            siblings.append(attribute)
            plan.matched_buffers = True
            if not self.has_custom_loading:  # Then a mismatch is found before anything changes.
                plan.checks.append(functools.partial(getattr, attribute, "decision"))
            leaders = siblings if attribute.follows_siblings() else []
            plan.add_action(Stage.VALUES, path, functools.partial(self._apply, attribute, leaders))

    def _rebuild(self, form: str, node: Node, parts: Deferred, live: Any) -> Any:
        """Return an attribute's saved value, or raise ``CannotRebuild``."""
        saved = self._plan.saved
        if self._plan.continues_training and any(
            saved.whole_dtensors.get(key_name(saved.entry(fill.tensor).path))
            or saved.checkpoint.layout_of(fill.tensor)
            for fill in self._unsharded(set(tensor_ids(node)))
        ):
            why = "it was saved as a DTensor, and no tensor of this job is sharded as it was"
            raise CannotRebuild(why, CREATE_IT)
        return self._rebuilder.value(form, parts(), live)

    def _unsharded(self, numbers: set[int]) -> list[Fill]:
        """Return the fills of these saved tensors that a sharded model gets as plain tensors."""
        fills = self._plan.untargeted if numbers and self._is_sharded else ()
        return [each for each in fills if each.tensor in numbers and not is_dtensor(each.value())]

    @functools.cached_property
    def _is_sharded(self) -> bool:
        return any(map(is_dtensor, self._module.info.parameters.values()))

    def _saved_initial(self, path: KeyPath, rank: int) -> Initial | None:
        """Return what an attribute held when the saving job first saw it, if that was recorded."""
        for part in "initial", "earlier":
            if (node := self._plan.saved.record.get(part, path)) is not None:
                text = value_for(self._plan.saved.checkpoint, node, rank)
                return Initial(text if isinstance(text, str) else "", part == "initial")
        return None

    def _apply(self, attribute: _Attribute, leaders: list[_Attribute]) -> None:
        """Set an attribute if its ``decision`` says so, or if one of ``leaders`` has changed."""
        item = attribute.item
        live: Any = getattr(item.owner, item.name, None)
        others, initial = [each.decision for each in leaders], attribute.decision
        if key_name(attribute.path) in self._plan.result.mismatched:
            raise mismatch_error(self._plan)
        if initial is None:
            if not any(each and each.has_changed for each in others):
                return
            initial = Initial("", before_training=True, has_changed=True)
        try:
            saved = attribute.value()
        except CannotRebuild:  # Only a restore that does not resume gets here.
            return
        if is_recipe(initial.checksum):
            self._apply_recipe(attribute, initial.checksum, saved)
            return
        if isinstance(saved, torch.Tensor) or item.name in getattr(item.owner, "_buffers", ()):
            set_initial(item, initial)
        elif (first := baseline_of(item.owner)) is not None:
            first.mark_changed(item.name)
        if initial.checksum == DERIVED and attribute.fits and live.grad_fn is not None:
            live.data.copy_(saved)  # It keeps its graph, in case no hook computes it again.
            return
        if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
            # A dtype that training has changed is state. Otherwise the model may have been cast.
            has_first_dtype = initial.checksum.startswith(f"{tensors.dtype_name(saved.dtype)}[")
            if has_first_dtype or not initial.has_changed:
                saved = saved.to(live.dtype)
            if live.layout == saved.layout == torch.strided and not initial.has_changed:
                is_same = same_bits(local_tensor(live), local_tensor(saved))
                if is_same and self._may_fill(live, saved):
                    return
        of_keys = self._plan.refilled
        if initial.checksum != SHARED and containers.contains(live, lambda v: id(v) in of_keys):
            setattr(item.owner, item.name, saved)  # Training has parted it from that key.
        elif self._is_alias(attribute.path) and _is_view(live):
            setattr(item.owner, item.name, saved)  # It may have moved. ``Aliases`` ties it again.
        else:
            self.put(item.owner, item.name, saved)
        self._plan.result.matched.append(attribute.path)

    def _apply_recipe(self, attribute: _Attribute, form: str, value: Any) -> None:
        """Delete an attribute, advance its iterator, or give it a new object."""
        owner, name = attribute.item.owner, attribute.item.name
        if (first := baseline_of(owner)) is not None:
            first.mark_changed(name)
        if form == ITERATOR:  # Two attributes may hold one iterator, which must advance once.
            if (live := getattr(owner, name)) not in self._advanced:
                self._advanced.add(live)
                advance(live, value)
        elif type(value) in (dict, SimpleNamespace):
            self.put(owner, name, value)
        elif value is not ABSENT:
            vars(owner)[name] = value
        elif name in vars(owner) or name in getattr(owner, "_buffers", ()):
            delattr(owner, name)
        self._plan.result.matched.append(attribute.path)

    def _is_alias(self, path: KeyPath) -> bool:
        """Return whether a resume will make an attribute a view of another value."""
        saved = self._plan.saved
        return self._plan.resumes and type(saved.for_rank(saved.record.get("aliases", path))) is str

    def put(self, owner: Any, name: str, saved: Any) -> None:
        """Give an attribute a value, in its own memory and containers where that is possible."""
        live = getattr(owner, name, NOTHING)
        if (result := containers.refill(live, self._copy_into(live, saved), {})) is not live:
            setattr(owner, name, result)

    def _copy_into(self, live: Any, saved: Any) -> Any:
        """Copy ``saved`` into the tensors, arrays and generators of ``live``, where they fit.

        Returns the value that the attribute should have, in which those stay the same objects.
        """
        if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
            if live.dtype != saved.dtype or live.grad_fn or not self._may_fill(live, saved):
                return saved
            with torch.inference_mode(live.is_inference()):
                live.detach().copy_(saved)
        elif type(live) is not type(saved):
            return saved
        elif isinstance(live, torch.Generator):
            live.set_state(saved.get_state())
        elif rng.kind_of(live) and rng.kind_of(live) == rng.kind_of(saved):
            rng.copy_state(live, saved)
        elif isinstance(live, np.ndarray) and live.flags.writeable:
            if (live.shape, live.dtype) != (saved.shape, saved.dtype):
                return saved
            live[...] = saved
        elif containers.contains(live, containers.is_restored_in_place) and (
            old := containers.items_of(live)
        ):
            new = (containers.items_of(saved) or {}).items()
            both = {key: self._copy_into(old[at][1], item) for at, (key, item) in new if at in old}
            return containers.write(saved, both)
        else:
            return saved
        return live

    def _may_fill(self, live: torch.Tensor, saved: torch.Tensor) -> bool:
        """Return whether ``saved`` can be copied into ``live`` without changing another tensor.

        The first saved tensor to ask for an address gets it.
        """
        if live.layout != torch.strided or live.shape != saved.shape:
            return False
        address = tensors.address_of(live)
        if (
            address in self._protected_addresses
            or self._taken.setdefault(address, saved) is not saved
        ):
            return not address
        return not tensors.overlaps_itself(live) or same_bits(live, saved)

    @functools.cached_property
    def _protected_addresses(self) -> set[int]:
        """The addresses of the targets and of assumed tensors. No attribute fills them."""
        state = [*self._module.info.state.values(), *(each.live for each in self._plan.assumed)]
        state += (fill.live for fill in self._plan.fills)
        return {
            tensors.address_of(each)
            for each in state
            if tensors.is_dense(each) and not tensors.is_wrapper_subclass(each)
        }


def _is_view(value: Any) -> bool:
    """Return whether an array or a tensor is a view of another."""
    return getattr(value, "base" if type(value) is np.ndarray else "_base", None) is not None


def _are_close(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """Return whether two tensors are equal but for a cast, or another device's rounding."""
    if not (live.is_floating_point() or live.is_complex()) or live.element_size() == 1:
        return same_bits(live, saved.to(live.dtype))
    dtypes = (
        dtype for dtype in (live.dtype, saved.dtype) if dtype.is_floating_point or dtype.is_complex
    )
    coarse = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
    tolerance = max(coarse.eps, min(16 * coarse.eps, 1e-5))
    return torch.allclose(live, saved.to(live.dtype), tolerance, coarse.tiny, equal_nan=True)
