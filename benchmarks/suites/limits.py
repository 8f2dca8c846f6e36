"""What the hardware allows: raw durable writes, cold reads, and copies in memory."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import files
from benchmarks.measure import Figures, interleave, timed
from benchmarks.settings import CORES, Outcome, Settings
from benchmarks.tensors import wait_for_device

_BLOCK = 4 << 20
_SYNC_FILE_RANGE_WRITE = 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def run(settings: Settings, workload: str) -> Outcome:
    size = _whole_blocks(settings.size * 1e9 / 2)
    modes = ("buffered",) if settings.in_memory else ("buffered", "write-back", "O_DIRECT")
    ways = itertools.product(modes, sorted({1, 2, 4, min(max(CORES, 8), 16)}))
    contestants = disk_contestants(settings, size, ways)
    host, mapped = (torch.frombuffer(_random_pages(size), dtype=torch.uint8) for _ in range(2))
    contestants[f"memory x{torch.get_num_threads()}"] = partial(_copy, mapped, host, "cpu")
    if settings.device != "cpu":
        pinned, gpu = host.pin_memory(), host.to(settings.device)
        contestants["GPU to pinned"] = partial(_copy, pinned, gpu, settings.device)
        contestants["pinned to GPU"] = partial(_copy, gpu, pinned, settings.device)
    note = "xN is N threads. write-back is buffered with sync_file_range after each 4 MiB."
    return Outcome(interleave(contestants, settings.repeats), size, [note])


def disk_contestants(
    settings: Settings, nbytes: int, ways: Iterable[tuple[str, int]]
) -> dict[str, Callable[[], Figures]]:
    """A durable write and a cold read of about `nbytes`, for each mode and number of threads."""
    source, destination = (_random_pages(_whole_blocks(nbytes)) for _ in range(2))
    return {
        f"{mode} x{threads}": partial(_disk, settings, source, destination, mode, threads)
        for mode, threads in ways
    }


def _whole_blocks(nbytes: float) -> int:
    return _BLOCK * max(1, round(nbytes / _BLOCK))


def _random_pages(size: int) -> memoryview:
    """Page-aligned, as O_DIRECT needs, and of no use to storage that compresses."""
    pages = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    np.random.default_rng().random(out=np.frombuffer(pages, np.float64))
    return pages


def _copy(target: torch.Tensor, source: torch.Tensor, device: str) -> Figures:
    def copy() -> None:
        target.copy_(source, non_blocking=True)
        wait_for_device(device)

    copy()
    return {"copy_gbps": source.nbytes / timed(copy) / 1e9}


def _disk(
    settings: Settings, source: memoryview, destination: memoryview, mode: str, threads: int
) -> Figures:
    gigabytes = len(source) / 1e9
    with files.scratch(settings.folder) as folder:
        path = folder / "raw"
        figures = {"write_gbps": gigabytes / timed(lambda: _write(path, source, mode, threads))}
        if mode != "write-back":
            files.drop_cache(path)
            np.frombuffer(destination, np.uint8).fill(0)
            seconds = timed(lambda: _read(path, destination, mode, threads))
            figures["read_gbps"] = gigabytes / seconds
            if (np.frombuffer(source, np.uint64) != np.frombuffer(destination, np.uint64)).any():
                raise OSError(f"{path} did not read back as written")
    return figures


def _write(path: Path, source: memoryview, mode: str, threads: int) -> None:
    with files.opened(path, os.O_WRONLY | os.O_CREAT | _flags(mode)) as descriptor:
        _libc.fallocate(descriptor, 0, 0, len(source))  # Only a hint: it may be unsupported.

        def write(offset: int) -> None:
            if os.pwrite(descriptor, source[offset : offset + _BLOCK], offset) != _BLOCK:
                raise OSError(f"short write to {path}")
            if mode == "write-back":
                _libc.sync_file_range(descriptor, offset, _BLOCK, _SYNC_FILE_RANGE_WRITE)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write, range(0, len(source), _BLOCK)))
    files.make_durable(path)


def _read(path: Path, destination: memoryview, mode: str, threads: int) -> None:
    blocks = range(0, len(destination), _BLOCK)

    # Each thread has its own descriptor and stretch of the file, and so its own read-ahead.
    def read(thread: int) -> None:
        first, last = (len(blocks) * i // threads for i in (thread, thread + 1))
        with files.opened(path, os.O_RDONLY | _flags(mode)) as descriptor:
            for offset in blocks[first:last]:
                os.preadv(descriptor, [destination[offset : offset + _BLOCK]], offset)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


def _flags(mode: str) -> int:
    return os.O_DIRECT if mode == "O_DIRECT" else 0
