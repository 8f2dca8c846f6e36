"""Converts subclasses of ``Tensor`` to and from their inner tensors and their context.

A restore compares ``saved_parts(node)`` with ``live_parts(tensor)``. If the class, the shape, the
names and the context agree, it fills the live inner tensors, of which some may be subclasses again.
Otherwise ``build`` makes a new tensor, if the class is trusted or is among its ``classes``.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from ckptfast.format import tags
from ckptfast.format.nodes import Node
from ckptfast.format.schema import MalformedError
from ckptfast.tree.arrays import checked_shape
from ckptfast.tree.atoms import torch_name
from ckptfast.tree.dtensors import is_dtensor
from ckptfast.tree.registry import is_trusted, name_for, registration_of


class SubclassParts(NamedTuple):
    """The class name, shape, inner tensors and context of a tensor of a subclass.

    ``inner`` and ``context`` hold live values, or their nodes.
    """

    name: str
    shape: tuple[int, ...]
    inner: dict[str, Any]
    context: Any


def is_flattenable(value: Any) -> bool:
    """Return whether a value is a tensor of a subclass that is saved as its inner tensors."""
    cls = type(value)
    if cls in (torch.Tensor, nn.Parameter) or not isinstance(value, torch.Tensor):
        return False
    registration = registration_of(cls)
    if is_dtensor(value) or (registration is not None and registration.custom):
        return False
    return (_is_wrapper(cls) or (is_ordinary(cls) and is_trusted(cls))) and not value.is_nested


def _is_wrapper(cls: type) -> bool:
    """Return whether a subclass has torch's methods to take it apart into inner tensors."""
    return hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")


def is_ordinary(cls: Any) -> bool:
    """Return whether a subclass adds only attributes, so that its memory is its value."""
    return not issubclass(cls, nn.Parameter) and all(
        getattr(cls, name, None) is getattr(torch.Tensor, name, None)
        for name in ("__torch_dispatch__", "__reduce_ex__", "__getstate__", "__setstate__")
    )


def live_parts(tensor: Any) -> SubclassParts:
    """Take a tensor of a subclass apart into its inner tensors and its context."""
    if _is_wrapper(type(tensor)):
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
    else:
        inner = {"data": tensor.as_subclass(torch.Tensor).detach()}
        context = {name: value for name, value in vars(tensor).items() if name != "_is_param"}
    return SubclassParts(name_for(type(tensor)), tuple(tensor.shape), inner, context)


def node_of(tensor: torch.Tensor, parts: SubclassParts, context: Node, inner: list[Node]) -> Node:
    """Return the ``SUBCLASS`` node of a tensor, given those of its context and inner tensors.

    Where the context names the tensor's own device, that gets no index, so that equal tensors on
    two GPUs have equal nodes.
    """
    attributes = {
        "class": parts.name,
        "inner": list(parts.inner),
        "dtype": torch_name(tensor.dtype),
        "shape": list(parts.shape),
        "strides": list(tensor.stride()),
    }
    own, kind = str(tensor.device), tensor.device.type
    is_with_inner = next(iter(parts.inner.values()), tensor).device.type == kind
    if is_with_inner and replace_device(context, own, "") != context:
        attributes["device"], context = kind, replace_device(context, own, kind)
    return {"t": tags.SUBCLASS, "p": [context, *inner], "a": attributes}


def replace_device(context: Node, old: str | None, new: str) -> Node:
    """Return the node of a context with ``new`` for the device ``old``, or for every device."""
    if type(context) is list:
        return [replace_device(each, old, new) for each in context]
    if type(context) is not dict:
        return context
    if context.get("t") == "device" and (old is None or context.get("p") == [old]):
        return {**context, "p": [new]}
    return context | {k: replace_device(context[k], old, new) for k in "pvw" if k in context}


def saved_parts(node: Node) -> SubclassParts:
    """Return the parts that a ``SUBCLASS`` node describes, or raise ``MalformedError``."""
    match node.get("p"), node.get("a"):
        case [context, *inner], {
            "class": str(name),
            "inner": list(names),
            "shape": list(shape),
        } if (
            all(type(key) is str for key in names)
            and len(set(names)) == len(names) == len(inner)
            and all(type(size) is int for size in shape)
        ):
            return SubclassParts(name, tuple(shape), dict(zip(names, inner, strict=True)), context)
    raise MalformedError("a 'subclass' node does not name its class and its inner tensors")


def join(cls: Any, node: Node, values: list[Any]) -> Any:
    """Rebuild a tensor of the subclass ``cls`` from its node and that node's built parts."""
    context, *tensors = values
    inner = dict(zip(saved_parts(node).inner, tensors, strict=True))
    shape, strides = checked_shape(node["a"]["shape"]), checked_shape(node["a"]["strides"])
    if not issubclass(cls, torch.Tensor) or not all(isinstance(t, torch.Tensor) for t in tensors):
        raise ValueError("its class or a part of it is not a tensor")
    if _is_wrapper(cls):
        result = cls.__tensor_unflatten__(inner, context, torch.Size(shape), tuple(strides))
    elif is_ordinary(cls):
        result = inner["data"].as_subclass(cls)
        vars(result).update(context)
    else:
        raise ValueError("its class has no __tensor_unflatten__")
    if list(result.shape) != shape:
        raise ValueError(f"it comes out with the shape {tuple(result.shape)}")
    return result
