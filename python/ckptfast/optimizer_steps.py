"""Tells gradients that an optimizer step has used from those that still wait for one.

torch keeps no record of that, and a program may train for hours before its first call of ckptfast.
So importing ckptfast adds a global post-step hook, which marks one gradient in each step. If the
hook misses a step, the gradients count as unused and are saved, which only costs space.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

_ATTRIBUTE = "_ckptfast_step"
_marked: weakref.WeakKeyDictionary[Any, tuple[torch.Tensor]] = weakref.WeakKeyDictionary()
"""By optimizer, the parameter whose gradient its last step marked."""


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


def mark_reused(gradient: torch.Tensor) -> None:
    """Note on a restored gradient that the program zeroes it in place, and that it is unused."""
    setattr(gradient, _ATTRIBUTE, (-1, True))


def _mark_used(gradient: torch.Tensor, is_first_step: bool) -> None:
    """Note on a gradient that an optimizer step has used its present values."""
    earlier, version = mark_of(gradient), version_of(gradient)
    if earlier is None or earlier.version != version:  # Or a wrapper's inner step has marked it.
        reused = None if earlier is None and is_first_step else earlier is not None
        # A plain tuple, so that a gradient can be pickled and read without ckptfast.
        setattr(gradient, _ATTRIBUTE, (version, reused))


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark one gradient of an optimizer as used. torch calls this after every step."""
    import torch

    if torch.compiler.is_compiling():  # The mark would break the graph of a compiled step.
        return
    # The same one as last time, if possible, since only its mark shows whether it was kept.
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for parameter in itertools.chain(_marked.get(optimizer, ()), parameters):
        if parameter.requires_grad and parameter.grad is not None:
            _mark_used(parameter.grad, is_first_step=optimizer not in _marked)
            _marked[optimizer] = (parameter,)
            return


class _HookInstaller:
    """An import finder that finds nothing. It adds the hook as soon as torch has been imported.

    ckptfast cannot import torch for that, because the command line must start quickly.
    """

    installed = False

    def find_spec(self, *_: Any) -> None:
        if not self.installed:
            module = sys.modules.get("torch.optim.optimizer")
            if register := getattr(module, "register_optimizer_step_post_hook", None):
                self.installed = True
                register(_after_step)


def watch_steps() -> None:
    """Add the global post-step hook to torch's optimizers now, or when torch is imported."""
    installer = _HookInstaller()
    installer.find_spec()
    if not installer.installed:
        sys.meta_path.insert(0, installer)
