"""Fills tensors from the views of a foreign checkpoint, in bounded memory."""

from __future__ import annotations

import ctypes
import operator
import queue
from collections.abc import Callable, Sequence

import torch

from ckptfast.errors import CorruptCheckpointError
from ckptfast.format.boxes import intersect, relative
from ckptfast.format.schema import ITEM_SIZES, TensorEntry
from ckptfast.overflow import check_cast
from ckptfast.pipeline.resources import cores
from ckptfast.pipeline.staging import copy_bits, cut, prefault
from ckptfast.reading.checkpoint import Request
from ckptfast.reading.fill import KEEP_DTYPE
from ckptfast.reading.foreign.views import BLOCK, Tile, View, is_dense, span
from ckptfast.records import KeyPath
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import Latch, in_parallel

Advance = Callable[[int], None]
_Part = tuple[int, KeyPath, View, int, torch.Tensor]
"""The position of a request, its key, a view, where in it to start, and what it fills."""
_SMALL = 256 << 10  # Below this, a local read costs less than handing it to a thread.


def fill(
    tiles: Sequence[Sequence[Tile] | CorruptCheckpointError],
    entries: Sequence[TensorEntry],
    requests: Sequence[Request],
    meter: Meter,
) -> dict[int, CorruptCheckpointError]:
    """Fill the requests, and give the damage that some met, by position."""
    damage: dict[int, CorruptCheckpointError] = {}
    large: list[_Part] = []
    copies: list[_Part] = []
    claimed: set[int] = set()
    remote = False
    for position, (tensor, into, offsets) in enumerate(requests):
        try:
            for view, offset, part in _overlaps(tiles[tensor], into.detach(), offsets):
                slow = view.blob.handle.remote
                worth_it = (slow or part.nbytes >= _SMALL) and _is_raw(view, part)
                if worth_it and part.data_ptr() not in claimed:
                    claimed.add(part.data_ptr())  # Tied targets must not be filled side by side.
                    large.append((position, entries[tensor].path, view, offset, part))
                    remote |= slow
                else:
                    copies.append((position, entries[tensor].path, view, offset, part))
        except CorruptCheckpointError as error:
            damage[position] = error
    damage |= _in_threads(large, meter, 16 if remote else min(8, cores()))
    for rest in copies:
        if rest[0] not in damage and (found := _attempt(rest, meter.advance)):
            damage[rest[0]] = found
    torch.autograd.graph.increment_version([request.into for request in requests])
    return dict(sorted(damage.items()))


def _overlaps(
    tiles: Sequence[Tile] | CorruptCheckpointError,
    into: torch.Tensor,
    offsets: tuple[int, ...] | None,
) -> list[tuple[View, int, torch.Tensor]]:
    """For each tile that a box meets: its view, where in it to start, and what it fills."""
    if isinstance(tiles, CorruptCheckpointError):
        raise tiles.with_traceback(None)  # Each raise would lengthen the old one.
    origin = offsets or (0,) * into.dim()
    found = []
    for tile in tiles:
        if common := intersect((origin, tuple(into.shape)), (tile.offsets, tile.shape)):
            view, starts = tile.view(), relative(common, tile.offsets)[0]
            offset = view.offset + sum(map(operator.mul, starts, view.strides))
            found.append((view, offset, cut(into, relative(common, origin))))
    return found


def _in_threads(parts: list[_Part], meter: Meter, width: int) -> dict[int, CorruptCheckpointError]:
    """Progress is reported on the calling thread, and no read outlives the call."""
    moved: queue.SimpleQueue[int] = queue.SimpleQueue()
    stop = Latch()

    def advance(nbytes: int) -> None:
        if stop.is_set:
            raise InterruptedError
        moved.put(nbytes)

    def report() -> None:
        meter.advance(sum(moved.get() for _ in range(moved.qsize())))

    errors = in_parallel(lambda p: _attempt(p, advance), parts, width=width, poll=report, stop=stop)
    return {part[0]: error for part, error in zip(parts, errors, strict=True) if error}


def _attempt(part: _Part, advance: Advance) -> CorruptCheckpointError | None:
    _, key, view, offset, into = part
    try:
        if _is_raw(view, into):
            _read_raw(view, offset, into, advance)
        else:
            view.blob.check()
            _copy(key, view, offset, into, advance)
    except CorruptCheckpointError as error:
        return error
    return None


def _is_raw(view: View, into: torch.Tensor) -> bool:
    """Whether the file's bytes are the tensor's bytes."""
    return (
        into.is_cpu
        and into.is_contiguous()
        and into.dtype == getattr(torch, view.dtype)
        and type(into) is torch.Tensor
        and not (view.conj or view.neg or view.blob.big_endian or into.is_conj() or into.is_neg())
        and is_dense(into.shape, view.strides)
    )


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller keeps alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _read_raw(view: View, offset: int, into: torch.Tensor, advance: Advance) -> None:
    prefault(into)
    memory = memory_of(into)
    if len(memory) == view.blob.size:
        view.blob.read_all(memory, advance)
        return
    view.blob.check()
    for start in range(0, len(memory), BLOCK):
        block = memory[start : start + BLOCK]
        view.blob.read_into(offset * into.element_size() + start, block)
        advance(len(block))


def _copy(key: KeyPath, view: View, offset: int, into: torch.Tensor, advance: Advance) -> None:
    item = ITEM_SIZES[view.dtype]
    nbytes = span(into.shape, view.strides) * item
    if nbytes > BLOCK:
        dim = max(range(into.dim()), key=lambda d: (into.shape[d] - 1) * view.strides[d])
        half = into.shape[dim] // 2
        _copy(key, view, offset, into.narrow(dim, 0, half), advance)
        rest = into.narrow(dim, half, into.shape[dim] - half)
        _copy(key, view, offset + half * view.strides[dim], rest, advance)
        return
    buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    view.blob.read_into(offset * item, memory_of(buffer))
    if view.blob.big_endian:
        buffer = buffer.view(-1, item // 2 if "complex" in view.dtype else item).flip(1).flatten()
    source = buffer.view(getattr(torch, view.dtype)).as_strided(into.shape, view.strides)
    if view.conj:
        source = source.conj()
    if view.neg:
        source = source.neg()
    check_cast(source, into.dtype, key, KEEP_DTYPE)
    copy_bits(into, source)
    advance(into.numel() * item)
