"""Decides whether a buffer or an attribute that ``state_dict()`` omits takes its saved value.

One that training changes must take it. A tensor that is constant, such as a rotary table, must
already be equal to it: otherwise the model has been configured differently, or never initialised.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ckptfast.format.tags import PER_RANK, RANKED
from ckptfast.format.walk import tag_of, without_wrapper
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers, tensors
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.module_loading import custom_loading
from ckptfast.restoring.plan import NOTHING, Deferred, LiveModule, Plan, Stage
from ckptfast.restoring.values import ValuePlanner
from ckptfast.tree import rng
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.index import same_bits
from ckptfast.tree.initial import Initial, baseline_of, checksum_text, initial_of, set_initial
from ckptfast.tree.unlisted import Unlisted, UnlistedKind


def refuse_constant(plan: Plan, path: KeyPath, *, can_take_saved: bool) -> None:
    """Note that a constant buffer differs. Only a restore with ``strict=False`` lets that pass."""
    why = "state_dict() omits it, and it differs from the one that the saving job had"
    if not (plan.saved.options.strict or plan.resumes):
        plan.result.skipped[key_name(path)] = why
        return
    plan.refuse(
        path,
        why,
        "Give such a buffer the values that it had; after to_empty(), it must be initialised again."
        + (" One that you fill with zeros takes the saved values." if can_take_saved else "")
        + f" If you changed it on purpose, pass exclude={_pattern(path)!r}.",
    )


def _pattern(path: KeyPath) -> str:
    """Return a glob for this buffer and for those of the same name in other layers."""
    key = str(path[-1])
    return key_name((*path[:-1], f"*.{key.rpartition('.')[2]}" if "." in key else key))


class _AttributePlanner(ValuePlanner):
    """Puts a tensor that was on an accelerator, and has no live counterpart, beside the weights."""

    def __init__(self, plan: Plan, module: LiveModule) -> None:
        super().__init__(plan)
        self._weight = next(iter(module.survey.parameters.values()), None)

    def device(self, number: int, live: Any, path: KeyPath) -> torch.device:
        is_guided = isinstance(live, torch.Tensor) or self.plan.saved.entry(number).device == "cpu"
        return super().device(number, live if is_guided else self._weight, path)


class BufferMatch:
    """Plans the restore of one module's unlisted buffers and attributes."""

    def __init__(self, plan: Plan, module: LiveModule) -> None:
        self._plan, self._module = plan, module
        self._taken: dict[int, Any] = {}
        """By the address of a live tensor, the new one that has been copied into it."""

    def match(self, items: list[Unlisted]) -> None:
        """Plan the restore of the recorded values of one owner, which belong together."""
        plan, record = self._plan, self._plan.saved.record
        paths = [(*self._module.path, item.key) for item in items]
        nodes = [record.get("values", path) for path in paths]
        checkpoint, ranked = plan.saved.checkpoint, [n for n in nodes if tag_of(n) == RANKED]
        # At another world size, all come from one rank.
        rank = min((checkpoint.ranks_of(node)[0] for node in ranked), default=0)
        rank = plan.saved.rank if plan.saved.same_world else rank
        decisions: list[Callable[[], Initial | None]] = []
        for item, path, node in zip(items, paths, nodes, strict=True):
            if tag_of(node := value_for(checkpoint, node, rank)) == RANKED:
                continue
            live, node = item.value, without_wrapper(node, PER_RANK)
            if isinstance(live, torch.Tensor) and live.layout == torch.strided:
                if not tensors.is_dense(live) or tensors.is_placeholder(live):
                    continue
                fits = type(node) is list and (
                    plan.saved.entry(node[0]).shape == tensors.shape_of(live)
                )
            else:
                fits = isinstance(live, torch.Tensor)
            planner = _AttributePlanner(plan, self._module)
            value = planner.value(node, live if fits else NOTHING, path)
            plan.matched_buffers = True
            first = self._saved_initial(path, rank)
            decide = functools.cache(
                functools.partial(self._decide, item, path, value, first, fits)
            )
            decisions.append(decide)
            # A load hook may compute a buffer from the weights, so it is judged after that has run.
            if not self._has_logic:
                plan.checks.append(decide)
            follows = not fits or (
                item.kind is UnlistedKind.ATTRIBUTE and not plan.continues_training
            )
            follows &= not (plan.continues_training and first and first.before_training)
            leaders = decisions if follows else []
            run = functools.partial(self._apply, path, item, value, decide, leaders)
            plan.add_action(Stage.VALUES, path, run)

    @functools.cached_property
    def _has_logic(self) -> bool:
        return bool(custom_loading(self._module.survey.submodules))

    def _saved_initial(self, path: KeyPath, rank: int) -> Initial | None:
        """Return what an attribute held when the saving job first saw it, if that was earlier."""
        for part in "initial", "earlier":
            if (node := self._plan.saved.record.get(part, path)) is not None:
                text = value_for(self._plan.saved.checkpoint, node, rank)
                return Initial(text if isinstance(text, str) else "", part == "initial")
        return None

    def _decide(
        self, item: Unlisted, path: KeyPath, value: Deferred, first: Initial | None, fits: bool
    ) -> Initial | None:
        """Return what to remember of an attribute that takes its saved value, or else ``None``."""
        live, saved, own = getattr(item.owner, item.name, None), value(), initial_of(item)
        if not (self._plan.continues_training or (fits and item.kind is UnlistedKind.BUFFER)):
            return None
        now = checksum_text(saved)
        if first is not None and (first.checksum != now or not now):
            return Initial(first.checksum, first.before_training, has_changed=True)
        if now and not isinstance(live, torch.Tensor):
            return Initial("", before_training=True, has_changed=True)
        if not (now and isinstance(live, torch.Tensor)) or live.grad_fn is not None:
            return None
        if own is not None and own.checksum != checksum_text(live):  # It has changed in this job.
            return dataclasses.replace(own, has_changed=True)
        is_constant = first is not None and first.before_training
        if live.layout != torch.strided or live.shape != saved.shape:
            return None
        ours, theirs = local_tensor(live).detach(), local_tensor(saved)
        if _are_close(ours, theirs):
            return Initial(now, is_constant) if ours.dtype == theirs.dtype else None
        # Zeros are no table. Nor, unless it is known to be constant, is one value throughout.
        blank = 0 if is_constant else ours.flatten()[:1]
        if bool((ours == blank).all()):
            return Initial(now, True) if is_constant else Initial(checksum_text(live), True, True)
        refuse_constant(self._plan, path, can_take_saved=True)
        return None

    def _apply(
        self,
        path: KeyPath,
        item: Unlisted,
        value: Deferred,
        decide: Callable[[], Initial | None],
        leaders: list[Callable[[], Initial | None]],
    ) -> None:
        """Set an attribute if ``decide`` says so, or if one of ``leaders`` has found a change."""
        plan, live, saved = self._plan, getattr(item.owner, item.name, None), value()
        others, initial = [each() for each in leaders], decide()
        if key_name(path) in plan.result.mismatched:
            raise mismatch_error(plan)
        if initial is None and any(each and each.has_changed for each in others):
            initial = Initial("", before_training=True, has_changed=True)
        if initial is None:
            return
        if isinstance(saved, torch.Tensor) or item.name in getattr(item.owner, "_buffers", ()):
            set_initial(item, initial)
        elif (first := baseline_of(item.owner)) is not None:
            first.mark_changed(item.name)
        if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
            # A dtype that training has changed is state. Otherwise the model may have been cast.
            if not initial.has_changed or initial.checksum.startswith(
                f"{tensors.dtype_name(saved.dtype)}["
            ):
                saved = saved.to(live.dtype)
            if live.layout == saved.layout == torch.strided and not initial.has_changed:
                is_same = same_bits(local_tensor(live), local_tensor(saved))
                if is_same and self._may_fill(live, saved):
                    return
        self.put(item.owner, item.name, saved)
        plan.result.matched.append(path)

    def put(self, owner: Any, name: str, saved: Any) -> None:
        """Give an attribute a value, in its own memory and containers where that is possible."""
        live = getattr(owner, name, NOTHING)
        if (result := containers.refill(live, self._filled(live, saved), {})) is not live:
            setattr(owner, name, result)

    def _filled(self, live: Any, saved: Any) -> Any:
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
            both = {key: self._filled(old[at][1], item) for at, (key, item) in new if at in old}
            return containers.write(saved, both)
        else:
            return saved
        return live

    def _may_fill(self, live: torch.Tensor, saved: torch.Tensor) -> bool:
        """Return false for memory that a tensor with other saved values shares."""
        if live.layout != torch.strided or live.shape != saved.shape:
            return False
        address = tensors.address_of(live)
        if address in self._listed or self._taken.setdefault(address, saved) is not saved:
            return not address
        return not tensors.overlaps_itself(live) or same_bits(live, saved)

    @functools.cached_property
    def _listed(self) -> set[int]:
        state = [*self._module.survey.state.values(), *(each.live for each in self._plan.assumed)]
        return {
            tensors.address_of(each)
            for each in state
            if tensors.is_dense(each) and not tensors.is_wrapper_subclass(each)
        }


def _are_close(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """Allow for a cast, and for the rounding of a table that another kind of device computed."""
    if not (live.is_floating_point() or live.is_complex()) or live.element_size() == 1:
        return same_bits(live, saved.to(live.dtype))
    dtypes = (
        dtype for dtype in (live.dtype, saved.dtype) if dtype.is_floating_point or dtype.is_complex
    )
    coarse = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
    tolerance = max(coarse.eps, min(16 * coarse.eps, 1e-5))
    return torch.allclose(live, saved.to(live.dtype), tolerance, coarse.tiny, equal_nan=True)
