"""Presents torch's ``FullyShardedDataParallel`` as the module that it wraps, without gathering."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ckptfast.markers import FlatShard
from ckptfast.runtime.private_names import require_attributes
from ckptfast.tree.frameworks.partitions import ModuleStandIn, Partition, flat_shard_of
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    fsdp1_class,
)
from ckptfast.tree.refusal import Refusal

_TORCH = "torch.distributed."
_WRAPPER_NAMES = "training_state", "_handle"
_HANDLE_NAMES = "flat_param", "uses_sharded_strategy", "reshard", "_prefetched"
_FLAT_PARAMETER_NAMES = (
    *("_param_infos", "_shared_param_infos", "_shard_param_infos", "_param_extensions"),
    *("_params", "_fqns", "_shapes", "_strides", "_sharded_size", "_unpadded_unsharded_size"),
)
"""These tables have the undocumented attributes that this file needs, for ``_require``."""


def _require(owners: Iterable[Any], names: Iterable[str]) -> None:
    """Raise an error that names the first attribute which this version of torch lacks."""
    for owner in owners:
        require_attributes(owner, names, "support for FullyShardedDataParallel", "fully_shard")


def stand_in(submodules: list[Submodule], partitions: dict[int, Partition]) -> ModuleStandIn:
    """Return a module whose parameters are this rank's shards of an FSDP1 model's parameters.

    It also adds to ``partitions``, by the id of each tensor that an optimizer may have been given.
    """
    wrappers: list[Any] = [
        each.module for each in submodules if isinstance(each.module, fsdp1_class())
    ]
    _require(wrappers, _WRAPPER_NAMES)
    if any(wrapper.training_state.name != "IDLE" for wrapper in wrappers):
        raise Refusal(
            "FullyShardedDataParallel is within summon_full_params(), or a forward or backward "
            "pass. Wait until that has ended."
        )
    handles = [wrapper._handle for wrapper in wrappers if wrapper._handle is not None]
    _require(handles, _HANDLE_NAMES)
    _require((handle.flat_param for handle in handles), _FLAT_PARAMETER_NAMES)
    owned: dict[nn.Module, dict[str, FlatShard]] = {}
    for handle in handles:
        flat = handle.flat_param
        if id(flat) not in partitions:
            _add_partitions(handle, partitions)
        for info, member in zip(flat._param_infos, partitions[id(flat)].members, strict=True):
            owned.setdefault(info.module, {})[info.param_name] = member
        for tie in flat._shared_param_infos:
            first = owned[tie.prim_module][tie.prim_param_name]
            owned.setdefault(tie.module, {})[tie.param_name] = first
    trained = (each for h in handles for each in h.flat_param._params or [h.flat_param])
    found = (partitions[id(each)] for each in trained if each.requires_grad)
    partition_of = {member: each for each in found for member in each.members}
    inspected = _inspect(submodules, owned)._replace(partition_of=partition_of)
    return ModuleStandIn(inspected, lambda: _drop_gathered(handles))


def flat_parameters(
    partitions: dict[int, Partition], optimized: list[Partition]
) -> Iterator[tuple[Any, list[slice]]]:
    """Yield each flat parameter that an optimizer trains, with the parts of its shard that it has.

    Its ``zero_grad()`` leaves the gradients of the other parts alone.
    """
    own = {id(each.key) for each in optimized if each.key.requires_grad}
    for partition in partitions.values():
        flat: Any = partition.key
        if id(flat) in own and hasattr(flat, "_param_infos"):
            yield flat, [slice(None)]
        elif not own.isdisjoint(map(id, getattr(flat, "_params", None) or ())):
            pairs = zip(flat._params, flat._shard_param_infos, strict=True)
            held = (at for each, at in pairs if id(each) in own and at.in_shard)
            spans = ((at.offset_in_shard, at.numel_in_shard) for at in held)
            yield flat, [slice(start, start + count) for start, count in spans]


def is_unreduced(flat: Any) -> bool:
    """Return whether a flat parameter's last backward pass ran within ``no_sync()``."""
    return bool(getattr(flat, "_post_backward_called", False))  # The first forward pass sets it.


def accumulates_in_place(flat: Any) -> bool:
    """Return whether a backward pass keeps a flat parameter's ``grad``, and does not replace it."""
    return hasattr(flat, "_cpu_grad") or flat._sharded_size == flat._unpadded_unsharded_size


def changes_without_backward(flat: Any, optimized: Collection[int]) -> bool:
    """Return whether a flat ``grad`` may be written while an optimizer's parts of it stay the same.

    A forward pass zeroes the parts whose parameters have no gradient, and other optimizers zero
    their own. ``optimized`` has the ``id`` of each of this one's parameters. Under CPU offload,
    that is taken to be so.
    """
    others = (each.grad is None or id(each) not in optimized for each in flat._params or ())
    return hasattr(flat, "_cpu_grad") or any(others)


def _add_partitions(handle: Any, partitions: dict[int, Partition]) -> None:
    """Add a ``Partition`` for a handle's flat parameter, and for each original one in it."""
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
        partitions[id(parameter)].within = partitions[id(flat)]


def _inspect(
    submodules: list[Submodule], owned: dict[nn.Module, dict[str, FlatShard]]
) -> ModuleInfo:
    """Describe the model as it would be without FSDP, with the shards in ``owned`` as parameters.

    It does not call ``state_dict()``, in which FSDP's hooks would gather the parameters.
    """
    state: Any = OrderedDict()
    state._metadata = OrderedDict()
    parameters: dict[str, Any] = {}
    for submodule in submodules:
        if submodule.is_wrapper:
            continue
        module, prefix = submodule.module, submodule.canonical
        _check_hooks(submodule)
        own: dict[str, Any] = {}
        module._save_to_state_dict(own, prefix, True)
        own.pop(f"{prefix}_flat_param", None)
        shards = {prefix + name: each for name, each in owned.get(module, {}).items()}
        state.update({**shards, **own, **shards})
        state._metadata[prefix[:-1]] = {"version": module._version}
        parameters |= {key: p for key, p in own.items() if isinstance(p, nn.Parameter)} | shards
    return ModuleInfo(state, None, submodules, parameters)


def _check_hooks(submodule: Submodule) -> None:
    """Raise if a submodule overrides ``state_dict()``, or has hooks for it that are not torch's."""
    module = submodule.module
    hooks = (*module._state_dict_hooks.values(), *module._state_dict_pre_hooks.values())
    if type(module).state_dict is not nn.Module.state_dict or any(
        not (getattr(hook, "__module__", None) or "").startswith(_TORCH) for hook in hooks
    ):
        raise Refusal(
            f"its {type(module).__name__} changes its own state_dict(), which under "
            "FullyShardedDataParallel needs the gathered weights. Use fully_shard."
        )


def _drop_gathered(handles: Iterable[Any]) -> None:
    """Free the gathered weights, so that the next forward pass gathers the restored ones.

    A forward pass with no backward pass leaves them in place.
    """
    for handle in handles:
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
            handle.reshard(True)
            handle._prefetched = False
