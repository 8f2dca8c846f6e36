"""Stand-ins that show flat, partitioned state as a module and an optimizer of whole parameters.

ZeRO and FSDP1 lay parameters end to end, and give each rank one part of the result. A stand-in has
a ``FlatShard`` for each parameter, over that same memory, so nothing is gathered or copied.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.markers import FlatShard
from ckptfast.tree.modules import InspectedModule, ModuleInfo, Submodule, owner_of
from ckptfast.tree.optimizers import settings_of
from ckptfast.tree.refusal import Refusal

_SCALAR_STATE = frozenset(("step", "mu_product", "eta", "mu"))
"""What torch's optimizers keep once for a tensor, and not for each of its elements."""


def flat_shard_of(flat: torch.Tensor, shape: Sequence[int], begins: int) -> FlatShard:
    """Return the part of a parameter of this shape that lies in the flat tensor ``flat``.

    ``begins`` is the position in ``flat`` of the parameter's first element. It may be negative, or
    past the end.
    """
    first, last = max(begins, 0), min(begins + math.prod(shape), flat.numel())
    if first >= last:
        return FlatShard(flat.detach()[:0], shape, 0)
    return FlatShard(flat.detach()[first:last], shape, first - begins)


class Partition:
    """A flat tensor that an optimizer steps, and the parameters that have elements in it.

    ``key`` is that tensor, as the optimizer's state knows it. ``memory`` is where it keeps this
    rank's shard, and each of ``members`` is a view of ``memory``.
    """

    def __init__(
        self, key: torch.Tensor, memory: torch.Tensor, members: Iterable[FlatShard]
    ) -> None:
        self.key, self.shape, self.device = key, memory.shape, memory.device
        self.members = list(members)
        self.within: Partition | None = None
        """That of FSDP1's flat parameter, if ``key`` is one of the original parameters in it."""
        self._base = memory.storage_offset()
        self._allocated: dict[tuple[Any, torch.dtype], torch.Tensor] = {}

    def like(self, member: FlatShard, state: torch.Tensor) -> FlatShard:
        """Return one parameter's part of a state tensor that has a value for each flat element."""
        count = len(member.local)
        at = member.local.storage_offset() - self._base if count else 0
        return FlatShard(state.detach().view(-1)[at : at + count], member.shape, member.start)

    def gradient(self, member: FlatShard) -> FlatShard | None:
        """Return one parameter's part of the reduced gradient, if this rank has one."""
        if (gradient := self.key.grad) is None or gradient.shape != self.shape:
            return None
        return self.like(member, gradient)

    def set_gradient(self, member: FlatShard, value: FlatShard) -> None:
        """Copy one parameter's gradient into that of the flat tensor."""
        if self.key.grad is None:
            self.key.grad = torch.zeros_like(self.key)
        self.like(member, self.key.grad).local.copy_(value.local)

    def new(self, name: Any, dtype: torch.dtype) -> torch.Tensor:
        """Return a zeroed flat tensor for optimizer state that does not exist yet.

        Each call with the same name and dtype returns the same tensor, so all members share it.
        """
        if (name, dtype) not in self._allocated:
            self._allocated[name, dtype] = torch.zeros(self.shape, dtype=dtype, device=self.device)
        return self._allocated[name, dtype]

    def split(self, state: Mapping[Any, Any]) -> dict[FlatShard, dict[Any, Any]]:
        """Divide the optimizer's state for the flat tensor into a state for each parameter."""
        entries: dict[FlatShard, dict[Any, Any]] = {member: {} for member in self.members}
        for name, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            by_element = is_tensor and value.shape == self.shape and name not in _SCALAR_STATE
            if not (
                type(value) is torch.Tensor and (by_element or not value.dim())
                if is_tensor
                else isinstance(value, int | float | str | None)
            ):
                raise Refusal(
                    f"its optimizer's state {name!r} is neither a number nor a plain tensor with a "
                    "value for each weight, so it cannot be divided among the parameters of a "
                    "flat partition. Use an optimizer that works element by element, such as AdamW."
                )
            for member, entry in entries.items():
                if by_element:
                    entry[name] = self.like(member, value)
                else:  # A shared counter would be raised once for each parameter.
                    entry[name] = value.clone() if is_tensor else value
        return entries

    def join(self, entries: Sequence[Mapping[Any, Any]], old: Mapping[Any, Any]) -> dict[Any, Any]:
        """Combine the parameters' optimizer states into the state of the flat tensor.

        It reuses the tensors of ``old``, and copies only what was not read straight into its place.
        """
        if any(entry.keys() != entries[0].keys() for entry in entries):
            raise ValueError("only some parameters of one flat partition have optimizer state")
        state = {}
        for name in entries[0]:
            values = [entry[name] for entry in entries]
            first = values[0]
            if isinstance(first, FlatShard):
                dtype, kept = first.local.dtype, old.get(name)
                stays = (name, dtype) not in self._allocated and getattr(
                    kept, "dtype", None
                ) == dtype
                state[name] = old[name] if stays else self.new(name, dtype)
                for member, value in zip(self.members, values, strict=True):
                    into = self.like(member, state[name]).local
                    if into.data_ptr() != value.local.data_ptr():
                        into.copy_(value.local)
            elif getattr(first, "shape", ()):
                raise ValueError(f"{name!r} has another shape than its parameter")
            elif any(value != first for value in values):
                raise ValueError(f"the parameters of one flat partition differ in {name!r}")
            else:
                state[name] = first
        return state

    def is_by_element(self, member: FlatShard, name: Any, shape: tuple[int, ...]) -> bool:
        """Return whether an optimizer state of this name and shape has a value for each weight."""
        return shape == member.shape and name not in _SCALAR_STATE


class ModuleStandIn(InspectedModule):
    """Stands for a module whose parameters are shards of flat tensors.

    A restore fills its tensors in place. ``finish`` then lets the framework update its own copies.
    """

    def __init__(self, found: ModuleInfo, finish: Callable[[], object]) -> None:
        super().__init__(found)
        self._finish = finish

    def load(self, values: Mapping[str, Any]) -> None:
        """Give each submodule what is neither its parameter nor its buffer, such as extra state."""
        places = {place.canonical: place for place in self.found.submodules}
        rest: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            place = owner_of(places, key)
            buffer = place.module._buffers.get(key[len(place.canonical) :])
            if key not in self.found.parameters and (buffer is None or value is not buffer):
                rest.setdefault(place.canonical, OrderedDict())[key] = value
        for prefix, state in rest.items():
            module, errors = places[prefix].module, list[str]()
            version = {"version": module._version}
            module._load_from_state_dict(state, prefix, version, False, [], [], errors)
            if errors:
                raise RuntimeError(" ".join(errors))
        self._finish()


def as_child(module: nn.Module, name: str) -> nn.Module:
    """Return a parent that has the module under ``name``, as an engine's ``state_dict()`` does."""
    if not isinstance(module, ModuleStandIn):
        return nn.ModuleDict({name: module})
    state, _, places, parameters, _ = module.found
    prefix = f"{name}."
    found = ModuleInfo(
        {prefix + key: value for key, value in state.items()},
        None,
        [
            Submodule(nn.Module(), "", "", "", False),
            *(place._replace(canonical=prefix + place.canonical) for place in places),
        ],
        {prefix + key: value for key, value in parameters.items()},
    )
    return ModuleStandIn(found, module._finish)


class OptimizerStandIn(Optimizer):
    """Stands for a sharded optimizer, and shows its state by parameter as a plain one would.

    It has the settings of ``outer``, the state of ``inner``, and the parameters in ``groups``,
    which are tensors or members of ``partitions``. ``absent`` are the ids of the parameters whose
    state is only on other ranks.
    """

    def __init__(
        self,
        outer: Optimizer,
        inner: Optimizer,
        groups: Sequence[Sequence[Any]],
        partitions: Iterable[Partition] = (),
        absent: Iterable[int] = (),
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        if type(inner).state_dict is not Optimizer.state_dict:
            raise Refusal(
                f"its optimizer, a {type(inner).__name__}, has a state_dict() of its own, which "
                "cannot be divided among parameters. Use one that keeps torch's, such as AdamW."
            )
        self.outer, self.inner, self.defaults = outer, inner, inner.defaults
        self._finish = finish
        self.absent = set(absent)
        self.param_groups = [
            {**settings_of(group), "params": list(members)}
            for group, members in zip(outer.param_groups, groups, strict=True)
        ]
        self.partition_of: dict[FlatShard, Partition] = {}
        self._partitions = []
        state: Any = dict(inner.state)
        for partition in partitions:
            self.partition_of |= dict.fromkeys(partition.members, partition)
            entry = state.pop(partition.key, None)
            if not partition.shape.numel():  # It gets no gradient, so it is never stepped.
                self.absent.update(map(id, partition.members))
            else:
                self._partitions.append(partition)
                state |= partition.split(entry) if entry else {}
        self.state = state

    def _parameters(self) -> list[Any]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's layout, with an entry for each original parameter."""
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers.get(id(key), key): entry for key, entry in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Put the state, joined into flat tensors, and the settings into the real optimizers."""
        parameters, live = self._parameters(), self.inner.state
        state = {
            parameters[key] if type(key) is int else key: entry
            for key, entry in state_dict["state"].items()
        }
        for partition in self._partitions:
            entries = [state.pop(member, {}) for member in partition.members]
            if joined := partition.join(entries, live.get(partition.key, {})):
                state[partition.key] = joined
        live.clear()
        live.update(state)
        for optimizer in self.outer, self.inner:
            for group, new in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
                for name in settings_of(group).keys() - new.keys():
                    del group[name]
                group.update(settings_of(new))
        self._finish()


class Attributes:
    """Gives some attributes of an object a ``state_dict()`` and a ``load_state_dict()``."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner = owner
        self._names = [name for name in names if hasattr(owner, name)]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._names:
            setattr(self._owner, name, state[name])
