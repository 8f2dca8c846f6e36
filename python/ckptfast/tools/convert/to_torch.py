"""Streams a tree into the zip archive that ``torch.load`` reads.

The object is built around meta tensors and pickled. Their data then follows in bounded pieces.
"""

from __future__ import annotations

import io
import itertools
import pickle
import pickletools
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable
from contextlib import closing
from typing import IO, Any, NamedTuple, cast

import torch

from ckptfast.errors import CorruptCheckpointError, UnsupportedTypeError, option
from ckptfast.format import tags
from ckptfast.format.contents import dict_node
from ckptfast.format.nodes import Node
from ckptfast.format.schema import TensorEntry
from ckptfast.format.tags import PER_RANK
from ckptfast.format.walk import children, leaves, rewrite, tensor_ids, without_wrapper
from ckptfast.reading.batches import stream
from ckptfast.reading.checkpoint import Checkpoint
from ckptfast.reading.fill import CPU, META, new_tensor, requests_for
from ckptfast.reading.foreign.torchfile import STORAGE_DTYPES
from ckptfast.records import KeyPath, describe_keys
from ckptfast.reports import ConvertResult
from ckptfast.tools.convert.conversion import Conversion, Output
from ckptfast.tools.derived import DerivedCheckpoint
from ckptfast.tree.build import build
from ckptfast.tree.links import Links

_STORAGE_CLASSES = {dtype: f"{name}Storage" for name, dtype in STORAGE_DTYPES.items()}
_ALIGNMENT = 64
_ZIP64_FROM = 1 << 30
_BUILT_IN = ("builtins.", "collections.")
_WEIGHTS_ONLY = {
    *("collections OrderedDict", "collections Counter", "_codecs encode"),
    "torch._tensor _rebuild_from_type_v2",
    *("__builtin__ set", "__builtin__ complex", "__builtin__ bytearray"),
}


def write(conversion: Conversion, tree: Node) -> ConvertResult:
    """Write a tree and its tensors as a ``torch.save`` file."""
    checkpoint = conversion.checkpoint
    plain: list[KeyPath] = []
    tree = _without_our_classes(tree, plain)
    links = _links_of(checkpoint, tree)
    attributes: list[Node] = []

    def saved_attributes(node: Node) -> Node:
        """Return attributes without those that are damaged, or that load as placeholders."""
        saved = {
            str(name): items
            for name, items in children(node)
            if children(items) and conversion.lost.isdisjoint(tensor_ids(items))
        }
        attributes.append(_without_our_classes(dict_node(saved), plain))
        return attributes[-1]

    by_path = links.by_path.map_attributes(saved_attributes)
    if plain:
        conversion.notes.append(f"Objects and classes became plain values: {describe_keys(plain)}.")
    of_attributes = [id_ for node in attributes for id_ in tensor_ids(node)]
    ids = list(dict.fromkeys(tensor_ids(tree) + of_attributes))
    # The parts of sparse tensors, arrays and pickles are needed to build those.
    parts = {id_ for _, node in leaves(tree) if type(node) is dict for id_ in tensor_ids(node)}
    # A cast gives each view memory of its own, as it does in torch.
    views = set() if conversion.settings.dtype else links.view_ids()
    parts |= views
    with conversion.metered(ids) as meter:
        tensors = {id_: new_tensor(checkpoint, id_, CPU if id_ in parts else META) for id_ in ids}
        checkpoint.read(requests_for(tensors), meter)
        links.share_memory({id_: tensors[id_] for id_ in views})
        value = build(
            tree,
            tensors.__getitem__,
            allow_pickle=conversion.settings.allow_pickle,
            links=by_path,
        )
        streamed = [id_ for id_ in ids if id_ not in parts]
        untyped = _storages_of_several_dtypes(tensors[id_] for id_ in views)
        pickler = _Pickler({id_: tensors[id_] for id_ in streamed}, checkpoint.tensors, untyped)
        data = pickler.dumps(value)
        if needed := _beyond_weights_only(data):
            conversion.notes.append(
                f"torch.load needs weights_only=False for it, since it refers to {needed}."
            )
        with (
            conversion.output(len(data) + conversion.raw_bytes(ids)) as output,
            zipfile.ZipFile(cast(IO[bytes], output), "w") as archive,
        ):
            for name, content in ("data.pkl", data), ("byteorder", b"little"), ("version", b"3\n"):
                _add_member(archive, output, name, len(content), [content])
            for key, storage in pickler.in_memory.values():
                _add_storage(archive, output, key, storage)
            row_major = [id_ for id_ in streamed if checkpoint.tensors[id_].strides is None]
            for id_ in sorted(set(streamed) - set(row_major)):  # Each is rearranged in memory.
                tensor = new_tensor(checkpoint, id_, CPU)
                checkpoint.read(requests_for({id_: tensor}), meter)
                _add_storage(archive, output, str(id_), tensor.untyped_storage())
            with closing(stream(checkpoint, row_major, meter)) as pieces:
                for id_, own in itertools.groupby(pieces, lambda piece: piece[0]):
                    size = checkpoint.tensors[id_].nbytes
                    _add_member(archive, output, f"data/{id_}", size, (data for _, data in own))
    return conversion.result(ids, output.size)


def _links_of(checkpoint: Checkpoint, tree: Node) -> Links:
    """Return the links between a tree's values. A salvage goes on if their record is damaged."""
    if isinstance(checkpoint, DerivedCheckpoint):
        return Links(checkpoint.source.extra, tree)
    try:
        return Links(checkpoint.extra, tree)
    except CorruptCheckpointError:
        return Links(None, tree)


def _without_our_classes(tree: Node, plain: list[KeyPath]) -> Node:
    """Return the tree with objects, enums and ``PerRank`` wrappers replaced by plain values.

    The file must load where neither ckptfast nor the classes registered with it are known. The
    key paths of what has changed are added to ``plain``.
    """

    def change(node: Node, path: KeyPath) -> Node:
        match node:
            case {"t": tags.OBJECT | tags.OMEGACONF | tags.INSTANCE}:
                plain.append(path)
                return node["w"]
            case {"t": tags.ENUM, "p": [name, value, is_value]}:
                plain.append(path)
                return value if is_value or name is None else name
            case {"t": tags.SET | tags.FROZENSET, "p": list(members)}:
                return {**node, "p": [hashable(member, path) for member in members]}
            case {"k": list(keys)} if dict in map(type, keys):
                node = {**node, "k": [hashable(key, path) for key in keys]}
        match node:
            case {"t": tags.NAME, "p": [str(name)]} if not name.startswith(_BUILT_IN):
                plain.append(path)
                return name
            case {"t": tags.DEFAULTDICT, "a": str(name)} if not name.startswith(_BUILT_IN):
                plain.append(path)
                return {**node, "a": None}
        return without_wrapper(node, PER_RANK)

    def hashable(key: Node, path: KeyPath) -> Node:
        """Return a key or set member as a plain value that can still be hashed."""

        def as_key(node: Node, _: KeyPath) -> Node:
            if node["t"] == tags.INSTANCE:
                plain.append(path)
                return {"t": tags.TUPLE, "v": [field for _, field in children(node)]}
            return change(node, path) if node["t"] in (tags.ENUM, tags.FROZENSET) else node

        return rewrite(key, as_key)

    return rewrite(tree, change)


def _storages_of_several_dtypes(views: Iterable[torch.Tensor]) -> set[int]:
    """Return the storages that must be pickled as bytes, since ``torch.load`` types each once."""
    pairs = {(view.untyped_storage()._cdata, view.dtype) for view in views}
    return {storage for storage, count in Counter(at for at, _ in pairs).items() if count > 1}


class _Streamed(NamedTuple):
    """The persistent id of a storage whose bytes come later."""

    saved: tuple[Any, ...]


class _Pickler(pickle.Pickler):
    """Pickles as ``torch.save`` does, with meta tensors standing for data that is written later."""

    def __init__(
        self, streamed: dict[int, torch.Tensor], entries: list[TensorEntry], untyped: set[int]
    ) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, protocol=2)
        self._ids = {tensor.untyped_storage()._cdata: id_ for id_, tensor in streamed.items()}
        self._entries, self._untyped = entries, untyped
        self.in_memory: dict[int, tuple[str, torch.UntypedStorage]] = {}
        """The storages that are in memory, with their keys."""

    def dumps(self, value: Any) -> bytes:
        """Return the pickle of a value. Raise ``UnsupportedTypeError`` if it cannot be pickled."""
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnsupportedTypeError(
                f"torch.save's format cannot hold one of the values ({error}). Leave it out with "
                f"{option('exclude')}."
            ) from error
        return self._buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        """Pickle the tensors that torch itself cannot, with their attributes as it would."""
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        if (reduced := self._reduce(value)) is NotImplemented or not vars(value):
            return reduced
        rebuild, arguments = reduced
        return torch._tensor._rebuild_from_type_v2, (rebuild, torch.Tensor, arguments, vars(value))

    def _reduce(self, value: torch.Tensor) -> Any:
        """Reduce a meta tensor to a CPU tensor whose storage is named after its id.

        A view of one of the ``untyped`` storages keeps its own dtype.
        """
        memory = value.untyped_storage()
        hooks: OrderedDict[int, Any] = OrderedDict()
        layout = (
            value.storage_offset(),
            tuple(value.shape),
            value.stride(),
            value.requires_grad,
            hooks,
        )
        if memory._cdata in self._untyped:
            return torch._utils._rebuild_tensor_v3, (memory, *layout, value.dtype)
        if (id_ := self._ids.get(memory._cdata)) is None:
            return NotImplemented
        entry = self._entries[id_]
        if entry.dtype in _STORAGE_CLASSES:
            cls = getattr(torch, _STORAGE_CLASSES[entry.dtype])
            storage = _Streamed(("storage", cls, str(id_), "cpu", value.numel()))
            return torch._utils._rebuild_tensor_v2, (storage, *layout)
        storage = _Streamed(("storage", torch.UntypedStorage, str(id_), "cpu", entry.nbytes))
        return torch._utils._rebuild_tensor_v3, (storage, *layout, value.dtype)

    def persistent_id(self, value: Any) -> Any:
        """Return the id by which ``torch.load`` finds a storage, or ``None`` for other values."""
        if type(value) is _Streamed:
            return value.saved
        if type(value) is torch.TypedStorage:
            cls, count = getattr(torch, str(value._pickle_storage_type())), value._size()
            value = value._untyped_storage
        elif type(value) is torch.UntypedStorage:
            cls, count = torch.UntypedStorage, value.nbytes()
        else:
            return None
        key = str(len(self._entries) + len(self.in_memory))
        return (
            "storage",
            cls,
            self.in_memory.setdefault(value._cdata, (key, value.cpu()))[0],
            "cpu",
            count,
        )


def _beyond_weights_only(data: bytes) -> str | None:
    """Return the first global in a pickle that ``torch.load`` refuses by default, if any."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL" and argument not in _WEIGHTS_ONLY:
            module, _, name = str(argument).partition(" ")
            if module not in ("torch", "torch._utils", "torch.storage", "torch.serialization"):
                return f"{module}.{name}"
    return None


def _add_storage(
    archive: zipfile.ZipFile, output: Output, key: str, storage: torch.UntypedStorage
) -> None:
    """Add the bytes of a CPU storage to the archive as ``data/<key>``."""
    memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data
    _add_member(archive, output, f"data/{key}", len(memory), [memory])


def _add_member(
    archive: zipfile.ZipFile,
    output: Output,
    name: str,
    size: int,
    blocks: Iterable[bytes | memoryview],
) -> None:
    """Add a member whose data is aligned, as ``torch.load(mmap=True)`` wants."""
    info = zipfile.ZipInfo(f"archive/{name}")
    large = size >= _ZIP64_FROM
    header = 30 + len(info.filename) + 4 + 20 * large
    padding = -(output.size + header) % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as member:
        for block in blocks:
            member.write(block)
