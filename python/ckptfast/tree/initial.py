"""Remembers what modules' attributes held when a job began, to tell which ones training changes.

Those are state, which a resume puts back. The others are configuration, which stays the new job's.
Each owner of attributes has a ``Baseline`` for that. Most have nothing to record, and are *idle*: a
save only checks that their attributes are the same as at the last one.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.format.nodes import SCALARS
from ckptfast.tree import rng
from ckptfast.tree.checksums import cached_checksums, checksum, has_values
from ckptfast.tree.index import DTYPE_NAMES
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modes import Modes
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.unlisted import (
    Unlisted,
    UnlistedKind,
    find_unlisted,
    inspect_registered,
    is_helper,
    is_metric,
    may_become_helper,
    own_attributes,
    values_at,
    wrapped_objects,
)

SMALL_BYTES = 64 << 10
"""A tensor of up to this size is copied without asking whether it has changed."""
ABSENT: Any = object()
"""The value of an attribute that does not exist."""
DERIVED = "derived"
"""Stands for the checksum of a tensor that autograd computes from others, as a pruned weight is."""
SHARED = "shared"
"""Stands for the checksum of an attribute that is also the value of a key, or holds such a one."""

_SEQUENCES = frozenset((list, tuple, deque, set, frozenset, torch.Size))
_MAPPINGS = frozenset((dict, OrderedDict, Counter, defaultdict))
_DEPTH = 6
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
    _with_tensors: frozenset[str] = frozenset()

    def __init__(self, owner: Any, *, before_training: bool) -> None:
        self.before_training, self._hooks = before_training, _count_hooks(owner)
        self.tensors: dict[str, Initial] = {}
        """The first values of unlisted buffers and tensor attributes, by name."""
        self.copies = attributes = own_attributes(owner)
        """The other attributes' first values. ``ABSENT`` stands for one that was not copied."""
        self.is_watched = isinstance(owner, nn.Module) or not _is_machinery(owner, attributes)
        """Whether its changes count as state even while it has no tensors."""
        key = id(owner)
        _baselines[key] = self
        self._key, self._ref = key, weakref.ref(owner, functools.partial(_forget, key))
        if SCALARS.issuperset(map(type, attributes.values())):
            _note_idle(owner, attributes)
            return
        others = {k: value for k, value in attributes.items() if type(value) is not torch.Tensor}
        self._fingerprints = {name: _fingerprint(value) for name, value in others.items()}
        self._with_tensors = frozenset(k for k, value in attributes.items() if _tensors_in(value))
        self.copies = {name: _small_copy(value) for name, value in others.items()}

    def changes(self, owner: Any, is_saved: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
        """Return the changed attributes that a save can store, other than single tensors.

        An attribute that refers to a tensor for which ``is_saved`` is true cannot be stored.
        """
        if not may_have_changed(owner) or not (self.is_watched or _was_helper(owner)):
            return {}
        attributes, storable, unstorable = own_attributes(owner), {}, []
        for name, value in attributes.items():
            if type(value) not in SCALARS and any(map(is_saved, _tensors_in(value))):
                if name not in self._with_tensors:
                    unstorable.append(value)
            elif type(value) is not torch.Tensor and self._differs(name, value):
                if all(map(_can_store, _leaves(value))):
                    storable[name] = value
                else:
                    unstorable.append(value)
        if not (storable or self.tensors):
            _note_idle(owner, attributes)
            return {}
        # A flag or a key that stands for something which cannot be stored must not come back alone.
        if not all(map(callable, unstorable)) and not self._has_changed_tensors(owner):
            return {}
        if bool in map(type, storable.values()) and (unstorable or _has_other_hooks(owner)):
            return {name: value for name, value in storable.items() if type(value) is not bool}
        return storable

    def _differs(self, name: str, value: Any) -> bool:
        """Return whether an attribute differs from its first value, or has ever been seen to."""
        first = self._fingerprints.get(name) or _fingerprint(self.copies.get(name, ABSENT))
        return name in self.changed or _fingerprint(value) != first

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
        for leaf in _leaves(value):
            if isinstance(leaf, nn.Module) and not _has_members(leaf):
                functions.append(weakref.ref(leaf))
            elif isinstance(leaf, torch.Tensor | np.ndarray | nn.Module) or is_helper(value):
                return
        others.append((name, _fingerprint(value)))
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


def _is_machinery(owner: Any, attributes: dict[str, Any]) -> bool:
    """Return whether an object belongs to the process and not to the run, as a logger does.

    Such are the objects of Python's own classes, and those of an installed library that refer to
    something which cannot be stored, such as a file, a thread or a trainer.
    """
    name = type(owner).__module__
    if name.partition(".")[0] in sys.stdlib_module_names and name != "__main__":
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return ("site-packages" in file or "dist-packages" in file) and not all(
        _can_store(leaf) or callable(leaf) for leaf in _leaves(attributes)
    )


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
    for name, fingerprint in idle.fingerprints:
        cls: type = type(value := attributes.get(name, ABSENT))
        if _fingerprint(value) != fingerprint:
            return True
        if may_become_helper(cls) and isinstance(owner, nn.Module) and _may_have_state(value):
            return True
    for reference in idle.functions:
        inner = reference()
        if is_nested or inner is None or _has_members(inner) or may_have_changed(inner, True):
            return True
    return False


def _forget(key: int, _: object) -> None:
    """Drop what is remembered of an owner that has been freed, since its ``id`` will be reused."""
    _baselines.pop(key, None)
    _idle.pop(key, None)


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


def _items_of(value: Any) -> Any:
    """Return the items of a plain container, and a mapping's keys. Otherwise return ``None``."""
    if type(value) in _MAPPINGS:
        is_plain = getattr(value, "default_factory", None) in (None, int, float, list, dict, set)
        return [*value, *value.values()] if is_plain else None
    return list(value) if type(value) in _SEQUENCES else None


def is_shared(value: Any, in_tree: Set[int]) -> bool:
    """Return whether a value or one of its items has one of these ids."""
    return id(value) in in_tree or not in_tree.isdisjoint(map(id, _items_of(value) or ()))


def _leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield all that nested containers hold, other than numbers, strings and ``None``."""
    if (parts := _items_of(value)) is None or not depth:
        yield from () if type(value) in SCALARS else (value,)
    elif not SCALARS.issuperset(map(type, parts)):
        is_hashed = not isinstance(value, list | tuple | deque)
        if is_hashed and any(isinstance(key, torch.Tensor) for key in value):
            yield value
        for part in parts:
            yield from _leaves(part, depth - 1)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the plain tensors in nested containers, or the value itself if it is one."""
    return [leaf for leaf in _leaves(value) if type(leaf) is torch.Tensor]


def _can_store(leaf: Any) -> bool:
    """Return whether a value is a dense tensor, a NumPy array or number, or a random generator."""
    if type(leaf) is torch.Tensor:
        return leaf.layout == torch.strided and leaf.dtype in DTYPE_NAMES and has_values(leaf)
    if type(leaf) is np.ndarray or issubclass(type(leaf), np.generic):
        return leaf.dtype.kind in "biufc"
    return type(leaf) is torch.Generator or rng.is_generator(leaf)


def _small_copy(value: Any) -> Any:
    """Return a deep copy of a value that is small and can be stored, and otherwise ``ABSENT``."""
    leaves = list(_leaves(value))
    if all(map(_can_store, leaves)) and sum(getattr(x, "nbytes", 0) for x in leaves) <= SMALL_BYTES:
        return copy.deepcopy(detached(value))
    return ABSENT


def _fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    """Return a value that compares equal for as long as an attribute's contents stay the same.

    For an object that cannot be stored, that is its ``id``.
    """
    if type(value) in SCALARS:
        return type(value), value
    if (parts := _items_of(value)) is not None and depth:
        if not parts and depth == _DEPTH:  # A key may still hold the one that it has replaced.
            return type(value), id(value)
        is_flat = SCALARS.issuperset(map(type, parts))
        return type(value), parts if is_flat else [_fingerprint(part, depth - 1) for part in parts]
    if not _can_store(value):
        return id(value)
    if isinstance(value, torch.Generator):
        value = value.get_state().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hash(value.tobytes())
    return checksum(value) if isinstance(value, torch.Tensor) else rng.split(value)


def detached(value: Any) -> Any:
    """Return a value that a save can store, without the autograd graphs of the tensors in it."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not any(getattr(leaf, "requires_grad", False) for leaf in _leaves(value)):
        return value
    if isinstance(value, dict):
        return {key: detached(item) for key, item in value.items()}
    items = map(detached, value)
    return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)


def _count_hooks(owner: Any) -> int:
    """Return the number of a module's own forward hooks and forward pre-hooks."""
    return len(vars(owner).get("_forward_hooks", ())) + len(
        vars(owner).get("_forward_pre_hooks", ())
    )


def _has_other_hooks(owner: Any) -> bool:
    """Return whether a module or a submodule has gained or lost forward hooks in this job."""
    below = owner.modules() if isinstance(owner, nn.Module) else ()
    return any((first := baseline_of(m)) and first._hooks != _count_hooks(m) for m in below)
