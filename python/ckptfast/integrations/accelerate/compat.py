"""The private names of Accelerate and its loaders that ckptfast relies on."""

from __future__ import annotations

import sys
from typing import Any

from ckptfast.runtime.private_names import require, require_attributes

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
_LOADER = "base_dataloader", "end_of_dataloader", "gradient_state", "iteration"
_BASE = "use_stateful_dataloader", "_iterator"
_DISPATCHER = "skip_batches", "split_batches", "state", "submesh_tp"


def check_accelerator(accelerator: Any) -> None:
    """Raise if this version of Accelerate lacks a private name that ``training_state`` needs."""
    require(_CLASSES, *_FEATURE)
    require_attributes(accelerator, [*_LISTS.values(), *_HOOKS, "step"], *_FEATURE)


def check_loader(loader: Any, dispatches: bool) -> None:
    """Raise if a prepared loader lacks an attribute that saving its position needs."""
    require_attributes(loader, _LOADER + _BASE + _DISPATCHER * dispatches, *_FEATURE)


def prepared(accelerator: Any) -> dict[str, list[Any]]:
    """Return all that the accelerator has prepared or registered, by its key in the state."""
    return {key: list(getattr(accelerator, name)) for key, name in _LISTS.items()}


def has_hooks(accelerator: Any) -> bool:
    """Return whether a hook of ``save_state`` or ``load_state`` is registered."""
    return any(getattr(accelerator, name) for name in _HOOKS)


def has_iterator(base: Any) -> bool:
    """Return whether a ``DataLoader`` has a cached iterator, as it does for persistent workers."""
    return base._iterator is not None


def set_iterator(base: Any, iterator: Any) -> None:
    """Replace the cached iterator of a ``DataLoader``. ``None`` makes it start a new one."""
    base._iterator = iterator


def is_hub_stream(dataset: Any) -> bool:
    """Return whether a data set is an ``IterableDataset`` of the ``datasets`` library."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether a ``datasets`` stream may buffer rows that its ``state_dict()`` omits."""
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        source = pending.pop()
        if source is None or type(source).__name__ == "BufferShuffledExamplesIterable":
            return True
        pending += getattr(source, "ex_iterables", [])
        pending += [source.ex_iterable] if hasattr(source, "ex_iterable") else []
    return False
