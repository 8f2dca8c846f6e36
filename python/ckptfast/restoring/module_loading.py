"""Calls a module's ``load_state_dict``, and learns which keys it did not take."""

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
    """How much say a module's own code has over a key."""

    NONE = 0
    KEYS = 1
    """A post-hook may excuse it for being missing or unexpected."""
    VALUES = 2
    """A pre-hook or an override sees it before it is copied."""


def custom_loading(submodules: list[Submodule]) -> dict[str, CustomLoading]:
    """The logic of each submodule that has some. It covers all keys below that submodule."""
    found: dict[str, CustomLoading] = {}
    for sub in submodules:
        module = sub.module
        if (
            _is_custom(module._load_from_state_dict)
            or _has_custom(module._load_state_dict_pre_hooks)
            or (
                sub is submodules[0] and _is_custom(module.load_state_dict)
            )  # torch calls no other.
        ):
            found[sub.canonical] = CustomLoading.VALUES
        elif _has_custom(module._load_state_dict_post_hooks):
            found.setdefault(sub.canonical, CustomLoading.KEYS)
    return found


def _has_custom(hooks: Mapping[int, Any]) -> bool:
    return bool(hooks) and any(_is_custom(getattr(hook, "hook", hook)) for hook in hooks.values())


def _is_custom(function: Any) -> bool:
    # By where the code is, since functools.wraps gives a wrapper the name of what it wraps.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return not home.startswith(_TORCH_MODULES)


def is_newer_than_checkpoint(module: nn.Module, name: str, metadata: Mapping[str, Any]) -> bool:
    """Whether torch lets a module that was saved with this metadata lack one of its keys."""
    return (
        name == "num_batches_tracked"
        and isinstance(module, nn.modules.batchnorm._BatchNorm)
        and metadata.get("version") in (None, 1)
    )


def has_custom_load(optimizer: Optimizer) -> bool:
    return getattr(
        optimizer.load_state_dict, "__func__", None
    ) is not Optimizer.load_state_dict or (
        bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))
    )


class LoadCall:
    """One call. Its keys are those that the module itself uses, with the names of any wrappers."""

    def __init__(self, module: nn.Module, own: set[str], *, strict: bool) -> None:
        """``own`` are the keys of its ``state_dict()`` that are to be restored or kept."""
        self._module, self._own, self._strict = module, own, strict
        self.missing: set[str] = set()
        self.unexpected: set[str] = set()

    def run(self, state: Mapping[str, Any]) -> None:
        module, options = self._module, {}
        if not self._strict and state.keys() != self._own and _takes_strict(module):
            options["strict"] = False
        # A last hook hears the complaints even where an override keeps them to itself.
        with nn.Module.register_load_state_dict_post_hook(module, self._collect_keys):
            result = module.load_state_dict(state, **options)
        self.missing.update(getattr(result, "missing_keys", ()))
        self.unexpected.update(getattr(result, "unexpected_keys", ()))

    def _collect_keys(self, module: nn.Module, complaints: Any) -> None:
        """Withdraw those that would come up even with the module's own ``state_dict()``."""
        missing, unexpected = complaints
        self.missing.update(missing)
        self.unexpected.update(unexpected)
        missing[:] = [key for key in missing if self._strict and key in self._own]
        unexpected[:] = [key for key in unexpected if self._strict and key not in self._own]


def _takes_strict(module: nn.Module) -> bool:
    try:
        inspect.signature(module.load_state_dict).bind({}, strict=False)
    except (TypeError, ValueError):
        return False
    return True


def skip_load_state_dict(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Stand in for a ``load_state_dict`` that would only copy each tensor onto itself.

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
    """Restore keys that ``state_dict()`` gives but ``load_state_dict`` does not take.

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
