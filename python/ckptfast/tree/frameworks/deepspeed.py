"""Presents a DeepSpeed engine as a dict of its parts, for a save or a restore.

It reads DeepSpeed's own tables of flat tensors, gathers nothing, and never imports DeepSpeed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ckptfast.markers import FlatShard
from ckptfast.runtime.private_names import require_attributes
from ckptfast.tree.frameworks.partitions import (
    Attributes,
    ModuleStandIn,
    OptimizerStandIn,
    Partition,
    flat_shard_of,
)
from ckptfast.tree.modules import ModuleInfo, Submodule, inspect_module, loaded_class
from ckptfast.tree.optimizers import instances_of, wrapper_around
from ckptfast.tree.refusal import Refusal

_STAGE_2, _STAGE_3, _BF16 = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
)
_NO_OPTIMIZER = "DeepSpeedZeRoOffload"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_ENGINE_NAMES = (
    *("optimizer", "module", "lr_scheduler", "micro_steps", *_COUNTERS),
    *("gradient_accumulation_steps", "managed_gradient_accumulation"),
    *("_is_gradient_accumulation_boundary", "pipeline_parallelism", "has_moe_layers"),
    *("autotp_size", "zero_offload_optimizer", "zero_offload_param", "zero_hpz_partition_size"),
    *("zero_quantized_nontrainable_weights", "curriculum_learning_enabled", "random_ltd_enabled"),
)
_OPTIMIZER_NAMES = {
    _STAGE_2: (
        *("optimizer", "bit16_groups", "single_partition_of_fp32_groups", "real_dp_process_group"),
        *("round_robin_bit16_groups", "round_robin_bit16_offsets", "micro_step_id"),
        "update_lp_params",
    ),
    _STAGE_3: (
        *("optimizer", "fp16_groups", "fp32_partitioned_groups_flat", "sub_group_to_group_id"),
        *("offload_optimizer", "micro_step_id", "_epilogue_ran_this_backward"),
        *("checkpoint_event_prologue", "checkpoint_event_epilogue"),
        "_reassign_or_swap_out_partitioned_parameters",
    ),
    _BF16: (
        *("optimizer", "bf16_groups", "fp32_groups_flat_partition", "real_dp_process_group"),
        *("fp32_groups_has_gradients", "update_lp_params"),
    ),
    _NO_OPTIMIZER: ("partition_all_parameters",),
}
"""These tables have the undocumented attributes that this file needs, for ``_require``."""
_USE_ENGINE = "Put the engine that deepspeed.initialize() returned in the state instead."


def _require(owner: Any, names: Iterable[str]) -> None:
    """Raise an error that names the first attribute which this version of DeepSpeed lacks."""
    require_attributes(owner, names, "support for DeepSpeed", "the engine's save_checkpoint()")


def is_engine(value: Any) -> bool:
    """Return whether a value is a ``DeepSpeedEngine``."""
    return isinstance(value, loaded_class("deepspeed.runtime.engine", "DeepSpeedEngine"))


def parts_of(engine: Any) -> dict[str, Any]:
    """Return an engine's module, optimizer, scheduler, loss scaler and counters, by name.

    Under ZeRO, the weights of ``module`` are this rank's shards of the fp32 master weights, from
    which the engine makes those that it computes with.
    """
    _require(engine, _ENGINE_NAMES)
    if unsupported := next(_unsupported_features(engine), None):
        raise Refusal(
            f"a DeepSpeed engine with {unsupported} is not supported. "
            "Use its own save_checkpoint() and load_checkpoint()."
        )
    zero, kind = engine.optimizer, type(engine.optimizer).__name__
    _require(zero, _OPTIMIZER_NAMES.get(kind, ()))
    shards: dict[int, FlatShard] = {}
    if kind in (_STAGE_3, _NO_OPTIMIZER):  # Those that are trained are replaced below.
        for parameter in filter(_is_partitioned, engine.module.parameters()):
            shards[id(parameter)] = _stage_3_shard(parameter, parameter.ds_tensor)
    parts: dict[str, Any] = {"module": engine.module}
    if kind in (_STAGE_2, _STAGE_3, _BF16):
        groups: list[list[FlatShard]] = [[] for _ in zero.optimizer.param_groups]
        partitions = []
        for group, master, members in (
            _stage_3_masters(zero) if kind == _STAGE_3 else _stage_2_masters(zero)
        ):
            shards |= members
            groups[group] += members.values()
            partitions.append(Partition(master, master, members.values()))
        relink = getattr(zero, "_relink_hp_params_optimizer_state", lambda: None)
        inner = zero.optimizer
        parts["optimizer"] = OptimizerStandIn(inner, inner, groups, partitions, finish=relink)
    elif isinstance(zero, Optimizer):
        parts["optimizer"] = zero
    if shards:
        info = _with_shards(inspect_module(engine.module), shards)
        parts["module"] = ModuleStandIn(info, lambda: _refresh_weights(zero))
    if engine.lr_scheduler is not None:
        parts["lr_scheduler"] = engine.lr_scheduler
    if getattr(zero, "dynamic_loss_scale", False):
        parts["loss_scaler"] = Attributes(zero.loss_scaler, _LOSS_SCALE)
    for owner, name in (
        (zero, "torch_autocast_gradscaler"),
        (engine, "torch_autocast_z0_gradscaler"),
    ):
        if (scaler := getattr(owner, name, None)) is not None:
            parts["grad_scaler"] = scaler
    return {**parts, "counters": Attributes(engine, _COUNTERS)}


def _unsupported_features(engine: Any) -> Iterator[str]:
    """Yield a description of each feature that the engine uses and ckptfast cannot save."""
    zero = engine.optimizer
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "a mixture of experts (MoE)": engine.has_moe_layers,
        "tensor parallelism": getattr(engine, "mp_world_size", 1) > 1 or engine.autotp_size() > 1,
        "offload to NVMe": any(each is not None and each.device == "nvme" for each in offloads),
        "a partial optimizer offload": hasattr(zero, "backup_optimizer"),
        "states that offload_states() has moved": getattr(zero, "offloaded_states", None),
        "zero_hpz_partition_size": engine.zero_hpz_partition_size() > 1,
        "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
        "Muon": "Muon" in type(getattr(zero, "optimizer", None)).__name__,
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random layerwise token dropping": engine.random_ltd_enabled(),
        f"the optimizer {type(zero).__name__}": not (
            type(zero).__name__ in _OPTIMIZER_NAMES
            or (isinstance(zero, Optimizer | None) and not isinstance(zero, _wrapper_class()))
        ),
    }
    return (name for name, is_used in features.items() if is_used)


_Masters = Iterator[tuple[int, Any, dict[int, FlatShard]]]
"""For each flat master weight: its group's number, itself, and its shards by parameter id."""


def _stage_2_masters(zero: Any) -> _Masters:
    """Yield the flat master weights of ZeRO stage 1 or 2, or of the bf16 optimizer.

    There a whole group is laid end to end, and then cut into one part for each rank.
    """
    if is_bf16 := type(zero).__name__ == _BF16:
        tables = zero.bf16_groups, zero.fp32_groups_flat_partition
    else:
        tables = zero.bit16_groups, zero.single_partition_of_fp32_groups
    for group, (parameters, master) in enumerate(zip(*tables, strict=True)):
        if is_bf16:
            order, sizes = parameters, [parameter.numel() for parameter in parameters]
            offsets = [0, *itertools.accumulate(sizes[:-1])]
        else:
            order = zero.round_robin_bit16_groups[group]
            offsets = zero.round_robin_bit16_offsets[group]
        before = dist.get_rank(zero.real_dp_process_group[group]) * master.numel()
        begins = {id(p): offset - before for p, offset in zip(order, offsets, strict=True)}
        yield (
            group,
            master,
            {id(p): flat_shard_of(master, p.shape, begins[id(p)]) for p in parameters},
        )


def _stage_3_masters(zero: Any) -> _Masters:
    """Yield the flat master weights of ZeRO stage 3.

    There each parameter is cut into one part for each rank, and the parts are laid end to end.
    """
    for number, master in enumerate(zero.fp32_partitioned_groups_flat):
        parameters = zero.fp16_groups[number]
        parts = master.detach().split([parameter.partition_numel() for parameter in parameters])
        members = {id(p): _stage_3_shard(p, at) for p, at in zip(parameters, parts, strict=True)}
        yield zero.sub_group_to_group_id[number], master, members


def _stage_3_shard(parameter: Any, part: Any) -> FlatShard:
    """Return ``part``, this rank's padded part of a ZeRO-3 parameter, as a ``FlatShard``."""
    before = dist.get_rank(parameter.ds_process_group) * parameter.partition_numel()
    return flat_shard_of(part, parameter.ds_shape, -before)


def _is_partitioned(parameter: Any) -> bool:
    """Return whether ZeRO stage 3 has divided a parameter among the ranks."""
    return getattr(parameter, "ds_tensor", None) is not None


def _with_shards(info: ModuleInfo, shards: Mapping[int, FlatShard]) -> ModuleInfo:
    """Return a module's info with ``shards``, by parameter id, in place of its parameters."""
    parameters: Any = {key: shards.get(id(p), p) for key, p in info.parameters.items()}
    buffers = {id(buffer) for each in info.submodules for buffer in each.module._buffers.values()}
    for key, value in info.state.items():
        if (
            key not in parameters
            and id(value) not in buffers
            and getattr(value, "shape", 0) == (0,)
        ):
            raise Refusal(
                f"state_dict() makes {key!r} from a parameter that ZeRO-3 has partitioned. "
                "Remove the hook or the override that does so."
            )
    info.state.update({key: p for key, p in parameters.items() if isinstance(p, FlatShard)})
    return info._replace(parameters=parameters)


def _refresh_weights(zero: Any) -> None:
    """Make the weights that the model computes with from the master weights, as a step does.

    All ranks must call it.
    """
    if type(zero).__name__ == _NO_OPTIMIZER:
        zero.partition_all_parameters()
    elif type(zero).__name__ == _STAGE_3:
        zero.checkpoint_event_prologue()
        for number in range(len(zero.fp16_groups)):
            zero._reassign_or_swap_out_partitioned_parameters(number)
        zero.checkpoint_event_epilogue()
    else:
        zero.update_lp_params()


def stepped_by(engine: Any) -> tuple[Any, list[Any]]:
    """Return an engine's inner optimizer, and the weights that it steps outside its groups."""
    zero = engine.optimizer
    inner = getattr(zero, "optimizer", zero)
    if type(zero).__name__ == _STAGE_3:  # With offload, it may update them through another method.
        return inner, [] if zero.offload_optimizer else zero.fp32_partitioned_groups_flat
    return inner, []


def check_between_steps(engine: Any) -> None:
    """Raise if an engine is in the middle of gradient accumulation.

    Each ZeRO stage keeps those gradients in tables of its own, which are not saved.
    """
    counts = engine.managed_gradient_accumulation() and (
        engine._is_gradient_accumulation_boundary is None
    )
    if _has_gradients(engine) or (
        counts and engine.micro_steps % engine.gradient_accumulation_steps()
    ):
        raise Refusal(
            "the DeepSpeed engine has accumulated gradients, which can be neither saved nor "
            "restored. Call this just after a step that updates the weights, or use select= to "
            "take only its 'module'."
        )


def _has_gradients(engine: Any) -> bool:
    """Return whether an engine has run a backward pass since its last optimizer step."""
    zero = engine.optimizer
    if type(zero).__name__ == _BF16:
        return any(map(any, zero.fp32_groups_has_gradients))
    if type(zero).__name__ == _STAGE_3:
        return bool(zero.micro_step_id or zero._epilogue_ran_this_backward)
    if type(zero).__name__ == _STAGE_2:
        return bool(zero.micro_step_id >= 0)
    return any(parameter.grad is not None for parameter in engine.module.parameters())


def _wrapper_class() -> Any:
    """Return the base class of DeepSpeed's optimizers, or ``()`` if DeepSpeed is not imported."""
    return loaded_class("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def check_optimizer(value: Any) -> None:
    """Raise if a value is DeepSpeed's optimizer, a wrapper of that, or the optimizer within it."""
    if not (cls := _wrapper_class()):
        return
    if isinstance(value, cls) or (
        isinstance(value, Optimizer)
        and (
            isinstance(getattr(value, "optimizer", None), cls)
            or wrapper_around(value, cls, "optimizer") is not None
        )
    ):
        raise Refusal(
            "this optimizer belongs to a DeepSpeed engine, which holds it together with its master "
            f"weights. {_USE_ENGINE}"
        )


def check_module(module: nn.Module, places: list[Submodule], *, restoring: bool) -> None:
    """Raise if DeepSpeed keeps a module's weights elsewhere, or would overwrite restored ones."""
    if not _wrapper_class() or isinstance(module, ModuleStandIn):
        return
    for parameter in (p for each in places for p in each.module._parameters.values()):
        if _is_partitioned(parameter) and parameter.shape != parameter.ds_shape:  # type: ignore[union-attr]
            raise Refusal(f"DeepSpeed ZeRO-3 has partitioned its parameters. {_USE_ENGINE}")
        if restoring and (hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")):
            raise Refusal(
                "DeepSpeed ZeRO keeps masters of its weights, which would overwrite them at the "
                f"next step. {_USE_ENGINE}"
            )
    if restoring and _has_masters_without_zero(module):
        raise Refusal(
            "a 16-bit DeepSpeed engine keeps masters of its weights, which would overwrite them at "
            "the next step. Restore the module before deepspeed.initialize(), or use ZeRO stage 1 "
            "and put the engine in the state."
        )


def _has_masters_without_zero(module: nn.Module) -> bool:
    """Return whether a 16-bit optimizer without ZeRO keeps master weights for this module.

    Nothing on a parameter shows that, so the garbage collector has to find the optimizer.
    """
    halves = {id(each) for each in module.parameters() if each.itemsize == 2 and not each.is_meta}
    wrappers = instances_of(_wrapper_class()) if halves else []
    groups = (group for each in wrappers for group in vars(each).get("fp16_groups", ()))
    return any(id(parameter) in halves for group in groups for parameter in group)
