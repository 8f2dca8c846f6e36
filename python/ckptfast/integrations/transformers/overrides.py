"""Finds the user's code that runs during a save, and that must see what a plain Trainer shows it.

A method that a subclass overrides may read the checkpoint's folder, keep its path or swap other
weights into the model. ``TrainerMixin`` cannot know which, so it delays nothing past such a method.
"""

from __future__ import annotations

from typing import Any

from transformers import Trainer, TrainerCallback

# The overrides of these libraries write only below the path that they are given.
_KNOWN = {
    "_save_checkpoint": "trl.trainer.",
    "_save": "sentence_transformers.",
    "_push_from_checkpoint": "sentence_transformers.",
    "_load_from_checkpoint": "sentence_transformers.",
    "_load_best_model": "sentence_transformers.",
}


def overridden(trainer: Any, *methods: str) -> str | None:
    """The name of the first of these methods that unknown code overrides, if any."""
    for method in methods:
        known = ("ckptfast.", _KNOWN.get(method, "ckptfast."))
        if method in vars(trainer):
            return f"the trainer's own {method}"
        for cls in type(trainer).__mro__:
            if method in vars(cls) and cls is not Trainer and not cls.__module__.startswith(known):
                return f"{cls.__name__}.{method}"
    return None


def of_optimizer(trainer: Any) -> str | None:
    """An override that may depend on the format in which Trainer saves the optimizer."""
    methods = ["_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"]
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # The model is saved with it.
        methods += ["_load_from_checkpoint", "_load_best_model"]
    return overridden(trainer, *methods)


def of_checkpoint(trainer: Any) -> str | None:
    """An override that expects the whole checkpoint to be written when Trainer would write it."""
    return of_optimizer(trainer) or overridden(trainer, "_save_checkpoint", "_push_from_checkpoint")


def of_folder(trainer: Any) -> str | None:
    """An override that is given the checkpoint's path, which must therefore be the final one."""
    return of_checkpoint(trainer) or overridden(
        trainer, "save_model", "_save", "_save_rng_state", "_save_scaler", "_get_output_dir"
    )


def reason_to_wait(trainer: Any) -> str | None:
    """Whatever may need the whole checkpoint as soon as the save returns."""
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        return "push_to_hub"
    for callback in trainer.callback_handler.callbacks:
        has_hook = getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
        if has_hook and not is_logger(callback):
            return f"{type(callback).__name__}.on_save"
    return of_checkpoint(trainer) or overridden(trainer, "_maybe_log_save_evaluate")


def is_logger(callback: Any) -> bool:
    """Whether its ``on_save`` comes with Transformers, and so only uploads the checkpoint."""
    return getattr(callback.on_save, "__module__", "").startswith("transformers.integrations.")
