"""All that an ``Accelerator`` trains with, as the state of a ``Checkpointer``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler, get_sampler
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DistributedType
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper

from ckptfast.errors import UnsupportedTypeError, warn
from ckptfast.markers import PerRank
from ckptfast.tree.rng import RNGState

__all__ = ["training_state"]

_REFUSED = (DistributedType.MEGATRON_LM, DistributedType.XLA)


def training_state(accelerator: Accelerator) -> dict[str, Any]:
    """What ``accelerator`` has prepared or registered, with its scaler and the random generators.

    >>> state = training_state(accelerator)
    >>> last = checkpointer.resume(state)

    Call it after the last ``prepare``. You may add keys of your own to the result.
    """
    if accelerator.distributed_type in _REFUSED:
        raise UnsupportedTypeError(
            f"training_state does not support {accelerator.distributed_type.value}. Use "
            "accelerator.save_state."
        )
    if not accelerator._models:
        raise ValueError("The accelerator has no model. Call training_state after prepare.")
    if accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook:
        warn(
            "The hooks of accelerator.save_state and load_state work on its folder, so ckptfast "
            "does not call them. Add what they save to the state."
        )
    state = {
        "models": list(accelerator._models),
        "optimizers": _unwrapped(accelerator._optimizers, AcceleratedOptimizer, "optimizer"),
        "schedulers": _unwrapped(accelerator._schedulers, AcceleratedScheduler, "scheduler"),
        "registered": list(accelerator._custom_objects),
        "loaders": [_loader_state(loader) for loader in accelerator._dataloaders],
        "scaler": accelerator.scaler,
        "accelerator": _Accumulation(accelerator),
        "rng": RNGState(),
    }
    return {key: value for key, value in state.items() if value}


def _unwrapped(prepared: list[Any], wrapper: type, attribute: str) -> list[Any]:
    """The objects inside Accelerate's wrappers, less those that a DeepSpeed engine holds."""
    found = []
    for value in prepared:
        if not isinstance(value, DeepSpeedOptimizerWrapper | DeepSpeedSchedulerWrapper):
            while isinstance(value, wrapper):
                value = getattr(value, attribute)
            found.append(value)
    return found


def _loader_state(loader: Any) -> dict[str, Any]:
    if loader.use_stateful_dataloader and getattr(loader, "num_workers", 0):
        warn(
            "A stateful loader of Accelerate that has workers resumes on the wrong batches, from a "
            "save in its first epoch or at the end of any. Give it num_workers=0, or keep a "
            "StatefulDataLoader of your own in the state and do not prepare it."
        )
    position = {"position": PerRank(loader)} if loader.use_stateful_dataloader else {}
    return {"order": _Order(loader), **position}


class _Order:
    """What decides how a prepared loader shuffles its next epoch. It is equal on all ranks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampler = get_sampler(loader)
        # On several ranks, only this leads to the sampler's generator.
        shared = getattr(loader, "synchronized_generator", None)
        self._generator = shared or getattr(self._sampler, "generator", None)

    def state_dict(self) -> dict[str, Any]:
        loader, sampler = self._loader, self._sampler
        running = any(each is loader for each in loader.gradient_state.dataloader_references)
        if running and not loader.end_of_dataloader and not loader.use_stateful_dataloader:
            warn(
                "A loader of Accelerate keeps no position, so a run that resumes from the middle "
                "of an epoch starts that epoch again. Make the Accelerator with dataloader_config="
                "DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)."
            )
        # At its last batch, the loader has yet to count the epoch that is ending.
        state = {"epoch": loader.iteration + (running and loader.end_of_dataloader)}
        if isinstance(sampler, SeedableRandomSampler):
            return state | {"seed": sampler.initial_seed}
        generator = self._generator
        return state if generator is None else state | {"generator": generator.get_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.set_epoch(state["epoch"])
        if "seed" in state:
            self._sampler.initial_seed = state["seed"]
        if "generator" in state and self._generator is not None:
            self._generator.set_state(state["generator"].cpu())


class _Accumulation:
    """The accelerator's count of batches. Saving it also checks that the state is all there."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._counts = self._count()

    def _count(self) -> list[int]:
        kinds = "_models", "_optimizers", "_schedulers", "_custom_objects"
        return [len(getattr(self._accelerator, kind)) for kind in kinds]

    def state_dict(self) -> dict[str, int]:
        if any(now > then for now, then in zip(self._count(), self._counts, strict=True)):
            raise UnsupportedTypeError(
                "The accelerator has prepared or registered more since training_state was called, "
                "and that would not be saved. Call training_state again."
            )
        if not self._accelerator.sync_gradients:
            warn(
                "Gradients are being accumulated, and a checkpoint does not hold them. Save only "
                "when accelerator.sync_gradients is true."
            )
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]
