"""Makes the aliases that ``tree/aliases.py`` has recorded share their bases' memory again."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ckptfast.format.schema import MalformedError
from ckptfast.format.walk import children
from ckptfast.markers import PerRank
from ckptfast.records import KeyPath, key_name
from ckptfast.restoring import containers
from ckptfast.restoring.plan import Plan
from ckptfast.tree import aliases
from ckptfast.tree.index import DTYPE_NAMES
from ckptfast.tree.links import checked_path
from ckptfast.tree.unlisted import find_unlisted

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Alias(NamedTuple):
    """One row of the record. Offsets and strides are in bytes."""

    path: KeyPath
    kind: str
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int
    base: KeyPath
    base_layout: Any


def _parse(text: str) -> _Alias:
    """Return a stored row after checking it."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        row = _Alias(*json.loads(text))
        numbers = row.offset, *row.shape, *row.strides
        if (
            all(type(each) is int and abs(each) < 1 << 62 for each in numbers)
            and len(row.shape) == len(row.strides)
            and min(row.shape, default=1) > 0
            and (row.kind == "array" or (row.kind == "tensor" and row.dtype in _DTYPES))
        ):
            return row._replace(path=checked_path(row.path), base=checked_path(row.base))
    raise MalformedError("its record of aliases is malformed")


def _bytes_of(base: Any) -> torch.Tensor:
    """Return a flat ``uint8`` tensor that shares the memory of an array or a tensor."""
    if type(base) is np.ndarray:
        return torch.from_numpy(base.ravel("K").view(np.uint8))
    flat: torch.Tensor = base.detach().as_strided((base.numel(),), (1,))
    return flat.view(torch.uint8)


class Aliases:
    """Makes the arrays and attributes that were saved as views share memory again.

    Create it before any target changes, since a malformed record raises here. Call ``tie`` once all
    targets are restored.
    """

    def __init__(self, plan: Plan, targets: Any) -> None:
        self._plan, self._targets, saved = plan, targets, plan.saved
        record = dict(children(saved.checkpoint.extra)).get("aliases") if plan.resumes else None
        texts = (saved.for_rank(node) for _, node in children(record))
        self._rows = [_parse(text) for text in texts if type(text) is str]
        self._listed: dict[int, tuple[Any, dict[str | int, tuple[Any, Any]] | None]] = {}

    def _renamed(self, path: KeyPath) -> KeyPath:
        saved = self._plan.saved
        name = key_name(path)
        new = name if saved.options.rename is None else saved.record.new_name(name)
        return path if new == name else tuple(new.split("/"))

    def _is_restored(self, path: KeyPath) -> bool:
        return self._plan.saved.keeps(path) and key_name(path) not in self._plan.result.skipped

    def tie(self) -> None:
        """Replace each alias that is apart from its base by a view of that base."""
        rows = [
            row._replace(path=self._renamed(row.path), base=self._renamed(row.base))
            for row in self._rows
        ]
        rows = [row for row in rows if self._is_restored(row.path) and self._is_restored(row.base)]
        for row in rows:
            self._choose_array(row)
        with torch.inference_mode(False):
            for row in rows:
                if (view := self._view(row)) is not None:
                    self._put(row.path, view)

    def _choose_array(self, row: _Alias) -> None:
        """Of two arrays that were saved as one, make the base the one that the program refers to.

        Training has dropped the other, so a variable that is still in use can hold only this one.
        """
        live, base = self._get(row.path), self._get(row.base)
        is_same = type(base) is np.ndarray and self._view(row) is base
        if (
            is_same
            and live.strides == base.strides
            and sys.getrefcount(live) > sys.getrefcount(base)
        ):
            self._put(row.base, live)

    def _view(self, row: _Alias) -> Any:
        """Return the value that an alias must become, or ``None`` if it stays as it is.

        It stays if it shares that memory already, or if the base has been cast or changed since.
        """
        live, base = self._get(row.path), self._get(row.base)
        if not aliases.has_memory(base) or aliases.layout_of(base) != row.base_layout:
            return None
        layout, is_array = [row.dtype, row.shape, row.strides], row.kind == "array"
        fits = aliases.has_memory(live) and aliases.layout_of(live) == layout
        if fits and aliases.address_of(live) == aliases.address_of(base) + row.offset:
            return None
        if is_array and (type(live) is not np.ndarray or aliases.layout_of(live)[:2] != layout[:2]):
            return None
        dtype: Any = live.dtype if is_array else _DTYPES[row.dtype]
        low, high = aliases.reach(row.shape, row.strides, dtype.itemsize)
        is_inside = -low <= row.offset <= base.nbytes - high and aliases.can_be_base(base)
        if not is_inside or (type(base) is np.ndarray and not base.flags.writeable):
            return None
        memory = _bytes_of(base)
        if is_array:
            if not (memory.is_cpu and aliases.has_memory(live)):
                return None
            view = np.ndarray(row.shape, dtype, memory.numpy(), row.offset, row.strides)
            if view.tobytes() != live.tobytes():
                return None
            return base if type(base) is np.ndarray and layout == row.base_layout else view
        start = int(memory.storage_offset()) + row.offset
        if any(each < 0 or each % dtype.itemsize for each in (start, *row.strides)):
            return None
        steps = [step // dtype.itemsize for step in row.strides]
        empty = memory.new_empty(0, dtype=dtype)
        return empty.set_(memory.untyped_storage(), start // dtype.itemsize, row.shape, steps)

    def _get(self, path: KeyPath) -> Any:
        """Return what the targets hold at a key path, or ``None`` if that cannot be found."""
        found: list[Any] = []

        def note(value: Any) -> Any:
            found.append(value)
            return value

        self._update(self._targets, path, 0, note)
        return found[0] if found else self._filled.get(path)

    def _put(self, path: KeyPath, view: Any) -> None:
        """Put a view at a key path. A parameter or a trained tensor stays the same object."""

        def choose(live: Any) -> Any:
            if not (isinstance(live, nn.Parameter) or getattr(live, "requires_grad", False)):
                return view
            if type(view) is torch.Tensor and (live.dtype, live.shape) == (view.dtype, view.shape):
                live.data = view
            return live

        self._update(self._targets, path, 0, choose)

    def _update(self, value: Any, path: KeyPath, depth: int, change: Callable[[Any], Any]) -> Any:
        """Apply ``change`` to what is at ``path[depth:]`` in a value, and return the value."""
        if isinstance(value, PerRank):
            if (new := self._update(value.value, path, depth, change)) is not value.value:
                value.value = new
            return value
        if depth == len(path):
            return change(value)
        if (items := self._items_of(value)) is not None:
            label = path[depth]
            if label not in items and str(label).isdecimal():  # A new name is text throughout.
                label = int(label)
            if label not in items:
                return value
            key, item = items[label]
            new = self._update(item, path, depth + 1, change)
            if new is item:
                return value
            if not containers.is_frozen(value):
                items[label] = key, new
            return containers.write(value, {key: new})
        stem, dot, name = str(path[depth]).rpartition(".")
        owner = self._owners.get((*path[:depth], stem + dot))
        if owner is None and not dot and name in getattr(value, "__dict__", ()):
            owner = value  # An object whose state_dict() has the names of its attributes.
        if owner is not None:
            item = getattr(owner, name, None)
            if (new := self._update(item, path, depth + 1, change)) is not item:
                setattr(owner, name, new)
        return value

    def _items_of(self, value: Any) -> dict[str | int, tuple[Any, Any]] | None:
        """Return a container's items, which are listed once however many aliases it has."""
        if id(value) not in self._listed:
            self._listed[id(value)] = value, containers.items_of(value)
        return self._listed[id(value)][1]

    @functools.cached_property
    def _owners(self) -> dict[KeyPath, Any]:
        """The submodules and helpers, by the key path of their module and their prefix."""
        return {
            (*each.path, prefix): owner
            for each in self._plan.modules
            if not each.is_partitioned
            for prefix, owner in find_unlisted(each.info, is_partitioned=False)[1].items()
        }

    @functools.cached_property
    def _filled(self) -> dict[KeyPath, Any]:
        """The restored tensors by key path, for those that no container or attribute leads to."""
        return {fill.path: fill.value() for fill in self._plan.fills}
