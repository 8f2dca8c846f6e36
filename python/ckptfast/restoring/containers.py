"""Looks into live dicts, sequences and dataclasses, and writes restored values back into them."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import enum
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from ckptfast.format import limits
from ckptfast.format.walk import SCALARS, path_keys
from ckptfast.markers import PerRank, Sharded
from ckptfast.tree import instances, rng, subclasses
from ckptfast.tree.dtensors import local_parts, local_tensor
from ckptfast.tree.index import same_bits
from ckptfast.tree.leaves import are_flat_dicts, is_stateful, shared_items, shared_lists
from ckptfast.tree.registry import name_for, registration_of

SEQUENCES = list, tuple, deque
Refilled = dict[int, tuple[Any, Any]]
"""Each live container that has been refilled and its saved one, by the ``id`` of either."""
_PLAIN = frozenset((dict, *SEQUENCES, *instances.STAND_INS))
_NAMESPACES = argparse.Namespace, types.SimpleNamespace
_FEW_ROWS = 64
_scanned: ContextVar[dict[int, tuple[Any, bool]] | None] = ContextVar("scanned", default=None)


def has_custom_coding(cls: type) -> bool:
    """Return whether a class has a registered ``decode``, so that its objects are replaced."""
    registration = registration_of(cls)
    return registration is not None and registration.custom


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Return the items of a dict, namespace, named tuple or dataclass, or else ``None``."""
    if type(value) in SCALARS or has_custom_coding(type(value)):
        return None
    if isinstance(value, dict):
        return value
    if isinstance(value, _NAMESPACES):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | PerRank):
        names = [field.name for field in dataclasses.fields(value)]
        names += [name for name in getattr(value, "__dict__", ()) if not name.startswith("__")]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def items_of(value: Any) -> dict[str | int, tuple[Any, Any]] | None:
    """Return a container's ``(key, value)`` pairs by the key's form in paths, or else ``None``."""
    fields = fields_of(value)
    if fields is not None:
        return dict(zip(path_keys(fields), fields.items(), strict=True))
    if isinstance(value, SEQUENCES) and not has_custom_coding(type(value)):
        return {position: (position, item) for position, item in enumerate(value)}
    return None


@contextmanager
def caching_log_checks() -> Iterator[None]:
    """Make ``is_metrics_log`` scan each sequence only once within the block."""
    token = _scanned.set({})
    try:
        yield
    finally:
        _scanned.reset(token)


def is_metrics_log(value: Any) -> bool:
    """Return whether a value is a long sequence of dicts of numbers, strings and lists of them.

    Such a list, like a trainer's log history, is never walked row by row in Python.
    """
    if type(value) not in SEQUENCES or len(value) <= _FEW_ROWS or type(value[0]) is not dict:
        return False
    if (known := _scanned.get()) is None:
        known = {}
    if id(value) not in known:
        known[id(value)] = value, are_flat_dicts(value)
    return known[id(value)][1]


def contains(value: Any, test: Callable[[Any], bool], room: int = limits.NESTING) -> bool:
    """Return whether a value, or anything nested in it, passes a test.

    The test must be one that no number, string, list or dict passes. Nesting deeper than ``room``,
    as in a container that holds itself, counts as passing.
    """
    if type(value) in SCALARS:
        return False
    if not room or test(value):
        return True
    if is_metrics_log(value):
        return False
    fields = fields_of(value)
    if fields is not None:
        value = fields.values()
    elif not isinstance(value, SEQUENCES):
        return False
    return any(contains(item, test, room - 1) for item in value)


def collect_classes(value: Any, found: dict[str, type], room: int = 8) -> None:
    """Add to ``found`` the dataclasses, enums, named tuples and tensor subclasses in a value.

    A restore may rebuild these without ``register``, since the target uses them.
    """
    cls = type(value)
    if cls in SCALARS or cls is torch.Tensor or not room or is_metrics_log(value):
        return
    below: Iterable[Any] = ()
    if isinstance(value, torch.Tensor):
        if subclasses.is_flattenable(value := local_tensor(value)):
            parts = subclasses.live_parts(value)
            found.setdefault(parts.name, type(value))
            below = parts.context, parts.inner
    elif isinstance(value, dict):
        below = *value, *value.values()
    elif isinstance(value, (*SEQUENCES, set, frozenset)):
        below = value
    elif (fields := fields_of(value)) is not None:
        below = fields.values()
    if cls not in _PLAIN and (isinstance(value, enum.Enum) or instances.kind_of(cls)):
        found.setdefault(name_for(cls), cls)
    for item in below:
        if type(item) not in SCALARS:
            collect_classes(item, found, room - 1)


def is_irreplaceable(value: Any) -> bool:
    """Return whether other code refers to a value, so that a restore must keep that very object.

    Parameters, tensor subclasses, generators and objects with ``state_dict()`` are such values.
    """
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter) or type(value) is not torch.Tensor
    if isinstance(value, PerRank):
        return contains(value.value, is_irreplaceable)
    return isinstance(value, Sharded | torch.Generator) or (
        is_stateful(value) and not has_custom_coding(type(value))
    )


def is_restored_in_place(value: Any) -> bool:
    """Return whether a value is a tensor, array, generator or stateful object, not plain data."""
    return (
        isinstance(value, torch.Tensor | np.ndarray | PerRank)
        or rng.is_generator(value)
        or is_irreplaceable(value)
    )


def are_equal(one: Any, two: Any) -> bool:
    """Return whether two values are equal, comparing any tensors in them bit for bit."""
    if one is two:
        return True
    if isinstance(one, torch.Tensor | Sharded) and isinstance(two, torch.Tensor | Sharded):
        if len(parts := local_parts(one)) > 1:
            return are_equal(parts, local_parts(two))
        one, two = local_tensor(one), local_tensor(two)
        if subclasses.is_flattenable(one) and type(one) is type(two):
            return are_equal(*(subclasses.live_parts(tensor).inner for tensor in (one, two)))
        return same_bits(one, two.to(one.device))
    mine, theirs = items_of(one), items_of(two)
    if mine is None or theirs is None:
        if type(one) is not type(two) or getattr(one, "shape", ()) != getattr(two, "shape", ()):
            return False
        return bool(np.all((one == two) | ((one != one) & (two != two))))  # NaN equals NaN.
    return mine.keys() == theirs.keys() and all(
        are_equal(value, theirs[label][1]) for label, (_, value) in mine.items()
    )


def reorder(mapping: dict[Any, Any], labels: list[str | int]) -> None:
    """Move a dict's keys to its end in the order of ``labels``, which are their forms in paths."""
    keys = dict(zip(path_keys(mapping), mapping, strict=True))
    for label in filter(keys.__contains__, labels):
        mapping[keys[label]] = mapping.pop(keys[label])


def is_frozen(container: Any) -> bool:
    """Return whether a container is a tuple or a frozen dataclass."""
    options = getattr(type(container), "__dataclass_params__", None)
    return isinstance(container, tuple) or (options is not None and options.frozen)


def write(container: Any, changes: dict[Any, Any]) -> Any:
    """Set some of a container's items, and return it. A frozen container is copied instead."""
    if isinstance(container, tuple):
        if hasattr(container, "_replace"):
            return container._replace(**changes)
        return tuple(changes.get(position, item) for position, item in enumerate(container))
    if is_frozen(container):
        container = copy.copy(container)
    for key, value in changes.items():
        if isinstance(container, dict | list | deque):
            container[key] = value
        else:
            object.__setattr__(container, key, value)
    return container


def can_refill(live: Any) -> bool:
    """Return whether a value is a mutable container whose contents ``refill`` can replace."""
    if isinstance(live, set):
        return True
    is_sequence = isinstance(live, SEQUENCES) and not has_custom_coding(type(live))
    return (is_sequence or fields_of(live) is not None) and not is_frozen(live)


def refill(live: Any, saved: Any, used: Refilled) -> Any:
    """Move the contents of ``saved`` into the container ``live``, recursively, and return that.

    Other references to ``live`` then see the restored contents. Where the two are not mutable
    containers of one type, ``saved`` is returned. ``used`` keeps any from being used twice.
    """
    if id(saved) in used:
        return used[id(saved)][0]
    if type(live) in SCALARS or live is saved or id(live) in used:
        return saved
    if type(live) is not type(saved) and not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    if not can_refill(live) or (isinstance(live, deque) and live.maxlen != saved.maxlen):
        return saved
    used[id(live)] = used[id(saved)] = live, saved
    old, new = fields_of(live), fields_of(saved)
    if old is not None and new is not None:
        values = {key: refill(old.get(key), value, used) for key, value in new.items()}
        if isinstance(live, (dict, *_NAMESPACES)):
            old.clear()
        if isinstance(live, dict) and hasattr(saved, "_metadata") and hasattr(live, "__dict__"):
            vars(live)["_metadata"] = saved._metadata
        elif isinstance(live, dict) and type(live) is type(saved) and hasattr(live, "__dict__"):
            vars(live).update({} if vars(saved) is saved else vars(saved))
        return write(live, values)
    if isinstance(live, set):
        live.clear()
        live.update(saved)
        return live
    items = saved
    if pairs := _items_to_refill(live, len(saved)):
        items = list(saved)
        for position, was in pairs:
            items[position] = refill(was, items[position], used)
    live.clear()
    live.extend(items)
    return live


def _items_to_refill(live: Any, count: int) -> list[tuple[int, Any]]:
    """Return the positions and items, among the first ``count``, that keep their identity.

    Of a metrics log, those are only the rows that something else refers to, or to a list of.
    """
    if not is_metrics_log(live):
        return list(zip(range(count), live, strict=False))
    rows = dict(shared_items(live))
    rows |= {position: live[position] for position, _ in shared_lists(live)}
    return [(position, rows[position]) for position in sorted(rows) if position < count]
