"""The memory of this process: its peak over a stretch of code, and giving some back."""

from __future__ import annotations

import ctypes
import gc
import mmap
import os
import subprocess
import sys
from pathlib import Path

import torch

# A thread could not sample while the code under test holds the GIL. Where the kernel tells them
# apart, mapped files are left out: they are page cache, which every buffered reader fills too.
_SAMPLER = """
import os, select, sys
def resident():
    with open(f"/proc/{sys.argv[1]}/status") as status:
        fields = dict(line.split()[:2] for line in status if line.endswith("kB\\n"))
    if len(sys.argv) > 2:
        space = os.statvfs(sys.argv[2])
        return 1024 * int(fields["RssAnon:"]) + (space.f_blocks - space.f_bfree) * space.f_frsize
    names = ("RssAnon:", "RssShmem:") if "RssAnon:" in fields else ("VmRSS:",)
    return 1024 * sum(int(fields.get(name, 0)) for name in names)  # A killed process has none.
base = peak = resident()
print(base, flush=True)
try:
    while not select.select([0], [], [], 0.01)[0]:
        peak = max(peak, resident())
    print(max(peak, resident()) - base, flush=True)
except (ProcessLookupError, FileNotFoundError, BrokenPipeError):  # The process was stopped.
    os._exit(1)
"""


class PeakMemory:
    """`extra` is how far this process's memory rose above `base`, in bytes, sampled at 100 Hz.

    Buffers that a library kept from an earlier call are not counted; use a fresh process for those.
    With `tmpfs`, all that is stored on that file system counts, in place of mapped shared memory.
    """

    base = 0
    extra = 0

    def __init__(self, tmpfs: Path | None = None) -> None:
        self._arguments = [str(os.getpid())] + ([str(tmpfs)] if tmpfs else [])

    def __enter__(self) -> PeakMemory:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        self._sampler = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SAMPLER, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._sampler.stdout is not None
        self.base = int(self._sampler.stdout.readline())
        return self

    def __exit__(self, *_: object) -> None:
        self.extra = int(self._sampler.communicate(b"\n")[0])


def available() -> int:
    """The bytes that the machine can still give out, counting the page cache as free."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))


def discard_pages(tensor: torch.Tensor) -> None:
    """Returns the whole pages inside a contiguous CPU tensor to the system. Its values are lost."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
