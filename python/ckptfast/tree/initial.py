"""Remembers what modules' attributes held when a job began, to tell which ones training changes.

Those are state, which a resume puts back. The others are configuration, which stays the new job's.
Each owner of attributes has a ``Baseline`` for that. Most have nothing to record, and are *idle*: a
save only checks that their attributes are the same as at the last one.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.format.nodes import SCALARS
from ckptfast.tree import attribute_values as values
from ckptfast.tree.attribute_values import (
    ABSENT,
    DELETED,
    Recipe,
    fingerprint,
    leaves_of,
    tensors_in,
)
from ckptfast.tree.checksums import cached_checksums, has_values
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modes import Modes
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    find_unlisted,
    inspect_registered,
    is_data_tensor,
    is_helper,
    is_metric,
    may_become_helper,
    own_attributes,
    values_at,
    wrapped_objects,
)

DERIVED = "derived"
"""Stands for the checksum of a tensor that autograd computes from others, as a pruned weight is."""
SHARED = "shared"
"""Stands for the checksum of an attribute that is also the value of a key, or holds such a one."""

_KEY_NAMES = re.compile("cache|len|size|shape", re.IGNORECASE)
_baselines: dict[int, Baseline] = {}
_idle: dict[int, _Idle] = {}
"""Both are by the ``id`` of the owner, and each idle owner has a baseline."""


@dataclass
class Initial:
    """The first value that ckptfast saw in a buffer or a tensor attribute."""

    checksum: str
    """Empty if it held no tensor."""
    before_training: bool
    """True if a resume or a restore saw it, and false if a save did."""
    has_changed: bool = False


class Baseline:
    """The first values of the attributes of one module or helper, which it does not keep alive."""

    requires_grad: Mapping[str, bool] = {}
    """By key, for all parameters below a module that is itself in the state."""
    modes: Modes | None = None
    """For a module that is itself in the state."""
    changed: frozenset[str] = frozenset()
    """The attributes other than tensors that have changed, in this job or before its resume."""
    _fingerprints: Mapping[str, Any] = {}
    _classes: Mapping[str, type] = {}
    _with_tensors: frozenset[str] = frozenset()

    def __init__(self, owner: Any, *, before_training: bool) -> None:
        self.before_training, self._hooks = before_training, _count_hooks(owner)
        self.tensors: dict[str, Initial] = {}
        """The first values of unlisted buffers and tensor attributes, by name."""
        self.copies = attributes = own_attributes(owner)
        """The other attributes' first values. ``ABSENT`` stands for one that was not copied."""
        self.is_watched = isinstance(owner, nn.Module) or not values.is_machinery(owner, attributes)
        """Whether its changes count as state even while it has no tensors."""
        key = id(owner)
        _baselines[key] = self
        self._key, self._ref = (
            key,
            weakref.ref(owner, functools.partial(_forget, key, (_baselines, _idle))),
        )
        if SCALARS.issuperset(map(type, attributes.values())):
            _note_idle(owner, attributes)
            return
        others = {k: value for k, value in attributes.items() if not is_data_tensor(value)}
        self._classes = {name: type(value) for name, value in others.items()}
        self._fingerprints = {name: fingerprint(value) for name, value in others.items()}
        self._with_tensors = frozenset(k for k, value in attributes.items() if tensors_in(value))
        self.copies = {name: values.small_copy(value) for name, value in others.items()}

    def changes(self, owner: Any, is_saved: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
        """Return the changed attributes that a save can store, other than single tensors.

        An attribute that refers to a tensor for which ``is_saved`` is true cannot be stored. A
        ``Recipe`` stands for a value that is not stored as itself.
        """
        if not may_have_changed(owner) or not (self.is_watched or _was_helper(owner)):
            return {}
        attributes, unstorable = own_attributes(owner), []
        storable: dict[str, Any] = dict.fromkeys(self._deleted(owner), Recipe(DELETED))
        for name, value in attributes.items():
            if type(value) in SCALARS:
                if self._differs(name, value):
                    storable[name] = value
                continue
            tensors = tensors_in(value)
            if any(map(is_saved, tensors)):
                if name not in self._with_tensors:
                    unstorable.append(value)
            elif is_data_tensor(value):
                continue
            # All ranks must store their shards, even those whose own are unchanged.
            elif any(map(is_dtensor, tensors)) or self._differs(name, value):
                first = self._classes.get(name), self._fingerprints.get(name)
                if (recipe := values.recipe_for(value, *first, is_saved)) is not None:
                    storable[name] = recipe
                elif values.can_store(value):
                    storable[name] = value
                else:
                    unstorable.append(value)
        if not (storable or self.tensors):
            _note_idle(owner, attributes)
            return {}
        # A flag or a key that stands for something which cannot be stored must not come back alone.
        if any(map(values.may_be_cache, unstorable)) and not self._has_changed_tensors(owner):
            storable = {k: each for k, each in storable.items() if not self._may_be_key(k, each)}
        if bool in map(type, storable.values()) and (unstorable or _has_other_hooks(owner)):
            return {name: value for name, value in storable.items() if type(value) is not bool}
        return storable

    def _deleted(self, owner: Any) -> list[str]:
        """Return the first attributes that are gone, but for functions and libraries' objects."""
        now = vars(owner)
        tables = [now, *(now.get(each, ()) for each in ("_buffers", "_parameters", "_modules"))]
        tensors = (name for name, first in self.tensors.items() if first.checksum != DERIVED)
        return [
            name
            for name in (*self.copies, *tensors)
            if name not in now
            and not any(name in table for table in tables)
            and (self.copies.get(name) is not ABSENT or self._was_data(self._classes[name]))
        ]

    @staticmethod
    def _was_data(cls: type) -> bool:
        return issubclass(cls, list | tuple | dict | np.ndarray) or not values.is_installed(cls)

    def _may_be_key(self, name: str, value: Any) -> bool:
        """Return whether a changed value may say what a cache was made for, and is no counter."""
        if type(value) is int:
            was_number = type(self.copies.get(name)) in (int, float)
            return not was_number or bool(_KEY_NAMES.search(name))
        if type(value) is float:
            return "cache" in name
        return isinstance(value, str | tuple | torch.device | torch.dtype) and not isinstance(
            value, Recipe
        )

    def _differs(self, name: str, value: Any) -> bool:
        """Return whether an attribute differs from its first value, or has ever been seen to."""
        first = self._fingerprints.get(name) or fingerprint(self.copies.get(name, ABSENT))
        return name in self.changed or fingerprint(value) != first

    def _has_changed_tensors(self, owner: Any) -> bool:
        """Return whether any unlisted tensor of the owner differs from its first value."""
        return any(
            first.has_changed or checksum_text(getattr(owner, name, None)) != first.checksum
            for name, first in self.tensors.items()
        )

    def mark_changed(self, name: str) -> None:
        """Treat an attribute as training state from now on, even if its first value returns."""
        self.changed |= {name}
        _idle.pop(self._key, None)


@dataclass(slots=True)
class _Idle:
    """The attributes of an owner in which a scan found nothing to record."""

    count: int
    """The length of its ``__dict__``."""
    constants: tuple[tuple[str, Any], ...]
    """The names and values of its scalars and tuples of scalars."""
    fingerprints: tuple[tuple[str, Any], ...]
    """The names and fingerprints of the others."""
    functions: tuple[weakref.ref[nn.Module], ...]
    """The modules without state in its plain containers, where Transformers keeps its kernels."""


def _note_idle(owner: Any, attributes: dict[str, Any]) -> None:
    """Let later saves skip an owner for as long as its attributes stay as they are now.

    An owner of tensors, arrays or helpers is never skipped, since their changes would not show.
    """
    constants, others, functions = [], [], []
    for name, value in attributes.items():
        if type(value) in SCALARS or (
            type(value) is tuple and SCALARS.issuperset(map(type, value))
        ):
            constants.append((name, value))
            continue
        for leaf in leaves_of(value):
            if isinstance(leaf, nn.Module) and not _has_members(leaf):
                functions.append(weakref.ref(leaf))
            elif isinstance(leaf, torch.Tensor | np.ndarray | nn.Module) or is_helper(value):
                return
        others.append((name, fingerprint(value)))
    if is_metric(owner.__class__):
        return
    count, ids = len(vars(owner)), tuple(id(value) for _, value in constants)
    if others:
        _idle[id(owner)] = _Idle(count, tuple(constants), tuple(others), tuple(functions))
    else:
        _idle[id(owner)] = _shared_idle(count, tuple(constants), ids)


@functools.lru_cache(maxsize=256)
def _shared_idle(count: int, constants: tuple[tuple[str, Any], ...], ids: object) -> _Idle:
    """Return one record for all modules that are alike, so that it stays in the CPU's cache.

    ``ids`` are those of the values. They keep equal values such as 1 and ``True`` apart.
    """
    return _Idle(count, constants, (), ())


def _was_helper(value: Any) -> bool:
    """Return whether an object is a helper, or has been one and dropped its tensors since."""
    first = _baselines.get(id(value))
    return bool(first and (first.changed or first.tensors)) or is_helper(value)


def _may_have_state(value: Any) -> bool:
    """Return whether a plain object in a module's attributes has tensors, or may have changed."""
    first = _baselines.get(id(value))
    if first is not None and first.is_watched:
        return may_have_changed(value, True)
    return _was_helper(value)


def _has_members(module: nn.Module) -> bool:
    """Return whether a module has any parameter, buffer or submodule."""
    return bool(module._parameters or module._buffers or module._modules)


def may_have_changed(owner: Any, is_nested: bool = False) -> bool:
    """Return false if a scan found nothing in an owner's attributes, and they are still the same.

    Each save calls this for every submodule, so it must be quick. ``is_nested`` is set for a module
    in another's container, and ends the search there, since two modules may hold each other.
    """
    idle, attributes = _idle.get(id(owner)), owner.__dict__
    if idle is None or idle.count != len(attributes):
        return True
    for name, value in idle.constants:
        if attributes.get(name, ABSENT) is not value:
            return True
    if not idle.fingerprints:
        return False
    for name, first in idle.fingerprints:
        cls: type = type(value := attributes.get(name, ABSENT))
        if fingerprint(value) != first:
            return True
        if may_become_helper(cls) and isinstance(owner, nn.Module) and _may_have_state(value):
            return True
    for reference in idle.functions:
        inner = reference()
        if is_nested or inner is None or _has_members(inner) or may_have_changed(inner, True):
            return True
    return False


def _forget(key: int, tables: tuple[dict[int, Any], ...], _: object) -> None:
    """Drop what is remembered of an owner that has been freed, since its ``id`` will be reused."""
    for table in tables:  # At exit, this module's globals may be gone.
        table.pop(key, None)


def baseline_of(owner: Any) -> Baseline | None:
    """Return the first values of a module's or helper's attributes, or ``None`` if it is new."""
    return _baselines.get(id(owner))


def root_baseline(info: ModuleInfo) -> Baseline | None:
    """Return the baseline of the outermost module that is no wrapper."""
    return baseline_of(next((each.module for each in info.submodules if not each.is_wrapper), None))


def initial_of(item: Unlisted) -> Initial | None:
    """Return the first value of an unlisted tensor, or ``None`` if its owner has no baseline."""
    if (first := baseline_of(item.owner)) is None:
        return None
    return first.tensors.get(item.name) or Initial("", first.before_training)


def set_initial(item: Unlisted, initial: Initial) -> None:
    """Set the first value of an unlisted tensor, against which later saves compare it."""
    first = baseline_of(item.owner) or Baseline(item.owner, before_training=False)
    first.tensors[item.name] = initial
    _idle.pop(id(item.owner), None)


def checksum_text(value: Any) -> str:
    """Return a tensor's checksum, ``DERIVED`` if autograd made it, or ``""`` for no tensor."""
    if not isinstance(value, torch.Tensor) or not has_values(value):
        return ""
    return DERIVED if value.grad_fn is not None else str(cached_checksums([value])[0])


def add_baselines(items: list[Unlisted], owners: dict[str, Any], *, before_training: bool) -> None:
    """Give a baseline to each of the owners that has none, with the checksums of its ``items``."""
    new = {id(each): each for each in owners.values() if id(each) not in _baselines}
    for owner in new.values():
        Baseline(owner, before_training=before_training)
    for item in items:
        if id(item.owner) in new and item.kind in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
            set_initial(item, Initial(checksum_text(item.value), before_training))


def changed_requires_grad(info: ModuleInfo) -> dict[str, bool]:
    """Return ``requires_grad``, by key, of each parameter that has been frozen or unfrozen.

    The first call for a module that has a baseline remembers the flags to compare with.
    """
    if (first := root_baseline(info)) is None:
        return {}
    now = {key: getattr(each, "requires_grad", True) for key, each in info.parameters.items()}
    first.requires_grad = first.requires_grad or now
    if now == first.requires_grad:
        return {}
    return {key: flag for key, flag in now.items() if flag != first.requires_grad.get(key, flag)}


def modes_of(info: ModuleInfo) -> Modes | None:
    """Return the record of a module's ``train()`` and ``eval()``, which the first call starts."""
    if (first := root_baseline(info)) is not None and first.modes is None:
        first.modes = Modes(info)
    return None if first is None else first.modes


def record_baselines(info: ModuleInfo, *, is_partitioned: bool = False) -> None:
    """Remember the attributes of a module, and of all within it, before training changes them."""
    add_baselines(*find_unlisted(info, is_partitioned=is_partitioned), before_training=True)
    changed_requires_grad(info)
    modes_of(info)


def record_initial_values(state: Any) -> None:
    """Remember the attributes of all modules in a state that will be trained from the start."""

    def record(module: nn.Module) -> ModuleInfo:
        record_baselines(info := inspect_registered(module))
        return info._replace(state={})

    for path, value in values_at(state, {()}, record):
        for _, inner in wrapped_objects(value, path) if is_stateful(value) else ():
            if isinstance(inner, nn.Module):
                record(inner)


def _count_hooks(owner: Any) -> int:
    """Return the number of a module's own forward hooks and forward pre-hooks."""
    return len(vars(owner).get("_forward_hooks", ())) + len(
        vars(owner).get("_forward_pre_hooks", ())
    )


def _has_other_hooks(owner: Any) -> bool:
    """Return whether a module or a submodule has gained or lost forward hooks in this job."""
    below = owner.modules() if isinstance(owner, nn.Module) else ()
    return any((first := baseline_of(m)) and first._hooks != _count_hooks(m) for m in below)
