"""Detects custom loading code in modules and optimizers, and calls a module's ``load_state_dict``.

Only a target without such code can be filled in place, or have its keys judged beforehand. Code
that sees a tensor on its way in may read the old value, clear it first, or decline the new one.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer

from ckptfast.restoring import containers
from ckptfast.tree.dtensors import PLAIN_TENSORS, local_tensor
from ckptfast.tree.modules import Submodule, inspect_module, list_submodules

_TORCH_MODULES = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.",
)
"""The hooks and overrides that torch defines here change no value and no shape."""


class CustomLoading(enum.IntEnum):
    """How much a module's load hooks and overrides can change about a key."""

    NONE = 0
    KEYS = 1
    """A post-hook may excuse it for being missing or unexpected."""
    VALUES = 2
    """A pre-hook or an override sees it before it is copied."""


def custom_loading(submodules: list[Submodule]) -> dict[str, CustomLoading]:
    """Return the custom loading of each submodule that has some, by the prefix of its keys.

    It covers all keys below that submodule.
    """
    found: dict[str, CustomLoading] = {}
    for sub in submodules:
        module = sub.module  # torch calls load_state_dict of the outermost one only.
        if (
            _is_custom(module._load_from_state_dict)
            or _has_custom(module._load_state_dict_pre_hooks)
            or (sub is submodules[0] and _is_custom(module.load_state_dict))
        ):
            found[sub.canonical] = CustomLoading.VALUES
        elif _has_custom(module._load_state_dict_post_hooks):
            found.setdefault(sub.canonical, CustomLoading.KEYS)
    return found


def _has_custom(hooks: Mapping[int, Any]) -> bool:
    """Return whether any of a module's hooks is not one of torch's own harmless ones."""
    return bool(hooks) and any(_is_custom(getattr(hook, "hook", hook)) for hook in hooks.values())


def _is_custom(function: Any) -> bool:
    """Return whether a hook or method is defined outside torch's known harmless modules."""
    # By where the code is, since functools.wraps gives a wrapper the name of what it wraps.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(_TORCH_MODULES)


def is_newer_than_checkpoint(module: nn.Module, name: str, metadata: Mapping[str, Any]) -> bool:
    """Return whether a key is a BatchNorm counter that a module of the saved version lacked."""
    return (
        name == "num_batches_tracked"
        and isinstance(module, nn.modules.batchnorm._BatchNorm)
        and metadata.get("version") in (None, 1)
    )


def has_custom_load(optimizer: Optimizer) -> bool:
    """Return whether an optimizer overrides ``load_state_dict``, or has a pre-hook for it."""
    return getattr(
        optimizer.load_state_dict, "__func__", None
    ) is not Optimizer.load_state_dict or (
        bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))
    )


class LoadCall:
    """One call of a module's ``load_state_dict``, which collects its missing and unexpected keys.

    The keys are those that the module itself uses, with the names of any wrappers.
    """

    def __init__(self, module: nn.Module, own: set[str], *, strict: bool) -> None:
        """``own`` are the keys of its ``state_dict()`` that are to be restored or kept."""
        self._module, self._own, self._strict = module, own, strict
        self.missing: set[str] = set()
        self.unexpected: set[str] = set()

    def run(self, state: Mapping[str, Any]) -> None:
        """Load ``state`` into the module, and fill ``missing`` and ``unexpected``."""
        module, options = self._module, {}
        if not self._strict and state.keys() != self._own and _takes_strict(module):
            options["strict"] = False
        # A last hook sees the missing and unexpected keys, even if an override hides them.
        with nn.Module.register_load_state_dict_post_hook(module, self._collect_keys):
            result = module.load_state_dict(state, **options)
        self.missing.update(getattr(result, "missing_keys", ()))
        self.unexpected.update(getattr(result, "unexpected_keys", ()))

    def _collect_keys(self, module: nn.Module, complaints: Any) -> None:
        """As a post-hook, record torch's missing and unexpected keys, and clear the harmless ones.

        Those would come up even with the module's own ``state_dict()``, or ``strict`` is off.
        """
        missing, unexpected = complaints
        self.missing.update(missing)
        self.unexpected.update(unexpected)
        missing[:] = [key for key in missing if self._strict and key in self._own]
        unexpected[:] = [key for key in unexpected if self._strict and key not in self._own]


def _takes_strict(module: nn.Module) -> bool:
    """Return whether a module's ``load_state_dict`` accepts the argument ``strict``."""
    try:
        inspect.signature(module.load_state_dict).bind({}, strict=False)
    except (TypeError, ValueError):
        return False
    return True


def skip_load_state_dict(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Run only torch's own hooks, if ``load_state_dict`` would just copy each tensor onto itself.

    That call takes quadratic time, since it goes through a module's keys once for each child.
    ``state`` has canonical keys. Returns ``False``, with nothing done, if the call is needed.
    """
    submodules = list_submodules(module)
    if custom_loading(submodules) or not _is_own_state(submodules, state):
        return False
    # The hooks are torch's own, and need no keys. Those of FSDP2 pad a shard that has new memory.
    for sub in submodules:
        for hook in sub.module._load_state_dict_pre_hooks.values():
            hook({}, sub.in_metadata, {}, True, [], [], [])
    for sub in submodules:
        for hook in sub.module._load_state_dict_post_hooks.values():
            hook(sub.module, _IncompatibleKeys([], []))
    return True


def _is_own_state(submodules: list[Submodule], state: Mapping[str, Any]) -> bool:
    """Return whether ``state`` is exactly the modules' own plain parameters and buffers."""
    count = 0
    for module, prefix, _, _, is_wrapper in submodules:
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            return False
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or name in module._non_persistent_buffers_set:
                continue
            local = local_tensor(tensor)
            if type(local) not in PLAIN_TENSORS or local.is_inference():
                return False
            if is_wrapper or tensor is not state.get(prefix + name):
                return False
            count += 1
    return count == len(state) and not torch.__future__.get_swap_module_params_on_conversion()


def copy_rejected_keys(
    module: nn.Module, before: Mapping[str, Any], values: Mapping[str, Any]
) -> None:
    """Copy in the keys that ``state_dict()`` gives but ``load_state_dict`` does not take, or raise.

    The scales of a 4-bit weight in bitsandbytes are such keys. ``before`` is the module's state.
    """
    for key, value in values.items():
        old = before[key]
        if old is not value and all(isinstance(item, torch.Tensor) for item in (old, value)):
            local_tensor(old).detach().copy_(local_tensor(value))
    after = inspect_module(module).state
    for key, value in values.items():
        if key not in after or not containers.are_equal(after[key], value):
            raise ValueError(
                f"its state_dict() has the key {key!r}, but its load_state_dict() does not take "
                "that key, and the live value differs from the saved one"
            )
