"""Between DCP's flat, dotted names and the nested keys of a ckptfast checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from ckptfast.errors import StateMismatchError, UnsupportedTypeError
from ckptfast.format import tags, walk
from ckptfast.format.nodes import Node
from ckptfast.format.tags import RANKED
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.fill import CPU, dtype_of, new_tensor, requests_for
from ckptfast.reading.per_rank import value_for
from ckptfast.records import KeyPath, key_name
from ckptfast.runtime.progress import Meter
from ckptfast.tree.build import build
from ckptfast.tree.instances import imported_class

UNFLATTENED = "dcp_unflattened"
"""In the metadata of a checkpoint whose planner kept each top-level value whole."""


class Item(NamedTuple):
    """What DCP reads in one piece: a tensor, or any other value."""

    path: KeyPath
    node: Node


def place(state: dict[Any, Any], name: str, path: KeyPath | None, value: Any) -> None:
    """Nest a value. A list's items may be on different ranks, so it becomes a dict by index."""
    if path is None or _dotted(path) != name:
        path = (name,)
    for key in path[:-1]:
        state = state.setdefault(key, {})
    if path[-1] in state:
        raise UnsupportedTypeError(
            f"This rank holds several shards of {name!r}, and ckptfast's StorageWriter takes one "
            "for each rank. Use DTensor with Shard and Replicate placements."
        )
    state[path[-1]] = value


def find_items(checkpoint: Checkpoint) -> dict[str, Item]:
    """By the names that DCP's default planner would give them."""
    whole = bool(checkpoint.summary.metadata.get(UNFLATTENED))
    found: dict[str, Item] = {}
    for key, child in walk.children(checkpoint.tree):
        top = Item((str(key),), child)
        for item in [top] if whole else _leaves(checkpoint, top):
            name = _dotted(item.path)
            if name in found:
                raise StateMismatchError(
                    f"{checkpoint.name} has both {key_name(found[name].path)!r} and "
                    f"{key_name(item.path)!r}, which DCP cannot tell apart. Use ckptfast.restore."
                )._about(checkpoint.name)
            bare = walk.unwrap(item.node)
            found[name] = Item(item.path, bare) if type(bare) is list else item
    return found


def _leaves(checkpoint: Checkpoint, item: Item) -> Iterator[Item]:
    path, node = item
    bare = _contents(node)
    if walk.tag_of(bare) == RANKED:
        # DCP has no values by rank, so it gets only those for which one rank can stand.
        if (value := value_for(checkpoint, bare, None)) is not bare:
            yield Item(path, value)
    elif _is_split(node):
        for key, child in walk.children(node):
            if walk.tag_of(bare) != tags.LIST and not _is_list_by_index(bare):
                key = str(key)
            yield from _leaves(checkpoint, Item((*path, key), child))
    else:
        yield item


def _is_split(node: Node) -> bool:
    """DCP looks into every mapping, and into the lists that hold a mapping or a tensor."""
    bare = _contents(node)
    if walk.tag_of(bare) == tags.LIST:
        return any(type(_contents(child)) is list or _is_split(child) for child in bare["v"])
    return walk.tag_of(bare) in (tags.DICT, tags.ORDERED_DICT, tags.COUNTER, tags.DEFAULTDICT)


def _is_list_by_index(mapping: Node) -> bool:
    return all(type(key) is int for key in mapping["k"])


def _contents(node: Node) -> Node:
    """The node within its wrappers, unless it is an instance of a class."""
    while type(node) is dict and "w" in node and node["t"] not in (tags.OBJECT, tags.INSTANCE):
        node = node["w"]
    return node


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def describe(checkpoint: Checkpoint) -> dcp.Metadata:
    """Each tensor is shown as one chunk: ``Checkpoint.read`` finds the shards under any box."""
    items = find_items(checkpoint)
    described: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
    for name, item in items.items():
        if type(item.node) is list:
            entry = checkpoint.tensors[item.node[0]]
            size = torch.Size(entry.shape)
            described[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(dtype=dtype_of(checkpoint, entry)),
                size,
                [dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)],
            )
        else:
            described[name] = dcp.BytesStorageMetadata()
    return dcp.Metadata(described, planner_data={name: item.path for name, item in items.items()})


def read_value(checkpoint: Checkpoint, item: Item, meter: Meter, allow_pickle: bool) -> Any:
    """Build a value other than a tensor, with the dataclasses that this process has imported.

    DCP drops such values from the state before a reader sees it, so their classes are not at hand.
    """
    tensors = {id_: new_tensor(checkpoint, id_, CPU) for id_ in walk.tensor_ids(item.node)}
    checkpoint.read(requests_for(tensors), meter)
    make = functools.partial(build, item.node, tensors.__getitem__, allow_pickle=allow_pickle)
    untrusted: set[str] = set()
    try:
        value = make(untrusted=untrusted)
        classes = {name: cls for name in untrusted if (cls := imported_class(name)) is not None}
        if absent := sorted(untrusted - classes.keys()):
            raise UnsupportedTypeError(
                f"this process has not imported {', '.join(absent)[:400]}. Import that class "
                "before the load. If it has moved, give ckptfast.register its old name=."
            )
        return make(classes=classes) if classes else value
    except UnsupportedTypeError as error:
        raise UnsupportedTypeError(f"{checkpoint.name}, {key_name(item.path)!r}: {error}")._about(
            checkpoint.name
        ) from error
