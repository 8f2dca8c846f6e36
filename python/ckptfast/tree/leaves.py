"""Makes the nodes of values that hold no others of the tree, and says why the rest are refused."""

from __future__ import annotations

import base64
import gc
import inspect
import math
import sys
import types
from collections.abc import Collection, Hashable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from ckptfast.format import tags
from ckptfast.format.nodes import SCALARS, Node
from ckptfast.format.schema import Kind
from ckptfast.format.walk import COLLISIONS, INT_LIMIT, hashes_collide
from ckptfast.records import KeyPath
from ckptfast.tree import arrays, instances, subclasses
from ckptfast.tree.index import TensorIndex, check_dense, view_key
from ckptfast.tree.modules import loaded_class
from ckptfast.tree.refusal import NeedsPickle, Refusal
from ckptfast.tree.registry import UnresolvedName, qualified_name, registration_of

INLINE_BYTES = 1024
_ALONE = next(map(sys.getrefcount, list[Any]([{}])))
"""The count of references to what only a list refers to, as ``map`` finds it."""
_CELLS = SCALARS | {cls for cls in np.sctypeDict.values() if issubclass(cls, np.number | np.bool_)}


def are_own_nodes(items: Collection[Any]) -> bool:
    """Return whether the items are scalars that JSON holds as they are. It has no Python loop."""
    classes = set(map(type, items))
    if classes == {str}:
        return "".join(items).isascii()
    if not classes <= {int, float, bool}:
        return False
    if int in classes and not -INT_LIMIT <= min(items) <= max(items) < INT_LIMIT:
        return False
    return float not in classes or math.isfinite(sum(items))


def are_flat_dicts(rows: Sequence[Any]) -> bool:
    """Return whether each row is a dict of scalars, NumPy numbers and lists of those.

    It has no Python loop.
    """
    if not {dict}.issuperset(map(type, rows)):
        return False
    # The referents of a dict are its values, and also its keys unless those are all strings.
    others = set(map(type, gc.get_referents(*rows))) - _CELLS
    if others != {list}:
        return not others
    return _CELLS.issuperset(map(type, chain.from_iterable(_lists_in(rows))))


def _lists_in(rows: Sequence[Any]) -> list[Any]:
    """Return the lists among the values of dicts. The collector tracks each dict that has one."""
    return list(filter(list.__instancecheck__, gc.get_referents(*filter(gc.is_tracked, rows))))


def shared_lists(rows: Sequence[Any]) -> list[tuple[int, Any]]:
    """Return the row number and key of each list in a log that is also referenced elsewhere."""
    ids = {id(each) for _, each in shared_items(_lists_in(rows), _ALONE + 1)}
    rows = rows if ids else ()
    return [(at, key) for at, row in enumerate(rows) for key in row if id(row[key]) in ids]


def shared_items(items: Sequence[Any], alone: int = _ALONE) -> list[tuple[int, Any]]:
    """Return the position and value of each item that something else refers to as well."""
    if sum(map(sys.getrefcount, items)) == alone * len(items):
        return []
    return list(compress(enumerate(items), list(map(alone.__lt__, map(sys.getrefcount, items)))))


def check_hashes(keys: Collection[Any]) -> None:
    """Raise if so many keys share a hash that a load would refuse them."""
    if hashes_collide(keys):
        raise Refusal(f"more than {COLLISIONS} of its keys have the same hash. Save it as a list.")


def is_stateful(value: Any) -> bool:
    """Return whether a value is an object with a ``state_dict()`` method."""
    if isinstance(value, type | types.ModuleType):
        return False
    try:
        return callable(value.state_dict)
    except (AttributeError, KeyError):  # A dict with attribute access may raise the latter.
        return False


def blob(data: bytes | bytearray, path: KeyPath, index: TensorIndex | None) -> Node:
    """Return the node of some bytes: base64 text, or a tensor if they are many and ``index`` is
    set.
    """
    if index is None or len(data) <= INLINE_BYTES:
        return base64.b64encode(data).decode()
    return index.add_part(arrays.bytes_to_tensor(data), path, "other")


def array(value: npt.NDArray[Any], path: KeyPath, kind: Kind, index: TensorIndex) -> Node:
    """Return the node of a NumPy array, and add its data to ``index`` as a tensor."""
    attributes = {"dtype": arrays.describe_dtype(value.dtype), "shape": list(value.shape)}
    part = index.add_part(arrays.array_to_tensor(value), path, kind)
    return {"t": tags.NDARRAY, "p": [part], "a": attributes}


def generator(value: torch.Generator, device: str, path: KeyPath, index: TensorIndex) -> Node:
    """Return the node of a ``torch.Generator``, and add its state to ``index``."""
    part = index.add_part(value.get_state(), path, "other")
    return {"t": tags.GENERATOR, "p": [part], "a": device}


def composite_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tied sparse or quantized tensors. Raise for other tensors."""
    if tensor.is_meta:
        check_dense(tensor)
    if tensor.is_quantized:
        scheme = tensor.qscheme() == torch.per_tensor_affine
        return view_key(tensor), (tensor.q_scale(), tensor.q_zero_point()) if scheme else id(tensor)
    if arrays.is_sparse(tensor):
        return tensor.layout, tensor.shape, *map(view_key, arrays.sparse_parts(tensor).values())
    if tensor.is_nested:
        raise NeedsPickle("it is a nested tensor", "Save list(tensor.unbind())")
    check_dense(tensor)
    raise Refusal("its memory cannot be read. Save a clone() of it.")


def composite(tensor: torch.Tensor, path: KeyPath, kind: Kind, index: TensorIndex) -> Node:
    """Return the node of a sparse or quantized tensor, and add its dense parts to ``index``."""
    split = arrays.split_quantized if tensor.is_quantized else arrays.split_sparse
    parts, attributes = split(tensor)
    return {
        "t": tags.QUANTIZED if tensor.is_quantized else tags.SPARSE,
        "p": [
            index.add_part(part, (*path, name), kind) if isinstance(part, torch.Tensor) else part
            for name, part in parts.items()
        ],
        "a": attributes,
    }


def _is_class_or_function(value: Any) -> bool:
    if inspect.isbuiltin(value):  # Unless it is bound to an object, as [].append is.
        return value.__self__ is None or isinstance(value.__self__, type | types.ModuleType)
    return isinstance(value, type | types.FunctionType | UnresolvedName)


def name_of(target: Any, what: str = "it") -> str:
    """Return the name under which a class or function is stored. ``what`` names it in errors."""
    if isinstance(target, UnresolvedName):
        return target.name
    if isinstance(target, Hashable) and (registration := registration_of(target)) is not None:
        return registration.name
    if not _is_class_or_function(target):
        raise NeedsPickle(f"{what} is not a class or a function", "Use one that is")
    name = qualified_name(target)
    if "<" in name:
        raise Refusal(
            f"{what} is {name}, which has no name that another process could know. "
            "Give it one with ckptfast.register(it, name=...), or define it at module level "
            "with def or class."
        )
    return name


def last_resort(value: Any) -> Node:
    """Return the node of a NumPy scalar or dtype, a class or a function. Raise for all else."""
    cls = type(value)
    if isinstance(value, np.generic) and cls.__module__ == "numpy":
        description = arrays.describe_dtype(value.dtype)
        return {"t": tags.NUMPY_SCALAR, "p": [blob(value.tobytes(), (), None)], "a": description}
    if isinstance(value, np.dtype):
        return {"t": tags.NUMPY_DTYPE, "p": [], "a": arrays.describe_dtype(value)}
    if _is_class_or_function(value) or (
        callable(value) and isinstance(value, Hashable) and registration_of(value) is not None
    ):
        return {"t": tags.NAME, "p": [name_of(value)]}
    raise _refusal(value)


def _refusal(value: Any) -> Refusal:
    """Return the error that says why a value cannot be saved, and what to do about it."""
    cls = type(value)
    name = qualified_name(cls)
    if nn.parameter.is_lazy(value):
        return Refusal("it belongs to a lazy module and has no data yet. Run a forward pass first.")
    if isinstance(value, loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensor")):
        return Refusal(
            "ShardedTensor is not supported. Use a DTensor, or describe this rank's part with "
            "ckptfast.Sharded(local, global_shape, offsets)."
        )
    lines = _lines_to_register(value)
    call = "register its class"
    if isinstance(value, torch.Tensor):
        return NeedsPickle(
            f"it is a {name}, a subclass of Tensor whose memory may not be its value",
            f"Convert it to a plain tensor, {call}",
            lines,
        )
    for base in (dict, list, tuple, set, str, int, float, np.ndarray):
        if isinstance(value, base):
            return NeedsPickle(
                f"it is a {name}, which would come back as a plain {base.__name__}",
                f"Convert it to one, {call}",
                lines,
            )
    remedy = f"Give it a state_dict() and a load_state_dict(), {call}"
    if isinstance(value, torch.utils.data.DataLoader):
        remedy = (
            "To save its position, use torchdata's StatefulDataLoader. To save only its settings "
            f"and its dataset, {call}"
        )
    return NeedsPickle(f"its type {name} is not supported", remedy, lines)


def _lines_to_register(value: Any) -> list[str]:
    """Return the lines of Python that would register a value's class, for an error message."""
    cls = type(value)
    spelled, lines = cls.__qualname__.rpartition("<locals>.")[2], []
    if cls.__module__ == "builtins":
        return []
    if cls.__module__ != "__main__" and spelled == cls.__qualname__:
        if not hasattr(sys.modules.get(cls.__module__), spelled.partition(".")[0]):
            return []  # Its module does not export it, as with the type of a lock.
        spelled, lines = qualified_name(cls), [f"import {cls.__module__}"]
    if isinstance(value, torch.Tensor):
        bare = subclasses.is_ordinary(cls)
    else:
        bare = instances.reduce(value) is not None
    return [*lines, f"ckptfast.register({spelled}{'' if bare else ', encode=..., decode=...'})"]
