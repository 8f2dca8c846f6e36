"""Finds the state that modules and wrappers hold outside their ``state_dict()``."""

from __future__ import annotations

import enum
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ckptfast.format import limits
from ckptfast.markers import PerRank
from ckptfast.records import KeyPath
from ckptfast.tree.frameworks.adapters import Adapters
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import (
    ModuleInfo,
    Submodule,
    inspect_module,
    list_submodules,
    loaded_class,
)

_CONTAINERS = frozenset((list, tuple, dict, OrderedDict))
_SCALARS = frozenset((int, float, str, bool, type(None)))
_ARRAYS = frozenset((torch.Tensor, np.ndarray))
_WEIGHTS = nn.Module, nn.Parameter
STANDARD = tuple(vars(nn.Module()))
_SKIPPED = frozenset(
    (
        *STANDARD,
        *("_flat_weights", "_flat_weight_refs"),  # An RNN's cache of its own parameters.
        *("_hparams", "_hparams_initial"),  # Lightning's copies of the constructor's arguments.
    )
)
_METRIC_CACHES = frozenset(
    (
        *("_defaults", "_update_count", "_computed", "_forward_cache", "_cache", "_is_synced"),
        *("_device", "_dtype", "_groups", "_groups_checked", "_state_is_copy"),
    )
)
_PROBED_ITEMS = 32
"""How far a container is searched for its first module, so that a vocabulary costs nothing."""


class UnlistedKind(enum.Enum):
    """How a module holds a value that its ``state_dict()`` omits."""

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
    """A value that is ``getattr(owner, name)``, unless it is a bare parameter in a container."""

    key: str
    owner: Any
    name: str
    value: Any
    kind: UnlistedKind


def unlisted_in(
    found: ModuleInfo,
    searches: Callable[[nn.Module], bool] | None = None,
    *,
    is_partitioned: bool = False,
) -> tuple[list[Unlisted], dict[str, Any]]:
    """List the tensors that a module's state omits, and the objects searched, by key prefix.

    ``searches`` says which submodules may have more than their buffers. Of a partitioned module,
    only the buffers are listed.
    """
    state = found.state if isinstance(found.state, Mapping) else {}
    finder = _Finder(found.submodules, {id(None), *map(id, state.values())})
    # Most modules list all their parameters, and have neither buffers nor containers.
    tables = [place.module._parameters.values() for place in found.submodules]
    lists_all = finder.listed.issuperset(map(id, itertools.chain.from_iterable(tables)))
    searches = searches or _may_hold_more
    result: list[Unlisted] = []
    for module, lead, _, _, is_wrapper in found.submodules:
        if module._buffers and not is_wrapper:
            result += finder.buffers(module, lead, is_registered=True)
            if module._non_persistent_buffers_set:
                finder.owners[lead] = module
        if not (is_wrapper or is_partitioned) and (not lists_all or searches(module)):
            result += finder.others(module, lead, UnlistedKind.PARAMETER)
    return [each for each in result if each.key not in state], finder.owners


def find_unlisted(
    found: ModuleInfo, *, is_partitioned: bool
) -> tuple[list[Unlisted], dict[str, Any]]:
    """Return the same as ``unlisted_in``, with every submodule among the objects."""
    items, owners = unlisted_in(found, is_partitioned=is_partitioned)
    places = () if is_partitioned else found.submodules
    return items, {each.canonical: each.module for each in places if not each.is_wrapper} | owners


def attributes_of(owner: Any, *, tensors: bool = False) -> list[tuple[str, Any]]:
    """List an object's own attributes that are single tensors, or else those that are not."""
    if tensors and torch.Tensor not in map(type, vars(owner).values()):
        return []
    skipped = _SKIPPED
    if is_metric(owner.__class__):
        skipped = skipped.union(_METRIC_CACHES, vars(owner).get("_defaults", ()))
    return [
        (name, value)
        for name, value in vars(owner).items()
        if name not in skipped and (type(value) is torch.Tensor) == tensors
    ]


@functools.lru_cache(maxsize=256)
def is_metric(cls: type) -> bool:
    """Return whether a class is a metric of torchmetrics, or a collection of them."""
    return any(each.__module__.startswith("torchmetrics.") for each in cls.__mro__)


def is_helper(value: Any) -> bool:
    """Return whether a value is a plain object with tensors or arrays, such as running moments."""
    cls: type = type(value)
    return _is_plain_class(cls) and not _ARRAYS.isdisjoint(
        map(type, getattr(value, "__dict__", {}).values())
    )


@functools.lru_cache(maxsize=256)
def _is_plain_class(cls: type) -> bool:
    return (
        hasattr(cls, "__weakref__")
        and not any(hasattr(cls, name) for name in ("state_dict", "__len__", "__getattr__"))
        and not (issubclass(cls, type) or cls.__module__.startswith("torch."))
    )


class _Finder:
    """Looks into single modules. ``listed`` has the ``id`` of each value in the state."""

    def __init__(self, places: list[Submodule], listed: set[int]) -> None:
        self._places, self.listed = places, listed
        self.owners: dict[str, Any] = {}

    @functools.cached_property
    def _seen(self) -> set[int]:
        return {id(place.module) for place in self._places}

    def buffers(self, module: nn.Module, lead: str, *, is_registered: bool) -> Iterator[Unlisted]:
        for name, value in module._buffers.items():
            is_omitted = is_registered and name in module._non_persistent_buffers_set
            if id(value) not in self.listed or (is_omitted and value is None):
                holding = UnlistedKind.BUFFER if is_omitted else UnlistedKind.ATTRIBUTE
                yield Unlisted(lead + name, module, name, value, holding)

    def others(self, module: Any, lead: str, of_parameters: UnlistedKind) -> Iterator[Unlisted]:
        """Yield a module's parameters, attributes, and the contents of its plain containers."""
        self.owners[lead] = module
        for name, value in module._parameters.items() if isinstance(module, nn.Module) else ():
            if id(value) not in self.listed:
                yield Unlisted(lead + name, module, name, value, of_parameters)
        if isinstance(module, loaded_class("torchmetrics", "Metric")):
            for name in (*module._defaults, "_update_count"):
                yield Unlisted(
                    lead + name, module, name, getattr(module, name), UnlistedKind.METRIC
                )
        for name, value in attributes_of(module, tensors=True):
            if id(value) not in self.listed:
                yield Unlisted(lead + name, module, name, value, UnlistedKind.ATTRIBUTE)
        for name, value in attributes_of(module) if isinstance(module, nn.Module) else ():
            if type(value) in _CONTAINERS:
                yield from self._contents(module, lead + name, value)
            elif type(value) not in _SCALARS and is_helper(value):
                yield from self.others(value, f"{lead}{name}.", of_parameters)

    def _contents(self, owner: Any, key: str, container: Any) -> Iterator[Unlisted]:
        for path, item in _search(container, (key,), _WEIGHTS, 3):
            name = ".".join(map(str, path))
            if isinstance(item, nn.Parameter):
                if id(item) not in self.listed:
                    yield Unlisted(name, owner, name, item, UnlistedKind.UNREGISTERED)
            # A module that contains the owner is a reference back to a parent.
            elif id(item) not in self._seen and all(m is not owner for m in item.modules()):
                self._seen.update(map(id, item.modules()))
                for module, lead, *_ in list_submodules(item):
                    yield from self.buffers(module, f"{name}.{lead}", is_registered=False)
                    yield from self.others(module, f"{name}.{lead}", UnlistedKind.UNREGISTERED)


def _may_hold_more(module: nn.Module) -> bool:
    """Return whether a module has more than numbers and strings among its own attributes.

    The standard attributes end with dicts, so any that were set before them show here too.
    """
    later = itertools.islice(module.__dict__.values(), len(STANDARD), None)
    return not _SCALARS.issuperset(map(type, later))


def _search(value: Any, path: KeyPath, kinds: Any, depth: int) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the instances of ``kinds`` in nested lists, tuples and dicts."""
    if type(value) not in _CONTAINERS:
        if type(value) not in _SCALARS and isinstance(value, kinds):
            yield path, value
    elif depth:
        has_any = False
        for count, (key, item) in enumerate(_items(value)):
            if count == _PROBED_ITEMS and not has_any:
                return
            for found in (
                () if type(item) in _SCALARS else _search(item, (*path, key), kinds, depth - 1)
            ):
                has_any = True
                yield found


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def wrapped_objects(wrapper: Any, path: KeyPath, depth: int = 3) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the modules and optimizers in an object's attributes, and in wrappers there."""
    attributes = getattr(wrapper, "__dict__", {})
    for name, value in attributes.items() if depth else ():
        if type(value) in _SCALARS or name in ("state", "param_groups", "defaults"):
            continue
        for here, item in _search(value, (*path, name), object, 1):
            if isinstance(item, loaded_class("deepspeed.runtime.engine", "DeepSpeedEngine")):
                continue  # It is saved by its parts, and its other attributes are its own affair.
            if isinstance(item, nn.Module | Optimizer):
                yield here, item
            if not isinstance(item, nn.Module | torch.Tensor) and is_stateful(item):
                yield from wrapped_objects(item, here, depth - 1)


def inspect_registered(module: nn.Module) -> ModuleInfo:
    """ModuleInfo a module as if its ``state_dict()`` were the usual one, without calling that."""
    places: list[Submodule] = list_submodules(module)
    state = {
        place.canonical + name: value
        for place in places
        for name, value in (*place.module._parameters.items(), *place.module._buffers.items())
        if value is not None and name not in place.module._non_persistent_buffers_set
    }
    parameters: dict[str, torch.Tensor] = {
        key: value for key, value in state.items() if isinstance(value, nn.Parameter)
    }
    return ModuleInfo(state, None, places, parameters)


def values_at(
    root: Any,
    paths: Collection[KeyPath],
    survey_of: Callable[[nn.Module], ModuleInfo] = inspect_module,
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the live values at or under some key paths, down to each tensor of a module.

    An optimizer comes whole, and so does any other object that is itself at one of the paths.
    """
    above = {path[:length] for path in paths for length in range(len(path))}
    adapters = Adapters()
    pending: list[tuple[Any, KeyPath, bool, tuple[int, ...]]] = [(root, (), () in paths, ())]
    while pending:
        value, path, is_inside, ancestors = pending.pop()
        value = value.value if isinstance(value, PerRank) else value
        content = adapters.adapt(value) if isinstance(value, nn.Module) else value
        if isinstance(content, nn.Module):
            content = survey_of(content).state
        elif not (is_inside or isinstance(content, Optimizer)) and is_stateful(content):
            content = content.state_dict()
        if not isinstance(content, Mapping | list | tuple):
            yield path, value
        elif id(value) not in ancestors and len(ancestors) < limits.NESTING:
            for key, item in reversed(list(_items(content))):
                here = (*path, key)
                if type(item) not in _SCALARS if is_inside else here in paths or here in above:
                    pending.append(
                        (item, here, is_inside or here in paths, (*ancestors, id(value)))
                    )
