"""Tells gradients that an optimizer step has used from those that still wait for one.

torch keeps no record of that, and a program may train for hours before its first call of ckptfast.
So importing ckptfast adds a global post-step hook, which marks one gradient in each step. If the
hook misses a step, the gradients count as unused and are saved, which only costs space.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

_ATTRIBUTE = "_ckptfast_step"


class StepMark(NamedTuple):
    """The attribute that an optimizer step leaves on one of the gradients that it has used."""

    version: int
    """The gradient's version counter after the step."""
    reused: bool
    """Whether the program zeroes its gradients in place, so that they outlive a step."""


def mark_of(gradient: torch.Tensor) -> StepMark | None:
    """Return what an optimizer step has left on this gradient, or ``None``."""
    mark = getattr(gradient, _ATTRIBUTE, None)
    return None if mark is None else StepMark(*mark)


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each in-place write, also to the shard of a ``DTensor``."""
    shard = getattr(tensor, "_local_tensor", tensor)
    return 0 if tensor.is_inference() else int(tensor._version + shard._version)


def mark_used(gradient: torch.Tensor) -> None:
    """Note on a gradient that an optimizer step has used its present values."""
    # A plain tuple, so that a gradient can be pickled and read without ckptfast.
    setattr(gradient, _ATTRIBUTE, (version_of(gradient), hasattr(gradient, _ATTRIBUTE)))


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark the first gradient of an optimizer as used. torch calls this after every step."""
    import torch

    if torch.compiler.is_compiling():  # The mark would break the graph of a compiled step.
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.grad is not None:
                mark_used(parameter.grad)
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
