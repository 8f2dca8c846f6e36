"""Describes the nodes of a tree as short text for the command line. It imports no torch."""

from __future__ import annotations

import base64
import struct
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.walk import unwrap

_LONGEST = 80


def tensor_text(entry: TensorEntry) -> str:
    return f"{entry.dtype} {list(entry.shape)}"


def value_text(node: Node, entries: Sequence[TensorEntry]) -> str:
    """Return at most 80 characters that describe a node. ``entries`` is the tensor index."""
    text = _text(unwrap(node), entries)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def _text(node: Node, entries: Sequence[TensorEntry]) -> str:
    """Describe a node: a tensor by dtype and shape, a container by its first eight items."""
    if type(node) is list:
        return tensor_text(entries[node[0]])
    if type(node) is not dict:
        return repr(node[:_LONGEST] if type(node) is str else node)
    with suppress(ValueError, TypeError, SyntaxError, struct.error):  # Nothing has checked atoms.
        if (text := _atom_text(node)) is not None:
            return text
    items = node.get("v") or node.get("p") or []
    shown = ", ".join(_text(unwrap(item), entries) for item in items[:8])
    shown += f", ... {len(items)} items" if len(items) > 8 else ""
    forms = {tags.LIST: "[{}]", tags.TUPLE: "({})", tags.DICT: "{{{}}}"}
    return forms.get(node["t"], f"{node['t']}({{}})").format(shown)


def _atom_text(node: Node) -> str | None:
    """Describe an atom node, such as a dtype or an array, or return ``None`` for another kind."""
    match node["t"], node.get("p"), node.get("a"):
        case "float", [str(bits)], _:
            return repr(struct.unpack(">d", bytes.fromhex(bits))[0])
        case "int", [str(digits)], _:
            return str(int(digits, 16))
        case "dtype" | "layout" | "memory_format" | "qscheme", [str(name)], _:
            return f"torch.{name}"
        case tags.NAME, [str(name)], _:
            return name
        case tags.BYTES | tags.BYTEARRAY, [str(data)], _:
            return repr(base64.b64decode(data)[:_LONGEST])
        case tags.NUMPY_SCALAR, [str(data)], str(dtype):
            return repr(np.frombuffer(base64.b64decode(data), dtype).reshape(())[()])
        case tags.NDARRAY, _, {"dtype": str(dtype), "shape": list(shape)}:
            return f"ndarray {np.dtype(dtype).name} {shape}"
        case tags.SPARSE, _, {"layout": str(kind), "shape": list(shape)}:
            return f"{kind} {shape}"
        case tags.QUANTIZED, _, {"dtype": str(kind), "shape": list(shape)}:
            return f"{kind} {shape}"
        case tags.SUBCLASS, _, {"class": str(name), "shape": list(shape)}:
            return f"{name.rpartition('.')[2]} {shape}"
        case tags.ENUM, [member, *_], {"class": str(name)}:
            return f"{name.rpartition('.')[2]}.{member}"
        case tags.RANDOM, _, str(kind):
            return f"state of a {kind}"
        case tags.PICKLE, _, str(name):
            return f"pickle of {name}"
        case tags.RANKED, _, {"why": tags.Reason.PER_RANK | tags.Reason.RNG | tags.Reason.SHARD}:
            return "one value per rank"
        case tags.RANKED, _, _:
            return "differs between ranks"
    return None
