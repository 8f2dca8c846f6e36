"""Finds the gradients of the parameters in no optimizer that a resume needs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.leftovers import Unoptimized
from ckptfast.markers import FlatShard
from ckptfast.optimizer_steps import has_just_stepped, stepped_by, watcher_of
from ckptfast.tree.frameworks import fsdp1
from ckptfast.tree.frameworks.partitions import ModuleStandIn, OptimizerStandIn, Partition
from ckptfast.tree.gradients import zeroing
from ckptfast.tree.modules import ModuleInfo, inspect_module
from ckptfast.tree.unlisted import inspect_registered, values_at


def _trainable(
    info: ModuleInfo, optimized: set[int]
) -> Iterator[tuple[str, Any, Partition | None]]:
    """Yield the key of each such parameter, the tensor with its gradient, and its partition."""
    if optimized.issuperset(map(id, info.parameters.values())):
        return
    for key, each in info.parameters.items():
        if id(each) in optimized:
            continue
        if info.partition_of and (partition := info.partition_of.get(each)):
            if id(partition.key) not in optimized:
                yield key, partition.key, partition
        elif isinstance(each, torch.Tensor) and each.requires_grad and each.is_leaf:
            yield key, each, None


def _watch(
    tensor: torch.Tensor, partition: Partition | None, optimizer: Optimizer, flags: Collection[str]
) -> Unoptimized:
    """Start to watch a gradient, or start again."""
    if (watcher := watcher_of(tensor)) is None:
        own = [] if partition is None else [partition]
        flat = fsdp1.flat_parameters({id(each): each.within or each for each in own}, own)
        watcher = zeroing(optimizer).unoptimized[id(tensor)] = Unoptimized(dict(flat))
    watcher.restart(flags, [tensor])
    watcher.parameter = tensor
    return watcher


def to_save(
    info: ModuleInfo, optimized: set[int], optimizer: Optimizer
) -> Iterator[tuple[str, Any, set[str]]]:
    """Yield the key of each such parameter, the gradient to store or ``None``, and its flags."""
    for key, tensor, partition in _trainable(info, optimized):
        if (watcher := watcher_of(tensor)) is None:
            watcher = _watch(tensor, partition, optimizer, ())
            if has_just_stepped():
                watcher.after_other_step(None)
        omits, flags = watcher.of_save()
        if partition is None:
            yield key, None if omits or tensor.grad is None else tensor.grad.detach(), flags
            continue
        # Each rank decides by its own part, and the parts must make up a whole tensor.
        member: Any = info.parameters[key]
        if (shard := partition.gradient(member)) is not None and omits:
            shard = FlatShard(
                shard.local.new_zeros(()).expand_as(shard.local), shard.shape, shard.start
            )
        yield key, shard, flags


def restart(
    info: ModuleInfo, optimizers: Sequence[Optimizer], flags_of: Callable[[str], Collection[str]]
) -> None:
    """Watch a module's parameters that are in none of the optimizers, with a save's flags."""
    optimized = {id(each) for optimizer in optimizers for each in stepped_by(optimizer)}
    for key, tensor, partition in _trainable(info, optimized):
        _watch(tensor, partition, optimizers[0], flags_of(key))


def watch_gradients(state: Any) -> None:
    """Watch the gradients of a state that will be trained from the start."""
    infos = []

    def collect(module: nn.Module) -> ModuleInfo:
        inspect = inspect_module if isinstance(module, ModuleStandIn) else inspect_registered
        infos.append(inspect(module))
        return infos[-1]._replace(state={})

    optimizers = [
        each for _, each in values_at(state, {()}, collect) if isinstance(each, Optimizer)
    ]
    for optimizer in optimizers:
        if (
            not isinstance(optimizer, OptimizerStandIn)
            and (known := zeroing(optimizer)).marked is None
        ):
            known.leftovers.restart((), list(stepped_by(optimizer)))
    for info in infos if optimizers else ():
        restart(info, optimizers, lambda _: ())
