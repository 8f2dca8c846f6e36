"""Decides which objects are saved and restored through a stand-in, and makes those."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptfast.optimizer_steps import zeroing_of
from ckptfast.runtime.private_names import require_attributes
from ckptfast.tree.frameworks import deepspeed, fsdp1, megatron
from ckptfast.tree.frameworks.partitions import ModuleStandIn, OptimizerStandIn, Partition
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    has_fsdp1,
    inspect_module,
    list_submodules,
    loaded_class,
)
from ckptfast.tree.refusal import Refusal


class Adapters:
    """Makes the stand-ins of one save or restore. Other objects are returned as they are."""

    def __init__(self) -> None:
        self._partitions: dict[int, Partition] = {}
        self._last_listed: list[Submodule] = []

    def adapt(self, value: Any) -> Any:
        """Return the parts of a DeepSpeed engine, a stand-in for FSDP1, or else the value."""
        if isinstance(value, ModuleStandIn | OptimizerStandIn):
            return value  # To check a new optimizer would search the whole heap, at each save.
        if deepspeed.is_engine(value):
            return deepspeed.parts_of(value)
        if not isinstance(value, nn.Module):
            deepspeed.check_optimizer(value)
            megatron.check(value)
            return value
        self._last_listed = submodules = list_submodules(value)
        return fsdp1.stand_in(submodules, self._partitions) if has_fsdp1(submodules) else value

    def inspect(self, module: nn.Module) -> ModuleInfo:
        """Describe a module that ``adapt`` has just returned, and reuse its list of submodules."""
        listed, self._last_listed = self._last_listed, []
        return inspect_module(module, listed if listed and listed[0].module is module else None)

    def optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return a stand-in for an optimizer under FSDP1 or ZeRO, or else the optimizer itself.

        Call it after all modules have been adapted, since they say what its parameters are.
        """
        inner: Any = optimizer
        while getattr(getattr(inner, "optimizer", None), "param_groups", 0) is inner.param_groups:
            inner = inner.optimizer  # A wrapper, such as Accelerate's.
        if isinstance(inner, loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")):
            return self._zero_stand_in(inner)
        if not self._partitions:
            return optimizer
        groups: list[list[Any]] = []
        partitions = []
        for group in inner.param_groups:
            groups.append([])
            for parameter in group["params"]:
                if (partition := self._partitions.get(id(parameter))) is None:
                    groups[-1].append(parameter)
                else:
                    groups[-1] += partition.members
                    partitions.append(partition)
        if not partitions:
            return optimizer
        zeroing_of(inner).use_flat(fsdp1.flat_parameters(self._partitions, partitions))
        return OptimizerStandIn(inner, inner, groups, partitions)

    def _zero_stand_in(self, zero: Any) -> Optimizer:
        """Return a stand-in for ``ZeroRedundancyOptimizer``, whose ranks step whole parameters."""
        require_attributes(zero, ["_overlap_with_ddp"], "support for ZeRO", "fully_shard")
        groups = [group["params"] for group in zero.param_groups]
        everyone = {id(parameter) for group in groups for parameter in group}
        if zero._overlap_with_ddp or not everyone.isdisjoint(self._partitions):
            raise Refusal(
                "a ZeroRedundancyOptimizer with overlap_with_ddp=True, or over FSDP, is not "
                "supported. Use it without, or shard with torch.distributed.fsdp.fully_shard."
            )
        own = {id(parameter) for group in zero.optim.param_groups for parameter in group["params"]}
        return OptimizerStandIn(zero, zero.optim, groups, absent=everyone - own)
