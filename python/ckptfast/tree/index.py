"""The flat list of a tree's tensors, in which tied tensors appear once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from operator import add, neg
from typing import Any

import torch
from torch import nn

from ckptfast.format import boxes, limits, tags
from ckptfast.format.boxes import Strides
from ckptfast.format.nodes import Node
from ckptfast.format.schema import (
    IS_PARAMETER,
    ITEM_SIZES,
    REQUIRES_GRAD,
    Kind,
    TensorEntry,
    shape_fits,
)
from ckptfast.markers import Sharded
from ckptfast.records import KeyPath
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_dtensor, local_tensor, sharding_facts
from ckptfast.tree.refusal import Refusal
from ckptfast.tree.registry import qualified_name

DTYPE_NAMES = {vars(torch)[name]: name for name in ITEM_SIZES if name in vars(torch)}
View = tuple[int, int, Strides]
"""The id of a tensor, its offset in its storage in bytes, and its strides."""

MODULE_KINDS = frozenset(("weight", "buffer"))
"""Their attributes are not saved, as in torch, where ``state_dict()`` detaches each tensor."""
_UNSEEN = None, None
_new_entry: Any = tuple.__new__  # Three times as fast as the constructor of a NamedTuple.


def flags_of(tensor: torch.Tensor) -> int:
    """Return the stored flags that say whether it is a ``Parameter`` and requires a gradient."""
    return IS_PARAMETER * isinstance(tensor, nn.Parameter) | REQUIRES_GRAD * tensor.requires_grad


def with_flags(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    """Return the tensor as a ``Parameter``, or with ``requires_grad``, as the stored flags say."""
    grad = bool(flags & REQUIRES_GRAD)
    return nn.Parameter(tensor, grad) if flags & IS_PARAMETER else tensor.requires_grad_(grad)


def view_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tied tensors, while both are alive."""
    memory = tensor.data_ptr() or (tensor.untyped_storage()._cdata, tensor.storage_offset())
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return memory, tensor.device, layout


def same_bits(one: torch.Tensor, two: torch.Tensor) -> bool:
    """Return whether two tensors have the same dtype, shape and bytes, so that NaN equals NaN."""
    if (one.dtype, one.shape) != (two.dtype, two.shape):
        return False
    dense = (t.detach().resolve_conj().resolve_neg().contiguous() for t in (one, two))
    return torch.equal(*(t.as_strided((t.numel(),), (1,)).view(torch.uint8) for t in dense))


def _dtensor_key(tensor: Any) -> Hashable:
    """Return a key that is equal for tied ``DTensor``s."""
    local = local_tensor(tensor)
    # By storage and not by address, so that a rank whose shard is empty decides as the others do.
    memory = local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()
    return memory, local.dtype, tensor.shape, tensor.placements, tensor.device_mesh


def dtensor_addresses(
    storages: Iterable[torch.UntypedStorage], offsets: Iterable[int]
) -> Iterator[int]:
    """Yield what stands for each ``DTensor``'s address, given where its local tensor begins.

    Tied ones have the same, even where their shards are empty, since torch keeps one Python object
    for each storage. It is negative, unlike an address.
    """
    return map(neg, map(add, map(id, storages), offsets))


def check_dense(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose memory is not simply its elements."""
    if type(tensor) not in PLAIN_TENSORS:
        raise Refusal(
            f"its shard is a {qualified_name(type(tensor))}, a subclass of Tensor whose memory may "
            "not be its value. Convert it to a plain tensor."
        )
    if tensor.is_meta:
        raise Refusal(
            "it is on the meta device and has no data. Materialise it first (to_empty(), then "
            "initialise or restore it), or leave it out."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in DTYPE_NAMES:
        what = "nested" if tensor.is_nested else f"{tensor.layout}, {tensor.dtype}"
        raise Refusal(
            f"this kind of tensor ({what}) is not supported here. Convert it to a dense one."
        )
    try:
        tensor.data_ptr()
        tensor.untyped_storage()
    except RuntimeError as error:
        raise Refusal(
            f"its memory cannot be read ({error}). Save outside torch.func transforms and tracing."
        ) from error
    if lacks_memory(tensor):
        raise Refusal(
            "its storage has been freed or shrunk, as sharding and offloading libraries do. "
            "Gather it first, or save the module that owns it."
        )


def lacks_memory(tensor: torch.Tensor) -> bool:
    """Return whether a strided tensor on a CPU or a GPU has no room for its elements."""
    if not tensor.numel() or not (tensor.is_cpu or tensor.is_cuda):
        return False
    try:
        storage = tensor.untyped_storage()
        if (type(tensor) not in PLAIN_TENSORS and storage.device.type == "meta") or (
            not storage.data_ptr()
        ):
            return True
    except RuntimeError:  # A subclass that wraps other tensors.
        return True
    span = tensor.numel() if tensor.is_contiguous() else boxes.span(tensor.shape, tensor.stride())
    return tensor.storage_offset() + span > storage.nbytes() // tensor.itemsize


class _Ties:
    """The tensors seen on one side of ``PerRank``."""

    def __init__(self) -> None:
        self.first_at: dict[int, int] = {}
        """The first id at each address. Only if an address recurs is a whole key worked out."""
        self.by_key: dict[Hashable, Any] = {}


class TensorIndex:
    """Numbers the tensors that a walk meets. ``tensors[i]`` is the value of ``entries[i]``."""

    def __init__(self) -> None:
        self.entries: list[TensorEntry] = []
        self.tensors: list[Any] = []
        self.per_rank: set[int] = set()
        self.views: list[View] = []
        """The tensors that may overlap others: each but the first that fills a whole storage."""
        self.shardings: list[Any] = []
        """The id of each sharded tensor, and all else that decides which parts this rank holds."""
        self.with_attributes: list[tuple[KeyPath, dict[str, Any]]] = []
        """The values that have Python attributes, with those."""
        self._shared, self._own = _Ties(), _Ties()
        self.ties = self._shared
        self._shapes: dict[tuple[int, ...], tuple[Any, Any]] = {}
        """Those that are known to be within the limits for every dtype, with row-major strides."""
        self._devices: dict[torch.device, str] = {}

    @property
    def is_per_rank(self) -> bool:
        """Whether the walk is under a ``PerRank``."""
        return self.ties is self._own

    def set_per_rank(self, per_rank: bool) -> bool:
        """Say whether what follows is under a ``PerRank``. Returns the previous setting."""
        before = self.is_per_rank
        self.ties = self._own if per_rank else self._shared
        return before

    @contextmanager
    def privately(self) -> Iterator[None]:
        """Count the tensors that the block adds as under a ``PerRank``."""
        before = self.set_per_rank(True)
        try:
            yield
        finally:
            self.set_per_rank(before)

    def add_dense(self, tensor: torch.Tensor, path: KeyPath, kind: Kind, flags: int) -> Node:
        """Add a plain Tensor or Parameter and return its node; ``None`` if it is not dense.

        Most of the time of ``flatten`` is spent here.
        """
        try:
            address = tensor.data_ptr()
            dtype = DTYPE_NAMES[tensor.dtype]
            size, found = tensor.shape, tensor.stride()
            room = tensor.untyped_storage().nbytes()
        except (RuntimeError, KeyError):
            return None
        shape, row_major = self._shapes.get(size, _UNSEEN)
        if skip := tensor.storage_offset():
            skip *= tensor.itemsize
        steps: Strides | None = None
        nbytes = tensor.nbytes
        if address in (0, skip) or room < skip + nbytes or found != row_major:
            check_dense(tensor)
            steps = boxes.stored_strides(size, found)
        if kind not in MODULE_KINDS and (attributes := tensor.__dict__):
            self.with_attributes.append((path, attributes))
        ties = self.ties
        number = len(self.entries)
        if not address or ties.first_at.setdefault(address, number) != number:
            key, room = view_key(tensor), -1
            first = ties.first_at.get(address)
            if first is not None and view_key(self.tensors[first]) == key:
                return self._repeat_node(first, kind, flags)
            if ties.by_key.setdefault(key, number) != number:
                return self._repeat_node(ties.by_key[key], kind, flags)
        if shape is None:
            shape = tuple(size)
            if shape_fits(shape, "complex128"):
                self._shapes[shape] = shape, boxes.row_major(shape)
            else:
                _check_shape(shape, dtype)
        if number >= limits.TENSORS:
            raise _too_many()
        device = "cpu" if tensor.is_cpu else self._device_name(tensor.device)
        fields = path, dtype, shape, device, kind, flags, steps
        if room != nbytes and address:
            self.views.append((number, int(skip), found))
        self.entries.append(_new_entry(TensorEntry, fields))
        self.tensors.append(tensor)
        if ties is self._own:
            self.per_rank.add(number)
        return [number]

    def add_known(
        self, tensors: list[torch.Tensor], addresses: list[int], entries: list[TensorEntry]
    ) -> bool:
        """Add tensors whose entries are known. Return false if one may be tied or is empty."""
        numbers = range(len(self.entries), len(self.entries) + len(tensors))
        found, first_at = dict(zip(addresses, numbers, strict=True)), self.ties.first_at
        if len(found) < len(tensors) or 0 in found or not first_at.keys().isdisjoint(found):
            return False
        first_at.update(found)
        self.entries += entries
        self.tensors += tensors
        if self.is_per_rank:
            self.per_rank.update(numbers)
        return True

    def add_dtensor(self, tensor: Any, path: KeyPath, kind: Kind, flags: int) -> Node:
        """Return the node of a ``DTensor`` whose local tensor is plain, adding it if it is new."""
        local, ties, number = local_tensor(tensor), self.ties, len(self.entries)
        check_dense(local)
        if (first := self._tied_dtensor(tensor, ties)) is not None:
            return self._repeat_node(first, kind, flags)
        node = self._append(tensor, local, tensor.shape, path, kind, flags)
        [address] = dtensor_addresses([local.untyped_storage()], [int(local.storage_offset())])
        if ties.first_at.setdefault(address, number) != number:
            ties.by_key[_dtensor_key(tensor)] = number
        self.shardings.append((number, local.shape, sharding_facts([tensor])))
        return node

    def _tied_dtensor(self, tensor: Any, ties: _Ties) -> int | None:
        """Return the id of the ``DTensor`` among ``ties`` that this one is tied to, if any."""
        local = local_tensor(tensor)
        [address] = dtensor_addresses([local.untyped_storage()], [int(local.storage_offset())])
        if (first := ties.first_at.get(address)) is None:
            return None
        key = _dtensor_key(tensor)
        return first if _dtensor_key(self.tensors[first]) == key else ties.by_key.get(key)

    def add_sharded(self, shard: Sharded, path: KeyPath, kind: Kind) -> Node:
        """Return the node of a ``Sharded`` or a ``FlatShard``, adding it if it is new.

        It is tied only to itself: empty slices of one buffer would look tied on some ranks only.
        """
        for part, _ in shard.boxes:
            check_dense(part)
        if (first := self.ties.by_key.get(id(shard))) is not None:
            return self._repeat_node(first, kind, 0)
        node = self._append(shard, shard.local, shard.global_shape, path, kind, 0)
        number = self.ties.by_key[id(shard)] = len(self.entries) - 1
        self.shardings += [(number, part.shape, (type(shard), at)) for part, at in shard.boxes]
        return node

    def add_part(self, tensor: torch.Tensor, path: KeyPath, kind: Kind) -> Node:
        """Add a tensor that is part of another value, and is tied to nothing. Return its node."""
        return self._append(tensor, tensor, tensor.shape, path, kind, 0)

    def numbers_at(self, address: int) -> list[int]:
        """Return the id of the first tensor at an address, outside ``PerRank`` and under it."""
        sides = (self._shared, self._own)
        return [ties.first_at[address] for ties in sides if address in ties.first_at]

    def addresses(self) -> list[int]:
        """Return the addresses that ``numbers_at`` knows."""
        return [*self._shared.first_at, *self._own.first_at]

    def holds(self, tensor: torch.Tensor) -> bool:
        """Return whether this tensor, or one tied to it, has been added."""
        sides = (self._shared, self._own)
        if any(id(tensor) in ties.by_key for ties in sides):
            return True
        if is_dtensor(tensor):
            return type(local_tensor(tensor)) in PLAIN_TENSORS and any(
                self._tied_dtensor(tensor, ties) is not None for ties in sides
            )
        try:
            return any(tensor.data_ptr() in ties.first_at for ties in sides) or not tensor.numel()
        except RuntimeError:
            return False

    def _append(
        self,
        value: Any,
        local: torch.Tensor,
        shape: tuple[int, ...],
        path: KeyPath,
        kind: Kind,
        flags: int,
    ) -> Node:
        """Add ``value``, of the global ``shape``, whose bytes are in ``local``. Return its node."""
        number = len(self.entries)
        if number >= limits.TENSORS:
            raise _too_many()
        dtype, shape = DTYPE_NAMES[local.dtype], tuple(shape)
        _check_shape(shape, dtype)
        device = self._device_name(local.device)
        steps = None
        if local.stride() != boxes.row_major(local.shape):
            own = boxes.stored_strides(local.shape, local.stride())
            steps = boxes.stored_strides(shape, boxes.resize_strides(local.shape, own, shape))
        self.entries.append(TensorEntry(path, dtype, shape, device, kind, flags, steps))
        self.tensors.append(value)
        if self.is_per_rank:
            self.per_rank.add(number)
        return [number]

    def _repeat_node(self, number: int, kind: Kind, flags: int) -> Node:
        """Return the node of a further reference to the tensor with the id ``number``."""
        entry = self.entries[number]
        if entry.kind == "other" and kind != "other":
            self.entries[number] = entry._replace(kind=kind)
        return [number] if flags == entry.flags else {"t": tags.VARIABLE, "w": [number], "a": flags}

    def _device_name(self, device: torch.device) -> str:
        if device not in self._devices:
            self._devices[device] = str(device)
        return self._devices[device]


def _check_shape(shape: tuple[int, ...], dtype: str) -> None:
    """Refuse a shape that is past the limits of the format."""
    if not shape_fits(shape, dtype):
        raise Refusal(
            f"its shape {shape} is past the limits of {limits.DIMENSIONS} dimensions and "
            f"{limits.TENSOR_BYTES} bytes. Reshape or split it; if it is expanded, save its base."
        )


def _too_many() -> Refusal:
    """Return the refusal for a state with more tensors than the format allows."""
    return Refusal(
        f"a checkpoint holds at most {limits.TENSORS} tensors. Stack small ones into larger ones."
    )
