"""Lets a snapshot run on until the next optimizer step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ckptfast.markers import PerRank
from ckptfast.pipeline.inflight import wait_for_copies
from ckptfast.pipeline.writer import Part
from ckptfast.tree import deepspeed
from ckptfast.tree.dtensors import local_tensor
from ckptfast.tree.index import PLAIN_TENSORS
from ckptfast.tree.modules import submodules_of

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
    found = list(_objects(state, set()))
    owned: set[int] = set()
    for each in found:
        optimizer, masters = deepspeed.stepped_by(each) if deepspeed.is_engine(each) else (each, [])
        # An optimizer that bypasses Optimizer.__init__ may never call the hooks.
        if isinstance(optimizer, torch.optim.Optimizer) and hasattr(type(optimizer).step, "hooked"):
            trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
            trained += masters
            moments = [value for p in trained for value in optimizer.state.get(p, {}).values()]
            owned.update(_memory(t) for t in trained + moments if isinstance(t, torch.Tensor))
    for module in found:
        for child in submodules_of(module, _TABLES) if isinstance(module, torch.nn.Module) else ():
            if child.max_norm:
                owned.discard(_memory(child.weight))  # Its forward pass rescales it in place.
    owned.discard(0)
    if not owned:
        return None
    return lambda part: part.kind in ("weight", "optimizer") and _memory(part.tensor) in owned


def _objects(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        yield value
    elif isinstance(value, PerRank | Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, PerRank):
            value = [value.value]
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _objects(child, seen)


def _memory(tensor: torch.Tensor) -> int:
    """The address of a tensor's storage, which its views share; 0 if it has none."""
    try:
        local = tensor if type(tensor) in PLAIN_TENSORS else local_tensor(tensor)
        return local.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # Sparse tensors and wrapper subclasses.
        return 0
