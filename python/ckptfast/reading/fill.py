"""Allocates tensors and fills them from a checkpoint, in place or else through a buffer."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckptfast.errors import CorruptCheckpointError, UnsupportedFormatError, option, problem_of
from ckptfast.format import boxes
from ckptfast.format.bases import Indices
from ckptfast.format.boxes import Box
from ckptfast.format.container import damaged
from ckptfast.format.schema import CHUNK_SIZE, ITEM_SIZES, REQUIRES_GRAD, TensorEntry
from ckptfast.overflow import check_cast
from ckptfast.pipeline import staging, strided
from ckptfast.pipeline.devices import (
    ELEMENTS,
    current_streams,
    dense_device,
    dense_devices,
    native_device,
)
from ckptfast.pipeline.reader import OVERFLOW, ReadQueue
from ckptfast.pipeline.staging import STAGING_BYTES, advise_huge_pages
from ckptfast.pipeline.transfer import HOST, TARGET
from ckptfast.reading.checkpoint import (
    Checkpoint,
    Extent,
    NewRequest,
    RawExtent,
    Request,
    WholeRequests,
)
from ckptfast.records import KeyPath, Problem, key_name
from ckptfast.runtime.garbage import gc_paused
from ckptfast.runtime.progress import Meter
from ckptfast.tree.index import with_flags

CPU = torch.device("cpu")
META = torch.device("meta")
_DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
_NATIVE_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
KEEP_DTYPE = "Give the target the saved dtype, or leave the key out with exclude=."


def torch_dtype(entry: TensorEntry, checkpoint: str) -> torch.dtype:
    """Return the dtype of a stored tensor, or raise if the installed torch lacks it."""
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
    whole: Iterable[WholeRequests] = (),
) -> dict[int, Problem]:
    """Fill the requests through ``reads``, and return the problems as ``Checkpoint.try_read`` does.

    ``extents`` takes a tensor's id and a box of it, and returns where in the files that box lies.
    It is not asked about the requests in ``whole`` whose targets can be filled where they lie.
    """
    entries = checkpoint.tensors
    filler = _Filler(reads, meter, lambda tag: entries[requests[tag].tensor].path)

    def fill(tags: list[int]) -> None:
        for tag in tags:
            tensor, into, offsets = request = requests[tag]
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

    with gc_paused():
        is_left = np.ones(len(requests), bool)
        for each in whole:
            is_left[filler.add_table(entries, requests, each)] = False
        fill(np.flatnonzero(is_left).tolist())
        if again := [tag for tag, p in filler.problems.items() if p.cause == OVERFLOW]:
            filler.casts = False  # Then ``check_cast`` finds the value, and words the error.
            for tag in again:
                del filler.problems[tag]
            fill(again)
        filler.wait()
    return {
        tag: dataclasses.replace(problem, key=entries[requests[tag].tensor].path)
        for tag, problem in sorted(filler.problems.items())
    }


class _Staged(NamedTuple):
    """A part of a tensor that is read into the staging buffer, to be cast or rearranged.

    ``elements`` are those of a stored box of ``shape`` from index ``start`` on, in row-major order.
    The ones inside ``wanted`` go to ``into``.
    """

    tag: int
    elements: torch.Tensor
    shape: tuple[int, ...]
    start: int
    wanted: Box
    into: torch.Tensor

    def scatter(self, key: KeyPath) -> None:
        """Copy the wanted elements from the buffer to the target. Raise if the cast overflows."""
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
    """Turns extents and target tensors into reads of raw memory, and collects problems by tag."""

    def __init__(self, reads: ReadQueue, meter: Meter, key_of: Callable[[int], KeyPath]) -> None:
        self._key_of = key_of
        self.problems: dict[int, Problem] = {}
        self.casts = True
        """Whether C++ may cast."""
        self._meter = meter
        self._reads = reads
        self._devices: set[int] = set()
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._used = 0
        self._staged: list[_Staged] = []

    def add_table(
        self, entries: Sequence[TensorEntry], requests: Sequence[Request], whole: WholeRequests
    ) -> Indices:
        """Queue the requests whose targets are dense and of the saved dtype. Return their tags."""
        tags = np.array(whole.positions, np.intp)
        chosen = [requests[tag] for tag in whole.positions]
        tensors = [request.into for request in chosen]
        dtypes = [tensor.dtype for tensor in tensors]
        saved = [_DTYPES.get(entries[request.tensor].dtype) for request in chosen]
        devices = dense_devices(tensors, set(dtypes))
        targets = np.zeros(len(tensors), TARGET)
        targets["address"] = list(map(torch.Tensor.data_ptr, tensors))
        targets["size"], targets["row"] = [tensor.nbytes for tensor in tensors], whole.rows
        targets["device"] = [device or 0 for device in devices]
        fits = (targets["size"] > 0) & list(map(operator.is_, dtypes, saved))
        fits &= [device is not None for device in devices]
        # Other code can give a live tensor new ``.data``, or may have shrunk its storage.
        live = [at for at, request in enumerate(chosen) if type(request) is not NewRequest]
        storages = [tensors[at].untyped_storage() for at in live]
        ends = np.array([each.data_ptr() + each.nbytes() for each in storages], np.uint64)
        fits[live] &= (targets["address"] + targets["size"])[live] <= ends
        self._reads.add_all(whole.container, targets[fits], tags[fits])
        self._reads.in_use.append((tensors, storages))
        self._devices.update(targets["device"][fits].tolist())
        return tags[fits]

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
        device = self._device_of(into, dtype) if high - low == into.numel() else None
        if device is not None:
            self._queue(
                tag, extent, item, start, stop, into.data_ptr() + start - low * item, device
            )
            self._reads.in_use.append(into)
            return
        wanted = wanted or ((0,) * into.dim(), extent.shape)
        for first, last in _needed_ranges(extent.shape, wanted, item, start, stop):
            elements, device = self._reserve_staging(last - first, into)
            elements = elements.view(dtype)
            self._queue(tag, extent, item, first, last, elements.data_ptr(), device)
            self._reads.in_use.append(elements)
            self._staged.append(_Staged(tag, elements, extent.shape, first // item, wanted, into))

    def _device_of(self, into: torch.Tensor, dtype: torch.dtype) -> int | None:
        """Return the device by which C++ fills ``into`` from elements of ``dtype``, if it can."""
        device = dense_device(into)
        if into.dtype == dtype and device is not None:
            return device
        casts = self.casts and device == HOST and {dtype, into.dtype} <= _NATIVE_FLOATS
        if not (casts or into.dtype == dtype) or (record := strided.describe(into)) is None:
            return None
        return self._reads.convert(record, ELEMENTS.get(dtype, 0), ELEMENTS.get(into.dtype, 0))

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
        """Queue bytes ``start`` to ``stop`` of the extent's box to be read to ``address``."""
        self._devices.add(max(device, HOST))
        if isinstance(extent, RawExtent):
            target = address, stop - start, extent.start + start, 0, device
            self._reads.add(extent.handle, target, stop - start, tag)
            return
        chunk, skip = divmod(start, CHUNK_SIZE)
        end = min(stop + -stop % CHUNK_SIZE, math.prod(extent.shape) * item)
        target = address, stop - start, extent.row + chunk - extent.first, skip, device
        self._reads.add(extent.container, target, end - start + skip, tag)

    def _reserve_staging(self, size: int, into: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Return ``size`` free bytes of the staging buffer for ``into``, and the engine's device.

        It flushes first if that buffer is full, or another one is in use.
        """
        buffer = self._buffer_on(CPU if native_device(into) is None else into.device)
        scratch = range(buffer.data_ptr(), buffer.data_ptr() + STAGING_BYTES)
        if self._used and (scratch != self._reads.scratch or self._used + size > STAGING_BYTES):
            self.flush()
        self._reads.scratch = scratch
        start, self._used = self._used, self._used + -(-size // 64) * 64
        return buffer[start : start + size], HOST if buffer.is_cpu else buffer.get_device()

    def _buffer_on(self, place: torch.device) -> torch.Tensor:
        """Return a device's staging buffer, or the host's if the device has no room for one."""
        if place not in self._buffers:
            try:
                self._buffers[place] = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=place)
                advise_huge_pages(self._buffers[place])
            except torch.OutOfMemoryError:
                if place == CPU:
                    raise
                self._buffers[place] = self._buffer_on(CPU)
        return self._buffers[place]

    def flush(self) -> None:
        """Run the queued reads, and copy what they staged to its targets.

        On a GPU, kernels do that. The next reads follow them in the stream.
        """
        for tag, problem in self._reads.run(current_streams(self._devices), self._meter):
            self.problems.setdefault(tag, problem)
        for staged in self._staged:
            if staged.tag not in self.problems and not self._reads.is_dry_run:
                key = self._key_of(staged.tag)
                try:
                    staged.scatter(key)
                except torch.OutOfMemoryError:  # The check for an overflow needs room too.
                    staged._replace(elements=staging.on_host(staged.elements)).scatter(key)
        self._staged, self._used = [], 0

    def wait(self) -> None:
        """Wait for the kernels that ``flush`` has queued, so that any stream sees the values."""
        for place in self._buffers.keys() - {CPU}:
            torch.get_device_module(place).current_stream(place).synchronize()


def _needed_ranges(
    shape: tuple[int, ...], wanted: Box, item: int, start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Yield byte ranges of a stored box, from ``start`` to ``stop``, that each fit the buffer.

    Chunks that hold no element of ``wanted`` are left out.
    """
    low, high = boxes.bounding_stretch(shape, wanted)
    # Only a gap as long as a chunk can hold one, and gaps lie within a step of the first axis.
    gaps = high - low > math.prod(wanted[1]) and math.prod(shape[1:]) * item > CHUNK_SIZE
    first = start
    for chunk in range(start - start % CHUNK_SIZE, stop, CHUNK_SIZE):
        begin, end = max(start, chunk), min(stop, chunk + CHUNK_SIZE)
        useless = gaps and not [
            box
            for box in boxes.stretch_boxes(shape, begin // item, end // item)
            if boxes.intersect(box, wanted)
        ]
        if useless or end - first > STAGING_BYTES:
            if first < begin:
                yield first, begin
            first = end if useless else begin
    if first < stop:
        yield first, stop


def dtype_of(checkpoint: Checkpoint, entry: TensorEntry) -> torch.dtype:
    """Return a stored tensor's dtype. Raise if it requires a gradient that it cannot have."""
    dtype = torch_dtype(entry, checkpoint.name)
    if entry.flags & REQUIRES_GRAD and not (dtype.is_floating_point or dtype.is_complex):
        raise damaged(checkpoint.name, f"tensor {key_name(entry.path)!r} cannot require a gradient")
    return dtype


def new_tensor(checkpoint: Checkpoint, number: int, device: torch.device) -> torch.Tensor:
    """Return an uninitialized tensor like the saved one, and a Parameter if that was one."""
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
    """Return the requests that fill these new tensors, given by id. Meta tensors get none."""
    return [
        NewRequest(number, tensor.detach() if tensor.requires_grad else tensor)
        for number, tensor in sorted(tensors.items())
        if not tensor.is_meta
    ]
