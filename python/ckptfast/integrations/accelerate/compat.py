"""The private names of Accelerate that ckptfast relies on, which ``training_state`` checks."""

from __future__ import annotations

from typing import Any

from ckptfast.integrations.private_names import require, require_attributes

_FEATURE = "training_state", "accelerator.save_state"
_LISTS = {
    "models": "_models",
    "optimizers": "_optimizers",
    "schedulers": "_schedulers",
    "registered": "_custom_objects",
    "loaders": "_dataloaders",
}
_HOOKS = "_save_model_state_pre_hook", "_load_model_state_pre_hook"
_CLASSES = (
    "accelerate.data_loader:DataLoaderDispatcher",
    "accelerate.data_loader:SeedableRandomSampler",
    "accelerate.data_loader:get_sampler",
    "accelerate.optimizer:AcceleratedOptimizer",
    "accelerate.scheduler:AcceleratedScheduler",
    "accelerate.utils:DeepSpeedOptimizerWrapper",
    "accelerate.utils:DeepSpeedSchedulerWrapper",
)
_LOADER = "base_dataloader", "end_of_dataloader", "iteration", "use_stateful_dataloader"
_DISPATCHER = "skip_batches", "split_batches", "state", "submesh_tp"


def check_accelerator(accelerator: Any) -> None:
    require(_CLASSES, *_FEATURE)
    require_attributes(accelerator, [*_LISTS.values(), *_HOOKS, "step"], *_FEATURE)


def check_loader(loader: Any, dispatches: bool) -> None:
    require_attributes(loader, _LOADER + _DISPATCHER * dispatches, *_FEATURE)


def prepared(accelerator: Any) -> dict[str, list[Any]]:
    """All that the accelerator has prepared or registered, by its key in the state."""
    return {key: list(getattr(accelerator, name)) for key, name in _LISTS.items()}


def has_hooks(accelerator: Any) -> bool:
    """Whether a hook of ``save_state`` or ``load_state`` is registered."""
    return any(getattr(accelerator, name) for name in _HOOKS)
