"""Looks into the value of a module's attribute: whether it has changed, and how it is stored.

``initial.py`` decides which attributes are state, and ``restoring/attribute_values.py`` rebuilds
the values from their stored forms.
"""

from __future__ import annotations

import ast
import copy
import enum
import functools
import inspect
import itertools
import operator
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Set
from datetime import timezone
from pathlib import PurePath
from types import GeneratorType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Distribution

from ckptfast.format.nodes import SCALARS
from ckptfast.tree import atoms, instances, rng
from ckptfast.tree.checksums import checksum, has_values
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.index import DTYPE_NAMES
from ckptfast.tree.leaves import name_of
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.unlisted import is_data_tensor, is_plain_class

SMALL_BYTES = 64 << 10
"""A tensor of up to this size is copied without asking whether it has changed."""
ABSENT: Any = object()
"""The value of an attribute that does not exist."""
DELETED, COUNT, ITERATOR, OBJECT = "deleted", "count", "iterator", "object"

_SEQUENCES = frozenset((list, tuple, deque, set, frozenset, torch.Size))
_MAPPINGS = frozenset((dict, OrderedDict, Counter, defaultdict))
_ATOMS = frozenset((*atoms.BY_TYPE, bytes)) - {slice}
ITERATORS = frozenset(type(iter(each)) for each in ([0], (0,), range(1), np.empty(1)))
"""Their position is known from the number of items that they have left."""
_DEPTH = 6


class Recipe(NamedTuple):
    """Stands for a changed attribute that is not stored as itself."""

    form: str
    """``DELETED``, ``COUNT``, ``ITERATOR`` or ``OBJECT``."""
    parts: Any = None
    others: tuple[str, ...] = ()
    """The names of an object's attributes that cannot be stored."""


def is_installed(cls: type) -> bool:
    """Return whether a class is of Python or an installed package, and not of the program."""
    return _is_of_python(cls) or any(
        folder in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
        for folder in ("site-packages", "dist-packages")
    )


def _is_of_python(cls: type) -> bool:
    name = cls.__module__
    return name.partition(".")[0] in sys.stdlib_module_names and name != "__main__"


def is_machinery(owner: Any, attributes: dict[str, Any]) -> bool:
    """Return whether an object belongs to the process and not to the run, as a logger does.

    Such are the objects of Python's own classes, and those of an installed library that refer to
    something other than plain data, such as a file, a thread or a trainer.
    """
    return _is_of_python(type(owner)) or (
        is_installed(type(owner))
        and not all(_is_numeric(leaf) or callable(leaf) for leaf in leaves_of(attributes))
    )


def may_be_cache(value: Any) -> bool:
    """Return whether what cannot be stored may hold results, unlike a function, lock or logger."""
    return not all(
        callable(leaf) or _is_of_python(type(leaf)) or type(leaf).__module__.startswith("tqdm.")
        for leaf in leaves_of(value)
    )


@functools.lru_cache(maxsize=256)
def _has_fields(cls: type) -> bool:
    """Return whether a class is a namespace, or a dataclass or named tuple of the program."""
    return cls is SimpleNamespace or (
        not is_installed(cls) and cls not in instances.STAND_INS and bool(instances.kind_of(cls))
    )


def _fields_of(value: Any) -> dict[str, Any]:
    return vars(value) if type(value) is SimpleNamespace else instances.fields_of(value)


def _items_of(value: Any) -> Any:
    """Return the items of a plain container, and a mapping's keys. Otherwise return ``None``."""
    cls: type = type(value)
    if cls in _SEQUENCES:
        return list(value)
    if cls not in _MAPPINGS:
        if cls in SCALARS or not _has_fields(cls):
            return None
        value = _fields_of(value)
    return [*value, *value.values()]


def is_shared(value: Any, in_tree: Set[int]) -> bool:
    """Return whether a value or one of its items has one of these ids."""
    return id(value) in in_tree or not in_tree.isdisjoint(map(id, _items_of(value) or ()))


def leaves_of(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield all that nested containers hold, other than numbers, strings and ``None``."""
    if (parts := _items_of(value)) is None or not depth:
        yield from () if type(value) in SCALARS else (value,)
    elif not SCALARS.issuperset(map(type, parts)):
        is_hashed = isinstance(value, dict | set | frozenset)
        if is_hashed and any(isinstance(key, torch.Tensor) for key in value):
            yield value
        for part in parts:
            yield from leaves_of(part, depth - 1)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested containers, or the value itself if it is one."""
    return list(filter(is_data_tensor, leaves_of(value)))


def _is_numeric(leaf: Any) -> bool:
    """Return whether a value is a dense tensor, a NumPy array or number, or a random generator."""
    if is_data_tensor(leaf):
        return leaf.layout == torch.strided and leaf.dtype in DTYPE_NAMES and has_values(leaf)
    if type(leaf) is np.ndarray or issubclass(type(leaf), np.generic):
        return leaf.dtype.kind in "biufc"
    return type(leaf) is torch.Generator or rng.is_generator(leaf)


def _is_constant(leaf: Any) -> bool:
    """Return whether a value is an enum's member, or another immutable one such as a date."""
    if type(leaf) in _ATOMS:
        return type(getattr(leaf, "tzinfo", None)) in (NoneType, timezone)
    return issubclass(type(leaf), enum.Enum)


def _hides_position(value: Any) -> bool:
    """Return whether a value is an iterator in use that does not say how far it has come."""
    return type(value) is itertools.cycle or (
        type(value) is GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_SUSPENDED
    )


def can_store(value: Any) -> bool:
    """Return whether a value can be stored as itself."""
    return all(_is_constant(leaf) or _is_numeric(leaf) for leaf in leaves_of(value))


def small_copy(value: Any) -> Any:
    """Return a deep copy of a value that is small and can be stored, and otherwise ``ABSENT``."""
    leaves = list(leaves_of(value))
    if not can_store(value) or any(map(is_dtensor, leaves)):
        return ABSENT
    is_small = sum(getattr(each, "nbytes", 0) for each in leaves) <= SMALL_BYTES
    return copy.deepcopy(detached(value)) if is_small else ABSENT


def fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    """Return a value that compares equal for as long as an attribute's contents stay the same.

    For a helper, whose attributes are watched one by one, and for an object that cannot be stored,
    it stands for the object's identity.
    """
    cls: type = type(value)
    if cls in SCALARS:
        return cls, value
    is_object = depth == _DEPTH and (is_plain_class(cls) or issubclass(cls, Distribution))
    if is_object and not (_is_numeric(value) or _is_constant(value)):
        return id(reference := weakref.ref(value)), reference  # Its own id may be reused.
    if (parts := _items_of(value)) is not None and depth:
        if not parts and depth == _DEPTH:  # A key may still hold the one that it has replaced.
            return cls, id(value)
        is_flat = SCALARS.issuperset(map(type, parts))
        return cls, parts if is_flat else [fingerprint(part, depth - 1) for part in parts]
    if _is_constant(value):
        return cls, repr(value)
    if cls is itertools.count or cls in ITERATORS:
        return value, repr(value), operator.length_hint(value)
    if depth == _DEPTH and _hides_position(value):
        return object()
    if not _is_numeric(value) or is_dtensor(value):
        return id(value)
    if isinstance(value, torch.Generator):
        value = value.get_state().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hash(value.tobytes())
    return checksum(value) if isinstance(value, torch.Tensor) else rng.split(value)


def unnamed_factory() -> None:
    """Stands for a ``default_factory`` that has no name, such as a lambda."""


def detached(value: Any) -> Any:
    """Return a value that a save can store: without autograd graphs or unnamed factories.

    A container that needs no change stays the same object.
    """
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if (parts := _items_of(value)) is None:
        return value
    factory = old_factory = value.default_factory if type(value) is defaultdict else None
    try:
        if factory is not None:
            name_of(factory)
    except Refusal:
        factory = unnamed_factory
    new = parts if SCALARS.issuperset(map(type, parts)) else list(map(detached, parts))
    if factory is old_factory and (new is parts or all(map(operator.is_, new, parts))):
        return value
    cls: Any = type(value)
    if cls in _SEQUENCES:
        return deque(new, value.maxlen) if cls is deque else cls(new)
    items = dict(zip(new[: len(new) // 2], new[len(new) // 2 :], strict=True))
    if cls in _MAPPINGS:
        return defaultdict(factory, items) if cls is defaultdict else cls(items)
    return cls(**items) if cls is SimpleNamespace else instances.instance_of(cls, "", items)


def is_made_of_attributes(cls: Any) -> bool:
    """Return whether a class is a helper's or a distribution's, and ``__dict__`` is all it has."""
    is_plain = is_plain_class(cls) or issubclass(cls, Distribution)
    return is_plain and cls.__new__ is object.__new__ and bool(cls.__dictoffset__)


def recipe_for(
    value: Any, first_class: type | None, first: Any, is_saved: Callable[[torch.Tensor], bool]
) -> Recipe | None:
    """Return how to store a counter, an iterator or a new helper, or ``None`` for other values.

    ``first_class`` and ``first`` are the class and the fingerprint of the attribute's first value.
    """
    cls: type = type(value)
    if cls is itertools.count:
        try:
            return Recipe(COUNT, ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]"))
        except (ValueError, SyntaxError):
            return None
    if cls in ITERATORS or _hides_position(value):
        is_first = cls in ITERATORS and first_class is cls and first[0] is value
        return Recipe(ITERATOR, operator.length_hint(value) if is_first else None)
    is_distribution = issubclass(cls, Distribution)
    if cls in (SimpleNamespace, dict):  # Its counters may lie beside a function or a logger.
        items = value if cls is dict else vars(value)
        if first_class is not cls or can_store(value) or {*map(type, items)} != {str}:
            return None
        parts = {name: each for name, each in items.items() if can_store(each)}
        others = tuple(name for name in items if name not in parts)
        is_cache = cls is dict and may_be_cache([items[name] for name in others])
        return Recipe(OBJECT, parts, others) if parts and not is_cache else None
    if not is_made_of_attributes(cls):
        return None
    attributes = vars(value)
    parts = {
        name: each
        for name, each in attributes.items()
        if can_store(each) and (is_distribution or not any(map(is_saved, tensors_in(each))))
    }
    others = tuple(name for name in attributes if name not in parts)
    if is_distribution:
        is_state = not others
    elif is_installed(cls):  # What a library makes on its own, it makes again.
        is_state = first_class is cls and not others and "Config" not in cls.__name__
    else:
        is_state = not others or not all(
            isinstance(each, str | PurePath | None) for each in parts.values()
        )
    return Recipe(OBJECT, parts, others) if is_state else None
