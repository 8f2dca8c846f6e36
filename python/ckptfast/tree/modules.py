"""Reads a module's state with *canonical* keys: those that it would have without wrappers.

The wrappers are DDP, ``DataParallel``, FSDP1, ``torch.compile`` and activation checkpointing.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptfast.tree.refusal import Refusal

_FSDP1 = "torch.distributed.fsdp", "FullyShardedDataParallel"
_WRAPPERS = (
    (*_FSDP1, "_fsdp_wrapped_module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)
_UNSEEN_CHILD = "_checkpoint_wrapped_module"
"""Its wrapper already strips it from keys, though not from ``_metadata``."""


def loaded_class(module: str, name: str) -> Any:
    """Return a class for ``isinstance``, or ``()`` if its module has not been imported.

    Until then nothing can be an instance, so an optional library is never imported for a check.
    """
    return getattr(sys.modules.get(module), name, ())


def fsdp1_class() -> Any:
    """Return ``FullyShardedDataParallel``, or ``()`` if it has not been imported."""
    return loaded_class(*_FSDP1)


class Submodule(NamedTuple):
    """A submodule at one position in a model, with the prefixes of its keys.

    ``canonical`` is the prefix without wrappers. ``in_keys`` is the one in the model's own
    ``state_dict()``, and ``in_metadata`` the one in its ``_metadata``. Each ends in a dot, or is
    empty.
    """

    module: nn.Module
    canonical: str
    in_keys: str
    in_metadata: str
    is_wrapper: bool


class ModuleInfo(NamedTuple):
    """A module's state under canonical keys, with its submodules and parameters."""

    state: Any
    """The canonical ``state_dict()``."""
    own_keys: dict[str, str] | None
    """The module's own key for each canonical one, or ``None`` if they are the same."""
    submodules: list[Submodule]
    parameters: dict[str, torch.Tensor]
    """The live parameters that ``state`` stands for, by canonical key."""
    partition_of: Mapping[Any, Any] = {}
    """Under FSDP1, the ``Partition`` that has the gradient of each trainable parameter."""


class InspectedModule(nn.Module):
    """Stands for a module whose own ``state_dict()`` would not show its state. ``found`` does."""

    def __init__(self, found: ModuleInfo) -> None:
        super().__init__()
        self.found = found


def owner_of(submodules: Mapping[str, Submodule], key: str) -> Submodule:
    """Return the innermost submodule above a key. ``submodules`` is by canonical prefix."""
    return next(submodules[prefix] for prefix in reversed(prefixes_of(key)) if prefix in submodules)


def prefixes_of(key: str) -> list[str]:
    """Return the prefixes of a key that could name a module, in order: ``"", "a.", "a.b."``."""
    return ["", *(key[: at + 1] for at, letter in enumerate(str(key)) if letter == ".")]


def own_metadata(module: nn.Module, metadata: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return canonical ``_metadata`` under the keys that this module's ``load_state_dict`` uses."""
    return OrderedDict(
        (each.in_metadata[:-1], metadata[each.canonical[:-1]])
        for each in list_submodules(module)
        if not each.is_wrapper and each.canonical[:-1] in metadata
    )


def has_fsdp1(submodules: list[Submodule]) -> bool:
    """Return whether any of the submodules is a ``FullyShardedDataParallel``."""
    wrappers = filter(operator.attrgetter("is_wrapper"), submodules)
    return any(isinstance(each.module, fsdp1_class()) for each in wrappers)


def inspect_module(module: nn.Module, submodules: list[Submodule] | None = None) -> ModuleInfo:
    """Return a module's ``state_dict()`` with canonical keys and live parameters, and its parts.

    ``submodules`` is the result of ``list_submodules``, if the caller has it.
    """
    if isinstance(module, InspectedModule):
        return module.found
    submodules = submodules or list_submodules(module)
    if has_fsdp1(submodules):  # Checked first, since its state_dict() is a collective.
        raise Refusal("FullyShardedDataParallel (FSDP1) is not supported here. Use fully_shard.")
    state = _live_state(module)
    if not isinstance(state, Mapping):
        return ModuleInfo(state, None, submodules, {})
    own_keys = None
    if any(each.is_wrapper for each in submodules):
        state, own_keys = _without_wrapper_keys(state, submodules)
    parameters: dict[str, torch.Tensor] = {
        key: value
        for key, value in state.items()
        if type(value) is nn.Parameter or isinstance(value, nn.Parameter)  # The latter is slow.
    }
    # A hook or an override may have put a copy or an alias in a parameter's place. They are read
    # only now because state_dict() makes FSDP2 put its sharded parameters back.
    for each in submodules if len(parameters) < len(state) else ():
        for name, parameter in each.module._parameters.items():
            key = each.canonical + name
            if parameter is not None and key not in parameters and key in state:
                parameters[key] = parameter
                if _is_alias(state[key], parameter) and isinstance(state, dict):
                    state[key] = parameter
    return ModuleInfo(state, own_keys, submodules, parameters)


def _is_alias(value: Any, parameter: torch.Tensor) -> bool:
    """Return whether a value is a plain tensor over just the same memory as a parameter."""
    return (
        type(value) is torch.Tensor
        and type(parameter) is nn.Parameter
        and value.layout == parameter.layout == torch.strided
        and (value.dtype, value.device) == (parameter.dtype, parameter.device)
        and not value.is_meta
        and value.is_set_to(parameter)
    )


def _live_state(module: nn.Module) -> Any:
    """Return a module's ``state_dict()``, with ``keep_vars=True`` if its method takes that."""
    method = module.state_dict
    if getattr(method, "__func__", None) is not nn.Module.state_dict:
        # An override that takes **kwargs may not pass them on, which inspect_module() makes up for.
        try:
            inspect.signature(method).bind(keep_vars=True)
        except (TypeError, ValueError):
            return method()
    return method(keep_vars=True)


def find_submodules(root: nn.Module, kinds: Any) -> list[Any]:
    """Return the modules in ``root.modules()`` that are instances of ``kinds``, more quickly."""
    found: list[nn.Module] = [root]
    seen = {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    classes = {cls for cls in set(map(type, found)) if issubclass(cls, kinds)}
    return [module for module in found if type(module) in classes] if classes else []


def list_submodules(root: nn.Module) -> list[Submodule]:
    """Return every submodule, parents first, and as often as ``state_dict()`` visits it."""
    wrappers = [(loaded_class(module, name), child) for module, name, child in _WRAPPERS]
    wrapped_child: dict[type, str | None] = {}
    submodules: list[Submodule] = []

    def classify(module: nn.Module) -> str | None:
        return next((child for cls, child in wrappers if isinstance(module, cls)), None)

    def visit(module: nn.Module, canonical: str, in_keys: str, in_metadata: str) -> None:
        try:
            wrapped = wrapped_child[type(module)]
        except KeyError:
            wrapped = wrapped_child[type(module)] = classify(module)
        fields = module, canonical, in_keys, in_metadata, wrapped is not None
        submodules.append(tuple.__new__(Submodule, fields))  # Faster than its constructor.
        if not (children := module._modules):
            return
        is_plain = wrapped is None and canonical is in_metadata  # No wrapper is above its children.
        for name, child in children.items():
            if child is None:
                continue
            if is_plain:
                prefix = f"{canonical}{name}."
                visit(child, prefix, prefix, prefix)
            elif name != wrapped:
                visit(child, f"{canonical}{name}.", f"{in_keys}{name}.", f"{in_metadata}{name}.")
            else:
                step = "" if name == _UNSEEN_CHILD else f"{name}."
                visit(child, canonical, in_keys + step, f"{in_metadata}{name}.")

    try:
        visit(root, "", "", "")
    except RecursionError:
        raise Refusal("the module is its own submodule. Remove the reference to it.") from None
    # ``visit`` is in a cycle, so it must let go of the list, or only the collector would free that.
    found, submodules = submodules, []
    return found


def _without_wrapper_keys(
    state: Mapping[str, Any], submodules: list[Submodule]
) -> tuple[Any, dict[str, str]]:
    """Return a ``state_dict()`` with canonical keys, and the original key for each of those."""
    prefixes = {each.in_keys: each.canonical for each in submodules}
    result: Any = OrderedDict()
    own_keys = {}
    for key, value in state.items():
        end = key.rfind(".") + 1
        while key[:end] not in prefixes:
            end = key.rfind(".", 0, end - 1) + 1
        canonical = prefixes[key[:end]] + key[end:]
        if canonical in result:
            raise Refusal(
                f"a wrapper and the module in it both have the key {canonical!r}. Rename one."
            )
        result[canonical], own_keys[canonical] = value, key
    metadata = getattr(state, "_metadata", None)
    if metadata is not None:
        result._metadata = OrderedDict(
            (each.canonical[:-1], metadata[each.in_metadata[:-1]])
            for each in submodules
            if not each.is_wrapper and each.in_metadata[:-1] in metadata
        )
    return result, own_keys
