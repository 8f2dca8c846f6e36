"""Records the placements that neither a restore's targets nor the stored shards can show.

Most state of an optimizer is sharded like its parameter, or is a plain scalar. The dict of a
parameter's state lists every other tensor in its attribute ``placements``.

A ``DTensor`` that a rank holds whole is stored as a plain tensor is. The part ``dtensors`` of the
extra state lists those.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptfast.format import tags
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError, TensorEntry
from ckptfast.format.walk import children, path_keys, tag_of
from ckptfast.records import KeyPath, key_name
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, is_split

PART = "dtensors"
_last: list[tuple[Any, Node]] = []
"""The last record of whole ``DTensor``s, after what it was made from. It holds no tensor."""


def whole_dtensors(
    entries: list[TensorEntry], tensors: Sequence[Any], shardings: Sequence[Any]
) -> Node:
    """Return the mesh and placements of each ``DTensor`` that is not split, by its key's name."""
    for sources, node in _last:
        if sources == (entries, shardings):
            return node
    found = {
        key_name(entry.path): json.dumps([mesh_names(each), list(map(_describe, each.placements))])
        for entry, each in zip(entries, tensors, strict=True)
        if is_dtensor(each) and not is_split(each)
    }
    _last[:] = [((entries[:], shardings[:]), node := dict_node(found))]
    return node


def mesh_names(tensor: Any) -> list[str | None]:
    """Return the name of each dimension of a ``DTensor``'s mesh."""
    return list(tensor.device_mesh.mesh_dim_names or [None] * tensor.device_mesh.ndim)


def parse_whole_dtensor(text: str) -> tuple[Any, Any]:
    """Return the names and the stored placements in one value of ``whole_dtensors``."""
    try:
        names, placements = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise MalformedError("it has a malformed record of a DTensor") from None
    return names, placements


def note_placements(groups: list[Any], state: dict[str, Any], node: Node) -> None:
    """Record in ``node`` the placements of each state tensor that is not cut like its parameter.

    ``groups`` and ``state`` are the optimizer's ``param_groups`` and ``state_dict()``, and ``node``
    was made from the ``state`` in that.
    """
    if all(set(map(type, g["params"])).issubset(PLAIN_TENSORS) for g in groups):
        return
    owners = {
        label: parameter
        for saved, live in zip(state["param_groups"], groups, strict=True)
        for label, parameter in zip(saved["params"], live["params"], strict=True)
        if is_dtensor(parameter)
    }
    for at, (label, entry) in enumerate(children(node)):
        if label not in owners or tag_of(entry) != tags.DICT:
            continue
        live, parameter = state["state"][label], owners[label]
        if not _is_usual(live, parameter) and (unusual := dict(_unusual(live, parameter, ()))):
            node["v"][at] = {**entry, "a": {"placements": unusual}}  # Other trees may share it.


def _is_usual(state: Any, parameter: Any) -> bool:
    """Return whether a parameter's state is just scalars and tensors cut like it. It is quick."""
    if type(state) is not dict:
        return False
    cut = parameter.shape, parameter._spec.placements
    for value in state.values():
        if type(value) is type(parameter):
            if (value.shape, value._spec.placements) != cut:
                return False
        elif type(value) is not torch.Tensor or value.dim():
            return False
    return True


def _unusual(value: Any, parameter: Any, path: KeyPath) -> Iterator[tuple[str, Any]]:
    """Yield the name and placements of each tensor in ``value`` cut unlike ``parameter``."""
    if is_dtensor(value):
        if (value.shape, value.placements) != (parameter.shape, parameter.placements):
            yield key_name(path), list(map(_describe, value.placements))
    elif isinstance(value, torch.Tensor):
        if value.dim():
            yield key_name(path), None
    elif isinstance(value, dict):
        for label, item in zip(path_keys(value), value.values(), strict=True):
            yield from _unusual(item, parameter, (*path, label))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from _unusual(item, parameter, (*path, position))


def _describe(placement: Any) -> list[int]:
    """Return the stored form of a placement: its dimension and split factor, or nothing."""
    if not hasattr(placement, "dim"):
        return []
    return [placement.dim, int(getattr(placement, "split_factor", 1))]


def saved_placements(entry: Node) -> Mapping[str, Any]:
    """Return what ``note_placements`` recorded, by tensor name. ``None`` is a plain tensor."""
    match entry:
        case {"t": tags.DICT, "a": {"placements": dict(found)}}:
            return found
    return {}


def placements_from(saved: Any, parameter: Any, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """Return the saved placements, or ``None`` if they do not suit the parameter's mesh."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    if type(saved) is not list or len(saved) != parameter.device_mesh.ndim:
        return None
    result: list[Any] = []
    for item in saved:
        match item:
            case []:
                result.append(Replicate())
            case [int(dim), int(factor)] if 0 <= dim < len(shape) and 0 < factor <= shape[dim] + 1:
                result.append(
                    Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)
                )
            case _:
                return None
    return tuple(result)


def replicated(parameter: Any) -> tuple[Any, ...]:
    """Return the placements that replicate a tensor over the whole mesh of ``parameter``."""
    from torch.distributed.tensor import Replicate

    return (Replicate(),) * len(parameter.placements)
