"""Which modules and optimizers do more with a saved state than copy it.

Only the others can be filled in place, or have their keys judged beforehand. Code that can see a
tensor on its way in may read the old value, clear it first, or decline the new one.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptfast.tree.modules import Submodule

_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.",
)
"""The hooks and overrides that torch defines here change no value and no shape."""


class Logic(enum.IntEnum):
    """How much say a module's own code has over a key."""

    NONE = 0
    KEYS = 1
    """A post-hook may excuse it for being missing or unexpected."""
    VALUES = 2
    """A pre-hook or an override sees it before it is copied."""


def logic_by_prefix(places: list[Submodule]) -> dict[str, Logic]:
    """The logic of each submodule that has some. It covers all keys below that submodule."""
    found: dict[str, Logic] = {}
    for place in places:
        module = place.module
        if (
            _is_own(module._load_from_state_dict)
            or _has_own(module._load_state_dict_pre_hooks)
            or (place is places[0] and _is_own(module.load_state_dict))  # torch calls no other.
        ):
            found[place.canonical] = Logic.VALUES
        elif _has_own(module._load_state_dict_post_hooks):
            found.setdefault(place.canonical, Logic.KEYS)
    return found


def _has_own(hooks: Mapping[int, Any]) -> bool:
    return bool(hooks) and any(_is_own(getattr(hook, "hook", hook)) for hook in hooks.values())


def _is_own(function: Any) -> bool:
    # By where the code is, since functools.wraps gives a wrapper the name of what it wraps.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(_HARMLESS)


def may_predate(module: nn.Module, name: str, metadata: Mapping[str, Any]) -> bool:
    """Whether torch lets a module that was saved with this metadata lack one of its keys."""
    return (
        name == "num_batches_tracked"
        and isinstance(module, nn.modules.batchnorm._BatchNorm)
        and metadata.get("version") in (None, 1)
    )


def loads_itself(optimizer: Optimizer) -> bool:
    return getattr(
        optimizer.load_state_dict, "__func__", None
    ) is not Optimizer.load_state_dict or (
        bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))
    )
