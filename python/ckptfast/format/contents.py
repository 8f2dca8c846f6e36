"""Encodes and reads the sections that say what a file holds: its trees and its tensor index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckptfast.format import tags
from ckptfast.format.boxes import is_permuted
from ckptfast.format.container import Container
from ckptfast.format.json_text import encode_json
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError, TensorEntry, parse_entries
from ckptfast.format.walk import children, leaves, length, tag_of, tensor_ids, validate
from ckptfast.records import KeyPath
from ckptfast.runtime.garbage import gc_paused


def dict_node(items: Mapping[str, Node]) -> Node:
    """Return the tree node of a dict with these string keys and child nodes."""
    return {"t": tags.DICT, "k": list(items), "v": list(items.values())}


def tree_sections(trees: Node) -> dict[str, bytes]:
    """Encode a dict node of ``tree`` and ``extra``. An empty ``extra`` gets no section."""
    return {
        str(name): encode_json(node)
        for name, node in children(trees)
        if name == "tree" or length(node)
    }


def read_extra(container: Container, tensor_count: int) -> Node:
    """Return what a save recorded beside its tree. Raises ``MalformedError``."""
    node = container.json("extra") if "extra" in container.section_names() else dict_node({})
    validate(node, tensor_count)
    if tag_of(node) != tags.DICT:
        raise MalformedError("its section 'extra' is not a dict")
    return node


def index_sections(
    entries: Sequence[TensorEntry], left_out: Sequence[KeyPath] = ()
) -> dict[str, bytes]:
    """Encode the tensor index, and the sections ``strides`` and ``left_out`` unless empty."""
    sections = {"tensors": encode_json([entry[:6] for entry in entries])}
    if strides := [(id_, entry.strides) for id_, entry in enumerate(entries) if entry.strides]:
        sections["strides"] = encode_json(strides)
    if left_out:
        sections["left_out"] = encode_json(left_out)
    return sections


def read_index(container: Container) -> list[TensorEntry]:
    """Return the file's tensor index, with strides. Raise ``MalformedError`` if it is invalid."""
    with gc_paused():
        entries = parse_entries(container.json("tensors"))
    for row in read_list(container, "strides", optional=True):
        match row:
            case [int(id_), list(strides)] if (
                0 <= id_ < len(entries)
                and len(strides) == len(entries[id_].shape)
                and all(type(stride) is int and 0 <= stride < 1 << 62 for stride in strides)
                and is_permuted(entries[id_].shape, strides)
            ):
                entries[id_] = entries[id_]._replace(strides=tuple(strides))
            case _:
                raise MalformedError("it gives a tensor impossible strides")
    return entries


def read_left_out(container: Container) -> list[KeyPath]:
    """Return the key paths that ``select`` or ``exclude`` left out of the save, checked."""
    paths = []
    for path in read_list(container, "left_out", optional=True):
        if type(path) is not list or not path or not {str, int}.issuperset(map(type, path)):
            raise MalformedError("its list of the keys that were left out is malformed")
        paths.append(tuple(path))
    return paths


def read_list(container: Container, name: str, *, optional: bool = False) -> list[Any]:
    """Return a section that is a JSON list, or raise. An ``optional`` one may be absent."""
    rows = [] if optional and name not in container.section_names() else container.json(name)
    if type(rows) is not list:
        raise MalformedError(f"its section {name!r} is not a list")
    return rows


def entries_in(tree: Node, index: Sequence[TensorEntry]) -> dict[int, TensorEntry]:
    """Return the index entries of the tensors that a pruned tree still uses, by their old ids.

    Each entry's path becomes the first key under which the pruned tree has that tensor.
    """
    entries: dict[int, TensorEntry] = {}
    for path, node in leaves(tree, into_tables=False):
        for position, id_ in enumerate(tensor_ids(node)):
            if id_ not in entries:
                entry = index[id_]
                if type(node) is list:
                    entry = entry._replace(path=path)
                elif entry.path[: len(path)] != path:
                    entry = entry._replace(path=(*path, position))
                entries[id_] = entry
    return entries
