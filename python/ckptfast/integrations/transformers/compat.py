"""The private names of Transformers, PEFT and Accelerate that ckptfast relies on.

Any release of those libraries may change them. Each feature checks its own names before it does
anything, so that such a release gives a clear error and never a wrong checkpoint.

A name is written as ``module:attribute``. A method that ckptfast overrides or calls may be followed
by the parameters that it must take first.

This module also finds the private methods of ``Trainer`` that user code overrides. Such a method
may read the checkpoint's folder, keep its path or swap other weights into the model.
``TrainerMixin`` cannot know which, so it delays nothing past such a method.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from transformers import Trainer, TrainerCallback

PRETRAINED = (
    "transformers.conversion_mapping:get_model_conversion_mapping(model)",
    "transformers.core_model_loading:WeightConverter.add_tensor",
    "transformers.core_model_loading:WeightConverter.convert",
    "transformers.core_model_loading:WeightConverter.was_used",
    "transformers.core_model_loading:WeightRenaming",
    "transformers.core_model_loading:build_glob_alternation",
    "transformers.core_model_loading:dot_natural_key",
    "transformers.core_model_loading:rename_source_key",
    "transformers.core_model_loading:revert_weight_conversion(model, state_dict)",
    "transformers.dynamic_module_utils:custom_object_save",
    "transformers:PreTrainedModel._adjust_missing_and_unexpected_keys",
    "transformers:PreTrainedModel._get_dtype_plan",
    "transformers:PreTrainedModel._hf_peft_config_loaded",
    "transformers:PreTrainedModel._keys_to_ignore_on_save",
)
"""What ``load_pretrained`` and ``save_pretrained`` use."""

TRAINER = (
    "accelerate.optimizer:AcceleratedOptimizer",
    "accelerate.utils.deepspeed:DeepSpeedSchedulerWrapper",
    "transformers.trainer_utils:sort_checkpoints",
    "transformers:Trainer._finalize_training",
    "transformers:Trainer._get_output_dir(trial)",
    "transformers:Trainer._load_best_model",
    "transformers:Trainer._load_from_checkpoint(resume_from_checkpoint)",
    "transformers:Trainer._load_optimizer_and_scheduler(checkpoint)",
    "transformers:Trainer._load_rng_state(checkpoint)",
    "transformers:Trainer._maybe_log_save_evaluate",
    "transformers:Trainer._prepare_for_training"
    "(max_steps, train_dataloader, resume_from_checkpoint)",
    "transformers:Trainer._push_from_checkpoint(checkpoint_folder)",
    "transformers:Trainer._save(output_dir, state_dict)",
    "transformers:Trainer._save_checkpoint(model, trial)",
    "transformers:Trainer._save_optimizer_and_scheduler(output_dir)",
    "transformers:Trainer._save_rng_state",
    "transformers:Trainer._save_scaler",
    "transformers:Trainer.save_model(output_dir, _internal_call)",
    *(name for name in PRETRAINED if "_loading:" in name or "_mapping:" in name),
)
"""What ``TrainerMixin`` uses. It converts the names of weights as ``load_pretrained`` does."""
# The overrides of these libraries write only below the path that they are given.
_KNOWN = {
    "_save_checkpoint": "trl.trainer.",
    "_save": "sentence_transformers.",
    "_push_from_checkpoint": "sentence_transformers.",
    "_load_from_checkpoint": "sentence_transformers.",
    "_load_best_model": "sentence_transformers.",
}


def has_loaded_adapters(model: Any) -> bool:
    """Return whether Transformers' own ``add_adapter`` or ``load_adapter`` was used on a model."""
    return getattr(model, "_hf_peft_config_loaded", False)


def dtype_plan(model: Any, dtype: Any) -> list[Any]:
    """Return the patterns of the keys that stay in float32 when a model is cast to ``dtype``."""
    return list(model._get_dtype_plan(dtype))


def keys_not_saved(model: Any) -> set[str]:
    """Return the keys that the model's class declares are never to be saved."""
    return set(model._keys_to_ignore_on_save or ())


def set_conversions(model: Any, conversions: list[Any] | None) -> None:
    """Record the weight conversions of a load, so that a save writes the folder's own names."""
    model._weight_conversions = conversions


def set_initialized(module_or_tensor: Any, initialized: bool) -> None:
    """Tell ``initialize_weights()`` whether to skip a module or a tensor."""
    module_or_tensor._is_hf_initialized = initialized


def keys_to_report(model: Any, missing: set[str], extra: set[str]) -> tuple[set[str], set[str]]:
    """Return the missing and the unexpected keys, less those that the model's class ignores."""
    info = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(info)
    return info.missing_keys, info.unexpected_keys


def _first_override(trainer: Any, *methods: str) -> str | None:
    """Return the name of the first of these Trainer methods that unknown code overrides, if any."""
    for method in methods:
        known = ("ckptfast.", _KNOWN.get(method, "ckptfast."))
        if method in vars(trainer):
            return f"the trainer's own {method}"
        for cls in type(trainer).__mro__:
            if method in vars(cls) and cls is not Trainer and not cls.__module__.startswith(known):
                return f"{cls.__name__}.{method}"
    return None


def optimizer_override(trainer: Any) -> str | None:
    """Return the name of a user's override that may need Trainer's own optimizer files, if any."""
    methods = ["_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"]
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # The model is saved with it.
        methods += ["_load_from_checkpoint", "_load_best_model"]
    return _first_override(trainer, *methods)


def checkpoint_override(trainer: Any) -> str | None:
    """Return the name of a user's override that needs each save to finish at once, if any."""
    return optimizer_override(trainer) or _first_override(
        trainer, "_save_checkpoint", "_push_from_checkpoint"
    )


def folder_override(trainer: Any) -> str | None:
    """Return the name of a user's override that sees the checkpoint's path, if any.

    The checkpoint must then be written at its final path, and not in a staging folder.
    """
    return checkpoint_override(trainer) or _first_override(
        trainer, "save_model", "_save", "_save_rng_state", "_save_scaler", "_get_output_dir"
    )


def reason_to_wait(trainer: Any) -> str | None:
    """Return the name of any setting, callback or override that rules out background saves."""
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        return "push_to_hub"
    for callback in trainer.callback_handler.callbacks:
        has_hook = getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
        if has_hook and not is_logger(callback):
            return f"{type(callback).__name__}.on_save"
    return checkpoint_override(trainer) or _first_override(trainer, "_maybe_log_save_evaluate")


def is_logger(callback: Any) -> bool:
    """Return whether a callback's ``on_save`` comes with Transformers, and so only uploads."""
    return getattr(callback.on_save, "__module__", "").startswith("transformers.integrations.")
