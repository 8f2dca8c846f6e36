"""What a module holds outside its ``state_dict()``, where no checkpoint can reach it."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import nn

from ckptfast.format.walk import SCALARS
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.plan import Plan
from ckptfast.restoring.tensors import LiveTensor
from ckptfast.tree.modules import Survey, loaded_class

_USUAL = frozenset((*SCALARS, tuple, set, dict, OrderedDict))
"""The types of most modules' attributes, none of which is a tensor."""


def note_unsaved(plan: Plan, path: KeyPath, survey: Survey, restored: list[LiveTensor]) -> None:
    """Report it, and refuse any tensor that would be left on the meta device."""
    filled, held = set(map(id, restored)), set(map(id, survey.state.values()))
    metric = loaded_class("torchmetrics", "Metric")
    for place in survey.places:
        module = place.module
        attributes = {} if _USUAL.issuperset(map(type, vars(module).values())) else vars(module)
        for name, value in itertools.chain(
            module._parameters.items(), module._buffers.items(), attributes.items()
        ):
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in filled:
                key = place.canonical + name
                _refuse_meta(plan, (*path, key), in_state=key in survey.state)
        for name, value, why in _tensors_of(module, metric):
            if id(value) in held or (key := place.canonical + name) in survey.state:
                continue
            if plan.saved.keeps((*path, key)):
                plan.found.unsaved[key_name((*path, key))] = why


def _tensors_of(module: nn.Module, metric: type) -> Iterator[tuple[str, object, str]]:
    """Each with what to say if it is not in the state."""
    for name, value in module._parameters.items():
        if value is not None and name != "_flat_param":  # FSDP1's, which holds the others.
            yield name, value, "a parameter that state_dict() does not list"
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield name, buffer, "a buffer that is not persistent; after to_empty(), initialise it"
    for name in vars(module)["_defaults"] if isinstance(module, metric) else ():
        yield name, getattr(module, name), "a metric's state, saved only after persistent(True)"


def _refuse_meta(plan: Plan, path: KeyPath, *, in_state: bool) -> None:
    if key_name(path) not in plan.found.mismatched:
        why = "nothing would be restored into it" if in_state else "is no part of state_dict()"
        plan.found.refuse(
            path,
            f"it is on the meta device, and {why}",
            "Create such tensors on a real device, or call to_empty() and initialise them, before "
            "you restore.",
        )
