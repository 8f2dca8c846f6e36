"""Refuses a restore that would leave some of a module's tensors on the meta device."""

from __future__ import annotations

import itertools
from collections import OrderedDict

import torch

from ckptfast.format.walk import SCALARS
from ckptfast.markers import FlatShard
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring.plan import LiveModule, Plan
from ckptfast.restoring.tensors import LiveTensor
from ckptfast.tree.modules import ModuleInfo

_USUAL = frozenset((*SCALARS, tuple, set, dict, OrderedDict))
"""The types of most modules' attributes, none of which is a tensor."""


def note_unsaved(plan: Plan, path: KeyPath, survey: ModuleInfo, restored: list[LiveTensor]) -> None:
    """Note a matched module, and refuse each meta tensor of it that is not ``restored``."""
    filled = set(map(id, restored))
    plan.modules.append(
        LiveModule(
            path, survey, any(isinstance(each, FlatShard) for each in survey.parameters.values())
        )
    )
    for place in survey.submodules:
        module = place.module
        attributes = {} if _USUAL.issuperset(map(type, vars(module).values())) else vars(module)
        for name, value in itertools.chain(
            module._parameters.items(), module._buffers.items(), attributes.items()
        ):
            if isinstance(value, torch.Tensor) and value.is_meta and id(value) not in filled:
                key = place.canonical + name
                _refuse_meta(plan, (*path, key), in_state=key in survey.state)


def _refuse_meta(plan: Plan, path: KeyPath, *, in_state: bool) -> None:
    if key_name(path) not in plan.found.mismatched:
        why = "nothing would be restored into it" if in_state else "is no part of state_dict()"
        plan.found.refuse(
            path,
            f"it is on the meta device, and {why}",
            "Create such tensors on a real device, or call to_empty() and initialise them, before "
            "you restore.",
        )
