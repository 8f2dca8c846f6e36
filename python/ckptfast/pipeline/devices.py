"""Decides which tensors the native engine may touch directly."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np
import torch

from ckptfast import _native
from ckptfast.errors import CheckpointError, StorageError, warn
from ckptfast.format.schema import CHUNK, CHUNK_SIZE
from ckptfast.pipeline.transfer import HOST, REGION, TARGET, Callback, Transfer
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT

# The type of device that the engine drives. Tests set it to one that has a test-only driver.
GPU = "cuda"

# The values of Element in csrc/codec/chunk.h. Complex numbers are coded as their two halves.
ELEMENTS = {
    dtype: number
    for number, dtypes in enumerate(
        [
            [torch.int16, torch.uint16],
            [torch.int32, torch.uint32],
            [torch.int64, torch.uint64],
            [torch.float8_e4m3fn],
            [torch.float8_e5m2],
            [torch.float16, torch.complex32],
            [torch.bfloat16],
            [torch.float32, torch.complex64],
            [torch.float64, torch.complex128],
        ],
        start=1,
    )
    for dtype in dtypes
}


def native_device(tensor: torch.Tensor) -> int | None:
    """Return the engine's number for the tensor's device, or ``None`` if torch must copy it."""
    if tensor.is_cpu:
        return HOST
    # ROCm's tensors also say that they are CUDA's.
    if tensor.device.type == GPU and torch.version.hip is None:
        index = tensor.get_device()
        return index if _driver_works(index) else None
    return None


def dense_device(tensor: torch.Tensor) -> int | None:
    """Return ``native_device`` if the tensor's memory holds its values in order; else ``None``."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return HOST if tensor.is_cpu else native_device(tensor)


def dense_devices(tensors: Sequence[torch.Tensor], dtypes: set[torch.dtype]) -> list[int | None]:
    """Return ``dense_device`` of each tensor, quickly. ``dtypes`` are those among them."""
    is_lazy = any(map(torch.Tensor.is_neg, tensors)) or (
        any(dtype.is_complex for dtype in dtypes) and any(map(torch.Tensor.is_conj, tensors))
    )
    if is_lazy or not all(map(torch.Tensor.is_contiguous, tensors)):
        return list(map(dense_device, tensors))
    if all(map(attrgetter("is_cpu"), tensors)):
        return [HOST] * len(tensors)
    places = list(map(attrgetter("device"), tensors))
    numbers = {
        place: dense_device(t) for place, t in dict(zip(places, tensors, strict=True)).items()
    }
    return list(map(numbers.__getitem__, places))


def refuse_capture() -> None:
    """Raise if a CUDA graph is being captured on this thread."""
    gpu = torch.get_device_module(GPU)
    if gpu.is_initialized() and gpu.is_current_stream_capturing():
        raise CheckpointError(
            "A checkpoint cannot be saved or loaded while a CUDA graph is being captured. "
            "Move the call out of the capture."
        )


def current_streams(devices: Iterable[int]) -> dict[int, int]:
    """Return the handle of this thread's current CUDA stream on each of these GPUs."""
    gpu = torch.get_device_module(GPU)
    streams = {d: gpu.current_stream(d).cuda_stream for d in devices if d != HOST}
    if streams:
        refuse_capture()
    return streams


@functools.cache
def _driver_works(index: int) -> bool:
    """Test once whether the engine can copy from and to a GPU, and warn if it cannot."""
    refuse_capture()
    try:
        if _round_trip(index):
            return True
        cause = "a test copy came back changed"
    except StorageError:
        raise  # The GPU is stalled, which says nothing about the driver.
    except (CheckpointError, torch.OutOfMemoryError) as error:
        cause = str(error)
    warn(f"ckptfast cannot drive cuda:{index} itself, and will use torch's slower copies: {cause}")
    return False


def _round_trip(index: int) -> bool:
    """Copy a small tensor off the device and back natively, and compare both with torch's copy."""
    expected = (np.arange(4099) % 251).astype(np.uint8)
    source = torch.from_numpy(expected).to(f"{GPU}:{index}")
    returned = torch.zeros_like(source)
    streams, meter = current_streams([index]), Meter(timeout=TIMEOUT)
    budget, mode = _native.Budget(1, 1, CHUNK_SIZE), _native.IoMode.buffered
    stored = bytearray()

    sink = Callback(lambda _, view: stored.extend(view))
    writer = _native.Writer(sink, mode, 0, _native.Compression.none, budget)
    regions = np.array([(source.data_ptr(), len(source), index, 0, True, 0)], REGION)
    with Transfer(writer, "test", f"cuda:{index}", sink) as transfer:
        transfer.run(lambda: writer.submit(source, regions, streams), meter)
        rows = np.frombuffer(writer.rows(), CHUNK)

    supply = Callback(lambda _, view: view.__setitem__(slice(None), stored))
    reader = _native.Reader(budget, 0)
    targets = np.array([(returned.data_ptr(), len(returned), 0, 0, index)], TARGET)
    with Transfer(reader, "test", f"cuda:{index}", supply) as back:
        back.run(lambda: reader.submit(returned, [(supply, rows, targets)], mode, streams), meter)
    return stored == expected.tobytes() == returned.cpu().numpy().tobytes()
