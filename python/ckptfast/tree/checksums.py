"""Checksums of the tensors that a checkpoint depends on but does not hold.

A checksum is a weighted sum of a tensor's elements, so the checksums of its shards add up to that
of the whole, however it is cut. It is computed on the tensor's own device. The formula is in
docs/reference/format.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash

from ckptfast.format.boxes import Shape, block_boxes, origin, stretch_boxes
from ckptfast.format.schema import MalformedError
from ckptfast.markers import Sharded
from ckptfast.tree.dtensors import PLAIN_TENSORS, is_sharded, local_boxes, local_tensor
from ckptfast.tree.index import lacks_memory

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HOST_BLOCK, _DEVICE_BLOCK = 1 << 17, 1 << 22
"""Elements that are summed at a time. On the host they should stay in the cache."""
_COPIED_BLOCK = 1 << 20
_MASK = (1 << 64) - 1

_cache: WeakKeyDictionary[Any, dict[Any, tuple[Any, Checksum]]] = WeakKeyDictionary()
"""By storage and then by view: the hashes of a tensor's bytes, and its checksum."""


class Checksum(NamedTuple):
    """The checksum of the part of a tensor that one rank holds."""

    form: str
    """The dtype and the shape of the whole tensor, as in ``float32[8, 4]``."""
    start: int
    """The row-major position of the part's first element."""
    elements: int
    value: int

    def __str__(self) -> str:
        return f"{self.form}:{self.start}:{self.elements}:{self.value:016x}"

    @staticmethod
    def parse(text: Any) -> Checksum:
        """Return the checksum whose ``str`` is this text, or raise ``MalformedError``."""
        try:
            form, start, elements, value = text.split(":")
            return Checksum(form, int(start), int(elements), int(value, 16))
        except (AttributeError, ValueError):
            raise MalformedError("it has a malformed checksum of a tensor") from None


def combined(parts: Iterable[Checksum]) -> tuple[int, int]:
    """Return the number of elements and the checksum of a whole tensor, from those of its shards.

    Of several replicas of a shard, only the first counts.
    """
    distinct: dict[tuple[int, int], int] = {}
    for part in parts:
        distinct.setdefault((part.start, part.elements), part.value)
    return sum(elements for _, elements in distinct), sum(distinct.values()) & _MASK


def checksum(tensor: torch.Tensor | Sharded) -> Checksum:
    """Read every element of this rank's part of a tensor, and return its checksum."""
    shape = tensor.global_shape if isinstance(tensor, Sharded) else tuple(tensor.shape)
    local = local_tensor(tensor)
    form = f"{str(local.dtype).removeprefix('torch.')}{list(shape)}"
    is_split = is_sharded(tensor) and _is_plain(local)
    boxes = local_boxes(tensor) if is_split else [(p, (0,) * p.dim()) for p in _plain_parts(local)]
    start = origin(boxes[0][1], shape) if is_split and boxes else 0
    value = sum(_sum_of_box(*box) for box in boxes)
    return Checksum(form, start, local.numel(), value & _MASK)


def cached_checksums(tensors: Sequence[torch.Tensor | Sharded]) -> list[Checksum]:
    """Return the tensors' checksums. A quicker hash shows whether the last one of each holds.

    Every element is read each time, since a write through ``.data`` leaves no other sign. A GPU
    hashes all its tensors at once.
    """
    parts = list(map(_parts_to_hash, tensors))
    if on_gpus := [_in_memory_order(part) for own in parts for part in own if not part.is_cpu]:
        from ckptfast.pipeline.hashing import hash_gpu_tensors  # A load need not import the writer.

        from_gpus = iter(hash_gpu_tensors(on_gpus, "their checksums"))
    results = []
    for tensor, own in zip(tensors, parts, strict=True):
        hashes = [_quick_hash(part) if part.is_cpu else next(from_gpus) for part in own]
        if not own or None in hashes:
            results.append(checksum(tensor))
            continue
        local, views = local_tensor(tensor), _cache.setdefault(own[0].untyped_storage(), {})
        view = type(tensor), local.dtype, own[0].storage_offset(), local.shape, own[0].stride()
        if view not in views or views[view][0] != hashes:
            views[view] = hashes, checksum(tensor)
        results.append(views[view][1])
    return results


def _parts_to_hash(tensor: torch.Tensor | Sharded) -> list[torch.Tensor]:
    """Return the dense tensors that hold this rank's part of a tensor, unless one is empty."""
    local = local_tensor(tensor)
    is_dense = type(local) in PLAIN_TENSORS and _is_plain(local)
    parts = [local.detach()] if is_dense else list(_plain_parts(local))
    return parts if all(part.numel() and not part.is_meta for part in parts) else []


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view whose dimensions have descending strides."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _quick_hash(tensor: torch.Tensor) -> bytes:
    """Hash a host tensor's elements in the order of their memory, copying one block at most."""
    tensor = _in_memory_order(tensor)
    if tensor.is_contiguous():
        return xxhash.xxh3_128_digest(_as_integers(tensor).numpy().data)
    state = xxhash.xxh3_128()
    for starts, sizes in block_boxes(tuple(tensor.shape), _COPIED_BLOCK):
        block = tensor[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
        state.update(_as_integers(block).contiguous().numpy().data)
    return state.digest()


def has_values(tensor: Any) -> bool:
    """Return whether a tensor's elements can be read: it is not lazy, meta, nested or freed."""
    local = local_tensor(tensor)
    if torch.nn.parameter.is_lazy(local) or local.is_meta or local.is_nested:
        return False
    if hasattr(local, "__tensor_flatten__"):  # A kernel that read a freed part would end the run.
        return not any(map(lacks_memory, _plain_parts(local)))
    has_own_memory = type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not (has_own_memory and local.layout == torch.strided and lacks_memory(local))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is dense, and neither quantized nor a wrapper of other tensors."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_quantized)


def _plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield the dense tensors that hold the value of a sparse, quantized or wrapping one."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif tensor.is_quantized:
        yield tensor.int_repr()
    elif tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        yield from (entries.values(), entries.indices())
    elif not tensor.is_meta:
        yield tensor.detach().as_subclass(torch.Tensor)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's bits as signed integers. A complex number becomes a pair."""
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _sum_of_box(box: torch.Tensor, offsets: Shape) -> int:
    """Return the weighted sum of a block that lies at ``offsets`` in the whole tensor."""
    bits = _as_integers(box)
    offsets = (*offsets, 0)[: bits.dim()]  # A complex number has become a pair.
    shape, count = tuple(bits.shape), math.prod(bits.shape)
    limit = _HOST_BLOCK if bits.is_cpu else _DEVICE_BLOCK
    limit -= limit % shape[-1] if shape and 0 < shape[-1] < limit else 0  # Whole rows are quicker.
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    for at in range(0, count, limit):
        for starts, sizes in stretch_boxes(shape, at, min(at + limit, count)):
            block = bits[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
            # Two changes of the top bit alone would cancel.
            block = block ^ (block >> 32) if block.dtype == torch.int64 else block.long()
            for dim in reversed(range(len(shape))):
                weights = _weights(dim, offsets[dim] + starts[dim], sizes[dim], block.device)
                block = block.mul_(weights).sum(-1)
            total = total + block
    return int(total)


@functools.lru_cache(maxsize=16)
def _weights(dim: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """Return an odd pseudo-random factor for each index along a dimension."""
    mixed = np.arange(start + 1, start + count + 1, dtype=np.uint64) + np.uint64(dim << 56)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64)).to(device)
