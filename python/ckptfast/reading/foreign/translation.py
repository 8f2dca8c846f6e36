"""Turns the inert records of a pickle into a tree of nodes and an index of tensors.

What has a node of its own gets it. Anything else stays a pickle, with its tensors outside it, so
that it runs only if it is selected and the caller allows it.
"""

from __future__ import annotations

import base64
import math
import struct
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format import limits, tags, walk
from ckptfast.format.boxes import stored_strides
from ckptfast.format.nodes import Node
from ckptfast.format.schema import (
    IS_PARAMETER,
    ITEM_SIZES,
    REQUIRES_GRAD,
    MalformedError,
    NewerFormatError,
    TensorEntry,
)
from ckptfast.reading.foreign.base import ForeignCheckpoint
from ckptfast.reading.foreign.pickles import (
    Call,
    Global,
    as_array,
    as_bytes,
    as_dtype,
    as_scalar,
    view_of,
    write_pickle,
)
from ckptfast.reading.foreign.torchfile import Dense, Storage, as_dense, integers
from ckptfast.reading.foreign.views import Tile, View, in_memory, whole
from ckptfast.records import KeyPath

_INLINE_BYTES = 1024
_SCHEMES = {
    *("per_tensor_affine", "per_tensor_symmetric", "per_channel_affine", "per_channel_symmetric"),
    "per_channel_affine_float_qparams",
}
_QUANTIZED_PACKING = {"qint8": 1, "quint8": 1, "qint32": 1, "quint4x2": 2, "quint2x4": 4}
_PATHS = {
    "PosixPath": "path",
    "PurePosixPath": "pure_posix_path",
    "WindowsPath": "pure_windows_path",
    "PureWindowsPath": "pure_windows_path",
}
_HELPERS = (
    "copyreg.",
    "_codecs.",
    "builtins.getattr",
    "torch._tensor._rebuild",
    "torch._utils._rebuild_wrapper",
    "torch.Tensor",
)
"""Globals that say little about what a pickle would make."""
_FACTORIES = {None, *(Global("builtins", n) for n in ("int", "float", "list", "dict", "set"))}


@dataclass(frozen=True, eq=False)
class Tiled:
    """A tensor that is stored in tiles."""

    dtype: str
    shape: tuple[int, ...]
    tiles: list[Tile]


@dataclass(frozen=True, eq=False)
class Lost:
    """A value that cannot be read. It becomes a tensor whose reading fails."""

    error: CorruptCheckpointError


class _HasNoNode(Exception):
    """A value must stay a pickle. ``value`` is ``None`` for the nearest one that may."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


def translate(checkpoint: ForeignCheckpoint, value: Any, pickle_size: int) -> None:
    checkpoint.root = _Translator(checkpoint, pickle_size).node(value, ())
    walk.validate(checkpoint.root, len(checkpoint.entries))


class _Translator:
    def __init__(self, checkpoint: ForeignCheckpoint, pickle_size: int) -> None:
        self._checkpoint = checkpoint
        # A pickle refers to what it repeats, and a tree copies it. That must not run away.
        self._budget = (1 << 20) + 16 * pickle_size
        self._ancestors: set[int] = set()
        self._known: dict[Any, Node] = {}
        self._inline = False
        """Set within keys, sets and attributes, which refer to no tensor."""

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise NewerFormatError("its pickle repeats values so often that a tree cannot hold it")

    def node(self, value: Any, path: KeyPath) -> Node:
        self._spend(1)
        if type(value) in walk.SCALARS:
            return _scalar(value)
        if id(value) in self._ancestors:
            raise _HasNoNode(value)
        if len(self._ancestors) >= limits.NESTING:
            raise NewerFormatError(f"its values are nested more than {limits.NESTING} deep")
        entries, known = len(self._checkpoint.entries), len(self._known)
        self._ancestors.add(id(value))
        try:
            return self._compound(value, path)
        except _HasNoNode as reason:
            if self._inline or not (reason.value is None or reason.value is value):
                raise
            del self._checkpoint.entries[entries:], self._checkpoint.tiles[entries:]
            while len(self._known) > known:
                self._known.popitem()
            return self._pickle(value, path)
        finally:
            self._ancestors.remove(id(value))

    def _inline_nodes(self, values: Any) -> list[Node]:
        before, self._inline = self._inline, True
        try:
            return [self.node(value, ()) for value in values]
        finally:
            self._inline = before

    def _atom(self, tag: str, *parts: Any) -> Node:
        return {"t": tag, "p": self._inline_nodes(parts)}

    def _compound(self, value: Any, path: KeyPath) -> Node:
        if (tensor := self._tensor(value, path)) is not None:
            return tensor
        if (data := as_bytes(value)) is not None:
            return {"t": tags.BYTES, "p": [self._blob(data, path)]}
        match value:
            case dict():
                return self._mapping(tags.DICT, value, path)
            case list() | tuple():
                return self._sequence(tags.LIST if type(value) is list else tags.TUPLE, value, path)
            case set() | frozenset():
                return self._set(type(value).__name__, value)
            case bytearray():
                return {"t": tags.BYTEARRAY, "p": [self._blob(value, path)]}
            case Global("torch", name) if name in ITEM_SIZES or name in _QUANTIZED_PACKING:
                return self._atom("dtype", name)
            case Global("torch", name) if name in _SCHEMES:
                return self._atom("qscheme", name)
            case Call():
                return self._call(value, path)
        raise _HasNoNode

    def _call(self, call: Call, path: KeyPath) -> Node:
        match call.name, call.args, call.state:
            case "collections.OrderedDict", (), None | dict() as attributes:
                return self._ordered(call.pairs, attributes or {}, path)
            case "collections.OrderedDict", (list(pairs),), None | dict() as attributes:
                return self._ordered(pairs, attributes or {}, path)  # As Python 2 wrote it.
            case "collections.Counter", (dict(counts),), None:
                return self._mapping(tags.COUNTER, counts, path)
            case "collections.defaultdict", () | (Global() | None,), None if (
                factory := next(iter(call.args), None)
            ) in _FACTORIES:
                node = self._mapping(tags.DEFAULTDICT, _as_dict(call.pairs), path)
                return {**node, "a": factory and str(factory)}
            case "collections.deque", () | ((), int()), None:
                node = self._sequence(tags.DEQUE, call.elements, path)
                return {**node, "a": call.args[1] if call.args else None}
            case "argparse.Namespace", (), None | dict() as attributes:
                return self._mapping(tags.NAMESPACE, attributes or {}, path)
            case "builtins.set" | "builtins.frozenset", (list(members),), None:
                return self._set(call.name.removeprefix("builtins."), members)
            case "builtins.bytearray", () | (_,), None:
                if (data := as_bytes(call.args[0] if call.args else b"")) is not None:
                    return {"t": tags.BYTEARRAY, "p": [self._blob(data, path)]}
            case "builtins.complex", (float(), float()), None:
                return self._atom("complex", *call.args)
            case "builtins.range", (int(), int(), int()), None:
                return self._atom("range", *call.args)
            case "torch.Size", _, None:
                return self._atom("size", *integers(call))
            case "torch.device", (str(),) | (str(), int()), None:
                return self._atom("device", ":".join(map(str, call.args)))
            case "torch.serialization._get_layout", (str(layout),), None:
                return self._atom("layout", layout.removeprefix("torch."))
            case "torch.torch_version.TorchVersion", (str(),), _:
                return self._atom("torch_version", *call.args)
            case name, parts, None if (
                name.startswith("pathlib.")
                and (tag := _PATHS.get(name.rpartition(".")[2]))
                and all(type(part) is str for part in parts)
            ):
                flavour = PureWindowsPath if tag == "pure_windows_path" else PurePosixPath
                return self._atom(tag, str(flavour(*parts)))
            case name, _, _ if name.startswith("numpy."):
                return self._numpy(call, path)
        raise _HasNoNode

    def _sequence(self, tag: str, items: Any, path: KeyPath) -> dict[str, Any]:
        return {"t": tag, "v": [self.node(item, (*path, at)) for at, item in enumerate(items)]}

    def _set(self, tag: str, members: Any) -> Node:
        return {"t": tag, "p": sorted(self._inline_nodes(members), key=repr)}

    def _mapping(self, tag: str, mapping: dict[Any, Any], path: KeyPath) -> dict[str, Any]:
        keys = labels = list(mapping)
        if not all(map(walk.is_plain_key, keys)):
            nodes = self._inline_nodes(keys)
            labels = walk.path_keys([_spelled(key) for key in keys])
            keys = [
                key if walk.is_plain_key(key) else {"t": tags.KEY, "w": node, "a": label}
                for key, node, label in zip(keys, nodes, labels, strict=True)
            ]
        pairs = zip(labels, mapping.values(), strict=True)
        return {"t": tag, "k": keys, "v": [self.node(item, (*path, key)) for key, item in pairs]}

    def _ordered(self, pairs: Any, attributes: dict[Any, Any], path: KeyPath) -> Node:
        node = self._mapping(tags.ORDERED_DICT, _as_dict(pairs), path)
        match attributes.get("_metadata"):
            case None:
                return node
            case Call(Global("collections", "OrderedDict"), args=(found,)) | Call(pairs=found):
                metadata = _as_dict(found)
            case dict(metadata):
                pass
            case _:
                raise _HasNoNode
        stored = {}
        for prefix, entry in metadata.items():
            if type(prefix) is not str or type(entry) is not dict:
                raise _HasNoNode
            short = len(entry) == 1 and type(entry.get("version")) is int
            stored[prefix] = entry["version"] if short else self._inline_nodes([entry])[0]
        return {**node, "a": {"metadata": stored}}

    def _add(self, view: View, path: KeyPath, device: str = "cpu", flags: int = 0) -> Node:
        strides = stored_strides(view.shape, view.strides)
        entry = TensorEntry(path, view.dtype, view.shape, device, "other", flags, strides)
        return self._append(entry, whole(view))

    def _append(self, entry: TensorEntry, tiles: list[Tile] | CorruptCheckpointError) -> Node:
        if self._inline:
            raise _HasNoNode
        if len(self._checkpoint.entries) >= limits.TENSORS:
            raise NewerFormatError(f"it holds more than {limits.TENSORS} tensors")
        return self._checkpoint.add(entry, tiles)

    def _blob(self, data: bytes | bytearray, path: KeyPath) -> Node:
        self._spend(len(data))
        if self._inline or len(data) <= _INLINE_BYTES:
            return base64.b64encode(data).decode()
        return self._add(in_memory(data, "uint8", (len(data),)), path)

    def _tensor(self, value: Any, path: KeyPath) -> Node:
        """The node of any kind of tensor, or ``None`` for another value."""
        if type(value) not in (Call, Storage, Tiled, Lost):
            return None
        if type(value) is Tiled:
            return self._append(TensorEntry(path, value.dtype, value.shape, "cpu"), value.tiles)
        if type(value) is Lost:
            return self._append(TensorEntry(path, "uint8", (0,), "cpu"), value.error)
        node = self._dense(dense, path) if (dense := as_dense(value)) else self._known.get(value)
        if node is None and (node := self._composite(value, path)) is not None:
            self._known[value] = node
        if node is not None and self._inline:
            raise _HasNoNode
        return node

    def _dense(self, dense: Dense, path: KeyPath) -> Node:
        if dense.view not in self._known:
            self._known[dense.view] = self._add(dense.view, path, dense.device, dense.flags)
        node = self._known[dense.view]
        same = self._checkpoint.entries[node[0]].flags == dense.flags
        return list(node) if same else {"t": tags.VARIABLE, "w": list(node), "a": dense.flags}

    def _part(self, value: Any, path: KeyPath) -> Node:
        if (dense := as_dense(value)) is None:
            raise _HasNoNode
        return self._add(dense.view, path, dense.device)

    def _composite(self, call: Call, path: KeyPath) -> Node:
        match call.name.removeprefix("torch._utils."), call.args:
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, grad, *_):
                if (node := self._tensor(data, path)) is not None:
                    flags = IS_PARAMETER | REQUIRES_GRAD * (grad is True)
                    return {"t": tags.VARIABLE, "w": node, "a": flags}
            case "_rebuild_sparse_tensor", (Call(args=(str(layout),)), tuple(data)):
                return self._sparse(layout.removeprefix("torch."), data, path)
            case "_rebuild_qtensor", (
                Storage(quantized=str()) as storage,
                at,
                shape,
                strides,
                q,
                *_,
            ):
                return self._quantized(storage, at, integers(shape), strides, q, path)
        return None

    def _sparse(self, layout: str, data: tuple[Any, ...], path: KeyPath) -> Node:
        attributes: dict[str, Any] = {"layout": layout}
        if layout == "sparse_coo":
            names: tuple[str, ...] = ("indices", "values")
            attributes["coalesced"] = len(data) > 3 and data[3] is True
        elif layout.endswith("r"):
            names = ("crow_indices", "col_indices", "values")
        else:
            names = ("ccol_indices", "row_indices", "values")
        if len(data) <= len(names):
            raise MalformedError("a sparse tensor lacks some of its parts")
        parts = [self._part(part, (*path, name)) for name, part in zip(names, data, strict=False)]
        attributes["shape"] = list(integers(data[len(names)]))
        return {"t": tags.SPARSE, "p": parts, "a": attributes}

    def _quantized(
        self, storage: Storage, at: Any, shape: tuple[int, ...], strides: Any, q: Any, path: KeyPath
    ) -> Node:
        attributes: dict[str, Any] = {"dtype": storage.quantized, "shape": list(shape)}
        if (packing := _QUANTIZED_PACKING[str(storage.quantized)]) > 1:
            shape, strides = (-(-math.prod(shape) // packing),), (1,)
        view = View(storage.blob, storage.dtype, shape, integers(strides), at)
        values = self._add(view, (*path, "values"), storage.device)
        match q:
            case (_, float(scale), int(zero_point)):
                rest = [_scalar(scale), _scalar(zero_point)]
            case (_, scales, zero_points, int(axis)):
                attributes["axis"] = axis
                rest = [
                    self._part(scales, (*path, "scales")),
                    self._part(zero_points, (*path, "zero_points")),
                ]
            case _:
                raise MalformedError("a quantized tensor lacks its scale")
        return {"t": tags.QUANTIZED, "p": [values, *rest], "a": attributes}

    def _numpy(self, call: Call, path: KeyPath) -> Node:
        if (dtype := as_dtype(call)) is not None:
            return {"t": tags.NUMPY_DTYPE, "p": [], "a": dtype.str}
        if (scalar := as_scalar(call)) is not None:
            if scalar.dtype.kind in "US":
                return self._atom(f"numpy_{type(scalar.item()).__name__}", scalar.item())
            data = base64.b64encode(scalar.tobytes()).decode()
            return {"t": tags.NUMPY_SCALAR, "p": [data], "a": scalar.dtype.str}
        if self._inline:
            raise _HasNoNode
        if call not in self._known:
            if (array := as_array(call)) is None:
                raise _HasNoNode
            self._spend(array.nbytes)
            attributes = {"dtype": array.dtype.str, "shape": list(array.shape)}
            part = self._add(view_of(array), path)
            self._known[call] = {"t": tags.NDARRAY, "p": [part], "a": attributes}
        return self._known[call]

    def _pickle(self, value: Any, path: KeyPath) -> Node:
        parts: list[Node] = []
        positions: dict[int, int] = {}

        def outside(item: Any) -> tuple[str, int] | None:
            if type(item) is Call:
                _detach_subclass(item)
            if id(item) not in positions:
                try:
                    node = self._tensor(item, (*path, len(parts)))
                except _HasNoNode:
                    raise NewerFormatError("it holds a kind of tensor that is unknown") from None
                if node is None:
                    return None
                positions[id(item)] = len(parts) + 1
                parts.append(node)
            return "storage", positions[id(item)]  # torch 2.8's restricted unpickler takes no int.

        data, names = write_pickle(value, outside)
        suspects = [name for name in names if not name.startswith(_HELPERS)]
        name = next(iter(suspects or names), f"builtins.{type(value).__name__}")
        return {"t": tags.PICKLE, "p": [self._blob(data, path), *parts], "a": name}


def _detach_subclass(call: Call) -> None:
    """Make a subclass of ``Tensor`` start from a finished tensor, and not from a storage."""
    match call.name, call.args:
        case "torch._tensor._rebuild_from_type_v2", (
            Global() as rebuild,
            Global() as cls,
            (Storage(), *_) as args,
            state,
        ) if cls != Global("torch", "Tensor"):
            call.args = (Global("torch", "Tensor"), cls, (Call(rebuild, tuple(args)),), state)


def _as_dict(pairs: Any) -> dict[Any, Any]:
    try:
        return dict(pairs)
    except (TypeError, ValueError):
        raise MalformedError("a mapping of its pickle is malformed") from None


def _spelled(key: Any) -> Any:
    """Something with the ``repr`` of the key that a record stands for."""
    if type(key) is tuple:
        return tuple(map(_spelled, key))
    for found in as_bytes(key), as_scalar(key):
        if found is not None:
            return found
    return key


def _scalar(value: Any) -> Node:
    if type(value) is int and not -walk.INT_LIMIT <= value < walk.INT_LIMIT:
        return {"t": "int", "p": [f"{value:x}"]}
    if type(value) is float and not math.isfinite(value):
        return {"t": "float", "p": [struct.pack(">d", value).hex()]}
    if type(value) is str and not walk.is_plain_key(value):
        return {"t": "str", "p": [value.encode(errors="surrogatepass").hex()]}
    return value
