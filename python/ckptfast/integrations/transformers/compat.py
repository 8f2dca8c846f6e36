"""The private names of Transformers, PEFT and Accelerate that ckptfast relies on.

Any release of those libraries may change them. Each feature checks its own names before it does
anything, so that such a release gives a clear error and never a wrong checkpoint.

A name is written as ``module:attribute``. A method that ckptfast overrides or calls may be followed
by the parameters that it must take first.
"""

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
    "transformers:Trainer.save_model(output_dir, _internal_call)",
    *(name for name in PRETRAINED if "_loading:" in name or "_mapping:" in name),
)
"""What ``TrainerMixin`` uses. It converts the names of weights as ``load_pretrained`` does."""
