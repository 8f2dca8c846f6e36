"""Reads from FSDP2's own state what a module's tensors do not show."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ckptfast.runtime.private_names import require_attributes
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.modules import loaded_class

_OFFLOADING = "search for FSDP2's offloaded parameters", "to_empty() on the module first"


def param_groups(module: Any, purpose: str, alternative: str) -> list[Any]:
    """Return the groups of parameters that one call of ``fully_shard`` has made."""
    require_attributes(module, ["_get_fsdp_state"], purpose, alternative)
    state = module._get_fsdp_state()
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def meta_devices(model: nn.Module) -> dict[int, torch.device]:
    """Return, by ``id``, the device on which a sharded model expects each of its meta tensors.

    That is its mesh's, even for a plain buffer, or the CPU for a parameter that FSDP2 offloads.
    The result is empty for a model without a ``DTensor``.
    """
    tensors: list[Any] = [*model.parameters(), *model.buffers()]
    if not (kinds := [each.device_mesh.device_type for each in tensors if is_dtensor(each)]):
        return {}
    devices = {
        id(each): torch.device(each.device_mesh.device_type if is_dtensor(each) else kinds[0])
        for each in tensors
        if each.is_meta
    }
    cls = loaded_class("torch.distributed.fsdp", "FSDPModule")
    for module in model.modules():
        for group in param_groups(module, *_OFFLOADING) if isinstance(module, cls) else ():
            require_attributes(group, ["fsdp_params"], *_OFFLOADING)
            for parameter in group.fsdp_params:
                require_attributes(parameter, ["offload_to_cpu", "sharded_param"], *_OFFLOADING)
                if parameter.offload_to_cpu:
                    devices[id(parameter.sharded_param)] = torch.device("cpu")
    return devices
