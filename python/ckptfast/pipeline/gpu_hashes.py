"""Hashes of chunks in GPU memory, which the kernel of ``xxh3.cu`` computes there."""

from __future__ import annotations

import functools
import threading
from itertools import product
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from ckptfast import _native
from ckptfast.errors import CheckpointError, StorageError, warn
from ckptfast.format.bases import Hashes, Indices, Records
from ckptfast.format.schema import CHUNK_SIZE
from ckptfast.pipeline import devices
from ckptfast.pipeline.transfer import HOST, Transfer
from ckptfast.runtime.progress import Meter
from ckptfast.runtime.waiting import TIMEOUT

SOURCE = Path(__file__).with_name("xxh3.cu")

_CHUNK = np.dtype([("address", "u8"), ("size", "u8")])
# Both ends of each range of sizes that XXH3 or the kernel treats in a way of its own.
_TEST_SIZES = 1, 3, 4, 8, 9, 16, 17, 128, 129, 240, 241, 1024, 1025, 32768, 32769, CHUNK_SIZE
_TEST_OFFSETS = 0, 1, 2, 4


class GpuHashes:
    """Collects the hashes that GPU kernels compute for some or all of ``count`` chunks."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._pending: list[tuple[Indices, Transfer[_native.Hasher]]] = []

    def queue(
        self, positions: Indices, chunks: Records, owners: object, name: str
    ) -> npt.NDArray[np.bool_]:
        """Queue the kernel for the chunks at ``positions``, and return which of them it hashes.

        ``chunks`` have an address, a size and a device, and ``owners`` keep them alive. The kernel
        runs on this thread's current streams, so it sees the values of this point in the program.
        """
        queued = np.zeros(len(chunks), bool)
        for device in set(chunks["device"][chunks["device"] != HOST].tolist()):
            if (kernel := _kernel(device)) is None:
                continue
            own = chunks["device"] == device
            try:
                launch = _launch(kernel, device, chunks[own], owners, name)
            except _native.DeviceError as error:
                _warn(device, error)
                continue
            with self._lock:
                self._pending.append((positions[own], launch))
            queued |= own
        return queued

    def result(self, meter: Meter) -> Hashes:
        """Wait for the kernels, and return the hashes. Any thread may ask."""
        with self._lock:
            while self._pending:
                positions, launch = self._pending[0]
                self._hashes[positions] = _wait(launch, meter)
                del self._pending[0]
                launch.close()
            return self._hashes

    @functools.cached_property
    def _hashes(self) -> Hashes:
        return np.zeros((self._count, 2), np.uint64)


def _launch(
    kernel: _native.HashKernel, device: int, chunks: Records, owners: object, name: str
) -> Transfer[_native.Hasher]:
    """Queue the kernel once for all these chunks of one GPU."""
    records, stream = np.empty(len(chunks), _CHUNK), devices.current_streams([device])[device]
    records["address"], records["size"] = chunks["address"], chunks["size"]
    launch = Transfer(_native.Hasher(kernel, owners), "hash the tensors for", name)
    launch.native.launch(records, stream)
    return launch


def _wait(launch: Transfer[_native.Hasher], meter: Meter) -> Hashes:
    """Wait for one launch, and return its hashes."""
    launch.wait(meter)
    return np.frombuffer(launch.native.hashes(), np.uint64).reshape(-1, 2)


@functools.cache
def _kernel(device: int) -> _native.HashKernel | None:
    """Compile and test the kernel once for a GPU. If it does not work, warn and return ``None``."""
    from ckptfast.pipeline import nvrtc

    devices.refuse_capture()
    try:
        image = nvrtc.compile_for(SOURCE, _native.compute_capability(device))
        _test(kernel := _native.HashKernel(device, image), device)
        return kernel
    except StorageError:
        raise  # The GPU is stalled, which says nothing about the kernel.
    except (CheckpointError, _native.DeviceError, torch.OutOfMemoryError) as error:
        _warn(device, error)
        return None


def _test(kernel: _native.HashKernel, device: int) -> None:
    """Raise unless the kernel agrees with the host on chunks of each kind of size and alignment."""
    data = np.random.default_rng(0).integers(0, 256, CHUNK_SIZE + 16, np.uint8)
    name = f"{devices.GPU}:{device}"
    tensor, cases = torch.from_numpy(data).to(name), list(product(_TEST_OFFSETS, _TEST_SIZES))
    chunks = np.array([(tensor.data_ptr() + at, size) for at, size in cases], _CHUNK)
    with _launch(kernel, device, chunks, tensor, f"a test of {name}") as launch:
        found = _wait(launch, Meter(TIMEOUT)).tobytes()
    if found != b"".join(xxhash.xxh3_128_digest(data[at:][:size].data)[::-1] for at, size in cases):
        raise CheckpointError("a test of the kernel gave a wrong hash")


def _warn(device: int, cause: Exception) -> None:
    warn(
        f"ckptfast cannot hash on {devices.GPU}:{device}, and will copy its tensors to the host "
        f"for that, which is slower: {cause}"
    )
