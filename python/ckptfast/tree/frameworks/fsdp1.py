"""torch's ``FullyShardedDataParallel`` as the module that it wraps. Nothing is gathered."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckptfast.markers import FlatShard
from ckptfast.tree.frameworks.partitions import ModuleStandIn, Partition, flat_shard_of
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    fsdp1_class,
)
from ckptfast.tree.refusal import Refusal

_TORCH = "torch.distributed."


def stand_in(places: list[Submodule], partitions: dict[int, Partition]) -> ModuleStandIn:
    """It adds to ``partitions``, by the id of each tensor that an optimizer may be given."""
    wrappers: list[Any] = [each.module for each in places if isinstance(each.module, fsdp1_class())]
    if any(wrapper.training_state.name != "IDLE" for wrapper in wrappers):
        raise Refusal(
            "FullyShardedDataParallel is within summon_full_params(), or a forward or backward "
            "pass. Wait until that has ended."
        )
    handles = [wrapper._handle for wrapper in wrappers if wrapper._handle is not None]
    owned: dict[nn.Module, dict[str, FlatShard]] = {}
    for handle in handles:
        flat = handle.flat_param
        if id(flat) not in partitions:
            _partition(handle, partitions)
        for info, member in zip(flat._param_infos, partitions[id(flat)].members, strict=True):
            owned.setdefault(info.module, {})[info.param_name] = member
        for tie in flat._shared_param_infos:
            first = owned[tie.prim_module][tie.prim_param_name]
            owned.setdefault(tie.module, {})[tie.param_name] = first
    return ModuleStandIn(_survey(places, owned), lambda: _drop_gathered(handles))


def _partition(handle: Any, partitions: dict[int, Partition]) -> None:
    flat = handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise Refusal(
            "FullyShardedDataParallel over tensor parallelism is not supported. Use fully_shard."
        )
    for name, shape, steps in zip(flat._fqns, flat._shapes, flat._strides, strict=True):
        if not torch.empty_strided(shape, steps, device="meta").is_contiguous():
            raise Refusal(
                f"FullyShardedDataParallel has flattened {name!r} in another order than row-major, "
                "such as channels_last. Make the model contiguous before you wrap it."
            )
    shard = getattr(flat, "_local_shard", flat).detach()  # It is set by the first forward pass.
    members = [
        flat_shard_of(shard, shape, at.offset_in_shard - at.intra_param_start_idx)
        if at.in_shard
        else FlatShard(shard[:0], shape, 0)
        for shape, at in zip(flat._shapes, flat._shard_param_infos, strict=True)
    ]
    partitions[id(flat)] = Partition(flat, shard, members)
    for parameter, member in zip(flat._params or (), members, strict=False):  # use_orig_params
        memory = member.local if handle.uses_sharded_strategy else member.local.view(member.shape)
        partitions[id(parameter)] = Partition(parameter, memory, [member])


def _survey(places: list[Submodule], owned: dict[nn.Module, dict[str, FlatShard]]) -> ModuleInfo:
    """What ``state_dict()`` would give without FSDP, whose own hooks gather the parameters."""
    state: Any = OrderedDict()
    state._metadata = OrderedDict()
    parameters: dict[str, Any] = {}
    for place in places:
        if place.is_wrapper:
            continue
        module, lead = place.module, place.canonical
        _check_hooks(place)
        own: dict[str, Any] = {}
        module._save_to_state_dict(own, lead, True)
        own.pop(f"{lead}_flat_param", None)
        stretches = {lead + name: each for name, each in owned.get(module, {}).items()}
        state.update({**stretches, **own, **stretches})
        state._metadata[lead[:-1]] = {"version": module._version}
        parameters |= {key: p for key, p in own.items() if isinstance(p, nn.Parameter)} | stretches
    return ModuleInfo(state, None, places, parameters)


def _check_hooks(place: Submodule) -> None:
    module = place.module
    hooks = (*module._state_dict_hooks.values(), *module._state_dict_pre_hooks.values())
    if type(module).state_dict is not nn.Module.state_dict or any(
        not (getattr(hook, "__module__", None) or "").startswith(_TORCH) for hook in hooks
    ):
        raise Refusal(
            f"its {type(module).__name__} changes its own state_dict(), which under "
            "FullyShardedDataParallel needs the gathered weights. Use fully_shard."
        )


def _drop_gathered(handles: Iterable[Any]) -> None:
    """A forward pass with no backward one leaves whole weights, which the next would reuse."""
    for handle in handles:
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
            handle.reshard(True)
            handle._prefetched = False
