"""Remembers what modules' attributes held when a job began, to tell which ones training changes.

Those are state, which a resume puts back. The others are configuration, which stays the new job's.
"""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ckptfast.format.nodes import SCALARS
from ckptfast.tree import rng
from ckptfast.tree.checksums import checksum, has_values
from ckptfast.tree.index import DTYPE_NAMES
from ckptfast.tree.leaves import is_stateful
from ckptfast.tree.modules import ModuleInfo
from ckptfast.tree.unlisted import (
    STANDARD,
    Unlisted,
    UnlistedKind,
    attributes_of,
    find_unlisted,
    inspect_registered,
    is_helper,
    values_at,
    wrapped_objects,
)

SMALL_BYTES = 64 << 10
"""A tensor of up to this size is copied without asking whether it has changed."""
ABSENT: Any = object()
"""The value of an attribute that does not exist."""
DERIVED = "derived"
"""Stands for the checksum of a tensor that autograd computes from others, as a pruned weight is."""

_SEQUENCES = frozenset((list, tuple, deque, set, frozenset, torch.Size))
_MAPPINGS = frozenset((dict, OrderedDict, Counter, defaultdict))
_GENERATORS = frozenset((torch.Generator, *rng.CLASSES))
_MUTABLE = {list, deque, set, np.ndarray, torch.Tensor, nn.Parameter, *_MAPPINGS, *_GENERATORS}
_DEPTH = 6
_baselines: dict[int, Baseline] = {}


@dataclass
class Initial:
    """The first value that ckptfast saw in a buffer or a tensor attribute."""

    checksum: str
    """Empty if it held no tensor."""
    before_training: bool
    """True if a resume or a restore saw it, and false if a save did."""
    has_changed: bool = False


class Baseline:
    """The first values of one module or helper object. It keeps no reference to that owner."""

    requires_grad: Mapping[str, bool] = {}
    """By key, for all parameters below a module that is itself in the state."""
    changed: frozenset[str] = frozenset()
    """The attributes other than tensors that have changed, in this job or before its resume."""
    _marks: Mapping[str, Any] = {}
    _with_tensors: frozenset[str] = frozenset()
    _ids: list[int] | None = None
    """Those of the attributes when they were last found unchanged."""
    _watched: Sequence[str] = ()
    """The attributes that can change and keep their ``id``."""

    def __init__(self, owner: Any, *, before_training: bool) -> None:
        self.before_training, self._hooks = before_training, _count_hooks(owner)
        self.tensors: dict[str, Initial] = {}
        self._skip = len(STANDARD) if next(iter(vars(owner)), None) == STANDARD[0] else 0
        self.copies = dict(itertools.islice(vars(owner).items(), self._skip, None))
        """The other attributes' first values. ``ABSENT`` stands for one that was not copied."""
        _baselines[id(owner)] = self
        self._ref = weakref.ref(owner, functools.partial(_baselines.pop, id(owner)))
        if not SCALARS.issuperset(map(type, self.copies.values())):
            self._copy(owner)

    def _copy(self, owner: Any) -> None:
        self._marks = {name: _mark(value) for name, value in attributes_of(owner)}
        self._with_tensors = frozenset(n for n, v in self.copies.items() if [*_tensors_in(v)])
        self.copies = {}
        for name, value in attributes_of(owner):
            leaves = list(_leaves(value))
            can_copy = all(map(_can_store, leaves)) and (
                sum(getattr(each, "nbytes", 0) for each in leaves) <= SMALL_BYTES
            )
            self.copies[name] = copy.deepcopy(detached(value)) if can_copy else ABSENT

    def changes(self, owner: Any, is_saved: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
        """Return the changed attributes that a save can store, other than single tensors.

        An attribute that refers to a tensor for which ``is_saved`` is true cannot be stored.
        """
        if self._ids == self._ids_of(owner) and all(
            _mark(vars(owner)[name]) == self._marks.get(name) for name in self._watched
        ):
            return {}
        found, opaque = {}, []
        for name, value in (*attributes_of(owner), *attributes_of(owner, tensors=True)):
            if type(value) not in SCALARS and any(map(is_saved, _tensors_in(value))):
                opaque += [] if name in self._with_tensors else [value]
            elif type(value) is not torch.Tensor and (
                name in self.changed or _mark(value) != self._first_mark(name)
            ):
                if all(map(_can_store, _leaves(value))):
                    found[name] = value
                else:
                    opaque.append(value)
        # A flag or a key that stands for something which cannot be stored must not come back alone.
        if not all(map(callable, opaque)) and not self._has_changed_tensors(owner):
            return {}
        if bool in map(type, found.values()) and (opaque or _has_other_hooks(owner)):
            return {name: value for name, value in found.items() if type(value) is not bool}
        if not (found or vars(owner).get("_non_persistent_buffers_set")):
            own = dict(itertools.islice(vars(owner).items(), self._skip, None))
            self._watched = [name for name, value in own.items() if not _is_fixed(value)]
            self._alive = [each for each in own.values() if not [*_leaves(each)]]  # For their ids.
            self._ids = None if self._with_tensors else self._ids_of(owner)
        return found

    def _ids_of(self, owner: Any) -> list[int]:
        return [*map(id, itertools.islice(owner.__dict__.values(), self._skip, None))]

    def _first_mark(self, name: str) -> Any:
        return self._marks.get(name) or _mark(self.copies.get(name, ABSENT))

    def _has_changed_tensors(self, owner: Any) -> bool:
        return any(
            first.has_changed or checksum_text(getattr(owner, name, None)) != first.checksum
            for name, first in self.tensors.items()
        )

    def mark_changed(self, name: str) -> None:
        self.changed |= {name}
        self._ids = None


def may_have_changed(module: nn.Module) -> bool:
    """Return false if a module has the very same attributes as before, and none can be mutated."""
    first = _baselines.get(id(module))
    if first is None or first._watched:
        return True
    return first._ids != [*map(id, itertools.islice(module.__dict__.values(), first._skip, None))]


def baseline_of(owner: Any) -> Baseline | None:
    return _baselines.get(id(owner))


def root_baseline(found: ModuleInfo) -> Baseline | None:
    """Return the baseline of the outermost module that is no wrapper."""
    return baseline_of(
        next((each.module for each in found.submodules if not each.is_wrapper), None)
    )


def initial_of(item: Unlisted) -> Initial | None:
    """Return ``None`` if ckptfast has never seen the item's owner."""
    if (first := baseline_of(item.owner)) is None:
        return None
    return first.tensors.get(item.name) or Initial("", first.before_training)


def set_initial(item: Unlisted, initial: Initial) -> None:
    first = baseline_of(item.owner) or Baseline(item.owner, before_training=False)
    first.tensors[item.name] = initial


def checksum_text(value: Any) -> str:
    """Read the whole tensor: a write to a few rows through ``.data`` leaves no other sign."""
    if not isinstance(value, torch.Tensor) or not has_values(value):
        return ""
    return DERIVED if value.grad_fn is not None else str(checksum(value))


def note_owners(items: list[Unlisted], owners: dict[str, Any], *, before_training: bool) -> None:
    """Give a baseline to each of the owners that has none."""
    new = {id(each): each for each in owners.values() if id(each) not in _baselines}
    for owner in new.values():
        Baseline(owner, before_training=before_training)
    for item in items:
        if id(item.owner) in new and item.kind in (UnlistedKind.BUFFER, UnlistedKind.ATTRIBUTE):
            set_initial(item, Initial(checksum_text(item.value), before_training))


def changed_requires_grad(found: ModuleInfo) -> dict[str, bool]:
    """Return ``requires_grad`` of each parameter that has been frozen or unfrozen, by its key."""
    if (first := root_baseline(found)) is None:
        return {}
    now = {key: getattr(each, "requires_grad", True) for key, each in found.parameters.items()}
    first.requires_grad = first.requires_grad or now
    if now == first.requires_grad:
        return {}
    return {key: flag for key, flag in now.items() if flag != first.requires_grad.get(key, flag)}


def record_baselines(found: ModuleInfo, *, is_partitioned: bool = False) -> None:
    """Remember the attributes of a module, and of all within it, before training changes them."""
    note_owners(*find_unlisted(found, is_partitioned=is_partitioned), before_training=True)
    changed_requires_grad(found)


def record_initial_values(state: Any) -> None:
    """Record the attributes of a state that is about to be trained from the start."""

    def note(module: nn.Module) -> ModuleInfo:
        record_baselines(found := inspect_registered(module))
        return found._replace(state={})

    for path, value in values_at(state, {()}, note):
        for _, held in wrapped_objects(value, path) if is_stateful(value) else ():
            if isinstance(held, nn.Module):
                note(held)


def _parts(value: Any) -> Any:
    """Return the items of a plain container, and a mapping's keys. Otherwise ``None``."""
    if type(value) in _MAPPINGS:
        is_plain = getattr(value, "default_factory", None) in (None, int, float, list, dict, set)
        return [*value, *value.values()] if is_plain else None
    return list(value) if type(value) in _SEQUENCES else None


def _leaves(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Yield all that nested containers hold, other than numbers, strings and ``None``."""
    if (parts := _parts(value)) is None or not depth:
        yield from () if type(value) in SCALARS else (value,)
    elif not SCALARS.issuperset(map(type, parts)):
        is_hashed = not isinstance(value, list | tuple | deque)
        if is_hashed and any(isinstance(key, torch.Tensor) for key in value):
            yield value
        for part in parts:
            yield from _leaves(part, depth - 1)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in _leaves(value) if type(leaf) is torch.Tensor)


def _can_store(leaf: Any) -> bool:
    if type(leaf) is torch.Tensor:
        return leaf.layout == torch.strided and leaf.dtype in DTYPE_NAMES and has_values(leaf)
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        return leaf.dtype.kind in "biufc"
    return type(leaf) in _GENERATORS


def _is_fixed(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return type(value) not in _MUTABLE and not is_helper(value)


def _mark(value: Any, depth: int = _DEPTH) -> Any:
    """Return something that compares equal for as long as a value stays as it is."""
    if (parts := _parts(value)) is not None and depth:
        is_flat = SCALARS.issuperset(map(type, parts))
        return type(value), parts if is_flat else [_mark(part, depth - 1) for part in parts]
    if type(value) in SCALARS:
        return type(value), value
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
    return len(vars(owner).get("_forward_hooks", ())) + len(
        vars(owner).get("_forward_pre_hooks", ())
    )


def _has_other_hooks(owner: Any) -> bool:
    below = owner.modules() if isinstance(owner, nn.Module) else ()
    return any((first := baseline_of(m)) and first._hooks != _count_hooks(m) for m in below)
