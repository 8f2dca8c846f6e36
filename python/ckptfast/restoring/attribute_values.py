"""Rebuilds a changed attribute from the form in which ``tree/attribute_values.py`` stored it.

Classes and functions come from the live objects or are trusted, and never from the checkpoint.
"""

from __future__ import annotations

import collections
import itertools
import json
import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributions import Distribution

from ckptfast.format.schema import MalformedError
from ckptfast.restoring import containers
from ckptfast.tree import instances, registry
from ckptfast.tree.attribute_values import (
    ABSENT,
    COUNT,
    DELETED,
    ITERATOR,
    ITERATORS,
    is_made_of_attributes,
    leaves_of,
    unnamed_factory,
)

CREATE_IT = "Give the attribute such a value before you resume"
_CONTAINERS = dict, SimpleNamespace
_REGISTER = f"{CREATE_IT}, or call ckptfast.register with its class"


class CannotRebuild(Exception):
    """An attribute's saved value cannot be made here. The arguments are the cause and a remedy."""


def is_recipe(text: str) -> bool:
    """Return whether an entry of the part ``initial`` says that a value is stored as a recipe."""
    return text in (DELETED, COUNT, ITERATOR) or text.startswith("[")


class Rebuilder:
    """Makes the values of one module's attributes. ``owners`` has its helpers by key prefix."""

    def __init__(self, owners: dict[str, Any], weight: torch.Tensor | None) -> None:
        self._owners, self._weight = owners, weight
        self._made: dict[str, Any] = {}

    def value(self, text: str, saved: Any, live: Any) -> Any:
        """Return the value for an attribute, or ``ABSENT``. It changes no live object.

        For an iterator, it returns the number of items that ``advance`` must skip.
        """
        if text == DELETED:
            return ABSENT
        if text == COUNT:
            if type(saved) is not list or len(saved) > 2 or {*map(type, saved)} - {int, float}:
                raise MalformedError("it has a malformed record of a counter")
            return itertools.count(*saved)
        if text == ITERATOR:
            left = operator.length_hint(live) if type(live) in ITERATORS else -1
            if type(saved) is not int or not 0 <= saved <= left:
                why = "it is an iterator, and this job has none that can reach the saved position"
                raise CannotRebuild(why, "Keep the items and an index in the attribute's place")
            return left - saved
        if stand_in := next((x for x in leaves_of(saved) if type(x) in instances.STAND_INS), None):
            raise _unknown_class(instances.saved_name(stand_in))
        if is_recipe(text):
            return self._object(text, saved, live)
        _adopt_factories(saved, live)
        if type(saved) is torch.device and self._weight is not None:  # GPUs differ between jobs.
            is_gone = saved.type == "cuda" and not torch.cuda.is_available()
            if is_gone or saved.type == self._weight.device.type != "cpu":
                return self._weight.device
        return saved

    def _object(self, text: str, parts: Any, live: Any) -> Any:
        """Return a helper that training has made, with the live one's attributes where needed."""
        try:
            name, others, key, is_new = json.loads(text)
        except (ValueError, RecursionError):
            name = others = key = is_new = None
        if (type(name), type(others), type(key), type(parts)) != (str, list, str, dict) or any(
            type(each) is not str for each in (*others, *parts)
        ):
            raise MalformedError("it has a malformed record of a helper object")
        if not is_new and f"{key}." in self._owners:
            return self._owners[f"{key}."]
        if key not in self._made:
            cls = self._class_named(name, live)
            old = {} if type(live) is not cls else live if cls is dict else vars(live)
            if lacking := [each for each in others if each not in old]:
                why = f"training made a {name[:200]}, whose {lacking[0][:80]!r} cannot be stored"
                raise CannotRebuild(why, CREATE_IT)
            _adopt_factories(parts, old)
            items = {each: old[each] for each in old if each in others or each in parts} | parts
            if cls in _CONTAINERS:
                self._made[key] = cls(**items)
            else:
                vars(self._made.setdefault(key, object.__new__(cls))).update(items)
        return self._made[key]

    def _class_named(self, name: str, live: Any) -> Any:
        """Return the class with a saved name, or raise ``CannotRebuild``.

        It must be that of an object that the module holds, or be registered, or be a distribution.
        """
        known = {registry.name_for(cls): cls for cls in map(type, (*self._owners.values(), live))}
        cls: Any = known.get(name) or registry.trusted(name)
        if cls is None and name.startswith("torch.distributions."):
            cls = instances.imported_class(name)
            cls = cls if cls is not None and issubclass(cls, Distribution) else None
        if cls in _CONTAINERS or (isinstance(cls, type) and is_made_of_attributes(cls)):
            return cls
        raise _unknown_class(name)


def advance(iterator: Any, count: int) -> None:
    """Skip the next items of an iterator."""
    collections.deque(itertools.islice(iterator, count), maxlen=0)


def _unknown_class(name: str) -> CannotRebuild:
    why = f"training gave it a {name[:200]}, and a checkpoint imports no class"
    return CannotRebuild(why, _REGISTER)


def _adopt_factories(saved: Any, live: Any) -> None:
    """Give each saved ``defaultdict`` whose factory is unknown that of its live counterpart."""
    factory = live.default_factory if isinstance(live, collections.defaultdict) else None
    if _lacks_factory(saved):
        if factory is None:
            why = "it has a defaultdict whose default_factory cannot be stored"
            raise CannotRebuild(why, "Create that defaultdict before you resume")
        saved.default_factory = factory
    if containers.contains(saved, _lacks_factory):
        old = containers.items_of(live) or {}
        for label, (_, item) in (containers.items_of(saved) or {}).items():
            if containers.contains(item, _lacks_factory):
                _adopt_factories(item, old[label][1] if label in old else factory and factory())


def _lacks_factory(value: Any) -> bool:
    return type(value) is collections.defaultdict and (
        value.default_factory is unnamed_factory
        or isinstance(value.default_factory, registry.UnresolvedName)
    )
