"""Finds the gradients that an optimizer's next step would use, which a resume needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from ckptfast.gradient_marks import (
    StepMark,
    are_zeroed_in_place,
    contents_of,
    holds_values,
    mark_of,
    version_of,
)
from ckptfast.optimizer_steps import Zeroing, stepped_by, zeroing_of
from ckptfast.runtime.private_names import require_attributes
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.frameworks import fsdp1
from ckptfast.tree.frameworks.fsdp2 import param_groups
from ckptfast.tree.frameworks.partitions import OptimizerStandIn
from ckptfast.tree.modules import ModuleInfo, loaded_class
from ckptfast.tree.refusal import Refusal

ZEROS = 0
"""Stands for a gradient of zeros. An optimizer steps its parameter, unlike one with ``None``."""
_FSDP2 = "check for FSDP2's unreduced gradients", 'exclude="*gradients"'
_FSDP1_HOLDS = (
    "FullyShardedDataParallel holds gradients that the next step needs, and they cannot be saved."
)
_SAVE_AFTER_STEP = "Save just after a step that updates the weights, before any forward pass."


class _GradientRefusal(Refusal):
    """Gradients cannot be saved. To exclude their optimizer would lose all of its state."""

    may_exclude = False


def zeroing(optimizer: torch.optim.Optimizer) -> Zeroing:
    """Return what is known of the gradients of an optimizer, or of the one that it stands for."""
    return zeroing_of(optimizer.outer if isinstance(optimizer, OptimizerStandIn) else optimizer)


def to_save(
    optimizer: torch.optim.Optimizer, parameters: Collection[Any]
) -> tuple[dict[int, Any], set[str]]:
    """Return the gradients that a save needs, by the ``id`` of each parameter, and its flags."""
    known = zeroing(optimizer)
    omits, flags = known.leftovers.of_save()
    if isinstance(optimizer, OptimizerStandIn) and optimizer.partition_of:
        # A rank may have no part of any gradient, so this flag does not depend on those it has.
        habit = "carried" if "carried" in known.flags else "assumed_zeroed"
        return _pending_shards(optimizer, known, omits), flags | {habit}
    used = _used_mark(parameters)
    flags = flags | known.flags_of_save(used)
    if omits and used is None:
        used = StepMark(-1, are_zeroed_in_place(parameters))
    pending = _pending(parameters, None if "carried" in flags else used)
    if any(each is not ZEROS for each in pending.values()) and are_zeroed_in_place(parameters):
        flags.add("zeroed_in_place")
    return pending, flags


def _used_mark(parameters: Iterable[torch.Tensor]) -> StepMark | None:
    """Return the mark of the optimizer step that has used the present gradients, if one has."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            mark = mark_of(gradient)
            if mark is not None and mark.version == version_of(gradient):
                return mark
    return None


def _pending(parameters: Iterable[torch.Tensor], used: StepMark | None) -> dict[int, Any]:
    """Return the gradients that the next optimizer step needs, by the ``id`` of each parameter.

    ``used`` is given if a step has used them and the program does not carry them over. A gradient
    that is zero, or that the program may zero in place, is given as ``ZEROS``.
    """
    if used is not None and used.reused is False:
        return {}
    gradients = {id(each): each.grad for each in parameters if each.grad is not None}
    if used is not None:
        return dict.fromkeys(gradients, ZEROS)
    # All ranks must save a DTensor or none, so its values cannot decide.
    if any(is_dtensor(each) or each.is_sparse or each.any() for each in gradients.values()):
        return {key: gradient.detach() for key, gradient in gradients.items()}
    return dict.fromkeys(gradients, ZEROS)


def _pending_shards(optimizer: OptimizerStandIn, known: Zeroing, omits: bool) -> dict[int, Any]:
    """Return the gradients that the next step needs under FSDP1. Raise if they cannot be saved."""
    held = [each.grad for each in stepped_by(optimizer.inner) if each.grad is not None]
    if "carried" in known.flags and any(map(holds_values, held)):
        raise _GradientRefusal(f"{_FSDP1_HOLDS} Zero them before you save.")
    now, used = contents_of(known.marked), known.used
    if omits or not held or "carried" in known.flags or (now and now == used):
        return {}
    is_storable = not any(map(fsdp1.is_unreduced, known.flat))
    if now and used and known.marked is not None and now.memory == used.memory:
        # It was zeroed in place, or a forward pass has zeroed the part of a frozen parameter.
        if not any(map(holds_values, held)):
            return {}
        if holds_values(known.marked.grad):
            in_place = list(filter(fsdp1.accumulates_in_place, known.flat))
            if is_storable and not in_place:
                return {}
            own = set(map(id, stepped_by(optimizer.inner)))
            is_storable &= not any(fsdp1.changes_without_backward(each, own) for each in in_place)
    found: dict[int, Any] = {}
    for each in stepped_by(optimizer):
        partition = optimizer.partition_of.get(each)
        if (gradient := (partition.key if partition else each).grad) is not None:
            found[id(each)] = partition.gradient(each) if partition else gradient.detach()
    if not is_storable or any(each is None for each in found.values()):
        raise _GradientRefusal(f"{_FSDP1_HOLDS} {_SAVE_AFTER_STEP}")
    return found


def refuse_unreduced(modules: Iterable[ModuleInfo]) -> None:
    """Raise if FSDP2 keeps gradients to itself, as it does while their reduction is turned off."""
    cls = loaded_class("torch.distributed.fsdp", "FSDPModule")
    # fully_shard() gives each module a subclass. Without one, there is nothing to look for.
    submodules = (each.module for info in modules for each in info.submodules)
    for module in submodules if cls and cls.__subclasses__() else ():
        if isinstance(module, cls) and any(each is not None for each in _unreduced(module)):
            raise _GradientRefusal(
                "FSDP2 holds gradients that it has not reduced, and they cannot be saved. "
                f"{_SAVE_AFTER_STEP} Or leave set_requires_gradient_sync() on."
            )


def _unreduced(module: Any) -> Iterator[torch.Tensor | None]:
    """Yield each place where one FSDP2 module may keep a gradient that it has not reduced."""
    for group in param_groups(module, *_FSDP2):
        require_attributes(group, ["_partial_reduce_output", "fsdp_params"], *_FSDP2)
        yield group._partial_reduce_output
        for parameter in group.fsdp_params:
            require_attributes(parameter, ["unsharded_accumulated_grad"], *_FSDP2)
            yield parameter.unsharded_accumulated_grad
            yield getattr(getattr(parameter, "_unsharded_param", None), "grad", None)
