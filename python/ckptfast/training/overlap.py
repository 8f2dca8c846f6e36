"""Lets a snapshot run on until the next optimizer step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ckptfast.markers import PerRank
from ckptfast.pipeline.table import Part
from ckptfast.runtime.background import wait_for_copies
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.frameworks import deepspeed
from ckptfast.tree.modules import find_submodules

_TABLES = torch.nn.Embedding, torch.nn.EmbeddingBag


def hold_steps() -> RemovableHandle:
    """Make each optimizer step wait until the save in flight has copied its tensors.

    The hook is torch's global one, so it also covers a second optimizer of the same parameters.
    """
    hook = torch.compiler.disable(_before_step)  # A compiled step must really call it.
    return register_optimizer_step_pre_hook(hook)


def _before_step(*_: Any) -> None:
    wait_for_copies()


def deferrable(state: Any) -> Callable[[Part], bool] | None:
    """Picks out the tensors that only an optimizer step changes. ``None`` if there are none.

    Other weights, such as an EMA copy, may change at any moment, so nothing could fence them.
    """
    found = list(_objects(state))
    stepped = [tensor for each in found for tensor in _stepped_by(each)]
    if not any(map(_memory, stepped)):
        return None
    modules = (each for each in found if isinstance(each, torch.nn.Module))
    tables = (table for module in modules for table in find_submodules(module, _TABLES))
    rescaled = {_memory(table.weight) for table in tables if table.max_norm}  # By a forward pass.
    known = set() if rescaled else set(map(id, stepped))

    @functools.cache  # Only a view, a shard or a frozen weight needs it.
    def memory() -> set[int]:
        return set(map(_memory, stepped)) - rescaled - {0}

    return lambda part: (
        part.kind in ("weight", "optimizer")
        and (id(part.tensor) in known or _memory(part.tensor) in memory())
    )


def _stepped_by(value: Any) -> list[torch.Tensor]:
    """Return the parameters and state that an optimizer changes in steps that call hooks."""
    optimizer, masters = deepspeed.stepped_by(value) if deepspeed.is_engine(value) else (value, [])
    if not isinstance(optimizer, torch.optim.Optimizer):
        return []
    # An optimizer that bypasses Optimizer.__init__ may never call the hooks.
    if not hasattr(type(optimizer).step, "hooked"):
        return []
    trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad] + masters
    moments = [moment for p in trained for moment in optimizer.state.get(p, {}).values()]
    return [each for each in trained + moments if isinstance(each, torch.Tensor)]


def _objects(state: Any) -> Iterator[Any]:
    """The modules and optimizers in a state. It does not recurse, since the state may be deep."""
    left, seen = [state], {}
    while left:
        value = left.pop()
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            yield value
        elif isinstance(value, PerRank | Mapping | list | tuple) and id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, PerRank):
                value = [value.value]
            left += value.values() if isinstance(value, Mapping) else value


def _memory(tensor: torch.Tensor) -> int:
    """The address of a tensor's storage, which its views share; 0 if it has none."""
    try:
        local = tensor if type(tensor) in PLAIN_TENSORS else local_tensor(tensor)
        return local.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse tensors and wrapper subclasses.
        return 0
