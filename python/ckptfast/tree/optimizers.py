"""Converts an optimizer's state between torch's parameter numbers and parameter names."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from ckptfast.format.walk import parameter_numbers
from ckptfast.records import KeyPath, key_name
from ckptfast.tree.modules import loaded_class
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.stages import check_same


class ParameterNames:
    """Collects the names of a state's parameters, by ``id``. A tied one has its first key."""

    def __init__(self) -> None:
        self.by_id: dict[int, str] = {}
        self._taken: dict[str, torch.Tensor] = {}

    def add(self, path: KeyPath, stages: Iterable[Mapping[str, torch.Tensor]]) -> None:
        """Name the parameters of the module at ``path``, unless they have names already.

        They are given by stage, and the copies that several stages have of one share its name.
        """
        lead = f"{key_name(path)}/" if path else ""
        own: dict[str, torch.Tensor] = {}
        for key, parameter in chain.from_iterable(each.items() for each in stages):
            name = f"{lead}{key}"  # Keys that hold "/" can spell one name in two ways.
            if id(parameter) not in self.by_id and name not in self._taken:
                self.by_id[id(parameter)] = name
                own[name] = parameter
        self._taken |= own


_outers: WeakKeyDictionary[Any, dict[str, ref[Any] | None]] = WeakKeyDictionary()


def instances_of(cls: Any) -> list[Any]:
    """Return all live instances of a class and its subclasses. This searches the whole heap."""
    family = [cls]
    for member in family:
        family += member.__subclasses__()
    return [each for each in gc.get_referrers(*family) if issubclass(type(each), cls)]


def wrapper_around(
    inner: torch.optim.Optimizer, cls: Any, attribute: str, known: Iterable[Any] = ()
) -> Any:
    """Return the instance of ``cls`` whose ``attribute`` is the optimizer ``inner``, or ``None``.

    ``inner`` has no reference to its wrapper. So unless that is among ``known``, the garbage
    collector is asked, once for each optimizer.
    """
    if not cls:
        return None

    def find(candidates: Iterable[Any]) -> Any:
        outers = (each for each in candidates if issubclass(type(each), cls))
        return next((each for each in outers if getattr(each, attribute, None) is inner), None)

    if (outer := find(known)) is not None:
        return outer
    found = _outers.setdefault(inner, {})
    if attribute not in found:
        outer = find(instances_of(cls))
        found[attribute] = None if outer is None else ref(outer)
    return None if (reference := found[attribute]) is None else reference()


def find_zero_wrapper(inner: torch.optim.Optimizer, known: Iterable[Any] = ()) -> Any:
    """Return the ``ZeroRedundancyOptimizer`` that wraps this optimizer, or ``None``."""
    zero = loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    return wrapper_around(inner, zero, "optim", known)


def copy_settings(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    """Copy each group's hyperparameters to the corresponding group of another optimizer."""
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update(settings_of(theirs))


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters of a parameter group, without its lists of parameters."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def chooses_class_by_shard(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a moment may be quantized on one rank and not on another, as in torchao."""
    return hasattr(optimizer, "_subclass_zeros")


def _parameter_lists(state: Any) -> list[list[Any]] | None:
    """Return ``params`` of each group in a ``state_dict()``, or ``None`` for another layout."""
    groups = state.get("param_groups") if type(state) is dict else None
    if type(groups) is not list or not all(type(group) is dict for group in groups):
        return None
    lists = [group.get("params") for group in groups]
    return lists if all(map(_is_parameter_list, lists)) else None


def _is_parameter_list(value: Any) -> bool:
    return type(value) is list and {str, int}.issuperset(map(type, value))


def by_name(
    optimizer: torch.optim.Optimizer, state: Any, names: Mapping[int, str]
) -> dict[str, Any] | None:
    """Return an optimizer's ``state_dict()`` with the parameters' names in place of their numbers.

    ``names`` is by parameter ``id``. Return ``None`` if the state does not have torch's layout.
    """
    lists = _parameter_lists(state)
    live = [group["params"] for group in optimizer.param_groups]
    if (
        lists is None
        or type(state.get("state")) is not dict
        or list(map(len, lists)) != list(map(len, live))
        or any(type(number) is not int for numbers in lists for number in numbers)
    ):
        return None
    renamed = {
        number: names.get(id(parameter), number)
        for numbers, parameters in zip(lists, live, strict=True)
        for number, parameter in zip(numbers, parameters, strict=True)
    }
    return _rekeyed(state, renamed)


def check_named(state: Any) -> None:
    """Raise unless a result of ``by_name`` has no numbers, which differ from stage to stage."""
    if state is None or any(int in map(type, group["params"]) for group in state["param_groups"]):
        raise Refusal(
            "the optimizers of several stages are joined by their parameters' names, and some "
            "have none. Put the modules that hold all their parameters into the same state, and "
            "use optimizers whose state_dict() has torch's layout. Or save a plain list of them, "
            "which restores only into the same stages."
        )


def by_number(state: Any, lists: Any = None) -> Any:
    """Return a saved optimizer state with torch's numbers in place of the parameters' names.

    ``lists`` are the parameters of each group, for a state whose groups were not selected.
    """
    if lists is None:
        lists = _parameter_lists(state) or []
    elif type(lists) is not list or not all(map(_is_parameter_list, lists)):
        raise ValueError("its groups are not lists of parameters")
    if type(state) is not dict or all(type(name) is int for names in lists for name in names):
        return state
    return _rekeyed(state, parameter_numbers(lists))


def _rekeyed(state: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    """Return an optimizer's ``state_dict()`` with its parameter keys mapped by ``new``."""

    def group(old: Any) -> Any:
        if type(old) is dict and _is_parameter_list(old.get("params")):
            return {**old, "params": [new.get(name, name) for name in old["params"]]}
        return old

    result = dict(state)
    if type(entries := state.get("state")) is dict:
        result["state"] = {new.get(name, name): entry for name, entry in entries.items()}
        if len(result["state"]) != len(entries):
            if not set(new.values()).isdisjoint(entries.keys() - new.keys()):
                raise ValueError(
                    "the optimizer has state for a parameter that is in none of its groups"
                )
            for name in entries.keys() & new.keys():  # Several stages have a copy of a parameter.
                check_same(result["state"][new[name]], entries[name], ("state", new[name]))
    if type(groups := state.get("param_groups")) is list:
        result["param_groups"] = list(map(group, groups))
    elif type(groups) is dict:
        result["param_groups"] = {position: group(old) for position, old in groups.items()}
    return result
