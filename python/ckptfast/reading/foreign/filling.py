"""Fills tensors from the checkpoints of other tools, in bounded memory.

The C++ reader delivers the data that lies densely in a file, and computes its CRC-32. Python reads
what has gaps, or is byte-swapped, conjugated or deflated.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from ckptfast.errors import CorruptCheckpointError, problem_of
from ckptfast.format.boxes import Box, intersect, relative, span
from ckptfast.format.schema import ITEM_SIZES
from ckptfast.overflow import check_cast
from ckptfast.pipeline.reader import Crcs, ReadQueue
from ckptfast.pipeline.resources import cores
from ckptfast.pipeline.staging import copy_bits, cut
from ckptfast.reading.checkpoint import Checkpoint, RawExtent, Request
from ckptfast.reading.fill import KEEP_DTYPE, read_requests
from ckptfast.reading.foreign.views import BLOCK, Blob, Tile, Tiles, View, is_dense
from ckptfast.records import KeyPath, Problem
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import Latch, in_parallel
from ckptfast.storage.base import ReadHandle, ReplacedError

Advance = Callable[[int], None]


def fill_requests(
    checkpoint: Checkpoint,
    tiles: Sequence[Tiles],
    versions: Mapping[ReadHandle, str],
    requests: Sequence[Request],
    meter: Meter,
) -> dict[int, Problem]:
    """Fill the requests from the ``tiles`` of each tensor, as ``Checkpoint.try_read`` describes.

    Other tools overwrite their files in place, so it raises if one has left its ``versions``.
    """
    damage: dict[int, CorruptCheckpointError] = {}
    views: dict[int, list[tuple[Tile, View]]] = {}
    for position, request in enumerate(requests):
        try:
            views[position] = [(t, t.view()) for t in _tiles_in(tiles[request.tensor], request)]
        except CorruptCheckpointError as error:
            damage[position] = error
    blobs = dict.fromkeys(view.blob for found in views.values() for _, view in found)
    _on_threads(
        [b for b in blobs if b.handle.remote and not b.is_raw_range], lambda b, _: b.place()
    )

    native: dict[int, Request] = {}
    extents: dict[tuple[int, Box | None], list[RawExtent]] = {}
    addresses: set[int] = set()
    for position, found in views.items():
        request = requests[position]
        # Tied targets must not be filled side by side, so all but the first are filled afterwards.
        is_tied = request.into.data_ptr() in addresses
        addresses.add(request.into.data_ptr())
        try:
            if not is_tied and (raw := _as_raw(request, found, tiles[request.tensor])):
                native[position], extents[request.tensor, raw[0].box] = raw[0], raw[1]
        except CorruptCheckpointError as error:
            damage[position] = error
    reads, crcs = ReadQueue({}), Crcs()
    reads.crcs = crcs if [blob for blob in blobs if blob.crc is not None] else None
    failed = read_requests(
        checkpoint, lambda *part: extents[part], [*native.values()], reads, meter
    )
    if crcs:
        users = [(at, view.blob) for at in native for _, view in views[at]]
        wrong = _check_crcs(list(dict.fromkeys(blob for _, blob in users)), crcs)
        damage |= {at: wrong[blob] for at, blob in users if blob in wrong}

    for position in sorted(views.keys() - native.keys() - damage.keys()):
        key = checkpoint.tensors[requests[position].tensor].path
        try:
            for tile, view in views[position]:
                _copy_tile(key, requests[position], tile, view, meter.advance)
        except CorruptCheckpointError as error:
            damage[position] = error
    torch.autograd.graph.increment_version([request.into for request in requests])
    for handle in {blob.handle for blob in blobs}:
        if handle in versions and handle.version() != versions[handle]:
            raise ReplacedError(f"{handle.name} was overwritten while it was being read.")
    positions = list(native)
    problems = {positions[at]: problem for at, problem in failed.items()} | {
        at: replace(problem_of(error), key=checkpoint.tensors[requests[at].tensor].path)
        for at, error in damage.items()
    }
    return dict(sorted(problems.items()))


def _tiles_in(tiles: Tiles, request: Request) -> list[Tile]:
    """Return the tiles that hold a part of the request, or raise why the tensor is lost."""
    if isinstance(tiles, CorruptCheckpointError):
        raise tiles.with_traceback(None)  # Each raise would lengthen the old one.
    if (box := request.box) is None:
        return [tile for tile in tiles if all(tile.shape)]
    return [tile for tile in tiles if intersect(box, (tile.offsets, tile.shape))]


def _as_raw(
    request: Request, found: list[tuple[Tile, View]], tiles: Tiles
) -> tuple[Request, list[RawExtent]] | None:
    """Return a request and its extents for the C++ reader, or ``None`` if Python must read it.

    The axes of a tensor that is stored in one piece are put in the file's order.
    """
    extents = []
    for tile, view in found:
        if view.conj or view.neg or (place := view.blob.place()) is None:
            return None
        offsets, shape = tile.offsets, tile.shape
        if not is_dense(shape, view.strides):
            order = sorted(range(len(shape)), key=view.strides.__getitem__, reverse=True)
            offsets, shape, strides, origin = (
                tuple(each[dim] for dim in order)
                for each in (offsets, shape, view.strides, request.offsets or (0,) * len(shape))
            )
            if tiles != [tile] or not is_dense(shape, strides):
                return None
            request = Request(request.tensor, request.into.detach().permute(order), origin)
        start = place[1] + view.offset * ITEM_SIZES[view.dtype]
        extents.append(RawExtent(place[0], start, offsets, shape))
    return request, extents


def _check_crcs(blobs: list[Blob], crcs: Crcs) -> dict[Blob, CorruptCheckpointError]:
    """Return the damaged blobs. One of which only a part was read is now read whole."""
    wrong, left = {}, []
    for blob in blobs:
        try:
            if not blob.check_parts(crcs):
                left.append(blob)
        except CorruptCheckpointError as error:
            wrong[blob] = error
    return wrong | _on_threads(left, Blob.check)


def _on_threads(
    blobs: list[Blob], function: Callable[[Blob, Advance], object]
) -> dict[Blob, CorruptCheckpointError]:
    """Call a function that reads on each blob, and return the damage. No read outlives the call."""
    stop, damage = Latch(), {}

    def advance(_: int) -> None:
        if stop.is_set:
            raise InterruptedError

    def call(blob: Blob) -> None:
        try:
            function(blob, advance)
        except CorruptCheckpointError as error:
            damage[blob] = error

    if blobs:
        width = 16 if [blob for blob in blobs if blob.handle.remote] else min(8, cores())
        in_parallel(call, blobs, width=width, stop=stop)
    return damage


def _copy_tile(key: KeyPath, request: Request, tile: Tile, view: View, advance: Advance) -> None:
    """Check the tile's storage, and fill the part of the request's target that the tile holds."""
    origin = request.offsets or (0,) * request.into.dim()
    common = intersect((origin, tuple(request.into.shape)), (tile.offsets, tile.shape))
    assert common is not None
    offset = view.offset + sum(map(operator.mul, relative(common, tile.offsets)[0], view.strides))
    view.blob.check()
    into = cut(request.into.detach(), relative(common, origin))
    _copy_through_buffer(key, view, offset, into, advance)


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
