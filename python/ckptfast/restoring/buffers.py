"""Decides whether a buffer that ``state_dict()`` omits takes its saved value.

One that training changes must take it. One that is constant, such as a rotary table, must already
be equal to it: otherwise the model has been configured differently, or never initialised.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ckptfast.format.nodes import Node
from ckptfast.format.tags import PER_RANK, RANKED, Reason
from ckptfast.format.walk import reason_of, tag_of, without_wrapper
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import tensors
from ckptfast.restoring.diagnosis import mismatch_error
from ckptfast.restoring.loading_logic import logic_by_prefix
from ckptfast.restoring.plan import NOTHING, Later, LiveModule, Plan, Stage
from ckptfast.restoring.values import Composer
from ckptfast.tree.checksums import checksum
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.index import same_bits
from ckptfast.tree.initial import Initial, checksum_text, initial_of, set_initial
from ckptfast.tree.unlisted import Unlisted


def refuse_constant(plan: Plan, path: KeyPath, *, can_take_saved: bool) -> None:
    """Note that a constant buffer differs. Only a restore with ``strict=False`` lets that pass."""
    why = "state_dict() omits it, and it differs from the one that the saving job had"
    if not (plan.saved.options.strict or plan.resumes):
        plan.found.skipped[key_name(path)] = why
        return
    plan.found.refuse(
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


class BufferMatch:
    """Plans the restore of one module's unlisted buffers and tensor attributes."""

    def __init__(self, plan: Plan, module: LiveModule) -> None:
        self._plan, self._module = plan, module
        self._taken: dict[int, Any] = {}
        """By the address of a live tensor, the new one that has been copied into it."""

    def match(self, path: KeyPath, item: Unlisted, node: Node) -> None:
        plan, live = self._plan, item.value
        node = self._own(node)
        if live is None:
            if not plan.continues_training:
                return
        elif type(node) is not list or not tensors.is_dense(live) or tensors.is_placeholder(live):
            if live.layout == torch.strided:
                return
        elif plan.saved.entry(node[0]).shape != tensors.shape_of(live):
            return  # It is a cache, which its owner rebuilds.
        value = Composer(plan).value(node, NOTHING if live is None else live, path)
        plan.has_buffers = True
        # A load hook may compute the buffer from the weights, so it is judged after that has run.
        decide = functools.cache(lambda: self._decide(path, item, value()))
        if not self._has_logic:
            plan.checks.append(decide)
        plan.act(Stage.VALUES, path, lambda: self._apply(path, item, value, decide()))

    def _own(self, node: Node) -> Node:
        """Return this rank's version of a recorded node, or else that of the lowest rank."""
        saved = self._plan.saved
        node = saved.own(node)
        if tag_of(node) == RANKED and reason_of(node) != Reason.BUFFER:
            node = saved.checkpoint.rank_node(node, saved.checkpoint.ranks_of(node)[0])
        return without_wrapper(node, PER_RANK)

    @functools.cached_property
    def _has_logic(self) -> bool:
        return bool(logic_by_prefix(self._module.survey.places))

    def _first_seen(self, path: KeyPath) -> Initial | None:
        """Return what the buffer held when the saving job first saw it, if that was earlier."""
        for part in "initial", "earlier":
            if (node := self._plan.saved.record.get(part, path)) is not None:
                return Initial(str(self._own(node)), before_training=part == "initial")
        return None

    def _decide(self, path: KeyPath, item: Unlisted, saved: torch.Tensor) -> Initial | None:
        """Return what to remember of a buffer that takes its saved value, or else ``None``."""
        live, first, own = getattr(item.owner, item.name), self._first_seen(path), initial_of(item)
        now = str(checksum(saved))
        if first is not None and first.checksum != now:
            return Initial(first.checksum, first.before_training, has_changed=True)
        if live is None:
            return Initial("", before_training=True, has_changed=True)
        if own is not None and own.checksum != checksum_text(live):  # It has changed in this job.
            return own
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

    def _apply(self, path: KeyPath, item: Unlisted, value: Later, initial: Initial | None) -> None:
        plan, live, saved = self._plan, getattr(item.owner, item.name), value()
        if key_name(path) in plan.found.mismatched:
            raise mismatch_error(plan.found, plan.saved)
        if initial is None:
            return
        set_initial(item, initial)
        if live is not None and self._may_fill(live, saved):
            if same_bits(local_tensor(live), local_tensor(saved)):
                return
            with torch.inference_mode(live.is_inference()):
                live.detach().copy_(saved)
        else:
            setattr(item.owner, item.name, saved if live is None else saved.to(live.dtype))
        plan.found.matched.append(path)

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
        state = self._module.survey.state.values()
        return {
            tensors.address_of(each)
            for each in state
            if tensors.is_dense(each) and not tensors.wraps_others(each)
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
