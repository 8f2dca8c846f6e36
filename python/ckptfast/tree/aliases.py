"""Finds the arrays and modules' attributes that lie in the memory of another saved value.

Such a value is an *alias*, and the other one is its *base*. ``links.py`` covers the tensors of the
tree that overlap each other. ``restoring/aliases.py`` makes the aliases share memory again.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ckptfast.format.links import overlapping
from ckptfast.format.nodes import Node
from ckptfast.records import KeyPath, key_name
from ckptfast.tree.dtensors import PLAIN_TENSORS
from ckptfast.tree.index import TensorIndex

Place = tuple[KeyPath, Any]
"""A key path, and the array or tensor there."""


def has_memory(value: Any) -> bool:
    """Return whether a value is a plain array or dense tensor with at least one element."""
    if type(value) is np.ndarray:
        return bool(value.nbytes) and not value.dtype.hasobject
    return (
        type(value) in PLAIN_TENSORS
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and bool(value.numel() and value.data_ptr())
    )


def address_of(value: Any) -> int:
    """Return the address of the first element of an array or a tensor."""
    return int(value.ctypes.data if type(value) is np.ndarray else value.data_ptr())


def strides_of(value: Any) -> list[int]:
    """Return the strides of an array or a tensor, in bytes."""
    if type(value) is np.ndarray:
        return list(value.strides)
    return [step * value.itemsize for step in value.stride()]


def dtype_name(value: Any) -> str:
    """Return the name of an array's or a tensor's dtype, such as ``"float32"``."""
    return str(value.dtype).removeprefix("torch.")


def layout_of(value: Any) -> list[Any]:
    """Return the dtype, shape and strides of an array or a tensor, as the record has them."""
    return [dtype_name(value), list(value.shape), strides_of(value)]


def reach(shape: Any, strides: Any, itemsize: int) -> tuple[int, int]:
    """Return the range of bytes that a view covers, counted from its first element."""
    ends = [(count - 1) * step for count, step in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in ends), sum(max(each, 0) for each in ends) + itemsize


def _span(value: Any) -> tuple[int, int]:
    """Return the range of addresses that an array or a tensor covers."""
    start, (low, high) = address_of(value), reach(value.shape, strides_of(value), value.itemsize)
    return start + low, start + high


def can_be_base(value: Any) -> bool:
    """Return whether the elements of an array or a tensor fill their range of memory exactly."""
    size = value.itemsize
    for step, count in sorted(zip(strides_of(value), value.shape, strict=True)):
        if count > 1 and step != size:
            return False
        size *= count
    return True


def _allocation(value: Any) -> tuple[int, int]:
    """Return the range of the whole block of memory that an array or a tensor is part of."""
    while type(value) is np.ndarray and type(value.base) in (np.ndarray, *PLAIN_TENSORS):
        value = value.base
    if type(value) is np.ndarray:
        return (start := address_of(value)), start + value.nbytes
    storage = value.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _candidates(places: list[Place], index: TensorIndex) -> dict[KeyPath, Any]:
    """Return the tensors of ``index`` that begin in the blocks of ``places``, and then the places.

    A place that is alone in its block is left out, as most are.
    """
    starts, stops = np.array([_allocation(value) for _, value in places], np.int64).T
    addresses = np.sort(np.fromiter(index.addresses(), np.int64))
    low, high = np.searchsorted(addresses, (starts, stops))
    inside = {
        address
        for first, last in set(zip(low.tolist(), high.tolist(), strict=True))
        for address in addresses[first:last].tolist()
    }
    numbers = sorted(number for address in inside for number in index.numbers_at(address))
    found = {index.entries[number].path: index.tensors[number] for number in numbers}
    _, block, counts = np.unique(starts, return_inverse=True, return_counts=True)
    is_shared = (counts[block] > 1) | (high > low)
    return found | dict(itertools.compress(places, is_shared.tolist()))


def find_aliases(places: Sequence[Place], index: TensorIndex) -> dict[str, Node]:
    """Return the record of the aliases among ``places`` and the tensors that overlap them.

    The base is the largest of the values that overlap. Of equal ones, it is the first candidate.
    """
    if not (places := [each for each in places if has_memory(each[1])]):
        return {}
    values = {path: each for path, each in _candidates(places, index).items() if has_memory(each)}
    order = {path: position for position, path in enumerate(values)}
    spans = {path: _span(value) for path, value in values.items()}
    own, record = {path for path, _ in places}, dict[str, Node]()
    for _, _, paths in overlapping((*span, path) for path, span in spans.items()):
        bases = sorted((path for path in paths if can_be_base(values[path])), key=order.__getitem__)
        if (there := max(bases, key=lambda path: values[path].nbytes, default=None)) is None:
            continue
        start, stop = spans[there]
        for path in paths:
            value, (low, high) = values[path], spans[path]
            if path != there and (path in own or there in own) and start <= low and high <= stop:
                kind = "array" if type(value) is np.ndarray else "tensor"
                base = there, layout_of(values[there])
                row = path, kind, *layout_of(value), address_of(value) - start, *base
                record[key_name(path)] = json.dumps(row, separators=(",", ":"))
    return record
