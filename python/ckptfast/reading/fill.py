"""Fills tensors from the extents of a checkpoint: in place where it can, else through a buffer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ckptfast.errors import CorruptCheckpointError, UnsupportedFormatError, option, problem_of, warn
from ckptfast.format import boxes
from ckptfast.format.boxes import Box
from ckptfast.format.container import damaged
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES, REQUIRES_GRAD, TensorEntry
from ckptfast.overflow import check_cast
from ckptfast.pipeline import staging
from ckptfast.pipeline.devices import current_streams, dense_device
from ckptfast.pipeline.reader import ReadQueue
from ckptfast.pipeline.staging import STAGING_BYTES, advise_huge_pages
from ckptfast.pipeline.transfer import HOST
from ckptfast.reading.checkpoint import Checkpoint, Extent, RawExtent, Request
from ckptfast.records import KeyPath, Problem, key_name
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Meter
from ckptfast.tree.index import with_flags

_DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
KEEP_DTYPE = "Give the target the saved dtype, or leave the key out with exclude=."


def torch_dtype(entry: TensorEntry, checkpoint: str) -> torch.dtype:
    dtype: torch.dtype | None = _DTYPES.get(entry.dtype)
    if dtype is None:
        raise UnsupportedFormatError(
            f"{checkpoint}: tensor {key_name(entry.path)!r} has the dtype {entry.dtype}, which "
            f"torch {torch.__version__} lacks. Install a newer torch, or leave it out with "
            f"{option('exclude')}."
        )
    return dtype


def read_requests(
    checkpoint: Checkpoint,
    extents: Callable[[int, Box | None], Iterable[Extent | RawExtent]],
    requests: Sequence[Request],
    reads: ReadQueue,
    meter: Meter,
) -> dict[int, Problem]:
    entries = checkpoint.tensors
    filler = _Filler(reads, meter, lambda tag: entries[requests[tag].tensor].path)
    with gc_paused():
        for tag, request in enumerate(requests):
            tensor, into, offsets = request
            entry = entries[tensor]
            dtype = _DTYPES.get(entry.dtype) or torch_dtype(entry, checkpoint.name)
            if offsets is None and into.shape != entry.shape:
                raise ValueError(f"{key_name(entry.path)!r} does not have the shape {into.shape}")
            if not into.numel():
                continue
            try:
                for extent in extents(tensor, None if offsets is None else request.box):
                    filler.add(tag, extent, dtype, into, offsets)
            except CorruptCheckpointError as error:
                filler.problems.setdefault(tag, problem_of(error))
    filler.flush()
    return {
        tag: dataclasses.replace(problem, key=entries[requests[tag].tensor].path)
        for tag, problem in sorted(filler.problems.items())
    }


class _Staged(NamedTuple):
    """Elements of a stored box, from ``start`` on, of which those in ``wanted`` go to ``into``."""

    tag: int
    elements: torch.Tensor
    shape: tuple[int, ...]
    start: int
    wanted: Box
    into: torch.Tensor

    def scatter(self, key: KeyPath) -> None:
        done = 0
        for box in boxes.stretch_boxes(self.shape, self.start, self.start + len(self.elements)):
            count = math.prod(box[1])
            if common := boxes.intersect(box, self.wanted):
                source = self.elements[done : done + count].view(box[1])
                source = staging.cut(source, boxes.relative(common, box[0]))
                check_cast(source, self.into.dtype, key, KEEP_DTYPE)
                into = staging.cut(self.into, boxes.relative(common, self.wanted[0]))
                staging.copy_bits(into, source)
            done += count


class _Filler:
    def __init__(self, reads: ReadQueue, meter: Meter, key_of: Callable[[int], KeyPath]) -> None:
        self._key_of = key_of
        self.problems: dict[int, Problem] = {}
        self._meter = meter
        self._reads = reads
        self._devices: set[int] = set()
        self._buffer: torch.Tensor | None = None
        self._used = 0
        self._staged: list[_Staged] = []

    def add(
        self,
        tag: int,
        extent: Extent | RawExtent,
        dtype: torch.dtype,
        into: torch.Tensor,
        offsets: tuple[int, ...] | None,
    ) -> None:
        """Queue what an extent holds of ``into``, a box at ``offsets`` of the whole tensor."""
        item = dtype.itemsize
        if offsets in (None, extent.offsets) and into.shape == extent.shape:
            wanted, low, high = None, 0, into.numel()
            if isinstance(extent, Extent) and self._add_whole(
                tag, extent, dtype, into, high * item
            ):
                return
        else:
            origin = offsets or (0,) * into.dim()
            common = boxes.intersect((extent.offsets, extent.shape), (origin, tuple(into.shape)))
            if common is None:
                return
            into = staging.cut(into.detach(), boxes.relative(common, origin))
            wanted = boxes.relative(common, extent.offsets)
            low, high = boxes.bounding_stretch(extent.shape, wanted)
        start, stop = low * item, high * item
        if isinstance(extent, Extent):
            start = max(start, extent.first * CHUNK_SIZE)
            stop = min(stop, (extent.first + extent.chunks) * CHUNK_SIZE)
        if start >= stop:
            return
        device = dense_device(into) if into.dtype == dtype and high - low == into.numel() else None
        if device is not None:
            self._queue(
                tag, extent, item, start, stop, into.data_ptr() + start - low * item, device
            )
            self._reads.in_use.append(into)
            return
        wanted = wanted or ((0,) * into.dim(), extent.shape)
        for first, last in _needed_ranges(extent.shape, wanted, item, start, stop):
            elements = self._reserve(last - first).view(dtype)
            self._queue(tag, extent, item, first, last, elements.data_ptr(), HOST)
            self._reads.in_use.append(elements)
            self._staged.append(_Staged(tag, elements, extent.shape, first // item, wanted, into))

    def _add_whole(
        self, tag: int, extent: Extent, dtype: torch.dtype, into: torch.Tensor, size: int
    ) -> bool:
        """The usual case, in few steps: the extent has just the bytes that ``into`` is to hold."""
        container, row, first, chunks, _, _ = extent
        if first or size > chunks * CHUNK_SIZE or into.dtype is not dtype:
            return False
        if (device := dense_device(into)) is None:
            return False
        self._reads.add(container, (into.data_ptr(), size, row, 0, device), size, tag)
        self._reads.in_use.append(into)
        self._devices.add(device)
        return True

    def _queue(
        self,
        tag: int,
        extent: Extent | RawExtent,
        item: int,
        start: int,
        stop: int,
        address: int,
        device: int,
    ) -> None:
        self._devices.add(device)
        if isinstance(extent, RawExtent):
            target = address, stop - start, extent.start + start, 0, device
            self._reads.add(extent.handle, target, stop - start, tag)
            return
        chunk, skip = divmod(start, CHUNK_SIZE)
        end = min(stop + -stop % CHUNK_SIZE, math.prod(extent.shape) * item)
        target = address, stop - start, extent.row + chunk - extent.first, skip, device
        self._reads.add(extent.container, target, end - start + skip, tag)

    def _reserve(self, size: int) -> torch.Tensor:
        if self._buffer is None:
            self._buffer = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu")
            staging.advise_huge_pages(self._buffer)
            self._reads.scratch = range(at := self._buffer.data_ptr(), at + STAGING_BYTES)
        if self._used + size > STAGING_BYTES:
            self.flush()
        start, self._used = self._used, self._used + -(-size // 64) * 64
        return self._buffer[start : start + size]

    def flush(self) -> None:
        for tag, problem in self._reads.run(current_streams(self._devices), self._meter):
            self.problems.setdefault(tag, problem)
        for staged in self._staged:
            if staged.tag not in self.problems and not self._reads.is_dry_run:
                staged.scatter(self._key_of(staged.tag))
        self._staged, self._used = [], 0


def _needed_ranges(
    shape: tuple[int, ...], wanted: Box, item: int, start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Byte ranges that fit the buffer and cover ``start`` to ``stop``, less chunks of no use."""
    low, high = boxes.bounding_stretch(shape, wanted)
    # Only a gap as long as a chunk can hold one, and gaps lie within a step of the first axis.
    gaps = high - low > math.prod(wanted[1]) and math.prod(shape[1:]) * item > CHUNK_SIZE
    first = start
    for chunk in range(start - start % CHUNK_SIZE, stop, CHUNK_SIZE):
        begin, end = max(start, chunk), min(stop, chunk + CHUNK_SIZE)
        useless = gaps and not any(
            boxes.intersect(box, wanted)
            for box in boxes.stretch_boxes(shape, begin // item, end // item)
        )
        if useless or end - first > STAGING_BYTES:
            if first < begin:
                yield first, begin
            first = end if useless else begin
    if first < stop:
        yield first, stop


MapLocation = str | torch.device | Mapping[Any, Any] | Callable[[Any, str], Any] | None

CPU = torch.device("cpu")
META = torch.device("meta")


def dtype_of(checkpoint: Checkpoint, entry: TensorEntry) -> torch.dtype:
    """An entry's dtype, which must be one that its flags can apply to."""
    dtype = torch_dtype(entry, checkpoint.name)
    if entry.flags & REQUIRES_GRAD and not (dtype.is_floating_point or dtype.is_complex):
        raise damaged(checkpoint.name, f"tensor {key_name(entry.path)!r} cannot require a gradient")
    return dtype


def new_tensor(checkpoint: Checkpoint, number: int, device: torch.device) -> torch.Tensor:
    """An empty tensor like the saved one, with its strides, and a Parameter if that was."""
    entry = checkpoint.tensors[number]
    dtype = dtype_of(checkpoint, entry)
    try:
        if entry.strides is None:
            tensor = torch.empty(entry.shape, dtype=dtype, device=device)
        else:
            tensor = torch.empty_strided(entry.shape, entry.strides, dtype=dtype, device=device)
    except RuntimeError as error:
        if device != CPU:
            raise
        raise MemoryError(
            f"Cannot load {checkpoint.name}: no memory for the {entry.nbytes} bytes of "
            f"{key_name(entry.path)!r}. Load less at a time with select=."
        ) from error
    advise_huge_pages(tensor)
    return with_flags(tensor, entry.flags) if entry.flags else tensor


def requests_for(tensors: Mapping[int, torch.Tensor]) -> list[Request]:
    """What fills the results of ``new_tensor``, given by number. Meta tensors need nothing."""
    return [
        Request(number, tensor.detach() if tensor.requires_grad else tensor)
        for number, tensor in sorted(tensors.items())
        if not tensor.is_meta
    ]


def place(saved: Iterable[str], map_location: MapLocation, name: str) -> dict[str, torch.device]:
    """The device for each of the devices that tensors were saved from."""
    devices, absent = {}, []
    for tag in sorted(saved):
        wanted = _mapped(tag, map_location)
        device = _present(tag if wanted is None else wanted)
        if wanted is not None and torch.device(wanted).type == "meta":
            device = torch.device(wanted)
        elif wanted is not None and device is None:
            raise ValueError(f"Cannot load {name}: map_location names {wanted}, which is not here.")
        elif device is None:
            absent.append(tag)
        devices[tag] = device or CPU
    if absent:
        warn(
            f"{name} holds tensors from {', '.join(absent)}, which this machine lacks, so they "
            "were loaded to the CPU. Pass map_location to choose a device."
        )
    return devices


def _mapped(tag: str, map_location: MapLocation) -> str | torch.device | None:
    if map_location is None or isinstance(map_location, str | torch.device):
        return map_location
    if isinstance(map_location, Mapping):
        return {str(old): new for old, new in map_location.items()}.get(tag)
    if callable(map_location):
        # torch.load calls it on each storage. One empty storage shows where it would put them.
        moved = map_location(torch.UntypedStorage(0, device=CPU), tag)
        return None if moved is None else torch.device(moved.device)
    raise TypeError(
        f"map_location must be a device, a dict or a function, not {type(map_location).__name__}"
    )


def _present(name: str | torch.device) -> torch.device | None:
    try:
        device = torch.device(name)
        if device.type == "cpu":
            return CPU
        module = torch.get_device_module(device.type)
    except RuntimeError:
        return None
    here = module.is_available() and (device.index or 0) < module.device_count()
    return device if here else None
