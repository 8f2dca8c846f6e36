"""Fills tensors from the checkpoints of other tools, in bounded memory.

The C++ reader delivers safetensors data. The data of ``torch.save`` is read in Python, because it
may be strided, byte-swapped or deflated, and has a CRC-32 or a length to check for each storage.
So is local data that must be cast or rearranged on its way.
"""

from __future__ import annotations

import ctypes
import operator
import queue
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.boxes import intersect, relative, span
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.overflow import check_cast
from ckptfast.pipeline.devices import dense_device
from ckptfast.pipeline.reader import ReadQueue
from ckptfast.pipeline.resources import cores
from ckptfast.pipeline.staging import copy_bits, cut, prefault
from ckptfast.reading.checkpoint import Checkpoint, RawExtent, Request
from ckptfast.reading.fill import KEEP_DTYPE, read_requests
from ckptfast.reading.foreign.views import BLOCK, Tile, Tiles, View, is_dense
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import Latch, in_parallel

Advance = Callable[[int], None]
_SMALL = 256 << 10  # Below this, a local read costs less than handing it to a thread.


class _Copy(NamedTuple):
    """The elements of ``view`` from ``offset`` on that go to ``into``, for one request."""

    position: int
    key: KeyPath
    view: View
    offset: int
    into: torch.Tensor


def fill_requests(
    checkpoint: Checkpoint, tiles: Sequence[Tiles], requests: Sequence[Request], meter: Meter
) -> dict[int, Problem]:
    """Fill the requests from the ``tiles`` of each tensor, as ``Checkpoint.try_read`` describes."""
    damage: dict[int, CorruptCheckpointError] = {}
    native: list[int] = []
    extents = {}
    threaded: list[_Copy] = []
    serial: list[_Copy] = []
    addresses: set[int] = set()
    for position, request in enumerate(requests):
        try:
            found = [(tile, tile.view()) for tile in _tiles_in(tiles[request.tensor], request)]
        except CorruptCheckpointError as error:
            damage[position] = error
            continue
        # Tied targets must not be filled side by side, so all but the first are filled afterwards.
        is_tied = request.into.data_ptr() in addresses
        addresses.add(request.into.data_ptr())
        if not is_tied and all(_suits_native_reader(view, request.into) for _, view in found):
            native.append(position)
            extents[request.tensor, request.box] = [
                RawExtent(view.blob.handle, view.blob.start, tile.offsets, tile.shape)
                for tile, view in found
            ]
            continue
        for tile, view in found:
            copy = _plan_copy(position, checkpoint, request, tile, view)
            is_long = view.blob.handle.remote or copy.into.nbytes >= _SMALL
            (threaded if is_long and not is_tied and _is_verbatim(copy) else serial).append(copy)

    chosen = [requests[position] for position in native]
    failed = read_requests(checkpoint, lambda *part: extents[part], chosen, ReadQueue({}), meter)
    damage |= _copy_in_threads(threaded, meter)
    for copy in serial:
        if copy.position not in damage:
            damage |= _try_copy(copy, meter.advance)
    torch.autograd.graph.increment_version([request.into for request in requests])
    problems = {native[at]: problem for at, problem in failed.items()} | {
        at: replace(problem_of(error), key=checkpoint.tensors[requests[at].tensor].path)
        for at, error in damage.items()
    }
    return dict(sorted(problems.items()))


def _tiles_in(tiles: Tiles, request: Request) -> list[Tile]:
    """Return the tiles that hold a part of the request, or raise why the tensor is lost."""
    if isinstance(tiles, CorruptCheckpointError):
        raise tiles.with_traceback(None)  # Each raise would lengthen the old one.
    box = request.box or ((0,) * request.into.dim(), tuple(request.into.shape))
    return [tile for tile in tiles if intersect(box, (tile.offsets, tile.shape))]


def _suits_native_reader(view: View, into: torch.Tensor) -> bool:
    """Tell whether the C++ reader can deliver the view, and is the quicker way to fill ``into``.

    A local file's data that must be cast or rearranged is quicker in Python, whose small buffer
    stays in the CPU's cache. From remote storage, the C++ reader's parallel requests count more.
    """
    return view.blob.is_raw_range and (
        view.blob.handle.remote
        or (
            into.dtype == getattr(torch, view.dtype)
            and is_dense(into.shape, view.strides)
            and dense_device(into) is not None
        )
    )


def _plan_copy(
    position: int, checkpoint: Checkpoint, request: Request, tile: Tile, view: View
) -> _Copy:
    """Work out which part of the request's target the tile fills, and from where in its view."""
    origin = request.offsets or (0,) * request.into.dim()
    common = intersect((origin, tuple(request.into.shape)), (tile.offsets, tile.shape))
    assert common is not None
    offset = view.offset + sum(map(operator.mul, relative(common, tile.offsets)[0], view.strides))
    into = cut(request.into.detach(), relative(common, origin))
    return _Copy(position, checkpoint.tensors[request.tensor].path, view, offset, into)


def _copy_in_threads(copies: list[_Copy], meter: Meter) -> dict[int, CorruptCheckpointError]:
    """Run the copies on several threads, and return their damage by the request's position.

    Progress is reported on the calling thread, and no read outlives the call.
    """
    moved: queue.SimpleQueue[int] = queue.SimpleQueue()
    stop = Latch()

    def advance(nbytes: int) -> None:
        if stop.is_set:
            raise InterruptedError
        moved.put(nbytes)

    def report() -> None:
        meter.advance(sum(moved.get() for _ in range(moved.qsize())))

    width = 16 if any(copy.view.blob.handle.remote for copy in copies) else min(8, cores())
    found = in_parallel(
        lambda c: _try_copy(c, advance), copies, width=width, poll=report, stop=stop
    )
    return {position: error for damage in found for position, error in damage.items()}


def _try_copy(copy: _Copy, advance: Advance) -> dict[int, CorruptCheckpointError]:
    """Check the copy's storage and fill its target. Return any damage by the request's position."""
    position, key, view, offset, into = copy
    try:
        if not _is_verbatim(copy):
            view.blob.check()
            _copy_through_buffer(key, view, offset, into, advance)
            return {}
        prefault(into)
        if into.nbytes != view.blob.size:
            view.blob.check()
        view.blob.read_blocks(offset * into.element_size(), _memory_of(into), advance)
    except CorruptCheckpointError as error:
        return {position: error}
    return {}


def _is_verbatim(copy: _Copy) -> bool:
    """Tell whether the file's bytes can be read straight into the target's memory."""
    view, into = copy.view, copy.into
    return (
        into.is_cpu
        and into.is_contiguous()
        and into.dtype == getattr(torch, view.dtype)
        and type(into) is torch.Tensor
        and not (view.conj or view.neg or view.blob.big_endian or into.is_conj() or into.is_neg())
        and is_dense(into.shape, view.strides)
    )


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor, which the caller must keep alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _copy_through_buffer(
    key: KeyPath, view: View, offset: int, into: torch.Tensor, advance: Advance
) -> None:
    """Fill ``into`` from a view of any strides, dtype and byte order, a block at a time."""
    item = ITEM_SIZES[view.dtype]
    nbytes = span(into.shape, view.strides) * item
    if nbytes > BLOCK:
        dim = max(range(into.dim()), key=lambda d: (into.shape[d] - 1) * view.strides[d])
        half = into.shape[dim] // 2
        for start, size in (0, half), (half, into.shape[dim] - half):
            part = into.narrow(dim, start, size)
            _copy_through_buffer(key, view, offset + start * view.strides[dim], part, advance)
        return
    buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    view.blob.read_into(offset * item, _memory_of(buffer))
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
