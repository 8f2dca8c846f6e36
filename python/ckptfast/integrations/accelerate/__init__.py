"""Collects all that an ``Accelerator`` trains with into the state for a ``Checkpointer``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator, DistributedType, optimizer, scheduler, utils

from ckptfast.errors import UnsupportedTypeError
from ckptfast.integrations.accelerate import compat
from ckptfast.integrations.accelerate.loaders import LoaderState
from ckptfast.tree.rng import RNGState

__all__ = ["training_state"]

_REFUSED = (DistributedType.MEGATRON_LM, DistributedType.XLA)
_HIDE_GRADIENTS = (DistributedType.DEEPSPEED, DistributedType.FSDP)


def training_state(accelerator: Accelerator) -> dict[str, Any]:
    """Return all that ``accelerator`` has prepared or registered, with its scaler and RNG state.

    >>> state = training_state(accelerator)
    >>> last = checkpointer.resume(state)

    Call it after the last ``prepare``, and before training. You may add keys to the result.
    """
    compat.check_accelerator(accelerator)
    if accelerator.distributed_type in _REFUSED:
        raise UnsupportedTypeError(
            f"training_state does not support {accelerator.distributed_type.value}. Use "
            "accelerator.save_state."
        )
    found = compat.prepared(accelerator)
    if not found["models"]:
        raise ValueError("The accelerator has no model. Call training_state after prepare.")
    if compat.has_hooks(accelerator):
        raise UnsupportedTypeError(
            "The hooks of accelerator.save_state and load_state work on its folder, so ckptfast "
            "cannot call them, and what they save would be lost. Add that to the state instead, "
            "and register any hook that save_state still needs after this call."
        )
    state = found | {
        "optimizers": _unwrapped(found["optimizers"], optimizer.AcceleratedOptimizer, "optimizer"),
        "schedulers": _unwrapped(found["schedulers"], scheduler.AcceleratedScheduler, "scheduler"),
        "loaders": [LoaderState.of(loader, n) for n, loader in enumerate(found["loaders"])],
        "scaler": accelerator.scaler,
        "accelerator": _Accumulation(accelerator),
        "rng": RNGState(),
    }
    return {key: value for key, value in state.items() if value}


def _unwrapped(prepared: list[Any], wrapper: type, attribute: str) -> list[Any]:
    """Return the objects inside Accelerate's wrappers, less those that a DeepSpeed engine holds."""
    found = []
    for value in prepared:
        if not isinstance(value, utils.DeepSpeedOptimizerWrapper | utils.DeepSpeedSchedulerWrapper):
            while isinstance(value, wrapper):
                value = getattr(value, attribute)
            found.append(value)
    return found


class _Accumulation:
    """Saves the accelerator's batch counter, and refuses a save that would miss some state."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._counts = self._count()

    def _count(self) -> list[int]:
        """Return how many models, optimizers, schedulers and registered objects there are now."""
        found = compat.prepared(self._accelerator)
        return [len(found[key]) for key in found if key != "loaders"]

    def state_dict(self) -> dict[str, int]:
        """Return the batch counter. Raise if objects were added, or gradients are out of reach."""
        if any(now > then for now, then in zip(self._count(), self._counts, strict=True)):
            raise UnsupportedTypeError(
                "The accelerator has prepared or registered more since training_state was called, "
                "and that would not be saved. Call training_state again."
            )
        kind = self._accelerator.distributed_type
        if kind in _HIDE_GRADIENTS and not self._accelerator.sync_gradients:
            raise UnsupportedTypeError(
                f"{kind.value} is accumulating gradients, which it keeps where a save cannot reach "
                "them. Save only when accelerator.sync_gradients is true."
            )
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]
