"""Marks gradients and looks at them, whether they are plain tensors or the shards of FSDP."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

_ATTRIBUTE = "_ckptfast_step"
_serial = itertools.count()


class StepMark(NamedTuple):
    """The attribute that an optimizer step leaves on one of the gradients that it has used."""

    version: int
    """The gradient's version counter after the step."""
    reused: bool | None
    """Whether the program zeroes its gradients in place. Its first step cannot show that."""


def mark_of(gradient: torch.Tensor) -> StepMark | None:
    """Return what an optimizer step has left on this gradient, or ``None``."""
    mark = getattr(gradient, _ATTRIBUTE, None)
    return None if mark is None else StepMark(*mark)


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each in-place write, also to the shard of a ``DTensor``."""
    shard = getattr(tensor, "_local_tensor", tensor)
    return 0 if tensor.is_inference() else int(tensor._version + shard._version)


def set_mark(gradient: torch.Tensor, version: int, reused: bool | None) -> None:
    """Mark a gradient with a plain tuple, so that it can be pickled and read without ckptfast."""
    setattr(gradient, _ATTRIBUTE, (version, reused))


def remove_mark(gradient: Any) -> None:
    """Remove a gradient's mark, if it has one."""
    vars(gradient).pop(_ATTRIBUTE, None)


def mark_reused(gradient: torch.Tensor) -> None:
    """Note on a restored gradient that the program zeroes it in place, and that it is unused."""
    set_mark(gradient, -1, True)


def are_zeroed_in_place(parameters: Iterable[torch.Tensor]) -> bool:
    """Return whether any of the unused gradients has outlived an optimizer step."""
    return any(each.grad is not None and mark_of(each.grad) for each in parameters)


def holds_values(gradient: torch.Tensor | None) -> bool:
    """Return whether a gradient is known to hold anything but zeros."""
    import torch

    if gradient is None:
        return False
    gradient = getattr(gradient, "_local_tensor", gradient)
    if type(gradient) is not torch.Tensor:
        return (mark := mark_of(gradient)) is not None and mark.version == version_of(gradient)
    if gradient.is_meta or (gradient.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return bool((gradient._values() if gradient.is_sparse else gradient).any())


def holds_earlier_values(parameter: torch.Tensor, parts: Iterable[slice] | None) -> bool:
    """Return whether a backward hook finds a nonzero gradient, or these parts of a flat one."""
    gradient = getattr(parameter, "_saved_grad_shard", parameter.grad)  # FSDP1 puts it aside.
    if gradient is None or parts is None:
        return holds_values(gradient)
    return any(holds_values(gradient[part]) for part in parts)


class Contents(NamedTuple):
    """Identifies a gradient's values, also in the new view that each FSDP1 forward pass makes."""

    memory: int
    version: int


def contents_of(parameter: torch.Tensor | None) -> Contents | None:
    """Return a value that is equal for as long as a parameter's gradient stays as it is."""
    if parameter is None or (gradient := parameter.grad) is None:
        return None
    base = gradient if gradient._base is None else gradient._base
    # An address or an id would be given out again once the gradient is freed.
    return Contents(vars(base).setdefault("_ckptfast_memory", next(_serial)), version_of(gradient))


def separate_version(gradient: Any) -> None:
    """Give a gradient's shard its own version counter. FSDP2 shares one among several."""
    if getattr(getattr(gradient, "_local_tensor", None), "_base", None) is not None:
        gradient._local_tensor = gradient._local_tensor.data


def gathered(parameter: torch.Tensor) -> Any:
    """Return what FSDP2 has given autograd in place of a parameter, or else the parameter."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in getattr(registry, "_module_state_mapping", {}).values():
        state = getattr(reference(), "__dict__", {})
        for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
            for each in getattr(group, "fsdp_params", ()):
                found = vars(each).get("_unsharded_param", parameter)
                if vars(each).get("sharded_param") is parameter and found.requires_grad:
                    return found
    return parameter


def weak_hook(method: Callable[..., None], *arguments: Any) -> Any:
    """Return a tensor hook that calls a bound method, and keeps no parameter alive."""
    import torch

    reference = weakref.WeakMethod(method)

    def hook(tensor: Any) -> None:
        if (live := reference()) is not None:
            live(*arguments, tensor)

    return torch.utils.hooks.unserializable_hook(torch.compiler.disable(hook))


def forget_hooks(parameter: torch.Tensor) -> None:
    """Drop a parameter's dict of hooks if it is empty, since autograd would go on calling it."""
    if not parameter._backward_hooks:
        parameter._backward_hooks = None
