"""Finds the state that modules and wrappers hold outside their ``state_dict()``.

Such a value is called *unlisted*. Its *owner* is a module, or a *helper*: a plain object in a
module's attributes, such as running moments or a schedule. ``tree/extra.py`` decides what a save
does with it.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format import limits
from ckptfast.format.nodes import SCALARS
from ckptfast.markers import PerRank
from ckptfast.records import KeyPath
from ckptfast.tree.dtensors import is_dtensor, local_tensor
from ckptfast.tree.frameworks import deepspeed
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    inspect_module,
    list_submodules,
    loaded_class,
)
from ckptfast.tree.stages import Stages

_CONTAINERS = frozenset((list, tuple, dict, OrderedDict))
_ARRAYS = frozenset((torch.Tensor, np.ndarray))
_MODULE_ATTRIBUTES = tuple(vars(nn.Module()))
_SKIPPED = frozenset(
    (
        *_MODULE_ATTRIBUTES,
        *("_flat_weights", "_flat_weight_refs"),  # An RNN's cache of its own parameters.
        *("_hparams", "_hparams_initial"),  # Lightning's copies of the constructor's arguments.
        *("_device", "_dtype"),  # Lightning's and torchmetrics' notes of the last ``to()``.
    )
)
_METRIC_CACHES = frozenset(
    (
        *("_defaults", "_update_count", "_computed", "_forward_cache", "_cache", "_is_synced"),
        *("_groups", "_groups_checked", "_state_is_copy"),
    )
)
_PROBED_ITEMS = 32
"""How far a container is searched for its first module, so that a vocabulary costs nothing."""


class UnlistedKind(enum.Enum):
    """The ways in which a module can hold a value that its ``state_dict()`` omits."""

    BUFFER = enum.auto()
    """A buffer that was registered with ``persistent=False``. It may be ``None``."""
    ATTRIBUTE = enum.auto()
    """A plain tensor attribute, or any other buffer."""
    PARAMETER = enum.auto()
    """A registered parameter, which a hook or an override drops."""
    UNREGISTERED = enum.auto()
    """A parameter in a plain list or dict, or in a module there."""
    METRIC = enum.auto()
    """A state of a torchmetrics metric."""


class Unlisted(NamedTuple):
    """A value that ``state_dict()`` omits, with the key that it would have there.

    It is ``getattr(owner, name)``, unless it is a bare parameter in a container.
    """

    key: str
    owner: Any
    name: str
    value: Any
    kind: UnlistedKind


def has_nonscalar_attributes(module: nn.Module) -> bool:
    """Return whether a module has attributes of its own other than numbers, strings and ``None``.

    The attributes of ``nn.Module`` end with dicts, so one that was set before them shows too.
    """
    attributes = module.__dict__
    count = len(attributes) - len(_MODULE_ATTRIBUTES)
    return count > 0 and not SCALARS.issuperset(
        map(type, itertools.islice(reversed(attributes.values()), count))
    )


def scan_module(
    info: ModuleInfo, needs_search: Callable[[nn.Module], bool], *, is_partitioned: bool
) -> tuple[list[Unlisted], dict[str, Any]]:
    """Return the values that a module's ``state_dict()`` omits, and their possible owners.

    All parameters and buffers are checked. Attributes are searched only in the submodules for which
    ``needs_search`` is true. The owners, by key prefix, are the objects that were searched and the
    modules with non-persistent buffers. Of a partitioned module, only the buffers are checked.
    """
    state = info.state if isinstance(info.state, Mapping) else {}
    scan = _Scan(info.submodules, {id(None), *map(id, state.values())})
    tables = (each.module._parameters.values() for each in info.submodules)
    lists_all = scan.lists(itertools.chain.from_iterable(tables))
    for each in info.submodules:
        if each.is_wrapper:
            continue
        module = each.module
        if module._buffers:
            scan.add_buffers(module, each.canonical, is_registered=True)
            if module._non_persistent_buffers_set:
                scan.owners[each.canonical] = module
        if not is_partitioned and (
            needs_search(module) or not (lists_all or scan.lists(module._parameters.values()))
        ):
            scan.search(module, each.canonical, UnlistedKind.PARAMETER)
    return [each for each in scan.found if each.key not in state], scan.owners


def find_unlisted(
    info: ModuleInfo, *, is_partitioned: bool
) -> tuple[list[Unlisted], dict[str, Any]]:
    """Return the values that a module's ``state_dict()`` omits, and all objects that may own such.

    Those objects, by key prefix, are every submodule and the helper objects in their attributes.
    """
    items, owners = scan_module(info, has_nonscalar_attributes, is_partitioned=is_partitioned)
    modules = () if is_partitioned else info.submodules
    return items, {each.canonical: each.module for each in modules if not each.is_wrapper} | owners


def own_attributes(owner: Any) -> dict[str, Any]:
    """Return an object's attributes, without those of ``nn.Module`` and the frameworks' caches."""
    attributes, skipped = vars(owner), _SKIPPED
    if is_metric(owner.__class__):
        skipped = skipped.union(_METRIC_CACHES, attributes.get("_defaults", ()))
    return {name: value for name, value in attributes.items() if name not in skipped}


@functools.lru_cache(maxsize=256)
def is_metric(cls: type) -> bool:
    """Return whether a class is a metric of torchmetrics, or a collection of them."""
    return any(each.__module__.startswith("torchmetrics.") for each in cls.__mro__)


def is_data_tensor(value: Any) -> bool:
    """Return whether a value is a plain tensor or a reduced ``DTensor``, and no parameter."""
    return type(value) is torch.Tensor or (
        issubclass(type(value), torch.Tensor)
        and is_dtensor(value)
        and not isinstance(value, nn.Parameter)
        and type(local_tensor(value)) is torch.Tensor
        and not any(placement.is_partial() for placement in value.placements)
    )


def is_helper(value: Any) -> bool:
    """Return whether a value is a plain object with tensors or arrays, such as running moments."""
    cls: type = type(value)
    if not is_plain_class(cls):
        return False
    values = getattr(value, "__dict__", {}).values()
    if _is_of_adalora(cls) or not _ARRAYS.isdisjoint(map(type, values)):
        return True
    return may_become_helper(cls) and any(
        type(item) in _ARRAYS
        for each in values
        if type(each) in _CONTAINERS
        for _, item in _find_instances(each, (), tuple(_ARRAYS), 2)
    )


@functools.lru_cache(maxsize=256)
def may_become_helper(cls: type) -> bool:
    """Return whether to watch the objects of a class for changes that training makes.

    A configuration is not watched, since each layer may refer to it, and it has many attributes.
    """
    is_config = cls.__name__.endswith(("Config", "Args", "Arguments", "Namespace"))
    return is_plain_class(cls) and bool(cls.__dictoffset__) and not is_config


def _is_of_adalora(cls: type) -> bool:
    """Return whether a class is of PEFT's AdaLoRA, which keeps its final ranks in its config."""
    return cls.__module__.startswith("peft.tuners.adalora.")


@functools.lru_cache(maxsize=256)
def is_plain_class(cls: type) -> bool:
    """Return whether a class can be that of a helper: no container, proxy or stateful object."""
    return (
        hasattr(cls, "__weakref__")
        and not any(hasattr(cls, name) for name in ("state_dict", "__len__", "__getattr__"))
        and not (issubclass(cls, type) or cls.__module__.startswith("torch."))
    )


class _Scan:
    """Collects the unlisted values of one module. ``listed`` has the ids of its state's values."""

    def __init__(self, submodules: list[Submodule], listed: set[int]) -> None:
        self._submodules, self._listed = submodules, listed
        self.found: list[Unlisted] = []
        self.owners: dict[str, Any] = {}

    @functools.cached_property
    def _seen_modules(self) -> set[int]:
        return {id(each.module) for each in self._submodules}

    def lists(self, values: Iterable[Any]) -> bool:
        """Return whether the module's ``state_dict()`` has all of these very objects."""
        return self._listed.issuperset(map(id, values))

    def _add(self, prefix: str, owner: Any, name: str, value: Any, kind: UnlistedKind) -> None:
        self.found.append(Unlisted(prefix + name, owner, name, value, kind))

    def add_buffers(self, module: nn.Module, prefix: str, *, is_registered: bool) -> None:
        """Add a module's unlisted buffers. It is not registered if a plain container holds it."""
        for name, value in module._buffers.items():
            is_omitted = is_registered and name in module._non_persistent_buffers_set
            if id(value) not in self._listed or (is_omitted and value is None):
                kind = UnlistedKind.BUFFER if is_omitted else UnlistedKind.ATTRIBUTE
                self._add(prefix, module, name, value, kind)

    def search(self, owner: Any, prefix: str, parameter_kind: UnlistedKind) -> None:
        """Add the unlisted parameters, metric states and tensor attributes of a module or helper.

        The search goes on into a module's plain containers, and objects that are or may be helpers.
        """
        self.owners[prefix] = owner
        attributes, is_module = own_attributes(owner), isinstance(owner, nn.Module)
        for name, value in owner._parameters.items() if is_module else ():
            if id(value) not in self._listed:
                self._add(prefix, owner, name, value, parameter_kind)
        if isinstance(owner, loaded_class("torchmetrics", "Metric")):
            for name in (*owner._defaults, "_update_count"):
                self._add(prefix, owner, name, getattr(owner, name), UnlistedKind.METRIC)
        for name, value in attributes.items():
            if is_data_tensor(value) and id(value) not in self._listed:
                self._add(prefix, owner, name, value, UnlistedKind.ATTRIBUTE)
        for name, value in attributes.items():
            cls: type = type(value)
            if cls in SCALARS or not (is_module or _is_of_adalora(cls)):
                continue
            if cls in _CONTAINERS:
                self._search_container(owner, prefix + name, value)
            elif may_become_helper(cls) or is_helper(value):
                self.search(value, f"{prefix}{name}.", parameter_kind)

    def _search_container(self, owner: nn.Module, key: str, container: Any) -> None:
        """Add the parameters and modules that only a plain list, tuple or dict of a module has."""
        for path, item in _find_instances(container, (key,), (nn.Module, nn.Parameter), 3):
            name = ".".join(map(str, path))
            if isinstance(item, nn.Parameter):
                if id(item) not in self._listed:
                    self._add("", owner, name, item, UnlistedKind.UNREGISTERED)
            # A module that contains the owner is a reference back to a parent.
            elif id(item) not in self._seen_modules and all(m is not owner for m in item.modules()):
                self._seen_modules.update(map(id, item.modules()))
                for module, prefix, *_ in list_submodules(item):
                    self.add_buffers(module, f"{name}.{prefix}", is_registered=False)
                    self.search(module, f"{name}.{prefix}", UnlistedKind.UNREGISTERED)


def _find_instances(
    value: Any, path: KeyPath, kinds: Any, depth: int
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each instance of ``kinds`` in nested lists, tuples and dicts."""
    if type(value) not in _CONTAINERS:
        if type(value) not in SCALARS and isinstance(value, kinds):
            yield path, value
    elif depth:
        has_any = False
        for count, (key, item) in enumerate(_items(value)):
            if count == _PROBED_ITEMS and not has_any:
                return
            for found in (
                ()
                if type(item) in SCALARS
                else _find_instances(item, (*path, key), kinds, depth - 1)
            ):
                has_any = True
                yield found


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Return an iterator over a mapping's keys and values, or a sequence's positions and items."""
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def wrapped_objects(wrapper: Any, path: KeyPath, depth: int = 3) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of each module and optimizer in an object's attributes.

    The search goes on into attributes that have a ``state_dict()``, such as nested wrappers.
    """
    attributes = getattr(wrapper, "__dict__", {})
    for name, value in attributes.items() if depth else ():
        if type(value) in SCALARS or name in ("state", "param_groups", "defaults"):
            continue
        for here, item in _find_instances(value, (*path, name), object, 1):
            if deepspeed.is_engine(item):
                continue  # It is saved by its parts, which are all that a resume needs of it.
            if isinstance(item, nn.Module | Optimizer):
                yield here, item
            if not isinstance(item, nn.Module | torch.Tensor) and is_stateful(item):
                yield from wrapped_objects(item, here, depth - 1)


def inspect_registered(module: nn.Module) -> ModuleInfo:
    """Describe a module by its parameters and persistent buffers, and call no ``state_dict()``."""
    submodules: list[Submodule] = list_submodules(module)
    state = {
        each.canonical + name: value
        for each in submodules
        for name, value in (*each.module._parameters.items(), *each.module._buffers.items())
        if value is not None and name not in each.module._non_persistent_buffers_set
    }
    parameters: dict[str, torch.Tensor] = {
        key: value for key, value in state.items() if isinstance(value, nn.Parameter)
    }
    return ModuleInfo(state, None, submodules, parameters)


def values_at(
    root: Any,
    paths: Collection[KeyPath],
    inspect: Callable[[nn.Module], ModuleInfo] = inspect_module,
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and live value of all that is at or under ``paths`` in a state.

    A module is taken apart into its tensors, with ``inspect``. An optimizer comes whole, and so
    does any other object with a ``state_dict()`` that is at or under one of the paths.
    """
    above = {path[:length] for path in paths for length in range(len(path))}
    adapters = Adapters()
    pending: list[tuple[Any, KeyPath, bool, tuple[int, ...]]] = [(root, (), () in paths, ())]
    while pending:
        value, path, is_inside, ancestors = pending.pop()
        value = value.value if isinstance(value, PerRank) else value
        if isinstance(value, Stages):
            pending += ((each, path, is_inside, ancestors) for each in reversed(value))
            continue
        content = adapters.adapt(value) if isinstance(value, nn.Module) else value
        if isinstance(content, nn.Module):
            content = inspect(content).state
        elif not (is_inside or isinstance(content, Optimizer)) and is_stateful(content):
            content = content.state_dict()
        if not isinstance(content, Mapping | list | tuple):
            yield path, value
        elif id(value) not in ancestors and len(ancestors) < limits.NESTING:
            for key, item in reversed(list(_items(content))):
                here = (*path, key)
                if type(item) not in SCALARS if is_inside else here in paths or here in above:
                    pending.append(
                        (item, here, is_inside or here in paths, (*ancestors, id(value)))
                    )
